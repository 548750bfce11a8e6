//! Reading and replacing a run of one axis, which starts where a tensor says.

use ndarray::{Axis, Slice};
use serde::{Deserialize, Serialize};

use super::{Backward, Cut, Rules, check_axis, operands, shapes_agree};
use crate::{Array, DType, Element, Expr, Len, Operand, Result, TensorType, ensure, with_element};

/// The last input is the start, one int64. It is clamped so that the run lies within the axis.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Dynamic {
    /// Gives `len` indices of its first input.
    Slice { axis: usize, len: Len },
    /// Gives its first input, with its second in place of as many indices.
    Update { axis: usize },
}

impl Dynamic {
    pub fn axis(&self) -> usize {
        let (Self::Slice { axis, .. } | Self::Update { axis }) = self;
        *axis
    }

    /// Where a run of `len` begins, on an axis of `whole`.
    pub fn clamp(start: i64, len: usize, whole: usize) -> usize {
        start.clamp(0, (whole - len) as i64) as usize
    }

    fn compute<T: Element>(&self, inputs: &[&Array], shape: &[usize]) -> Array {
        let (axis, x) = (self.axis(), inputs[0].view::<T>());
        let run = |len: usize| {
            let start = inputs[inputs.len() - 1].elements::<i64>()[0];
            let start = Self::clamp(start, len, inputs[0].shape()[axis]);
            Slice::from(start..start + len)
        };
        match self {
            Self::Slice { .. } => Array::from_ndarray(x.slice_axis(Axis(axis), run(shape[axis]))),
            Self::Update { .. } => {
                let (mut updated, part) = (x.to_owned(), inputs[1].view::<T>());
                updated
                    .slice_axis_mut(Axis(axis), run(part.shape()[axis]))
                    .assign(&part);
                updated.into()
            }
        }
    }
}

impl Rules for Dynamic {
    fn name(&self) -> &str {
        match self {
            Self::Slice { .. } => "dynamic_slice",
            Self::Update { .. } => "dynamic_update_slice",
        }
    }

    fn infer(&self, inputs: &[&TensorType]) -> Result<Vec<TensorType>> {
        let (name, axis) = (self.name(), self.axis());
        let [x, part, start] = match self {
            Self::Slice { .. } => operands(name, inputs).map(|[x, start]| [x, x, start])?,
            Self::Update { .. } => operands(name, inputs)?,
        };
        check_axis(name, axis, x)?;
        ensure!(
            *start == TensorType::new(DType::Int64, []),
            Shape,
            "{name} needs one integer to start at, but got {start}"
        );
        ensure!(
            part.dtype == x.dtype,
            DType,
            "{name} needs one dtype, but got {x} and {part}"
        );
        let whole = &x.shape[axis];
        ensure!(
            part.rank() == x.rank()
                && shapes_agree(&part.with_length(axis, whole.clone()).shape, &x.shape),
            Shape,
            "{name} needs shapes that differ only on axis {axis}, but got {x} and {part}"
        );
        let (len, output) = match self {
            Self::Slice { len, .. } => (len, x.with_length(axis, len.clone())),
            Self::Update { .. } => (&part.shape[axis], x.clone()),
        };
        ensure!(
            (whole - len).as_constant().is_none_or(|room| room >= 0),
            Shape,
            "{name} cannot fit {len} indices in axis {axis} of {x}"
        );
        Ok(vec![output])
    }

    fn gradient(&self, node: &Backward<'_>, input: usize) -> Result<Option<Expr>> {
        let (axis, g) = (self.axis(), &node.gradients[0]);
        let (x, start) = (&node.inputs[input], &node.inputs[node.inputs.len() - 1]);
        Ok(Some(match (self, input) {
            (Self::Slice { .. }, _) => 0.0.beside(x)?.dynamic_update(axis, g, start)?,
            (_, 0) => g.dynamic_update(axis, &0.0.beside(&node.inputs[1])?, start)?,
            _ => g.dynamic_slice(axis, x.shape()[axis].clone(), start)?,
        }))
    }

    fn cuts(&self, inputs: &[&TensorType], _: &[TensorType]) -> Vec<Cut> {
        let along = |axis: usize| {
            let mut axes = vec![Some(axis); inputs.len() - 1];
            axes.push(None);
            Cut::along(axes, axis)
        };
        let others = (0..inputs[0].rank()).filter(|&axis| axis != self.axis());
        others.map(along).collect()
    }

    fn evaluate(&self, inputs: &[&Array], outputs: &[TensorType]) -> Result<Vec<Array>> {
        let shape = outputs[0].fixed_shape()?;
        Ok(vec![
            with_element!(inputs[0].dtype(), T => self.compute::<T>(inputs, &shape)),
        ])
    }

    fn lengths_mut(&mut self) -> Vec<&mut Len> {
        match self {
            Self::Slice { len, .. } => vec![len],
            Self::Update { .. } => Vec::new(),
        }
    }
}

impl Expr {
    pub fn dynamic_slice(&self, axis: usize, len: Len, start: &Self) -> Result<Self> {
        Self::apply(Dynamic::Slice { axis, len }, &[self, start])
    }

    pub fn dynamic_update(&self, axis: usize, part: &Self, start: &Self) -> Result<Self> {
        Self::apply(Dynamic::Update { axis }, &[self, part, start])
    }
}
