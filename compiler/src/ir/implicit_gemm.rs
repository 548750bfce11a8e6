//! Products and convolutions in bfloat16 or TF32 on a grid, as GEMMs whose factors are never unrolled
//! in memory: each index stands for several loops, and a place outside an image gives a zero.

use croton_graph::ops::Precision;

use super::{SumOrder, tile_plan::TilePlan};
use crate::view::Axis;

/// An offset in elements and, where a factor is an image with padding, a row and a column of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Place {
    pub at: isize,
    pub pixel: [isize; 2],
}

/// One of the loops behind an index, from the outermost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Loop {
    pub len: usize,
    pub step: Place,
}

/// A stack of matrices.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Matrices {
    pub first: Place,
    /// The batch, the rows and the columns. A factor's columns are its terms.
    pub indices: [Vec<Loop>; 3],
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ImplicitGemm {
    pub precision: Precision,
    /// The two factors and the result, for each part of the result. A strided convolution's images
    /// have a part for each phase of the stride. Parts differ only in their numbers, and all have one
    /// batch and one number of columns.
    pub parts: Vec<[Matrices; 3]>,
    /// The height and the width within which each factor's pixels must lie.
    pub planes: [[usize; 2]; 2],
    /// That of the part with the most terms. Sums are never -0, so an empty block may count as a zero.
    pub order: SumOrder,
    /// Split-K: each run of so many slots gives a result of its own, and those lie one after another.
    pub split_slots: usize,
    /// Without one, each thread makes one sum in integers.
    pub plan: Option<TilePlan>,
}

impl Place {
    pub fn new(at: isize) -> Self {
        Self { at, pixel: [0; 2] }
    }

    pub(crate) fn times(self, factor: isize) -> Self {
        Self {
            at: self.at * factor,
            pixel: self.pixel.map(|x| x * factor),
        }
    }

    pub(crate) fn plus(self, other: Self) -> Self {
        Self {
            at: self.at + other.at,
            pixel: [0, 1].map(|axis| self.pixel[axis] + other.pixel[axis]),
        }
    }
}

impl From<Axis> for Loop {
    fn from(Axis { len, stride }: Axis) -> Self {
        Self {
            len,
            step: Place::new(stride),
        }
    }
}

impl Matrices {
    /// The lengths of the batch, the rows and the columns.
    pub fn lengths(&self) -> [usize; 3] {
        let count = |loops: &Vec<Loop>| loops.iter().map(|each| each.len).product();
        self.indices.each_ref().map(count)
    }

    /// The least and the most that some part of a place comes to.
    pub fn bounds(&self, part: impl Fn(Place) -> isize) -> [isize; 2] {
        let reach = |each: &Loop| part(each.step) * (each.len as isize - 1).max(0);
        let reaches = || self.indices.iter().flatten().map(reach);
        [isize::min, isize::max]
            .map(|side| part(self.first) + reaches().map(|reach| side(reach, 0)).sum::<isize>())
    }

    /// Stops following a coordinate that cannot leave the image.
    pub(crate) fn forget(&mut self, axis: usize) {
        self.first.pixel[axis] = 0;
        let loops = self.indices.iter_mut().flatten();
        loops.for_each(|each| each.step.pixel[axis] = 0);
    }

    /// Leaves the fewest loops that visit the same places in the same order.
    pub(crate) fn coalesce(&mut self) {
        for loops in &mut self.indices {
            loops.retain(|each| each.len != 1);
            loops.dedup_by(|inner, outer| {
                let is_one = outer.step == inner.step.times(inner.len as isize);
                if is_one {
                    (outer.len, outer.step) = (outer.len * inner.len, inner.step);
                }
                is_one
            });
        }
    }
}

impl ImplicitGemm {
    /// The lengths of the batch, `m`, `k` and `n`, in the parts that have the most.
    pub fn lengths(&self) -> [usize; 4] {
        let rows = self.parts.iter().map(|part| part[2].lengths()[1]).max();
        let [batch, _, n] = self.parts[0][2].lengths();
        [batch, rows.unwrap_or(0), self.order.terms, n]
    }

    pub fn splits(&self) -> usize {
        self.order.slots().div_ceil(self.split_slots)
    }

    /// The slots that one sum walks.
    pub fn leaves(&self) -> usize {
        self.split_slots.min(self.order.slots())
    }

    /// The most subtrees that wait for their siblings.
    pub fn levels(&self) -> usize {
        self.leaves().next_power_of_two().ilog2() as usize
    }

    /// The bytes of a factor's element.
    pub fn element_size(&self) -> usize {
        32 / self.precision.group_len()
    }
}
