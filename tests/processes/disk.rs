//! The state folder, under kills at each step of a commit, a full or slow disk, and damage.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    process::Command,
    thread::sleep,
    time::{Duration, Instant},
};

use croton_graph::Array;

use crate::harness::{
    Case, LONG, Running, Signal, assert_same_result, eventually, files_in, signal, undisturbed,
};

/// Makes a command whose coordinator runs under `disk_faults.c`.
pub fn watched(case: &Case, options: &str) -> Command {
    preloaded(case, case.command(options))
}

fn preloaded(case: &Case, mut command: Command) -> Command {
    let library = case.path("disk_faults.so");
    if !library.exists() {
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/processes/disk_faults.c");
        let built = Command::new("cc")
            .args(["-shared", "-fPIC", source, "-ldl", "-o"])
            .arg(&library)
            .status();
        assert!(built.unwrap().success());
    }
    _ = fs::remove_file(case.path("calls"));
    command
        .env("LD_PRELOAD", library)
        .env("FAULT_LOG", case.path("calls"));
    command
}

pub fn calls(case: &Case) -> Vec<String> {
    fs::read_to_string(case.path("calls"))
        .unwrap()
        .lines()
        .map(String::from)
        .collect()
}

/// Oldest first.
fn state_files(case: &Case) -> Vec<PathBuf> {
    let number = |path: &PathBuf| {
        path.file_name()?
            .to_str()?
            .split('-')
            .nth(1)?
            .parse::<u64>()
            .ok()
    };
    let mut files = files_in(&case.path("out/.state/jobs"));
    files.retain(|path| {
        path.extension()
            .is_some_and(|extension| extension == "state")
    });
    files.sort_by_key(number);
    files
}

#[test]
fn a_commit_is_synced_before_it_is_logged() {
    let case = Case::mlp();
    Running::start(&mut watched(&case, "--commit-interval 1000"))
        .finish()
        .succeeded();
    let job = fs::read_to_string(case.path("out/.state/job")).unwrap();
    let mut calls = calls(&case);
    calls.dedup();
    let first = calls
        .iter()
        .position(|call| call.starts_with("write commit-1-"))
        .unwrap();
    let published = |file| {
        ["write", "sync"]
            .map(|call| format!("{call} {file}.unfinished"))
            .into_iter()
            .chain([format!("rename {file}")])
    };
    let files = published("commit-1-term-1.state").chain(published("commit-1-term-1.rows"));
    let expected: Vec<_> = files
        .chain([
            format!("sync {}", job.trim()),
            "write log.sqlite-journal".into(),
        ])
        .collect();
    assert_eq!(calls[first..first + expected.len()], expected);
    assert_eq!(
        calls[calls.len() - 3..],
        [
            "sync log.sqlite",
            "remove log.sqlite-journal",
            "sync .state"
        ]
    );
}

#[test]
fn the_cluster_file_is_synced_before_it_is_in_place() {
    let case = Case::over(
        Array::vector(vec![1i64]),
        "",
        "accumulate = { total = \"sum(x)\" }",
    );
    Running::start(&mut watched(&case, "")).finish().succeeded();
    let calls = calls(&case);
    let written = calls
        .iter()
        .position(|call| call.starts_with("write .tmp"))
        .unwrap();
    assert_eq!(calls[written + 1], calls[written].replace("write", "sync"));
    let mut next = calls[written + 2..]
        .iter()
        .filter(|call| *call != "rename cluster.json");
    assert_eq!(next.next().unwrap(), "sync .state");
}

#[test]
fn a_coordinator_that_hangs_as_it_starts_is_replaced_within_the_time_for_a_frozen_one() {
    let case = Case::over(
        Array::vector(vec![1i64]),
        "",
        "accumulate = { total = \"sum(x)\" }",
    );
    fs::write(case.path("stalled"), "").unwrap();
    let mut run = Running::start(watched(&case, "").env("FAULT_STALL", case.path("stalled")));
    let started = Instant::now();
    run.wait_for("the coordinator ended");
    // A timer's 15 s, with ample room for a busy machine.
    assert!(started.elapsed() < Duration::from_secs(55));
    fs::remove_file(case.path("stalled")).unwrap();
    assert_eq!(run.finish().succeeded()["accumulators"]["d.total"], 1);
}

