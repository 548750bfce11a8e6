//! Tables saved as text: CSV, TSV, and columns between spaces.
//!
//! The first rows decide how the file is read. The rest must agree with them, or the reading stops.

mod cells;
mod encoding;
mod layout;
mod records;
mod sample;

use std::{collections::VecDeque, io::BufRead};

use cells::{Look, Mark};
use croton_graph::{DType, Error, Result, Scalar, ensure, error, job::Reading};
pub(crate) use encoding::is_text;
use encoding_rs::Encoding;
use layout::{Layout, Tally};
use records::{Delimiter, Record, Records};
use sample::Sample;
use serde_json::Value;

use super::{Cell, Field, FieldKind, Table, Visit, decode_text};
use crate::source::Source;

/// A spreadsheet runs a cell that starts with one of these, unless an apostrophe comes first.
pub(crate) const FORMULA_STARTS: &[u8] = b"=+-@\t\r";
const TOTALS: [&str; 5] = ["total", "totals", "sum", "grand total", "subtotal"];
/// A fault this near the start may mean that the table starts elsewhere.
const EARLY_LINES: usize = 10;

pub(crate) struct TextTable {
    source: Source,
    encoding: Option<&'static Encoding>,
    delimiter: Delimiter,
    has_header: bool,
    first_line: usize,
    footer: Option<usize>,
    fields: Vec<Field>,
    /// Each column's, where it is known.
    marks: Vec<Option<Mark>>,
}

impl TextTable {
    pub fn open(source: &Source, reading: &Reading) -> Result<Self> {
        let options = &reading.text;
        let given_mark = match options.decimal {
            None => None,
            Some('.') => Some(Mark::Point),
            Some(',') => Some(Mark::Comma),
            Some(other) => return Err(error!(Value, "`decimal` is \".\" or \",\", not {other:?}")),
        };
        let encoding = encoding::of(source, options.encoding.as_deref())?;
        let sample = Sample::detect(&|| encoding::stream(source, encoding), options)?;
        let Layout { has_header, first_line, names, mut columns } = Layout::of(&sample, options)?;
        let mut table = Self {
            source: source.clone(),
            encoding,
            delimiter: sample.delimiter,
            has_header,
            first_line,
            footer: options.footer,
            fields: Vec::new(),
            marks: Vec::new(),
        };
        if !sample.is_whole && !reading.as_text {
            table.look_further(&mut columns)?;
        }
        let mut marks = columns.iter().filter_map(Tally::mark);
        let agreed = marks.next().filter(|&first| marks.all(|mark| mark == first));
        for (name, column) in names.into_iter().zip(&columns) {
            let kind = if reading.as_text { FieldKind::Text } else { column.kind() };
            table.fields.push(Field { name, kind, is_list: false });
            table.marks.push(given_mark.or(column.mark()).or(agreed));
        }
        Ok(table)
    }

    fn records(&self) -> Result<Records<impl BufRead>> {
        let input = encoding::stream(&self.source, self.encoding);
        Records::new(input, self.delimiter, self.first_line - 1)
    }

    /// A column that is empty all through the sample is judged by its first value.
    fn look_further(&self, columns: &mut [Tally]) -> Result<()> {
        let mut empty = Vec::from_iter((0..columns.len()).filter(|&at| columns[at].is_empty()));
        let (mut records, mut record) = (self.records()?, Record::default());
        while !empty.is_empty() && records.read(&mut record)? {
            if record.fits(columns.len()) {
                empty.retain(|&at| {
                    columns[at].add(Look::of(record.cell(at)), record.cell(at));
                    columns[at].is_empty()
                });
            }
        }
        Ok(())
    }

    /// Among the rows, only what cannot be one is taken for a comment.
    fn is_comment(&self, record: &Record) -> bool {
        record.is_hashed
            && match &self.fields[..] {
                [Field { kind: FieldKind::Number(_), .. }] => record.cell(0).starts_with(b"# "),
                _ if self.delimiter == Delimiter::Whitespace && record.cell(0) == b"#" => true,
                fields => !record.fits(fields.len()),
            }
    }

