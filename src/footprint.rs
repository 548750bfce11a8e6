//! What a job will need of this machine, worked out without running it.

use std::sync::Arc;

pub use croton_coordinator::sizing::show_bytes;
use croton_coordinator::sizing::{Arrangement, BYTES_IN_TRANSIT, Grid, Sizer};
use croton_graph::{
    Result, ensure, error,
    job::Job,
    limits::MAX_STAGES,
    plan::{Aim, Plan, Seat},
    reference,
};

use crate::launch::Layout;

/// The coordinator holds the variables, the next span's as they arrive, and those being written.
const COPIES_AT_THE_COORDINATOR: u64 = 3;

pub struct Footprint {
    pub arrangement: Arc<Arrangement>,
    pub coordinator_bytes: u64,
    /// Of the coordinator and all workers together.
    pub total_bytes: u64,
    job: Arc<Job>,
    sizer: Sizer,
    on_gpus: bool,
}

impl Footprint {
    /// Unless the layout names the stages, it takes the fewest with which each worker keeps within
    /// `budget`, or, without one, with which they all fit this machine.
    pub fn of(job: &Arc<Job>, layout: &Layout, budget: Option<u64>) -> Result<Self> {
        let Layout { workers, stages, .. } = *layout;
        let first = stages.unwrap_or(1);
        ensure!(
            first <= workers,
            Value,
            "{first} stages need a worker each, but there are {workers}; raise --workers, or lower --stages"
        );
        job.validate()?;
        let mut sizer = Sizer::new(job.clone(), layout.devices[0].kind, layout.linker)?;
        let arrangement = match budget.map(|budget| vec![budget; workers]) {
            None => {
                sizer.arrange(Grid { pipelines: workers / first, stages: first, aim: Aim::Time })?
            }
            Some(budgets) => match sizer.choose(&budgets, stages)? {
                Some(chosen) => chosen,
                None => return Err(error!(Limit, "{}", sizer.shortfall(&budgets, stages)?.0)),
            },
        };
        let coordinator_bytes = coordinator_bytes(job, workers)?;
        let mut footprint = Self {
            total_bytes: coordinator_bytes.saturating_add(all_workers(job, &arrangement, workers)),
            on_gpus: !layout.devices[0].is_cpu(),
            job: job.clone(),
            arrangement,
            coordinator_bytes,
            sizer,
        };
        if budget.is_none() && stages.is_none() && !footprint.fits() {
            footprint.cut_to_fit(workers)?;
        }
        footprint.check_last_batches()?;
        Ok(footprint)
    }

    /// Leaves it as it is, if no cut helps.
    fn cut_to_fit(&mut self, workers: usize) -> Result<()> {
        for stages in 2..=workers.min(MAX_STAGES) {
            let cut =
                self.sizer.arrange(Grid { pipelines: workers / stages, stages, aim: Aim::Time })?;
            let total =
                self.coordinator_bytes.saturating_add(all_workers(&self.job, &cut, workers));
            if total <= croton_device::host_memory_bytes() {
                (self.arrangement, self.total_bytes) = (cut, total);
                break;
            }
        }
        Ok(())
    }

    /// A short last batch can break a rule that a full one keeps, such as an index into its rows.
    fn check_last_batches(&mut self) -> Result<()> {
        let job = self.job.clone();
        for (index, phase) in job.phases.iter().enumerate() {
            let rows = job.positions(phase, phase.batches - 1..phase.batches).len();
            let (plan, seat) = self.plan(index)?;
            let share = plan.share(rows, seat);
            share.map_err(|error| error.within(format_args!("phase `{}`", phase.name)))?;
        }
        Ok(())
    }

    /// A phase's plan as it will be cut, and its first worker's seat.
    pub fn plan(&mut self, phase: usize) -> Result<(&Plan, Seat)> {
        let plan = self.sizer.plan(&self.arrangement, phase)?;
        let workers = self.arrangement.phases[phase].pipelines * plan.stages();
        Ok((plan, Seat::new(0, workers, plan.stages())))
    }

    /// Between all the workers that share one of a phase's batches.
    pub fn bytes_per_step(&mut self, phase: usize) -> Result<u64> {
        let rows = self.job.positions(&self.job.phases[phase], 0..1).len();
        let ((plan, first), mut bytes) = (self.plan(phase)?, 0);
        for pipeline in 0..first.pipelines {
            let share_of = plan.shares(rows, Seat { pipeline, ..first })?;
            for stage in 0..first.stages {
                bytes += share_of(stage)?.traffic()?.0 as u64;
            }
        }
        Ok(bytes)
    }

    fn fits(&self) -> bool {
        let on_the_host = if self.on_gpus { self.coordinator_bytes } else { self.total_bytes };
        on_the_host <= croton_device::host_memory_bytes()
    }

    /// Refuses a job that would meet the out-of-memory killer.
    pub fn check_fits(&self) -> Result<()> {
        ensure!(
            self.fits(),
            Limit,
            "the job needs about {} of memory ({} for each worker, {} for the coordinator), but this machine \
             has {}; use a smaller `batch`, a smaller model or fewer workers",
            show_bytes(self.total_bytes),
            show_bytes(self.arrangement.worker_bytes()),
            show_bytes(self.coordinator_bytes),
            show_bytes(croton_device::host_memory_bytes())
        );
        Ok(())
    }
}

/// Of the workers that get any work.
fn all_workers(job: &Job, arrangement: &Arrangement, workers: usize) -> u64 {
    let busy = job.phases.iter().zip(&arrangement.phases).map(|(phase, needs)| {
        let pipelines = if phase.is_lockstep() { needs.pipelines } else { phase.batches };
        pipelines.saturating_mul(needs.stages.len())
    });
    let each = arrangement.stage_bytes.iter().cycle().take(busy.max().unwrap_or(0).min(workers));
    each.fold(0, |total, &bytes| total.saturating_add(bytes))
}

fn coordinator_bytes(job: &Job, workers: usize) -> Result<u64> {
    let graphs = (job.variables.iter().map(|variable| &variable.initializer))
        .chain(job.phases.iter().filter_map(|phase| Some(&phase.after.as_ref()?.graph)))
        .chain(job.stop.iter().chain(job.keep.iter().map(|keep| &keep.score)));
    let working = graphs.map(reference::peak_bytes).collect::<Result<Vec<_>>>()?.into_iter().max();
    let held = match job.is_large() {
        true => BYTES_IN_TRANSIT * workers as u64,
        false => job.variable_bytes() as u64 * COPIES_AT_THE_COORDINATOR,
    };
    Ok(held.saturating_add(working.unwrap_or(0)))
}
