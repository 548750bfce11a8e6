//! The operations that the functions are written in. IEEE 754 defines the result of each.

use std::{
    hint::select_unpredictable,
    num::Wrapping,
    ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Neg, Not, Shl, Shr, Sub},
};

use super::constants::Table;

/// A float32 or a float64: a number, or a variable of a program that is being written.
pub trait Real:
    Copy
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Neg<Output = Self>
{
    /// The unsigned integer of the same width. Its arithmetic wraps.
    type Bits: Copy
        + Add<Output = Self::Bits>
        + Sub<Output = Self::Bits>
        + BitAnd<Output = Self::Bits>
        + BitXor<Output = Self::Bits>
        + Shl<usize, Output = Self::Bits>
        + Shr<usize, Output = Self::Bits>;
    type Mask: Copy
        + BitAnd<Output = Self::Mask>
        + BitOr<Output = Self::Mask>
        + Not<Output = Self::Mask>;

    const IS_DOUBLE: bool;
    const WIDTH: usize = if Self::IS_DOUBLE { 64 } else { 32 };
    /// The stored bits of the significand.
    const MANTISSA: usize = if Self::IS_DOUBLE { 52 } else { 23 };
    const BIAS: f64 = if Self::IS_DOUBLE { 1023.0 } else { 127.0 };
    /// From here on, every float is an integer.
    const WHOLE: f64 = (1u64 << Self::MANTISSA) as f64;
    /// Adding this rounds to an integer, and leaves that integer in the low bits.
    const ROUNDER: f64 = 1.5 * Self::WHOLE;

    /// The nearest float to a constant.
    fn of(value: f64) -> Self;
    fn integer(value: u64) -> Self::Bits;
    fn bits(self) -> Self::Bits;
    fn with_bits(bits: Self::Bits) -> Self;
    fn is_odd(bits: Self::Bits) -> Self::Mask;

    fn fma(self, factor: Self, addend: Self) -> Self;
    fn magnitude(self) -> Self;
    fn with_sign_of(self, other: Self) -> Self;
    /// To the nearest integer, and in a tie to the even one.
    fn rint(self) -> Self;
    /// NaN stays NaN. The bound is not zero.
    fn at_least(self, bound: f64) -> Self;
    fn at_most(self, bound: f64) -> Self;

    fn is_below(self, other: Self) -> Self::Mask;
    fn equals(self, other: Self) -> Self::Mask;
    fn select(condition: Self::Mask, then: Self, otherwise: Self) -> Self;
    /// `rare(self)` where the condition holds. It is long, and need not be computed elsewhere.
    fn rarely(self, condition: Self::Mask, rare: impl Fn(Self) -> Self, usual: Self) -> Self;
}

/// A loop vectorises only if all of it is inlined.
macro_rules! inlined {
    ($($function:item)+) => { $(#[inline(always)] $function)+ };
}

macro_rules! real {
    ($T:ty, $Bits:ty) => {
        impl Real for $T {
            type Bits = Wrapping<$Bits>;
            type Mask = bool;
            const IS_DOUBLE: bool = size_of::<$T>() == 8;

            inlined! {
                fn of(value: f64) -> Self { value as $T }
                fn integer(value: u64) -> Self::Bits { Wrapping(value as $Bits) }
                fn bits(self) -> Self::Bits { Wrapping(self.to_bits()) }
                fn with_bits(bits: Self::Bits) -> Self { Self::from_bits(bits.0) }
                fn is_odd(bits: Self::Bits) -> bool { bits.0 & 1 == 1 }
                fn fma(self, factor: Self, addend: Self) -> Self { self.mul_add(factor, addend) }
                fn magnitude(self) -> Self { self.abs() }
                fn with_sign_of(self, other: Self) -> Self { self.copysign(other) }
                fn rint(self) -> Self { self.round_ties_even() }
                fn at_least(self, bound: f64) -> Self {
                    Self::select(self < bound as $T, bound as $T, self)
                }
                fn at_most(self, bound: f64) -> Self {
                    Self::select(self > bound as $T, bound as $T, self)
                }
                fn is_below(self, other: Self) -> bool { self < other }
                fn equals(self, other: Self) -> bool { self == other }
                fn select(condition: bool, then: Self, otherwise: Self) -> Self {
                    select_unpredictable(condition, then, otherwise)
                }
                fn rarely(self, condition: bool, rare: impl Fn(Self) -> Self, usual: Self) -> Self {
                    if condition { rare(self) } else { usual }
                }
            }
        }
    };
}

real!(f32, u32);
real!(f64, u64);

/// The first for float32, and the second for float64.
#[inline(always)]
pub fn either<F: Real, T: Copy>([single, double]: [T; 2]) -> T {
    if F::IS_DOUBLE { double } else { single }
}

#[inline(always)]
pub fn part<F: Real>(table: Table, index: usize) -> F {
    F::of(either::<F, _>(table)[index])
}

/// By Horner's rule.
#[inline(always)]
pub fn polynomial<F: Real>(x: F, table: Table) -> F {
    let mut sum = part::<F>(table, 0);
    for &coefficient in &either::<F, _>(table)[1..] {
        sum = sum.fma(x, F::of(coefficient));
    }
    sum
}

/// The rounded sum, and its exact error.
#[inline(always)]
pub fn two_sum<F: Real>(a: F, b: F) -> (F, F) {
    let sum = a + b;
    let from_b = sum - a;
    (sum, (a - (sum - from_b)) + (b - from_b))
}

/// The same, where `a` is a multiple of the last place of `b`, as it is if it is the larger.
#[inline(always)]
pub fn fast_two_sum<F: Real>(a: F, b: F) -> (F, F) {
    let sum = a + b;
    (sum, b - (sum - a))
}

/// The rounded product, and its exact error.
#[inline(always)]
pub fn two_product<F: Real>(a: F, b: F) -> (F, F) {
    let product = a * b;
    (product, a.fma(b, -product))
}
