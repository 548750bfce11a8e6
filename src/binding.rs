//! What the Python package needs beyond the public library. It may change in any release.

use croton_job::stored::inline::Inline;

use std::{ffi::OsString, sync::atomic::Ordering::Relaxed};

pub use croton_job::{PhaseSettings, SettingsReader};
use croton_launch::INTERPRETER;
pub use croton_launch::Interpreter;

pub use crate::library::{
    node::place::at_line,
    packing::{Pack, Packed},
    registry::{OpInfo, ParameterInfo},
    tensor::with_running_updates,
};
use crate::{
    Accumulator, Registry, Shared, cli,
    library::{packing, session::local::IS_HOST},
};

/// Takes the place of [`host`](crate::host). Only the first call counts.
pub fn host(interpreter: Interpreter) {
    _ = INTERPRETER.set(interpreter);
    IS_HOST.store(true, Relaxed);
}

/// Runs the `croton` command, whose name is the first argument, and gives its exit status.
pub fn command(arguments: Vec<OsString>) -> u8 {
    cli::run(&Registry::default().shared(), arguments)
}

/// A phase with all of its plain-valued keys set.
pub fn phase(name: &str, settings: PhaseSettings) -> crate::Phase {
    let mut phase = crate::Phase::new(name);
    phase.settings = settings;
    phase
}

/// The same for every handle to one variable, and for no other variable or accumulator.
pub fn variable_id(variable: &Shared) -> u64 {
    variable.cell.id
}

/// What a variable remembers of the inputs that it was trained on, as JSON, for its pickle.
pub fn schema_of(variable: &Shared) -> Option<String> {
    let schema = variable.cell.schema();
    (!schema.is_empty()).then(|| serde_json::json!(Inline(schema)).to_string())
}

/// Takes what [`schema_of`] gave.
pub fn restore_schema(variable: &Shared, json: &str) -> crate::Result<()> {
    let Inline(schema) = serde_json::from_str(json).map_err(|_| packing::damaged())?;
    variable.cell.restore_schema(schema);
    Ok(())
}

/// The BLAKE3 hash of an array's bytes, in hex.
pub fn hash_of(array: &crate::Array) -> String {
    blake3::hash(array.as_bytes()).to_string()
}

/// As [`variable_id`].
pub fn accumulator_id(accumulator: &Accumulator) -> u64 {
    accumulator.cell.id
}
