//! The GPUs that we generate code for.

use crate::id::named_enum;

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

#[doc(hidden)]
impl Gpu {
    /// Whether a device of this compute capability runs its code.
    pub fn runs_on(self, capability: [i32; 2]) -> bool {
        match self {
            Self::Sm80 => capability >= [8, 0],
            Self::Sm90 => capability >= [9, 0],
            Self::Sm90a => capability == [9, 0],
        }
    }

    /// The oldest CUDA that reads its code. 12.1 brought over 4 KB of parameters, and 12.4 a `wgmma`
    /// of unsigned and signed bytes.
    pub fn cuda_version(self) -> [i32; 2] {
        if self == Self::Sm90a { [12, 4] } else { [12, 1] }
    }

    /// The most shared memory of a block, on every device that runs its code.
    pub fn shared_bytes(self) -> u32 {
        if self == Self::Sm90a { 227 << 10 } else { 99 << 10 }
    }

    /// Whether it has [`crate::loops::Wgmma`].
    pub fn has_wgmma(self) -> bool {
        self == Self::Sm90a
    }

    /// Whether a kernel may start before the one ahead of it ends, and waits for that one itself.
    /// NVIDIA calls this programmatic dependent launch.
    pub fn overlaps_launches(self) -> bool {
        self == Self::Sm90a
    }
}
