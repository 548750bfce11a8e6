//! `croton check`.

use croton_coordinator::core::Settings;
use croton_graph::{
    Len, TensorType,
    job::{Compiled, Phase},
    registry::Registry,
};
use serde_json::{Map, Value, json};

use super::{
    Ended, Failure,
    options::{JobOptions, LayoutOptions},
    print, report,
};
use crate::footprint::{Footprint, PhaseFootprint, show_bytes};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    job: JobOptions,
    #[command(flatten)]
    layout: LayoutOptions,
}

pub fn run(args: &Args, registry: &Registry, as_json: bool) -> Ended {
    let layout = args.layout.with(Settings::default());
    let (mut compiled, _) = args.job.compile(registry).map_err(Failure::Refused)?;
    if !layout.devices[0].is_cpu() {
        // A job can be checked on a machine that lacks its GPU.
        compiled.job.move_to_gpu(String::new());
    }
    let footprint = Footprint::of(&compiled.job, &layout).map_err(Failure::Refused)?;
    if as_json {
        footprint.check_fits(None).map_err(Failure::Refused)?;
        return report(to_json(&compiled, &footprint));
    }
    let job = &compiled.job;
    print_table("values", compiled.values.iter().map(|(name, ty)| (name, ty)));
    let model = job.variables.iter().filter(|variable| !variable.is_optimizer_state);
    print_table("variables", model.map(|variable| (&variable.name, variable.ty())));
    for (phase, own) in job.phases.iter().zip(&footprint.phases) {
        let dataset = &job.datasets[phase.dataset];
        print(format_args!("phase {}", phase.name));
        print(format_args!(
            "  data       {}: {} rows, {} batches of {}",
            dataset.name, dataset.rows, phase.batches, phase.batch
        ));
        describe_placement(phase, own, layout.workers)
            .iter()
            .for_each(|line| print(format_args!("  {line}")));
    }
    print(format_args!(
        "memory: about {} in all, {} of it at the coordinator",
        show_bytes(footprint.total_bytes),
        show_bytes(footprint.coordinator_bytes)
    ));
    footprint.check_fits(None).map_err(Failure::Refused)
}

fn print_table<'a>(title: &str, rows: impl Iterator<Item = (&'a String, &'a TensorType)> + Clone) {
    if let Some(width) = rows.clone().map(|(name, _)| name.chars().count()).max() {
        print(title);
        rows.for_each(|(name, ty)| print(format_args!("  {name:width$}  {ty}")));
    }
}

fn describe_placement(phase: &Phase, own: &PhaseFootprint, workers: usize) -> Vec<String> {
    let PhaseFootprint { gang, shard_rows, combines, gathers, .. } = own;
    let mut lines = vec!["placement  whole batches, to whichever worker is free".to_owned()];
    if phase.is_lockstep() {
        let idle =
            if *gang < workers { "; raise `shards` or `batch` to use the others" } else { "" };
        lines = vec![
            format!(
                "shards     {} of {shard_rows} rows, with {combines} combines and {gathers} gathers",
                phase.filled_shards()
            ),
            format!("placement  {gang} of {workers} workers share each batch{idle}"),
            format!("moves      {} a step", show_bytes(own.bytes_moved)),
        ];
    }
    lines.push(format!("memory     about {} a worker", show_bytes(own.worker_bytes)));
    if !own.portable_ops.is_empty() {
        lines.push(format!("slow ops   {} (no fast kernel)", own.portable_ops.join(", ")));
    }
    lines
}

fn to_json(Compiled { job, values, .. }: &Compiled, footprint: &Footprint) -> Value {
    let length = |len: &Len| len.as_constant().map_or_else(|| len.to_string().into(), Value::from);
    let typed = |name: &String, ty: &TensorType| {
        (
            name.clone(),
            json!({"dtype": ty.dtype.name(), "shape": ty.shape.iter().map(length).collect::<Vec<_>>()}),
        )
    };
    let phase = |(phase, own): (&Phase, &PhaseFootprint)| {
        let facts = json!({
            "rows": job.datasets[phase.dataset].rows,
            "batch": phase.batch,
            "batches": phase.batches,
            "shards": phase.filled_shards(),
            "workers_per_batch": own.gang,
            "bytes_per_step": own.bytes_moved,
            "worker_bytes": own.worker_bytes,
            "portable_ops": own.portable_ops,
        });
        (phase.name.clone(), facts)
    };
    let model = job.variables.iter().filter(|variable| !variable.is_optimizer_state);
    json!({
        "status": "valid",
        "values": values.iter().map(|(name, ty)| typed(name, ty)).collect::<Map<_, _>>(),
        "variables": model.map(|variable| typed(&variable.name, variable.ty())).collect::<Map<_, _>>(),
        "phases": job.phases.iter().zip(&footprint.phases).map(phase).collect::<Map<_, _>>(),
        "coordinator_bytes": footprint.coordinator_bytes,
        "total_bytes": footprint.total_bytes,
    })
}
