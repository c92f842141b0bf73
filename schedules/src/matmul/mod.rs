//! The CPU matmul template, which convolutions use too.
//!
//! A task is a block of rows times a strip of columns. The strip of the right operand stays in the
//! second-level cache while register tiles walk down the rows, and meanwhile the next strip is
//! prefetched. Each tile's sums go straight through the epilogue.

mod block_int8;
mod centering;
mod dequantize;
mod generic;
mod int16;
mod left;
mod right;
mod saturation;
mod sparse;

use self::int16::Rounding;
use self::sparse::NonZeros;
use anyshape_core::dim::unflatten;
use anyshape_core::sums::PRODUCT_BLOCK;
use anyshape_core::{DType, Dim};
use anyshape_graph::{Op, Physical, Saturation};
use anyshape_loops::{Buf, Nest, Val};
use anyshape_program::{PANEL, RangeMap, Variant};
use anyshape_targets::{CpuSpec, MATRIX_TILES, TileShape, Word};

use crate::accesses::Sweep;
use crate::kernel::{Job, Summary, block_count};
use crate::scope::{Scope, quotient, share, split};
use crate::tiles::{self, Operand, PrefetchPanels, Product};
use crate::totals::Totals;
use crate::{Blocks, Target};
use centering::Centering;
use left::Left;
use right::{Right, Strip};
use saturation::SaturationFix;

/// Rows in a task. A strip of weights then takes ten times as long to use as to fetch from memory.
const ROW_BLOCK: u16 = 96;

/// Rows in a task that packs its own strip of the right operand, which takes more rows to pay for.
const PACKING_ROW_BLOCK: u16 = 256;

/// With at most this many rows, memory bandwidth bounds the matmul, so weights are streamed and not
/// blocked for cache.
const FEW_ROWS: i64 = 14;

/// With at most this many rows, one panel has too few independent sums to hide the latency of an FMA.
const FEWEST_ROWS: i64 = 3;

/// The length of one pass over the inner axis when streaming: a panel that deep takes 16 KB of the
/// L1 cache. Weights of f16 or bf16 take half of that length, since nothing is prefetched while
/// they are widened.
const STREAM_DEPTH: i64 = 128;

/// The most elements of a weight matrix that is cheap to fetch again for each block of rows.
const SMALL_WEIGHTS: i64 = 1 << 15;

/// The default cache blocking. A strip of weights and its successor take 400 KB of a 1 MB L2 cache,
/// or 130 KB of a 256 KB one.
pub fn default_blocks(cpu: &CpuSpec, packed: bool) -> Blocks {
    Blocks {
        rows: if packed { ROW_BLOCK } else { PACKING_ROW_BLOCK },
        depth: if cpu.l2_bytes >= 1 << 20 { 768 } else { 256 },
        width: 2 * PANEL as u16,
    }
}

#[derive(Clone, Copy)]
struct Blocking {
    shape: TileShape,
    /// Columns in a strip.
    width: i64,
    /// The most rows in a task.
    height: i64,
    /// The longest part of the inner axis that one pass covers.
    depth: i64,
    /// The element format that the register tiles multiply.
    word: Word,
    /// Whether there are few rows, so that each weight is used as soon as it arrives.
    streams: bool,
}

impl Blocking {
    fn describe(self, left: &Left, right: &Right<'_>) -> String {
        let Self { shape, width, word, .. } = self;
        let kind = if word == Word::F32 { String::new() } else { format!(" of {word}") };
        format!(
            "{shape} tiles{kind} in strips of {width}; {}; {}",
            left.describe(),
            right.describe()
        )
    }
}

/// How cache blocking cuts the inner axis.
struct Passes {
    count: Dim,
    /// The length of every pass but the last.
    step: Dim,
    /// The passes in one summation block of [`PRODUCT_BLOCK`] terms.
    per_block: i64,
}

/// The product as `batch` matrices of `rows` rows, where the rows may span several axes.
pub struct Problem {
    packed: bool,
    saturation: Saturation,
    pub batch: Vec<Dim>,
    pub row_axes: Vec<Dim>,
    pub rows: Dim,
    pub cols: Dim,
    pub depth: Dim,
}

