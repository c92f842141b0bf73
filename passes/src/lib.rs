//! The graph passes: rewrites, layout choice and fusion. Each pass has one file or folder, and
//! [`pipeline`] lists them in order.
//!
//! Each pass also works inside the bodies of If and Loop.
//!
//! This crate is internal. Its interface changes without notice; use `anyshape` instead.

mod broadcasts;
mod caches;
mod constants;
mod convolutions;
mod fuse;
mod gpu;
mod int8;
mod items;
mod layout;
mod one_hot;
mod packing;
mod padding;
mod pointwise;
pub mod precision;
mod ranges;
mod reductions;
mod residuals;
mod rewrite;
mod saturation;
mod scales;
mod siblings;
mod slices;
mod tied;

use std::borrow::Cow;

use anyshape_graph::{Graph, NodeId, Op, Result};

pub use caches::{Growth, Link, PagedFamily, axis_in_place, grow_in_place, page_caches};
pub use constants::{Setup, hoist_constants};
pub use convolutions::lower_convolutions;
pub use fuse::fuse;
pub use items::joint_kernels;
pub use padding::{Padding, pack_tokens, zero_padding};
pub use residuals::round_residuals;
pub use rewrite::rewrite;
pub use slices::hoist_slices;

/// The kind of processor that a graph is optimised for. All CPUs share one graph, so that they share
/// one copy of the packed weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Device {
    /// Any CPU.
    Cpu,
    /// Any GPU.
    Gpu {
        /// Whether `f32` matmuls may round their operands to tf32 for the tensor cores.
        tf32: bool,
    },
}

/// A pass from a graph to a graph.
#[derive(Clone, Copy)]
pub struct Pass {
    /// The name that `dump --after` and the file tests use.
    pub name: &'static str,
    function: fn(&Graph, Device) -> Result<Graph>,
}

impl Pass {
    /// Runs the pass. A debug build verifies its result, and any build that of the last pass.
    pub fn run(self, graph: &Graph, device: Device) -> Result<Graph> {
        let graph = (self.function)(graph, device)?;
        if cfg!(debug_assertions) { graph.verify().map(|()| graph) } else { Ok(graph) }
    }
}

/// The pass after which [`pack_tokens`] runs: attention has been found, and slices have been hoisted.
pub const BEFORE_PACKING: &str = "hoist_slices";

/// The passes that run before [`hoist_constants`] and [`fuse`], in order.
pub fn pipeline(device: Device) -> Vec<Pass> {
    let pass = |name, function| Pass { name, function };
    let mut passes = Vec::new();
    if device != Device::Cpu {
        // These two look for arithmetic on f16 and bf16, so they come before it is widened.
        passes.push(pass("round_residuals", |graph, _| round_residuals(graph)));
        passes.push(pass("delay_scales", |graph, _| scales::delay_scales(graph)));
    }
    passes.extend([
        pass("widen_halves", |graph, _| graph.widen_halves().map(Cow::into_owned)),
        pass("multiply_int8", |graph, _| int8::multiply_int8(graph)),
        pass("split_pointwise", |graph, _| pointwise::split_pointwise(graph)),
        pass("fold_shuffles", |graph, _| convolutions::fold_shuffles(graph)),
        // With the channels last, a norm over them is one that the rewrite rules know.
        pass("lower_convolutions", lower_convolutions),
        pass("delay_broadcasts", |graph, _| broadcasts::delay_broadcasts(graph)),
        pass("rewrite", |graph, _| rewrite(graph)),
        // Attention has been found by now, so the matmuls that are left are plain.
        pass("gather_one_hot", |graph, _| one_hot::gather_one_hot(graph)),
        pass("hoist_slices", |graph, _| slices::hoist_slices(graph)),
        pass("merge_siblings", |graph, _| siblings::merge_siblings(graph)),
        pass("split_long_reductions", reductions::split_long_reductions),
        // Packing is written as operators on constants, so it comes before they are hoisted.
        pass("pack_quantized_weights", |graph, _| packing::pack_quantized_weights(graph)),
        pass("choose_layouts", |graph, device| match device {
            Device::Cpu => layout::choose_layouts(graph),
            Device::Gpu { tf32 } => gpu::choose_gpu_layouts(graph, tf32),
        }),
    ]);
    passes
}

/// Runs every pass of the [`pipeline`].
pub fn optimize(graph: &Graph, device: Device) -> Result<Graph> {
    pipeline(device).into_iter().try_fold(graph.clone(), |graph, pass| pass.run(&graph, device))
}

/// Adds a copy of an If or a Loop with `pass` applied to its bodies. `None` for other operators.
fn within_bodies(
    graph: &mut Graph,
    op: &Op,
    args: &[NodeId],
    pass: impl FnMut(&Graph) -> Result<Graph>,
) -> Result<Option<NodeId>> {
    let Op::Control(control) = op else { return Ok(None) };
    graph.add(control.map_bodies(pass)?, args).map(Some)
}
