//! Feature detection for the CPU that this process runs on.

use crate::Architecture;

/// Defines the host's architecture, and a function that detects these features with a standard macro,
/// which takes only literals.
macro_rules! host {
    ($architecture:ident, $is_detected:ident: $($name:tt)*) => {
        pub const ARCHITECTURE: Architecture = Architecture::$architecture;

        /// Whether this machine has `feature`, which is named as in Rust's `target_feature`.
        pub fn has_feature(feature: &str) -> bool {
            false $(|| feature == $name && std::arch::$is_detected!($name))*
        }
    };
}

#[cfg(target_arch = "x86_64")]
host!(X86_64, is_x86_feature_detected:
    "sse4.2" "ssse3" "popcnt" "avx" "avx2" "fma" "bmi1" "bmi2" "lzcnt" "f16c" "movbe" "avxvnni"
    "avx512f" "avx512bw" "avx512cd" "avx512dq" "avx512vl" "avx512vnni" "avx512bf16"
);

#[cfg(target_arch = "aarch64")]
host!(Aarch64, is_aarch64_feature_detected: "neon" "dotprod" "i8mm" "bf16");
