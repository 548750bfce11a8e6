//! Where a column's values go in a graph.

use std::collections::BTreeSet;

use croton_graph::{
    Graph, Len, Node, Value,
    ops::{CompareOp, Elementwise, Index, Input, Movement, Op, Reduction},
};

/// For each node, whether it depends on such an input.
pub(super) fn dependents(graph: &Graph, is_source: impl Fn(&Input) -> bool) -> Vec<bool> {
    let mut depends = Vec::with_capacity(graph.nodes().len());
    for node in graph.nodes() {
        let inherits = node.inputs.iter().any(|input| depends[input.node]);
        depends.push(inherits || node.op.as_input().is_some_and(&is_source));
    }
    depends
}

pub(super) fn is_column(name: &str) -> impl Fn(&Input) -> bool {
    move |input| matches!(input, Input::Column(read) if **read == *name)
}

fn is_variable(input: &Input) -> bool {
    matches!(input, Input::Variable(_))
}

/// A place where codes mean something only if all that come there share a vocabulary.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Site {
    /// A variable that they index.
    Table(String),
    /// A node that tests them for equality.
    Test(usize),
}

/// What a graph does with a column's codes. Each list has a flag for each node.
#[derive(Default)]
pub(super) struct CodeUse {
    /// Whether it computes with them. Moving them does not, and nor does testing each for equality.
    pub computes: Vec<bool>,
    /// Whether they have met a variable on the way to it, as a model's features do.
    pub feeds: Vec<bool>,
    /// Whether they have picked from a model's output, or been compared with it, as labels are.
    pub judges: Vec<bool>,
    /// The length of the shortest table that they index.
    pub room: Option<usize>,
    /// The classes of an `argmax` that they are compared with.
    pub predicted: Option<usize>,
    pub sites: BTreeSet<Site>,
}

impl CodeUse {
    pub fn of(graph: &Graph, column: &str) -> Self {
        let is_learned = dependents(graph, is_variable);
        let has_data = dependents(graph, |input| matches!(input, Input::Column(_)));
        let length = |value: Value, axis: usize| {
            graph
                .ty(value)
                .shape
                .get(axis)
                .and_then(Len::as_constant)
                .map(|length| length as usize)
        };
        let (mut found, mut holds) = (Self::default(), Vec::<bool>::new());
        for (at, node) in graph.nodes().iter().enumerate() {
            let any = |flags: &[bool]| node.inputs.iter().any(|input| flags[input.node]);
            let (takes, mut tests, mut other) = (any(&holds), false, None);
            match (&node.op, &node.inputs[..]) {
                (Op::Index(Index::Gather(indexing)), &[table, indices]) if holds[indices.node] => {
                    let room = found
                        .room
                        .into_iter()
                        .chain(length(table, indexing.batch_axes));
                    (found.room, other) = (room.min(), Some(table));
                    if let Some(Input::Variable(name)) = origin(graph, table).op.as_input() {
                        found.sites.insert(Site::Table(name.to_string()));
                    }
                }
                (Op::Elementwise(Elementwise::Compare(CompareOp::Eq | CompareOp::Ne)), &[a, b])
                    if takes =>
                {
                    let compared = if holds[a.node] { b } else { a };
                    (tests, other) = (true, Some(compared));
                    found.sites.insert(Site::Test(at));
                    let source = origin(graph, compared);
                    if let Op::Reduction(Reduction::Arg { axis, .. }) = source.op {
                        found.predicted = length(source.inputs[0], axis);
                    }
                }
                _ => {}
            }
            let is_parameter = |input: &Value| is_learned[input.node] && !has_data[input.node];
            let is_output = |input: Value| is_learned[input.node] && has_data[input.node];
            let computes = any(&found.computes) || (takes && !moves(node) && !tests);
            let feeds = any(&found.feeds) || (computes && node.inputs.iter().any(is_parameter));
            let judges = any(&found.judges) || other.is_some_and(is_output);
            found.computes.push(computes);
            found.feeds.push(feeds);
            found.judges.push(judges);
            holds.push((takes && moves(node)) || node.op.as_input().is_some_and(is_column(column)));
        }
        found
    }
}

/// Whether each element of its output is one of its inputs', once.
fn moves(node: &Node) -> bool {
    match node.op {
        Op::Movement(Movement::Broadcast(_)) => false,
        Op::Movement(_) | Op::Elementwise(Elementwise::Cast(_)) => true,
        _ => false,
    }
}

/// The node that made a value's elements, before they were moved.
fn origin(graph: &Graph, value: Value) -> &Node {
    let mut node = &graph.nodes()[value.node];
    while moves(node) {
        node = &graph.nodes()[node.inputs[0].node];
    }
    node
}

fn has_rows(node: &Node) -> bool {
    node.types.iter().any(|ty| ty.has_rows())
}

/// The variables whose elements stand for a column's features or classes, on the way to `outputs`.
///
/// A product or a lookup with a variable gives values that no longer have that layout. So these are
/// the variables that a feature meets up to its first one, and those that a label's logits or a
/// target's predictions have met since their last.
pub(super) fn laid_out_by(graph: &Graph, column: &str, outputs: &[Value]) -> BTreeSet<String> {
    let nodes = graph.nodes();
    let is_needed = graph.live_nodes(outputs);
    let is_learned = dependents(graph, is_variable);
    let mixes = |at: usize| {
        is_learned[at]
            && matches!(
                nodes[at].op,
                Op::Matmul(_) | Op::Convolution(_) | Op::Index(_) | Op::Scan(_)
            )
    };

    let (mut keeps_layout, mut met) = (vec![false; nodes.len()], Vec::new());
    for (at, node) in nodes
        .iter()
        .enumerate()
        .filter(|(at, node)| is_needed[*at] && has_rows(node))
    {
        let inputs = || node.inputs.iter().map(|input| input.node);
        if inputs().any(|input| keeps_layout[input]) {
            met.extend(inputs().filter(|&input| !keeps_layout[input]));
            keeps_layout[at] = !mixes(at);
        }
        keeps_layout[at] |= node.op.as_input().is_some_and(is_column(column));
    }

    let (mut variables, mut is_seen) = (BTreeSet::new(), vec![false; nodes.len()]);
    while let Some(at) = met.pop() {
        if std::mem::replace(&mut is_seen[at], true) {
            continue;
        }
        if let Some(Input::Variable(name)) = nodes[at].op.as_input() {
            variables.insert(name.to_string());
        }
        let inputs = nodes[at].inputs.iter().map(|input| input.node);
        met.extend(inputs.filter(|&input| !mixes(at) || !has_rows(&nodes[input])));
    }
    variables
}
