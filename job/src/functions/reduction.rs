//! Sums, means, extremes and their kin.

use croton_graph::{
    DType, Expr, Kind, Len, Result, ensure,
    ops::{BinaryOp, CompareOp, ReduceOp, UnaryOp},
};

use super::{
    Axes,
    axes::{along, with_ones},
};
use crate::{float_dtype, registry::define_ops};

/// The dtype of a sum or product: integers widen to 64 bits.
pub fn sum_dtype(dtype: DType) -> DType {
    match dtype.kind() {
        Kind::Bool | Kind::Signed => DType::Int64,
        Kind::Unsigned => DType::UInt64,
        Kind::Float | Kind::Complex => dtype,
    }
}

/// How many elements of `x` lie along `axes`.
pub(crate) fn count_along(x: &Expr, axes: &[usize]) -> Len {
    axes.iter().map(|&axis| &x.shape()[axis]).product()
}

pub(super) fn is_empty_along(x: &Expr, axes: &[usize]) -> bool {
    count_along(x, axes).as_constant() == Some(0)
}

fn reduce_with(
    x: &Expr,
    axes: &Axes,
    keepdims: bool,
    reduce: impl FnOnce(&[usize]) -> Result<Expr>,
) -> Result<Expr> {
    let axes = axes.resolve(x.rank())?;
    let reduced = reduce(&axes)?;
    if keepdims {
        reduced.reshape(&with_ones(x.shape(), &axes))
    } else {
        Ok(reduced)
    }
}

/// Runs `compute` on `x` as a float of at least 32 bits, and rounds once at the end.
pub(super) fn in_float(x: &Expr, compute: impl FnOnce(&Expr) -> Result<Expr>) -> Result<Expr> {
    let dtype = float_dtype(x.dtype());
    compute(&x.cast(dtype.for_sums())?)?.cast(dtype)
}

/// As [`in_float`], in float64: its range holds the squares and products of narrower floats.
fn in_float64(x: &Expr, compute: impl FnOnce(&Expr) -> Result<Expr>) -> Result<Expr> {
    let dtype = float_dtype(x.dtype());
    compute(&x.cast(dtype.promote(DType::Float64))?)?.cast(dtype)
}

fn divide_by(total: &Expr, count: Len) -> Result<Expr> {
    total.div(
        Expr::length(count)?
            .cast(total.dtype())?
            .broadcast_to(total.shape())?,
    )
}

pub(super) fn mean_along(x: &Expr, axes: &[usize]) -> Result<Expr> {
    divide_by(&x.reduce(ReduceOp::Sum, axes)?, count_along(x, axes))
}

/// `op` along `axes`, repeated to the shape of `x`.
pub(super) fn spread(x: &Expr, op: ReduceOp, axes: &[usize]) -> Result<Expr> {
    x.reduce(op, axes)?.unreduce(axes, x.shape())
}

/// `sum`, `prod`, `min` or `max`.
pub fn reduce(op: ReduceOp, x: &Expr, axes: &Axes, keepdims: bool) -> Result<Expr> {
    let widens = matches!(op, ReduceOp::Sum | ReduceOp::Prod);
    let x = if widens {
        x.cast(sum_dtype(x.dtype()))?
    } else {
        x.clone()
    };
    reduce_with(&x, axes, keepdims, |axes| match op {
        ReduceOp::Prod if x.dtype().is_float() => in_float64(&x, |x| x.reduce(op, axes)),
        _ => x.reduce(op, axes),
    })
}

pub fn mean(x: &Expr, axes: &Axes, keepdims: bool) -> Result<Expr> {
    reduce_with(x, axes, keepdims, |axes| {
        in_float(x, |x| mean_along(x, axes))
    })
}

fn variance_along(x: &Expr, axes: &[usize], ddof: u32) -> Result<Expr> {
    ensure!(
        x.dtype().is_float(),
        DType,
        "a variance is not defined on {}",
        x.dtype()
    );
    let deviation = x.sub(mean_along(x, axes)?.unreduce(axes, x.shape())?)?;
    let freedom = (&count_along(x, axes) - &Len::new(ddof.into())).maximum(&Len::new(0));
    divide_by(
        &deviation.mul(&deviation)?.reduce(ReduceOp::Sum, axes)?,
        freedom,
    )
}

pub fn var(x: &Expr, axes: &Axes, ddof: u32, keepdims: bool) -> Result<Expr> {
    reduce_with(x, axes, keepdims, |axes| {
        in_float64(x, |x| variance_along(x, axes, ddof))
    })
}

/// Where all the elements are equal, the gradient is 0, as in PyTorch.
pub fn std(x: &Expr, axes: &Axes, ddof: u32, keepdims: bool) -> Result<Expr> {
    reduce_with(x, axes, keepdims, |axes| {
        in_float64(x, |x| {
            let variance = variance_along(x, axes, ddof)?;
            variance
                .compare(CompareOp::Ne, 0.0)?
                .select(&variance, 0.0)?
                .unary(UnaryOp::Sqrt)
        })
    })
}

/// Counts, since the maximum of no elements is an error and `any` of none is false.
fn count_is(x: &Expr, op: CompareOp, axes: &Axes, keepdims: bool) -> Result<Expr> {
    reduce(ReduceOp::Sum, x, axes, keepdims)?.compare(op, 0.0)
}

pub fn any(x: &Expr, axes: &Axes, keepdims: bool) -> Result<Expr> {
    count_is(&x.cast(DType::Bool)?, CompareOp::Ne, axes, keepdims)
}

