//! Matrix products and convolutions on a GPU.
//!
//! The order of their sums may follow from their shapes, and from nothing else: the same product
//! must give the same bits wherever its factors lie.

use croton_graph::{
    DType, Node, Result, TensorType, Value,
    ops::{Convolution, ConvolutionForm, Elementwise, Matmul, Precision},
};

use super::{TENSOR_ALIGNMENT, draft::Item};
use crate::{
    gpu::kernel::{GpuKernel, Product},
    kernel::{Fused, Kernel},
    lower::Lowering,
    plan::Target,
    view::{Axis, View, coalesce, row_major},
};

/// A product with fewer blocks is cut along `k`, into pieces of at least so many terms.
const ENOUGH_BLOCKS: usize = 768;
const LEAST_TERMS: usize = 64;
/// A library may cut a product too, if it has room for the pieces.
const PIECES_IN_WORKSPACE: usize = 32;
const MAX_WORKSPACE: usize = 32 << 20;

/// The library's heuristic leaves most of a GPU idle on a float32 result that is smaller than this.
const LEAST_LIBRARY_RESULT: usize = 1 << 20;

/// The most columns of a factor that a warp can keep in its registers.
pub(super) const WIDEST_HEAD: usize = 128;
/// Past this many terms for each row, a product needs cutting along `k` to keep a GPU busy.
const MOST_TERMS_FOR_A_ROW: usize = 16;

/// Whether it is a stack of bfloat16 products such as attention makes. Those never go to the library,
/// whose order is its own, so that they give the same bits in a kernel of attention and alone.
pub(super) fn is_narrow_stack(op: Matmul, [a, b]: [&TensorType; 2]) -> bool {
    let (Ok(left), Ok(right)) = (a.fixed_shape(), b.fixed_shape()) else { return false };
    let [m, k, _, n] = op.axes(left.len());
    let [m, k, n] = [left[m], left[k], right[n]];
    (op.precision, a.dtype) == (Precision::BFloat16, DType::Float32)
        && left.len() > 2
        && left.iter().chain([&n]).all(|len| (1..1 << 30).contains(len))
        && (k <= WIDEST_HEAD || n <= WIDEST_HEAD && k <= m * MOST_TERMS_FOR_A_ROW)
}

