//! The matrix product, `c = a b`, by whichever routine suits its shape and its zeros.

mod dense;
mod kernels;
mod slabs;
mod sparse;
mod strips;
mod thin;
mod tile;

use croton_compiler::{
    ir::SumOrder,
    view::{self, Axes, View},
};
use croton_graph::Result;

use super::{Routine, Tuning, sparse::or_dense};

/// Strides, in elements.
struct Matrix {
    batch: Axes,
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
        Self {
            row: self.column,
            column: self.row,
            ..self
        }
    }
}

/// `views` are `a`, `b` and `c`. Only the dense routine takes a factor that `is_computed` by a prologue.
pub(super) fn compile(
    views: [&View; 3],
    order: SumOrder,
    is_computed: [bool; 2],
    tuning: Tuning,
) -> Result<Box<dyn Routine>> {
    let is_in_memory = is_computed == [false; 2];
    if is_in_memory && let Some(thin) = thin::Thin::new(views, order, tuning) {
        return Ok(Box::new(thin));
    }
    let dense = Box::new(dense::DenseGemm::new(views, order, is_computed, tuning)?);
    let sparse = is_in_memory
        .then(|| sparse::SparseGemm::new(views, order, tuning))
        .flatten();
    Ok(or_dense(sparse, (0, views[0]), dense))
}
