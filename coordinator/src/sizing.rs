//! What a job needs of each worker's memory, and the fewest stages in which it fits.

mod processes;
mod volumes;

use std::{collections::BTreeMap, sync::Arc};

use croton_device::{DeviceKind, InPlace, Linker};
use croton_graph::{
    Result, error,
    limits::MAX_STAGES,
    ops::Input,
    plan::{Aim, MeshPosition, Plan, Share, balance},
    reference,
};
use croton_job::{Job, Phase};
pub use processes::PROCESS_BYTES;
pub(crate) use volumes::{WRITTEN_BYTES, has_starting_arrays};

use self::volumes::Volumes;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Grid {
    pub pipelines: usize,
    pub stages: usize,
    pub aim: Aim,
}

/// One way to lay a job over workers.
#[derive(Debug)]
pub struct Arrangement {
    pub grid: Grid,
    pub phases: Vec<PhaseNeeds>,
    /// The most memory that a worker of each stage takes.
    pub stage_bytes: Vec<u64>,
}

#[derive(Debug)]
pub struct PhaseNeeds {
    /// See [`balance`].
    pub boundaries: Vec<usize>,
    /// Those that share each batch.
    pub pipelines: usize,
    /// Of the first pipeline, which has the largest share.
    pub stages: Vec<StageNeeds>,
    /// Ops that have no fast kernel.
    pub portable_ops: Vec<String>,
}

#[derive(Debug)]
pub struct StageNeeds {
    /// Each variable, and the bytes of it that a worker holds.
    pub variables: Vec<(usize, u64)>,
    /// All its other memory.
    pub working_bytes: u64,
    /// In one step.
    pub bytes_sent: u64,
    /// The part of `working_bytes` that is a peer's shared memory, if the two are on one machine.
    pub borrowed_bytes: u64,
    /// In the graph that a worker compiles.
    pub nodes: u64,
}

impl Arrangement {
    pub fn worker_bytes(&self) -> u64 {
        self.stage_bytes.iter().copied().max().unwrap_or(0)
    }

    /// What a worker of this stage adds to the machine that its peers are on.
    pub fn unshared_bytes(&self, stage: usize) -> u64 {
        let needs = self
            .phases
            .iter()
            .map(|phase| &phase.stages[stage % phase.stages.len()]);
        let fullest = needs.max_by_key(|need| need.working_bytes);
        self.stage_bytes[stage] - fullest.map_or(0, |need| need.borrowed_bytes)
    }
}

/// Remembers what it has worked out.
pub struct Sizer {
    job: Arc<Job>,
    device: DeviceKind,
    linker: Linker,
    plans: Vec<Plan>,
    volumes: Volumes,
    known: BTreeMap<Grid, Arc<Arrangement>>,
}

pub fn show_bytes(bytes: u64) -> String {
    let units = ["B", "kB", "MB", "GB", "TB", "PB", "EB"];
    match bytes.max(1).ilog10() / 3 {
        0 => format!("{bytes} B"),
        power => {
            format!(
                "{:.2} {}",
                bytes as f64 / 1e3f64.powi(power as i32),
                units[power as usize]
            )
        }
    }
}

fn within_phase(phase: &Phase) -> impl Fn(croton_graph::Error) -> croton_graph::Error {
    |error| error.within(format_args!("phase `{}`", phase.name))
}

impl Sizer {
    pub fn new(job: Arc<Job>, device: DeviceKind, linker: Linker) -> Result<Self> {
        let plan = |phase: &Phase| job.plan(phase).map_err(within_phase(phase));
        let plans = job.phases.iter().map(plan).collect::<Result<_>>()?;
        let volumes = Volumes::of(&job)?;
        Ok(Self {
            job,
            device,
            linker,
            plans,
            volumes,
            known: BTreeMap::new(),
        })
    }

    /// A phase's plan, cut as in the arrangement.
    pub fn plan(&mut self, arrangement: &Arrangement, phase: usize) -> Result<&Plan> {
        self.plans[phase].cut_at(&arrangement.phases[phase].boundaries)?;
        Ok(&self.plans[phase])
    }

