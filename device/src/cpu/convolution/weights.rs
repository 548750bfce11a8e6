//! The gradient by the weights. Rows are a filter's weights, and chains run over a shard's images.
//!
//! A task makes one block of the result for a whole subtree of shards. A second pass joins those.

use std::ops::Range;

use croton_graph::{DType, Result, ops::ReduceOp};

use super::{
    Geometry, RUN_BYTES, offsets,
    sweep::{ROWS, Sweep},
};
use crate::cpu::{
    Operands, Routine, Target,
    fused::Fold,
    memory::Ptr,
    team::{Team, Workspace, runs_of},
    tree::Tree,
};

/// Keeps a block's sums in the second-level cache.
const MAX_BLOCK_BYTES: usize = 96 << 10;
/// Each block packs the features again, which fewer rows would not repay.
const MIN_BLOCK_ROWS: usize = 8 * ROWS;
const TASKS_PER_THREAD: usize = 4;

pub struct Weights {
    geometry: Geometry,
    sum: Fold,
    rows: Vec<usize>,
    /// The offsets of all positions in a bundle of images.
    steps: Vec<usize>,
    /// Images that are swept together, since they are small.
    bundle: usize,
    /// Positions of an image that are swept together: all, unless a bundle is one image.
    run: usize,
    /// Panels of filters in a group.
    panels: usize,
    /// Rows in a block.
    block: usize,
    /// Images in a shard, and in a task's subtree of shards.
    shard: usize,
    subtree: usize,
}

impl Weights {
    pub(super) fn new(of: Geometry, shard: usize, dtype: DType, target: Target) -> Result<Self> {
        let (len, row_bytes) = (of.filter_len(), of.loops.row_bytes());
        let bundle = (RUN_BYTES / row_bytes / of.positions.len()).clamp(1, shard);
        let mut weights = Self {
            sum: Fold::new(ReduceOp::Sum, dtype, target.simd)?,
            rows: of.filter_offsets()?,
            steps: offsets(bundle, of.groups * of.channels * of.plane, &of.positions)?,
            bundle,
            run: of.run_len(of.positions.len()),
            panels: of.loops.panels(of.filters),
            block: len.div_ceil(len.div_ceil(MAX_BLOCK_BYTES / row_bytes)),
            shard,
            subtree: shard * of.images.div_ceil(shard).next_power_of_two(),
            geometry: of,
        };
        while target.threads > 1 && weights.tasks() < target.threads * TASKS_PER_THREAD {
            if weights.subtree > shard {
                weights.subtree /= 2;
            } else if weights.block >= 2 * MIN_BLOCK_ROWS {
                weights.block = weights.block.div_ceil(2);
            } else {
                break;
            }
        }
        Ok(weights)
    }

    /// In all groups and panels.
    fn blocks(&self) -> usize {
        self.geometry.groups * self.panels * self.rows.len().div_ceil(self.block)
    }

    fn subtrees(&self) -> usize {
        self.geometry.images.div_ceil(self.subtree)
    }

    fn tasks(&self) -> usize {
        self.blocks() * self.subtrees()
    }

    fn block_bytes(&self) -> usize {
        self.block * self.geometry.loops.row_bytes()
    }

    fn packed_bytes(&self) -> usize {
        self.bundle * self.run * self.geometry.loops.row_bytes()
    }

    /// A block's group, filters and rows.
    fn locate(&self, block: usize) -> (usize, Range<usize>, Range<usize>) {
        let (of, per_panel) = (&self.geometry, self.rows.len().div_ceil(self.block));
        let (first, panel) = (block % per_panel * self.block, block / per_panel);
        let filters = of.loops.panel(panel % self.panels, of.filters);
        (panel / self.panels, filters, first..self.rows.len().min(first + self.block))
    }

    /// # Safety
    /// `workspace` must be this thread's.
    unsafe fn tree_in(&self, workspace: Ptr) -> Tree {
        let width = self.block * self.geometry.loops.width();
        // SAFETY: `workspace` has room for the deepest tree after the packed features.
        unsafe { Tree::new(self.sum, workspace + self.packed_bytes(), width) }
    }

