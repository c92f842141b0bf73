//! The CPU template for Winograd convolution with 3x3 filters.
//!
//! A task is a block of Winograd tiles times a strip of filters. The block's input patches are
//! transformed once for all its strips. Then each point of a patch is a small matmul, and the
//! products are transformed into outputs that go straight through the epilogue. Vectors run along
//! the channels.
//!
//! The rounding error of a Winograd tile follows the largest value in its patch. So a tile is
//! convolved directly if some output reads only far smaller values, or if a result is not finite.

use anyshape_core::{DType, Dim};
use anyshape_graph::{Op, Physical, Winograd};
use anyshape_loops::{Buf, Val};
use anyshape_program::PANEL;
use anyshape_targets::TileShape;

use crate::kernel::{Summary, block_count};
use crate::max_abs::MaxAbs;
use crate::scope::{Scope, share, split};
use crate::tiles::{self, Operand, PrefetchPanels, Product};

/// Winograd tiles in a task. More would reuse each weight more often, but push the patches out of
/// the cache.
pub const TILES_PER_TASK: u16 = 30;

/// How many times larger than what an output reads a value in its patch may be, as a power of two.
/// The error that it then causes is about 3e-5 of that output's size.
const SPREAD_BITS: i64 = 6;

/// Scratch that holds a row of channels for each point of each Winograd tile of a block.
#[derive(Clone, Copy)]
struct Points {
    buf: Buf,
    row: i64,
    /// The stride between points. The extra cache line keeps a tile's points out of one cache set.
    apart: i64,
}

struct Template<'a> {
    op: &'a Winograd,
    /// The shape of the input.
    image: Vec<Dim>,
    /// The batch size, and the number of Winograd tiles down and across an image.
    tile_grid: [Dim; 3],
    patches: Points,
    products: Points,
    /// One Winograd tile between its row and column transforms.
    halfway: Buf,
    /// For each Winograd tile of a block, whether the magnitudes in its patch differ too much.
    is_imprecise: Buf,
    /// One untransformed patch, for the direct convolution.
    plain_patch: Buf,
    shape: TileShape,
}

/// `matrix` times a column of `values`.
fn transform<'k>(matrix: &[&[f64]], values: &[Val<'k>]) -> Vec<Val<'k>> {
    let row = |factors: &&[f64]| {
        let mut terms: Vec<(f64, Val<'k>)> = factors
            .iter()
            .copied()
            .zip(values.iter().copied())
            .filter(|(factor, _)| *factor != 0.0)
            .collect();
        terms.sort_by_key(|(factor, _)| *factor != 1.0);
        let first = if terms[0].0 == 1.0 { terms[0].1 } else { terms[0].1 * terms[0].0 };
        terms[1..].iter().fold(first, |sum, &(factor, value)| match factor {
            1.0 => sum + value,
            -1.0 => sum - value,
            _ => value.fma(factor, sum),
        })
    };
    matrix.iter().map(row).collect()
}

