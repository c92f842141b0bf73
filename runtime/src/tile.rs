//! Register tiles at the CPU's full width, for code from a back end that has only 128-bit vectors.
//!
//! Each routine gives the same bits as the interpreter and as a tile that LLVM compiles.

use std::arch::x86_64::*;

use anyshape_program::{PANEL, TileArgs, TileFn};
use anyshape_targets::{Cpu, CpuSpec, TileShape, Word};

/// The routine with this symbol, if there is one and this machine can run it.
pub(crate) fn routine(symbol: &str) -> Option<TileFn> {
    let mut all = ROUTINES.iter().copied().flatten();
    let found = all.find(|(cpu, word, shape, _)| {
        cpu.runs_here() && CpuSpec::of(*cpu).tile_symbol(*word, *shape) == symbol
    });
    found.map(|&(.., routine)| routine)
}

/// One register of words, of which zero is all zero bits. The methods need the CPU that has it.
trait Register: Copy {
    const LANES: usize;

    unsafe fn splat(word: i32) -> Self;

    /// `self * factor + sum`; see [`Word`].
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
                // SAFETY: the caller has the instruction.
                Self(unsafe { $splat })
            }

            #[inline(always)]
            unsafe fn multiply_add(self, factor: Self, sum: Self) -> Self {
                let ($a, $b, $c) = (self.0, factor.0, sum.0);
                // SAFETY: the caller has the instruction.
                Self(unsafe { $multiply_add })
            }
        }
    };
}

#[inline(always)]
fn float(word: i32) -> f32 {
    f32::from_bits(word as u32)
}

