//! The usual product: a blocked GEMM.
//!
//! A task owns one block of `c` for all of `k`, so threads never wait for each other. It packs a
//! slab of `b` to stay in the second-level cache, and sweeps it with a few rows of `a` at a time.
//! Vectors run across outputs, and a chain that is cut between slabs resumes from its stored sum, so
//! the blocking never shows in the bits.

use std::ops::Range;

use croton_compiler::{
    ir::SumOrder,
    view::{self, View},
};
use croton_graph::Result;

use super::{
    Matrix,
    kernels::{HEIGHTS, Kernels},
    slabs::{Slab, leaf_slots, slabs},
    tile::{MAX_DEPTH, Packing, ROWS, Subtree, Tile},
};
use crate::cpu::{
    Operands, Routine, Tuning,
    host::SECOND_LEVEL_BYTES,
    memory::{CACHE_LINE, Ptr},
    pack::Block,
    strided::copier,
    team::{MIN_TASK_COST, PRODUCTS_PER_COST, Team, Workspace, runs_of, share},
    tree::Tree,
};

/// A slab takes half of the second-level cache, within these bounds.
const MIN_SLAB_BYTES: usize = 256 << 10;
const MAX_SLAB_BYTES: usize = 1 << 20;
/// Bound a block's subtrees, which wait in the workspace.
const MAX_BLOCK_ROWS: usize = 1056;
const MAX_BLOCK_COLUMNS: usize = 512;
/// Rows of `a` that a task packs at once: whole tiles, and whole cache lines.
const PACKED_ROWS: usize = 48;
/// The most of `a` that is packed at once for all tasks.
const MAX_SHARED_BYTES: usize = 16 << 20;
/// Each further block packs an operand again, so there are fewer than for other kernels.
const BLOCKS_PER_THREAD: usize = 4;
/// A block with a shorter side than this spends much of its time packing.
const SMALL_BLOCK: usize = 128;
/// A block with fewer columns leaves its epilogue until the whole result is made.
const MIN_EPILOGUE_COLUMNS: usize = 128;
/// A factor whose indices of `k` lie no further apart than this is as good as a packed panel.
const NARROW_BYTES: usize = 256;

/// How the tiles get at `a`.
#[derive(Clone, Copy, PartialEq)]
enum Access {
    /// Rows that run along `k` are read where they lie.
    InPlace,
    /// So is a narrow `a` that is dense across `k`, as in `xᵀ x` of a tall `x`. Then `b` may be too.
    Narrow {
        b_too: bool,
    },
    /// Rows that run along `k` are read where a prologue puts them, some at a time.
    Computed,
    PackedByEachBlock,
    PackedOnce,
}

pub struct DenseGemm {
    kernels: Kernels,
    /// Bytes in an element.
    size: usize,
    /// `a`, `b` and `c`.
    matrices: [Matrix; 3],
    /// Whether it computes `cᵀ = bᵀ aᵀ`, since `c` is too narrow to fill a vector.
    transposed: bool,
    access: Access,
    batch: usize,
    m: usize,
    n: usize,
    k: usize,
    order: SumOrder,
    /// The slots of a subtree that tiles finish alone: one long chain, or several short ones.
    span: usize,
    /// Indices of `k` in a slab.
    depth: usize,
    /// Runs of rows that are made one after another, so that each fits the shared workspace.
    bands: usize,
    /// In a band.
    row_blocks: usize,
    column_blocks: usize,
}

/// One task's part of `c`.
struct Part {
    batch: usize,
    /// The first row of its band.
    band: usize,
    rows: Range<usize>,
    columns: Range<usize>,
}

/// One of `pieces` runs of whole tiles. The index wraps around.
fn cut(whole: &Range<usize>, tile: usize, pieces: usize, index: usize) -> Range<usize> {
    let tiles = share(whole.len().div_ceil(tile), pieces, index % pieces);
    let [start, end] = [tiles.start, tiles.end].map(|nth| whole.end.min(whole.start + nth * tile));
    start..end
}

