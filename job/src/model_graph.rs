//! A model's forward pass, traced once over a symbolic batch, to be applied to other expressions.

use std::collections::{BTreeMap, BTreeSet};

use croton_graph::{
    Array, DType, Expr, Graph, Kind, Len, Result, Symbol, TensorType, ensure, error,
    limits::MAX_RANK, ops::Input,
};
use serde::{Deserialize, Serialize};

use crate::{
    Term,
    model::{Model, RunningUpdate, rewrite::Rewriter},
};

/// The keyword that fixes a call's mode.
pub const TRAINING: &str = "training";

/// Each open length, and its value in one call.
type Lengths = Vec<(Len, Len)>;

/// How a model's outputs are nested.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Structure {
    None,
    /// One of the outputs, by its position.
    Tensor(usize),
    List(Vec<Structure>),
    Tuple(Vec<Structure>),
    Named(Vec<(String, Structure)>),
}

impl Structure {
    fn fits(&self, outputs: usize, depth: usize) -> bool {
        let fits = |part: &Self| depth < MAX_RANK && part.fits(outputs, depth + 1);
        match self {
            Self::None => true,
            Self::Tensor(position) => *position < outputs,
            Self::List(parts) | Self::Tuple(parts) => parts.iter().all(fits),
            Self::Named(parts) => parts.iter().all(|(_, part)| fits(part)),
        }
    }
}

/// A [`RunningUpdate`] without its expressions.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BufferUpdate {
    pub variable: usize,
    pub decay: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ModelGraph {
    /// A length that is open is one symbol.
    pub inputs: Vec<(String, TensorType)>,
    pub variables: Vec<TensorType>,
    /// Its parameters are the inputs, and then the variables. It holds both modes, and `training`
    /// selects between them. After the model's outputs come each update's cause and addend.
    pub graph: Graph,
    pub structure: Structure,
    pub updates: Vec<BufferUpdate>,
}

impl ModelGraph {
    /// The type that stands for a model's `nth` input as it is traced. An open first axis is the
    /// batch's.
    pub fn input_type(nth: usize, ty: &TensorType) -> TensorType {
        let lengths = ty.shape.iter().enumerate().map(|(axis, len)| match axis {
            _ if len.as_constant().is_some() => len.clone(),
            0 => Len::batch(),
            _ => Len::symbol(Symbol::Named(format!("input{nth}.{axis}").into())),
        });
        TensorType::new(ty.dtype, Vec::from_iter(lengths))
    }

    /// `outputs` read the inputs as parameters, and the variables by their names in `model`.
    pub fn trace(
        model: &Model,
        inputs: Vec<(String, TensorType)>,
        variables: Vec<(String, TensorType)>,
        mut outputs: Vec<Expr>,
        structure: Structure,
    ) -> Result<Self> {
        if let Some(state) = model.variables().iter().find(|variable| variable.is_state) {
            let remedy = "apply that op to the model's outputs";
            return Err(error!(
                Unsupported,
                "a model cannot hold `{}`; {remedy}", state.name
            ));
        }
        let mut parameters = BTreeMap::new();
        for (nth, (name, ty)) in variables.iter().enumerate() {
            let parameter = Expr::input(Input::Parameter(inputs.len() + nth), ty.clone())?;
            parameters.insert(Input::Variable(name.as_str().into()), (nth, parameter));
        }
        let mut updates = Vec::new();
        for update in model.running_updates() {
            let input = update.variable.op().as_input();
            if let Some(&(variable, _)) = input.and_then(|input| parameters.get(input)) {
                let decay = update.decay;
                updates.push(BufferUpdate { variable, decay });
                outputs.extend([update.cause.clone(), update.addend.clone()]);
            }
        }
        let replace = |input: &Input| parameters.get(input).map(|(_, found)| found.clone());
        let traced = Self {
            inputs,
            variables: variables.into_iter().map(|(_, ty)| ty).collect(),
            graph: Graph::new(&Rewriter::new(&replace).rebuild(&outputs)?)?,
            structure,
            updates,
        };
        traced.validate().map(|()| traced)
    }

