//! Trigonometric, hyperbolic and other functions that are composites of the primitive ones.
//!
//! Each formula avoids cancellation and early overflow, and so stays within 4 units in the last place.

use std::f64::consts::{E, LN_2};

use croton_graph::{
    DType, Expr, Operand, Result,
    ops::{
        BinaryOp::{Atan2, Max, Or, Pow},
        CompareOp::{Eq, Lt},
        Composite,
        UnaryOp::{Abs, Cos, Exp, Expm1, Log, Log1p, Neg, Sin, Sqrt},
    },
};

use super::{
    activation::{sigmoid, with_gradient},
    broadcast::align,
    reduction::in_float,
};
use crate::{Term, float_dtype, promote, registry::define_ops};

/// Beyond this, `sinh` and `cosh` are half of `exp`, which overflows before they do.
const STEEP: f64 = 80.0;
/// Beyond this, `asinh` and `acosh` are `log(2x)`, and a square would soon overflow.
const FAR: f64 = 1e9;

/// Applies a function to its operands as floats of one dtype and shape.
pub(super) fn on_floats<const N: usize>(
    name: &str,
    operands: [&Term; N],
    function: impl FnOnce(&[Expr; N]) -> Result<Expr>,
) -> Result<Term> {
    let is_plain = operands.iter().all(|operand| operand.is_weak());
    let dtype = if is_plain {
        DType::Float64
    } else {
        float_dtype(promote(&operands))
    };
    let aligned = align(name, operands.map(|operand| (operand, dtype)))?;
    Term::result_of(&operands, function(&aligned)?)
}

/// A function of one operand. `slope` takes the operand and the result.
fn of_one(
    name: &str,
    x: &Term,
    value: fn(&Expr) -> Result<Expr>,
    slope: fn(&Expr, &Expr) -> Result<Expr>,
) -> Result<Term> {
    on_floats(name, [x], |[x]| {
        with_gradient(name, &[], x, value, |x, y, g| g.mul(slope(x, y)?))
    })
}

/// A symmetric function of two. `slope` takes an operand, the other one and the result.
fn of_two(
    name: &str,
    operands: [&Term; 2],
    value: fn(&Expr, &Expr) -> Result<Expr>,
    slope: fn(&Expr, &Expr, &Expr) -> Result<Expr>,
) -> Result<Term> {
    on_floats(name, operands, |[a, b]| {
        let (dtype, wide) = (a.dtype(), a.dtype().for_sums());
        let op = Composite::trace(name, &[], &[a, b], |x| {
            Ok(vec![
                value(&x[0].cast(wide)?, &x[1].cast(wide)?)?.cast(dtype)?,
            ])
        })?
        .with_gradient(&[a, b], |node| {
            let (x, y, g) = (node.inputs, &node.outputs[0], &node.gradients[0]);
            Ok(vec![
                g.mul(slope(&x[0], &x[1], y)?)?,
                g.mul(slope(&x[1], &x[0], y)?)?,
            ])
        })?;
        Expr::apply(op, &[a, b])
    })
}

fn inverse(x: &Expr) -> Result<Expr> {
    1.0.beside(x)?.div(x)
}

/// Extends a function to negative arguments, as an odd one. -0 stays -0.
fn odd(x: &Expr, function: impl FnOnce(&Expr) -> Result<Expr>) -> Result<Expr> {
    let is_negative = x.compare(Lt, 0.0)?;
    let value = function(&is_negative.select(x.unary(Neg)?, x)?)?;
    is_negative.select(value.unary(Neg)?, &value)
}

fn one_minus_square(x: &Expr) -> Result<Expr> {
    let one = 1.0.beside(x)?;
    let is_small = x.unary(Abs)?.compare(Lt, 0.7)?;
    is_small.select(one.sub(x.mul(x)?)?, one.sub(x)?.mul(one.add(x)?)?)
}

/// The other leg of a right triangle whose hypotenuse is 1.
fn leg(x: &Expr) -> Result<Expr> {
    one_minus_square(x)?.unary(Sqrt)
}

/// `near(x)`, or else half of `exp(x)`. An overflow in the arm not taken would spoil a gradient.
fn until_steep(x: &Expr, near: impl FnOnce(&Expr) -> Result<Expr>) -> Result<Expr> {
    let is_near = x.compare(Lt, STEEP)?;
    let half_exp = x.sub(2.0)?.unary(Exp)?.mul(E * E / 2.0)?;
    is_near.select(near(&is_near.select(x, 0.0)?)?, half_exp)
}

fn sinh(x: &Expr) -> Result<Expr> {
    odd(x, |x| {
        until_steep(x, |x| {
            let excess = x.unary(Expm1)?;
            excess.add(excess.div(excess.add(1.0)?)?)?.mul(0.5)
        })
    })
}

fn cosh(x: &Expr) -> Result<Expr> {
    until_steep(&x.unary(Abs)?, |x| {
        let power = x.unary(Exp)?;
        power.add(inverse(&power)?)?.mul(0.5)
    })
}

/// `log(1 + excess)`, or else `log(2x)`.
fn log_until_far(x: &Expr, excess: Expr) -> Result<Expr> {
    x.compare(Lt, FAR)?
        .select(excess.unary(Log1p)?, x.unary(Log)?.add(LN_2)?)
}