impl DenseGemm {
    pub fn new(
        views: [&View; 3],
        order: SumOrder,
        is_computed: [bool; 2],
        tuning: Tuning,
    ) -> Result<Self> {
        let (dtype, rank) = (views[2].dtype, views[2].axes.len());
        let (kernels, size) = (Kernels::new(dtype, tuning.simd)?, dtype.size());
        let [m, n] = [rank - 2, rank - 1].map(|axis| views[2].axes[axis].len);
        let (batch, k) = (views[2].count() / (m * n), views[0].axes[rank - 1].len);
        let [a, b, c] = views.map(Matrix::of);
        let transposed = 2 * n <= kernels.lanes && m > n;
        let (matrices, m, n) = match transposed {
            true => ([b, a, c].map(Matrix::transposed), n, m),
            false => ([a, b, c], m, n),
        };

        let span = leaf_slots(order, MAX_DEPTH);
        let leaf = order.terms_of(0..span).len();
        let depth = leaf.div_ceil(leaf.div_ceil(MAX_DEPTH));
        let blocks_with = |slab_bytes: usize| {
            let columns = (slab_bytes / (depth * size)).min(MAX_BLOCK_COLUMNS);
            n.div_ceil(columns - columns % kernels.columns())
        };
        let half_the_cache = SECOND_LEVEL_BYTES.unwrap_or(0) / 2;
        let column_blocks = blocks_with(half_the_cache.clamp(MIN_SLAB_BYTES, MAX_SLAB_BYTES));
        let bands = (batch * m)
            .saturating_mul(k * size)
            .div_ceil(MAX_SHARED_BYTES)
            .max(1);
        let padded = (batch * m.next_multiple_of(ROWS)).saturating_mul(k * size);
        let fits = padded <= MAX_SHARED_BYTES || m / bands >= SMALL_BLOCK;
        let is_narrow = |across: isize, along: isize| {
            across == 1 && (1..=(NARROW_BYTES / size) as isize).contains(&along)
        };
        let [a, b, _] = &matrices;
        let [computes_a, computes_b] = [0, 1].map(|at| is_computed[at ^ usize::from(transposed)]);
        let (access, bands) = match a.column {
            1 if computes_a => (Access::Computed, 1),
            1 => (Access::InPlace, 1),
            _ if is_narrow(a.row, a.column) && !computes_a => {
                // Tiles read whole vectors, which must not pass the end of a row.
                let b_too =
                    is_narrow(b.column, b.row) && n.is_multiple_of(kernels.lanes) && !computes_b;
                (Access::Narrow { b_too }, 1)
            }
            _ if fits && blocks_with(MIN_SLAB_BYTES) > 1 => (Access::PackedOnce, bands),
            _ => (Access::PackedByEachBlock, 1),
        };
        let mut product = Self {
            access,
            bands,
            row_blocks: m.div_ceil(bands).div_ceil(MAX_BLOCK_ROWS),
            column_blocks,
            kernels,
            size,
            matrices,
            transposed,
            batch,
            m,
            n,
            k,
            order,
            span,
            depth,
        };
        product.divide_among(tuning.threads);
        Ok(product)
    }

    /// Cuts the blocks further, until every thread has an equal number.
    fn divide_among(&mut self, threads: usize) {
        let most = threads * BLOCKS_PER_THREAD;
        while threads > 1 && self.block_cost() >= 2 * MIN_TASK_COST {
            let (blocks, (rows, columns)) = (self.blocks(), self.largest_block());
            let is_small = if self.repacks_a() {
                rows.min(columns)
            } else {
                rows.min(4 * columns)
            } < SMALL_BLOCK;
            if blocks >= 4 * most || (blocks >= most || is_small) && blocks.is_multiple_of(threads)
            {
                return;
            }
            // More column blocks read `a` again, which is cheap where it needs no packing.
            let by_columns = columns * if self.repacks_a() { 1 } else { 4 } >= rows;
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
            largest(self.m, ROWS, self.bands * self.row_blocks),
            largest(self.n, self.kernels.columns(), self.column_blocks),
        )
    }

    fn repacks_a(&self) -> bool {
        matches!(self.access, Access::PackedByEachBlock | Access::Computed)
    }

    fn packs_b(&self) -> bool {
        self.access != Access::Narrow { b_too: true }
    }

    fn layout(&self, depth: usize) -> Packing {
        let [a, b, _] = &self.matrices;
        match self.access {
            Access::InPlace => Packing::Rows {
                a_row: a.row * self.size as isize,
            },
            Access::Computed => Packing::Rows {
                a_row: (depth * self.size) as isize,
            },
            Access::Narrow { b_too } => Packing::Across {
                a_step: a.column as usize * self.size,
                b_step: if b_too {
                    b.row as usize
                } else {
                    self.kernels.columns()
                } * self.size,
            },
            Access::PackedByEachBlock | Access::PackedOnce => Packing::Packed,
        }
    }

