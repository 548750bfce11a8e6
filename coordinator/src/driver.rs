//! The actor that connects the core to links, the clock and the store. It never waits on a send.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex, PoisonError},
};

use croton_graph::{Error, Result, error, registry::Registry};
use croton_proto::{Command, Link, Notice, Outbox, Request, Submission, WorkerId, grpc::Arrival};
use tokio::{
    sync::mpsc,
    task::{AbortHandle, JoinSet},
    time::{Instant, sleep_until},
};

use crate::{
    core::{ClientId, Core, Effect, Ending, Event, Settings},
    results,
    state::State,
    store::{LedgerFile, Loaded, Store},
};

const MAILBOX: usize = 256;
/// Time for the last notices to leave before the process ends. Nothing is lost without them.
const LAST_WORDS: std::time::Duration = std::time::Duration::from_millis(50);

#[derive(Clone)]
pub(crate) struct SharedStore(Arc<Mutex<Box<dyn Store>>>);

impl SharedStore {
    /// Uses the store on a thread that may block.
    pub(crate) async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut dyn Store) -> T + Send + 'static,
    ) -> T {
        let store = self.0.clone();
        let done = tokio::task::spawn_blocking(move || {
            work(&mut **store.lock().unwrap_or_else(PoisonError::into_inner))
        });
        done.await.unwrap_or_else(|failure| std::panic::resume_unwind(failure.into_panic()))
    }
}

enum Message {
    Event(Event),
    Request(ClientId, Request),
    ClientLeft(ClientId),
    Loaded(Result<(Loaded, u64, Box<State>)>),
}

/// The job that is being loaded or run, and the clients that follow it.
struct Current {
    submission: Submission,
    clients: Vec<Outbox<Notice>>,
    stop_asked: bool,
}

struct Driver {
    core: Core,
    started: Instant,
    store: SharedStore,
    mailbox: mpsc::Sender<Message>,
    tasks: JoinSet<()>,
    workers: BTreeMap<WorkerId, (Outbox<Command>, AbortHandle)>,
    next_worker: WorkerId,
    clients: BTreeMap<ClientId, Outbox<Notice>>,
    next_client: ClientId,
    /// The clients that keep the workers running.
    watchers: BTreeSet<ClientId>,
    current: Option<Current>,
    ledger_file: Option<Arc<Mutex<LedgerFile>>>,
    /// For the custom ops in what the coordinator computes itself.
    registry: Arc<Registry>,
    fatal: Option<Error>,
}

/// Coordinates whoever arrives. Once `shutdown` resolves, it commits the running job and returns.
/// It fails if one of its tasks does.
pub async fn drive(
    settings: Settings,
    mut store: Box<dyn Store>,
    registry: Arc<Registry>,
    mut arrivals: mpsc::Receiver<Arrival>,
    shutdown: impl Future<Output = ()>,
) -> Result<()> {
    let (mailbox, mut messages) = mpsc::channel(MAILBOX);
    let (ledger, ledger_file) = store.ledger()?;
    let mut driver = Driver {
        core: Core::new(settings, store.term(), ledger),
        started: Instant::now(),
        store: SharedStore(Arc::new(Mutex::new(store))),
        mailbox,
        tasks: JoinSet::new(),
        workers: BTreeMap::new(),
        next_worker: 0,
        clients: BTreeMap::new(),
        next_client: 0,
        watchers: BTreeSet::new(),
        current: None,
        ledger_file: ledger_file.map(|file| Arc::new(Mutex::new(file))),
        registry,
        fatal: None,
    };
    let (mut shutdown, mut ending) = (std::pin::pin!(shutdown), false);
    while !ending || driver.current.is_some() {
        driver.fatal.take().map_or(Ok(()), Err)?;
        // Pulses that are already here count before any deadline does.
        tokio::select! {
            biased;
            () = &mut shutdown, if !ending => {
                ending = true;
                driver.stop();
            }
            Some(message) = messages.recv() => driver.receive(message),
            arrival = arrivals.recv() => match arrival {
                Some(arrival) => driver.admit(arrival),
                None => return Ok(()),
            },
            Some(ended) = driver.tasks.join_next() => {
                if let Some(failure) = ended.err().filter(|failure| failure.is_panic()) {
                    return Err(error!(Interrupted, "the coordinator failed: {failure}"));
                }
            }
            () = sleep_until(driver.started + driver.core.deadline()) => driver.handle(Event::Deadline),
        }
    }
    tokio::time::sleep(LAST_WORDS).await;
    Ok(())
}

