//! Losses. Each function gives one per element or label, and its op reduces them.

use super::{
    Axes, Term, axes::move_axes, broadcast::align, float_dtype, indexing::positions, log_softmax,
    mean, reduce, resolve_axis, softplus,
};
use crate::{
    Expr, Result, ensure, error,
    ops::{CompareOp, Indexing, ReduceOp, UnaryOp},
    registry::{define_ops, one_of},
    show_shape,
};

/// `labels` are classes, or probabilities in the shape of `logits`.
pub fn cross_entropy(logits: &Expr, labels: &Expr, axis: Option<i64>) -> Result<Expr> {
    let (given, rank) = (show_shape(logits.shape()), logits.rank());
    ensure!(
        axis.is_some() || rank <= 2,
        Shape,
        "cross_entropy needs `axis=` to tell which axis of {given} holds the classes"
    );
    let (axis, last) = (resolve_axis(axis.unwrap_or(-1), rank)?, rank - 1);
    if labels.dtype().is_float() && labels.shape() == logits.shape() {
        let log_p = log_softmax(logits, axis as i64)?;
        let terms = log_p.mul(labels.cast(log_p.dtype())?)?;
        return terms.reduce(ReduceOp::Sum, &[axis])?.unary(UnaryOp::Neg);
    }
    let logits = move_axes(logits, &[axis], &[last])?;
    let expected = &logits.shape()[..last];
    ensure!(
        labels.rank() == last && labels.shape().iter().zip(expected).all(|(a, b)| a.may_equal(b)),
        Shape,
        "cross_entropy needs labels of shape {} for logits of shape {given}, but got {}",
        show_shape(expected),
        show_shape(labels.shape())
    );
    let labels = positions("cross_entropy", labels)?;
    let indexing = Indexing { batch_axes: last, wraps: false };
    log_softmax(&logits, -1)?.gather(&labels, indexing)?.unary(UnaryOp::Neg)
}

/// Both in one shape, and in the prediction's dtype: int64 targets must not make it float64.
fn paired(op: &str, prediction: &Expr, target: &Term) -> Result<[Expr; 2]> {
    let dtype = float_dtype(prediction.dtype());
    align(op, [(&prediction.into(), dtype), (target, dtype)])
}

fn residual(op: &str, prediction: &Expr, target: &Term) -> Result<Expr> {
    let [prediction, target] = paired(op, prediction, target)?;
    prediction.sub(target)
}

pub fn mse_loss(prediction: &Expr, target: &Term) -> Result<Expr> {
    let residual = residual("mse_loss", prediction, target)?;
    residual.mul(&residual)
}

pub fn l1_loss(prediction: &Expr, target: &Term) -> Result<Expr> {
    residual("l1_loss", prediction, target)?.unary(UnaryOp::Abs)
}

pub fn huber_loss(prediction: &Expr, target: &Term, delta: f64) -> Result<Expr> {
    ensure!(delta > 0.0, Value, "huber_loss needs a positive delta, but got {delta}");
    let size = residual("huber_loss", prediction, target)?.unary(UnaryOp::Abs)?;
    let (near, far) = (size.mul(&size)?.mul(0.5)?, size.sub(0.5 * delta)?.mul(delta)?);
    size.compare(CompareOp::Lt, delta)?.select(near, far)
}

pub fn binary_cross_entropy_with_logits(logits: &Expr, target: &Term) -> Result<Expr> {
    let [x, y] = paired("binary_cross_entropy_with_logits", logits, target)?;
    // The same as softplus(x) - x * y, which would cancel for a large x and a target of 1.
    let positive = x.compare(CompareOp::Le, 0.0)?.unary(UnaryOp::Not)?;
    let (folded, weight) =
        (positive.select(x.unary(UnaryOp::Neg)?, &x)?, positive.select(y.sub(1.0)?, &y)?);
    softplus(&folded)?.sub(x.mul(weight)?)
}

fn reduced(losses: Expr, reduction: &str) -> Result<Expr> {
    match reduction {
        "none" => Ok(losses),
        "mean" => mean(&losses, &Axes::All, false),
        "sum" => reduce(ReduceOp::Sum, &losses, &Axes::All, false),
        other => Err(error!(
            Value,
            "there is no reduction `{other}`{}",
            one_of(other, ["none", "mean", "sum"])
        )),
    }
}

define_ops! {
    /// Minus the log of the probability that `softmax(logits)` gives each label: one loss for each,
    /// unless `reduction` is `"mean"` or `"sum"`. Labels are classes from 0, or probabilities shaped
    /// like the logits. Above rank 2 it needs `axis`.
    cross_entropy(logits: Expr, labels: Expr, axis: Option<i64> = None, reduction: String = "none")
        => reduced(cross_entropy(&logits, &labels, axis)?, &reduction);
    /// The mean cross-entropy between `sigmoid(logits)` and targets from 0 to 1. `reduction` may be
    /// `"sum"` too, or `"none"` for one loss per element.
    binary_cross_entropy_with_logits(logits: Expr, target: Term, reduction: String = "mean")
        => reduced(binary_cross_entropy_with_logits(&logits, &target)?, &reduction);
    /// The mean squared difference.
    mse_loss(input: Expr, target: Term, reduction: String = "mean")
        => reduced(mse_loss(&input, &target)?, &reduction);
    /// The mean absolute difference.
    l1_loss(input: Expr, target: Term, reduction: String = "mean")
        => reduced(l1_loss(&input, &target)?, &reduction);
    /// The mean of half the squared difference up to `delta`, and of a straight line beyond.
    huber_loss(input: Expr, target: Term, reduction: String = "mean", delta: f64 = 1.0)
        => reduced(huber_loss(&input, &target, delta)?, &reduction);
}
