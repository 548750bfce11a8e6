//! Lowers matrix products.

use croton_graph::{
    Node, Result, Value,
    ops::{Matmul, Precision},
};

use super::Lowering;
use crate::{
    draft::{Draft, Item},
    expand::Sharded,
    ir::{Algorithm, Formula, Gemm, SumOrder},
    view::View,
};

impl Lowering<'_> {
    pub(super) fn matmul(
        &mut self,
        op: Matmul,
        node: &Node,
        sharded: &Sharded<'_>,
    ) -> Result<View> {
        let (dtype, shape) = (node.types[0].dtype, node.types[0].fixed_shape()?);
        if node
            .inputs
            .iter()
            .any(|&input| self.elements(input).count() == 0)
        {
            return Ok(self.zeros(dtype, &shape));
        }
        if self.target.is_grid() && op.precision.rounds(dtype) {
            return self.tensor_core_matmul(op, node, sharded);
        }
        let (result, rank) = (self.temporary(dtype, &shape), shape.len());
        let mut factor = |input: Value, is_transposed: bool| -> Result<View> {
            let rounded = self.rounded(input, op.precision)?;
            let mut view = rounded.map_or_else(|| self.strided(input), Ok)?;
            if is_transposed {
                view.axes.swap(rank - 2, rank - 1);
            }
            Ok(view)
        };
        let (a, b) = (
            factor(node.inputs[0], op.transpose_a)?,
            factor(node.inputs[1], op.transpose_b)?,
        );
        let views = [&a, &b, &result];
        let k = a.axes[rank - 1].len;
        let order = SumOrder::new(k, sharded.shard_len(k), op.precision.of(dtype).block_len());
        if self.target.is_grid() {
            self.gemm(Gemm::of_matrices(views, order), views);
        } else {
            self.product(Algorithm::Matmul { order }, views);
        }
        Ok(result)
    }

    pub(super) fn product(&mut self, algorithm: Algorithm, views: [&View; 3]) {
        self.items
            .push(Item::Pass(Draft::product(algorithm, views)));
    }

    pub(super) fn gemm(&mut self, gemm: Gemm, [a, b, result]: [&View; 3]) {
        self.split_sum(gemm.splits(), result, |own, sums| {
            own.product(Algorithm::Gemm(gemm.into()), [a, b, sums]);
        });
    }

    /// A dense copy of a product's input, if this precision changes it.
    pub(super) fn rounded(&mut self, input: Value, precision: Precision) -> Result<Option<View>> {
        let (ty, exact) = (self.graph.ty(input), [self.elements(input)]);
        let shape = ty.fixed_shape()?;
        let round = || self.apply(Formula::Round(precision), &exact, ty.dtype, &shape);
        Ok(precision.rounds(ty.dtype).then(round))
    }
}
