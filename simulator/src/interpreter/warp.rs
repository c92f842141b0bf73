//! Simulates the warp-wide instructions (`shfl`, `ldmatrix` and `mma`) and their number formats.
//!
//! The layouts are those of the PTX manual's "Matrix Fragments" for mma.m16n8k8, k16 and k32.
//! There, the warp is eight groups of four threads.

use anyshape_loops::{Factors, GpuOp, Value, WARP};
use half::{bf16, f16};

use super::Interpreter;

const THREADS: usize = WARP as usize;

/// The bits of an `f32` that a `tf32` has.
const TF32: u32 = !0x1fff;

pub fn widen(from: Factors, bits: u64) -> u64 {
    u64::from(match from {
        Factors::F16 => f16::from_bits(bits as u16).to_f32().to_bits(),
        Factors::BF16 => (bits as u32) << 16,
        Factors::Tf32 => bits as u32 & TF32,
        Factors::Bytes => unreachable!("the verifier takes only floats"),
    })
}

pub fn narrow(to: Factors, bits: u64) -> u64 {
    let x = f32::from_bits(bits as u32);
    match to {
        Factors::F16 => f16::from_f32(x).to_bits().into(),
        Factors::BF16 => bf16::from_f32(x).to_bits().into(),
        Factors::Tf32 if x.is_nan() => (f32::NAN.to_bits() & TF32).into(),
        Factors::Tf32 => ((x.to_bits() + 0x1000) & TF32).into(),
        Factors::Bytes => unreachable!("the verifier takes only floats"),
    }
}

/// Decodes an element of an `mma` operand from the low `bits`.
pub fn factor(factors: Factors, is_left: bool, bits: u64) -> f64 {
    match factors {
        Factors::Bytes if is_left => f64::from(bits as u8),
        Factors::Bytes => f64::from(bits as i8),
        _ => f32::from_bits(widen(factors, bits) as u32).into(),
    }
}

/// Adds a dot product to the accumulator `start`. The manual leaves the order and the rounding of
/// the sum open, and here it is rounded once.
pub fn add_products(factors: Factors, start: u64, row: &[f64], col: &[f64]) -> u64 {
    let sum = |start| row.iter().zip(col).fold(start, |sum, (x, y)| sum + x * y);
    match factors {
        Factors::Bytes => (start as u32).wrapping_add_signed(sum(0.0) as i32).into(),
        _ => (sum(f32::from_bits(start as u32).into()) as f32).to_bits().into(),
    }
}

impl Interpreter<'_> {
    /// Runs `op` for the warp that starts at thread `first`. `result` has the lanes of each thread.
    pub(super) fn as_warp(
        &mut self,
        op: GpuOp,
        first: usize,
        result: &mut [u64],
    ) -> Result<(), String> {
        match op {
            GpuOp::Shuffle(value, source) => {
                for (thread, bits) in (first..).zip(result) {
                    let from = first + self.index(source, thread) as usize % THREADS;
                    *bits = self.values[value.get()].get(from, 0);
                }
            }
            GpuOp::LoadMatrices(buf, offset, transposed) => {
                let size = self.nest.buffers[buf.get()].dtype.size();
                for thread in first..first + THREADS {
                    self.check_alignment(
                        buf,
                        self.index(offset, thread),
                        16 / size as u16,
                        thread,
                    )?;
                }
                for (position, bits) in result.iter_mut().enumerate() {
                    let (thread, matrix) = (position / 4, position % 4);
                    *bits = 0;
                    for part in 0..4 / size {
                        let (row, col) = (thread / 4, thread % 4 * (4 / size) + part);
                        let (row, col) = if transposed { (col, row) } else { (row, col) };
                        let at = self.index(offset, first + 8 * matrix + row) + col as i64;
                        *bits |= self.memory.read(buf, at, first + thread)? << (8 * size * part);
                    }
                }
            }
            GpuOp::Mma(factors, a, b, c) => self.multiply(factors, (a, b, c), first, result),
            _ => unreachable!("each thread runs the others alone"),
        }
        Ok(())
    }

    fn multiply(
        &self,
        factors: Factors,
        (a, b, c): ([Value; 4], [Value; 2], Value),
        first: usize,
        result: &mut [u64],
    ) {
        let depth = factors.depth() as usize;
        let in_register = depth / 8;
        // `left` holds `a` by rows, and `right` holds `b` by columns.
        let (mut left, mut right) = ([[0.0; 32]; 16], [[0.0; 32]; 8]);
        for (thread, part) in (0..THREADS).flat_map(|t| (0..in_register).map(move |n| (t, n))) {
            let element = |register: Value, is_left: bool| {
                let bits =
                    self.values[register.get()].get(first + thread, 0) >> (32 / in_register * part);
                factor(factors, is_left, bits)
            };
            let (group, k) = (thread / 4, thread % 4 * in_register + part);
            for (n, register) in a.into_iter().enumerate() {
                left[group + n % 2 * 8][k + n / 2 * depth / 2] = element(register, true);
            }
            for (n, register) in b.into_iter().enumerate() {
                right[group][k + n * depth / 2] = element(register, false);
            }
        }
        for (position, bits) in result.iter_mut().enumerate() {
            let (thread, n) = (position / 4, position % 4);
            let (row, col) = (&left[thread / 4 + n / 2 * 8], &right[thread % 4 * 2 + n % 2]);
            *bits = add_products(
                factors,
                self.values[c.get()].get(first + thread, n),
                row,
                &col[..depth],
            );
        }
    }
}
