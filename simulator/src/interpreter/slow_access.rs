//! Finds bank conflicts and uncoalesced accesses, by running one block of a kernel without any
//! data.

use std::collections::{BTreeMap, BTreeSet};

use anyshape_loops::{Access, GpuOp, GpuStmt, Nest, Op, Printer, Range, Role, Stmt, Type, WARP};
use anyshape_program::WIDEST_ACCESS;

use super::{Fault, Interpreter};

/// Shared memory serves one 4-byte word from each bank at a time.
const BANKS: usize = 32;
const WORD: usize = 4;

/// Global memory is fetched in sectors of this many bytes.
const SECTOR: usize = 32;

/// How many iterations of each loop are run. Later ones repeat the same access pattern.
pub const ITERATIONS: usize = 2;

/// An access that takes at least twice as long as its bytes need.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SlowAccess {
    /// The statement, as it is printed.
    pub line: String,
    /// Whether it has bank conflicts. Otherwise it is uncoalesced.
    pub is_shared: bool,
    /// The ratio of its shared-memory transactions or global-memory sectors to the fewest possible.
    pub factor: usize,
    /// Whether it is within a loop that waits for asynchronous copies.
    pub is_in_main_loop: bool,
}

/// The worst slowdown so far, by statement and by whether the access is to shared memory.
pub type Findings = BTreeMap<(*const Stmt, bool), usize>;

/// The slow accesses of the first block of a launch with these dims. Every load gives zero.
pub fn slow_accesses(nest: &Nest, dims: &[i64]) -> Result<Vec<SlowAccess>, String> {
    let mut interpreter = Interpreter::new(nest, dims, None)?;
    if let Err(Fault(_, why)) =
        interpreter.run(&nest.body, &Vec::from_iter(0..nest.threads as usize))
    {
        return Err(why);
    }
    let (printer, mut main_loops, mut found) = (Printer::new(nest), BTreeSet::new(), Vec::new());
    nest.walk(|stmt| {
        if let Stmt::For(_, Range::Serial(..), body) = stmt
            && body.iter().any(|it| matches!(it, Stmt::Gpu(GpuStmt::Wait(_))))
        {
            stmt.walk(&mut |inner| _ = main_loops.insert(std::ptr::from_ref(inner)));
        }
        let address = std::ptr::from_ref(stmt);
        for (&(_, is_shared), &factor) in
            interpreter.findings.range((address, false)..=(address, true))
        {
            let is_in_main_loop = main_loops.contains(&address);
            found.push(SlowAccess { line: printer.line(stmt), is_shared, factor, is_in_main_loop });
        }
    });
    Ok(found)
}

impl Interpreter<'_> {
    /// Records any bank conflicts or uncoalesced accesses of `stmt`.
    pub(super) fn record_slow_access(&mut self, stmt: &Stmt, active: &[usize]) {
        let nest = self.nest;
        let size = |at: &Access| nest.buffers[at.buf.get()].dtype.size();
        let bytes = |ty: Type, at: &Access| {
            size(at) * if at.mask.is_some() { 1 } else { usize::from(ty.lanes) }
        };
        let accesses = match *stmt {
            Stmt::Let(value, Op::Load(at)) | Stmt::Store(at, value) => {
                vec![(at, bytes(nest.values[value.get()], &at))]
            }
            Stmt::Let(_, Op::Gpu(GpuOp::LoadMatrices(buf, offset, _))) => {
                vec![(Access { buf, offset, mask: None }, WIDEST_ACCESS)]
            }
            Stmt::Gpu(GpuStmt::Copy(to, from, count)) => {
                [to, from].map(|at| (at, size(&at) * usize::from(count))).into()
            }
            _ => return,
        };
        for (at, bytes) in accesses {
            let bytes = if nest.values[at.offset.get()].lanes > 1 { size(&at) } else { bytes };
            let is_shared = matches!(nest.buffers[at.buf.get()].role, Role::Shared { .. });
            // Wide accesses to shared memory are served a part of the warp at a time.
            let together = if is_shared {
                BANKS * WORD / bytes.clamp(WORD, WIDEST_ACCESS)
            } else {
                WARP as usize
            };
            let worst = active.chunk_by(|a, b| a / together == b / together).map(|threads| {
                let is_on =
                    |thread: &&usize| at.mask.is_none_or(|mask| self.index(mask, **thread) != 0);
                let starts = threads
                    .iter()
                    .filter(is_on)
                    .map(|&t| (self.index(at.offset, t) as usize).wrapping_mul(size(&at)));
                if is_shared {
                    conflicts(starts, bytes.min(WIDEST_ACCESS))
                } else {
                    waste(starts, bytes)
                }
            });
            if let Some(factor @ 2..) = worst.max() {
                let known = self.findings.entry((stmt, is_shared)).or_default();
                *known = factor.max(*known);
            }
        }
    }
}

/// The numbers of the aligned blocks of `piece` bytes that the accesses touch.
fn pieces(starts: impl Iterator<Item = usize>, bytes: usize, piece: usize) -> BTreeSet<usize> {
    starts.flat_map(|start| start / piece..=start.saturating_add(bytes - 1) / piece).collect()
}

/// The most words that one bank must serve.
fn conflicts(starts: impl Iterator<Item = usize>, bytes: usize) -> usize {
    let mut served = [0; BANKS];
    pieces(starts, bytes, WORD).into_iter().for_each(|word| served[word % BANKS] += 1);
    served.into_iter().max().unwrap_or(0)
}

/// The ratio of the sectors that are fetched to the fewest that could hold the bytes, allowing one
/// more for an unaligned start.
fn waste(starts: impl Iterator<Item = usize> + Clone, bytes: usize) -> usize {
    pieces(starts.clone(), bytes, SECTOR)
        .len()
        .div_ceil(pieces(starts, bytes, 1).len().div_ceil(SECTOR) + 1)
}
