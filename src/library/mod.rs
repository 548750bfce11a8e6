//! The public library. `lib.rs` lists all that it exports.

pub(crate) mod array;
pub(crate) mod buffer;
pub(crate) mod custom;
pub(crate) mod data;
pub(crate) mod device;
pub(crate) mod dtype;
pub(crate) mod error;
pub(crate) mod function;
pub(crate) mod interrupt;
pub(crate) mod job;
pub(crate) mod network;
pub(crate) mod packing;
pub(crate) mod random;
pub(crate) mod registry;
pub(crate) mod scope;
pub(crate) mod session;
pub(crate) mod state;
pub(crate) mod tensor;
pub(crate) mod value;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Each change under these locks is one assignment, so a panic elsewhere leaves nothing half done.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
