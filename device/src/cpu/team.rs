//! The threads that run a kernel, and their working memory.

use std::ops::Range;

use croton_graph::Result;

use super::{
    memory::{CACHE_LINE, Memory, Ptr},
    pool::Pool,
};
use crate::device::DeviceBuffer;

/// The least work, in simple operations on an element, that repays handing it to another thread.
pub const MIN_TASK_COST: usize = 1 << 16;
/// More than one, so that a thread that starts late or is interrupted holds up the others less.
pub const TASKS_PER_THREAD: usize = 8;

/// The bytes of working memory that a routine needs.
#[derive(Clone, Copy, Default)]
pub struct Workspace {
    pub per_thread: usize,
    pub shared: usize,
}

impl Workspace {
    /// Room for either of two routines.
    pub fn or(self, other: Self) -> Self {
        Self {
            per_thread: self.per_thread.max(other.per_thread),
            shared: self.shared.max(other.shared),
        }
    }
}

pub struct Team {
    pool: Pool,
    memory: Memory,
    reserved: Workspace,
}

impl Team {
    pub fn new(threads: usize) -> Result<Self> {
        Ok(Self {
            pool: Pool::new(threads)?,
            memory: Memory::zeroed(0)?,
            reserved: Workspace::default(),
        })
    }

    pub fn reserve(&mut self, Workspace { per_thread, shared }: Workspace) -> Result<()> {
        let per_thread = per_thread.next_multiple_of(CACHE_LINE);
        let bytes = per_thread * self.pool.threads() + shared;
        if self.memory.bytes() < bytes {
            self.memory = Memory::zeroed(bytes)?;
        }
        self.reserved = Workspace { per_thread, shared };
        Ok(())
    }

    /// The workspace that all threads see.
    pub fn shared(&mut self) -> Ptr {
        self.memory.start() + self.reserved.per_thread * self.pool.threads()
    }

    /// Divides `0..items` into runs, given what one item costs, and calls `work` with each run and
    /// the workspace of the thread that it runs on.
    pub fn split(&mut self, items: usize, cost: usize, work: &(dyn Fn(Range<usize>, Ptr) + Sync)) {
        let most =
            if self.pool.threads() == 1 { 1 } else { self.pool.threads() * TASKS_PER_THREAD };
        let tasks = (items.saturating_mul(cost) / MIN_TASK_COST).clamp(1, most).min(items);
        let (memory, per_thread) = (self.memory.start(), self.reserved.per_thread);
        self.pool.run(tasks as u32, &|task, thread| {
            work(share(items, tasks, task), memory + thread * per_thread);
        });
    }

    pub fn rest(&self) {
        self.pool.rest();
    }
}

/// The run with this `index`, when `0..items` is divided as evenly as can be into `runs`.
pub fn share(items: usize, runs: usize, index: usize) -> Range<usize> {
    let start = |index: usize| items / runs * index + (items % runs).min(index);
    start(index)..start(index + 1)
}

/// Cuts a range into runs of `len`, the last perhaps shorter.
pub fn runs_of(len: usize, range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let end = range.end;
    range.step_by(len).map(move |start| start..end.min(start + len))
}
