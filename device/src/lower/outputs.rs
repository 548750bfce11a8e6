//! Delivers the outputs, and has the in-place ones computed straight into their inputs' buffers
//! wherever that cannot be seen.

use std::collections::HashSet;

use croton_graph::Result;

use super::{Home, Lowering, outermost};
use crate::{
    gpu::kernel::{GpuKernel, Pass},
    kernel::Kernel,
    plan::{Action, Step},
    view::View,
};

/// Pairs of a read and a write that are compared for one output, before it settles for a copy.
const MAX_COMPARISONS: usize = 1 << 16;

struct Access {
    step: usize,
    /// Within the outermost tensor.
    view: View,
    /// Whether it is a load or a store of a fused kernel, which goes index by index.
    elementwise: bool,
}

impl Lowering<'_> {
    pub(super) fn outputs(&mut self, targets: &[Option<usize>]) -> Result<()> {
        let overwritten: HashSet<_> = targets.iter().flatten().map(|&i| self.inputs[i]).collect();
        let (mut updates, mut returned) = (Vec::new(), Vec::new());
        for (&output, target) in self.graph.outputs().iter().zip(targets) {
            let Some(input) = target.map(|input| self.inputs[input]) else {
                let reads = vec![self.dense(output)?];
                if self.target.is_gpu() {
                    returned.extend(reads);
                } else {
                    self.steps.push(Step { action: Action::Return, reads, writes: Vec::new() });
                }
                continue;
            };
            let mut new = self.elements(output).clone();
            let destination = View::dense(input, new.dtype, &new.shape());
            if new.coincides(&destination) {
                continue;
            }
            if overwritten.contains(&new.buffer) {
                new = self.copy_of(new);
            }
            updates.push((new, destination));
        }
        let news = Vec::from_iter(updates.iter().map(|update| update.0.clone()));
        let closing = self.target.is_gpu().then(|| self.fuse_for_gpu(returned, &news));

        // From here on no step reads an old value, so the order of the updates does not matter.
        let (reads, writes) = self.accesses();
        for (new, destination) in updates {
            if self.is_movable(&new) && can_share(&reads[destination.buffer], &writes[new.buffer]) {
                self.tensors[new.buffer].home = Home::Within(destination.buffer, 0);
            } else {
                self.copy(new, destination);
            }
        }
        self.steps.extend(closing.into_iter().flatten());
        Ok(())
    }

    /// The reads and the writes of each outermost tensor, in the order of the steps.
    fn accesses(&self) -> (Vec<Vec<Access>>, Vec<Vec<Access>>) {
        let places = outermost(&self.tensors);
        let table = || Vec::from_iter(self.tensors.iter().map(|_| Vec::new()));
        let (mut reads, mut writes) = (table(), table());
        for (index, step) in self.steps.iter().enumerate() {
            let (loads, stores) = match &step.action {
                Action::Launch(Kernel::Fused(fused), _) => (step.reads.len(), fused.stores.len()),
                Action::Launch(Kernel::Gpu(GpuKernel::Pass(Pass { geometry: None, .. })), _) => {
                    (step.reads.len(), step.writes.len())
                }
                _ => (0, 0),
            };
            for (table, views, elementwise) in
                [(&mut reads, &step.reads, loads), (&mut writes, &step.writes, stores)]
            {
                for (position, view) in views.iter().enumerate() {
                    let (tensor, offset) = places[view.buffer];
                    let view = View { buffer: 0, offset: offset + view.offset, ..view.clone() };
                    table[tensor].push(Access {
                        step: index,
                        view,
                        elementwise: position < elementwise,
                    });
                }
            }
        }
        (reads, writes)
    }
}

/// Whether every read of an old value still sees it, if the new value is written over it.
fn can_share(reads: &[Access], writes: &[Access]) -> bool {
    let mut budget = MAX_COMPARISONS;
    writes.iter().all(|write| {
        let later = &reads[reads.partition_point(|read| read.step < write.step)..];
        budget = budget.saturating_sub(later.len());
        let harmless = |read: &Access| {
            let in_lockstep = read.step == write.step && read.elementwise && write.elementwise;
            !read.view.may_overlap(&write.view) || in_lockstep && read.view.coincides(&write.view)
        };
        budget > 0 && later.iter().all(harmless)
    })
}
