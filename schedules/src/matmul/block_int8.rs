//! CPU matmul of block-quantised weights and int8 activations that are quantised in the same
//! blocks. Each block is summed exactly in integers, and then scaled.

use anyshape_core::DType::{F32, I32};
use anyshape_graph::Blockwise;
use anyshape_loops::{Buf, Dot, Nest, Val};
use anyshape_program::{PANEL, Variant};

use super::{Problem, ROW_BLOCK, dequantize};
use crate::kernel::{Job, Summary};
use crate::scope::{Scope, quotient, split};
use crate::tiles::Operand;
use crate::totals::Totals;

/// Rows that share one unpacking of the weights. With two vectors of columns, their accumulators
/// take half of AVX2's registers.
const AT_ONCE: i64 = 4;

/// How many products of 4-bit weights and int8 the two `i16` of a word can accumulate: 16 * 15 *
/// 128 each.
const NARROW_DEPTH: i64 = 32;

/// The inner loops of the kernel, over one panel of weights.
struct Dots<'a, 'k> {
    scope: &'a Scope<'k>,
    format: Blockwise,
    /// The dot-product instruction.
    kind: Dot,
    /// The bits of a weight that one dot product takes.
    field: i64,
    /// The steps of the inner axis that are unrolled.
    run: i64,
    /// The quantisation blocks along the inner axis.
    blocks: Val<'k>,
    /// The column offset of each vector that is accumulated at once.
    vectors: Vec<i64>,
    /// The rows that are accumulated at once.
    together: i64,
    /// The int8 activations, the packed weights, and the activations' scale and sum for each block.
    inputs: [Buf; 4],
    /// The `f32` accumulators, as `together` rows of a panel.
    totals: Buf,
}

/// The variants for one row and for several, which give the same bits.
pub fn schedule(job: Job<'_>, problem: &Problem, format: Blockwise) -> Vec<(Nest, Variant)> {
    let with = |together| move |scope: &Scope<'_>| write(scope, problem, format, together);
    job.either(problem.rows.le(1), with(1), with(AT_ONCE))
}

/// A task is a block of rows times a panel.
fn write<'k>(scope: &Scope<'k>, problem: &Problem, format: Blockwise, together: i64) -> Summary {
    let (b, kernel, lanes) = (scope.builder(), scope.kernel, scope.kernel.target.lanes);
    let args = &kernel.graph[kernel.group.head()].args;
    let inputs = [0, 1, 4, 5].map(|arg| kernel.input(args[arg]).expect("fusion stores it"));
    let cpu = kernel.target.cpu();
    let kinds = [Dot::Bytes, Dot::Signed, Dot::Pairs];
    let kind = kinds.into_iter().find(|it| it.is_on(cpu, lanes)).expect("each CPU has one");
    // A weight of 8 bits is no `i8`, and the sum of two of its products could saturate an `i16`. So it is
    // taken as two 4-bit fields.
    let field = if kind == Dot::Bytes { format.bits } else { format.bits.min(4) } as i64;
    let (block, parts) = (format.block as i64, format.parts());
    let run =
        (1..=NARROW_DEPTH / parts).rfind(|words| block % (words * parts) == 0).unwrap_or(1) * parts;
    let (blocks, width) = (
        scope.int(&problem.depth.floor_div(block)),
        PANEL.min(i64::from(lanes) * if together == 1 { 4 } else { 2 }),
    );
    let (vectors, totals) =
        (Vec::from_iter((0..width).step_by(lanes.into())), kernel.scratch(F32, together * PANEL));
    let dots = Dots { scope, format, kind, field, run, blocks, vectors, together, inputs, totals };

    // Each quantisation block is one term of the float sum.
    let long = Totals::new(scope, &problem.depth.floor_div(block), together * PANEL);
    let counts = [problem.rows.ceil_div(i64::from(ROW_BLOCK)), problem.cols.ceil_div(PANEL)];
    b.tasks(|task| {
        let [band, panel] = split(task, &counts.each_ref().map(|count| kernel.size(count)))[..]
        else {
            return;
        };
        let [start, end] =
            [band, band + 1].map(|n| (n * i64::from(ROW_BLOCK)).min(scope.int(&problem.rows)));
        b.range(0, quotient(end - start + (together - 1), b.index(together)), |group| {
            let top = start + group * together;
            let bottom = (top + together).min(end);
            // A short group repeats its last row.
            let rows: Vec<_> = (0..together).map(|row| (top + row).min(bottom - 1)).collect();
            let held = Operand { buf: totals, offset: b.index(0), stride: b.index(PANEL) };
            long.each_block(scope, held, [bottom - top, b.index(PANEL)], |span| {
                b.range(0, PANEL / width, |part| dots.multiply((panel, part * width), &rows, span));
            });
            let span = [panel * PANEL, ((panel + 1) * PANEL).min(scope.int(&problem.cols))];
            problem.finish(scope, &[], [top, bottom], span, (totals, b.index(0), PANEL));
        });
    });
    Summary {
        schedule: format!(
            "{}-bit weights times int8, by dot products of {kind}, in row groups of {together}",
            format.bits
        ),
        tasks: counts.iter().product(),
        work: ((&problem.rows + 7) * &problem.cols * &problem.depth).floor_div(8),
    }
}

