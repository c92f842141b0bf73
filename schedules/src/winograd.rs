//! The CPU template for Winograd convolution.
//!
//! A task is a block of Winograd tiles times a strip of filters. The block's input patches are
//! transformed once for all its strips. Then each point of a patch is a small matmul, and the
//! products are transformed into outputs that go straight through the epilogue. Vectors run along
//! the channels. With a dilation, a tile's outputs and inputs lie that far apart.
//!
//! The rounding error of a Winograd tile follows the largest value in its patch. So a tile is
//! convolved directly if some output reads only far smaller values, or if a result is not finite.

use anyshape_core::dim::flatten;
use anyshape_core::{Cond, DType, Dim};
use anyshape_graph::{Filtering, Op, Physical, Winograd, replaced};
use anyshape_loops::{Buf, Val};
use anyshape_program::{PANEL, RangeMap};
use anyshape_targets::TileShape;

use crate::accesses::Sweep;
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
    channels: i64,
    /// The batch size, and for each axis the runs of interleaved Winograd tiles and the tiles in a run.
    tile_grid: Vec<Dim>,
    /// The axes that have a transform.
    transformed: Vec<usize>,
    patches: Points,
    products: Points,
    /// One Winograd tile between the transforms of its axes, in the shape `reach`.
    halfway: Buf,
    /// The inputs that a tile reads along each axis.
    reach: Vec<Dim>,
    /// For each Winograd tile of a block, whether the magnitudes in its patch differ too much.
    is_imprecise: Buf,
    /// One untransformed patch, for the direct convolution.
    plain_patch: Buf,
    shape: TileShape,
}

/// Where a Winograd tile is: its image, and its first output.
struct Place {
    image: Dim,
    first: Vec<Dim>,
}

/// `matrix` times a column of `values`.
fn transform<'k>(matrix: &[Vec<f64>], values: &[Val<'k>]) -> Vec<Val<'k>> {
    let row = |factors: &Vec<f64>| {
        let terms = factors.iter().copied().zip(values.iter().copied());
        let mut terms = Vec::from_iter(terms.filter(|(factor, _)| *factor != 0.0));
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

/// Loops over the indices of `shape`, up to the `extents`.
fn each_index<'k>(
    scope: &Scope<'k>,
    shape: &[Dim],
    extents: &[Val<'k>],
    body: &dyn Fn(&Scope<'k>, &[Dim]),
) {
    let Some((size, inner)) = shape.split_first() else { return body(scope, &[]) };
    let visit = |scope: &Scope<'k>, at: Dim| {
        each_index(scope, inner, &extents[1..], &|scope, rest| {
            body(scope, &[std::slice::from_ref(&at), rest].concat())
        });
    };
    if *size == 1 {
        return visit(scope, Dim::ZERO);
    }
    scope.builder().range(0, extents[0], |position| {
        let (scope, at) = scope.at(size, position);
        visit(&scope, at);
    });
}

/// Loops over all indices of `shape`.
fn each_of<'k>(scope: &Scope<'k>, shape: &[Dim], body: &dyn Fn(&Scope<'k>, &[Dim])) {
    each_index(scope, shape, &Vec::from_iter(shape.iter().map(|size| scope.int(size))), body);
}

/// Prefetches `panels` during one product.
fn ahead(panels: Operand<'_>) -> Option<PrefetchPanels<'_>> {
    let b = panels.offset.builder;
    Some(PrefetchPanels { panels, row: PANEL, turn: b.index(0), turns: b.index(1) })
}

pub fn winograd(scope: &Scope<'_>) -> Summary {
    let (b, kernel, graph) = (scope.builder(), scope.kernel, scope.kernel.graph);
    let node = &graph[kernel.group.head()];
    let Op::Physical(Physical::Winograd(op)) = &node.op else {
        unreachable!("scheduled for Winograd only")
    };
    let (image, cols, points) =
        (graph.shape(node.args[0]), Dim::from(op.cols), op.count(Filtering::side));
    let channels = image[image.len() - 1].as_const().expect("packed weights have fixed sizes");
    let (depth, shape) =
        (channels * op.count(Filtering::segments), tiles::shape_for(kernel.target.cpu(), &cols));
    let width = i64::from(shape.cols).max(PANEL);
    let most = i64::from(kernel.target.blocks.map_or(TILES_PER_TASK, |it| it.rows.clamp(6, 240)));
    let scratch = |row: i64| {
        let apart = most * row + 16;
        Points { buf: kernel.scratch(DType::F32, points * apart), row, apart }
    };
    let (patches, products) = (scratch((depth + 15) / 16 * 16 + 16), scratch(width));
    let runs = op.axes.iter().zip(&op.conv.sizes).zip(&op.conv.dilations).flat_map(
        |((axis, size), &dilation)| {
            [
                size.ceil_div(axis.tile * dilation),
                scope.facts.simplify(&if dilation == 1 { Dim::ONE } else { size.min(dilation) }),
            ]
        },
    );
    let template = Template {
        op,
        tile_grid: image[..1].iter().cloned().chain(runs).collect(),
        transformed: (0..op.axes.len()).filter(|&axis| op.axes[axis].side() > 1).collect(),
        image,
        channels,
        patches,
        products,
        halfway: kernel.scratch(DType::F32, op.count(Filtering::reach) * patches.row.max(width)),
        reach: op.shape(Filtering::reach),
        is_imprecise: kernel.scratch(DType::Bool, most),
        plain_patch: kernel.scratch(DType::F32, op.count(Filtering::reach) * patches.row),
        shape,
    };
    let total: Dim = template.tile_grid.iter().product();
    let (tiles, strips) = (total.ceil_div(i64::from(shape.rows)), cols.ceil_div(width));
    let blocks = total.ceil_div(most).max(block_count(&tiles, most, &strips));
    let weights = kernel.input(node.args[1]).expect("packed weights are stored");
    let matrix = (op.cols as i64 + PANEL - 1) / PANEL * PANEL * depth;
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
        let next_strip = span[1].lt(scope.int(&cols)).select(span[1] * depth, 0);
        b.range(0, points, |point| {
            let of_point = |Points { buf, row, apart }| Operand {
                buf,
                offset: point * apart,
                stride: b.index(row),
            };
            let panels = Operand {
                buf: weights,
                offset: point * matrix + span[0] * depth,
                stride: b.index(depth * PANEL),
            };
            let next = point.lt(points - 1).select(panels.offset + matrix, next_strip);
            let product = Product {
                rows: end - first,
                cols: span[1] - span[0],
                depth: b.index(depth),
                accumulate: b.constant(false),
                a: of_point(patches),
                a_step: b.index(1),
                b: panels,
                c: of_point(products),
                ahead: ahead(Operand { offset: next, ..panels }),
            };
            product.multiply(scope, shape, &cols);
        });
        b.range(first, end, |tile| template.transform_output(scope, tile, tile - first, span));
    });
    let maps = vec![
        RangeMap::merge(&strips),
        RangeMap::shares(&blocks, &total),
        RangeMap::merge(&template.tile_grid[2..].iter().product()),
        RangeMap::chunks(
            &template.tile_grid[1],
            &op.conv.sizes[0],
            (op.axes[0].tile * op.conv.dilations[0]) as i64,
        ),
    ];
    kernel.sweep.set(Some(Sweep { axes: 2, maps }));
    let tile = Vec::from_iter(op.axes.iter().map(|axis| axis.tile.to_string())).join("x");
    Summary {
        schedule: format!("Winograd tiles of {tile}, {shape} register tiles in strips of {width}"),
        work: (total + 16) * cols * (points * depth / 4),
        tasks: blocks * strips,
    }
}

