//! The core of layer, batch and group norms.

use croton_graph::{
    Expr, Operand, Result, ensure,
    ops::{Composite, UnaryOp},
};

use super::reduction::mean_along;

/// The mean along `axes`, and the mean square of the deviations from it.
pub(super) fn moments(x: &Expr, axes: &[usize]) -> Result<[Expr; 2]> {
    let mean = mean_along(x, axes)?;
    let deviation = x.sub(mean.unreduce(axes, x.shape())?)?;
    let variance = mean_along(&deviation.mul(&deviation)?, axes)?;
    Ok([mean, variance])
}

/// `1 / sqrt(variance + eps)`, repeated along the `axes` of `x`.
pub(super) fn scale_for(x: &Expr, variance: &Expr, axes: &[usize], eps: f64) -> Result<Expr> {
    ensure!(eps >= 0.0, Value, "`eps` cannot be negative, but got {eps}");
    let root = variance.add(eps)?.unary(UnaryOp::Sqrt)?;
    1.0.beside(variance)?.div(root)?.unreduce(axes, x.shape())
}

/// `(x - mean) / sqrt(variance + eps)`, with these moments, which lack `axes`.
pub(super) fn standardize_by(
    x: &Expr,
    [mean, variance]: [&Expr; 2],
    axes: &[usize],
    eps: f64,
) -> Result<Expr> {
    x.sub(mean.unreduce(axes, x.shape())?)?
        .mul(scale_for(x, variance, axes, eps)?)
}

/// As [`standardize_by`], with the [`moments`] of `x` itself.
///
/// The two sums of its gradient need nothing of each other, so one pass over memory makes both.
/// Differentiating the body would give two that do.
pub(super) fn standardize(x: &Expr, axes: &[usize], eps: f64) -> Result<Expr> {
    let op = Composite::trace("standardize", &[], &[x], |x| {
        let moments = moments(&x[0], axes)?;
        Ok(vec![standardize_by(&x[0], moments.each_ref(), axes, eps)?])
    })?
    .with_gradient(&[x], |node| {
        let (x, y, g) = (&node.inputs[0], &node.outputs[0], &node.gradients[0]);
        let mean = |terms: &Expr| mean_along(terms, axes)?.unreduce(axes, x.shape());
        let (shift, slope) = (mean(g)?, mean(&g.mul(y)?)?);
        let [_, variance] = moments(x, axes)?;
        let scale = scale_for(x, &variance, axes, eps)?;
        Ok(vec![g.sub(shift)?.sub(y.mul(slope)?)?.mul(scale)?])
    })?;
    Expr::apply(op, &[x])
}
