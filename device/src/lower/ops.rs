//! Lowers the nodes that are not fused: each becomes a view, a kernel or a step on the host.

use croton_graph::{
    Array, DType, Node, Result, Scalar, Value,
    ops::{
        Elementwise, Index, Matmul, Movement, Op, Part, Placed, Precision, Reduction, Source,
        Stride,
    },
};

use super::{Home, Lowering, TENSOR_ALIGNMENT, fusion::is_real, shards::Sharded};
use crate::{
    gpu::kernel::GpuKernel,
    kernel::{Fused, Kernel, Scan},
    plan::{Action, Step},
    view::View,
};

impl Lowering<'_> {
    pub(super) fn alone(&mut self, node: &Node) -> Result<Vec<View>> {
        if let (Op::Custom(op), true) = (&node.op, self.target.is_gpu())
            && let Some(source) = op.kernel_source(&self.graph.input_types(node))?
        {
            return self
                .step_for(node, Action::Launch(Kernel::Gpu(GpuKernel::Custom(source)), None));
        }
        let sharded = Sharded::of(self.graph, node);
        let real = is_real(self.graph, node);
        Ok(vec![match sharded.op {
            Op::Source(source) => self.source(source, node)?,
            Op::Movement(movement) => self.movement(movement, node)?,
            Op::Matmul(matmul) => self.matmul(*matmul, node, &sharded)?,
            Op::Convolution(convolution) => self.convolution(convolution, node, &sharded)?,
            Op::Pooling(pooling) => self.pooling(pooling, node)?,
            Op::Index(index) if real || matches!(index, Index::Gather(_)) => {
                self.index(index, node, &sharded)?
            }
            &Op::Reduction(Reduction::Arg { largest, axis }) => {
                self.scan(Scan::Arg { largest }, axis, node)?
            }
            &Op::Reduction(Reduction::Cumsum { axis }) if real => {
                self.scan(Scan::Cumsum, axis, node)?
            }
            Op::Placed(Placed::Send { channel, to }) => {
                return self.step_for(node, Action::Send { channel: *channel, to: to.clone() });
            }
            &Op::Placed(Placed::Receive { channel, from, .. }) => {
                let received = self.step_for(node, Action::Receive { channel, from })?.remove(0);
                self.admit(received)
            }
            _ => return self.step_for(node, Action::Portable(Box::new(node.clone()))),
        }])
    }

    /// Adds a step that reads the node's inputs and writes its outputs, all dense.
    fn step_for(&mut self, node: &Node, action: Action) -> Result<Vec<View>> {
        let reads = node.inputs.iter().map(|&input| self.dense(input)).collect::<Result<_>>()?;
        let writes =
            node.types.iter().map(|ty| self.temporary_for(ty)).collect::<Result<Vec<_>>>()?;
        self.steps.push(Step { action, reads, writes: writes.clone() });
        Ok(writes)
    }

    /// Bytes from outside may spell true in any way, while kernels need 0 and 1.
    fn admit(&mut self, view: View) -> View {
        if view.dtype != DType::Bool {
            return view;
        }
        let fused = Fused::apply(view.count(), Elementwise::Cast(DType::Bool), 1, DType::Bool);
        let clean = self.temporary(DType::Bool, &view.shape());
        self.launch(Kernel::Fused(fused), vec![view], vec![clean.clone()]);
        clean
    }

    pub(super) fn zeros(&mut self, dtype: DType, shape: &[usize]) -> View {
        self.constant(Array::full(dtype, &[], Scalar::Unsigned(0))).repeat(shape)
    }

    /// Adds a kernel that writes the node's one output.
    pub(super) fn kernel_for(
        &mut self,
        node: &Node,
        kernel: Kernel,
        reads: Vec<View>,
    ) -> Result<View> {
        let result = self.temporary_for(&node.types[0])?;
        self.launch(kernel, reads, vec![result.clone()]);
        Ok(result)
    }

    fn source(&mut self, source: &Source, node: &Node) -> Result<View> {
        match source {
            Source::Input(_, ty) => {
                let home = Home::Input(self.inputs.len());
                let view = self.tensor(home, ty.dtype, &ty.fixed_shape()?);
                self.inputs.push(view.buffer);
                Ok(self.admit(view))
            }
            Source::Constant(_) | Source::Length(_) => {
                Ok(self.constant(node.op.evaluate_one(&[])?))
            }
            Source::Iota { start, .. } => {
                self.kernel_for(node, Kernel::Iota { start: *start }, Vec::new())
            }
            Source::Random { key, whole, part } => {
                let shape = whole.fixed_shape()?;
                let count_from = |axis: usize| shape[axis..].iter().product::<usize>();
                let (run, period) = match part {
                    None => (0..count_from(0), 0),
                    Some(Part { axis, range }) => {
                        let inner = count_from(axis + 1);
                        let start = range.start.wrapping_mul(inner);
                        (start..start.saturating_add(range.len() * inner), count_from(*axis))
                    }
                };
                let stream = self.dense(node.inputs[0])?;
                self.kernel_for(node, Kernel::Random { key: *key, run, period }, vec![stream])
            }
        }
    }

    fn movement(&mut self, movement: &Movement, node: &Node) -> Result<View> {
        let (x, ty) = (node.inputs[0], &node.types[0]);
        let shape = ty.fixed_shape()?;
        let length = |value: Value, axis: usize| self.graph.ty(value).shape[axis].fixed();
        // The start of an empty run may be anything, even negative.
        let part = |view: &View, stride: &Stride, len: usize| {
            let start = if len == 0 { 0 } else { stride.start.fixed()? };
            Ok(view.slice(stride.axis, start, stride.step as isize, len))
        };
        match movement {
            Movement::Reshape(_) => Ok(self.elements(x).clone()),
            Movement::Permute(order) => Ok(self.strided(x)?.permute(order)),
            Movement::Broadcast(_) => Ok(self.strided(x)?.broadcast(&shape)),
            Movement::Slice { stride, .. } => part(&self.strided(x)?, stride, shape[stride.axis]),
            Movement::Pad { stride, .. } => {
                let len = length(x, stride.axis)?;
                if self.target.is_gpu()
                    && let (1, Ok(start)) = (stride.step, stride.start.fixed())
                    && let Some(padded) = self.pad_by_choice(x, stride.axis, start, &shape)?
                {
                    return Ok(padded);
                }
                let (padded, zeros) =
                    (self.temporary(ty.dtype, &shape), self.zeros(ty.dtype, &shape));
                self.copy(zeros, padded.clone());
                self.copy(self.elements(x).clone(), part(&padded, stride, len)?);
                Ok(padded)
            }
            &Movement::Concat { axis } => {
                let lengths = node.inputs.iter().map(|&input| length(input, axis));
                let lengths = lengths.collect::<Result<Vec<_>>>()?;
                let whole = self.temporary(ty.dtype, &shape);
                let mut start = 0;
                for (&input, len) in node.inputs.iter().zip(lengths) {
                    let (from, to) =
                        (self.elements(input).clone(), whole.slice(axis, start, 1, len));
                    let is_aligned =
                        !self.target.is_gpu() || to.offset.is_multiple_of(TENSOR_ALIGNMENT);
                    if is_aligned && to.is_dense() && self.is_movable(&from) {
                        self.tensors[from.buffer].home = Home::Within(to.buffer, to.offset);
                    } else {
                        self.copy(from, to);
                    }
                    start += len;
                }
                Ok(whole)
            }
        }
    }

    /// A dense copy of a product's input, if this precision changes it.
    pub(super) fn rounded(&mut self, input: Value, precision: Precision) -> Result<Option<View>> {
        let ty = self.graph.ty(input);
        if !precision.rounds(ty.dtype) {
            return Ok(None);
        }
        let (exact, rounded) = (self.dense(input)?, self.temporary_for(ty)?);
        self.launch(Kernel::Round(precision), vec![exact], vec![rounded.clone()]);
        Ok(Some(rounded))
    }

    fn matmul(&mut self, matmul: Matmul, node: &Node, sharded: &Sharded<'_>) -> Result<View> {
        let ty = &node.types[0];
        let rank = ty.rank();
        if self.is_for_library(matmul, node)? {
            return self.library_matmul(matmul, node);
        }
        let mut factor = |input: Value| {
            self.rounded(input, matmul.precision)?.map_or_else(|| self.strided(input), Ok)
        };
        let (mut a, mut b) = (factor(node.inputs[0])?, factor(node.inputs[1])?);
        for (view, transposed) in [(&mut a, matmul.transpose_a), (&mut b, matmul.transpose_b)] {
            if transposed {
                view.axes.swap(rank - 2, rank - 1);
            }
        }
        match a.axes[rank - 1].len {
            0 => Ok(self.zeros(ty.dtype, &ty.fixed_shape()?)),
            k => self.kernel_for(node, Kernel::Matmul { chain: sharded.shard_len(k) }, vec![a, b]),
        }
    }

    fn scan(&mut self, scan: Scan, axis: usize, node: &Node) -> Result<View> {
        let x = self.dense(node.inputs[0])?;
        let shape = x.shape();
        let folded =
            [shape[..axis].iter().product(), shape[axis], shape[axis + 1..].iter().product()];
        let x = View { offset: x.offset, ..View::dense(x.buffer, x.dtype, &folded) };
        self.kernel_for(node, Kernel::Scan(scan), vec![x])
    }

    fn index(&mut self, index: &Index, node: &Node, sharded: &Sharded<'_>) -> Result<View> {
        let shape_of = |input: usize| self.graph.ty(node.inputs[input]).fixed_shape();
        let kernel = match *index {
            Index::Gather(indexing) => {
                Kernel::Gather { indexing, layout: indexing.layout(&shape_of(0)?, &shape_of(1)?) }
            }
            Index::ScatterAdd { indexing, .. } => {
                let layout = indexing.layout(&node.types[0].fixed_shape()?, &shape_of(1)?);
                Kernel::ScatterAdd { indexing, layout, chain: sharded.shard_len(layout.picks) }
            }
        };
        // It runs even if its output is empty, since an index may still be out of range.
        Ok(self.step_for(node, Action::Launch(kernel, Some(Box::new(node.clone()))))?.remove(0))
    }
}
