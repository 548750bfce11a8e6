//! What each elementwise op does to one element. The reference evaluator and the CPU kernels both
//! call these functions, which is why they agree bit for bit.

use std::fmt::Debug;

use bytemuck::{Pod, Zeroable};
pub use half::{bf16, f16};

use crate::{
    DType,
    scalar_ops::{BinaryOp, CompareOp, UnaryOp},
};

pub type Complex64 = num_complex::Complex<f32>;
pub type Complex128 = num_complex::Complex<f64>;

/// A boolean held as 0 or 1. Unlike `bool`, it can be viewed from any bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(transparent)]
pub struct Bool(pub u8);

impl From<bool> for Bool {
    #[inline(always)]
    fn from(value: bool) -> Self {
        Self(value.into())
    }
}

/// One value of any dtype, without loss.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scalar {
    Signed(i64),
    Unsigned(u64),
    Float(f64),
    Complex(f64, f64),
}

/// Converts the real part of a [`Scalar`] as Rust's `as` does.
macro_rules! real_as {
    ($scalar:expr, $T:ty) => {
        match $scalar {
            Scalar::Signed(value) => value as $T,
            Scalar::Unsigned(value) => value as $T,
            Scalar::Float(value) | Scalar::Complex(value, _) => value as $T,
        }
    };
}

/// The Rust type behind a [`DType`].
///
/// Type rules keep an op from a dtype that it is not defined on; such a pair returns its first
/// operand.
pub trait Element: Pod + Debug + PartialEq + Send + Sync {
    const DTYPE: DType;

    fn to_scalar(self) -> Scalar;
    /// Integers wrap. Floats truncate and saturate on the way to integers, and NaN gives 0.
    fn from_scalar(value: Scalar) -> Self;
    fn unary(self, op: UnaryOp) -> Self;
    fn binary(self, op: BinaryOp, other: Self) -> Self;
    fn compare(self, op: CompareOp, other: Self) -> bool;

    #[inline(always)]
    fn multiply_add(self, factor: Self, addend: Self) -> Self {
        self.binary(BinaryOp::Mul, factor)
            .binary(BinaryOp::Add, addend)
    }

    #[inline(always)]
    fn cast<T: Element>(self) -> T {
        T::from_scalar(self.to_scalar())
    }

    #[inline(always)]
    fn is_nan(self) -> bool {
        self.compare(CompareOp::Ne, self)
    }
}

/// Runs `$body` with `$T` naming the [`Element`] of a dtype.
#[macro_export]
macro_rules! with_element {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::with_element!(@arms $dtype, $T, $body,
            Bool: $crate::Bool, Int8: i8, Int16: i16, Int32: i32, Int64: i64,
            UInt8: u8, UInt16: u16, UInt32: u32, UInt64: u64,
            Float16: $crate::f16, BFloat16: $crate::bf16, Float32: f32, Float64: f64,
            Complex64: $crate::Complex64, Complex128: $crate::Complex128)
    };
    (@arms $dtype:expr, $T:ident, $body:expr, $($variant:ident: $element:ty),+) => {
        match $dtype {
            $($crate::DType::$variant => {
                type $T = $element;
                $body
            })+
        }
    };
}

#[inline(always)]
fn compare_ordered<T: PartialOrd>(a: T, op: CompareOp, b: T) -> bool {
    match op {
        CompareOp::Eq => a == b,
        CompareOp::Ne => a != b,
        CompareOp::Lt => a < b,
        CompareOp::Le => a <= b,
    }
}

impl Element for Bool {
    const DTYPE: DType = DType::Bool;

    #[inline(always)]
    fn to_scalar(self) -> Scalar {
        Scalar::Unsigned(self.0.into())
    }

