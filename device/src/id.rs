//! The names of devices.

use std::{fmt, str::FromStr};

use croton_graph::{Error, error};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum DeviceKind {
    #[default]
    Cpu,
    Cuda,
    OpenCl,
}

impl DeviceKind {
    pub const ALL: [Self; 3] = [Self::Cpu, Self::Cuda, Self::OpenCl];

    pub fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Cuda => "cuda",
            Self::OpenCl => "opencl",
        }
    }
}

/// A device of this machine, as in `cpu` or `cuda:1`. `cuda` alone is `cuda:0`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct DeviceId {
    pub kind: DeviceKind,
    /// Among the devices of its kind. All the cores together are CPU 0.
    pub index: usize,
}

impl DeviceId {
    pub const CPU: Self = Self { kind: DeviceKind::Cpu, index: 0 };

    pub fn is_cpu(self) -> bool {
        self.kind == DeviceKind::Cpu
    }
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::CPU => f.pad(self.kind.name()),
            Self { kind, index } => f.pad(&format!("{}:{index}", kind.name())),
        }
    }
}

impl FromStr for DeviceId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let (name, index) = text.split_once(':').unwrap_or((text, "0"));
        let kind = DeviceKind::ALL.into_iter().find(|kind| kind.name() == name);
        let id = kind.zip(index.parse().ok()).map(|(kind, index)| Self { kind, index });
        id.filter(|id| !id.is_cpu() || id.index == 0).ok_or_else(|| {
            error!(
                Value,
                "there is no device `{text}`; use cpu, cuda or opencl, or pick one of several GPUs \
                 as in cuda:1"
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_parse_and_print() {
        for (text, shown) in [("cpu", "cpu"), ("cuda", "cuda:0"), ("opencl:12", "opencl:12")] {
            assert_eq!(text.parse::<DeviceId>().unwrap().to_string(), shown);
        }
        for text in ["", "gpu", "CUDA", "cuda:", "cuda:-1", "cuda:0:0", "cpu:1"] {
            assert!(text.parse::<DeviceId>().unwrap_err().message.contains("cpu, cuda or opencl"));
        }
    }
}
