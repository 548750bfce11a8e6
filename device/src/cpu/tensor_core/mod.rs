//! Products and convolutions in bfloat16 and TF32, with the bits of [`croton_graph::tensor_core`].
//!
//! A task owns one block of the result for all its terms. It packs a slab of each factor, and carries
//! the block's chains on over that.

mod contraction;
mod gather;
mod lanes;
mod ordinary;
mod packed;
mod scaled;
mod tile;

use std::ops::Range;

pub use contraction::Contraction;
use contraction::Factor;
use croton_compiler::ir::Subtree;
use croton_graph::{
    DType, Result,
    ops::{Precision, ReduceOp},
};
use gather::Place;
pub use packed::{Packed, accumulate};

use super::{
    Operands, Routine, Tuning,
    fold::Fold,
    memory::Ptr,
    team::{Team, Workspace, runs_of},
    tree::Tree,
};

const SIZE: usize = size_of::<f32>();
/// Terms in a slab: whole groups.
const DEPTH: usize = 256;
/// The lines of a block, at most, and if the threads need more blocks. Each is whole panels.
const MOST_LINES: usize = 256;
const LEAST_LINES: usize = 16;
const BLOCKS_PER_THREAD: usize = 2;

/// A contraction, and the lines of each factor in one of its blocks.
struct Blocked {
    of: Contraction,
    block: [usize; 2],
}

impl Blocked {
    fn new(of: Contraction, threads: usize) -> Self {
        // Vectors run across the second factor's lines.
        let [m, n] = [1, 2].map(|at| of.result[at].count());
        let of = if n < LEAST_LINES && m > n {
            of.transposed()
        } else {
            of
        };
        let even = |len: usize| len.div_ceil(len.div_ceil(MOST_LINES));
        let block = [1, 2].map(|at| even(of.result[at].count()).next_multiple_of(LEAST_LINES));
        let mut own = Self { of, block };
        while threads > 1 && own.blocks() < threads * BLOCKS_PER_THREAD {
            let longer = &mut own.block[usize::from(own.block[1] > own.block[0])];
            if *longer == LEAST_LINES {
                break;
            }
            *longer = longer.div_ceil(2).next_multiple_of(LEAST_LINES);
        }
        own
    }

    fn blocks_along(&self, factor: usize) -> usize {
        self.of.result[1 + factor]
            .count()
            .div_ceil(self.block[factor])
    }

    fn blocks(&self) -> usize {
        self.of.result[0].count() * self.blocks_along(0) * self.blocks_along(1)
    }

    /// A block's place in the batch, and its lines of each factor.
    fn locate(&self, block: usize) -> (usize, [Range<usize>; 2]) {
        let (down, across) = (self.blocks_along(0), self.blocks_along(1));
        let nth = [block % down, block / down % across];
        let lines = [0, 1].map(|at| {
            let first = nth[at] * self.block[at];
            first..self.of.result[1 + at].count().min(first + self.block[at])
        });
        (block / down / across, lines)
    }
}

/// Packs some lines and terms of one matrix of a factor.
///
/// # Safety
/// The factor must have them, and `base` be its tensor.
unsafe fn pack(
    to: &mut Packed,
    of: &Factor,
    base: Ptr,
    batch: usize,
    [lines, terms]: [Range<usize>; 2],
) {
    let (start, shape) = (of.batch.place(batch, of.origin), [lines.len(), terms.len()]);
    if let (Some(across), Some(along), None) = (of.lines.stride(), of.terms.stride(), of.plane) {
        let corner = of
            .terms
            .place(terms.start, of.lines.place(lines.start, start));
        let from = base.offset(corner.offset * SIZE as isize);
        // SAFETY: these lines and terms exist, and lie this far apart.
        return unsafe { to.pack_matrix(shape[0], shape[1], (from, [across, along])) };
    }
    let (lines, terms) = (
        of.lines.places(lines, start),
        of.terms.places(terms, Place::default()),
    );
    // SAFETY: a place within its plane is an element of the tensor.
    unsafe { to.gather(&lines, &terms, base, of.plane.unwrap_or([1; 2])) };
}

