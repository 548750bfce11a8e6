//! The messages about a session's own variables, accumulators and functions.

use std::sync::Arc;

use croton_graph::{Array, Error, Result};
pub use croton_job::call::{Entry, PRIVATE_MARK, Trained};
use croton_job::call::{Feed, Function, Types};
use serde::{Deserialize, Serialize};

use crate::wire;

/// A client has one question out at a time, and may ask it again on any link until it is answered.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ask {
    pub client: String,
    /// Rises with each of the client's questions, so that one that is asked again applies once.
    pub sequence: u64,
    pub question: Question,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Question {
    /// Creates those that are missing, and leaves the others' values alone. Gives `Types`.
    Declare(#[serde(with = "wire::attached")] Vec<(String, Entry)>),
    /// Gives `Entries`, all as they were at one moment.
    Get(Vec<String>),
    /// Gives `Version`. With a version, it applies only if that is still the current one.
    Set {
        name: String,
        #[serde(with = "wire::attached")]
        value: Vec<Array>,
        version: Option<u64>,
    },
    /// Adds a summary to an accumulator. Gives `Version`.
    Feed(Feed, #[serde(with = "wire::attached")] Vec<Array>),
    Call(Call),
    Remove(Vec<String>),
    /// Keeps all others from changing these variables, until the job hands them back.
    Own {
        job: String,
        names: Vec<String>,
    },
    /// Sets variables that the job owns, all or none, and frees all that it owns for this client.
    HandBack {
        job: String,
        #[serde(with = "wire::attached")]
        values: Vec<(String, Trained)>,
    },
    /// Forgets the client and its functions, and frees what its jobs own.
    Leave,
}

/// Gives `Results`, or else `Unregistered` or `Types`, after which the client should try again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Call {
    /// The client's own number for the function.
    pub function: u64,
    /// Sent once, and again if the coordinator has forgotten it.
    pub definition: Option<Definition>,
    #[serde(with = "wire::attached")]
    pub arguments: Vec<Array>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Definition {
    #[serde(with = "wire::attached")]
    pub function: Arc<Function>,
    /// The worker's own, unless this names one.
    pub linker: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reply {
    pub sequence: u64,
    pub answer: Result<Answer>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    Done,
    Entries(#[serde(with = "wire::attached")] Vec<Entry>),
    Types(Types),
    Version(u64),
    Results(#[serde(with = "wire::attached")] Vec<Array>),
    Unregistered,
}

/// A call, as a worker runs it. It counts only on the link that it came on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WorkerCall {
    pub id: u64,
    /// Whether to drop all functions and values first.
    pub starts_over: bool,
    /// Variables that no longer exist.
    pub forget: Vec<String>,
    pub function: u64,
    /// Unless the worker has it.
    pub definition: Option<Definition>,
    /// The variables that the worker does not hold at their current versions.
    #[serde(with = "wire::attached")]
    pub values: Vec<(String, Array)>,
    #[serde(with = "wire::attached")]
    pub arguments: Vec<Array>,
}

/// All of the function's outputs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Returned {
    pub id: u64,
    #[serde(with = "wire::attached")]
    pub outputs: Result<Vec<Array>, Error>,
}
