//! A standing cluster, through its commands and `connect`.

mod queue;
mod shared_variables;

use std::{
    collections::BTreeSet,
    fs,
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant, SystemTime},
};

use croton::{
    ConnectBuilder, DType, ErrorKind, Job, Phase, Result, Session, Shared, accumulator, function,
    input, op, sgd,
};
use croton_coordinator::store::DiskStore;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{CROTON, assert_fails, floats, kills::Kills, values};

const JOB: &str = r#"
epochs = 3
graph = "w = shared(zeros([]))"
data.d.x = "data/x.csv"
[[phase]]
data = "d"
batch = 2
update = { w = "w + cast(mean(x), 'float32') * uniform([])" }
accumulate = { rows = "count()" }
write = { "w.npy" = "x * w" }
"#;
const ENDLESS: &str = "--set epochs=1000000000";

/// Killed when it is dropped.
struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

struct Cluster {
    coordinator: Option<Process>,
    workers: Vec<Process>,
    folder: TempDir,
}

fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(
            started.elapsed() < Duration::from_secs(180),
            "never saw that {what}"
        );
        thread::sleep(Duration::from_millis(20));
    }
}

impl Cluster {
    fn start(workers: usize) -> Self {
        let mut cluster = Self {
            coordinator: None,
            workers: Vec::new(),
            folder: tempfile::tempdir().unwrap(),
        };
        let folder = cluster.folder.path().to_owned();
        fs::create_dir(folder.join("data")).unwrap();
        fs::write(folder.join("data/x.csv"), "x\n1\n2\n3\n4\n5\n").unwrap();
        fs::write(
            folder.join("job.toml"),
            JOB.replace(
                "\"data/x.csv\"",
                "{ file = \"data/x.csv\", columns = \"x\" }",
            ),
        )
        .unwrap();
        cluster.restart();
        eventually("it listens", || folder.join("state/cluster.json").exists());
        cluster.workers = (0..workers).map(|nth| cluster.worker(nth)).collect();
        cluster
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(CROTON);
        command
            .args(arguments.split_whitespace())
            .current_dir(&self.folder);
        command
            .env("CROTON_CLUSTER", "state/cluster.json")
            .env("CROTON_CACHE_DIR", self.folder.path().join("cache"));
        command
    }

    fn spawn(&self, arguments: &str) -> Process {
        Process(
            self.command(arguments)
                .stderr(Stdio::null())
                .spawn()
                .unwrap(),
        )
    }

    fn worker(&self, nth: usize) -> Process {
        self.spawn(&format!("worker --threads 1 --name w{nth}"))
    }

    /// With SIGKILL for the one before.
    fn restart(&mut self) {
        self.coordinator = None;
        let timing = "--commit-interval 0.03 --heartbeat-timeout 100";
        self.coordinator = Some(self.spawn(&format!(
            "coordinator --state state --data-root data {timing}"
        )));
    }

    /// What a command prints with `--json`, if it exits with this status.
    #[track_caller]
    fn ends(&self, status: i32, arguments: &str) -> Value {
        let run = self.command(arguments).arg("--json").output().unwrap();
        assert_eq!(run.status.code(), Some(status), "{arguments}: {run:?}");
        serde_json::from_slice(&run.stdout).unwrap()
    }

    #[track_caller]
    fn json(&self, arguments: &str) -> Value {
        self.ends(0, arguments)
    }

    #[track_caller]
    fn refuses(&self, arguments: &str, words: &str) {
        let error = self.ends(2, arguments)["error"].to_string();
        assert!(error.contains(words), "{error}");
    }

    fn submit(&self, options: &str) -> String {
        let run = self
            .command(&format!("submit job.toml {options}"))
            .output()
            .unwrap();
        assert!(run.status.success(), "{run:?}");
        String::from_utf8(run.stdout).unwrap().trim().into()
    }

    fn job(&self, id: &str) -> Value {
        let all = self.json("status")["jobs"].as_array().unwrap().clone();
        all.into_iter()
            .find(|job| job["id"].as_str().unwrap().starts_with(id))
            .unwrap_or_default()
    }

    fn wait_for_workers(&self, count: usize) {
        eventually("all join", || {
            self.json("status")["workers"].as_array().unwrap().len() == count
        });
    }

    fn steps(&self, id: &str) -> u64 {
        self.job(id)["steps"].as_u64().unwrap()
    }

    fn load(&self) -> Result<Job> {
        Job::load(self.folder.path().join("job.toml"))
    }

    fn joining(&self) -> ConnectBuilder {
        ConnectBuilder::new(self.folder.path().join("state/cluster.json"))
    }

    fn connect(&self) -> Result<Session> {
        croton::connect(self.folder.path().join("state/cluster.json"))
    }
}
