//! Tests that start real `croton` processes. They talk only to loopback.

mod digests;
mod disk;
mod faults;
mod gpu;
mod harness;
mod membership;
mod refusals;
mod rows_and_sums;
mod stages;
mod training;
