//! Lowering for GPUs. Each op first becomes steps of its own, and those are then fused.
//!
//! ```text
//! steps -> translate -> prune -> inline -> prune -> merge -> prune
//! ```
//!
//! Every op still rounds on its own, so none of this changes a bit.

mod attention;
mod draft;
mod inline;
mod merge;
mod products;
mod recognize;
mod translate;

use std::collections::HashSet;

pub(super) use attention::Attentions;
use croton_graph::{Array, Bool, DType, Result, Value, ops::Elementwise};
use draft::Item;

use super::{Home, Lowering, outermost};
use crate::{
    kernel::{Fused, Kernel},
    plan::{Action, Step},
    view::{Axis, View, row_major},
};

/// Every tensor starts on a multiple of this many bytes, which libraries and wide loads rely on.
pub const TENSOR_ALIGNMENT: usize = 16;

impl Lowering<'_> {
    /// Fuses the steps. Gives those that hand `returned` to the caller, which must come last.
    pub(super) fn fuse_for_gpu(&mut self, returned: Vec<View>, updates: &[View]) -> Vec<Step> {
        let (mut closing, mut seen) = (Vec::new(), HashSet::new());
        for view in returned {
            let is_free = self.is_movable(&view) && seen.insert(view.buffer);
            let reads = vec![if is_free { view } else { self.copy_of(view) }];
            closing.push(Step { action: Action::Return, reads, writes: Vec::new() });
        }
        let (items, verdicts) = self.translate();
        closing.splice(0..0, verdicts);

        let results = Vec::from_iter(closing.iter().map(|step| step.reads[0].clone()));
        let delivered = [&results, updates].concat();
        let holders = Vec::from_iter(outermost(&self.tensors).into_iter().map(|place| place.0));
        let mut items = prune(items, &holders, &delivered);
        inline::inline(&mut items, &self.tensors, &delivered);
        let items = prune(items, &holders, &delivered);
        let items = merge::merge(items, &holders, &updates.iter().map(|v| v.buffer).collect());
        self.steps = prune(items, &holders, &delivered).into_iter().map(Item::into_step).collect();

        let reads = vec![self.pack(&results)];
        closing.insert(0, Step { action: Action::Fetch, reads, writes: Vec::new() });
        closing
    }

    /// Puts whole tensors side by side, so that one copy brings them all to the host.
    fn pack(&mut self, parts: &[View]) -> View {
        let (whole, mut end) = (self.tensors.len(), 0usize);
        for part in parts {
            let tensor = &mut self.tensors[part.buffer];
            tensor.home = Home::Within(whole, end);
            end = end.saturating_add(tensor.bytes.next_multiple_of(TENSOR_ALIGNMENT));
        }
        self.temporary(DType::UInt8, &[end])
    }

    /// Pads `x` as an elementwise choice, which fuses, if it fills one of several equal parts of the
    /// padded axis. The gradient of a split is a sum of such pads.
    pub(super) fn pad_by_choice(
        &mut self,
        x: Value,
        axis: usize,
        start: usize,
        shape: &[usize],
    ) -> Result<Option<View>> {
        let (len, whole) = (self.graph.ty(x).shape[axis].fixed()?, shape[axis]);
        let (from, count) = (self.elements(x).clone(), shape.iter().product::<usize>());
        if count == 0 || len == 0 || !whole.is_multiple_of(len) || !start.is_multiple_of(len) {
            return Ok(None);
        }
        let (parts, run) = (whole / len, len * shape[axis + 1..].iter().product::<usize>());
        let folded = [from.count() / run, parts, run];
        let mut axes = row_major(&[folded[0], 1, run]);
        axes[1] = Axis { len: parts, stride: 0 };
        let Some(repeated) = from.pick(0, &axes) else { return Ok(None) };
        let marks = (0..parts).map(|part| Bool::from(part == start / len)).collect();
        let marks = self.constant(Array::new([1, parts, 1], marks)).broadcast(&folded);
        let (zeros, padded) = (self.zeros(from.dtype, shape), self.temporary(from.dtype, shape));
        let choice = Fused::apply(count, Elementwise::Select, 3, from.dtype);
        self.launch(Kernel::Fused(choice), vec![marks, repeated, zeros], vec![padded.clone()]);
        Ok(Some(padded))
    }
}

/// Drops the kernels and the stores that nothing needs.
fn prune(items: Vec<Item>, holders: &[usize], delivered: &[View]) -> Vec<Item> {
    let mut needed: HashSet<_> = delivered.iter().map(|view| holders[view.buffer]).collect();
    let mut kept = Vec::new();
    for item in items.into_iter().rev() {
        let is_needed = |view: &View| needed.contains(&holders[view.buffer]);
        let item = match item {
            Item::Pass(draft) => draft.pruned(is_needed).map(Item::Pass),
            Item::Fixed(Step { action: Action::Launch(..), ref writes, .. }) => {
                writes.iter().any(is_needed).then_some(item)
            }
            Item::Fixed(_) => Some(item),
        };
        needed.extend(item.iter().flat_map(Item::reads).map(|view| holders[view.buffer]));
        kept.extend(item);
    }
    kept.reverse();
    kept
}
