//! What a model's inputs meant when it was trained. It is saved with the variables.

use std::collections::{BTreeMap, BTreeSet, btree_map::Entry};

use croton_graph::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::{Words, first_conflict};

/// By the name of the job's column.
pub type Schema = BTreeMap<String, InputSchema>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct InputSchema {
    /// The elements in a row of the table.
    pub width: usize,
    /// The name of each, or none if the table had no header.
    pub features: Vec<String>,
    /// The text of each code, for each place in the row that holds codes.
    pub classes: BTreeMap<usize, Words>,
    /// The class that stands for any other text.
    pub unknown: BTreeMap<usize, String>,
    /// The codes that no training data had.
    pub untrained: BTreeMap<usize, BTreeSet<u32>>,
    /// Of each place that holds times or durations.
    pub units: BTreeMap<usize, String>,
    /// The variables whose elements are laid out by these features or classes.
    pub variables: BTreeSet<String>,
}

impl InputSchema {
    /// Whether the two give the same meaning to all that both know.
    pub fn agrees_with(&self, other: &Self) -> bool {
        (self.width, &self.features, &self.units) == (other.width, &other.features, &other.units)
            && self.classes.keys().eq(other.classes.keys())
            && self
                .classes
                .values()
                .zip(other.classes.values())
                .all(|(a, b)| first_conflict(a, b).is_none())
    }
}

/// Adds one input, which must agree with any of its name.
pub fn add_input(schema: &mut Schema, name: String, mut input: InputSchema) -> Result<()> {
    match schema.entry(name) {
        Entry::Vacant(entry) => _ = entry.insert(input),
        Entry::Occupied(mut entry) => {
            let first = |input: &InputSchema| input.variables.first().cloned().unwrap_or_default();
            ensure!(
                entry.get().agrees_with(&input),
                Value,
                "`{}` and `{}` were trained on other features or classes of the input `{}`; run \
                 each model in a job of its own",
                first(entry.get()),
                first(&input),
                entry.key()
            );
            // Only what both have learned is safe to apply.
            let classes = |input: &InputSchema| {
                input
                    .classes
                    .values()
                    .map(|words| words.len())
                    .sum::<usize>()
            };
            if classes(&input) < classes(entry.get()) {
                std::mem::swap(&mut input, entry.get_mut());
            }
            entry.get_mut().variables.extend(input.variables);
        }
    }
    Ok(())
}

/// What `init` calls an input's schema, in `skip`.
pub fn skip_name(column: &str) -> String {
    format!("data.{column}")
}

/// The part of a schema that still holds once some variables start afresh.
pub fn unskipped(mut schema: Schema, is_skipped: impl Fn(&str) -> bool) -> Schema {
    schema.retain(|name, input| {
        input.variables.retain(|variable| !is_skipped(variable));
        !input.variables.is_empty() && !is_skipped(&skip_name(name))
    });
    schema
}
