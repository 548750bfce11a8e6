//! What clients ask of a standing cluster. A change is durable before it is answered.

use std::sync::Arc;

use croton_graph::{Result, ensure, error, job::Job, limits::MAX_STAGES, registry::suggestion};
use croton_proto::{
    Notice, Progress, Report,
    jobs::{Account, Listing, Order, Standing, Status},
};

use super::{Driver, turns::last_state};
use crate::{
    core::{ClientId, Ending, Event},
    store::Store,
};

impl Driver {
    pub(super) fn answer(&self, client: ClientId, account: Result<Account>) {
        _ = self.clients.get(&client).map(|link| link.post(Notice::Account(account)));
    }

    fn answer_from_store(
        &mut self,
        client: ClientId,
        work: impl FnOnce(&mut dyn Store) -> Result<Account> + Send + 'static,
    ) {
        self.after(work, move |driver, account| driver.answer(client, account));
    }

    pub(super) fn obey(&mut self, client: ClientId, order: Order) {
        if let Err(error) = self.try_to_obey(client, order) {
            self.answer(client, Err(error));
        }
    }

    fn try_to_obey(&mut self, client: ClientId, order: Order) -> Result<()> {
        match order {
            Order::Enqueue { id, name, mut job, uploads, stages } => {
                let is_sound = stages.is_none_or(|stages| (1..=MAX_STAGES).contains(&stages));
                ensure!(is_sound, Value, "`stages` must be from 1 to {MAX_STAGES}");
                if let Some(listing) =
                    self.jobs.get_mut(&id).and_then(|known| known.listing.as_mut())
                {
                    listing.stages = stages;
                    let listing = listing.clone();
                    self.restand(client, listing, Standing::Queued);
                    return Ok(());
                }
                let (roots, folder) = (self.setup.roots.clone(), self.setup.uploads.clone());
                let folder =
                    folder.ok_or_else(|| error!(Unsupported, "this coordinator keeps no queue"))?;
                let settle = move || {
                    job.validate()?;
                    Ok((folder.settle(Arc::make_mut(&mut job), &uploads, &roots)?, job))
                };
                self.after_blocking(settle, move |driver, settled| match settled {
                    Ok((missing, job)) if missing.is_empty() => {
                        driver.enqueue(client, id, name, job, stages)
                    }
                    other => {
                        driver.answer(client, other.map(|(missing, _)| Account::Missing(missing)))
                    }
                });
            }
            Order::Rows(wanted) => {
                let source =
                    self.running.clone().filter(|_| self.queue.current() == Some(&wanted.job));
                let source = source.ok_or_else(|| error!(Interrupted, "the job's turn is over"))?;
                self.after_blocking(
                    move || source.read(wanted),
                    move |driver, rows| driver.answer(client, rows.map(Account::Value)),
                );
            }
            Order::Follow(job) => self.follow(client, self.find(&job)?.id),
            Order::Cancel(job) => self.restand(client, self.find(&job)?, Standing::Cancelled),
            Order::Resume(job) => self.restand(client, self.find(&job)?, Standing::Queued),
            Order::Remove(job) => {
                let Listing { id, standing, .. } = self.find(&job)?;
                let is_at_rest = !standing.is_active() && self.queue.current() != Some(&id);
                ensure!(
                    is_at_rest,
                    Conflict,
                    "job {job} is still under way; cancel it, and let it stop"
                );
                self.jobs.remove(&id);
                self.journal.forget(&id);
                self.answer_from_store(client, move |store| {
                    store.remove(&id).map(|()| Account::Done)
                });
            }
            Order::Logs { job, passes } => {
                let listing = self.find(&job)?;
                let messages = self.jobs[&listing.id].remarks.clone();
                self.answer_from_store(client, move |store| {
                    Ok(Account::Log {
                        passes: store.passes(&listing.id, passes..u64::MAX)?,
                        listing,
                        messages,
                    })
                });
            }
            Order::Read { job, variable } => {
                let (id, registry) = (self.find(&job)?.id, self.setup.registry.clone());
                self.answer_from_store(client, move |store| {
                    let mut job = store.job(&id)?;
                    job.link(&registry);
                    let names = || job.variables.iter().map(|own| own.name.as_str());
                    let index = names().position(|own| own == variable).ok_or_else(|| {
                        error!(
                            NotFound,
                            "the job has no variable `{variable}`{}",
                            suggestion(&variable, names())
                        )
                    })?;
                    Ok(Account::Value(
                        last_state(store, &id, &job)?.1.variables[index].value.whole()?,
                    ))
                });
            }
            Order::Status => {
                let mut jobs: Vec<_> =
                    self.jobs.values().filter_map(|known| known.listing.clone()).collect();
                jobs.sort_by_key(|listing| listing.number);
                let workers = self.core.workers().into_iter().map(|(_, worker)| worker).collect();
                self.answer(
                    client,
                    Ok(Account::Status(Status {
                        jobs,
                        workers,
                        shared: self.core.ledger().list(),
                    })),
                );
            }
            Order::Survey { job, waits } => self.survey(client, job, waits),
            Order::Drain(name) => {
                let mut named = self.core.workers();
                named.retain(|(_, worker)| worker.name == name);
                ensure!(
                    !named.is_empty(),
                    NotFound,
                    "there is no worker `{name}`; `croton status` lists them"
                );
                named
                    .into_iter()
                    .for_each(|(worker, _)| self.handle(Event::Report(worker, Report::Drain)));
                self.answer(client, Ok(Account::Done));
            }
        }
        Ok(())
    }

