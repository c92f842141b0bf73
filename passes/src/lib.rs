//! Graph to graph: rewrites, layouts, and grouping for fusion. One pass is one file.
//!
//! Each pass also works inside the bodies of If and Loop.
//!
//! This crate is internal. Its interface changes without notice; use `anyshape` instead.

mod channels;
mod constants;
mod fuse;
mod layout;
mod rewrite;

use anyshape_ir::graph::{Graph, NodeId, Op, Result};

pub use channels::lower_convolutions;
pub use constants::{Setup, hoist_constants};
pub use fuse::fuse;
pub use layout::choose_layouts;
pub use rewrite::rewrite;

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
