//! From tokens to statements, and the blocks that indentation makes of them.

use std::sync::Arc;

use croton_graph::error;

use super::{
    At, Diagnostic, Located, Span, Statement, Syntax, SyntaxKind, Text,
    lexer::Token,
    parser::{Parser, infix, literal},
    syntax::{Function, StatementKind, Target},
};
use crate::{
    Term,
    limits::{MAX_BLOCK_DEPTH, MAX_PARAMETERS},
    registry::Argument,
};

/// Where a statement stands.
#[derive(Clone, Copy, Default)]
struct Nest {
    blocks: usize,
    is_in_function: bool,
}

pub(crate) fn parse_program(text: &Text) -> Located<Vec<Statement>> {
    let (mut parser, mut statements) = (Parser::new(text, 0..text.value.len())?, Vec::new());
    // Outside blocks, any indentation will do.
    while let Some(indent) = parser.next_line() {
        parser.line(indent, Nest::default(), &mut statements)?;
    }
    Ok(statements)
}

fn refusal(message: &str, span: Span) -> Diagnostic {
    error!(Value, "{message}").at(span)
}

impl<'a> Parser<'a> {
    /// Goes to the next line that is not empty, and gives its indentation.
    fn next_line(&mut self) -> Option<&'a str> {
        while self.peek() == Token::Break {
            self.position += 1;
        }
        match self.peek() {
            Token::Indent(indent) => Some(indent),
            _ => None,
        }
    }

    /// The next line's indentation, unless that ends the block under a line at `outer`.
    fn next_line_under(&mut self, outer: &str) -> Option<&'a str> {
        self.next_line().filter(|indent| !outer.starts_with(indent))
    }

    /// Reads a line, from its indentation on, with the blocks under it.
    fn line(&mut self, indent: &str, nest: Nest, into: &mut Vec<Statement>) -> Located<()> {
        self.position += 1;
        let start = self.span();
        let (kind, span) = if self.eat_word("for") {
            let header =
                self.loop_header(start, |parser| parser.one_or_tuple(Self::whole_expression))?;
            let (span, body) = (header.span, self.block(indent, nest)?);
            (StatementKind::For(header, body), span)
        } else if self.eat_word("if") {
            (StatementKind::If(self.branches(indent, nest)?), start)
        } else if self.eat_word("def") {
            let function = self.function(indent, nest, start)?;
            let span = function.span;
            (StatementKind::Def(Arc::new(function)), span)
        } else {
            return self.simple_statements(nest, into);
        };
        into.push(Statement { kind, span });
        Ok(())
    }

    /// Reads a colon, and then the rest of the line or the lines that are indented beyond `outer`.
    fn block(&mut self, outer: &str, nest: Nest) -> Located<Vec<Statement>> {
        let (colon, mut statements) = (self.span(), Vec::new());
        self.expect(":", "`:`")?;
        let blocks = nest.blocks + 1;
        if blocks > MAX_BLOCK_DEPTH {
            let error = error!(Limit, "blocks may be nested {MAX_BLOCK_DEPTH} deep");
            return Err(error.at(colon));
        }
        let nest = Nest { blocks, ..nest };
        let level = if matches!(self.peek(), Token::Break | Token::End) {
            let missing = || refusal("expected indented lines after this colon", colon);
            Some(self.next_line_under(outer).ok_or_else(missing)?)
        } else {
            self.simple_statements(nest, &mut statements)?;
            None
        };
        while let Some(indent) = self.next_line_under(outer) {
            if Some(indent) != level || !indent.starts_with(outer) {
                let message = "this line's indentation matches no block; give all the lines of a \
                               block the same spaces or tabs";
                return Err(refusal(message, self.span()));
            }
            self.line(indent, nest, &mut statements)?;
        }
        Ok(statements)
    }

    fn branches(&mut self, indent: &str, nest: Nest) -> Located<Vec<(Syntax, Vec<Statement>)>> {
        let mut branches = vec![(self.whole_expression()?, self.block(indent, nest)?)];
        while self.next_line() == Some(indent) {
            match self.ahead(1) {
                Token::Name("elif") => {
                    self.position += 2;
                    branches.push((self.whole_expression()?, self.block(indent, nest)?));
                }
                Token::Name("else") => {
                    let always = literal(Term::Bool(true), self.span());
                    self.position += 2;
                    branches.push((always, self.block(indent, nest)?));
                    break;
                }
                _ => break,
            }
        }
        Ok(branches)
    }

    fn function(&mut self, indent: &str, nest: Nest, start: Span) -> Located<Function> {
        if nest.is_in_function {
            let message = "a function cannot be defined in another; move this one out";
            return Err(refusal(message, start));
        }
        let name = self.name("the function's name")?;
        self.expect("(", "`(`")?;
        let mut names = Vec::new();
        let parameters = self.items(")", |parser| {
            let (span, name) = (parser.span(), parser.name("a parameter's name")?);
            if names.contains(&name) {
                return Err(error!(Value, "there is already a parameter `{name}`").at(span));
            }
            names.push(name.clone());
            if names.len() > MAX_PARAMETERS {
                let error = error!(Limit, "a function may have {MAX_PARAMETERS} parameters");
                return Err(error.at(span));
            }
            let default = parser.eat("=").then(|| parser.whole_expression());
            Ok((name, default.transpose()?))
        })?;
        let span = self.since(start);
        let inside = Nest {
            is_in_function: true,
            ..nest
        };
        Ok(Function {
            name,
            parameters,
            body: self.block(indent, inside)?,
            span,
        })
    }

    /// Reads to the end of the line.
    fn simple_statements(&mut self, nest: Nest, into: &mut Vec<Statement>) -> Located<()> {
        let ends =
            |token: Token<'_>| matches!(token, Token::Break | Token::End | Token::Symbol(";"));
        loop {
            let start = self.span();
            let kind = match self.peek() {
                Token::Break | Token::End => return Ok(()),
                word if word == Token::Symbol(";")
                    || word == Token::Name("pass") && ends(self.ahead(1)) =>
                {
                    self.position += 1;
                    continue;
                }
                word @ Token::Name("break" | "continue") if ends(self.ahead(1)) => {
                    let remedy = "put the rest of the loop under an `if`";
                    let error = error!(Value, "the graph language has no {word}; {remedy}");
                    return Err(error.at(start));
                }
                Token::Name("return") if !nest.is_in_function => {
                    return Err(refusal("`return` belongs in a function", start));
                }
                Token::Name("return") => {
                    self.position += 1;
                    StatementKind::Return(match ends(self.peek()) {
                        true => literal(Argument::None, start),
                        false => self.one_or_tuple(Self::whole_expression)?,
                    })
                }
                _ => self.assignment(start)?,
            };
            if !ends(self.peek()) {
                return Err(self.unexpected("an operator or the end of the line"));
            }
            let span = self.since(start);
            into.push(Statement { kind, span });
        }
    }

    fn assignment(&mut self, start: Span) -> Located<StatementKind> {
        let target = self.target()?;
        if let (Target::Name(name), Token::Symbol(symbol)) = (&target, self.peek()) {
            if symbol == "." && self.ahead(1) == Token::Name("append") {
                let error = error!(Value, "a list never changes; write `{name} += [item]`");
                return Err(error.at(start));
            }
            // `h += x` is `h = h + x`.
            if let (Some((op, _)), Token::Symbol("=")) = (infix(symbol), self.ahead(1)) {
                self.position += 2;
                let old = Syntax::new(SyntaxKind::Name(name.clone()), start);
                let operands = vec![old, self.one_or_tuple(Self::whole_expression)?];
                let value = self.node(SyntaxKind::Operator(op, operands), start)?;
                return Ok(StatementKind::Assign(target, value));
            }
        }
        self.expect("=", "`=`, as in `name = expression`")?;
        let value = self.one_or_tuple(Self::whole_expression)?;
        Ok(StatementKind::Assign(target, value))
    }
}