pub fn schedule(job: Job<'_>) -> Vec<(Nest, Variant)> {
    let (problem, cpu) = (Problem::new(job), job.target.cpu());
    let head = &job.graph[job.group.head()];
    let [left, right] = [0, 1].map(|arg| job.graph.dtype(head.args[arg]));
    if head.op == Op::MatMul && left == right && left.widened() != DType::F32 {
        return vec![job.write(|scope| generic::write(scope, &problem))];
    }
    let is_bf16 = job.graph.halves_of(job.group.head()) == Some(DType::BF16);
    let is_exact = match problem.saturation {
        Saturation::Never => true,
        Saturation::Rare => SaturationFix::suits(&problem),
        Saturation::Common => false,
    };
    let word = match left {
        _ if right == DType::I16 => Word::Shorts,
        DType::U8 => {
            cpu.word_for(left).filter(|&it| it != Word::Pairs || is_exact).unwrap_or(Word::Shorts)
        }
        _ => cpu.word_for(DType::U16).filter(|_| is_bf16).unwrap_or(Word::F32),
    };
    // A convolutional network has many pointwise layers that differ only in their channels.
    let is_pointwise = problem.packed && problem.row_axes.len() > 2 && Left::has_strides(job);
    let passes_sizes = job.target.passes_sizes || is_pointwise && right == DType::F32;
    let job = Job { target: Target { passes_sizes, ..job.target }, ..job };
    let usual = default_blocks(cpu, problem.packed);
    // Weights of 16 bits or fewer are widened again for each block of rows.
    let is_widened = problem.packed && word == Word::F32 && right != DType::F32;
    let blocks =
        job.target.blocks.unwrap_or(Blocks { rows: usual.rows << u8::from(is_widened), ..usual });
    let widest =
        if i64::from(blocks.width) > PANEL { &problem.cols } else { &problem.cols.min(PANEL) };
    let is_within = |cols: i64| widest.as_const().is_some_and(|n| n <= cols);
    let width = if is_within(PANEL) { PANEL } else { 2 * PANEL };
    let height = blocks.rows.clamp(FEW_ROWS as u16, 1024);
    let general = Blocking {
        shape: match cpu.matrix_words.contains(&word) && !is_within(PANEL / 2) {
            true => TileShape { rows: MATRIX_TILES[0].rows.min(height), cols: width as u16 },
            false => tiles::shape_for(cpu, widest),
        },
        width,
        height: height.into(),
        depth: i64::from(blocks.depth).clamp(64, 4096) * word.parts(),
        word,
        streams: false,
    };
    let otherwise = |scope: &Scope<'_>| problem.write(scope, general);
    match head.op {
        Op::Physical(Physical::BlockMatMul { format, .. }) if left.is_int() => {
            return block_int8::schedule(job, &problem, format);
        }
        Op::Physical(Physical::BlockMatMul { format, .. }) => {
            return dequantize::schedule(job, &problem, format, otherwise);
        }
        _ => {}
    }
    let copied = if word == Word::F32 { right.size() as i64 } else { 4 };
    let streaming = Blocking {
        shape: tiles::shape_for(cpu, &problem.cols.min(PANEL)),
        width: PANEL,
        height: FEW_ROWS,
        depth: (STREAM_DEPTH * copied / 4 * general.depth / i64::from(usual.depth)).max(16),
        word,
        streams: true,
    };
    // Rows that are windows of an image are hardly ever few, and each variant takes time to compile.
    let may_stream = problem.packed && problem.row_axes.len() <= 2 && Left::has_strides(job);
    let few = problem.rows.le(FEW_ROWS) & may_stream.into();
    let mut variants = job.either(few, |scope| problem.write(scope, streaming), otherwise);
    // A recurrent layer's weights come from a cache, so its few sums wait for each other and not for memory.
    let is_flat = problem.row_axes.len() == 1 && job.graph.inherited() > 0;
    let wide = Blocking {
        shape: tiles::shape_for(cpu, widest),
        width: general.width,
        height: FEWEST_ROWS,
        ..streaming
    };
    let fewest = job.graph.facts().simplify_cond(&problem.rows.le(FEWEST_ROWS));
    if may_stream
        && is_flat
        && i64::from(wide.shape.cols) > PANEL
        && fewest.as_const() != Some(false)
    {
        let (nest, variant) = job.write(|scope| problem.write(scope, wide));
        variants.insert(0, (nest, Variant { when: fewest, ..variant }));
    }
    variants
}