    fn most_pipelines(&self) -> usize {
        let lockstep = self.job.phases.iter().filter(|phase| phase.is_lockstep());
        lockstep.map(Phase::filled_shards).max().unwrap_or(1)
    }

    pub fn arrange(&mut self, mut grid: Grid) -> Result<Arc<Arrangement>> {
        grid.pipelines = grid.pipelines.min(self.most_pipelines());
        grid.aim = if grid.stages == 1 {
            Aim::Time
        } else {
            grid.aim
        };
        if let Some(known) = self.known.get(&grid) {
            return Ok(known.clone());
        }
        let mut phases = Vec::new();
        for (index, boundaries) in balance(&self.plans, grid.stages, grid.aim)?
            .into_iter()
            .enumerate()
        {
            self.plans[index].cut_at(&boundaries)?;
            let needs = self.needs_of_phase(index, grid.pipelines, boundaries);
            phases.push(needs.map_err(within_phase(&self.job.phases[index]))?);
        }
        let stage_bytes = (0..grid.stages)
            .map(|stage| self.bytes_of_stage(&phases, stage))
            .collect();
        Ok(self
            .known
            .entry(grid)
            .or_insert(Arc::new(Arrangement {
                grid,
                phases,
                stage_bytes,
            }))
            .clone())
    }

    /// Variables stay from one phase to the next, and the working memory is used again.
    fn bytes_of_stage(&self, phases: &[PhaseNeeds], stage: usize) -> u64 {
        let (mut variables, mut working) = (BTreeMap::new(), 0);
        for needs in phases
            .iter()
            .map(|phase| &phase.stages[stage % phase.stages.len()])
        {
            working = needs.working_bytes.max(working);
            for &(variable, bytes) in &needs.variables {
                let held = variables.entry(variable).or_insert(0);
                *held = bytes.max(*held);
            }
        }
        variables.into_values().fold(working, u64::saturating_add)
    }

    fn needs_of_phase(
        &self,
        index: usize,
        pipelines: usize,
        boundaries: Vec<usize>,
    ) -> Result<PhaseNeeds> {
        let (phase, plan) = (&self.job.phases[index], &self.plans[index]);
        let pipelines = if phase.is_lockstep() {
            pipelines.min(phase.filled_shards())
        } else {
            1
        };
        let first = MeshPosition::new(0, pipelines * plan.stages(), plan.stages());
        let share_of = plan.shares(self.job.positions(phase, 0..1).len(), first)?;
        // The graph of the whole pipeline goes before any stage is compiled.
        let shares = (0..plan.stages())
            .map(share_of)
            .collect::<Result<Vec<_>>>()?;
        let pipeline_nodes = shares
            .iter()
            .map(|share| share.graph.nodes().len() as u64)
            .sum();
        let (mut stages, mut portable_ops) = (Vec::new(), Vec::new());
        for (stage, share) in shares.into_iter().enumerate() {
            let in_place = share
                .in_place
                .iter()
                .map(|&(output, input)| InPlace { output, input });
            let estimate =
                croton_device::estimate_on(self.device, &share.graph, &Vec::from_iter(in_place))?;
            portable_ops.extend(estimate.portable_ops);
            let bytes = |(variable, elements): (usize, std::ops::Range<usize>)| {
                (
                    variable,
                    (elements.len() * self.job.variables[variable].ty().dtype.size()) as u64,
                )
            };
            let (sent, received) = share.traffic()?;
            let others = self.bytes_beside_the_scratch(&share, first, pipeline_nodes)?;
            stages.push(StageNeeds {
                variables: plan
                    .holdings(first.at_stage(stage))?
                    .into_iter()
                    .map(bytes)
                    .collect(),
                working_bytes: estimate.scratch_bytes.saturating_add(others),
                bytes_sent: sent as u64,
                borrowed_bytes: if self.device == DeviceKind::Cpu {
                    received as u64
                } else {
                    0
                },
                nodes: share.graph.nodes().len() as u64,
            });
        }
        portable_ops.sort();
        portable_ops.dedup();
        if let (Linker::Fast, Some(op)) = (self.linker, portable_ops.first()) {
            return Err(error!(
                Unsupported,
                "{op} has no fast kernel; use `--linker auto`"
            ));
        }
        Ok(PhaseNeeds {
            boundaries,
            pipelines,
            stages,
            portable_ops,
        })
    }

