//! The actor that owns the device and runs spans, on a thread of its own.

use std::{
    collections::{HashMap, VecDeque, hash_map::Entry},
    sync::Arc,
    time::Instant,
};

use croton_data::Order;
use croton_device::Executor;
use croton_graph::{
    Array, Error, ErrorKind, Result,
    accumulator::{Forest, Statistic, Subtree},
    ensure, error,
    job::{Job, Phase, Role},
    plan::{Plan, Seat},
    registry::Registry,
};
use croton_proto::{
    Need, Outbox, Report, Span, SpanEnded, SpanFailed, SpanResult, Submission,
    calls::{Errand, Returned},
};
use tokio::sync::mpsc;

use crate::{
    desk::Desk,
    errands::Errands,
    peers::Peers,
    rows::Supplier,
    step::{Batch, Columns, Started, Step},
    variables::{Snapshot, Variables},
};

/// Steps that a GPU is given beyond the one whose outputs are awaited, so that it never runs dry.
const STEPS_AHEAD: usize = 8;

pub enum Task {
    Load(Submission),
    /// Reports go to the coordinator that gave the span, and to no successor.
    Run(Span, Outbox<Report>),
    Call(Errand, Outbox<Report>),
}

pub struct Engine {
    pub executor: Executor,
    pub desk: Arc<Desk>,
    pub peers: Peers,
    pub registry: Arc<Registry>,
    pub supplier: Arc<Supplier>,
}

/// What outlasts a span, and a recovery too.
struct Loaded {
    id: String,
    job: Arc<Job>,
    plans: HashMap<usize, Plan>,
    /// By phase, seat and rows in the batch.
    steps: HashMap<(usize, Seat, usize), Step>,
    columns: Columns,
    variables: Variables,
}

impl Loaded {
    fn new(Submission { id, mut job, .. }: Submission, engine: &Engine) -> Self {
        Arc::make_mut(&mut job).link(&engine.registry);
        let (variables, columns) =
            (Variables::new(&job), Columns::new(&id, engine.supplier.clone()));
        Self { id, job, plans: HashMap::new(), steps: HashMap::new(), columns, variables }
    }
}

impl Engine {
    pub fn serve(mut self, mut tasks: mpsc::Receiver<Task>) {
        self.desk.seat_engine();
        let (mut loaded, mut errands) = (None::<Loaded>, Errands::default());
        while let Some(task) = tasks.blocking_recv() {
            match task {
                Task::Load(job) if loaded.as_ref().is_some_and(|loaded| loaded.id == job.id) => {}
                Task::Load(job) => loaded = Some(Loaded::new(job, &self)),
                Task::Call(errand, reports) => {
                    let id = errand.id;
                    let _entered = tracing::debug_span!("call", id).entered();
                    self.desk.set_computing(true);
                    let outputs = errands.run(&mut self.executor, &self.registry, errand);
                    self.desk.set_computing(false);
                    _ = reports.post(Report::Returned(Returned { id, outputs }));
                }
                Task::Run(span, reports) => {
                    let job = loaded.as_ref().map(|loaded| loaded.id.as_str());
                    let _entered =
                        tracing::debug_span!("span", job, id = span.id, batches = ?span.batches)
                            .entered();
                    self.desk.set_computing(true);
                    let result = match &mut loaded {
                        Some(loaded) => self.run_span(loaded, &span, &reports),
                        None => Err(error!(Interrupted, "a span came before its job")),
                    };
                    self.desk.set_computing(false);
                    if let Err(error) = &result
                        && self.executor.is_broken()
                    {
                        return tracing::error!("{error}");
                    }
                    // If the link is broken, the coordinator replays the span without being told.
                    _ = reports.post(match result {
                        Ok(result) => Report::Result(result),
                        Err(error) => {
                            Report::Failed(SpanFailed { fence: span.fence, span: span.id, error })
                        }
                    });
                }
            }
        }
    }

