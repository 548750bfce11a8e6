//! Rewrites that make a graph smaller and change no bit.

mod loops;

use std::{collections::HashMap, sync::Arc};

use self::loops::UsedOutputs;
use crate::{
    Array, Bool, Graph, Node, Origin, Result, Value,
    ops::{Elementwise, Input, Matmul, Movement, Op, Source, swapped},
};

/// Inlines composites, merges equal nodes, takes the known branch of a `where`, folds transposes
/// into products, and drops what no output needs.
pub fn simplify(graph: &Graph) -> Result<Graph> {
    let mut simplifier = Simplifier::default();
    let outputs = simplifier.copy(graph, &[], None)?;
    Ok(simplifier.graph.with_outputs(outputs)?.pruned())
}

#[derive(Default)]
struct Simplifier {
    graph: Graph,
    known: HashMap<(Op, Vec<Value>), Vec<Value>>,
    /// The one element of each value that is the same constant throughout.
    uniform: HashMap<Value, Array>,
}

impl Simplifier {
    fn copy(
        &mut self,
        graph: &Graph,
        arguments: &[Value],
        caller: Option<&Arc<Origin>>,
    ) -> Result<Vec<Value>> {
        let mut copies: Vec<Vec<Value>> = Vec::with_capacity(graph.nodes().len());
        let used = UsedOutputs::of(graph);
        for node in graph.nodes() {
            let inputs: Vec<_> = node
                .inputs
                .iter()
                .map(|v| copies[v.node][v.output])
                .collect();
            let origin = caller.or(node.origin.as_ref());
            copies.push(match &node.op {
                Op::Composite(composite) => self.copy(&composite.body, &inputs, origin)?,
                Op::Scan(scan) => {
                    self.add_loop(scan, &inputs, used.of_loop(scan, node), [caller, origin])?
                }
                Op::Source(Source::Input(Input::Parameter(index), _))
                    if *index < arguments.len() =>
                {
                    vec![arguments[*index]]
                }
                op => self.add(op.clone(), inputs, origin)?,
            });
        }
        Ok(graph
            .outputs()
            .iter()
            .map(|v| copies[v.node][v.output])
            .collect())
    }

    fn producer(&self, value: Value) -> &Node {
        &self.graph.nodes()[value.node]
    }

    /// The matrix that `value` is the transpose of.
    fn transposed(&self, value: Value) -> Option<Value> {
        let node = self.producer(value);
        swaps_matrix_axes(&node.op).then(|| node.inputs[0])
    }

    fn add(
        &mut self,
        mut op: Op,
        mut inputs: Vec<Value>,
        origin: Option<&Arc<Origin>>,
    ) -> Result<Vec<Value>> {
        match &mut op {
            Op::Elementwise(Elementwise::StopGradient) => return Ok(inputs),
            Op::Elementwise(Elementwise::Select) => {
                if let Some(condition) = self.uniform.get(&inputs[0]) {
                    let holds = condition.elements::<Bool>()[0].0 != 0;
                    return Ok(vec![inputs[if holds { 1 } else { 2 }]]);
                }
            }
            Op::Movement(Movement::Reshape(shape)) => {
                if let Op::Movement(Movement::Reshape(_)) = self.producer(inputs[0]).op {
                    inputs[0] = self.producer(inputs[0]).inputs[0];
                }
                if *shape == self.graph.ty(inputs[0]).shape {
                    return Ok(inputs);
                }
            }
            Op::Matmul(Matmul {
                transpose_a,
                transpose_b,
                ..
            }) => {
                for (input, transposed) in inputs.iter_mut().zip([transpose_a, transpose_b]) {
                    if let Some(stored) = self.transposed(*input) {
                        (*input, *transposed) = (stored, !*transposed);
                    }
                }
            }
            // The transpose of a product multiplies the same pairs, in the same order.
            other if swaps_matrix_axes(other) => {
                if let Node {
                    op: Op::Matmul(product),
                    inputs: factors,
                    ..
                } = self.producer(inputs[0])
                {
                    op = Matmul {
                        transpose_a: !product.transpose_b,
                        transpose_b: !product.transpose_a,
                        ..*product
                    }
                    .into();
                    inputs = vec![factors[1], factors[0]];
                }
            }
            _ => {}
        }
        let key = (op, inputs);
        if let Some(outputs) = self.known.get(&key) {
            return Ok(outputs.clone());
        }
        let outputs = self
            .graph
            .push(key.0.clone(), key.1.clone(), origin.cloned())?;
        if let Some(element) = self.uniform_element(&key.0, &key.1) {
            self.uniform.insert(outputs[0], element);
        }
        self.known.insert(key, outputs.clone());
        Ok(outputs)
    }

    fn uniform_element(&self, op: &Op, inputs: &[Value]) -> Option<Array> {
        let elements = inputs
            .iter()
            .map(|input| self.uniform.get(input))
            .collect::<Option<Vec<_>>>()?;
        match op {
            Op::Source(Source::Constant(array)) if array.count() == 1 => array.reshape([]).ok(),
            Op::Movement(Movement::Reshape(_) | Movement::Broadcast(_)) => {
                Some(elements[0].clone())
            }
            Op::Elementwise(_) => op.evaluate_one(&elements).ok(),
            _ => None,
        }
    }
}

fn swaps_matrix_axes(op: &Op) -> bool {
    matches!(op, Op::Movement(Movement::Permute(order)) if order.len() >= 2 && *order == swapped(order.len()))
}
