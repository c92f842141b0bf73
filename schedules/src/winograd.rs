//! The template for Winograd's convolution.
//!
//! A task is a block of squares times a strip of filters. The block's patches are transformed once
//! for all its strips. Then each point of a patch is a small matmul, and the products are transformed
//! into outputs that go straight through the epilogue. Every vector is of channels.

use anyshape_ir::graph::{Op, Winograd};
use anyshape_ir::loops::{Buf, PANEL, Val};
use anyshape_ir::{DType, Dim};

use crate::kernel::{Summary, block_count};
use crate::scope::{Scope, share, split};
use crate::tiles::{self, Ahead, Operand, Product};

/// Squares in a task. More would use each weight more often, and push the patches out of the cache.
pub const TASK_SQUARES: u16 = 30;

/// Scratch that holds a row of channels for each point of each square of a block.
#[derive(Clone, Copy)]
struct Points {
    buf: Buf,
    row: i64,
    /// The distance between points. The extra line keeps a square's points out of one cache set.
    apart: i64,
}

struct Template<'a> {
    op: &'a Winograd,
    /// Of the input.
    image: Vec<Dim>,
    /// The batch, and the squares down and across an image.
    squares: [Dim; 3],
    patches: Points,
    products: Points,
    /// One square between its two transforms.
    halfway: Buf,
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
    let Op::Winograd(op) = &node.op else { unreachable!("scheduled for Winograd only") };
    let (image, cols, points) =
        (graph.shape(node.args[0]), Dim::from(op.cols), op.side().pow(2) as i64);
    let channels = image[3].as_const().expect("packed weights have fixed sizes");
    let shape = tiles::shape_for(kernel.target.cpu(), &cols);
    let width = i64::from(shape.cols).max(PANEL);
    let most = i64::from(kernel.target.blocks.map_or(TASK_SQUARES, |it| it.rows.clamp(6, 240)));
    let scratch = |row: i64| {
        let apart = most * row + 16;
        Points { buf: kernel.scratch(DType::F32, points * apart), row, apart }
    };
    let (patches, products) = (scratch((channels + 15) / 16 * 16 + 16), scratch(width));
    let template = Template {
        op,
        squares: [
            image[0].clone(),
            op.sizes[0].ceil_div(op.square),
            op.sizes[1].ceil_div(op.square),
        ],
        image,
        patches,
        products,
        halfway: kernel.scratch(DType::F32, points * patches.row.max(width)),
    };
    let total: Dim = template.squares.iter().product();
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
            b.range(first, end, |square| template.transform_patch(scope, square, square - first));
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
                ahead: Some(Ahead {
                    panels: next,
                    row: PANEL,
                    turn: b.index(0),
                    turns: b.index(1),
                }),
            };
            product.multiply(scope, shape, &cols);
        });
        b.range(first, end, |square| template.finish_square(scope, square, square - first, span));
    });
    Summary {
        schedule: format!("squares of {0}x{0}, {shape} tiles in strips of {width}", op.square),
        work: (total + 16) * cols * (points * channels / 4),
        tasks: blocks * strips,
    }
}

impl Template<'_> {
    /// Fills row `held` of the patches with the transformed patch of a square.
    fn transform_patch<'k>(&self, scope: &Scope<'k>, square: Val<'k>, held: Val<'k>) {
        let (b, side, Points { buf, row, apart }) =
            (scope.builder(), self.op.side() as i64, self.patches);
        let (x, matrix) =
            (scope.kernel.graph[scope.kernel.group.head()].args[0], self.op.transforms().input);
        let (scope, at) = scope.unravel(&self.squares, square);
        let [top, left] = [0, 1].map(|axis| &at[axis + 1] * self.op.square - &self.op.before[axis]);
        let lanes = scope.kernel.target.lanes;
        let zero = b.zero(DType::F32);

        b.range(0, side, |col| {
            let (scope, offset) = scope.at(&side.into(), col);
            let source = &left + offset;
            scope.each_vector(&self.image[3], |scope, channel| {
                let element = |down: i64| {
                    let index = [at[0].clone(), &top + down, source.clone(), channel.clone()];
                    let inside = scope.facts.simplify_cond(
                        &(index[1].within(&self.image[1]) & source.within(&self.image[2])),
                    );
                    let arm = |scope: &Scope<'k>, inside| {
                        if inside { scope.value(x, &index) } else { zero }
                    };
                    scope.choose(&inside, DType::F32, arm).splat(lanes)
                };
                for (down, value) in
                    (0..).zip(transform(matrix, &(0..side).map(element).collect::<Vec<_>>()))
                {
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
    }

    /// Transforms row `held` of the products into the outputs of a square, for these filters.
    fn finish_square<'k>(
        &self,
        scope: &Scope<'k>,
        square: Val<'k>,
        held: Val<'k>,
        span: [Val<'k>; 2],
    ) {
        let (b, side, Points { buf, row, apart }) =
            (scope.builder(), self.op.side() as i64, self.products);
        let (size, matrix, cols) =
            (self.op.square as i64, self.op.transforms().output, Dim::from(self.op.cols));
        let (scope, at) = scope.unravel(&self.squares, square);
        let [top, left] = [1, 2].map(|axis| scope.int(&at[axis]) * size);
        let within =
            |start: Val<'k>, axis: usize| (scope.int(&self.op.sizes[axis]) - start).min(size);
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
        b.range(0, within(top, 0), |down| {
            scope.vectors(&cols, span, |scope, _| {
                let element = |col| {
                    b.load(self.halfway, place(down * side + col, scope), scope.lanes(), None)
                };
                for (col, value) in
                    (0..).zip(transform(matrix, &(0..side).map(element).collect::<Vec<_>>()))
                {
                    b.store(self.halfway, place(down * side + col, scope), value, None);
                }
            });
            let (scope, y) = scope.at(&self.op.sizes[0], top + down);
            b.range(0, within(left, 1), |col| {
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
