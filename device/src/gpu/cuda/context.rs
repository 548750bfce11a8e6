//! The driver, one GPU's context, and the stream that all of a device's work goes through.

use std::{ffi::CStr, ptr, sync::OnceLock};

use croton_graph::{Error, Result, ensure, error};
use cudarc::driver::{
    DriverError,
    sys::{self, CUdevice_attribute, CUresult},
};

/// The first with `cuStreamGetCaptureInfo_v3`.
const OLDEST_DRIVER: i32 = 12030;

/// The one architecture that has `wgmma`.
pub const HOPPER: i32 = 90;

pub fn check(status: CUresult) -> Result<()> {
    use CUresult::*;
    let cause = || {
        let error = DriverError(status);
        let words = error
            .error_string()
            .map(CStr::to_string_lossy)
            .unwrap_or_default();
        format!("{words} ({status:?})")
    };
    Err(match status {
        CUDA_SUCCESS => return Ok(()),
        CUDA_ERROR_OUT_OF_MEMORY => error!(
            Limit,
            "the GPU is out of memory; use a smaller `batch` or model, or free what other programs hold"
        ),
        // These spoil the context for good. Another process may do better.
        CUDA_ERROR_ILLEGAL_ADDRESS
        | CUDA_ERROR_MISALIGNED_ADDRESS
        | CUDA_ERROR_ILLEGAL_INSTRUCTION
        | CUDA_ERROR_HARDWARE_STACK_ERROR
        | CUDA_ERROR_LAUNCH_FAILED
        | CUDA_ERROR_LAUNCH_TIMEOUT
        | CUDA_ERROR_ECC_UNCORRECTABLE => error!(Interrupted, "the GPU failed: {}", cause()),
        _ => error!(Unsupported, "the CUDA driver failed: {}", cause()),
    })
}

/// What a driver call writes through its first argument.
pub fn made<T>(empty: T, call: impl FnOnce(*mut T) -> CUresult) -> Result<T> {
    let mut value = empty;
    check(call(&raw mut value)).map(|()| value)
}

pub fn missing(library: &str) -> Error {
    error!(
        Unsupported,
        "{library} was not found; install the CUDA 12 or 13 runtime libraries, and name their folder in \
         LD_LIBRARY_PATH"
    )
}

/// As in 12030, for a driver that supports CUDA up to 12.3.
pub fn driver_version() -> Result<i32> {
    // SAFETY: the library is NVIDIA's, and is known to be there before it is called.
    unsafe {
        let present = sys::is_culib_present();
        ensure!(
            present,
            Unsupported,
            "libcuda.so.1 was not found; install NVIDIA's driver"
        );
        made(0, |version| sys::cuDriverGetVersion(version))
    }
}

/// A library runs on any driver of its own major version of CUDA, or of a later one.
pub fn check_driver_runs(library: &str, major: i32) -> Result<()> {
    let driver = driver_version()? / 1000;
    let release = if major == 13 {
        " (release 580 or later)"
    } else {
        ""
    };
    ensure!(
        major <= driver,
        Unsupported,
        "{library} is of CUDA {major}, but NVIDIA's driver is for CUDA {driver}; update the driver to \
         one for CUDA {major}{release}, or have only CUDA {driver}'s libraries on the library path"
    );
    Ok(())
}

/// Loads and starts the driver, and gives the number of GPUs. No other call may come before it.
pub fn count() -> Result<usize> {
    static COUNT: OnceLock<Result<usize>> = OnceLock::new();
    // SAFETY: `driver_version` has found NVIDIA's library before anything else calls it.
    let start = || unsafe {
        let version = driver_version()?;
        let (major, minor) = (version / 1000, version % 1000 / 10);
        ensure!(
            version >= OLDEST_DRIVER,
            Unsupported,
            "NVIDIA's driver is for CUDA {major}.{minor}; update it to one for 12.3 or later"
        );
        let status = sys::cuInit(0);
        ensure!(
            status != CUresult::CUDA_ERROR_NO_DEVICE,
            Unsupported,
            "NVIDIA's driver finds no GPU; check `nvidia-smi` and CUDA_VISIBLE_DEVICES"
        );
        check(status)?;
        Ok(made(0, |count| sys::cuDeviceGetCount(count))? as usize)
    };
    COUNT.get_or_init(start).clone()
}

