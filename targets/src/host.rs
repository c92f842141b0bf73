//! Feature detection for the CPU that this process runs on.

use crate::Architecture;

/// Whether this machine has `feature`, which is named as in Rust's `target_feature`.
#[cfg(target_arch = "x86_64")]
pub fn has_feature(architecture: Architecture, feature: &str) -> bool {
    // The standard macro takes only literals.
    macro_rules! detected {
        ($($name:tt)*) => {
            false $(|| feature == $name && std::arch::is_x86_feature_detected!($name))*
        };
    }
    architecture == Architecture::X86_64
        && detected!(
            "sse4.2" "ssse3" "popcnt" "avx" "avx2" "fma" "bmi1" "bmi2" "lzcnt" "f16c" "movbe" "avxvnni"
            "avx512f" "avx512bw" "avx512cd" "avx512dq" "avx512vl" "avx512vnni" "avx512bf16"
        )
}

/// No code is generated for this machine's architecture.
#[cfg(not(target_arch = "x86_64"))]
pub fn has_feature(_: Architecture, _: &str) -> bool {
    false
}
