//! Which of a GPU's matrix instructions are used.

use std::env;

use croton_graph::{Result, error};

use super::context::HOPPER;

const VARIABLE: &str = "CROTON_TENSOR_CORES";
const FIRST_WITH_BFLOAT16: i32 = 80;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TensorCores {
    /// Their sums are made in integers.
    Off,
    Mma,
    Wgmma,
}

impl TensorCores {
    /// The best that this architecture has and the environment allows.
    pub fn of(architecture: i32) -> Result<Self> {
        let cap = match &*env::var_os(VARIABLE).unwrap_or_default().to_string_lossy() {
            "" | "wgmma" => Self::Wgmma,
            "mma" => Self::Mma,
            "off" => Self::Off,
            other => {
                return Err(error!(
                    Value,
                    "{VARIABLE} is `{other}`; use wgmma, mma or off, or unset it"
                ));
            }
        };
        Ok(cap.min(match architecture {
            HOPPER => Self::Wgmma,
            FIRST_WITH_BFLOAT16.. => Self::Mma,
            _ => Self::Off,
        }))
    }
}