    fn run_span(
        &mut self,
        loaded: &mut Loaded,
        span: &Span,
        reports: &Outbox<Report>,
    ) -> Result<SpanResult> {
        let (job, fence) = (loaded.job.clone(), span.fence);
        self.desk.check(fence)?;
        let phase = job.phases.get(span.phase).filter(|phase| span.batches.end <= phase.batches);
        let phase = phase
            .filter(|_| span.versions.len() == job.variables.len() && span.rank < span.peers.len());
        let phase = phase.ok_or_else(|| error!(Value, "the span does not fit its job"))?;
        let seat = Seat { rank: span.rank, workers: span.peers.len() };
        check_device(&self.executor, &job)?;

        loaded.steps.retain(|key, _| key.0 != span.phase || key.1 == seat);
        if let Entry::Vacant(entry) = loaded.plans.entry(span.phase) {
            entry.insert(
                Plan::new(&job, phase)?.with_products_apart(!self.executor.device().is_cpu()),
            );
        }
        let wanted =
            loaded.variables.missing(loaded.plans[&span.phase].holdings(seat)?, &span.versions);
        if !wanted.is_empty() {
            _ = reports.post(Report::Need(Need { fence, span: span.id, wanted: wanted.clone() }));
            let values = self.desk.wait_for_values(fence, span.id)?;
            loaded.variables.fill(&mut self.executor, wanted, values.slices)?;
        }

        let started = Instant::now();
        phase.updated().for_each(|variable| loaded.variables.set_version(variable, None));
        let harvest = self.run_batches(loaded, phase, span, seat);
        // A changed file explains any other error, and spoils a result.
        loaded.columns.check_unchanged()?;
        let harvest = harvest?;
        let seconds = started.elapsed().as_secs_f64();
        _ = reports.post(Report::Ended(SpanEnded { fence, span: span.id, seconds }));

        let ended = Instant::now();
        let mut copies = Vec::new();
        for variable in phase.updated() {
            loaded.variables.set_version(variable, Some(span.next_version));
            copies.push(loaded.variables.snapshot(&mut self.executor, &job, variable, seat)?);
        }
        let snapshots = copies.into_iter().map(|finish| finish()).collect::<Result<Vec<_>>>()?;
        // No loss follows a pass's last update. Testing there alone keeps the verdict free of timing.
        if span.batches.end == phase.batches && phase.roles.contains(&Role::Loss) {
            check_for_nan(&job, phase, span, &snapshots)?;
        }
        Ok(SpanResult {
            fence,
            span: span.id,
            slices: snapshots.into_iter().map(|snapshot| snapshot.slice).collect(),
            written: harvest.written()?,
            subtrees: harvest.forest.into_subtrees(),
            rows: harvest.rows_read,
            variable_bytes: loaded.variables.bytes(),
            snapshot_seconds: ended.elapsed().as_secs_f64(),
        })
    }

    fn run_batches(
        &mut self,
        loaded: &mut Loaded,
        phase: &Phase,
        span: &Span,
        seat: Seat,
    ) -> Result<Harvest> {
        let job = &*loaded.job;
        let order = Order::new(
            job.datasets[phase.dataset].rows,
            phase.shuffle.then(|| job.shuffle_key(span.epoch)),
        );
        let mut harvest = Harvest::new(phase, span);
        let (mut step, steps_per_batch) = (span.step, u64::from(phase.is_lockstep()));
        let ahead = if self.executor.device().is_cpu() { 0 } else { STEPS_AHEAD };
        let mut queued = VecDeque::new();
        let locate = |error: Error, step: u64, index: usize| match error.kind {
            ErrorKind::Interrupted => error,
            _ => error.within(format_args!(
                "at step {step} (phase `{}`, epoch {}, batch {index})",
                phase.name, span.epoch
            )),
        };
        for index in span.batches.clone() {
            self.desk.check(span.fence)?;
            let positions = job.positions(phase, index..index + 1);
            let compiled = match loaded.steps.entry((span.phase, seat, positions.len())) {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) => {
                    let share = loaded.plans[&span.phase].share(positions.len(), seat)?;
                    entry.insert(Step::compile(
                        &mut self.executor,
                        job,
                        phase,
                        share,
                        &mut loaded.columns,
                    )?)
                }
            };
            let stream = job.batch_stream(span.epoch, span.phase, index);
            let batch = Batch {
                order: &order,
                first_position: positions.start,
                step,
                epoch: span.epoch,
                stream,
            };
            let mut exchange = self.peers.for_step(span, step);
            let (variables, columns) = (&mut loaded.variables, &mut loaded.columns);
            let started =
                compiled.start(&mut self.executor, &batch, variables, columns, &mut exchange);
            let is_last = started.is_err() || index + 1 == span.batches.end;
            queued.push_back((index, step, started));
            let due = queued.len().saturating_sub(if is_last { 0 } else { ahead });
            for (index, step, started) in queued.drain(..due) {
                let outputs = started.and_then(Started::finish);
                outputs
                    .and_then(
                        |outputs| if seat.rank == 0 { harvest.add(index, outputs) } else { Ok(()) },
                    )
                    .map_err(|error| locate(error, step, index))?;
            }
            harvest.rows_read += compiled.rows() as u64;
            step += steps_per_batch;
            self.desk.finish_batch(span.fence, step);
        }
        Ok(harvest)
    }
}