    fn enqueue(
        &mut self,
        client: ClientId,
        id: String,
        name: String,
        job: Arc<Job>,
        stages: Option<usize>,
    ) {
        if let Some(listing) = self.jobs.get(&id).and_then(|known| known.listing.clone()) {
            return self.restand(client, listing, Standing::Queued);
        }
        self.listed += 1;
        let batches = (0, Progress::default().batches_of(&job).1);
        let listing = Listing {
            id,
            name,
            number: self.listed,
            standing: Standing::Queued,
            step: 0,
            batches,
            stages,
        };
        let save = move |store: &mut dyn Store| store.list(&listing, Some(&job)).map(|()| listing);
        self.after(save, move |driver, saved| {
            saved.iter().for_each(|listing| driver.take_up(listing.clone()));
            driver.answer(client, saved.map(Account::Job));
        });
    }

    /// Knows a job that the store has, and queues it unless it is over.
    pub(super) fn take_up(&mut self, mut listing: Listing) {
        self.listed = self.listed.max(listing.number);
        if listing.standing.is_active() {
            listing.standing = Standing::Queued;
            self.queue.add(&listing.id);
        }
        self.jobs.entry(listing.id.clone()).or_default().listing.get_or_insert(listing);
    }

    /// Cancels or resumes a job, unless it is done or already so.
    fn restand(&mut self, client: ClientId, mut listing: Listing, standing: Standing) {
        if listing.standing != Standing::Done
            && listing.standing.is_active() != standing.is_active()
        {
            listing.standing = standing;
            self.jobs.entry(listing.id.clone()).or_default().listing = Some(listing.clone());
            match listing.standing {
                Standing::Queued => self.queue.add(&listing.id),
                _ => self.withdraw(&listing.id),
            }
        }
        self.answer_from_store(client, move |store| {
            store.list(&listing, None).map(|()| Account::Job(listing))
        });
    }

    /// A newcomer hears the last that was said since the job's last step, which tells why it is waiting.
    fn add_follower(&mut self, id: String, client: ClientId, step: u64) {
        let known = self.jobs.entry(id).or_default();
        known.followers.insert(client);
        let last = known.remarks.last().filter(|remark| remark.step == step);
        if let Some((remark, link)) = last.zip(self.clients.get(&client)) {
            _ = link.post(Notice::Message(remark.text.clone()));
        }
    }

    fn follow(&mut self, client: ClientId, id: String) {
        let own = id.clone();
        self.after(
            move |store| store.job(&own).map(Arc::new),
            move |driver, job| {
                let (listing, job) = match driver.find(&id).and_then(|listing| Ok((listing, job?)))
                {
                    Ok(found) => found,
                    Err(error) => return driver.answer(client, Err(error)),
                };
                driver.answer(client, Ok(Account::Following(listing.clone(), job.clone())));
                let failure = match listing.standing {
                    Standing::Queued | Standing::Running => {
                        driver.add_follower(id, client, listing.step);
                        return;
                    }
                    Standing::Done => {
                        let load = move |store: &mut dyn Store| {
                            let state = Box::new(last_state(store, &id, &job)?.1);
                            let remedy = "remove it, and submit it again";
                            ensure!(
                                state.position.is_none(),
                                Data,
                                "the job's last commit is damaged; {remedy}"
                            );
                            Ok(Ending::Done { id, job, state })
                        };
                        return driver.after(load, move |driver, ending: Result<_>| {
                            driver.tell_ending(client, &ending.unwrap_or_else(Ending::Failed));
                        });
                    }
                    Standing::Cancelled => error!(
                        Interrupted,
                        "the job was cancelled; `croton resume` goes on with it"
                    ),
                    Standing::Failed(error) => error,
                };
                driver.tell_ending(client, &Ending::Failed(failure));
            },
        );
    }
}
