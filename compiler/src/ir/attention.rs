//! The kernels of an attention, which keep its scores out of memory.

use croton_graph::{
    DType, TensorType,
    ops::{self, BlockedSoftmax},
};

use crate::{target::Target, view::View};

/// Cores take float32 op by op where their vectors, which run across queries, or their threads, which
/// take a head of the keys each, would be mostly idle.
const LEAST_QUERIES: usize = 48;
const LEAST_KEY_HEADS: usize = 8;
const MOST_QUERIES_IN_ONE_PASS: usize = 256;

/// Its factors and results are stacks `[outer, inner, rows, width]`, in bfloat16 if it is blocked, and
/// else in float32. Their rows are dense and start on 16 bytes, and their other strides are positive.
/// A query's statistics are two float32s: if it is blocked, its log-sum-exp and what rounding took from
/// that, and else its highest score and its total.
///
/// Every part reads the query, the key and the value first. Last it reads any mask, which has the
/// scores' shape and any strides, and then any seeds. On tensor cores a mask of bools comes packed.
#[derive(Clone, Debug)]
pub struct Attention {
    pub op: ops::Attention,
    pub part: AttentionPart,
    /// The device, if the kernel is for its tensor cores.
    pub tensor_cores: Option<Target>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AttentionPart {
    /// Writes the result and the statistics.
    Forward,
    /// For cores. Reads the result's gradient, the result and the statistics. Writes the gradients by
    /// the query, the key and the value, and perhaps the mask's.
    Backward,
    /// For a grid. Reads the same. Writes the query's gradient, a workspace, and perhaps the mask's.
    ToQueries,
    /// For a grid. Reads the result's gradient, that workspace and the statistics. Writes the gradients
    /// by the key and the value.
    ToKeys,
    /// For Hopper, in place of those two. Reads what the first does, and writes the three gradients and
    /// a workspace: a float32 for each of 64 columns of a head's queries, on each multiprocessor.
    OnePass,
}

impl Attention {
    /// The float32s of the workspace for each query, in whole blocks.
    pub const WORKSPACE_WIDTH: usize = 4;
    /// Of shared memory, beside the tiles.
    pub const SPARE_BYTES: usize = 3072;

    /// The dtype of the stacks, if the target has kernels for this op.
    pub fn dtype_on(target: &Target, op: ops::Attention, inputs: &[&TensorType]) -> Option<DType> {
        if op.is_blocked(inputs) {
            return Some(DType::BFloat16);
        }
        let [query, key, value] = [0, 1, 2].map(|at| inputs[at].fixed_shape().ok());
        let (query, key, value, stack) = (query?, key?, value?, inputs[0].rank() - 2);
        let fits = !target.is_grid()
            && inputs[0].dtype == DType::Float32
            && op.precision.is_full()
            && query[stack] >= LEAST_QUERIES
            && key[..stack].iter().product::<usize>() >= LEAST_KEY_HEADS
            && [query, value]
                .iter()
                .all(|shape| (1..=BlockedSoftmax::WIDEST).contains(&shape[stack + 1]));
        fits.then_some(DType::Float32)
    }

    /// The positions of the mask and the seeds among so many reads.
    pub fn mask_and_seeds(&self, reads: usize) -> (Option<usize>, Option<usize>) {
        let forward = self.part == AttentionPart::Forward;
        let mut rest = if forward { 3 } else { 6 }..reads;
        let seeds = self.op.dropout.and_then(|_| rest.next_back());
        (rest.next(), seeds)
    }

    pub fn softmax(&self, reads: &[View]) -> BlockedSoftmax {
        let (mask, _) = self.mask_and_seeds(reads.len());
        BlockedSoftmax::new(self.op, mask.map(|at| reads[at].dtype))
    }

    /// The shared memory that a block of rows takes.
    pub fn tile_bytes(width: usize) -> usize {
        BlockedSoftmax::BLOCK * width.next_multiple_of(64) * size_of::<u16>()
    }

    /// Whether a multiprocessor should take a whole head, and make its weights only once. That needs
    /// enough heads, and pays only where the two kernels would wait for memory.
    pub fn suits_one_pass(target: &Target, shape: AttentionShape) -> bool {
        target.has_wgmma
            && shape.group == 1
            && shape.width.max(shape.value_width) <= BlockedSoftmax::BLOCK
            && shape.queries <= MOST_QUERIES_IN_ONE_PASS
            && 10 * shape.heads >= 7 * shape.heads.next_multiple_of(target.processors)
    }

    /// Whether there is room for the three tiles that a warpgroup keeps, and two stages of two.
    pub fn fits_tensor_cores(target: &Target, width: usize, value_width: usize) -> bool {
        let tiles = 3 * Self::tile_bytes(width) + 4 * Self::tile_bytes(value_width);
        target.has_tensor_cores && tiles + Self::SPARE_BYTES <= target.shared_bytes
    }
}

/// The lengths of an attention, from the views that its kernel reads.
#[derive(Clone, Copy, Debug)]
pub struct AttentionShape {
    /// The query's matrices, and how many of them share one of the key's.
    pub heads: usize,
    pub group: usize,
    pub queries: usize,
    pub keys: usize,
    pub width: usize,
    pub value_width: usize,
}

impl AttentionShape {
    pub fn of(reads: &[View]) -> Self {
        let [query, key, value] = [0, 1, 2].map(|at| reads[at].shape());
        let heads = query[0] * query[1];
        Self {
            heads,
            group: heads / (key[0] * key[1]),
            queries: query[2],
            keys: key[2],
            width: query[3],
            value_width: value[3],
        }
    }
}
