//! The layout of each file of a table that is saved as text. The first file shows how to read the
//! others, which may be too short to judge alone, and may or may not repeat its header.

use std::{
    collections::{HashSet, VecDeque},
    path::Path,
};

use croton_graph::{Result, error};
use croton_job::TextOptions;

use super::{
    file::TextFile,
    header,
    layout::{Bounds, DetectedLayout, column_names},
    marks::Marks,
    records::{Record, is_total},
    sample::{MOST_ROWS, Row, Sample},
    tally::{Tally, look_further, tallies},
};
use crate::{
    disk::DataFile,
    table::{
        Field, FieldKind,
        plan::{Delimiter, TextLayout},
    },
};

/// What the first rows of one file show.
pub(crate) struct TextPart {
    file: TextFile,
    /// Without its decimal marks, and with the footer that the user gave.
    pub layout: TextLayout,
    pub fields: Vec<Field>,
    pub tallies: Vec<Tally>,
    pub has_names: bool,
    /// Whether it goes on under an earlier file's header.
    is_continuation: bool,
    is_sampled_whole: bool,
}

/// What later files are compared with.
pub(crate) struct FirstPart {
    /// Its rows start below the header.
    sample: Sample,
    header: Option<Row>,
    names: Option<Vec<String>>,
    width: usize,
    /// For each column, judged with the help of the next files.
    is_numeric: Vec<bool>,
    has_title: bool,
}

impl FirstPart {
    /// Looks at the `next` files only while it has seen too few rows.
    pub fn open(
        source: &DataFile,
        options: &TextOptions,
        next: &mut dyn Iterator<Item = DataFile>,
    ) -> Result<(Self, TextPart)> {
        let file = TextFile::open(source, options)?;
        let mut next = next
            .filter_map(|source| TextFile::open(&source, options).ok())
            .peekable();
        let mut sample = Sample::detect(&file, options)?;
        // One line says little about its delimiter.
        if sample.rows.len() < 2
            && let Some(Ok(other)) = next.peek().map(|other| Sample::detect(other, options))
            && sample.delimiter == Delimiter::None
        {
            sample = Sample::read(&file, other.delimiter, options)?;
        }
        let mut bounds = Bounds::of(&sample, options)?;
        let rows_of_this_file = sample.rows.len();
        while sample.is_whole
            && sample.has_room()
            && let Some(other) = next.next()
        {
            let Ok(mut other) = Sample::read(&other, sample.delimiter, options) else {
                continue;
            };
            let Ok(Bounds { start, width }) = Bounds::of(&other, options) else {
                continue;
            };
            let (ours, theirs) = (&sample.rows[bounds.start].record, &other.rows[start].record);
            let is_same = ours.cells().eq(theirs.cells());
            if is_same || names_of(ours) != names_of(theirs) {
                // A column that is empty all through a file looks like a delimiter left over.
                if theirs.len() == ours.len() && width <= ours.len() {
                    bounds.width = bounds.width.max(width);
                }
                sample.rows.extend(
                    other
                        .rows
                        .drain(start + usize::from(is_same)..)
                        .take(MOST_ROWS),
                );
            }
        }
        let layout = header::find(&sample, bounds, options)?;
        let pooled = tallies(&sample.rows[layout.body..], layout.width);
        let is_numeric =
            |tally: &Tally| !tally.is_empty() && tally.kind_with_ids() != FieldKind::Text;
        sample.rows.truncate(rows_of_this_file);
        let part = TextPart::new(file, &sample, &layout, options);
        let mut above = Vec::from_iter(sample.rows.drain(..layout.body));
        let first = Self {
            sample,
            header: above.pop_if(|row| Some(row.record.line) == layout.header_line),
            names: layout.names,
            width: layout.width,
            is_numeric: pooled.iter().map(is_numeric).collect(),
            has_title: !above.is_empty(),
        };
        Ok((first, part))
    }

