//! Names the op that made a loss or a variable NaN or infinite.
//!
//! Any number of workers give the same bits, so the one that notices replays its span alone: once
//! to find the first bad step, and again to run that step with a probe on every value.

use std::collections::HashSet;

use croton_data::Order;
use croton_device::{Executor, estimate_on};
use croton_graph::{
    Error, Graph, Result, Value, ensure, error,
    plan::{MeshPosition, Plan, Share},
    probe::{Finiteness, Probes, Readings, never_recovers},
    reference::Alone,
};
use croton_job::{Job, Phase, Role};
use croton_proto::Span;

use super::{loaded::Loaded, place};
use crate::{
    core::Done,
    step::{Batch, Step},
    variables::{Findings, Variables},
};

/// A loss that is not finite in a batch, or a variable that is not after it.
#[derive(Clone, Copy)]
pub(super) struct Symptom {
    pub batch: usize,
    pub variable: Option<usize>,
    pub finiteness: Finiteness,
}

impl Symptom {
    /// Judges the variables at a span's end. Where spans end must not decide whether a job fails,
    /// so a variable that may recover is judged only where the pass ends.
    pub fn in_variables(job: &Job, span: &Span, findings: &mut Findings) -> Option<Self> {
        let phase = &job.phases[span.phase];
        let fails = |&(variable, finiteness, was_finite): &(usize, Finiteness, bool)| {
            let is_lasting = || lasting(job, phase).any(|other| other == variable);
            match finiteness {
                Finiteness::Finite => false,
                // A variable may start with infinities, as the scores of forbidden moves do.
                Finiteness::Infinite => was_finite && is_lasting(),
                Finiteness::Nan => span.batches.end == phase.batches || is_lasting(),
            }
        };
        let (variable, finiteness, _) = findings.settle().into_iter().find(fails)?;
        phase.roles.contains(&Role::Loss).then_some(Self {
            batch: span.batches.end.saturating_sub(1),
            variable: Some(variable),
            finiteness,
        })
    }

    /// The variables that must be judged at a span's end though they are not handed over, since a
    /// later span would not show what they hold now.
    pub fn passing(job: &Job, span: &Span) -> Vec<usize> {
        let phase = &job.phases[span.phase];
        if span.batches.end < phase.batches || !phase.roles.contains(&Role::Loss) {
            return Vec::new();
        }
        let lasting = HashSet::<_>::from_iter(lasting(job, phase));
        Vec::from_iter(
            phase
                .updated()
                .filter(|variable| !lasting.contains(variable)),
        )
    }

    /// For a variable that may have gone bad in any span since it was last handed over. The
    /// coordinator runs those again, and it is diagnosed then, unless the job is being stopped.
    pub fn undiagnosed(self, job: &Job) -> Error {
        let name = self.variable.map_or("", |index| &job.variables[index].name);
        error!(
            Value,
            "`{name}` is {}, though the loss was finite; run the job again to learn where that began",
            self.finiteness
        )
    }

    fn describe(self, job: &Job, span: &Span) -> String {
        let (place, finiteness) = (
            place(&job.phases[span.phase], span, self.batch),
            self.finiteness,
        );
        let Some(variable) = self.variable else {
            return format!("at {place}: the loss is {finiteness}");
        };
        let what = if finiteness == Finiteness::Nan {
            "NaN"
        } else {
            "an infinity"
        };
        let name = &job.variables[variable].name;
        format!("`{name}` holds {what} after {place}, though the loss was finite")
    }
}

/// The variables that the phase updates, and that stay NaN or infinite once they are.
fn lasting<'a>(job: &'a Job, phase: &'a Phase) -> impl Iterator<Item = usize> + 'a {
    phase
        .roles
        .iter()
        .zip(phase.graph.outputs())
        .filter_map(|(role, &next)| match *role {
            Role::Update(variable)
                if never_recovers(&phase.graph, next, &job.variables[variable].name) =>
            {
                Some(variable)
            }
            _ => None,
        })
}

/// The loss, or a variable's next value and its present one.
struct Watched {
    variable: Option<usize>,
    value: Value,
    before: Option<Value>,
}

fn watched(share: &Share, variables: &HashSet<usize>) -> Vec<Watched> {
    let nodes = share.graph.nodes().iter().enumerate();
    let inputs =
        Vec::from_iter(nodes.filter_map(|(index, node)| node.op.as_input().map(|_| index)));
    let outputs = share.graph.outputs();
    let loss = share.roles.iter().position(|role| *role == Role::Loss);
    let loss = loss.map(|output| Watched {
        variable: None,
        value: outputs[output],
        before: None,
    });
    let updates = share
        .in_place
        .iter()
        .filter_map(|&(output, input)| match share.roles[output] {
            Role::Update(variable) if variables.contains(&variable) => Some(Watched {
                variable: Some(variable),
                value: outputs[output],
                before: Some(Value {
                    node: inputs[input],
                    output: 0,
                }),
            }),
            _ => None,
        });
    loss.into_iter().chain(updates).collect()
}