    #[inline(always)]
    fn from_scalar(value: Scalar) -> Self {
        Self::from(match value {
            Scalar::Signed(value) => value != 0,
            Scalar::Unsigned(value) => value != 0,
            Scalar::Float(value) => value != 0.0,
            Scalar::Complex(re, im) => re != 0.0 || im != 0.0,
        })
    }

    #[inline(always)]
    fn unary(self, op: UnaryOp) -> Self {
        if op == UnaryOp::Not {
            Self(self.0 ^ 1)
        } else {
            self
        }
    }

    #[inline(always)]
    fn binary(self, op: BinaryOp, other: Self) -> Self {
        match op {
            BinaryOp::And | BinaryOp::Min | BinaryOp::Mul => Self(self.0 & other.0),
            BinaryOp::Or | BinaryOp::Max | BinaryOp::Add => Self(self.0 | other.0),
            BinaryOp::Xor => Self(self.0 ^ other.0),
            _ => self,
        }
    }

    #[inline(always)]
    fn compare(self, op: CompareOp, other: Self) -> bool {
        compare_ordered(self, op, other)
    }
}

/// `base ** exponent`, modulo 2^64.
fn wrapping_power(mut base: u64, mut exponent: u64) -> u64 {
    let mut power = 1u64;
    while exponent > 0 {
        if exponent & 1 == 1 {
            power = power.wrapping_mul(base);
        }
        base = base.wrapping_mul(base);
        exponent >>= 1;
    }
    power
}

macro_rules! integer_elements {
    ($($T:ty: $dtype:ident, $scalar:ident;)+) => {$(
        impl Element for $T {
            const DTYPE: DType = DType::$dtype;

            #[inline(always)]
            fn to_scalar(self) -> Scalar {
                Scalar::$scalar(self.into())
            }

            #[inline(always)]
            fn from_scalar(value: Scalar) -> Self {
                real_as!(value, $T)
            }

            #[inline(always)]
            fn unary(self, op: UnaryOp) -> Self {
                match op {
                    UnaryOp::Neg => self.wrapping_neg(),
                    UnaryOp::Abs => self.abs_diff(0) as $T,
                    UnaryOp::Sign => self.cmp(&0) as i8 as $T,
                    UnaryOp::Not => !self,
                    _ => self,
                }
            }

            #[inline(always)]
            fn binary(self, op: BinaryOp, other: Self) -> Self {
                let negative = |value: Self| value.cmp(&0).is_lt();
                let rounds_down = || {
                    self.wrapping_rem(other) != 0 && negative(self) != negative(other)
                };
                match op {
                    BinaryOp::Add => self.wrapping_add(other),
                    BinaryOp::Sub => self.wrapping_sub(other),
                    BinaryOp::Mul => self.wrapping_mul(other),
                    BinaryOp::FloorDiv | BinaryOp::Mod if other == 0 => 0,
                    BinaryOp::FloorDiv => self.wrapping_div(other) - Self::from(rounds_down()),
                    BinaryOp::Mod => self.wrapping_rem(other) + if rounds_down() { other } else { 0 },
                    // A negative power is a fraction that truncates to 0, except of 1 and -1.
                    BinaryOp::Pow if negative(other) && self.abs_diff(0) != 1 => 0,
                    BinaryOp::Pow => wrapping_power(self as u64, other as u64) as $T,
                    BinaryOp::Min => self.min(other),
                    BinaryOp::Max => self.max(other),
                    BinaryOp::And => self & other,
                    BinaryOp::Or => self | other,
                    BinaryOp::Xor => self ^ other,
                    _ => self,
                }
            }

            #[inline(always)]
            fn compare(self, op: CompareOp, other: Self) -> bool {
                compare_ordered(self, op, other)
            }
        }
    )+};
}

integer_elements! {
    i8: Int8, Signed; i16: Int16, Signed; i32: Int32, Signed; i64: Int64, Signed;
    u8: UInt8, Unsigned; u16: UInt16, Unsigned; u32: UInt32, Unsigned; u64: UInt64, Unsigned;
}

