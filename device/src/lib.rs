//! Runs graphs fast, with the bits of [`croton_graph::reference`].
//!
//! [`croton_compiler`] turns a graph into kernels over buffers. Each device renders those kernels and
//! runs them, and the executor does the rest.

mod back_ends;
mod check;
mod config;
mod cpu;
mod device;
mod engine;
mod estimate;
mod executor;
mod gpu;
mod pending;
mod simd;

pub use back_ends::{DeviceId, DeviceKind, count_devices, describe_device, devices};
pub use config::{Config, Linker};
pub use cpu::{host_memory_bytes, native_loop_runs};
pub use croton_compiler::InPlace;
pub use device::{Buffer, Conformance, Description, Reading, Snapshot};
pub use estimate::{Estimate, estimate, estimate_on, list_kernels};
pub use executor::{Executor, Program, validate_environment};
pub use gpu::{listing::ListedKernel, profile::KernelCost};
pub use pending::Pending;
pub use simd::Simd;
