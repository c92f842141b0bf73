//! The right operand of a matmul, a strip at a time, as the panels of `f32` that tiles read.

use anyshape_ir::graph::NodeId;
use anyshape_ir::loops::{Buf, PANEL, Val};
use anyshape_ir::{DType, Dim};

use super::{Blocking, Problem};
use crate::math;
use crate::pack::{Packing, pack};
use crate::scope::{Scope, quotient};
use crate::tiles::{Ahead, Operand};

/// With few rows, weights are fetched this many words ahead: 16 KB.
const STREAM_AHEAD: i64 = 4096;

pub struct Right<'p> {
    problem: &'p Problem,
    blocking: Blocking,
    node: NodeId,
    dtype: DType,
    /// Where a strip is made, unless the weights are used as they are.
    scratch: Option<Buf>,
    panel_stride: Dim,
}

/// Part of one matrix.
pub struct Strip<'a, 'k> {
    /// The matrix's number, and its index.
    pub matrix: Val<'k>,
    pub batch: &'a [Dim],
    pub rows: [Val<'k>; 2],
    pub cols: [Val<'k>; 2],
    /// Whether these are the last rows.
    pub is_last: Val<'k>,
}

impl<'p> Right<'p> {
    /// `step` is the most rows in a strip.
    pub fn new(scope: &Scope<'_>, problem: &'p Problem, blocking: Blocking, step: &Dim) -> Self {
        let (kernel, node) = (scope.kernel, scope.kernel.graph[scope.kernel.group.head()].args[1]);
        let dtype = kernel.graph.dtype(node);
        let copies = !problem.packed || dtype != DType::F32;
        let scratch = copies.then(|| kernel.scratch(DType::F32, step * blocking.width));
        Self { problem, blocking, node, dtype, scratch, panel_stride: step * PANEL }
    }

    pub fn describe(&self) -> String {
        match (self.problem.packed, self.blocking.streams) {
            (false, _) => "columns packed by each task".into(),
            (true, false) => format!("{} weights, the next strip prefetched", self.dtype),
            (true, true) => format!("{} weights, streamed", self.dtype),
        }
    }

    /// The panels of `strip`, and what is worth fetching while they are used.
    pub fn strip<'k>(
        &self,
        scope: &Scope<'k>,
        strip: &Strip<'_, 'k>,
    ) -> (Operand<'k>, Option<Ahead<'k>>) {
        let (b, Problem { cols, depth, packed, .. }) = (scope.builder(), self.problem);
        let panel_stride = scope.int(&self.panel_stride);
        let copy =
            self.scratch.map(|buf| Operand { buf, offset: b.index(0), stride: panel_stride });
        if let Some(copy) = copy.filter(|_| !packed) {
            let &Strip { batch: leading, rows, cols, .. } = strip;
            pack(
                scope,
                &Packing { node: self.node, leading, rows, cols, into: copy.buf, panel_stride },
            );
            return (copy, None);
        }

        let buf = scope.kernel.input(self.node).expect("packed weights are stored");
        let ([top, bottom], [left, right]) = (strip.rows, strip.cols);
        // Halves are read in pairs, so the offsets count 32-bit words either way.
        let (row, depth) = (self.row(), scope.int(depth));
        let panel = |col: Val<'k>| quotient(col, b.index(PANEL)) * depth * row;
        let start = strip.matrix * scope.int(&cols.ceil_div(PANEL)) * depth * row;
        let stored = Operand { buf, offset: start + panel(left) + top * row, stride: depth * row };
        let next = if self.blocking.streams {
            stored.offset + STREAM_AHEAD
        } else {
            // After the last strip comes the first again, for the next block of rows.
            let next_strip = start + right.lt(scope.int(cols)).select(panel(right), 0);
            strip.is_last.select(next_strip, stored.offset + (bottom - top) * row)
        };
        if let Some(copy) = copy {
            b.range(0, quotient(right - left + (PANEL - 1), b.index(PANEL)), |panel| {
                b.range(0, bottom - top, |k| {
                    let (from, to) = (
                        stored.offset + panel * stored.stride + k * row,
                        panel * copy.stride + k * PANEL,
                    );
                    let lanes = scope.kernel.target.lanes;
                    for col in (0..row).step_by(lanes.into()) {
                        let [low, high] = self.widen_pairs(b.load(buf, from + col, lanes, None));
                        b.store(copy.buf, to + col, low, None);
                        b.store(copy.buf, to + (col + row), high, None);
                    }
                });
            });
        }
        let ahead = Ahead {
            panels: Operand { offset: next, ..stored },
            row,
            turn: b.index(0),
            turns: b.index(1),
        };
        (copy.unwrap_or(stored), Some(ahead))
    }

    /// The words in a row of a packed panel.
    fn row(&self) -> i64 {
        PANEL * self.dtype.size() as i64 / 4
    }

    fn widen_pairs<'k>(&self, pairs: Val<'k>) -> [Val<'k>; 2] {
        match self.dtype {
            DType::BF16 => [pairs << 16, pairs & -0x1_0000].map(|bits| bits.bitcast(DType::F32)),
            half => [pairs, pairs >> 16].map(|bits| math::widen(bits, half)),
        }
    }
}
