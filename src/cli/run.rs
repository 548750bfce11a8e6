//! `croton run`.

use std::path::{Path, PathBuf};

use croton_graph::registry::Registry;
use croton_proto::{Named, Submission};

use super::{
    Ended, Failure, block_on,
    display::{ProgressDisplay, show_value},
    options::{self, JobOptions, LayoutOptions, TimingOptions},
    print, report,
};
use crate::{
    launch::{Finish, Layout, Observer, OutFolder, supervise},
    results::{Results, file_names, json},
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    job: JobOptions,
    #[command(flatten)]
    layout: LayoutOptions,
    /// Where the state and the results go [default: runs/NAME-HASH]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Start over, and discard what the folder holds of an earlier run
    #[arg(long)]
    fresh: bool,
    /// Go on with another GPU model or other library versions than the job began on
    #[arg(long)]
    any_gpu: bool,
    #[command(flatten)]
    timing: TimingOptions,
}

/// The characters of a job's id that people see.
pub const SHORT_ID: usize = 12;

pub fn default_out(name: &str, id: &str) -> PathBuf {
    // A name that came from a cluster must not lead elsewhere.
    let folder = format!("{name}-{}", id.get(..SHORT_ID).unwrap_or(id)).replace('/', "-");
    Path::new("runs").join(folder)
}

pub fn run(args: &Args, registry: &Registry, as_json: bool) -> Ended {
    let layout = args.layout.with(args.timing.settings(), args.job.stages);
    let (compiled, inputs) = args.job.compile(registry).map_err(Failure::Refused)?;
    let submission = options::prepare(&compiled, &layout).map_err(Failure::Refused)?;
    let name = args.job.job.file_stem().unwrap_or_default().to_string_lossy();
    let out = args.out.clone().unwrap_or_else(|| default_out(&name, &submission.id));
    inputs
        .check_spared(file_names(&submission.job).map(|name| out.join(name)))
        .map_err(Failure::Refused)?;
    let out = OutFolder::claim(&out, &submission, args.fresh).map_err(Failure::Refused)?;
    if let Some(gpu) = &submission.job.gpu {
        out.hold_to_gpu(gpu, args.any_gpu).map_err(Failure::Refused)?;
    }

    let mut display = ProgressDisplay::new(submission.job.clone());
    let results = run_to_the_end(submission, &layout, &out, &mut display);
    drop(display);
    show_results(results?, &out, as_json)
}

pub fn show_results(results: Results, out: &OutFolder, as_json: bool) -> Ended {
    if as_json {
        return report(json::results(&results));
    }
    let accumulators = results
        .outcome
        .accumulators
        .iter()
        .map(|Named { name, value }| (name.as_str(), show_value(value)));
    let lines: Vec<_> = accumulators
        .chain([("digest", results.digest), ("results", out.path().display().to_string())])
        .collect();
    let width = lines.iter().map(|(name, _)| name.chars().count()).max().unwrap_or(0);
    lines.iter().for_each(|(name, value)| print(format_args!("{name:width$}  {value}")));
    Ok(())
}

pub fn run_to_the_end(
    submission: Submission,
    layout: &Layout,
    out: &OutFolder,
    observer: &mut dyn Observer,
) -> Result<Results, Failure> {
    match block_on(async {
        supervise(submission, layout, out, observer).await.map_err(Failure::Failed)
    })? {
        Finish::Done(results) => Ok(*results),
        Finish::Interrupted(at) => {
            let at = at.map_or(String::new(), |progress| {
                format!(", and committed at step {}", progress.step)
            });
            Err(Failure::Interrupted(format!("interrupted{at}; the same command resumes the job")))
        }
    }
}
