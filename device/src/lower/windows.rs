//! Lowers convolutions and poolings. Padding is mostly a copy before a convolution, or a view after it.

use croton_graph::{
    Node, Result,
    ops::{Convolution, ConvolutionForm, Pooling, Window},
};

use super::{Lowering, shards::Sharded};
use crate::{kernel::Kernel, view::View};

/// The CPU's kernel pads one group of one image at a time, in cache. That spares a pass over memory,
/// if each is small and the threads seldom share one.
const MAX_PADDED_BYTES: usize = 4 << 20;
const MIN_PADDED_UNITS: usize = 8;

/// The shape of some images, with their padding.
fn padded(mut shape: Vec<usize>, window: &Window) -> Vec<usize> {
    (0..2).for_each(|axis| shape[2 + axis] += window.padding[axis].iter().sum::<usize>());
    shape
}

/// Images of this `shape`, within their padding.
fn interior(padded: &View, shape: &[usize], window: &Window) -> View {
    let [[top, _], [left, _]] = window.padding;
    padded.slice(2, top, 1, shape[2]).slice(3, left, 1, shape[3])
}

impl Lowering<'_> {
    pub(super) fn convolution(
        &mut self,
        op: &Convolution,
        node: &Node,
        sharded: &Sharded<'_>,
    ) -> Result<View> {
        let (dtype, shape) = (node.types[0].dtype, node.types[0].fixed_shape()?);
        let mut reads = Vec::new();
        for &input in &node.inputs {
            let rounded = self.rounded(input, op.precision)?;
            reads.push(rounded.map_or_else(|| self.dense(input), Ok)?);
        }
        let makes_images = matches!(op.form, ConvolutionForm::Images(_));
        let whole = padded(reads[0].shape(), &op.window);
        let unit_bytes = whole[1..].iter().product::<usize>() / op.groups * dtype.size();
        let is_worth_it = match op.form {
            ConvolutionForm::Features => {
                whole[0] * op.groups >= MIN_PADDED_UNITS && unit_bytes <= MAX_PADDED_BYTES
            }
            // With a filter to a group, as when depthwise. It holds the features beside the images.
            ConvolutionForm::Weights => {
                shape[0] == op.groups
                    && op.groups >= MIN_PADDED_UNITS
                    && 2 * unit_bytes <= MAX_PADDED_BYTES
            }
            ConvolutionForm::Images(_) => false,
        };
        let pads_itself = is_worth_it && !self.target.is_gpu() && reads[0].count() > 0;
        if !makes_images && !pads_itself && whole != reads[0].shape() {
            let (images, zeros) = (self.temporary(dtype, &whole), self.zeros(dtype, &whole));
            self.copy(zeros, images.clone());
            let inner = interior(&images, &reads[0].shape(), &op.window);
            self.copy(std::mem::replace(&mut reads[0], images), inner);
        }
        if reads.iter().any(|view| view.count() == 0) {
            return Ok(self.zeros(dtype, &shape));
        }
        let chain = sharded.shard_len(whole[0]);
        let mut rest = op.clone();
        if !self.target.is_gpu() && !pads_itself {
            rest.window.padding = [[0; 2]; 2];
        }
        let kernel = Kernel::Convolution { op: rest, chain };
        if !makes_images {
            return self.kernel_for(node, kernel, reads);
        }
        let images = self.temporary(dtype, &padded(shape.clone(), &op.window));
        self.launch(kernel, reads, vec![images.clone()]);
        Ok(interior(&images, &shape, &op.window))
    }

    pub(super) fn pooling(&mut self, op: &Pooling, node: &Node) -> Result<View> {
        let reads = node.inputs.iter().map(|&input| self.dense(input)).collect::<Result<_>>()?;
        self.kernel_for(node, Kernel::Pooling(op.clone()), reads)
    }
}
