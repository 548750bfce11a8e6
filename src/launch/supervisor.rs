//! The actor that follows a job as its client, and restarts whichever process dies.

use std::{collections::BTreeMap, future::pending, time::Duration};

use croton_coordinator::core::RECOVERY_BUDGET;
use croton_graph::{Error, ErrorKind, Result, ensure, error};
use croton_proto::{ClusterFile, Link, Notice, Progress, Request, Submission, grpc};
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    task::JoinSet,
    time::{Instant, sleep_until},
};

use super::{
    Layout, OutFolder, Role,
    children::{Children, News},
};
use crate::results::{Results, RowFiles};

/// How long a coordinator may take to open its state folder.
const START_PATIENCE: Duration = Duration::from_secs(60);

/// How long a worker may take to find a coordinator that listens. One that is frozen never does,
/// and a new coordinator does not know to miss it.
const JOIN_PATIENCE: Duration = Duration::from_secs(10);
/// Links that the coordinator may close without a word before it is replaced.
const SILENT_LINKS: u32 = 3;

/// Sees a run as it goes.
pub trait Observer {
    /// Gives the processes to kill, which only `verify` ever does.
    fn observe(&mut self, notice: &Notice) -> Vec<Role>;
}

pub enum Finish {
    Done(Results),
    /// With the place of the last commit, if the coordinator had time to tell it.
    Interrupted(Option<Progress>),
}

/// Runs the job to its end, writes its results to `out`, and leaves no process behind.
pub async fn supervise(
    submission: Submission,
    layout: &Layout,
    out: &OutFolder,
    observer: &mut dyn Observer,
) -> Result<Finish> {
    let listen = |kind| {
        signal(kind).map_err(|cause| error!(Unsupported, "cannot listen for signals: {cause}"))
    };
    let mut supervisor = Supervisor {
        signals: [listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?],
        children: Children::new(layout.clone(), out.state()),
        rows: RowFiles::new(submission.job.clone(), out),
        submission,
        out,
        observer,
        link: None,
        dialing: JoinSet::new(),
        ready_by: BTreeMap::new(),
        silent_links: 0,
        workers_started: false,
        stopping: false,
        commits: 0,
        deaths_since_a_commit: [0; 2],
        coordinator_restarts: 0,
    };
    let finish = supervisor.run().await;
    supervisor.children.end().await;
    finish
}

struct Supervisor<'a> {
    submission: Submission,
    out: &'a OutFolder,
    observer: &'a mut dyn Observer,
    signals: [Signal; 2],
    children: Children,
    rows: RowFiles,
    link: Option<Link<Request, Notice>>,
    dialing: JoinSet<Result<Link<Request, Notice>>>,
    /// The children that are starting or rejoining, and when to give up on each.
    ready_by: BTreeMap<Role, Instant>,
    silent_links: u32,
    workers_started: bool,
    stopping: bool,
    commits: u64,
    /// Of the coordinator, and of workers.
    deaths_since_a_commit: [u32; 2],
    coordinator_restarts: u64,
}

/// Waits for the future, or forever if there is none.
async fn if_any<T>(future: Option<impl Future<Output = T>>) -> T {
    match future {
        Some(future) => future.await,
        None => pending().await,
    }
}

