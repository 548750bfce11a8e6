//! One expression of the job language, in a job that a program builds.

use std::collections::BTreeMap;

use super::scopes::prelude;
use crate::{
    Expr, Result, TensorType, ensure, error,
    functions::{Model, Starts, Term},
    language::{Host, Sources, Span, Text, parse_expression},
    limits::MAX_JOB_BYTES,
    ops::Input,
    registry::Registry,
};

/// It may use the model's variables, the job's counters, and these accumulators.
pub fn evaluate(
    text: &str,
    registry: &Registry,
    model: &mut Model,
    epochs: u64,
    accumulators: &[(String, TensorType)],
) -> Result<Term> {
    ensure!(text.len() <= MAX_JOB_BYTES, Limit, "an expression may have {MAX_JOB_BYTES} bytes");
    let (sources, starts) = (&Sources::new("expression", text), &Starts::default());
    let load = &|_: &str| Err(error!(Unsupported, "`load` is for job files"));
    let mut interpreter =
        prelude(Host { registry, sources, load, starts }, BTreeMap::new(), &[], epochs)?;
    for (name, ty) in accumulators {
        interpreter
            .define(name, Expr::input(Input::Accumulator(name.as_str().into()), ty.clone())?);
    }
    let places = (0..=text.len()).map(|start| Span { start, end: start + 1 }).collect();
    model.draw_for(text);
    std::mem::swap(model, &mut interpreter.model);
    let syntax = parse_expression(&Text { value: text.into(), places });
    let value = syntax.and_then(|syntax| interpreter.evaluate_as(&syntax));
    *model = interpreter.model;
    value.map_err(|diagnostic| sources.render(diagnostic))
}
