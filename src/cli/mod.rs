//! The `croton` command.

mod check;
mod cluster;
mod devices;
mod display;
mod heap;
mod inputs;
mod inspect;
mod launch;
pub mod options;
mod processes;
mod run;
mod source;
mod stats;
mod verify;

use std::{
    ffi::OsString,
    fmt::Display,
    io::{Write, stderr, stdout},
    process::ExitCode,
    sync::Arc,
};

use clap::{Parser, Subcommand};
use croton_graph::{Error, error, registry::Registry};
use serde_json::json;
use tokio::runtime::Builder;
use tracing::level_filters::LevelFilter;

pub const FAILED: u8 = 1;
pub const REFUSED: u8 = 2;
const INTERRUPTED: u8 = 130;
/// What a supervised coordinator prints once it listens, and a worker each time it joins one.
pub const READY: &str = "ready";

/// Runs tensor graphs over datasets, with the same bits on any number of workers.
#[derive(Parser)]
#[command(
    name = "croton",
    version,
    after_help = "Example:\n  croton run examples/fashion-mlp.toml --workers 2"
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print one JSON object, and nothing else, on standard output
    #[arg(long, global = true)]
    json: bool,
    /// Exit when standard input closes, and report to `croton run` on standard output
    #[arg(long, global = true, hide = true)]
    supervised: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Run a job on this machine, or resume it
    Run(run::Args),
    /// Print a job's types, shards, placement and memory, and run nothing
    Check(check::Args),
    /// Run a job on several layouts and once under kills, and compare the digests
    Verify(verify::Args),
    /// Print a data file's format, dtypes, shapes, columns and first rows
    Inspect(inspect::Args),
    /// Compute a data file's count, mean, std, min and max, over its rows
    Stats(stats::Args),
    /// List the devices here, and say why one is unusable
    Devices,
    /// Run a job on other machines, through Slurm, Kubernetes or SSH
    #[command(subcommand)]
    Launch(launch::Command),
    /// Start a standing coordinator
    Coordinator(processes::CoordinatorArgs),
    /// Start a worker that joins a coordinator
    Worker(processes::WorkerArgs),
    #[command(flatten)]
    Cluster(cluster::Command),
}

/// Why a command did not succeed.
enum Failure {
    /// Nothing was started.
    Refused(Error),
    Failed(Error),
    Interrupted(String),
    /// The command has said all there is to say.
    Reported,
}

type Ended = Result<(), Failure>;

/// Writes a line to standard error. A closed one must not end the job.
pub fn say(line: impl Display) {
    _ = writeln!(stderr(), "{line}");
}

fn print(line: impl Display) {
    _ = writeln!(stdout(), "{line}");
}

/// Prints a command's JSON, and fails if that is lost other than by its reader leaving.
fn report(json: serde_json::Value) -> Ended {
    match writeln!(stdout(), "{json}") {
        Err(cause) if cause.kind() != std::io::ErrorKind::BrokenPipe => {
            Err(Failure::Failed(error!(Data, "cannot write to standard output: {cause}")))
        }
        _ => Ok(()),
    }
}

/// Runs actors on this one thread: devices and disks have threads of their own.
fn block_on<T>(work: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    block_on_with(&mut Builder::new_current_thread(), work)
}

fn block_on_with<T>(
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

fn start_logging(quiet: bool) {
    let asked = std::env::var("CROTON_LOG").ok().and_then(|level| level.parse().ok());
    let level = asked.unwrap_or(if quiet { LevelFilter::WARN } else { LevelFilter::INFO });
    let own_crates = tracing_subscriber::filter::Targets::new().with_target("croton", level);
    let format = tracing_subscriber::fmt::layer()
        .with_writer(stderr)
        .with_target(false)
        .log_internal_errors(false);
    use tracing_subscriber::prelude::*;
    _ = tracing_subscriber::registry().with(format).with(own_crates).try_init();
}

pub fn main(registry: &Arc<Registry>) -> ExitCode {
    run(registry).into()
}

/// Gives the exit status.
pub fn run(registry: &Arc<Registry>) -> u8 {
    run_with(registry, &Vec::from_iter(std::env::args_os()))
}

pub fn run_with(registry: &Arc<Registry>, arguments: &[OsString]) -> u8 {
    let Cli { command, json, supervised } = match Cli::try_parse_from(arguments) {
        Ok(cli) => cli,
        Err(usage) => {
            if usage.use_stderr() && arguments.iter().any(|argument| argument == "--json") {
                print(json!({"status": "refused", "error": usage.render().to_string()}));
            }
            usage.exit()
        }
    };
    start_logging(supervised);
    if supervised && !matches!(&command, Command::Worker(args) if args.has_a_lease()) {
        processes::exit_with_the_parent();
    }
    let ended = match command {
        Command::Run(args) => run::run(&args, registry, json),
        Command::Check(args) => check::run(&args, registry, json),
        Command::Verify(args) => verify::run(&args, registry, json),
        Command::Inspect(args) => inspect::run(&args, json),
        Command::Stats(args) => stats::run(&args, json),
        Command::Devices => devices::run(json),
        Command::Launch(command) => launch::run(&command, registry, json),
        // Links get a thread of their own, and so stay alive while the core computes an `after`.
        Command::Coordinator(args) => block_on_with(
            Builder::new_multi_thread().worker_threads(1),
            processes::coordinate(args, registry.clone(), supervised),
        ),
        Command::Cluster(command) => cluster::run(command, registry, json),
        Command::Worker(args) => block_on(processes::work(args, registry.clone(), supervised)),
    };
    let (code, status, message) = match ended {
        Ok(()) => return 0,
        Err(Failure::Reported) => return FAILED,
        Err(Failure::Refused(error)) => (REFUSED, "refused", error.message),
        Err(Failure::Failed(error)) => (FAILED, "failed", error.message),
        Err(Failure::Interrupted(message)) => (INTERRUPTED, "interrupted", message),
    };
    match code {
        REFUSED if supervised => print(&message),
        INTERRUPTED => say(&message),
        _ => say(format_args!("error: {message}")),
    }
    if json {
        print(json!({"status": status, "error": message}));
    }
    code
}
