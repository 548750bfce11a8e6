//! The matrix product, `c = a b`.
//!
//! A task owns one block of `c` for all of `k`, so threads share nothing and never wait. It packs a
//! slab of `b` to stay in the second-level cache, and sweeps it with a few rows of `a` at a time.
//! Vectors run across outputs, and a chain that is cut between slabs resumes from `c`, so the
//! blocking never shows in the bits.

mod kernels;
mod pack;
mod sparse;
mod thin;
mod tile;
mod vector;

use std::ops::Range;

use croton_graph::{Result, ops::ReduceOp};
use kernels::{HEIGHTS, Kernels, ROWS};
pub(super) use pack::{Block, Flip, Pack};
use tile::{MAX_DEPTH, Tile};
pub(super) use vector::Vector;

use super::{
    Operands, Routine, Target,
    fused::Fold,
    memory::{CACHE_LINE, Ptr},
    sparse::or_dense,
    strided::copier,
    team::{MIN_TASK_COST, Team, Workspace, runs_of, share},
    tree::Tree,
};
use crate::view::{self, Axis, View};

/// Half of the smallest second-level cache in use.
const SLAB_BYTES: usize = 256 << 10;
/// Bound the block that is staged when `c` cannot be written directly.
const MAX_BLOCK_ROWS: usize = 1056;
const MAX_BLOCK_COLUMNS: usize = 512;
/// Rows of `a` that are packed at once: whole tiles, and whole cache lines.
const PACKED_ROWS: usize = 48;
/// Each further block packs an operand again, so there are fewer than for other kernels.
const BLOCKS_PER_THREAD: usize = 4;
/// A block with a shorter side than this spends much of its time packing.
const SMALL_BLOCK: usize = 128;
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
    let dense = Box::new(Product::new(views, chain, target)?);
    Ok(or_dense(sparse::SparseProduct::new(views, chain, target), (0, views[0]), dense))
}

struct Product {
    kernels: Kernels,
    sum: Fold,
    /// `a`, `b` and `c`.
    matrices: [Matrix; 3],
    /// Whether it computes `cᵀ = bᵀ aᵀ`, since `c` is too narrow to fill a vector.
    transposed: bool,
    batch: usize,
    m: usize,
    n: usize,
    k: usize,
    chain: usize,
    /// Indices of `k` in a subtree that tiles finish alone: one long chain, or several short ones.
    leaf: usize,
    /// Indices of `k` in a slab.
    depth: usize,
    row_blocks: usize,
    column_blocks: usize,
}

impl Product {
    fn new(views: [&View; 3], chain: usize, target: Target) -> Result<Self> {
        let (dtype, rank) = (views[2].dtype, views[2].axes.len());
        let kernels = Kernels::new(dtype, target.simd)?;
        let [m, n] = [rank - 2, rank - 1].map(|axis| views[2].axes[axis].len);
        let (batch, k) = (views[2].count() / (m * n), views[0].axes[rank - 1].len);
        let [a, b, c] = views.map(Matrix::of);
        let transposed = 2 * n <= kernels.lanes && m > n;
        let (matrices, m, n) = match transposed {
            true => ([b, a, c].map(Matrix::transposed), n, m),
            false => ([a, b, c], m, n),
        };

        let leaf =
            if chain > MAX_DEPTH { chain } else { k.min(chain << (MAX_DEPTH / chain).ilog2()) };
        let depth = leaf.div_ceil(leaf.div_ceil(MAX_DEPTH));
        let columns = (SLAB_BYTES / (depth * dtype.size())).min(MAX_BLOCK_COLUMNS);
        let mut product = Self {
            sum: Fold::new(ReduceOp::Sum, dtype, target.simd)?,
            row_blocks: m.div_ceil(MAX_BLOCK_ROWS),
            column_blocks: n.div_ceil(columns - columns % kernels.columns()),
            kernels,
            matrices,
            transposed,
            batch,
            m,
            n,
            k,
            chain,
            leaf,
            depth,
        };
        product.divide_among(target.threads);
        Ok(product)
    }