register!(Floats4(__m128), |x| _mm_set1_ps(float(x)), |a, b, c| _mm_add_ps(_mm_mul_ps(a, b), c));
register!(Floats8(__m256), |x| _mm256_set1_ps(float(x)), |a, b, c| _mm256_fmadd_ps(a, b, c));
register!(Floats16(__m512), |x| _mm512_set1_ps(float(x)), |a, b, c| _mm512_fmadd_ps(a, b, c));
register!(Shorts4(__m128i), |x| _mm_set1_epi32(x), |a, b, c| _mm_add_epi32(
    _mm_madd_epi16(a, b),
    c
));
register!(Shorts8(__m256i), |x| _mm256_set1_epi32(x), |a, b, c| _mm256_add_epi32(
    _mm256_madd_epi16(a, b),
    c
));
register!(Shorts16(__m512i), |x| _mm512_set1_epi32(x), |a, b, c| _mm512_add_epi32(
    _mm512_madd_epi16(a, b),
    c
));
register!(Pairs4(__m128i), |x| _mm_set1_epi32(x), |a, b, c| _mm_add_epi32(
    _mm_madd_epi16(_mm_maddubs_epi16(a, b), _mm_set1_epi16(1)),
    c
));
register!(Pairs8(__m256i), |x| _mm256_set1_epi32(x), |a, b, c| _mm256_add_epi32(
    _mm256_madd_epi16(_mm256_maddubs_epi16(a, b), _mm256_set1_epi16(1)),
    c
));
register!(Pairs16(__m512i), |x| _mm512_set1_epi32(x), |a, b, c| _mm512_add_epi32(
    _mm512_madd_epi16(_mm512_maddubs_epi16(a, b), _mm512_set1_epi16(1)),
    c
));
register!(Bytes8(__m256i), |x| _mm256_set1_epi32(x), |a, b, c| _mm256_dpbusd_avx_epi32(c, a, b));
register!(Bytes16(__m512i), |x| _mm512_set1_epi32(x), |a, b, c| _mm512_dpbusd_epi32(c, a, b));
register!(Halves16(__m512), |x| _mm512_set1_ps(float(x)), |a, b, c| {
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
/// The CPU has `R`, and `args` describes memory that holds such a tile's operands.
#[inline(always)]
unsafe fn multiply<R: Register, const ROWS: usize, const WIDTH: usize, const PREFETCH: bool>(
    args: &TileArgs,
) {
    const COLUMNS: usize = PANEL as usize;
    let TileArgs { mut a, mut b, mut prefetch, a_stride, a_step, b_stride, b_panel, .. } = *args;
    let c = |i, j| step(args.c, i, args.c_stride).cast::<Unaligned<R>>().wrapping_add(j).cast_mut();

    // SAFETY: every access is to an element that `Tile` says is read or written, and a prefetch
    // may name any address.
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
                if const { WIDTH * R::LANES >= COLUMNS } {
                    _mm_prefetch::<_MM_HINT_T1>(
                        prefetch.wrapping_offset(args.prefetch_second as isize).cast(),
                    );
                }
                prefetch = prefetch.wrapping_offset(args.prefetch_stride as isize);
            }
            let mut right = [R::splat(0); WIDTH];
            unrolled!(for j in registers(WIDTH) {
                let panel = step(b, j * R::LANES / COLUMNS, b_panel);
                right[j] = (*panel.wrapping_add(j * R::LANES % COLUMNS).cast::<Unaligned<R>>()).0;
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

/// An entry of [`ROUTINES`], which switches to the code for the rows that the call has.
macro_rules! routine {
    ($cpu:ident, $word:ident, $features:literal, $register:ty, [$($rows:literal)*] x $cols:literal) => {{
        #[target_feature(enable = $features)]
        #[inline(never)]
        unsafe fn exactly<const ROWS: usize, const PREFETCH: bool>(args: &TileArgs) {
            const WIDTH: usize = $cols / <$register>::LANES;
            // SAFETY: as for `routine`, which passes `args.rows` as `ROWS`.
            unsafe { multiply::<$register, ROWS, WIDTH, PREFETCH>(args) }
        }

        unsafe extern "C" fn routine(args: &TileArgs) {
            // SAFETY: the routine is linked only on a CPU of its level, and the kernel that calls
            // it passes the operands of a tile of this shape.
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

        (Cpu::$cpu, Word::$word, TileShape { rows: [$($rows),*].len() as u16, cols: $cols }, routine)
    }};
}

/// A routine for each shape that a level has.
macro_rules! routines {
    (128, $($kind:tt)*) => { &[routine!($($kind)*, [1 2 3 4 5 6] x 8)] };
    (256, $($kind:tt)*) => {
        &[routine!($($kind)*, [1 2 3 4 5 6] x 16), routine!($($kind)*, [1 2] x 32)]
    };
    (512, $($kind:tt)*) => {
        &[
            routine!($($kind)*, [1 2 3 4 5 6] x 64),
            routine!($($kind)*, [1 2 3 4 5 6 7 8 9 10 11 12 13 14] x 32),
            routine!($($kind)*, [1 2 3 4 5 6 7 8 9 10 11 12 13 14] x 16),
        ]
    };
}

const ROUTINES: [&[(Cpu, Word, TileShape, TileFn)]; 12] = [
    routines!(128, V2, F32, "sse4.2", Floats4),
    routines!(256, V3, F32, "avx2,fma", Floats8),
    routines!(512, V4, F32, "avx512f", Floats16),
    routines!(128, V2, Shorts, "sse4.2", Shorts4),
    routines!(256, V3, Shorts, "avx2", Shorts8),
    routines!(512, V4, Shorts, "avx512f,avx512bw", Shorts16),
    routines!(128, V2, Pairs, "sse4.2", Pairs4),
    routines!(256, V3, Pairs, "avx2", Pairs8),
    routines!(512, V4, Pairs, "avx512f,avx512bw", Pairs16),
    routines!(256, V3Vnni, Bytes, "avx2,avxvnni", Bytes8),
    routines!(512, V4Vnni, Bytes, "avx512f,avx512vnni", Bytes16),
    routines!(512, V4Bf16, Bf16, "avx512f,avx512bf16", Halves16),
];
