//! Text as codes. A code is its text's position in sorted order.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use super::{Column, ColumnSource, Dataset};
use crate::{Array, DType, Result, ensure};

/// The text of each code.
pub type Words = Arc<[String]>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Labels {
    /// The elements in a row of the table that they came from.
    pub width: usize,
    /// For each place in that row that holds codes.
    pub words: BTreeMap<usize, Words>,
}

impl Column {
    /// The text of its codes, if it holds nothing else.
    pub fn words(&self) -> Option<&Words> {
        self.labels.as_ref().filter(|labels| labels.width == 1)?.words.get(&0)
    }

    /// Gives the same text the same code in all of `columns`, in sorted order.
    pub fn share_labels<'a>(columns: impl IntoIterator<Item = &'a mut Self>) -> Result<()> {
        let columns = Vec::from_iter(columns);
        let mut all = BTreeMap::<(usize, usize), BTreeSet<&String>>::new();
        for Labels { width, words } in columns.iter().filter_map(|column| column.labels.as_ref()) {
            for (&place, words) in words {
                all.entry((*width, place)).or_default().extend(words.iter());
            }
        }
        let sorted =
            |(place, words): (_, BTreeSet<_>)| (place, words.into_iter().cloned().collect());
        let all = all.into_iter().map(sorted).collect();
        columns.into_iter().try_for_each(|column| column.recode(&all))
    }

    /// `all` has sorted words by width and place, and among them this column's.
    fn recode(&mut self, all: &BTreeMap<(usize, usize), Words>) -> Result<()> {
        let Some(Labels { width, words }) = &mut self.labels else { return Ok(()) };
        let (width, dtype, mut codes) = (*width, self.dtype, BTreeMap::new());
        for (&place, own) in words {
            let shared = &all[&(width, place)];
            let count = shared.len();
            ensure!(
                holds_up_to(dtype, count.saturating_sub(1)),
                DType,
                "{dtype} cannot hold the codes of {count} different texts; set a wider `dtype`"
            );
            if own != shared {
                let code = |word| shared.partition_point(|other| other < word) as u32;
                codes.insert(place, own.iter().map(code).collect());
            }
            *own = shared.clone();
        }
        if !codes.is_empty() {
            let shape = self.shape.clone();
            *self = self.clone().wrapped(shape, |of| ColumnSource::Recoded { of, width, codes });
        }
        Ok(())
    }
}

/// Floats skip odd numbers first, so the last two tell.
fn holds_up_to(dtype: DType, largest: usize) -> bool {
    let last = Array::vector(vec![largest.saturating_sub(1) as i64, largest as i64]);
    last.cast(dtype).cast(DType::Int64) == last
}

/// Columns of one name share their codes, or a class that a test set lacks would shift the others.
pub fn share_labels(datasets: &mut [Dataset]) -> Result<()> {
    let mut namesakes = BTreeMap::<_, Vec<_>>::new();
    for (name, column) in datasets.iter_mut().flat_map(|dataset| &mut dataset.columns) {
        namesakes.entry(name).or_default().push(column);
    }
    namesakes.into_iter().try_for_each(|(name, columns)| {
        Column::share_labels(columns).map_err(|error| error.within(format_args!("column `{name}`")))
    })
}
