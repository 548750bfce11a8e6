//! The kernels that a GPU would run for a graph, as text. This machine need not have one.

use croton_compiler::{Action, InPlace, compile};
use croton_graph::{Graph, Result};

use super::{
    profile::KernelCost,
    render::{Dialect, render},
};
use crate::device::Launch;

#[derive(Clone, Debug)]
pub struct ListedKernel {
    pub name: String,
    pub cost: KernelCost,
    pub blocks: usize,
    pub threads: usize,
    /// All that the GPU's compiler is given.
    pub source: String,
}

/// In the order of their launches.
pub fn list(
    graph: &Graph,
    in_place: &[InPlace],
    target: &croton_compiler::Target,
    dialect: Dialect,
) -> Result<Vec<ListedKernel>> {
    let mut listed = Vec::new();
    for step in compile(graph, in_place, target)?.steps {
        let Action::Launch(kernel, blame) = step.action else {
            continue;
        };
        let launch = Launch {
            kernel,
            reads: step.reads,
            writes: step.writes,
            blame,
        };
        let rendered = render(&launch, dialect)?;
        listed.push(ListedKernel {
            cost: KernelCost::of(&launch, &rendered.name),
            blocks: rendered.blocks,
            threads: rendered.threads,
            source: [dialect.prelude(), &rendered.text].concat(),
            name: rendered.name,
        });
    }
    Ok(listed)
}
