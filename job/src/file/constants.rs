//! The `[constants]` table: plain values that expressions read by name, and that `--set` can change.

use croton_graph::error;

use super::document::{Item, Value};
use crate::{
    Dataset, Term,
    language::{At, Located, SyntaxKind, Text, parse_expression},
    registry::{Argument, List, one_of},
};

pub(super) const KEY: &str = "constants";

/// Refuses a key that an expression could not spell.
pub(super) fn check_name(item: &Item) -> Located<()> {
    let name = &item.key;
    match parse_expression(&Text::plain(name, 0)).map(|syntax| syntax.kind) {
        Ok(SyntaxKind::Name(parsed)) if parsed == *name => Ok(()),
        _ => {
            let remedy = "use letters, digits and `_`";
            Err(error!(Value, "{name:?} cannot be a name in the graph; {remedy}").at(item.key_span))
        }
    }
}

/// Those that the document has so far.
pub(super) fn names(document: &Item) -> Located<Vec<String>> {
    let table = document.optional(KEY, Item::table)?.into_iter();
    Ok(table.flat_map(|table| table.keys().cloned()).collect())
}

/// `declared` has the names of the job file itself. An override can add none, since nothing would
/// read a misspelt one.
pub(super) fn read(document: &Item, declared: &[String]) -> Located<Vec<(String, Argument)>> {
    let entries = document.optional(KEY, Item::table)?.into_iter().flatten();
    let constants = entries.map(|(name, item)| {
        if !declared.contains(name) {
            let remedy = one_of(name, declared.iter().map(String::as_str));
            return Err(error!(Value, "the job has no constant `{name}`{remedy}").at(item.key_span));
        }
        check_name(item)?;
        Ok((name.clone(), value_of(item)?))
    });
    constants.collect()
}

fn value_of(item: &Item) -> Located<Argument> {
    Ok(match &item.value {
        Value::Bool(value) => Term::Bool(*value).into(),
        Value::Integer(value) => {
            Term::Int(i64::try_from(*value).map_err(|_| item.must_be("in the range of int64"))?)
                .into()
        }
        Value::Float(value) => Term::Float(*value).into(),
        Value::Text(text) => Argument::Text(text.value.as_str().into()),
        Value::List(items) => {
            let items = items.iter().map(value_of).collect::<Located<_>>()?;
            Argument::List(List::new(items).at(item.span)?)
        }
        Value::Table(_) => return Err(item.must_be("a number, a bool, a string or a list")),
    })
}

pub(super) fn check_not_hidden(document: &Item, datasets: &[Dataset]) -> Located<()> {
    for (name, item) in document.optional(KEY, Item::table)?.into_iter().flatten() {
        if let Some(dataset) = datasets.iter().find(|set| set.columns.contains_key(name)) {
            let dataset = &dataset.name;
            let error = error!(Value, "`{name}` is a column of `{dataset}` too; rename one");
            return Err(error.at(item.key_span));
        }
    }
    Ok(())
}