impl Problem {
    pub fn new(job: Job<'_>) -> Self {
        let (graph, node) = (job.graph, &job.graph[job.group.head()]);
        let packed = node.op != Op::MatMul;
        let mut batch = graph.shape(node.args[0]);
        let is_words = packed && graph.dtype(node.args[0]) == DType::I32;
        let depth = batch.pop().expect("a matrix has columns") * if is_words { 4 } else { 1 };
        let cols = graph.shape(job.group.head()).swap_remove(batch.len());
        let row_axes = batch.split_off(graph.batch_rank(job.group.head()));
        let saturation = match node.op {
            Op::Physical(Physical::PackedMatMul { saturation, .. }) => saturation,
            _ => Saturation::Common,
        };
        Self { packed, saturation, batch, rows: row_axes.iter().product(), row_axes, cols, depth }
    }

    /// A pass is a whole number of vectors long, for the packing. Passes divide the summation blocks
    /// of a long inner axis, and are about equal in a short one.
    fn passes(&self, scope: &Scope<'_>, blocking: Blocking, totals: &Totals) -> Passes {
        let simple = |dim: Dim| scope.facts.simplify(&dim);
        let per_block = (1..=PRODUCT_BLOCK / 16)
            .find(|n| PRODUCT_BLOCK % (16 * n) == 0 && PRODUCT_BLOCK / n <= blocking.depth)
            .expect("a pass may be 16 long");
        let longest = if totals.is_needed() { PRODUCT_BLOCK / per_block } else { blocking.depth };
        let passes = simple(self.depth.ceil_div(longest).max(1));
        let step = simple(match totals.is_needed() {
            true => (self.depth.ceil_div(16) * 16).min(longest),
            false => self.depth.ceil_div(&passes).ceil_div(16) * 16,
        });
        Passes { count: passes, step, per_block }
    }

    /// A task's matrix, block of rows and strip, of which there are these `counts`. Small weights are
    /// the groups of a convolution, which share an image, so then a block goes through all matrices.
    fn split_task<'k>(&self, task: Val<'k>, counts: [Val<'k>; 3]) -> [Val<'k>; 3] {
        let is_small = (&self.depth * &self.cols).as_const().is_some_and(|it| it <= SMALL_WEIGHTS);
        let order = if self.packed && is_small { [1, 0, 2] } else { [0, 1, 2] };
        let index = split(task, &order.map(|axis| counts[axis]));
        order.map(|axis| index[axis])
    }

