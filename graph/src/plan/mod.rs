//! How a phase's graph is cut by batch shard, and shared out among workers.
//!
//! A [`Plan`] decides the bits, and knows nothing of workers. [`Plan::share`] turns it into the
//! graph of one worker, and decides only the speed.

mod demand;
mod share;
mod simplify;
mod writer;

use std::{collections::HashMap, ops::Range};

pub use share::Share;
pub use simplify::simplify;

use self::demand::Demand;
use crate::{
    Graph, Node, Result, Value, ensure, error,
    job::{Job, Phase, Role},
    limits::MAX_SHARDS,
    ops::{Cut, Input, Pieces, Source},
};

/// Tensors with fewer elements are not worth a second exchange, so every worker computes them whole.
const SMALLEST_SLICED: usize = 8192;
/// Slices start on a multiple of this many elements, which keeps them on separate cache lines.
const SLICE_ALIGNMENT: usize = 64;

/// One worker's place among those that share each batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Seat {
    pub rank: usize,
    pub workers: usize,
}

impl Seat {
    pub const ALONE: Self = Self { rank: 0, workers: 1 };

    fn of(self, rank: usize) -> Self {
        Self { rank, ..self }
    }

    /// This worker's consecutive run of `count` things.
    pub fn run_of(self, count: usize) -> Range<usize> {
        let start =
            |rank: usize| (rank as u128 * count as u128).div_ceil(self.workers as u128) as usize;
        start(self.rank)..start(self.rank + 1)
    }

    /// The elements of a tensor that this worker answers for: it combines them, updates them and
    /// sends them to be committed.
    pub fn slice_of(self, count: usize) -> Range<usize> {
        if count < SMALLEST_SLICED {
            return if self.rank == 0 { 0..count } else { count..count };
        }
        let blocks = self.run_of(count.div_ceil(SLICE_ALIGNMENT));
        count.min(blocks.start * SLICE_ALIGNMENT)..count.min(blocks.end * SLICE_ALIGNMENT)
    }
}

/// A phase's graph, with the row axis followed through it.
///
/// A node with no [`Cut`] is replicated. One with a cut runs on each shard, and leaves its output
/// split along an axis, or partial. A partial is combined at once, in the fixed tree over the shard
/// index. A split value is gathered wherever it is needed whole, or along another axis.
#[derive(Clone, Debug)]
pub struct Plan {
    graph: Graph,
    roles: Vec<Role>,
    cuts: Vec<Option<Cut>>,
    shard_rows: usize,
    /// The input node of each variable that the phase reads or sets, by the variable's index.
    variables: Vec<(usize, Value)>,
    demand: Demand,
    products_apart: bool,
}

impl Plan {
    pub fn new(job: &Job, phase: &Phase) -> Result<Self> {
        let Phase { name, batch, shards, roles, .. } = phase;
        let sound = *batch > 0
            && (1..=MAX_SHARDS).contains(shards)
            && roles.len() == phase.graph.outputs().len();
        ensure!(
            sound,
            Value,
            "phase `{name}` needs a batch, 1 to {MAX_SHARDS} shards, and a role for each output"
        );

        let mut graph = simplify(&phase.graph)?;
        let variables = declare_variables(&mut graph, job, roles)?;
        let mut cuts = Vec::with_capacity(graph.nodes().len());
        for node in graph.nodes() {
            cuts.push(choose_cut(&graph, node, &cuts));
        }
        let demand = Demand::of(&graph, &cuts, roles, &variables);
        Ok(Self {
            graph,
            roles: roles.clone(),
            cuts,
            shard_rows: batch.div_ceil(*shards),
            variables,
            demand,
            products_apart: false,
        })
    }

    /// Has each shard's products and convolutions made on their own. A GPU needs that: the order of
    /// its sums follows from their shapes, which must not depend on how many shards a worker holds.
    pub fn with_products_apart(self, products_apart: bool) -> Self {
        Self { products_apart, ..self }
    }

    /// Rows in every shard but the last.
    pub fn shard_rows(&self) -> usize {
        self.shard_rows
    }

    /// How many values are combined from partials, and how many are gathered, in each step.
    pub fn exchanges(&self) -> (usize, usize) {
        let outputs = self.cuts.iter().flatten().flat_map(|cut| &cut.outputs);
        (
            outputs.filter(|pieces| matches!(pieces, Pieces::Partial(_))).count(),
            self.demand.gathers(),
        )
    }

    /// Each variable that the phase reads or sets, with the elements of it that a worker holds.
    pub fn holdings(&self, seat: Seat) -> Result<Vec<(usize, Range<usize>)>> {
        let holding = |&(variable, input): &(usize, Value)| {
            let count = self.graph.ty(input).count().fixed()?;
            Ok((
                variable,
                if self.demand.is_sliced(input.node) { seat.slice_of(count) } else { 0..count },
            ))
        };
        self.variables.iter().map(holding).collect()
    }
}

/// Finds the variables' input nodes, and adds one for a variable that is set without being read.
fn declare_variables(graph: &mut Graph, job: &Job, roles: &[Role]) -> Result<Vec<(usize, Value)>> {
    let indices: HashMap<_, _> =
        job.variables.iter().enumerate().map(|(i, v)| (v.name.as_str(), i)).collect();
    let mut inputs = std::collections::BTreeMap::new();
    for (index, node) in graph.nodes().iter().enumerate() {
        if let Some(input @ Input::Variable(name)) = node.op.as_input() {
            let variable =
                indices.get(&**name).filter(|&&v| *job.variables[v].ty() == node.types[0]);
            let variable = variable
                .ok_or_else(|| error!(Value, "{input} is not declared as {}", node.types[0]))?;
            inputs.insert(*variable, Value { node: index, output: 0 });
        }
    }
    for (role, output) in roles.iter().zip(graph.outputs().to_vec()) {
        let Role::Update(index) = *role else { continue };
        let variable = job
            .variables
            .get(index)
            .ok_or_else(|| error!(Value, "there is no variable {index}"))?;
        let (name, ty, new) = (variable.name.as_str(), variable.ty(), graph.ty(output));
        ensure!(new == ty, Shape, "the update of `{name}` must be {ty}, but is {new}");
        if let std::collections::btree_map::Entry::Vacant(entry) = inputs.entry(index) {
            let input = Source::Input(Input::Variable(name.into()), ty.clone());
            entry.insert(graph.push(input.into(), Vec::new(), None)?[0]);
        }
    }
    Ok(inputs.into_iter().collect())
}

fn pieces_of(cuts: &[Option<Cut>], value: Value) -> Option<Pieces> {
    cuts[value.node].as_ref().map(|cut| cut.outputs[value.output])
}

/// Takes the cut that keeps the most inputs as they are already split.
fn choose_cut(graph: &Graph, node: &Node, earlier: &[Option<Cut>]) -> Option<Cut> {
    let is_split = |&input: &Value| matches!(pieces_of(earlier, input), Some(Pieces::Along(_)));
    let mut options = node.op.cuts(&graph.input_types(node), &node.types).into_iter();
    if !node.inputs.iter().any(is_split) {
        return options.find(|cut| cut.inputs.iter().all(Option::is_none));
    }
    let kept = |cut: &Cut| {
        let pairs = cut.inputs.iter().zip(&node.inputs);
        pairs
            .filter(|(axis, input)| {
                axis.is_some() && pieces_of(earlier, **input) == axis.map(Pieces::Along)
            })
            .count()
    };
    options.filter(|cut| kept(cut) > 0).min_by_key(|cut| std::cmp::Reverse(kept(cut)))
}
