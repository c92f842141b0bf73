//! Tiles of a matrix in shared memory, and the part of the matrix that one stands for.

use anyshape_core::{DType, Dim};
use anyshape_loops::{Buf, Swizzled, Val};
use anyshape_program::WIDEST_ACCESS;

use super::mapping::{Cell, common_power, repeat, spatial};
use super::round_up;
use crate::scope::{Scope, quotient};

/// The vectors that a thread takes through an epilogue together, so that their loads overlap.
const VECTORS_AT_ONCE: i64 = 4;

/// How a tile avoids bank conflicts between adjacent lines.
#[derive(Clone, Copy, PartialEq)]
pub enum Layout {
    /// This many bytes of padding follow each line.
    Padded(usize),
    /// See [`Swizzled`].
    Swizzled,
}

#[derive(Clone, Copy)]
pub struct Tile<'k> {
    pub buf: Buf,
    pub dtype: DType,
    pub shape: [i64; 2],
    /// The axis along which elements are adjacent.
    pub along: usize,
    layout: Layout,
    /// The elements in a line, with those that are not used.
    pitch: i64,
    start: Val<'k>,
}

/// A cell plus a constant offset, which becomes an instruction's immediate.
#[derive(Clone, Copy)]
pub struct Spot<'k>(pub Cell<'k>, pub [i64; 2]);

/// How the threads of a block share a tile.
#[derive(Clone, Copy)]
pub struct Sharing {
    /// A thread takes runs of this shape.
    pub run: [i64; 2],
    /// The axis along which neighbouring threads lie.
    pub axis: usize,
    /// The most threads that lie along that axis, a power of two.
    pub beside: i64,
    /// The most runs that a thread takes at once.
    pub batch: i64,
}

/// The part of a matrix from `origin` on.
#[derive(Clone, Copy)]
pub struct Window<'a, 'k> {
    pub origin: Cell<'k>,
    pub extents: [&'a Dim; 2],
}

/// `along` on this axis, and `across` on the other.
pub fn on_axis<T>(axis: usize, along: T, across: T) -> [T; 2] {
    if axis == 0 { [along, across] } else { [across, along] }
}

impl<'k> Spot<'k> {
    pub fn cell(self) -> Cell<'k> {
        [0, 1].map(|axis| self.0[axis] + self.1[axis])
    }

    pub fn moved(self, by: [i64; 2]) -> Self {
        Self(self.0, [0, 1].map(|axis| self.1[axis] + by[axis]))
    }
}

impl<'k> Tile<'k> {
    /// Room for `stages` tiles.
    pub fn new(
        scope: &Scope<'k>,
        dtype: DType,
        shape: [i64; 2],
        (along, layout): (usize, Layout),
        stages: i64,
    ) -> Self {
        let (pitch, alignment) = match layout {
            Layout::Padded(bytes) => (shape[along] + (bytes / dtype.size()) as i64, WIDEST_ACCESS),
            Layout::Swizzled => (
                round_up(shape[along], (Swizzled::LINE / dtype.size()) as i64),
                Swizzled::ALIGNMENT,
            ),
        };
        let buf = scope.kernel.shared_aligned(dtype, stages * pitch * shape[1 - along], alignment);
        Self { buf, dtype, shape, along, layout, pitch, start: scope.builder().index(0) }
    }

    pub fn stage(self, number: Val<'k>) -> Self {
        Self { start: number * (self.pitch * self.shape[1 - self.along]), ..self }
    }

