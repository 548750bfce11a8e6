//! The messages, as the rest of Croton sees them.

use std::{ops::Range, sync::Arc};

use bytes::Bytes;
use croton_graph::{
    Array, Error,
    accumulator::Subtree,
    job::{Job, When},
    ops::Channel,
    plan::Seat,
};

use serde::{Deserialize, Serialize};

use crate::{
    calls::{Ask, Errand, Reply, Returned},
    jobs::{Account, Order},
};

/// A worker's number, for as long as its link to one coordinator lasts.
pub type WorkerId = u64;

/// Tells current messages from stale ones, which change nothing. Later fences compare greater.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Fence {
    /// Rises each time a coordinator opens the state folder.
    pub term: u64,
    /// Rises each time work is placed anew.
    pub generation: u64,
}

/// Bytes in the pieces that they arrived in.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Payload(pub Vec<Bytes>);

impl Payload {
    pub fn size(&self) -> usize {
        self.0.iter().map(Bytes::len).sum()
    }

    pub fn into_contiguous(self) -> Bytes {
        match <[Bytes; 1]>::try_from(self.0) {
            Ok([only]) => only,
            Err(pieces) => pieces.concat().into(),
        }
    }

    /// Copies the bytes, unless `into` has another size.
    pub fn copy_exactly(&self, mut into: &mut [u8]) -> bool {
        let fits = self.size() == into.len();
        for piece in self.0.iter().filter(|_| fits) {
            let (filled, rest) = into.split_at_mut(piece.len());
            filled.copy_from_slice(piece);
            into = rest;
        }
        fits
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Submission {
    /// Equal for equal jobs over equal data, so submitting again resumes.
    pub id: String,
    pub job: Arc<Job>,
    /// How many workers are on their way. The job waits a moment for them.
    pub workers: usize,
    /// Without it, the fewest that fit.
    pub stages: Option<usize>,
}

impl Submission {
    pub fn new(id: String, job: Arc<Job>) -> Self {
        Self { id, job, workers: 1, stages: None }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Named {
    pub name: String,
    pub value: Array,
}

/// From a worker to the coordinator.
#[derive(Clone, Debug, PartialEq)]
pub enum Report {
    Hello(Hello),
    Need(Need),
    /// Sent ahead of the result, so that the next span can start while that travels.
    Ended(SpanEnded),
    Slices(Slices),
    Result(SpanResult),
    Failed(SpanFailed),
    Returned(Returned),
    /// Asks to be dismissed once its spans are in.
    Drain,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Hello {
    pub name: String,
    /// Where other workers reach this one.
    pub address: String,
    pub device: String,
    /// The model and the library versions, if that is a GPU.
    pub gpu: Option<String>,
    /// The bytes that a job may take of it.
    pub memory: u64,
    /// Its custom ops.
    pub ops: Vec<String>,
}

/// A sign of life, sent whatever the device is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Pulse {
    pub worker: WorkerId,
    pub fence: Fence,
    /// The job's updates so far, as this worker has made them.
    pub step: u64,
    /// Rises with every batch finished and every tensor received.
    pub activity: u64,
    /// Whether the device is idle, or waiting for another process.
    pub waiting: bool,
    /// The process's resident memory.
    pub memory_bytes: u64,
}

/// Asks for the values that a span needs and the worker does not hold.
#[derive(Clone, Debug, PartialEq)]
pub struct Need {
    pub fence: Fence,
    pub span: u64,
    pub wanted: Vec<Wanted>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Wanted {
    pub variable: usize,
    pub version: u64,
    pub elements: Range<usize>,
}

/// Consecutive elements of a flattened variable.
#[derive(Clone, Debug, PartialEq)]
pub struct Slice {
    pub variable: usize,
    pub start: usize,
    pub elements: Array,
}

/// Some of a large model's new values, ahead of the span's result.
#[derive(Clone, Debug, PartialEq)]
pub struct Slices {
    pub fence: Fence,
    pub span: u64,
    pub slices: Vec<Slice>,
}

impl Slices {
    pub const MOST_BYTES: usize = 8 << 20;
}

#[derive(Clone, Debug, PartialEq)]
pub struct SpanEnded {
    pub fence: Fence,
    pub span: u64,
    /// What the batches took, without the wait for values.
    pub seconds: f64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SpanResult {
    pub fence: Fence,
    pub span: u64,
    /// The elements of each updated variable that this worker answers for, and has not sent.
    pub slices: Vec<Slice>,
    /// From the leader only: subtrees that hold the span's batches.
    pub subtrees: Vec<Subtree>,
    /// From the leader only: the span's rows for each file, if it keeps rows.
    pub written: Vec<Array>,
    /// The rows that this worker read.
    pub rows: u64,
    pub variable_bytes: u64,
    pub snapshot_seconds: f64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SpanFailed {
    pub fence: Fence,
    pub span: u64,
    /// Any kind but `Interrupted` would recur, and fails the job.
    pub error: Error,
}

/// From the coordinator to a worker.
#[derive(Clone, Debug, PartialEq)]
pub enum Command {
    Welcome(Welcome),
    Load(Submission),
    Run(Span),
    Values(Values),
    Call(Errand),
    /// Calls off everything before this fence.
    Abort(Fence),
    Dismiss,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Welcome {
    pub worker: WorkerId,
    pub fence: Fence,
    pub pulse_seconds: f64,
}

/// A run of one pass's batches, which workers take without asking the coordinator anything.
#[derive(Clone, Debug, PartialEq)]
pub struct Span {
    pub fence: Fence,
    pub id: u64,
    pub phase: usize,
    pub epoch: u64,
    pub batches: Range<usize>,
    /// The job's updates before the first batch.
    pub step: u64,
    /// The version of each variable that the span starts from. Since a replay gives the same bits,
    /// a version stands for one value, across any recovery.
    pub versions: Vec<u64>,
    /// The version of the variables that the span updates, once it ends.
    pub next_version: u64,
    /// The address of each worker that shares these batches, by rank.
    pub peers: Vec<String>,
    pub rank: usize,
    /// The depths at which the plan is cut into stages.
    pub boundaries: Vec<usize>,
    /// False where a later pass is sure to replace the written rows.
    pub keeps_rows: bool,
}

impl Span {
    pub fn seat(&self) -> Seat {
        Seat::new(self.rank, self.peers.len(), self.boundaries.len() + 1)
    }
}

/// The answer to a [`Need`], in its order.
#[derive(Clone, Debug, PartialEq)]
pub struct Values {
    pub fence: Fence,
    pub span: u64,
    pub slices: Vec<Slice>,
}

/// From one worker to another.
#[derive(Clone, Debug, PartialEq)]
pub struct Partial {
    pub label: Label,
    pub data: Payload,
    /// Memory that the sender offers to share, if the receiver is on its machine.
    pub window: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Label {
    pub fence: Fence,
    pub span: u64,
    pub batch: usize,
    pub channel: Channel,
    /// The sender's rank.
    pub from: usize,
}

/// What comes back on a link that carries messages one way: it never holds one.
#[derive(Clone, Debug, PartialEq)]
pub struct Nothing;

/// From a client to the coordinator.
#[derive(Clone, Debug, PartialEq)]
pub enum Request {
    /// Starts, resumes or follows a job that no later coordinator will know of.
    Submit(Submission),
    /// Commits what has been done of that job, and does no more.
    Stop,
    Ask(Ask),
    Order(Order),
    /// Asks to be told of workers that fall silent.
    Watch,
}

/// From the coordinator to a client. `Stopped`, `Failed` and `Done` are each the last.
#[derive(Clone, Debug, PartialEq)]
pub enum Notice {
    Progress(Progress),
    Pass(Pass),
    /// Something to tell the user, such as a recovery or a full disk.
    Message(String),
    /// The worker of this name stopped answering, and is no longer a member.
    Silent(String),
    Stopped(Progress),
    Failed(Error),
    /// A finished job's written rows, in order, ahead of `Done`.
    Rows(Rows),
    Done(Outcome),
    Reply(Reply),
    Account(Result<Account, Error>),
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Progress {
    pub phase: usize,
    pub epoch: u64,
    /// Finished batches of this pass.
    pub batches: usize,
    pub step: u64,
    /// Durable commits so far.
    pub commits: u64,
}

impl Progress {
    /// The job's batches that are finished, and in all, unless `stop` ends it sooner.
    pub fn batches_of(&self, job: &Job) -> (u64, u64) {
        let current = job.phases.get(self.phase).map(|phase| phase.when);
        let (mut done, mut total) = (self.batches as u64, 0u64);
        for (index, phase) in job.phases.iter().enumerate() {
            let earlier = u64::from(index < self.phase);
            let passes = match (phase.when, current) {
                (When::Epoch, Some(When::Epoch)) => self.epoch + earlier,
                (when, Some(current)) if when == current => earlier,
                (When::End, Some(_)) | (When::Epoch, Some(When::Start)) => 0,
                _ => job.passes_of(phase),
            };
            done = done.saturating_add(passes.saturating_mul(phase.batches as u64));
            total = total.saturating_add(job.passes_of(phase).saturating_mul(phase.batches as u64));
        }
        (done, total)
    }
}

/// One finished pass of a phase.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pass {
    pub phase: String,
    pub epoch: u64,
    pub step: u64,
    pub rows: u64,
    pub seconds: f64,
    /// Those of at most [`Pass::LISTED_ELEMENTS`].
    pub accumulators: Vec<Named>,
}

impl Pass {
    /// Larger accumulators are kept for the last pass alone.
    pub const LISTED_ELEMENTS: usize = 4096;
}

#[derive(Clone, Debug, PartialEq)]
pub struct Rows {
    pub phase: usize,
    /// The epoch of the pass that made them, whose shuffle they follow.
    pub epoch: u64,
    /// The next rows of each of the phase's files.
    pub written: Vec<Array>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Outcome {
    pub steps: u64,
    pub seconds: f64,
    pub recoveries: u64,
    /// Without the optimizers' state.
    pub variables: Vec<Named>,
    /// Each phase's last values, as `PHASE.NAME`.
    pub accumulators: Vec<Named>,
    /// The parts of the summaries that the job keeps, in order, each as `PHASE.NAME`.
    pub summaries: Vec<Named>,
    pub passes: Vec<Pass>,
    pub phases: Vec<PhaseTotal>,
    pub workers: Vec<WorkerTotal>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PhaseTotal {
    pub name: String,
    pub rows: u64,
    pub seconds: f64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct WorkerTotal {
    pub name: String,
    pub device: String,
    pub rows: u64,
    pub variable_bytes: u64,
}
