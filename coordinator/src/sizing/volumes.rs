//! The sizes in a job that its processes' memory follows from.

use croton_graph::{
    Graph, Result,
    ops::{Op, Source},
};
use croton_job::{Job, Phase, Role};

/// Written rows are held in memory until they are committed, so this bounds a span and a commit.
pub const WRITTEN_BYTES: usize = 32 << 20;

#[derive(Clone, Copy, Debug, Default)]
pub struct Volumes {
    /// In all its graphs.
    pub nodes: u64,
    /// Arrays that are part of the job, as those of `init` and `load` are.
    pub constant_bytes: u64,
    /// Those of them that are starting values, which workers are not sent.
    pub starting_bytes: u64,
    /// The written rows that travel together.
    pub rows_bytes: u64,
    /// The accumulators' summaries of one batch.
    pub summary_bytes: u64,
    /// How many of those a pass keeps, until they can merge.
    pub open_summaries: u64,
}

pub fn sum(sizes: impl IntoIterator<Item = u64>) -> u64 {
    sizes.into_iter().fold(0, u64::saturating_add)
}

/// With those of its composites and loops.
fn nodes(graph: &Graph) -> u64 {
    sum(graph.nodes().iter().map(|node| match &node.op {
        Op::Composite(composite) => {
            1 + nodes(&composite.body) + composite.gradient.as_deref().map_or(0, nodes)
        }
        Op::Scan(scan) => 1 + nodes(&scan.body),
        _ => 1,
    }))
}

/// Graphs share an array, but each sends its own copy. A single number counts as part of its node.
fn constant_bytes(graph: &Graph) -> u64 {
    sum(graph.nodes().iter().map(|node| match &node.op {
        Op::Source(Source::Constant(array)) if array.count() > 1 => array.bytes().len() as u64,
        _ => 0,
    }))
}

/// Whether workers are better sent a copy of the job without its starting values.
pub fn has_starting_arrays(job: &Job) -> bool {
    job.variables
        .iter()
        .any(|variable| constant_bytes(&variable.initializer) > 0)
}

/// Columns that a library gave as arrays.
fn inline_bytes(job: &Job) -> u64 {
    let columns = job
        .datasets
        .iter()
        .flat_map(|dataset| dataset.columns.values());
    sum(columns.map(|column| column.inline_bytes() as u64))
}

/// The graphs that the coordinator evaluates between passes.
pub fn between_passes(job: &Job) -> impl Iterator<Item = &Graph> {
    let afters = job
        .phases
        .iter()
        .filter_map(|phase| Some(&phase.after.as_ref()?.graph));
    afters
        .chain(&job.stop)
        .chain(job.keep.iter().map(|keep| &keep.score))
}

impl Volumes {
    pub fn of(job: &Job) -> Result<Self> {
        let initializers = || job.variables.iter().map(|variable| &variable.initializer);
        let phases = || job.phases.iter().map(|phase| &phase.graph);
        let graphs = || initializers().chain(phases()).chain(between_passes(job));
        let mut volumes = Self {
            nodes: sum(graphs().map(nodes)),
            constant_bytes: sum(graphs().map(constant_bytes).chain([inline_bytes(job)])),
            starting_bytes: sum(initializers().map(constant_bytes)),
            ..Self::default()
        };
        job.phases
            .iter()
            .try_for_each(|phase| volumes.add_outputs(job, phase))?;
        Ok(volumes)
    }

    fn add_outputs(&mut self, job: &Job, phase: &Phase) -> Result<()> {
        let batch = job.positions(phase, 0..1).len();
        let bytes_in = |is_wanted: fn(&Role) -> bool| -> Result<u64> {
            let outputs = phase.roles.iter().zip(phase.graph.outputs());
            let sizes = outputs
                .filter(|output| is_wanted(output.0))
                .map(|(_, &output)| {
                    let ty = phase.graph.ty(output);
                    let count = ty.count().bind(&|_| Some(batch.into())).fixed()?;
                    Ok(count.saturating_mul(ty.dtype.size()) as u64)
                });
            sizes.collect::<Result<Vec<_>>>().map(sum)
        };
        let written = bytes_in(|role| matches!(role, Role::Write(_)))?;
        let in_a_span = written
            .saturating_mul(phase.batches as u64)
            .min(WRITTEN_BYTES as u64);
        self.rows_bytes = self.rows_bytes.max(in_a_span).max(written);
        let summary = bytes_in(|role| matches!(role, Role::Summary(_)))?;
        if summary > self.summary_bytes {
            self.summary_bytes = summary;
            self.open_summaries = u64::from(phase.batches.max(1).ilog2()) + 1;
        }
        Ok(())
    }
}
