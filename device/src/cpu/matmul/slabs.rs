//! Cuts the contracted axis into pieces that fit a cache, without a trace in the bits.

use std::ops::Range;

use croton_compiler::ir::SumOrder;

use crate::cpu::team::runs_of;

/// Indices of `k` that are part of one chain, or a subtree of whole chains.
pub struct Slab {
    pub indices: Range<usize>,
    /// Whether its chain goes on from the slab before.
    pub resumes: bool,
    /// The finished subtrees that wait before it, and how many of them it then joins.
    pub height: usize,
    pub merges: usize,
}

/// The slots of a leaf: one chain that is longer than `most` terms, or a subtree of shorter ones.
pub fn leaf_slots(order: SumOrder, most: usize) -> usize {
    1 << (most / order.block_len).max(1).ilog2()
}

/// Cuts a sum into leaves of `span` slots, and those into slabs.
pub fn slabs(order: SumOrder, span: usize, depth: usize) -> impl Iterator<Item = Slab> {
    let leaves = order.subtrees(0..order.slots(), span);
    leaves.flat_map(move |leaf| {
        let Range { start, end } = leaf.terms;
        runs_of(depth, start..end).map(move |indices| Slab {
            resumes: indices.start > start,
            merges: if indices.end == end { leaf.merges } else { 0 },
            height: leaf.height,
            indices,
        })
    })
}
