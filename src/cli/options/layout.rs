//! The options that say on what, and at what pace, a job runs.

use std::time::Duration;

use clap::Args;
use croton_coordinator::core::Settings;
use croton_device::Linker;
use croton_launch::{DeviceChoice, ProcessLayout, cores};

use super::values::{MOST, count, seconds, size};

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
        Self {
            workers: Some(workers),
            device: device.clone(),
        }
    }

    pub fn with(
        &self,
        Settings {
            heartbeat_timeout,
            commit_interval,
            ..
        }: Settings,
        stages: Option<usize>,
    ) -> ProcessLayout {
        let (workers, memory) = (self.workers.or(stages).unwrap_or(1), self.device.memory);
        let croton_device::Config {
            threads, linker, ..
        } = self.device.config(workers);
        let devices = self.device.device.for_workers(workers);
        ProcessLayout {
            stages,
            memory,
            heartbeat_timeout,
            commit_interval,
            ..ProcessLayout::new(workers, devices, threads, linker)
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
            ..default
        }
    }
}
