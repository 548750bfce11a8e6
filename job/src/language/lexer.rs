//! From text to tokens.

use std::{fmt, ops::Range};

use croton_graph::{Result, error};

use super::{At, Located, Span, Text};
use crate::Term;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Token<'a> {
    Name(&'a str),
    Number(&'a str),
    /// Without its quotes, and with its escapes as they were written.
    Quoted(&'a str),
    /// An f-string: where the text between its quotes is.
    Formatted(Range<usize>),
    Symbol(&'static str),
    /// The blanks that start a line, perhaps none. A line with no other token has none of these.
    Indent(&'a str),
    /// The end of a line, outside any brackets.
    Break,
    End,
}

/// Each comes before those that it starts with.
const SYMBOLS: &[&str] = &[
    "...", "**", "//", "==", "!=", "<=", ">=", "+", "-", "*", "/", "%", "@", "<", ">", "&", "|",
    "^", "~", "(", ")", "[", "]", ",", ":", ".", "=", ";",
];

impl fmt::Display for Token<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(text) | Self::Number(text) | Self::Symbol(text) => write!(f, "`{text}`"),
            Self::Quoted(_) | Self::Formatted(_) => f.write_str("a string"),
            Self::Indent(_) => f.write_str("another line"),
            Self::Break => f.write_str("the end of the line"),
            Self::End => f.write_str("the end of the text"),
        }
    }
}

fn is_word(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

fn prefix(text: &str, belongs: impl Fn(char) -> bool) -> usize {
    text.find(|c| !belongs(c)).unwrap_or(text.len())
}

/// Takes in any letters that follow, so that `2x` is one bad number.
fn number_length(text: &str) -> usize {
    let digits = |text| prefix(text, |c| is_word(c) || c == '.');
    let length = digits(text);
    let has_exponent = text[..length].ends_with(['e', 'E']) && radix(text) == 10;
    match has_exponent && text[length..].starts_with(['+', '-']) {
        true => length + 1 + digits(&text[length + 1..]),
        false => length,
    }
}

fn radix(number: &str) -> u32 {
    match number.get(..2) {
        Some("0x" | "0X") => 16,
        Some("0o" | "0O") => 8,
        Some("0b" | "0B") => 2,
        _ => 10,
    }
}

pub(super) fn number(text: &str) -> Result<Term> {
    let (plain, radix) = (text.replace('_', ""), radix(text));
    let digits = if radix == 10 { &plain } else { &plain[2..] };
    if !digits.is_empty() && digits.chars().all(|digit| digit.is_digit(radix)) {
        let too_large = |_| {
            error!(
                Value,
                "{text} is out of range for int64; write it as a float"
            )
        };
        return i64::from_str_radix(digits, radix)
            .map(Term::Int)
            .map_err(too_large);
    }
    plain
        .parse()
        .map(Term::Float)
        .map_err(|_| error!(Value, "`{text}` is not a number"))
}

/// Up to the closing `quote`, if there is one on this line.
fn quoted_length(text: &str, quote: char) -> Option<usize> {
    let mut chars = text
        .char_indices()
        .take_while(|(_, letter)| *letter != '\n');
    loop {
        match chars.next()? {
            (at, letter) if letter == quote => return Some(at),
            (_, '\\') => _ = chars.next(),
            _ => {}
        }
    }
}

/// The value of a [`Token::Quoted`].
pub(super) fn string(mut written: &str) -> Result<String> {
    let mut value = String::new();
    while let Some((plain, escape)) = written.split_once('\\') {
        let coded = |length| {
            let digits = escape.get(1..length).filter(|hex| !hex.starts_with('+'))?;
            Some((
                char::from_u32(u32::from_str_radix(digits, 16).ok()?)?,
                length,
            ))
        };
        let meaning = match escape.chars().next() {
            Some(letter @ ('\\' | '\'' | '"')) => Some((letter, 1)),
            Some('n') => Some(('\n', 1)),
            Some('r') => Some(('\r', 1)),
            Some('t') => Some(('\t', 1)),
            Some('x') => coded(3),
            Some('u') => coded(5),
            Some('U') => coded(9),
            _ => None,
        };
        let known = r#"\' \" \n \r \t \xHH \uHHHH and \UHHHHHHHH"#;
        let (meaning, length) = meaning.ok_or_else(|| {
            error!(
                Value,
                r"a backslash in a string is written \\; the other escapes are {known}"
            )
        })?;
        value.extend(plain.chars().chain([meaning]));
        written = &escape[length..];
    }
    Ok(value + written)
}

/// The next token, if the next thing is one, and how many bytes that takes. `rest` is at `start`.
fn scan(rest: &str, first: char, start: usize) -> Result<(Option<Token<'_>>, usize)> {
    let unclosed = || error!(Value, "this string is never closed");
    let after = &rest[first.len_utf8()..];
    let word = |length| (&rest[..length], length);
    Ok(match first {
        '\n' => (Some(Token::Break), 1),
        '#' => (None, prefix(rest, |c| c != '\n')),
        '\\' if after.starts_with('\n') => (None, 2),
        '\\' if after.starts_with("\r\n") => (None, 3),
        '"' | '\'' => {
            let length = quoted_length(after, first).ok_or_else(unclosed)?;
            (Some(Token::Quoted(&after[..length])), length + 2)
        }
        'f' if after.starts_with(['"', '\'']) => {
            let quote = char::from(after.as_bytes()[0]);
            let length = quoted_length(&after[1..], quote).ok_or_else(unclosed)?;
            let inside = start + 2..start + 2 + length;
            (Some(Token::Formatted(inside)), length + 3)
        }
        _ if first.is_whitespace() => (None, first.len_utf8()),
        _ if rest
            .strip_prefix('.')
            .unwrap_or(rest)
            .starts_with(|c: char| c.is_ascii_digit()) =>
        {
            let (text, length) = word(number_length(rest));
            (Some(Token::Number(text)), length)
        }
        _ if is_word(first) => {
            let (text, length) = word(prefix(rest, is_word));
            (Some(Token::Name(text)), length)
        }
        _ => {
            let symbol = SYMBOLS.iter().find(|symbol| rest.starts_with(**symbol));
            let symbol = symbol.ok_or_else(|| error!(Value, "{first:?} has no meaning here"))?;
            (Some(Token::Symbol(symbol)), symbol.len())
        }
    })
}

/// Of the bytes in `part`. The last token is always [`Token::End`].
pub(super) fn tokens(text: &Text, part: Range<usize>) -> Located<Vec<(Token<'_>, Span)>> {
    let (mut tokens, mut open_brackets, mut start) = (Vec::new(), Vec::new(), part.start);
    let source = &text.value[..part.end];
    // Where the line starts, until it has a token.
    let mut new_line = Some(start);
    while let Some(first) = source[start..].chars().next() {
        let (token, length) =
            scan(&source[start..], first, start).at(text.span(start..start + first.len_utf8()))?;
        let mut span = text.span(start..start + length);
        start += length;
        match token {
            Some(Token::Symbol("(" | "[")) => open_brackets.push(span),
            Some(Token::Symbol(")" | "]")) => drop(open_brackets.pop()),
            Some(Token::Break) if !open_brackets.is_empty() => continue,
            Some(Token::Break) => (span.end, new_line) = (span.start, Some(start)),
            _ => {}
        }
        if token.as_ref().is_some_and(|token| *token != Token::Break)
            && let Some(line) = new_line.take().map(|line| &source[line..])
        {
            let blanks = &line[..prefix(line, char::is_whitespace)];
            tokens.push((Token::Indent(blanks), span));
        }
        tokens.extend(token.map(|token| (token, span)));
    }
    if let Some(bracket) = open_brackets.pop() {
        return Err(error!(Value, "this bracket is never closed").at(bracket));
    }
    tokens.push((Token::End, text.span(start..start)));
    Ok(tokens)
}
