//! The devices of this machine.

use croton_graph::{Result, ensure};

use crate::{
    Config, Description, DeviceId, DeviceKind, Executor,
    gpu::{cuda, opencl},
};

/// How many devices of a kind there are, or why there is none.
pub fn count_devices(kind: DeviceKind) -> Result<usize> {
    match kind {
        DeviceKind::Cpu => Ok(1),
        DeviceKind::Cuda => cuda::count(),
        DeviceKind::OpenCl => opencl::count(),
    }
}

/// Says why a device is unusable, if it is. It takes none of a GPU's memory.
pub fn describe_device(device: DeviceId) -> Result<Description> {
    let describe = || {
        let count = count_devices(device.kind)?;
        ensure!(
            device.index < count,
            Unsupported,
            "this machine has {count} of that kind, numbered from 0; `croton devices` lists them"
        );
        match device.kind {
            DeviceKind::Cpu => Ok(Executor::new(&Config::default())?.describe()),
            DeviceKind::Cuda => cuda::describe(device.index),
            DeviceKind::OpenCl => opencl::describe(device.index),
        }
    };
    describe().map_err(|error| error.within(format_args!("cannot use {device}")))
}

/// Each device, or why it is unusable. A kind with no device at all is listed once, as its first.
pub fn devices() -> Vec<(DeviceId, Result<Description>)> {
    let all_of = |kind| {
        (0..count_devices(kind).unwrap_or(0).max(1)).map(move |index| DeviceId { kind, index })
    };
    DeviceKind::ALL
        .into_iter()
        .flat_map(all_of)
        .map(|device| (device, describe_device(device)))
        .collect()
}
