//! One worker's share of a plan, as an ordinary graph with sends and receives.
//!
//! Every worker walks the plan in the same order, and a send never waits, so none can deadlock.

use std::{collections::HashMap, ops::Range};

use super::{
    Plan, Seat,
    demand::{Audience, is_large},
    pieces_of,
    writer::Writer,
};
use crate::{
    Graph, Result, Symbol, Value, ensure,
    job::Role,
    ops::{Op, Pieces, Placed, Source},
};

/// What one worker does for one batch.
#[derive(Clone, Debug)]
pub struct Share {
    /// Its column inputs hold only `rows`, and its variable inputs only [`Plan::holdings`].
    pub graph: Graph,
    /// What each output is for. Only the first worker has outputs other than updates.
    pub roles: Vec<Role>,
    /// Each update, as an index into the outputs, with the index of the input that it replaces.
    pub in_place: Vec<(usize, usize)>,
    /// The rows of the batch that this worker reads.
    pub rows: Range<usize>,
}

impl Share {
    /// The bytes that this worker sends in a step.
    pub fn bytes_sent(&self) -> Result<usize> {
        let sent = self.graph.nodes().iter().map(|node| match &node.op {
            Op::Placed(Placed::Send { to, .. }) => {
                Ok(self.graph.ty(node.inputs[0]).bytes()? * to.len())
            }
            _ => Ok(0),
        });
        sent.sum()
    }
}

impl Plan {
    /// One worker's share of a batch of `rows`.
    pub fn share(&self, rows: usize, seat: Seat) -> Result<Share> {
        ensure!(
            rows > 0 && seat.rank < seat.workers,
            Value,
            "{seat:?} has no share of {rows} rows"
        );
        let bound = self.graph.bind(&|symbol| (*symbol == Symbol::Batch).then(|| rows.into()))?;
        let writer = Writer::new(self, &bound, seat, rows);
        let rows = writer.rows_of(seat.rank);
        let (mut graph, roles) = writer.write(self.rounds(seat))?;
        let in_place = self.pair_updates(&mut graph, &roles)?;
        Ok(Share { graph, roles, in_place, rows })
    }

    /// Finds the input that each update replaces, and adds it where nothing reads the old value.
    fn pair_updates(&self, graph: &mut Graph, roles: &[Role]) -> Result<Vec<(usize, usize)>> {
        let declared: HashMap<_, _> = self.variables.iter().copied().collect();
        let mut positions: HashMap<_, _> =
            graph.inputs().map(|(input, _)| input.clone()).zip(0..).collect();
        let mut pairs = Vec::new();
        for (output, role) in roles.iter().enumerate() {
            let Role::Update(variable) = role else { continue };
            let Some(input) = self.graph.nodes()[declared[variable].node].op.as_input() else {
                continue;
            };
            if !positions.contains_key(input) {
                let ty = graph.ty(graph.outputs()[output]).clone();
                graph.push(Source::Input(input.clone(), ty).into(), Vec::new(), None)?;
                positions.insert(input.clone(), positions.len());
            }
            pairs.push((output, positions[input]));
        }
        Ok(pairs)
    }

    /// Groups nodes by how many exchanges they wait for, so that all the work that can be done
    /// comes before a receive.
    fn rounds(&self, seat: Seat) -> Vec<Vec<usize>> {
        let nodes = self.graph.nodes();
        let mut round_of: Vec<usize> = Vec::with_capacity(nodes.len());
        for (node, cut) in nodes.iter().zip(&self.cuts) {
            let ready = node.inputs.iter().enumerate().map(|(position, &input)| {
                let wanted = cut.as_ref().and_then(|cut| cut.inputs[position]).map(Pieces::Along);
                let travels =
                    pieces_of(&self.cuts, input).is_some_and(|pieces| Some(pieces) != wanted);
                round_of[input.node] + usize::from(travels && seat.workers > 1)
            });
            round_of.push(ready.max().unwrap_or(0));
        }
        let last = round_of.iter().copied().max().unwrap_or(0) + 1;
        let mut rounds = vec![Vec::new(); last + 1];
        for (node, round) in round_of.into_iter().enumerate() {
            // Sliced work stays together at the end, where it fuses into one pass.
            rounds[if self.demand.is_sliced(node) && seat.workers > 1 { last } else { round }]
                .push(node);
        }
        rounds
    }

    /// Whether the partials of a value are combined slice by slice, each by its own worker.
    pub(super) fn scatters(&self, value: Value) -> bool {
        self.demand.needs_slices(value)
            || is_large(&self.graph, value) && self.demand.audience(value) == Audience::Everyone
    }
}
