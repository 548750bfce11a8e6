//! Rust's operators, with NumPy's meaning.

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Neg, Not, Rem, Sub};

use crate::{Call, Shared, Tensor, Value};

macro_rules! operators {
    ($($T:ty),+) => {$(
        operators!(@binary $T: Add add "add", Sub sub "subtract", Mul mul "multiply", Div div "divide",
            Rem rem "mod", BitAnd bitand "bitwise_and", BitOr bitor "bitwise_or",
            BitXor bitxor "bitwise_xor");
        operators!(@unary $T: Neg neg "negative", Not not "invert");
    )+};
    (@binary $T:ty: $($Trait:ident $method:ident $op:literal),+) => {$(
        impl<R: Into<Value>> $Trait<R> for $T {
            operators!(@body $method $op R);
        }

        impl $Trait<$T> for i64 {
            operators!(@body $method $op $T);
        }

        impl $Trait<$T> for f64 {
            operators!(@body $method $op $T);
        }
    )+};
    (@body $method:ident $op:literal $R:ty) => {
        type Output = Tensor;

        #[track_caller]
        fn $method(self, other: $R) -> Tensor {
            Call::new($op).arg(self).arg(other).apply()
        }
    };
    (@unary $T:ty: $($Trait:ident $method:ident $op:literal),+) => {$(
        impl $Trait for $T {
            type Output = Tensor;

            #[track_caller]
            fn $method(self) -> Tensor {
                Call::new($op).arg(self).apply()
            }
        }
    )+};
}

operators!(Tensor, &Tensor, &Shared);
