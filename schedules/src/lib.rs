//! Turns one fused group into loop nests for a target. Every tiling and vector choice is made here.
//!
//! The group's first node picks a template. A template lays out tasks and loops, and asks a
//! [`scope::Scope`] for the value of a node at an index: that is how producers and epilogues fuse.
//! Tiles come from the hardware and edges are masked, so one nest serves every size.
//!
//! This crate is internal. Its interface changes without notice; use `anyshape` instead.

mod attention;
mod compute;
mod depthwise;
mod distinct;
mod element;
mod kernel;
mod kth;
pub mod math;
mod matmul;
mod offset;
mod pack;
mod rows;
mod scope;
mod serial;
mod tiles;
mod winograd;

use anyshape_ir::Cpu;
use anyshape_ir::graph::{Graph, Group, Op};
use anyshape_ir::loops::Nest;
use anyshape_ir::program::Variant;

pub use distinct::schedule_all;

/// What the nests will run on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Target {
    /// Decides the register tiles, and whether multiplies and adds fuse.
    pub cpu: Cpu,
    /// The width of the vectors: 4, 8 or 16.
    pub lanes: u16,
}

impl Target {
    /// A target with these parts.
    pub fn new(cpu: Cpu, lanes: u16) -> Self {
        Self { cpu, lanes }
    }
}

/// The nests for `group`, each with the sizes that it is for. The last is for all that remain.
/// A variant's kernel number is left for the caller to set.
pub fn schedule(graph: &Graph, group: &Group, target: Target) -> Vec<(Nest, Variant)> {
    let job = kernel::Job { graph, group, target };
    match graph[group.head()].op {
        Op::MatMul | Op::PackedMatMul { .. } => matmul::schedule(job),
        Op::Attention { .. } => attention::schedule(job),
        Op::Depthwise(_) => vec![job.write(depthwise::depthwise)],
        Op::Winograd(_) => vec![job.write(winograd::winograd)],
        Op::Softmax => vec![job.write(rows::softmax)],
        Op::Norm { .. } => vec![job.write(rows::norm)],
        Op::Scatter(_) => vec![job.write(serial::scatter)],
        Op::Update { .. } => vec![job.write(compute::update)],
        Op::Scan(_) => vec![job.write(serial::scan)],
        Op::Sort { .. } => vec![job.write(serial::sort)],
        Op::Kth => vec![job.write(kth::kth)],
        _ => vec![compute::schedule(job)],
    }
}
