//! CPU matmul of float activations and weights that are block-quantised to 2, 4 or 8 bits. With few
//! rows the weights are dequantised in registers, since storing them for the register tiles would
//! take longer than multiplying by them.

use anyshape_core::{DType, Dim};
use anyshape_graph::{Blockwise, Strides};
use anyshape_loops::{Nest, Val};
use anyshape_program::{PANEL, Variant};

use super::{Problem, left};
use crate::kernel::{Job, Summary};
use crate::scope::{Scope, quotient};
use crate::tiles::Operand;
use crate::totals::Totals;

/// Rows that share one dequantisation. With two vectors of columns, their accumulators take half of
/// AVX2's registers.
const AT_ONCE: i64 = 4;

/// With at most this many rows, dequantising again for each group of rows is quicker than register
/// tiles.
const FEW_ROWS: i64 = 2 * AT_ONCE;

/// Dequantises the weights of one block, in one vector of columns.
pub struct Dequantizer<'k> {
    format: Blockwise,
    scale: Val<'k>,
    zero: Val<'k>,
}

/// The scales and zero points of one block, for the vector of columns from `col` on.
pub fn block_parameters<'k>(scope: &Scope<'k>, block: Val<'k>, col: Val<'k>) -> [Val<'k>; 2] {
    let (graph, b) = (scope.kernel.graph, scope.builder());
    let args = &graph[scope.kernel.group.head()].args;
    let shape = graph.shape(args[2]);
    let (scope, panel) = scope.at(&shape[0], quotient(col, b.index(PANEL)));
    let (scope, block) = scope.at(&shape[1], block);
    let (scope, col) =
        scope.vector(&shape[2], quotient(col & (PANEL - 1), b.index(scope.kernel.lanes())), None);
    let index = [panel, block, col];
    [args[2], args[3]].map(|arg| scope.value(arg, &index).cast(DType::F32))
}

impl<'k> Dequantizer<'k> {
    pub fn new(scope: &Scope<'k>, format: Blockwise, block: Val<'k>, col: Val<'k>) -> Self {
        let [scale, zero] = block_parameters(scope, block, col);
        Self { format, scale, zero }
    }

    pub fn weights(&self, words: Val<'k>, part: i64) -> Val<'k> {
        let quantized = (words >> self.format.shift(part)) & ((1 << self.format.bits) - 1);
        // One FMA would be quicker, but would leave a weight of 0 a little off.
        (quantized.cast(DType::F32) - self.zero) * self.scale
    }
}

/// The variants for one row and for a few, and then `general`. All give the same bits.
pub fn schedule(
    job: Job<'_>,
    problem: &Problem,
    op: Blockwise,
    general: impl FnOnce(&Scope<'_>) -> Summary,
) -> Vec<(Nest, Variant)> {
    let Some(strides) = left::strides(job) else { return vec![job.write(general)] };
    let few = |together| {
        let strides = &strides;
        move |scope: &Scope<'_>| in_registers(scope, problem, op, strides, together)
    };
    let when = job.graph.facts().simplify_cond(&problem.rows.le(1));
    let mut variants = Vec::new();
    if when.as_const() != Some(false) {
        let (nest, variant) = job.write(few(1));
        variants.push((nest, Variant { when: when.clone(), ..variant }));
    }
    if when.as_const() != Some(true) {
        variants.extend(job.either(problem.rows.le(FEW_ROWS), few(AT_ONCE), general));
    }
    variants
}

/// The kernel that dequantises in registers, for `together` rows at a time. A task is one panel.
fn in_registers<'k>(
    scope: &Scope<'k>,
    problem: &Problem,
    op: Blockwise,
    x: &Strides,
    together: i64,
) -> Summary {
    let (b, kernel, lanes) = (scope.builder(), scope.kernel, scope.kernel.lanes());
    let stored = |node| kernel.input(node).expect("fusion stores both");
    let (left, quantized) = (stored(x.base), stored(kernel.graph[kernel.group.head()].args[1]));
    let (words, block_words) = (problem.depth.floor_div(op.parts()), op.block as i64 / op.parts());
    let (width, sums) = (
        PANEL.min(lanes * if together == 1 { 4 } else { 2 }),
        kernel.scratch(DType::F32, together * PANEL),
    );
    let [rows, cols, all_words, step] =
        [&problem.rows, &problem.cols, &words, &x.col_step].map(|it| scope.int(it));
    let long = Totals::new(scope, &problem.depth, together * PANEL);
    let vectors = || (0..width).step_by(lanes as usize);

    // The sums over a span of the inner axis in some columns of a panel, for the rows at `starts`.
    let multiply = |panel: Val<'k>, first: Val<'k>, starts: &[Val<'k>], span: [Val<'k>; 2]| {
        let [top, bottom] = span.map(|row| quotient(row, b.index(op.parts())));
        let block_of = |word: Val<'k>| quotient(word, b.index(block_words));
        let zero = b.zero(DType::F32).splat(lanes as u16);
        let totals: Vec<Vec<_>> =
            vectors().map(|_| starts.iter().map(|_| b.var(zero)).collect()).collect();
        b.range(block_of(top), block_of(bottom + (block_words - 1)), |block| {
            let decoder = |col| Dequantizer::new(scope, op, block, panel * PANEL + first + col);
            let decoders: Vec<_> = vectors().map(decoder).collect();
            let start =
                if long.is_needed() { (block * block_words).max(top) } else { block * block_words };
            b.range(start, ((block + 1) * block_words).min(bottom), |word| {
                let place = (panel * all_words + word) * PANEL + first;
                let loaded: Vec<_> = vectors()
                    .map(|col| b.load(quantized, place + col, lanes as u16, None))
                    .collect();
                for part in 0..op.parts() {
                    let weights =
                        decoders.iter().zip(&loaded).map(|(it, &words)| it.weights(words, part));
                    let weights: Vec<_> = weights.collect();
                    for (row, &start) in starts.iter().enumerate() {
                        let factor =
                            b.load(left, start + (word * op.parts() + part) * step, 1, None);
                        for (totals, &weight) in totals.iter().zip(&weights) {
                            b.set(totals[row], weight.fma(factor, b.get(totals[row])));
                        }
                    }
                }
            });
        });
        for (col, totals) in vectors().zip(totals) {
            for (row, total) in (0..).zip(totals) {
                b.store(sums, first + (row * PANEL + col), b.get(total), None);
            }
        }
    };
    b.tasks(|panel| {
        b.range(0, scope.int(&problem.rows.ceil_div(together)), |group| {
            let (top, bottom) = (group * together, ((group + 1) * together).min(rows));
            // A short group repeats its last row.
            let start =
                |row| scope.int(&x.offset) + (top + row).min(bottom - 1) * scope.int(&x.row_step);
            let starts: Vec<_> = (0..together).map(start).collect();
            let held = Operand { buf: sums, offset: b.index(0), stride: b.index(PANEL) };
            long.each_block(scope, held, [bottom - top, b.index(PANEL)], |span| {
                b.range(0, PANEL / width, |part| multiply(panel, part * width, &starts, span));
            });
            let span = [panel * PANEL, ((panel + 1) * PANEL).min(cols)];
            problem.finish(scope, &[], [top, bottom], span, (sums, b.index(0), PANEL));
        });
    });
    let work: Dim = (&problem.rows + 3) * &problem.cols * &problem.depth;
    Summary {
        schedule: format!(
            "{}-bit weights, dequantised in registers, in row groups of {together}",
            op.bits
        ),
        tasks: problem.cols.ceil_div(PANEL),
        work: work.floor_div(4),
    }
}
