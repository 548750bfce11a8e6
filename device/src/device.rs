//! What the executor needs from a device.

use std::ops::Range;

use croton_graph::Result;

use crate::{kernel::Kernel, view::View};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Description {
    /// As in `cpu`.
    pub name: String,
    /// As in `avx2, 2 threads`.
    pub detail: String,
    pub memory_bytes: u64,
}

/// Memory and a queue of kernels. Reads, writes and launches take effect in the order of the calls.
pub trait Device {
    /// Freed when dropped.
    type Buffer: DeviceBuffer;
    type Compiled;

    fn describe(&self) -> Description;

    /// Zeroed memory, aligned to 64 bytes.
    fn allocate(&mut self, bytes: usize) -> Result<Self::Buffer>;

    /// Has `fill` set a range of bytes, which lies within the buffer.
    fn write(
        &mut self,
        buffer: &mut Self::Buffer,
        bytes: Range<usize>,
        fill: &mut dyn FnMut(&mut [u8]) -> Result<()>,
    ) -> Result<()>;

    /// Shows `take` a range of bytes, which lies within the buffer.
    fn read(
        &mut self,
        buffer: &Self::Buffer,
        bytes: Range<usize>,
        take: &mut dyn FnMut(&[u8]) -> Result<()>,
    ) -> Result<()>;

    fn compile(
        &mut self,
        kernel: &Kernel,
        reads: &[View],
        writes: &[View],
    ) -> Result<Self::Compiled>;

    /// # Safety
    /// The views that the kernel was compiled with must fit its description in [`Kernel`], and lie
    /// within the `buffers` that they name.
    unsafe fn launch(
        &mut self,
        kernel: &Self::Compiled,
        buffers: &mut [&mut Self::Buffer],
    ) -> Result<()>;

    /// Waits for all launches, and lets the device rest: the caller is about to wait itself.
    fn sync(&mut self) -> Result<()>;
}

pub trait DeviceBuffer {
    fn bytes(&self) -> usize;
}