    fn part(&self, band: &Range<usize>, index: usize) -> Part {
        Part {
            batch: index / self.column_blocks / self.row_blocks,
            band: band.start,
            rows: cut(band, ROWS, self.row_blocks, index / self.column_blocks),
            columns: cut(
                &(0..self.n),
                self.kernels.columns(),
                self.column_blocks,
                index,
            ),
        }
    }

    /// An element of the matrix with this position, which starts at `base`.
    fn locate(&self, which: usize, base: Ptr, batch: usize, [row, column]: [usize; 2]) -> Ptr {
        let matrix = &self.matrices[which];
        let within = row as isize * matrix.row + column as isize * matrix.column;
        base.offset((view::position(&matrix.batch, batch) + within) * self.size as isize)
    }

    /// How many of a block's columns go straight to `c`. The others are staged, and then copied.
    fn direct_columns(&self, columns: usize) -> usize {
        match self.matrices[2].column {
            1 if columns.is_multiple_of(self.kernels.lanes) => columns,
            1 => columns - columns % self.kernels.columns(),
            _ => 0,
        }
    }

    fn levels(&self) -> usize {
        Tree::depth(self.order.slots().div_ceil(self.span))
    }

    /// The workspace holds a slab of `b`, rows of `a`, a block's staged columns, and its subtrees
    /// above the first. These are their ends.
    fn regions(&self) -> [usize; 4] {
        let (rows, columns) = self.largest_block();
        let bytes = |elements: usize| (elements * self.size).next_multiple_of(CACHE_LINE);
        let slab = bytes(columns * self.depth);
        let packed = slab + bytes(PACKED_ROWS * self.depth);
        let staged = packed + bytes(rows * self.staged_width());
        [
            slab,
            packed,
            staged,
            staged + bytes((self.levels() - 1) * rows * columns),
        ]
    }

    fn staged_width(&self) -> usize {
        if self.matrices[2].column == 1 {
            self.kernels.columns()
        } else {
            self.largest_block().1
        }
    }

    /// Where a slab's panel of `a` lies, among those of a band. `row` counts from the band's first.
    fn shared_panel(&self, batch: usize, indices: &Range<usize>, row: usize) -> usize {
        let rows = self.m.div_ceil(ROWS).div_ceil(self.bands) * ROWS;
        ((batch * self.k + indices.start) * rows + row * indices.len()) * self.size
    }

    /// A block of `a` or of `b`, as [`Operands::factor`] gives it, with its strides across `k` and along it.
    ///
    /// # Safety
    /// These `width` rows of `a` or columns of `b` must exist from `from`, for `depth` indices of `k`,
    /// and `workspace` be this thread's.
    unsafe fn block(
        &self,
        operands: &Operands,
        which: usize,
        from: Ptr,
        [width, depth]: [usize; 2],
        workspace: Ptr,
    ) -> Block {
        let Matrix { row, column, .. } = self.matrices[which];
        let (factor, strides) = (
            which ^ usize::from(self.transposed),
            [[row, column], [column, row]][which],
        );
        // SAFETY: the block lies within the factor, and `factor_block_len` covers the widest.
        let (from, strides) =
            unsafe { operands.factor(factor, (from, strides), [width, depth], workspace) };
        let [across, along] = strides.map(|stride| stride * self.size as isize);
        Block {
            from,
            across,
            along,
            width,
            depth,
            to: workspace,
        }
    }

    /// Hands some of a part's rows to the epilogue.
    ///
    /// # Safety
    /// They must be complete in `c`, and the part and `workspace` this thread's.
    unsafe fn finish(&self, operands: &Operands, part: &Part, rows: Range<usize>, workspace: Ptr) {
        let first = [part.rows.start + rows.start, part.columns.start];
        let corner = self.locate(2, operands.writes[0], part.batch, first);
        let strides = [self.matrices[2].row, self.matrices[2].column];
        // SAFETY: these rows hold their finished sums, and lie within this thread's part.
        unsafe {
            operands.finish(
                (corner, strides),
                [rows.len(), part.columns.len()],
                workspace,
            )
        }
    }

