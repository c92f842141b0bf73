//! The table of CPUs.

use anyshape_core::{DType, named_enum};

use crate::{TileShape, Word, host};

named_enum! {
    /// A set of CPU instructions to generate code for: a feature level of x86-64 or AArch64, perhaps
    /// with dot products for int8 and bf16. Of two that a machine runs, the later is preferred.
    #[non_exhaustive]
    Cpu {
        /// SSE 4.2.
        V2 = "x86-64-v2",
        /// AVX2 and FMA.
        V3 = "x86-64-v3",
        /// AVX2 and AVX-VNNI, as from Alder Lake on.
        V3Vnni = "x86-64-v3-vnni",
        /// AVX-512 F, BW, CD, DQ and VL.
        V4 = "x86-64-v4",
        /// AVX-512 with VNNI, as from Cascade Lake on.
        V4Vnni = "x86-64-v4-vnni",
        /// AVX-512 with VNNI and BF16, as from Zen 4 and Sapphire Rapids on.
        V4Bf16 = "x86-64-v4-bf16",
        /// NEON, which every 64-bit Arm CPU has.
        Arm = "aarch64",
        /// NEON with int8 dot products, as from Neoverse N1, Cortex-A55 and Apple M1 on.
        ArmDotprod = "aarch64-dotprod",
        /// NEON with dot products and int8 matrix multiplication.
        ArmI8mm = "aarch64-i8mm",
        /// NEON with those and BF16, as from Neoverse V1 and Apple M2 on.
        ArmBf16 = "aarch64-bf16",
    }
}

impl Cpu {
    /// The best CPU level that this machine runs, if any.
    pub fn host() -> Option<Self> {
        Self::ALL.iter().copied().rfind(|cpu| cpu.runs_here())
    }

    /// Whether this machine has every instruction of this level.
    pub fn runs_here(self) -> bool {
        let spec = CpuSpec::of(self);
        spec.architecture == Architecture::HOST && spec.features().all(host::has_feature)
    }
}

/// Reads a name that `--target-cpu` takes, where `native` is the host. The error lists the names.
impl std::str::FromStr for Cpu {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let found = if name == "native" { Self::host() } else { Self::from_name(name) };
        let names: Vec<&str> = Self::ALL.iter().map(|cpu| cpu.name()).collect();
        found.ok_or_else(|| format!("`{name}` is not native or one of {}", names.join(", ")))
    }
}

/// An instruction set. `codegen` and `runtime` each have one module for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Architecture {
    /// 64-bit x86, with the System V calling convention.
    X86_64,
    /// 64-bit Arm. Code leaves `x18` alone, which macOS and Windows reserve.
    Aarch64,
}

impl Architecture {
    /// The architecture that this program was built for.
    pub const HOST: Self = host::ARCHITECTURE;

    /// Its CPU levels, from the lowest up.
    pub fn levels(self) -> impl DoubleEndedIterator<Item = Cpu> {
        Cpu::ALL.iter().copied().filter(move |&cpu| CpuSpec::of(cpu).architecture == self)
    }

    /// The target triple of the objects that both back ends write and the runtime loads, on every
    /// operating system.
    pub fn triple(self) -> &'static str {
        match self {
            Self::X86_64 => "x86_64-unknown-linux-gnu",
            Self::Aarch64 => "aarch64-unknown-linux-gnu",
        }
    }
}

/// Everything that the compiler knows about a [`Cpu`].
#[derive(Debug)]
pub struct CpuSpec {
    /// The CPU that this row describes.
    pub cpu: Cpu,
    /// Its instruction set.
    pub architecture: Architecture,
    /// The CPU whose instructions it adds to.
    pub extends: Option<Cpu>,
    /// The features that it adds, named as in Rust's `target_feature`.
    pub added_features: &'static [&'static str],
    /// The added features in words, for error messages.
    pub summary: &'static str,
    /// The same CPU without its optional dot products.
    pub baseline: Cpu,
    /// How many `f32` values fit one vector register.
    pub lanes: u16,
    /// The number of vector registers.
    pub registers: u16,
    /// Whether the CPU has a fused multiply-add.
    pub has_fma: bool,
    /// Whether it has instructions that convert between `f32` and `f16`.
    pub converts_f16: bool,
    /// Whether its plainest dot product of bytes is `i8` times `i8`, and not a saturating `u8` times `i8`.
    pub dots_signed_bytes: bool,
    /// The smallest second-level cache of a core that has these instructions.
    pub l2_bytes: u32,
    /// The operand types that its register tiles multiply. Each comes with the least CPU that does so
    /// at this vector width, which names the runtime's routine. For one type, the fastest is first.
    pub words: &'static [(Word, Cpu)],
    /// The register tiles that fill its registers, widest first.
    pub tiles: &'static [TileShape],
    /// The operand types that it multiplies faster as small matrices than by dot products. For those, the
    /// runtime has [`MATRIX_TILES`] too.
    pub matrix_words: &'static [Word],
}

