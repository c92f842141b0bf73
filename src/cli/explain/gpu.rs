//! Static facts about GPU kernels for `explain`: registers, spills and occupancy.

use anyshape_compiler::{Lowered, ptxas};
use anyshape_core::dim::{Env, Symbol};
use anyshape_loops::WARP;
use anyshape_program::{Block, Procedure, Variant, kernel_symbol};
use anyshape_simulator::SlowAccess;
use anyshape_targets::Gpu;

use crate::Result;
use crate::analysis::kernels::Kernel;

/// The sizes that are tried in turn to find one that a variant is for.
const SIZES: [i64; 7] = [128, 2048, 16, 1, 127, 32_768, 1 << 20];

/// The nests of a program, and what `ptxas` says of them, if it is installed.
pub struct Facts<'p> {
    gpu: Gpu,
    lowered: &'p Lowered,
    report: Option<String>,
}

impl<'p> Facts<'p> {
    pub fn new(gpu: Gpu, lowered: &'p Lowered) -> Result<Self> {
        let modules = lowered.generate()?.objects;
        let assembled = ptxas::assemble(gpu, &modules)
            .unwrap_or_else(|| Err(std::io::Error::other("it was not found")));
        let warn = |error: &std::io::Error| {
            anyshape_compiler::warn(&format!("registers and spills need ptxas: {error}"))
        };
        let report = assembled
            .inspect_err(warn)
            .ok()
            .map(|all| all.into_iter().map(|it| it.report).collect());
        Ok(Self { gpu, lowered, report })
    }

    /// One line on a variant of `kernel`.
    pub fn describe(&self, kernel: &Kernel<'_>, variant: &Variant) -> String {
        let nest = &self.lowered.nests[variant.kernel];
        let block @ Block { threads, shared_bytes, .. } = nest.block();
        let mut parts = vec![format!("{threads} threads, {shared_bytes} bytes shared")];
        parts.extend(self.resources(variant.kernel).map(|[registers, spilled]| {
            let (blocks, share) = occupancy(self.gpu, block, registers);
            format!("{registers} registers, {spilled} bytes spilled, {blocks} blocks resident, {share}% occupancy")
        }));
        let slow = some_dims(kernel.procedure, variant)
            .and_then(|dims| anyshape_simulator::slow_accesses(nest, &dims).ok());
        parts.push(slow.map_or("accesses not surveyed".into(), |slow| {
            let count = |is_shared| tally(slow.iter().filter(|it| it.is_shared == is_shared));
            format!("bank conflicts: {}, uncoalesced accesses: {}", count(true), count(false))
        }));
        parts.join(", ")
    }

    /// The registers of a thread, and the bytes that it spills.
    fn resources(&self, kernel: usize) -> Option<[u32; 2]> {
        let (_, own) = self
            .report
            .as_ref()?
            .split_once(&format!("properties for {}\n", kernel_symbol(kernel)))?;
        let before = |words: &str| own.split_once(words)?.0.rsplit(' ').next()?.parse().ok();
        Some([before(" registers")?, before(" bytes spill stores")?])
    }
}

fn tally<'a>(slow: impl Iterator<Item = &'a SlowAccess> + Clone) -> String {
    let (count, in_loop) =
        (slow.clone().count(), slow.clone().filter(|it| it.is_in_main_loop).count());
    match slow.map(|it| it.factor).max() {
        Some(worst) => format!("{count} (up to {worst}-fold, {in_loop} in the main loop)"),
        None => "0".into(),
    }
}

/// The occupancy on an A100 or an H100: how many blocks fit a multiprocessor, and the percentage of
/// its warps that they use.
fn occupancy(gpu: Gpu, Block { threads, shared_bytes, .. }: Block, registers: u32) -> (u32, u32) {
    let (warps, shared) =
        (threads / WARP as u32, if gpu == Gpu::Sm80 { 164 << 10 } else { 228 << 10 });
    // Each of four schedulers has 512 registers for each lane, in eights. A block takes 1 KB more.
    let by_registers = 4 * (512 / registers.max(1).next_multiple_of(8)) / warps;
    let blocks = by_registers.min(shared / (shared_bytes + 1024)).min(64 / warps).min(32);
    (blocks, blocks * warps * 100 / 64)
}

/// The variant's dims at some sizes that it is for. The first symbol is often a batch, so it may be 1.
fn some_dims(procedure: &Procedure, variant: &Variant) -> Option<Vec<i64>> {
    let at = |(size, first): (i64, i64)| {
        let within = |(n, symbol): (usize, &Symbol)| {
            if n == 0 { first } else { size }
                .min(symbol.max.unwrap_or(i64::MAX))
                .max(symbol.min.unwrap_or(0))
        };
        let syms: Vec<i64> = procedure.signature.symbols.iter().enumerate().map(within).collect();
        let env = Env { syms: &syms, indices: &[1, 0] };
        variant.when.eval(env)?.then(|| variant.dims.iter().map(|dim| dim.eval(env)).collect())?
    };
    SIZES.into_iter().flat_map(|size| [(size, 1), (size, size)]).find_map(at)
}
