//! The `init` key: starting values, by name, from a file.

use std::{collections::BTreeSet, fmt::Write};

use super::document::{Item, Value};
use crate::{
    error,
    functions::{Starts, can_start},
    job::{Resolver, Stamp, Variable, names::matches},
    language::{At, Located, Span},
    registry::suggestion,
};

pub(super) struct Init {
    pub stamp: Stamp,
    /// The file's tensors, less the skipped ones.
    pub starts: Starts,
    file: String,
    /// Each pattern, its place, and whether it matched a tensor in the file.
    skip: Vec<(String, Span, bool)>,
    span: Span,
}

impl Init {
    pub fn read(item: &Item, resolver: &dyn Resolver) -> Located<Self> {
        let (path, patterns) = match item.value {
            Value::Text(_) => (item, None),
            Value::Table(_) => {
                item.allow_only("`init`", &["file", "skip"])?;
                (item.required("`init`", "file")?, item.optional("skip", Item::list)?)
            }
            _ => return Err(item.must_be("the path of a safetensors file")),
        };
        let file = path.string()?;
        let (mut tensors, stamp) = resolver.load_named(file).at(path.span)?;
        let mut skip = Vec::new();
        for item in patterns.unwrap_or_default() {
            let pattern = item.string()?;
            let is_used = tensors.keys().any(|name| matches(pattern, name));
            skip.push((pattern.to_string(), item.span, is_used));
        }
        tensors.retain(|name, _| !skip.iter().any(|(pattern, ..)| matches(pattern, name)));
        Ok(Self { stamp, starts: tensors.into(), file: file.into(), skip, span: path.span })
    }

    /// Checks that the file and the model have the same tensors, the skipped ones aside.
    pub fn check(&self, variables: &[Variable]) -> Located<()> {
        let variables = || variables.iter().filter(|variable| !variable.is_optimizer_state);
        let names = || variables().map(|variable| variable.name.as_str());
        for (pattern, span, is_used) in &self.skip {
            if !is_used && !names().any(|name| matches(pattern, name)) {
                let (file, nearest) = (&self.file, suggestion(pattern, names()));
                let error = error!(Value, "{pattern:?} matches nothing here or in {file}{nearest}");
                return Err(error.at(*span));
            }
        }

        let mut faults = String::new();
        for variable in variables() {
            let (name, ty) = (&variable.name, variable.ty());
            let _ = match self.starts.get(name) {
                Some(array) if can_start(array, ty) => continue,
                Some(array) => {
                    write!(faults, "\n`{name}` is {ty}, but the file has {}", array.ty())
                }
                None if self.skip.iter().any(|(pattern, ..)| matches(pattern, name)) => continue,
                None => write!(faults, "\n`{name}`, {ty}, is missing from the file"),
            };
        }
        let declared: BTreeSet<_> = names().collect();
        for (name, array) in
            self.starts.iter().filter(|(name, _)| !declared.contains(name.as_str()))
        {
            let _ = write!(faults, "\n`{name}`, {}, is only in the file", array.ty());
        }
        if faults.is_empty() {
            return Ok(());
        }
        let (file, remedy) = (&self.file, "list under `skip` what should be left out");
        Err(error!(Data, "{file} does not fit the graph's variables; {remedy}:{faults}")
            .at(self.span))
    }
}
