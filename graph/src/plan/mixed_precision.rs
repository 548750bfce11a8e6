//! Mixed precision: which of a graph's values are rounded to bfloat16.
//!
//! It decides bits, so it reads only the graph. Arithmetic stays in float32: a rounded value is a cast
//! to bfloat16, and its readers take a cast back. A compiler then stores the two bytes, and computes
//! the float32s again wherever it needs them. docs/numerics.md states the rules.

use std::{collections::HashMap, sync::Arc};

use crate::{
    DType, Graph, Node, Origin, Result, Value,
    ops::{
        AttentionForm, BinaryOp, ConvolutionForm, Elementwise, Movement, Op, Precision, ReduceOp,
        Reduction, Source,
    },
};

/// Rounds the activations between bfloat16 products, and sums a tensor-core convolution's features
/// channels-last. The graph has no composites.
pub fn mixed_precision(graph: Graph) -> Result<Graph> {
    if graph.nodes().iter().all(|node| precision(node).is_full()) {
        return Ok(graph);
    }
    let rounded = Analysis::of(&graph).rounded();
    let mut rewriter = Rewriter::default();
    for (node, is_rounded) in graph.nodes().iter().zip(rounded) {
        rewriter.copy(&graph, node, is_rounded)?;
    }
    let outputs = graph.outputs().iter().map(|&output| rewriter.wide(output));
    let outputs = outputs.collect::<Result<_>>()?;
    rewriter.graph.with_outputs(outputs)
}

/// What a node rounds its factors to.
fn precision(node: &Node) -> Precision {
    let asked = match &node.op {
        Op::Matmul(op) => op.precision,
        Op::Convolution(op) => op.precision,
        Op::Attention(op) => op.precision,
        _ => return Precision::Float32,
    };
    asked.of(node.types[0].dtype)
}

fn is_product(node: &Node) -> bool {
    precision(node) == Precision::BFloat16
}

fn has_rows(node: &Node) -> bool {
    let mut lengths = node.types.iter().flat_map(|ty| &ty.shape);
    lengths.any(|len| len.per_row().is_some())
}

/// What a reader does with a value.
#[derive(Clone, Copy, PartialEq)]
enum Use {
    Factor,
    Pooled,
    Summed,
    Other,
}

struct Analysis<'a> {
    nodes: &'a [Node],
    /// The nodes that read each node. `None` is an output of the graph.
    readers: Vec<Vec<Option<usize>>>,
    /// Whether a node is one float32 tensor that has the batch's rows and depends on a product.
    is_activation: Vec<bool>,
}

impl<'a> Analysis<'a> {
    fn of(graph: &'a Graph) -> Self {
        let nodes = graph.nodes();
        let mut readers = vec![Vec::new(); nodes.len()];
        let (mut follows_a_product, mut is_activation) = (Vec::new(), Vec::new());
        for (index, node) in nodes.iter().enumerate() {
            let mut follows = is_product(node);
            for input in &node.inputs {
                readers[input.node].push(Some(index));
                follows |= follows_a_product[input.node];
            }
            let is_float32 = matches!(&node.types[..], [ty] if ty.dtype == DType::Float32);
            follows_a_product.push(follows);
            is_activation.push(follows && is_float32 && has_rows(node));
        }
        for output in graph.outputs() {
            readers[output.node].push(None);
        }
        Self {
            nodes,
            readers,
            is_activation,
        }
    }

    fn rounded(&self) -> Vec<bool> {
        let mut rounded = vec![false; self.nodes.len()];
        // Where two products meet in a sum, the earlier has to be stored, and so is rounded alone.
        let mut in_an_epilogue = rounded.clone();
        for (index, node) in self.nodes.iter().enumerate().rev() {
            match &node.op {
                _ if !self.is_activation[index] => {}
                Op::Attention(op) if is_product(node) => {
                    rounded[index] = op.form != AttentionForm::Mask
                }
                _ if is_product(node) => {
                    rounded[self.end_of_epilogue(index, &mut in_an_epilogue)] = true
                }
                Op::Movement(Movement::Reshape(_)) => {}
                _ => rounded[index] = self.is_shared(index),
            }
        }
        rounded
    }

    /// Follows a product's result through a bias, a residual and a residual's mask, while each is
    /// the only reader of the last.
    fn end_of_epilogue(&self, product: usize, taken: &mut [bool]) -> usize {
        let (mut current, mut end, mut has_residual) = (product, product, false);
        while let [Some(reader)] = self.readers[current][..]
            && !std::mem::replace(&mut taken[reader], true)
        {
            let Node { op, inputs, .. } = &self.nodes[reader];
            let other = inputs.iter().rfind(|input| input.node != current);
            match (op, other.map(|other| other.node)) {
                (Op::Movement(Movement::Reshape(_)), _) => {}
                (
                    Op::Elementwise(Elementwise::Binary(BinaryOp::Add | BinaryOp::Sub)),
                    Some(other),
                ) if self.is_activation[other] || self.is_bias(other) => {
                    has_residual |= self.is_activation[other];
                    end = reader;
                }
                (Op::Elementwise(Elementwise::Select), Some(other))
                    if has_residual && self.is_zeros(other) =>
                {
                    end = reader
                }
                _ => break,
            }
            current = reader;
        }
        end
    }

    /// What a node repeats, if it is a broadcast.
    fn repeated(&self, node: usize) -> Option<&Node> {
        let Node { op, inputs, .. } = &self.nodes[node];
        matches!(op, Op::Movement(Movement::Broadcast(_))).then(|| &self.nodes[inputs[0].node])
    }

    /// One vector for all rows. A mask is not, and its lowest float32 would round to an infinity.
    fn is_bias(&self, node: usize) -> bool {
        self.repeated(node).is_some_and(|vector| {
            let long_axes = vector.types[0].shape.iter().filter(|len| !len.is_one());
            !has_rows(vector) && long_axes.count() <= 1
        })
    }

