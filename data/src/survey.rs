//! A look at a file before any job reads it.

use std::path::PathBuf;

use croton_graph::{
    DType, Result, Scalar, TensorType,
    job::{DataSource, Format, Reading},
};
use serde_json::Value;

use crate::{
    Field, FieldKind, Files,
    content::{Content, Form},
    format, paths,
    source::Source,
    table::{Cell, Table, choose_columns, decode_text},
};

pub struct Survey {
    /// All that the source names. The rest is about the first of them.
    pub paths: Vec<PathBuf>,
    pub format: Format,
    pub is_gzipped: bool,
    pub holding: Holding,
}

pub enum Holding {
    /// Describing the source tells the rest.
    Array,
    /// Each array's name, and its type or else why it has none.
    Archive(Vec<(String, Result<TensorType, String>)>),
    Table(TableSurvey),
}

pub struct TableSurvey {
    /// The options that its text was read with, given or detected.
    pub settings: Vec<(&'static str, Value)>,
    pub rows: usize,
    pub columns: Vec<ColumnSurvey>,
}

pub struct ColumnSurvey {
    /// With the dtype that it gets on its own.
    pub field: Field,
    pub missing: usize,
    /// The shortest and the longest of its lists that are not missing.
    pub lengths: Option<(usize, usize)>,
    pub first_rows: Vec<Value>,
}

impl Files {
    /// Reads all of a table, and only the headers of anything else.
    pub fn survey(&self, source: &DataSource, shown_rows: usize) -> Result<Survey> {
        let (paths, reading) = (paths::find_all(self.base_dir(), &source.file)?, &source.reading);
        let look = || {
            let file = Source::open(&paths[0])?;
            let (format, is_gzipped) = (format::of(&file, reading)?, file.is_packed());
            let holding = match Content::members(&file, format)? {
                Some(members) if members.len() != 1 && reading.key.is_none() => {
                    Holding::Archive(members.into_iter().map(type_of).collect())
                }
                _ => match open_table(file, reading)? {
                    Some(table) => Holding::Table(TableSurvey::of(&*table, reading, shown_rows)?),
                    None => Holding::Array,
                },
            };
            Result::<_>::Ok((format, is_gzipped, holding))
        };
        let (format, is_gzipped, holding) = look().map_err(|e| e.within(paths[0].display()))?;
        Ok(Survey { paths, format, is_gzipped, holding })
    }

    /// If the source is a table, its chosen columns with their positions, judged by its first rows.
    pub fn fields(&self, source: &DataSource) -> Result<Option<Vec<(usize, Field)>>> {
        let path = paths::find_all(self.base_dir(), &source.file)?.swap_remove(0);
        let look = || {
            let Some(table) = open_table(Source::open(&path)?, &source.reading)? else {
                return Result::<_>::Ok(None);
            };
            let chosen = choose_columns(table.fields(), &source.reading)?.into_iter();
            Ok(Some(chosen.map(|position| (position, table.fields()[position].clone())).collect()))
        };
        look().map_err(|cause| cause.within(path.display()))
    }
}

fn open_table(file: Source, reading: &Reading) -> Result<Option<Box<dyn Table>>> {
    match Content::open(file, reading)? {
        Content { form: Form::Table(table), source, .. } => table.open(&source, reading).map(Some),
        _ => Ok(None),
    }
}

fn type_of((name, member): (String, Result<Content>)) -> (String, Result<TensorType, String>) {
    let ty = member.map_err(|cause| cause.message).and_then(|member| match member.form {
        Form::Array(layout) => Ok(layout.ty()),
        _ => Err("a table; name it with `key`".into()),
    });
    (name, ty)
}

impl TableSurvey {
    fn of(table: &dyn Table, reading: &Reading, shown_rows: usize) -> Result<Self> {
        let chosen = choose_columns(table.fields(), reading)?;
        let blank = |&position: &usize| ColumnSurvey {
            field: table.fields()[position].clone(),
            missing: 0,
            lengths: None,
            first_rows: Vec::new(),
        };
        let mut columns: Vec<_> = chosen.iter().map(blank).collect();
        let is_readable = |column: &ColumnSurvey| !matches!(column.field.kind, FieldKind::Other(_));
        let (wanted, mut read): (Vec<_>, Vec<_>) =
            chosen.into_iter().zip(&mut columns).filter(|(_, column)| is_readable(column)).unzip();
        let rows = table.scan(&wanted, &mut |index, cells| {
            read[index].add(cells, shown_rows);
            Ok(true)
        })?;
        Ok(Self { settings: table.settings(), rows, columns })
    }
}

impl ColumnSurvey {
    fn add(&mut self, cells: &[Cell<'_>], shown_rows: usize) {
        let missing = match cells {
            [] => 1,
            _ => cells.iter().filter(|cell| cell.is_missing()).count(),
        };
        self.missing += missing;
        let is_float = |cell: &Cell<'_>| matches!(cell, Cell::Number(Scalar::Float(_)));
        if let FieldKind::Number(dtype) = &mut self.field.kind
            && dtype.kind() < croton_graph::Kind::Float
            && (missing > 0 || cells.iter().any(is_float))
        {
            *dtype = DType::Float64;
        }
        if let (true, length @ 1..) = (self.field.is_list, cells.len()) {
            let (shortest, longest) = self.lengths.unwrap_or((length, length));
            self.lengths = Some((shortest.min(length), longest.max(length)));
        }
        if self.first_rows.len() < shown_rows {
            let mut values = cells.iter().map(|cell| self.show(cell));
            let is_list = self.field.is_list && !cells.is_empty();
            let value = if is_list { values.collect() } else { values.next().unwrap_or_default() };
            self.first_rows.push(value);
        }
    }

    fn show(&self, cell: &Cell<'_>) -> Value {
        match *cell {
            Cell::Missing => Value::Null,
            Cell::Text(text) => decode_text(text).into(),
            Cell::Number(Scalar::Unsigned(value)) => match self.field.kind {
                FieldKind::Number(DType::Bool) => (value != 0).into(),
                _ => value.into(),
            },
            Cell::Number(Scalar::Signed(value)) => value.into(),
            Cell::Number(Scalar::Float(value)) => match value {
                f64::INFINITY => "Infinity".into(),
                f64::NEG_INFINITY => "-Infinity".into(),
                _ => value.into(),
            },
            Cell::Number(Scalar::Complex(re, im)) => [re, im].into(),
        }
    }
}