    /// # Safety
    /// `a` must be that matrix among the `operands`, and `team` have this routine's workspace.
    unsafe fn pack_band(&self, operands: &Operands, a: Ptr, band: &Range<usize>, team: &mut Team) {
        let (shared, pieces) = (team.shared(), band.len().div_ceil(2 * PACKED_ROWS));
        team.each(
            self.batch * pieces,
            2 * PACKED_ROWS * self.k,
            |index, workspace| {
                let (batch, row) = (index / pieces, index % pieces * 2 * PACKED_ROWS);
                for Slab { indices, .. } in slabs(self.order, self.span, self.depth) {
                    let from = self.locate(0, a, batch, [band.start + row, indices.start]);
                    let to = shared + self.shared_panel(batch, &indices, row);
                    let shape = [(band.len() - row).min(2 * PACKED_ROWS), indices.len()];
                    // SAFETY: these rows and indices lie within `a`, and no two pieces share a panel.
                    unsafe {
                        let block = self.block(operands, 0, from, shape, workspace);
                        (self.kernels.pack_a)(&Block { to, ..block });
                    }
                }
            },
        );
    }

    /// # Safety
    /// These must be the three matrices, with `a` as [`Access`] has it, and the part and
    /// `workspace` this thread's.
    unsafe fn compute(
        &self,
        operands: &Operands,
        part: &Part,
        [a, b, c]: [Ptr; 3],
        workspace: Ptr,
    ) {
        let Part {
            batch,
            rows,
            columns,
            ..
        } = part;
        let ([_, packed, staged, _], size) = (self.regions(), self.size);
        let (direct, of_c) = (self.direct_columns(columns.len()), &self.matrices[2]);
        let corner = self.locate(2, c, *batch, [rows.start, columns.start]);
        let (staged_row, stack_row) = (
            self.staged_width() * size,
            columns.len().next_multiple_of(self.kernels.lanes) * size,
        );
        let first_staged = (workspace + packed).offset(-((direct * size) as isize));
        let roots = [
            Subtree {
                start: corner,
                row: of_c.row as usize * size,
            },
            Subtree {
                start: first_staged,
                row: staged_row,
            },
        ];
        let stack = Subtree {
            start: workspace + staged,
            row: stack_row,
        };
        // SAFETY: the caller owns the part, which lies within the matrices, and `regions` leaves
        // room for all that is in the workspace.
        unsafe {
            for slab in slabs(self.order, self.span, self.depth) {
                let mut b = self.locate(1, b, *batch, [slab.indices.start, columns.start]);
                if self.packs_b() {
                    let shape = [columns.len(), slab.indices.len()];
                    (self.kernels.pack_b)(&self.block(operands, 1, b, shape, workspace));
                    b = workspace;
                }
                self.sweep(operands, part, &slab, [a, b], (roots, stack), workspace);
            }
            if direct < columns.len() {
                let to = self.locate(2, c, *batch, [rows.start, columns.start + direct]);
                let from = (workspace + packed, [self.staged_width() as isize, 1]);
                let shape = [rows.len(), columns.len() - direct];
                copier(size)((to, [of_c.row, of_c.column]), from, shape);
                self.finish(operands, part, 0..rows.len(), workspace);
            }
        }
    }

