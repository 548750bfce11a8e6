//! Clients that call functions through crashes, repeats and a full disk.
//!
//! Each call reads two counters, and adds one to the first. Afterwards there must be a serial order
//! of all calls that explains every reply.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use croton_coordinator::{
    core::{Core, Effect, Event, Settings, Time},
    ledger::{Changes, Ledger},
    store::CommitError,
};
use croton_graph::{
    Array, Conformance, DType, Expr, Gpu, Graph, TensorType,
    ops::Input,
    reference::{Alone, evaluate},
};
use croton_job::call::{Function, StateKind};
use croton_proto::{
    Command, Hello, Report, WorkerId,
    calls::{Answer, Ask, Call, Definition, Entry, Question, Reply, Returned, WorkerCall},
};

use crate::random::Random;

const COUNTERS: [&str; 3] = ["a", "b", "c"];
const CLIENTS: usize = 5;
const CALLS: usize = 12;

/// The counter that a call adds to, and the one that it only reads.
type Pair = [usize; 2];

fn function(pair: Pair) -> Definition {
    let (names, ty) = (
        pair.map(|nth| COUNTERS[nth]),
        TensorType::new(DType::Int64, []),
    );
    let [added, other] =
        names.map(|name| Expr::input(Input::Variable(name.into()), ty.clone()).unwrap());
    let graph = Graph::new(&[added.clone(), other, added.add(1.0).unwrap()]).unwrap();
    let expects = names.map(|name| (name.into(), Some(ty.clone()))).into();
    let function = Function {
        graph,
        results: 2,
        updates: vec![names[0].into()],
        feeds: Vec::new(),
        expects,
    };
    // Those that name no linker run in the core, unless a worker has a GPU.
    Definition {
        function: Arc::new(function),
        linker: (pair[0] < pair[1]).then(|| "auto".into()),
    }
}

#[derive(Default)]
struct Worker {
    calls: VecDeque<WorkerCall>,
    functions: BTreeMap<u64, Arc<Function>>,
    values: BTreeMap<String, Array>,
}

impl Worker {
    fn run(&mut self) -> Option<Returned> {
        let call = self.calls.pop_front()?;
        if call.starts_over {
            (self.functions, self.values) = Default::default();
        }
        self.functions
            .extend(call.definition.map(|new| (call.function, new.function)));
        self.values.extend(call.values);
        let function = &self.functions[&call.function];
        let inputs = Vec::from_iter(function.reads().map(|name| self.values[name].clone()));
        let outputs = evaluate(&function.graph, &inputs, &mut Alone).unwrap();
        self.values
            .insert(function.updates[0].clone(), outputs[2].clone());
        Some(Returned {
            id: call.id,
            outputs: Ok(outputs),
        })
    }
}

#[derive(Default)]
struct Client {
    sequence: u64,
    to_call: Vec<Pair>,
    must_register: bool,
}

struct World {
    random: Random,
    now: Time,
    core: Core,
    durable: Ledger,
    writing: Option<Arc<Changes>>,
    workers: BTreeMap<WorkerId, Worker>,
    joined: WorkerId,
    clients: Vec<Client>,
    /// Each finished call, with the values that it saw.
    seen: Vec<(Pair, [i64; 2])>,
}

fn core(ledger: &Ledger) -> Core {
    let settings = Settings {
        heartbeat_timeout: Duration::from_secs(1 << 30),
        ..Settings::default()
    };
    Core::new(settings, 1, ledger.clone())
}

impl World {
    fn new(seed: u64) -> Self {
        let (mut random, mut durable) = (Random::new(seed), Ledger::default());
        let state_kind = StateKind::Variable {
            broadcastable: Vec::new(),
        };
        let zero = Entry::new(state_kind, vec![Array::scalar(0i64)]);
        let entries = COUNTERS
            .map(|name| (name.into(), Some(zero.clone())))
            .into();
        durable.restore(Changes {
            entries,
            ..Changes::default()
        });
        let mut pair = |_| {
            let added = random.within(0..=2);
            [added, (added + random.within(1..=2)) % 3]
        };
        let client = |_| Client {
            to_call: (0..CALLS).map(&mut pair).collect(),
            ..Client::default()
        };
        let clients = (0..CLIENTS).map(client).collect();
        let (now, writing, workers, joined, seen) = Default::default();
        Self {
            random,
            now,
            core: core(&durable),
            durable,
            writing,
            workers,
            joined,
            clients,
            seen,
        }
    }

    fn handle(&mut self, event: Event) {
        for effect in self.core.handle(self.now, event) {
            match effect {
                Effect::Send(worker, Command::Call(call)) => {
                    self.workers.get_mut(&worker).unwrap().calls.push_back(call);
                }
                Effect::Record(changes) => assert!(self.writing.replace(changes).is_none()),
                // Some replies are lost.
                Effect::Reply(client, reply) if !self.random.one_in(8) => {
                    self.hear(client as usize, reply)
                }
                _ => {}
            }
        }
    }

    fn join(&mut self, worker: WorkerId, gpu: Option<Conformance>) {
        let hello = Hello {
            gpu: gpu.map(|conformance| Gpu {
                model: "a card".into(),
                units: 1,
                conformance,
            }),
            ..Hello::default()
        };
        self.workers.insert(worker, Worker::default());
        self.handle(Event::Report(worker, Report::Hello(hello)));
    }

