//! A named group of primitives, which may bring a gradient of its own. Rewrites recognise it by its
//! name, and the planner replaces it by its body.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Backward, Cut, Input, Rules};
use crate::{Array, Expr, Graph, Len, Result, Symbol, TensorType, ensure, error, interrupt};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Composite {
    pub name: String,
    /// Settings that one who recognises the name needs, such as an axis.
    pub attributes: Vec<i64>,
    /// Its only inputs are [`Input::Parameter`]s.
    pub body: Arc<Graph>,
    /// From the inputs, the outputs and the outputs' gradients, to a gradient for each input.
    /// Without it, the body is differentiated.
    pub gradient: Option<Arc<Graph>>,
}

pub(super) fn parameters<'a>(types: impl IntoIterator<Item = &'a TensorType>) -> Result<Vec<Expr>> {
    let declare =
        |(index, ty): (usize, &TensorType)| Expr::input(Input::Parameter(index), ty.clone());
    types.into_iter().enumerate().map(declare).collect()
}

fn argument<'a, T>(input: &Input, arguments: &'a [T]) -> Option<&'a T> {
    match input {
        Input::Parameter(index) => arguments.get(*index),
        _ => None,
    }
}

fn call(graph: &Graph, arguments: &[Expr]) -> Result<Vec<Expr>> {
    graph.instantiate(&|input| argument(input, arguments).cloned())
}

impl Composite {
    /// Records what `body` builds from parameters of the types of `inputs`.
    pub fn trace(
        name: &str,
        attributes: &[i64],
        inputs: &[&Expr],
        body: impl FnOnce(&[Expr]) -> Result<Vec<Expr>>,
    ) -> Result<Self> {
        let body = Arc::new(Graph::new(&body(&parameters(
            inputs.iter().map(|input| input.ty()),
        )?)?)?);
        Ok(Self {
            name: name.into(),
            attributes: attributes.into(),
            body,
            gradient: None,
        })
    }

    /// Records a rule that gives the gradient of each of `inputs`.
    pub fn with_gradient(
        self,
        inputs: &[&Expr],
        rule: impl FnOnce(&Backward<'_>) -> Result<Vec<Expr>>,
    ) -> Result<Self> {
        let results = || {
            self.body
                .outputs()
                .iter()
                .map(|&output| self.body.ty(output))
        };
        let all = parameters(
            inputs
                .iter()
                .map(|input| input.ty())
                .chain(results())
                .chain(results()),
        )?;
        let (inputs, rest) = all.split_at(inputs.len());
        let (outputs, gradients) = rest.split_at(rest.len() / 2);
        let gradient = Graph::new(&rule(&Backward {
            inputs,
            outputs,
            gradients,
        })?)?;
        Ok(Self {
            gradient: Some(Arc::new(gradient)),
            ..self
        })
    }

    /// Builds its body on these inputs.
    pub(crate) fn expand(&self, inputs: &[Expr]) -> Result<Vec<Expr>> {
        call(&self.body, inputs)
    }

    pub(super) fn bind(&self, value_of: &dyn Fn(&Symbol) -> Option<Len>) -> Result<Self> {
        let bind = |graph: &Arc<Graph>| graph.bind(value_of).map(Arc::new);
        let gradient = self.gradient.as_ref().map(bind).transpose()?;
        Ok(Self {
            body: bind(&self.body)?,
            gradient,
            ..self.clone()
        })
    }
}

impl Rules for Composite {
    fn name(&self) -> &str {
        &self.name
    }

    fn infer(&self, inputs: &[&TensorType]) -> Result<Vec<TensorType>> {
        for (input, ty) in self.body.inputs() {
            let fits = argument(input, inputs) == Some(&ty);
            ensure!(fits, Shape, "{} needs {input} to be {ty}", self.name);
        }
        Ok(self
            .body
            .outputs()
            .iter()
            .map(|&output| self.body.ty(output).clone())
            .collect())
    }

    fn gradient(&self, node: &Backward<'_>, input: usize) -> Result<Option<Expr>> {
        let rule = self.gradient.as_ref();
        let rule = rule.ok_or_else(|| error!(Unsupported, "{} has no gradient rule", self.name))?;
        let gradients = call(rule, &[node.inputs, node.outputs, node.gradients].concat())?;
        Ok(gradients.into_iter().nth(input))
    }

    fn cuts(&self, _: &[&TensorType], _: &[TensorType]) -> Vec<Cut> {
        Vec::new()
    }

    fn evaluate(&self, inputs: &[&Array], _: &[TensorType]) -> Result<Vec<Array>> {
        let value_of = |(input, _)| {
            argument(input, inputs)
                .map(|&array| array.clone())
                .ok_or_else(|| error!(Value, "{input} has no value"))
        };
        let arguments = self
            .body
            .inputs()
            .map(value_of)
            .collect::<Result<Vec<_>>>()?;
        self.body.interpret(&arguments, |node, operands| {
            interrupt::check()?;
            node.op.evaluate(operands)
        })
    }

    fn lengths_mut(&mut self) -> Vec<&mut Len> {
        Vec::new()
    }
}
