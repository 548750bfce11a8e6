//! Signals to the processes of `croton run`, compared with an undisturbed run.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use croton_graph::philox;

use crate::harness::{
    Case, LONG, Running, Signal, assert_same_result, eventually, in_some_run, signal, undisturbed,
};

const QUICK: &str = "--commit-interval 0.03 --heartbeat-timeout 2";

fn under_way(case: &Case, workers: usize) -> Running {
    let mut run = case.start(&format!(
        "--fresh {LONG} {QUICK} --workers {workers} --threads 1"
    ));
    run.wait_for("epoch 8/");
    run
}

#[test]
fn signals_at_random_moments_change_no_bit() {
    let faults = [
        (&["--name=worker-0"][..], Signal::KILL),
        (&["--name=worker-2"], Signal::KILL),
        (&["coordinator"], Signal::KILL),
        (&["coordinator", "--name=worker-1"], Signal::KILL),
        (&["--name=worker-1"], Signal::TERM),
        (&["coordinator"], Signal::TERM),
        (&["--name=worker-0"], Signal::STOP),
    ];
    let (case, mut sent) = (Case::mlp(), 0);
    while sent < 4 * faults.len() {
        let mut run = case.start(&format!("--fresh {LONG} {QUICK} --workers 3 --threads 1"));
        while run.sees("epoch ") && sent < 4 * faults.len() {
            let [delay, pause, ..] = philox::block(0, 0, sent as u64);
            sleep(Duration::from_micros(u64::from(delay % 60_000)));
            let (victims, fault) = faults[sent % faults.len()];
            let hit: Vec<_> = victims
                .iter()
                .filter_map(|word| run.child(word))
                .filter(|&pid| signal(pid, fault))
                .collect();
            if fault == Signal::STOP {
                sleep(Duration::from_micros(u64::from(pause % 300_000)));
                hit.iter().for_each(|&pid| _ = signal(pid, Signal::CONT));
            }
            sent += usize::from(!hit.is_empty());
            run.catch_up();
        }
        assert_same_result(&run.finish().succeeded(), undisturbed());
    }
}

#[test]
fn a_frozen_worker_is_replaced() {
    let case = Case::mlp();
    in_some_run("it is missed", || {
        let run = under_way(&case, 2);
        run.child("--name=worker-1")
            .into_iter()
            .for_each(|pid| _ = signal(pid, Signal::STOP));
        let run = run.finish();
        assert_same_result(&run.succeeded(), undisturbed());
        assert!(case.processes().is_empty());
        ["worker-1 stopped answering", "starting it again"]
            .iter()
            .all(|words| run.stderr.contains(words))
    });
}

#[test]
fn so_is_one_that_loses_its_link_before_the_heartbeat_timeout() {
    let case = Case::mlp();
    let mut run = case.start("--set epochs=1000000000 --threads 1 --heartbeat-timeout 3600");
    run.wait_for("epoch 2/");
    run.signal_child("worker", Signal::STOP);
    run.wait_for("starting it again");
    run.wait_for("epoch ");
}

#[test]
fn a_frozen_coordinator_is_replaced() {
    let case = Case::mlp();
    let run = under_way(&case, 2);
    run.signal_child("coordinator", Signal::STOP);
    let run = run.finish();
    run.ended(0, &["the coordinator ended"]);
    assert_same_result(&run.json(), undisturbed());
}

#[test]
fn a_worker_that_freezes_as_the_coordinator_dies_is_replaced() {
    let case = Case::mlp();
    let run = under_way(&case, 1);
    run.signal_child("worker", Signal::STOP);
    run.signal_child("coordinator", Signal::KILL);
    assert_same_result(&run.finish().succeeded(), undisturbed());
}

#[test]
fn sigterm_to_every_process_at_once_loses_nothing() {
    let case = Case::mlp();
    let mut run = case.start(&format!("{LONG} --workers 2 --commit-interval 1000"));
    run.wait_for("epoch 3/");
    let children =
        ["coordinator", "--name=worker-0", "--name=worker-1"].map(|word| run.child(word).unwrap());
    [run.pid()]
        .into_iter()
        .chain(children)
        .for_each(|pid| _ = signal(pid, Signal::TERM));
    run.finish().ended(130, &[]);
    let resumed = case.start(LONG).finish();
    assert!(!resumed.stderr.contains("epoch 2/"), "{}", resumed.stderr);
    assert_same_result(&resumed.succeeded(), undisturbed());
}

