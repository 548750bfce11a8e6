//! The sum that an H100's tensor cores make, which defines products in bfloat16 and TF32.
//! docs/numerics.md states it in words.

use crate::ops::Precision;

/// A term keeps this many bits below the largest exponent of its group.
pub const FRACTION_BITS: i32 = 25;
/// A group's exponent is never taken to be lower.
pub const LEAST_EXPONENT: i32 = -133;

/// Carries `sum` on over the products of `a` and `b`, whose elements are already rounded to
/// `precision`. A last group that is short acts as if zeros filled it.
pub fn accumulate(precision: Precision, sum: f32, a: &[f32], b: &[f32]) -> f32 {
    let len = precision.group_len();
    let groups = a.chunks(len).zip(b.chunks(len));
    groups.fold(sum, |sum, (a, b)| add_group(sum, a, b))
}

/// A subnormal has the exponent of the smallest normal number.
fn exponent(x: f32) -> i32 {
    (x.to_bits() >> 23 & 0xff).max(1) as i32 - 127
}

fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

/// Every step is exact in float64, but for the two that cut toward zero.
fn add_group(sum: f32, a: &[f32], b: &[f32]) -> f32 {
    let pairs = || a.iter().copied().zip(b.iter().copied()).chain([(sum, 1.0)]);
    let terms = || pairs().map(|(x, y)| f64::from(x) * f64::from(y));
    let plain: f64 = terms().sum();
    if !plain.is_finite() {
        return plain as f32;
    }
    let largest = pairs()
        .filter(|&(x, y)| x != 0.0 && y != 0.0)
        .map(|(x, y)| exponent(x) + exponent(y))
        .fold(LEAST_EXPONENT, i32::max);
    let scale = power_of_two(FRACTION_BITS - largest);
    let units: i64 = terms().map(|term| (term * scale) as i64).sum();
    toward_zero(units as f64 / scale)
}

/// Overflow gives an infinity, and a zero is always positive.
fn toward_zero(exact: f64) -> f32 {
    let nearest = exact as f32;
    let is_beyond = f64::from(nearest).abs() > exact.abs() && exact.abs() < power_of_two(128);
    f32::from_bits(nearest.to_bits() - u32::from(is_beyond)) + 0.0
}
