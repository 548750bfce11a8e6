//! Computing a tensor's expression, straight on its device.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use croton_graph::{Expr, ops::Input};
use croton_job::{
    Term,
    registry::{Argument, FromArgument},
};

use super::{Kind, Node};
use crate::{
    Buffer, Error, Result,
    library::{buffer::compute, session::read_variables},
};

pub(crate) fn evaluate(node: &Arc<Node>) -> Result<Buffer> {
    if let Kind::Value(buffer, _) = &node.kind {
        return (**buffer).clone();
    }
    if let Some(known) = node.value.get() {
        return Ok(known.clone());
    }
    node.check_outside_loops()?;
    loop {
        let built = node.built();
        let result = built.result.clone()?;
        if let Some(reason) = &node.unreadable {
            return Err(Error::clone(reason));
        }
        let expr = Expr::from_argument(&result)?;
        let known = known_values(node, &expr)?;
        // Another thread, or another client, may just have resized a variable.
        if built.is_stale() || known.iter().any(|(expr, value)| expr.ty() != value.ty()) {
            continue;
        }
        let value = compute(&node.device.clone().unwrap_or_default(), &expr, 0, known)?;
        // Plain numbers must stay so, to take the dtype of whatever they meet later.
        if node.is_plain && matches!(result, Argument::Term(Term::Tensor(_))) {
            _ = node.value.set(value.clone());
        }
        return Ok(value);
    }
}

/// The values that `expr` is computed from: variables, stored values and earlier reads.
fn known_values(root: &Arc<Node>, expr: &Expr) -> Result<Vec<(Expr, Buffer)>> {
    let recent = Node::history([root], |node| node.value.get().is_none());
    let cells = BTreeMap::from_iter(
        recent
            .iter()
            .flat_map(|node| node.cells())
            .map(|c| (c.id, c)),
    );
    let cells = Vec::from_iter(cells.into_values().cloned());
    let keys = cells.iter().map(|cell| cell.key.as_str());
    let variables: HashMap<_, _> = keys.zip(read_variables(&cells)?).collect();

    let mut leaves = leaves_of(expr, &recent);
    // Some expressions, such as gradients, use what their operands were computed from.
    let is_unknown = |leaf: &Leaf<'_>| {
        leaf.node.is_none() && matches!(leaf.expr.op().as_input(), Some(Input::Parameter(_)))
    };
    if leaves.iter().any(is_unknown) {
        leaves = leaves_of(expr, &Node::history([root], |_| true));
    }
    let known = leaves.into_iter().filter_map(|Leaf { expr, node }| {
        let value = match (node, expr.op().as_input()) {
            (Some(node), _) => evaluate(node),
            (None, Some(Input::Variable(key))) => Ok(variables.get(&**key)?.clone()),
            (None, _) => return None,
        };
        Some(value.map(|value| (expr.clone(), value)))
    });
    known.collect()
}

/// An input, or the expression of a node that has its value.
struct Leaf<'a> {
    expr: &'a Expr,
    node: Option<&'a Arc<Node>>,
}

/// Where a walk down from `root` stops, given these nodes, in the order that it was written.
fn leaves_of<'a>(root: &'a Expr, nodes: &[&'a Arc<Node>]) -> Vec<Leaf<'a>> {
    let mut with_value = HashMap::new();
    for &node in nodes {
        if (matches!(node.kind, Kind::Value(..)) || node.value.get().is_some())
            && let Ok(Argument::Term(Term::Tensor(expr))) = node.last_built().result
        {
            with_value.insert(expr.id(), node);
        }
    }
    let (mut leaves, mut seen, mut pending) = (Vec::new(), HashSet::new(), vec![root]);
    while let Some(expr) = pending.pop() {
        if seen.insert(expr.id()) {
            match with_value.get(&expr.id()).copied() {
                None if expr.op().as_input().is_none() => pending.extend(expr.inputs()),
                node => leaves.push(Leaf { expr, node }),
            }
        }
    }
    leaves.sort_unstable_by_key(|leaf| leaf.expr.id());
    leaves
}