fn asinh(x: &Expr) -> Result<Expr> {
    odd(x, |x| {
        let square = x.mul(x)?;
        let root = square.add(1.0)?.unary(Sqrt)?;
        x.compare(Eq, 0.0)?
            .select(x, log_until_far(x, x.add(square.div(root.add(1.0)?)?)?)?)
    })
}

fn acosh(x: &Expr) -> Result<Expr> {
    let excess = x.sub(1.0)?;
    let root = excess.mul(excess.add(2.0)?)?.unary(Sqrt)?;
    x.compare(Lt, 1.0)?
        .select(f64::NAN.beside(x)?, log_until_far(x, excess.add(root)?)?)
}

fn atanh(x: &Expr) -> Result<Expr> {
    odd(x, |x| {
        x.mul(2.0)?
            .div(1.0.beside(x)?.sub(x)?)?
            .unary(Log1p)?
            .mul(0.5)
    })
}

/// A power of two keeps the squares in range, and changes no bit of them.
fn hypot(a: &Expr, b: &Expr) -> Result<Expr> {
    let (a, b) = (a.unary(Abs)?, b.unary(Abs)?);
    let exponents: [i32; 3] = if a.dtype() == DType::Float64 {
        [500, -600, 700]
    } else {
        [50, -70, 90]
    };
    let [limit, shrink, grow] = exponents.map(|n| f64::from_bits(((n + 1023) as u64) << 52));
    let larger = a.binary(Max, &b)?;
    let scale = larger.compare(Lt, limit)?.select(1.0.beside(&a)?, shrink)?;
    let scale = larger
        .compare(Lt, 1.0 / limit)?
        .select(grow.beside(&a)?, scale)?;
    let (x, y) = (a.mul(&scale)?, b.mul(&scale)?);
    let length = x.mul(&x)?.add(y.mul(&y)?)?.unary(Sqrt)?.div(scale)?;
    let is_infinite = a
        .compare(Eq, f64::INFINITY)?
        .binary(Or, b.compare(Eq, f64::INFINITY)?)?;
    is_infinite.select(f64::INFINITY.beside(&a)?, length)
}

/// `a - b`, and 0 for two equal infinities.
fn gap(a: &Expr, b: &Expr) -> Result<Expr> {
    let is_infinite = a.unary(Abs)?.compare(Eq, f64::INFINITY)?;
    let is_undefined = is_infinite.select(a.compare(Eq, b)?, &is_infinite)?;
    is_undefined.select(0.0.beside(a)?, a.sub(b)?)
}

fn logaddexp(a: &Expr, b: &Expr) -> Result<Expr> {
    let rest = gap(a, b)?
        .unary(Abs)?
        .unary(Neg)?
        .unary(Exp)?
        .unary(Log1p)?;
    a.binary(Max, b)?.add(rest)
}

define_ops! {
    /// The tangent, of radians.
    tan(x: Term) => of_one("tan", &x, |x| x.unary(Sin)?.div(x.unary(Cos)?), |_, y| y.mul(y)?.add(1.0));
    /// The inverse sine, in radians.
    asin(x: Term) => of_one("asin", &x, |x| x.binary(Atan2, leg(x)?), |x, _| inverse(&leg(x)?));
    /// The inverse cosine, in radians.
    acos(x: Term) => of_one(
        "acos", &x, |x| leg(x)?.binary(Atan2, x), |x, _| inverse(&leg(x)?)?.unary(Neg)
    );
    /// The inverse tangent, in radians.
    atan(x: Term) => on_floats("atan", [&x], |[x]| x.binary(Atan2, 1.0));
    /// The angle of the point `(x, y)`, from -π to π.
    atan2(y: Term, x: Term) => on_floats("atan2", [&y, &x], |[y, x]| y.binary(Atan2, x));
    /// The hyperbolic sine.
    sinh(x: Term) => of_one("sinh", &x, sinh, |x, _| in_float(x, cosh));
    /// The hyperbolic cosine.
    cosh(x: Term) => of_one("cosh", &x, cosh, |x, _| in_float(x, sinh));
    /// The inverse hyperbolic sine.
    asinh(x: Term) => of_one("asinh", &x, asinh, |x, _| inverse(&x.mul(x)?.add(1.0)?.unary(Sqrt)?));
    /// The inverse hyperbolic cosine.
    acosh(x: Term) => of_one(
        "acosh", &x, acosh, |x, _| inverse(&one_minus_square(x)?.unary(Abs)?.unary(Sqrt)?)
    );
    /// The inverse hyperbolic tangent.
    atanh(x: Term) => of_one("atanh", &x, atanh, |x, _| inverse(&one_minus_square(x)?));
    /// 2 to the power `x`.
    exp2(x: Term) => of_one("exp2", &x, |x| 2.0.beside(x)?.binary(Pow, x), |_, y| y.mul(LN_2));
    /// `sqrt(a * a + b * b)`, without overflow.
    hypot(a: Term, b: Term) => of_two(
        "hypot", [&a, &b], hypot, |a, _, y| a.div(y.compare(Eq, 0.0)?.select(1.0.beside(y)?, y)?)
    );
    /// `log(exp(a) + exp(b))`, without overflow.
    logaddexp(a: Term, b: Term) => of_two(
        "logaddexp", [&a, &b], logaddexp, |a, b, _| sigmoid(&gap(a, b)?)
    );
}
