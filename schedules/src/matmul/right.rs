//! The right operand of a matmul, a strip at a time, as the panels of `f32` that tiles read.

use anyshape_ir::graph::NodeId;
use anyshape_ir::loops::{Buf, PANEL, Val};
use anyshape_ir::{DType, Dim};

use super::{Blocking, Problem};
use crate::math;
use crate::pack::{Packing, pack};
use crate::scope::{Scope, quotient};
use crate::tiles::Operand;

/// With few rows, weights are fetched this many bytes ahead, beyond the pass that is running.
const STREAM_AHEAD: i64 = 16 << 10;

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
    ) -> (Operand<'k>, Option<Operand<'k>>) {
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
        let start = strip.matrix * scope.int(&(cols.ceil_div(PANEL) * PANEL * depth));
        let stored = Operand {
            buf,
            offset: start + left * scope.int(depth) + top * PANEL,
            stride: scope.int(depth) * PANEL,
        };
        let following = stored.offset + (bottom - top) * PANEL;
        let next = if self.blocking.streams {
            stored.offset + crate::knob("SA", STREAM_AHEAD) / self.dtype.size() as i64
        } else {
            // After the last strip comes the first again, for the next block of rows.
            let next_strip = start + right.lt(scope.int(cols)).select(right * scope.int(depth), 0);
            strip.is_last.select(next_strip, following)
        };
        if let Some(copy) = copy {
            let lanes = scope.kernel.target.lanes;
            b.range(0, quotient(right - left + (PANEL - 1), b.index(PANEL)), |panel| {
                b.range(0, bottom - top, |row| {
                    for col in (0..PANEL).step_by(lanes.into()) {
                        let bits = b.load(
                            buf,
                            stored.offset + panel * stored.stride + row * PANEL + col,
                            lanes,
                            None,
                        );
                        b.store(
                            copy.buf,
                            panel * copy.stride + row * PANEL + col,
                            math::widen(bits, self.dtype),
                            None,
                        );
                    }
                });
            });
        }
        (copy.unwrap_or(stored), Some(Operand { offset: next, ..stored }))
    }
}
