//! The sum that an H100's tensor cores make, which defines products in bfloat16 and TF32.
//! docs/numerics.md states it in words.

use super::Precision;
use crate::philox;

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

/// Exponent fields, from the least to the most, and how many in 256 elements are zeros and are not finite.
struct Spread([u32; 2], u32, u32);

const SPREADS: [Spread; 9] = [
    // Ordinary numbers, whose sums cancel.
    Spread([125, 128], 0, 0),
    Spread([107, 147], 50, 0),
    // Products around the smallest subnormal, and around the smallest normal number.
    Spread([40, 56], 128, 0),
    Spread([54, 68], 64, 0),
    // Sums around the largest number, and products far beyond it.
    Spread([186, 191], 64, 0),
    Spread([150, 254], 180, 0),
    Spread([120, 130], 230, 0),
    Spread([0, 2], 64, 0),
    Spread([0, 254], 64, 2),
];

/// A row of factors that is hard on a tensor core, chosen by its number. Rows whose numbers are
/// multiples of 9 apart are alike, and meet in sums of one kind.
pub fn hard_factors(precision: Precision, row: u64, len: usize) -> impl Iterator<Item = f32> {
    let Spread([least, most], zeros, specials) = SPREADS[(row % 9) as usize];
    (0..len as u64).map(move |at| {
        let [bits, exponent, kind, _] = philox::block(0, row, at);
        let magnitude = match kind % 256 {
            share if share < zeros => 0,
            share if share < zeros + specials => 0x7f80_0000 | u32::from(kind >> 30 == 0) << 22,
            _ => (least + exponent % (most - least + 1)) << 23 | bits & 0x7f_ffff,
        };
        precision.round(f32::from_bits(bits & 0x8000_0000 | magnitude))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sum(start: f32, pairs: &[(f32, f32)]) -> f32 {
        let (a, b): (Vec<_>, Vec<_>) = pairs.iter().copied().unzip();
        accumulate(Precision::BFloat16, start, &a, &b)
    }

    #[test]
    fn terms_keep_two_bits_more_than_float32_and_are_cut_toward_zero() {
        let unit = 2f32.powi(-25);
        assert_eq!(sum(1.0, &[(unit, 1.0); 4]), 1.0 + f32::EPSILON);
        assert_eq!(sum(1.0, &[(unit, 1.0); 3]), 1.0);
        assert_eq!(sum(1.0, &[(unit, 0.5); 16]), 1.0);
        assert_eq!(sum(1.0, &[(unit, -0.5); 16]), 1.0);
        assert_eq!(sum(1.0, &[(unit, -1.0)]), 1.0f32.next_down());
    }

    #[test]
    fn a_product_is_not_normalised() {
        // 1.5 * 1.5 has the exponent 0, and 2.25 * 1 the exponent 1.
        let small = (2f32.powi(-25), 1.0);
        assert_eq!(sum(-2.25, &[(2.25, 1.0), small]), 0.0);
        assert_eq!(sum(0.0, &[(1.5, 1.5), (-1.5, 1.5), small]), small.0);
    }

    #[test]
    fn only_a_whole_sum_overflows_and_no_zero_is_negative() {
        let (huge, tiny) = (2f32.powi(100), 2f32.powi(-100));
        assert_eq!(sum(0.0, &[(huge, huge), (huge, -huge)]), 0.0);
        assert_eq!(sum(0.0, &[(huge, -huge)]), f32::NEG_INFINITY);
        assert_eq!(sum(f32::MAX, &[(2f32.powi(103), 1.0)]), f32::MAX);
        assert_eq!(sum(-0.0, &[(tiny, -tiny)]).to_bits(), 0);
        assert!(sum(1.0, &[(f32::INFINITY, 0.0)]).is_nan());
    }
}
