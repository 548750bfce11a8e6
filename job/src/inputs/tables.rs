//! What is known of the columns that come from tables. Each fact is found once, and only if it is asked for.

use std::{
    cell::OnceCell,
    collections::{BTreeMap, BTreeSet, btree_map::Entry},
};

use croton_graph::{Graph, Result, ops::Input};

use super::flow::CodeUse;
use crate::{Column, Job, Labels, Phase, Resolver};

/// A column that a phase computes with.
pub(super) struct Table<'a> {
    pub name: &'a str,
    pub column: &'a Column,
    pub labels: &'a Labels,
    graph: &'a Graph,
    uses: OnceCell<CodeUse>,
}

/// One phase's, by name.
pub(super) type Tables<'a> = BTreeMap<&'a str, Table<'a>>;

impl<'a> Table<'a> {
    pub fn all_of(job: &'a Job, phase: &'a Phase) -> Tables<'a> {
        let (columns, graph) = (&job.datasets[phase.dataset].columns, &phase.graph);
        let read = graph.inputs().filter_map(|(input, _)| {
            let Input::Column(name) = input else {
                return None;
            };
            let column = columns.get(&**name)?;
            Some(Self {
                name,
                column,
                labels: column.labels.as_ref()?,
                graph,
                uses: OnceCell::new(),
            })
        });
        read.map(|table| (table.name, table)).collect()
    }

    pub fn uses(&self) -> &CodeUse {
        self.uses.get_or_init(|| CodeUse::of(self.graph, self.name))
    }
}

/// For each place in a row, some codes.
pub(super) type Codes = BTreeMap<usize, BTreeSet<u32>>;

/// The codes that columns' rows hold. Finding them reads the rows.
pub(super) struct CodesInUse<'a> {
    resolver: &'a dyn Resolver,
    /// By dataset, and the column's name.
    found: BTreeMap<(usize, String), Codes>,
}

impl<'a> CodesInUse<'a> {
    pub fn new(resolver: &'a dyn Resolver) -> Self {
        let found = BTreeMap::new();
        Self { resolver, found }
    }

    pub fn of(&mut self, dataset: usize, name: &str, column: &Column) -> Result<&Codes> {
        Ok(match self.found.entry((dataset, name.into())) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(self.resolver.codes_in_use(column)?),
        })
    }
}
