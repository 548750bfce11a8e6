//! One running job: handing out its spans, taking them in, and recovering when that fails.

use std::{
    collections::{BTreeSet, VecDeque},
    ops::Range,
    time::Duration,
};

use croton_graph::{Error, ErrorKind, Result, error, job::When};
use croton_proto::{
    Command, Fence, Need, Notice, Progress, Report, Slice, Span, SpanResult, Submission, Values,
    Wanted, WorkerId, WorkerTotal,
};

use super::{Context, Effect, Ending, Time, commits::Commits, pace::Pace, spans::Flight};
use crate::{
    state::{Position, State},
    store::CommitError,
};

/// Recoveries in a row, with no commit between them, before the job fails.
pub const RECOVERY_BUDGET: u32 = 20;
/// How long a new job waits for the workers that are said to be coming.
const FIRST_WAIT: Duration = Duration::from_secs(10);
/// How long a recovery waits for a lost worker's replacement.
const REPLACEMENT_WAIT: Duration = Duration::from_millis(300);
/// A pause before each recovery, which doubles while they follow each other. Losses that have one
/// cause then count once.
const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// Variables in transit show no activity. This is the slowest network that is not taken for stuck.
const SLOWEST_BYTES_PER_SECOND: f64 = 20e6;

pub(super) struct Run {
    submission: Submission,
    state: State,
    commits: Commits,
    pace: Pace,
    /// The batches of this pass that are neither finished nor out with a worker.
    unassigned: VecDeque<Range<usize>>,
    flights: VecDeque<Flight>,
    /// Span ids count from 0 within a generation.
    next_span: u64,
    /// The workers that last ran in lockstep.
    gang: Vec<WorkerId>,
    has_the_job: BTreeSet<WorkerId>,
    /// No span goes out before the first time, nor before the second unless every worker is here.
    hold: Option<(Time, Time)>,
    recoveries_in_a_row: u32,
    /// The moment up to which the tally has counted.
    counted_until: Time,
    said_waiting: bool,
    said_idle: bool,
    stopping: bool,
    failure: Option<Error>,
}

impl Run {
    pub(super) fn new(
        cx: &mut Context<'_>,
        submission: Submission,
        state: State,
        commits: u64,
    ) -> Self {
        let mut run = Self {
            commits: Commits::new(submission.id.clone(), cx.fence.term, commits, cx.now),
            pace: Pace::new(&submission.job, cx.settings.commit_interval),
            submission,
            state,
            unassigned: VecDeque::new(),
            flights: VecDeque::new(),
            next_span: 0,
            gang: Vec::new(),
            has_the_job: BTreeSet::new(),
            hold: Some((cx.now, cx.now + FIRST_WAIT)),
            recoveries_in_a_row: 0,
            counted_until: cx.now,
            said_waiting: false,
            said_idle: false,
            stopping: false,
            failure: None,
        };
        run.call_off_spans(cx);
        cx.effects.push(Effect::Notify(Notice::Progress(run.progress(cx))));
        run
    }

    pub(super) fn state(&self) -> &State {
        &self.state
    }

    pub(super) fn deadline(&self) -> Option<Time> {
        let hold = self.hold.map(
            |(pause_ends, wait_ends)| if pause_ends > Time::ZERO { pause_ends } else { wait_ends },
        );
        hold.into_iter().chain(self.commits.deadline()).min()
    }

    pub(super) fn awaits(&self, worker: WorkerId) -> bool {
        self.flights.iter().any(|flight| flight.awaited_rank(worker).is_some())
    }

    pub(super) fn stop(&mut self) {
        self.stopping = true;
    }

    fn new_generation(&mut self, cx: &mut Context<'_>) {
        cx.fence.generation += 1;
        self.next_span = 0;
    }

    /// Forgets all work that is not in the state, so that it will be placed again.
    fn call_off_spans(&mut self, cx: &mut Context<'_>) {
        self.new_generation(cx);
        let busy: BTreeSet<_> = self.flights.drain(..).flat_map(|flight| flight.gang).collect();
        for worker in busy {
            if cx.members.get(worker).is_some() {
                cx.send(worker, Command::Abort(*cx.fence));
            }
        }
        self.list_unassigned();
    }

    fn list_unassigned(&mut self) {
        let total =
            self.state.position.map_or(0, |at| self.submission.job.phases[at.phase].batches);
        self.unassigned = self.state.unfinished(total).into();
    }