pub fn winograd(scope: &Scope<'_>) -> Summary {
    let (b, kernel, graph) = (scope.builder(), scope.kernel, scope.kernel.graph);
    let node = &graph[kernel.group.head()];
    let Op::Physical(Physical::Winograd(op)) = &node.op else {
        unreachable!("scheduled for Winograd only")
    };
    let (image, cols, points) =
        (graph.shape(node.args[0]), Dim::from(op.cols), op.side().pow(2) as i64);
    let channels = image[3].as_const().expect("packed weights have fixed sizes");
    let shape = tiles::shape_for(kernel.target.cpu(), &cols);
    let width = i64::from(shape.cols).max(PANEL);
    let most = i64::from(kernel.target.blocks.map_or(TILES_PER_TASK, |it| it.rows.clamp(6, 240)));
    let scratch = |row: i64| {
        let apart = most * row + 16;
        Points { buf: kernel.scratch(DType::F32, points * apart), row, apart }
    };
    let (patches, products) = (scratch((channels + 15) / 16 * 16 + 16), scratch(width));
    let template = Template {
        op,
        tile_grid: [
            image[0].clone(),
            op.sizes[0].ceil_div(op.square),
            op.sizes[1].ceil_div(op.square),
        ],
        image,
        patches,
        products,
        halfway: kernel.scratch(DType::F32, points * patches.row.max(width)),
        is_imprecise: kernel.scratch(DType::Bool, most),
        plain_patch: kernel.scratch(DType::F32, points * patches.row),
        shape,
    };
    let total: Dim = template.tile_grid.iter().product();
    let (tiles, strips) = (total.ceil_div(i64::from(shape.rows)), cols.ceil_div(width));
    let blocks = total.ceil_div(most).max(block_count(&tiles, most, &strips));
    let weights = kernel.input(node.args[1]).expect("packed weights are stored");
    let matrix = (op.cols as i64 + PANEL - 1) / PANEL * PANEL * channels;

    let transformed = b.var(b.index(-1));
    b.tasks(|task| {
        let [block, strip] = split(task, &[kernel.size(&blocks), scope.int(&strips)])[..] else {
            return;
        };
        let [first, end] =
            [block, block + 1].map(|n| share(n, kernel.size(&blocks), scope.int(&total)));
        b.when(b.get(transformed).ne(block), || {
            b.range(first, end, |tile| template.transform_input(scope, tile, tile - first));
            b.set(transformed, block);
        });
        let span = [strip * width, (strip * width + width).min(scope.int(&cols))];
        let next_strip = span[1].lt(scope.int(&cols)).select(span[1] * channels, 0);
        b.range(0, points, |point| {
            let of_point = |Points { buf, row, apart }| Operand {
                buf,
                offset: point * apart,
                stride: b.index(row),
            };
            let panels = Operand {
                buf: weights,
                offset: point * matrix + span[0] * channels,
                stride: b.index(channels * PANEL),
            };
            let next = Operand {
                offset: point.lt(points - 1).select(panels.offset + matrix, next_strip),
                ..panels
            };
            let product = Product {
                rows: end - first,
                cols: span[1] - span[0],
                depth: b.index(channels),
                accumulate: b.constant(false),
                a: of_point(patches),
                a_step: b.index(1),
                b: panels,
                c: of_point(products),
                ahead: Some(PrefetchPanels {
                    panels: next,
                    row: PANEL,
                    turn: b.index(0),
                    turns: b.index(1),
                }),
            };
            product.multiply(scope, shape, &cols);
        });
        b.range(first, end, |tile| template.transform_output(scope, tile, tile - first, span));
    });
    Summary {
        schedule: format!(
            "{0}x{0} Winograd tiles, {shape} register tiles in strips of {width}",
            op.square
        ),
        work: (total + 16) * cols * (points * channels / 4),
        tasks: blocks * strips,
    }
}

