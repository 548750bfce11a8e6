//! Loops, whose bodies Python builds between two calls.

use pyo3::prelude::*;

use crate::{
    interpreter::building,
    tensor::{Operand, checked},
    value::Tensor,
};

type Pair = (Vec<Tensor>, Vec<Tensor>);

fn owned(operands: Vec<Operand>) -> Vec<croton::Tensor> {
    operands.into_iter().map(|operand| operand.0).collect()
}

fn all_checked(tensors: Vec<croton::Tensor>) -> croton::Result<Vec<Tensor>> {
    tensors.into_iter().map(checked).collect()
}

#[pyclass(frozen, module = "croton._croton")]
pub struct Loop(croton::Loop);

#[pymethods]
impl Loop {
    #[new]
    fn new(
        py: Python<'_>,
        carry: Vec<Operand>,
        xs: Vec<Operand>,
        length: Option<usize>,
        reverse: bool,
    ) -> PyResult<Self> {
        building(py, || {
            let steps = croton::Loop::new(&owned(carry), &owned(xs)).reverse(reverse);
            Ok(Self(length.into_iter().fold(steps, croton::Loop::length)))
        })
    }

    /// The carries and the slices of one iteration.
    fn arguments(&self, py: Python<'_>) -> PyResult<Pair> {
        building(py, || {
            Ok((all_checked(self.0.carry())?, all_checked(self.0.slices())?))
        })
    }

    fn finish(&self, py: Python<'_>, carry: Vec<Operand>, ys: Vec<Operand>) -> PyResult<Pair> {
        building(py, || {
            let (lasts, stacks) = self.0.finish(&owned(carry), &owned(ys))?;
            Ok((all_checked(lasts)?, all_checked(stacks)?))
        })
    }
}
