//! The matrix product, `c = a b`, by whichever routine suits its shape and its zeros.

mod dense;
mod kernels;
mod pack;
mod slabs;
mod sparse;
mod strips;
mod thin;
mod tile;
mod vector;

use croton_graph::Result;
pub(super) use pack::{Block, Flip, Pack};
pub(super) use vector::Vector;

use super::{Routine, Target, sparse::or_dense};
use crate::view::{self, Axis, View};

/// Multiply-adds that take as long as one simple operation of another kernel.
const PRODUCTS_PER_COST: usize = 4;

/// Strides, in elements.
struct Matrix {
    batch: Vec<Axis>,
    row: isize,
    column: isize,
}

impl Matrix {
    fn of(view: &View) -> Self {
        let (batch, axes) = view.axes.split_at(view.axes.len() - 2);
        Self {
            batch: view::coalesce(batch.iter().copied()),
            row: axes[0].stride,
            column: axes[1].stride,
        }
    }

    fn transposed(self) -> Self {
        Self { row: self.column, column: self.row, ..self }
    }
}

/// `views` are `a`, `b` and `c`.
pub(super) fn compile(views: [&View; 3], chain: usize, target: Target) -> Result<Box<dyn Routine>> {
    if let Some(thin) = thin::Thin::new(views, chain, target) {
        return Ok(Box::new(thin));
    }
    let dense = Box::new(dense::Product::new(views, chain, target)?);
    Ok(or_dense(sparse::SparseProduct::new(views, chain, target), (0, views[0]), dense))
}
