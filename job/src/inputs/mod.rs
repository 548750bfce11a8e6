//! Gives each table's features and classes one meaning: in all of a job's datasets, and in the
//! model that it starts from.
//!
//! [`Inputs::align`] reorders and recodes the columns before the graph sees them. Once the job is
//! built, [`Inputs::finish`] knows what its variables learn from, and records that as its schema.

mod features;
mod flow;
mod learning;
mod sharing;
mod tables;
mod vocabulary;

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    Column, Dataset, InputSchema, Labels, Refusal, Resolver, Schema, refusal::Under, skip_name,
};

/// What a job does with one of its datasets, or with splits of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DatasetUse {
    /// The first phase that changes variables over it.
    Training(usize),
    /// The first phase that reads it.
    Reading(usize),
    None,
}

impl DatasetUse {
    pub fn of(phase: usize, changes_variables: bool) -> Self {
        if changes_variables {
            Self::Training(phase)
        } else {
            Self::Reading(phase)
        }
    }
}

/// One dataset's column, among those of one name.
struct Member<'a> {
    dataset: &'a str,
    used: DatasetUse,
    column: &'a mut Column,
}

impl Member<'_> {
    fn labels(&self) -> &Labels {
        self.column
            .labels
            .as_ref()
            .expect("only a table's columns are members")
    }

    fn is_training(&self) -> bool {
        matches!(self.used, DatasetUse::Training(_))
    }
}

/// An input of the model that the job starts from, under the name that it had there.
#[derive(Clone, Copy)]
struct Known<'a> {
    name: &'a str,
    schema: &'a InputSchema,
}

impl Known<'_> {
    /// The ways out of a conflict with it.
    fn remedy(&self) -> String {
        let variables =
            Vec::from_iter(self.schema.variables.iter().map(|name| format!("`{name}`")));
        format!(
            "To train on other inputs, start {} afresh, as `skip` in `init` does. With \
             `skip = [{:?}]`, `init` keeps the variables and forgets what their input meant",
            variables.join(", "),
            skip_name(self.name)
        )
    }
}

#[derive(Debug)]
pub struct Inputs {
    /// Of the variables that the job starts from.
    model: Schema,
    /// For each column that is one of the model's inputs, its name there.
    known: BTreeMap<String, String>,
    /// A conflict between two datasets, which matters only if the job has variables.
    conflict: Option<Refusal>,
    /// The variables that start from given values, which may have been trained.
    loaded: BTreeSet<String>,
}

impl Inputs {
    pub fn align(
        datasets: &mut [Dataset],
        uses: &[DatasetUse],
        model: Schema,
        resolver: &dyn Resolver,
    ) -> Result<Self, Refusal> {
        let mut namesakes = BTreeMap::<_, Vec<_>>::new();
        for (
            Dataset {
                name: dataset,
                columns,
                ..
            },
            &used,
        ) in datasets.iter_mut().zip(uses)
        {
            for (name, column) in columns
                .iter_mut()
                .filter(|(_, column)| column.labels.is_some())
            {
                namesakes.entry(name).or_default().push(Member {
                    dataset,
                    used,
                    column,
                });
            }
        }
        let (mut names, mut conflict) = (BTreeMap::new(), None);
        let present = BTreeSet::from_iter(namesakes.keys().copied());
        for (name, mut members) in namesakes {
            members.sort_by_key(|member| member.used);
            let known = find(&model, name, members[0].labels(), &present);
            names.extend(known.map(|known| (name.clone(), known.name.to_string())));
            let found = features::align(name, &mut members, known, resolver).under("data")?;
            conflict = conflict.or(found.and_then(|found| Err::<(), _>(found).under("data").err()));

            members.sort_by_key(|member| (member.labels().width, member.used));
            for alike in members.chunk_by_mut(|a, b| a.labels().width == b.labels().width) {
                let known = known.filter(|known| known.schema.width == alike[0].labels().width);
                vocabulary::align(name, alike, known, resolver).under("data")?;
            }
        }
        Ok(Self {
            model,
            known: names,
            conflict,
            loaded: BTreeSet::new(),
        })
    }

    pub fn with_loaded<'a>(self, variables: impl IntoIterator<Item = &'a String>) -> Self {
        Self {
            loaded: variables.into_iter().cloned().collect(),
            ..self
        }
    }

    /// For a job with variables, which would take one feature for another.
    pub fn check_datasets_agree(&self) -> Result<(), Refusal> {
        self.conflict.clone().map_or(Ok(()), Err)
    }

    fn known(&self, column: &str) -> Option<Known<'_>> {
        let (name, schema) = self.model.get_key_value(self.known.get(column)?)?;
        Some(Known { name, schema })
    }
}

/// The model's input of this name, or else one that was read from columns with these headings, and
/// whose name is not among those that are `present`.
fn find<'a>(
    model: &'a Schema,
    name: &str,
    labels: &Labels,
    present: &BTreeSet<&String>,
) -> Option<Known<'a>> {
    let has_these_features = |(other, input): &(&String, &InputSchema)| {
        !present.contains(other)
            && !labels.names.is_empty()
            && features::matching(&input.features, &labels.names).is_ok()
    };
    let found = model
        .get_key_value(name)
        .or_else(|| model.iter().find(has_these_features));
    found.map(|(name, schema)| Known { name, schema })
}

/// Puts the blame on one dataset's column.
fn refusal(dataset: &str, column: &str, error: croton_graph::Error) -> Refusal {
    Refusal {
        key: vec![dataset.into(), column.into()],
        error,
    }
}