    pub fn open_next(&self, source: &DataFile, options: &TextOptions) -> Result<TextPart> {
        let file = TextFile::open(source, options)?;
        let mut found = self.read_next(&file, options);
        // Under one header, the title may be in the first file alone, and the footer in the last.
        if self.header.is_some()
            && !matches!(
                found,
                Ok((
                    _,
                    DetectedLayout {
                        header_line: Some(_),
                        ..
                    }
                ))
            )
        {
            let untitled = TextOptions {
                skip: None,
                ..options.clone()
            };
            if options.skip.is_some() {
                found = self.read_next(&file, &untitled);
            }
            if options.footer.is_some() && found.is_err() {
                found = self.read_next(
                    &file,
                    &TextOptions {
                        footer: None,
                        ..untitled
                    },
                );
            }
        }
        let (sample, layout) = found?;
        let is_continuation = self.header.is_some() && layout.header_line.is_none();
        Ok(TextPart {
            is_continuation,
            ..TextPart::new(file, &sample, &layout, options)
        })
    }

    fn read_next(
        &self,
        file: &TextFile,
        options: &TextOptions,
    ) -> Result<(Sample, DetectedLayout)> {
        let like_ours = Sample::read(file, self.sample.delimiter, options)
            .ok()
            .filter(|sample| {
                let is_declared = |row: &Row| row.record.cell(0).starts_with(b"sep=");
                let fits = |row: &Row| self.width > 1 && row.record.fits(self.width);
                sample.rows.first().is_some_and(|first| {
                    self.is_repeated_by(first)
                        || (!is_declared(first) && sample.rows.iter().all(fits))
                })
            });
        let sample = like_ours.map_or_else(|| Sample::detect(file, options), Ok)?;
        self.layout_of(&sample, options)
            .map(|layout| (sample, layout))
    }

    fn layout_of(&self, sample: &Sample, options: &TextOptions) -> Result<DetectedLayout> {
        let (rows, detected) = (&sample.rows, Bounds::of(sample, options)?);
        if let Some(header) = &self.header
            && let Some(start) = rows[..=detected.start]
                .iter()
                .position(|row| self.is_repeated_by(row))
        {
            let length = rows[start].record.len();
            let width = if length == header.record.len() {
                self.width
            } else {
                detected.width
            };
            if rows[start].record.fits(width) || length + 1 == width {
                return Ok(DetectedLayout::under_header(
                    sample,
                    Bounds { start, width },
                ));
            }
        }
        let first = &rows[detected.start];
        if detected.width > self.width || !first.record.fits(self.width) {
            return header::find(sample, detected, options);
        }
        let bounds = Bounds {
            width: self.width,
            ..detected
        };
        if self.is_other_header(first, &rows[detected.start + 1..], options) {
            return Ok(DetectedLayout::under_header(sample, bounds));
        }
        // A row with gaps can look like a title.
        let is_at_top =
            (self.header.is_some() || !self.has_title) && rows[0].record.fits(self.width);
        let bounds = Bounds {
            start: if is_at_top { 0 } else { detected.start },
            ..bounds
        };
        let commented =
            DetectedLayout::under_comment(sample, bounds).filter(|_| self.names.is_some());
        Ok(commented.unwrap_or_else(|| DetectedLayout::bare(bounds, self.names.clone())))
    }

    /// Words may come in another order. Numbers that do are a row of data.
    fn is_repeated_by(&self, row: &Row) -> bool {
        self.header
            .as_ref()
            .is_some_and(|header| match header.is_all_numbers() {
                true => header.record.cells().eq(row.record.cells()),
                false => names_of(&header.record) == names_of(&row.record),
            })
    }

    /// Whether a row as wide as our header, but with other names, is a header too.
    fn is_other_header(&self, row: &Row, below: &[Row], options: &TextOptions) -> bool {
        let Some(header) = &self.header else {
            return false;
        };
        let over_numbers = |row: &Row| {
            let looks = row
                .looks
                .iter()
                .zip(&self.is_numeric)
                .filter(|(_, is)| **is);
            let present = looks
                .map(|(look, _)| *look)
                .filter(|look| !look.is_missing());
            let words = present.clone().filter(|look| look.is_word()).count();
            (words, present.count() - words)
        };
        let ((words, values), (our_words, _)) = (over_numbers(row), over_numbers(header));
        if our_words > 0 && values > words {
            return false;
        }
        let names = names_of(&header.record);
        let shares_a_name = row
            .record
            .cells()
            .zip(&row.looks)
            .any(|(cell, look)| look.is_word() && names.contains(&cell.to_ascii_lowercase()));
        if options.header.is_some() || shares_a_name || (words > 0 && words >= values) {
            return true;
        }
        let recurs = |other: &Row| {
            other
                .record
                .cells()
                .zip(row.record.cells())
                .any(|(a, b)| a == b)
        };
        !self.is_numeric.contains(&true) && !self.sample.rows.iter().chain(below).any(recurs)
    }
}

