//! Square brackets, on tensors and on lists.

use super::{At, Interpreter, Located, Span, Syntax, syntax::Form};
use crate::{
    Expr, Len, Result, error,
    functions::{self, Slice, Subscript, Term},
    registry::{self, Argument, FromArgument, List},
};

impl Interpreter<'_> {
    pub(super) fn index(
        &mut self,
        base: &Syntax,
        items: &[Syntax],
        span: Span,
    ) -> Located<Argument> {
        let base = self.evaluate(base)?;
        let items = items.iter().map(|item| self.subscript(item)).collect::<Located<Vec<_>>>()?;
        if let (Argument::List(list), [item @ (Subscript::At(_) | Subscript::Slice(_))]) =
            (&base, items.as_slice())
        {
            return index_list(list, item).at(span);
        }
        let base = Term::from_argument(&base).at(span)?;
        let picked = base.expr().and_then(|base| functions::index(&base, &items)).at(span)?;
        let picked = if base.is_weak() { Term::Weak(picked) } else { Term::Tensor(picked) };
        registry::finish(picked, "indexing", self.place(span)).map(Argument::Term).at(span)
    }

    fn subscript(&mut self, item: &Syntax) -> Located<Subscript> {
        Ok(match &item.form {
            Form::Ellipsis => Subscript::Ellipsis,
            Form::Slice(parts) => Subscript::Slice(Slice {
                start: self.evaluate_as(&parts[0])?,
                stop: self.evaluate_as(&parts[1])?,
                step: self.evaluate_as(&parts[2])?,
            }),
            _ => match self.evaluate(item)? {
                Argument::None => Subscript::NewAxis,
                other => match Len::from_argument(&other) {
                    Ok(index) => Subscript::At(index),
                    Err(_) => Subscript::Pick(Expr::from_argument(&other).at(item.span)?),
                },
            },
        })
    }
}

fn index_list(list: &List, item: &Subscript) -> Result<Argument> {
    let length = list.len() as i64;
    let constant = |len: &Len| i64::from_argument(&len.clone().into());
    let at = |index: i64| {
        let position = usize::try_from(if index < 0 { index + length } else { index }).ok();
        (position.and_then(|position| list.get(position)).cloned())
            .ok_or_else(|| error!(Index, "index {index} is out of range for a list of {length}"))
    };
    match item {
        Subscript::At(index) => at(constant(index)?),
        Subscript::Slice(slice) => {
            let (start, step, count) = slice.resolve(&Len::new(length))?;
            let (start, count) = (constant(&start)?, constant(&count)?);
            let items = (0..count).map(|nth| at(start + nth * step)).collect::<Result<_>>()?;
            List::new(items).map(Argument::List)
        }
        _ => Err(error!(Index, "a list takes an integer or a slice")),
    }
}