    /// One block's chains over one shard.
    ///
    /// # Safety
    /// These must be the two inputs, and `sums` and `packed` this thread's, with room for a block
    /// and for a bundle's features.
    unsafe fn chain(
        &self,
        block: usize,
        shard: Range<usize>,
        [images, features, sums, packed]: [Ptr; 4],
    ) {
        let (of, (group, filters, rows)) = (&self.geometry, self.locate(block));
        let (positions, mut resume) = (of.positions.len(), false);
        for bundle in runs_of(self.bundle, shard) {
            for run in runs_of(self.run, 0..positions) {
                let sweep = Sweep {
                    a: images + of.image_offset(bundle.start, group),
                    rows: &self.rows[rows.clone()],
                    steps: &self.steps[run.start..][..bundle.len() * run.len()],
                    b: packed,
                    c: sums,
                    scatters: false,
                    resume,
                };
                // SAFETY: the caller's promise; a row plus a step lies within the bundle.
                unsafe {
                    for (nth, image) in bundle.clone().enumerate() {
                        let plane = features + of.feature_offset(image, group, filters.start);
                        let from = (plane + run.start * of.loops.size, [positions, 1]);
                        let to = packed + nth * run.len() * of.loops.row_bytes();
                        of.loops.pack(to, from, [filters.len(), run.len()]);
                    }
                    of.loops.sweep(filters.len(), &sweep);
                }
                resume = true;
            }
        }
    }

    /// # Safety
    /// `sums` must be a finished block, and its part of `weights` this thread's.
    unsafe fn store(&self, block: usize, sums: Ptr, weights: Ptr) {
        let (of, (group, filters, rows)) = (&self.geometry, self.locate(block));
        let to = weights + of.filter_offset(group, filters.start) + rows.start * of.loops.size;
        // SAFETY: the caller's promise.
        unsafe { of.loops.unpack((to, self.rows.len()), sums, [filters.len(), rows.len()]) };
    }
}

impl Routine for Weights {
    fn workspace(&self) -> Workspace {
        let depth = Tree::depth(self.geometry.images.div_ceil(self.shard));
        Workspace {
            per_thread: self.packed_bytes() + depth * self.block_bytes(),
            shared: if self.subtrees() > 1 { self.tasks() * self.block_bytes() } else { 0 },
        }
    }

    unsafe fn run(&self, Operands { reads, writes }: &Operands, team: &mut Team) -> Result<()> {
        let (of, partials, blocks) = (&self.geometry, team.shared(), self.blocks());
        let cost = of.cost(self.block, self.subtree.min(of.images) * of.positions.len());
        team.split(self.tasks(), cost, &|tasks, workspace| {
            for task in tasks {
                let (block, first) = (task % blocks, task / blocks * self.subtree);
                // SAFETY: the workspace is this thread's, and so is the task's block or partial.
                unsafe {
                    let mut tree = self.tree_in(workspace);
                    for shard in runs_of(self.shard, first..of.images.min(first + self.subtree)) {
                        self.chain(block, shard, [reads[0], reads[1], tree.next_leaf(), workspace]);
                        tree.push();
                    }
                    if self.subtrees() == 1 {
                        self.store(block, tree.finish(), writes[0]);
                    } else {
                        let partial = partials + task * self.block_bytes();
                        partial.copy_from(tree.finish(), self.block_bytes());
                    }
                }
            }
        });
        if self.subtrees() > 1 {
            team.split(blocks, self.subtrees() * self.block_bytes(), &|run, workspace| {
                for block in run {
                    // SAFETY: every partial is written, and the block is this thread's.
                    unsafe {
                        let mut tree = self.tree_in(workspace);
                        for task in (block..self.tasks()).step_by(blocks) {
                            tree.push_copy(partials + task * self.block_bytes());
                        }
                        self.store(block, tree.finish(), writes[0]);
                    }
                }
            });
        }
        Ok(())
    }
}