    /// Cuts the blocks further, until every thread has an equal number.
    fn divide_among(&mut self, threads: usize) {
        let most = threads * BLOCKS_PER_THREAD;
        while threads > 1 && self.block_cost() >= 2 * MIN_TASK_COST {
            let (blocks, (rows, columns)) = (self.blocks(), self.largest_block());
            let is_small = if self.packs_a() { rows.min(columns) } else { rows.min(4 * columns) }
                < SMALL_BLOCK;
            if blocks >= 4 * most || (blocks >= most || is_small) && blocks.is_multiple_of(threads)
            {
                return;
            }
            // More column blocks read `a` again, which is cheap where it needs no packing.
            let by_columns = columns * if self.packs_a() { 1 } else { 4 } >= rows;
            match (columns > self.kernels.columns(), rows > ROWS) {
                (true, can_cut_rows) if by_columns || !can_cut_rows => self.column_blocks += 1,
                (_, true) => self.row_blocks += 1,
                _ => return,
            }
        }
    }

    fn blocks(&self) -> usize {
        self.batch * self.row_blocks * self.column_blocks
    }

    fn block_cost(&self) -> usize {
        let (rows, columns) = self.largest_block();
        (rows * columns).saturating_mul(self.k) / PRODUCTS_PER_COST
    }

    /// Its rows and columns, in whole tiles.
    fn largest_block(&self) -> (usize, usize) {
        let largest =
            |len: usize, tile: usize, blocks: usize| len.div_ceil(tile).div_ceil(blocks) * tile;
        (
            largest(self.m, ROWS, self.row_blocks),
            largest(self.n, self.kernels.columns(), self.column_blocks),
        )
    }

    /// Rows that run along `k` are read where they lie.
    fn packs_a(&self) -> bool {
        self.matrices[0].column != 1
    }

    /// Whether a block of this width is computed in the workspace, and then copied to `c`.
    fn stages(&self, columns: usize) -> bool {
        self.leaf < self.k
            || self.matrices[2].column != 1
            || !columns.is_multiple_of(self.kernels.lanes)
    }

    /// The workspace holds a slab of `b`, rows of `a`, and staged blocks. These are their ends.
    fn regions(&self) -> [usize; 3] {
        let (rows, columns) = self.largest_block();
        let bytes = |elements: usize| (elements * self.sum.size).next_multiple_of(CACHE_LINE);
        let slab = bytes(columns * self.depth);
        let packed = slab + bytes(PACKED_ROWS * self.depth);
        let staged = if self.stages(self.n) { Tree::depth(self.k.div_ceil(self.leaf)) } else { 0 };
        [slab, packed, packed + bytes(staged * rows * columns)]
    }

    /// # Safety
    /// `bases` must be the three matrices, and the block and `workspace` this thread's.
    unsafe fn compute_block(&self, index: usize, bases: [Ptr; 3], workspace: Ptr) {
        let cut = |len: usize, tile: usize, blocks: usize, index: usize| {
            let tiles = share(len.div_ceil(tile), blocks, index % blocks);
            tiles.start * tile..len.min(tiles.end * tile)
        };
        let columns = cut(self.n, self.kernels.columns(), self.column_blocks, index);
        let rows = cut(self.m, ROWS, self.row_blocks, index / self.column_blocks);
        let (batch, size) = (index / self.column_blocks / self.row_blocks, self.sum.size);
        let corner = |which: usize, row: usize, column: usize| {
            let matrix = &self.matrices[which];
            let within = row as isize * matrix.row + column as isize * matrix.column;
            bases[which].offset((view::position(&matrix.batch, batch) + within) * size as isize)
        };
        let (c, shape) = (&self.matrices[2], [rows.len(), columns.len()]);
        let chain_over = |leaf: Range<usize>, sums: (Ptr, usize)| {
            for slab in runs_of(self.depth, leaf.clone()) {
                let factors =
                    [corner(0, rows.start, slab.start), corner(1, slab.start, columns.start)];
                // SAFETY: the slab lies within both factors, and `sums` has the block's shape.
                unsafe {
                    self.multiply(
                        factors,
                        sums,
                        shape,
                        slab.len(),
                        slab.start > leaf.start,
                        workspace,
                    )
                };
            }
        };

        let block = corner(2, rows.start, columns.start);
        if !self.stages(columns.len()) {
            return chain_over(0..self.k, (block, c.row as usize * size));
        }
        let padded = columns.len().next_multiple_of(self.kernels.lanes);
        // SAFETY: `regions` leaves room for the tree, whose root has the block's shape.
        unsafe {
            let mut tree = Tree::new(self.sum, workspace + self.regions()[1], rows.len() * padded);
            for leaf in runs_of(self.leaf, 0..self.k) {
                chain_over(leaf, (tree.next_leaf(), padded * size));
                tree.push();
            }
            copier(size)((block, [c.row, c.column]), (tree.finish(), [padded as isize, 1]), shape);
        }
    }

