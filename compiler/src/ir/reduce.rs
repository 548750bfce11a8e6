//! Which elements a reduction combines, and in what order. That is the reference evaluator's.

use std::ops::Range;

use croton_graph::ops::{REDUCE_BLOCK, REDUCE_CHAIN};

use crate::view::{Axes, coalesce, count, row_major};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reduce {
    /// Both step through the row-major index of the elements.
    pub kept: Axes,
    pub reduced: Axes,
    /// Whether the last axis is reduced, so that a leaf is a folded block, and not a chain.
    pub folds: bool,
    /// Each run of this many of a result's elements is reduced apart, and those are combined in the
    /// fixed tree.
    pub shard_len: usize,
    /// Whether the elements are subtrees that an earlier pass on a grid left, and so form no chains.
    pub finishes: bool,
}

/// A block takes this many leaves of a result, unless it can take them all.
const LEAVES_IN_A_BLOCK: usize = 16;
const MOST_CHAINS_IN_A_BLOCK: usize = 32;
/// For so many chains of a result, blocks take fewer each, so that there are enough blocks.
const FEWER_CHAINS: Range<usize> = 33..4096;
/// With so many rows, each of up to so many leaves gets a block to itself.
const ROWS_FOR_A_GPU: usize = 64;
const MOST_LEAVES_OF_A_ROW: usize = 256;

/// How a reduction is dealt out on a grid. Padded with the identity, the trees of all its shards join
/// into one.
#[derive(Clone, Copy, Debug)]
pub struct ReduceGrid {
    /// The most elements in a leaf.
    pub leaf_len: usize,
    /// The leaves from the start of one shard to the next.
    pub per_shard: usize,
    /// The leaves of one result in a block, which form a whole subtree.
    pub per_block: usize,
    /// The blocks that share one result. If there are several, each leaves its subtree.
    pub groups: usize,
}

impl Reduce {
    /// In one shard.
    pub(crate) fn new(shape: &[usize], axes: &[usize]) -> Self {
        let all = row_major(shape);
        let those = |reduced: bool| {
            coalesce(
                (0..all.len())
                    .filter(|axis| axes.contains(axis) == reduced)
                    .map(|i| all[i]),
            )
        };
        let (kept, reduced) = (those(false), those(true));
        Self {
            shard_len: count(&reduced),
            kept,
            reduced,
            folds: axes.last() == Some(&(shape.len() - 1)),
            finishes: false,
        }
    }

    pub fn results(&self) -> usize {
        count(&self.kept)
    }

    /// The elements of one result.
    pub fn length(&self) -> usize {
        count(&self.reduced)
    }

    pub fn grid(&self) -> ReduceGrid {
        let (length, results) = (self.length(), self.results());
        let leaf_len = match (self.folds, self.finishes) {
            (true, _) => REDUCE_BLOCK,
            // Any subtree can be a thread's, and a few loads each take the least time.
            (_, true) => {
                (length.next_power_of_two() / MOST_CHAINS_IN_A_BLOCK).clamp(8, REDUCE_CHAIN)
            }
            _ => REDUCE_CHAIN,
        };
        let per_shard = self.shard_len.div_ceil(leaf_len).next_power_of_two();
        let whole_shards = (length - 1) / self.shard_len;
        let leaves =
            whole_shards * per_shard + (length - whole_shards * self.shard_len).div_ceil(leaf_len);
        let per_block = match self.folds {
            true if results >= ROWS_FOR_A_GPU && leaves <= MOST_LEAVES_OF_A_ROW => leaves,
            true => leaves.min(LEAVES_IN_A_BLOCK),
            false if self.finishes || !FEWER_CHAINS.contains(&leaves) => {
                leaves.next_power_of_two().min(MOST_CHAINS_IN_A_BLOCK)
            }
            false => LEAVES_IN_A_BLOCK,
        };
        ReduceGrid {
            leaf_len,
            per_shard,
            per_block,
            groups: leaves.div_ceil(per_block),
        }
    }

    /// Whether one block sees all of a result's elements, and so can go on to use the result.
    pub(crate) fn fits_a_block(&self) -> bool {
        self.grid().groups == 1
    }
}
