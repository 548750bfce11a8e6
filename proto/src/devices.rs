//! Which of a cluster's workers a job asks for. That decides only its speed.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Devices {
    /// The fastest, so that no slow worker holds them back.
    #[default]
    Auto,
    /// Every worker, however slow.
    All,
    /// The fastest of those with this kind of device, as in `cuda`.
    Kind(String),
}

impl Devices {
    /// Any other name is taken for a kind's.
    pub fn named(name: &str) -> Self {
        match name {
            "auto" => Self::Auto,
            "all" => Self::All,
            kind => Self::Kind(kind.into()),
        }
    }

    /// `device` is a worker's, as in `cuda:1`.
    pub fn include(&self, device: &str) -> bool {
        match self {
            Self::Auto | Self::All => true,
            Self::Kind(kind) => device.split(':').next() == Some(kind),
        }
    }
}

impl fmt::Display for Devices {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Auto => "auto",
            Self::All => "all",
            Self::Kind(kind) => kind,
        })
    }
}