const fn tile(rows: u16, cols: u16) -> TileShape {
    TileShape { rows, cols }
}

/// Tiles that cover a whole task, widest first. Their routines interleave the operands for a matrix
/// instruction, which pays only if each is then used many times.
pub const MATRIX_TILES: [TileShape; 2] = [tile(96, 64), tile(96, 32)];

const V2: CpuSpec = CpuSpec {
    cpu: Cpu::V2,
    architecture: Architecture::X86_64,
    extends: None,
    added_features: &["sse4.2", "ssse3", "popcnt"],
    summary: "SSE 4.2",
    baseline: Cpu::V2,
    lanes: 4,
    registers: 16,
    has_fma: false,
    converts_f16: false,
    dots_signed_bytes: false,
    l2_bytes: 256 << 10,
    words: &[(Word::F32, Cpu::V2), (Word::Shorts, Cpu::V2), (Word::Pairs, Cpu::V2)],
    tiles: &[tile(6, 8)],
    matrix_words: &[],
};

const V3: CpuSpec = CpuSpec {
    cpu: Cpu::V3,
    extends: Some(Cpu::V2),
    added_features: &["avx", "avx2", "fma", "bmi1", "bmi2", "lzcnt", "f16c", "movbe"],
    summary: "AVX2 and FMA",
    baseline: Cpu::V3,
    lanes: 8,
    has_fma: true,
    converts_f16: true,
    words: &[(Word::F32, Cpu::V3), (Word::Shorts, Cpu::V3), (Word::Pairs, Cpu::V3)],
    tiles: &[tile(6, 16), tile(2, 32)],
    ..V2
};

const V3_VNNI: CpuSpec = CpuSpec {
    cpu: Cpu::V3Vnni,
    extends: Some(Cpu::V3),
    added_features: &["avxvnni"],
    summary: "AVX-VNNI",
    words: &[
        (Word::F32, Cpu::V3),
        (Word::Shorts, Cpu::V3),
        (Word::Bytes, Cpu::V3Vnni),
        (Word::Pairs, Cpu::V3),
    ],
    ..V3
};

const V4: CpuSpec = CpuSpec {
    cpu: Cpu::V4,
    extends: Some(Cpu::V3),
    added_features: &["avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"],
    summary: "AVX-512",
    baseline: Cpu::V4,
    lanes: 16,
    registers: 32,
    l2_bytes: 1 << 20,
    words: &[(Word::F32, Cpu::V4), (Word::Shorts, Cpu::V4), (Word::Pairs, Cpu::V4)],
    tiles: &[tile(6, 64), tile(14, 32), tile(14, 16)],
    ..V3
};

const V4_VNNI: CpuSpec = CpuSpec {
    cpu: Cpu::V4Vnni,
    extends: Some(Cpu::V4),
    added_features: &["avx512vnni"],
    summary: "AVX-512 VNNI",
    words: &[
        (Word::F32, Cpu::V4),
        (Word::Shorts, Cpu::V4),
        (Word::Bytes, Cpu::V4Vnni),
        (Word::Pairs, Cpu::V4),
    ],
    ..V4
};

const V4_BF16: CpuSpec = CpuSpec {
    cpu: Cpu::V4Bf16,
    extends: Some(Cpu::V4Vnni),
    added_features: &["avx512bf16"],
    summary: "AVX-512 BF16",
    words: &[
        (Word::F32, Cpu::V4),
        (Word::Shorts, Cpu::V4),
        (Word::Bytes, Cpu::V4Vnni),
        (Word::Pairs, Cpu::V4),
        (Word::Bf16, Cpu::V4Bf16),
    ],
    ..V4
};

const ARM: CpuSpec = CpuSpec {
    cpu: Cpu::Arm,
    architecture: Architecture::Aarch64,
    extends: None,
    added_features: &["neon"],
    summary: "NEON",
    baseline: Cpu::Arm,
    lanes: 4,
    registers: 32,
    has_fma: true,
    converts_f16: true,
    dots_signed_bytes: true,
    l2_bytes: 256 << 10,
    words: &[(Word::F32, Cpu::Arm), (Word::Shorts, Cpu::Arm)],
    // Beside the sums, each row of the left operand takes a register, and the right operand takes two.
    tiles: &[tile(6, 16), tile(3, 32), tile(8, 8)],
    matrix_words: &[],
};

