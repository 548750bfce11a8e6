//! Where a table starts, whether it has a header, and what its columns hold.

use croton_graph::{DType, Result, Scalar, ensure, job::TextOptions};

use super::{
    cells::{Look, Mark},
    records::{Delimiter, Record},
    sample::{Row, Sample},
};
use crate::table::{FieldKind, decode_text};

pub(super) struct Layout {
    pub has_header: bool,
    /// Of the first row of data.
    pub first_line: usize,
    pub names: Vec<String>,
    pub columns: Vec<Tally>,
}

impl Layout {
    pub fn of(sample: &Sample, options: &TextOptions) -> Result<Self> {
        let length = sample.usual_length().unwrap_or(1);
        let usual = sample.rows.iter().filter(|row| row.record.len() == length);
        let width = usual.map(|row| row.record.filled_len()).max().unwrap_or(1).max(1);
        let start = match (options.skip, length) {
            (Some(_), _) => 0,
            (None, 1) => start_of_list(&sample.rows),
            (None, _) => start_of_table(&sample.rows, width),
        };
        ensure!(start < sample.rows.len(), Data, "the table has no rows");
        let (first, below) = (&sample.rows[start], &sample.rows[start + 1..]);
        let has_header = match options.header {
            Some(given) => given,
            None => first.record.fits(width) && is_header(first, below, width)?,
        };
        ensure!(
            !has_header || first.record.fits(width),
            Data,
            "the header on line {} has {} cells, but the rows have {width}; set `skip` to the \
             number of lines above the header",
            first.record.line,
            first.record.len()
        );
        let body = &sample.rows[start + usize::from(has_header)..];
        let names = match (has_header, &sample.comment) {
            (true, _) => first.record.cells().map(|cell| decode_text(cell).into()).collect(),
            (false, Some(comment)) if options.header.is_none() => {
                names_in(comment, sample.delimiter)
                    .filter(|names| names.len() == width)
                    .unwrap_or_default()
            }
            _ => Vec::<String>::new(),
        };
        let name = |at: usize| names.get(at).filter(|name| !name.is_empty()).cloned();
        Ok(Self {
            has_header,
            first_line: body.first().map_or(first.record.line + 1, |row| row.record.line),
            names: (0..width).map(|at| name(at).unwrap_or_else(|| at.to_string())).collect(),
            columns: tallies(body, width),
        })
    }
}

fn names_in(comment: &Record, delimiter: Delimiter) -> Option<Vec<String>> {
    let mut names: Vec<String> = comment.cells().map(|cell| decode_text(cell).into()).collect();
    names[0] = names[0].trim_start_matches(['#', ' ']).into();
    if delimiter == Delimiter::Whitespace && names[0].is_empty() {
        names.remove(0);
    }
    // With one column, any remark would fit.
    (names.len() > 1 || !names.first()?.contains(' ')).then_some(names)
}

/// Text above a list of numbers is left out, back from the last blank line before them.
fn start_of_list(rows: &[Row]) -> usize {
    let Some(first) = rows.iter().position(Row::has_number) else { return 0 };
    let numbers = rows[first..].iter().filter(|row| row.has_number()).count();
    let words = rows[first..].iter().filter(|row| row.looks[0].is_word()).count();
    let name = rows[..first].iter().rposition(|row| row.looks[0].is_word());
    let Some(name @ 1..) = name.filter(|_| numbers > words) else { return 0 };
    let follows_a_gap = |at: usize| {
        rows[at].follows_a_blank || (at <= name && rows[at - 1].record.cell(0).is_empty())
    };
    (1..=name + 1).rfind(|&at| follows_a_gap(at)).unwrap_or(0)
}

/// Leaves out titles and notes, but nothing that could be a damaged row of data.
fn start_of_table(rows: &[Row], width: usize) -> usize {
    let first = rows.iter().position(|row| row.record.fits(width)).unwrap_or(0);
    // A spreadsheet pads its title to the table's width.
    let has_gaps = |row: &Row| row.record.cells().take(width).skip(1).any(<[u8]>::is_empty);
    let is_sparse =
        |row: &Row| row.record.cells().filter(|cell| !cell.is_empty()).count() * 2 <= width;
    let is_title = |row: &Row| {
        row.looks[0].is_word() && has_gaps(row) && (is_sparse(row) || !row.has_number())
    };
    let past_titles = (first..rows.len()).find(|&at| !is_title(&rows[at])).filter(|&at| {
        let columns = tallies(&rows[at + 1..], width);
        rows[at].record.fits(width)
            && !rows[at].has_number()
            && columns
                .iter()
                .zip(&rows[at].looks)
                .any(|(own, look)| own.is_numeric() && look.is_word())
    });
    let start = past_titles.unwrap_or(first);
    let is_named = !rows[start].has_number() || rows[start].follows_a_blank;
    let is_data = |row: &Row| row.is_all_numbers() || (row.has_number() && !is_named);
    rows[..start].iter().position(is_data).unwrap_or(start)
}

