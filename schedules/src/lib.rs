//! Turns one fused group into loop nests for a target. Every choice of tiling and vectorisation is
//! made here.
//!
//! The group's first node picks a template. A template lays out tasks and loops, and
//! asks a [`scope::Scope`] for the value of a node at an index: that is how producers and epilogues
//! fuse. Register tiles come from the target's description and edges are masked, so one nest serves
//! every size.
//!
//! This crate is internal. Its interface changes without notice; use `anyshape` instead.

mod accesses;
mod attention;
mod blocks;
mod compute;
mod depthwise;
mod distinct;
mod element;
mod gpu;
mod int16;
mod kernel;
mod keys;
mod kth;
pub mod math;
mod matmul;
mod max_abs;
mod offset;
mod pack;
mod radix;
mod reduce;
mod rows;
mod scope;
pub mod script;
mod serial;
mod storage;
mod tiles;
mod top_k;
mod totals;
mod winograd;

use anyshape_graph::{Graph, Group, Template};
use anyshape_loops::Nest;
use anyshape_program::Variant;
use anyshape_targets::{Cpu, CpuSpec, Gpu};

pub use blocks::{Blocks, candidates};
pub use distinct::schedule_all;

/// What the nests will run on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Target {
    /// Decides the templates.
    pub processor: Processor,
    /// The width of the vectors: on a CPU 4, 8 or 16.
    pub lanes: u16,
    /// Whether the back end can use the CPU's conversions between `f32` and `f16`.
    pub converts_f16: bool,
    /// Replaces the default cache blocking of the CPU templates.
    pub blocks: Option<Blocks>,
    /// Whether large constant sizes are arguments too, so that kernels which differ only in them share
    /// their code.
    pub passes_sizes: bool,
}

/// All that the templates know of the hardware.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Processor {
    /// A CPU, whose description gives the register tiles and whether it has FMA.
    Cpu(Cpu),
    /// A GPU.
    Gpu {
        /// Decides the instructions, and the shared memory.
        gpu: Gpu,
        /// Whether `f32` matmuls may round their operands to TF32's 11 bits, for the tensor cores.
        tf32: bool,
    },
}

impl Target {
    /// A CPU with vectors of this width, for a back end that has no conversions of `f16`.
    pub fn new(cpu: Cpu, lanes: u16) -> Self {
        let processor = Processor::Cpu(cpu);
        Self { processor, lanes, converts_f16: false, blocks: None, passes_sizes: false }
    }

    /// A CPU with all its instructions, at their full width.
    pub fn whole(cpu: Cpu) -> Self {
        let CpuSpec { lanes, converts_f16, .. } = *CpuSpec::of(cpu);
        Self { converts_f16, ..Self::new(cpu, lanes) }
    }

    /// A GPU; see [`Processor::Gpu`].
    pub fn gpu(gpu: Gpu, tf32: bool) -> Self {
        Self {
            processor: Processor::Gpu { gpu, tf32 },
            lanes: gpu::LANES,
            converts_f16: false,
            blocks: None,
            passes_sizes: false,
        }
    }

    fn cpu(self) -> &'static CpuSpec {
        match self.processor {
            Processor::Cpu(cpu) => CpuSpec::of(cpu),
            Processor::Gpu { .. } => unreachable!("a GPU has its own templates"),
        }
    }
}

/// The nests for `group`, each with the sizes that it is for. The last is for all that remain.
/// A variant's kernel number is left for the caller to set.
pub fn schedule(graph: &Graph, group: &Group, target: Target) -> Vec<(Nest, Variant)> {
    let job = kernel::Job { graph, group, target };
    if let Processor::Gpu { .. } = target.processor {
        return gpu::schedule(job);
    }
    match group.template(graph) {
        Some(Template::MatMul) => matmul::schedule(job),
        Some(Template::Attention) => attention::schedule(job),
        Some(Template::Depthwise) => vec![job.write(depthwise::depthwise)],
        Some(Template::Winograd) => vec![job.write(winograd::winograd)],
        Some(Template::Softmax) => vec![job.write(rows::softmax)],
        Some(Template::Norm) => vec![job.write(rows::norm)],
        Some(Template::Scatter) => vec![job.write(serial::scatter)],
        Some(Template::Update) => vec![job.write(compute::update)],
        Some(Template::Scan) => vec![job.write(serial::scan)],
        Some(Template::Sort) => job.either(radix::is_worthwhile(job), radix::sort, serial::sort),
        Some(Template::TopK) => top_k::schedule(job),
        Some(Template::OuterScan) => vec![job.write(serial::outer_scan)],
        Some(Template::Kth) => vec![job.write(kth::kth)],
        None => compute::schedule(job),
    }
}