const ARM_DOTPROD: CpuSpec = CpuSpec {
    cpu: Cpu::ArmDotprod,
    extends: Some(Cpu::Arm),
    added_features: &["dotprod"],
    summary: "int8 dot products",
    words: &[(Word::F32, Cpu::Arm), (Word::Shorts, Cpu::Arm), (Word::Centered, Cpu::ArmDotprod)],
    ..ARM
};

const ARM_I8MM: CpuSpec = CpuSpec {
    cpu: Cpu::ArmI8mm,
    extends: Some(Cpu::ArmDotprod),
    added_features: &["i8mm"],
    summary: "int8 matrix multiplication",
    l2_bytes: 512 << 10,
    words: &[(Word::F32, Cpu::Arm), (Word::Shorts, Cpu::Arm), (Word::Bytes, Cpu::ArmI8mm)],
    matrix_words: &[Word::Bytes],
    ..ARM
};

const ARM_BF16: CpuSpec = CpuSpec {
    cpu: Cpu::ArmBf16,
    extends: Some(Cpu::ArmI8mm),
    added_features: &["bf16"],
    summary: "BF16",
    words: &[
        (Word::F32, Cpu::Arm),
        (Word::Shorts, Cpu::Arm),
        (Word::Bytes, Cpu::ArmI8mm),
        (Word::OddBf16, Cpu::ArmBf16),
    ],
    matrix_words: &[Word::Bytes, Word::OddBf16],
    ..ARM_I8MM
};

impl CpuSpec {
    /// The description of `cpu`.
    pub const fn of(cpu: Cpu) -> &'static Self {
        match cpu {
            Cpu::V2 => &V2,
            Cpu::V3 => &V3,
            Cpu::V3Vnni => &V3_VNNI,
            Cpu::V4 => &V4,
            Cpu::V4Vnni => &V4_VNNI,
            Cpu::V4Bf16 => &V4_BF16,
            Cpu::Arm => &ARM,
            Cpu::ArmDotprod => &ARM_DOTPROD,
            Cpu::ArmI8mm => &ARM_I8MM,
            Cpu::ArmBf16 => &ARM_BF16,
        }
    }

    /// This CPU, and then each that it extends.
    fn lineage(&self) -> impl Iterator<Item = &'static Self> + use<> {
        std::iter::successors(Some(Self::of(self.cpu)), |spec| spec.extends.map(Self::of))
    }

    /// All its features, named as in Rust's `target_feature`.
    pub fn features(&self) -> impl Iterator<Item = &'static str> + use<> {
        self.lineage().flat_map(|spec| spec.added_features).copied()
    }

    /// Whether the CPU has the feature of this name. Only an architecture's own module should ask.
    pub fn has_feature(&self, name: &str) -> bool {
        self.features().any(|feature| feature == name)
    }

    /// Whether the CPU runs all code for `other`.
    pub fn includes(&self, other: Cpu) -> bool {
        self.lineage().any(|spec| spec.cpu == other)
    }

    /// Whether its register tiles multiply operands of this type.
    pub fn multiplies(&self, word: Word) -> bool {
        self.words.iter().any(|&(own, _)| own == word)
    }

    /// The fastest way in which it multiplies a left operand that is stored as `left`.
    pub fn word_for(&self, left: DType) -> Option<Word> {
        self.words.iter().map(|&(word, _)| word).find(|word| word.left() == left)
    }

    /// All its tiles for operands of this type.
    pub fn tiles_of(&self, word: Word) -> impl Iterator<Item = TileShape> + use<> {
        let has_matrices = self.matrix_words.contains(&word);
        self.tiles.iter().copied().chain(MATRIX_TILES.into_iter().filter(move |_| has_matrices))
    }

    /// The narrowest of those tiles that covers `shape`, if that is a whole number of registers.
    pub fn tile_covering(&self, word: Word, shape: TileShape) -> Option<TileShape> {
        let covers = |tile: &TileShape| tile.rows >= shape.rows && tile.cols >= shape.cols;
        let narrowest = self.tiles_of(word).filter(covers).min_by_key(|tile| tile.cols);
        narrowest.filter(|_| shape.cols > 0 && shape.cols.is_multiple_of(self.lanes))
    }

    /// The symbol of the runtime's routine for the register tile that covers `shape`.
    pub fn tile_symbol(&self, word: Word, shape: TileShape) -> String {
        let shape = self.tile_covering(word, shape).unwrap_or(shape);
        let least = self.words.iter().find(|&&(own, _)| own == word).map_or(self.cpu, |it| it.1);
        let kind = if word == Word::F32 { String::new() } else { format!("{word}_") };
        format!("anyshape_{kind}tile_{shape}_{}", least.name().replace('-', "_"))
    }
}
