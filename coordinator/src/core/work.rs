//! The pass that work is placed for.

use std::sync::Arc;

use croton_job::{Job, Phase, When};
use croton_proto::{Command, Submission};

use super::{pace::Pace, worker_selection::WorkerSelection};
use crate::{
    sizing::has_starting_arrays,
    state::{Position, State},
};

pub(super) struct Work<'a> {
    pub(super) submission: &'a Submission,
    pub(super) state: &'a State,
    pub(super) at: Position,
    pub(super) pace: &'a Pace,
    pub(super) selection: &'a WorkerSelection,
}

impl Work<'_> {
    pub(super) fn job(&self) -> &Job {
        &self.submission.job
    }

    pub(super) fn phase(&self) -> &Phase {
        &self.job().phases[self.at.phase]
    }

    pub(super) fn boundaries(&self) -> &[usize] {
        self.selection.boundaries(self.at.phase)
    }

    pub(super) fn stages(&self) -> usize {
        self.boundaries().len() + 1
    }

    /// What a worker is sent of the job.
    pub(super) fn load(&self) -> Command {
        let job = &self.submission.job;
        let lighter = has_starting_arrays(job).then(|| job.without_starting_values().ok());
        let job = lighter.flatten().map_or_else(|| job.clone(), Arc::new);
        Command::Load(Submission {
            job,
            ..self.submission.clone()
        })
    }

    pub(super) fn keeps_rows(&self) -> bool {
        let (job, phase) = (self.job(), self.phase());
        let may_be_last =
            phase.when != When::Epoch || job.stop.is_some() || self.at.epoch + 1 == job.epochs;
        may_be_last && !phase.writes.is_empty()
    }
}
