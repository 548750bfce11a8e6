//! What variables are called in a graph, where no two may share a name.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use super::Cell;
use crate::library::session::Cluster;

#[derive(Default)]
pub(crate) enum Names {
    #[default]
    AtHome,
    In(Arc<Cluster>),
    /// Users' own, as far as those are unique. They depend on nothing outside the job.
    InJob(HashMap<u64, String>, HashSet<String>),
}

impl Names {
    pub fn for_job() -> Self {
        Self::InJob(HashMap::new(), HashSet::new())
    }

    pub fn of(&mut self, cell: &Cell) -> String {
        let own = cell.name.as_deref();
        match self {
            Self::AtHome => format!("{}#{}", own.unwrap_or_default(), cell.id),
            Self::In(cluster) => cluster.key(cell),
            Self::InJob(given, taken) => {
                let unique = || {
                    // A slash marks an optimizer's own variables.
                    let own = own.unwrap_or("shared").replace('/', "-");
                    let mut names =
                        [own.clone()].into_iter().chain((2..).map(|n| format!("{own}-{n}")));
                    names.find(|name| taken.insert(name.clone())).unwrap_or_default()
                };
                given.entry(cell.id).or_insert_with(unique).clone()
            }
        }
    }
}
