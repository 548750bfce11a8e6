//! One op as a user wrote it, with holes for its operands.

use std::sync::Arc;

use croton_graph::{
    Expr, error,
    ops::{Attribute, Movement},
};
use croton_job::{
    Term,
    model::Model,
    registry::{self, Argument, Context, Definition, List},
};
use serde::{Deserialize, Serialize};

use super::{intrinsic::Intrinsic, loops::LoopPart, place::Place};
use crate::{Error, Result, library::state::Cell};

pub(crate) struct Op {
    pub name: String,
    pub place: Place,
    pub rule: Rule,
    /// What its random numbers come from when it is read, if it draws any.
    pub key: Option<u64>,
    /// Those that it declares, by the names that it asks for.
    pub variables: Vec<(String, Arc<Cell>)>,
}

pub(crate) enum Rule {
    Call {
        definition: Box<Definition>,
        positional: Vec<Slot>,
        keywords: Vec<(String, Slot)>,
    },
    Intrinsic(Intrinsic),
}

/// An argument, with holes for the node's operands.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Slot {
    Fixed(Attribute),
    Operand(usize),
    List(Vec<Slot>),
}

pub(crate) type Arguments = (Vec<Argument>, Vec<(String, Argument)>);

impl Slot {
    fn fill(&self, operands: &[Argument]) -> Result<Argument> {
        Ok(match self {
            Self::Fixed(constant) => Argument::of_attribute(constant)?,
            Self::Operand(index) => operands[*index].clone(),
            Self::List(items) => {
                let items = items.iter().map(|item| item.fill(operands));
                Argument::List(List::new(items.collect::<Result<_>>()?)?)
            }
        })
    }

    pub fn fill_all(
        positional: &[Self],
        keywords: &[(String, Self)],
        operands: &[Argument],
    ) -> Result<Arguments> {
        let keywords = keywords
            .iter()
            .map(|(name, slot)| Ok((name.clone(), slot.fill(operands)?)));
        let positional = positional.iter().map(|slot| slot.fill(operands));
        Ok((
            positional.collect::<Result<_>>()?,
            keywords.collect::<Result<_>>()?,
        ))
    }
}

impl Op {
    pub fn new(name: &str, place: Place, rule: Rule) -> Self {
        Self {
            name: name.into(),
            place,
            rule,
            key: None,
            variables: Vec::new(),
        }
    }

    pub fn intrinsic(op: Intrinsic, place: Place) -> Self {
        Self::new(op.name(), place, Rule::Intrinsic(op))
    }

    pub fn loop_part(&self) -> Option<LoopPart> {
        match self.rule {
            Rule::Intrinsic(Intrinsic::Loop(part)) => Some(part),
            _ => None,
        }
    }

    pub fn is_gradient(&self) -> bool {
        matches!(self.rule, Rule::Intrinsic(Intrinsic::Gradients))
    }

    /// Builds its primitives over `operands`. Variables and random keys come from `model`.
    pub(super) fn apply(&self, model: &mut Model, operands: &[Argument]) -> Result<Argument> {
        let mut apply = || -> Result<Argument> {
            let place = self.place.to_string();
            match &self.rule {
                Rule::Call {
                    definition,
                    positional,
                    keywords,
                } => {
                    let (positional, keywords) = Slot::fill_all(positional, keywords, operands)?;
                    let load = |_: &str| Err(error!(Unsupported, "it is for job files"));
                    let context = &mut Context {
                        model,
                        load: &load,
                        target: None,
                    };
                    Ok(definition.call(context, positional, keywords, place)?)
                }
                Rule::Intrinsic(intrinsic) => {
                    let result = intrinsic.apply(model, operands)?;
                    registry::finish_all(&result, &self.name, &place)?;
                    Ok(result)
                }
            }
        };
        distinct(apply().map_err(|error| self.blame(error))?, operands)
    }

    pub fn blame(&self, error: Error) -> Error {
        error.within(format_args!("{} at {}", self.name, self.place))
    }
}

/// An op that changes nothing still gives another tensor, with a gradient of its own.
fn distinct(result: Argument, operands: &[Argument]) -> Result<Argument> {
    let Argument::Term(Term::Tensor(x)) = &result else {
        return Ok(result);
    };
    let is_x =
        |operand: &Argument| matches!(operand, Argument::Term(Term::Tensor(y)) if y.id() == x.id());
    if !operands.iter().any(is_x) {
        return Ok(result);
    }
    Ok(Expr::apply(Movement::Reshape(x.shape().to_vec()), &[x])?.into())
}
