//! Graph to graph: rewrites, layouts, and grouping for fusion. One pass is one file.
//!
//! Each pass also works inside the bodies of If and Loop.
//!
//! This crate is internal. Its interface changes without notice; use `anyshape` instead.

mod broadcasts;
mod caches;
mod channels;
mod constants;
mod fuse;
mod gpu;
mod integers;
mod layout;
mod pointwise;
pub mod precision;
mod reductions;
mod residuals;
mod rewrite;
mod saturation;
mod scales;
mod siblings;

use anyshape_graph::{Graph, NodeId, Op, Result};

pub use caches::{Link, grow_in_place};
pub use channels::lower_convolutions;
pub use constants::{Setup, hoist_constants};
pub use fuse::{fuse, fuse_for_gpu};
pub use residuals::round_residuals;
pub use rewrite::rewrite;

/// The passes between import and hoisting, in order. The graph is verified after each.
pub fn optimize(graph: &Graph) -> Result<Graph> {
    between(graph, lower_convolutions, layout::choose_layouts)
}

/// The same for a GPU, whose products of `f32` may round their factors if `tf32` is set.
pub fn optimize_for_gpu(graph: &Graph, tf32: bool) -> Result<Graph> {
    let graph = scales::delay_scales(&round_residuals(graph)?)?;
    between(&graph, channels::lower_for_gpu, |graph| gpu::keep_gpu_anchors(graph, tf32))
}

type Pass = fn(&Graph) -> Result<Graph>;

/// Runs the passes of every target between two that depend on it.
fn between(
    graph: &Graph,
    lower_convolutions: Pass,
    choose_layouts: impl Fn(&Graph) -> Result<Graph>,
) -> Result<Graph> {
    let verified = |graph: Result<Graph>| graph.and_then(|graph| graph.verify().map(|()| graph));
    let graph = verified(integers::multiply_bytes(&*graph.widen_halves()?))?;
    let graph = verified(pointwise::split_pointwise(&graph))?;
    // With the channels last, a norm over them is one that the rules know.
    let graph = verified(lower_convolutions(&graph))?;
    let graph = verified(broadcasts::delay_broadcasts(&graph))?;
    let graph = verified(rewrite(&graph))?;
    // Attentions have been found by now, so the matmuls that are left are plain.
    let graph = verified(siblings::merge_siblings(&graph))?;
    let graph = verified(reductions::split_long_reductions(&graph))?;
    // Packing is written as algebra on constants, so it comes before they are hoisted.
    verified(choose_layouts(&graph))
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
