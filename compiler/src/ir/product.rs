//! The matrix products and convolutions that a pass is built around.

use croton_graph::ops::{Convolution, ConvolutionForm, Precision};

use super::{Gemm, ImplicitGemm, SumOrder};
use crate::view::View;

/// Cores read a factor straight from memory, without packing it, if the result has a shorter side.
const LEAST_PACKED_SIDE: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Product {
    /// The two factors and the result, none empty. Each shows the elements of its level as if those
    /// lay side by side in a buffer.
    pub views: [View; 3],
    pub algorithm: Algorithm,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Algorithm {
    /// For cores. The factors are `[batch…, m, k]` and `[batch…, k, n]`, with any strides. Here
    /// and in a convolution, they are yet to be rounded to the precision.
    Matmul {
        order: SumOrder,
        precision: Precision,
    },
    /// For cores. The factors are the op's inputs, dense. Its images, read or written, lack only the
    /// padding that `op` names. For the weights, each `shard_len` images are a shard.
    Convolution { op: Convolution, shard_len: usize },
    /// For a grid.
    Gemm(Box<Gemm>),
    /// For a grid, in bfloat16 and TF32. Its factors come straight from memory, already rounded.
    Implicit(Box<ImplicitGemm>),
}

impl Product {
    /// About how often a prologue would compute each element of a factor, if it can have one.
    /// `block` is the target's [`product_block`](crate::Target::product_block).
    pub(crate) fn readings(&self, factor: usize, block: usize) -> Option<usize> {
        let view = &self.views[factor];
        let (needed, [m, n]) = match &self.algorithm {
            Algorithm::Convolution { op, .. } => {
                let is_features = op.form == ConvolutionForm::Features;
                return (factor == 0 && is_features && op.precision.is_full()).then_some(1);
            }
            Algorithm::Matmul { precision, .. } if !precision.is_full() => return None,
            Algorithm::Implicit(_) => return None,
            Algorithm::Gemm(gemm) => {
                let [batch, m, k, n] = gemm.lengths();
                (batch * k * [m, n][factor], [m, n])
            }
            Algorithm::Matmul { .. } => {
                let rank = view.axes.len();
                let sides = [2, 1].map(|back| self.views[2].axes[rank - back].len);
                let is_packed = sides.iter().all(|&side| side >= LEAST_PACKED_SIDE)
                    && view.axes[rank - 2..].iter().any(|axis| axis.stride == 1)
                    && view.axes.iter().all(|axis| axis.stride >= 0);
                is_packed.then_some((view.count(), sides))?
            }
        };
        Some(needed.div_ceil(view.distinct()) * [n, m][factor].div_ceil(block))
    }

    /// Cores finish a gradient by the weights in scattered pieces.
    pub(crate) fn takes_an_epilogue(&self) -> bool {
        !matches!(&self.algorithm, Algorithm::Convolution { op, .. } if op.form == ConvolutionForm::Weights)
    }
}
