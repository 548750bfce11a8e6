//! Functions: graphs that run once a call, over a session's shared variables and accumulators.

mod accumulator;
mod ledger;
mod script;
mod spec;

use std::ops::Range;

pub use accumulator::{AccumulatorSpec, Feed};
use croton_graph::{Array, Graph, Len, Result, TensorType, ensure, error, ops::Input};
pub use ledger::{Entry, Ledger, Owner, PRIVATE_MARK, StoredValue, Trained, Types, describe};
pub use script::{Script, Surroundings};
use serde::{Deserialize, Serialize};
pub use spec::FunctionSpec;

/// What a name in a session stands for, and so what it may hold.
///
/// A variable holds one array. An accumulator holds the parts of its summary, and then its count of
/// rows. Either holds nothing until it is first set or fed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StateKind {
    Variable {
        /// The axes that must stay of length 1.
        broadcastable: Vec<usize>,
    },
    Accumulator(AccumulatorSpec),
}

impl StateKind {
    /// Lengths may change, rank and dtype never.
    pub fn check_next(&self, old: Option<&TensorType>, new: &TensorType) -> Result<()> {
        let Self::Variable { broadcastable } = self else {
            return Err(error!(
                Value,
                "it is an accumulator, which can only be fed or reset"
            ));
        };
        if let Some(old) = old {
            ensure!(
                old.dtype == new.dtype,
                DType,
                "it is {old}, and its dtype cannot change, but got {new}; cast the new value"
            );
            let same = old.rank() == new.rank();
            ensure!(
                same,
                Shape,
                "it is {old}, and its rank cannot change, but got {new}"
            );
        }
        for &axis in broadcastable {
            ensure!(
                new.shape
                    .get(axis)
                    .is_some_and(|len| len.may_equal(&1.into())),
                Shape,
                "its axis {axis} is broadcastable, and must have length 1, but got {new}"
            );
        }
        Ok(())
    }
}

/// A function for arguments and variables of given shapes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Function {
    /// Its inputs are parameters and variables. Its outputs are the results, then the updates, then
    /// the parts of each feed. A message has it apart from the rest, with its constants as blobs.
    #[serde(skip)]
    pub graph: Graph,
    pub results: usize,
    pub updates: Vec<String>,
    pub feeds: Vec<Feed>,
    /// The type that each variable must have, or `None` where it must still be without a value.
    pub expects: Types,
}

impl Function {
    /// Checks a function that arrived as data.
    pub fn validate(&self) -> Result<()> {
        let parts = self.feeds.iter().map(|feed| feed.parts);
        let outputs = parts
            .chain([self.results, self.updates.len()])
            .fold(0, usize::saturating_add);
        let complete = outputs == self.graph.outputs().len();
        ensure!(complete, Value, "each of a function's outputs needs a role");
        let mut seen = std::collections::BTreeSet::new();
        for (input, ty) in self.graph.inputs() {
            let is_given = match input {
                Input::Parameter(_) => true,
                Input::Variable(name) => self.expects.get(&**name) == Some(&Some(ty.clone())),
                _ => false,
            };
            ensure!(
                is_given && seen.insert(input),
                Value,
                "{input} has no value in a call"
            );
        }
        let mut written = std::collections::BTreeSet::new();
        for name in self.writes() {
            ensure!(
                written.insert(name),
                Value,
                "a function changes `{name}` twice"
            );
        }
        let mut types = self.graph.nodes().iter().flat_map(|node| &node.types);
        types.try_for_each(|ty| ty.bytes().map(drop))
    }

    /// The variables and accumulators that a call changes.
    pub fn writes(&self) -> impl Iterator<Item = &String> {
        self.updates
            .iter()
            .chain(self.feeds.iter().map(|feed| &feed.name))
    }

    /// The variables whose values a call needs.
    pub fn reads(&self) -> impl Iterator<Item = &str> {
        self.graph.inputs().filter_map(|(input, _)| match input {
            Input::Variable(name) => Some(&**name),
            _ => None,
        })
    }

    /// Where the updates are among the graph's outputs.
    pub fn update_outputs(&self) -> Range<usize> {
        self.results..self.results + self.updates.len()
    }

    pub fn output_type(&self, output: usize) -> &TensorType {
        self.graph.ty(self.graph.outputs()[output])
    }

    pub fn check_arguments(&self, arguments: &[Array]) -> Result<()> {
        for (input, ty) in self.graph.inputs() {
            if let Input::Parameter(index) = input {
                let given = arguments.get(*index);
                let given = given.ok_or_else(|| error!(Value, "the call lacks {input}"))?;
                let lengths = given.shape().iter().map(|&len| Some(len as i64));
                let fits =
                    given.dtype() == ty.dtype && lengths.eq(ty.shape.iter().map(Len::as_constant));
                ensure!(fits, Shape, "{input} must be {ty}, but got {}", given.ty());
            }
        }
        Ok(())
    }
}
