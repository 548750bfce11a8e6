//! The ops on single elements. [`Element`](crate::Element) computes them.

use serde::{Deserialize, Serialize};

use crate::{
    DType, Kind,
    math::{self, Real},
};

const ANY: &[Kind] = &[
    Kind::Bool,
    Kind::Unsigned,
    Kind::Signed,
    Kind::Float,
    Kind::Complex,
];
const ORDERED: &[Kind] = &[Kind::Bool, Kind::Unsigned, Kind::Signed, Kind::Float];
const NUMBER: &[Kind] = &[Kind::Unsigned, Kind::Signed, Kind::Float, Kind::Complex];
const REAL: &[Kind] = &[Kind::Unsigned, Kind::Signed, Kind::Float];
const BITS: &[Kind] = &[Kind::Bool, Kind::Unsigned, Kind::Signed];
const FLOAT: &[Kind] = &[Kind::Float];
const INEXACT: &[Kind] = &[Kind::Float, Kind::Complex];

/// Code that is compiled once for each op of a family, such as a vectorised loop.
pub trait PerOp {
    type Output;

    /// `OP` is the op's position in its family's `ALL`.
    fn of<const OP: usize>(self) -> Self::Output;
}

const fn includes(kinds: &[Kind], kind: Kind) -> bool {
    match kinds {
        [] => false,
        [first, rest @ ..] => *first as u8 == kind as u8 || includes(rest, kind),
    }
}

/// Declares ops with the name that users know and the kinds that they are defined on.
macro_rules! scalar_ops {
    ($Op:ident { $($variant:ident = $name:literal on $kinds:ident,)+ }) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        pub enum $Op {
            $($variant),+
        }

        impl $Op {
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name),+
                }
            }

            pub const fn accepts(self, dtype: DType) -> bool {
                match self {
                    $(Self::$variant => includes($kinds, dtype.kind())),+
                }
            }

            pub fn specialize<P: PerOp>(self, code: P) -> P::Output {
                match self {
                    $(Self::$variant => code.of::<{ $Op::$variant as usize }>()),+
                }
            }
        }
    };
}

scalar_ops!(UnaryOp {
    Neg = "negative" on NUMBER,
    Abs = "abs" on ORDERED,
    Sign = "sign" on REAL,
    Not = "invert" on BITS,
    Floor = "floor" on ORDERED,
    Ceil = "ceil" on ORDERED,
    Round = "round" on ORDERED,
    Sqrt = "sqrt" on FLOAT,
    Exp = "exp" on FLOAT,
    Expm1 = "expm1" on FLOAT,
    Log = "log" on FLOAT,
    Log1p = "log1p" on FLOAT,
    Tanh = "tanh" on FLOAT,
    Sin = "sin" on FLOAT,
    Cos = "cos" on FLOAT,
    Erf = "erf" on FLOAT,
    Erfc = "erfc" on FLOAT,
});

scalar_ops!(BinaryOp {
    Add = "add" on ANY,
    Sub = "subtract" on NUMBER,
    Mul = "multiply" on ANY,
    Div = "divide" on INEXACT,
    FloorDiv = "floor_divide" on REAL,
    Mod = "mod" on REAL,
    Pow = "power" on REAL,
    Min = "minimum" on ORDERED,
    Max = "maximum" on ORDERED,
    And = "bitwise_and" on BITS,
    Or = "bitwise_or" on BITS,
    Xor = "bitwise_xor" on BITS,
    Atan2 = "atan2" on FLOAT,
});

scalar_ops!(CompareOp {
    Eq = "equal" on ANY,
    Ne = "not_equal" on ANY,
    Lt = "less" on ORDERED,
    Le = "less_equal" on ORDERED,
});

impl UnaryOp {
    /// Its value, if on floats it is a function of [`math`]. Every device has those.
    #[inline(always)]
    pub fn function<F: Real>(self, x: F) -> Option<F> {
        Some(match self {
            Self::Exp => math::exp(x),
            Self::Expm1 => math::expm1(x),
            Self::Log => math::log(x),
            Self::Log1p => math::log1p(x),
            Self::Tanh => math::tanh(x),
            Self::Sin => math::sin(x),
            Self::Cos => math::cos(x),
            Self::Erf => math::erf(x),
            Self::Erfc => math::erfc(x),
            _ => return None,
        })
    }
}

impl BinaryOp {
    /// As [`UnaryOp::function`].
    #[inline(always)]
    pub fn function<F: Real>(self, a: F, b: F) -> Option<F> {
        Some(match self {
            Self::Pow => math::pow(a, b),
            Self::Atan2 => math::atan2(a, b),
            _ => return None,
        })
    }
}

/// How a reduction combines two elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ReduceOp {
    Sum,
    Prod,
    Min,
    Max,
}
