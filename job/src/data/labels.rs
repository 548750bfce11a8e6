//! The names of a table's features, and its text as codes.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use super::DataSource;

/// The text of each code.
pub type Words = Arc<[String]>;

/// The first code that both know, and give different texts.
pub(crate) fn first_conflict(a: &Words, b: &Words) -> Option<usize> {
    a.iter().zip(b.iter()).position(|(a, b)| a != b)
}

/// What the places in a row of a table are called, and what their codes stand for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Labels {
    /// The elements in a row of the table that they came from.
    pub width: usize,
    /// For each place in that row that holds codes.
    pub words: BTreeMap<usize, Words>,
    /// The places whose words are in an order that their source states.
    pub ordered: BTreeSet<usize>,
    /// One for each place, or none if the table has no header.
    pub names: Vec<String>,
    /// Only building a job needs it.
    #[serde(skip)]
    pub request: Request,
}

/// What the user, or its file, said of a table's column.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Request {
    /// Where it can be read again, if it came from files.
    pub source: Option<DataSource>,
    pub classes: Vec<Classes>,
    /// The places whose words the user listed.
    pub listed: BTreeSet<usize>,
    /// Of each place that holds times or durations.
    pub units: BTreeMap<usize, String>,
    /// The class that stands for any text outside a place's vocabulary.
    pub unknown: BTreeMap<usize, String>,
    /// Once the job's datasets share their words: the codes that this one's rows may hold.
    pub codes: BTreeMap<usize, BTreeSet<u32>>,
}

/// The codes of a table's text.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Classes {
    /// The table's column that this is about. By default, all that hold text.
    pub feature: Option<String>,
    /// The text of each code.
    pub listed: Option<Vec<String>>,
    /// The class that stands for any other text.
    pub unknown: Option<String>,
}

impl Labels {
    /// For a message: " in `colour`", unless the table has only that column.
    pub(crate) fn in_place(&self, place: usize) -> String {
        match self.names.get(place) {
            _ if self.width == 1 => String::new(),
            Some(name) => format!(" in `{name}`"),
            None => format!(" at position {place}"),
        }
    }
}

/// A word, for a message.
pub(crate) fn show_word(word: &str) -> String {
    if word.is_empty() {
        "a missing value (\"\")".into()
    } else {
        format!("{word:?}")
    }
}
