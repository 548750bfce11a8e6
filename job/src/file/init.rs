//! The `init` key: starting values, by name, from a file.

use croton_graph::error;

use super::{
    document::{Item, Value},
    models::merge_ties,
};
use crate::{
    NamedArrays, Resolver, Schema, Stamp, Variable, check_starts,
    language::{At, Imported, Located, Span},
    matches,
    model::Starts,
    registry::suggestion,
    skip_name, unskipped,
};

pub(super) struct Init {
    pub stamp: Stamp,
    /// The file's tensors, less the skipped ones.
    pub starts: Starts,
    /// What their inputs meant.
    pub schema: Schema,
    file: String,
    /// Each pattern, its place, and whether it matched a tensor in the file.
    skip: Vec<(String, Span, bool)>,
    span: Span,
}

impl Init {
    pub fn read(item: &Item, resolver: &dyn Resolver, models: &[Imported]) -> Located<Self> {
        let (path, patterns) = match item.value {
            Value::Text(_) => (item, None),
            Value::Table(_) => {
                item.allow_only("`init`", &["file", "skip"])?;
                (
                    item.required("`init`", "file")?,
                    item.optional("skip", Item::list)?,
                )
            }
            _ => return Err(item.must_be("the path of a safetensors file")),
        };
        let file = path.string()?;
        let NamedArrays {
            arrays: mut tensors,
            schema,
            stamp,
        } = resolver.load_named(file).at(path.span)?;
        let mut skip = Vec::new();
        for item in patterns.unwrap_or_default() {
            let pattern = item.string()?;
            let is_used = tensors.keys().any(|name| matches(pattern, name))
                || schema.keys().any(|name| matches(pattern, &skip_name(name)));
            skip.push((pattern.to_string(), item.span, is_used));
        }
        let is_skipped = |name: &str| skip.iter().any(|(pattern, ..)| matches(pattern, name));
        merge_ties(models, &mut tensors);
        tensors.retain(|name, _| !is_skipped(name));
        let schema = unskipped(schema, is_skipped);
        Ok(Self {
            stamp,
            starts: tensors.into(),
            schema,
            file: file.into(),
            skip,
            span: path.span,
        })
    }

    /// Checks that the file and the model have the same tensors, the skipped ones aside.
    pub fn check(&self, variables: &[Variable]) -> Located<()> {
        let model = || {
            variables
                .iter()
                .filter(|variable| !variable.is_optimizer_state)
        };
        let names = || model().map(|variable| variable.name.as_str());
        for (pattern, span, is_used) in &self.skip {
            if !is_used && !names().any(|name| matches(pattern, name)) {
                let (file, nearest) = (&self.file, suggestion(pattern, names()));
                let error = error!(
                    Value,
                    "{pattern:?} matches nothing here or in {file}{nearest}"
                );
                return Err(error.at(*span));
            }
        }
        let is_skipped = |name: &str| self.skip.iter().any(|(pattern, ..)| matches(pattern, name));
        check_starts(&self.file, &self.starts, variables, is_skipped).at(self.span)
    }
}
