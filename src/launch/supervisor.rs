//! The actor that follows a job as its client, and restarts whichever process dies.

use std::{future::pending, time::Duration};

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
        ready_by: None,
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
    /// Set while the coordinator is starting.
    ready_by: Option<Instant>,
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
            let [interrupt, terminate] = &mut self.signals;
            let finish = tokio::select! {
                biased;
                _ = interrupt.recv() => self.interrupt(),
                _ = terminate.recv() => self.interrupt(),
                notice = if_any(self.link.as_mut().map(|link| link.inbox.recv())) => self.hear(notice)?,
                Some(news) = self.children.news.recv() => self.tend(news)?,
                Some(Ok(link)) = self.dialing.join_next() => self.submit(link)?,
                () = if_any(self.ready_by.map(sleep_until)) => self.replace_coordinator(),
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
        self.ready_by = Some(Instant::now() + START_PATIENCE);
        self.children.start(Role::Coordinator)
    }

    fn replace_coordinator(&mut self) -> Option<Finish> {
        self.ready_by = None;
        self.children.kill(Role::Coordinator);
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
            Err(Error { kind: ErrorKind::Interrupted, .. }) => Ok(self.replace_coordinator()),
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
            return self.dial().map(|()| None);
        };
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
            Notice::Stopped(progress) => return Ok(Some(Finish::Interrupted(Some(progress)))),
            Notice::Failed(error) => return Err(error),
            Notice::Done(mut outcome) => {
                outcome.recoveries += self.coordinator_restarts;
                return Results::publish(outcome, &mut self.rows, self.out.path())
                    .map(Finish::Done)
                    .map(Some);
            }
            Notice::Progress(_) | Notice::Pass(_) | Notice::Message(_) => {}
        }
        Ok(None)
    }

    fn tend(&mut self, news: News) -> Result<Option<Finish>> {
        let (role, status) = match news {
            News::Ready => {
                self.ready_by = None;
                if !std::mem::replace(&mut self.workers_started, true) {
                    (0..self.submission.workers)
                        .try_for_each(|index| self.children.start(Role::Worker(index)))?;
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
        // A worker that was asked to drain has not crashed.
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
            return self.children.start(role).map(|()| None);
        }
        if self.stopping {
            return Ok(Some(Finish::Interrupted(None)));
        }
        self.coordinator_restarts += 1;
        self.start_coordinator().map(|()| None)
    }
}
