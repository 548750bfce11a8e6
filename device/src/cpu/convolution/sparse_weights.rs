//! The gradient by the weights, where the features are mostly zero, or the filters few.
//!
//! The images are turned so that a pixel's channels are neighbours, and a window is then covered by
//! a few vectors. Each filter has a list of its nonzero features, each with the offset of its window.

use std::ops::Range;

use super::{
    Geometry,
    chains::{Blocks, Chains},
    offsets,
};
use crate::cpu::{
    Operands,
    memory::{CACHE_LINE, Ptr},
    pack::Block,
    sparse::{Lists, RowOrder, SIZE, Scatter, Sift, SparseLoops, SparseRoutine, VECTORS, cost},
    team::{Team, Workspace, runs_of, share},
};

const MAX_BLOCK_FILTERS: usize = 64;
/// Keeps a block's sums in the second-level cache.
const MAX_BLOCK_BYTES: usize = 256 << 10;
/// Bounds the lists.
const MAX_POSITIONS: usize = 1024;

pub struct SparseWeights {
    geometry: Geometry,
    loops: SparseLoops,
    chains: Chains,
    /// Elements from one turned pixel to the next.
    pitch: usize,
    /// The offset in a window of each vector, in bytes, and the panels that they fall into.
    vectors: Vec<usize>,
    panels: usize,
    /// For each panel, the weights of a filter that it holds, with the lane of each.
    lanes: Vec<Vec<[usize; 2]>>,
    /// In a block.
    block_filters: usize,
    block_panels: usize,
    /// Images that are swept together, or else positions of one image; and their offsets.
    bundle: usize,
    run: usize,
    offsets: Vec<u32>,
    /// The offset of each filter in a panel of sums.
    rows: Vec<usize>,
}

impl SparseWeights {
    pub(super) fn new(of: Geometry, loops: SparseLoops, chains: Chains) -> Option<Self> {
        // Pixels that lie a large power of two apart would evict each other.
        let pitch = of.channels
            + if of.channels.is_multiple_of(128) {
                CACHE_LINE / SIZE
            } else {
                0
            };
        let (mut starts, mut weights) = (Vec::new(), Vec::<Vec<_>>::new());
        for (tap, pixel) in of.taps.iter().enumerate() {
            for channel in 0..of.channels {
                let at = pixel * pitch + channel;
                if starts.last().is_none_or(|start| at >= start + loops.lanes) {
                    starts.push(at);
                    weights.push(Vec::new());
                }
                weights
                    .last_mut()?
                    .push([channel * of.taps.len() + tap, at - starts.last()?]);
            }
        }
        let panels = starts.len().div_ceil(VECTORS);
        let lanes_of = |panel: usize| {
            let vectors = weights[share(starts.len(), panels, panel)]
                .iter()
                .enumerate();
            Vec::from_iter(vectors.flat_map(|(vector, own)| {
                own.iter()
                    .map(move |&[weight, lane]| [weight, vector * loops.lanes + lane])
            }))
        };

        let (positions, row_bytes) = (of.positions.len(), loops.width() * SIZE);
        let fitting =
            (loops.depth * loops.width() * 3 / 4 / pitch.min(loops.width())).min(MAX_POSITIONS);
        let bundle = (fitting / positions).clamp(1, chains.longest());
        let windows = offsets(bundle, of.groups * of.plane, &of.positions).ok()?;
        let even = |count: usize, most: usize| count.div_ceil(count.div_ceil(most));
        let block_filters = even(of.filters, MAX_BLOCK_FILTERS);
        let mut routine = Self {
            lanes: (0..panels).map(lanes_of).collect(),
            vectors: starts.iter().map(|start| start * SIZE).collect(),
            offsets: Sift::table(windows.iter().map(|pixel| pixel * pitch * SIZE))?,
            rows: (0..block_filters)
                .map(|filter| filter * row_bytes)
                .collect(),
            block_panels: even(panels, MAX_BLOCK_BYTES / (block_filters * row_bytes)),
            run: even(positions, fitting),
            geometry: of,
            loops,
            chains,
            pitch,
            panels,
            block_filters,
            bundle,
        };
        while chains.wants_more(routine.blocks()) && routine.block_filters >= 32 {
            routine.block_filters = routine.block_filters.div_ceil(2);
        }
        Some(routine)
    }

    /// A block's group, filters and panels.
    fn locate(&self, block: usize) -> (usize, Range<usize>, Range<usize>) {
        let cut = |count: usize, len: usize, index: usize| {
            let first = index % count.div_ceil(len) * len;
            (first..count.min(first + len), index / count.div_ceil(len))
        };
        let (panels, rest) = cut(self.panels, self.block_panels, block);
        let (filters, group) = cut(self.geometry.filters, self.block_filters, rest);
        (group, filters, panels)
    }

    /// Elements in one panel of a block's sums.
    fn panel_len(&self) -> usize {
        self.block_filters * self.loops.width()
    }

    /// The bytes of one group of one turned image.
    fn image_bytes(&self) -> usize {
        self.geometry.plane * self.pitch * SIZE
    }

    /// Where the turned images start in the shared workspace.
    fn turned_offset(&self) -> usize {
        self.chains
            .workspace(self)
            .shared
            .next_multiple_of(CACHE_LINE)
    }
}

