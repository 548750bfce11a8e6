//! Jobs as users write them, run on the reference evaluator.

mod accumulators;
mod docs;
mod errors;
mod gradients;
mod harness;
mod init;
mod jobs;
mod layers;
mod loops;
mod optimizers;
mod robustness;
mod settings;
mod stored;
mod unrolling;
mod values;
