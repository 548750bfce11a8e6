//! Reading and adding at positions that a tensor of integers gives.
//!
//! With a table of shape `[batch…, choices, item…]` and indices of shape `[batch…, picks…]`, the
//! picked values have shape `[batch…, picks…, item…]`.

use serde::{Deserialize, Serialize};

use super::{Backward, Cut, ReduceOp, Rules, operands, shapes_agree};
use crate::{
    Array, DType, Element, Error, Expr, Len, Result, TensorType, ensure, error, with_element,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Indexing {
    /// How many leading axes the table and the indices share.
    pub batch_axes: usize,
    /// Whether a negative index counts from the end, as in NumPy. A label never does.
    pub wraps: bool,
}

impl Indexing {
    /// The position that `index` stands for, among `choices`.
    #[inline]
    pub fn resolve(self, index: i64, choices: usize) -> Result<usize> {
        let position = if self.wraps && index < 0 {
            index + choices as i64
        } else {
            index
        };
        if (0..choices as i64).contains(&position) {
            return Ok(position as usize);
        }
        Err(self.out_of_range(index, choices))
    }

    #[cold]
    fn out_of_range(self, index: i64, choices: usize) -> Error {
        let lowest = if self.wraps { -(choices as i64) } else { 0 };
        error!(
            Index,
            "index {index} is out of range: it must be at least {lowest} and below {choices}"
        )
    }

    pub fn layout(self, table: &[usize], indices: &[usize]) -> IndexLayout {
        let count = |shape: &[usize]| shape.iter().product();
        IndexLayout {
            batch: count(&table[..self.batch_axes]),
            choices: table[self.batch_axes],
            picks: count(&indices[self.batch_axes..]),
            item: count(&table[self.batch_axes + 1..]),
        }
    }
}

/// The number of elements in each group of axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct IndexLayout {
    pub batch: usize,
    pub choices: usize,
    pub picks: usize,
    pub item: usize,
}

/// The second input is the indices, as int64.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Index {
    /// From a table to the picked values.
    Gather(Indexing),
    /// From picked values to a table: a gather, transposed. An entry's picks are summed as the rows
    /// of a matrix are, in their own order: chains of [`super::REDUCE_CHAIN`], and the fixed tree.
    ScatterAdd { indexing: Indexing, choices: Len },
}

impl Index {
    fn compute<T: Element>(&self, inputs: &[&Array], shape: Vec<usize>) -> Result<Array> {
        let (source, indices) = (inputs[0].elements::<T>(), inputs[1]);
        let (indexing, table) = match self {
            Self::Gather(indexing) => (indexing, inputs[0].shape()),
            Self::ScatterAdd { indexing, .. } => (indexing, shape.as_slice()),
        };
        let IndexLayout {
            choices,
            picks,
            item,
            ..
        } = indexing.layout(table, indices.shape());
        let mut result = vec![T::zeroed(); shape.iter().product()];
        let resolve = |(pick, &index): (usize, &i64)| {
            Ok((
                pick / picks * choices + indexing.resolve(index, choices)?,
                pick,
            ))
        };
        let entries = indices.elements::<i64>().iter().enumerate().map(resolve);
        let mut entries = entries.collect::<Result<Vec<_>>>()?;
        if let Self::Gather(_) = self {
            for (entry, pick) in entries {
                result[pick * item..][..item].copy_from_slice(&source[entry * item..][..item]);
            }
            return Ok(Array::new(shape, result));
        }
        entries.sort_unstable();
        let mut terms = Vec::new();
        for same in entries.chunk_by(|a, b| a.0 == b.0) {
            for (column, sum) in result[same[0].0 * item..][..item].iter_mut().enumerate() {
                terms.clear();
                terms.extend(same.iter().map(|(_, pick)| source[pick * item + column]));
                *sum = ReduceOp::Sum.total(&terms, false);
            }
        }
        Ok(Array::new(shape, result))
    }
}

impl Rules for Index {
    fn name(&self) -> &str {
        match self {
            Self::Gather(_) => "take",
            Self::ScatterAdd { .. } => "scatter_add",
        }
    }