impl Blocks for SparseWeights {
    fn blocks(&self) -> usize {
        let of = &self.geometry;
        of.groups
            * of.filters.div_ceil(self.block_filters)
            * self.panels.div_ceil(self.block_panels)
    }

    fn block_len(&self) -> usize {
        self.block_panels * self.panel_len()
    }

    fn scratch_bytes(&self) -> usize {
        Lists::bytes(
            self.block_filters,
            self.block_filters * self.bundle * self.run,
        )
    }

    fn cost(&self) -> usize {
        4 * self.block_filters * self.block_panels * self.geometry.positions.len()
    }

    unsafe fn chain(
        &self,
        block: usize,
        chain: Range<usize>,
        [turned, features, sums, scratch]: [Ptr; 4],
    ) {
        let (of, loops, (group, filters, panels)) =
            (&self.geometry, &self.loops, self.locate(block));
        let (lists, rows) = (
            Lists::at(scratch, self.block_filters),
            &self.rows[..filters.len()],
        );
        // SAFETY: `Chains` gives this thread a block of sums and the scratch for its lists. A
        // window's vectors end at most one past the last image, where there is room.
        unsafe {
            sums.slice_mut::<f32>(self.block_len()).fill(0.0);
            for bundle in runs_of(self.bundle, chain) {
                let pixels = turned + (bundle.start * of.groups + group) * self.image_bytes();
                let planes = features + of.feature_offset(bundle.start, group, filters.start);
                for run in runs_of(self.run, 0..of.positions.len()) {
                    (loops.sift)(&Sift {
                        from: planes + run.start * SIZE,
                        rows: filters.len(),
                        len: bundle.len() * run.len(),
                        run: run.len(),
                        row_stride: of.feature_offset(0, 0, 1) as isize,
                        layout: RowOrder::Joined {
                            stride: of.feature_offset(1, 0, 0),
                        },
                        offsets: self.offsets[run.start..].as_ptr(),
                        to: lists,
                    });
                    for (nth, panel) in panels.clone().enumerate() {
                        let vectors = &self.vectors[share(self.vectors.len(), self.panels, panel)];
                        let factors =
                            std::array::from_fn(|at| pixels + *vectors.get(at).unwrap_or(&0));
                        let first = sums + nth * self.panel_len() * SIZE;
                        let sums =
                            std::array::from_fn(|vector| first + vector * loops.lanes * SIZE);
                        loops.scatter[vectors.len() - 1](&Scatter {
                            lists,
                            rows,
                            factors,
                            sums,
                            adds: false,
                        });
                    }
                }
            }
        }
    }

    unsafe fn store(&self, block: usize, sums: Ptr, weights: Ptr) {
        let (of, (group, filters, panels)) = (&self.geometry, self.locate(block));
        for (row, filter) in filters.enumerate() {
            let to = (weights + of.filter_offset(group, filter)).cast::<f32>();
            for (nth, lanes) in self.lanes[panels.clone()].iter().enumerate() {
                let from = (sums + nth * self.panel_len() * SIZE + self.rows[row]).cast::<f32>();
                // SAFETY: `Chains` gives this thread the block's filters, whose weights these are.
                lanes.iter().for_each(|&[weight, lane]| unsafe {
                    to.add(weight).write(from.add(lane).read())
                });
            }
        }
    }
}

impl SparseRoutine for SparseWeights {
    fn workspace(&self) -> Workspace {
        let of = &self.geometry;
        let turned = of.images * of.groups * self.image_bytes() + self.loops.lanes * SIZE;
        Workspace {
            shared: self.turned_offset() + turned,
            ..self.chains.workspace(self)
        }
    }

    fn break_even(&self) -> f32 {
        let (of, panels) = (&self.geometry, self.panels as f32);
        // For one feature.
        let dense =
            (of.filter_len() * of.filters.div_ceil(self.loops.lanes)) as f32 / of.filters as f32;
        let lists = panels * cost::LIST / (self.bundle * self.run) as f32;
        (dense - cost::SIFT / 2.0 - lists) / (panels * VECTORS as f32 * cost::ENTRY)
    }

    unsafe fn attempt(&self, Operands { reads, writes, .. }: &Operands, team: &mut Team) -> bool {
        let (of, loops) = (&self.geometry, &self.loops);
        let (turned, len) = (team.shared() + self.turned_offset(), of.channels * of.plane);
        let is_finite = team.all(of.images * of.groups, 4 * len, |unit, _| {
            let (from, to) = (
                reads[0] + unit * len * SIZE,
                turned + unit * self.image_bytes(),
            );
            let [across, along] = [of.plane, self.pitch].map(|stride| (stride * SIZE) as isize);
            let block = Block {
                from,
                across,
                along,
                width: of.channels,
                depth: of.plane,
                to,
            };
            // SAFETY: this group of this image exists, and its place is this task's.
            unsafe {
                match of.channels {
                    1 => to.copy_from(from, len * SIZE),
                    _ => (loops.flip)(&block),
                }
                loops.all_finite(from, len)
            }
        });
        // SAFETY: every image has been turned, and the team has the chains' workspace before those.
        is_finite
            && unsafe {
                self.chains.run(self, [turned, reads[1], writes[0]], team);
                !loops.any_negative_zero(writes[0], of.groups * of.filters * of.filter_len())
            }
    }
}
