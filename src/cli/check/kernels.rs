//! `croton check --kernels`: what a GPU would launch in a step.

use std::collections::BTreeMap;

use croton_device::{DeviceKind, InPlace, ListedKernel, list_kernels};
use croton_graph::Result;
use croton_job::Job;
use croton_launch::{Footprint, show_bytes};
use serde_json::{Map, Value, json};

use super::super::{print, print_aligned};

/// Each phase's name, with the kernels of its first worker on a whole batch.
pub struct Listing(Vec<(String, Vec<ListedKernel>)>);

impl Listing {
    pub fn of(job: &Job, footprint: &mut Footprint, kind: DeviceKind) -> Result<Self> {
        let of_phase = |(index, phase): (usize, &croton_job::Phase)| {
            let (plan, first) = footprint.plan(index)?;
            let share = plan.share(job.positions(phase, 0..1).len(), first)?;
            let in_place =
                (share.in_place.iter()).map(|&(output, input)| InPlace { output, input });
            let kernels = list_kernels(kind, &share.graph, &Vec::from_iter(in_place))?;
            Ok((phase.name.clone(), kernels))
        };
        let phases = job.phases.iter().enumerate().map(of_phase);
        phases.collect::<Result<_>>().map(Self)
    }

    pub fn print(&self) {
        let gflop = |flops: u64| match flops {
            0 => String::new(),
            _ => format!("{:.2}", flops as f64 / 1e9),
        };
        for (phase, kernels) in &self.0 {
            let costs = || kernels.iter().map(|kernel| &kernel.cost);
            print(format_args!(
                "phase {phase}: {} launches of {} kernels, over {}",
                kernels.len(),
                sources(kernels).len(),
                show_bytes(costs().map(|cost| cost.bytes).sum())
            ));
            let mut rows = vec![
                ["", "bytes", "GFLOP", "grid", "kernel"]
                    .map(String::from)
                    .into(),
            ];
            rows.extend(kernels.iter().map(|kernel| {
                vec![
                    String::new(),
                    show_bytes(kernel.cost.bytes),
                    gflop(kernel.cost.flops),
                    format!("{} x {}", kernel.blocks, kernel.threads),
                    kernel.cost.title.clone(),
                ]
            }));
            print_aligned(&rows);
        }
    }

    pub fn to_json(&self) -> Value {
        let launch = |kernel: &ListedKernel| {
            json!({
                "name": kernel.name,
                "title": kernel.cost.title,
                "bytes": kernel.cost.bytes,
                "flops": kernel.cost.flops,
                "blocks": kernel.blocks,
                "threads": kernel.threads,
            })
        };
        let phases = self.0.iter().map(|(phase, kernels)| {
            let launches = Vec::from_iter(kernels.iter().map(launch));
            let facts = json!({"launches": launches, "sources": sources(kernels)});
            (phase.clone(), facts)
        });
        json!({"status": "valid", "phases": Map::from_iter(phases)})
    }
}

/// By the kernel's name.
fn sources(kernels: &[ListedKernel]) -> BTreeMap<&str, &str> {
    (kernels
        .iter()
        .map(|kernel| (&*kernel.name, &*kernel.source)))
    .collect()
}
