//! The processors that we generate code for.

use crate::id::named_enum;

named_enum! {
    /// An x86-64 feature level. Each includes those before it.
    #[non_exhaustive]
    Cpu {
        /// SSE 4.2.
        V2 = "x86-64-v2",
        /// AVX2 and FMA.
        V3 = "x86-64-v3",
        /// AVX-512 F, BW, CD, DQ and VL.
        V4 = "x86-64-v4",
    }
}

impl Cpu {
    /// The highest level that this machine runs, if any.
    pub fn host() -> Option<Self> {
        #[cfg(target_arch = "x86_64")]
        {
            macro_rules! has {
                ($($feature:tt),*) => { true $(&& std::arch::is_x86_feature_detected!($feature))* };
            }
            let v2 = has!("sse4.2", "ssse3", "popcnt");
            let v3 = v2 && has!("avx2", "fma", "bmi1", "bmi2", "lzcnt", "f16c", "movbe");
            let v4 = v3 && has!("avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl");
            [(v4, Self::V4), (v3, Self::V3), (v2, Self::V2)]
                .into_iter()
                .find_map(|(present, level)| present.then_some(level))
        }
        #[cfg(not(target_arch = "x86_64"))]
        None
    }

    /// What it adds to the level before it.
    pub fn features(self) -> &'static str {
        match self {
            Self::V2 => "SSE 4.2",
            Self::V3 => "AVX2 and FMA",
            Self::V4 => "AVX-512",
        }
    }

    /// How many `f32` values fit its widest register.
    pub fn lanes(self) -> u16 {
        match self {
            Self::V2 => 4,
            Self::V3 => 8,
            Self::V4 => 16,
        }
    }

    /// Whether it multiplies and adds with one rounding.
    pub fn has_fma(self) -> bool {
        self >= Self::V3
    }
}