impl Lowering<'_> {
    pub(in crate::lower) fn is_for_library(&self, op: Matmul, node: &Node) -> Result<bool> {
        let ty = &node.types[0];
        let is_small = ty.dtype == DType::Float32
            && op.precision.is_full()
            && ty.count().fixed()? < LEAST_LIBRARY_RESULT;
        let is_empty = node.inputs.iter().any(|&input| self.elements(input).count() == 0);
        Ok(self.target.has_library() && ty.dtype.is_float() && !is_small && !is_empty)
    }

    /// A product that is not empty, for the vendor's library or the tensor cores.
    pub(in crate::lower) fn library_matmul(&mut self, op: Matmul, node: &Node) -> Result<View> {
        let result = self.temporary_for(&node.types[0])?;
        let mut reads = Vec::new();
        for (&input, transposed) in node.inputs.iter().zip([op.transpose_a, op.transpose_b]) {
            let mut factor = self.library_factor(input, op.precision)?;
            if transposed {
                let rank = factor.axes.len();
                factor.axes.swap(rank - 2, rank - 1);
            }
            reads.push(factor);
        }
        let types = [0, 1].map(|input| self.graph.ty(node.inputs[input]));
        if self.target == Target::GpuWithTensorCores && is_narrow_stack(op, types) {
            self.launch(Kernel::Gpu(GpuKernel::StackedProduct), reads, vec![result.clone()]);
            return Ok(result);
        }
        let bytes = result.span().len().saturating_mul(PIECES_IN_WORKSPACE).min(MAX_WORKSPACE);
        let workspace = self.temporary(DType::UInt8, &[bytes]);
        let tf32 = op.precision == Precision::Tf32 && result.dtype == DType::Float32;
        let kernel = Kernel::Gpu(GpuKernel::LibraryProduct { tf32 });
        self.launch(kernel, reads, vec![result.clone(), workspace]);
        Ok(result)
    }

    /// Dense, aligned and rounded. The backward pass shares the forward pass's copy.
    pub(super) fn library_factor(&mut self, input: Value, precision: Precision) -> Result<View> {
        let (ty, key) = (self.graph.ty(input), (self.fusion.source(input), precision));
        if !self.factors.contains_key(&key) {
            let factor = if precision == Precision::BFloat16 && precision.rounds(ty.dtype) {
                let (wide, dtype) = (self.elements(input).clone(), DType::BFloat16);
                let narrow = self.temporary(dtype, &wide.shape());
                let cast = Fused::apply(wide.count(), Elementwise::Cast(dtype), 1, dtype);
                self.launch(Kernel::Fused(cast), vec![wide], vec![narrow.clone()]);
                narrow
            } else {
                let view = self.rounded(input, precision)?.map_or_else(|| self.dense(input), Ok)?;
                if view.offset.is_multiple_of(TENSOR_ALIGNMENT) { view } else { self.copy_of(view) }
            };
            self.factors.insert(key, factor);
        }
        Ok(View { axes: row_major(&ty.fixed_shape()?), ..self.factors[&key] })
    }

    pub(super) fn tiled_matmul(&mut self, reads: Vec<View>, result: &View, items: &mut Vec<Item>) {
        let operands = Product::of_matrices([&reads[0], &reads[1], result]).operands;
        self.tiled(operands, reads, result, items);
    }

    /// A convolution is a product whose indices each run over several axes, with one matrix for
    /// each group. The images' gradient is a product for each tap, and then a sum over the taps.
    pub(super) fn tiled_convolution(
        &mut self,
        op: &Convolution,
        mut reads: Vec<View>,
        result: &View,
        items: &mut Vec<Item>,
    ) {
        let shapes = op.arrange([&reads[0], &reads[1], result]).map(View::shape);
        let (window, groups) = (op.window, op.groups);
        let grouped = |shape: &[usize], at: usize| -> [Axis; 5] {
            let shape = [&shape[..at], &[groups, shape[at] / groups], &shape[at + 1..]].concat();
            let axes = row_major(&shape);
            std::array::from_fn(|axis| axes[axis])
        };
        let [image, image_group, channel, down, across] = grouped(&shapes[0], 1);
        let [weight_group, filter, in_filter @ ..] = grouped(&shapes[1], 0);
        let [example, feature_group, feature, row, column] = grouped(&shapes[2], 1);
        let sliding = |lens: [usize; 2], steps: [usize; 2]| {
            let stride = |axis: usize| [down, across][axis].stride * steps[axis] as isize;
            [0, 1].map(|axis| Axis { len: lens[axis], stride: stride(axis) })
        };
        let taps = [&[channel], &sliding(window.size, window.dilation)[..]].concat();
        let places = [&[image], &sliding([row.len, column.len], window.stride)[..]].concat();
        let weights = [vec![weight_group], vec![filter], in_filter.into()];
        let features = [vec![feature_group], vec![feature], vec![example, row, column]];
        reads.reverse();
        match op.form {
            ConvolutionForm::Features => {
                let patches = [vec![image_group], taps, places];
                self.tiled([weights, patches, features], reads, result, items);
            }
            ConvolutionForm::Weights => {
                let patches = [vec![image_group], places, taps];
                self.tiled([features, patches, weights], reads, result, items);
            }
            ConvolutionForm::Images(_) => {
                let (taps, positions) = (window.size[0] * window.size[1], row.len * column.len);
                let axes = row_major(&[image.len, groups, channel.len * taps, positions]);
                let patches = [vec![axes[1]], vec![axes[2]], vec![axes[0], axes[3]]];
                let shape = [shapes[0][0] * shapes[0][1], taps, row.len, column.len];
                let (by_tap, [group, filter, in_filter]) =
                    (self.temporary(result.dtype, &shape), weights);
                self.tiled([[group, in_filter, filter], features, patches], reads, &by_tap, items);
                let overlay = GpuKernel::Overlay(window);
                items.push(Item::kernel(overlay, vec![by_tap], vec![result.clone()]));
            }
        }
    }

    fn tiled(
        &mut self,
        operands: [[Vec<Axis>; 3]; 3],
        reads: Vec<View>,
        result: &View,
        items: &mut Vec<Item>,
    ) {
        let mut product = Product { operands: operands.map(|axes| axes.map(coalesce)), piece: 0 };
        let [_, _, k, _] = product.lengths();
        let pieces = (ENOUGH_BLOCKS / product.blocks()).min(k / LEAST_TERMS).max(1);
        product.piece = k.div_ceil(pieces).next_multiple_of(16);
        let pieces = k.div_ceil(product.piece);
        self.in_pieces((GpuKernel::Product(product), reads), pieces, result, items);
    }
}
