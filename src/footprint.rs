//! What a job will need of this machine, worked out without running it.

use croton_device::{InPlace, Linker};
use croton_graph::{
    Result, ensure,
    job::{Job, Phase},
    plan::{Plan, Seat},
    reference,
};

use crate::launch::Layout;

/// The coordinator holds the variables, the next span's as they arrive, and those being written.
const COPIES_AT_THE_COORDINATOR: u64 = 3;

pub struct PhaseFootprint {
    /// The workers that share each batch.
    pub gang: usize,
    pub shard_rows: usize,
    pub combines: usize,
    pub gathers: usize,
    /// Of the first worker, which has the largest share.
    pub worker_bytes: u64,
    /// Between all workers, in one step.
    pub bytes_moved: u64,
    /// Ops that have no fast kernel.
    pub portable_ops: Vec<String>,
}

pub struct Footprint {
    pub phases: Vec<PhaseFootprint>,
    pub coordinator_bytes: u64,
    /// Of the coordinator and all workers together.
    pub total_bytes: u64,
    on_gpus: bool,
}

impl Footprint {
    pub fn of(job: &Job, layout: &Layout) -> Result<Self> {
        let (workers, on_gpus) = (layout.workers, !layout.devices[0].is_cpu());
        job.validate()?;
        let phase = |phase: &Phase| {
            phase_footprint(job, phase, layout)
                .map_err(|error| error.within(format_args!("phase `{}`", phase.name)))
        };
        let phases = job.phases.iter().map(phase).collect::<Result<Vec<_>>>()?;

        let variables = job
            .variables
            .iter()
            .map(|variable| Ok(variable.ty().bytes()? as u64))
            .sum::<Result<u64>>()?;
        let graphs = (job.variables.iter().map(|variable| &variable.initializer))
            .chain(job.phases.iter().filter_map(|phase| Some(&phase.after.as_ref()?.graph)))
            .chain(job.stop.iter().chain(job.keep.iter().map(|keep| &keep.score)));
        let working =
            graphs.map(reference::peak_bytes).collect::<Result<Vec<_>>>()?.into_iter().max();
        let coordinator_bytes = variables
            .saturating_mul(COPIES_AT_THE_COORDINATOR)
            .saturating_add(working.unwrap_or(0));

        let all_workers = phases.iter().zip(&job.phases).map(|(own, phase)| {
            let busy = if phase.is_lockstep() { own.gang } else { workers.min(phase.batches) };
            own.worker_bytes.saturating_mul(busy as u64)
        });
        let total_bytes = coordinator_bytes.saturating_add(all_workers.max().unwrap_or(0));
        Ok(Self { phases, coordinator_bytes, total_bytes, on_gpus })
    }

    /// Refuses a job that would meet the out-of-memory killer, or not fit a worker's share of a GPU.
    pub fn check_fits(&self, gpu_bytes: Option<u64>) -> Result<()> {
        let memory = croton_device::host_memory_bytes();
        let worker = self.phases.iter().map(|phase| phase.worker_bytes).max().unwrap_or(0);
        if let Some(gpu_bytes) = gpu_bytes.filter(|&bytes| worker > bytes) {
            let [needed, there] = [worker, gpu_bytes].map(show_bytes);
            return Err(croton_graph::error!(
                Limit,
                "each worker needs about {needed} of GPU memory, but has {there}; use a smaller `batch` or \
                 a smaller model"
            ));
        }
        ensure!(
            if self.on_gpus { self.coordinator_bytes } else { self.total_bytes } <= memory,
            Limit,
            "the job needs about {} of memory ({} for each worker, {} for the coordinator), but this machine \
             has {}; use a smaller `batch`, a smaller model or fewer workers",
            show_bytes(self.total_bytes),
            show_bytes(worker),
            show_bytes(self.coordinator_bytes),
            show_bytes(memory)
        );
        Ok(())
    }
}

fn phase_footprint(job: &Job, phase: &Phase, layout: &Layout) -> Result<PhaseFootprint> {
    let (workers, linker, device) = (layout.workers, layout.linker, layout.devices[0]);
    let plan = Plan::new(job, phase)?.with_products_apart(!device.is_cpu());
    let gang = if phase.is_lockstep() { workers.min(phase.filled_shards()) } else { 1 };
    let seat = |rank| Seat { rank, workers: gang };
    let rows_in = |batch: usize| job.positions(phase, batch..batch + 1).len();
    // A short last batch can break a rule that a full one keeps, such as an index into its rows.
    plan.share(rows_in(phase.batches - 1), seat(0))?;
    let share = plan.share(rows_in(0), seat(0))?;
    let others = (1..gang)
        .map(|rank| plan.share(rows_in(0), seat(rank))?.bytes_sent())
        .sum::<Result<usize>>()?;

    let in_place: Vec<_> =
        share.in_place.iter().map(|&(output, input)| InPlace { output, input }).collect();
    let estimate = croton_device::estimate_on(device.kind, &share.graph, &in_place)?;
    if let (Linker::Fast, Some(op)) = (linker, estimate.portable_ops.first()) {
        return Err(croton_graph::error!(
            Unsupported,
            "{op} has no fast kernel; use `--linker auto`"
        ));
    }
    let unfused = matches!(linker, Linker::Reference | Linker::Check);
    let working = if unfused { reference::peak_bytes(&share.graph)? } else { 0 }
        .saturating_add(estimate.scratch_bytes);
    let inputs = share.graph.inputs().map(|(_, ty)| ty.bytes()).sum::<Result<usize>>()?;
    let outputs = share
        .graph
        .outputs()
        .iter()
        .map(|&output| share.graph.ty(output).bytes())
        .sum::<Result<usize>>()?;
    let (sent, (combines, gathers)) = (share.bytes_sent()?, plan.exchanges());
    Ok(PhaseFootprint {
        gang,
        shard_rows: plan.shard_rows(),
        combines,
        gathers,
        // Outputs are copied for the coordinator, and what is sent is also received.
        worker_bytes: working.saturating_add((inputs + outputs + 2 * sent) as u64),
        bytes_moved: (sent + others) as u64,
        portable_ops: estimate.portable_ops,
    })
}

pub fn show_bytes(bytes: u64) -> String {
    indicatif::DecimalBytes(bytes).to_string()
}
