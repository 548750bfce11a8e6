//! The messages about a standing cluster's jobs and workers. They travel as CBOR.

use std::sync::Arc;

use croton_graph::{Array, Error, job::Job};
use serde::{Deserialize, Serialize};

use crate::Pass;

/// Each gets one answer, and may be given again if that is lost. A job is named by any start of its
/// id that no other's has.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Order {
    /// Adds a job that outlives its client, or resumes the one with this id.
    Enqueue {
        id: String,
        name: String,
        job: Arc<Job>,
    },
    /// Gives `Following`, and then the job's notices up to its results.
    Follow(String),
    Cancel(String),
    Resume(String),
    Remove(String),
    /// Gives `Log`, without this many passes, which the client already has.
    Logs {
        job: String,
        passes: u64,
    },
    /// Gives the `Value` of one of a job's variables at its last commit.
    Read {
        job: String,
        variable: String,
    },
    Status,
    /// Has the workers of this name finish their work and leave.
    Drain(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Account {
    Done,
    Job(Listing),
    Following(Listing, Arc<Job>),
    Log { standing: Standing, passes: Vec<Pass>, messages: Vec<Remark> },
    Value(Array),
    Status(Status),
}

/// Something that the coordinator said of a job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Remark {
    /// The job's updates by then.
    pub step: u64,
    pub text: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Standing {
    /// Waiting for its next turn.
    Queued,
    Running,
    Cancelled,
    Failed(Error),
    Done,
}

impl Standing {
    pub fn is_active(&self) -> bool {
        matches!(self, Self::Queued | Self::Running)
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Queued => "queued",
            Self::Running => "running",
            Self::Cancelled => "cancelled",
            Self::Failed(_) => "failed",
            Self::Done => "done",
        }
    }
}

/// What the coordinator keeps of a job, beside its commits. It is part of the state folder's format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Listing {
    pub id: String,
    pub name: String,
    /// Rises with each job that is added.
    pub number: u64,
    pub standing: Standing,
    pub step: u64,
    /// Batches that are finished, and in all.
    pub batches: (u64, u64),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub jobs: Vec<Listing>,
    pub workers: Vec<WorkerStatus>,
    pub shared: Vec<SharedStatus>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WorkerStatus {
    pub name: String,
    pub device: String,
    pub is_busy: bool,
    pub is_draining: bool,
}

/// A named variable or accumulator.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SharedStatus {
    pub name: String,
    /// A variable's type, or an accumulator's kind.
    pub holds: String,
    pub version: u64,
}