#[test]
fn a_kill_at_any_step_of_a_commit_loses_only_that_commit() {
    // With `stop`, any epoch may be the last, so every commit holds written rows too.
    let (case, options) = (
        Case::mlp(),
        "--workers 2 --threads 1 --commit-interval 0.001 --set stop=epoch>9",
    );
    let expected = case.run(options);
    let mut went_back_to = BTreeSet::new();
    for step in 0.. {
        let mut command = watched(&case, &format!("--fresh {options}"));
        let run = Running::start(
            command
                .env("FAULT_AFTER", "commit-3-term-1")
                .env("FAULT_KILL", step.to_string()),
        )
        .finish();
        run.ended(0, &["the coordinator ended"]);
        assert!(!run.stderr.contains("damaged"), "{}", run.stderr);
        assert_same_result(&run.json(), &expected);

        let calls = calls(&case);
        let kill = calls
            .iter()
            .position(|call| call.starts_with("kill"))
            .unwrap();
        let next = calls[kill..].iter().find_map(|call| {
            call.strip_prefix("write commit-")?
                .split('-')
                .next()?
                .parse::<u64>()
                .ok()
        });
        // A commit is made when SQLite removes its journal.
        let third = calls[..kill]
            .iter()
            .skip_while(|call| !call.starts_with("write commit-3-"));
        let is_made = third
            .clone()
            .any(|call| call == "remove log.sqlite-journal");
        assert_eq!(
            next.unwrap() - 1,
            if is_made { 3 } else { 2 },
            "{:?}",
            Vec::from_iter(third)
        );
        went_back_to.insert(next.unwrap() - 1);
        if calls[kill].starts_with("kill commit-4") {
            break;
        }
    }
    assert_eq!(went_back_to, [2, 3].into());
}

#[test]
fn a_full_disk_pauses_the_job_until_there_is_room() {
    let case = Case::mlp();
    let mut command = watched(&case, &format!("{LONG} --workers 2 --commit-interval 0.03"));
    let mut run = Running::start(command.env("FAULT_FULL", case.path("full")));
    run.wait_for("epoch 20/");
    fs::write(case.path("full"), "").unwrap();
    run.wait_for("is full, so the job is paused");
    assert!(!state_files(&case).is_empty());
    fs::remove_file(case.path("full")).unwrap();
    run.wait_for("has room again");
    assert_same_result(&run.finish().succeeded(), undisturbed());
}

#[test]
fn clients_and_their_writes_wait_for_a_slow_disk() {
    let case = Case::mlp();
    let on = |command: &str| {
        Running::start(&mut case.croton(&format!("{command} --json --cluster .state/cluster.json")))
    };
    let stalls = || {
        let log = fs::read_to_string(case.path("calls")).unwrap_or_default();
        log.matches("stall ").count()
    };
    // Longer than a client waits for a coordinator that may not exist, and SQLite for a lock.
    let during_a_stall = |nth, command| {
        eventually("the disk stalls", || (stalls() == nth).then_some(()));
        let client = on(command);
        sleep(Duration::from_secs(6));
        fs::remove_file(case.path("stalled")).unwrap();
        client.finish().succeeded()
    };
    fs::write(case.path("stalled"), "").unwrap();
    let mut coordinator = preloaded(&case, case.croton("coordinator --state .state"));
    let _coordinator = Running::start(coordinator.env("FAULT_STALL", case.path("stalled")));
    during_a_stall(1, "submit job.toml --set epochs=1000000000");

    let _worker = on("worker --threads 1");
    fs::write(case.path("stalled"), "").unwrap();
    during_a_stall(2, "set w 7");
    assert_eq!(on("get w").finish().succeeded()["value"], 7);
}

#[test]
fn a_damaged_commit_is_named_and_the_one_before_it_used() {
    let case = Case::mlp();
    let mut run = case.start(&format!("{LONG} --commit-interval 0.01"));
    run.wait_for("epoch 40/");
    signal(run.pid(), Signal::INT);
    run.finish().ended(130, &[]);
    let [_, last] = &state_files(&case)[..] else {
        panic!("two commits are kept")
    };
    let mut bytes = fs::read(last).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    fs::write(last, bytes).unwrap();

    let resumed = case.start(&format!("{LONG} --workers 2")).finish();
    resumed.ended(
        0,
        &[
            "is damaged",
            last.file_name().unwrap().to_str().unwrap(),
            "resuming from step",
        ],
    );
    assert_same_result(&resumed.json(), undisturbed());

    state_files(&case)
        .iter()
        .for_each(|file| fs::write(file, "").unwrap());
    case.start(LONG)
        .finish()
        .ended(1, &["is damaged", "--fresh"]);
    fs::write(case.path("out/.state/log.sqlite"), [7; 4096]).unwrap();
    case.start(LONG).finish().ended(1, &["damaged", "--fresh"]);
}

