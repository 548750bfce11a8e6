//! A grid's product in float32, float64 or integers, and how it is dealt out to blocks of threads.

use super::SumOrder;
use crate::view::{Axes, Axis, View, coalesce, count};

/// About what keeps a large GPU busy.
const BUSY_BLOCKS: usize = 120;
/// A split with fewer terms would not repay the storing of its result.
const LEAST_SPLIT_TERMS: usize = 128;

/// From the one that does most for each load, to the one that has most threads.
const TILINGS: [Tiling; 5] = [
    Tiling::new([128, 128], [8, 8], 16),
    Tiling::new([64, 64], [8, 4], 32),
    Tiling::new([64, 32], [4, 4], 32),
    Tiling::new([32, 32], [4, 2], 32),
    Tiling::new([16, 16], [2, 1], 64),
];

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

    pub fn threads(self) -> usize {
        self.block[0] / self.thread[0] * self.block[1] / self.thread[1]
    }
}

impl Gemm {
    pub(crate) fn new(operands: [[impl IntoIterator<Item = Axis>; 3]; 3], order: SumOrder) -> Self {
        let mut gemm = Self {
            operands: operands.map(|axes| axes.map(coalesce)),
            order,
            split_slots: 1,
            tiling: TILINGS[0],
        };
        let [_, m, _, n] = gemm.lengths();
        for tiling in TILINGS {
            (gemm.tiling, gemm.split_slots) = (tiling, order.slots().next_power_of_two());
            while gemm.blocks() < BUSY_BLOCKS
                && order.terms_of(0..gemm.split_slots / 2).len() >= LEAST_SPLIT_TERMS
            {
                gemm.split_slots /= 2;
            }
            let is_filled = m > tiling.block[0] / 2 && n > tiling.block[1] / 2;
            if is_filled && gemm.blocks() >= BUSY_BLOCKS {
                break;
            }
        }
        gemm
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
