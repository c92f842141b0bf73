//! [`Target`], the choice between the CPU and the GPU architectures.

use std::fmt;
use std::str::FromStr;

use crate::unstable::TargetExt;
use anyshape_targets::Gpu;

use crate::{Error, ErrorKind, Result};

/// The kind of processor that a model is compiled for. It prints and parses as `--target` spells
/// it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Target {
    /// `cpu`.
    #[default]
    Cpu,
    /// `cuda`: this machine's NVIDIA GPU, whose architecture is detected.
    Cuda,
    /// `cuda:sm_80`: Ampere and later GPUs. Compiling for it needs no GPU.
    CudaSm80,
    /// `cuda:sm_90`: Hopper and later GPUs. Compiling for it needs no GPU.
    CudaSm90,
    /// `cuda:sm_90a`: Hopper only, where it is the fastest choice. Compiling for it needs no GPU.
    CudaSm90a,
    /// `cuda-sim`: a slow simulator that checks the GPU kernels.
    #[doc(hidden)]
    CudaSim,
    /// `cuda-sim:sm_90a`: the simulator, with the kernels for `sm_90a`.
    #[doc(hidden)]
    CudaSimSm90a,
}

const NAMES: [(Target, &str); 7] = [
    (Target::Cpu, "cpu"),
    (Target::Cuda, "cuda"),
    (Target::CudaSm80, "cuda:sm_80"),
    (Target::CudaSm90, "cuda:sm_90"),
    (Target::CudaSm90a, "cuda:sm_90a"),
    (Target::CudaSim, "cuda-sim"),
    (Target::CudaSimSm90a, "cuda-sim:sm_90a"),
];

impl Target {
    /// Replaces [`Target::Cuda`] by the architecture of the first GPU, and returns any other target
    /// as it is. So `Target::Cuda.resolved()` says whether a GPU can be used, and if not, why.
    pub fn resolved(self) -> Result<Self> {
        self.resolved_on(0)
    }

    /// Like [`Target::resolved`], for the GPU with this number.
    pub fn resolved_on(self, device: usize) -> Result<Self> {
        if self != Self::Cuda {
            return Ok(self);
        }
        format!("cuda:{}", crate::cuda::best(device)?).parse()
    }
}

impl TargetExt for Target {
    fn gpu(self) -> Option<Gpu> {
        match self {
            Self::CudaSm80 => Some(Gpu::Sm80),
            Self::CudaSm90 => Some(Gpu::Sm90),
            Self::CudaSm90a => Some(Gpu::Sm90a),
            _ => None,
        }
    }

    fn simulated(self) -> Option<Gpu> {
        match self {
            Self::CudaSim => Some(Gpu::Sm80),
            Self::CudaSimSm90a => Some(Gpu::Sm90a),
            _ => None,
        }
    }

    fn check_device(self, device: usize) -> Result<()> {
        self.gpu().map_or(Ok(()), |gpu| crate::cuda::require(device, gpu))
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
                format!("`{text}` is not a target; expected cpu, cuda, cuda:sm_80, cuda:sm_90 or cuda:sm_90a");
            Error::new(ErrorKind::Options, problem)
        })
    }
}
