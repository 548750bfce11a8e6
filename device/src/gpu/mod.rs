//! GPUs. One renderer writes their kernels, and each back end compiles and launches those.
//!
//! Nothing here uses an atomic or a timing, so a kernel gives the same bits every time.

pub mod cuda;
pub mod kernel;
mod library;
pub mod opencl;
mod render;
