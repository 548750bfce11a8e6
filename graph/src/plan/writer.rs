//! Turns each of a plan's nodes into what one worker computes, sends and receives for it.

use std::{collections::HashMap, ops::Range, sync::Arc};

use super::{Plan, Seat, demand::Audience, pieces_of};
use crate::{
    Graph, Len, Origin, Result, TensorType, Value, error,
    job::Role,
    ops::{
        Channel, Cut, Elementwise, Movement, Op, Part, PerShard, Pieces, Placed, ReduceOp, Source,
    },
    tree,
};

/// The forms in which this worker has one of the plan's values.
#[derive(Clone, Default)]
struct Forms {
    whole: Option<Value>,
    /// This worker's rows of a split value.
    rows: Option<Value>,
    /// This worker's slice of the flattened value.
    slice: Option<Value>,
    /// One partial for each subtree of this worker's shards.
    partials: Vec<Value>,
}

pub(super) struct Writer<'a> {
    plan: &'a Plan,
    /// The plan's graph, for this many rows.
    bound: &'a Graph,
    seat: Seat,
    rows: usize,
    /// The shards that are not empty.
    shards: usize,
    graph: Graph,
    origin: Option<Arc<Origin>>,
    forms: HashMap<Value, Forms>,
    /// Values whose partials went out in slices in this round, and that someone needs whole.
    scattered: Vec<Value>,
}

impl<'a> Writer<'a> {
    pub(super) fn new(plan: &'a Plan, bound: &'a Graph, seat: Seat, rows: usize) -> Self {
        let (shards, graph) = (rows.div_ceil(plan.shard_rows), Graph::default());
        Self {
            plan,
            bound,
            seat,
            rows,
            shards,
            graph,
            origin: None,
            forms: HashMap::new(),
            scattered: Vec::new(),
        }
    }

    /// Writes the plan's nodes round by round, and gives the graph with the roles of its outputs.
    pub(super) fn write(mut self, rounds: Vec<Vec<usize>>) -> Result<(Graph, Vec<Role>)> {
        for round in rounds {
            round.into_iter().try_for_each(|node| self.write_node(node))?;
            self.share_combined_slices()?;
        }
        let (roles, outputs) = self.outputs()?.into_iter().unzip();
        Ok((self.graph.with_outputs(outputs)?.pruned(), roles))
    }

    fn push(&mut self, op: impl Into<Op>, inputs: &[Value]) -> Result<Vec<Value>> {
        self.graph.push(op.into(), inputs.to_vec(), self.origin.clone())
    }

    fn one(&mut self, op: impl Into<Op>, inputs: &[Value]) -> Result<Value> {
        Ok(self.push(op, inputs)?[0])
    }

    fn forms(&mut self, value: Value) -> &mut Forms {
        self.forms.entry(value).or_default()
    }

    fn is_alone(&self) -> bool {
        self.seat.workers == 1
    }

    fn rows_in(&self, shards: Range<usize>) -> Range<usize> {
        let first_row = |shard: usize| self.rows.min(shard * self.plan.shard_rows);
        first_row(shards.start)..first_row(shards.end)
    }

    pub(super) fn rows_of(&self, rank: usize) -> Range<usize> {
        self.rows_in(self.seat.of(rank).run_of(self.shards))
    }

    fn subtrees_of(&self, rank: usize) -> Vec<Range<usize>> {
        tree::cover(self.seat.of(rank).run_of(self.shards), self.shards)
    }

    fn elements_of(&self, value: Value, rank: usize) -> Result<Range<usize>> {
        Ok(self.seat.of(rank).slice_of(self.bound.ty(value).count().fixed()?))
    }

    /// Where some rows lie along an axis of one of the plan's values.
    fn part(&self, value: Value, axis: usize, rows: Range<usize>) -> Result<Part> {
        let per_row = self.bound.ty(value).shape[axis].fixed()? / self.rows;
        Ok(Part { axis, range: rows.start * per_row..rows.end * per_row })
    }

    fn take(&mut self, from: Value, Part { axis, range }: Part) -> Result<Value> {
        if self.graph.ty(from).shape[axis] == range.len().into() {
            return Ok(from);
        }
        self.one(Movement::part(axis, range), &[from])
    }

