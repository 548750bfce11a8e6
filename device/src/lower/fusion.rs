//! Decides which nodes share a kernel, in one backward pass.
//!
//! A group runs at the place of its last node, its root. An elementwise node joins the group that
//! needs it first, and is stored as well if others need it later. So no cycle can form, and nothing
//! is delayed past its first reader, be that a kernel or a send.

use croton_graph::{
    Graph, Kind, Node, Value,
    ops::{BinaryOp, Elementwise, Movement, Op, Reduction},
};

use super::shards::Sharded;

/// Bounds the tiles that a kernel keeps in cache, and the inputs that it keeps alive.
const MAX_GROUP: usize = 48;
/// The longest run of cheap ops that is computed again by each of its readers.
const MAX_RECOMPUTED: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It is not fused.
    Alone,
    /// It has its input's elements, in their order.
    Alias,
    /// Nothing needs it.
    Unused,
    /// Each group that needs it computes it.
    Recomputed,
    Member {
        stored: bool,
    },
    /// The group's last node: a reduction, or an elementwise node that is stored.
    Root,
}

pub struct Fusion {
    pub roles: Vec<Role>,
    /// For each root, the other members, last first.
    pub members: Vec<Vec<usize>>,
    /// For each alias, the value that it stands for.
    aliases: Vec<Option<Value>>,
}

/// What is known of a node's readers.
#[derive(Clone, Copy)]
struct Readers {
    /// The place at which the first of them runs.
    first: usize,
    /// Whether they run at more than one place.
    several: bool,
    /// Whether any of them is outside all groups, and so reads from memory.
    unfused: bool,
}

impl Readers {
    fn one(place: usize, fused: bool) -> Self {
        Self { first: place, several: false, unfused: !fused }
    }

    fn add_to(self, known: &mut Option<Self>) {
        *known = Some(known.map_or(self, |known| Self {
            first: self.first.min(known.first),
            several: self.several || known.several || self.first != known.first,
            unfused: self.unfused || known.unfused,
        }));
    }
}

impl Fusion {
    /// Each node that could be fused is a group of its own.
    pub fn none(graph: &Graph) -> Self {
        let nodes = graph.nodes();
        let mut fusion = Self {
            roles: Vec::with_capacity(nodes.len()),
            members: vec![Vec::new(); nodes.len()],
            aliases: Vec::with_capacity(nodes.len()),
        };
        for node in nodes {
            let alias = is_alias(node).then(|| fusion.source(node.inputs[0]));
            fusion.aliases.push(alias);
            fusion.roles.push(match alias {
                Some(_) => Role::Alias,
                None if is_reduction(graph, node) || is_elementwise(graph, node) => Role::Root,
                None => Role::Alone,
            });
        }
        fusion
    }

    pub fn new(graph: &Graph) -> Self {
        let (nodes, mut fusion) = (graph.nodes(), Self::none(graph));
        let recomputable = fusion.recomputable(graph);

        let mut readers = vec![None; nodes.len()];
        for &output in graph.outputs() {
            Readers::one(nodes.len(), false).add_to(&mut readers[fusion.source(output).node]);
        }
        for (index, node) in nodes.iter().enumerate().rev() {
            // The role, and the places at which the node reads its inputs.
            let (role, reads) = match readers[index] {
                _ if is_alias(node) => (Role::Alias, None),
                _ if is_reduction(graph, node) => (Role::Root, Some(Readers::one(index, true))),
                _ if !is_elementwise(graph, node) => {
                    (Role::Alone, Some(Readers::one(index, false)))
                }
                None => (Role::Unused, None),
                Some(all) if recomputable[index] && all.several && !all.unfused => {
                    (Role::Recomputed, Some(all))
                }
                Some(Readers { first, several, .. }) if fusion.has_room(first) => {
                    fusion.members[first].push(index);
                    (Role::Member { stored: several }, Some(Readers::one(first, true)))
                }
                Some(_) => (Role::Root, Some(Readers::one(index, true))),
            };
            fusion.roles[index] = role;
            if let Some(reads) = reads {
                for &input in &node.inputs {
                    reads.add_to(&mut readers[fusion.source(input).node]);
                }
            }
        }
        fusion
    }

    /// The value behind any aliases.
    pub fn source(&self, value: Value) -> Value {
        self.aliases[value.node].unwrap_or(value)
    }

    fn has_room(&self, place: usize) -> bool {
        self.roles.get(place) == Some(&Role::Root) && self.members[place].len() < MAX_GROUP
    }

    /// Finds the widening casts, and what is only scaled, shifted or squared. To compute these again
    /// is cheaper than to keep them in memory, where their one operand often is anyway.
    fn recomputable(&self, graph: &Graph) -> Vec<bool> {
        let is_scalar = |value: Value| {
            let node = &graph.nodes()[value.node];
            matches!(node.op, Op::Movement(Movement::Broadcast(_)))
                && graph.ty(node.inputs[0]).count().is_one()
        };
        let mut depths: Vec<Option<usize>> = Vec::with_capacity(graph.nodes().len());
        for node in graph.nodes() {
            let input = |index: usize| self.source(node.inputs[index]);
            let depth = match node.op {
                Op::Elementwise(Elementwise::Cast(dtype)) => {
                    let widens = dtype.size() > graph.ty(input(0)).dtype.size();
                    depths[input(0).node].or(widens.then_some(0))
                }
                Op::Elementwise(Elementwise::Binary(
                    op @ (BinaryOp::Add | BinaryOp::Sub | BinaryOp::Mul | BinaryOp::Div),
                )) => [(0, 1), (1, 0)].into_iter().find_map(|(x, other)| {
                    let has_one_operand = is_scalar(input(other)) || input(x) == input(other);
                    let depth = depths[input(x).node].or((op != BinaryOp::Div).then_some(0));
                    depth.filter(|_| has_one_operand)
                }),
                _ => None,
            };
            depths.push(depth.map(|depth| depth + 1).filter(|&depth| depth <= MAX_RECOMPUTED));
        }
        depths.iter().map(Option::is_some).collect()
    }
}

fn is_alias(node: &Node) -> bool {
    matches!(
        node.op,
        Op::Movement(Movement::Reshape(_)) | Op::Elementwise(Elementwise::StopGradient)
    )
}

pub fn is_real(graph: &Graph, node: &Node) -> bool {
    graph
        .input_types(node)
        .into_iter()
        .chain(&node.types)
        .all(|ty| ty.dtype.kind() != Kind::Complex)
}

fn is_elementwise(graph: &Graph, node: &Node) -> bool {
    matches!(node.op, Op::Elementwise(op) if op == Elementwise::Select || is_real(graph, node))
}

fn is_reduction(graph: &Graph, node: &Node) -> bool {
    matches!(Sharded::of(graph, node).op, Op::Reduction(Reduction::Reduce { .. }))
        && is_real(graph, node)
}
