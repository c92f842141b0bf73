//! A block's tile of sums, held in registers, and products of shared tiles added to it.

use anyshape_ir::DType;
use anyshape_ir::loops::{Builder, Factors, Val, Var, WARP};

use super::mapping::{Cell, Mapping, common_power, repeat, spatial};
use super::tile::Tile;
use crate::scope::{Scope, quotient};
use crate::{Processor, Target};

/// What multiplies.
#[derive(Clone, Copy, PartialEq)]
pub enum Unit {
    /// Each thread by itself, in exact `f32`.
    Fma,
    /// The tensor cores.
    Mma(Factors),
}

/// The steps along the inner axis that one vector of `f32` spans.
const FMA_DEPTH: i64 = 4;

impl Unit {
    pub fn for_type(dtype: DType, target: Target) -> Self {
        match (Factors::half(dtype), target.processor) {
            _ if dtype == DType::U8 => Self::Mma(Factors::Bytes),
            (Some(half), _) => Self::Mma(half),
            (None, Processor::Gpu { tf32: true }) => Self::Mma(Factors::Tf32),
            _ => Self::Fma,
        }
    }

    pub fn name(self) -> &'static str {
        if let Self::Mma(factors) = self { factors.name() } else { "f32" }
    }

    /// The type of its left operand. The right one has the same size.
    pub fn dtype(self) -> DType {
        match self {
            Self::Mma(Factors::F16) => DType::F16,
            Self::Mma(Factors::BF16) => DType::BF16,
            Self::Mma(Factors::Bytes) => DType::U8,
            _ => DType::F32,
        }
    }

    /// The type of its sums.
    pub fn sum(self) -> DType {
        if let Self::Mma(factors) = self { factors.sum() } else { DType::F32 }
    }

    /// An element as a tile holds it.
    pub fn stored(self, value: Val<'_>) -> Val<'_> {
        Factors::half(self.dtype()).map_or(value, |half| value.narrow(half))
    }

    /// Room for `stages` tiles of an operand of this type.
    pub fn tile<'k>(
        self,
        scope: &Scope<'k>,
        dtype: DType,
        shape: [i64; 2],
        along: usize,
        stages: i64,
    ) -> Tile<'k> {
        let held = if self.dtype().size() == 2 { DType::U16 } else { dtype.widened() };
        Tile::new(scope, held, shape, along, stages)
    }
}

pub struct Sums<'k> {
    builder: &'k Builder,
    unit: Unit,
    /// From threads to sums.
    mapping: Mapping,
    /// For `Fma`, one for each of a thread's cells. For `Mma`, four in a vector for each 16x8 piece.
    vars: Vec<Var>,
}

