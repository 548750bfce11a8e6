//! Options that several commands share, and what they load.

use std::{
    fs::File,
    io::Read,
    num::NonZero,
    path::{Path, PathBuf},
    str::FromStr,
    sync::Arc,
    time::Duration,
};

use clap::Args;
use croton_coordinator::core::Settings;
use croton_data::Reader;
use croton_device::{DeviceId, Linker, count_devices, describe_device};
use croton_graph::{
    Error, Result, ensure, error,
    job::{self, Compiled, JobFile},
    limits::MAX_JOB_BYTES,
    registry::Registry,
};
use croton_proto::Submission;

use super::inputs::Inputs;
use crate::{footprint::Footprint, launch::Layout, results, saved_job};

/// Of workers on one machine, and of threads in one worker.
const MOST: usize = 1024;

#[derive(Args)]
pub struct JobOptions {
    /// The job file, or a job that a program saved
    pub job: PathBuf,
    /// Where the job's data files are [default: beside the job file]
    #[arg(long, value_name = "DIR")]
    pub data_dir: Option<PathBuf>,
    /// Change a key of the job, as in `epochs=3` or `phase.0.batch=64`
    #[arg(long = "set", value_name = "KEY=VALUE")]
    pub overrides: Vec<String>,
}

impl JobOptions {
    pub fn compile(&self, registry: &Registry) -> Result<(Compiled, Inputs)> {
        let name = self.job.display().to_string();
        let mut bytes = Vec::new();
        let read = File::open(&self.job)
            .and_then(|file| file.take(MAX_JOB_BYTES as u64 + 1).read_to_end(&mut bytes));
        read.map_err(|cause| error!(Data, "cannot read the job file {name}: {cause}"))?;
        if bytes.starts_with(saved_job::MAGIC) {
            return self.open_saved(registry);
        }
        ensure!(
            bytes.len() <= MAX_JOB_BYTES,
            Limit,
            "{name} is over the limit of {MAX_JOB_BYTES} bytes for a job file; keep arrays in files of their own, and `load` them"
        );
        let text = String::from_utf8(bytes).map_err(|cause| {
            error!(Data, "{name} is not UTF-8 text ({cause}); save it as UTF-8")
        })?;
        ensure!(
            !text.trim_start_matches(['\u{feff}', ' ', '\r', '\n']).starts_with("```"),
            Value,
            "{name} starts with ```, as a block copied from Markdown does; delete that line and the last"
        );
        let beside = self
            .job
            .parent()
            .filter(|folder| !folder.as_os_str().is_empty())
            .unwrap_or(Path::new("."));
        let inputs = Inputs::new(&self.job, self.data_dir.as_deref().unwrap_or(beside));
        let compiled = job::compile(
            &JobFile { name: &name, text: &text, overrides: &self.overrides },
            registry,
            &inputs,
        )?;
        results::check_storable(&compiled.job)?;
        Ok((compiled, inputs))
    }

    fn open_saved(&self, registry: &Registry) -> Result<(Compiled, Inputs)> {
        ensure!(
            self.overrides.is_empty() && self.data_dir.is_none(),
            Value,
            "a saved job takes no --set or --data-dir; change the program that saved it"
        );
        let compiled = saved_job::read(&self.job, registry)?;
        results::check_storable(&compiled.job)?;
        let inputs = Inputs::new(&self.job, Path::new("."));
        let mut columns = compiled.job.datasets.iter().flat_map(|dataset| dataset.columns.values());
        columns.try_for_each(|column| inputs.remember(column))?;
        Ok((compiled, inputs))
    }
}

