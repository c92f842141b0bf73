//! The table of GPUs.

use std::ops::RangeInclusive;

use anyshape_core::named_enum;

named_enum! {
    /// An NVIDIA architecture.
    #[non_exhaustive]
    Gpu {
        /// Ampere and all that are later.
        Sm80 = "sm_80",
        /// Hopper and all that are later.
        Sm90 = "sm_90",
        /// Hopper alone, with the instructions that only it has.
        Sm90a = "sm_90a",
    }
}

/// Everything that the compiler knows about a [`Gpu`].
#[derive(Debug)]
pub struct GpuSpec {
    /// The least and the greatest compute capability of a device that runs its code.
    pub capabilities: RangeInclusive<[i32; 2]>,
    /// The oldest CUDA version whose driver reads its PTX.
    pub cuda_version: [i32; 2],
    /// The most shared memory of a block, on every device that runs its code.
    pub shared_bytes: u32,
    /// Whether it has `wgmma`, the asynchronous matrix product of four warps.
    pub has_wgmma: bool,
    /// Whether a kernel may start before the one ahead of it ends, and waits for that one itself.
    /// NVIDIA calls this programmatic dependent launch.
    pub overlaps_launches: bool,
}

const ANY_LATER: [i32; 2] = [i32::MAX; 2];

const SM80: GpuSpec = GpuSpec {
    capabilities: [8, 0]..=ANY_LATER,
    // The first with over 4 KB of kernel parameters.
    cuda_version: [12, 1],
    shared_bytes: 99 << 10,
    has_wgmma: false,
    overlaps_launches: false,
};

const SM90: GpuSpec = GpuSpec { capabilities: [9, 0]..=ANY_LATER, ..SM80 };

const SM90A: GpuSpec = GpuSpec {
    capabilities: [9, 0]..=[9, 0],
    // The first with a `wgmma` of `u8` by `i8`.
    cuda_version: [12, 4],
    shared_bytes: 227 << 10,
    has_wgmma: true,
    overlaps_launches: true,
};

impl GpuSpec {
    /// The description of `gpu`.
    pub const fn of(gpu: Gpu) -> &'static Self {
        match gpu {
            Gpu::Sm80 => &SM80,
            Gpu::Sm90 => &SM90,
            Gpu::Sm90a => &SM90A,
        }
    }
}
