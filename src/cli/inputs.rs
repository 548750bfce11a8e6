//! The files that a job reads, so that no result is written over one.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use croton_data::Files;
use croton_graph::{
    Array, Result, ensure,
    job::{Column, ColumnSource, Resolver, Stamp},
};

/// Resolves a job's paths, and remembers them.
pub struct Inputs {
    base: PathBuf,
    files: Files,
    paths: RefCell<Vec<PathBuf>>,
}

/// The same for all the names of one file.
fn identity(path: &Path) -> Option<(u64, u64)> {
    path.metadata().ok().map(|file| (file.dev(), file.ino()))
}

impl Inputs {
    pub fn new(job_file: &Path, base: &Path) -> Self {
        Self { base: base.into(), files: Files::new(base), paths: vec![job_file.into()].into() }
    }

    pub fn check_spared(&self, outputs: impl IntoIterator<Item = PathBuf>) -> Result<()> {
        let read: Vec<_> = self.paths.borrow().iter().filter_map(|path| identity(path)).collect();
        for output in outputs {
            let spared = identity(&output).is_none_or(|file| !read.contains(&file));
            ensure!(
                spared,
                Value,
                "the job reads {}, and would write over it; choose another --out",
                output.display()
            );
        }
        Ok(())
    }
}

impl Resolver for Inputs {
    fn describe(&self, path: &str) -> Result<Column> {
        let column = self.files.describe(path)?;
        if let ColumnSource::File { path, .. } = &column.source {
            let shown = path.display();
            ensure!(
                path.to_str().is_some(),
                Data,
                "workers cannot be sent the path {shown}, which is not UTF-8; rename it"
            );
            self.paths.borrow_mut().push(path.clone());
        }
        Ok(column)
    }

    fn load(&self, column: &Column) -> Result<Array> {
        self.files.load(column)
    }

    fn load_named(&self, path: &str) -> Result<(BTreeMap<String, Array>, Stamp)> {
        self.paths.borrow_mut().push(self.base.join(path));
        self.files.load_named(path)
    }
}
