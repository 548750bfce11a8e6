//! Simulated time, and all that is due to happen in it.

use std::collections::BTreeMap;

use croton_coordinator::{core::Time, store::CommitError};
use croton_proto::{Command, Fence, Label, Payload, Pulse, Report};

/// A worker's process, which keeps its number when it loses a coordinator and finds another.
pub type Process = usize;
/// One connection between a worker and a coordinator.
pub type LinkId = usize;

#[derive(Debug)]
pub enum Happening {
    Report(LinkId, Report),
    /// A copy of an earlier report, which arrives on whatever link its sender has by now.
    Echo(Process, Report),
    Pulse(Pulse),
    Hangup(LinkId),
    Worker(Process, Stimulus),
    Spawn,
    Boot,
    Fault,
    /// The client submits its job to the coordinator of this term.
    Submit {
        term: u64,
    },
    /// The commit that is being written reaches the disk.
    Write {
        term: u64,
    },
    Answer {
        term: u64,
        answer: Result<(), CommitError>,
    },
}

/// What a worker reacts to.
#[derive(Debug)]
pub enum Stimulus {
    Dial,
    Command(LinkId, Command),
    Closed(LinkId),
    Beat(LinkId),
    /// The device has finished its batch.
    Computed,
    /// The reader of a snapshot has finished its read, or its pause.
    SnapshotReader,
    Partial(Label, Payload),
    /// The link has taken the reports that were waiting.
    LinkFree,
    PeerLinkBroke(Fence),
    Terminate,
    Thaw,
}

#[derive(Default)]
pub struct Agenda {
    pub now: Time,
    /// What is due at one moment happens in the order that it was added.
    due: BTreeMap<(Time, u64), Happening>,
    added: u64,
}

impl Agenda {
    pub fn at(&mut self, time: Time, happening: Happening) {
        self.added += 1;
        self.due.insert((time, self.added), happening);
    }

    pub fn after(&mut self, delay: Time, happening: Happening) {
        self.at(self.now + delay, happening);
    }

    /// Moves to the next happening, or to `deadline` if that comes first.
    pub fn next(&mut self, deadline: Option<Time>) -> Option<Happening> {
        let deadline = deadline.map_or(Time::MAX, |deadline| deadline.max(self.now));
        let first = self
            .due
            .first_entry()
            .filter(|first| first.key().0 <= deadline);
        self.now = first.as_ref().map_or(deadline, |first| first.key().0);
        first.map(|first| first.remove())
    }
}
