//! From a job's path to what a coordinator is given.

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
    sync::Arc,
};

use clap::Args;
use croton_data::Reader;
use croton_device::{DeviceKind, describe_device};
use croton_graph::{
    Result, ensure, error,
    job::{self, Compiled, JobFile},
    limits::MAX_JOB_BYTES,
    registry::Registry,
};
use croton_proto::Submission;

use super::values::stages;
use crate::{cli::inputs::Inputs, footprint::Footprint, launch::Layout, results, saved_job};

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
