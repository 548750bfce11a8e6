//! The library's own tokio runtime. Callers wait on channels to it, so they may be inside theirs.

use std::sync::{LazyLock, mpsc};

use tokio::runtime::{Builder, Handle, Runtime};

use crate::{Result, library::error::failure};

pub(crate) fn runtime() -> Result<&'static Handle> {
    static RUNTIME: LazyLock<std::io::Result<Runtime>> = LazyLock::new(|| {
        Builder::new_multi_thread().worker_threads(1).thread_name("croton").enable_all().build()
    });
    let started = RUNTIME.as_ref().map(Runtime::handle);
    started.map_err(|cause| failure!(Limit, "cannot start the library's thread: {cause}"))
}

/// Waits for a task's answer.
pub(crate) fn wait<T>(answer: &mpsc::Receiver<Result<T>>) -> Result<T> {
    answer.recv().map_err(|_| failure!(Interrupted, "the session is closed"))?
}
