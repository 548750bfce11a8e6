//! A command's process: its runtime, its log, and what ends it.

use std::io::stderr;

use croton_graph::{Result, error};
use croton_launch::{FAILED, profile, profile::Recorder};
use tokio::{
    runtime::Builder,
    signal::unix::{SignalKind, signal},
};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::prelude::*;

use super::Failure;

/// Runs actors on this one thread: devices and disks have threads of their own.
pub fn block_on<T>(work: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    block_on_with(&mut Builder::new_current_thread(), work)
}

pub fn block_on_with<T>(
    runtime: &mut Builder,
    work: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Failure> {
    let runtime = runtime.enable_all().build();
    let runtime =
        runtime.map_err(|cause| Failure::Refused(error!(Limit, "cannot start: {cause}")))?;
    let result = runtime.block_on(work);
    runtime.shutdown_background();
    result
}

pub fn start_logging(quiet: bool) {
    let asked = std::env::var("CROTON_LOG")
        .ok()
        .and_then(|level| level.parse().ok());
    let level = asked.unwrap_or(if quiet {
        LevelFilter::WARN
    } else {
        LevelFilter::INFO
    });
    let croton_crates = tracing_subscriber::filter::Targets::new().with_target("croton", level);
    let recorder = Recorder::if_asked();
    let marked = if recorder.is_some() {
        LevelFilter::TRACE
    } else {
        LevelFilter::OFF
    };
    let wanted = croton_crates.with_target(profile::TARGET, marked);
    let format = tracing_subscriber::fmt::layer()
        .with_writer(stderr.with_filter(|event| event.target() != profile::TARGET))
        .with_target(false)
        .log_internal_errors(false);
    _ = tracing_subscriber::registry()
        .with(format)
        .with(recorder)
        .with(wanted)
        .try_init();
}

/// Standard input is a pipe from the parent, which closes however the parent ends. Exiting at once
/// is safe, since any process may be killed at any time.
pub fn exit_with_the_parent() {
    std::thread::spawn(|| {
        _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
        std::process::exit(FAILED.into());
    });
}

/// Resolves at the first SIGTERM or SIGINT.
pub fn asked_to_end() -> Result<impl Future<Output = ()>> {
    let listen = |kind| {
        signal(kind).map_err(|cause| error!(Unsupported, "cannot listen for signals: {cause}"))
    };
    let (mut terminate, mut interrupt) = (
        listen(SignalKind::terminate())?,
        listen(SignalKind::interrupt())?,
    );
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
