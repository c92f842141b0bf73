//! Tiles of a matrix in shared memory, and the part of the matrix that one stands for.

use anyshape_ir::loops::{Buf, Val, WIDEST_ACCESS};
use anyshape_ir::{DType, Dim};

use super::mapping::{Cell, Mapping};
use crate::scope::{Scope, quotient};

#[derive(Clone, Copy)]
pub struct Tile<'k> {
    pub buf: Buf,
    pub dtype: DType,
    pub shape: [i64; 2],
    /// The axis along which elements are adjacent.
    pub along: usize,
    /// The distance between neighbours on the other axis.
    pitch: i64,
    start: Val<'k>,
}

/// The part of a matrix from `origin` on.
#[derive(Clone, Copy)]
pub struct Window<'a, 'k> {
    pub origin: Cell<'k>,
    pub extents: [&'a Dim; 2],
}

impl<'k> Tile<'k> {
    /// Room for `stages` tiles. One widest access of padding keeps the starts of eight neighbouring
    /// lines in different banks.
    pub fn new(
        scope: &Scope<'k>,
        dtype: DType,
        shape: [i64; 2],
        along: usize,
        stages: i64,
    ) -> Self {
        Self::padded(scope, dtype, shape, (along, (WIDEST_ACCESS / dtype.size()) as i64), stages)
    }

    pub fn padded(
        scope: &Scope<'k>,
        dtype: DType,
        shape: [i64; 2],
        (along, padding): (usize, i64),
        stages: i64,
    ) -> Self {
        let pitch = shape[along] + padding;
        let buf = scope.kernel.shared(dtype, stages * pitch * shape[1 - along]);
        Self { buf, dtype, shape, along, pitch, start: scope.builder().index(0) }
    }

    pub fn stage(self, number: Val<'k>) -> Self {
        Self { start: number * (self.pitch * self.shape[1 - self.along]), ..self }
    }

    /// Where the element `further` on from `cell` is. The constant is added last, where it becomes
    /// part of the instruction.
    pub fn offset(&self, cell: Cell<'k>, further: [i64; 2]) -> Val<'k> {
        let (along, across) = (self.along, 1 - self.along);
        cell[across] * self.pitch
            + cell[along]
            + self.start
            + (further[across] * self.pitch + further[along])
    }

    pub fn load(&self, cell: Cell<'k>, lanes: u16) -> Val<'k> {
        self.start.builder.load(self.buf, self.offset(cell, [0, 0]), lanes, None)
    }

    pub fn store(&self, cell: Cell<'k>, value: Val<'k>) {
        self.start.builder.store(self.buf, self.offset(cell, [0, 0]), value, None);
    }

    /// Spreads the block over runs of `run` elements along an axis, and gives `body` the first cell
    /// of each. Its code is there once, unless it is `unrolled`.
    pub fn each_run(&self, (axis, run): (usize, i64), unrolled: bool, body: impl Fn(Cell<'k>)) {
        let b = self.start.builder;
        let mapping =
            Mapping::coalesced([self.shape[1 - axis], self.shape[axis] / run], b.threads());
        let visit =
            |[line, n]: Cell<'k>| body(if axis == 1 { [line, n * run] } else { [n * run, line] });
        let (thread, is_everyone) = (b.thread(), mapping.workers() == b.threads());
        b.when(if is_everyone { b.constant(true) } else { thread.lt(mapping.workers()) }, || {
            if unrolled {
                mapping.cells(thread).into_iter().for_each(visit)
            } else {
                mapping.each(thread, visit)
            }
        });
    }

    /// Gives `body` each vector of a row that lies within the matrix: its index, and its first cell.
    pub fn each_vector(
        &self,
        scope: &Scope<'k>,
        window: Window<'_, 'k>,
        body: impl Fn(&Scope<'k>, [Dim; 2], Cell<'k>),
    ) {
        let (b, lanes) = (scope.builder(), scope.kernel.lanes());
        self.each_run((1, lanes), false, |cell| {
            b.when(window.contains(scope, self.shape, cell), || {
                let [row, col] = window.place(cell);
                let (scope, row) = scope.at(window.extents[0], row);
                let (scope, col) =
                    scope.vector(window.extents[1], quotient(col, b.index(lanes)), None);
                body(&scope, [row, col], cell);
            });
        });
    }

    /// Computes the tile, with neighbouring threads along `axis`. Beyond the matrix it is zero.
    pub fn compute(
        &self,
        scope: &Scope<'k>,
        window: Window<'_, 'k>,
        axis: usize,
        element: impl Fn(&Scope<'k>, [Dim; 2]) -> Val<'k>,
    ) {
        let b = scope.builder();
        self.each_run((axis, 1), false, |cell| {
            let value = b.var(b.zero(self.dtype));
            b.when(window.contains(scope, self.shape, cell), || {
                let (scope, index) = window.index(scope, cell);
                b.set(value, element(&scope, index));
            });
            self.store(cell, b.get(value));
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

    /// The index of a cell that lies within the matrix.
    pub fn index(&self, scope: &Scope<'k>, cell: Cell<'k>) -> (Scope<'k>, [Dim; 2]) {
        let [row, col] = self.place(cell);
        let (scope, row) = scope.at(self.extents[0], row);
        let (scope, col) = scope.at(self.extents[1], col);
        (scope, [row, col])
    }
}
