//! Square brackets, on tensors and on lists.

use croton_graph::{Expr, Len, Result, ensure, error};

use super::{At, Interpreter, Located, Span, Syntax, syntax::SyntaxKind};
use crate::{
    Term, functions,
    functions::{Slice, Subscript},
    limits::MAX_LIST_ITEMS,
    registry,
    registry::{Argument, FromArgument, List},
};

impl Interpreter<'_> {
    pub(super) fn index(
        &mut self,
        base: &Syntax,
        inside: &Syntax,
        span: Span,
    ) -> Located<Argument> {
        let (base, mut items) = (self.evaluate(base)?, Vec::new());
        for item in inside.items() {
            match &item.kind {
                SyntaxKind::Ellipsis => items.push(Subscript::Ellipsis),
                SyntaxKind::Slice(parts) => items.push(Subscript::Slice(Slice {
                    start: self.evaluate_as(&parts[0])?,
                    stop: self.evaluate_as(&parts[1])?,
                    step: self.evaluate_as(&parts[2])?,
                })),
                _ => {
                    let value = self.evaluate(item)?;
                    if let (Argument::List(list), Argument::Text(name), 1) =
                        (&base, &value, inside.items().len())
                    {
                        return list.field(name).at(span);
                    }
                    // With `at = 0, 1`, `x[at]` is `x[0, 1]`, but `x[at, :]` picks two rows.
                    let is_whole = !matches!(inside.kind, SyntaxKind::Tuple(_));
                    let values = match &value {
                        Argument::List(all) if is_whole && all.is_tuple() => all,
                        only => std::slice::from_ref(only),
                    };
                    for value in values {
                        items.push(subscript_of(value).at(item.span)?);
                    }
                }
            }
        }
        self.pick(&base, &items, span).at(span)
    }

    /// The items of a list, or the slices along a tensor's first axis.
    pub(super) fn unpack(
        &self,
        whole: &Argument,
        count: usize,
        span: Span,
    ) -> Result<Vec<Argument>> {
        let fits = length(whole).is_ok_and(|length| length == count.into());
        ensure!(fits, Value, "expected a list of {count}, but got {whole}");
        (0..count)
            .map(|nth| self.pick(whole, &[Subscript::At(nth.into())], span))
            .collect()
    }

    /// All that [`unpack`](Self::unpack) would give.
    pub(super) fn items(&self, whole: &Argument, span: Span) -> Result<Vec<Argument>> {
        if let Argument::List(list) = whole {
            return Ok(list.to_vec());
        }
        let length = length(whole)?;
        let count = length.fixed().map_err(|_| {
            let remedy = "write it for the whole batch";
            error!(
                Value,
                "a loop cannot go over {length} rows, since that varies; {remedy}"
            )
        })?;
        ensure!(
            count <= MAX_LIST_ITEMS,
            Limit,
            "a loop may go over {MAX_LIST_ITEMS} slices of a tensor, but this has {count}"
        );
        self.budget.check()?;
        self.unpack(whole, count, span)
    }

    fn pick(&self, base: &Argument, items: &[Subscript], span: Span) -> Result<Argument> {
        if let (Argument::List(list), [item @ (Subscript::At(_) | Subscript::Slice(_))]) =
            (base, items)
        {
            return index_list(list, item);
        }
        let base = Term::from_argument(base)?;
        let picked = functions::index(&base.expr()?, items)?;
        let picked = if base.is_weak() {
            Term::Weak(picked)
        } else {
            Term::Tensor(picked)
        };
        registry::finish(picked, "indexing", self.place(span)).map(Argument::Term)
    }
}

/// Of a list, or of a tensor's first axis.
pub(super) fn length(whole: &Argument) -> Result<Len> {
    let length = match whole {
        Argument::List(list) => Some(list.len().into()),
        Argument::Term(term) => term.shape().first().cloned(),
        _ => None,
    };
    length.ok_or_else(|| {
        let example = "a list or a tensor, such as `range(3)`";
        error!(Value, "expected {example}, but got {whole}")
    })
}

fn subscript_of(value: &Argument) -> Result<Subscript> {
    match (value, Len::from_argument(value)) {
        (Argument::None, _) => Ok(Subscript::NewAxis),
        (_, Ok(index)) => Ok(Subscript::At(index)),
        _ => Expr::from_argument(value).map(Subscript::Pick),
    }
}

fn index_list(list: &List, item: &Subscript) -> Result<Argument> {
    let length = list.len() as i64;
    let constant = |len: &Len| i64::from_argument(&len.clone().into());
    let at = |index: i64| {
        let position = usize::try_from(if index < 0 { index + length } else { index }).ok();
        (position.and_then(|position| list.get(position)).cloned()).ok_or_else(|| {
            error!(
                Index,
                "index {index} is out of range for a list of {length}"
            )
        })
    };
    match item {
        Subscript::At(index) => at(constant(index)?),
        Subscript::Slice(slice) => {
            let (start, step, count) = slice.resolve(&Len::new(length))?;
            let (start, count) = (constant(&start)?, constant(&count)?);
            let items = (0..count)
                .map(|nth| at(start + nth * step))
                .collect::<Result<_>>()?;
            Ok(Argument::List(List::new(items)?.tupled(list.is_tuple())))
        }
        _ => Err(error!(Index, "a list takes an integer or a slice")),
    }
}
