//! What the engine's thread shares with the tasks that talk to other processes.

use std::{
    sync::{
        Mutex, MutexGuard, OnceLock, PoisonError,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread::{self, Thread},
};

use croton_graph::{Error, Result, error};
use croton_proto::{Fence, Label, Payload, Pulse, Span, Values, WorkerId};
use dashmap::DashMap;

#[derive(Default)]
pub struct Desk {
    standing: Mutex<Standing>,
    /// Tensors from peers, taken off the wire as they come, so that no sender ever waits for this
    /// worker's device. No worker gets more than a few batches ahead, which bounds them.
    partials: DashMap<Label, Payload>,
    engine: OnceLock<Thread>,
    step: AtomicU64,
    activity: AtomicU64,
    computing: AtomicBool,
}

#[derive(Default)]
struct Standing {
    fence: Fence,
    /// Why work at `fence` cannot go on.
    failure: Option<Error>,
    values: Option<Values>,
}

impl Desk {
    fn standing(&self) -> MutexGuard<'_, Standing> {
        self.standing.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wake_engine(&self) {
        self.engine.get().inspect(|engine| engine.unpark());
    }

    /// Makes the calling thread the one that [`Desk::wait`] blocks.
    pub fn seat_engine(&self) {
        self.engine.get_or_init(thread::current);
    }

    /// Calls off all work before `fence`.
    pub fn advance(&self, fence: Fence) {
        let mut standing = self.standing();
        if fence > standing.fence {
            *standing = Standing { fence, ..Standing::default() };
            drop(standing);
            self.partials.retain(|label, _| label.fence >= fence);
            self.wake_engine();
        }
    }

    /// Calls off the work at `fence`, if that is still the current one.
    pub fn interrupt(&self, fence: Fence, failure: Error) {
        let mut standing = self.standing();
        if standing.fence == fence {
            standing.failure.get_or_insert(failure);
            self.wake_engine();
        }
    }

    pub fn fence(&self) -> Fence {
        self.standing().fence
    }

    /// Fails if work at `fence` has been called off.
    pub fn check(&self, fence: Fence) -> Result<()> {
        let standing = self.standing();
        if standing.fence != fence {
            return Err(error!(Interrupted, "the work was placed anew"));
        }
        standing.failure.clone().map_or(Ok(()), Err)
    }

    pub fn deliver_partial(&self, label: Label, data: Payload) {
        // A peer may hear of a new placement first, so later fences are kept.
        if label.fence >= self.fence() {
            self.partials.insert(label, data);
            self.activity.fetch_add(1, Relaxed);
            self.wake_engine();
        }
    }

    pub fn deliver_values(&self, values: Values) {
        let mut standing = self.standing();
        if values.fence == standing.fence {
            standing.values = Some(values);
            self.wake_engine();
        }
    }

    pub fn wait_for_partial(&self, label: &Label) -> Result<Payload> {
        self.wait(label.fence, || self.partials.remove(label).map(|(_, data)| data))
    }

    pub fn wait_for_values(&self, fence: Fence, span: u64) -> Result<Values> {
        self.wait(fence, || self.standing().values.take_if(|values| values.span == span))
    }

    fn wait<T>(&self, fence: Fence, mut arrived: impl FnMut() -> Option<T>) -> Result<T> {
        loop {
            if let Some(found) = arrived() {
                return Ok(found);
            }
            self.check(fence)?;
            self.set_computing(false);
            thread::park();
            self.set_computing(true);
        }
    }

    pub fn set_computing(&self, computing: bool) {
        self.computing.store(computing, Relaxed);
    }

    /// Notes a finished batch, and drops what peers sent for it that this worker had no use for.
    pub fn finish_batch(&self, span: &Span, batch: usize, step: u64) {
        self.partials
            .retain(|own, _| (own.fence, own.span, own.batch) > (span.fence, span.id, batch));
        self.step.store(step, Relaxed);
        self.activity.fetch_add(1, Relaxed);
    }

    pub fn pulse(&self, worker: WorkerId) -> Pulse {
        Pulse {
            worker,
            fence: self.fence(),
            step: self.step.load(Relaxed),
            activity: self.activity.load(Relaxed),
            waiting: !self.computing.load(Relaxed),
            memory_bytes: crate::memory::resident_bytes(),
        }
    }
}
