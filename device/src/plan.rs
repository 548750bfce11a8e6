//! A graph as a list of steps over buffers, for any device.

use std::collections::BTreeSet;

use croton_graph::{
    Array, Graph, Node, Result, ensure, error,
    ops::{Channel, Indexing},
};

use crate::{DeviceKind, kernel::Kernel, layout, lower, view::View};

/// An output that ends up in the buffer of an input of the same size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct InPlace {
    /// An index into [`Graph::outputs`].
    pub output: usize,
    /// An index into [`Graph::inputs`].
    pub input: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Estimate {
    /// Memory for intermediate tensors and constants, beyond the inputs' buffers.
    pub scratch_bytes: u64,
    /// The ops that have no fast kernel, in alphabetical order.
    pub portable_ops: Vec<String>,
}

/// What a plan needs to know of its device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Cpu,
    Gpu,
    /// The vendor's library makes the products of floats.
    GpuWithLibrary,
    /// It also has NVIDIA's instructions for bfloat16 matrices.
    GpuWithTensorCores,
}

impl Target {
    pub fn of(kind: DeviceKind) -> Self {
        match kind {
            DeviceKind::Cpu => Self::Cpu,
            DeviceKind::Cuda => Self::GpuWithTensorCores,
            DeviceKind::OpenCl => Self::Gpu,
        }
    }

    pub fn is_gpu(self) -> bool {
        self != Self::Cpu
    }

    pub fn has_library(self) -> bool {
        matches!(self, Self::GpuWithLibrary | Self::GpuWithTensorCores)
    }
}

/// Plans a graph for the CPU, without allocating its tensors.
pub fn estimate(graph: &Graph, in_place: &[InPlace]) -> Result<Estimate> {
    estimate_on(DeviceKind::Cpu, graph, in_place)
}

/// As [`estimate`], for any kind of device. This machine need not have one.
pub fn estimate_on(kind: DeviceKind, graph: &Graph, in_place: &[InPlace]) -> Result<Estimate> {
    let plan = Plan::new(graph, in_place, Target::of(kind))?;
    let scratch_bytes = (plan.scratch_bytes as u64).saturating_add(plan.constant_bytes as u64);
    let names: BTreeSet<_> = plan.portable_nodes().map(|node| node.op.name()).collect();
    Ok(Estimate { scratch_bytes, portable_ops: names.into_iter().map(String::from).collect() })
}

/// All but a kernel work on dense views.
#[derive(Debug)]
pub enum Action {
    /// With the node to blame, if the kernel can fail.
    Launch(Kernel, Option<Box<Node>>),
    Send {
        channel: Channel,
        to: Vec<usize>,
    },
    Receive {
        channel: Channel,
        from: usize,
    },
    /// Runs on the host: the reference rule, or a custom op's fast form.
    Portable(Box<Node>),
    /// Hands the next output to the caller.
    Return,
    /// Starts to copy bytes to the host. The steps after it find their views among those.
    Fetch,
    /// Fails if one of the indices that a kernel singled out is out of range.
    Verify {
        indexing: Indexing,
        choices: usize,
        node: Box<Node>,
    },
}

#[derive(Debug)]
pub struct Step {
    pub action: Action,
    pub reads: Vec<View>,
    pub writes: Vec<View>,
}

/// Its buffers are the graph's inputs, then the scratch buffer, then the constants' buffer.
#[derive(Debug)]
pub struct Plan {
    pub steps: Vec<Step>,
    pub scratch_bytes: usize,
    /// Each constant, with its offset.
    pub constants: Vec<(usize, Array)>,
    pub constant_bytes: usize,
}

impl Plan {
    pub fn new(graph: &Graph, in_place: &[InPlace], target: Target) -> Result<Self> {
        let targets = targets(graph, in_place)?;
        layout::arrange(lower::lower(graph, &targets, target)?, target)
    }

    pub fn portable_nodes(&self) -> impl Iterator<Item = &Node> {
        self.steps.iter().filter_map(|step| match &step.action {
            Action::Portable(node) if node.op.as_native().is_none() => Some(&**node),
            _ => None,
        })
    }
}

/// For each output, the input that it overwrites, if any.
pub fn targets(graph: &Graph, in_place: &[InPlace]) -> Result<Vec<Option<usize>>> {
    let inputs: Vec<_> = graph.inputs().collect();
    let mut targets = vec![None; graph.outputs().len()];
    let mut overwritten = vec![false; inputs.len()];
    for &InPlace { output, input } in in_place {
        let missing = || error!(Value, "the graph lacks output {output} or input {input}");
        let new = graph.ty(*graph.outputs().get(output).ok_or_else(missing)?);
        let (name, old) = inputs.get(input).ok_or_else(missing)?;
        ensure!(new.bytes()? == old.bytes()?, Shape, "{name} is {old}, and cannot hold {new}");
        ensure!(targets[output].is_none(), Value, "output {output} overwrites two inputs");
        ensure!(!overwritten[input], Value, "two outputs overwrite {name}");
        (targets[output], overwritten[input]) = (Some(input), true);
    }
    Ok(targets)
}
