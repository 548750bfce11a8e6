//! This machine's cores and devices, as workers share them out.

use std::{num::NonZero, str::FromStr};

use croton_device::{DeviceId, count_devices, describe_device};
use croton_graph::{Error, Result};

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
        Ok(Self {
            first: text.parse()?,
            is_numbered: text.contains(':'),
        })
    }
}

impl DeviceChoice {
    /// At least one. All are of the first one's model, since a slower one would hold it back.
    pub fn for_workers(self, workers: usize) -> Vec<DeviceId> {
        let Self { first, is_numbered } = self;
        let count = if is_numbered || workers == 1 {
            1
        } else {
            count_devices(first.kind).unwrap_or(1)
        };
        let model = |device| describe_device(device).ok().map(|found| found.model);
        let others = (1..count).map(|index| DeviceId { index, ..first });
        let alike = others.filter(|&other| model(other) == model(first));
        [first].into_iter().chain(alike).take(workers).collect()
    }
}

/// A job keeps each of its data files open, and the usual soft limit is 1,024.
pub fn raise_open_file_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    // Where that is refused, the limit stays as it was.
    _ = setrlimit(
        Resource::Nofile,
        Rlimit {
            current: maximum,
            maximum,
        },
    );
}
