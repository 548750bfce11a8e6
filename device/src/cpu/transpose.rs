//! Copies a view whose neighbours in memory lie along an earlier axis than its last.
//!
//! In row-major order each element would come from another cache line. Square blocks use the whole
//! of every line that they touch, on both sides.

use croton_graph::Result;

use super::{
    Operands, Routine,
    memory::CACHE_LINE,
    strided::copier,
    team::{Team, runs_of},
};
use crate::view::{self, Axis, View};

/// Simple operations for one element, roughly.
const COST: usize = 8;

/// The axes of the source, and those of the dense result.
pub struct Transpose {
    outer: [Vec<Axis>; 2],
    rows: [Axis; 2],
    columns: [Axis; 2],
    size: usize,
}

impl Transpose {
    /// `None` if the copy is no such transposition.
    pub fn new(from: &View, to: &View) -> Option<Self> {
        let source = view::coalesce(from.axes.iter().copied());
        let result = view::row_major(&Vec::from_iter(source.iter().map(|axis| axis.len)));
        let (last, earlier) = source.split_last()?;
        let along = earlier.iter().position(|axis| axis.stride == 1)?;
        let size = from.dtype.size();
        (to.is_dense() && last.stride.unsigned_abs() * size >= CACHE_LINE).then_some(())?;
        let mut outer = [source, result];
        let columns = outer.each_mut().map(|axes| axes.remove(axes.len() - 1));
        let rows = outer.each_mut().map(|axes| axes.remove(along));
        Some(Self { outer, rows, columns, size })
    }
}

impl Routine for Transpose {
    unsafe fn run(&self, Operands { reads, writes }: &Operands, team: &mut Team) -> Result<()> {
        let (side, copy) = (CACHE_LINE / self.size, copier(self.size));
        let (height, width) = (self.rows[0].len, self.columns[0].len);
        let bands = height.div_ceil(side);
        team.split(view::count(&self.outer[0]) * bands, side * width * COST, &|run, _| {
            for (plane, row) in run.map(|band| (band / bands, band % bands * side)) {
                for columns in runs_of(side, 0..width) {
                    let [from, to] = [(0, reads[0]), (1, writes[0])].map(|(which, base)| {
                        let strides = [self.rows[which].stride, self.columns[which].stride];
                        let within =
                            row as isize * strides[0] + columns.start as isize * strides[1];
                        let position = view::position(&self.outer[which], plane) + within;
                        (base.offset(position * self.size as isize), strides)
                    });
                    // SAFETY: the block lies within both views, which do not coincide and so are
                    // apart, and its band is this task's.
                    unsafe { copy(to, from, [side.min(height - row), columns.len()]) };
                }
            }
        });
        Ok(())
    }
}
