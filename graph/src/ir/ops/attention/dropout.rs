//! Which of an attention's weights are dropped. Each query has an odd seed, from which a multiplicative
//! congruential generator draws a word for each key. Any draw costs one multiplication, in any order.

use serde::{Deserialize, Serialize};

use crate::{DType, Expr, Len, Result, Scalar, TensorType, ensure};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Dropout {
    /// Those of the float64 probability that a weight is dropped.
    pub probability_bits: u64,
}

impl Dropout {
    /// It is 5 modulo 8, so the draws of an odd seed have a period of 2^30.
    pub const MULTIPLIER: u32 = 0x93d7_65dd;

    pub fn new(probability: f64) -> Result<Self> {
        let probability_bits = probability.to_bits();
        Self { probability_bits }.check()
    }

    pub(super) fn check(self) -> Result<Self> {
        let p = self.probability();
        ensure!(
            (0.0..=1.0).contains(&p),
            Value,
            "attention needs dropout_p from 0 to 1, but got {p}"
        );
        Ok(self)
    }

    fn probability(self) -> f64 {
        f64::from_bits(self.probability_bits)
    }

    /// A weight is kept if its draw is at least this.
    pub fn threshold(self) -> u32 {
        (self.probability() * (1u64 << 32) as f64) as u32
    }

    pub fn kept_scale(self) -> f64 {
        let p = self.probability();
        if p < 1.0 { 1.0 / (1.0 - p) } else { 0.0 }
    }

    pub fn draw(seed: u32, key: usize) -> u32 {
        seed.wrapping_mul(Self::MULTIPLIER.wrapping_pow((key as u32).wrapping_add(1)))
    }

    /// Seeds `[queries…, 1]`, each from the 24 bits of a uniform float32.
    pub fn seeds(key: u64, queries: &[Len]) -> Result<Expr> {
        let shape = [queries, &[Len::new(1)]].concat();
        let uniform = Expr::uniform(key, TensorType::new(DType::Float32, shape))?;
        let even = uniform.mul(f64::from(1 << 25))?.cast(DType::UInt32)?;
        even.add(Expr::full(even.ty(), Scalar::Unsigned(1))?)
    }
}