impl Template<'_> {
    /// An element of the image, or zero outside it.
    fn padded<'k>(&self, scope: &Scope<'k>, index: [Dim; 4]) -> Val<'k> {
        let x = scope.kernel.graph[scope.kernel.group.head()].args[0];
        let inside = index[1].within(&self.image[1]) & index[2].within(&self.image[2]);
        let arm = |scope: &Scope<'k>, inside| {
            if inside { scope.value(x, &index) } else { scope.builder().zero(DType::F32) }
        };
        scope.choose(&scope.facts.simplify_cond(&inside), DType::F32, arm).splat(scope.lanes())
    }

    /// How many rows (axis 0) or columns (axis 1) of the Winograd tile `at` lie within the output.
    fn extent<'k>(&self, scope: &Scope<'k>, at: &[Dim], axis: usize) -> Val<'k> {
        let size = self.op.square as i64;
        (scope.int(&self.op.sizes[axis]) - scope.int(&at[axis + 1]) * size).min(size)
    }

    /// The input transform: fills row `held` of the patches from one Winograd tile.
    fn transform_input<'k>(&self, scope: &Scope<'k>, tile: Val<'k>, held: Val<'k>) {
        let (b, side, Points { buf, row, apart }) =
            (scope.builder(), self.op.side() as i64, self.patches);
        let matrix = self.op.transforms().input;
        let (scope, at) = scope.unravel(&self.tile_grid, tile);
        let [top, left] = [0, 1].map(|axis| &at[axis + 1] * self.op.square - &self.op.before[axis]);
        let lanes = scope.kernel.target.lanes;
        let peak = MaxAbs::new(&scope);

        b.range(0, side, |col| {
            let (scope, offset) = scope.at(&side.into(), col);
            let source = &left + offset;
            scope.each_vector(&self.image[3], |scope, channel| {
                let element = |down: i64| {
                    self.padded(
                        scope,
                        [at[0].clone(), &top + down, source.clone(), channel.clone()],
                    )
                };
                let column: Vec<_> = (0..side).map(element).collect();
                column.iter().for_each(|&value| peak.add(scope, value));
                for (down, value) in (0..).zip(transform(matrix, &column)) {
                    b.store(self.halfway, (col + down * side) * row + scope.first(), value, None);
                }
            });
        });
        b.range(0, side, |down| {
            scope.each_vector(&self.image[3], |scope, _| {
                let element = |col| {
                    b.load(self.halfway, (down * side + col) * row + scope.first(), lanes, None)
                };
                for (col, value) in
                    (0..).zip(transform(matrix, &(0..side).map(element).collect::<Vec<_>>()))
                {
                    b.store(
                        buf,
                        (down * side + col) * apart + held * row + scope.first(),
                        value,
                        None,
                    );
                }
            });
        });
        b.store(self.is_imprecise, held, self.loses_precision(&scope, &at, peak.bits()), None);
    }

    /// Whether an output of the Winograd tile `at` may read only values far below `peak`, the bits
    /// of a float. Each window holds one of the four middle pixels, so only those are checked.
    fn loses_precision<'k>(&self, scope: &Scope<'k>, at: &[Dim], peak: Val<'k>) -> Val<'k> {
        let (b, size) = (scope.builder(), self.op.square as i64);
        let (least, is_faint) = (peak - (SPREAD_BITS << 23), b.var(b.constant(false)));
        b.range(0, 4, |corner| {
            let output = |axis: usize, side: Val<'k>| {
                let within = (side + (size / 2 - 1)).min(self.extent(scope, at, axis) - 1);
                scope.int(&at[axis + 1]) * size + within
            };
            let (scope, y) = scope.at(&self.op.sizes[0], output(0, corner >> 1));
            let (scope, x) = scope.at(&self.op.sizes[1], output(1, corner & 1));
            let (row, col) = (y + 1 - &self.op.before[0], x + 1 - &self.op.before[1]);
            let own = MaxAbs::new(&scope);
            scope.each_vector(&self.image[3], |scope, channel| {
                own.add(
                    scope,
                    self.padded(scope, [at[0].clone(), row.clone(), col.clone(), channel]),
                );
            });
            b.set(is_faint, b.get(is_faint) | !own.reaches(least));
        });
        b.get(is_faint)
    }

    /// Convolves the Winograd tile `at` tap by tap for these filters, and leaves its outputs where
    /// the output transform does.
    fn convolve_directly<'k>(&self, scope: &Scope<'k>, at: &[Dim], span: [Val<'k>; 2]) {
        let (b, side, row) = (scope.builder(), self.op.side() as i64, self.patches.row);
        b.range(0, side * side, |point| {
            let (scope, within) = scope.unravel(&[side.into(), side.into()], point);
            let [y, x] = [0, 1]
                .map(|axis| &at[axis + 1] * self.op.square - &self.op.before[axis] + &within[axis]);
            scope.each_vector(&self.image[3], |scope, channel| {
                let value = self.padded(scope, [at[0].clone(), y.clone(), x.clone(), channel]);
                b.store(self.plain_patch, point * row + scope.first(), value, None);
            });
        });
        let filters = scope.kernel.graph[scope.kernel.group.head()].args[2];
        let buf = scope.kernel.input(filters).expect("packed weights are stored");
        let (cols, channels) = (Dim::from(self.op.cols), scope.int(&self.image[3]));
        let matrix = scope.int(&cols.ceil_div(PANEL)) * PANEL * channels;
        b.range(0, 9, |tap| {
            let [down, across] = split(tap, &[b.index(3), b.index(3)])[..] else { return };
            let panels = Operand {
                buf,
                offset: tap * matrix + span[0] * channels,
                stride: channels * PANEL,
            };
            let next = Operand { offset: panels.offset + matrix, ..panels };
            // The pixels between one row of outputs and the next are convolved too, and ignored.
            let product = Product {
                rows: (self.extent(scope, at, 0) - 1) * side + self.extent(scope, at, 1),
                cols: span[1] - span[0],
                depth: channels,
                accumulate: tap.gt(0),
                a: Operand {
                    buf: self.plain_patch,
                    offset: (down * side + across) * row,
                    stride: b.index(row),
                },
                a_step: b.index(1),
                b: panels,
                c: Operand {
                    buf: self.halfway,
                    offset: b.index(0),
                    stride: b.index(self.products.row),
                },
                ahead: Some(PrefetchPanels {
                    panels: next,
                    row: PANEL,
                    turn: b.index(0),
                    turns: b.index(1),
                }),
            };
            product.multiply(scope, self.shape, &cols);
        });
    }

    /// The output transform: turns row `held` of the products into one Winograd tile's outputs, for
    /// these filters.
    fn transform_output<'k>(
        &self,
        scope: &Scope<'k>,
        tile: Val<'k>,
        held: Val<'k>,
        span: [Val<'k>; 2],
    ) {
        let (b, side, Points { buf, row, apart }) =
            (scope.builder(), self.op.side() as i64, self.products);
        let (size, matrix, cols) =
            (self.op.square as i64, self.op.transforms().output, Dim::from(self.op.cols));
        let (scope, at) = scope.unravel(&self.tile_grid, tile);
        let [top, left] = [1, 2].map(|axis| scope.int(&at[axis]) * size);
        let [height, width] = [0, 1].map(|axis| self.extent(&scope, &at, axis));
        let place = |point: Val<'k>, scope: &Scope<'k>| point * row + scope.first() - span[0];

        b.range(0, side, |col| {
            scope.vectors(&cols, span, |scope, _| {
                let element = |down| {
                    b.load(
                        buf,
                        (col + down * side) * apart + place(held, scope),
                        scope.lanes(),
                        scope.mask,
                    )
                };
                for (down, value) in
                    (0..).zip(transform(matrix, &(0..side).map(element).collect::<Vec<_>>()))
                {
                    b.store(self.halfway, place(col + down * side, scope), value, None);
                }
            });
        });
        // `poison` stays zero while every output is finite.
        let poison = b.var(b.zero(DType::F32).splat(scope.kernel.target.lanes));
        b.range(0, height, |down| {
            scope.vectors(&cols, span, |scope, _| {
                let element = |col| {
                    b.load(self.halfway, place(down * side + col, scope), scope.lanes(), None)
                };
                let outputs = transform(matrix, &(0..side).map(element).collect::<Vec<_>>());
                for (col, &value) in (0..).zip(&outputs) {
                    b.store(self.halfway, place(down * side + col, scope), value, None);
                }
                let sum = outputs[1..].iter().fold(outputs[0], |sum, &value| sum + value);
                b.set(poison, sum.fma(0.0, b.get(poison)));
            });
        });
        let needs_direct = b.get(poison).is_nan().any() | b.load(self.is_imprecise, held, 1, None);
        b.when(needs_direct, || self.convolve_directly(&scope, &at, span));
        b.range(0, height, |down| {
            let (scope, y) = scope.at(&self.op.sizes[0], top + down);
            b.range(0, width, |col| {
                let (scope, x) = scope.at(&self.op.sizes[1], left + col);
                scope.vectors(&cols, span, |scope, filter| {
                    let value =
                        b.load(self.halfway, place(down * side + col, scope), scope.lanes(), None);
                    scope.finish(&[at[0].clone(), y.clone(), x.clone(), filter], value);
                });
            });
        });
    }
}
