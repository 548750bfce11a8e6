//! A grid's product in float32, float64 or integers, and how it is dealt out to blocks of threads.

use super::SumOrder;
use crate::view::{Axes, Axis, View, coalesce, count};

/// The figures below are an H100's. They decide only speed.
const PROCESSORS: usize = 132;
/// With so many blocks, more would not make the processors finish together.
const ENOUGH_BLOCKS: usize = 4 * PROCESSORS;
/// The registers for a thread's sums and its waiting subtrees. If those need more, they wait in memory.
const SUM_REGISTERS: usize = 128;

/// Each with the nanoseconds that a block takes for one term.
const TILINGS: [(Tiling, f32); 6] = [
    (Tiling::new([128, 64], [8, 8], 16), 52.0),
    (Tiling::new([64, 64], [8, 4], 32), 30.0),
    (Tiling::new([32, 32], [4, 4], 32), 8.8),
    (Tiling::new([32, 32], [2, 2], 64), 12.0),
    (Tiling::new([16, 16], [2, 1], 128), 5.0),
    (Tiling::new([8, 16], [1, 1], 128), 3.2),
];
/// Smaller blocks leave some of a processor's schedulers idle, and so count as at least this many waves.
const BUSY_THREADS: usize = 128;
const LEAST_SMALL_WAVES: f32 = 2.25;
/// Beside another kernel, one wave of large blocks lands unevenly on the processors. It counts as this many.
const UNEVEN_WAVE: f32 = 1.3;
const LARGE_BLOCK_SUMS: usize = 64 * 64;
/// In nanoseconds: to wait for a slab, to launch the sum of the splits, and for each of their elements.
const SLAB_TIME: f32 = 400.0;
const LAUNCH_TIME: f32 = 1000.0;
const SPLIT_ELEMENT_TIME: f32 = 0.003;
/// To set a chain's sums aside in memory takes as long as this many terms.
const SPILL_TERMS: usize = 16;

/// A matrix product whose indices may each stand for several axes. So a convolution is one, with no
/// im2col in memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gemm {
    /// The axes behind the batch, the rows and the columns of each factor, and of the result.
    pub operands: [[Axes; 3]; 3],
    pub order: SumOrder,
    /// Split-K: each run of this many of the order's slots, a power of two, gives a result of its own.
    /// Those lie one after another. One that has no terms holds -0.
    pub split_slots: usize,
    pub tiling: Tiling,
}

/// It decides only speed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tiling {
    /// The rows and the columns of the result that a block makes, and that a thread does.
    pub block: [usize; 2],
    pub thread: [usize; 2],
    /// The most terms of 4 bytes that a block fetches at once.
    pub depth: usize,
}

impl Tiling {
    const fn new(block: [usize; 2], thread: [usize; 2], depth: usize) -> Self {
        Self {
            block,
            thread,
            depth,
        }
    }

    /// Of a thread.
    fn sums(self) -> usize {
        self.thread[0] * self.thread[1]
    }

    pub fn threads(self) -> usize {
        self.block[0] * self.block[1] / self.sums()
    }
}

impl Gemm {
    pub(crate) fn new(operands: [[impl IntoIterator<Item = Axis>; 3]; 3], order: SumOrder) -> Self {
        let mut gemm = Self {
            operands: operands.map(|axes| axes.map(coalesce)),
            order,
            split_slots: 1,
            tiling: TILINGS[0].0,
        };
        let mut best = (f32::INFINITY, gemm.tiling, 1);
        for (tiling, term_time) in TILINGS {
            gemm.tiling = tiling;
            for level in (0..=order.slots().next_power_of_two().ilog2()).rev() {
                gemm.split_slots = 1 << level;
                let time = gemm.time(term_time);
                if time < best.0 {
                    best = (time, tiling, gemm.split_slots);
                }
                if gemm.blocks() >= ENOUGH_BLOCKS {
                    break;
                }
            }
        }
        (_, gemm.tiling, gemm.split_slots) = best;
        gemm
    }

    /// About how many nanoseconds it takes.
    fn time(&self, term_time: f32) -> f32 {
        let ([batch, m, _, n], chain) = (self.lengths(), self.order.block_len);
        let (terms, depth) = (
            self.order.terms_of(0..self.split_slots).len(),
            self.depth(4),
        );
        let chains = terms.div_ceil(chain);
        let slabs = (chains * chain.div_ceil(depth)).min(terms.div_ceil(depth) + chains - 1);
        let spills = if self.waits_in_registers(4) {
            0
        } else {
            chains
        };
        // To start and to store take longer, the more sums a thread has.
        let steps = slabs * depth + spills * SPILL_TERMS + self.tiling.sums() / 4;
        let [rows, columns] = self.tiling.block;
        let waves = match self.blocks().div_ceil(PROCESSORS) {
            1 if rows * columns >= LARGE_BLOCK_SUMS => UNEVEN_WAVE,
            1 | 2 if self.tiling.threads() < BUSY_THREADS => LEAST_SMALL_WAVES,
            waves => waves as f32,
        };
        let busy = waves * steps as f32 * term_time;
        let summing = match self.splits() {
            1 => 0.0,
            splits => LAUNCH_TIME + splits as f32 * (batch * m * n) as f32 * SPLIT_ELEMENT_TIME,
        };
        busy.max(slabs as f32 * SLAB_TIME) + summing
    }

    /// The terms of a slab, given the bytes that each takes: no more than a chain has, and enough for
    /// each thread to fetch one.
    pub fn depth(&self, size: usize) -> usize {
        let Tiling { block, depth, .. } = self.tiling;
        let least = (self.tiling.threads() / block[0].min(block[1])).max(8);
        let most = depth * 4 / size.max(4);
        self.order
            .block_len
            .next_power_of_two()
            .min(most)
            .max(least)
    }

    /// Whether a thread has the registers for its waiting subtrees, given the bytes of an element.
    pub fn waits_in_registers(&self, size: usize) -> bool {
        let levels = self.split_slots.ilog2() as usize;
        (levels + 1) * self.tiling.sums() * size.div_ceil(4) <= SUM_REGISTERS
    }

    /// From views whose last two axes are the rows and the columns.
    pub(crate) fn of_matrices(views: [&View; 3], order: SumOrder) -> Self {
        let operands = views.map(|view| {
            let (batch, matrix) = view.axes.split_at(view.axes.len() - 2);
            [batch, &matrix[..1], &matrix[1..]].map(|axes| axes.iter().copied())
        });
        Self::new(operands, order)
    }

    /// The lengths of the batch, `m`, `k` and `n`.
    pub fn lengths(&self) -> [usize; 4] {
        let [[batch, m, k], [.., n], _] = &self.operands;
        [batch, m, k, n].map(|axes| count(axes))
    }

    pub fn splits(&self) -> usize {
        self.order.slots().div_ceil(self.split_slots)
    }

    /// The tiles down one matrix of the result, and across it.
    pub fn tiles(&self) -> [usize; 2] {
        let ([_, m, _, n], [rows, columns]) = (self.lengths(), self.tiling.block);
        [m.div_ceil(rows), n.div_ceil(columns)]
    }

    /// Of threads, in all splits.
    pub fn blocks(&self) -> usize {
        self.splits() * self.lengths()[0] * self.tiles().iter().product::<usize>()
    }
}
