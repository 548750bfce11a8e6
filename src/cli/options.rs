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
use croton_device::{DeviceId, DeviceKind, Linker, count_devices, describe_device};
use croton_graph::{
    Error, Result, ensure, error,
    job::{self, Compiled, JobFile},
    limits::{MAX_JOB_BYTES, MAX_STAGES},
    registry::Registry,
};
use croton_proto::Submission;

use super::inputs::Inputs;
use crate::{footprint::Footprint, launch::Layout, results, saved_job};

/// Of workers on one machine, and of threads in one worker.
const MOST: usize = 1024;

#[derive(Args, Clone)]
pub struct JobOptions {
    /// The job file, or a job that a program saved
    pub job: PathBuf,
    /// Where the job's data files are [default: beside the job file]
    #[arg(long, value_name = "DIR")]
    pub data_dir: Option<PathBuf>,
    /// Change a key of the job, as in `epochs=3` or `phase.0.batch=64`
    #[arg(long = "set", value_name = "KEY=VALUE")]
    pub overrides: Vec<String>,
    /// Cut the model into this many parts, each on its own workers [default: the fewest that fit]
    #[arg(long, value_name = "N", value_parser = stages)]
    pub stages: Option<usize>,
}

impl JobOptions {
    pub fn name(&self) -> String {
        self.job.file_stem().unwrap_or_default().to_string_lossy().into_owned()
    }

    pub fn data_folder(&self) -> &Path {
        let beside = self.job.parent().filter(|folder| !folder.as_os_str().is_empty());
        self.data_dir.as_deref().or(beside).unwrap_or(Path::new("."))
    }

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
        let inputs = Inputs::new(&self.job, self.data_folder());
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

pub fn job_id(compiled: &Compiled, device: DeviceKind) -> String {
    crate::library::session::gpus::id_on(&compiled.identity, device)
}

/// Refuses all that can be known to fail before any process starts.
pub fn prepare(compiled: &Compiled, layout: &Layout) -> Result<Submission> {
    croton_device::validate_environment()?;
    let device = layout.devices[0];
    let (id, mut job) = (job_id(compiled, device.kind), compiled.job.clone());
    let mut gpu_bytes = None;
    if let Some(gpu) = layout.fleet.as_ref().and_then(|fleet| fleet.gpu()) {
        job.move_to_gpu(gpu.into());
    } else if !device.is_cpu() {
        let gpu = describe_device(device)?;
        gpu_bytes = Some(gpu.memory_bytes / layout.workers.div_ceil(layout.devices.len()) as u64);
        job.move_to_gpu(gpu.detail);
    }
    let job = Arc::new(job);
    let footprint = Footprint::of(&job, layout, layout.memory.or(gpu_bytes))?;
    let is_here = layout.fleet.is_none();
    if is_here {
        footprint.check_fits()?;
    }
    // Workers that share a device each report all of it, so the coordinator could not tell.
    let to_fit = Some(footprint.arrangement.grid.stages)
        .filter(|&own| own > 1 && layout.memory.is_none() && is_here);
    // Decoding here finds a damaged file early, and spares each worker the work.
    let used = compiled.job.phases.iter().map(|phase| &compiled.job.datasets[phase.dataset]);
    used.flat_map(|dataset| dataset.columns.values())
        .try_for_each(|column| Reader::open(column).map(drop))?;
    Ok(Submission { id, job, workers: layout.workers, stages: layout.stages.or(to_fit) })
}

pub fn count(text: &str) -> Result<usize, String> {
    text.parse()
        .ok()
        .filter(|count| (1..=MOST).contains(count))
        .ok_or(format!("it must be a whole number from 1 to {MOST}"))
}

fn stages(text: &str) -> Result<usize, String> {
    let stages = text.parse().ok().filter(|stages| (1..=MAX_STAGES).contains(stages));
    stages.ok_or(format!("it must be a whole number from 1 to {MAX_STAGES}"))
}

/// Bytes, from a number with a unit such as MB or GiB.
pub fn size(text: &str) -> Result<u64, String> {
    let number = text.trim_end_matches(char::is_alphabetic);
    let unit = text[number.len()..].to_ascii_lowercase();
    let prefix = unit.strip_suffix('b').unwrap_or(&unit);
    let (prefix, base) = prefix.strip_suffix('i').map_or((prefix, 1000f64), |rest| (rest, 1024.0));
    let power = ["", "k", "m", "g", "t"].iter().position(|own| *own == prefix);
    let bytes = number
        .trim()
        .parse::<f64>()
        .ok()
        .zip(power)
        .map(|(count, power)| count * base.powi(power as i32));
    let bytes = bytes.filter(|bytes| (1.0..1e18).contains(bytes)).map(|bytes| bytes as u64);
    bytes.ok_or("it must be a size, such as 600MB or 8GiB".into())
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
    pub first: DeviceId,
    pub is_numbered: bool,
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

#[derive(Args, Clone)]
pub struct DeviceOptions {
    /// Threads in each worker [default: the cores, shared out]
    #[arg(long, value_name = "N", value_parser = count)]
    pub threads: Option<usize>,
    /// cpu, cuda or opencl. Workers take a GPU each in turn, unless one is named, as in cuda:1
    #[arg(long, default_value = "cpu")]
    pub device: DeviceChoice,
    /// auto, fast, reference (op by op), or check (both, compared)
    #[arg(long, default_value = "auto")]
    linker: Linker,
    /// The memory that a job may take of each worker, as in 8GB [default: what its device has]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub memory: Option<u64>,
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
    /// Worker processes [default: one for each stage]
    #[arg(long, value_name = "N", value_parser = count)]
    workers: Option<usize>,
    #[command(flatten)]
    device: DeviceOptions,
}

impl LayoutOptions {
    pub fn new(workers: usize, device: &DeviceOptions) -> Self {
        Self { workers: Some(workers), device: device.clone() }
    }

    pub fn with(
        &self,
        Settings { heartbeat_timeout, commit_interval }: Settings,
        stages: Option<usize>,
    ) -> Layout {
        let (workers, memory) = (self.workers.or(stages).unwrap_or(1), self.device.memory);
        let croton_device::Config { threads, linker, .. } = self.device.config(workers);
        let devices = self.device.device.for_workers(workers);
        Layout {
            stages,
            memory,
            heartbeat_timeout,
            commit_interval,
            ..Layout::new(workers, devices, threads, linker)
        }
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
