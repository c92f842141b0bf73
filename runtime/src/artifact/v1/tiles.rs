//! The x86-64 matmul microkernels that stored machine code imports. **This module is frozen.**
//!
//! Cranelift's vectors stop at 128 bits, so its kernels call these routines to compute a register
//! tile at the CPU's full width. Their symbols, their argument layout and their results are part of
//! the artifact format. Each gives the same bits as the loop interpreter and as LLVM's microkernels.

use std::arch::x86_64::*;

/// The columns in one panel of the packed right operand.
const PANEL: usize = 32;

/// The arguments of a routine, which computes `c = a * b` or `c += a * b`.
///
/// Elements are 32-bit words, whatever they pack. Strides count words, unless they say otherwise.
#[derive(Clone, Copy)]
#[repr(C)]
struct TileArgs {
    /// The rows of `a` and `c`. A count that the routine lacks computes nothing.
    rows: i64,
    /// The length of the inner axis.
    depth: i64,
    /// 1 to add to `c`, and 0 to overwrite it.
    accumulate: i64,
    a: *const f32,
    /// The stride between rows of `a`.
    a_stride: i64,
    /// The stride along a row of `a`.
    a_step: i64,
    b: *const f32,
    /// The stride between rows of a panel of `b`.
    b_stride: i64,
    /// The stride between panels of `b`.
    b_panel: i64,
    c: *mut f32,
    /// The stride between rows of `c`.
    c_stride: i64,
    /// The first address to prefetch, or null.
    prefetch: *const u8,
    /// The bytes from one step's prefetch to the next step's.
    prefetch_stride: i64,
    /// The bytes from a step's first prefetch to its second.
    prefetch_second: i64,
}

struct Routine {
    symbol: &'static str,
    /// Whether this machine has the CPU features that the function uses.
    runs_here: fn() -> bool,
    function: unsafe extern "sysv64" fn(&TileArgs),
}

fn find(symbol: &str) -> Option<&'static Routine> {
    ROUTINES.iter().copied().flatten().find(|routine| routine.symbol == symbol)
}

/// The address of the routine `symbol`, if it exists and this machine can run it.
pub fn address_of(symbol: &str) -> Option<usize> {
    find(symbol).filter(|routine| (routine.runs_here)()).map(|routine| routine.function as usize)
}

/// A vector register of 32-bit words, with the multiply-add for one operand type.
///
/// Calling a method is safe only on a CPU that has the instructions which it uses.
trait Register: Copy {
    const LANES: usize;

    unsafe fn splat(word: i32) -> Self;

    /// In each lane, adds to `sum` the dot product of the elements packed in `self` and `factor`.
    unsafe fn multiply_add(self, factor: Self, sum: Self) -> Self;
}

macro_rules! register {
    ($name:ident($register:ty), |$x:ident| $splat:expr, |$a:ident, $b:ident, $c:ident| $multiply_add:expr) => {
        #[derive(Clone, Copy)]
        #[repr(transparent)]
        struct $name($register);

        impl Register for $name {
            const LANES: usize = size_of::<Self>() / size_of::<i32>();

            #[inline(always)]
            unsafe fn splat($x: i32) -> Self {
                // SAFETY: the intrinsics need only their CPU features, which the caller ensures.
                Self(unsafe { $splat })
            }

            #[inline(always)]
            unsafe fn multiply_add(self, factor: Self, sum: Self) -> Self {
                let ($a, $b, $c) = (self.0, factor.0, sum.0);
                // SAFETY: the intrinsics need only their CPU features, which the caller ensures.
                Self(unsafe { $multiply_add })
            }
        }
    };
}

#[inline(always)]
fn float(word: i32) -> f32 {
    f32::from_bits(word as u32)
}

