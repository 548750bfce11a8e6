//! The syntax tree. The parser bounds its depth, so it can be walked by recursion.

use std::sync::Arc;

use super::Span;
use crate::registry::Argument;

#[derive(Debug)]
pub(crate) struct Statement {
    pub kind: StatementKind,
    /// Without the blocks under it.
    pub span: Span,
}

#[derive(Debug)]
pub(crate) enum StatementKind {
    Assign(Target, Syntax),
    For(Loop, Vec<Statement>),
    /// Each condition with its block. That of `else` is `True`.
    If(Vec<(Syntax, Vec<Statement>)>),
    Def(Arc<Function>),
    Return(Syntax),
}

/// What stands left of `=` or `in`.
#[derive(Debug)]
pub(crate) enum Target {
    Name(String),
    Unpack(Vec<Target>),
}

/// `for target in items`, of a statement or a comprehension.
#[derive(Debug)]
pub(crate) struct Loop {
    pub target: Target,
    pub items: Syntax,
    pub span: Span,
}

#[derive(Debug)]
pub(crate) struct Function {
    pub name: String,
    /// Each with its default, if it has one.
    pub parameters: Vec<(String, Option<Syntax>)>,
    pub body: Vec<Statement>,
    /// Of its first line.
    pub span: Span,
}

impl Target {
    pub fn names(&self) -> Vec<&str> {
        match self {
            Self::Name(name) => vec![name],
            Self::Unpack(targets) => targets.iter().flat_map(Self::names).collect(),
        }
    }
}

impl Statement {
    /// The names that it may assign to, in order.
    pub fn targets(&self) -> Vec<&str> {
        match &self.kind {
            StatementKind::Assign(target, _) => target.names(),
            StatementKind::For(header, body) => {
                let inside = body.iter().flat_map(Self::targets);
                header.target.names().into_iter().chain(inside).collect()
            }
            StatementKind::If(branches) => {
                let inside = branches.iter().flat_map(|(_, body)| body);
                inside.flat_map(Self::targets).collect()
            }
            StatementKind::Def(_) | StatementKind::Return(_) => Vec::new(),
        }
    }
}

#[derive(Debug)]
pub(crate) struct Syntax {
    pub kind: SyntaxKind,
    pub span: Span,
    pub depth: usize,
}

#[derive(Debug)]
pub(crate) enum SyntaxKind {
    Literal(Argument),
    Name(String),
    List(Vec<Syntax>),
    Tuple(Vec<Syntax>),
    /// An operator, by the name of its op.
    Operator(&'static str, Vec<Syntax>),
    /// An operator that takes only plain values, and gives one.
    Logic(Logic, Vec<Syntax>),
    /// `a if condition else b`, in that order.
    Conditional(Box<[Syntax; 3]>),
    /// `[item for … if condition]`. A condition that was left out is `True`.
    Comprehension {
        header: Box<Loop>,
        item_and_condition: Box<[Syntax; 2]>,
    },
    /// The pieces of an f-string, each with the digits that zeros pad it to.
    Formatted(Vec<(Syntax, usize)>),
    Attribute(Box<Syntax>, String),
    /// In `x.sum(0)`, `x` is the first positional argument.
    Call {
        op: String,
        op_span: Span,
        is_method: bool,
        arguments: Vec<(Option<String>, Syntax)>,
    },
    /// What is indexed, and what stands between the brackets.
    Index(Box<[Syntax; 2]>),
    /// Only inside an index. Parts that were left out are `None` literals.
    Slice(Box<[Syntax; 3]>),
    Ellipsis,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Logic {
    And,
    Or,
    Not,
    Is,
    In,
}

impl Syntax {
    pub fn new(kind: SyntaxKind, span: Span) -> Self {
        let deepest = |children: &[Self]| children.iter().map(|child| child.depth).max();
        let below = match &kind {
            SyntaxKind::Literal(_) | SyntaxKind::Name(_) | SyntaxKind::Ellipsis => None,
            SyntaxKind::List(items)
            | SyntaxKind::Tuple(items)
            | SyntaxKind::Operator(_, items)
            | SyntaxKind::Logic(_, items) => deepest(items),
            SyntaxKind::Comprehension {
                header,
                item_and_condition,
            } => deepest(&item_and_condition[..]).max(Some(header.items.depth)),
            SyntaxKind::Formatted(pieces) => pieces.iter().map(|(piece, _)| piece.depth).max(),
            SyntaxKind::Attribute(base, _) => Some(base.depth),
            SyntaxKind::Call { arguments, .. } => {
                arguments.iter().map(|(_, value)| value.depth).max()
            }
            SyntaxKind::Index(parts) => deepest(&parts[..]),
            SyntaxKind::Slice(parts) | SyntaxKind::Conditional(parts) => deepest(&parts[..]),
        };
        Self {
            kind,
            span,
            depth: below.unwrap_or(0) + 1,
        }
    }

    /// `a.b.c`, if that is all that this is.
    pub fn dotted_name(&self) -> Option<String> {
        match &self.kind {
            SyntaxKind::Name(name) => Some(name.clone()),
            SyntaxKind::Attribute(base, name) => Some(format!("{}.{name}", base.dotted_name()?)),
            _ => None,
        }
    }

    /// Whether this is an index with a `None` in it.
    pub fn adds_axis(&self) -> bool {
        let is_none = |item: &Self| matches!(item.kind, SyntaxKind::Literal(Argument::None));
        matches!(&self.kind, SyntaxKind::Index(parts) if parts[1].items().iter().any(is_none))
    }

    /// The items of a tuple, or else this alone.
    pub fn items(&self) -> &[Self] {
        if let SyntaxKind::Tuple(items) = &self.kind {
            items
        } else {
            std::slice::from_ref(self)
        }
    }
}