    fn write(&self, scope: &Scope<'_>, blocking: Blocking) -> Summary {
        let (b, kernel, Blocking { shape, width, streams, .. }) =
            (scope.builder(), scope.kernel, blocking);
        // The pairwise int8 multiply needs one more register, and 16 have none to spare beside a
        // whole register tile.
        let is_cramped = blocking.word == Word::Pairs && kernel.target.cpu().registers <= 16;
        // With few rows, the whole block goes to the tiles at once.
        let unit =
            if streams { blocking.height } else { i64::from(shape.rows) - i64::from(is_cramped) };
        let units = if streams { Dim::ONE } else { self.rows.ceil_div(unit) };
        let block_units = blocking.height / unit;
        let (batches, strips) = (self.batch.iter().product::<Dim>(), self.cols.ceil_div(width));
        let blocks = if streams {
            Dim::ONE
        } else {
            block_count(&units, block_units, &(&batches * &strips))
        };
        // Integers are exact in any order.
        let terms = if blocking.word.sum().is_float() { &self.depth } else { &Dim::ZERO };
        let totals = Totals::new(scope, terms, block_units * unit * width);
        let is_int16 = kernel.graph.dtype(kernel.graph[kernel.group.head()].args[1]) == DType::I16;
        let rounding =
            is_int16.then(|| Rounding::new(scope, self, [unit, block_units * unit, width]));
        let Passes { count: passes, step, per_block } = rounding
            .as_ref()
            .map_or_else(|| self.passes(scope, blocking, &totals), Rounding::passes);

        let sums = kernel.scratch(
            blocking.word.sum(),
            if passes == 1 || is_int16 { unit } else { block_units * unit } * width,
        );
        let (left, right) = (
            if is_int16 {
                Left::new(scope, self, Word::F32, unit)
            } else {
                Left::new(scope, self, blocking.word, block_units * unit)
            },
            Right::new(scope, self, blocking, &step),
        );
        let repair = (blocking.word == Word::Pairs && self.saturation != Saturation::Never)
            .then(|| SaturationFix::new(scope, self, block_units * unit));
        let centering =
            (blocking.word == Word::Centered).then(|| Centering::new(scope, &step, width));
        let non_zeros = NonZeros::new(scope, self, &left, block_units * unit);
        // Rows that only one register tile reads are gathered just before it, into the L1 cache.
        let is_used_once = strips == 1 && passes == 1 && repair.is_none() && non_zeros.is_none();
        let mut schedule = blocking.describe(&left, &right);
        schedule.extend(non_zeros.as_ref().map(|_| "; zeros skipped where few values are not"));
        let [rows, cols, depth, step] =
            [&self.rows, &self.cols, &self.depth, &step].map(|dim| scope.int(dim));
        let row_of = |number| share(number, scope.int(&units), rows);

        b.tasks(|task| {
            let counts = [&batches, &blocks, &strips].map(|count| kernel.count(count));
            let [matrix, block, number] = self.split_task(task, counts);
            let (scope, batch) = scope.unravel(&self.batch, matrix);
            let [first, end] = [block, block + 1].map(|n| share(n, counts[1], scope.int(&units)));
            let whole = scope.facts.proves(&self.cols.modulo(width).equals(0));
            let count = if whole { b.index(width) } else { (cols - number * width).min(width) };
            let span = [number * width, number * width + count];
            let all_rows = [row_of(first), row_of(end)];
            let shared = match &rounding {
                Some(rounding) => Some(rounding.block(&scope, &left, all_rows)),
                None => (!is_used_once).then(|| left.block(&scope, matrix, all_rows)),
            };
            repair.iter().zip(shared).for_each(|(it, (a, _))| it.search(&scope, a, all_rows));

            let mut dense_passes = scope.int(&passes);
            if let Some((non_zeros, (a, _))) = non_zeros.as_ref().zip(shared) {
                let is_sparse = non_zeros.search(&scope, a, all_rows);
                dense_passes = is_sparse.select(b.index(0), dense_passes);
                b.range(all_rows[0], is_sparse.select(all_rows[1], all_rows[0]), |row| {
                    let own = Operand { buf: sums, offset: b.index(0), stride: b.index(width) };
                    non_zeros.multiply(&scope, (a, row), span, own, &totals);
                    self.finish(&scope, &batch, [row, row + 1], span, (sums, own.offset, width));
                });
            }
            b.range(0, dense_passes, |pass| {
                let top = (pass * step).min(depth);
                let (length, is_last) = ((depth - top).min(step), pass.eq(scope.int(&passes) - 1));
                let strip =
                    Strip { matrix, batch: &batch, rows: [top, top + length], cols: span, is_last };
                let (panels, next) = right.strip(&scope, &strip);
                let block = if totals.is_needed() {
                    quotient(pass, b.index(per_block))
                } else {
                    b.index(0)
                };
                let in_block = pass - block * per_block;
                if let Some(centering) = &centering {
                    centering.add_pass(&scope, self, shape, &strip, panels);
                }
                b.range(first, end, |number| {
                    let (row, end_row) = (row_of(number), row_of(number + 1));
                    let (a, a_step) =
                        shared.unwrap_or_else(|| left.block(&scope, matrix, [row, end_row]));
                    let held =
                        if passes == 1 { b.index(0) } else { (number - first) * (unit * width) };
                    let product = Product {
                        rows: end_row - row,
                        cols: count,
                        depth: length,
                        accumulate: in_block.gt(0) & b.constant(!is_int16),
                        a: Operand { offset: a.offset + top * a_step + row * a.stride, ..a },
                        a_step,
                        b: panels,
                        c: Operand {
                            buf: sums,
                            offset: if is_int16 { b.index(0) } else { held },
                            stride: b.index(width),
                        },
                        ahead: next.map(|ahead| PrefetchPanels {
                            turn: number - first,
                            turns: end - first,
                            ..ahead
                        }),
                    };
                    if streams && width == PANEL {
                        self.multiply_few(&scope, shape, product)
                    } else {
                        product.multiply_tile_row(&scope, shape, &self.cols)
                    }
                    if totals.is_needed() {
                        b.when(is_last | in_block.eq(per_block - 1), || {
                            totals.add(&scope, block, product.c, [product.rows, count])
                        });
                    }
                    if let Some(rounding) = &rounding {
                        let place = [[row, end_row], span];
                        return rounding.add(
                            &scope,
                            (self, &batch),
                            (pass, is_last),
                            place,
                            (product.c, held),
                        );
                    }
                    b.when(is_last, || {
                        if let Some(repair) = &repair {
                            repair.apply(&scope, a, [row, end_row], span, product.c);
                        }
                        let (rows, sums) = ([row, end_row], (sums, held, width));
                        match &centering {
                            Some(it) => it.finish(&scope, self, &batch, [rows, span], product.c),
                            None => self.finish(&scope, &batch, rows, span, sums),
                        }
                    });
                });
            });
        });
        if self.batch.is_empty() && !streams {
            let maps = vec![
                RangeMap::merge(&strips),
                RangeMap::shares(&blocks, &units),
                RangeMap::shares(&units, &self.rows),
            ];
            kernel.sweep.set(Some(Sweep { axes: self.row_axes.len(), maps }));
        }
        // A weight costs about as much to fetch as to use on 16 rows, and a tile does four
        // multiplies in the time of one plain operation.
        let work = (&batches * (&self.rows + 16) * &self.cols * (&self.depth + 4)).floor_div(4);
        Summary { schedule, tasks: batches * blocks * strips, work }
    }