/// Another device would give other bits.
fn check_device(executor: &Executor, job: &Job) -> Result<()> {
    let own = (!executor.device().is_cpu()).then(|| executor.describe().detail);
    let [wanted, found] = [&job.gpu, &own].map(|gpu| gpu.as_deref().unwrap_or("the CPU"));
    ensure!(
        own == job.gpu,
        Value,
        "the job runs on {wanted}, but a worker on {found}; give the job and all workers one device"
    );
    Ok(())
}

fn check_for_nan(job: &Job, phase: &Phase, span: &Span, snapshots: &[Snapshot]) -> Result<()> {
    let Some(Snapshot { slice, .. }) = snapshots.iter().find(|own| own.has_nan) else {
        return Ok(());
    };
    let (name, step) =
        (&job.variables[slice.variable].name, span.step + span.batches.len() as u64 - 1);
    Err(error!(
        Value,
        "`{name}` holds NaN after step {step} (phase `{}`, epoch {}), though the loss was finite; look for an op with no gradient at its input, such as sqrt at 0",
        phase.name,
        span.epoch
    ))
}

/// What a span's batches give, other than variables.
struct Harvest {
    statistics: Vec<Statistic>,
    batches_in_pass: usize,
    forest: Forest,
    /// Each batch's rows, for each file. Empty if the span keeps none.
    rows: Vec<Vec<Array>>,
    rows_read: u64,
}

impl Harvest {
    fn new(phase: &Phase, span: &Span) -> Self {
        let files = if span.keeps_rows && span.rank == 0 { phase.writes.len() } else { 0 };
        Self {
            statistics: phase.statistics(),
            batches_in_pass: phase.batches,
            forest: Forest::default(),
            rows: vec![Vec::new(); files],
            rows_read: 0,
        }
    }

    fn add(&mut self, batch: usize, outputs: Vec<(Role, Array)>) -> Result<()> {
        let mut summaries = vec![Vec::new(); self.statistics.len()];
        for (role, value) in outputs {
            match role {
                Role::Loss => {
                    let loss = value.to_vec::<f64>()[0];
                    ensure!(
                        loss.is_finite(),
                        Value,
                        "the loss is {loss}; lower the learning rate, set `clip_norm`, or look for NaN in the data"
                    );
                }
                Role::Summary(accumulator) => summaries[accumulator].push(value),
                Role::Write(file) if file < self.rows.len() => self.rows[file].push(value),
                Role::Write(_) | Role::Update(_) => {}
            }
        }
        self.forest.insert(
            Subtree { batches: batch..batch + 1, summaries },
            &self.statistics,
            self.batches_in_pass,
        )
    }

    fn written(&self) -> Result<Vec<Array>> {
        let join = |batches: &Vec<Array>| {
            let first = batches.first().ok_or_else(|| error!(Value, "a file got no rows"))?;
            let rows = batches.iter().map(|batch| batch.shape()[0]).sum();
            let bytes = batches.iter().map(|batch| &batch.bytes()[..]).collect::<Vec<_>>().concat();
            Array::from_bytes(first.dtype(), [&[rows], &first.shape()[1..]].concat(), bytes.into())
        };
        self.rows.iter().map(join).collect()
    }
}
