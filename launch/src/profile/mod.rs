//! `croton run --profile`: where each process spent its time.
//!
//! Any crate marks a stretch of work with a span whose target is [`TARGET`], whose name is the kind
//! of work, and whose one field says what it was. A GPU's kernel is an event with that target instead.
//! Each child records those in a file of its own, and
//! the command merges the files into one trace.

mod recorder;
mod trace;

pub use recorder::Recorder;
pub use trace::Trace;

pub const TARGET: &str = "profile";
/// Names the file that a child records in, but for its process id.
pub const VARIABLE: &str = "CROTON_PROFILE_PART";
/// Keeps a long run's trace small enough for a browser.
const MOST_EVENTS_A_PROCESS: usize = 250_000;