register!(F32Sse(__m128), |x| _mm_set1_ps(float(x)), |a, b, c| _mm_add_ps(_mm_mul_ps(a, b), c));
register!(F32Avx2(__m256), |x| _mm256_set1_ps(float(x)), |a, b, c| _mm256_fmadd_ps(a, b, c));
register!(F32Avx512(__m512), |x| _mm512_set1_ps(float(x)), |a, b, c| _mm512_fmadd_ps(a, b, c));
register!(Int16Sse(__m128i), |x| _mm_set1_epi32(x), |a, b, c| _mm_add_epi32(
    _mm_madd_epi16(a, b),
    c
));
register!(Int16Avx2(__m256i), |x| _mm256_set1_epi32(x), |a, b, c| _mm256_add_epi32(
    _mm256_madd_epi16(a, b),
    c
));
register!(Int16Avx512(__m512i), |x| _mm512_set1_epi32(x), |a, b, c| _mm512_add_epi32(
    _mm512_madd_epi16(a, b),
    c
));
register!(Int8Sse(__m128i), |x| _mm_set1_epi32(x), |a, b, c| _mm_add_epi32(
    _mm_madd_epi16(_mm_maddubs_epi16(a, b), _mm_set1_epi16(1)),
    c
));
register!(Int8Avx2(__m256i), |x| _mm256_set1_epi32(x), |a, b, c| _mm256_add_epi32(
    _mm256_madd_epi16(_mm256_maddubs_epi16(a, b), _mm256_set1_epi16(1)),
    c
));
register!(Int8Avx512(__m512i), |x| _mm512_set1_epi32(x), |a, b, c| _mm512_add_epi32(
    _mm512_madd_epi16(_mm512_maddubs_epi16(a, b), _mm512_set1_epi16(1)),
    c
));
register!(Int8AvxVnni(__m256i), |x| _mm256_set1_epi32(x), |a, b, c| _mm256_dpbusd_avx_epi32(
    c, a, b
));
register!(Int8Avx512Vnni(__m512i), |x| _mm512_set1_epi32(x), |a, b, c| _mm512_dpbusd_epi32(
    c, a, b
));
register!(Bf16Avx512(__m512), |x| _mm512_set1_ps(float(x)), |a, b, c| {
    let pairs = std::mem::transmute::<__m512, __m512bh>;
    _mm512_dpbf16_ps(c, pairs(a), pairs(b))
});

/// Unlike `read_unaligned`, access through this adds no calls to a build with debug assertions.
#[repr(C, packed)]
struct Unaligned<T>(T);

/// A loop that is unrolled at every optimisation level, so that its arrays stay in registers.
macro_rules! unrolled {
    (for $index:ident in rows($count:expr) $body:block) => {
        unrolled!($index, $count, $body, 0 1 2 3 4 5 6 7 8 9 10 11 12 13)
    };
    (for $index:ident in registers($count:expr) $body:block) => {
        unrolled!($index, $count, $body, 0 1 2 3)
    };
    ($index:ident, $count:expr, $body:block, $($position:literal)*) => {{
        $(if const { $position < $count } {
            let $index: usize = $position;
            $body
        })*
    }};
}

#[inline(always)]
fn step(pointer: *const f32, count: usize, stride: i64) -> *const f32 {
    pointer.wrapping_offset((count as isize).wrapping_mul(stride as isize))
}

/// Computes a tile of exactly `ROWS` rows of `WIDTH` registers.
///
/// # Safety
///
/// The CPU must have the instructions of `R`. `args` must point to the operands of a tile of this size.
#[inline(always)]
unsafe fn multiply<R: Register, const ROWS: usize, const WIDTH: usize, const PREFETCH: bool>(
    args: &TileArgs,
) {
    let TileArgs { mut a, mut b, mut prefetch, a_stride, a_step, b_stride, b_panel, .. } = *args;
    let c = |i, j| step(args.c, i, args.c_stride).cast::<Unaligned<R>>().wrapping_add(j).cast_mut();

    // SAFETY: the caller ensures the CPU features, and that each element of the three operands is
    // valid. `Unaligned` removes any need for alignment, and a prefetch may name any address.
    unsafe {
        let mut sums = [[R::splat(0); WIDTH]; ROWS];
        if args.accumulate != 0 {
            unrolled!(for i in rows(ROWS) {
                unrolled!(for j in registers(WIDTH) {
                    sums[i][j] = (*c(i, j)).0;
                });
            });
        }
        for _ in 0..args.depth {
            if PREFETCH {
                _mm_prefetch::<_MM_HINT_T1>(prefetch.cast());
                // A tile narrower than a panel shares its fetches with its neighbour.
                if const { WIDTH * R::LANES >= PANEL } {
                    _mm_prefetch::<_MM_HINT_T1>(
                        prefetch.wrapping_offset(args.prefetch_second as isize).cast(),
                    );
                }
                prefetch = prefetch.wrapping_offset(args.prefetch_stride as isize);
            }
            let mut right = [R::splat(0); WIDTH];
            unrolled!(for j in registers(WIDTH) {
                let panel = step(b, j * R::LANES / PANEL, b_panel);
                right[j] = (*panel.wrapping_add(j * R::LANES % PANEL).cast::<Unaligned<R>>()).0;
            });
            unrolled!(for i in rows(ROWS) {
                let left = R::splat((*step(a, i, a_stride).cast::<Unaligned<i32>>()).0);
                unrolled!(for j in registers(WIDTH) {
                    sums[i][j] = left.multiply_add(right[j], sums[i][j]);
                });
            });
            (a, b) = (step(a, 1, a_step), step(b, 1, b_stride));
        }
        unrolled!(for i in rows(ROWS) {
            unrolled!(for j in registers(WIDTH) {
                (*c(i, j)).0 = sums[i][j];
            });
        });
    }
}

