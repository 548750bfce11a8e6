//! Sines, cosines and angles.

use std::f64::consts::FRAC_2_PI;

use super::{
    constants::{ATAN, COS, HALF_PI, SIN, TWO_OVER_PI},
    real::{Real, either, fast_two_sum, part, polynomial, two_product, two_sum},
};

/// Beyond this, three floats of π/2 are too few to reduce an argument.
const MODERATE: [f64; 2] = [(1u64 << 17) as f64, (1u64 << 40) as f64];

/// `high + low + quarters * π/2`, where the low bits of `quarters` count.
struct Angle<F: Real> {
    high: F,
    low: F,
    quarters: F::Bits,
}

impl<F: Real> Angle<F> {
    /// Cody and Waite's reduction.
    #[inline(always)]
    fn moderate(x: F) -> Self {
        let shifted = x.fma(F::of(FRAC_2_PI), F::of(F::ROUNDER));
        let minus_n = F::of(F::ROUNDER) - shifted;
        let exact = minus_n.fma(part(HALF_PI, 0), x);
        let (product, product_error) = two_product(minus_n, part(HALF_PI, 1));
        let (high, error) = fast_two_sum(exact, product);
        Self {
            high,
            low: minus_n.fma(part(HALF_PI, 2), error + product_error),
            quarters: shifted.bits(),
        }
    }

    /// Payne and Hanek's: `x` times all the bits of 2/π, less whole turns. Where the terms cancel,
    /// the sum of two floats holds them exactly.
    #[inline(always)]
    fn huge(mut x: F) -> Self {
        let mut sum = [F::of(0.0), F::of(0.0), F::of(F::ROUNDER)];
        for &digits in either::<F, _>(TWO_OVER_PI) {
            let (product, error) = two_product(x, F::of(digits));
            sum = add_quarters(add_quarters(sum, product), error);
            x = x * F::of(0.5 / F::WHOLE);
        }
        let [fraction, fraction_low, whole] = sum;
        let (high, error) = two_product(fraction, part(HALF_PI, 0));
        let low = fraction_low.fma(part(HALF_PI, 0), fraction.fma(part(HALF_PI, 1), error));
        Self {
            high,
            low,
            quarters: whole.bits(),
        }
    }

    /// The sine, so many quarter turns further on.
    #[inline(always)]
    fn sine(self, further: u64) -> F {
        let Self {
            high,
            low,
            quarters,
        } = self;
        let (one, square) = (F::of(1.0), high * high);
        let head = square.fma(F::of(-0.5), one);
        let sine = high + (high * square).fma(polynomial(square, SIN), low * head);
        let head_error = (F::of(-0.5) * high).fma(high, one - head);
        let cosine =
            head + (square * square).fma(polynomial(square, COS), (-high).fma(low, head_error));
        let quarters = quarters + F::integer(further);
        let magnitude = F::select(F::is_odd(quarters), cosine, sine);
        F::with_bits(magnitude.bits() ^ ((quarters >> 1) << (F::WIDTH - 1)))
    }
}

/// Adds to a number of quarter turns, which is a fraction in two floats and a whole part.
#[inline(always)]
fn add_quarters<F: Real>([high, low, whole]: [F; 3], term: F) -> [F; 3] {
    let (sum, error) = two_sum(high, (term * F::of(0.25)).rint().fma(F::of(-4.0), term));
    let nearest = sum.rint();
    let (high, low) = fast_two_sum(sum - nearest, error + low);
    [high, low, whole + nearest]
}

/// Whether the sine and the cosine of `x` need the long reduction.
#[inline(always)]
pub fn is_huge<F: Real>(x: F) -> F::Mask {
    F::of(either::<F, _>(MODERATE)).is_below(x.magnitude())
}

/// [`sin`], where `x` is not huge.
#[inline(always)]
pub fn moderate_sin<F: Real>(x: F) -> F {
    F::select(x.equals(F::of(0.0)), x, Angle::moderate(x).sine(0))
}

/// [`cos`], where `x` is not huge.
#[inline(always)]
pub fn moderate_cos<F: Real>(x: F) -> F {
    Angle::moderate(x).sine(1)
}

#[inline(always)]
pub fn sin<F: Real>(x: F) -> F {
    x.rarely(
        is_huge(x),
        #[inline(always)]
        |x| Angle::huge(x).sine(0),
        moderate_sin(x),
    )
}

#[inline(always)]
pub fn cos<F: Real>(x: F) -> F {
    x.rarely(
        is_huge(x),
        #[inline(always)]
        |x| Angle::huge(x).sine(1),
        moderate_cos(x),
    )
}

/// With the special cases of C's `atan2`.
#[inline(always)]
pub fn atan2<F: Real>(y: F, x: F) -> F {
    let (zero, one) = (F::of(0.0), F::of(1.0));
    let (across, up) = (x.magnitude(), y.magnitude());
    let is_steep = across.is_below(up);
    let t = F::select(is_steep, across, up) / F::select(is_steep, up, across);
    // Two zeros, or two infinities, have no quotient.
    let t = F::select(across.equals(up), F::select(up.equals(zero), zero, one), t);
    let angle = (t * t * t).fma(polynomial(t * t, ATAN), t);

    // It is measured from the nearest axis, which is 0, 1 or 2 quarter turns round.
    let side = one.with_sign_of(x);
    let quarters = F::select(is_steep, one, one - side);
    let angle = angle * F::select(is_steep, -side, side);
    quarters
        .fma(part(HALF_PI, 0), quarters.fma(part(HALF_PI, 1), angle))
        .with_sign_of(y)
}
