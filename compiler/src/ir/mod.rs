//! The kernel IR: what a device is asked to compute, as data.
//!
//! Each kernel comes with a list of views that it reads and a list that it writes. Those are dense
//! and apart, unless its description says otherwise.

mod attention;
mod gemm;
mod pass;
mod product;
mod reduce;
mod sum_order;

use std::ops::Range;

pub use attention::{Attention, AttentionPart, AttentionShape};
use croton_graph::ops::{IndexLayout, Indexing, KernelSource, Pooling, Window};
pub use gemm::{Gemm, Tiling};
pub use pass::{Domain, Formula, Level, Pass, Store, Term};
pub use product::{Algorithm, Product};
pub use reduce::{Reduce, ReduceGrid};
pub use sum_order::{Subtree, SumOrder};

#[derive(Clone, Debug)]
pub enum Kernel {
    Pass(Pass),
    Pooling(Pooling),
    Attention(Box<Attention>),
    /// Reads `[outer, len, inner]`, and works along the middle axis.
    Scan(Scan),
    /// Reads a table and indices.
    Gather {
        indexing: Indexing,
        layout: IndexLayout,
    },
    /// Reads values and indices. Each `chain` picks are added up apart, and those sums in the fixed
    /// tree; there is more than one chain only if there is no batch. Only for cores.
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
    Grid(GridKernel),
}

#[derive(Clone, Copy, Debug)]
pub enum Scan {
    Arg { largest: bool },
    Cumsum,
}

/// The kernels that only a grid gets.
#[derive(Clone, Debug)]
pub enum GridKernel {
    /// For the tensor cores. Reads `[batch…, m, k]` and `[batch…, k, n]` in bfloat16, each dense or the
    /// transpose of that, and writes the result.
    StackedProduct,
    /// Reads bools with any strides, and writes a uint64 for each 64 along the last axis, from bit 0.
    PackBools,
    /// Reads `[planes, taps, rows, columns]`, and adds each value to the pixel under its tap, in
    /// `[…, height, width]`, which includes the padding.
    Col2im(Window),
    /// Reads values and indices, writes a table of sums for each run of `piece` picks, and passes
    /// over bad indices. It may read the lists of a [`Self::LinkPicks`] too.
    ScatterAdd {
        indexing: Indexing,
        layout: IndexLayout,
        piece: usize,
    },
    /// Reads indices, and cuts them into a run for each int64 that it writes: the run's first index
    /// that is out of range, or else 0.
    CheckIndices { indexing: Indexing, choices: usize },
    /// Reads indices, and writes lists of the picks that share a choice and a piece, in int64: the
    /// head of each list, and then the successor of each pick. A list ends in -1.
    LinkPicks {
        indexing: Indexing,
        layout: IndexLayout,
        piece: usize,
    },
    /// A user's own.
    Custom(KernelSource),
}
