//! Croton runs tensor graphs over datasets on a cluster of processes, and gives the same bits on
//! any number of workers, through the death of any of them.

mod cli;
mod footprint;
mod launch;
mod results;

/// Runs the `croton` command with this process's arguments.
pub fn main() -> std::process::ExitCode {
    cli::main(&croton_graph::registry::Registry::standard().into())
}