pub struct TensorCoreProduct {
    parts: Vec<Blocked>,
    precision: Precision,
    tuning: Tuning,
    sum: Fold,
    /// Elements in the result, which the parts cover.
    count: usize,
}

impl TensorCoreProduct {
    pub(super) fn new(
        parts: Vec<Contraction>,
        precision: Precision,
        tuning: Tuning,
    ) -> Result<Self> {
        let count_of =
            |part: &Contraction| part.result.iter().map(|own| own.count()).product::<usize>();
        Ok(Self {
            count: parts.iter().map(count_of).sum(),
            parts: Vec::from_iter(
                parts
                    .into_iter()
                    .map(|part| Blocked::new(part, tuning.threads)),
            ),
            precision,
            tuning,
            sum: Fold::new(ReduceOp::Sum, DType::Float32, tuning.simd)?,
        })
    }

    /// # Safety
    /// The operands must be the routine's, and the block and `workspace` this thread's.
    unsafe fn compute(
        &self,
        operands: &Operands,
        part: &Blocked,
        block: usize,
        packed: &mut [Packed; 2],
        workspace: Ptr,
    ) {
        let (of, (batch, lines)) = (&part.of, part.locate(block));
        let (width, len) = (lines[1].len(), lines[0].len() * lines[1].len());
        // SAFETY: the block's lines exist in the factors and in the result, and the workspace has room
        // for the tree over its chains.
        unsafe {
            let mut tree = Tree::new(self.sum, workspace, len);
            if of.order.is_none() {
                tree.next_leaf().slice_mut::<f32>(len).fill(0.0);
            }
            for Subtree { terms, merges, .. } in of.order.iter().flat_map(|order| order.blocks()) {
                let sums = tree.next_leaf().slice_mut::<f32>(len);
                sums.fill(0.0);
                for slab in runs_of(DEPTH, terms) {
                    for (at, factor) in of.factors.iter().enumerate() {
                        let own = [lines[at].clone(), slab.clone()];
                        pack(
                            &mut packed[at],
                            factor,
                            operands.reads[factor.read],
                            batch,
                            own,
                        );
                    }
                    accumulate(&packed[0], &packed[1], sums, width);
                }
                tree.push_merging(merges);
            }
            let ([rows, columns], start) = (lines, of.result[0].place(batch, of.origin));
            let columns = of.result[2].places(columns, start);
            for (row, sums) in rows.zip(tree.finish().slice::<f32>(len).chunks(width)) {
                let first = of.result[1].place(row, Place::default()).offset;
                for (column, &sum) in columns.iter().zip(sums) {
                    operands.writes[0]
                        .cast::<f32>()
                        .offset(first + column.offset)
                        .write(sum);
                }
            }
        }
    }
}

impl Routine for TensorCoreProduct {
    fn workspace(&self) -> Workspace {
        let bytes = |Blocked { of, block }: &Blocked| {
            Tree::depth(of.order.map_or(1, |order| order.slots())) * block[0] * block[1] * SIZE
        };
        Workspace {
            per_thread: self.parts.iter().map(bytes).max().unwrap_or(0),
            shared: 0,
        }
    }

    unsafe fn run(&self, operands: &Operands, team: &mut Team) -> Result<()> {
        for part in &self.parts {
            let cost = (part.block[0] * part.block[1])
                .saturating_mul(part.of.factors[0].terms.count() + 1);
            team.split(part.blocks(), cost, &|blocks, workspace| {
                let mut packed = [(); 2].map(|()| Packed::new(self.precision, self.tuning.simd));
                for block in blocks {
                    // SAFETY: the blocks of the result are disjoint, and each is in one task.
                    unsafe { self.compute(operands, part, block, &mut packed, workspace) };
                }
            });
        }
        // SAFETY: every part is complete.
        unsafe { operands.finish_all(self.count, team) };
        Ok(())
    }
}