impl Supervisor<'_> {
    async fn run(&mut self) -> Result<Finish> {
        self.start_coordinator()?;
        loop {
            // Workers are not late while there is no coordinator to join.
            let next_due = self
                .ready_by
                .get_key_value(&Role::Coordinator)
                .or_else(|| self.ready_by.iter().min_by_key(|late| late.1))
                .map(|(role, due)| (*role, *due));
            let [interrupt, terminate] = &mut self.signals;
            let finish = tokio::select! {
                biased;
                _ = interrupt.recv() => self.interrupt(),
                _ = terminate.recv() => self.interrupt(),
                notice = if_any(self.link.as_mut().map(|link| link.inbox.recv())) => self.hear(notice)?,
                Some(news) = self.children.news.recv() => self.tend(news)?,
                Some(Ok(link)) = self.dialing.join_next() => self.submit(link)?,
                () = if_any(next_due.map(|(_, due)| sleep_until(due))) => next_due.and_then(|(role, _)| self.replace(role)),
            };
            if let Some(finish) = finish {
                return Ok(finish);
            }
        }
    }

    fn tell(&mut self, message: String) {
        self.observer.observe(&Notice::Message(message));
    }

    fn start_coordinator(&mut self) -> Result<()> {
        (self.link, self.dialing) = (None, JoinSet::new());
        self.silent_links = 0;
        let everyone = (0..self.submission.workers).map(Role::Worker).chain([Role::Coordinator]);
        self.ready_by = everyone.map(|role| (role, Instant::now() + START_PATIENCE)).collect();
        self.children.start(Role::Coordinator)
    }

    fn start_worker(&mut self, role: Role) -> Result<()> {
        self.ready_by.insert(role, Instant::now() + JOIN_PATIENCE);
        self.children.start(role)
    }

    fn replace(&mut self, role: Role) -> Option<Finish> {
        self.ready_by.remove(&role);
        self.children.kill(role);
        None
    }

    fn dial(&mut self) -> Result<()> {
        let ClusterFile { address, token } = ClusterFile::read(&self.children.cluster_file())?;
        self.dialing.spawn(async move { grpc::dial_as_client(&address, &token).await });
        Ok(())
    }

    fn submit(&mut self, link: Result<Link<Request, Notice>>) -> Result<Option<Finish>> {
        match link {
            Ok(link) => {
                _ = link.outbox.post(Request::Submit(self.submission.clone()));
                if self.stopping {
                    _ = link.outbox.post(Request::Stop);
                }
                // The rows come again from the first.
                self.rows = RowFiles::new(self.submission.job.clone(), self.out);
                self.link = Some(link);
                Ok(None)
            }
            // It is dead or frozen.
            Err(Error { kind: ErrorKind::Interrupted, .. }) => Ok(self.replace(Role::Coordinator)),
            Err(error) => Err(error),
        }
    }

    fn interrupt(&mut self) -> Option<Finish> {
        let asked = self.link.as_ref().is_some_and(|link| link.outbox.post(Request::Stop).is_ok());
        if std::mem::replace(&mut self.stopping, true) || !asked {
            return Some(Finish::Interrupted(None));
        }
        self.tell("stopping after the next commit; interrupt again to stop at once".into());
        None
    }

    fn hear(&mut self, notice: Option<Notice>) -> Result<Option<Finish>> {
        let Some(notice) = notice else {
            self.link = None;
            self.silent_links += 1;
            if self.silent_links > SILENT_LINKS {
                return Ok(self.replace(Role::Coordinator));
            }
            return self.dial().map(|()| None);
        };
        self.silent_links = 0;
        for victim in self.observer.observe(&notice) {
            self.children.kill(victim);
        }
        match notice {
            Notice::Progress(progress) if progress.commits > self.commits => {
                (self.commits, self.deaths_since_a_commit) = (progress.commits, [0; 2]);
            }
            Notice::Silent(name) => {
                let workers = (0..self.submission.workers).map(Role::Worker);
                workers
                    .filter(|role| role.to_string() == name)
                    .for_each(|role| self.children.kill(role));
            }
            Notice::Rows(rows) => self.rows.add(rows)?,
            // Unless this process asked, the coordinator was told to end, and will be replaced.
            Notice::Stopped(progress) if self.stopping => {
                return Ok(Some(Finish::Interrupted(Some(progress))));
            }
            Notice::Failed(error) => return Err(error),
            Notice::Done(mut outcome) => {
                outcome.recoveries += self.coordinator_restarts;
                return Results::publish(outcome, &mut self.rows, self.out.path())
                    .map(Finish::Done)
                    .map(Some);
            }
            Notice::Stopped(_) | Notice::Progress(_) | Notice::Pass(_) | Notice::Message(_) => {}
        }
        Ok(None)
    }

    fn tend(&mut self, news: News) -> Result<Option<Finish>> {
        let (role, status) = match news {
            News::Ready(role @ Role::Worker(_)) => {
                self.ready_by.remove(&role);
                return Ok(None);
            }
            News::Ready(Role::Coordinator) => {
                self.ready_by.remove(&Role::Coordinator);
                self.ready_by.values_mut().for_each(|due| *due = Instant::now() + JOIN_PATIENCE);
                if !std::mem::replace(&mut self.workers_started, true) {
                    (0..self.submission.workers)
                        .try_for_each(|index| self.start_worker(Role::Worker(index)))?;
                }
                return self.dial().map(|()| None);
            }
            News::Exited(role, status, Some(refusal))
                if status.code() == Some(crate::cli::REFUSED.into()) =>
            {
                return Err(Error::new(ErrorKind::Data, refusal)
                    .within(format_args!("{role} cannot start")));
            }
            News::Exited(role, status, _) => (role, status),
        };
        if self.stopping {
            return Ok((role == Role::Coordinator).then_some(Finish::Interrupted(None)));
        }
        // A process that was asked to end has not crashed.
        let (kind, peers) =
            if role == Role::Coordinator { (0, 1) } else { (1, self.submission.workers as u32) };
        self.deaths_since_a_commit[kind] += u32::from(!status.success());
        ensure!(
            self.deaths_since_a_commit[kind] <= RECOVERY_BUDGET * peers,
            Interrupted,
            "{role} keeps dying ({status}) with no progress in between. Look at the machine's memory and at \
             any messages above, then run the job again to resume it"
        );
        self.tell(format!("{role} ended ({status}); starting it again"));
        if role != Role::Coordinator {
            return self.start_worker(role).map(|()| None);
        }
        self.coordinator_restarts += 1;
        self.start_coordinator().map(|()| None)
    }
}
