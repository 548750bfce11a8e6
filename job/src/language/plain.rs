//! What Python does with values that are known as the job is read: tests, strings and lists.

use std::fmt::Write;

use croton_graph::{Result, ensure, error};

use super::{At, Call, Interpreter, Located, Span, Syntax, subscript, syntax::Logic};
use crate::{
    Term,
    limits::{MAX_LIST_ITEMS, MAX_STRING_BYTES},
    registry::{Argument, FromArgument, List, Signature},
};

/// Python's functions on lists. They are no ops, so no library has them.
pub(super) const FUNCTIONS: [&str; 4] = ["range", "len", "enumerate", "zip"];

/// The integers of a `range(…)`, which a loop takes without making a list of them.
pub(super) struct Integers {
    start: i64,
    step: i64,
    pub count: usize,
}

impl Integers {
    pub fn of(call: Call) -> Result<Self> {
        let signature = Signature::new("range", &["start", "stop=None", "step=1"]);
        let mut given = signature.bind(call.positional, call.keywords)?;
        let (first, second): (i64, Option<i64>) = (given.take()?, given.take()?);
        let step: i64 = given.take()?;
        ensure!(step != 0, Value, "range needs a step other than 0");
        let (start, stop) = second.map_or((0, first), |stop| (first, stop));
        let distance = (i128::from(stop) - i128::from(start)) * i128::from(step.signum());
        let count = (distance.max(0) as u128).div_ceil(step.unsigned_abs().into());
        let count = count.try_into().unwrap_or(usize::MAX);
        Ok(Self { start, step, count })
    }

    pub fn get(&self, nth: usize) -> Argument {
        // The sum is between the two ends, though the product may not be.
        Term::Int(self.start.wrapping_add(self.step.wrapping_mul(nth as i64))).into()
    }
}

/// `remedy` says what to write for a tensor.
fn is_true(value: &Argument, remedy: &str) -> Result<bool> {
    match value {
        Argument::None => Ok(false),
        Argument::Text(text) => Ok(!text.is_empty()),
        Argument::List(list) => Ok(!list.is_empty()),
        Argument::Term(term) => term.as_float().map(|number| number != 0.0).ok_or_else(|| {
            error!(
                Value,
                "a condition must be known as the job is read, but this is {value}; {remedy}"
            )
        }),
    }
}

/// Whether it is a number, a string or `None`.
pub(super) fn is_simple(value: &Argument) -> bool {
    match value {
        Argument::None | Argument::Text(_) => true,
        Argument::Term(term) => term.as_scalar().is_some(),
        Argument::List(_) => false,
    }
}

/// `a == b`, for numbers, strings and `None`.
fn are_equal(a: &Argument, b: &Argument) -> bool {
    match (a, b) {
        (Argument::None, Argument::None) => true,
        (Argument::Text(a), Argument::Text(b)) => a == b,
        (Argument::Term(Term::Int(a)), Argument::Term(Term::Int(b))) => a == b,
        (Argument::Term(a), Argument::Term(b)) => a.as_float() == b.as_float(),
        _ => false,
    }
}

fn text(value: String) -> Result<Argument> {
    let bytes = value.len();
    ensure!(
        bytes <= MAX_STRING_BYTES,
        Limit,
        "a string that is put together may have {MAX_STRING_BYTES} bytes, but this has {bytes}"
    );
    Ok(Argument::Text(value.into()))
}

fn contains(whole: &Argument, part: &Argument) -> Result<bool> {
    match (whole, part) {
        (Argument::Text(whole), Argument::Text(part)) => Ok(whole.contains(&**part)),
        (Argument::List(items), _) if is_simple(part) && items.iter().all(is_simple) => {
            Ok(items.iter().any(|item| are_equal(item, part)))
        }
        _ => Err(error!(
            Value,
            "`in` looks for a number or a string in a list of those, but got {part} and {whole}"
        )),
    }
}

fn tuple(items: Vec<Argument>) -> Result<Argument> {
    Ok(Argument::List(List::new(items)?.tupled(true)))
}

