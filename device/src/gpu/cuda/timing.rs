//! Times kernels on the GPU's own clock, for a profile.

use std::{ptr, time::Duration};

use croton_graph::{Result, ensure};
use cudarc::driver::sys;

use super::context::{Context, check, driver_version, made};

/// The first with `cuEventElapsedTime_v2`.
const OLDEST_THAT_TIMES: i32 = 12080;

/// A point in the stream.
pub struct Mark(sys::CUevent);

impl Mark {
    /// After all the work that is queued. The context must be this thread's while it lives.
    pub fn new(context: &Context) -> Result<Self> {
        // SAFETY: the driver writes one event, which is then recorded in a live stream.
        unsafe {
            let mark = Self(made(ptr::null_mut(), |event| sys::cuEventCreate(event, 0))?);
            check(sys::cuEventRecord(mark.0, context.stream)).map(|()| mark)
        }
    }

    /// The GPU must have passed both.
    pub fn until(&self, later: &Self) -> Result<Duration> {
        ensure!(
            driver_version()? >= OLDEST_THAT_TIMES,
            Unsupported,
            "`--profile` needs NVIDIA's driver for CUDA 12.8 or later; update it, or run without a profile"
        );
        // SAFETY: both events are alive, and the driver writes one float.
        let milliseconds = made(0.0, |time| unsafe {
            sys::cuEventElapsedTime_v2(time, self.0, later.0)
        })?;
        Ok(Duration::from_secs_f64(
            f64::from(milliseconds.max(0.0)) / 1e3,
        ))
    }
}

impl Drop for Mark {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once.
        unsafe { sys::cuEventDestroy_v2(self.0) };
    }
}
