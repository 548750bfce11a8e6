//! Locking that outlasts a panic.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// For data that a panic in another thread cannot leave half changed.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
