//! A job in a folder of its own, and the processes that run it.

use std::{
    fs,
    io::{BufRead, BufReader, Read},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::{OnceLock, mpsc},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use croton_data::Files;
use croton_graph::{Array, philox};
use croton_job::Resolver;
pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process};
use serde_json::Value;
use tempfile::TempDir;

/// Only a hang takes this long.
pub const PATIENCE: Duration = Duration::from_secs(180);

/// Sliced and whole variables, dropout, a shuffle, uneven shards, a short last batch, accumulators
/// and written rows: all that could make the bits depend on the cluster.
const MLP: &str = r#"
epochs = 2
shards = 7
graph = """
h = dropout(tanh(linear(x, 160, name="fc1")), 0.1)
logits = linear(h - mean(h, axis=0), 5, name="fc2")
loss = mean(cross_entropy(logits, y))
"""

[data.train]
x = "x.npy"
y = "y.npy"

[[phase]]
data = "train"
batch = 64
shuffle = true
minimize = "loss"
optimizer = { kind = "adam", lr = 1e-3 }
accumulate = { loss = "mean(loss)", spread = "var(logits, axis=0)", rows = "count(y)" }
write = { "seen.npy" = "logits" }

[[phase]]
name = "test"
data = "train"
batch = 100
accumulate = { accuracy = "mean(argmax(logits, axis=1) == y)", total = "sum(logits)" }
write = { "logits.npy" = "logits" }
"#;

/// Long enough for a fault in the first epochs to land well before the end.
pub const LONG: &str = "--set epochs=150";

pub struct Case(TempDir);

impl Case {
    pub fn new(job: &str) -> Self {
        let case = Self(tempfile::tempdir().unwrap());
        fs::write(case.path("job.toml"), job).unwrap();
        case
    }

    /// One phase over the column `x`.
    pub fn over(x: Array, top: &str, phase: &str) -> Self {
        Self::new(&format!(
            "{top}\n[data.d]\nx = \"x.npy\"\n[[phase]]\ndata = \"d\"\n{phase}\n"
        ))
        .with("x.npy", &x)
    }

    pub fn mlp() -> Self {
        let x: Vec<_> = (0..715 * 64)
            .map(|i| philox::uniform_f32(1, 2, i) - 0.5)
            .collect();
        let largest = |row: &[f32]| {
            (0..5u8)
                .max_by(|&a, &b| row[a as usize].total_cmp(&row[b as usize]))
                .unwrap()
        };
        let y = Array::vector(x.chunks(64).map(largest).collect());
        Self::new(MLP)
            .with("x.npy", &Array::new([715, 64], x))
            .with("y.npy", &y)
    }

    pub fn with(self, name: &str, array: &Array) -> Self {
        let header = croton_data::npy_header(array.dtype(), array.shape()).unwrap();
        fs::write(self.path(name), [&header[..], array.bytes()].concat()).unwrap();
        self
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn read(&self, name: &str) -> Array {
        let files = Files::new(self.0.path());
        files.load(&files.describe(&name.into()).unwrap()).unwrap()
    }

    /// `croton` with these arguments, in this folder.
    pub fn croton(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_croton"));
        command
            .args(arguments.split_whitespace())
            .current_dir(self.0.path())
            .env("CROTON_CACHE_DIR", self.path("cache"));
        command
    }

    /// Runs or resumes the job, in the folder `out`. Unless the options say so, no worker is left out
    /// for being slow or late.
    pub fn command(&self, options: &str) -> Command {
        let timeout = if options.contains("--heartbeat") {
            ""
        } else {
            "--heartbeat-timeout 100"
        };
        self.croton(&format!(
            "run job.toml --json --out out {timeout} {options}"
        ))
    }

    pub fn start(&self, options: &str) -> Running {
        Running::start(&mut self.command(options))
    }

    /// Runs the job from its start, and gives its result.
    pub fn run(&self, options: &str) -> Value {
        let result = self
            .start(&format!("--fresh {options}"))
            .finish()
            .succeeded();
        assert_eq!(
            self.processes(),
            [0u32; 0],
            "a process outlived the command"
        );
        result
    }

    /// The live processes that were started in this folder.
    pub fn processes(&self) -> Vec<u32> {
        let folder = self.0.path().canonicalize().unwrap();
        let all = fs::read_dir("/proc")
            .unwrap()
            .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        all.filter(|pid| fs::read_link(format!("/proc/{pid}/cwd")).is_ok_and(|cwd| cwd == folder))
            .collect()
    }
}

/// The result of [`Case::mlp`] with [`LONG`], undisturbed.
pub fn undisturbed() -> &'static Value {
    static RESULT: OnceLock<Value> = OnceLock::new();
    RESULT.get_or_init(|| Case::mlp().run(&format!("{LONG} --threads 1")))
}

