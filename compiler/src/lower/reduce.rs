//! Lowers reductions.

use croton_graph::{Array, Node, Result, ops::ReduceOp, with_element};

use super::Lowering;
use crate::{
    draft::{Draft, Item},
    expand::Sharded,
    ir::{Domain, Formula, Level, Reduce},
    view::View,
};

impl Lowering<'_> {
    pub(super) fn reduction(
        &mut self,
        op: ReduceOp,
        axes: &[usize],
        node: &Node,
        sharded: &Sharded<'_>,
    ) -> Result<View> {
        let (x, ty) = (self.elements(node.inputs[0]), &node.types[0]);
        if x.count() == 0 {
            let identity = with_element!(ty.dtype, T => Array::scalar(op.identity::<T>()));
            return Ok(self.constant(identity).repeat(&ty.fixed_shape()?));
        }
        let mut reduce = Reduce::new(&self.graph.ty(node.inputs[0]).fixed_shape()?, axes);
        reduce.shard_len = sharded.shard_len(reduce.length());
        let result = self.temporary_for(ty)?;
        self.reduce(op, reduce, &x, &result);
        Ok(result)
    }

    /// Where a grid's blocks share a result, a further pass reduces the subtrees that they leave.
    fn reduce(&mut self, op: ReduceOp, reduce: Reduce, x: &View, result: &View) {
        let is_last = !self.target.is_grid() || reduce.fits_a_block();
        let shape = [reduce.grid().groups, reduce.results()];
        let totals = if is_last {
            result.clone()
        } else {
            self.temporary(result.dtype, &shape)
        };
        let mut draft = Draft::new(x.count(), Domain::Reduce(reduce));
        let element = self.operand(&mut draft, x);
        let total = draft.add(Formula::Reduce(op), &[element], result.dtype, Level::Result);
        draft.store(total, Level::Result, &totals);
        self.items.push(Item::Pass(draft));
        if !is_last {
            let subtrees = Reduce {
                finishes: true,
                ..Reduce::new(&shape, &[0])
            };
            self.reduce(op, subtrees, &totals, result);
        }
    }
}
