//! Applying a tensor's calls again, for a function's arguments or a job's batch.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use croton_graph::{Expr, Len, ops::Input};
use croton_job::{
    model::Model,
    registry::{Argument, FromArgument},
};

use super::{Kind, Node, ROW, op::Op, placeholder};
use crate::{
    Result,
    library::{
        error::failure,
        state::{Cell, Names},
    },
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Function,
    /// Variables bring their starting values.
    Job,
}

pub(crate) struct Tracer {
    purpose: Purpose,
    pub model: Model,
    pub names: Names,
    /// The random nodes so far. Their order gives their keys, whatever else the program built.
    pub draws: Vec<u64>,
    pub variables: BTreeMap<String, Arc<Cell>>,
    /// Those of stateful ops that have not run yet.
    pub unset: Vec<String>,
    bound: HashMap<u64, Argument>,
    built: HashMap<u64, Argument>,
}

impl Tracer {
    pub fn new(purpose: Purpose, names: Names) -> Self {
        let (model, draws, variables, unset, bound, built) = Default::default();
        Self {
            purpose,
            model,
            names,
            draws,
            variables,
            unset,
            bound,
            built,
        }
    }

    /// Has `node` stand for `value`, and forgets what was traced without that.
    pub fn bind(&mut self, node: &Node, value: Expr) {
        if let Kind::Variable(cell) = &node.kind {
            self.model.give(self.names.of(cell), value.clone());
        }
        self.bound.insert(node.id, value.into());
        self.built.clone_from(&self.bound);
    }

    pub fn expr(&mut self, root: &Arc<Node>) -> Result<Expr> {
        Ok(Expr::from_argument(&self.trace([root])?[0])?)
    }

    pub fn trace<'a>(
        &mut self,
        roots: impl IntoIterator<Item = &'a Arc<Node>> + Clone,
    ) -> Result<Vec<Argument>> {
        (roots.clone().into_iter()).try_for_each(|root| root.check_outside_loops())?;
        for node in Node::history(roots.clone(), |node| !self.built.contains_key(&node.id)) {
            if !self.built.contains_key(&node.id) {
                let built = self.build(node)?;
                self.built.insert(node.id, built);
            }
        }
        Ok(roots
            .into_iter()
            .map(|root| self.built[&root.id].clone())
            .collect())
    }

    /// For a node whose operands are traced.
    fn build(&mut self, node: &Arc<Node>) -> Result<Argument> {
        Ok(match &node.kind {
            Kind::Value(buffer, _) => Expr::constant((**buffer).clone()?.read()?)?.into(),
            Kind::Variable(cell) => self.variable(cell)?.1.into(),
            Kind::Fixed | Kind::Failed => node.result()?,
            Kind::Input(name) if name == ROW && self.purpose == Purpose::Job => {
                Expr::input(Input::Row, node.ty()?.with_length(0, Len::batch()))?.into()
            }
            Kind::Input(name) => {
                let remedy = match self.purpose {
                    Purpose::Job => "give it a column in the phase's data",
                    Purpose::Function => "list it among the function's inputs, or in its givens",
                };
                return Err(failure!(Value, "the input `{name}` has no value; {remedy}"));
            }
            Kind::Op(op) => {
                if op.key.is_some() {
                    self.draw_for(node.id);
                }
                let aliases = self.aliases(op).map_err(|error| op.blame(error))?;
                self.model.alias(aliases);
                let operands = node
                    .operands
                    .iter()
                    .map(|operand| self.built[&operand.id].clone());
                op.apply(&mut self.model, &Vec::from_iter(operands))?
            }
        })
    }

    fn draw_for(&mut self, node: u64) {
        let nth = self
            .draws
            .iter()
            .position(|&known| known == node)
            .unwrap_or_else(|| {
                self.draws.push(node);
                self.draws.len() - 1
            });
        self.model.draw_for(&nth.to_string());
    }

    /// Declares a variable that has a value, and gives its name and what reads it.
    pub fn variable(&mut self, cell: &Arc<Cell>) -> Result<(String, Expr)> {
        let name = self.names.of(cell);
        if let Some(declared) = self.model.variable(&name) {
            return Ok((name, declared.value.clone()));
        }
        let initial = match self.purpose {
            Purpose::Function => placeholder(cell.known_type()?)?,
            Purpose::Job => match cell.initializer() {
                Some(initializer) => initializer,
                None => Expr::constant(cell.get()?.1.pop().ok_or_else(|| cell.no_value())?)?,
            },
        };
        self.variables.insert(name.clone(), cell.clone());
        let value = self.model.adopt(&name, initial, cell.is_trainable)?;
        Ok((name, value))
    }

    /// The graph's name for each variable that the op asks for.
    fn aliases(&mut self, op: &Op) -> Result<HashMap<String, String>> {
        let mut aliases = HashMap::new();
        for (asked, cell) in &op.variables {
            let name = self.names.of(cell);
            if cell.is_state && cell.ty().is_none() {
                self.variables.insert(name.clone(), cell.clone());
                self.unset.push(name.clone());
            } else {
                self.variable(cell)?;
            }
            aliases.insert(asked.clone(), name);
        }
        Ok(aliases)
    }
}
