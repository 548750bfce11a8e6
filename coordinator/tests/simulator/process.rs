//! A worker's process: the real core, and what its driver does with links and time.

use std::{rc::Rc, time::Duration};

use croton_coordinator::core::Time;
use croton_graph::{Conformance, Gpu};
use croton_job::Job;
use croton_proto::{Hello, Slice, Welcome};
use croton_worker::core::{Core, Effect, Event, Next, NextRead, Parting, Settings};

use crate::{
    agenda::{Happening, LinkId, Process, Stimulus},
    device::Device,
    network::{Cuts, Network},
    oracle::Oracle,
};

/// Cuts the largest variable into three messages.
const SMALL_MESSAGE_BYTES: usize = 24 << 10;
/// Too short to stretch a span beyond any commit interval that is tried.
const BUSY_LINK_TIME: Duration = Duration::from_micros(200);
/// Long enough for later spans to run meanwhile.
pub const LONGEST_READ: Duration = Duration::from_millis(400);

pub struct Worker {
    process: Process,
    pub core: Core,
    pub device: Device,
    pub link: Option<LinkId>,
    welcome: Option<Welcome>,
    link_is_busy: bool,
    /// What the reader of a snapshot will answer.
    snapshot_read: Option<Vec<Slice>>,
    /// Whether it has been killed or told to leave.
    pub doomed: bool,
    pub alive: bool,
    frozen_until: Time,
    /// What came while it was frozen, in order.
    backlog: Vec<Stimulus>,
}

impl Worker {
    pub fn spawn(network: &mut Network) -> Self {
        let process = network.cuts.len();
        network.cuts.push(Cuts::default());
        let streams: [fn(&Job) -> bool; 2] = [|_| false, |_| true];
        let settings = Settings {
            message_bytes: network.random.pick(&[SMALL_MESSAGE_BYTES, usize::MAX]),
            streams: network.random.pick(&streams),
        };
        let worker = Self {
            process,
            core: Core::new(settings),
            device: Device::new(process),
            link: None,
            welcome: None,
            link_is_busy: false,
            snapshot_read: None,
            doomed: false,
            alive: true,
            frozen_until: Time::ZERO,
            backlog: Vec::new(),
        };
        worker.dial_soon(network);
        worker
    }

    fn dial_soon(&self, network: &mut Network) {
        let delay = network.random.millis(2, 250);
        network.wake(delay, self.process, Stimulus::Dial);
    }

    /// Ends the process, and closes its sockets.
    pub fn exit(&mut self, network: &mut Network) {
        self.alive = false;
        network.leave_gangs(self.process);
        if let Some(link) = self.link {
            network.hang_up(link);
        }
    }

    pub fn freeze(&mut self, network: &mut Network, until: Time) {
        self.frozen_until = self.frozen_until.max(until);
        network
            .agenda
            .at(until, Happening::Worker(self.process, Stimulus::Thaw));
    }

    pub fn react(&mut self, network: &mut Network, jobs: &[Rc<Oracle>], stimulus: Stimulus) {
        self.backlog.push(stimulus);
        if network.now() < self.frozen_until {
            return;
        }
        for stimulus in std::mem::take(&mut self.backlog) {
            if !self.alive {
                return;
            }
            if let Some(event) = self.event_of(network, stimulus) {
                self.core.handle(network.now(), event);
            }
            self.run_device(network, jobs);
        }
    }

    fn event_of(&mut self, network: &mut Network, stimulus: Stimulus) -> Option<Event> {
        match stimulus {
            Stimulus::Dial => return self.dial(network),
            Stimulus::Command(link, _) if network.is_severed(link) => {}
            Stimulus::Command(link, _) | Stimulus::Closed(link) | Stimulus::Beat(link)
                if self.link != Some(link) => {}
            Stimulus::Command(_, command) => return Some(Event::Command(command)),
            Stimulus::Closed(_) => return Some(Event::Disconnected),
            Stimulus::Beat(link) => self.beat(network, link),
            Stimulus::Computed => return self.device.computed(network).map(Event::Done),
            Stimulus::SnapshotReader => self.read_snapshot(network),
            Stimulus::Partial(label, data) => return Some(Event::Partial(label, data)),
            Stimulus::LinkFree => self.link_is_busy = false,
            Stimulus::PeerLinkBroke(fence) => {
                return Some(Event::PeerLinkLost(fence, "reset".into()));
            }
            Stimulus::Terminate => return Some(Event::Drain),
            Stimulus::Thaw => {}
        }
        None
    }

