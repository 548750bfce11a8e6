//! The devices of this machine.

use croton_graph::Result;

use crate::{Config, Description, DeviceId, DeviceKind, Executor};

/// Each device, or why it is unusable. A kind with no device at all is listed once, as its first.
pub fn devices() -> Vec<(DeviceId, Result<Description>)> {
    let first = |kind| {
        let device = DeviceId { kind, index: 0 };
        (device, Executor::new(&Config { device, ..Config::default() }).map(|e| e.describe()))
    };
    DeviceKind::ALL.map(first).into()
}
