//! The `[data.NAME]` tables, and the record of every file that a job reads.

use std::{cell::RefCell, collections::BTreeMap};

use super::document::{Item, Value};
use crate::{
    Array, Result, error,
    job::{Column, Dataset, Resolver},
    language::{At, Located},
    limits::MAX_PHASES,
};

/// Looks at each path once, so that all its uses see the same file.
pub(super) struct Files<'a> {
    resolver: &'a dyn Resolver,
    described: RefCell<BTreeMap<String, Column>>,
    loaded: RefCell<BTreeMap<String, Array>>,
}

fn remembered<T: Clone>(
    cache: &RefCell<BTreeMap<String, T>>,
    path: &str,
    fetch: impl FnOnce() -> Result<T>,
) -> Result<T> {
    if let Some(known) = cache.borrow().get(path) {
        return Ok(known.clone());
    }
    let fetched = fetch()?;
    cache.borrow_mut().insert(path.into(), fetched.clone());
    Ok(fetched)
}

impl<'a> Files<'a> {
    pub fn new(resolver: &'a dyn Resolver) -> Self {
        Self { resolver, described: RefCell::default(), loaded: RefCell::default() }
    }

    fn describe(&self, path: &str) -> Result<Column> {
        remembered(&self.described, path, || self.resolver.describe(path))
    }

    pub fn load(&self, path: &str) -> Result<Array> {
        remembered(&self.loaded, path, || self.resolver.load(&self.describe(path)?))
    }

    pub fn into_described(self) -> BTreeMap<String, Column> {
        self.described.into_inner()
    }
}

pub(super) fn datasets(document: &Item, files: &Files<'_>) -> Located<Vec<Dataset>> {
    let mut datasets = Vec::new();
    for (name, table) in document.optional("data", Item::table)?.into_iter().flatten() {
        if datasets.len() == MAX_PHASES {
            return Err(error!(Limit, "a job may have {MAX_PHASES} datasets").at(table.key_span));
        }
        let Value::Table(entries) = &table.value else {
            return Err(table.must_be("a table of columns, as in `[data.train]`"));
        };
        let columns = entries.iter().map(|(name, item)| Ok((name.clone(), column(item, files)?)));
        let columns = columns.collect::<Located<BTreeMap<_, _>>>()?;
        let Some(first) = columns.values().next() else {
            let remedy = "add one, as in `x = \"images.npy\"`";
            return Err(
                error!(Data, "the dataset `{name}` has no columns; {remedy}").at(table.span)
            );
        };
        let rows = first.shape.first().copied().unwrap_or(0);
        datasets.push(Dataset { name: name.clone(), rows, columns });
    }
    Ok(datasets)
}

fn column(item: &Item, files: &Files<'_>) -> Located<Column> {
    let path = match item.value {
        Value::Table(_) => {
            item.allow_only("a column", &["file"])?;
            item.required("a column", "file")?
        }
        Value::Text(_) => item,
        _ => return Err(item.must_be("a path")),
    };
    files.describe(path.string()?).at(path.span)
}
