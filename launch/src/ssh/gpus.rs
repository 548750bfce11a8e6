//! The GPUs of another machine, as `croton devices --json` lists them there.

use croton_device::DeviceId;
use croton_graph::{Gpu, Result, error};
use serde_json::Value;

use crate::DeviceChoice;

#[derive(Debug)]
pub struct HostGpu {
    pub id: DeviceId,
    pub gpu: Gpu,
}

/// Those that the choice allows. There is at least one.
pub fn usable(printed: &str, choice: DeviceChoice) -> Result<Vec<HostGpu>> {
    let list = printed
        .find("{\"devices\"")
        .and_then(|at| printed[at..].lines().next());
    let list: Value = list
        .and_then(|list| serde_json::from_str(list).ok())
        .unwrap_or_default();
    let (mut found, mut reason) = (Vec::new(), "`croton devices` does not list it");
    for entry in list["devices"].as_array().into_iter().flatten() {
        let id = entry["name"]
            .as_str()
            .and_then(|name| name.parse::<DeviceId>().ok());
        let is_chosen = |id: &DeviceId| {
            if choice.is_numbered {
                *id == choice.first
            } else {
                id.kind == choice.first.kind
            }
        };
        match (
            id.filter(is_chosen),
            serde_json::from_value(entry["gpu"].clone()).ok(),
        ) {
            (Some(id), Some(gpu)) => found.push(HostGpu { id, gpu }),
            (Some(_), None) => reason = entry["reason"].as_str().unwrap_or(reason),
            (None, _) => {}
        }
    }
    if found.is_empty() {
        return Err(error!(Unsupported, "cannot use {}: {reason}", choice.first));
    }
    Ok(found)
}