    /// Multiplies one slab into `c`, whose rows are `c_row` bytes apart and hold whole vectors.
    ///
    /// # Safety
    /// The three must be valid for these lengths, which are at most those of a block and a slab.
    unsafe fn multiply(
        &self,
        [a, b]: [Ptr; 2],
        (c, c_row): (Ptr, usize),
        [rows, columns]: [usize; 2],
        depth: usize,
        resume: bool,
        workspace: Ptr,
    ) {
        let (kernels, size, panel) = (&self.kernels, self.sum.size, self.kernels.columns());
        let [(a_row, a_step), (b_step, b_column)] = [0, 1].map(|which| {
            (self.matrices[which].row * size as isize, self.matrices[which].column * size as isize)
        });
        let (slab, packed) = (workspace, workspace + self.regions()[0]);
        // SAFETY: the caller's promise; `regions` leaves room for both packed operands.
        unsafe {
            (kernels.pack_b)(&Block {
                from: b,
                across: b_column,
                along: b_step,
                width: columns,
                depth,
                to: slab,
            });
            let (b_step, chain) = (panel * size, self.chain);
            let mut tile =
                Tile { a, a_row: Some(a_row), b: slab, b_step, c, c_row, depth, chain, resume };
            let mut row = 0;
            while row < rows {
                tile.a = a.offset(row as isize * a_row);
                if self.packs_a() {
                    if row.is_multiple_of(PACKED_ROWS) {
                        let width = PACKED_ROWS.min(rows - row);
                        (kernels.pack_a)(&Block {
                            from: tile.a,
                            across: a_row,
                            along: a_step,
                            width,
                            depth,
                            to: packed,
                        });
                    }
                    tile.a = packed + (row % PACKED_ROWS / ROWS * ROWS * depth + row % ROWS) * size;
                    tile.a_row = None;
                }
                let kind = HEIGHTS.iter().take_while(|&&height| height > rows - row).count();
                for run in runs_of(panel, 0..columns) {
                    (tile.b, tile.c) =
                        (slab + run.start * depth * size, c + row * c_row + run.start * size);
                    let vectors = if run.len() == panel {
                        kernels.tiles.len()
                    } else {
                        run.len().div_ceil(kernels.lanes)
                    };
                    kernels.tiles[vectors - 1][kind](&tile);
                }
                row += HEIGHTS[kind];
            }
        }
    }
}

impl Routine for Product {
    fn workspace(&self) -> Workspace {
        Workspace { per_thread: self.regions()[2], shared: 0 }
    }

    unsafe fn run(&self, Operands { reads, writes }: &Operands, team: &mut Team) -> Result<()> {
        let first = usize::from(self.transposed);
        let bases = [reads[first], reads[1 - first], writes[0]];
        team.split(self.blocks(), self.block_cost(), &|blocks, workspace| {
            // SAFETY: the blocks of `c` are disjoint, and each is in one task.
            blocks.for_each(|index| unsafe { self.compute_block(index, bases, workspace) });
        });
        Ok(())
    }
}