impl Interpreter<'_> {
    /// The operators that strings and `None` have.
    pub(super) fn on_strings(op: &str, operands: &[Argument]) -> Option<Result<Argument>> {
        match (op, operands) {
            ("add", [Argument::Text(a), Argument::Text(b)]) => Some(text(format!("{a}{b}"))),
            ("equal" | "not_equal", [a, b] | [b, a])
                if is_simple(b) && matches!(a, Argument::Text(_) | Argument::None) =>
            {
                Some(Ok(Term::Bool(are_equal(a, b) == (op == "equal")).into()))
            }
            _ => None,
        }
    }

    pub(super) fn condition(&mut self, syntax: &Syntax) -> Located<bool> {
        let remedy = "write `where(condition, a, b)`";
        is_true(&self.evaluate(syntax)?, remedy).at(syntax.span)
    }

    pub(super) fn logic(&mut self, logic: Logic, operands: &[Syntax]) -> Located<Argument> {
        let (first, span) = (self.evaluate(&operands[0])?, operands[0].span);
        let holds = match logic {
            Logic::Not => !is_true(&first, "write `~(a)`").at(span)?,
            Logic::And | Logic::Or => {
                let (settles, remedy) = match logic {
                    Logic::And => (false, "write `(a) & (b)`"),
                    _ => (true, "write `(a) | (b)`"),
                };
                return match is_true(&first, remedy).at(span)? == settles {
                    true => Ok(first),
                    false => self.evaluate(&operands[1]),
                };
            }
            Logic::Is => match self.evaluate(&operands[1])? {
                Argument::None => matches!(first, Argument::None),
                _ => {
                    let error = error!(Value, "`is` compares only with None; write `==`");
                    return Err(error.at(operands[1].span));
                }
            },
            Logic::In => {
                contains(&self.evaluate(&operands[1])?, &first).at(span.to(operands[1].span))?
            }
        };
        Ok(Term::Bool(holds).into())
    }

    pub(super) fn formatted(
        &mut self,
        pieces: &[(Syntax, usize)],
        span: Span,
    ) -> Located<Argument> {
        let mut whole = String::new();
        for &(ref piece, digits) in pieces {
            let _ = match self.evaluate(piece)? {
                Argument::Term(Term::Int(number)) => write!(whole, "{number:0digits$}"),
                Argument::Text(text) if digits == 0 => write!(whole, "{text}"),
                value if digits == 0 && is_simple(&value) => write!(whole, "{value}"),
                value => {
                    let takes = match digits {
                        0 => "an f-string takes plain numbers and strings",
                        _ => "only an integer is padded with zeros",
                    };
                    return Err(error!(Value, "{takes}, but this is {value}").at(piece.span));
                }
            };
            if whole.len() > MAX_STRING_BYTES {
                break;
            }
        }
        text(whole).at(span)
    }

    /// Calls one of [`FUNCTIONS`].
    pub(super) fn list_function(&self, call: Call, span: Span) -> Result<Argument> {
        let items = match call.op.as_str() {
            "range" => {
                let integers @ Integers { count, .. } = Integers::of(call)?;
                ensure!(
                    count <= MAX_LIST_ITEMS,
                    Limit,
                    "a list may have {MAX_LIST_ITEMS} items, but this has {count}; use `arange`"
                );
                (0..count).map(|nth| integers.get(nth)).collect()
            }
            "len" => {
                let signature = Signature::new("len", &["x"]);
                let given = signature.bind(call.positional, call.keywords)?;
                return match &given.into_values()[0] {
                    Argument::Text(text) => Ok(Term::Int(text.chars().count() as i64).into()),
                    other => subscript::length(other).map(Argument::from),
                };
            }
            "enumerate" => {
                let signature = Signature::new("enumerate", &["items", "start=0"]);
                let given = signature
                    .bind(call.positional, call.keywords)?
                    .into_values();
                let (items, start) = (self.items(&given[0], span)?, i64::from_argument(&given[1])?);
                let numbered = items.into_iter().zip(0..).map(|(item, nth)| {
                    tuple(vec![Term::Int(start.wrapping_add(nth)).into(), item])
                });
                numbered.collect::<Result<_>>()?
            }
            _ => {
                ensure!(call.keywords.is_empty(), Value, "zip takes no keywords");
                let lists = call.positional.iter().map(|list| self.items(list, span));
                let lists = lists.collect::<Result<Vec<_>>>()?;
                let shortest = lists.iter().map(Vec::len).min().unwrap_or(0);
                let row = |nth: usize| tuple(lists.iter().map(|list| list[nth].clone()).collect());
                (0..shortest).map(row).collect::<Result<_>>()?
            }
        };
        List::new(items).map(Argument::List)
    }
}
