//! `log`, and the functions that are made from it.

use std::f64::consts::FRAC_1_SQRT_2;

use super::{
    constants::{LN_2, LOG, LONG_LOG, TWO_THIRDS},
    exponential::exp_of_sum,
    real::{Real, either, fast_two_sum, part, polynomial, two_product},
};

/// Gives `k` and `f` such that a positive `x` is `2^k (1 + f)`, with `1 + f` from √½ to √2.
#[inline(always)]
fn split<F: Real>(x: F) -> (F, F) {
    let smallest = either::<F, _>([f32::MIN_POSITIVE.into(), f64::MIN_POSITIVE]);
    let is_subnormal = x.is_below(F::of(smallest));
    let normal = F::select(is_subnormal, x * F::of(F::WHOLE), x);
    let start = F::of(FRAC_1_SQRT_2).bits();
    let offset = normal.bits() + (F::of(1.0).bits() - start);
    let exponent = F::with_bits((offset >> F::MANTISSA) + F::of(F::WHOLE).bits());
    let zero = F::WHOLE + F::BIAS;
    let zero = F::select(is_subnormal, F::of(zero + F::MANTISSA as f64), F::of(zero));
    let mantissa = offset & F::integer((1 << F::MANTISSA) - 1);
    (exponent - zero, F::with_bits(mantissa + start) - F::of(1.0))
}

/// The logarithm of `x`, given what it is if `x` is positive and finite.
#[inline(always)]
fn with_limits<F: Real>(x: F, finite: F) -> F {
    let (zero, infinity) = (F::of(0.0), F::of(f64::INFINITY));
    let not_positive = F::select(x.equals(zero), -infinity, F::of(f64::NAN));
    F::select(
        zero.is_below(x),
        F::select(x.equals(infinity), x, finite),
        not_positive,
    )
}

/// `log(x)`, plus any correction that is small beside it.
#[inline(always)]
fn corrected_log<F: Real>(x: F, correction: Option<F>) -> F {
    let (k, f) = split(x);
    let s = f / (F::of(2.0) + f);
    let series = s * s * polynomial(s * s, LOG);
    let half_square = F::of(0.5) * f * f;
    let low = match correction {
        Some(correction) => k.fma(part(LN_2, 1), correction),
        None => k * part(LN_2, 1),
    };
    let small_terms = s.fma(half_square + series, low) - half_square;
    with_limits(x, k.fma(part(LN_2, 0), small_terms + f))
}

#[inline(always)]
pub fn log<F: Real>(x: F) -> F {
    corrected_log(x, None)
}

#[inline(always)]
pub fn log1p<F: Real>(x: F) -> F {
    let (sum, error) = fast_two_sum(F::of(1.0), x);
    F::select(
        x.equals(F::of(0.0)),
        x,
        corrected_log(sum, Some(error / sum)),
    )
}

/// `log(x)` as a sum of two floats, since a power multiplies its error by up to the largest exponent.
#[inline(always)]
fn long_log<F: Real>(x: F) -> (F, F) {
    let ((k, f), two) = (split(x), F::of(2.0));
    let (divisor, divisor_low) = fast_two_sum(two, f);
    let s = f / divisor;
    let s_low = (-s).fma(divisor_low, (-s).fma(divisor, f)) / divisor;
    let (square, square_low) = two_product(s, s);
    let (cube, cube_low) = two_product(square, s);
    let (term, term_low) = two_product(cube, part(TWO_THIRDS, 0));
    let term_low = cube.fma(part(TWO_THIRDS, 1), term_low);
    let term_low = square_low
        .fma(s, cube_low)
        .fma(part(TWO_THIRDS, 0), term_low);
    let slope = square.fma(square, square).fma(two, two);
    let rest = (cube * square).fma(polynomial(square, LONG_LOG), s_low.fma(slope, term_low));
    let (sum, first_error) = fast_two_sum(two * s, term);
    let (sum, second_error) = fast_two_sum(k * part(LN_2, 0), sum);
    let low = k.fma(part(LN_2, 1), first_error + second_error) + rest;
    let (high, low) = fast_two_sum(sum, low);
    (with_limits(x, high), low)
}

/// With the special cases of C's `pow`.
#[inline(always)]
pub fn pow<F: Real>(x: F, y: F) -> F {
    let (zero, one, infinity) = (F::of(0.0), F::of(1.0), F::of(f64::INFINITY));
    let (log_high, log_low) = long_log(x.magnitude());
    let (high, low) = two_product(y, log_high);
    let power = exp_of_sum(high, y.fma(log_low, low), one);

    let (is_whole, half) = (y.rint().equals(y), F::of(0.5) * y);
    let power = F::select(
        is_whole & !half.rint().equals(half),
        power.with_sign_of(x),
        power,
    );
    let is_complex = x.is_below(zero) & (-infinity).is_below(x) & !is_whole;
    let is_one = y.equals(zero) | x.equals(one) | (x.equals(-one) & y.magnitude().equals(infinity));
    F::select(is_one, one, F::select(is_complex, F::of(f64::NAN), power))
}
