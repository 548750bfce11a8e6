//! The graph language: a part of Python, whose loops, branches and calls are unrolled as it is read.

mod calls;
mod formatted;
mod imported;
mod interpreter;
mod lexer;
mod operators;
mod parser;
mod plain;
mod scan;
mod source;
mod statements;
mod subscript;
mod syntax;
mod unroll;

pub(crate) use interpreter::{Call, Globals, Host, Imported, Interpreter};
pub(crate) use parser::parse_expression;
pub(crate) use source::{At, Diagnostic, Located, Sources, Span, Text};
pub(crate) use statements::parse_program;
pub(crate) use syntax::{Statement, Syntax, SyntaxKind};
