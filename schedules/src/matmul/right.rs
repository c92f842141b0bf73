//! The right operand of a CPU matmul, a strip of columns at a time, as the packed panels that
//! register tiles read.

use anyshape_core::{DType, Dim};
use anyshape_graph::{NodeId, Op, Physical};
use anyshape_loops::{Buf, Val};
use anyshape_program::PANEL;
use anyshape_targets::Word;

use super::dequantize::Dequantizer;
use super::{Blocking, Problem};
use crate::math;
use crate::pack::{Packing, pack};
use crate::scope::{Scope, quotient};
use crate::tiles::{Operand, PrefetchPanels};

/// The prefetch distance when weights are streamed, in 32-bit words: 16 KB.
const STREAM_AHEAD: i64 = 4096;

pub struct Right<'p> {
    problem: &'p Problem,
    blocking: Blocking,
    node: NodeId,
    dtype: DType,
    /// How many weights a stored word holds.
    parts: i64,
    /// Where a strip is packed or widened. `None` if the stored weights are read directly.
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
        let (dtype, word) = (kernel.graph.dtype(node), blocking.word);
        let parts = match kernel.graph[kernel.group.head()].op {
            Op::Physical(Physical::BlockMatMul { format, .. }) => format.parts(),
            _ => 4 / dtype.size() as i64,
        };
        let (copies, words) =
            (!problem.packed || parts != word.parts(), step.floor_div(word.parts()));
        let scratch = copies.then(|| kernel.scratch(word.right(), &words * blocking.width));
        Self { problem, blocking, node, dtype, parts, scratch, panel_stride: words * PANEL }
    }

    pub fn describe(&self) -> String {
        let held = match self.dtype {
            DType::I32 => format!("{}-bit", 32 / self.parts),
            dtype => dtype.to_string(),
        };
        match (self.problem.packed, self.blocking.streams) {
            (false, _) => "columns packed by each task".into(),
            (true, false) => format!("{held} weights, the next strip prefetched"),
            (true, true) => format!("{held} weights, streamed"),
        }
    }

    /// The panels of `strip`, and the panels to prefetch while they are used.
    pub fn strip<'k>(
        &self,
        scope: &Scope<'k>,
        strip: &Strip<'_, 'k>,
    ) -> (Operand<'k>, Option<PrefetchPanels<'k>>) {
        let (b, Problem { cols, depth, packed, .. }) = (scope.builder(), self.problem);
        let panel_stride = scope.int(&self.panel_stride);
        let copy =
            self.scratch.map(|buf| Operand { buf, offset: b.index(0), stride: panel_stride });
        if let Some(copy) = copy.filter(|_| !packed) {
            let &Strip { batch: leading, rows, cols, .. } = strip;
            let (node, into, word, map) = (self.node, copy.buf, self.blocking.word, &|it| it);
            pack(
                scope,
                &Packing { node, leading, window: None, rows, cols, into, word, panel_stride, map },
            );
            return (copy, None);
        }

        let buf = scope.kernel.input(self.node).expect("packed weights are stored");
        // From here on, rows and offsets count stored words. A strip starts on a whole one.
        let words = |rows: Val<'k>| match self.parts {
            1 => rows,
            parts => quotient(rows + (parts - 1), b.index(parts)),
        };
        let ([top, bottom], [left, right]) = (strip.rows.map(words), strip.cols);
        let (row, depth) = (PANEL, scope.int(&depth.ceil_div(self.parts)));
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
        let (rows_in_word, lanes) =
            (self.parts / self.blocking.word.parts(), scope.kernel.target.lanes);
        if let Some(copy) = copy {
            b.range(0, quotient(right - left + (PANEL - 1), b.index(PANEL)), |panel| {
                b.range(0, bottom - top, |k| {
                    let from = stored.offset + panel * stored.stride + k * row;
                    let to = panel * copy.stride + k * (rows_in_word * PANEL);
                    for col in (0..PANEL).step_by(lanes.into()) {
                        let place = [top + k, left + panel * PANEL + col];
                        let rows = self.unpack(scope, b.load(buf, from + col, lanes, None), place);
                        for (row, values) in (0..).zip(rows) {
                            b.store(copy.buf, to + (row * PANEL + col), values, None);
                        }
                    }
                });
            });
        }
        let ahead = PrefetchPanels {
            panels: Operand { offset: next, ..stored },
            row: PANEL / rows_in_word,
            turn: b.index(0),
            turns: b.index(1),
        };
        (copy.unwrap_or(stored), Some(ahead))
    }

    /// Widens or dequantises `words`, which start at this stored row and column, into rows for the
    /// register tiles.
    fn unpack<'k>(
        &self,
        scope: &Scope<'k>,
        words: Val<'k>,
        [row, col]: [Val<'k>; 2],
    ) -> Vec<Val<'k>> {
        if let Op::Physical(Physical::BlockMatMul { format: op, .. }) =
            scope.kernel.graph[scope.kernel.group.head()].op
        {
            let block = quotient(row, scope.builder().index(op.block as i64 / op.parts()));
            let decoder = Dequantizer::new(scope, op, block, col);
            return (0..op.parts()).map(|part| decoder.weights(words, part)).collect();
        }
        match (self.dtype, self.blocking.word) {
            (_, Word::Shorts) => {
                let byte = |number: i64| (words << (24 - 8 * number)) >> 24;
                [0, 2].map(|low| byte(low) & 0xffff | byte(low + 1) << 16).to_vec()
            }
            (DType::BF16, _) => {
                [words << 16, words & -0x1_0000].map(|bits| bits.bitcast(DType::F32)).to_vec()
            }
            (half, _) => [words, words >> 16].map(|bits| math::widen(bits, half)).to_vec(),
        }
    }
}