    fn bytes_beside_the_scratch(
        &self,
        share: &Share,
        mesh_position: MeshPosition,
        pipeline_nodes: u64,
    ) -> Result<u64> {
        let graph = &share.graph;
        let rows = graph
            .inputs()
            .filter(|input| !matches!(input.0, Input::Variable(_)));
        let mut sizes = rows
            .map(|input| Ok(input.1.bytes()? as u64))
            .collect::<Result<Vec<_>>>()?;
        if matches!(self.linker, Linker::Reference | Linker::Check) {
            sizes.push(reference::peak_bytes(graph)?);
        }
        // The rest is the host's, and so no part of a GPU's budget.
        if self.device == DeviceKind::Cpu {
            sizes.push(self.worker_host_bytes(share, mesh_position, pipeline_nodes)?);
        }
        Ok(sizes.into_iter().fold(0, u64::saturating_add))
    }

    /// The arrangement for workers with these budgets: in the stages that are wanted, as far as there
    /// are workers for them, or else in the fewest that fit. Workers with less than it needs stay out.
    pub fn choose(
        &mut self,
        budgets: &[u64],
        wanted: Option<usize>,
    ) -> Result<Option<Arc<Arrangement>>> {
        let most = budgets.len().min(wanted.unwrap_or(MAX_STAGES));
        for stages in (if wanted.is_some() { most.max(1) } else { 1 })..=most {
            for aim in [Aim::Time, Aim::Memory] {
                let mut pipelines = budgets.len() / stages;
                loop {
                    let tried = self.arrange(Grid {
                        pipelines,
                        stages,
                        aim,
                    })?;
                    let able = budgets
                        .iter()
                        .filter(|&&budget| budget >= tried.worker_bytes())
                        .count();
                    if able >= tried.grid.pipelines * stages {
                        return Ok(Some(tried));
                    } else if tried.grid.pipelines == 1 {
                        break;
                    }
                    pipelines = (able / stages).max(1);
                }
            }
        }
        Ok(None)
    }

    /// Says why [`Self::choose`] found nothing, and whether more workers like the largest would help.
    pub fn shortfall(&mut self, budgets: &[u64], wanted: Option<usize>) -> Result<(String, bool)> {
        let (workers, budget) = (
            budgets.len().max(1),
            budgets.iter().copied().max().unwrap_or(0),
        );
        let stages = workers.min(wanted.unwrap_or(MAX_STAGES));
        let mut bytes = |pipelines, stages| {
            self.arrange(Grid {
                pipelines,
                stages,
                aim: Aim::Memory,
            })
            .map(|arrangement| arrangement.worker_bytes())
        };
        let needed = bytes(workers / stages, stages)?.min(bytes(1, stages)?);
        let plural = |count: usize| if count == 1 { "" } else { "s" };
        let facts = format!(
            "in {stages} stage{} on {workers} worker{}, the job needs about {} on the fullest, but a worker \
             has at most {}",
            plural(stages),
            plural(workers),
            show_bytes(needed),
            show_bytes(budget)
        );
        let doubling = (0..=MAX_STAGES.ilog2()).map(|power| 1 << power);
        let counts = wanted.map_or_else(|| doubling.collect(), |only| vec![only]);
        for pipelines in [1, usize::MAX] {
            for &stages in &counts {
                let tried = self.arrange(Grid {
                    pipelines,
                    stages,
                    aim: Aim::Memory,
                })?;
                if tried.worker_bytes() <= budget {
                    let enough = tried.grid.pipelines * stages;
                    return Ok((
                        format!("{facts}; {enough} such workers would hold it"),
                        true,
                    ));
                }
            }
        }
        let more_stages = if wanted.is_some() {
            "more stages, "
        } else {
            ""
        };
        Ok((
            format!("{facts}; use {more_stages}more memory, a smaller `batch` or a smaller model"),
            false,
        ))
    }
}
