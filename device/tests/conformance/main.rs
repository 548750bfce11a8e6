//! The fast path against the reference evaluator, bit for bit, at every vector width that this
//! machine has and on one to three threads.

mod api;
mod case;
mod graphs;
mod ops;
mod planning;
mod random;
mod windows;
