//! From an op and its operands to tensors.

use std::sync::Arc;

use croton_job::registry::Argument;

use crate::{
    Result, Scope, Tensor,
    library::node::{Node, history::bounded, intrinsic::Intrinsic, op::Op, place::Place},
};

/// A layer finds its variables in the current scope.
fn apply(op: Op, operands: Vec<Arc<Node>>) -> Result<Arc<Node>> {
    Node::apply(op, operands, |declared, device| {
        Scope::current().layer_variable(declared, device)
    })
}

/// Applies an op, and gives a tensor for each of its results.
pub(crate) fn results(op: Op, operands: Vec<Arc<Node>>) -> Result<Vec<Tensor>> {
    let place = op.place;
    let node = apply(op, operands)?;
    let Argument::List(all) = node.result()? else {
        return Ok(vec![Tensor::of(Ok(bounded(node)?))]);
    };
    let pick = |nth| intrinsic(Intrinsic::Result(nth), place, vec![node.clone()]);
    Ok((0..all.len()).map(pick).collect())
}

/// Applies an intrinsic that has one result.
pub(super) fn intrinsic(op: Intrinsic, place: Place, operands: Vec<Arc<Node>>) -> Tensor {
    Tensor::of(apply(Op::intrinsic(op, place), operands).and_then(bounded))
}
