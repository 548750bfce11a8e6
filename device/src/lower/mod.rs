//! Lowers a graph to steps over tensors that have no memory yet.
//!
//! Each tensor gets its value once, so to put one inside another, as a part of a concatenation, is
//! always safe. Only a tensor that is put inside an input needs a check.

mod fusion;
mod gpu;
mod group;
mod ops;
mod outputs;
mod shards;
mod windows;

use std::collections::HashMap;

use croton_graph::{Array, DType, Graph, Result, TensorType, Value, ops::Precision};
use fusion::{Fusion, Role};
pub use gpu::TENSOR_ALIGNMENT;

use crate::{
    kernel::{Fused, Kernel},
    plan::{Action, Step, Target},
    view::View,
};

pub enum Home {
    /// The buffer of the graph's input with this index.
    Input(usize),
    Constant(Array),
    Scratch,
    /// At a byte offset in an input, or in a later tensor.
    Within(usize, usize),
}

pub struct Tensor {
    pub bytes: usize,
    pub home: Home,
}

pub struct Lowered {
    pub steps: Vec<Step>,
    pub tensors: Vec<Tensor>,
    pub input_count: usize,
}

/// For each tensor, the outermost one that holds it, and its offset there.
pub fn outermost(tensors: &[Tensor]) -> Vec<(usize, usize)> {
    let mut places: Vec<_> = (0..tensors.len()).map(|tensor| (tensor, 0)).collect();
    for (index, tensor) in tensors.iter().enumerate().rev() {
        if let Home::Within(outer, offset) = tensor.home {
            places[index] = (places[outer].0, places[outer].1 + offset);
        }
    }
    places
}

/// `targets` holds, for each output, the input that it overwrites.
pub fn lower(graph: &Graph, targets: &[Option<usize>], target: Target) -> Result<Lowered> {
    let graph = &*shards::expand(graph, target.is_gpu())?;
    let mut lowering = Lowering {
        graph,
        target,
        fusion: if target.is_gpu() { Fusion::none(graph) } else { Fusion::new(graph) },
        views: vec![Vec::new(); graph.nodes().len()],
        dense_copies: HashMap::new(),
        factors: HashMap::new(),
        attentions: gpu::Attentions::of(graph, target),
        inputs: Vec::new(),
        tensors: Vec::new(),
        steps: Vec::new(),
    };
    for (index, node) in graph.nodes().iter().enumerate() {
        let role = lowering.fusion.roles[index];
        let views = match role {
            Role::Alone if let Some(view) = lowering.attention(index)? => Ok(vec![view]),
            Role::Alone => lowering.alone(node),
            Role::Root => lowering.group(index).map(|view| vec![view]),
            Role::Alias | Role::Unused | Role::Recomputed | Role::Member { .. } => continue,
        };
        lowering.views[index] = views.map_err(|error| node.blame(error))?;
    }
    lowering.outputs(targets)?;
    let Lowering { steps, tensors, inputs, .. } = lowering;
    Ok(Lowered { steps, tensors, input_count: inputs.len() })
}

struct Lowering<'a> {
    graph: &'a Graph,
    target: Target,
    fusion: Fusion,
    /// Where the outputs of each node are, if they are in memory.
    views: Vec<Vec<View>>,
    dense_copies: HashMap<Value, View>,
    /// Values in the form that a library's products take.
    factors: HashMap<(Value, Precision), View>,
    attentions: gpu::Attentions,
    /// The tensor of each input.
    inputs: Vec<usize>,
    tensors: Vec<Tensor>,
    steps: Vec<Step>,
}

impl Lowering<'_> {
    fn tensor(&mut self, home: Home, dtype: DType, shape: &[usize]) -> View {
        let view = View::dense(self.tensors.len(), dtype, shape);
        self.tensors.push(Tensor { bytes: view.span().len(), home });
        view
    }

    fn temporary(&mut self, dtype: DType, shape: &[usize]) -> View {
        self.tensor(Home::Scratch, dtype, shape)
    }

    fn temporary_for(&mut self, ty: &TensorType) -> Result<View> {
        Ok(self.temporary(ty.dtype, &ty.fixed_shape()?))
    }

    fn constant(&mut self, array: Array) -> View {
        self.tensor(Home::Constant(array.clone()), array.dtype(), array.shape())
    }

    /// Whether a view is the whole of a tensor that may still be put inside another.
    fn is_movable(&self, view: &View) -> bool {
        let tensor = &self.tensors[view.buffer];
        matches!(tensor.home, Home::Scratch) && view.is_dense() && view.span() == (0..tensor.bytes)
    }

    /// A value's elements in row-major order, though perhaps in another shape.
    fn elements(&self, value: Value) -> &View {
        let Value { node, output } = self.fusion.source(value);
        &self.views[node][output]
    }

    /// A value in its own shape, with any strides.
    fn strided(&mut self, value: Value) -> Result<View> {
        match self.elements(value).reshape(&self.graph.ty(value).fixed_shape()?) {
            Some(view) => Ok(view),
            None => self.dense(value),
        }
    }

    /// A value in its own shape, in row-major order.
    fn dense(&mut self, value: Value) -> Result<View> {
        let mut view = self.elements(value).clone();
        if !view.is_dense() {
            let source = self.fusion.source(value);
            view = self.dense_copies.get(&source).cloned().unwrap_or_else(|| self.copy_of(view));
            self.dense_copies.insert(source, view.clone());
        }
        let shape = self.graph.ty(value).fixed_shape()?;
        Ok(View { offset: view.offset, ..View::dense(view.buffer, view.dtype, &shape) })
    }

    fn copy_of(&mut self, view: View) -> View {
        let copy = self.temporary(view.dtype, &view.shape());
        self.copy(view, copy.clone());
        copy
    }

    fn copy(&mut self, from: View, to: View) {
        self.launch(Kernel::Fused(Fused::copy(to.count())), vec![from], vec![to]);
    }

    /// Adds a kernel that cannot fail, unless it has nothing to write.
    fn launch(&mut self, kernel: Kernel, reads: Vec<View>, writes: Vec<View>) {
        if writes.iter().any(|view| view.count() > 0) {
            self.steps.push(Step { action: Action::Launch(kernel, None), reads, writes });
        }
    }
}
