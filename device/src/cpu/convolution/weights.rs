//! The gradient by the weights. Rows are a filter's weights, and chains run over a few images.

use std::ops::Range;

use croton_graph::Result;

use super::{
    Geometry, RUN_BYTES,
    chains::{Blocks, Chains},
    offsets,
    sweep::{ROWS, Sweep},
};
use crate::cpu::{
    Operands, Routine,
    memory::Ptr,
    team::{Team, Workspace, runs_of},
};

/// Keeps a block's sums in the second-level cache.
const MAX_BLOCK_BYTES: usize = 96 << 10;
/// Each block packs the features again, which fewer rows would not repay.
const MIN_BLOCK_ROWS: usize = 8 * ROWS;

pub struct Weights {
    geometry: Geometry,
    chains: Chains,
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
}

impl Weights {
    pub(super) fn new(of: Geometry, chains: Chains) -> Result<Self> {
        let (len, row_bytes) = (of.filter_len(), of.loops.row_bytes());
        let bundle = (RUN_BYTES / row_bytes / of.positions.len()).clamp(1, chains.longest());
        let mut weights = Self {
            rows: of.filter_offsets()?,
            steps: offsets(bundle, of.groups * of.channels * of.plane, &of.positions)?,
            bundle,
            run: of.run_len(of.positions.len()),
            panels: of.loops.panels(of.filters),
            block: len.div_ceil(len.div_ceil(MAX_BLOCK_BYTES / row_bytes)),
            chains,
            geometry: of,
        };
        while chains.wants_more(weights.blocks()) && weights.block >= 2 * MIN_BLOCK_ROWS {
            weights.block = weights.block.div_ceil(2);
        }
        Ok(weights)
    }

    /// The most threads that it can use.
    pub(super) fn tasks(&self) -> usize {
        self.blocks() * self.chains.count()
    }

    /// A block's group, filters and rows.
    fn locate(&self, block: usize) -> (usize, Range<usize>, Range<usize>) {
        let (of, per_panel) = (&self.geometry, self.rows.len().div_ceil(self.block));
        let (first, panel) = (block % per_panel * self.block, block / per_panel);
        let filters = of.loops.panel(panel % self.panels, of.filters);
        (
            panel / self.panels,
            filters,
            first..self.rows.len().min(first + self.block),
        )
    }
}

impl Blocks for Weights {
    fn blocks(&self) -> usize {
        self.geometry.groups * self.panels * self.rows.len().div_ceil(self.block)
    }

    fn block_len(&self) -> usize {
        self.block * self.geometry.loops.width()
    }

    /// A bundle's features, packed.
    fn scratch_bytes(&self) -> usize {
        self.bundle * self.run * self.geometry.loops.row_bytes()
    }

    fn cost(&self) -> usize {
        self.geometry
            .cost(self.block, self.geometry.positions.len())
    }

    unsafe fn chain(
        &self,
        block: usize,
        chain: Range<usize>,
        [images, features, sums, packed]: [Ptr; 4],
    ) {
        let (of, (group, filters, rows)) = (&self.geometry, self.locate(block));
        let (positions, mut resume) = (of.positions.len(), false);
        for bundle in runs_of(self.bundle, chain) {
            for run in runs_of(self.run, 0..positions) {
                let sweep = Sweep {
                    a: images + of.image_offset(bundle.start, group),
                    rows: &self.rows[rows.clone()],
                    steps: &self.steps[run.start..][..bundle.len() * run.len()],
                    b: packed,
                    c: sums,
                    scatters: None,
                    resume,
                };
                // SAFETY: a row plus a step lies within the bundle, and `Chains` gives this thread
                // the block of sums and the room to pack.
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

    unsafe fn store(&self, block: usize, sums: Ptr, weights: Ptr) {
        let (of, (group, filters, rows)) = (&self.geometry, self.locate(block));
        let to = weights + of.filter_offset(group, filters.start) + rows.start * of.loops.size;
        // SAFETY: `Chains` gives this thread the finished block, and these rows of its filters.
        unsafe {
            of.loops
                .unpack((to, self.rows.len()), sums, [filters.len(), rows.len()])
        };
    }
}

impl Routine for Weights {
    fn workspace(&self) -> Workspace {
        self.chains.workspace(self)
    }

    unsafe fn run(&self, Operands { reads, writes, .. }: &Operands, team: &mut Team) -> Result<()> {
        // SAFETY: these are the images, the features and the weights, and `workspace` asked for the
        // chains' own.
        unsafe { self.chains.run(self, [reads[0], reads[1], writes[0]], team) };
        Ok(())
    }
}
