//! Tables: named columns of numbers or text, of which a job takes some as one array.

mod choice;
mod matrix;
mod parquet;
mod records;
mod text;

use std::borrow::Cow;

pub(crate) use choice::choose_columns;
use croton_graph::{DType, Error, Result, Scalar};
pub(crate) use matrix::decode_table;
pub(crate) use parquet::ParquetTable;
pub(crate) use records::{RecordField, RecordTable, RecordValue};
use serde_json::Value;
pub(crate) use text::{FORMULA_STARTS, TextTable, is_text};

/// One of a table's columns.
#[derive(Clone, Debug, PartialEq)]
pub struct Field {
    pub name: String,
    pub kind: FieldKind,
    pub is_list: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum FieldKind {
    /// A fraction or a missing number, further down, turns integers into float64.
    Number(DType),
    Text,
    /// Numbers with units, currency signs or brackets, such as this one. Their cells come as text.
    Decorated(String),
    /// Dates, times or durations, as integers in the file's own unit.
    Time(DType),
    /// What Croton cannot read, such as "lists of lists".
    Other(&'static str),
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Cell<'a> {
    Missing,
    Number(Scalar),
    Text(&'a [u8]),
}

impl Cell<'_> {
    pub fn is_missing(&self) -> bool {
        match self {
            Self::Missing => true,
            Self::Number(number) => matches!(number, Scalar::Float(value) if value.is_nan()),
            Self::Text(text) => text.is_empty(),
        }
    }
}

/// Takes a column's index among those wanted, and its cell in one row, or all its list's. A list
/// that is missing has none. Gives whether to go on.
pub(crate) type Visit<'a> = &'a mut dyn FnMut(usize, &[Cell<'_>]) -> Result<bool>;

pub(crate) trait Table {
    fn fields(&self) -> &[Field];

    /// Visits the wanted columns of each row in turn, and counts the rows. Any error gets the
    /// cell's place in front.
    fn scan(&self, wanted: &[usize], visit: Visit<'_>) -> Result<usize>;

    fn settings(&self) -> Vec<(&'static str, Value)> {
        Vec::new()
    }
}

/// UTF-8 if it can be, and otherwise Windows-1252, which includes Latin-1.
pub(crate) fn decode_text(text: &[u8]) -> Cow<'_, str> {
    match str::from_utf8(text) {
        Ok(text) => text.into(),
        Err(_) => encoding_rs::WINDOWS_1252.decode_without_bom_handling(text).0,
    }
}

fn in_row(row: usize, field: &Field, cause: Error) -> Error {
    cause.within(format_args!("row {row}, column `{}`", field.name))
}