    /// The one way back from a lost process, a broken link or a missed deadline.
    pub(super) fn recover(&mut self, cx: &mut Context<'_>, cause: &str) {
        self.recoveries_in_a_row += 1;
        if self.recoveries_in_a_row > RECOVERY_BUDGET {
            let error = error!(
                Interrupted,
                "gave up after {RECOVERY_BUDGET} recoveries with no progress; the last was because {cause}. \
                 Look at the workers' memory and network, then run the job again to resume it"
            );
            return self.fail(cx, error);
        }
        self.call_off_spans(cx);
        self.state.tally.recoveries += 1;
        let pause = LONGEST_PAUSE.min(FIRST_PAUSE * (1 << self.recoveries_in_a_row));
        self.hold = Some((cx.now + pause, cx.now + pause.max(REPLACEMENT_WAIT)));
        cx.tell(format!("{cause}; going on from step {}", self.state.step));
    }

    fn fail(&mut self, cx: &mut Context<'_>, error: Error) {
        self.call_off_spans(cx);
        self.failure.get_or_insert(error);
    }

    pub(super) fn receive(&mut self, cx: &mut Context<'_>, worker: WorkerId, report: Report) {
        let Some((flight, rank)) = span_of(&report).and_then(|(fence, span)| {
            let index =
                self.flights.iter().position(|flight| fence == *cx.fence && flight.id == span)?;
            Some((index, self.flights[index].awaited_rank(worker)?))
        }) else {
            return;
        };
        let Some(at) = self.state.position else { return };
        match report {
            Report::Need(need) => match self.values_for(need) {
                Some(values) => cx.send(worker, Command::Values(values)),
                None => self.recover(cx, "a worker asked for a value that is not the current one"),
            },
            Report::Ended(ended) => {
                let flight = &mut self.flights[flight];
                if !std::mem::replace(&mut flight.ended, true) {
                    self.pace.record_batches(at.phase, flight.batches.len(), ended.seconds);
                }
            }
            Report::Result(result) => {
                self.flights[flight].results.insert(rank, result);
                if let Err(error) = self.land_flights(cx, at) {
                    self.commits.abandon();
                    self.fail(cx, error);
                }
            }
            Report::Failed(failed) if failed.error.kind == ErrorKind::Interrupted => {
                self.recover(cx, &failed.error.message);
            }
            Report::Failed(failed) => self.fail(cx, failed.error),
            Report::Hello(_) | Report::Drain => {}
        }
    }

    fn values_for(&self, Need { fence, span, wanted }: Need) -> Option<Values> {
        let slice = |Wanted { variable, version, elements }| {
            let current =
                self.state.variables.get(variable).filter(|current| current.version == version)?;
            Some(Slice {
                variable,
                start: elements.start,
                elements: current.value.flat_slice(elements)?,
            })
        };
        Some(Values { fence, span, slices: wanted.into_iter().map(slice).collect::<Option<_>>()? })
    }

    fn land_flights(&mut self, cx: &mut Context<'_>, at: Position) -> Result<()> {
        let job = self.submission.job.clone();
        let phase = &job.phases[at.phase];
        // Steps build on each other, so their spans land in order.
        let reach = if phase.is_lockstep() { 1 } else { usize::MAX };
        while let Some(index) = self.flights.iter().take(reach).position(Flight::is_complete) {
            let Some(flight) = self.flights.remove(index) else { break };
            self.count(cx, &flight, at);
            flight.land(&job, at, &mut self.state, &mut self.commits)?;
        }
        if self.state.forest.batches() == phase.batches {
            let pass = self.state.finish_pass(&job, at)?;
            cx.effects.push(Effect::Notify(Notice::Pass(pass.clone())));
            self.commits.note_pass(pass);
            self.list_unassigned();
        }
        Ok(())
    }

    fn count(&mut self, cx: &Context<'_>, flight: &Flight, at: Position) {
        let tally = &mut self.state.tally;
        let seconds = (cx.now - std::mem::replace(&mut self.counted_until, cx.now)).as_secs_f64();
        tally.pass_seconds += seconds;
        tally.phases[at.phase].seconds += seconds;
        for (&rank, SpanResult { rows, variable_bytes, .. }) in &flight.results {
            if let Some(total) = cx
                .members
                .get(flight.gang[rank])
                .and_then(|member| tally.workers.get_mut(&member.hello.name))
            {
                total.rows += rows;
                total.variable_bytes = total.variable_bytes.max(*variable_bytes);
            }
        }
        if self.submission.job.phases[at.phase].is_lockstep() {
            self.pace.record_snapshot(
                flight.results.values().map(|result| result.snapshot_seconds).fold(0.0, f64::max),
            );
        }
    }

