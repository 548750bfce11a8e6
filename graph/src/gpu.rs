//! What must be known of a GPU to give it a job.

use serde::{Deserialize, Serialize};

/// How much of the [defined arithmetic](crate::reference) a device follows, bit for bit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Conformance {
    Full,
    /// Its tensor cores sum otherwise, in bfloat16 and TF32 products, convolutions and attention.
    ExceptTensorCores,
    /// It flushes subnormals, or does not round division and square roots correctly.
    None,
}

impl Conformance {
    /// What such a device does otherwise, if work of this kind depends on it.
    pub fn deviation(self, uses_tensor_cores: bool) -> Option<&'static str> {
        match self {
            Self::ExceptTensorCores if uses_tensor_cores => {
                Some("sums bfloat16 and TF32 products in its own way")
            }
            Self::Full | Self::ExceptTensorCores => None,
            Self::None => Some("lacks subnormals or correctly rounded division"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gpu {
    /// Jobs that are tied to it store this.
    pub model: String,
    /// Multiprocessors or compute units: a rough measure of its speed.
    pub units: usize,
    pub conformance: Conformance,
}