    fn is_zeros(&self, node: usize) -> bool {
        self.repeated(node).is_some_and(|mut source| {
            while let Op::Movement(Movement::Reshape(_)) = source.op {
                source = &self.nodes[source.inputs[0].node];
            }
            let is_zero = |bytes: &[u8]| bytes.iter().all(|&byte| byte == 0);
            matches!(&source.op, Op::Source(Source::Constant(array)) if is_zero(array.bytes()))
        })
    }

    /// Whether a value is pooled, or is a factor that sums read too, and has no other use. Others
    /// could tell: the gradient of a maximum looks for the element that equals it.
    fn is_shared(&self, node: usize) -> bool {
        let (mut uses, mut pending) = (Vec::new(), vec![node]);
        while let Some(read) = pending.pop() {
            for &reader in &self.readers[read] {
                match reader.map(|index| (index, &self.nodes[index])) {
                    Some((index, node))
                        if matches!(node.op, Op::Movement(Movement::Reshape(_))) =>
                    {
                        pending.push(index)
                    }
                    Some((_, node)) => uses.push(self.use_by(node, read)),
                    None => return false,
                }
            }
        }
        let has = |wanted: Use| uses.contains(&wanted);
        !has(Use::Other) && (has(Use::Pooled) || has(Use::Factor) && has(Use::Summed))
    }

    fn use_by(&self, reader: &Node, read: usize) -> Use {
        let mut inputs = reader.inputs.iter().map(|input| input.node);
        match &reader.op {
            Op::Attention(op)
                if inputs
                    .clone()
                    .skip(op.form.inputs_before_mask())
                    .any(|x| x == read) =>
            {
                Use::Other
            }
            _ if is_product(reader) => Use::Factor,
            Op::Pooling(_) => Use::Pooled,
            Op::Reduction(Reduction::Reduce {
                op: ReduceOp::Sum, ..
            }) => Use::Summed,
            Op::Elementwise(Elementwise::Binary(BinaryOp::Add))
                if inputs.all(|input| self.is_activation[input]) =>
            {
                Use::Summed
            }
            _ => Use::Other,
        }
    }
}

#[derive(Default)]
struct Rewriter {
    graph: Graph,
    /// The new outputs of each old node. A rounded one is bfloat16 here.
    made: Vec<Vec<Value>>,
    is_rounded: Vec<bool>,
    is_channels_last: Vec<bool>,
    casts: HashMap<Value, Value>,
}

impl Rewriter {
    fn push(&mut self, op: Op, input: Value, origin: &Option<Arc<Origin>>) -> Result<Value> {
        Ok(self.graph.push(op, vec![input], origin.clone())?[0])
    }

    /// From float32 to bfloat16, or back. Each value is cast once.
    fn cast(&mut self, value: Value, dtype: DType) -> Result<Value> {
        if let Some(&known) = self.casts.get(&value) {
            return Ok(known);
        }
        let origin = self.graph.nodes()[value.node].origin.clone();
        let cast = self.push(Elementwise::Cast(dtype).into(), value, &origin)?;
        self.casts.insert(value, cast);
        Ok(cast)
    }

    /// An old value, in its old dtype.
    fn wide(&mut self, old: Value) -> Result<Value> {
        let new = self.made[old.node][old.output];
        match self.is_rounded[old.node] {
            true => self.cast(new, DType::Float32),
            false => Ok(new),
        }
    }

    fn copy(&mut self, old: &Graph, node: &Node, is_rounded: bool) -> Result<()> {
        let any_input = |flags: &[bool]| node.inputs.iter().any(|input| flags[input.node]);
        let is_pad = |input: &Value| {
            let producer = &old.nodes()[input.node];
            matches!(producer.op, Op::Movement(Movement::Pad { .. }))
        };
        let of_rounded = node.inputs.iter().all(|input| self.is_rounded[input.node]);
        let stays_narrow = of_rounded
            && match node.op {
                Op::Movement(_) => true,
                // The gradient of a split.
                Op::Elementwise(Elementwise::Binary(BinaryOp::Add)) => {
                    node.inputs.iter().any(is_pad)
                }
                _ => false,
            };
        let is_rounded = is_rounded || of_rounded && matches!(node.op, Op::Pooling(_));
        let of_channels_last = any_input(&self.is_channels_last);
        self.is_channels_last.push(match &node.op {
            Op::Convolution(op) => {
                op.form != ConvolutionForm::Weights && !precision(node).is_full()
            }
            Op::Elementwise(_) | Op::Pooling(_) => of_channels_last,
            _ => false,
        });

        let input = |&input: &Value| match stays_narrow {
            true => Ok(self.made[input.node][input.output]),
            false => self.wide(input),
        };
        let mut inputs = node.inputs.iter().map(input).collect::<Result<Vec<_>>>()?;
        let mut op = node.op.clone();
        if let Op::Reduction(Reduction::Reduce { axes, .. }) = &mut op
            && of_channels_last
            && matches!(axes[..], [2, 3] | [0, 2, 3])
        {
            let channels_last = Movement::Permute(vec![0, 2, 3, 1]).into();
            inputs[0] = self.push(channels_last, inputs[0], &node.origin)?;
            axes.iter_mut()
                .for_each(|axis| *axis = axis.saturating_sub(1));
        }
        let mut outputs = self.graph.push(op, inputs, node.origin.clone())?;
        if is_rounded && !stays_narrow {
            outputs[0] = self.cast(outputs[0], DType::BFloat16)?;
        }
        self.made.push(outputs);
        self.is_rounded.push(is_rounded || stays_narrow);
        Ok(())
    }
}
