//! Shared variables and accumulators, and the pickling of objects that refer to them.

use croton::binding::{self, Pack, Packed};
use pyo3::{prelude::*, pybacked::PyBackedBytes};

use crate::{
    array::Array,
    custom::Registry,
    device::Named,
    interpreter::{building, released},
    tensor::{Operand, borrowed, checked},
    value::{Given, Tensor},
};

#[pyclass(frozen, module = "croton._croton")]
pub struct Shared(pub croton::Shared);

#[pymethods]
impl Shared {
    #[new]
    fn new(
        py: Python<'_>,
        value: Given,
        settings: (Option<String>, bool, Option<bool>, Option<Vec<bool>>),
        target: Option<Named>,
        trainable: bool,
    ) -> PyResult<Self> {
        let (name, strict, allow_downcast, broadcastable) = settings;
        let mut builder = croton::Shared::builder()
            .strict(strict)
            .trainable(trainable);
        builder = name
            .iter()
            .fold(builder, |builder, name| builder.name(name));
        builder = allow_downcast
            .into_iter()
            .fold(builder, croton::SharedBuilder::allow_downcast);
        builder = broadcastable
            .iter()
            .fold(builder, |builder, axes| builder.broadcastable(axes));
        builder = target
            .into_iter()
            .fold(builder, |builder, device| builder.target(device.0));
        released(py, || builder.build(value)).map(Self)
    }

    fn id(&self) -> u64 {
        binding::variable_id(&self.0)
    }

    fn is_trainable(&self) -> bool {
        self.0.is_trainable()
    }

    fn schema(&self, py: Python<'_>) -> PyResult<Option<String>> {
        released(py, || Ok(binding::schema_of(&self.0)))
    }

    fn restore_schema(&self, py: Python<'_>, json: &str) -> PyResult<()> {
        released(py, || binding::restore_schema(&self.0, json))
    }

    fn tensor(&self) -> Tensor {
        Tensor(croton::Tensor::clone(&self.0))
    }

    fn get(&self, py: Python<'_>) -> PyResult<(Array, u64)> {
        released(py, || self.0.get_versioned()).map(|(value, version)| (Array(value), version))
    }

    fn set(&self, py: Python<'_>, value: Given, version: Option<u64>) -> PyResult<()> {
        released(py, || match version {
            Some(version) => self.0.compare_and_set(version, value),
            None => self.0.set_value(value),
        })
    }
}

#[pyfunction]
pub fn with_running_updates(
    py: Python<'_>,
    outputs: Vec<Operand>,
    cause: Operand,
    updates: Vec<(Py<Shared>, f64, Operand)>,
) -> PyResult<Vec<Tensor>> {
    let updates = updates
        .into_iter()
        .map(|(variable, decay, addend)| (variable.get().0.clone(), decay, addend.0));
    let updates = Vec::from_iter(updates);
    building(py, || {
        binding::with_running_updates(&borrowed(&outputs), &cause.0, &updates)
            .into_iter()
            .map(checked)
            .collect()
    })
}

#[pyclass(frozen, module = "croton._croton")]
pub struct Accumulator(pub croton::Accumulator);

#[pymethods]
impl Accumulator {
    #[new]
    fn new(
        py: Python<'_>,
        kind: &str,
        name: Option<&str>,
        ddof: Option<usize>,
        skip_nan: bool,
        bins: Option<(usize, f64, f64)>,
        classes: Option<usize>,
    ) -> PyResult<Self> {
        let mut builder = croton::accumulator(kind).skip_nan(skip_nan);
        builder = name
            .into_iter()
            .fold(builder, croton::AccumulatorBuilder::name);
        builder = ddof
            .into_iter()
            .fold(builder, croton::AccumulatorBuilder::ddof);
        builder = bins
            .into_iter()
            .fold(builder, |builder, (bins, low, high)| {
                builder.bins(bins, low, high)
            });
        builder = classes
            .into_iter()
            .fold(builder, croton::AccumulatorBuilder::classes);
        released(py, || builder.build()).map(Self)
    }

    fn get(&self, py: Python<'_>) -> PyResult<Array> {
        released(py, || self.0.get_value()).map(Array)
    }

    fn pack(&self, py: Python<'_>) -> PyResult<Parts> {
        pack(py, &self.0)
    }

    #[staticmethod]
    fn unpack(py: Python<'_>, parts: GivenParts, registry: &Registry) -> PyResult<Self> {
        unpack(py, parts, registry).map(Self)
    }

    /// Its id, its kind and its name.
    fn describe(&self) -> (u64, &str, Option<&str>) {
        (
            binding::accumulator_id(&self.0),
            self.0.kind(),
            self.0.name(),
        )
    }

    fn count(&self, py: Python<'_>) -> PyResult<u64> {
        released(py, || self.0.count())
    }

    fn reset(&self, py: Python<'_>) -> PyResult<()> {
        released(py, || self.0.reset())
    }
}

/// An object's bytes, and the variables and accumulators that they refer to.
pub type Parts = (Vec<u8>, Vec<Shared>, Vec<Accumulator>);
pub type GivenParts = (PyBackedBytes, Vec<Py<Shared>>, Vec<Py<Accumulator>>);

pub fn pack(py: Python<'_>, object: &(impl Pack + Sync)) -> PyResult<Parts> {
    let Packed {
        bytes,
        variables,
        accumulators,
    } = released(py, || object.pack())?;
    let variables = variables.into_iter().map(Shared).collect();
    Ok((
        bytes,
        variables,
        accumulators.into_iter().map(Accumulator).collect(),
    ))
}

pub fn unpack<T: Pack + Send>(
    py: Python<'_>,
    (bytes, variables, accumulators): GivenParts,
    registry: &Registry,
) -> PyResult<T> {
    let packed = Packed {
        bytes: bytes.to_vec(),
        variables: variables
            .iter()
            .map(|variable| variable.get().0.clone())
            .collect(),
        accumulators: accumulators
            .iter()
            .map(|accumulator| accumulator.get().0.clone())
            .collect(),
    };
    building(py, || T::unpack(packed, &registry.0))
}
