//! From tokens to expressions, with Python's precedence.

use std::ops::Range;

use croton_graph::error;

use super::{
    At, Diagnostic, Located, Span, Syntax, Text,
    lexer::{self, Token},
    syntax::{Logic, Loop, SyntaxKind, Target},
};
use crate::{Term, limits::MAX_EXPRESSION_DEPTH, registry::Argument};

const CONDITIONAL: u8 = 0;
const OR: u8 = 1;
const AND: u8 = 2;
const NOT: u8 = 3;
const COMPARISON: u8 = 4;
const SIGN: u8 = 10;
const POWER: u8 = 11;

/// These cannot be names. `in`, `is`, `elif` and `pass` can, since their places tell them apart.
const KEYWORDS: [&str; 11] = [
    "and", "or", "not", "if", "else", "for", "def", "return", "while", "lambda", "import",
];

/// An operator's op, and how tightly it binds.
pub(super) fn infix(symbol: &str) -> Option<(&'static str, u8)> {
    Some(match symbol {
        "==" => ("equal", COMPARISON),
        "!=" => ("not_equal", COMPARISON),
        "<" => ("less", COMPARISON),
        "<=" => ("less_equal", COMPARISON),
        ">" => ("greater", COMPARISON),
        ">=" => ("greater_equal", COMPARISON),
        "|" => ("bitwise_or", 5),
        "^" => ("bitwise_xor", 6),
        "&" => ("bitwise_and", 7),
        "+" => ("add", 8),
        "-" => ("subtract", 8),
        "*" => ("multiply", 9),
        "/" => ("divide", 9),
        "//" => ("floor_divide", 9),
        "%" => ("mod", 9),
        "@" => ("matmul", 9),
        "**" => ("power", POWER),
        _ => return None,
    })
}

/// What to write in place of a piece of Python that the language lacks.
fn instead_of(keyword: &str) -> Option<&'static str> {
    Some(match keyword {
        "while" => "write `for i in range(n):`",
        "lambda" => "write a `def`",
        "import" => "every op is there already",
        _ => return None,
    })
}

pub(crate) fn parse_expression(text: &Text) -> Located<Syntax> {
    let mut parser = Parser::on_one_line(text, 0..text.value.len())?;
    let expression = parser.one_or_tuple(Parser::whole_expression)?;
    match parser.peek() {
        Token::End => Ok(expression),
        _ => Err(parser.unexpected("the end of the expression")),
    }
}

pub(super) struct Parser<'a> {
    pub text: &'a Text,
    tokens: Vec<(Token<'a>, Span)>,
    pub position: usize,
    pub nesting: usize,
}

pub(super) fn literal(value: impl Into<Argument>, span: Span) -> Syntax {
    Syntax::new(SyntaxKind::Literal(value.into()), span)
}

fn too_deep(span: Span) -> Diagnostic {
    let remedy = "give a part of it a name";
    error!(
        Limit,
        "an expression may be {MAX_EXPRESSION_DEPTH} levels deep; {remedy}"
    )
    .at(span)
}

impl<'a> Parser<'a> {
    pub fn new(text: &'a Text, part: Range<usize>) -> Located<Self> {
        Ok(Self {
            text,
            tokens: lexer::tokens(text, part)?,
            position: 0,
            nesting: 0,
        })
    }

    pub fn on_one_line(text: &'a Text, part: Range<usize>) -> Located<Self> {
        let mut parser = Self::new(text, part)?;
        let is_layout = |token: &Token<'_>| matches!(token, Token::Break | Token::Indent(_));
        parser.tokens.retain(|(token, _)| !is_layout(token));
        Ok(parser)
    }