pub fn all(x: &Expr, axes: &Axes, keepdims: bool) -> Result<Expr> {
    count_is(
        &x.cast(DType::Bool)?.unary(UnaryOp::Not)?,
        CompareOp::Eq,
        axes,
        keepdims,
    )
}

/// `argmax` or `argmin`.
pub fn arg_extreme(largest: bool, x: &Expr, axis: Option<i64>, keepdims: bool) -> Result<Expr> {
    let (searched, position) = along(x, axis)?;
    let axes = axis.map_or(Axes::All, |axis| Axes::Only(vec![axis]));
    reduce_with(x, &axes, keepdims, |_| {
        searched.arg_extreme(largest, position)
    })
}

pub fn cumsum(x: &Expr, axis: Option<i64>) -> Result<Expr> {
    let (x, axis) = along(x, axis)?;
    // One chain of float32 additions drifts: by 0.2% over 200,000 equal terms.
    if x.dtype().kind() >= Kind::Float {
        return in_float64(&x, |x| x.cumsum(axis));
    }
    x.cast(sum_dtype(x.dtype()))?.cumsum(axis)
}

pub fn logsumexp(x: &Expr, axes: &Axes, keepdims: bool) -> Result<Expr> {
    reduce_with(x, axes, keepdims, |axes| {
        in_float(x, |x| {
            if is_empty_along(x, axes) {
                return x.reduce(ReduceOp::Sum, axes)?.unary(UnaryOp::Log);
            }
            let largest = x.reduce(ReduceOp::Max, axes)?.stop_gradient()?;
            // An infinite shift would give infinity minus infinity.
            let most = match x.dtype() {
                DType::Float64 => f64::MAX,
                _ => f32::MAX.into(),
            };
            let shift = largest
                .binary(BinaryOp::Min, most)?
                .binary(BinaryOp::Max, -most)?;
            let terms = x
                .sub(shift.unreduce(axes, x.shape())?)?
                .unary(UnaryOp::Exp)?;
            terms
                .reduce(ReduceOp::Sum, axes)?
                .unary(UnaryOp::Log)?
                .add(shift)
        })
    })
}

/// NumPy's `dtype=`: what `x` is cast to first, and so what the result has.
fn in_dtype(
    x: &Expr,
    dtype: Option<DType>,
    op: impl FnOnce(&Expr) -> Result<Expr>,
) -> Result<Expr> {
    match dtype {
        Some(dtype) => op(&x.cast(dtype)?)?.cast(dtype),
        None => op(x),
    }
}

define_ops! {
    /// The sum along one axis, a list of them, or all. Integers widen to 64 bits, unless a `dtype`
    /// is given: `x` is cast to that first, and the result has it.
    sum(x: Expr, axis: Axes = None, keepdims: bool = False, dtype: Option<DType> = None)
        => in_dtype(&x, dtype, |x| reduce(ReduceOp::Sum, x, &axis, keepdims));
    /// The product. Integers widen to 64 bits.
    prod(x: Expr, axis: Axes = None, keepdims: bool = False, dtype: Option<DType> = None)
        => in_dtype(&x, dtype, |x| reduce(ReduceOp::Prod, x, &axis, keepdims));
    /// The mean.
    mean(x: Expr, axis: Axes = None, keepdims: bool = False, dtype: Option<DType> = None)
        => in_dtype(&x, dtype, |x| mean(x, &axis, keepdims));
    /// The variance: squared deviations from the mean, over the count less `ddof`.
    var(
        x: Expr, axis: Axes = None, ddof: u32 = 0, keepdims: bool = False,
        dtype: Option<DType> = None
    ) => in_dtype(&x, dtype, |x| var(x, &axis, ddof, keepdims));
    /// The square root of `var`. Where it is 0, so is its gradient.
    std(
        x: Expr, axis: Axes = None, ddof: u32 = 0, keepdims: bool = False,
        dtype: Option<DType> = None
    ) => in_dtype(&x, dtype, |x| std(x, &axis, ddof, keepdims));
    /// The smallest element. Ties share the gradient evenly.
    min(x: Expr, axis: Axes = None, keepdims: bool = False)
        => reduce(ReduceOp::Min, &x, &axis, keepdims);
    /// The largest element. Ties share the gradient evenly.
    max(x: Expr, axis: Axes = None, keepdims: bool = False)
        => reduce(ReduceOp::Max, &x, &axis, keepdims);
    /// Whether some element is other than zero.
    any(x: Expr, axis: Axes = None, keepdims: bool = False) => any(&x, &axis, keepdims);
    /// Whether every element is other than zero.
    all(x: Expr, axis: Axes = None, keepdims: bool = False) => all(&x, &axis, keepdims);
    /// The index of the first smallest element; with no axis, in the flattened tensor.
    argmin(x: Expr, axis: Option<i64> = None, keepdims: bool = False)
        => arg_extreme(false, &x, axis, keepdims);
    /// The index of the first largest element; with no axis, in the flattened tensor.
    argmax(x: Expr, axis: Option<i64> = None, keepdims: bool = False)
        => arg_extreme(true, &x, axis, keepdims);
    /// Running sums; with no axis, of the flattened tensor. Floats are added in float64.
    cumsum(x: Expr, axis: Option<i64> = None, dtype: Option<DType> = None)
        => in_dtype(&x, dtype, |x| cumsum(x, axis));
    /// `log(sum(exp(x)))`, without overflow.
    logsumexp(x: Expr, axis: Axes = None, keepdims: bool = False) => logsumexp(&x, &axis, keepdims);
}
