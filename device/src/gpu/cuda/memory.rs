//! Memory on the GPU, and the pinned host memory through which copies run beside the host.

use std::{
    collections::{HashMap, VecDeque},
    ops::Range,
    ptr, slice,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use bytes::Bytes;
use croton_graph::Result;
use cudarc::driver::sys::{self, CUresult};

use super::{
    compiler::{Compiler, Function},
    context::{Context, check, made},
};
use crate::{
    device::{Reading, Snapshot, host_bytes},
    gpu::render::Rendered,
};

/// Larger copies go through ordinary memory, and the host waits for them.
const LARGEST_PINNED: usize = 256 << 20;
const SMALLEST_PINNED: usize = 4096;
/// Up to this size, a kernel copies straight from or to pinned memory. A copy engine is slower to
/// hand over to the next kernel.
const LARGEST_BY_KERNEL: usize = 16 << 10;
/// Idle pinned memory beyond this is given back.
const MOST_IDLE: usize = 1 << 30;

pub struct Memory {
    context: Arc<Context>,
    pub address: sys::CUdeviceptr,
    bytes: usize,
}

impl Memory {
    pub fn zeroed(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        context.enter()?;
        // SAFETY: the context is this thread's.
        let address = made(0, |address| unsafe {
            sys::cuMemAlloc_v2(address, bytes.max(1))
        });
        let address =
            address.map_err(|cause| cause.within(format_args!("cannot allocate {bytes} bytes")))?;
        let memory = Self {
            context: context.clone(),
            address,
            bytes,
        };
        // SAFETY: these are the bytes just allocated.
        check(unsafe { sys::cuMemsetD8Async(address, 0, bytes, context.stream) })?;
        Ok(memory)
    }

    /// # Panics
    /// If the range is not within it.
    fn address_of(&self, bytes: &Range<usize>) -> sys::CUdeviceptr {
        assert!(bytes.end <= self.bytes, "bytes {bytes:?} of {}", self.bytes);
        self.address + bytes.start as u64
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        _ = self.context.finish();
        // SAFETY: no queued work uses it, and it is freed once.
        unsafe { sys::cuMemFree_v2(self.address) };
    }
}

/// Pinned memory, with an event that follows its last copy.
struct Pinned {
    context: Arc<Context>,
    start: *mut u8,
    capacity: usize,
    copied: sys::CUevent,
}

// SAFETY: it owns its memory, and any thread may use an event.
unsafe impl Send for Pinned {}

impl Pinned {
    fn new(context: &Arc<Context>, capacity: usize) -> Result<Self> {
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        let (start, copied) = (ptr::null_mut(), ptr::null_mut());
        let mut block = Self {
            context: context.clone(),
            start,
            capacity,
            copied,
        };
        // SAFETY: the context is this thread's, and the bytes that are cleared were just allocated.
        unsafe {
            block.copied = made(copied, |event| sys::cuEventCreate(event, flags))?;
            block.start = made(start.cast(), |start| {
                sys::cuMemHostAlloc(start, capacity, 0)
            })?
            .cast();
            block.start.write_bytes(0, capacity);
        }
        Ok(block)
    }

    fn is_idle(&self) -> bool {
        // SAFETY: the event is alive.
        unsafe { sys::cuEventQuery(self.copied) == CUresult::CUDA_SUCCESS }
    }

    fn wait(&self) -> Result<()> {
        self.context.enter()?;
        // SAFETY: the event is alive.
        check(unsafe { sys::cuEventSynchronize(self.copied) })
    }

    fn mark(&self, stream: sys::CUstream) -> Result<()> {
        // SAFETY: the event is alive, and the stream is its context's.
        check(unsafe { sys::cuEventRecord(self.copied, stream) })
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        _ = self.wait();
        // SAFETY: no copy uses it. The driver refuses a handle that was never made.
        unsafe {
            sys::cuMemFreeHost(self.start.cast());
            sys::cuEventDestroy_v2(self.copied);
        }
    }
}

/// Blocks by capacity, the longest unused first. To pin memory takes far longer than to fill it.
#[derive(Default)]
struct Shelves {
    blocks: HashMap<usize, VecDeque<Pinned>>,
    bytes: usize,
}

#[derive(Clone)]
pub struct Staging {
    shelves: Arc<Mutex<Shelves>>,
    copier: Arc<Function>,
}

/// The first `len` bytes of a block, which goes back to its shelf when this is dropped.
struct Loan {
    staging: Staging,
    block: Option<Pinned>,
    len: usize,
}

impl Loan {
    fn block(&self) -> &Pinned {
        self.block.as_ref().expect("only `drop` takes it")
    }
}

impl AsRef<[u8]> for Loan {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the bytes are initialised, and a loan is shown only once its copy has ended.
        unsafe { slice::from_raw_parts(self.block().start, self.len) }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let mut shelves = self.staging.shelves();
        if let Some(block) = self
            .block
            .take_if(|block| shelves.bytes + block.capacity <= MOST_IDLE)
        {
            shelves.bytes += block.capacity;
            shelves
                .blocks
                .entry(block.capacity)
                .or_default()
                .push_back(block);
        }
    }
}