/// Refuses all that can be known to fail before any process starts.
pub fn prepare(compiled: &Compiled, layout: &Layout) -> Result<Submission> {
    croton_device::validate_environment()?;
    let (mut id, mut job) = (compiled.identity.clone(), compiled.job.clone());
    let device = layout.devices[0];
    let mut gpu_bytes = None;
    if !device.is_cpu() {
        let gpu = describe_device(device)?;
        gpu_bytes = Some(gpu.memory_bytes / layout.workers.div_ceil(layout.devices.len()) as u64);
        job.move_to_gpu(gpu.detail);
        // Its bits are not the CPU's, so it is another job.
        id =
            blake3::hash(format!("{id} on {}", device.kind.name()).as_bytes()).to_hex().to_string();
    }
    Footprint::of(&job, layout)?.check_fits(gpu_bytes)?;
    // Decoding here finds a damaged file early, and spares each worker the work.
    let used = compiled.job.phases.iter().map(|phase| &compiled.job.datasets[phase.dataset]);
    used.flat_map(|dataset| dataset.columns.values())
        .try_for_each(|column| Reader::open(column).map(drop))?;
    Ok(Submission { id, job: Arc::new(job), workers: layout.workers })
}

fn count(text: &str) -> Result<usize, String> {
    text.parse()
        .ok()
        .filter(|count| (1..=MOST).contains(count))
        .ok_or(format!("it must be a whole number from 1 to {MOST}"))
}

fn seconds(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=86_400.0).contains(seconds));
    seconds
        .map(Duration::from_secs_f64)
        .ok_or("it must be a number of seconds from 0.001 to 86400".into())
}

pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, NonZero::get)
}

#[derive(Clone, Copy)]
pub struct DeviceChoice {
    first: DeviceId,
    is_numbered: bool,
}

impl FromStr for DeviceChoice {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(Self { first: text.parse()?, is_numbered: text.contains(':') })
    }
}

impl DeviceChoice {
    /// At least one. Only those of the first one's model give its bits.
    pub fn for_workers(self, workers: usize) -> Vec<DeviceId> {
        let Self { first, is_numbered } = self;
        let count =
            if is_numbered || workers == 1 { 1 } else { count_devices(first.kind).unwrap_or(1) };
        let model = |device| describe_device(device).ok().map(|found| found.detail);
        let others = (1..count).map(|index| DeviceId { index, ..first });
        let alike = others.filter(|&other| model(other) == model(first));
        [first].into_iter().chain(alike).take(workers).collect()
    }
}

#[derive(Args)]
pub struct DeviceOptions {
    /// Threads in each worker [default: the cores, shared out]
    #[arg(long, value_name = "N", value_parser = count)]
    threads: Option<usize>,
    /// cpu, cuda or opencl. Workers take a GPU each in turn, unless one is named, as in cuda:1
    #[arg(long, default_value = "cpu")]
    device: DeviceChoice,
    /// auto, fast, reference (op by op), or check (both, compared)
    #[arg(long, default_value = "auto")]
    linker: Linker,
}

impl DeviceOptions {
    pub fn config(&self, workers: usize) -> croton_device::Config {
        croton_device::Config {
            device: self.device.first,
            threads: self.threads.unwrap_or((cores() / workers).clamp(1, MOST)),
            linker: self.linker,
        }
    }
}

#[derive(Args)]
pub struct LayoutOptions {
    /// Worker processes
    #[arg(long, value_name = "N", default_value = "1", value_parser = count)]
    workers: usize,
    #[command(flatten)]
    device: DeviceOptions,
}

impl LayoutOptions {
    pub fn with(&self, Settings { heartbeat_timeout, commit_interval }: Settings) -> Layout {
        let workers = self.workers;
        let croton_device::Config { threads, linker, .. } = self.device.config(workers);
        let devices = self.device.device.for_workers(workers);
        Layout { workers, devices, threads, linker, heartbeat_timeout, commit_interval }
    }
}

#[derive(Args)]
pub struct TimingOptions {
    /// Seconds of silence after which a worker is taken for lost [default: 6]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    heartbeat_timeout: Option<Duration>,
    /// Seconds of work between commits; longer where commits are costly [default: 1]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    commit_interval: Option<Duration>,
}

impl TimingOptions {
    pub fn settings(&self) -> Settings {
        let default = Settings::default();
        Settings {
            heartbeat_timeout: self.heartbeat_timeout.unwrap_or(default.heartbeat_timeout),
            commit_interval: self.commit_interval.unwrap_or(default.commit_interval),
        }
    }
}