macro_rules! float_element {
    ($T:ty: $dtype:ident) => {
        impl Element for $T {
            const DTYPE: DType = DType::$dtype;

            #[inline(always)]
            fn to_scalar(self) -> Scalar {
                Scalar::Float(self.into())
            }

            #[inline(always)]
            fn from_scalar(value: Scalar) -> Self {
                real_as!(value, $T)
            }

            #[inline(always)]
            fn unary(self, op: UnaryOp) -> Self {
                match op {
                    UnaryOp::Neg => -self,
                    UnaryOp::Abs => self.abs(),
                    UnaryOp::Sign if self == 0.0 => 0.0,
                    UnaryOp::Sign => self.signum(),
                    UnaryOp::Floor => self.floor(),
                    UnaryOp::Ceil => self.ceil(),
                    UnaryOp::Round => self.round_ties_even(),
                    UnaryOp::Sqrt => self.sqrt(),
                    _ => op.function(self).unwrap_or(self),
                }
            }

            #[inline(always)]
            fn binary(self, op: BinaryOp, other: Self) -> Self {
                // Python's remainder, which takes the divisor's sign.
                let modulo = || match self % other {
                    0.0 => (0.0 as $T).copysign(other),
                    rest if (rest < 0.0) != (other < 0.0) => rest + other,
                    rest => rest,
                };
                // NaN wins, and -0 is less than 0.
                let extreme = |self_wins: bool, tie_bits| {
                    let winner = if self_wins || self.is_nan() {
                        self
                    } else {
                        other
                    };
                    if self == other {
                        Self::from_bits(tie_bits)
                    } else {
                        winner
                    }
                };
                match op {
                    BinaryOp::Add => self + other,
                    BinaryOp::Sub => self - other,
                    BinaryOp::Mul => self * other,
                    BinaryOp::Div => self / other,
                    BinaryOp::FloorDiv if other == 0.0 => self / other,
                    BinaryOp::FloorDiv => {
                        let rest = self % other;
                        let truncated = ((self - rest) / other).round_ties_even();
                        let rounds_down = rest != 0.0 && (rest < 0.0) != (other < 0.0);
                        let floor = if rounds_down {
                            truncated - 1.0
                        } else {
                            truncated
                        };
                        floor.copysign(self / other)
                    }
                    BinaryOp::Mod => modulo(),
                    BinaryOp::Min => extreme(self < other, self.to_bits() | other.to_bits()),
                    BinaryOp::Max => extreme(self > other, self.to_bits() & other.to_bits()),
                    _ => op.function(self, other).unwrap_or(self),
                }
            }

            #[inline(always)]
            fn compare(self, op: CompareOp, other: Self) -> bool {
                compare_ordered(self, op, other)
            }

            #[inline(always)]
            fn multiply_add(self, factor: Self, addend: Self) -> Self {
                self.mul_add(factor, addend)
            }
        }
    };
}

float_element!(f32: Float32);
float_element!(f64: Float64);

/// Rounds to float32 so that a second rounding, to 16 bits, gives the nearest value.
#[inline(always)]
fn round_to_odd(exact: f64) -> f32 {
    let nearest = exact as f32;
    if f64::from(nearest) == exact || !nearest.is_finite() {
        return nearest;
    }
    let overshot = f64::from(nearest).abs() > exact.abs();
    f32::from_bits((nearest.to_bits() - u32::from(overshot)) | 1)
}

