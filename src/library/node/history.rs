//! Keeps the histories of plain tensors short, by turning long ones into values.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use croton_job::{Term, registry::Argument};

use super::{Kind, Node, read::evaluate};
use crate::{Result, library::lock};

/// The ops that a plain tensor remembers, and so the most that `grad` can go back through.
const MOST_NODES: usize = 2048;
/// The bytes that a history alone may keep alive.
const MOST_BYTES: usize = 256 << 20;

/// An upper bound on what a node's history holds. It counts a node once for each path to it.
#[derive(Clone, Copy, Default)]
pub(super) struct HistorySize {
    nodes: usize,
    bytes: usize,
}

impl HistorySize {
    pub(super) fn of(result: &Result<Argument>, operands: &[Arc<Node>]) -> Self {
        let bytes = match result {
            Ok(Argument::Term(Term::Tensor(x))) => x.ty().bytes().unwrap_or(0),
            _ => 0,
        };
        let sizes = operands.iter().map(|operand| *lock(&operand.size));
        sizes.fold(Self { nodes: 1, bytes }, |sum, size| Self {
            nodes: sum.nodes.saturating_add(size.nodes),
            bytes: sum.bytes.saturating_add(size.bytes),
        })
    }

    fn exactly(root: &Arc<Node>) -> Self {
        let history = Node::history([root], |_| true);
        let mut uses = HashMap::<u64, usize>::new();
        for operand in history.iter().flat_map(|node| &node.operands) {
            *uses.entry(operand.id).or_default() += 1;
        }
        let unnamed = history
            .iter()
            .filter(|node| uses.get(&node.id) == Some(&Arc::strong_count(node)));
        let bytes = unnamed.map(|node| match &node.kind {
            Kind::Value(..) => node.ty().ok().and_then(|ty| ty.bytes().ok()).unwrap_or(0),
            _ => node.value.get().map_or(0, |buffer| buffer.size()),
        });
        Self {
            nodes: history.len(),
            bytes: bytes.sum(),
        }
    }

    fn exceeds(self, times: usize) -> bool {
        self.nodes > times * MOST_NODES || self.bytes > MOST_BYTES
    }
}

/// All that `roots` were computed from, for a value that takes their place.
pub(crate) fn sources<'a>(roots: impl IntoIterator<Item = &'a Arc<Node>>) -> Vec<Weak<Node>> {
    let mut sources = Vec::new();
    for node in Node::history(roots, |_| true) {
        sources.push(Arc::downgrade(node));
        if let Kind::Value(_, earlier) = &node.kind {
            sources.extend(
                earlier
                    .iter()
                    .filter(|source| source.strong_count() > 0)
                    .cloned(),
            );
        }
    }
    sources.sort_unstable_by_key(Weak::as_ptr);
    sources.dedup_by(|a, b| a.ptr_eq(b));
    sources
}

/// The node, or its value if its history has grown too long.
pub(crate) fn bounded(node: Arc<Node>) -> Result<Arc<Node>> {
    let is_one_tensor = || matches!(node.result(), Ok(Argument::Term(Term::Tensor(_))));
    // The slack keeps the count from being taken again at every op.
    let has_one_value = node.is_plain && node.open_loop.is_none();
    if !has_one_value || !lock(&node.size).exceeds(2) || !is_one_tensor() {
        return Ok(node);
    }
    let size = HistorySize::exactly(&node);
    if size.exceeds(1) {
        return Node::holding(evaluate(&node)?, sources([&node]));
    }
    *lock(&node.size) = size;
    Ok(node)
}

/// Whether a value under `loss` was computed from `target`, by ops that are forgotten.
pub(crate) fn hides(loss: &Arc<Node>, target: &Arc<Node>) -> bool {
    let is_target = |source: &Weak<Node>| source.as_ptr() == Arc::as_ptr(target);
    let later = Node::history([loss], |node| node.id > target.id);
    later
        .iter()
        .any(|node| matches!(&node.kind, Kind::Value(_, all) if all.iter().any(is_target)))
}
