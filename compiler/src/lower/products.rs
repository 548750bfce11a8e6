//! Lowers matrix products.

use croton_graph::{
    DType, Node, Result, Value,
    ops::{Elementwise, Matmul, Op, Precision},
};

use super::Lowering;
use crate::{
    draft::{Draft, Item},
    expand::{Sharded, is_narrow_stack},
    ir::{Algorithm, Formula, Gemm, GridKernel, Kernel, SumOrder},
    view::{View, row_major},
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
        let (result, rank) = (self.temporary(dtype, &shape), shape.len());
        let is_stacked = self.target.has_tensor_cores
            && matches!(node.op, Op::Matmul(_))
            && is_narrow_stack(op, &self.graph.input_types(node));
        let mut factor = |input: Value, is_transposed: bool| -> Result<View> {
            let mut view = match is_stacked {
                true => self.tensor_core_factor(input, op.precision)?,
                false => self
                    .rounded(input, op.precision)?
                    .map_or_else(|| self.strided(input), Ok)?,
            };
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
        let precision = op.precision.of(dtype);
        let order = SumOrder::new(k, sharded.shard_len(k), precision.block_len());
        if is_stacked {
            self.launch(
                Kernel::Grid(GridKernel::StackedProduct),
                vec![a, b],
                vec![result.clone()],
            );
        } else if self.target.is_grid() {
            self.gemm(Gemm::of_matrices(views, order), views);
        } else {
            self.product(Algorithm::Matmul { order, precision }, views);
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

    /// A dense copy of a product's input, if this precision changes it. Cores round as they pack.
    pub(super) fn rounded(&mut self, input: Value, precision: Precision) -> Result<Option<View>> {
        let (ty, exact) = (self.graph.ty(input), [self.elements(input)]);
        let shape = ty.fixed_shape()?;
        let rounds = precision.rounds(ty.dtype) && self.target.is_grid();
        let round = || self.apply(Formula::Round(precision), &exact, ty.dtype, &shape);
        Ok(rounds.then(round))
    }

    /// Dense, aligned and rounded. The backward pass shares the forward pass's copy.
    pub(super) fn tensor_core_factor(
        &mut self,
        input: Value,
        precision: Precision,
    ) -> Result<View> {
        let (ty, key) = (self.graph.ty(input), (self.elements(input), precision));
        let shape = ty.fixed_shape()?;
        if !self.made.factors.contains_key(&key) {
            let factor = if precision == Precision::BFloat16 && precision.rounds(ty.dtype) {
                let cast = Formula::Apply(Elementwise::Cast(DType::BFloat16));
                self.apply(cast, std::slice::from_ref(&key.0), DType::BFloat16, &shape)
            } else {
                let view = self
                    .rounded(input, precision)?
                    .map_or_else(|| self.dense(input), Ok)?;
                let is_aligned = view.offset.is_multiple_of(self.target.inner_alignment);
                if is_aligned {
                    view
                } else {
                    self.copy_of(&view)
                }
            };
            self.made.factors.insert(key.clone(), factor);
        }
        Ok(View {
            axes: row_major(&shape),
            ..self.made.factors[&key]
        })
    }
}