    pub(super) fn committed(&mut self, cx: &mut Context<'_>, result: Result<(), CommitError>) {
        let Some(took) = self.commits.answered(cx.now, result.is_ok()) else { return };
        let was_full = std::mem::replace(&mut self.commits.disk_was_full, result.is_err());
        match result {
            Ok(()) => {
                self.recoveries_in_a_row = 0;
                self.pace.record_write(took);
                if was_full {
                    cx.tell("the disk has room again; going on".into());
                }
            }
            Err(CommitError::DiskFull(_)) if was_full => {}
            Err(CommitError::DiskFull(folder)) => cx.tell(format!(
                "the disk that holds {folder} is full, so the job is paused. Its last commit is safe, and it \
                 goes on by itself once there is room"
            )),
            Err(CommitError::Other(error)) => {
                self.commits.abandon();
                self.fail(cx, error);
            }
        }
    }

    /// Reports progress, and recovers if every worker is waiting for something that never comes.
    pub(super) fn watch(&mut self, cx: &mut Context<'_>) {
        cx.effects.push(Effect::Notify(Notice::Progress(self.progress(cx))));
        self.has_the_job.retain(|&worker| cx.members.get(worker).is_some());
        let awaited = self
            .flights
            .iter()
            .flat_map(Flight::awaited)
            .filter_map(|worker| cx.members.get(worker));
        let signs = awaited
            .map(|member| member.active_at)
            .chain(self.flights.iter().map(|flight| flight.issued_at));
        let Some(last_sign) = signs.max() else { return };
        let bytes: usize =
            self.state.variables.iter().map(|variable| variable.value.bytes().len()).sum();
        let transfer = bytes as f64 * self.gang.len().max(self.flights.len()) as f64
            / SLOWEST_BYTES_PER_SECOND;
        let patience = cx.settings.heartbeat_timeout * 3 / 2 + Duration::from_secs_f64(transfer);
        if cx.now > last_sign + patience {
            self.recover(
                cx,
                &format!("no worker made progress for {:.0} s", patience.as_secs_f64()),
            );
        }
    }

    fn progress(&self, cx: &Context<'_>) -> Progress {
        let (job, state) = (&self.submission.job, &self.state);
        let at = state.position.unwrap_or(Position { phase: job.phases.len(), epoch: job.epochs });
        let leader = self.flights.front().and_then(|flight| cx.members.get(flight.gang[0]));
        let pulse = leader.map(|leader| leader.pulse).filter(|pulse| pulse.fence == *cx.fence);
        let ahead = pulse
            .map_or(0, |pulse| pulse.step.saturating_sub(state.step))
            .min(self.steps_in_flight());
        let batches = state.forest.batches() + ahead as usize;
        Progress {
            phase: at.phase,
            epoch: at.epoch,
            batches,
            step: state.step + ahead,
            commits: self.commits.durable(),
        }
    }

    fn steps_in_flight(&self) -> u64 {
        let lockstep = self
            .state
            .position
            .is_some_and(|at| self.submission.job.phases[at.phase].is_lockstep());
        self.flights.iter().filter(|_| lockstep).map(|flight| flight.batches.len() as u64).sum()
    }

    /// Does whatever has become possible, and says if the job is over.
    pub(super) fn advance(&mut self, cx: &mut Context<'_>) -> Option<Ending> {
        let winding_up = self.stopping || self.failure.is_some() || self.state.position.is_none();
        if self.commits.is_disk_full() && (self.stopping || self.failure.is_some()) {
            self.commits.abandon();
            self.fail(
                cx,
                error!(Data, "the disk is full, so the work since the last commit is not saved"),
            );
        }
        let wanted = self.commits.is_due(cx.now, self.pace.span_time())
            || winding_up && self.flights.is_empty();
        self.commits.advance(cx, &self.state, wanted);

        let available = cx.members.available(cx.now, cx.settings.heartbeat_timeout);
        self.release_hold(cx, available.len());
        if let Some(at) = self.state.position.filter(|_| !winding_up) {
            let store_is_behind =
                self.commits.is_disk_full() || self.commits.is_due(cx.now, self.pace.span_time());
            if self.hold.is_none() && !store_is_behind {
                self.place(cx, at, &available);
            }
            return None;
        }
        (self.flights.is_empty() && self.commits.is_settled()).then(|| match self.failure.take() {
            Some(error) => Ending::Failed(error),
            None if self.state.position.is_some() => Ending::Stopped(self.progress(cx)),
            None => {
                let Submission { id, job, .. } = self.submission.clone();
                Ending::Done { id, job, state: Box::new(self.state.clone()) }
            }
        })
    }

    fn release_hold(&mut self, cx: &mut Context<'_>, available: usize) {
        let Some((pause_ends, wait_ends)) = self.hold else { return };
        if cx.now < pause_ends {
            return;
        }
        let waits_on = available < self.submission.workers && cx.now < wait_ends;
        self.hold = waits_on.then_some((Time::ZERO, wait_ends));
        if self.state.tally.recoveries == 0 {
            self.counted_until = cx.now;
        }
    }