impl Staging {
    pub fn new(context: &Arc<Context>, compiler: &Compiler) -> Result<Self> {
        let text = "KERNEL(256) copy(u8* to, const u8* from, u64 count) {
            const u64 i = BLOCK * 256 + THREAD;
            if (i < count) to[i] = from[i];
        }";
        let source = Rendered::of_text("copy", text);
        let binary = compiler.compile_all(&[&source], 1)?.remove(0);
        // SAFETY: the compiler made the binary.
        let copier = unsafe { Function::load(context, &binary, &source) }?;
        Ok(Self {
            shelves: Arc::default(),
            copier: Arc::new(copier),
        })
    }

    /// Queues a copy. Host and GPU share one space of addresses, so those say which way it goes.
    ///
    /// # Safety
    /// Both must hold `len` bytes until it ends, and a small one's host memory must be pinned. The
    /// stream must be of this thread's context.
    unsafe fn copy(&self, stream: sys::CUstream, to: u64, from: u64, len: usize) -> Result<()> {
        // SAFETY: the caller keeps `len` bytes on both sides until the copy ends, and pins those
        // that a kernel touches.
        unsafe {
            match len {
                0 => Ok(()),
                1..=LARGEST_BY_KERNEL => {
                    let blocks = len.div_ceil(256) as u32;
                    self.copier
                        .launch(blocks, 256, &mut [to, from, len as u64], stream)
                }
                _ => check(sys::cuMemcpyAsync(to, from, len, stream)),
            }
        }
    }

    fn shelves(&self) -> MutexGuard<'_, Shelves> {
        self.shelves.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// No copy uses the block.
    fn borrow(&self, context: &Arc<Context>, len: usize) -> Result<Loan> {
        let (capacity, mut shelves) =
            (len.next_power_of_two().max(SMALLEST_PINNED), self.shelves());
        let idle = shelves
            .blocks
            .entry(capacity)
            .or_default()
            .pop_front_if(|block| block.is_idle());
        shelves.bytes -= idle.as_ref().map_or(0, |block| block.capacity);
        drop(shelves);
        let block = idle.map_or_else(|| Pinned::new(context, capacity), Ok)?;
        Ok(Loan {
            staging: self.clone(),
            block: Some(block),
            len,
        })
    }

    /// Queues the copy, and does not wait for it.
    pub fn write(
        &self,
        memory: &mut Memory,
        bytes: Range<usize>,
        fill: &mut dyn FnMut(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let (context, to, len) = (&memory.context, memory.address_of(&bytes), bytes.len());
        let mut send = |from: &mut [u8]| {
            fill(from)?;
            context.enter()?;
            // SAFETY: both ranges hold `len` bytes, and the callers below keep `from` for the copy.
            unsafe { self.copy(context.stream, to, from.as_ptr() as u64, len) }
        };
        if len > LARGEST_PINNED {
            let mut data = host_bytes(len)?;
            return send(&mut data).and(context.finish());
        }
        context.enter()?;
        let loan = self.borrow(context, len)?;
        // SAFETY: the bytes are initialised, and this loan is their only user.
        send(unsafe { slice::from_raw_parts_mut(loan.block().start, len) })?;
        loan.block().mark(context.stream)
    }

    /// Queues the copy. Its bytes stay in pinned memory for as long as they are held.
    pub fn start_read(&self, memory: &Memory, bytes: Range<usize>) -> Result<Reading> {
        self.read_on(memory.context.stream, memory, bytes)
    }

    /// Takes at most half of the free memory, since a later program or another process may need some.
    pub fn snapshot(
        &self,
        context: &Arc<Context>,
        parts: &[(&Memory, &Range<usize>)],
        budget: u64,
    ) -> Result<Option<Snapshot>> {
        let size: usize = parts.iter().map(|(_, bytes)| bytes.len()).sum();
        let (free, used) = context.free_and_used()?;
        let fits = size <= free / 2 && (used + size) as u64 <= budget;
        // Another process may have been quicker.
        let Some(Ok(copy)) = fits.then(|| Memory::zeroed(context, size)) else {
            return Ok(None);
        };
        let mut to = copy.address;
        for (memory, bytes) in parts {
            // SAFETY: the parts add up to the copy's size, and memory waits for its stream to be freed.
            unsafe { self.copy(context.stream, to, memory.address_of(bytes), bytes.len()) }?;
            to += bytes.len() as u64;
        }
        context.finish()?;
        let staging = self.clone();
        Ok(Some(Snapshot(Box::new(move |bytes| {
            staging.read_on(copy.context.snapshot_stream, &copy, bytes)
        }))))
    }

    fn read_on(
        &self,
        stream: sys::CUstream,
        memory: &Memory,
        bytes: Range<usize>,
    ) -> Result<Reading> {
        let (context, from, len) = (&memory.context, memory.address_of(&bytes), bytes.len());
        context.enter()?;
        // SAFETY: both ranges hold `len` bytes, and the callers below keep `to` for the copy.
        let fetch = |to: *mut u8| unsafe { self.copy(stream, to as u64, from, len) };
        if len > LARGEST_PINNED {
            let mut data = host_bytes(len)?;
            fetch(data.as_mut_ptr()).and(context.finish())?;
            return Ok(Reading::ready(data.into()));
        }
        let loan = self.borrow(context, len)?;
        fetch(loan.block().start)?;
        loan.block().mark(stream)?;
        Ok(Reading::new(move || {
            loan.block().wait().map(|()| Bytes::from_owner(loan))
        }))
    }
}
