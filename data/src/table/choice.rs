//! Which of a table's columns `columns` and `exclude` mean.

use croton_graph::{
    Result, ensure, error,
    job::{ColumnKey, Columns, Reading},
};

use super::Field;
use crate::content::choices;

/// Their positions. There is at least one.
pub(crate) fn choose_columns(fields: &[Field], reading: &Reading) -> Result<Vec<usize>> {
    let find_all = |keys: &[ColumnKey]| -> Result<Vec<_>> {
        keys.iter().map(|key| find(fields, key)).collect()
    };
    let mut chosen = match &reading.columns {
        Some(Columns::One(key)) => vec![find(fields, key)?],
        Some(Columns::List(keys)) => find_all(keys)?,
        None => (0..fields.len()).collect(),
    };
    let excluded = find_all(&reading.exclude)?;
    chosen.retain(|position| !excluded.contains(position));
    ensure!(!chosen.is_empty(), Value, "no column is left to read; check `columns` and `exclude`");
    Ok(chosen)
}

fn find(fields: &[Field], key: &ColumnKey) -> Result<usize> {
    let count = fields.len();
    let name = match key {
        ColumnKey::Name(name) => name,
        &ColumnKey::Position(position) => {
            let from_start = if position < 0 { position + count as i64 } else { position };
            return usize::try_from(from_start).ok().filter(|&at| at < count).ok_or_else(|| {
                error!(Data, "there is no column {position} among {count}, which count from 0")
            });
        }
    };
    // The exact spelling wins over another case, and that over other marks between the words.
    let spellings: [fn(&str) -> String; 3] = [
        |name| name.into(),
        |name| name.trim().to_lowercase(),
        |name| name.to_lowercase().replace([' ', '_'], ""),
    ];
    for spell in spellings {
        let wanted = spell(name);
        match Vec::from_iter((0..count).filter(|&at| spell(&fields[at].name) == wanted))[..] {
            [] => {}
            [only] => return Ok(only),
            [first, second, ..] => {
                let remedy = format!("give its position, such as {first} or {second}");
                return Err(error!(Data, "several columns are named `{name}`; {remedy}"));
            }
        }
    }
    let names = fields.iter().map(|field| field.name.as_str());
    let remedy = match names.clone().zip(0..).all(|(name, at)| name.parse() == Ok(at)) {
        true => {
            "; no header was found, so give a position from 0, or set `header` or `skip`".into()
        }
        false => choices(name, names),
    };
    Err(error!(Data, "there is no column `{name}`{remedy}"))
}
