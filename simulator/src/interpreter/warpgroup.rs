//! Simulates `wgmma`, with the layouts of the PTX manual's "Asynchronous Warpgroup Level Matrix
//! Operation".
//!
//! A `wgmma` may read its operands at any time until it is waited for. So they are read when it
//! starts and again when it ends, and a write between the two shows as a race.

use anyshape_loops::{Buf, Factors, LeftFactor, Swizzled, Var, WARP, WARPGROUP, Wgmma};

use super::{Interpreter, warp};

const THREADS: usize = WARPGROUP as usize;

const ROWS: usize = 64;

/// A `wgmma` that has not been waited for.
pub struct PendingWgmma {
    product: Wgmma,
    /// Each element that it reads, with the reader and the bits.
    reads: Vec<(Buf, i64, usize, u64)>,
}

impl Interpreter<'_> {
    pub(super) fn check_unused(&self, var: Var) -> Result<(), String> {
        let holds = |PendingWgmma { product, .. }: &PendingWgmma| {
            matches!(product.left, LeftFactor::Registers(left) if left.iter().any(|it| it == var))
                || product.sums.iter().any(|it| it == var)
        };
        if self.products.iter().any(holds) {
            return Err("data race: a wgmma that was not waited for has the variable".into());
        }
        Ok(())
    }

    pub(super) fn start_product(&mut self, product: Wgmma) -> Result<(), String> {
        let (Wgmma { factors, sums, .. }, mut pending) =
            (product, PendingWgmma { product, reads: Vec::new() });
        let depth = factors.depth() as usize * usize::from(product.steps);
        for first in (0..self.nest.threads as usize).step_by(THREADS) {
            let rows = match product.left {
                LeftFactor::Shared(left) => self.read_factor(&mut pending, (left, true), first)?,
                LeftFactor::Registers(left) => {
                    let element = |n| {
                        self.in_registers(factors, |at| left.get(at), first, [n / depth, n % depth])
                    };
                    (0..ROWS * depth).map(element).collect()
                }
            };
            let cols = self.read_factor(&mut pending, (product.right, false), first)?;
            for (n, var) in sums.iter().enumerate() {
                for (thread, bits) in
                    self.vars[var.get()].bits[first..][..THREADS].iter_mut().enumerate()
                {
                    let (warp, lane) = (thread / WARP as usize, thread % WARP as usize);
                    let (row, col) =
                        (warp * 16 + lane / 4 + n / 2 % 2 * 8, n / 4 * 8 + lane % 4 * 2 + n % 2);
                    let start = if product.accumulates { *bits } else { 0 };
                    *bits = warp::add_products(
                        factors,
                        start,
                        &rows[row * depth..],
                        &cols[col * depth..][..depth],
                    );
                }
            }
        }
        self.products.push_back(pending);
        Ok(())
    }

    pub(super) fn finish_products(&mut self, unfinished: usize) -> Result<(), String> {
        let done = self.products.len().saturating_sub(unfinished);
        for (buf, offset, reader, bits) in self.products.drain(..done).flat_map(|it| it.reads) {
            if self.memory.read(buf, offset, reader)? != bits {
                return Err(format!("data race: offset {offset} changed while a wgmma read it"));
            }
        }
        Ok(())
    }

    /// Reads an element of a left operand from the registers of the warpgroup that starts at thread
    /// `first`.
    fn in_registers(
        &self,
        factors: Factors,
        register: impl Fn(usize) -> Var,
        first: usize,
        [row, k]: [usize; 2],
    ) -> f64 {
        let in_register = 4 / factors.bytes();
        let thread = first + row / 16 * WARP as usize + row % 8 * 4 + k / in_register % 4;
        let bits =
            self.vars[register(k / (4 * in_register) * 2 + row / 8 % 2).get()].get(thread, 0);
        warp::factor(factors, true, bits >> (k % in_register * 8 * factors.bytes()))
    }

    /// Reads the rows of a left operand, or the columns of a right one, from shared memory.
    fn read_factor(
        &mut self,
        PendingWgmma { product, reads }: &mut PendingWgmma,
        (factor, is_left): (Swizzled, bool),
        first: usize,
    ) -> Result<Vec<f64>, String> {
        let (size, depth) = (product.factors.bytes(), product.factors.depth() as usize);
        let start = self.index(factor.offset, first);
        if (first..first + THREADS).any(|thread| self.index(factor.offset, thread) != start) {
            return Err("the threads of a warpgroup name different factors".into());
        }
        if !(start as usize * size).is_multiple_of(Swizzled::ALIGNMENT) {
            return Err(format!("offset {start} is misaligned for a swizzled factor"));
        }
        // No thread has this number, so even a thread's own writes need a barrier.
        let reader = self.nest.threads as usize + first;
        let (panel, mut numbers) = (usize::from(factor.lines) * Swizzled::LINE, Vec::new());
        for outer in 0..if is_left { ROWS } else { product.cols() } {
            for (step, k) in (0..product.steps).flat_map(|step| (0..depth).map(move |k| (step, k)))
            {
                let (line, along) =
                    if factor.transposed { (k, outer * size) } else { (outer, k * size) };
                let within =
                    along / Swizzled::LINE * panel + line * Swizzled::LINE + along % Swizzled::LINE;
                let byte = factor.bytes_to(step) + within;
                let offset = start + ((byte ^ (byte >> 3 & 0x70)) / size) as i64;
                let bits = self.memory.read(factor.buf, offset, reader)?;
                reads.push((factor.buf, offset, reader, bits));
                numbers.push(warp::factor(product.factors, is_left, bits));
            }
        }
        Ok(numbers)
    }
}