    /// The token that is `distance` after the next one.
    pub fn ahead(&self, distance: usize) -> Token<'a> {
        let found = self.tokens.get(self.position + distance);
        found.map_or(Token::End, |(token, _)| token.clone())
    }

    pub fn eat_word(&mut self, word: &str) -> bool {
        let found = self.peek() == Token::Name(word);
        self.position += usize::from(found);
        found
    }

    /// From `start` to the last token read.
    pub fn since(&self, start: Span) -> Span {
        start.to(self.tokens[self.position - 1].1)
    }

    pub fn peek(&self) -> Token<'a> {
        self.tokens[self.position].0.clone()
    }

    pub fn span(&self) -> Span {
        self.tokens[self.position].1
    }

    pub fn sees(&self, symbol: &'static str) -> bool {
        self.peek() == Token::Symbol(symbol)
    }

    pub fn eat(&mut self, symbol: &'static str) -> bool {
        let found = self.sees(symbol);
        self.position += usize::from(found);
        found
    }

    pub fn expect(&mut self, symbol: &'static str, wanted: &str) -> Located<()> {
        if self.eat(symbol) {
            Ok(())
        } else {
            Err(self.unexpected(wanted))
        }
    }

    pub fn unexpected(&self, wanted: &str) -> Diagnostic {
        let found = self.peek();
        let remedy = if let Token::Name(word) = found {
            instead_of(word)
        } else {
            None
        };
        let error = match remedy {
            Some(remedy) => error!(Value, "the graph language has no {found}; {remedy}"),
            None => error!(Value, "expected {wanted}, but found {found}"),
        };
        error.at(self.span())
    }

    /// A node that runs from `start` to the last token read.
    pub fn node(&self, kind: SyntaxKind, start: Span) -> Located<Syntax> {
        let node = Syntax::new(kind, self.since(start));
        if node.depth > MAX_EXPRESSION_DEPTH {
            Err(too_deep(self.tokens[self.position - 1].1))
        } else {
            Ok(node)
        }
    }

    pub fn name(&mut self, wanted: &str) -> Located<String> {
        match self.peek() {
            Token::Name(name) if !KEYWORDS.contains(&name) && constant(name).is_none() => {
                self.position += 1;
                Ok(name.into())
            }
            _ => Err(self.unexpected(wanted)),
        }
    }

    pub fn target(&mut self) -> Located<Target> {
        self.descend()?;
        let (mut targets, mut unpacks) = (Vec::new(), false);
        loop {
            targets.push(if self.eat("(") {
                let inner = self.target()?;
                self.close(")").map(|()| inner)?
            } else if self.eat("[") {
                let inner = self.target()?;
                self.close("]")?;
                match inner {
                    Target::Name(_) => Target::Unpack(vec![inner]),
                    several => several,
                }
            } else {
                Target::Name(self.name("a name to assign to")?)
            });
            let goes_on = self.eat(",");
            unpacks |= goes_on;
            if !goes_on || self.is_after_items() {
                break;
            }
        }
        self.nesting -= 1;
        Ok(match unpacks {
            true => Target::Unpack(targets),
            false => targets.remove(0),
        })
    }

    /// What follows the `for` at `start`.
    pub fn loop_header(
        &mut self,
        start: Span,
        items: fn(&mut Self) -> Located<Syntax>,
    ) -> Located<Loop> {
        let target = self.target()?;
        if !self.eat_word("in") {
            return Err(self.unexpected("`in`, as in `for i in range(3)`"));
        }
        let (items, span) = (items(self)?, self.since(start));
        Ok(Loop {
            target,
            items,
            span,
        })
    }

    fn descend(&mut self) -> Located<()> {
        self.nesting += 1;
        match self.nesting > MAX_EXPRESSION_DEPTH {
            true => Err(too_deep(self.span())),
            false => Ok(()),
        }
    }

    pub fn is_after_items(&self) -> bool {
        matches!(
            self.peek(),
            Token::Break | Token::End | Token::Symbol(";" | "=" | ")" | "]")
        )
    }

    fn close(&mut self, bracket: &'static str) -> Located<()> {
        self.expect(bracket, &format!("`,` or `{bracket}`"))
    }

    /// As in Python, it is the comma that makes a tuple, and not the brackets.
    pub fn one_or_tuple(&mut self, item: fn(&mut Self) -> Located<Syntax>) -> Located<Syntax> {
        let (start, first) = (self.span(), item(self)?);
        if !self.sees(",") {
            return Ok(first);
        }
        let mut items = vec![first];
        while self.eat(",") && !self.is_after_items() {
            items.push(item(self)?);
        }
        self.node(SyntaxKind::Tuple(items), start)
    }

    pub fn whole_expression(&mut self) -> Located<Syntax> {
        self.expression(CONDITIONAL)
    }

    /// Reads operators that bind at least as tightly as `loosest`. All recursion passes here.
    fn expression(&mut self, loosest: u8) -> Located<Syntax> {
        self.descend()?;
        let start = self.span();
        let mut left = match loosest <= NOT && self.eat_word("not") {
            true => self.negation(start)?,
            false => self.signed()?,
        };
        let mut compared = false;
        while let Some(tightness) = self.tightness().filter(|&next| next >= loosest) {
            if tightness == COMPARISON && std::mem::replace(&mut compared, true) {
                let remedy = "bracket each one, as in `(a < b) & (b < c)`";
                return Err(
                    error!(Value, "comparisons cannot be chained; {remedy}").at(self.span())
                );
            }
            left = self.infixed(left, tightness, start)?;
        }
        self.nesting -= 1;
        Ok(left)
    }

    fn negation(&mut self, start: Span) -> Located<Syntax> {
        let operand = self.expression(NOT)?;
        self.node(SyntaxKind::Logic(Logic::Not, vec![operand]), start)
    }

    /// That of the next token, if it is an operator that stands between operands.
    fn tightness(&self) -> Option<u8> {
        match self.peek() {
            Token::Symbol(symbol) => infix(symbol).map(|(_, tightness)| tightness),
            Token::Name("if") => Some(CONDITIONAL),
            Token::Name("or") => Some(OR),
            Token::Name("and") => Some(AND),
            Token::Name("is" | "in") => Some(COMPARISON),
            Token::Name("not") if self.ahead(1) == Token::Name("in") => Some(COMPARISON),
            _ => None,
        }
    }

    /// Reads an operator and what is on its right.
    fn infixed(&mut self, left: Syntax, tightness: u8, start: Span) -> Located<Syntax> {
        let operator = self.peek();
        self.position += 1;
        let is_negated = match operator {
            Token::Name("is") => self.eat_word("not"),
            Token::Name("not") => self.eat_word("in"),
            _ => false,
        };
        let right = self.expression(match tightness {
            POWER => SIGN,
            _ => tightness + 1,
        })?;
        let kind = match operator {
            Token::Symbol(symbol) if let Some((op, _)) = infix(symbol) => {
                SyntaxKind::Operator(op, vec![left, right])
            }
            Token::Name("if") => {
                if !self.eat_word("else") {
                    return Err(self.unexpected("`else`, as in `a if condition else b`"));
                }
                SyntaxKind::Conditional(Box::new([left, right, self.whole_expression()?]))
            }
            Token::Name("or") => SyntaxKind::Logic(Logic::Or, vec![left, right]),
            Token::Name("and") => SyntaxKind::Logic(Logic::And, vec![left, right]),
            Token::Name("is") => SyntaxKind::Logic(Logic::Is, vec![left, right]),
            _ => SyntaxKind::Logic(Logic::In, vec![left, right]),
        };
        let node = self.node(kind, start)?;
        match is_negated {
            true => self.node(SyntaxKind::Logic(Logic::Not, vec![node]), start),
            false => Ok(node),
        }
    }

    fn signed(&mut self) -> Located<Syntax> {
        let start = self.span();
        let op = match self.peek() {
            Token::Symbol("-") => Some("negative"),
            Token::Symbol("~") => Some("invert"),
            Token::Symbol("+") => None,
            _ => return self.suffixed(),
        };
        self.position += 1;
        let operand = self.expression(SIGN)?;
        match op {
            Some(op) => self.node(SyntaxKind::Operator(op, vec![operand]), start),
            None => Ok(operand),
        }
    }

    fn suffixed(&mut self) -> Located<Syntax> {
        let start = self.span();
        let mut base = self.atom()?;
        loop {
            let kind = if self.eat("[") {
                if self.sees("]") {
                    return Err(self.unexpected("an index"));
                }
                let subscript = self.one_or_tuple(Self::subscript)?;
                self.close("]")?;
                SyntaxKind::Index(Box::new([base, subscript]))
            } else if self.eat(".") {
                let op_span = self.span();
                let name = self.name("a name after the dot")?;
                match self.eat("(") {
                    true => self.call(name, op_span, Some(base))?,
                    false => SyntaxKind::Attribute(Box::new(base), name),
                }
            } else {
                return Ok(base);
            };
            base = self.node(kind, start)?;
        }
    }

    fn atom(&mut self) -> Located<Syntax> {
        let start = self.span();
        let value = match self.peek() {
            Token::Number(text) => Some(lexer::number(text).at(start)?.into()),
            Token::Quoted(text) => Some(Argument::Text(lexer::string(text).at(start)?.into())),
            Token::Name(name) => constant(name),
            _ => None,
        };
        let kind = if let Some(value) = value {
            self.position += 1;
            SyntaxKind::Literal(value)
        } else if let Token::Formatted(inside) = self.peek() {
            self.position += 1;
            self.formatted(inside)?
        } else if self.eat("[") {
            self.list()?
        } else if self.eat("(") {
            if !self.eat(")") {
                let inner = self.one_or_tuple(Self::whole_expression)?;
                return self.close(")").map(|()| inner);
            }
            SyntaxKind::Tuple(Vec::new())
        } else {
            let name = self.name("an expression")?;
            if self.eat("(") {
                self.call(name, start, None)?
            } else {
                SyntaxKind::Name(name)
            }
        };
        self.node(kind, start)
    }

    /// What follows a `[` that is no index.
    fn list(&mut self) -> Located<SyntaxKind> {
        if self.eat("]") {
            return Ok(SyntaxKind::List(Vec::new()));
        }
        let (first, start) = (self.whole_expression()?, self.span());
        if self.eat_word("for") {
            return self.comprehension(first, start);
        }
        if !self.sees("]") {
            self.expect(",", "`,` or `]`")?;
        }
        let mut items = self.items("]", Self::whole_expression)?;
        items.insert(0, first);
        Ok(SyntaxKind::List(items))
    }

    fn comprehension(&mut self, item: Syntax, start: Span) -> Located<SyntaxKind> {
        let header = Box::new(self.loop_header(start, |parser| parser.expression(OR))?);
        let condition = match self.eat_word("if") {
            true => self.expression(OR)?,
            false => literal(Term::Bool(true), start),
        };
        self.expect("]", "`]`")?;
        Ok(SyntaxKind::Comprehension {
            header,
            item_and_condition: Box::new([item, condition]),
        })
    }

    /// Reads items between commas, and the closing bracket.
    pub fn items<T>(
        &mut self,
        close: &'static str,
        mut item: impl FnMut(&mut Self) -> Located<T>,
    ) -> Located<Vec<T>> {
        let mut items = Vec::new();
        while !self.eat(close) {
            items.push(item(self)?);
            if !self.sees(close) {
                self.expect(",", &format!("`,` or `{close}`"))?;
            }
        }
        Ok(items)
    }

    fn call(&mut self, op: String, op_span: Span, receiver: Option<Syntax>) -> Located<SyntaxKind> {
        let mut named = false;
        let given = self.items(")", |parser| {
            if parser.ahead(1) == Token::Symbol("=") {
                let keyword = parser.name("a parameter's name")?;
                (named, parser.position) = (true, parser.position + 1);
                return Ok((Some(keyword), parser.whole_expression()?));
            }
            if named {
                return Err(parser.unexpected("`name=`, since an earlier argument has one"));
            }
            Ok((None, parser.whole_expression()?))
        })?;
        let is_method = receiver.is_some();
        let arguments = receiver
            .map(|receiver| (None, receiver))
            .into_iter()
            .chain(given)
            .collect();
        Ok(SyntaxKind::Call {
            op,
            op_span,
            is_method,
            arguments,
        })
    }

    fn subscript(&mut self) -> Located<Syntax> {
        let start = self.span();
        if self.eat("...") {
            return self.node(SyntaxKind::Ellipsis, start);
        }
        let none = || literal(Argument::None, start);
        let first = if self.sees(":") {
            none()
        } else {
            self.whole_expression()?
        };
        if !self.sees(":") {
            return Ok(first);
        }
        let mut parts = Box::new([first, none(), none()]);
        for part in &mut parts[1..] {
            if self.eat(":") && ![":", ",", "]"].iter().any(|symbol| self.sees(symbol)) {
                *part = self.whole_expression()?;
            }
        }
        self.node(SyntaxKind::Slice(parts), start)
    }
}

fn constant(name: &str) -> Option<Argument> {
    match name {
        "None" => Some(Argument::None),
        "True" | "False" => Some(Term::Bool(name == "True").into()),
        _ => None,
    }
}