    /// Multiplies the part's rows by the slab at `b`. `roots` are those of direct and staged columns.
    ///
    /// # Safety
    /// As for [`Self::compute`].
    unsafe fn sweep(
        &self,
        operands: &Operands,
        part @ &Part {
            batch,
            band,
            ref rows,
            ref columns,
        }: &Part,
        slab: &Slab,
        [a, b]: [Ptr; 2],
        (roots, stack): ([Subtree; 2], Subtree),
        workspace: Ptr,
    ) {
        let (kernels, size, panel) = (&self.kernels, self.size, self.kernels.columns());
        let (depth, direct) = (slab.indices.len(), self.direct_columns(columns.len()));
        let (a_row, packed) = (
            self.matrices[0].row * size as isize,
            workspace + self.regions()[0],
        );
        let first = match self.access {
            Access::PackedOnce => a + self.shared_panel(batch, &slab.indices, rows.start - band),
            _ => self.locate(0, a, batch, [rows.start, slab.indices.start]),
        };
        let mut tile = Tile {
            a,
            b,
            layout: self.layout(depth),
            depth,
            chain: self.order.block_len,
            resumes: slab.resumes,
            height: slab.height,
            merges: slab.merges,
            root: roots[0],
            stack,
            level_bytes: rows.len() * stack.row,
            row: 0,
            column: 0,
        };
        // The next tile's rows of `a` are fetched a share at a time.
        let next_row = if self.access == Access::InPlace {
            a_row
        } else {
            (depth * size) as isize
        };
        let share = (depth * size)
            .div_ceil(columns.len().div_ceil(panel))
            .next_multiple_of(CACHE_LINE);
        let fetches = matches!(self.access, Access::InPlace | Access::PackedOnce)
            && columns.len() >= 4 * panel;
        let b_column = if self.packs_b() { depth * size } else { size };
        let (is_last, mut computed) = (slab.indices.end == self.k && direct == columns.len(), a);
        while tile.row < rows.len() {
            let (row, left) = (tile.row, rows.len() - tile.row);
            let in_panels = |row: usize| (row / ROWS * ROWS * depth + row % ROWS) * size;
            tile.a = match self.access {
                Access::InPlace | Access::Narrow { .. } => first.offset(row as isize * a_row),
                Access::PackedOnce => first + in_panels(row),
                Access::PackedByEachBlock | Access::Computed => {
                    if row.is_multiple_of(PACKED_ROWS) {
                        let (from, width) =
                            (first.offset(row as isize * a_row), PACKED_ROWS.min(left));
                        // SAFETY: these rows lie within the part, and `regions` leaves room to pack them.
                        unsafe {
                            let block = self.block(operands, 0, from, [width, depth], workspace);
                            computed = block.from;
                            if self.access == Access::PackedByEachBlock {
                                (kernels.pack_a)(&Block {
                                    to: packed,
                                    ..block
                                });
                            }
                        }
                    }
                    match self.access {
                        Access::Computed => computed + row % PACKED_ROWS * depth * size,
                        _ => packed + in_panels(row % PACKED_ROWS),
                    }
                }
            };
            let kind = HEIGHTS.iter().take_while(|&&height| height > left).count();
            let mut fetched = if fetches { 0 } else { depth * size };
            for run in runs_of(panel, 0..columns.len()) {
                let until = (fetched + share).min(depth * size);
                while fetched < until {
                    (ROWS..2 * ROWS).for_each(|nth| {
                        (tile.a.offset(nth as isize * next_row) + fetched).prefetch_far()
                    });
                    fetched += CACHE_LINE;
                }
                (tile.b, tile.column) = (b + run.start * b_column, run.start * size);
                tile.root = roots[usize::from(run.start >= direct)];
                let vectors = match run.len() == panel {
                    true => kernels.tiles.len(),
                    false => run.len().div_ceil(kernels.lanes),
                };
                // SAFETY: the tile lies in this thread's part or its padding, with both factors ready.
                unsafe { kernels.tiles[vectors - 1][kind](&tile) };
            }
            tile.row += HEIGHTS[kind];
            if is_last && (tile.row.is_multiple_of(PACKED_ROWS) || tile.row == rows.len()) {
                let finished = row - row % PACKED_ROWS..tile.row;
                // SAFETY: the last slab has just written these rows straight to `c`.
                unsafe { self.finish(operands, part, finished, workspace) };
            }
        }
    }
}

impl Routine for DenseGemm {
    fn workspace(&self) -> Workspace {
        let shared = match self.access {
            Access::PackedOnce => self.shared_panel(self.batch, &(0..0), 0),
            _ => 0,
        };
        Workspace {
            per_thread: self.regions()[3],
            shared,
        }
    }

    fn factor_block_len(&self) -> usize {
        self.largest_block().1.max(2 * PACKED_ROWS) * self.depth
    }

    unsafe fn run(&self, whole: &Operands, team: &mut Team) -> Result<()> {
        let is_narrow = self.column_blocks > 1 && self.largest_block().1 < MIN_EPILOGUE_COLUMNS;
        let (Operands { reads, writes, .. }, first) = (whole, usize::from(self.transposed));
        let operands = &Operands {
            epilogue: whole.epilogue.filter(|_| !is_narrow),
            ..*whole
        };
        let mut bases = [reads[first], reads[1 - first], writes[0]];
        for band in (0..self.bands).map(|nth| cut(&(0..self.m), ROWS, self.bands, nth)) {
            if self.access == Access::PackedOnce {
                // SAFETY: `a` is among the operands, and the shared workspace holds a band's panels.
                unsafe { self.pack_band(operands, reads[first], &band, team) };
                bases[0] = team.shared();
            }
            team.each(self.blocks(), self.block_cost(), |index, workspace| {
                // SAFETY: the blocks of `c` are disjoint, and each is in one task.
                unsafe { self.compute(operands, &self.part(&band, index), bases, workspace) };
            });
        }
        if is_narrow {
            // SAFETY: every band is complete.
            unsafe { whole.finish_all(self.batch * self.m * self.n, team) };
        }
        Ok(())
    }
}
