//! How many batches to put in a span, and what a handover costs. It decides only speed.

use std::{collections::BTreeSet, ops::Range, time::Duration};

use croton_job::{Job, Phase};

use super::Settings;
use crate::sizing::WRITTEN_BYTES;

/// A span lasts at least this many times what a commit costs its workers.
const WORK_PER_SNAPSHOT: f64 = 40.0;
/// And this many times what the store takes, most of which is waiting, beside the next span.
const WORK_PER_WRITE: f64 = 5.0;
/// A quicker handover is not worth putting off.
const CHEAP_SNAPSHOT_SECONDS: f64 = 1e-3;
/// A first measurement may be far off, so spans grow by at most this factor.
const GROWTH: usize = 64;

#[derive(Clone, Copy, Default)]
struct Speed {
    seconds_per_batch: Option<f64>,
    longest_span: usize,
}

pub(super) struct Pace {
    interval: Duration,
    phases: Vec<Speed>,
    least_snapshot_seconds: f64,
    snapshot: Typical,
    write: Typical,
}

/// The least of the last few measurements, so that one hiccup does not stretch the next span.
#[derive(Default)]
struct Typical([f64; 3]);

impl Typical {
    fn record(&mut self, seconds: f64) {
        self.0.rotate_left(1);
        self.0[2] = seconds;
    }

    fn seconds(&self) -> f64 {
        self.0.into_iter().fold(f64::INFINITY, f64::min)
    }
}

impl Pace {
    pub(super) fn new(job: &Job, settings: &Settings) -> Self {
        let phases = vec![Speed::default(); job.phases.len()];
        let updated = BTreeSet::from_iter(job.phases.iter().flat_map(Phase::updated));
        let bytes = |variable: usize| job.variables[variable].ty().bytes().unwrap_or(0) as f64;
        let least_snapshot_seconds =
            updated.into_iter().map(bytes).sum::<f64>() / settings.handover_bytes_per_second;
        let (snapshot, write) = Default::default();
        Self {
            interval: settings.commit_interval,
            phases,
            least_snapshot_seconds,
            snapshot,
            write,
        }
    }

    /// How long a span should last.
    pub(super) fn span_time(&self) -> Duration {
        let for_the_store = self.scaled(WORK_PER_WRITE * self.write.seconds());
        self.interval.max(self.handover_time()).max(for_the_store)
    }

    /// The work that repays a handover.
    pub(super) fn handover_time(&self) -> Duration {
        self.scaled(WORK_PER_SNAPSHOT * self.snapshot.seconds().max(self.least_snapshot_seconds))
    }

    /// A user who asks for more frequent commits also accepts their greater share of the time.
    fn scaled(&self, seconds: f64) -> Duration {
        Duration::from_secs_f64(seconds * self.interval.as_secs_f64().min(1.0))
    }

    pub(super) fn handover_is_cheap(&self) -> bool {
        self.least_snapshot_seconds < CHEAP_SNAPSHOT_SECONDS
    }

    /// Zero until a span of several batches has run, since the first includes the compilation.
    pub(super) fn seconds_for(&self, phase: usize, batches: usize) -> f64 {
        let speed = &self.phases[phase];
        let known = speed.seconds_per_batch.filter(|_| speed.longest_span > 1);
        known.unwrap_or(0.0) * batches as f64
    }

    pub(super) fn record_batches(&mut self, phase: usize, batches: usize, seconds: f64) {
        let speed = &mut self.phases[phase];
        speed.seconds_per_batch = Some(seconds / batches as f64);
        speed.longest_span = speed.longest_span.max(batches);
    }

    pub(super) fn record_snapshot(&mut self, seconds: f64) {
        self.snapshot.record(seconds);
    }

    pub(super) fn record_write(&mut self, took: Duration) {
        self.write.record(took.as_secs_f64());
    }

    /// The length of the next span, which divides `remaining` batches evenly.
    pub(super) fn batches(&self, index: usize, phase: &Phase, remaining: usize) -> usize {
        let Speed {
            seconds_per_batch,
            longest_span,
        } = self.phases[index];
        let in_time = seconds_per_batch
            .map_or(1.0, |seconds| self.span_time().as_secs_f64() / seconds)
            as usize;
        let bytes = phase
            .written_types()
            .into_iter()
            .map(|ty| ty.with_length(0, phase.batch.into()).bytes());
        let in_memory = WRITTEN_BYTES / bytes.map(|bytes| bytes.unwrap_or(0)).sum::<usize>().max(1);
        let most = in_time
            .min(in_memory)
            .min(longest_span.saturating_mul(GROWTH))
            .max(1);
        // Rounding to the nearest number of spans keeps their mean length at the target.
        remaining.div_ceil(((remaining + most / 2) / most).max(1))
    }
}

/// Ends a span at the edge of a large subtree. Ragged edges would leave many small subtrees that
/// cannot merge yet, each with a whole summary, and more of them the longer the pass is.
pub(super) fn ending_roundly(batches: Range<usize>) -> Range<usize> {
    let subtree = 1 << batches.len().max(1).ilog2();
    batches.start..batches.end / subtree * subtree
}
