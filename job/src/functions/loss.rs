//! Losses. Each function gives one per element or label, and its op reduces them.

use croton_graph::{
    Expr, Operand, Result, ensure, error,
    ops::{BinaryOp, CompareOp, ReduceOp, UnaryOp},
};

use super::{Axes, broadcast::align, mean, reduce, softplus};
use crate::{
    Term, float_dtype,
    registry::{define_ops, one_of},
};

/// `x * weight`, but 0 where a weight of 0 meets an infinity.
pub(super) fn weighted(x: &Expr, weight: &Expr) -> Result<Expr> {
    let is_infinite = x
        .unary(UnaryOp::Abs)?
        .compare(CompareOp::Eq, f64::INFINITY)?;
    let is_void = is_infinite.binary(BinaryOp::And, weight.compare(CompareOp::Eq, 0.0)?)?;
    is_void.select(0.0.beside(x)?, x)?.mul(weight)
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
    ensure!(
        delta > 0.0,
        Value,
        "huber_loss needs a positive delta, but got {delta}"
    );
    let size = residual("huber_loss", prediction, target)?.unary(UnaryOp::Abs)?;
    let is_near = size.compare(CompareOp::Lt, delta)?;
    // An infinity on the side not taken would still make the gradient NaN.
    let near = is_near.select(&size, 0.0)?;
    is_near.select(
        near.mul(&near)?.mul(0.5)?,
        size.sub(0.5 * delta)?.mul(delta)?,
    )
}

pub fn binary_cross_entropy_with_logits(logits: &Expr, target: &Term) -> Result<Expr> {
    let [x, y] = paired("binary_cross_entropy_with_logits", logits, target)?;
    // The same as softplus(x) - x * y, which would cancel for a large x and a target of 1.
    let positive = x.compare(CompareOp::Le, 0.0)?.unary(UnaryOp::Not)?;
    let (folded, weight) = (
        positive.select(x.unary(UnaryOp::Neg)?, &x)?,
        positive.select(y.sub(1.0)?, &y)?,
    );
    softplus(&folded)?.sub(weighted(&x, &weight)?)
}

pub(super) fn reduced(losses: Expr, reduction: &str) -> Result<Expr> {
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
