//! Lowers sorts: to one kernel on cores, and to a merge sort on a grid.

use croton_graph::{DType, Node, Result, ops::Sort};

use super::Lowering;
use crate::{
    ir::{GridKernel, Kernel},
    view::View,
};

/// A grid sorts runs of this length first, with each element counting those that come before it.
const FIRST_RUN: usize = 128;

impl Lowering<'_> {
    pub(super) fn sort(&mut self, op: &Sort, node: &Node) -> Result<View> {
        let (x, descending, kept) = (self.dense(node.inputs[0])?, op.descending, op.len.fixed()?);
        let shape = x.shape();
        let (leading, len) = (&shape[..shape.len() - 1], shape[shape.len() - 1]);
        let rows = leading.iter().product();
        let x = View {
            offset: x.offset,
            ..View::dense(x.buffer, x.dtype, &[rows, len])
        };
        if !self.target.is_grid() {
            let order = self.temporary(DType::Int64, &[rows, kept]);
            self.launch(Kernel::Sort { descending }, vec![x], vec![order.clone()]);
            return Ok(order);
        }
        let (mut reads, mut run) = (vec![x.clone()], FIRST_RUN);
        loop {
            let order = self.temporary(DType::Int64, &[rows, len]);
            let kernel = Kernel::Grid(GridKernel::SortRuns { descending, run });
            self.launch(kernel, reads, vec![order.clone()]);
            if run >= len {
                return Ok(order.slice(1, 0, 1, kept));
            }
            (reads, run) = (vec![x.clone(), order], 2 * run);
        }
    }
}
