//! From an f-string's text to its pieces.

use std::ops::Range;

use croton_graph::error;

use super::{
    At, Located, Syntax, SyntaxKind,
    lexer::{self, Token},
    parser::{Parser, literal},
};
use crate::{limits::MAX_STRING_BYTES, registry::Argument};

impl Parser<'_> {
    /// The f-string whose text is at `inside`.
    pub fn formatted(&self, inside: Range<usize>) -> Located<SyntaxKind> {
        let (text, mut start, mut pieces) = (self.text, inside.start, Vec::new());
        while start < inside.end {
            let rest = &text.value[start..inside.end];
            let fault = |what: &str| error!(Value, "{what}").at(text.span(start..start + 1));
            let (written, length) = match rest.as_bytes() {
                [b'{', b'{', ..] | [b'}', b'}', ..] => (&rest[..1], 2),
                [b'}', ..] => return Err(fault("a `}` in an f-string is written `}}`")),
                [b'{', ..] => {
                    let end = rest.find('}');
                    let end = end.ok_or_else(|| fault("this `{` is never closed"))?;
                    pieces.push(self.field(start + 1..start + end)?);
                    start += end + 1;
                    continue;
                }
                _ => {
                    let length = rest.find(['{', '}']).unwrap_or(rest.len());
                    (&rest[..length], length)
                }
            };
            let span = text.span(start..start + length);
            let value = Argument::Text(lexer::string(written).at(span)?.into());
            pieces.push((literal(value, span), 0));
            start += length;
        }
        Ok(SyntaxKind::Formatted(pieces))
    }

    /// What stands between an f-string's braces: a value, and the digits that it is padded to.
    fn field(&self, part: Range<usize>) -> Located<(Syntax, usize)> {
        let mut parser = Self::on_one_line(self.text, part)?;
        parser.nesting = self.nesting;
        let (value, mut digits) = (parser.whole_expression()?, 0);
        if parser.eat(":") {
            let width = match parser.peek() {
                Token::Number(format) if format.starts_with('0') => {
                    format.strip_suffix('d').unwrap_or(format).parse().ok()
                }
                _ => None,
            };
            digits = (width.filter(|&width| width <= MAX_STRING_BYTES))
                .ok_or_else(|| parser.unexpected("a width with a zero first, as in `{i:02}`"))?;
            parser.position += 1;
        }
        match parser.peek() {
            Token::End => Ok((value, digits)),
            _ => Err(parser.unexpected("`}`")),
        }
    }
}
