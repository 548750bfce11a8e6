//! The service's jobs: their files, their progress and their results.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    future::pending,
    io::Read,
    path::{Component, Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use croton_data::Files;
use croton_graph::{
    ErrorKind, Result, ensure, error,
    job::{self, Compiled, JobFile},
};
use croton_proto::{
    Pass, Submission,
    jobs::{Account, Listing, Order, Remark, Standing},
    v1::{self, job::State, submit_request, watch_response::Event},
};
use futures_util::{Stream, TryStreamExt, stream};
use prost::Message;
use tempfile::TempDir;
use tokio::runtime::Handle;
use tonic::Streaming;

use super::{Service, blocking, next, tensors::pieces, unexpected};
use crate::{
    launch::OutFolder,
    library::session::follow::Followed,
    library::session::gpus::kind_of,
    results::{check_storable, file_names},
    saved_job,
};

const WATCH_INTERVAL: Duration = Duration::from_millis(200);

pub(super) fn describe(listing: &Listing) -> v1::Job {
    let (state, error) = match &listing.standing {
        Standing::Queued => (State::Queued, ""),
        Standing::Running => (State::Running, ""),
        Standing::Cancelled => (State::Cancelled, ""),
        Standing::Failed(error) => (State::Failed, error.message.as_str()),
        Standing::Done => (State::Done, ""),
    };
    let (id, name, steps, progress) =
        (listing.id.clone(), listing.name.clone(), listing.step, listing.fraction());
    v1::Job { id, name, state: state.into(), steps, progress, error: error.into() }
}

fn describe_pass(Pass { phase, epoch, step, rows, seconds, accumulators }: Pass) -> v1::Pass {
    let mut bytes = 0;
    let all = accumulators.into_iter().map(|own| (own.name, pieces(&own.value).swap_remove(0)));
    let fitting = all.take_while(|(name, tensor)| {
        bytes += name.len() + tensor.encoded_len();
        bytes <= v1::PIECE_BYTES
    });
    v1::Pass { phase, epoch, step, rows, seconds, accumulators: fitting.collect() }
}

/// What a watcher has been told.
#[derive(Default)]
struct Told {
    job: Option<Listing>,
    passes: u64,
    messages: usize,
}

impl Service {
    pub(super) async fn receive_file(
        &self,
        mut requests: Streaming<v1::UploadRequest>,
    ) -> Result<String> {
        let uploads = self.uploads.clone();
        let mut file = blocking(move || uploads.begin()).await?;
        while let Some(v1::UploadRequest { data }) = next(&mut requests).await? {
            file = blocking(move || file.add(&data).map(|()| file)).await?;
        }
        blocking(move || file.finish()).await
    }

    /// Lays the uploads out under the names that a job file gives them.
    fn lay_out(
        &self,
        files: &BTreeMap<String, String>,
    ) -> Result<(TempDir, BTreeMap<PathBuf, String>)> {
        let (tree, mut uploads) = (self.uploads.scratch()?, BTreeMap::new());
        for (name, id) in files {
            let stays_inside = Path::new(name)
                .components()
                .all(|own| matches!(own, Component::Normal(_) | Component::CurDir));
            ensure!(
                stays_inside,
                Value,
                "`files` needs relative paths without `..`, but got {name:?}"
            );
            let (upload, link) = (self.uploads.find(id)?, tree.path().join(name));
            let made = link
                .parent()
                .map_or(Ok(()), fs::create_dir_all)
                .and_then(|()| std::os::unix::fs::symlink(upload, &link));
            made.map_err(|cause| error!(Value, "{name:?} cannot be among the `files`: {cause}"))?;
            uploads.insert(link, id.clone());
        }
        Ok((tree, uploads))
    }

    fn read_job(&self, request: v1::SubmitRequest) -> Result<Order> {
        let v1::SubmitRequest { name, job, files, data_dir, set, stages, device: _ } = request;
        let stages = (stages > 0).then_some(stages as usize);
        let name = if name.is_empty() { "job".into() } else { name };
        let (Compiled { job, identity: id, .. }, uploads) = match &job {
            Some(submit_request::Job::Text(text)) => {
                ensure!(
                    files.is_empty() || data_dir.is_empty(),
                    Value,
                    "give `files` or `data_dir`, not both"
                );
                let (tree, uploads) = self.lay_out(&files)?;
                let resolver = Files::new(tree.path().join(&data_dir)).within(self.roots.clone());
                let compiled = job::compile(
                    &JobFile { name: &name, text, overrides: &set },
                    &self.registry,
                    &resolver,
                );
                let hidden = format!("{}/", tree.path().display());
                (
                    compiled.map_err(|own| {
                        croton_graph::Error::new(own.kind, own.message.replace(&hidden, ""))
                    })?,
                    uploads,
                )
            }
            Some(submit_request::Job::SavedJob(upload)) => {
                ensure!(
                    set.is_empty() && data_dir.is_empty(),
                    Value,
                    "a saved job takes no `set` or `data_dir`"
                );
                files.values().try_for_each(|id| self.uploads.find(id).map(drop))?;
                let uploads = files.iter().map(|(path, id)| (path.into(), id.clone())).collect();
                let mut saved = saved_job::read(&self.uploads.find(upload)?, &self.registry)
                    .map_err(|own| match own.kind {
                        ErrorKind::Data => error!(Value, "{}", own.message),
                        _ => own,
                    })?;
                // Over other files it is another job.
                for (path, id) in &files {
                    saved.identity =
                        blake3::hash(format!("{} {id} {path}", saved.identity).as_bytes())
                            .to_string();
                }
                (saved, uploads)
            }
            None => return Err(error!(Value, "give the job as `text` or as `saved_job`")),
        };
        check_storable(&job)?;
        Ok(Order::Enqueue { id, name, job: Arc::new(job), uploads, stages })
    }

    pub(super) async fn submit_job(&self, request: v1::SubmitRequest) -> Result<v1::Job> {
        let (service, device) = (self.clone(), request.device.clone());
        let mut order = blocking(move || service.read_job(request)).await?;
        if let (Order::Enqueue { id, job, .. }, false) = (&mut order, device.is_empty()) {
            self.contact.choose_device(kind_of(&device)?, id, Arc::make_mut(job)).await?;
        }
        self.change_job(order).await
    }

    pub(super) async fn change_job(&self, order: Order) -> Result<v1::Job> {
        match self.order(order).await? {
            Account::Job(listing) => Ok(describe(&listing)),
            Account::Missing(paths) => Err(error!(
                Data,
                "{paths:?} are not under a --data-root as the job knows them; upload them, and name them in `files`"
            )),
            _ => Err(unexpected()),
        }
    }

    /// Gives nothing once the watcher has been told of the job's end.
    async fn news(&self, id: &str, told: &mut Told) -> Result<Option<Vec<Event>>> {
        match &told.job {
            Some(job) if !job.standing.is_active() => return Ok(None),
            Some(_) => tokio::time::sleep(WATCH_INTERVAL).await,
            None => {}
        }
        let job = told.job.as_ref().map_or(id, |job| &job.id).into();
        let Account::Log { listing, passes, messages } =
            self.order(Order::Logs { job, passes: told.passes }).await?
        else {
            return Err(unexpected());
        };
        let known = std::mem::replace(&mut told.messages, messages.len());
        told.passes += passes.len() as u64;
        let messages = messages
            .into_iter()
            .skip(known)
            .map(|Remark { step, text }| (step, Event::Message(text)));
        let mut events: Vec<_> = passes
            .into_iter()
            .map(|pass| (pass.step, Event::Pass(describe_pass(pass))))
            .chain(messages)
            .collect();
        events.sort_by_key(|(step, _)| *step);
        let changed = (told.job.replace(listing.clone()) != Some(listing.clone()))
            .then(|| Event::Job(describe(&listing)));
        Ok(Some(events.into_iter().map(|(_, event)| event).chain(changed).collect()))
    }

    /// It asks only as fast as the client reads, so a slow one holds nothing up.
    pub(super) fn watch_job(self, id: String) -> impl Stream<Item = Result<v1::WatchResponse>> {
        let rounds =
            stream::try_unfold((self, id, Told::default()), |(service, id, mut told)| async {
                let responses = |events: Vec<Event>| {
                    stream::iter(
                        events
                            .into_iter()
                            .map(|own| -> Result<_> { Ok(v1::WatchResponse { event: Some(own) }) }),
                    )
                };
                Ok::<_, croton_graph::Error>(
                    service
                        .news(&id, &mut told)
                        .await?
                        .map(|events| (responses(events), (service, id, told))),
                )
            });
        rounds.try_flatten()
    }

    pub(super) async fn fetch_results(
        &self,
        v1::FetchRequest { id: start, mut files }: v1::FetchRequest,
    ) -> Result<impl Stream<Item = Result<v1::FetchResponse>> + use<>> {
        let Account::Following(Listing { id, standing, .. }, job) =
            self.order(Order::Follow(start)).await?
        else {
            return Err(unexpected());
        };
        ensure!(
            standing == Standing::Done,
            Data,
            "the job is {}, and has no results",
            standing.name()
        );
        let mut all: Vec<_> = file_names(&job).map(String::from).collect();
        all.dedup();
        if let Some(other) = files.iter().find(|file| !all.contains(file)) {
            return Err(error!(NotFound, "the job has no file {other:?}; it has {all:?}"));
        }
        if files.is_empty() {
            files = all;
        }
        let (service, runtime) = (self.clone(), Handle::current());
        let folder = blocking(move || {
            let folder = service.uploads.scratch()?;
            let out =
                OutFolder::claim(folder.path(), &Submission::new(id.clone(), job.clone()), false)?;
            runtime.block_on(service.contact.follow(
                &Followed::Listed(id, job),
                &out,
                |_| (),
                pending(),
            ))?;
            Ok(folder)
        });
        files.reverse();
        Ok(stream::try_unfold(Download { folder: folder.await?, files, open: None }, |own| {
            blocking(|| own.next())
        }))
    }
}

/// The files that are still to be sent, last first.
struct Download {
    folder: TempDir,
    files: Vec<String>,
    open: Option<File>,
}

impl Download {
    fn next(mut self) -> Result<Option<(v1::FetchResponse, Self)>> {
        let Some(name) = self.files.last().cloned() else { return Ok(None) };
        let unreadable = |cause| error!(Data, "cannot read {name}: {cause}");
        let file = self
            .open
            .take()
            .map_or_else(|| File::open(self.folder.path().join(&name)), Ok)
            .map_err(unreadable)?;
        let mut data = Vec::new();
        match (&file).take(v1::PIECE_BYTES as u64).read_to_end(&mut data).map_err(unreadable)? {
            v1::PIECE_BYTES => self.open = Some(file),
            _ => _ = self.files.pop(),
        }
        Ok(Some((v1::FetchResponse { file: name, data: data.into() }, self)))
    }
}