    pub fn offset(&self, Spot(cell, further): Spot<'k>) -> Val<'k> {
        let (along, across) = (self.along, 1 - self.along);
        if self.layout != Layout::Swizzled {
            return cell[across] * self.pitch
                + cell[along]
                + self.start
                + (further[across] * self.pitch + further[along]);
        }
        let [line, chunk] =
            [Swizzled::LINE, WIDEST_ACCESS].map(|bytes| (bytes / self.dtype.size()) as i64);
        let (row, col) = (cell[across] + further[across] % 8, cell[along] + further[along] % line);
        let in_panels = (col & -line) * self.shape[across]
            + row * line
            + ((col & (line - 1)) ^ ((row & 7) * chunk));
        in_panels
            + self.start
            + (further[along] / line * self.shape[across] + further[across] / 8 * 8) * line
    }

    /// The factor of a `wgmma` from `corner` on, whose sums run along the axis `inner`.
    pub fn swizzled(&self, corner: Spot<'k>, inner: usize) -> Swizzled {
        let lines = self.shape[1 - self.along] as u16;
        Swizzled {
            buf: self.buf,
            offset: self.offset(corner).id,
            lines,
            transposed: self.along != inner,
        }
    }

    pub fn load(&self, spot: Spot<'k>, lanes: u16) -> Val<'k> {
        self.start.builder.load(self.buf, self.offset(spot), lanes, None)
    }

    pub fn store(&self, spot: Spot<'k>, value: Val<'k>) {
        self.start.builder.store(self.buf, self.offset(spot), value, None);
    }

    /// Gives `body` the start of each of a `thread`'s runs, a batch at a time.
    pub fn each_batch(
        &self,
        thread: Val<'k>,
        Sharing { run, axis, beside, batch }: Sharing,
        body: impl FnOnce(Vec<Spot<'k>>),
    ) {
        let (b, runs) = (thread.builder, [0, 1].map(|n| self.shape[n] / run[n]));
        let beside = common_power(runs[axis], beside.min(b.threads()));
        let threads = on_axis(axis, beside, common_power(runs[1 - axis], b.threads() / beside));
        let own = [0, 1].map(|n| runs[n] / threads[n]);
        let divisor = |number: i64, most: i64| (1..=most).rfind(|n| number % n == 0).unwrap_or(1);
        let apart = divisor(own[1 - axis], batch);
        let batch = on_axis(axis, divisor(own[axis], batch / apart), apart);
        let turns = [0, 1].map(|n| own[n] / batch[n]);
        let grid = spatial(on_axis(axis, 1, threads[1 - axis])) * spatial(on_axis(axis, beside, 1));
        let (mut first, mapping) = (grid.first(thread), repeat(batch) * grid);
        // Eight threads move 128 bytes together. Short lines are taken this far apart, to reach every bank.
        if axis == self.along && matches!(beside, 2 | 4) && threads[1 - axis] >= 8 {
            let (line, together) = (first[1 - axis], 8 / beside);
            first[1 - axis] = (line & -8)
                + (line & (together - 1)) * beside
                + quotient(line & 7, b.index(together));
        }
        let is_used =
            b.constant(threads[0] * threads[1] == b.threads()) | thread.lt(threads[0] * threads[1]);
        b.when(is_used, || {
            b.range(0, turns[0] * turns[1], |turn| {
                let (outer, size) = (spatial(turns).first(turn), mapping.shape());
                let cell = [0, 1].map(|n| (first[n] + outer[n] * size[n]) * run[n]);
                body(
                    mapping
                        .cells()
                        .into_iter()
                        .map(|at| Spot(cell, [0, 1].map(|n| at[n] * run[n])))
                        .collect(),
                );
            });
        });
    }

    /// Gives `compute` each vector of a row and its index, and `store` what comes of that. Both are
    /// guarded against vectors beyond the matrix.
    pub fn each_vector<T>(
        &self,
        scope: &Scope<'k>,
        window: Window<'_, 'k>,
        compute: impl Fn(&Scope<'k>, [Dim; 2], Val<'k>) -> T,
        store: impl Fn(&Scope<'k>, T),
    ) {
        let (b, lanes) = (scope.builder(), scope.kernel.lanes());
        self.each_batch(
            b.thread(),
            Sharing { run: [1, lanes], axis: 1, beside: b.threads(), batch: VECTORS_AT_ONCE },
            |spots| {
                let one = |spot: Spot<'k>| {
                    let [row, col] = window.place(spot.cell());
                    let (scope, row) = scope
                        .guarded(window.contains(scope, self.shape, spot.cell()))
                        .at(window.extents[0], row);
                    let (scope, col) =
                        scope.vector(window.extents[1], quotient(col, b.index(lanes)), None);
                    let result = compute(&scope, [row, col], self.load(spot, scope.lanes()));
                    (scope, result)
                };
                let results: Vec<_> = spots.into_iter().map(one).collect();
                results.into_iter().for_each(|(scope, result)| store(&scope, result));
            },
        );
    }

    /// Computes the tile, whose extents are whole runs. Beyond the matrix it is zero.
    pub fn compute(
        &self,
        scope: &Scope<'k>,
        window: Window<'_, 'k>,
        (thread, sharing): (Val<'k>, Sharing),
        element: impl Fn(&Scope<'k>, [Dim; 2]) -> Val<'k>,
    ) {
        self.each_batch(thread, sharing, |spots| {
            let mut values = Vec::new();
            for spot in spots {
                let is_inside = window.contains(scope, self.shape, spot.cell());
                let (scope, [row, col]) =
                    window.index(&scope.guarded(is_inside), spot.cell(), sharing.run);
                for by in repeat(sharing.run).cells() {
                    let value = element(&scope, [&row + by[0], &col + by[1]]);
                    values.push((spot.moved(by), is_inside.select(value, 0)));
                }
            }
            values.into_iter().for_each(|(spot, value)| self.store(spot, value));
        });
    }
}

impl<'k> Window<'_, 'k> {
    pub fn place(&self, cell: Cell<'k>) -> Cell<'k> {
        [0, 1].map(|axis| self.origin[axis] + cell[axis])
    }

    /// Whether a cell of a tile of this shape lies within the matrix. An axis that is a whole number
    /// of tiles needs no test.
    pub fn contains(&self, scope: &Scope<'k>, shape: [i64; 2], cell: Cell<'k>) -> Val<'k> {
        let is_whole = |axis: usize| {
            self.extents[axis].as_const().is_some_and(|n| n > 0 && n % shape[axis] == 0)
        };
        (0..2).filter(|&axis| !is_whole(axis)).fold(scope.builder().constant(true), |all, axis| {
            all & self.place(cell)[axis].lt(scope.int(self.extents[axis]))
        })
    }

    /// The index of a cell within the matrix, at which a run of this shape starts.
    pub fn index(&self, scope: &Scope<'k>, cell: Cell<'k>, run: [i64; 2]) -> (Scope<'k>, [Dim; 2]) {
        let number = |scope: &Scope<'k>, axis: usize| {
            let place = quotient(self.place(cell)[axis], scope.builder().index(run[axis]));
            scope.at(&self.extents[axis].floor_div(run[axis]), place)
        };
        let (scope, row) = number(scope, 0);
        let (scope, col) = number(&scope, 1);
        (scope, [row * run[0], col * run[1]])
    }
}
