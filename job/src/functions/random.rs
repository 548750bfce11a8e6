//! Random tensors. Each takes a key, which with the batch's stream decides its numbers.

use std::f64::consts::TAU;

use croton_graph::{
    DType, Expr, Len, Operand, Result, TensorType, ensure,
    ops::{BinaryOp, CompareOp, ReduceOp, UnaryOp},
    philox,
};

use super::{binary, reduction::spread, resolve_axis, variables::by_mode};
use crate::{
    Term,
    registry::{OneOrMore, define_ops},
    term::to_float,
};

fn unit(key: u64, shape: &[Len], dtype: DType) -> Result<Expr> {
    ensure!(
        dtype.is_float(),
        DType,
        "random numbers are floats, but got dtype {dtype}"
    );
    Expr::uniform(key, TensorType::new(dtype.for_sums(), shape))
}

/// `x * scale + shift`, without the steps that change nothing.
fn rescaled(x: Expr, scale: &Term, shift: &Term) -> Result<Expr> {
    let fitted = |term: &Term| term.expr_as(x.dtype())?.broadcast_to(x.shape());
    let scaled = if scale.as_float() == Some(1.0) {
        x.clone()
    } else {
        x.mul(fitted(scale)?)?
    };
    if shift.as_float() == Some(0.0) {
        Ok(scaled)
    } else {
        scaled.add(fitted(shift)?)
    }
}

pub fn uniform(key: u64, shape: &[Len], low: &Term, high: &Term, dtype: DType) -> Result<Expr> {
    rescaled(
        unit(key, shape, dtype)?,
        &binary(BinaryOp::Sub, high, low)?,
        low,
    )?
    .cast(dtype)
}

/// By the transform of Box and Muller.
pub fn normal(key: u64, shape: &[Len], mean: &Term, std: &Term, dtype: DType) -> Result<Expr> {
    let u = unit(philox::derive("radius", &[key]), shape, dtype)?;
    // 1 - u is never 0.
    let radius = 1.0
        .beside(&u)?
        .sub(u)?
        .unary(UnaryOp::Log)?
        .mul(-2.0)?
        .unary(UnaryOp::Sqrt)?;
    let angle = unit(philox::derive("angle", &[key]), shape, dtype)?.mul(TAU)?;
    rescaled(radius.mul(angle.unary(UnaryOp::Cos)?)?, std, mean)?.cast(dtype)
}

/// With `training` left out, it follows the phase.
pub fn dropout(key: u64, x: &Expr, p: f64, training: Option<&Term>) -> Result<Expr> {
    ensure!(
        (0.0..=1.0).contains(&p),
        Value,
        "dropout needs p from 0 to 1, but got {p}"
    );
    let x = to_float(x)?;
    if p == 0.0 {
        return Ok(x);
    }
    let dropped = unit(key, x.shape(), DType::Float32)?.compare(CompareOp::Lt, p)?;
    let scale = if p < 1.0 { 1.0 / (1.0 - p) } else { 0.0 };
    by_mode(
        training,
        &dropped.select(0.0.beside(&x)?, x.mul(scale)?)?,
        &x,
    )
}

/// The first class at which the running sum of probabilities passes one draw for the whole row.
pub fn categorical(key: u64, logits: &Expr, axis: i64) -> Result<Expr> {
    let axes = [resolve_axis(axis, logits.rank())?];
    let x = to_float(logits)?;
    let x = x.cast(x.dtype().for_sums())?;
    let largest = spread(&x, ReduceOp::Max, &axes)?;
    // An infinite maximum must not be taken from itself.
    let is_largest = x.compare(CompareOp::Eq, &largest)?;
    let shifted = is_largest.select(0.0.beside(&x)?, x.sub(largest)?)?;
    let weights = shifted.unary(UnaryOp::Exp)?.cast(DType::Float64)?;
    let sums = weights.cumsum(axes[0])?;
    let total = sums.reduce(ReduceOp::Max, &axes)?;
    let threshold = unit(key, total.shape(), DType::Float64)?.mul(total)?;
    let has_passed = (threshold.unreduce(&axes, x.shape())?).compare(CompareOp::Lt, sums)?;
    let is_possible = weights.compare(CompareOp::Ne, 0.0)?;
    (has_passed.binary(BinaryOp::And, is_possible)?).arg_extreme(true, axes[0])
}

define_ops! {
    with context;
    /// Numbers drawn evenly from `low` up to `high`: anew for each batch, or once inside `shared`.
    uniform(shape: OneOrMore<Len>, low: Term = 0.0, high: Term = 1.0, dtype: DType = "float32")
        => uniform(context.model.next_key(), &shape.0, &low, &high, dtype);
    /// Normally distributed numbers: anew for each batch, or once inside `shared`.
    normal(shape: OneOrMore<Len>, mean: Term = 0.0, std: Term = 1.0, dtype: DType = "float32")
        => normal(context.model.next_key(), &shape.0, &mean, &std, dtype);
    /// Draws a class for each row, with the probabilities `softmax(logits)`. The draw depends on the
    /// row's place in the whole batch, and not on the other rows.
    categorical(logits: Expr, axis: i64 = -1) => categorical(context.model.next_key(), &logits, axis);
    /// While training, zeros each element with probability `p` and divides the others by `1 - p`.
    dropout(x: Expr, p: f64 = 0.5, training: Option<Term> = None)
        => dropout(context.model.next_key(), &x, p, training.as_ref());
}