impl Driver {
    /// Posts everything that comes in on a link, and then `last`.
    fn listen<Out: Send + 'static, In: Send + 'static>(
        &mut self,
        mut link: Link<Out, In>,
        wrap: impl Fn(In) -> Message + Send + 'static,
        last: Option<Message>,
    ) -> AbortHandle {
        let mailbox = self.mailbox.clone();
        self.tasks.spawn(async move {
            // The whole link lives here, since dropping its unused half would close it.
            let link = &mut link;
            while let Some(incoming) = link.inbox.recv().await {
                _ = mailbox.send(wrap(incoming)).await;
            }
            if let Some(last) = last {
                _ = mailbox.send(last).await;
            }
        })
    }

    fn in_background(&mut self, work: impl FnOnce(&mut dyn Store) -> Message + Send + 'static) {
        let (store, mailbox) = (self.store.clone(), self.mailbox.clone());
        self.tasks.spawn(async move { _ = mailbox.send(store.with(work).await).await });
    }

    fn admit(&mut self, arrival: Arrival) {
        match arrival {
            Arrival::Worker(link) => {
                let (worker, outbox) = (self.next_worker, link.outbox.clone());
                self.next_worker += 1;
                let wrap = move |report| Message::Event(Event::Report(worker, report));
                let task = self.listen(link, wrap, Some(Message::Event(Event::LinkBroken(worker))));
                self.workers.insert(worker, (outbox, task));
            }
            Arrival::Pulses(link) => {
                _ = self.listen(link, |pulse| Message::Event(Event::Pulse(pulse)), None)
            }
            Arrival::Client(link) => {
                let client = self.next_client;
                self.next_client += 1;
                self.clients.insert(client, link.outbox.clone());
                let wrap = move |request| Message::Request(client, request);
                self.listen(link, wrap, Some(Message::ClientLeft(client)));
            }
        }
    }

    fn receive(&mut self, message: Message) {
        match message {
            Message::Event(event) => self.handle(event),
            Message::Request(client, Request::Submit(submission)) => {
                if let Some(client) = self.clients.get(&client) {
                    self.submit(submission, client.clone());
                }
            }
            Message::Request(_, Request::Stop) => self.stop(),
            Message::Request(client, Request::Ask(ask)) => self.handle(Event::Ask(client, ask)),
            Message::Request(client, Request::Watch) => _ = self.watchers.insert(client),
            Message::ClientLeft(client) => {
                self.clients.remove(&client);
                self.watchers.remove(&client);
            }
            Message::Loaded(Ok((loaded, commits, state))) => {
                for damage in loaded.damage {
                    self.notify(&Notice::Message(format!(
                        "{damage}; going back to the one before it"
                    )));
                }
                let Some(Current { submission, stop_asked, .. }) = &self.current else { return };
                let (submission, stop_asked) = (submission.clone(), *stop_asked);
                self.handle(Event::Start { submission, state, commits });
                if stop_asked {
                    self.handle(Event::Stop);
                }
            }
            Message::Loaded(Err(error)) => self.end(Ending::Failed(error)),
        }
    }

    fn stop(&mut self) {
        self.current.iter_mut().for_each(|current| current.stop_asked = true);
        self.handle(Event::Stop);
    }

