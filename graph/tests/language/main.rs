//! Jobs as users write them, run on the reference evaluator.

mod harness;
mod jobs;
