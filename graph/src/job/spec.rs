//! A job as its author describes it, in expressions. The job file and the libraries all make one.

use std::fmt;

use super::{Accumulation, Dataset, Optimizer, When, Written};
use crate::{
    Error, Expr, Len, Result, Symbol,
    functions::{Model, Term},
    ops::Precision,
};

/// [`JobSpec::build`] checks it, and makes the [`Job`](super::Job).
#[derive(Debug)]
pub struct JobSpec<'a> {
    pub seed: u64,
    pub epochs: u64,
    pub shards: Option<usize>,
    pub precision: Precision,
    pub datasets: Vec<Dataset>,
    pub phases: Vec<PhaseSpec<'a>>,
    pub stop: Option<Expr>,
    pub keep: Option<(Goal, Expr)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Goal {
    Min,
    Max,
}

/// The fields are the keys of a `[[phase]]` table.
#[derive(Debug)]
pub struct PhaseSpec<'a> {
    /// Declares the variables that the expressions read. Phases share variables by name.
    pub model: &'a Model,
    pub name: String,
    pub data: String,
    pub when: When,
    pub batch: Option<usize>,
    pub steps: Option<usize>,
    pub shuffle: bool,
    pub training: Option<bool>,
    pub minimize: Option<Minimize>,
    pub update: Vec<(String, Term)>,
    pub accumulate: Vec<(String, Accumulation)>,
    pub write: Vec<(Written, Expr)>,
    pub after: Vec<(String, Term)>,
}

#[derive(Clone, Debug)]
pub struct Minimize {
    pub loss: Expr,
    pub optimizer: Optimizer,
    /// Patterns, in which `*` stands for any text.
    pub variables: Option<Vec<String>>,
}

pub(super) fn total_steps_symbol() -> Symbol {
    Symbol::Named("total_steps".into())
}

/// The updates of the whole job, as an int64. Building the job makes it a constant.
pub fn total_steps() -> Result<Expr> {
    Expr::length(Len::symbol(total_steps_symbol()))
}

/// Why a job cannot be built, and which of its keys is at fault.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    /// As in `["phase", "0", "batch"]`.
    pub key: Vec<String>,
    pub error: Error,
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self { key: Vec::new(), error }
    }
}

impl From<Refusal> for Error {
    fn from(Refusal { key, error }: Refusal) -> Self {
        if key.is_empty() { error } else { error.within(key.join(".")) }
    }
}

pub(super) type Checked<T> = Result<T, Refusal>;

pub(super) trait Under<T> {
    /// Puts `key` in front of the key that a failure already has.
    fn under(self, key: impl fmt::Display) -> Checked<T>;
}

impl<T, E: Into<Refusal>> Under<T> for Result<T, E> {
    fn under(self, key: impl fmt::Display) -> Checked<T> {
        self.map_err(|failure| {
            let mut refusal = failure.into();
            refusal.key.insert(0, key.to_string());
            refusal
        })
    }
}

/// Refuses the value of `key` unless the condition holds.
macro_rules! require {
    ($condition:expr, $key:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return $crate::job::spec::Under::under(Err($crate::error!(Value, $($message)+)), $key);
        }
    };
}
pub(super) use require;
