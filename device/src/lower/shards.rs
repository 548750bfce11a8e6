//! Which [`PerShard`] nodes keep their tree inside one kernel, and the expansion of the others.

use std::borrow::Cow;

use croton_graph::{
    Graph, Kind, Node, Result, Value,
    ops::{ConvolutionForm, Index, Op, PerShard, Placed, ReduceOp, Reduction},
};

/// An op as a kernel runs it.
pub struct Sharded<'a> {
    pub op: &'a Op,
    /// The rows in all, and in a shard.
    rows: (usize, usize),
}

impl<'a> Sharded<'a> {
    /// Looks through a [`PerShard`] whose shards are consecutive runs of what its op contracts.
    pub fn of(graph: &Graph, node: &'a Node) -> Self {
        match &node.op {
            Op::Placed(Placed::PerShard(cut)) if cuts_into_runs(graph, node, cut) => {
                Self { op: &cut.op, rows: (cut.rows, cut.shard_rows.min(cut.rows)) }
            }
            op => Self { op, rows: (1, 1) },
        }
    }

    /// How many of the contracted elements a shard holds.
    pub fn shard_len(&self, contracted: usize) -> usize {
        contracted / self.rows.0 * self.rows.1
    }
}

fn cuts_into_runs(graph: &Graph, node: &Node, cut: &PerShard) -> bool {
    let Some(first) = node.inputs.first().map(|&input| graph.ty(input)) else { return false };
    let (combine, axes) = match &*cut.op {
        Op::Matmul(matmul) => {
            let [_, k_of_a, k_of_b, _] = matmul.axes(first.rank());
            (ReduceOp::Sum, vec![Some(k_of_a), Some(k_of_b)])
        }
        Op::Convolution(op) if op.form == ConvolutionForm::Weights => {
            (ReduceOp::Sum, vec![Some(0); 2])
        }
        Op::Reduction(Reduction::Reduce { op, axes }) => (*op, vec![Some(axes[0])]),
        Op::Index(Index::ScatterAdd { indexing, .. }) if indexing.batch_axes == 0 => {
            (ReduceOp::Sum, vec![Some(0); 2])
        }
        _ => return false,
    };
    cut.combine == combine && cut.axes == axes && first.dtype.kind() != Kind::Complex
}

/// Replaces by plain ops each [`PerShard`] that [`Sharded::of`] does not look through, or `all`.
pub fn expand<'a>(graph: &'a Graph, all: bool) -> Result<Cow<'a, Graph>> {
    let opaque = |node: &'a Node| match if all { &node.op } else { Sharded::of(graph, node).op } {
        Op::Placed(Placed::PerShard(cut)) => Some(cut),
        _ => None,
    };
    if graph.nodes().iter().all(|node| opaque(node).is_none()) {
        return Ok(Cow::Borrowed(graph));
    }
    let mut expanded = Graph::default();
    let mut made: Vec<Vec<Value>> = Vec::with_capacity(graph.nodes().len());
    for node in graph.nodes() {
        let inputs: Vec<_> = node.inputs.iter().map(|v| made[v.node][v.output]).collect();
        made.push(match opaque(node) {
            Some(cut) => vec![cut.expand(&mut expanded, &inputs, &node.origin)?],
            None => expanded.push(node.op.clone(), inputs, node.origin.clone())?,
        });
    }
    let outputs = graph.outputs().iter().map(|v| made[v.node][v.output]).collect();
    expanded.with_outputs(outputs).map(Cow::Owned)
}