    fn hear(&mut self, client: usize, Reply { sequence, answer }: Reply) {
        let client = &mut self.clients[client];
        if sequence != client.sequence {
            return;
        }
        client.sequence += 1;
        client.must_register = answer == Ok(Answer::Unregistered);
        match answer {
            Ok(Answer::Results(results)) => {
                let (pair, old) = (
                    client.to_call.pop().unwrap(),
                    [0, 1].map(|nth| results[nth].elements::<i64>()[0]),
                );
                let durable = pair.map(|nth| {
                    self.durable.get(COUNTERS[nth]).unwrap().value[0].elements::<i64>()[0]
                });
                assert!(
                    durable[0] > old[0] && durable[1] >= old[1],
                    "a reply came before it was durable"
                );
                self.seen.push((pair, old));
            }
            Ok(Answer::Unregistered) => {}
            other => assert!(other.unwrap_err().message.contains("gave up")),
        }
    }

    fn ask(&mut self, nth: usize) {
        let Client {
            sequence,
            to_call,
            must_register,
        } = &self.clients[nth];
        let Some(&pair) = to_call.last() else { return };
        let definition = must_register.then(|| function(pair));
        let call = Call {
            function: (3 * pair[0] + pair[1]) as u64,
            definition,
            arguments: Vec::new(),
        };
        let ask = Ask {
            client: nth.to_string(),
            sequence: *sequence,
            question: Question::Call(call),
        };
        self.handle(Event::Ask(nth as u64, ask));
    }

    fn step(&mut self) {
        let workers = Vec::from_iter(self.workers.keys().copied());
        match self.random.within(0..=99) {
            _ if workers.len() < 2 => {
                self.joined += 1;
                let gpu = self.random.one_in(4).then_some(Conformance::None);
                self.join(self.joined, gpu);
            }
            0 => {
                let was_written = self.writing.take().filter(|_| self.random.one_in(2));
                was_written
                    .into_iter()
                    .for_each(|changes| self.durable.restore((*changes).clone()));
                (self.core, self.workers) = (core(&self.durable), BTreeMap::new());
            }
            1..=3 => {
                let worker = self.random.pick(&workers);
                let late = self.workers.remove(&worker).unwrap().run();
                self.handle(Event::LinkBroken(worker));
                late.into_iter()
                    .for_each(|late| self.handle(Event::Report(worker, Report::Returned(late))));
            }
            4..=9 => {
                self.now += Duration::from_secs(1);
                self.handle(Event::Deadline);
            }
            10..=29 => {
                let Some(changes) = self.writing.take() else {
                    return;
                };
                if self.random.one_in(10) {
                    return self.handle(Event::Recorded(Err(CommitError::DiskFull("disk".into()))));
                }
                self.durable.restore((*changes).clone());
                self.handle(Event::Recorded(Ok(())));
            }
            30..=64 => {
                let worker = self.random.pick(&workers);
                let returned = self.workers.get_mut(&worker).unwrap().run();
                returned.into_iter().for_each(|returned| {
                    self.handle(Event::Report(worker, Report::Returned(returned)))
                });
            }
            _ => {
                let client = self.random.within(0..=CLIENTS - 1);
                self.ask(client);
            }
        }
    }
}

/// Replays the calls: the next is one that saw the present values, and whose change no other must
/// come before.
fn has_a_serial_order(mut calls: Vec<(Pair, [i64; 2])>) -> bool {
    let mut counters = [0; 3];
    while !calls.is_empty() {
        let is_next = |&(pair, old): &(Pair, [i64; 2])| {
            let still_to_read = calls
                .iter()
                .any(|(other, seen)| other[1] == pair[0] && seen[1] == old[0]);
            pair.map(|nth| counters[nth]) == old && !still_to_read
        };
        let Some(next) = calls.iter().position(is_next) else {
            return false;
        };
        counters[calls.swap_remove(next).0[0]] += 1;
    }
    true
}

#[test]
fn calls_are_serializable_durable_and_applied_once() {
    assert!(!has_a_serial_order(vec![
        ([0, 1], [0, 0]),
        ([1, 0], [0, 0])
    ]));
    for seed in crate::chosen_seeds() {
        let mut world = World::new(seed);
        let ended = (0..100_000).any(|_| {
            world.step();
            world.seen.len() == CLIENTS * CALLS
        });
        assert!(ended, "seed {seed}: the calls never ended");
        let total = COUNTERS
            .iter()
            .map(|name| world.durable.get(name).unwrap().value[0].elements::<i64>()[0]);
        assert_eq!(total.sum::<i64>() as usize, CLIENTS * CALLS, "seed {seed}");
        assert!(has_a_serial_order(world.seen), "seed {seed}");
    }
}

#[test]
fn a_small_call_needs_no_worker_where_all_follow_the_arithmetic() {
    let calls = |second: Option<Conformance>, pair| {
        let mut world = World::new(0);
        for (worker, gpu) in (0..).zip([None, second]) {
            world.join(worker, gpu);
        }
        world.clients[0] = Client {
            sequence: 0,
            to_call: vec![pair],
            must_register: true,
        };
        world.ask(0);
        let calls: usize = world
            .workers
            .values()
            .map(|worker| worker.calls.len())
            .sum();
        assert_eq!(world.writing.is_some(), calls == 0);
        calls
    };
    assert_eq!(calls(None, [1, 0]), 0);
    assert_eq!(calls(Some(Conformance::Full), [1, 0]), 0);
    assert_eq!(calls(Some(Conformance::None), [1, 0]), 1);
    assert_eq!(calls(None, [0, 1]), 1);
}