    fn take_elements(&mut self, from: Value, range: Range<usize>) -> Result<Value> {
        let flat = self.one(Movement::Reshape(vec![self.graph.ty(from).count()]), &[from])?;
        self.take(flat, Part { axis: 0, range })
    }

    fn join(&mut self, parts: &[Value], axis: usize) -> Result<Value> {
        if let [only] = parts { Ok(*only) } else { self.one(Movement::Concat { axis }, parts) }
    }

    fn send(
        &mut self,
        data: Value,
        value: Value,
        shards: Range<usize>,
        to: Range<usize>,
    ) -> Result<()> {
        let to: Vec<_> = to.filter(|&rank| rank != self.seat.rank).collect();
        if !to.is_empty() {
            let channel = Channel { value, shards: (shards.start, shards.end) };
            self.push(Placed::Send { channel, to }, &[data])?;
        }
        Ok(())
    }

    fn receive(
        &mut self,
        ty: TensorType,
        value: Value,
        shards: Range<usize>,
        from: usize,
    ) -> Result<Value> {
        self.one(
            Placed::Receive {
                channel: Channel { value, shards: (shards.start, shards.end) },
                from,
                ty,
            },
            &[],
        )
    }

    fn ranks(&self, audience: Audience) -> Range<usize> {
        match audience {
            Audience::Nobody => 0..0,
            Audience::Leader => 0..1,
            Audience::Everyone => 0..self.seat.workers,
        }
    }

    fn audience(&self, value: Value) -> Range<usize> {
        self.ranks(self.plan.demand.audience(value))
    }

    fn write_node(&mut self, index: usize) -> Result<()> {
        let (plan, node) = (self.plan, &self.bound.nodes()[index]);
        self.origin.clone_from(&node.origin);
        if let Some(cut) = &plan.cuts[index] {
            return self.write_cut(index, cut);
        }
        if plan.demand.is_sliced(index) && !self.is_alone() {
            return self.write_sliced(Value { node: index, output: 0 });
        }
        if self.ranks(plan.demand.runners(index, node)).contains(&self.seat.rank) {
            let inputs =
                node.inputs.iter().map(|&input| self.whole(input)).collect::<Result<Vec<_>>>()?;
            for (output, made) in self.push(node.op.clone(), &inputs)?.into_iter().enumerate() {
                self.forms(Value { node: index, output }).whole = Some(made);
            }
        }
        Ok(())
    }

    fn write_sliced(&mut self, value: Value) -> Result<()> {
        let node = &self.bound.nodes()[value.node];
        let inputs =
            node.inputs.iter().map(|&input| self.slice(input)).collect::<Result<Vec<_>>>()?;
        let made = match &node.op {
            Op::Source(Source::Input(input, _)) => self
                .one(Source::Input(input.clone(), self.slice_type(value, self.seat.rank)?), &[])?,
            Op::Movement(_) => inputs[0],
            op => self.one(op.clone(), &inputs)?,
        };
        self.forms(value).slice = Some(made);
        // Shared at once, so that it travels while the next variable is updated.
        if self.plan.demand.sets_a_whole_variable(value) {
            self.send(made, value, 0..0, 0..self.seat.workers)?;
        }
        Ok(())
    }

    /// Who needs all of a value that is combined slice by slice.
    fn audience_of_slices(&self, value: Value) -> Range<usize> {
        if self.plan.demand.sets_a_whole_variable(value) {
            0..self.seat.workers
        } else {
            self.audience(value)
        }
    }

    fn write_cut(&mut self, index: usize, cut: &Cut) -> Result<()> {
        let values = (0..cut.outputs.len()).map(|output| Value { node: index, output });
        let own_shards = self.seat.run_of(self.shards);
        for (value, pieces) in values.zip(&cut.outputs) {
            match *pieces {
                Pieces::Along(_) if own_shards.is_empty() => {}
                Pieces::Along(axis) => {
                    let made = self.write_rows(value, cut, axis)?;
                    self.forms(value).rows = Some(made);
                    self.send(made, value, own_shards.clone(), self.audience(value))?;
                }
                Pieces::Partial(combine) => {
                    for shards in self.subtrees_of(self.seat.rank) {
                        self.write_partial(value, cut, combine, shards)?;
                    }
                }
            }
            if self.plan.scatters(value)
                && !self.is_alone()
                && !self.audience_of_slices(value).is_empty()
            {
                self.scattered.push(value);
            }
        }
        Ok(())
    }