    fn infer(&self, inputs: &[&TensorType]) -> Result<Vec<TensorType>> {
        let name = self.name();
        let [x, indices] = operands(name, inputs)?;
        ensure!(
            indices.dtype == DType::Int64,
            DType,
            "{name} needs int64 indices, but got {indices}"
        );
        let share = |axes: usize| {
            axes <= x.rank().min(indices.rank())
                && shapes_agree(&x.shape[..axes], &indices.shape[..axes])
        };
        let shape = match self {
            Self::Gather(Indexing { batch_axes, .. }) => {
                let fits = share(*batch_axes) && *batch_axes < x.rank();
                ensure!(
                    fits,
                    Shape,
                    "{name} cannot index axis {batch_axes} of {x} with {indices}"
                );
                [&indices.shape, &x.shape[batch_axes + 1..]].concat()
            }
            Self::ScatterAdd {
                indexing: Indexing { batch_axes, .. },
                choices,
            } => {
                let fits = share(indices.rank()) && *batch_axes <= indices.rank();
                ensure!(
                    fits,
                    Shape,
                    "{name} needs a value for each of {indices}, but got {x}"
                );
                ensure!(
                    x.dtype == x.dtype.for_sums(),
                    DType,
                    "{name} is not defined on {}",
                    x.dtype
                );
                [
                    &x.shape[..*batch_axes],
                    std::slice::from_ref(choices),
                    &x.shape[indices.rank()..],
                ]
                .concat()
            }
        };
        Ok(vec![TensorType::new(x.dtype, shape)])
    }

    fn gradient(&self, node: &Backward<'_>, _: usize) -> Result<Option<Expr>> {
        let (x, indices, g) = (&node.inputs[0], &node.inputs[1], &node.gradients[0]);
        Ok(Some(match self {
            Self::Gather(indexing) => {
                g.scatter_add(indices, *indexing, x.shape()[indexing.batch_axes].clone())?
            }
            Self::ScatterAdd { indexing, .. } => g.gather(indices, *indexing)?,
        }))
    }

    fn cuts(&self, inputs: &[&TensorType], outputs: &[TensorType]) -> Vec<Cut> {
        let (Self::Gather(indexing) | Self::ScatterAdd { indexing, .. }) = self;
        let (batch_axes, index_axes) = (indexing.batch_axes, inputs[1].rank());
        let gathers = matches!(self, Self::Gather(_));
        let cut_picked_axis = |axis: usize| {
            if axis < batch_axes {
                return Cut::along([Some(axis); 2], axis);
            }
            match (
                axis.checked_sub(index_axes)
                    .map(|item| batch_axes + 1 + item),
                gathers,
            ) {
                (None, true) => Cut::along([None, Some(axis)], axis),
                (None, false) => Cut::partial([Some(axis); 2], ReduceOp::Sum),
                (Some(in_table), true) => Cut::along([Some(in_table), None], axis),
                (Some(in_table), false) => Cut::along([Some(axis), None], in_table),
            }
        };
        let picked = if gathers { &outputs[0] } else { inputs[0] };
        (0..picked.rank()).map(cut_picked_axis).collect()
    }

    fn evaluate(&self, inputs: &[&Array], outputs: &[TensorType]) -> Result<Vec<Array>> {
        let shape = outputs[0].fixed_shape()?;
        Ok(vec![
            with_element!(inputs[0].dtype(), T => self.compute::<T>(inputs, shape))?,
        ])
    }

    fn lengths_mut(&mut self) -> Vec<&mut Len> {
        match self {
            Self::Gather(_) => Vec::new(),
            Self::ScatterAdd { choices, .. } => vec![choices],
        }
    }
}

impl Expr {
    pub fn gather(&self, indices: &Self, indexing: Indexing) -> Result<Self> {
        Self::apply(Index::Gather(indexing), &[self, indices])
    }

    pub fn scatter_add(&self, indices: &Self, indexing: Indexing, choices: Len) -> Result<Self> {
        let wide = self.cast(self.dtype().for_sums())?;
        Self::apply(Index::ScatterAdd { indexing, choices }, &[&wide, indices])?.cast(self.dtype())
    }
}
