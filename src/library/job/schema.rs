//! What a model's inputs mean. Variables keep that from the job that trained them to the next.

use std::{collections::BTreeMap, sync::Arc};

use croton_job as job;
use croton_job::Schema;

use crate::{Result, library::state::Cell};

/// What one of a model's inputs meant when it was trained.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct InputSchema {
    /// The name of each feature in a row, or none if its table had no header.
    pub features: Vec<String>,
    /// The text of each code, for each position in a row that holds codes.
    pub classes: BTreeMap<usize, Vec<String>>,
}

impl InputSchema {
    pub(super) fn of(input: &job::InputSchema) -> Self {
        let classes = input
            .classes
            .iter()
            .map(|(&place, words)| (place, words.to_vec()));
        Self {
            features: input.features.clone(),
            classes: classes.collect(),
        }
    }
}

/// What these variables remember, with the names that they have in a job.
pub(super) fn remembered<'a>(
    variables: impl IntoIterator<Item = (&'a String, &'a Arc<Cell>)>,
) -> Result<Schema> {
    let mut schema = Schema::new();
    for (variable, cell) in variables {
        for (name, mut input) in cell.schema() {
            input.variables = [variable.clone()].into();
            job::add_input(&mut schema, name, input)?;
        }
    }
    Ok(schema)
}

/// The part of a job's schema that one of its variables keeps.
pub(super) fn kept_by(schema: &Schema, variable: &str) -> Schema {
    let inputs = schema
        .iter()
        .filter(|(_, input)| input.variables.contains(variable));
    let unnamed = |input: &job::InputSchema| job::InputSchema {
        variables: [].into(),
        ..input.clone()
    };
    inputs
        .map(|(name, input)| (name.clone(), unnamed(input)))
        .collect()
}