fn is_header(first: &Row, below: &[Row], width: usize) -> Result<bool> {
    if below.is_empty() {
        return Ok(!first.has_number());
    }
    let columns = tallies(below, width);
    let over_numbers = columns.iter().zip(&first.looks).filter(|(column, _)| column.is_numeric());
    let looks: Vec<Look> = over_numbers.clone().map(|(_, look)| *look).collect();
    // pandas leaves its index without a name.
    let has_corner = first.record.cell(0).is_empty();
    if looks.is_empty()
        || (has_corner && width > 1 && looks == [Look::Missing] && columns[0].is_numeric())
    {
        // In a table of text, a name is unlike the values under it.
        let recurs = |at: usize| {
            let mut fitting = below.iter().filter(|row| row.record.fits(width));
            fitting.any(|row| row.record.cell(at) == first.record.cell(at))
        };
        return Ok(!(usize::from(has_corner && width > 1)..width).all(recurs));
    }
    let words = over_numbers.clone().filter(|(column, look)| column.is_odd(**look)).count();
    let values = looks.iter().filter(|look| look.is_number() || **look == Look::Bool).count();
    if words > 0 && words >= values {
        return Ok(true);
    }
    // Years, and the names that pandas gives to columns that have none.
    let integer =
        |look: &Look| if let Look::Plain(Scalar::Signed(n)) = look { Some(*n) } else { None };
    let integers: Vec<_> = looks.iter().filter_map(integer).collect();
    let counts_up = integers.len() == values
        && values > 1
        && integers.is_sorted_by(|a, b| a.checked_add(1) == Some(*b));
    let are_years = || (1800..2200).contains(&integers[0]) && first.looks[0].is_word();
    if counts_up && (words > 0 || (has_corner && integers[0] == 0) || are_years()) {
        return Ok(true);
    }
    let is_over_floats =
        counts_up && over_numbers.clone().all(|(column, _)| column.fractions == column.numbers);
    ensure!(
        words == 0 && !(is_over_floats && integers[0] == 0),
        Data,
        "line {} could be a header or a row of data; set `header` to true or false",
        first.record.line
    );
    Ok(false)
}

/// How the cells of one column look.
#[derive(Clone, Debug, Default)]
pub(super) struct Tally {
    numbers: usize,
    fractions: usize,
    bools: usize,
    words: usize,
    decorated: usize,
    example: Option<String>,
    first_word: Option<Vec<u8>>,
    has_several_words: bool,
    /// The numbers that only a decimal point explains, and only a decimal comma.
    points: usize,
    commas: usize,
}

fn tallies(rows: &[Row], width: usize) -> Vec<Tally> {
    let mut columns = vec![Tally::default(); width];
    for row in rows.iter().filter(|row| row.record.fits(width)) {
        for ((column, look), cell) in columns.iter_mut().zip(&row.looks).zip(row.record.cells()) {
            column.add(*look, cell);
        }
    }
    columns
}

impl Tally {
    pub fn add(&mut self, look: Look, cell: &[u8]) {
        self.numbers += usize::from(look.is_number());
        match look {
            Look::Bool => self.bools += 1,
            Look::Word => {
                self.words += 1;
                self.has_several_words |=
                    self.first_word.get_or_insert_with(|| cell.into()) != cell;
            }
            Look::Decorated => {
                self.decorated += 1;
                self.example.get_or_insert_with(|| decode_text(cell).into());
            }
            Look::Marked(Mark::Point) => self.points += 1,
            Look::Marked(Mark::Comma) => self.commas += 1,
            Look::Missing | Look::Plain(_) | Look::Ambiguous(_) => {}
        }
        let is_fraction = matches!(look, Look::Marked(_) | Look::Ambiguous(_));
        self.fractions += usize::from(is_fraction);
    }

    pub fn is_empty(&self) -> bool {
        self.numbers + self.bools + self.words + self.decorated == 0
    }

    fn is_numeric(&self) -> bool {
        !self.is_empty() && self.kind() != FieldKind::Text
    }

    /// Whether a cell that looks so is no value of this column.
    fn is_odd(&self, look: Look) -> bool {
        look == Look::Word || (look == Look::Decorated && self.decorated == 0)
    }

    /// The majority decides, so that a stray word is an error and never makes codes of numbers.
    pub fn kind(&self) -> FieldKind {
        let Self { numbers, bools, words, decorated, .. } = *self;
        // One word among measurements, however common, is somebody's mark for a missing one.
        let is_placeholder = self.fractions > 0 && !self.has_several_words;
        match &self.example {
            _ if words > numbers + bools + decorated && !is_placeholder => FieldKind::Text,
            _ if bools > numbers + decorated => FieldKind::Number(DType::Bool),
            Some(example) if decorated > numbers => FieldKind::Decorated(example.clone()),
            _ => FieldKind::Number(DType::Int64),
        }
    }

    pub fn mark(&self) -> Option<Mark> {
        let mark = if self.commas > self.points { Mark::Comma } else { Mark::Point };
        (self.points + self.commas > 0 && self.is_numeric()).then_some(mark)
    }
}
