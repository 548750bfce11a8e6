//! Exact functions of signs and bits, which are composites of the primitive ones.

use croton_graph::{
    DType, Expr, Operand, Result, ensure,
    ops::{
        BinaryOp::{And, FloorDiv, Mod, Or, Pow},
        CompareOp::{Le, Lt, Ne},
        UnaryOp::{Abs, Ceil, Floor, Neg},
    },
};

use super::{broadcast::align, elementary::on_floats};
use crate::{Term, promote, registry::define_ops};

/// Applies a function to its operands in one dtype and shape. As in NumPy, bools give int8.
fn on_numbers(
    name: &str,
    operands: [&Term; 2],
    function: fn(&Expr, &Expr) -> Result<Expr>,
) -> Result<Term> {
    let dtype = promote(&operands);
    let dtype = if dtype == DType::Bool {
        DType::Int8
    } else {
        dtype
    };
    let [a, b] = align(name, operands.map(|operand| (operand, dtype)))?;
    Term::result_of(&operands, function(&a, &b)?)
}

/// The sign of a NaN differs between processors, so it is never read.
fn signbit(x: &Expr) -> Result<Expr> {
    let is_negative = x.compare(Lt, 0.0)?;
    if !x.dtype().is_float() {
        return Ok(is_negative);
    }
    is_negative.binary(Or, 1.0.beside(x)?.div(x)?.compare(Lt, 0.0)?)
}

fn negated_where(condition: &Expr, x: &Expr) -> Result<Expr> {
    condition.select(x.unary(Neg)?, x)
}

fn trunc(x: &Expr) -> Result<Expr> {
    x.compare(Lt, 0.0)?.select(x.unary(Ceil)?, x.unary(Floor)?)
}

fn fmod(a: &Expr, b: &Expr) -> Result<Expr> {
    let is_negative = signbit(a)?;
    if a.dtype().is_float() {
        let rest = negated_where(&is_negative, a)?.binary(Mod, b.unary(Abs)?)?;
        return negated_where(&is_negative, &rest);
    }
    let rest = a.binary(Mod, b)?;
    let overshoots = rest
        .compare(Ne, 0.0)?
        .binary(And, is_negative.compare(Ne, signbit(b)?)?)?;
    overshoots.select(rest.sub(b)?, &rest)
}

fn power_of_two(count: &Expr) -> Result<Expr> {
    let dtype = count.dtype();
    ensure!(
        dtype.is_integer(),
        DType,
        "only integers can be shifted, not {dtype}; cast it first"
    );
    2.0.beside(count)?.binary(Pow, count)
}

/// In two steps, since the dtype cannot hold the largest divisors.
fn right_shift(x: &Expr, count: &Expr) -> Result<Expr> {
    let bits = (8 * x.dtype().size()) as f64;
    let is_within = count
        .compare(Le, bits)?
        .binary(And, 0.0.beside(count)?.compare(Le, count)?)?;
    let count = is_within.select(count, bits)?;
    let half = count.binary(FloorDiv, 2.0)?;
    x.binary(FloorDiv, power_of_two(&half)?)?
        .binary(FloorDiv, power_of_two(&count.sub(half)?)?)
}

define_ops! {
    /// Rounds toward zero.
    trunc(x: Term) => Term::result_of(&[&x], trunc(&x.expr()?)?);
    /// The remainder of `a / b`, with the sign of `a`.
    fmod(a: Term, b: Term) => on_numbers("fmod", [&a, &b], fmod);
    /// Whether it is negative or -0. A NaN is neither.
    signbit(x: Term) => Term::result_of(&[&x], signbit(&x.expr()?)?);
    /// The magnitude of `a`, with the sign of `b`.
    copysign(a: Term, b: Term) => on_floats(
        "copysign", [&a, &b], |[a, b]| negated_where(&signbit(b)?, &a.unary(Abs)?)
    );
    /// An integer's bits, moved up by `count`. A count that is negative or too large gives 0.
    bitwise_left_shift(x: Term, count: Term) => on_numbers(
        "bitwise_left_shift", [&x, &count], |x, count| x.mul(power_of_two(count)?)
    );
    /// An integer's bits, moved down by `count`. Its sign fills those that are left.
    bitwise_right_shift(x: Term, count: Term) => on_numbers(
        "bitwise_right_shift", [&x, &count], right_shift
    );
}
