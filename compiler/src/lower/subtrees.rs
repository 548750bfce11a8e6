//! Adds up the parts of a sum that separate blocks of a grid have made.

use croton_graph::ops::{BinaryOp, Elementwise};

use super::Lowering;
use crate::{
    draft::Draft,
    ir::{Formula, Level},
    view::View,
};

/// So many parts are added by a map that can move into whatever reads the total.
const ADDED_BY_THE_READER: usize = 8;
/// More are first added in subtrees of this many.
const ADDED_AT_ONCE: usize = 16;

impl Lowering<'_> {
    /// Has `write` fill `splits` tensors like `result`, one after another, and adds those in the fixed
    /// tree.
    pub(super) fn split_sum(
        &mut self,
        splits: usize,
        result: &View,
        write: impl FnOnce(&mut Self, &View),
    ) {
        if splits == 1 {
            return write(self, result);
        }
        let mut parts = self.temporary(result.dtype, &[splits, result.count()]);
        write(self, &parts);
        while parts.axes[0].len > ADDED_BY_THE_READER {
            parts = self.add_in_subtrees(&parts);
        }
        let each = (0..parts.axes[0].len).map(|nth| parts.slice(0, nth, 1, 1));
        let each = Vec::from_iter(each);
        self.map(result, |_, draft| add_tree(draft, &each));
    }

    /// Gives a row for each [`ADDED_AT_ONCE`] rows of `parts`.
    fn add_in_subtrees(&mut self, parts: &View) -> View {
        let [count, len] = [0, 1].map(|axis| parts.axes[axis].len);
        let sums = self.temporary(parts.dtype, &[count.div_ceil(ADDED_AT_ONCE), len]);
        let (whole, rest) = (count / ADDED_AT_ONCE, count % ADDED_AT_ONCE);
        for (first, rows, leaves) in [(0, whole, ADDED_AT_ONCE), (whole, rest.min(1), rest)] {
            let start = first * ADDED_AT_ONCE;
            let leaf = |nth| parts.slice(0, start + nth, ADDED_AT_ONCE as isize, rows);
            let leaves = Vec::from_iter((0..leaves).map(leaf));
            let to = sums.slice(0, first, 1, rows);
            self.map(&to, |_, draft| add_tree(draft, &leaves));
        }
        sums
    }
}

fn add_tree(draft: &mut Draft, leaves: &[View]) -> usize {
    if let [leaf] = leaves {
        return draft.load(leaf, Level::Element);
    }
    let (left, right) = leaves.split_at(croton_graph::tree::midpoint(&(0..leaves.len())));
    let halves = [left, right].map(|half| add_tree(draft, half));
    let add = Formula::Apply(Elementwise::Binary(BinaryOp::Add));
    draft.add(add, &halves, leaves[0].dtype, Level::Element)
}
