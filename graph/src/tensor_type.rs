//! The static type of a value.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{
    DType, Len, Result, ensure,
    limits::{MAX_RANK, MAX_TENSOR_BYTES},
};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TensorType {
    pub dtype: DType,
    pub shape: Vec<Len>,
}

impl TensorType {
    pub fn new(dtype: DType, shape: impl Into<Vec<Len>>) -> Self {
        Self {
            dtype,
            shape: shape.into(),
        }
    }

    pub fn fixed(dtype: DType, shape: &[usize]) -> Self {
        Self {
            dtype,
            shape: shape.iter().map(|&length| length.into()).collect(),
        }
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// Whether one of its lengths follows from the batch's.
    pub fn has_rows(&self) -> bool {
        self.shape.iter().any(Len::depends_on_batch)
    }

    /// The number of elements.
    pub fn count(&self) -> Len {
        self.shape.iter().product()
    }

    /// The shape as numbers, once its symbols are bound.
    pub fn fixed_shape(&self) -> Result<Vec<usize>> {
        self.shape.iter().map(Len::fixed).collect()
    }

    /// The size in bytes, once its symbols are bound.
    pub fn bytes(&self) -> Result<usize> {
        Ok(self.count().fixed()?.saturating_mul(self.dtype.size()))
    }

    pub fn with_dtype(&self, dtype: DType) -> Self {
        Self {
            dtype,
            shape: self.shape.clone(),
        }
    }

    pub fn with_length(&self, axis: usize, length: Len) -> Self {
        let mut changed = self.clone();
        changed.shape[axis] = length;
        changed
    }

    pub fn check_limits(&self) -> Result<()> {
        let rank = self.rank();
        ensure!(
            rank <= MAX_RANK,
            Limit,
            "a tensor may have {MAX_RANK} axes, but this has {rank}"
        );
        let mut bytes = self.dtype.size() as u64;
        for length in self.shape.iter().filter_map(Len::as_constant) {
            ensure!(
                length >= 0,
                Shape,
                "a length cannot be negative, but got {self}"
            );
            // An empty axis must not excuse the others: strides multiply them all the same.
            bytes = bytes.saturating_mul(length.max(1) as u64);
        }
        ensure!(
            bytes <= MAX_TENSOR_BYTES,
            Limit,
            "a {self} tensor is over the limit of 256 TiB"
        );
        Ok(())
    }
}

/// Writes a shape as `[batch, 784]`.
pub fn show_shape<T: fmt::Display>(shape: &[T]) -> String {
    format!(
        "[{}]",
        shape
            .iter()
            .map(T::to_string)
            .collect::<Vec<_>>()
            .join(", ")
    )
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.dtype, show_shape(&self.shape))
    }
}
