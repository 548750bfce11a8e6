//! The product where `a` has few rows, so that packing `b` would cost more than using it.
//!
//! `b` is read once, in the order in which it lies. If that is along `k`, squares of it are turned
//! in registers. A product with few columns is this one, transposed.

use std::ops::Range;

use croton_compiler::{
    ir::{Subtree, SumOrder},
    view::View,
};
use croton_graph::{Result, ops::ReduceOp};

use super::{
    Matrix,
    strips::{Strip, Strips},
};
use crate::cpu::{
    Operands, Routine, Tuning,
    fold::Fold,
    memory::Ptr,
    simd::LoopFn,
    strided::copier,
    team::{PRODUCTS_PER_COST, Team, Workspace},
    tree::Tree,
};

/// Keeps a block's sums in the first-level cache.
const MAX_BLOCK_BYTES: usize = 16 << 10;
/// Indices of `k` at which `a` is packed at once, so that both sides stay in that cache too.
const PACKED_DEPTH: usize = 128;
/// A smaller `b` stays in cache, where packing it is cheap.
const MIN_ELEMENTS: usize = 1 << 12;

pub struct Thin {
    multiply: LoopFn<Strips>,
    sum: Fold,
    /// Of a strip.
    height: usize,
    width: usize,
    matrices: [Matrix; 3],
    transposed: bool,
    m: usize,
    n: usize,
    k: usize,
    order: SumOrder,
    /// Strips in a block.
    block: usize,
}

impl Thin {
    /// `None` where the usual routine is faster.
    pub(super) fn new(views: [&View; 3], order: SumOrder, tuning: Tuning) -> Option<Self> {
        let (dtype, rank) = (views[2].dtype, views[2].axes.len());
        let [m, n] = [rank - 2, rank - 1].map(|axis| views[2].axes[axis].len);
        let (k, [a, b, c]) = (views[0].axes[rank - 1].len, views.map(Matrix::of));
        let (transposed, is_single) = (n < m, views[2].count() == m * n);
        let (matrices, m, n) = match transposed {
            true => ([b, a, c].map(Matrix::transposed), n, m),
            false => ([a, b, c], m, n),
        };
        let is_dense = matrices[1].row == 1 || matrices[1].column == 1;
        (is_single && is_dense && n * k >= MIN_ELEMENTS).then_some(())?;
        let mut all = Strip::all(dtype, tuning.simd, matrices[1].column == 1).into_iter();
        let Strip {
            multiply,
            height,
            width,
        } = all.find(|own| own.height >= m && own.width <= n)?;
        let strips = n.div_ceil(width);
        let blocks = strips.div_ceil(MAX_BLOCK_BYTES / (height * width * dtype.size()));
        Some(Self {
            sum: Fold::new(ReduceOp::Sum, dtype, tuning.simd).ok()?,
            block: strips.div_ceil(blocks.next_multiple_of(tuning.threads)),
            multiply,
            height,
            width,
            matrices,
            transposed,
            m,
            n,
            k,
            order,
        })
    }

    /// # Safety
    /// These must be the packed `a`, `b` and `c`, and those columns and `workspace` this thread's.
    unsafe fn compute(
        &self,
        operands: &Operands,
        columns: Range<usize>,
        [a, b, c]: [Ptr; 3],
        workspace: Ptr,
    ) {
        let (size, [_, of_b, of_c]) = (self.sum.size, &self.matrices);
        let strips = columns.len().div_ceil(self.width);
        let [b_row, b_column] = [of_b.row, of_b.column].map(|stride| stride * size as isize);
        // The last strip ends at the last column, even if it then starts in the block before.
        let (last, padded) = (columns.end - self.width, strips * self.width);
        let first = columns.start.min(last);
        // SAFETY: the caller owns these columns, every strip lies within `b`, and the workspace has
        // room for the tree.
        unsafe {
            let mut tree = Tree::new(self.sum, workspace, self.height * padded);
            for Subtree {
                terms: chain,
                merges,
                ..
            } in self.order.blocks()
            {
                (self.multiply)(&Strips {
                    a: a + chain.start * self.height * size,
                    b: b.offset(chain.start as isize * b_row + first as isize * b_column),
                    b_row,
                    b_column,
                    depth: chain.len(),
                    strips,
                    last: last - first,
                    sums: tree.next_leaf(),
                    sums_row: padded * size,
                });
                tree.push_merging(merges);
            }
            let (sums, whole) = (tree.finish(), columns.len() - columns.len() % self.width);
            let rest = columns.len() - whole;
            for (column, staged, len) in [(0, 0, whole), (whole, padded - rest, rest)] {
                let to = c.offset((columns.start + column) as isize * of_c.column * size as isize);
                let from = (sums + staged * size, [padded as isize, 1]);
                copier(size)((to, [of_c.row, of_c.column]), from, [self.m, len]);
            }
            let corner = c.offset(columns.start as isize * of_c.column * size as isize);
            operands.finish(
                (corner, [of_c.row, of_c.column]),
                [self.m, columns.len()],
                workspace,
            );
        }
    }
}

impl Routine for Thin {
    fn workspace(&self) -> Workspace {
        let leaf = self.height * self.block * self.width * self.sum.size;
        Workspace {
            per_thread: Tree::depth(self.order.slots()) * leaf,
            shared: self.k * self.height * self.sum.size,
        }
    }

    unsafe fn run(&self, operands: &Operands, team: &mut Team) -> Result<()> {
        let Operands { reads, writes, .. } = operands;
        let (first, packed, size) = (usize::from(self.transposed), team.shared(), self.sum.size);
        let (of_a, block) = (&self.matrices[0], self.block * self.width);
        team.runs(
            [PACKED_DEPTH, self.k],
            PACKED_DEPTH * self.height,
            |run, _| {
                let to = packed + run.start * self.height * size;
                let from = reads[first].offset(run.start as isize * of_a.column * size as isize);
                // SAFETY: the shared workspace holds `k` times the height, and runs are disjoint.
                unsafe {
                    if self.m < self.height {
                        to.slice_mut::<u8>(run.len() * self.height * size).fill(0);
                    }
                    let (to, from) = (
                        (to, [1, self.height as isize]),
                        (from, [of_a.row, of_a.column]),
                    );
                    copier(size)(to, from, [self.m, run.len()]);
                }
            },
        );
        let cost = block * self.k * (1 + self.height / PRODUCTS_PER_COST);
        let bases = [packed, reads[1 - first], writes[0]];
        team.runs([block, self.n], cost, |columns, workspace| {
            // SAFETY: the blocks of `c` are disjoint, and each is in one task.
            unsafe { self.compute(operands, columns, bases, workspace) };
        });
        Ok(())
    }
}
