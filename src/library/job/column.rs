//! The data of a phase.

use std::path::Path;

use croton_data::Files;
use croton_graph::{
    DType,
    job::{self, Resolver},
};

use crate::{
    Result, Value,
    library::{error::failure, value::Leniency},
};

/// An array whose first axis is a dataset's rows: values that travel with the job, or a file that
/// workers read. Arrays, tensors and lists convert to it.
#[derive(Clone, Debug)]
pub struct Column(pub(crate) Source);

#[derive(Clone, Debug)]
pub(crate) enum Source {
    Values(Value),
    Stored(Result<job::Column>),
}

impl<T: Into<Value>> From<T> for Column {
    fn from(values: T) -> Self {
        Self(Source::Values(values.into()))
    }
}

impl Column {
    /// The array in a file, or in the files that a pattern matches. A job that is built with it
    /// reports any error.
    pub fn file(path: impl AsRef<Path>) -> Self {
        let path = path.as_ref();
        let text = path
            .to_str()
            .ok_or_else(|| failure!(Data, "{} is not UTF-8; rename it", path.display()));
        Self(Source::Stored(text.and_then(|text| Ok(Files::new(".").describe(&text.into())?))))
    }

    /// Values are converted as a function's arguments are. A file keeps its own dtype.
    pub(super) fn for_input(&self, dtype: DType) -> Result<job::Column> {
        match &self.0 {
            Source::Values(values) => Ok(values.admit(dtype, Leniency::default())?.into()),
            Source::Stored(column) => column.clone(),
        }
    }
}
