//! Finds and describes the files that a job names.

use std::{
    collections::BTreeMap,
    fs,
    path::{self, Path, PathBuf},
};

use croton_graph::{
    Array, Error, Result, ensure, error,
    job::{Column, ColumnSource, Resolver, Stamp},
};

use crate::{
    Reader,
    format::safetensors::read_safetensors,
    source::{Source, read_failure},
    stamp::Status,
};

/// How alike two names must be, from 0 to 1, for one to be suggested for the other.
const MIN_LIKENESS: f64 = 0.6;

/// Resolves paths against one folder: the job file's, or `--data-dir`.
#[derive(Clone, Debug)]
pub struct Files {
    base_dir: PathBuf,
}

impl Files {
    pub fn new(base_dir: impl Into<PathBuf>) -> Self {
        Self { base_dir: base_dir.into() }
    }

    fn find(&self, path: &str) -> Result<PathBuf> {
        ensure!(!path.is_empty(), Data, "the path is empty; name a data file");
        let path = path::absolute(self.base_dir.join(path)).map_err(|cause| {
            error!(Data, "cannot find the folder that {path} is relative to: {cause}")
        })?;
        if let Ok(false) = path.try_exists() {
            return Err(missing(&path));
        }
        Ok(path)
    }
}

impl Resolver for Files {
    fn describe(&self, path: &str) -> Result<Column> {
        let path = self.find(path)?;
        describe_file(&path).map_err(|cause| cause.within(path.display()))
    }

    fn load(&self, column: &Column) -> Result<Array> {
        let reader = Reader::open(column)?;
        let array = reader.read_all().map_err(|cause| match &column.source {
            ColumnSource::File { path, .. } => cause.within(path.display()),
            ColumnSource::Inline(_) => cause,
        })?;
        reader.check_unchanged()?;
        Ok(array)
    }

    fn load_named(&self, path: &str) -> Result<(BTreeMap<String, Array>, Stamp)> {
        let path = self.find(path)?;
        read_named(&path).map_err(|cause| cause.within(path.display()))
    }
}

fn read_named(path: &Path) -> Result<(BTreeMap<String, Array>, Stamp)> {
    let source = Source::open(path)?;
    let (tensors, stamp) = (read_safetensors(&mut source.stream()?)?, source.stamp()?);
    let now = Status::of(&source.file.metadata().map_err(read_failure)?);
    ensure!(now == source.status, Data, "the file changed while it was read; run the job again");
    Ok((tensors, stamp))
}

fn describe_file(path: &Path) -> Result<Column> {
    let file = Source::open(path)?;
    let layout = file.layout()?;
    let source = ColumnSource::File { path: path.into(), stamp: file.stamp()? };
    Ok(Column { dtype: layout.dtype, shape: layout.shape, source })
}

fn missing(path: &Path) -> Error {
    let hint = if let Ok(target) = fs::read_link(path) {
        format!(" (it is a broken link to {})", target.display())
    } else if path.parent().is_some_and(|folder| !folder.exists()) {
        " (nor is there such a folder)".into()
    } else {
        nearest_name(path).map(|name| format!(" (did you mean `{name}`?)")).unwrap_or_default()
    };
    error!(
        Data,
        "there is no file {}{hint}; paths are relative to the job file, or to `--data-dir` if it \
         is given",
        path.display()
    )
}

fn nearest_name(path: &Path) -> Option<String> {
    let wanted = path.file_name()?.to_str()?.to_lowercase();
    let names = fs::read_dir(path.parent()?).ok()?.flatten();
    names
        .filter_map(|entry| entry.file_name().into_string().ok())
        .map(|name| (strsim::normalized_damerau_levenshtein(&wanted, &name.to_lowercase()), name))
        .filter(|(likeness, _)| *likeness >= MIN_LIKENESS)
        .min_by(|a, b| b.0.total_cmp(&a.0).then_with(|| a.1.cmp(&b.1)))
        .map(|(_, name)| name)
}