/// Kills the command while no coordinator of its can get past this commit.
fn run_up_to(commit: u64, case: &Case, options: &str) {
    let mut command = watched(case, &format!("--commit-interval 0.001 {options}"));
    let mut run = Running::start(
        command
            .env("FAULT_AFTER", format!("commit-{}-", commit + 1))
            .env("FAULT_KILL", "0"),
    );
    run.wait_for("the coordinator ended");
    signal(run.pid(), Signal::KILL);
    run.finish();
}

/// Each step appends its batch's sum to `w` as two digits, so `w` lists the steps that counted.
fn digits(rows: i64, batch: usize, epochs: usize) -> Case {
    // Every step outlasts the commit interval, and so gets a span and a commit of its own.
    let top = format!("epochs = {epochs}\nshards = 3\ngraph = \"w = shared(0)\"");
    let phases = format!(
        "batch = {batch}\nupdate = {{ w = \"w * 100 + sum(x)\" }}\naccumulate = {{ slow = \"sum(uniform([4000000]))\" }}\n\
         [[phase]]\nname = \"then\"\nwhen = \"end\"\ndata = \"d\"\naccumulate = {{ w = \"max(w)\" }}"
    );
    Case::over(Array::vector((1..=rows).collect()), &top, &phases)
}

#[test]
fn a_job_stopped_after_one_step_does_only_the_rest_on_more_workers() {
    let case = digits(12, 4, 1);
    run_up_to(1, &case, "--workers 2");
    let resumed = case.start("--workers 3").finish();
    resumed.ended(0, &["resuming from step 1\n"]);
    assert_eq!(resumed.json()["accumulators"]["then.w"], 102_642);
    assert_eq!(resumed.json()["digest"], case.run("")["digest"]);
}

#[test]
fn a_job_resumed_exactly_between_epochs_repeats_nothing() {
    let case = digits(4, 2, 2);
    // A lone worker would run on into the next pass, whose first step could then share this commit.
    run_up_to(2, &case, "--workers 2");
    let resumed = case.start("--workers 1").finish();
    resumed.ended(0, &["resuming from step 2\n"]);
    assert_eq!(
        (
            &resumed.json()["steps"],
            &resumed.json()["accumulators"]["then.w"]
        ),
        (&4.into(), &3_070_307.into())
    );
}

/// A folder that format 1 wrote, stopped in mid-pass. Every later release must open it as it is.
#[test]
fn a_format_1_state_folder_resumes() {
    let (fixture, case) = (
        Path::new(concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/tests/fixtures/state-1"
        )),
        Case::new(""),
    );
    for file in files_in(fixture) {
        let copy = case.path("").join(file.strip_prefix(fixture).unwrap());
        fs::create_dir_all(copy.parent().unwrap()).unwrap();
        fs::copy(file, copy).unwrap();
    }
    let resumed = case.start("--workers 3").finish();
    resumed.ended(0, &["resuming from step"]);
    assert!(
        !resumed.stderr.contains("damaged") && !resumed.stderr.contains("epoch 1/"),
        "{}",
        resumed.stderr
    );
    let (result, rows) = (resumed.json(), case.read("out/rows.npy"));
    assert_eq!(
        fs::read_to_string(case.path("out/metrics.jsonl"))
            .unwrap()
            .lines()
            .count(),
        7
    );
    assert_eq!(rows, Array::vector((0..200i64).collect()));

    // Another release may round differently, so the floats are compared with a tolerance.
    let fresh = case.run("");
    assert_eq!(
        (&result["steps"], &result["accumulators"]["train.rows"]),
        (&fresh["steps"], &200.into())
    );
    for name in ["train.loss", "train.spread", "valid.loss", "final.loss"] {
        let [got, want] =
            [&result, &fresh].map(|report| report["accumulators"][name].as_f64().unwrap());
        assert!(
            (got - want).abs() <= 1e-5 * want.abs(),
            "{name}: {got}, not {want}"
        );
    }
}
