//! Columns of different names that the graph takes for one input.

use std::collections::{BTreeMap, BTreeSet};

use croton_graph::{Result, error};

use super::{
    Inputs, features,
    flow::{CodeUse, Site, laid_out_by},
    tables::Tables,
};
use crate::{InputSchema, Job, Labels, Phase, Words, data::first_conflict};

/// A message spells out this many classes.
const SHOWN: usize = 20;

/// Refuses two text columns whose codes differ, if they are compared or index one variable.
pub(super) fn check_sites(tables: &Tables<'_>) -> Result<()> {
    let mut first_at = BTreeMap::<Site, (&str, &Words)>::new();
    for (&name, table) in tables {
        let labels = table.labels;
        let Some(words) = labels.words.get(&0).filter(|_| labels.width == 1) else {
            continue;
        };
        for site in &table.uses().sites {
            let (other, theirs) = *first_at.entry(site.clone()).or_insert((name, words));
            if first_conflict(words, theirs).is_none() {
                continue;
            }
            let meeting = match site {
                Site::Table(variable) => format!("both index `{variable}`"),
                Site::Test(_) => "are compared".into(),
            };
            let all = Vec::from_iter(BTreeSet::from_iter(words.iter().chain(theirs.iter())));
            let example = match all.len() <= SHOWN {
                true => format!(", as in `classes = {all:?}`"),
                false => String::new(),
            };
            return Err(error!(
                Data,
                "`{other}` and `{name}` {meeting}, but their codes stand for different texts; give \
                 both the same `classes`{example}"
            ));
        }
    }
    Ok(())
}

impl Inputs {
    /// Refuses a column that takes the place of one of the model's inputs under another name, unless
    /// it has that input's features and codes already.
    pub(super) fn check_stand_ins(
        &self,
        job: &Job,
        phase: &Phase,
        read: &Tables<'_>,
        all: &[Tables<'_>],
    ) -> Result<()> {
        let outputs = phase.graph.outputs();
        for (&name, table) in read
            .iter()
            .filter(|(name, _)| !self.known.contains_key(**name))
        {
            let labels = table.labels;
            // Two columns that any phase reads together are two inputs.
            let beside = all.iter().filter(|columns| columns.contains_key(name));
            let beside = beside.flat_map(BTreeMap::keys).flat_map(|&other| {
                [other]
                    .into_iter()
                    .chain(self.known.get(other).map(String::as_str))
            });
            let beside = BTreeSet::from_iter(beside);
            let is_alike = |input: &InputSchema| {
                let is_text = !input.classes.is_empty() && !labels.words.is_empty();
                input.width == labels.width && (is_text || input.width > 1)
            };
            let mut absent = Vec::from_iter(&job.schema);
            absent.retain(|(other, input)| !beside.contains(other.as_str()) && is_alike(input));
            if absent.is_empty() {
                continue;
            }
            let CodeUse { feeds, judges, .. } = table.uses();
            let meets_model = outputs
                .iter()
                .any(|output| feeds[output.node] || judges[output.node]);
            let laid_out = laid_out_by(&phase.graph, name, outputs);
            absent.retain(|(_, input)| meets_model && !input.variables.is_disjoint(&laid_out));
            if let Some((other, _)) = absent.first()
                && !absent
                    .iter()
                    .any(|(_, input)| means_the_same(labels, input))
            {
                return Err(error!(
                    Data,
                    "column `{name}` of `{}` goes where the model has `{other}`, but has other \
                     features or codes; name it `{other}`, and it is matched to that input",
                    job.datasets[phase.dataset].name
                ));
            }
        }
        Ok(())
    }
}

fn means_the_same(labels: &Labels, input: &InputSchema) -> bool {
    let has_no_names = input.width == 1 || input.features.is_empty() || labels.names.is_empty();
    let in_order =
        || features::matching(&input.features, &labels.names).is_ok_and(|at| at.is_sorted());
    (has_no_names || in_order())
        && labels.words.keys().eq(input.classes.keys())
        && labels
            .words
            .values()
            .zip(input.classes.values())
            .all(|(new, old)| old.starts_with(new))
}
