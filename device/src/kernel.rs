//! Kernels, as data: what a device is asked to compute.
//!
//! Each comes with a list of views that it reads and a list that it writes. Those are dense unless
//! its description says otherwise. Only a [`Fused`] kernel's store may overlap what it reads, and
//! then the two views [coincide](crate::view::View::coincides).

use std::ops::Range;

use croton_graph::{
    DType,
    ops::{Convolution, Elementwise, IndexLayout, Indexing, Pooling, Precision, ReduceOp},
};

use crate::gpu::kernel::GpuKernel;

#[derive(Clone, Debug)]
pub enum Kernel {
    Fused(Fused),
    /// Reads `[batch…, m, k]` and `[batch…, k, n]`, with any strides, and none empty. Each `chain`
    /// indices of `k` make one chain, and the chains are added in the fixed tree.
    Matmul {
        chain: usize,
    },
    /// Reads the op's inputs, already rounded and none empty. Its images, read or written, include
    /// their padding; but the CPU reads images without any that `op` names. For the weights, each
    /// `chain` images make one chain, and the chains are added in the fixed tree.
    Convolution {
        op: Convolution,
        chain: usize,
    },
    Pooling(Pooling),
    /// Reads float32s.
    Round(Precision),
    /// Reads `[outer, len, inner]`, and works along the middle axis.
    Scan(Scan),
    /// Reads a table and indices.
    Gather {
        indexing: Indexing,
        layout: IndexLayout,
    },
    /// Reads values and indices. Each `chain` picks are added up apart, and those sums in the fixed
    /// tree; there is more than one chain only if there is no batch.
    ScatterAdd {
        indexing: Indexing,
        layout: IndexLayout,
        chain: usize,
    },
    Iota {
        start: usize,
    },
    /// Reads the stream. Makes the elements `run` of a random tensor, then those `period` further
    /// on, and so forth.
    Random {
        key: u64,
        run: Range<usize>,
        period: usize,
    },
    Gpu(GpuKernel),
}

#[derive(Clone, Copy, Debug)]
pub enum Scan {
    Arg { largest: bool },
    Cumsum,
}

/// Straight-line code that runs once for each row-major index below `count`.
///
/// Its views may have any strides, and any shapes of `count` elements: a reshape is nothing here.
#[derive(Clone, Debug)]
pub struct Fused {
    /// At least 1.
    pub count: usize,
    /// Each makes one value, which later ones name by its position.
    pub instructions: Vec<Instruction>,
    /// The value that goes to each written view.
    pub stores: Vec<usize>,
    /// Its result goes to one more written view, which is dense.
    pub reduce: Option<Reduce>,
}

#[derive(Clone, Debug)]
pub enum Instruction {
    /// An element of the read view with this position.
    Load(usize),
    Apply {
        op: Elementwise,
        operands: Vec<usize>,
        dtype: DType,
    },
}

#[derive(Clone, Debug)]
pub struct Reduce {
    pub value: usize,
    pub op: ReduceOp,
    pub shape: Vec<usize>,
    pub axes: Vec<usize>,
    /// Each run of this many of an output's elements is reduced apart, and the results are
    /// combined in the fixed tree.
    pub shard_len: usize,
}

impl Fused {
    pub fn copy(count: usize) -> Self {
        Self { count, instructions: vec![Instruction::Load(0)], stores: vec![0], reduce: None }
    }

    /// One op on its `arity` read views.
    pub fn apply(count: usize, op: Elementwise, arity: usize, dtype: DType) -> Self {
        let apply = Instruction::Apply { op, operands: (0..arity).collect(), dtype };
        let instructions = (0..arity).map(Instruction::Load).chain([apply]).collect();
        Self { count, instructions, stores: vec![arity], reduce: None }
    }

    pub fn is_copy(&self) -> bool {
        matches!(
            (&self.instructions[..], &self.stores[..], &self.reduce),
            ([Instruction::Load(_)], [_], None)
        )
    }
}
