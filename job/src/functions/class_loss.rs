//! The core of the cross-entropy against classes.
//!
//! Its gradient compares each class with the label, where a gather's would fill a table of zeros.
//! So nothing as large as the logits is ever stored but that gradient.

use croton_graph::{
    DType, Expr, Result,
    ops::{
        CompareOp, Composite, Indexing, ReduceOp,
        UnaryOp::{Exp, Log, Neg},
    },
};

use super::reduction::{in_float, is_empty_along};

/// Each row's largest logit, and the logarithm of the sum of the exponentials below it.
fn normalizers(logits: &Expr) -> Result<[Expr; 2]> {
    let axes = [logits.rank() - 1];
    let largest = logits.stop_gradient()?.reduce(ReduceOp::Max, &axes)?;
    let shifted = logits.sub(largest.unreduce(&axes, logits.shape())?)?;
    let total = shifted.unary(Exp)?.reduce(ReduceOp::Sum, &axes)?;
    Ok([largest, total.unary(Log)?])
}

fn gradient(logits: &Expr, labels: &Expr, losses: &Expr, g: &Expr) -> Result<Expr> {
    let (last, shape) = (logits.rank() - 1, logits.shape());
    let spread = |rows: &Expr| rows.unreduce(&[last], shape);
    let [largest, log_total] = normalizers(logits)?;
    // A GPU compares int64s in two steps.
    let dtype = match shape[last].as_constant().map(i32::try_from) {
        Some(Ok(_)) => DType::Int32,
        _ => DType::Int64,
    };
    let labels = spread(&labels.cast(dtype)?)?;
    let at_label = losses.unary(Neg)?.unary(Exp)?.mul(g)?.sub(g)?;
    let classes = Expr::iota(shape[last].clone())?.cast(dtype)?;
    let log_p = logits.sub(spread(&largest)?)?.sub(spread(&log_total)?)?;
    labels
        .compare(CompareOp::Eq, classes.broadcast_to(shape)?)?
        .select(spread(&at_label)?, log_p.unary(Exp)?.mul(spread(g)?)?)
}

/// `-log_softmax(logits)[label]`, along the last axis. The labels are int64, and lack that axis.
pub(super) fn class_losses(logits: &Expr, labels: &Expr) -> Result<Expr> {
    let indexing = Indexing {
        batch_axes: labels.rank(),
        wraps: false,
    };
    in_float(logits, |logits| {
        if is_empty_along(logits, &[labels.rank()]) {
            return logits.gather(labels, indexing);
        }
        let inputs = [logits, labels];
        let op = Composite::trace("class_losses", &[], &inputs, |inputs| {
            let picked = inputs[0].gather(&inputs[1], indexing)?;
            let [largest, log_total] = normalizers(&inputs[0])?;
            Ok(vec![log_total.sub(picked.sub(largest)?)?])
        })?
        .with_gradient(&inputs, |node| {
            let (losses, g) = (&node.outputs[0], &node.gradients[0]);
            gradient(&node.inputs[0], &node.inputs[1], losses, g).map(|only| vec![only])
        })?;
        Expr::apply(op, &inputs)
    })
}
