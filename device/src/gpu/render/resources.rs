//! What a kernel for the tensor cores needs of its launch, beyond its tensors' addresses.

use super::Renderer;

#[derive(Clone, Debug, Default)]
pub struct Resources {
    /// Dynamic shared memory.
    pub shared_bytes: usize,
    /// They follow the addresses among the arguments, as `m0, m1, …`.
    pub tensor_maps: Vec<TensorMap>,
}

/// A view as the copy engine sees it. A box is 64 swizzled rows of 128 bytes, with zeros past any edge.
#[derive(Clone, Debug)]
pub struct TensorMap {
    /// Its position among the reads, and then the writes.
    pub view: usize,
    pub element_size: usize,
    /// From the innermost axis, which is dense.
    pub lens: [usize; 4],
    /// In bytes, of the other axes. Each is a multiple of 16, as is the view's offset.
    pub strides: [usize; 3],
}

impl Resources {
    pub(super) fn parameters(&self) -> impl Iterator<Item = String> {
        (0..self.tensor_maps.len()).map(|at| format!("const __grid_constant__ TensorMap m{at}"))
    }
}

impl Renderer<'_> {
    /// Starts a kernel whose blocks each fill a multiprocessor, in clusters of so many.
    pub(super) fn fill_processors(&mut self, resources: Resources, cluster: usize) {
        let cluster = match cluster {
            1 => String::new(),
            blocks => format!("__cluster_dims__({blocks}, 1, 1)"),
        };
        // The comment puts the resources into the kernel's hash.
        self.preamble += &format!(
            "// {resources:?}\n#undef KERNEL\n\
             #define KERNEL(threads) extern \"C\" __global__ __launch_bounds__(threads, 1) {cluster} void\n{}",
            include_str!("hopper.h")
        );
        self.resources = resources;
    }
}