    fn cell<'a>(&self, text: &'a [u8], at: usize, mark: &mut Option<Mark>) -> Result<Cell<'a>> {
        let number = match (&self.fields[at].kind, *mark) {
            (FieldKind::Number(DType::Bool), _) => {
                cells::boolean(text).map(|value| Scalar::Unsigned(value.into()))
            }
            (FieldKind::Number(_), Some(mark)) => cells::number(text, mark),
            (FieldKind::Number(_), None) => self.unmarked_number(text, mark)?,
            _ => {
                let is_guarded = matches!(text, [b'\'', next, ..] if FORMULA_STARTS.contains(next));
                return Ok(Cell::Text(&text[usize::from(is_guarded)..]));
            }
        };
        match number {
            Some(number) => Ok(Cell::Number(number)),
            None if cells::is_missing(text) => Ok(Cell::Missing),
            None => Err(self.stray(text, at)),
        }
    }

    /// The first fraction settles its column's decimal mark.
    fn unmarked_number(&self, text: &[u8], mark: &mut Option<Mark>) -> Result<Option<Scalar>> {
        if !text.iter().any(|byte| matches!(byte, b'.' | b',')) {
            return Ok(cells::number(text, Mark::Point));
        }
        *mark = match (Look::of(text), self.delimiter) {
            (Look::Marked(own), _) => Some(own),
            (Look::Ambiguous(_), Delimiter::Byte(b',')) => Some(Mark::Point),
            (Look::Ambiguous(Mark::Point), other) if other != Delimiter::Byte(b';') => {
                Some(Mark::Point)
            }
            (Look::Ambiguous(_), _) => {
                let (text, remedy) = (shown(text), "set `decimal` to \".\" or \",\"");
                return Err(error!(Data, "{text} could be a fraction or thousands; {remedy}"));
            }
            _ => return Ok(None),
        };
        Ok(mark.and_then(|mark| cells::number(text, mark)))
    }

    #[cold]
    fn stray(&self, text: &[u8], at: usize) -> Error {
        let (expected, remedy) = match (&self.fields[at].kind, Look::of(text)) {
            (FieldKind::Number(DType::Bool), _) => {
                ("true or false, as the others are", "correct it")
            }
            (_, Look::Marked(_)) => {
                ("a number with this column's decimal mark", "correct it, or set `decimal`")
            }
            _ if is_total(text) => ("a number", "to leave out the last row, set `footer = 1`"),
            _ => ("a number", "correct it, or leave it empty if it is missing"),
        };
        let as_text = "To read the column as text, set `dtype = \"text\"`";
        error!(Data, "{} is not {expected}; {remedy}. {as_text}", shown(text))
    }

    #[cold]
    fn ragged(&self, record: &Record) -> Error {
        let (line, cells, width) = (record.line, record.len(), self.fields.len());
        let remedy = match cells > width {
            true => "put quotes around a cell that holds the delimiter, or set `delimiter`",
            false => "complete the row, or set `footer` if it is a note under the table",
        };
        let plural = if cells == 1 { "" } else { "s" };
        let error = error!(
            Data,
            "line {line} has {cells} cell{plural}, but the table has {width} columns; {remedy}"
        );
        self.with_skip_hint(record, error)
    }

    fn with_skip_hint(&self, record: &Record, mut error: Error) -> Error {
        if record.line < self.first_line + EARLY_LINES && !error.message.contains("`decimal`") {
            error.message += ". If the table starts further down, set `skip` to the lines above it";
        }
        error
    }
}

impl Table for TextTable {
    fn fields(&self) -> &[Field] {
        &self.fields
    }

    fn scan(&self, wanted: &[usize], visit: Visit<'_>) -> Result<usize> {
        let (mut records, mut marks, mut rows) = (self.records()?, self.marks.clone(), 0);
        let (mut record, mut last, mut held_back) =
            (Record::default(), Record::default(), VecDeque::new());
        while records.read(&mut record)? {
            if record.is_blank() || record.is_fence() || self.is_comment(&record) {
                continue;
            }
            if let Some(footer @ 1..) = self.footer {
                held_back.push_back(std::mem::take(&mut record));
                let Some(early) =
                    (held_back.len() > footer).then(|| held_back.pop_front()).flatten()
                else {
                    continue;
                };
                record = early;
            }
            if !record.fits(self.fields.len()) {
                return Err(self.ragged(&record));
            }
            for (index, &at) in wanted.iter().enumerate() {
                let place = |cause: Error| {
                    let name = &self.fields[at].name;
                    cause.within(format_args!("line {}, column `{name}`", record.line))
                };
                let text = record.cell(at);
                // Nearly every cell of a large table is one of these, and has no error to pass on.
                let short = match &self.fields[at].kind {
                    FieldKind::Number(DType::Int64) => cells::short_number(text, marks[at]),
                    _ => None,
                };
                let goes_on = match short {
                    Some(number) => visit(index, &[Cell::Number(number)]),
                    None => {
                        let cell = self.cell(text, at, &mut marks[at]);
                        let cell =
                            cell.map_err(|cause| self.with_skip_hint(&record, place(cause)))?;
                        visit(index, &[cell])
                    }
                };
                if !goes_on.map_err(place)? {
                    return Ok(rows);
                }
            }
            rows += 1;
            std::mem::swap(&mut record, &mut last);
        }
        let label = last.cells().find(|cell| !cell.is_empty()).unwrap_or_default();
        ensure!(
            self.footer.is_some() || self.fields.len() == 1 || rows < 2 || !is_total(label),
            Data,
            "line {}, the last, starts with {} and so may be a total of the others; set `footer = \
             1` to leave it out, or `footer = 0` to keep it",
            last.line,
            shown(label)
        );
        Ok(rows)
    }

    fn settings(&self) -> Vec<(&'static str, Value)> {
        let delimiter = match self.delimiter {
            Delimiter::Byte(byte) => char::from(byte).to_string().into(),
            Delimiter::Whitespace => "whitespace".into(),
            Delimiter::None => Value::Null,
        };
        let decimal = if self.marks.contains(&Some(Mark::Comma)) { "," } else { "." };
        vec![
            ("encoding", self.encoding.map_or("UTF-8 or Latin-1", Encoding::name).into()),
            ("delimiter", delimiter),
            ("decimal", decimal.into()),
            ("header", self.has_header.into()),
            ("first_line", self.first_line.into()),
        ]
    }
}

fn is_total(cell: &[u8]) -> bool {
    let word = cell.strip_suffix(b":").unwrap_or(cell);
    TOTALS.iter().any(|total| word.eq_ignore_ascii_case(total.as_bytes()))
}

fn shown(cell: &[u8]) -> String {
    const LONGEST: usize = 60;
    let text = decode_text(cell);
    let end = text.floor_char_boundary(LONGEST);
    format!("{:?}{}", &text[..end], if end < text.len() { "…" } else { "" })
}