    /// This worker's rows of a split value.
    fn write_rows(&mut self, value: Value, cut: &Cut, axis: usize) -> Result<Value> {
        let (op, own) = (&self.bound.nodes()[value.node].op, self.seat.run_of(self.shards));
        let apart = self.plan.products_apart && matches!(op, Op::Matmul(_) | Op::Convolution(_));
        let (together, mut parts) = (if apart { 1 } else { own.len() }, Vec::new());
        for first in own.step_by(together) {
            let rows = self.rows_in(first..first + together);
            let inputs = self.cut_inputs(value.node, cut, rows.clone())?;
            let op = op.restricted(&self.part(value, axis, rows)?);
            parts.push(self.push(op, &inputs)?[value.output]);
        }
        self.join(&parts, axis)
    }

    fn write_partial(
        &mut self,
        value: Value,
        cut: &Cut,
        combine: ReduceOp,
        shards: Range<usize>,
    ) -> Result<()> {
        let rows = self.rows_in(shards.clone());
        let inputs = self.cut_inputs(value.node, cut, rows.clone())?;
        let mut op = self.bound.nodes()[value.node].op.clone();
        if shards.len() > 1 {
            let (axes, shard_rows) = (cut.inputs.clone(), self.plan.shard_rows);
            op = Placed::PerShard(PerShard {
                op: Box::new(op),
                axes,
                rows: rows.len(),
                shard_rows,
                combine,
            })
            .into();
        }
        let partial = self.push(op, &inputs)?[value.output];
        if self.is_alone() {
            self.forms(value).whole = Some(partial);
            return Ok(());
        }
        self.forms(value).partials.push(partial);
        if !self.plan.scatters(value) {
            return self.send(partial, value, shards, self.audience(value));
        }
        // Starting with the next worker spreads the first messages over all of them.
        for offset in 1..self.seat.workers {
            let rank = (self.seat.rank + offset) % self.seat.workers;
            let slice = self.take_elements(partial, self.elements_of(value, rank)?)?;
            self.send(slice, value, shards.clone(), rank..rank + 1)?;
        }
        Ok(())
    }

    /// A node's inputs, cut down to some of this worker's rows.
    fn cut_inputs(&mut self, index: usize, cut: &Cut, rows: Range<usize>) -> Result<Vec<Value>> {
        let own_start = self.rows_of(self.seat.rank).start;
        let inputs = self.bound.nodes()[index].inputs.iter().zip(&cut.inputs);
        let cut_input = |(&input, axis): (&Value, &Option<usize>)| {
            let Some(axis) = *axis else { return self.whole(input) };
            let own = self.forms(input).rows;
            let (from, first_row) = match own {
                Some(own) if pieces_of(&self.plan.cuts, input) == Some(Pieces::Along(axis)) => {
                    (own, own_start)
                }
                _ => (self.whole(input)?, 0),
            };
            self.take(from, self.part(input, axis, rows.start - first_row..rows.end - first_row)?)
        };
        inputs.map(cut_input).collect()
    }

    /// Every worker does this at the same point, even one with no rows and so no use for the result.
    fn share_combined_slices(&mut self) -> Result<()> {
        for value in std::mem::take(&mut self.scattered) {
            let slice = self.slice(value)?;
            self.send(slice, value, 0..0, self.audience_of_slices(value))?;
        }
        Ok(())
    }

    /// Combines everyone's partials in the fixed tree: all of them, or this worker's slice.
    fn combine(
        &mut self,
        value: Value,
        op: ReduceOp,
        elements: Option<Range<usize>>,
    ) -> Result<Value> {
        let ty = match elements {
            Some(_) => self.slice_type(value, self.seat.rank)?,
            None => self.bound.ty(value).clone(),
        };
        let mut subtrees = Vec::new();
        for rank in 0..self.seat.workers {
            for (position, shards) in self.subtrees_of(rank).into_iter().enumerate() {
                let own = self.forms(value).partials.get(position).copied();
                let partial = match (own.filter(|_| rank == self.seat.rank), &elements) {
                    (Some(own), Some(elements)) => self.take_elements(own, elements.clone())?,
                    (Some(own), None) => own,
                    (None, _) => self.receive(ty.clone(), value, shards.clone(), rank)?,
                };
                subtrees.push((shards, partial));
            }
        }
        let add = Elementwise::Binary(op.binary());
        let total = tree::combine_subtrees(subtrees, self.shards, |a, b| self.one(add, &[a, b]))?;
        total.ok_or_else(|| error!(Value, "the shards of {value} do not make a tree"))
    }

