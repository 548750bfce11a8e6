//! Positions in what the user wrote, and errors that point at them.

use std::ops::Range;

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};
use croton_graph::{Error, Result};

/// A run of bytes in [`Sources`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Span {
    pub start: usize,
    pub end: usize,
}

impl Span {
    pub fn shifted(range: Range<usize>, by: usize) -> Self {
        Self {
            start: range.start + by,
            end: range.end + by,
        }
    }

    pub fn bytes(self) -> usize {
        self.end.saturating_sub(self.start)
    }

    pub fn to(self, last: Self) -> Self {
        Self {
            start: self.start,
            end: last.end,
        }
    }
}

/// A string, with the place where each of its bytes was written. Escapes make those uneven.
#[derive(Clone, Debug)]
pub(crate) struct Text {
    pub value: String,
    /// One for each byte, and one for the end.
    pub places: Vec<Span>,
}

impl Text {
    /// A text without escapes, that starts at `base`.
    pub fn plain(text: &str, base: usize) -> Self {
        let places = (base..=base + text.len()).map(|start| Span {
            start,
            end: start + 1,
        });
        Self {
            value: text.into(),
            places: places.collect(),
        }
    }

    pub fn span(&self, range: Range<usize>) -> Span {
        let first = self.places[range.start];
        if range.is_empty() {
            first
        } else {
            first.to(self.places[range.end - 1])
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Diagnostic {
    pub error: Error,
    pub span: Span,
    /// Shown beside the carets.
    pub label: Option<String>,
    /// The loops and calls that it happened in, from the inside out.
    pub notes: Vec<String>,
}

pub(crate) type Located<T> = Result<T, Diagnostic>;

/// Gives an error its place.
pub(crate) trait At {
    type Output;

    fn at(self, span: Span) -> Self::Output;
}

impl At for Error {
    type Output = Diagnostic;

    fn at(self, span: Span) -> Diagnostic {
        Diagnostic {
            error: self,
            span,
            label: None,
            notes: Vec::new(),
        }
    }
}

impl<T> At for Result<T> {
    type Output = Located<T>;

    fn at(self, span: Span) -> Located<T> {
        self.map_err(|error| error.at(span))
    }
}

struct SourceText<'a> {
    name: &'a str,
    text: &'a str,
    base: usize,
    line_starts: Vec<usize>,
}

/// The job file and its overrides, one after the other in a single range of offsets.
pub(crate) struct Sources<'a>(Vec<SourceText<'a>>);

impl<'a> Sources<'a> {
    /// The first text starts at offset 0.
    pub fn new(name: &'a str, text: &'a str) -> Self {
        let mut sources = Self(Vec::new());
        sources.add(name, text);
        sources
    }

    /// Gives the offset at which the text starts.
    pub fn add(&mut self, name: &'a str, text: &'a str) -> usize {
        let base = self
            .0
            .last()
            .map_or(0, |last| last.base + last.text.len() + 1);
        let breaks = text.match_indices('\n').map(|(offset, _)| offset + 1);
        self.0.push(SourceText {
            name,
            text,
            base,
            line_starts: [0].into_iter().chain(breaks).collect(),
        });
        base
    }

    fn find(&self, span: Span) -> (&SourceText<'a>, Range<usize>) {
        let source = &self.0[self.0.partition_point(|source| source.base <= span.start) - 1];
        let start = source.text.floor_char_boundary(span.start - source.base);
        let end = source
            .text
            .ceil_char_boundary(span.end.max(span.start) - source.base);
        (source, start..end)
    }

    /// The line, from 1.
    pub fn line(&self, span: Span) -> usize {
        let (source, range) = self.find(span);
        source
            .line_starts
            .partition_point(|&start| start <= range.start)
    }

    /// As in `job.toml:7:10`.
    pub fn place(&self, span: Span) -> String {
        let ((source, range), line) = (self.find(span), self.line(span));
        let column = source.text[source.line_starts[line - 1]..range.start]
            .chars()
            .count()
            + 1;
        format!("{}:{line}:{column}", source.name)
    }

    pub fn render(&self, diagnostic: Diagnostic) -> Error {
        let Diagnostic {
            error,
            span,
            label,
            notes,
        } = diagnostic;
        let (source, range) = self.find(span);
        let carets = AnnotationKind::Primary.span(range).label(label);
        let snippet = Snippet::source(source.text)
            .path(source.name)
            .annotation(carets);
        let report = Level::ERROR
            .no_name()
            .primary_title(&error.message)
            .element(snippet)
            .elements(notes.iter().map(|note| Level::NOTE.message(note)));
        Error::new(error.kind, Renderer::plain().render(&[report]))
    }
}