/// 16-bit floats compute in float32 and round after every op.
macro_rules! half_elements {
    ($($T:ty: $dtype:ident),+) => {$(
        impl Element for $T {
            const DTYPE: DType = DType::$dtype;

            #[inline(always)]
            fn to_scalar(self) -> Scalar {
                Scalar::Float(self.to_f32().into())
            }

            #[inline(always)]
            fn from_scalar(value: Scalar) -> Self {
                Self::from_f32(round_to_odd(real_as!(value, f64)))
            }

            #[inline(always)]
            fn unary(self, op: UnaryOp) -> Self {
                Self::from_f32(self.to_f32().unary(op))
            }

            #[inline(always)]
            fn binary(self, op: BinaryOp, other: Self) -> Self {
                Self::from_f32(self.to_f32().binary(op, other.to_f32()))
            }

            #[inline(always)]
            fn compare(self, op: CompareOp, other: Self) -> bool {
                compare_ordered(self, op, other)
            }
        }
    )+};
}

half_elements!(f16: Float16, bf16: BFloat16);

macro_rules! complex_elements {
    ($($T:ty: $dtype:ident, $Real:ty);+) => {$(
        impl Element for $T {
            const DTYPE: DType = DType::$dtype;

            #[inline(always)]
            fn to_scalar(self) -> Scalar {
                Scalar::Complex(self.re.into(), self.im.into())
            }

            #[inline(always)]
            fn from_scalar(value: Scalar) -> Self {
                let im = if let Scalar::Complex(_, im) = value { im as $Real } else { 0.0 };
                Self::new(real_as!(value, $Real), im)
            }

            #[inline(always)]
            fn unary(self, op: UnaryOp) -> Self {
                if op == UnaryOp::Neg { -self } else { self }
            }

            #[inline(always)]
            fn binary(self, op: BinaryOp, other: Self) -> Self {
                match op {
                    BinaryOp::Add => self + other,
                    BinaryOp::Sub => self - other,
                    BinaryOp::Mul => self * other,
                    BinaryOp::Div if other.im == 0.0 => self.unscale(other.re),
                    // Scaling the divisor first keeps its squared norm in range.
                    BinaryOp::Div => {
                        let scale = other.re.abs().max(other.im.abs());
                        self.unscale(scale) / other.unscale(scale)
                    }
                    _ => self,
                }
            }

            #[inline(always)]
            fn compare(self, op: CompareOp, other: Self) -> bool {
                (self == other) != (op == CompareOp::Ne)
            }
        }
    )+};
}

complex_elements!(Complex64: Complex64, f32; Complex128: Complex128, f64);

#[cfg(test)]
mod tests {
    use super::{BinaryOp::*, *};

    #[test]
    fn division_rounds_as_python_does() {
        for (a, b, quotient, rest) in [
            (7, 2, 3, 1),
            (-7, 2, -4, 1),
            (7, -2, -4, -1),
            (-7, -2, 3, -1),
        ] {
            assert_eq!((a.binary(FloorDiv, b), a.binary(Mod, b)), (quotient, rest));
            let (a, b) = (f64::from(a), f64::from(b));
            assert_eq!(
                (a.binary(FloorDiv, b), a.binary(Mod, b)),
                (quotient.into(), rest.into())
            );
        }
        assert_eq!(1.0f64.binary(FloorDiv, 0.1), 9.0);
        assert_eq!(
            (5i8.binary(FloorDiv, 0), i8::MIN.binary(FloorDiv, -1)),
            (0, i8::MIN)
        );
    }

    #[test]
    fn extremes_are_defined_for_zeros_and_nan() {
        for (a, b) in [(0.0f32, -0.0f32), (-0.0, 0.0)] {
            assert!(a.binary(Max, b).is_sign_positive() && a.binary(Min, b).is_sign_negative());
        }
        for op in [Min, Max] {
            assert!(f32::NAN.binary(op, 1.0).is_nan() && 1.0.binary(op, f32::NAN).is_nan());
        }
    }

    #[test]
    fn float64_rounds_once_on_the_way_to_float16() {
        let just_above_a_tie = 1.0 + 2f64.powi(-11) + 2f64.powi(-40);
        assert_eq!(
            just_above_a_tie.cast::<f16>().to_f64(),
            1.0 + 2f64.powi(-10)
        );
    }
}
