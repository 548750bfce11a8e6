//! Operators, on tensors, lists and text columns.

use croton_graph::{Expr, Result, error, ops::Input};

use super::{At, Call, Diagnostic, Interpreter, Located, Span, Syntax};
use crate::{
    Term, functions,
    registry::{Argument, List},
};

impl Interpreter<'_> {
    pub(super) fn operator(
        &mut self,
        op: &str,
        operands: &[Syntax],
        span: Span,
    ) -> Located<Argument> {
        let mut values = self.evaluate_all(operands)?;
        if let Some(plain) = Self::on_strings(op, &values) {
            return plain.at(span);
        }
        match (op, values.as_slice()) {
            ("add", [Argument::List(a), Argument::List(b)]) => {
                let joined = List::new([&a[..], &b[..]].concat()).at(span)?;
                return Ok(Argument::List(joined.tupled(a.is_tuple() && b.is_tuple())));
            }
            (
                "multiply",
                [Argument::List(_), Argument::Term(Term::Int(_))]
                | [Argument::Term(Term::Int(_)), Argument::List(_)],
            ) => {
                let remedy = "write `array([…])` to multiply its numbers, or `full` to repeat one";
                return Err(error!(Value, "a list cannot be repeated; {remedy}").at(span));
            }
            (
                "equal" | "not_equal",
                [Argument::Term(Term::Tensor(column)), Argument::Text(text)]
                | [Argument::Text(text), Argument::Term(Term::Tensor(column))],
            ) => values = vec![column.into(), self.code_of(text, column).at(span)?.into()],
            _ if op != "matmul" && operands.iter().any(Syntax::adds_axis) => {
                equalize_ranks(&mut values).at(span)?;
            }
            _ => {}
        }
        let call = Call {
            op: op.into(),
            op_span: span,
            positional: values,
            keywords: Vec::new(),
        };
        self.apply(self.host.registry.built_in(op).at(span)?, call, span, None)
            .map_err(|failure| Diagnostic {
                label: self.origins(operands),
                ..failure
            })
    }

    fn code_of(&self, text: &str, column: &Expr) -> Result<Term> {
        let words = match column.op().as_input() {
            Some(Input::Column(name)) => self.words.get(&**name),
            _ => None,
        };
        let words = words
            .ok_or_else(|| error!(DType, "only a text column can be compared with {text:?}"))?;
        // No row has the code of a text that the column lacks.
        let code = words
            .iter()
            .position(|word| word == text)
            .unwrap_or(words.len());
        Ok(Term::Int(code as i64))
    }

    /// Says where the named operands of a failed operator got their values.
    fn origins(&self, operands: &[Syntax]) -> Option<String> {
        let origin = |operand: &Syntax| {
            let name = operand.dotted_name()?;
            let line = self.host.sources.line(self.binding(&name)?.assigned_at?);
            Some(format!("`{name}` is from line {line}"))
        };
        let mut origins: Vec<_> = operands.iter().filter_map(origin).collect();
        origins.dedup();
        (!origins.is_empty()).then(|| origins.join(", "))
    }
}

/// Gives tensors leading axes until their ranks agree, which tells broadcasting that a second row
/// axis is meant.
fn equalize_ranks(values: &mut [Argument]) -> Result<()> {
    let rank_of = |value: &Argument| match value {
        Argument::Term(term) => term.shape().len(),
        _ => 0,
    };
    let rank = values.iter().map(rank_of).max().unwrap_or(0);
    for value in values {
        if let Argument::Term(Term::Tensor(x) | Term::Weak(x)) = value {
            *x = functions::expand_dims(x, &Vec::from_iter(0..(rank - x.rank()) as i64))?;
        }
    }
    Ok(())
}