/// What can be known of a GPU without a context.
pub struct Card {
    device: sys::CUdevice,
    pub name: String,
    /// As in 90, for compute capability 9.0.
    pub architecture: i32,
    pub processors: i32,
    /// The most that one block may take.
    pub shared_bytes: usize,
    pub memory_bytes: u64,
}

impl Card {
    pub fn new(index: usize) -> Result<Self> {
        use CUdevice_attribute::*;
        count()?;
        let mut name = [0u8; 256];
        // SAFETY: the driver is started, and each call gets room for what it writes.
        unsafe {
            let device = made(0, |device| sys::cuDeviceGet(device, index as i32))?;
            let attribute =
                |which| made(0, |value| sys::cuDeviceGetAttribute(value, which, device));
            check(sys::cuDeviceGetName(
                name.as_mut_ptr().cast(),
                name.len() as i32,
                device,
            ))?;
            let name = CStr::from_bytes_until_nul(&name)
                .unwrap_or_default()
                .to_string_lossy();
            Ok(Self {
                device,
                name: name.into(),
                architecture: 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                    + attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
                processors: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
                shared_bytes: attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?
                    as usize,
                memory_bytes: made(0, |bytes| sys::cuDeviceTotalMem_v2(bytes, device))? as u64,
            })
        }
    }
}

/// Whatever lives on the GPU holds this, and so outlives neither the context nor the stream.
pub struct Context {
    device: sys::CUdevice,
    raw: sys::CUcontext,
    pub stream: sys::CUstream,
    /// Graphs are recorded here, so that another thread may wait on `stream` meanwhile.
    pub recording_stream: sys::CUstream,
    /// Snapshots are read here, beside the kernels.
    pub snapshot_stream: sys::CUstream,
}

// SAFETY: the driver lets any thread use a context and its streams, and locks them itself.
unsafe impl Send for Context {}
// SAFETY: its fields never change, and the driver locks what they name.
unsafe impl Sync for Context {}

impl Context {
    pub fn new(&Card { device, .. }: &Card) -> Result<Self> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: a card shows that the driver is started, and streams are made in a live context.
        unsafe {
            let raw = made(ptr::null_mut(), |raw| {
                sys::cuDevicePrimaryCtxRetain(raw, device)
            })?;
            check(sys::cuCtxSetCurrent(raw))?;
            let stream = || made(ptr::null_mut(), |stream| sys::cuStreamCreate(stream, flags));
            Ok(Self {
                device,
                raw,
                stream: stream()?,
                recording_stream: stream()?,
                snapshot_stream: stream()?,
            })
        }
    }

    /// Makes it this thread's. Each use starts so, since an executor may move between threads.
    pub fn enter(&self) -> Result<()> {
        // SAFETY: the context is retained.
        check(unsafe { sys::cuCtxSetCurrent(self.raw) })
    }

    /// Waits for all work.
    pub fn finish(&self) -> Result<()> {
        self.enter()?;
        // SAFETY: the streams are alive.
        unsafe {
            check(sys::cuStreamSynchronize(self.stream))?;
            check(sys::cuStreamSynchronize(self.snapshot_stream))
        }
    }

    /// The GPU's bytes that are free, and those that any process uses.
    pub fn free_and_used(&self) -> Result<(usize, usize)> {
        self.enter()?;
        let mut total = 0;
        // SAFETY: the context is this thread's, and both places hold a size.
        let free = made(0, |free| unsafe {
            sys::cuMemGetInfo_v2(free, &raw mut total)
        })?;
        Ok((free, total - free))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        _ = self.finish();
        // SAFETY: nothing uses these any more, and each is released once.
        unsafe {
            sys::cuStreamDestroy_v2(self.stream);
            sys::cuStreamDestroy_v2(self.recording_stream);
            sys::cuStreamDestroy_v2(self.snapshot_stream);
            sys::cuDevicePrimaryCtxRelease_v2(self.device);
        }
    }
}