/// Makes a [`Routine`], which dispatches on the number of rows to a fully unrolled function.
macro_rules! routine {
    ($prefix:literal, $level:literal, [$($feature:tt)*], $register:ty, $shape:literal,
     [$($rows:literal)*] x $cols:literal) => {{
        $(#[target_feature(enable = $feature)])*
        #[inline(never)]
        unsafe fn exactly<const ROWS: usize, const PREFETCH: bool>(args: &TileArgs) {
            const WIDTH: usize = $cols / <$register>::LANES;
            // SAFETY: `multiply` needs the register's CPU features, which this function enables, and
            // operands of `ROWS` rows. The one caller, below, passes `args.rows` as `ROWS`.
            unsafe { multiply::<$register, ROWS, WIDTH, PREFETCH>(args) }
        }

        unsafe extern "sysv64" fn function(args: &TileArgs) {
            // SAFETY: `address_of` hands this function out only if the CPU has the features that
            // `exactly` enables. The calling kernel passes the operands of a tile of this shape.
            unsafe {
                match (args.rows, args.prefetch.is_null()) {
                    $(
                        ($rows, true) => exactly::<$rows, false>(args),
                        ($rows, false) => exactly::<$rows, true>(args),
                    )*
                    _ => {}
                }
            }
        }

        Routine {
            symbol: concat!("anyshape_", $prefix, "tile_", $shape, "_x86_64_", $level),
            runs_here: || $(is_x86_feature_detected!($feature))&&*,
            function,
        }
    }};
}

/// Makes a routine for each tile shape of one vector width.
macro_rules! routines {
    (128, $($kind:tt)*) => { &[routine!($($kind)*, "6x8", [1 2 3 4 5 6] x 8)] };
    (256, $($kind:tt)*) => {
        &[routine!($($kind)*, "6x16", [1 2 3 4 5 6] x 16), routine!($($kind)*, "2x32", [1 2] x 32)]
    };
    (512, $($kind:tt)*) => {
        &[
            routine!($($kind)*, "6x64", [1 2 3 4 5 6] x 64),
            routine!($($kind)*, "14x32", [1 2 3 4 5 6 7 8 9 10 11 12 13 14] x 32),
            routine!($($kind)*, "14x16", [1 2 3 4 5 6 7 8 9 10 11 12 13 14] x 16),
        ]
    };
}

/// In a symbol, `shorts` is int16, `bytes` is int8 with VNNI, and `pairs` is int8 without it, where
/// each sum of two products saturates as an int16.
static ROUTINES: [&[Routine]; 12] = [
    routines!(128, "", "v2", ["sse4.2"], F32Sse),
    routines!(256, "", "v3", ["avx2" "fma"], F32Avx2),
    routines!(512, "", "v4", ["avx512f"], F32Avx512),
    routines!(128, "shorts_", "v2", ["sse4.2"], Int16Sse),
    routines!(256, "shorts_", "v3", ["avx2"], Int16Avx2),
    routines!(512, "shorts_", "v4", ["avx512f" "avx512bw"], Int16Avx512),
    routines!(128, "pairs_", "v2", ["sse4.2"], Int8Sse),
    routines!(256, "pairs_", "v3", ["avx2"], Int8Avx2),
    routines!(512, "pairs_", "v4", ["avx512f" "avx512bw"], Int8Avx512),
    routines!(256, "bytes_", "v3_vnni", ["avx2" "avxvnni"], Int8AvxVnni),
    routines!(512, "bytes_", "v4_vnni", ["avx512f" "avx512vnni"], Int8Avx512Vnni),
    routines!(512, "bf16_", "v4_bf16", ["avx512f" "avx512bf16"], Bf16Avx512),
];

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use super::*;

    #[test]
    fn the_sample_of_version_1_imports_every_routine() {
        let file = std::fs::read("tests/stored/version1-tiles.anyshape").unwrap();
        let file = String::from_utf8_lossy(&file);
        for Routine { symbol, .. } in ROUTINES.iter().copied().flatten() {
            assert!(file.contains(&format!("{symbol}\0")), "it lacks {symbol}");
        }
    }

    #[test]
    fn the_compiler_passes_the_frozen_layout() {
        macro_rules! layout {
            ($ty:ty) => {
                layout!($ty: rows depth accumulate a a_stride a_step b b_stride b_panel c c_stride
                    prefetch prefetch_stride prefetch_second)
            };
            ($ty:ty: $($field:ident)*) => { [$(offset_of!($ty, $field),)* size_of::<$ty>()] };
        }
        assert_eq!(layout!(anyshape_program::TileArgs), layout!(TileArgs));
        assert_eq!(anyshape_program::PANEL, PANEL as i64);
    }
}