impl<'k> Sums<'k> {
    /// Zeros for the product of tiles like these, with the warps in a grid of this shape.
    pub fn new(unit: Unit, [left, right]: [Tile<'k>; 2], warps: [i64; 2], b: &'k Builder) -> Self {
        let share = [left.shape[0] / warps[0], right.shape[1] / warps[1]];
        let (piece, lanes) = match unit {
            // A thread's rows and columns are adjacent where it can load them as vectors. Elsewhere
            // those of its neighbours lie between, which keeps them in different banks.
            Unit::Fma => {
                let run = |is_along: bool, count| if is_along { common_power(count, 4) } else { 1 };
                let runs =
                    [run(left.along == 0, share[0] / 4), run(right.along == 1, share[1] / 8)];
                (spatial([4, 8]) * repeat(runs), 1)
            }
            Unit::Mma(_) => (repeat([2, 1]) * spatial([8, 4]) * repeat([1, 2]), 4),
        };
        let count = share[0] * share[1] / WARP / i64::from(lanes);
        let vars = (0..count).map(|_| b.var(b.zero(unit.sum()).splat(lanes))).collect();
        Self { builder: b, unit, mapping: spatial(warps) * piece.filling(share), vars }
    }

    pub fn add_product(&self, left: Tile<'k>, right: Tile<'k>) {
        match self.unit {
            Unit::Fma => self.by_threads([left, right]),
            Unit::Mma(factors) => self.by_warps(factors, [left, right]),
        }
    }

    fn by_threads(&self, tiles: [Tile<'k>; 2]) {
        let (b, first) = (self.builder, self.mapping.first(self.builder.thread()));
        b.range(0, tiles[0].shape[1] / FMA_DEPTH, |step| {
            // The left operand shares axis 0 with the sums, and the right one axis 1.
            let [rows, cols] = [0, 1].map(|axis| {
                let (tile, offsets) = (tiles[axis], self.mapping.offsets(axis));
                let adjacent = (0..).zip(&offsets).take_while(|(n, offset)| n == *offset).count();
                let run = if tile.along == axis { adjacent as i64 } else { FMA_DEPTH };
                let mut loaded = std::collections::BTreeMap::new();
                let mut element = |offset: i64, k: i64| {
                    let (mut cell, mut further) = ([step * FMA_DEPTH; 2], [k; 2]);
                    (cell[axis], further[axis]) = (first[axis], offset);
                    let lane = further[tile.along] % run;
                    further[tile.along] -= lane;
                    let load = || b.load(tile.buf, tile.offset(cell, further), run as u16, None);
                    loaded.entry(further).or_insert_with(load).lane(lane as u16)
                };
                let at_depth = |k| offsets.iter().map(|&offset| element(offset, k)).collect();
                (0..FMA_DEPTH).map(at_depth).collect::<Vec<Vec<Val<'k>>>>()
            });
            let mut sums: Vec<_> = self.vars.iter().map(|&var| b.get(var)).collect();
            for (rows, cols) in rows.iter().zip(&cols) {
                for (n, sum) in sums.iter_mut().enumerate() {
                    *sum = rows[n / cols.len()].fma(cols[n % cols.len()], *sum);
                }
            }
            self.vars.iter().zip(sums).for_each(|(&var, sum)| b.set(var, sum));
        });
    }

    fn by_warps(&self, factors: Factors, tiles: [Tile<'k>; 2]) {
        let (b, thread) = (self.builder, self.builder.thread());
        let corner = self.mapping.first(thread & -WARP);
        let pieces = [self.mapping.offsets(0).len() / 2, self.mapping.offsets(1).len() / 4];
        for k in (0..tiles[0].shape[1]).step_by(factors.depth() as usize) {
            // Four registers span 16 rows of the left operand, or 16 columns of the right.
            let [rows, cols] = [0, 1].map(|axis| {
                let piece = |n: usize| {
                    let (mut cell, mut further) = ([b.index(0); 2], [k; 2]);
                    (cell[axis], further[axis]) = (corner[axis], 16 * n as i64);
                    fragment(factors, (tiles[axis], axis), thread & (WARP - 1), cell, further)
                };
                (0..pieces[axis]).map(piece).collect::<Vec<_>>()
            });
            let halves = || cols.iter().flat_map(|&[a, b, c, d]| [[a, b], [c, d]]);
            let pairs = rows.iter().flat_map(|&left| halves().map(move |right| (left, right)));
            for (&var, (left, right)) in self.vars.iter().zip(pairs) {
                b.set(var, b.mma(factors, left, right, b.get(var)));
            }
        }
    }

    /// The variable and the lane that hold a thread's sum in its `row`th row and `col`th column.
    fn holder(&self, row: usize, col: usize) -> (Var, u16) {
        let cols = self.mapping.offsets(1).len();
        match self.unit {
            Unit::Fma => (self.vars[row * cols + col], 0),
            Unit::Mma(_) => {
                (self.vars[row / 2 * (cols / 2) + col / 2], (row % 2 * 2 + col % 2) as u16)
            }
        }
    }

    /// Multiplies each row by what `factor` gives for its number.
    pub fn scale_rows(&self, factor: impl Fn(Val<'k>) -> Val<'k>) {
        let (b, [first, _]) = (self.builder, self.mapping.first(self.builder.thread()));
        let mut factors: Vec<_> =
            self.mapping.offsets(0).iter().map(|&n| factor(first + n)).collect();
        if self.unit != Unit::Fma {
            let is_upper = b.iota(DType::I32, 4).lt(2);
            factors = factors.chunks(2).map(|pair| is_upper.select(pair[0], pair[1])).collect();
        }
        for (vars, &factor) in self.vars.chunks(self.vars.len() / factors.len()).zip(&factors) {
            vars.iter().for_each(|&var| b.set(var, b.get(var) * factor));
        }
    }

    pub fn store(&self, tile: Tile<'k>) {
        let (b, first) = (self.builder, self.mapping.first(self.builder.thread()));
        for (row, down) in self.mapping.offsets(0).into_iter().enumerate() {
            for (col, across) in self.mapping.offsets(1).into_iter().enumerate() {
                let (var, lane) = self.holder(row, col);
                b.store(tile.buf, tile.offset(first, [down, across]), b.get(var).lane(lane), None);
            }
        }
    }
}

/// The four quarters of a piece of `tile`, column by column, as `mma` takes them. `outer` is the
/// axis that is not summed over, and `lane` the thread's number in its warp.
fn fragment<'k>(
    factors: Factors,
    (tile, outer): (Tile<'k>, usize),
    lane: Val<'k>,
    mut cell: Cell<'k>,
    further: [i64; 2],
) -> [Val<'k>; 4] {
    let b = lane.builder;
    let mut sides = [factors.depth() / 2; 2];
    sides[outer] = 8;
    if factors == Factors::Tf32 {
        cell[outer] = cell[outer] + quotient(lane, b.index(4));
        cell[1 - outer] = cell[1 - outer] + (lane & 3);
        return [0, 1, 2, 3].map(|n| {
            let quarter = [further[0] + n % 2 * sides[0], further[1] + n / 2 * sides[1]];
            b.load(tile.buf, tile.offset(cell, quarter), 1, None).narrow(factors)
        });
    }
    cell = [cell[0] + ((lane >> 3) & 1) * sides[0], cell[1] + (lane >> 4) * sides[1]];
    cell[1 - tile.along] = cell[1 - tile.along] + (lane & 7);
    b.load_matrices(tile.buf, tile.offset(cell, further), tile.along == outer)
}
