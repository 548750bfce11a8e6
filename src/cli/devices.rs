//! `croton devices`.

use croton_launch::show_bytes;
use serde_json::json;

use super::{Ended, print_aligned, report};

pub fn run(as_json: bool) -> Ended {
    let (mut objects, mut lines) = (Vec::new(), Vec::new());
    for (device, description) in croton_device::devices() {
        let name = device.to_string();
        match description {
            Ok(found) => {
                let (gpu, bytes) = (found.gpu(), found.memory_bytes);
                objects.push(json!({
                    "name": name, "usable": true, "detail": found.detail, "memory_bytes": bytes, "gpu": gpu
                }));
                let detail = match found.conformance.deviation(true) {
                    Some(deviation) => format!("{}. It {deviation}", found.detail),
                    None => found.detail,
                };
                lines.push(vec![name, show_bytes(bytes), detail]);
            }
            Err(error) => {
                let reason = error
                    .message
                    .trim_start_matches(&format!("cannot use {name}: "));
                objects.push(json!({"name": name, "usable": false, "reason": reason}));
                lines.push(vec![name, "unusable".into(), reason.into()]);
            }
        }
    }
    if as_json {
        return report(json!({"devices": objects}));
    }
    print_aligned(&lines);
    Ok(())
}
