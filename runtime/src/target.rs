//! Where a model runs.

use std::fmt;
use std::str::FromStr;

use anyshape_ir::Gpu;

use crate::{Error, ErrorKind, Result};

/// What a model is compiled for. Its text is what `--target` takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Target {
    /// `cpu`.
    #[default]
    Cpu,
    /// `cuda`: this machine's NVIDIA GPU, which is asked what it is.
    Cuda,
    /// `cuda:sm_80`: Ampere and all that are later. Compiling for it needs no GPU.
    CudaSm80,
    /// `cuda:sm_90`: Hopper and all that are later. Compiling for it needs no GPU.
    CudaSm90,
    /// `cuda-sim`: a slow simulator that checks the GPU kernels.
    #[doc(hidden)]
    CudaSim,
}

const NAMES: [(Target, &str); 5] = [
    (Target::Cpu, "cpu"),
    (Target::Cuda, "cuda"),
    (Target::CudaSm80, "cuda:sm_80"),
    (Target::CudaSm90, "cuda:sm_90"),
    (Target::CudaSim, "cuda-sim"),
];

impl Target {
    /// The architecture that it names.
    #[doc(hidden)]
    pub fn gpu(self) -> Option<Gpu> {
        match self {
            Self::CudaSm80 => Some(Gpu::Sm80),
            Self::CudaSm90 => Some(Gpu::Sm90),
            _ => None,
        }
    }

    /// The same, with [`Target::Cuda`] replaced by what the device is.
    /// So `Target::Cuda.resolved()` says whether a GPU can be used, and if not, why.
    pub fn resolved(self) -> Result<Self> {
        if self != Self::Cuda {
            return Ok(self);
        }
        Ok(if crate::cuda::host_gpu()? == Gpu::Sm80 { Self::CudaSm80 } else { Self::CudaSm90 })
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(NAMES.iter().find(|(target, _)| target == self).map_or("", |(_, name)| name))
    }
}

impl FromStr for Target {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        NAMES.iter().find(|(_, name)| *name == text).map(|(target, _)| *target).ok_or_else(|| {
            let problem =
                format!("`{text}` is not a target; expected cpu, cuda, cuda:sm_80 or cuda:sm_90");
            Error::new(ErrorKind::Options, problem)
        })
    }
}
