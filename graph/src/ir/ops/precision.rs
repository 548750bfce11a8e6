//! What the float32 inputs of a product are rounded to, and how its terms are added up.

use serde::{Deserialize, Serialize};

use crate::{Array, DType};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    #[default]
    Float32,
    /// 10 bits of mantissa.
    Tf32,
    /// 7 bits of mantissa.
    BFloat16,
}

impl Precision {
    pub const ALL: [Self; 3] = [Self::Float32, Self::Tf32, Self::BFloat16];

    pub fn is_full(&self) -> bool {
        *self == Self::Float32
    }

    /// Whether it changes inputs of this dtype.
    pub fn rounds(self, dtype: DType) -> bool {
        dtype == DType::Float32 && !self.is_full()
    }

    /// The one that a product of this dtype has: only float32 has a choice.
    pub fn of(self, dtype: DType) -> Self {
        if self.rounds(dtype) {
            self
        } else {
            Self::Float32
        }
    }

    /// The terms that are added to a sum in one step.
    pub const fn group_len(self) -> usize {
        match self {
            Self::Float32 => 1,
            Self::Tf32 => 8,
            Self::BFloat16 => 16,
        }
    }

    /// The terms of one chain. Blocks let a long sum run in parallel, and bound its error. Their
    /// length is fixed so that no sum depends on how many others there are.
    pub const fn block_len(self) -> usize {
        match self {
            Self::Float32 => 1024,
            Self::Tf32 | Self::BFloat16 => 8192,
        }
    }

    /// To the nearest value, and in a tie to the even one.
    #[inline(always)]
    pub fn round(self, x: f32) -> f32 {
        let dropped = match self {
            Self::Float32 => return x,
            Self::Tf32 => 13,
            Self::BFloat16 => 16,
        };
        // A carry out of the mantissa raises the exponent, which is right up to infinity.
        let bias = (1 << (dropped - 1)) - 1 + (x.to_bits() >> dropped & 1);
        let rounded = x.to_bits().wrapping_add(bias) >> dropped << dropped;
        if x.is_nan() {
            x
        } else {
            f32::from_bits(rounded)
        }
    }

    pub(super) fn rounded(self, input: &Array) -> Array {
        if !self.rounds(input.dtype()) {
            return input.clone();
        }
        Array::new(
            input.shape(),
            input.elements().iter().map(|&x| self.round(x)).collect(),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{bf16, f16};

    #[test]
    fn rounding_agrees_with_the_types_that_have_these_mantissas() {
        let ties = (0..1 << 20).map(|high: u32| high << 12);
        for x in ties
            .flat_map(|bits| [bits, bits + 1, bits.wrapping_sub(1)])
            .map(f32::from_bits)
        {
            if x.is_nan() {
                assert!(
                    Precision::ALL
                        .iter()
                        .all(|precision| precision.round(x).is_nan())
                );
                continue;
            }
            assert_eq!(
                Precision::BFloat16.round(x).to_bits(),
                bf16::from_f32(x).to_f32().to_bits()
            );
            if (1e-4..6e4).contains(&x.abs()) {
                assert_eq!(Precision::Tf32.round(x), f16::from_f32(x).to_f32());
            }
        }
    }
}
