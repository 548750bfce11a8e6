//! Lowers dynamic slices and updates. An update is a copy and then a write into that copy, and in a
//! loop the copy goes wherever nothing needs the original again.

use croton_graph::{Node, Result, ops::Dynamic};

use super::Lowering;
use crate::{
    draft::Item,
    fuse::Update,
    ir::Kernel,
    schedule::{Action, Step},
    tensor::{Storage, outermost},
    view::View,
};

/// A dense view as `[outer, len, inner]`, around one of its axes.
fn around(view: &View, axis: usize) -> View {
    let shape = view.shape();
    let count = |shape: &[usize]| shape.iter().product();
    let folded = [
        count(&shape[..axis]),
        shape[axis],
        count(&shape[axis + 1..]),
    ];
    View {
        offset: view.offset,
        ..View::dense(view.buffer, view.dtype, &folded)
    }
}

impl Lowering<'_> {
    pub(super) fn dynamic(&mut self, op: &Dynamic, node: &Node) -> Result<View> {
        let start = self.dense(node.inputs[node.inputs.len() - 1])?;
        let result = self.temporary_for(&node.types[0])?;
        if let Dynamic::Slice { axis, .. } = *op {
            let x = self.dense(node.inputs[0])?;
            self.read_run(&x, axis, &start, &result);
            return Ok(result);
        }
        let part = self.dense(node.inputs[1])?;
        let first = self.items.len();
        self.copy(&self.elements(node.inputs[0]), &result);
        // Fused with other work, the copy could no longer be left out.
        for copy in self.items.split_off(first) {
            self.items.push(Item::Fixed(copy.into_step()));
        }
        self.write_run(&part, op.axis(), &start, &result);
        Ok(result)
    }

    /// Copies from `whole` to `part`. Both are dense, and have the same rank.
    pub(super) fn read_run(&mut self, whole: &View, axis: usize, start: &View, part: &View) {
        let reads = vec![around(whole, axis), start.clone()];
        self.launch(Kernel::DynamicSlice, reads, vec![around(part, axis)]);
    }

    /// As [`Self::read_run`], the other way.
    pub(super) fn write_run(&mut self, part: &View, axis: usize, start: &View, whole: &View) {
        if part.count() > 0 {
            let reads = vec![around(part, axis), start.clone()];
            self.launch(Kernel::DynamicUpdate, reads, vec![around(whole, axis)]);
        }
    }

    /// Drops the copy of each dynamic update of a carry that no later step reads, and of each
    /// further update of that. Gives the carries' updates that are still to be made.
    pub(super) fn update_in_place(&mut self, updates: Vec<Update>) -> Vec<Update> {
        let places = outermost(&self.tensors);
        let mut last_read = vec![0; self.tensors.len()];
        let mut copy_of = vec![None; self.tensors.len()];
        for (at, item) in self.items.iter().enumerate() {
            for view in item.reads() {
                last_read[places[view.buffer].0] = at;
            }
            if let Item::Fixed(Step {
                action: Action::Launch(Kernel::Pass(pass), _),
                reads,
                writes,
            }) = item
                && pass.is_copy()
                && self.tensors[reads[0].buffer].is_covered_by(&reads[0])
                && self.is_movable(&writes[0])
            {
                copy_of[writes[0].buffer] = Some((at, reads[0].buffer));
            }
        }
        let mut deliveries = vec![0; self.tensors.len()];
        for update in &updates {
            deliveries[places[update.new.buffer].0] += 1;
        }
        let (mut is_dropped, mut left) = (vec![false; self.items.len()], Vec::new());
        for update in updates {
            // The copies that lead from the old value to the new one, last first.
            let (mut chain, mut tensor) = (Vec::new(), update.new.buffer);
            while let Some((at, source)) = copy_of[tensor]
                && last_read[source] == at
                && deliveries[source] == 0
            {
                chain.push((at, tensor));
                tensor = source;
            }
            let is_only_use = deliveries[update.new.buffer] == 1;
            if tensor != update.old.buffer || !is_only_use || !self.is_movable(&update.new) {
                left.push(update);
                continue;
            }
            for (at, copy) in chain {
                self.tensors[copy].storage = Storage::Within(tensor, 0);
                is_dropped[at] = true;
            }
        }
        let mut is_dropped = is_dropped.into_iter();
        self.items.retain(|_| is_dropped.next() == Some(false));
        left
    }
}
