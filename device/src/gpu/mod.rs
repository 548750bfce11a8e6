//! GPUs. One renderer writes their kernels, and each back end compiles and launches those.
//!
//! Nothing here uses an atomic or a timing, so a kernel gives the same bits every time.

pub mod cuda;
mod library;
pub mod listing;
pub mod opencl;
pub mod profile;
mod render;

use croton_compiler::{Execution, Target};
pub use render::Dialect;

/// A GPU without tensor cores.
const TARGET: Target = Target {
    execution: Execution::Grid,
    has_tensor_cores: false,
    has_wgmma: false,
    processors: 0,
    shared_bytes: 0,
    max_terms: 192,
    // OpenCL promises 1,024 bytes of arguments, and a view takes 16.
    max_views: 48,
    product_block: 64,
    alignment: 256,
    // Wide loads rely on it.
    inner_alignment: 16,
    unshared_bytes: 192 << 20,
};
