//! The cache blocking that tuning may choose. No choice changes a result.

use anyshape_graph::{Graph, Group, Op, Physical};
use anyshape_targets::CpuSpec;

use crate::{attention, matmul, winograd};

/// Cache blocking: the size of one task. A template takes the nearest sizes that it supports, and
/// ignores those that it does not use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Blocks {
    /// Rows of a matmul, queries of an attention, or Winograd tiles of a convolution.
    pub rows: u16,
    /// The longest part of the inner axis that one pass covers.
    pub depth: u16,
    /// Columns in a strip.
    pub width: u16,
}

/// The blockings that are worth timing for `group`: the default first, and then half and double its
/// sizes.
pub fn candidates(graph: &Graph, group: &Group, cpu: &CpuSpec) -> Vec<Blocks> {
    let around = |usual: u16| [usual, usual / 2, usual * 2];
    let by_rows = |rows| around(rows).map(|rows| Blocks { rows, depth: 0, width: 0 }).to_vec();
    match &graph[group.head()].op {
        _ if group.template(graph).is_none() => Vec::new(),
        op @ (Op::MatMul
        | Op::Physical(Physical::PackedMatMul { .. } | Physical::BlockMatMul { .. })) => {
            let usual = matmul::default_blocks(cpu, *op != Op::MatMul);
            let row = |rows| around(usual.depth).map(|depth| Blocks { rows, depth, ..usual });
            let narrow = Blocks { width: usual.width / 2, ..usual };
            around(usual.rows).into_iter().flat_map(row).chain([narrow]).collect()
        }
        Op::Attention { .. } => by_rows(attention::TASK_QUERIES),
        Op::Physical(Physical::Winograd(_)) => by_rows(winograd::TILES_PER_TASK),
        _ => Vec::new(),
    }
}
