//! Models.

use std::path::PathBuf;

use croton::Outputs;
use pyo3::{
    IntoPyObjectExt,
    prelude::*,
    types::{PyDict, PyList, PyTuple},
};

use crate::{
    custom::Registry,
    device::Named,
    interpreter::{building, released},
    state::Shared,
    tensor::Operand,
    value::{Given, Tensor},
};

/// The package has checked the nesting and its depth.
fn outputs_of(object: &Bound<'_, PyAny>) -> PyResult<Outputs> {
    let parts = || -> PyResult<_> { object.try_iter()?.map(|part| outputs_of(&part?)).collect() };
    Ok(if object.is_none() {
        Outputs::None
    } else if object.is_instance_of::<PyList>() {
        Outputs::List(parts()?)
    } else if object.is_instance_of::<PyTuple>() {
        Outputs::Tuple(parts()?)
    } else if let Ok(named) = object.cast::<PyDict>() {
        let parts = named
            .iter()
            .map(|(name, part)| Ok((name.extract()?, outputs_of(&part)?)));
        Outputs::Named(parts.collect::<PyResult<_>>()?)
    } else {
        Outputs::Tensor(object.extract::<Operand>()?.0)
    })
}

fn object_of(py: Python<'_>, outputs: Outputs) -> PyResult<Bound<'_, PyAny>> {
    let all = |parts: Vec<Outputs>| -> PyResult<Vec<_>> {
        parts.into_iter().map(|part| object_of(py, part)).collect()
    };
    match outputs {
        Outputs::Tensor(tensor) => Tensor(tensor).into_bound_py_any(py),
        Outputs::List(parts) => all(parts)?.into_bound_py_any(py),
        Outputs::Tuple(parts) => PyTuple::new(py, all(parts)?).map(Bound::into_any),
        Outputs::Named(parts) => {
            let named = PyDict::new(py);
            for (name, part) in parts {
                named.set_item(name, object_of(py, part)?)?;
            }
            Ok(named.into_any())
        }
        _ => Ok(py.None().into_bound(py)),
    }
}

#[pyclass(frozen, module = "croton._croton")]
pub struct Model(croton::Model);

#[pymethods]
impl Model {
    #[new]
    fn new(
        py: Python<'_>,
        inputs: Vec<(String, Operand)>,
        outputs: &Bound<'_, PyAny>,
        variables: Vec<(String, Py<Shared>)>,
    ) -> PyResult<Self> {
        let outputs = outputs_of(outputs)?;
        let inputs = Vec::from_iter(inputs.iter().map(|(name, x)| (name.as_str(), &x.0)));
        let variables = variables
            .iter()
            .map(|(name, variable)| (name.as_str(), &variable.get().0));
        let variables = Vec::from_iter(variables);
        building(py, || croton::Model::new(&inputs, outputs, &variables)).map(Self)
    }

    #[staticmethod]
    fn load(py: Python<'_>, path: PathBuf, device: Named, registry: &Registry) -> PyResult<Self> {
        released(py, || croton::Model::load_with(path, device.0, &registry.0)).map(Self)
    }

    fn save(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        released(py, || self.0.save(path))
    }

    /// Its inputs' names, and its text.
    fn describe(&self) -> (Vec<&str>, String) {
        (self.0.inputs(), format!("{:?}", self.0))
    }

    fn variables(&self) -> Vec<(&str, Shared)> {
        let all = self.0.variables().into_iter();
        all.map(|(name, variable)| (name, Shared(variable.clone())))
            .collect()
    }

    #[pyo3(signature = (inputs, training))]
    fn call<'py>(
        &self,
        py: Python<'py>,
        inputs: Vec<(String, Given)>,
        training: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let inputs = Vec::from_iter(
            inputs
                .iter()
                .map(|(name, given)| (name.as_str(), given.0.clone())),
        );
        let outputs = building(py, || match training {
            Some(training) => self.0.training(training).call(inputs),
            None => self.0.call(inputs),
        })?;
        object_of(py, outputs)
    }
}
