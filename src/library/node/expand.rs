//! Applying a call to its operands' expressions.

use std::{collections::HashSet, sync::Arc};

use croton_graph::{Expr, ops, ops::Input};
use croton_job::{
    Term,
    model::{Declared, Model},
    registry::{Argument, FromArgument},
};

use super::{
    Built, Node,
    intrinsic::Intrinsic,
    op::{Op, Rule},
    placeholder,
};
use crate::{ErrorKind, Result, library::state::Validity};

pub(super) struct Expansion {
    pub built: Built,
    /// The variables that the op asked for.
    pub declared: Vec<Declared>,
    /// Whether it draws random numbers.
    pub draws: bool,
}

pub(super) fn expand(op: &Op, operands: &[Arc<Node>]) -> Expansion {
    let (mut model, mut sources, mut arguments) = (Model::default(), Vec::new(), Vec::new());
    for Built { result, validity } in operands.iter().map(|operand| operand.last_built()) {
        sources.extend(validity);
        arguments.push(result);
    }
    let mut missing = None;
    for (name, cell) in &op.variables {
        let (expr, validity) = cell.expr();
        sources.push(validity);
        match expr {
            Ok(value) => {
                let (is_trainable, is_state) = (cell.is_trainable, cell.is_state);
                let (name, initial) = (name.clone(), value.clone());
                model.add(Declared {
                    name,
                    value,
                    initial,
                    is_trainable,
                    is_state,
                });
            }
            // State has no value until its op first runs, and the op declares it.
            Err(_) if cell.is_state => {}
            Err(error) => missing = Some(op.blame(error)),
        }
    }
    op.key.inspect(|key| model.draw_for(&key.to_string()));

    let mut draws = false;
    let result = arguments
        .into_iter()
        .collect::<Result<Vec<_>>>()
        .and_then(|arguments| {
            missing.map_or(Ok(()), Err)?;
            if op.is_gradient() && operands.iter().any(|operand| operand.unreadable.is_some()) {
                return deferred_gradients(op, &mut model, arguments);
            }
            let result = op.apply(&mut model, &arguments)?;
            let may_draw = matches!(
                op.rule,
                Rule::Call { .. } | Rule::Intrinsic(Intrinsic::Model { .. })
            );
            draws = may_draw && adds_a_draw(&result, &arguments);
            Ok(result)
        });
    let built = Built {
        result,
        validity: Validity::of_all(sources),
    };
    Expansion {
        built,
        declared: model.variables().to_vec(),
        draws,
    }
}

/// Gradients that only a function or a job can compute. Their rules need the lengths that are bound
/// there, so here they only get their types. But an op that has no rule is reported at once.
fn deferred_gradients(op: &Op, model: &mut Model, mut operands: Vec<Argument>) -> Result<Argument> {
    let loss = [Expr::from_argument(&operands[0])?];
    let lacks_rule = Expr::history(&loss).iter().any(|node| match &node.op {
        ops::Op::Custom(custom) => custom.code.0.iter().any(|code| code.gradient.is_none()),
        _ => false,
    });
    if lacks_rule {
        match op.apply(model, &operands) {
            Err(error) if error.kind() != ErrorKind::Unsupported => {}
            result => return result,
        }
    }
    operands[0] = placeholder(loss[0].ty().clone())?.into();
    op.apply(model, &operands)
}

fn exprs(argument: &Argument) -> impl Iterator<Item = &Expr> {
    argument.outputs().iter().filter_map(|output| match output {
        Argument::Term(Term::Tensor(expr) | Term::Weak(expr)) => Some(expr),
        _ => None,
    })
}

/// Whether the random stream is among the nodes that are newer than the operands.
fn adds_a_draw(result: &Argument, operands: &[Argument]) -> bool {
    let newest = operands
        .iter()
        .flat_map(exprs)
        .map(|expr| expr.node.id)
        .max();
    let (mut seen, mut pending) = (HashSet::new(), Vec::from_iter(exprs(result)));
    while let Some(expr) = pending.pop() {
        if Some(expr.node.id) > newest && seen.insert(expr.node.id) {
            if expr.op().as_input() == Some(&Input::Stream) {
                return true;
            }
            pending.extend(expr.inputs());
        }
    }
    false
}
