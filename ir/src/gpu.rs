//! The GPUs that we generate code for.

use crate::id::named_enum;

named_enum! {
    /// An NVIDIA architecture. Code for one also runs on those after it.
    #[non_exhaustive]
    Gpu {
        /// Ampere and Ada.
        Sm80 = "sm_80",
        /// Hopper.
        Sm90 = "sm_90",
    }
}

impl Gpu {
    /// The major number of its compute capability.
    #[doc(hidden)]
    pub fn major(self) -> i32 {
        match self {
            Self::Sm80 => 8,
            Self::Sm90 => 9,
        }
    }
}