    /// Multiplies few rows. The fewest have too few independent accumulators in a narrow register
    /// tile, so they take one that spans the strip.
    fn multiply_few<'k>(&self, scope: &Scope<'k>, shape: TileShape, product: Product<'k>) {
        let usual = || product.multiply(scope, shape, &self.cols);
        let tiles = scope.kernel.target.cpu().tiles;
        match tiles.iter().copied().find(|tile| i64::from(tile.cols) == PANEL) {
            Some(wide) if wide == shape => product.multiply_tile_row(scope, wide, &self.cols),
            Some(wide) if wide.rows < shape.rows => {
                let fits = product.rows.le(i64::from(wide.rows));
                scope.builder().branch(
                    fits,
                    || product.multiply_tile_row(scope, wide, &self.cols),
                    usual,
                );
            }
            _ => usual(),
        }
    }

    /// Runs the epilogue on these rows and columns, whose accumulators start at offset `held` in
    /// `sums`.
    fn finish<'k>(
        &self,
        scope: &Scope<'k>,
        batch: &[Dim],
        rows: [Val<'k>; 2],
        cols: [Val<'k>; 2],
        (sums, held, width): (Buf, Val<'k>, i64),
    ) {
        self.finish_with(scope, batch, [rows, cols], &|scope, row, _| {
            let at = held + (row - rows[0]) * width - cols[0] + scope.first();
            scope.builder().load(sums, at, scope.lanes(), scope.mask)
        });
    }

    /// Runs the epilogue on these rows and columns. `sum` gives a row's vector at a column.
    fn finish_with<'k>(
        &self,
        scope: &Scope<'k>,
        batch: &[Dim],
        [rows, cols]: [[Val<'k>; 2]; 2],
        sum: &dyn Fn(&Scope<'k>, Val<'k>, &Dim) -> Val<'k>,
    ) {
        scope.builder().range(rows[0], rows[1], |row| {
            let (scope, flat) = scope.at(&self.rows, row);
            let leading = [batch, &unflatten(&flat, &self.row_axes)].concat();
            scope.vectors(&self.cols, cols, |scope, col| {
                let sum = sum(scope, row, &col);
                scope.finish(&[&leading[..], &[col]].concat(), sum);
            });
        });
    }
}