    fn gather_rows(&mut self, value: Value, axis: usize) -> Result<Value> {
        let mut parts = Vec::new();
        for rank in 0..self.seat.workers {
            let shards = self.seat.of(rank).run_of(self.shards);
            let length = self.part(value, axis, self.rows_of(rank))?.range.len();
            let ty = self.bound.ty(value).with_length(axis, length.into());
            if rank == self.seat.rank {
                parts.extend(self.forms(value).rows);
            } else if !shards.is_empty() {
                parts.push(self.receive(ty, value, shards, rank)?);
            }
        }
        self.join(&parts, axis)
    }

    fn gather_slices(&mut self, value: Value) -> Result<Value> {
        let ranks = 0..self.seat.workers;
        let slice_of = |rank| match rank == self.seat.rank {
            true => self.slice(value),
            false => self.receive(self.slice_type(value, rank)?, value, 0..0, rank),
        };
        let slices = ranks.map(slice_of).collect::<Result<Vec<_>>>()?;
        let flat = self.join(&slices, 0)?;
        self.one(Movement::Reshape(self.bound.ty(value).shape.clone()), &[flat])
    }

    fn slice_type(&self, value: Value, rank: usize) -> Result<TensorType> {
        Ok(TensorType::fixed(self.bound.ty(value).dtype, &[self.elements_of(value, rank)?.len()]))
    }

    /// All of a value, received at its first use.
    fn whole(&mut self, value: Value) -> Result<Value> {
        if let Some(whole) = self.forms(value).whole {
            return Ok(whole);
        }
        let whole = match pieces_of(&self.plan.cuts, value) {
            Some(Pieces::Along(axis)) => self.gather_rows(value, axis)?,
            Some(Pieces::Partial(op)) if !self.plan.scatters(value) => {
                self.combine(value, op, None)?
            }
            _ => self.gather_slices(value)?,
        };
        self.forms(value).whole = Some(whole);
        Ok(whole)
    }

    /// This worker's slice of a value, received at its first use.
    fn slice(&mut self, value: Value) -> Result<Value> {
        if let Some(slice) = self.forms(value).slice {
            return Ok(slice);
        }
        let elements = self.elements_of(value, self.seat.rank)?;
        let node = &self.bound.nodes()[value.node];
        let slice = match (pieces_of(&self.plan.cuts, value), &node.op) {
            (Some(Pieces::Partial(op)), _) => self.combine(value, op, Some(elements))?,
            // A repeated scalar stays a broadcast, which costs no memory.
            (None, Op::Movement(Movement::Broadcast(_)))
                if self.bound.ty(node.inputs[0]).count().is_one() =>
            {
                let scalar = self.whole(node.inputs[0])?;
                let single = self.take_elements(scalar, 0..1)?;
                self.one(Movement::Broadcast(vec![Len::from(elements.len())]), &[single])?
            }
            _ => {
                let whole = self
                    .forms(value)
                    .whole
                    .ok_or_else(|| error!(Value, "{value} is not computed here"))?;
                self.take_elements(whole, elements)?
            }
        };
        self.forms(value).slice = Some(slice);
        Ok(slice)
    }

    fn outputs(&mut self) -> Result<Vec<(Role, Value)>> {
        let plan = self.plan;
        let inputs: HashMap<_, _> = plan.variables.iter().copied().collect();
        let mut outputs = Vec::new();
        for (&role, &value) in plan.roles.iter().zip(self.bound.outputs()) {
            outputs.extend(match role {
                Role::Update(variable)
                    if plan.demand.is_sliced(inputs[&variable].node) && !self.is_alone() =>
                {
                    Some((role, self.slice(value)?))
                }
                Role::Update(_) => Some((role, self.whole(value)?)),
                _ if self.seat.rank == 0 => Some((role, self.whole(value)?)),
                _ => None,
            });
        }
        Ok(outputs)
    }
}