    fn submit(&mut self, mut submission: Submission, client: Outbox<Notice>) {
        match &mut self.current {
            Some(current) if current.submission.id == submission.id => current.clients.push(client),
            Some(_) => {
                _ = client.post(Notice::Failed(error!(
                    Unsupported,
                    "the coordinator is running another job"
                )))
            }
            None => {
                Arc::make_mut(&mut submission.job).link(&self.registry);
                let Submission { id, job, .. } = submission.clone();
                self.current =
                    Some(Current { submission, clients: vec![client], stop_asked: false });
                self.in_background(move |store| {
                    Message::Loaded(store.load(&id, &job).and_then(|mut loaded| {
                        let (commits, state) = loaded
                            .last
                            .take()
                            .map_or_else(|| State::initial(&job).map(|state| (0, state)), Ok)?;
                        Ok((loaded, commits, Box::new(state)))
                    }))
                });
            }
        }
    }

    fn handle(&mut self, event: Event) {
        let job = self.current.as_ref().map(|current| current.submission.id.as_str());
        let worker = match &event {
            Event::Report(worker, _) | Event::LinkBroken(worker) => Some(*worker),
            Event::Pulse(pulse) => Some(pulse.worker),
            _ => None,
        };
        let _entered = tracing::debug_span!("coordinator", job, worker).entered();
        let mut next = Vec::new();
        for effect in self.core.handle(self.started.elapsed(), event) {
            match effect {
                Effect::Send(worker, command) => {
                    if self
                        .workers
                        .get(&worker)
                        .is_some_and(|(outbox, _)| outbox.post(command).is_err())
                    {
                        next.push(Event::LinkBroken(worker));
                    }
                }
                Effect::Disconnect(worker) => {
                    _ = self.workers.remove(&worker).inspect(|(_, task)| task.abort())
                }
                Effect::Commit(commit) => {
                    let Some(job) =
                        self.current.as_ref().map(|current| current.submission.job.clone())
                    else {
                        continue;
                    };
                    self.in_background(move |store| {
                        let started = Instant::now();
                        let result = store.commit(&job, &commit);
                        tracing::debug!(number = commit.id.number, step = commit.state.step, took = ?started.elapsed(), "commit");
                        Message::Event(Event::Committed(result))
                    });
                }
                Effect::Notify(notice) => self.notify(&notice),
                Effect::End(ending) => self.end(ending),
                Effect::Record(changes) => match self.ledger_file.clone() {
                    None => next.push(Event::Recorded(Ok(()))),
                    Some(file) => {
                        let mailbox = self.mailbox.clone();
                        self.tasks.spawn_blocking(move || {
                            let mut file = file.lock().unwrap_or_else(PoisonError::into_inner);
                            let event = Event::Recorded(file.record(&changes));
                            _ = mailbox.blocking_send(Message::Event(event));
                        });
                    }
                },
                // A client that misses its reply asks again.
                Effect::Reply(client, reply) => {
                    _ = self.clients.get(&client).map(|client| client.post(Notice::Reply(reply)))
                }
                Effect::Quit(error) => self.fatal = Some(error),
            }
        }
        next.into_iter().for_each(|event| self.handle(event));
    }

    /// A client that is too slow misses the notice; what matters comes again in the results.
    fn notify(&mut self, notice: &Notice) {
        if let Notice::Message(message) = notice {
            tracing::info!("{message}");
        }
        if let Notice::Silent(_) = notice {
            let watchers = self.watchers.iter().filter_map(|client| self.clients.get(client));
            watchers.for_each(|watcher| _ = watcher.post(notice.clone()));
        }
        if let Some(current) = &mut self.current {
            current.clients.retain(|client| {
                client.post(notice.clone()) != Err(croton_proto::Undeliverable::Broken)
            });
        }
    }

    fn end(&mut self, ending: Ending) {
        for client in self.current.take().into_iter().flat_map(|current| current.clients) {
            let last = match &ending {
                Ending::Done { id, job, state } => {
                    self.tasks.spawn(results::send(
                        self.store.clone(),
                        id.clone(),
                        job.clone(),
                        *state.clone(),
                        client,
                    ));
                    continue;
                }
                Ending::Stopped(progress) => Notice::Stopped(*progress),
                Ending::Failed(error) => Notice::Failed(error.clone()),
            };
            self.tasks.spawn(async move { _ = client.send(last).await });
        }
    }
}
