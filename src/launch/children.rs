//! The coordinator and worker processes of one run.

use std::{
    collections::BTreeMap,
    fmt,
    path::PathBuf,
    process::{ExitStatus, Stdio},
};

use croton_graph::{Result, error};
use croton_proto::ClusterFile;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Command,
    sync::{mpsc, oneshot},
    task::JoinSet,
};

use super::Layout;
use crate::{binding::INTERPRETER, cli::READY};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Coordinator,
    Worker(usize),
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Coordinator => f.write_str("the coordinator"),
            Self::Worker(index) => write!(f, "worker-{index}"),
        }
    }
}

const PROGRAM_NAME: &str = "croton";
const SUPERVISED: &str = "--supervised";

/// Whether this process was started as one of the children.
pub fn is_child() -> bool {
    let mut arguments = std::env::args_os();
    arguments.next().is_some_and(|name| name == PROGRAM_NAME)
        && arguments.next_back().is_some_and(|last| last == SUPERVISED)
}

pub(super) enum News {
    /// The coordinator has written its cluster file, or a worker has joined it.
    Ready(Role),
    /// With the error that it gave, if it chose to exit.
    Exited(Role, ExitStatus, Option<String>),
}

pub(super) struct Children {
    layout: Layout,
    state: PathBuf,
    program: Option<PathBuf>,
    pub(super) is_volatile: bool,
    /// Dropping one kills its child.
    leashes: BTreeMap<Role, oneshot::Sender<()>>,
    watchers: JoinSet<()>,
    report: mpsc::Sender<News>,
    pub(super) news: mpsc::Receiver<News>,
}

impl Children {
    pub(super) fn new(
        layout: Layout,
        state: PathBuf,
        program: Option<PathBuf>,
        is_volatile: bool,
    ) -> Self {
        let (report, news) = mpsc::channel(2 * (layout.workers + 1));
        let (leashes, watchers) = (BTreeMap::new(), JoinSet::new());
        Self { layout, state, program, is_volatile, leashes, watchers, report, news }
    }

    pub(super) fn cluster_file(&self) -> PathBuf {
        self.state.join(ClusterFile::NAME)
    }

    fn croton(&self) -> std::io::Result<Command> {
        if let (None, Some(interpreter)) = (&self.program, INTERPRETER.get()) {
            let mut command = Command::new(&interpreter.command.0);
            command.args(&interpreter.command.1);
            return Ok(command);
        }
        // The link to this very program still works after its file is replaced by a new build.
        let own = std::env::current_exe()?;
        let is_replaced = cfg!(target_os = "linux") && !own.exists();
        let own = if is_replaced { "/proc/self/exe".into() } else { own };
        let mut command = Command::new(self.program.as_ref().unwrap_or(&own));
        command.arg0(PROGRAM_NAME);
        Ok(command)
    }

    fn command(&self, role: Role) -> std::io::Result<Command> {
        let mut command = self.croton()?;
        let Layout { devices, threads, linker, heartbeat_timeout, commit_interval, .. } =
            &self.layout;
        match role {
            Role::Coordinator => command
                .args(["coordinator", "--state"])
                .arg(std::path::absolute(&self.state)?)
                .args(self.is_volatile.then_some("--volatile"))
                .arg(format!("--heartbeat-timeout={}", heartbeat_timeout.as_secs_f64()))
                .arg(format!("--commit-interval={}", commit_interval.as_secs_f64())),
            Role::Worker(index) => command
                .args(["worker", "--cluster"])
                .arg(std::path::absolute(self.cluster_file())?)
                .args([
                    format!("--name={role}"),
                    format!("--device={}", devices[index % devices.len()]),
                    format!("--threads={threads}"),
                    format!("--linker={linker}"),
                ]),
        };
        // A child exits when its standard input closes, however this process ends. In a process
        // group of its own, it does not get the terminal's Ctrl-C before the job is committed.
        command
            .arg(SUPERVISED)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .process_group(0)
            .kill_on_drop(true);
        Ok(command)
    }

    pub(super) fn start(&mut self, role: Role) -> Result<()> {
        let child = self.command(role).and_then(|mut command| command.spawn());
        let mut child = child.map_err(|cause| error!(Limit, "cannot start {role}: {cause}"))?;
        let (leash, released) = oneshot::channel::<()>();
        self.leashes.insert(role, leash);
        while self.watchers.try_join_next().is_some() {}

        let (lifeline, stdout, report) =
            (child.stdin.take(), child.stdout.take(), self.report.clone());
        self.watchers.spawn(async move {
            let mut last_words = Vec::new();
            let listen = async {
                let mut lines = BufReader::new(stdout?).lines();
                while let Some(line) = lines.next_line().await.ok()? {
                    if line == READY {
                        report.send(News::Ready(role)).await.ok()?;
                    } else {
                        last_words.push(line);
                    }
                }
                Some(())
            };
            tokio::select! {
                _ = listen => {}
                _ = released => drop(child.start_kill()),
            }
            let status = child.wait().await.unwrap_or_default();
            drop(lifeline);
            let last_words = (!last_words.is_empty()).then(|| last_words.join("\n"));
            _ = report.send(News::Exited(role, status, last_words)).await;
        });
        Ok(())
    }

    /// Sends SIGKILL. The exit is reported like any other.
    pub(super) fn kill(&mut self, role: Role) {
        self.leashes.remove(&role);
    }

    /// Kills them all, and waits until they are gone. Whatever matters is committed by now.
    pub(super) async fn end(mut self) {
        self.news.close();
        self.leashes.clear();
        self.watchers.join_all().await;
    }
}