pub fn assert_same_result(result: &Value, expected: &Value) {
    for key in ["digest", "steps", "accumulators"] {
        assert_eq!(result[key], expected[key], "{key}");
    }
    assert_eq!(
        result["phases"]["train"]["rows"],
        expected["phases"]["train"]["rows"]
    );
}

pub fn signal(pid: u32, signal: Signal) -> bool {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).is_ok()
}

pub fn eventually<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(started.elapsed() < PATIENCE, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(2));
    }
}

/// Repeats a run that showed nothing, as when its fault came between two spans, or after its end.
#[track_caller]
pub fn in_some_run(what: &str, mut shows_it: impl FnMut() -> bool) {
    assert!((0..5).any(|_| shows_it()), "no run showed that {what}");
}

pub fn files_in(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path());
    let mut files: Vec<_> = entries
        .flat_map(|path| {
            if path.is_dir() {
                files_in(&path)
            } else {
                vec![path]
            }
        })
        .collect();
    files.sort();
    files
}

pub struct Running {
    child: Child,
    lines: mpsc::Receiver<String>,
    stdout: Option<JoinHandle<String>>,
    log: String,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let mut child = command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let (mut stdout, stderr) = (child.stdout.take().unwrap(), child.stderr.take().unwrap());
        let (send, lines) = mpsc::channel();
        thread::spawn(move || {
            BufReader::new(stderr)
                .lines()
                .map_while(Result::ok)
                .try_for_each(|line| send.send(line))
        });
        let stdout = thread::spawn(move || {
            let mut text = String::new();
            stdout.read_to_string(&mut text).unwrap();
            text
        });
        Self {
            child,
            lines,
            stdout: Some(stdout),
            log: String::new(),
        }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Reads standard error up to a line that holds `text`. False if it closes first.
    pub fn sees(&mut self, text: &str) -> bool {
        loop {
            match self.lines.recv_timeout(PATIENCE) {
                Ok(line) => {
                    self.log += &format!("{line}\n");
                    if line.contains(text) {
                        return true;
                    }
                }
                Err(mpsc::RecvTimeoutError::Disconnected) => return false,
                Err(mpsc::RecvTimeoutError::Timeout) => {
                    panic!("it hangs before `{text}`:\n{}", self.log)
                }
            }
        }
    }

    pub fn wait_for(&mut self, text: &str) {
        assert!(
            self.sees(text),
            "it ended without saying `{text}`:\n{}",
            self.log
        );
    }

    /// Skips what it has said so far, so that the next line tells of the present.
    pub fn catch_up(&mut self) {
        self.log
            .extend(self.lines.try_iter().map(|line| line + "\n"));
    }

    /// Its own child whose arguments hold `word`, such as `coordinator` or `--name=worker-1`.
    pub fn child(&self, word: &str) -> Option<u32> {
        let children =
            fs::read_to_string(format!("/proc/{0}/task/{0}/children", self.pid())).ok()?;
        let has_word = |pid: &u32| {
            fs::read_to_string(format!("/proc/{pid}/cmdline"))
                .is_ok_and(|line| line.split('\0').any(|argument| argument == word))
        };
        children
            .split_whitespace()
            .filter_map(|pid| pid.parse().ok())
            .find(has_word)
    }

    pub fn signal_child(&self, word: &str, sent: Signal) {
        assert!(
            self.child(word).is_some_and(|pid| signal(pid, sent)),
            "there is no {word}:\n{}",
            self.log
        );
    }

    pub fn finish(mut self) -> Finished {
        self.sees("\0");
        let code = self.child.wait().unwrap().code();
        Finished {
            code,
            stdout: self.stdout.take().unwrap().join().unwrap(),
            stderr: std::mem::take(&mut self.log),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

#[derive(Debug)]
pub struct Finished {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|cause| panic!("{cause}: {self:?}"))
    }

    #[track_caller]
    pub fn succeeded(&self) -> Value {
        assert_eq!(self.code, Some(0), "{}", self.stderr);
        self.json()
    }

    #[track_caller]
    pub fn ended(&self, code: i32, saying: &[&str]) {
        assert_eq!(self.code, Some(code), "{}", self.stderr);
        for text in saying {
            assert!(
                self.stderr.contains(text),
                "it does not say `{text}`:\n{}",
                self.stderr
            );
        }
    }
}
