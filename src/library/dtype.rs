//! Element types.

use std::{fmt, str::FromStr};

use croton_graph as graph;
use half::{bf16, f16};
use num_complex::Complex;

use crate::{Error, Result};

/// A Rust type that a tensor can hold.
pub trait Element: sealed::Plain + fmt::Debug + PartialEq + Send + Sync {
    /// Its dtype.
    const DTYPE: DType;
}

pub(crate) mod sealed {
    pub trait Plain: Copy + 'static {
        fn to_bytes(elements: &[Self]) -> &[u8];
        fn from_bytes(bytes: &[u8]) -> &[Self];
        fn from_bytes_mut(bytes: &mut [u8]) -> &mut [Self];
    }
}

macro_rules! dtypes {
    ($($name:ident: $T:ty,)+) => {
        /// The type of a tensor's elements. It parses from, and prints as, NumPy's name.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = concat!("`", stringify!($T), "`")] $name,)+
        }

        impl DType {
            pub(crate) fn inner(self) -> graph::DType {
                match self {
                    $(Self::$name => graph::DType::$name,)+
                }
            }

            pub(crate) fn of(inner: graph::DType) -> Self {
                match inner {
                    $(graph::DType::$name => Self::$name,)+
                }
            }
        }

        $(impl Element for $T {
            const DTYPE: DType = DType::$name;
        }

        impl sealed::Plain for $T {
            fn to_bytes(elements: &[Self]) -> &[u8] {
                bytemuck::cast_slice(elements)
            }

            // No bytes at all need not be aligned.
            fn from_bytes(bytes: &[u8]) -> &[Self] {
                if bytes.is_empty() { &[] } else { bytemuck::checked::cast_slice(bytes) }
            }

            fn from_bytes_mut(bytes: &mut [u8]) -> &mut [Self] {
                bytemuck::checked::cast_slice_mut(bytes)
            }
        })+
    };
}

dtypes! {
    Bool: bool,
    Int8: i8,
    Int16: i16,
    Int32: i32,
    Int64: i64,
    UInt8: u8,
    UInt16: u16,
    UInt32: u32,
    UInt64: u64,
    Float16: f16,
    BFloat16: bf16,
    Float32: f32,
    Float64: f64,
    Complex64: Complex<f32>,
    Complex128: Complex<f64>,
}

impl DType {
    /// Bytes in one element.
    pub fn size(self) -> usize {
        self.inner().size()
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner().fmt(f)
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Ok(Self::of(name.parse()?))
    }
}
