//! Which batches go to which workers, and which spans are out.

use std::{
    collections::{BTreeSet, VecDeque},
    ops::Range,
};

use croton_graph::job::{Job, Phase, When};
use croton_proto::{Command, Span, Submission, WorkerId};

use super::{
    Context,
    pace::{self, Pace},
    spans::Flight,
};
use crate::state::{Position, State};

/// The pass that work is placed for.
pub(super) struct Work<'a> {
    pub(super) submission: &'a Submission,
    pub(super) state: &'a State,
    pub(super) at: Position,
    pub(super) pace: &'a Pace,
}

impl Work<'_> {
    fn phase(&self) -> &Phase {
        &self.submission.job.phases[self.at.phase]
    }

    fn keeps_rows(&self) -> bool {
        let (job, phase) = (&self.submission.job, self.phase());
        let may_be_last =
            phase.when != When::Epoch || job.stop.is_some() || self.at.epoch + 1 == job.epochs;
        may_be_last && !phase.writes.is_empty()
    }
}

#[derive(Default)]
pub(super) struct Placement {
    /// The batches of this pass that are neither finished nor out with a worker.
    unassigned: VecDeque<Range<usize>>,
    flights: VecDeque<Flight>,
    /// Span ids count from 0 within a generation.
    next_span: u64,
    /// The workers that run in lockstep. Empty while each works alone.
    gang: Vec<WorkerId>,
    has_the_job: BTreeSet<WorkerId>,
    said_waiting: bool,
    said_idle: bool,
}

impl Placement {
    /// The spans that are out, oldest first.
    pub(super) fn flights(&self) -> &VecDeque<Flight> {
        &self.flights
    }

    /// The span of this generation that awaits the worker, and the worker's rank in it.
    pub(super) fn awaiting(&mut self, worker: WorkerId, span: u64) -> Option<(&mut Flight, usize)> {
        let flight = self.flights.iter_mut().find(|flight| flight.id == span)?;
        flight.awaited_rank(worker).map(|rank| (flight, rank))
    }

    /// Takes a span whose results are all in, and can be applied now.
    pub(super) fn take_complete(&mut self) -> Option<Flight> {
        // Steps build on each other, so their spans land in order.
        let reach = if self.gang.is_empty() { usize::MAX } else { 1 };
        let index = self.flights.iter().take(reach).position(Flight::is_complete)?;
        self.flights.remove(index)
    }

    pub(super) fn steps_in_flight(&self) -> u64 {
        let steps = self.flights.iter().filter(|_| !self.gang.is_empty());
        steps.map(|flight| flight.batches.len() as u64).sum()
    }

    /// How many workers may be fetching variables at once.
    pub(super) fn width(&self) -> usize {
        self.gang.len().max(self.flights.len())
    }

    pub(super) fn forget(&mut self, worker: WorkerId) {
        self.has_the_job.remove(&worker);
    }

    /// Forgets all work that is not in the state, so that it will be placed again.
    pub(super) fn call_off(&mut self, cx: &mut Context<'_>, job: &Job, state: &State) {
        self.new_generation(cx);
        let busy: BTreeSet<_> = self.flights.drain(..).flat_map(|flight| flight.gang).collect();
        for worker in busy {
            if cx.members.get(worker).is_some() {
                cx.send(worker, Command::Abort(*cx.fence));
            }
        }
        self.list_unassigned(job, state);
    }

    pub(super) fn list_unassigned(&mut self, job: &Job, state: &State) {
        let total = state.position.map_or(0, |at| job.phases[at.phase].batches);
        self.unassigned = state.unfinished(total).into();
    }

    fn new_generation(&mut self, cx: &mut Context<'_>) {
        cx.fence.generation += 1;
        self.next_span = 0;
    }

    /// A gang's links last as long as its generation, and one that breaks calls off all work in that
    /// generation. So work that no longer needs the gang gets a new one, and a member may leave.
    fn change_gang(&mut self, cx: &mut Context<'_>, gang: &[WorkerId]) {
        if gang != self.gang {
            self.new_generation(cx);
            self.gang = gang.to_vec();
        }
    }

