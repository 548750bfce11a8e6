//! From a path or a pattern, as a job spells it, to the files that it names.

use std::{
    fs,
    path::{self, Path, PathBuf},
};

use croton_graph::{Error, Result, ensure, error};
use glob::{MatchOptions, Pattern};

/// How alike two names must be, from 0 to 1, for one to be suggested for the other.
const MIN_LIKENESS: f64 = 0.6;
/// Each is mapped, and Linux allows a process 65,530 mappings.
const MAX_MATCHES: usize = 20_000;
const RELATIVE: &str = "paths are relative to the job file, or to `--data-dir` if it is given";

pub(crate) fn find(base: &Path, path: &str) -> Result<PathBuf> {
    let path = absolute(base, path)?;
    if let Ok(false) = path.try_exists() {
        return Err(missing(&path));
    }
    Ok(path)
}

/// At least one file. A path that exists is never taken for a pattern.
pub(crate) fn find_all(base: &Path, pattern: &str) -> Result<Vec<PathBuf>> {
    let whole = absolute(base, pattern)?;
    if !pattern.contains(['*', '?', '[']) || whole.exists() {
        return Ok(vec![find(base, pattern)?]);
    }
    let folder = absolute(base, ".")?;
    let escaped = Path::new(&Pattern::escape(&folder.to_string_lossy())).join(pattern);
    let options = MatchOptions { require_literal_leading_dot: true, ..MatchOptions::new() };
    let matches = glob::glob_with(&escaped.to_string_lossy(), options)
        .map_err(|cause| error!(Value, "{pattern:?} is not a valid pattern: {}", cause.msg))?;
    let mut paths = Vec::new();
    for path in matches {
        let path = path.map_err(|cause| error!(Data, "cannot search for {pattern:?}: {cause}"))?;
        paths.extend(Some(path).filter(|path| !path.is_dir()));
        let is_few = paths.len() <= MAX_MATCHES;
        ensure!(is_few, Limit, "{pattern:?} matches over {MAX_MATCHES} files; join some of them");
    }
    ensure!(!paths.is_empty(), Data, "no file matches {}; {RELATIVE}", whole.display());
    paths.sort_by_cached_key(|path| (natural_key(path), path.clone()));
    Ok(paths)
}

/// Compares runs of digits as numbers, so that `part-2` comes before `part-10`.
fn natural_key(path: &Path) -> Vec<(u8, usize, Vec<u8>)> {
    let bytes = path.as_os_str().as_encoded_bytes();
    let runs = bytes.chunk_by(|a, b| a.is_ascii_digit() && b.is_ascii_digit());
    let key = |run: &[u8]| match run[0] {
        b'0'..=b'9' => {
            let digits = &run[run.iter().take_while(|&&digit| digit == b'0').count()..];
            (b'0', digits.len(), digits.to_vec())
        }
        other => (other, 0, Vec::new()),
    };
    runs.map(key).collect()
}

fn absolute(base: &Path, path: &str) -> Result<PathBuf> {
    ensure!(!path.is_empty(), Data, "the path is empty; name a data file");
    path::absolute(base.join(path))
        .map_err(|cause| error!(Data, "cannot find the folder that {path} is relative to: {cause}"))
}

fn missing(path: &Path) -> Error {
    let hint = if let Ok(target) = fs::read_link(path) {
        format!(" (it is a broken link to {})", target.display())
    } else if path.parent().is_some_and(|folder| !folder.exists()) {
        " (nor is there such a folder)".into()
    } else {
        nearest_name(path).map(|name| format!(" (did you mean `{name}`?)")).unwrap_or_default()
    };
    error!(Data, "there is no file {}{hint}; {RELATIVE}", path.display())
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
