//! Options that several commands share, and what they load.

mod job;
mod layout;
mod values;

pub use job::{JobOptions, job_id, prepare};
pub use layout::{DeviceChoice, DeviceOptions, LayoutOptions, TimingOptions, cores};
pub use values::count;
