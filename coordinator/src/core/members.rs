//! The workers that are in the cluster, and when each was last heard from.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use croton_graph::{Error, error};
use croton_proto::{Hello, Pulse, Report, WorkerId, jobs::WorkerStatus};

use super::Time;

pub(super) struct Member {
    pub(super) hello: Hello,
    pub(super) pulse: Pulse,
    heard_at: Time,
    /// When it last computed, received a tensor, reported, or was given work.
    pub(super) active_at: Time,
}

#[derive(Default)]
pub(super) struct Members {
    all: BTreeMap<WorkerId, Member>,
    draining: BTreeSet<WorkerId>,
}

impl Members {
    /// Says whether the worker is new.
    pub(super) fn admit(&mut self, now: Time, worker: WorkerId, hello: Hello) -> bool {
        let is_new = !self.all.contains_key(&worker);
        self.all.entry(worker).or_insert(Member {
            hello,
            pulse: Pulse::default(),
            heard_at: now,
            active_at: now,
        });
        is_new
    }

    pub(super) fn remove(&mut self, worker: WorkerId) -> Option<Member> {
        self.draining.remove(&worker);
        self.all.remove(&worker)
    }

    pub(super) fn get(&self, worker: WorkerId) -> Option<&Member> {
        self.all.get(&worker)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Member> {
        self.all.values()
    }

    pub(super) fn list(&self) -> Vec<(WorkerId, WorkerStatus)> {
        let status = |(&worker, Member { hello, pulse, .. }): (_, &Member)| {
            let (name, device) = (hello.name.clone(), hello.device.clone());
            let (is_busy, is_draining) = (!pulse.waiting, self.draining.contains(&worker));
            (worker, WorkerStatus { name, device, gpu: hello.gpu.clone(), is_busy, is_draining })
        };
        self.all.iter().map(status).collect()
    }

    /// Names a custom op of `ops` that the worker does not have.
    pub(super) fn lack(&self, worker: WorkerId, ops: &BTreeSet<String>) -> Option<Error> {
        let Hello { name, ops: own, .. } = &self.get(worker)?.hello;
        let op = ops.iter().find(|op| !own.contains(op))?;
        Some(error!(Unsupported, "{name} lacks the op {op}; start it from a binary that has it"))
    }

    pub(super) fn feel(&mut self, now: Time, pulse: Pulse) {
        if let Some(member) = self.all.get_mut(&pulse.worker) {
            if !pulse.waiting || pulse.activity != member.pulse.activity {
                member.active_at = now;
            }
            (member.pulse, member.heard_at) = (pulse, now);
        }
    }

    /// Notes a report, and says whether it came from a member.
    pub(super) fn hear(&mut self, now: Time, worker: WorkerId, report: &Report) -> bool {
        let Some(member) = self.all.get_mut(&worker) else { return false };
        (member.heard_at, member.active_at) = (now, now);
        if matches!(report, Report::Drain) {
            self.draining.insert(worker);
        }
        true
    }

    pub(super) fn note_new_work(&mut self, now: Time, worker: WorkerId) {
        self.all.entry(worker).and_modify(|member| member.active_at = now);
    }

    /// Leaves `absence` out of every member's silence.
    pub(super) fn excuse(&mut self, now: Time, absence: Duration) {
        for member in self.all.values_mut() {
            member.heard_at = now.min(member.heard_at + absence);
            member.active_at = now.min(member.active_at + absence);
        }
    }

    pub(super) fn draining(&self) -> Vec<WorkerId> {
        self.draining.iter().copied().collect()
    }

    pub(super) fn silent(&self, now: Time, timeout: Duration) -> Vec<(WorkerId, String)> {
        let silent = self.all.iter().filter(|(_, member)| now > member.heard_at + timeout);
        silent.map(|(&worker, member)| (worker, member.hello.name.clone())).collect()
    }

    /// Those that may be given work, oldest first: not draining, and not halfway to being silent.
    pub(super) fn available(&self, now: Time, timeout: Duration) -> Vec<WorkerId> {
        let lively = self.all.iter().filter(|(_, member)| now <= member.heard_at + timeout / 2);
        lively.map(|(&worker, _)| worker).filter(|worker| !self.draining.contains(worker)).collect()
    }
}
