//! Elementwise functions of one operand.

use std::f64::consts::{LOG2_E, LOG10_E};

use croton_graph::{
    DType, Expr, Result, ensure,
    ops::{BinaryOp, CompareOp, UnaryOp},
};

use super::{binary, compare, stable_log::stable_log};
use crate::{Term, float_dtype, registry::define_ops};

/// As in NumPy, bools give int8.
fn square(x: Term) -> Result<Term> {
    let x = match x {
        Term::Tensor(x) if x.dtype() == DType::Bool => x.cast(DType::Int8)?.into(),
        other => other,
    };
    binary(BinaryOp::Mul, &x, &x)
}

/// Any of the unary primitives. Those that need a float make one of an integer.
pub fn unary(op: UnaryOp, x: &Term) -> Result<Term> {
    if op == UnaryOp::Neg && x.as_length().is_some() {
        return binary(BinaryOp::Sub, &Term::Int(0), x);
    }
    let dtype = match (op.accepts(DType::Int64), x.is_weak()) {
        (true, _) => x.dtype(),
        (false, true) => DType::Float64,
        (false, false) => float_dtype(x.dtype()),
    };
    let operand = x.expr_as(dtype)?;
    let result = if op == UnaryOp::Log {
        stable_log(&operand)?
    } else {
        operand.unary(op)?
    };
    Term::result_of(&[x], result)
}

/// By NumPy's formula, which scales, rounds and scales back.
fn round(x: &Term, decimals: i64) -> Result<Term> {
    let is_whole = !x.dtype().is_float();
    if decimals == 0 || is_whole && decimals > 0 {
        return unary(UnaryOp::Round, x);
    }
    ensure!(
        decimals.unsigned_abs() <= 22,
        Value,
        "`decimals` is from -22 to 22, not {decimals}"
    );
    // Up to there, powers of ten are exact.
    let scale = Term::Float((0..decimals.abs()).fold(1.0, |scale, _| scale * 10.0));
    let [there, back] = if decimals > 0 {
        [BinaryOp::Mul, BinaryOp::Div]
    } else {
        [BinaryOp::Div, BinaryOp::Mul]
    };
    // The scaled value soon leaves the range of a 16-bit float.
    let wide = match x {
        Term::Tensor(x) if !is_whole => x.cast(x.dtype().for_sums())?.into(),
        other => other.clone(),
    };
    let rounded = binary(
        back,
        &unary(UnaryOp::Round, &binary(there, &wide, &scale)?)?,
        &scale,
    )?;
    Term::result_of(&[x], rounded.expr_as(x.dtype())?)
}

/// The logarithm in the base whose logarithm of e is `log_of_e`.
fn rescaled_log(x: &Term, log_of_e: f64) -> Result<Term> {
    binary(
        BinaryOp::Mul,
        &unary(UnaryOp::Log, x)?,
        &Term::Float(log_of_e),
    )
}

/// Divides in float64, so that a power of the base gives its exponent.
fn log_in_base(x: &Term, log_of_e: f64) -> Result<Term> {
    let Term::Tensor(tensor) = x else {
        return rescaled_log(x, log_of_e);
    };
    let wide = Term::from(tensor.cast(tensor.dtype().promote(DType::Float64))?);
    rescaled_log(&wide, log_of_e)?
        .expr_as(float_dtype(tensor.dtype()))
        .map(Term::Tensor)
}

pub fn log2(x: &Term) -> Result<Term> {
    log_in_base(x, LOG2_E)
}

pub fn log10(x: &Term) -> Result<Term> {
    log_in_base(x, LOG10_E)
}

pub fn isnan(x: &Term) -> Result<Term> {
    compare(CompareOp::Ne, x, x)
}

pub fn isinf(x: &Term) -> Result<Term> {
    compare(
        CompareOp::Eq,
        &unary(UnaryOp::Abs, x)?,
        &Term::Float(f64::INFINITY),
    )
}

pub fn isfinite(x: &Term) -> Result<Term> {
    compare(
        CompareOp::Lt,
        &unary(UnaryOp::Abs, x)?,
        &Term::Float(f64::INFINITY),
    )
}

define_ops! {
    /// `-x`.
    negative(x: Term) => unary(UnaryOp::Neg, &x);
    /// `~x`: not, for bools, and every bit flipped, for integers.
    invert(x: Term) => unary(UnaryOp::Not, &x);
    /// The absolute value.
    abs(x: Term) => unary(UnaryOp::Abs, &x);
    /// -1, 0 or 1.
    sign(x: Term) => unary(UnaryOp::Sign, &x);
    /// Rounds down.
    floor(x: Term) => unary(UnaryOp::Floor, &x);
    /// Rounds up.
    ceil(x: Term) => unary(UnaryOp::Ceil, &x);
    /// Rounds to this many decimal places, and a half to the even digit.
    round(x: Term, decimals: i64 = 0) => round(&x, decimals);
    /// The square root.
    sqrt(x: Term) => unary(UnaryOp::Sqrt, &x);
    /// `x * x`.
    square(x: Term) => square(x);
    /// e to the power `x`.
    exp(x: Term) => unary(UnaryOp::Exp, &x);
    /// `exp(x) - 1`, accurate near 0.
    expm1(x: Term) => unary(UnaryOp::Expm1, &x);
    /// The natural logarithm. That of `softmax(x)`, `sigmoid(x)` or `1 - sigmoid(x)`, or of
    /// elements picked from those, is computed from `x`, and stays finite.
    log(x: Term) => unary(UnaryOp::Log, &x);
    /// `log(1 + x)`, accurate near 0.
    log1p(x: Term) => unary(UnaryOp::Log1p, &x);
    /// The logarithm in base 2.
    log2(x: Term) => log2(&x);
    /// The logarithm in base 10.
    log10(x: Term) => log10(&x);
    /// The sine, of radians.
    sin(x: Term) => unary(UnaryOp::Sin, &x);
    /// The cosine, of radians.
    cos(x: Term) => unary(UnaryOp::Cos, &x);
    /// The hyperbolic tangent.
    tanh(x: Term) => unary(UnaryOp::Tanh, &x);
    /// The error function.
    erf(x: Term) => unary(UnaryOp::Erf, &x);
    /// `1 - erf(x)`, accurate where that is small.
    erfc(x: Term) => unary(UnaryOp::Erfc, &x);
    /// `1 / x`, always a float.
    reciprocal(x: Term) => binary(BinaryOp::Pow, &x, &Term::Float(-1.0));
    /// `1 / sqrt(x)`.
    rsqrt(x: Term) => binary(BinaryOp::Pow, &x, &Term::Float(-0.5));
    /// Whether it is NaN.
    isnan(x: Term) => isnan(&x);
    /// Whether it is infinite.
    isinf(x: Term) => isinf(&x);
    /// Whether it is neither infinite nor NaN.
    isfinite(x: Term) => isfinite(&x);
    /// `x` in another dtype. Integers wrap; floats truncate and saturate, and NaN gives 0.
    cast(x: Expr, dtype: DType) => x.cast(dtype);
    /// `cast`, under NumPy's name.
    astype(x: Expr, dtype: DType) => x.cast(dtype);
}
