//! Which workers a job's first span goes to, where their arithmetic or their speed differs.

use std::{collections::BTreeSet, sync::Arc};

use croton_coordinator::{
    core::{Core, Effect, Event, Settings, Time},
    state::State,
};
use croton_graph::{Conformance, Gpu};
use croton_proto::{Command, Hello, Notice, Report, Submission, WorkerId};

use crate::{random::Random, workload::Workload};

fn worker(model: &str, conformance: Conformance, memory: u64) -> Hello {
    Hello {
        gpu: (model != "cpu").then(|| Gpu {
            model: model.into(),
            units: 100,
            conformance,
        }),
        memory,
        ..Hello::default()
    }
}

/// The workers that get work, and all that is said.
fn start(tie: Option<&str>, workers: &[&Hello]) -> (Vec<WorkerId>, String) {
    let Workload { id, mut job, .. } =
        Workload::draw(&mut Random::new(1), "job".into(), 1).unwrap();
    Arc::make_mut(&mut job).gpu = tie.map(Into::into);
    let mut core = Core::new(Settings::default(), 1, Default::default());
    for (id, &hello) in (0..).zip(workers) {
        core.handle(Time::ZERO, Event::Report(id, Report::Hello(hello.clone())));
    }
    let state = Box::new(State::initial(&job, None).unwrap());
    let submission = Submission {
        workers: 0,
        ..Submission::new(id, job)
    };
    let (mut working, mut said) = (BTreeSet::new(), String::new());
    for effect in core.handle(
        Time::ZERO,
        Event::Start {
            submission,
            state,
            commits: 0,
        },
    ) {
        match effect {
            Effect::Send(worker, Command::Run(_)) => _ = working.insert(worker),
            Effect::Notify(Notice::Message(text)) => said += &text,
            _ => {}
        }
    }
    (Vec::from_iter(working), said)
}

#[test]
fn only_workers_that_give_a_jobs_bits_serve_it() {
    let cpu = &worker("cpu", Conformance::Full, u64::MAX);
    let older = &worker("older", Conformance::ExceptTensorCores, u64::MAX);
    let odd = &worker("odd", Conformance::None, u64::MAX);
    assert_eq!(start(None, &[odd, cpu]).0, [1]);
    // The job is in float32.
    assert_eq!(start(None, &[odd, cpu, older]).0, [2]);
    let (working, said) = start(None, &[odd]);
    assert!(
        working.is_empty() && said.contains("follows the defined arithmetic"),
        "{said}"
    );

    let (working, said) = start(Some("odd"), &[cpu, odd, older]);
    assert!(working == [1] && said.contains("tied to odd"), "{said}");
    let (working, said) = start(Some("odd"), &[cpu, older]);
    assert!(
        working.is_empty() && said.contains("no worker on odd"),
        "{said}"
    );
}

#[test]
fn a_job_takes_the_gpus_unless_they_are_too_small() {
    let cpu = &worker("cpu", Conformance::Full, u64::MAX);
    let [large, small] = [u64::MAX, 1].map(|memory| worker("card", Conformance::Full, memory));
    assert_eq!(start(None, &[cpu, &large]).0, [1]);
    assert_eq!(start(None, &[cpu, &small]).0, [0]);
}
