//! The processors that we generate code for.

use crate::id::named_enum;

named_enum! {
    /// An x86-64 feature level, perhaps with instructions for narrow types. Later ones are preferred.
    #[non_exhaustive]
    Cpu {
        /// SSE 4.2.
        V2 = "x86-64-v2",
        /// AVX2 and FMA.
        V3 = "x86-64-v3",
        /// The same with AVX-VNNI, as from Alder Lake on.
        V3Vnni = "x86-64-v3-vnni",
        /// AVX-512 F, BW, CD, DQ and VL.
        V4 = "x86-64-v4",
        /// The same with AVX-512 VNNI, as from Cascade Lake on.
        V4Vnni = "x86-64-v4-vnni",
        /// The same with AVX-512 BF16 too, as from Zen 4 and Sapphire Rapids on.
        V4Bf16 = "x86-64-v4-bf16",
    }
}

impl Cpu {
    /// The best that this machine runs, if any.
    pub fn host() -> Option<Self> {
        Self::ALL.iter().copied().rfind(|cpu| cpu.runs_here())
    }

    /// Whether this machine runs it.
    pub fn runs_here(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        {
            macro_rules! has {
                ($($feature:tt),*) => { true $(&& std::arch::is_x86_feature_detected!($feature))* };
            }
            self.extends().is_none_or(Self::runs_here)
                && match self {
                    Self::V2 => has!("sse4.2", "ssse3", "popcnt"),
                    Self::V3 => has!("avx2", "fma", "bmi1", "bmi2", "lzcnt", "f16c", "movbe"),
                    Self::V3Vnni => has!("avxvnni"),
                    Self::V4 => has!("avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"),
                    Self::V4Vnni => has!("avx512vnni"),
                    Self::V4Bf16 => has!("avx512bf16"),
                }
        }
        #[cfg(not(target_arch = "x86_64"))]
        false
    }
}

#[doc(hidden)]
impl Cpu {
    fn extends(self) -> Option<Self> {
        match self {
            Self::V2 => None,
            Self::V3 => Some(Self::V2),
            Self::V3Vnni | Self::V4 => Some(Self::V3),
            Self::V4Vnni => Some(Self::V4),
            Self::V4Bf16 => Some(Self::V4Vnni),
        }
    }

    /// Whether it has every instruction of `other`.
    pub fn includes(self, other: Self) -> bool {
        self == other || self.extends().is_some_and(|base| base.includes(other))
    }

    /// Without the instructions for narrow types.
    pub fn level(self) -> Self {
        [Self::V4, Self::V3].into_iter().find(|&level| self.includes(level)).unwrap_or(Self::V2)
    }

    /// As [`Cpu::from_name`], with `native` for the host. The error lists the names.
    pub fn parse(name: &str) -> Result<Self, String> {
        let found = if name == "native" { Self::host() } else { Self::from_name(name) };
        let names: Vec<&str> = Self::ALL.iter().map(|cpu| cpu.name()).collect();
        found.ok_or_else(|| format!("`{name}` is not native or one of {}", names.join(", ")))
    }

    /// What it adds to the one that it extends.
    pub fn features(self) -> &'static str {
        match self {
            Self::V2 => "SSE 4.2",
            Self::V3 => "AVX2 and FMA",
            Self::V3Vnni => "AVX-VNNI",
            Self::V4 => "AVX-512",
            Self::V4Vnni => "AVX-512 VNNI",
            Self::V4Bf16 => "AVX-512 BF16",
        }
    }

    /// How many `f32` values fit its widest register.
    pub fn lanes(self) -> u16 {
        match self.level() {
            Self::V2 => 4,
            Self::V3 => 8,
            _ => 16,
        }
    }

    /// Whether it multiplies and adds with one rounding.
    pub fn has_fma(self) -> bool {
        self >= Self::V3
    }
}