impl Template<'_> {
    /// A scope for Winograd tile number `tile`, and where that is.
    fn locate<'k>(&self, scope: &Scope<'k>, tile: Val<'k>) -> (Scope<'k>, Place) {
        let (scope, at) = scope.unravel(&self.tile_grid, tile);
        let first = |n: usize| {
            &at[2 * n + 1] * (self.op.axes[n].tile * self.op.conv.dilations[n]) + &at[2 * n + 2]
        };
        let first = scope.facts.simplify_all(&Vec::from_iter((0..self.op.axes.len()).map(first)));
        (scope, Place { image: at[0].clone(), first })
    }

    fn each_vector<'k>(&self, scope: &Scope<'k>, body: impl FnMut(&Scope<'k>, Dim)) {
        scope.each_vector(&self.channels.into(), body);
    }

    /// The input at `point` of a tile's reach, or zero outside the image.
    fn padded<'k>(
        &self,
        scope: &Scope<'k>,
        place: &Place,
        point: &[Dim],
        channel: &Dim,
    ) -> Val<'k> {
        let x = scope.kernel.graph[scope.kernel.group.head()].args[0];
        let at = self.op.conv.source(&place.first, point);
        let inside = Cond::all(at.iter().zip(&self.image[1..]).map(|(at, size)| at.within(size)));
        let index = [vec![place.image.clone()], at, vec![channel.clone()]].concat();
        let arm = |scope: &Scope<'k>, inside| {
            if inside { scope.value(x, &index) } else { scope.builder().zero(DType::F32) }
        };
        scope.choose(&scope.facts.simplify_cond(&inside), DType::F32, arm).splat(scope.lanes())
    }

    /// How many of a tile's outputs along each axis lie within the result. With a dilation it may be none.
    fn extents<'k>(&self, scope: &Scope<'k>, place: &Place) -> Vec<Val<'k>> {
        let extent = |n: usize| {
            let left = (&self.op.conv.sizes[n] - &place.first[n]).max(0);
            scope.int(&left.ceil_div(self.op.conv.dilations[n]).min(self.op.axes[n].tile))
        };
        (0..self.op.axes.len()).map(extent).collect()
    }

    /// The offset of `point` in a buffer in the shape `reach`, whose rows are `row` long.
    fn offset<'k>(&self, scope: &Scope<'k>, point: &[Dim], row: i64) -> Val<'k> {
        scope.int(&(flatten(point, &self.reach) * row))
    }

    /// The offset of `point` of the tile in row `held` of `points`.
    fn in_block<'k>(
        &self,
        scope: &Scope<'k>,
        points: Points,
        point: &[Dim],
        held: Val<'k>,
    ) -> Val<'k> {
        scope.int(&(flatten(point, &self.op.shape(Filtering::side)) * points.apart))
            + held * points.row
    }

    /// The input transform: fills row `held` of the patches from one Winograd tile.
    fn transform_input<'k>(&self, scope: &Scope<'k>, tile: Val<'k>, held: Val<'k>) {
        let (b, (scope, place), row) =
            (scope.builder(), self.locate(scope, tile), self.patches.row);
        let (peak, segments) = (MaxAbs::new(&scope), self.op.shape(Filtering::segments));
        let pass = |scope: &Scope<'k>, segment: &[Dim], axis: usize, line: &[Dim], channel: Dim| {
            let point = |n: usize| replaced(line, axis, n.into());
            let read = |n| match axis == self.transformed[0] {
                true => {
                    let parts = point(n).into_iter().zip(segment).zip(&self.op.axes);
                    let point =
                        Vec::from_iter(parts.map(|((at, segment), it)| at + segment * it.taps));
                    let value = self.padded(scope, &place, &point, &channel);
                    peak.add(scope, value);
                    value
                }
                false => b.load(
                    self.halfway,
                    self.offset(scope, &point(n), row) + scope.first(),
                    scope.lanes(),
                    None,
                ),
            };
            let values = Vec::from_iter((0..self.op.axes[axis].side()).map(read));
            for (n, value) in
                transform(&self.op.axes[axis].input(), &values).into_iter().enumerate()
            {
                let (buf, at) = match self.transformed.last() == Some(&axis) {
                    true => {
                        let before = scope.int(&(flatten(segment, &segments) * self.channels));
                        (
                            self.patches.buf,
                            self.in_block(scope, self.patches, &point(n), held) + before,
                        )
                    }
                    false => (self.halfway, self.offset(scope, &point(n), row)),
                };
                b.store(buf, at + scope.first(), value, None);
            }
        };
        each_of(&scope, &segments, &|scope, segment| {
            for &axis in &self.transformed {
                each_of(
                    scope,
                    &replaced(&self.op.shape(Filtering::side), axis, Dim::ONE),
                    &|scope, line| {
                        self.each_vector(scope, |scope, channel| {
                            pass(scope, segment, axis, line, channel)
                        });
                    },
                );
            }
        });
        b.store(self.is_imprecise, held, self.loses_precision(&scope, &place, peak.bits()), None);
    }

    /// Whether an output of a tile may read only values far below `peak`, the bits of a float. It checks
    /// a few pixels, of which each window holds one.
    fn loses_precision<'k>(&self, scope: &Scope<'k>, place: &Place, peak: Val<'k>) -> Val<'k> {
        let (b, extents) = (scope.builder(), self.extents(scope, place));
        let (least, is_faint) = (peak - (SPREAD_BITS << 23), b.var(b.constant(false)));
        each_of(scope, &self.op.shape(|it| it.tile.div_ceil(it.kernel)), &|scope, probe| {
            let (mut scope, mut point) = (scope.clone(), Vec::new());
            for ((axis, probe), &extent) in self.op.axes.iter().zip(probe).zip(&extents) {
                let (middle, at) = (axis.kernel as i64 / 2, scope.int(&(probe * axis.kernel)));
                let output = (at + (axis.kernel as i64 - 1 - middle)).min(extent - 1).max(0);
                let index;
                (scope, index) = scope.at(&axis.tile.into(), output);
                point.push(index + middle);
            }
            let own = MaxAbs::new(&scope);
            self.each_vector(&scope, |scope, channel| {
                own.add(scope, self.padded(scope, place, &point, &channel))
            });
            b.set(is_faint, b.get(is_faint) | !own.reaches(least));
        });
        b.get(is_faint)
    }

    /// Convolves a tile tap by tap for these filters, and leaves its outputs where the output transform
    /// does.
    fn convolve_directly<'k>(&self, scope: &Scope<'k>, place: &Place, span: [Val<'k>; 2]) {
        let (b, row) = (scope.builder(), self.patches.row);
        each_of(scope, &self.reach, &|scope, point| {
            self.each_vector(scope, |scope, channel| {
                let value = self.padded(scope, place, point, &channel);
                b.store(
                    self.plain_patch,
                    self.offset(scope, point, row) + scope.first(),
                    value,
                    None,
                );
            });
        });
        let filters = scope.kernel.graph[scope.kernel.group.head()].args[2];
        let buf = scope.kernel.input(filters).expect("packed weights are stored");
        let (cols, channels) = (Dim::from(self.op.cols), b.index(self.channels));
        let matrix = scope.int(&cols.ceil_div(PANEL)) * PANEL * channels;
        let extents = self.extents(scope, place).into_iter().zip(&self.reach);
        let last = extents
            .fold(b.index(0), |last, (extent, size)| last * scope.int(size) + (extent - 1).max(0));
        b.range(0, self.op.count(|it| it.kernel), |number| {
            let (scope, tap) = scope.unravel(&self.op.shape(|it| it.kernel), number);
            let panels = Operand {
                buf,
                offset: number * matrix + span[0] * channels,
                stride: channels * PANEL,
            };
            // The pixels between one row of outputs and the next are convolved too, and ignored.
            let product = Product {
                rows: last + 1,
                cols: span[1] - span[0],
                depth: channels,
                accumulate: number.gt(0),
                a: Operand {
                    buf: self.plain_patch,
                    offset: self.offset(&scope, &tap, row),
                    stride: b.index(row),
                },
                a_step: b.index(1),
                b: panels,
                c: Operand {
                    buf: self.halfway,
                    offset: b.index(0),
                    stride: b.index(self.products.row),
                },
                ahead: ahead(Operand { offset: panels.offset + matrix, ..panels }),
            };
            product.multiply(&scope, self.shape, &cols);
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
        let (b, (scope, place), cols) =
            (scope.builder(), self.locate(scope, tile), Dim::from(self.op.cols));
        let halfway = |scope: &Scope<'k>, point: &[Dim]| {
            self.offset(scope, point, self.products.row) + scope.first() - span[0]
        };
        // `poison` stays zero while every output is finite.
        let poison = b.var(b.zero(DType::F32).splat(scope.kernel.target.lanes));
        let pass = |scope: &Scope<'k>, axis: usize, line: &[Dim]| {
            let point = |n: usize| replaced(line, axis, n.into());
            let read = |n| match axis == self.transformed[0] {
                true => {
                    let at = self.in_block(scope, self.products, &point(n), held) + scope.first()
                        - span[0];
                    b.load(self.products.buf, at, scope.lanes(), scope.mask)
                }
                false => b.load(self.halfway, halfway(scope, &point(n)), scope.lanes(), None),
            };
            let values = Vec::from_iter((0..self.op.axes[axis].side()).map(read));
            let outputs = transform(&self.op.axes[axis].output(), &values);
            for (n, &value) in outputs.iter().enumerate() {
                b.store(self.halfway, halfway(scope, &point(n)), value, None);
            }
            if self.transformed.last() == Some(&axis) {
                let sum = outputs[1..].iter().fold(outputs[0], |sum, &value| sum + value);
                b.set(poison, sum.fma(0.0, b.get(poison)));
            }
        };
        let mut lines = self.op.shape(Filtering::side);
        for &axis in &self.transformed {
            each_of(&scope, &replaced(&lines, axis, Dim::ONE), &|scope, line| {
                scope.vectors(&cols, span, |scope, _| pass(scope, axis, line));
            });
            lines[axis] = self.op.axes[axis].tile.into();
        }
        let needs_direct = b.get(poison).is_nan().any() | b.load(self.is_imprecise, held, 1, None);
        b.when(needs_direct, || self.convolve_directly(&scope, &place, span));
        each_index(&scope, &lines, &self.extents(&scope, &place), &|scope, point| {
            let (mut scope, mut index) = (scope.clone(), vec![place.image.clone()]);
            let mut is_inside = b.constant(true);
            for (n, at) in point.iter().enumerate() {
                let (output, size) =
                    (&place.first[n] + at * self.op.conv.dilations[n], &self.op.conv.sizes[n]);
                // A tile of one output is not looped over, and with a dilation it may lie beyond the end.
                if lines[n] == 1 {
                    is_inside =
                        is_inside & scope.flag(&scope.facts.simplify_cond(&output.lt(size)));
                }
                let bound;
                (scope, bound) = scope.at(size, scope.int(&output));
                index.push(bound);
            }
            b.when(is_inside, || {
                scope.vectors(&cols, span, |scope, filter| {
                    let value = b.load(self.halfway, halfway(scope, point), scope.lanes(), None);
                    scope.finish(&[&index[..], &[filter]].concat(), value);
                });
            });
        });
    }
}
