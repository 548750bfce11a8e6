//! Compiles a graph to kernels over buffers, for a device that it knows only as a [`Target`].
//!
//! ```text
//! graph -> expand -> lower -> fuse -> place outputs -> plan buffers -> schedule
//! ```
//!
//! `expand` writes out the ops that have no kernel. `lower` makes each op a view or a
//! kernel of its own, `fuse` joins those kernels, and `buffers` gives every tensor its bytes. Each op
//! still rounds on its own, so none of this changes a bit.

#![forbid(unsafe_code)]

mod buffers;
mod draft;
mod expand;
mod fuse;
pub mod ir;
mod lower;
mod schedule;
mod target;
mod tensor;
pub mod view;

use croton_graph::{Graph, Result};
pub use schedule::{Action, InPlace, Schedule, Step, overwritten_inputs};
pub use target::{Execution, Target};

/// Compiles a graph whose lengths are bound. It allocates none of its tensors.
pub fn compile(graph: &Graph, in_place: &[InPlace], target: &Target) -> Result<Schedule> {
    let overwritten = overwritten_inputs(graph, in_place)?;
    let graph = expand::expand(graph, target)?;
    buffers::plan(lower::lower(&graph, &overwritten, target)?, target)
}