impl<'k> Dots<'_, 'k> {
    /// An accumulator for each vector of columns and each row.
    fn grid(&self, zero: Val<'k>) -> Vec<Vec<Val<'k>>> {
        let zero = zero.splat(self.scope.kernel.target.lanes);
        vec![vec![zero; self.together as usize]; self.vectors.len()]
    }

    /// Adds to `sums` the integer products of run number `top` of the inner axis, for these `rows`
    /// and the columns of `panel` from `first` on.
    fn add_run(
        &self,
        sums: &mut [Vec<Val<'k>>],
        (panel, first): (Val<'k>, Val<'k>),
        rows: &[Val<'k>],
        top: Val<'k>,
    ) {
        let &Self { scope, format, kind, field, run, blocks, ref vectors, .. } = self;
        let ([activations, quantized, ..], b, lanes) =
            (self.inputs, scope.builder(), scope.kernel.target.lanes);
        let (block, parts) = (format.block as i64, format.parts());
        let start = (panel * blocks * (block / parts) + top * (run / parts)) * PANEL + first;
        for low in (0..format.bits as i64).step_by(field as usize) {
            let is_direct = kind != Dot::Pairs && low == 0;
            let mut own = if is_direct { sums.to_vec() } else { self.grid(b.zero(I32)) };
            for quad in 0..run / 4 {
                let (word, shift) = (quad * 4 / parts, format.shift(quad * 4 % parts) + low);
                let mask = i64::from((((1u32 << field) - 1) * 0x0101_0101) as i32);
                let unpack = |&col| {
                    (b.load(quantized, start + (word * PANEL + col), lanes, None) >> shift) & mask
                };
                let weights: Vec<_> = vectors.iter().map(unpack).collect();
                for (number, &row) in rows.iter().enumerate() {
                    let factor = b.load(
                        activations,
                        row * blocks * (block / 4) + top * (run / 4) + quad,
                        1,
                        None,
                    );
                    for (own, weights) in own.iter_mut().zip(&weights) {
                        own[number] = weights.dot(kind, factor, own[number]);
                    }
                }
            }
            for (sum, own) in sums.iter_mut().flatten().zip(own.into_iter().flatten()) {
                *sum = match kind {
                    _ if is_direct => own,
                    Dot::Pairs => own.dot(Dot::Shorts, 0x1_0001 << low, *sum),
                    _ => (own << low) + *sum,
                };
            }
        }
    }

    /// Leaves in `totals` the scaled products of a `span` of quantisation blocks.
    fn multiply(&self, (panel, first): (Val<'k>, Val<'k>), rows: &[Val<'k>], span: [Val<'k>; 2]) {
        let &Self { scope, format, run, blocks, ref vectors, together, totals, .. } = self;
        let ([.., steps, activation_sums], b) = (self.inputs, scope.builder());
        let (block, lanes) = (format.block as i64, scope.kernel.target.lanes);
        let places = || {
            vectors
                .iter()
                .flat_map(|&col| (0..together).map(move |row| first + (row * PANEL + col)))
        };
        places().for_each(|place| b.store(totals, place, b.zero(F32).splat(lanes), None));
        b.range(span[0], span[1], |number| {
            let mut sums = self.grid(b.zero(I32));
            if run == block {
                self.add_run(&mut sums, (panel, first), rows, number);
            } else {
                let vars: Vec<_> = sums.iter().flatten().map(|&zero| b.var(zero)).collect();
                let current = || {
                    Vec::from_iter(
                        vars.chunks(rows.len())
                            .map(|all| all.iter().map(|&var| b.get(var)).collect()),
                    )
                };
                b.range(number * (block / run), (number + 1) * (block / run), |top| {
                    let mut sums = current();
                    self.add_run(&mut sums, (panel, first), rows, top);
                    vars.iter()
                        .zip(sums.into_iter().flatten())
                        .for_each(|(&var, sum)| b.set(var, sum));
                });
                sums = current();
            }
            let mut places = places();
            for (&col, sums) in vectors.iter().zip(sums) {
                let [scale, zero] =
                    dequantize::block_parameters(scope, number, panel * PANEL + first + col);
                for ((&row, sum), place) in rows.iter().zip(sums).zip(&mut places) {
                    let [step, activation_sum] = [steps, activation_sums]
                        .map(|buf| b.load(buf, row * blocks + number, 1, None));
                    let centred = (-zero).fma(activation_sum, sum.cast(F32));
                    b.store(
                        totals,
                        place,
                        (centred * scale).fma(step, b.load(totals, place, lanes, None)),
                        None,
                    );
                }
            }
        });
    }
}