    fn read_snapshot(&mut self, network: &mut Network) {
        if let Some(slices) = self.snapshot_read.take() {
            self.core
                .handle(network.now(), Event::SnapshotRead(Ok(slices)));
        }
        let pause = match self.core.next_read(network.now(), self.link_is_busy) {
            NextRead::Read(holdings) => {
                self.snapshot_read = Some(self.device.read_snapshot(holdings));
                network.random.time(BUSY_LINK_TIME, LONGEST_READ)
            }
            NextRead::Wait => BUSY_LINK_TIME,
            NextRead::Free => return self.device.free_snapshot(),
        };
        network.wake(pause, self.process, Stimulus::SnapshotReader);
    }

    /// Carries out effects and work, until the device has to wait.
    fn run_device(&mut self, network: &mut Network, jobs: &[Rc<Oracle>]) {
        self.carry_out_effects(network);
        while self.alive {
            let done = match self.core.next(network.now(), self.link_is_busy) {
                Next::Work(work) => self.device.start(network, jobs, work),
                Next::Wait | Next::WaitForLink => None,
            };
            let done = done.or_else(|| self.device.receive(network, &mut self.core));
            let must_wait = done.is_none();
            done.into_iter()
                .for_each(|done| self.core.handle(network.now(), Event::Done(done)));
            self.carry_out_effects(network);
            if must_wait {
                return;
            }
        }
    }

    fn carry_out_effects(&mut self, network: &mut Network) {
        for effect in self.core.take_effects() {
            match effect {
                Effect::Report(report) => {
                    network.report(self.link.expect("a report has no link"), report);
                    if !std::mem::replace(&mut self.link_is_busy, true) {
                        network.wake(BUSY_LINK_TIME, self.process, Stimulus::LinkFree);
                    }
                }
                Effect::Joined(welcome) => {
                    self.welcome = Some(welcome);
                    self.beat(network, self.link.unwrap());
                }
                Effect::Part(Parting::Lost) => {
                    self.link
                        .take()
                        .into_iter()
                        .for_each(|link| network.hang_up(link));
                    self.dial_soon(network);
                }
                Effect::Part(Parting::ForGood) => {
                    assert!(self.doomed, "a worker left unasked");
                    self.exit(network);
                }
                Effect::Part(Parting::Stranger) => panic!("a successor was taken for a stranger"),
            }
        }
    }

    fn dial(&mut self, network: &mut Network) -> Option<Event> {
        self.link = network.dial(self.process);
        if self.link.is_none() {
            self.dial_soon(network);
            return None;
        }
        Some(Event::Connected(Hello {
            name: format!("worker {}", self.process),
            address: self.process.to_string(),
            device: "model".into(),
            // While one of these is there, the others are left out, perhaps with work to hand over.
            gpu: (self.process % 7 == 5).then(|| Gpu {
                model: "a card".into(),
                units: 100,
                conformance: Conformance::Full,
            }),
            memory: u64::MAX,
            ops: Vec::new(),
        }))
    }

    fn beat(&mut self, network: &mut Network, link: LinkId) {
        let Welcome {
            worker,
            pulse_seconds,
            ..
        } = *self.welcome.as_ref().unwrap();
        network.pulse(self.process, self.core.pulse(worker));
        network.wake(
            Duration::from_secs_f64(pulse_seconds),
            self.process,
            Stimulus::Beat(link),
        );
    }
}
