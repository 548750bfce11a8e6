//! The native half of pickling.

use croton::binding::{Pack, Packed};
use pyo3::{prelude::*, pybacked::PyBackedBytes};

use crate::{
    custom::Registry,
    interpreter::{building, released},
    state::{Accumulator, Shared},
};

/// An object's bytes, and the variables and accumulators that they refer to.
pub type Parts = (Vec<u8>, Vec<Shared>, Vec<Accumulator>);
pub type GivenParts = (PyBackedBytes, Vec<Py<Shared>>, Vec<Py<Accumulator>>);

pub fn pack(py: Python<'_>, object: &(impl Pack + Sync)) -> PyResult<Parts> {
    let Packed { bytes, variables, accumulators } = released(py, || object.pack())?;
    let variables = variables.into_iter().map(Shared).collect();
    Ok((bytes, variables, accumulators.into_iter().map(Accumulator).collect()))
}

pub fn unpack<T: Pack + Send>(
    py: Python<'_>,
    (bytes, variables, accumulators): GivenParts,
    registry: &Registry,
) -> PyResult<T> {
    let packed = Packed {
        bytes: bytes.to_vec(),
        variables: variables.iter().map(|own| own.get().0.clone()).collect(),
        accumulators: accumulators.iter().map(|own| own.get().0.clone()).collect(),
    };
    building(py, || T::unpack(packed, &registry.0))
}
