//! All that the compiler knows of a device.

/// How a device runs a kernel, which decides the kernels that it gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Execution {
    /// A few cores, each on tiles in its own cache, in the caller's memory. A kernel keeps the tree
    /// over shards inside itself, checks its own indices, and takes a product or a convolution whole.
    Cores,
    /// A grid of thread blocks, in memory of its own, while the caller goes on. A long sum is split
    /// among blocks, a convolution is an implicit GEMM, and indices are checked after the run.
    Grid,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    pub execution: Execution,
    /// Whether it has NVIDIA's instructions for bfloat16 matrices.
    pub has_tensor_cores: bool,
    /// Whether it has Hopper's too, which are asynchronous, and its copy engine.
    pub has_wgmma: bool,
    /// The multiprocessors that have tensor cores, and the shared memory that a block may take.
    pub processors: usize,
    pub shared_bytes: usize,
    /// The most terms in a fused pass, and the most views that it reads and writes.
    pub max_terms: usize,
    pub max_views: usize,
    /// The rows or columns of a product's result that share one reading of a factor.
    pub product_block: usize,
    /// A tensor starts on a multiple of this many bytes.
    pub alignment: usize,
    /// One that lies within another starts on a multiple of this many.
    pub inner_alignment: usize,
    /// Kernels that share bytes cannot run side by side, so none are shared until this many are taken.
    pub unshared_bytes: usize,
}

impl Target {
    pub fn is_grid(&self) -> bool {
        self.execution == Execution::Grid
    }
}