#[test]
fn draining_each_worker_in_turn_costs_no_recovery() {
    let case = Case::mlp();
    let mut run = case.start(&format!("{LONG} --workers 3 --threads 1"));
    run.wait_for("epoch 3/");
    for worker in 0..3 {
        run.signal_child(&format!("--name=worker-{worker}"), Signal::TERM);
        run.wait_for(&format!("worker-{worker} ended (exit status: 0)"));
    }
    let result = run.finish().succeeded();
    assert_same_result(&result, undisturbed());
    assert_eq!(result["recoveries"], 0);
}

#[test]
fn killing_the_command_ends_its_children_and_it_resumes_on_other_workers() {
    let case = Case::mlp();
    let mut run = under_way(&case, 2);
    run.wait_for("epoch 30/");
    signal(run.pid(), Signal::KILL);
    assert_eq!(run.finish().code, None);
    eventually("the children are gone", || {
        case.processes().is_empty().then_some(())
    });

    let resumed = case.start(&format!("{LONG} --workers 3")).finish();
    resumed.ended(0, &["resuming from step"]);
    assert!(!resumed.stderr.contains("epoch 1/"), "it started over");
    assert_same_result(&resumed.json(), undisturbed());
}

#[test]
fn an_interrupt_commits_all_that_was_done() {
    let case = Case::mlp();
    let mut run = case.start(&format!("{LONG} --workers 2 --commit-interval 1000"));
    run.wait_for("epoch 3/");
    signal(run.pid(), Signal::INT);
    let run = run.finish();
    run.ended(130, &["committed at step"]);
    assert_eq!(
        (&run.json()["status"], case.processes().len()),
        (&"interrupted".into(), 0)
    );

    let step = run
        .stderr
        .split("committed at step ")
        .nth(1)
        .unwrap()
        .split(';')
        .next()
        .unwrap();
    let resumed = case.start(&format!("{LONG} --workers 1")).finish();
    resumed.ended(0, &[&format!("resuming from step {step}\n")]);
    assert_same_result(&resumed.json(), undisturbed());

    let again = case.start(LONG).finish();
    again.ended(0, &["already finished"]);
    assert_same_result(&again.json(), undisturbed());
}

#[test]
fn a_worker_that_always_dies_fails_the_job() {
    let case = Case::mlp();
    let mut run = case.start("--set epochs=100000 --commit-interval 1000");
    run.wait_for("epoch 1/");
    eventually("it gives up", || {
        run.child("worker").map(|pid| signal(pid, Signal::KILL));
        case.processes().is_empty().then_some(())
    });
    run.finish().ended(1, &["no progress", "resume"]);
}

/// Doubles a slow product until it has lasted three heartbeat timeouts on this machine.
fn assert_slowness_is_no_failure(phase: &str) {
    for rows in (0..8).map(|doublings| 2000 << doublings) {
        let top = format!(
            "graph = \"\"\"\nw = shared(0.0)\nslow = sum(uniform([{rows}, 500]) @ uniform([500, 500]))\n\"\"\""
        );
        let case = Case::over(croton_graph::Array::vector(vec![1f32]), &top, phase);
        let mut took = Duration::ZERO;
        // On a busy machine, a worker may really be silent for this long.
        in_some_run("it needs no recovery", || {
            let started = Instant::now();
            let result = case.run("--linker reference --heartbeat-timeout 1");
            took = started.elapsed();
            result["recoveries"] == 0
        });
        if took > Duration::from_millis(3500) {
            return;
        }
    }
    panic!("nothing was slow enough to tell");
}

#[test]
fn a_kernel_longer_than_the_heartbeat_timeout_is_no_failure() {
    assert_slowness_is_no_failure("accumulate = { y = \"sum(x * slow)\" }");
}

#[test]
fn nor_is_a_slow_after_at_the_coordinator() {
    let then = "[[phase]]\nname = \"then\"\ndata = \"d\"\naccumulate = { w = \"max(w)\" }";
    assert_slowness_is_no_failure(&format!(
        "accumulate = {{ y = \"sum(x)\" }}\nafter = {{ w = \"slow\" }}\n{then}"
    ));
}