fn names_of(record: &Record) -> HashSet<Vec<u8>> {
    record
        .cells()
        .filter(|cell| !cell.is_empty())
        .map(<[u8]>::to_ascii_lowercase)
        .collect()
}

impl TextPart {
    fn new(
        file: TextFile,
        sample: &Sample,
        layout: &DetectedLayout,
        options: &TextOptions,
    ) -> Self {
        let tallies = tallies(&sample.rows[layout.body..], layout.width);
        // A header leaves the index unnamed.
        let indexes = layout
            .names
            .iter()
            .flatten()
            .take_while(|name| name.is_empty())
            .count();
        let field = |(at, (name, tally)): (usize, (String, &Tally))| Field {
            is_index: at < indexes && indexes < layout.width,
            is_unnamed: at >= indexes
                && layout
                    .names
                    .as_ref()
                    .and_then(|names| names.get(at))
                    .is_some_and(String::is_empty),
            ..Field::new(name, tally.kind())
        };
        Self {
            file,
            fields: column_names(layout.names.as_deref(), layout.width)
                .zip(&tallies)
                .enumerate()
                .map(field)
                .collect(),
            layout: layout.stored(sample, options),
            tallies,
            has_names: layout.names.is_some(),
            is_continuation: false,
            is_sampled_whole: sample.is_whole,
        }
    }

    /// Judges each of these columns by its first value, however far down, if the sample had none.
    pub fn look_further(&mut self, positions: Vec<usize>) -> Result<()> {
        match self.is_sampled_whole {
            true => Ok(()),
            false => look_further(&self.file, &self.layout, positions, &mut self.tallies),
        }
    }

    pub fn marks(&self, positions: impl Iterator<Item = Option<usize>>) -> Marks {
        Marks::of(&self.tallies, positions)
    }

    /// Reads the file to its end, if it may have a footer.
    pub fn ending(&self) -> Result<Ending> {
        let (mut tail, width) = (VecDeque::new(), self.layout.width);
        if let Some(footer @ 1..) = self.layout.footer {
            let (mut records, mut record) = (self.file.records(&self.layout)?, Record::default());
            while records.read(&mut record)? {
                if !record.is_blank() {
                    let spare = if tail.len() == footer {
                        tail.pop_front()
                    } else {
                        None
                    };
                    tail.push_back(std::mem::replace(&mut record, spare.unwrap_or_default()));
                }
            }
        }
        let is_note = |record: &Record| {
            let mut cells = record.cells().zip(&self.tallies);
            !record.fits(width)
                || (width > 2 && record.filled_len() == 1)
                || is_total(record.label())
                || cells.any(|(cell, column)| column.is_numeric() && !column.takes(cell))
        };
        Ok(Ending {
            has_note: tail.iter().any(is_note),
            is_continuation: self.is_continuation,
        })
    }
}

/// What decides whether `footer` applies to a file.
#[derive(Clone, Copy, Default)]
pub(crate) struct Ending {
    /// Whether its last rows cannot be data.
    has_note: bool,
    is_continuation: bool,
}

/// Whether each file has the footer. It is each file's own, unless the files show that it is the
/// table's: the next goes on under the same header, or only the last ends in a note.
pub(crate) fn have_footers(endings: &[(&Path, Ending)]) -> Result<Vec<bool>> {
    let noted = endings.iter().position(|(_, ending)| ending.has_note);
    let has_footer = |(nth, (path, ending)): (usize, &(&Path, Ending))| {
        let goes_on = endings
            .get(nth + 1)
            .is_some_and(|(_, next)| next.is_continuation);
        match noted {
            _ if ending.has_note => Ok(true),
            None => Ok(!goes_on),
            Some(noted) if goes_on || noted + 1 == endings.len() => Ok(false),
            Some(noted) => Err(error!(
                Data,
                "{} ends in a footer, but {} seems to end in data; give all the files a footer, or \
                 only the last",
                endings[noted].0.display(),
                path.display()
            )),
        }
    };
    endings.iter().enumerate().map(has_footer).collect()
}