    pub fn validate(&self) -> Result<()> {
        let mut names = BTreeSet::from([TRAINING]);
        for (nth, (name, ty)) in self.inputs.iter().enumerate() {
            let is_word = !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || c == '_');
            ensure!(
                is_word && names.insert(name),
                Value,
                "{name:?} cannot name an input of the model; give each its own name of letters, \
                 digits and `_`, other than `{TRAINING}`"
            );
            ensure!(
                *ty == Self::input_type(nth, ty),
                Shape,
                "the input `{name}` cannot be {ty}"
            );
        }
        let inputs = self.inputs.iter().map(|(_, ty)| ty);
        let parameters = Vec::from_iter(inputs.chain(&self.variables));
        let scalar = |dtype| TensorType::new(dtype, []);
        for (input, ty) in self.graph.inputs() {
            let is_known = match input {
                Input::Parameter(nth) => parameters.get(*nth) == Some(&ty),
                Input::Training => *ty == scalar(DType::Bool),
                Input::Stream => *ty == scalar(DType::UInt64),
                Input::Step | Input::Epoch => *ty == scalar(DType::Int64),
                _ => false,
            };
            ensure!(
                is_known,
                Value,
                "a model cannot read {input}; make that one of its inputs"
            );
        }
        let outputs = self.graph.outputs();
        let count = outputs.len().checked_sub(2 * self.updates.len());
        ensure!(
            count.is_some_and(|count| self.structure.fits(count, 0)),
            Value,
            "the model's outputs are missing, or nested over {MAX_RANK} deep"
        );
        let addends = outputs.iter().rev().step_by(2);
        for (update, &addend) in self.updates.iter().rev().zip(addends) {
            let ty = self.graph.ty(addend);
            let fits = self.variables.get(update.variable) == Some(ty);
            ensure!(fits, Shape, "the model updates a variable that is not {ty}");
        }
        Ok(())
    }

    /// Gives the outputs, and tells `model` of the buffers that they move. With `training` left out,
    /// it follows the phase.
    pub fn apply(
        &self,
        model: &mut Model,
        inputs: &[Expr],
        variables: &[Expr],
        training: Option<bool>,
    ) -> Result<Vec<Expr>> {
        let (lengths, mut parameters) = self.admit(inputs)?;
        for (variable, ty) in variables.iter().zip(&self.variables) {
            let given = variable.ty();
            ensure!(
                given == ty,
                Shape,
                "a variable of the model was {ty}, but is {given} now"
            );
        }
        parameters.extend_from_slice(variables);
        let value_of = |symbol: &Symbol| {
            let symbol = Len::symbol(symbol.clone());
            let found = lengths.iter().find(|(open, _)| *open == symbol);
            found.map(|(_, len)| len.clone())
        };
        let mut graph = self.graph.bind(&value_of)?;
        if let Some(training) = training {
            let flag = Term::Bool(training).expr()?;
            let settle = |input: &Input| (*input == Input::Training).then(|| flag.clone());
            graph = Graph::new(&Rewriter::new(&settle).rebuild(&graph.instantiate(&|_| None)?)?)?;
        }
        // The graph's keys are fixed, so each call moves the stream by a key of its own.
        let stream = graph.inputs().find(|(input, _)| **input == Input::Stream);
        let stream = stream.map(|(input, ty)| {
            let key = Expr::constant(Array::scalar(model.next_key()))?;
            Expr::input(input.clone(), ty.clone())?.add(key)
        });
        let stream = stream.transpose()?;
        let mut outputs = graph.instantiate(&|input| match input {
            Input::Parameter(nth) => parameters.get(*nth).cloned(),
            Input::Stream => stream.clone(),
            _ => None,
        })?;
        let moved = outputs.split_off(outputs.len() - 2 * self.updates.len());
        let moves = self.updates.iter().zip(moved.chunks_exact(2));
        for (update, pair) in moves.filter(|_| training != Some(false)) {
            model.add_running_update(RunningUpdate {
                variable: variables[update.variable].clone(),
                cause: pair[0].clone(),
                decay: update.decay,
                addend: pair[1].clone(),
            });
        }
        Ok(outputs)
    }

    /// Gives the inputs in the model's own types.
    fn admit(&self, inputs: &[Expr]) -> Result<(Lengths, Vec<Expr>)> {
        let (mut lengths, mut admitted) = (Lengths::new(), Vec::new());
        for ((name, ty), x) in self.inputs.iter().zip(inputs) {
            let given = x.ty();
            let mut shape = ty.shape.clone();
            for (len, actual) in shape.iter_mut().zip(&given.shape) {
                match lengths.iter().find(|(open, _)| open == len) {
                    Some((_, known)) => *len = known.clone(),
                    None if len.as_constant().is_none() => {
                        lengths.push((std::mem::replace(len, actual.clone()), actual.clone()));
                    }
                    None => {}
                }
            }
            let fits = given.rank() == ty.rank()
                && (shape.iter().zip(&given.shape)).all(|(a, b)| a.may_equal(b));
            let needed = TensorType::new(ty.dtype, shape);
            ensure!(
                fits,
                Shape,
                "the model's input `{name}` must be {needed}, but got {given}"
            );
            let is_integer = |kind| matches!(kind, Kind::Signed | Kind::Unsigned);
            let (from, to) = (given.dtype.kind(), ty.dtype.kind());
            ensure!(
                from <= to || is_integer(from) && is_integer(to),
                DType,
                "the model's input `{name}` must be {needed}, but got {given}; cast it first"
            );
            admitted.push(x.cast(ty.dtype)?.reshape(&needed.shape)?);
        }
        Ok((lengths, admitted))
    }
}