    /// Sends out every span that can start now.
    pub(super) fn place(&mut self, cx: &mut Context<'_>, work: &Work<'_>, available: &[WorkerId]) {
        let waiting = available.is_empty() && self.flights.is_empty();
        if waiting && !self.said_waiting {
            cx.tell("there is no worker; the job waits until one joins".into());
        }
        self.said_waiting = waiting;
        if available.is_empty() || self.unassigned.is_empty() {
            return;
        }
        if work.phase().is_lockstep() {
            self.place_in_lockstep(cx, work, available);
        } else {
            self.place_freely(cx, work, available);
        }
    }

    fn place_freely(&mut self, cx: &mut Context<'_>, work: &Work<'_>, available: &[WorkerId]) {
        self.change_gang(cx, &[]);
        let busy: BTreeSet<_> = self.flights.iter().map(|flight| flight.gang[0]).collect();
        for &worker in available.iter().filter(|worker| !busy.contains(worker)) {
            // Shares shrink towards the end of the pass, so that no worker is left with a long one.
            let remaining: usize = self.unassigned.iter().map(Range::len).sum();
            self.issue(cx, work, &[worker], remaining.div_ceil(available.len()));
        }
    }

    fn place_in_lockstep(&mut self, cx: &mut Context<'_>, work: &Work<'_>, available: &[WorkerId]) {
        let shards = work.phase().filled_shards();
        let gang = &available[..available.len().min(shards)];
        if gang.len() < available.len() && !std::mem::replace(&mut self.said_idle, true) {
            cx.tell(format!(
                "phase `{}` has {shards} shards, so {} of {} workers are idle in it; raise \
                 `shards` or `batch` to use them",
                work.phase().name,
                available.len() - gang.len(),
                available.len()
            ));
        }
        match self.flights.len() {
            0 => self.change_gang(cx, gang),
            // The same workers go straight on, while their results travel.
            1 if self.flights[0].ended && gang == self.gang => {}
            _ => return,
        }
        self.issue(cx, work, gang, usize::MAX);
    }

    /// Sends out the next span, of at most `most` batches, if any are left.
    fn issue(&mut self, cx: &mut Context<'_>, work: &Work<'_>, gang: &[WorkerId], most: usize) {
        let (Work { state, at, pace, .. }, phase) = (work, work.phase());
        let Some(next) = self.unassigned.front_mut() else { return };
        let batches = next.start..next.start + pace.batches(at.phase, phase, next.len().min(most));
        let is_free_to_end_sooner = !phase.is_lockstep() && batches.end < next.end;
        let batches = if is_free_to_end_sooner { pace::ending_roundly(batches) } else { batches };
        next.start = batches.end;
        self.unassigned.pop_front_if(|next| next.start == next.end);

        let ahead = self.steps_in_flight();
        let mut versions: Vec<_> = state.variables.iter().map(|own| own.version).collect();
        for variable in phase.updated().filter(|_| ahead > 0) {
            versions[variable] = state.version + ahead;
        }
        let members = gang.iter().filter_map(|&worker| cx.members.get(worker));
        let span = Span {
            fence: *cx.fence,
            id: self.next_span,
            phase: at.phase,
            epoch: at.epoch,
            step: state.step + ahead,
            versions,
            next_version: state.version + ahead + batches.len() as u64,
            batches,
            peers: members.map(|member| member.hello.address.clone()).collect(),
            rank: 0,
            keeps_rows: work.keeps_rows(),
        };
        self.next_span += 1;
        for (rank, &worker) in gang.iter().enumerate() {
            cx.members.note_new_work(cx.now, worker);
            if self.has_the_job.insert(worker) {
                cx.send(worker, Command::Load(work.submission.clone()));
            }
            cx.send(worker, Command::Run(Span { rank, ..span.clone() }));
        }
        self.flights.push_back(Flight::new(span, gang.to_vec()));
    }
}
