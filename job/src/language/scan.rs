//! `scan(body, carry, xs)`, whose body is one of the job's own functions. It is not unrolled.

use croton_graph::{Expr, Len, Result, ensure, error, ops::Loop};

use super::{At, Call, Interpreter, Located, Syntax, SyntaxKind};
use crate::{
    Term, functions,
    registry::{Argument, FromArgument, List, Signature, finish_all},
};

const PARAMETERS: [&str; 4] = ["carry", "xs=None", "length=None", "reverse=False"];

/// The tensors and numbers in a nest of tuples, lists and `None`.
fn leaves(nest: &Argument) -> Result<Vec<Term>> {
    Ok(match nest {
        Argument::None => Vec::new(),
        Argument::List(list) => list
            .iter()
            .map(leaves)
            .collect::<Result<Vec<_>>>()?
            .concat(),
        leaf => vec![Term::from_argument(leaf)?],
    })
}

/// `nest`, with the next of `values` in place of each of its leaves.
fn filled(nest: &Argument, values: &mut dyn Iterator<Item = Expr>) -> Result<Argument> {
    Ok(match nest {
        Argument::None => Argument::None,
        Argument::List(list) => {
            let items = list.iter().map(|item| filled(item, values));
            Argument::List(List::new(items.collect::<Result<_>>()?)?.tupled(list.is_tuple()))
        }
        _ => values.next().map_or(Argument::None, Into::into),
    })
}

fn have_one_outline(a: &Argument, b: &Argument) -> bool {
    match (a, b) {
        (Argument::List(a), Argument::List(b)) => {
            a.len() == b.len() && a.iter().zip(b.iter()).all(|(a, b)| have_one_outline(a, b))
        }
        (Argument::None, Argument::None) | (Argument::Term(_), Argument::Term(_)) => true,
        _ => false,
    }
}

/// Plain numbers get the dtype that `array` gives them.
fn tensors(nest: &Argument) -> Result<Vec<Expr>> {
    let tensor = |leaf: Term| functions::full(leaf.shape(), &leaf, None);
    leaves(nest)?.into_iter().map(tensor).collect()
}

/// Gives the loop, and the two arguments of its body.
fn begin(call: Call) -> Result<(Loop, [Argument; 2])> {
    let signature = Signature::new("scan", &PARAMETERS);
    let values = signature
        .bind(call.positional, call.keywords)?
        .into_values();
    let (carry, xs) = (&values[0], &values[1]);
    let (firsts, stacks) = (tensors(carry)?, tensors(xs)?);
    stacks
        .iter()
        .try_for_each(|x| Loop::slice_type(x).map(drop))?;
    let length = Option::<Len>::from_argument(&values[2])?
        .or_else(|| Some(stacks.first()?.shape()[0].clone()))
        .ok_or_else(|| {
            error!(
                Value,
                "scan needs `xs` or `length`, to tell how many times to run"
            )
        })?;
    let mut steps = Loop::new(length, bool::from_argument(&values[3])?)?;
    let carries = firsts.iter().map(|first| steps.carry(first));
    let carry = filled(carry, &mut carries.collect::<Result<Vec<_>>>()?.into_iter())?;
    let slices = stacks.iter().map(|x| steps.slice(x));
    let x = filled(xs, &mut slices.collect::<Result<Vec<_>>>()?.into_iter())?;
    Ok((steps, [carry, x]))
}

fn end(steps: Loop, carry: &Argument, returned: &Argument, place: &str) -> Result<Argument> {
    let [next, y] = returned.outputs() else {
        return Err(error!(
            Value,
            "the body of scan must return a pair: the next carry, and y or None; it gave {returned}"
        ));
    };
    ensure!(
        have_one_outline(carry, next),
        Value,
        "the body of scan must give a carry with the structure of the first"
    );
    let nexts = leaves(next)?.into_iter().zip(&steps.carries);
    let nexts = nexts.map(|(next, (carry, _))| match next.is_weak() {
        true => next.expr_as(carry.dtype()),
        false => next.expr(),
    });
    let nexts = nexts.collect::<Result<Vec<_>>>()?;
    let results = steps.finish(&nexts, &tensors(y)?)?;
    finish_all(&Argument::tuple(results.clone())?, "scan", place)?;
    filled(returned, &mut results.into_iter())
}

impl Interpreter<'_> {
    /// Any function or op of that name hides it.
    pub(super) fn is_scan(&self, syntax: &Syntax) -> bool {
        matches!(&syntax.kind, SyntaxKind::Call { op, is_method: false, .. }
            if op == "scan" && !self.functions.contains_key(op) && !self.host.registry.has(op))
    }

    pub(super) fn scan(&mut self, syntax: &Syntax) -> Located<Argument> {
        let span = syntax.span;
        let parts = match &syntax.kind {
            SyntaxKind::Call { arguments, .. } => arguments.split_first(),
            _ => None,
        };
        let found = parts.and_then(|((keyword, first), rest)| match (keyword, &first.kind) {
            (None, SyntaxKind::Name(name)) => Some((name, self.functions.get(name)?.clone(), rest)),
            _ => None,
        });
        let Some((name, body, rest)) = found else {
            let usage = "scan takes the name of a function first, as in `scan(step, carry, xs)`";
            return Err(error!(Value, "{usage}; define it with `def step(carry, x):`").at(span));
        };
        let call_with = |positional| Call {
            op: name.clone(),
            op_span: span,
            positional,
            keywords: Vec::new(),
        };
        let mut call = call_with(Vec::new());
        for (keyword, argument) in rest {
            let value = self.evaluate(argument)?;
            match keyword {
                Some(keyword) => call.keywords.push((keyword.clone(), value)),
                None => call.positional.push(value),
            }
        }
        let (steps, arguments) = begin(call).at(span)?;
        let returned = self.call_function(&body, call_with(arguments.to_vec()), span)?;
        self.model
            .check_no_updates_in_loop(&steps.iteration)
            .at(span)?;
        end(steps, &arguments[0], &returned, &self.place(span)).at(span)
    }
}
