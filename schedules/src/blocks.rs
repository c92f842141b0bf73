//! The block sizes that tuning may choose between. No choice changes a result.

use anyshape_graph::{Graph, Group, Op};
use anyshape_targets::CpuSpec;

use crate::{attention, matmul, winograd};

/// The part of the work that one task does. A template takes the nearest sizes that it can, and
/// ignores those that it lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Blocks {
    /// Rows of a product, queries of an attention, or squares of Winograd's convolution.
    pub rows: u16,
    /// The most of the inner axis in one pass.
    pub depth: u16,
    /// Columns in a strip.
    pub width: u16,
}

/// The blocks that are worth timing for `group`, with the default first. They halve and double what
/// the caches suggest.
pub fn candidates(graph: &Graph, group: &Group, cpu: &CpuSpec) -> Vec<Blocks> {
    let around = |usual: u16| [usual, usual / 2, usual * 2];
    let by_rows = |rows| around(rows).map(|rows| Blocks { rows, depth: 0, width: 0 }).to_vec();
    match &graph[group.head()].op {
        op @ (Op::MatMul | Op::PackedMatMul { .. } | Op::BlockMatMul { .. }) => {
            let usual = matmul::usual_blocks(cpu, *op != Op::MatMul);
            let row = |rows| around(usual.depth).map(|depth| Blocks { rows, depth, ..usual });
            let narrow = Blocks { width: usual.width / 2, ..usual };
            around(usual.rows).into_iter().flat_map(row).chain([narrow]).collect()
        }
        Op::Attention { .. } => by_rows(attention::TASK_QUERIES),
        Op::Winograd(_) => by_rows(winograd::TASK_SQUARES),
        _ => Vec::new(),
    }
}