    fn place(&mut self, cx: &mut Context<'_>, at: Position, available: &[WorkerId]) {
        let waiting = available.is_empty() && self.flights.is_empty();
        if waiting && !self.said_waiting {
            cx.tell("there is no worker; the job waits until one joins".into());
        }
        self.said_waiting = waiting;
        if available.is_empty() {
            return;
        }
        for hello in cx.members.iter().map(|member| &member.hello) {
            if !self.state.tally.workers.contains_key(&hello.name) {
                let total = WorkerTotal {
                    name: hello.name.clone(),
                    device: hello.device.clone(),
                    ..Default::default()
                };
                self.state.tally.workers.insert(hello.name.clone(), total);
            }
        }
        if self.submission.job.phases[at.phase].is_lockstep() {
            return self.place_in_lockstep(cx, at, available);
        }
        let busy: BTreeSet<_> = self.flights.iter().map(|flight| flight.gang[0]).collect();
        for &worker in available.iter().filter(|worker| !busy.contains(worker)) {
            // Shares shrink towards the end of the pass, so that no worker is left with a long one.
            let remaining: usize = self.unassigned.iter().map(Range::len).sum();
            self.issue(cx, at, vec![worker], remaining.div_ceil(available.len()));
        }
    }

    fn place_in_lockstep(&mut self, cx: &mut Context<'_>, at: Position, available: &[WorkerId]) {
        let phase = &self.submission.job.phases[at.phase];
        let shards = phase.filled_shards();
        let gang = &available[..available.len().min(shards)];
        if gang.len() < available.len() && !std::mem::replace(&mut self.said_idle, true) {
            cx.tell(format!(
                "phase `{}` has {shards} shards, so {} of {} workers are idle in it; raise `shards` or `batch` to use them",
                phase.name,
                available.len() - gang.len(),
                available.len()
            ));
        }
        match self.flights.len() {
            0 if gang != self.gang => {
                self.new_generation(cx);
                self.gang = gang.to_vec();
            }
            0 => {}
            // The same workers go straight on, while their results travel.
            1 if self.flights[0].ended && gang == self.gang => {}
            _ => return,
        }
        self.issue(cx, at, gang.to_vec(), usize::MAX);
    }

    /// Sends out the next span, of at most `most` batches, if any are left.
    fn issue(&mut self, cx: &mut Context<'_>, at: Position, gang: Vec<WorkerId>, most: usize) {
        let job = self.submission.job.clone();
        let phase = &job.phases[at.phase];
        let ahead = self.steps_in_flight();
        let Some(next) = self.unassigned.front_mut() else { return };
        let batches =
            next.start..next.start + self.pace.batches(at.phase, phase, next.len().min(most));
        next.start = batches.end;
        self.unassigned.pop_front_if(|next| next.start == next.end);

        let mut versions: Vec<_> =
            self.state.variables.iter().map(|variable| variable.version).collect();
        phase
            .updated()
            .filter(|_| ahead > 0)
            .for_each(|variable| versions[variable] = self.state.version + ahead);
        let may_be_last =
            phase.when != When::Epoch || job.stop.is_some() || at.epoch + 1 == job.epochs;
        let members = gang.iter().filter_map(|&worker| cx.members.get(worker));
        let span = Span {
            fence: *cx.fence,
            id: self.next_span,
            phase: at.phase,
            epoch: at.epoch,
            batches: batches.clone(),
            step: self.state.step + ahead,
            versions,
            next_version: self.state.version + ahead + batches.len() as u64,
            peers: members.map(|member| member.hello.address.clone()).collect(),
            rank: 0,
            keeps_rows: may_be_last && !phase.writes.is_empty(),
        };
        self.next_span += 1;
        for (rank, &worker) in gang.iter().enumerate() {
            if self.has_the_job.insert(worker) {
                cx.send(worker, Command::Load(self.submission.clone()));
            }
            cx.send(worker, Command::Run(Span { rank, ..span.clone() }));
        }
        let (id, keeps_rows, issued_at) = (span.id, span.keeps_rows, cx.now);
        self.flights.push_back(Flight {
            id,
            batches,
            issued_at,
            gang,
            ended: false,
            keeps_rows,
            results: Default::default(),
        });
    }
}

/// The span that a report is about.
fn span_of(report: &Report) -> Option<(Fence, u64)> {
    match report {
        Report::Need(need) => Some((need.fence, need.span)),
        Report::Ended(ended) => Some((ended.fence, ended.span)),
        Report::Result(result) => Some((result.fence, result.span)),
        Report::Failed(failed) => Some((failed.fence, failed.span)),
        Report::Hello(_) | Report::Drain => None,
    }
}