/// A step with probes.
struct Probed {
    step: Step,
    probes: Probes,
    /// Without them.
    graph: Graph,
    watched: Vec<Watched>,
}

impl Probed {
    /// What went wrong in a batch, and the value that shows it.
    fn symptom(&self, batch: usize, readings: &Readings) -> Option<(Symptom, Value)> {
        self.watched.iter().find_map(
            |&Watched {
                 variable,
                 value,
                 before,
             }| {
                let finiteness = readings.of(value);
                let is_worse =
                    finiteness > before.map(|before| readings.of(before)).unwrap_or_default();
                is_worse.then_some((
                    Symptom {
                        batch,
                        variable,
                        finiteness,
                    },
                    value,
                ))
            },
        )
    }
}

/// The search for a symptom's cause. It always ends by failing its span.
pub(super) struct Diagnosis {
    /// The earliest that is known. No replay goes past its batch.
    symptom: Symptom,
    plan: Plan,
    watched_variables: HashSet<usize>,
    /// Whether this is the second replay, which probes every value of its last step.
    probes_last: bool,
    /// By the batch's rows, and whether every value is probed.
    compiled: Option<((usize, bool), Probed)>,
}

impl Diagnosis {
    pub fn new(job: &Job, span: &Span, symptom: Symptom) -> Result<Self> {
        let phase = &job.phases[span.phase];
        Ok(Self {
            symptom,
            plan: job.plan(phase)?,
            watched_variables: lasting(job, phase).chain(symptom.variable).collect(),
            probes_last: false,
            compiled: None,
        })
    }

    /// Frees the variables, and asks for the whole model once it is known to fit.
    pub fn start_replay(
        &mut self,
        executor: &mut Executor,
        loaded: &mut Loaded,
        span: &Span,
    ) -> Result<Done> {
        loaded.variables = Variables::new(&loaded.job);
        self.step_for(executor, loaded, span, span.batches.start)?;
        Ok(Done::Diverged(self.plan.holdings(MeshPosition::ALONE)?))
    }

    pub fn run_batch(
        &mut self,
        executor: &mut Executor,
        loaded: &mut Loaded,
        span: &Span,
        order: &Order,
        index: usize,
    ) -> Result<Done> {
        let (is_last, probes_last) = (index == self.symptom.batch, self.probes_last);
        let probed = self.step_for(executor, loaded, span, index)?;
        let Loaded {
            job,
            variables,
            columns,
            ..
        } = loaded;
        let batch = Batch::new(job, span, order, index);
        let started = probed
            .step
            .start(executor, &batch, variables, columns, &mut Alone)?;
        let readings = probed.probes.read(&started.wait()?);
        let cause = match probed.symptom(index, &readings) {
            Some((first, _)) if !probes_last => {
                (self.symptom, self.probes_last) = (first, true);
                return self.start_replay(executor, loaded, span);
            }
            _ if !is_last => return Ok(Done::Ok),
            Some((_, value)) => readings.cause(&probed.graph, value),
            None => {
                "it held that before; look at its starting value, and at what else sets it".into()
            }
        };
        Ok(Done::Failed(error!(
            Value,
            "{}: {cause}",
            self.symptom.describe(job, span)
        )))
    }

    /// The error that ends the job if a replay fails.
    pub fn without_cause(&self, job: &Job, span: &Span, failure: &Error) -> Error {
        error!(
            Value,
            "{}. The op that began it is not known, since a replay on one worker failed: \
             {failure}. Lower the learning rate, set `clip_norm`, or run with `--linker check`",
            self.symptom.describe(job, span)
        )
    }

    fn step_for(
        &mut self,
        executor: &mut Executor,
        Loaded { job, columns, .. }: &mut Loaded,
        span: &Span,
        index: usize,
    ) -> Result<&mut Probed> {
        let phase = &job.phases[span.phase];
        let rows = job.positions(phase, index..index + 1).len();
        let probes_all = self.probes_last && index == self.symptom.batch;
        if let Some(known) = self
            .compiled
            .take()
            .filter(|(key, _)| *key == (rows, probes_all))
        {
            return Ok(&mut self.compiled.insert(known).1);
        }
        let mut share = self.plan.share(rows, MeshPosition::ALONE)?;
        let watched = watched(&share, &self.watched_variables);
        let values = watched
            .iter()
            .flat_map(|one| one.before.into_iter().chain([one.value]));
        let few: HashSet<_> = values.collect();
        let (probed, probes) =
            Probes::insert(&share.graph, |value| probes_all || few.contains(&value))?;
        let scratch = estimate_on(executor.device().kind, &probed, &[])?.scratch_bytes;
        // Other workers may share the device.
        let room = executor.describe().memory_bytes / 2;
        ensure!(
            scratch + job.variable_bytes() as u64 <= room,
            Limit,
            "it takes too much memory"
        );
        let graph = std::mem::replace(&mut share.graph, probed);
        let step = Step::compile(executor, job, phase, share, columns)?;
        let probed = Probed {
            step,
            probes,
            graph,
            watched,
        };
        Ok(&mut self.compiled.insert(((rows, probes_all), probed)).1)
    }
}
