//! `croton launch`: a job on other machines.

mod given;
mod kubernetes;
mod slurm;
mod ssh;

use std::sync::Arc;

use croton_client::say;
use croton_graph::{Result, ensure};
use croton_job::{Job, registry::Registry};
use croton_launch::{Footprint, ProcessLayout};
use serde_json::{Map, Value};

use self::given::Given;
use super::{
    Ended,
    options::{DeviceOptions, JobOptions, LayoutOptions, TimingOptions},
    print, report,
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Submit a batch job, which resumes after preemption and at its time limit
    Slurm(Box<Given<slurm::Args>>),
    /// Start a coordinator with a volume, and workers that leave when the job ends
    Kubernetes(Box<kubernetes::Args>),
    /// Run the workers on hosts that `ssh` reaches, and the coordinator here
    Ssh(Box<ssh::Args>),
}

/// What every launcher takes. An option that is added to one of these groups is passed on with it.
#[derive(clap::Args)]
struct Common {
    #[command(flatten)]
    job: Given<JobOptions>,
    #[command(flatten)]
    device: Given<DeviceOptions>,
    #[command(flatten)]
    timing: Given<TimingOptions>,
    /// Print what would be started, and start nothing
    #[arg(long)]
    dry_run: bool,
}

impl Common {
    fn layout(&self, workers: usize) -> ProcessLayout {
        LayoutOptions::new(workers, &self.device).with(self.timing.settings(), self.job.stages)
    }

    fn check_stages(&self, workers: usize) -> Result<()> {
        let stages = self.job.stages.unwrap_or(1);
        ensure!(
            stages <= workers,
            Value,
            "{stages} stages need a worker each, but there are {workers}; ask for more, or lower --stages"
        );
        Ok(())
    }

    /// Refuses now what would otherwise fail after a wait in a queue.
    fn footprint(&self, job: &Job, workers: usize) -> Result<Footprint> {
        self.check_stages(workers)?;
        Footprint::of(
            &Arc::new(job.clone()),
            &self.layout(workers),
            self.device.memory,
        )
    }

    /// The job's name, cut down to what every system takes in one of its own.
    fn plain_name(&self) -> String {
        let name = self.job.name().to_ascii_lowercase();
        let words = name.split(|letter: char| !letter.is_ascii_alphanumeric());
        let mut name = words
            .filter(|word| !word.is_empty())
            .collect::<Vec<_>>()
            .join("-");
        name.truncate(24);
        if name.is_empty() {
            "job".into()
        } else {
            name.trim_end_matches('-').into()
        }
    }
}

/// How to take a launched job up again. Once more with `--fresh` would discard it.
fn again(was_fresh: bool) -> &'static str {
    if was_fresh {
        "this command again, without --fresh"
    } else {
        "this command again"
    }
}

/// What the user can do next, each under a verb.
struct Hints(Vec<(&'static str, String)>);

impl Hints {
    fn say(&self) {
        self.0
            .iter()
            .for_each(|(verb, how)| say(format_args!("  {verb:6}  {how}")));
    }

    /// Ends a launch that does not wait for its job. `facts` is a JSON object.
    fn hand_over(&self, headline: &str, facts: Value, as_json: bool) -> Ended {
        if as_json {
            let mut all = Map::from_iter([("status".into(), "submitted".into())]);
            all.extend(facts.as_object().cloned().unwrap_or_default());
            all.extend(
                self.0
                    .iter()
                    .map(|(verb, how)| (verb.to_string(), how.as_str().into())),
            );
            return report(all.into());
        }
        print(headline);
        self.say();
        Ok(())
    }
}

pub fn run(command: &Command, registry: &Registry, as_json: bool) -> Ended {
    match command {
        Command::Slurm(args) => slurm::run(args, registry, as_json),
        Command::Kubernetes(args) => kubernetes::run(args, registry, as_json),
        Command::Ssh(args) => ssh::run(args, registry, as_json),
    }
}
