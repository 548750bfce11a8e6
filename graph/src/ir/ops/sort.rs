//! The order that sorts the last axis. Sorted values are a gather by it, and get that gradient.

use std::cmp::Ordering;

use serde::{Deserialize, Serialize};

use super::{Backward, CompareOp, Cut, Rules, check_axis, operands};
use crate::{Array, DType, Element, Expr, Kind, Len, Result, TensorType, ensure, with_element};

/// Gives int64 positions. Equal elements keep their order, -0 equals 0, and NaN is the largest.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Sort {
    pub descending: bool,
    /// How many of the first positions it gives.
    pub len: Len,
}

fn ascending<T: Element>(a: T, b: T) -> Ordering {
    if a.compare(CompareOp::Lt, b) {
        Ordering::Less
    } else if b.compare(CompareOp::Lt, a) {
        Ordering::Greater
    } else {
        a.is_nan().cmp(&b.is_nan())
    }
}

impl Sort {
    fn compute<T: Element>(&self, x: &Array, shape: Vec<usize>) -> Array {
        let last = shape.len() - 1;
        let mut positions = Vec::new();
        for row in x.elements::<T>().chunks(x.shape()[last].max(1)) {
            let mut order = Vec::from_iter(0..row.len());
            order.sort_by(|&a, &b| match self.descending {
                true => ascending(row[b], row[a]),
                false => ascending(row[a], row[b]),
            });
            positions.extend(order[..shape[last]].iter().map(|&at| at as i64));
        }
        Array::new(shape, positions)
    }
}

impl Rules for Sort {
    fn name(&self) -> &str {
        "sort"
    }

    fn infer(&self, inputs: &[&TensorType]) -> Result<Vec<TensorType>> {
        let [x] = operands("sort", inputs)?;
        check_axis("sort", 0, x)?;
        let (dtype, last, len) = (x.dtype, x.rank() - 1, &self.len);
        ensure!(
            dtype.kind() != Kind::Complex,
            DType,
            "sort is not defined on {dtype}"
        );
        let room = (&x.shape[last] - len).as_constant();
        ensure!(
            room.is_none_or(|room| room >= 0),
            Shape,
            "cannot take the first {len} of {} sorted elements",
            x.shape[last]
        );
        let positions = x.with_length(last, len.clone());
        Ok(vec![positions.with_dtype(DType::Int64)])
    }

    fn gradient(&self, _: &Backward<'_>, _: usize) -> Result<Option<Expr>> {
        Ok(None)
    }

    fn cuts(&self, inputs: &[&TensorType], _: &[TensorType]) -> Vec<Cut> {
        let leading = 0..inputs[0].rank() - 1;
        leading.map(|axis| Cut::along([Some(axis)], axis)).collect()
    }

    fn evaluate(&self, inputs: &[&Array], outputs: &[TensorType]) -> Result<Vec<Array>> {
        let shape = outputs[0].fixed_shape()?;
        Ok(vec![
            with_element!(inputs[0].dtype(), T => self.compute::<T>(inputs[0], shape)),
        ])
    }

    fn lengths_mut(&mut self) -> Vec<&mut Len> {
        vec![&mut self.len]
    }
}

impl Expr {
    /// The first `len` positions of the order that sorts the last axis.
    pub fn sorted_order(&self, descending: bool, len: Len) -> Result<Self> {
        Self::apply(Sort { descending, len }, &[self])
    }
}
