//! A thread block's accumulator tile, in registers, and the FMA, `mma` or `wgmma` instructions that
//! add products to it.

use std::collections::BTreeMap;

use anyshape_core::DType;
use anyshape_loops::{
    Builder, Factors, GpuStmt, LeftFactor, Val, Var, Vars, WARP, WARPGROUP, Wgmma,
};

use super::mapping::{Cell, Mapping, common_power, repeat, spatial};
use super::power_of_two;
use super::tile::{Spot, Tile, on_axis};
use super::unit::Unit;
use crate::scope::quotient;

/// The steps along the inner axis that one vector of `f32` spans.
const FMA_DEPTH: i64 = 4;

/// A thread's sums times the steps that are unrolled. With more, their operands would be spilled.
const UNROLLED_SUMS: i64 = 128;

/// The rows of a fragment, which is the left operand of one `mma`.
pub const FRAGMENT: i64 = 16;

/// Where the left factor of a product is.
#[derive(Clone, Copy)]
pub enum Left<'a, 'k> {
    Tile(Tile<'k>),
    /// The accumulators of another product with the same rows, which are rounded for the tensor
    /// cores.
    Accumulators(&'a Accumulators<'k>),
}

pub struct Accumulators<'k> {
    unit: Unit,
    thread: Val<'k>,
    /// Which accumulators each thread has.
    mapping: Mapping,
    /// Row by row, or on the tensor cores in fours for each 16 rows by 8 columns.
    vars: Vars,
}

impl<'k> Accumulators<'k> {
    /// Zeroed accumulators for a left operand of `rows` rows, contiguous along the axis `along`,
    /// times tiles like `right`. The warps form a grid of the shape `warps`. For `wgmma`, each warp
    /// has one fragment of rows.
    pub fn new(
        unit: Unit,
        (rows, along): (i64, usize),
        right: Tile<'k>,
        warps: [i64; 2],
        thread: Val<'k>,
    ) -> Self {
        let (b, share) = (thread.builder, [rows / warps[0], right.shape[1] / warps[1]]);
        assert!(!matches!(unit, Unit::Wgmma(_)) || share[0] == FRAGMENT);
        let fragment = match unit {
            // A thread's rows and columns are adjacent where it can load them as vectors. Elsewhere
            // those of its neighbours lie between, which keeps them in different banks.
            Unit::Fma => {
                let run = |is_along: bool, count| if is_along { common_power(count, 4) } else { 1 };
                let runs = [run(along == 0, share[0] / 4), run(right.along == 1, share[1] / 8)];
                spatial([4, 8]) * repeat(runs)
            }
            _ => repeat([2, 1]) * spatial([8, 4]) * repeat([1, 2]),
        };
        let vars = b.vars(&vec![b.zero(unit.sum()); (share[0] * share[1] / WARP) as usize]);
        let grid = spatial([1, warps[1]]) * spatial([warps[0], 1]);
        Self { unit, thread, mapping: grid * fragment.filling(share), vars }
    }

    /// The thread's first cell.
    pub fn first(&self) -> Cell<'k> {
        self.mapping.first(self.thread)
    }

    /// The offset of each of the thread's rows (axis 0) or columns (axis 1) from its first cell.
    pub fn offsets(&self, axis: usize) -> Vec<i64> {
        self.mapping.offsets(axis)
    }

    /// Combines a value from each thread of the warp that has the same rows. All get the result.
    pub fn across_row(
        &self,
        value: Val<'k>,
        combine: impl Fn(Val<'k>, Val<'k>) -> Val<'k>,
    ) -> Val<'k> {
        let distances: &[i64] = if self.unit == Unit::Fma { &[1, 2, 4] } else { &[1, 2] };
        distances.iter().fold(value, |x, &distance| combine(x, x.shuffle(self.thread ^ distance)))
    }

    /// The variables of the thread's row with this number.
    pub fn row(&self, row: usize) -> Vec<Var> {
        let cols = self.offsets(1).len();
        let position = |col: usize| match self.unit {
            Unit::Fma => row * cols + col,
            _ => (row / 2 * cols + col / 2 * 2 + row % 2) * 2 + col % 2,
        };
        (0..cols).map(|col| self.vars.get(position(col))).collect()
    }

    /// Adds a product, or if the sums `are_zero` starts them with it. A `wgmma` needs [`Self::wait`].
    pub fn add_product(&self, left: Left<'_, 'k>, right: Tile<'k>, are_zero: bool) {
        match (self.unit, left) {
            (Unit::Fma, Left::Tile(left)) => self.by_threads([left, right]),
            (Unit::Fma, Left::Accumulators(_)) => unreachable!("a thread has only part of a row"),
            (Unit::Mma(factors), _) => self.by_warps(factors, left, right),
            (Unit::Wgmma(factors), _) => self.by_warpgroups(factors, left, right, are_zero),
        }
    }

    /// Waits until at most this many products are still reading their tiles.
    pub fn wait(&self, unfinished: i64) {
        if let Unit::Wgmma(_) = self.unit {
            self.builder().gpu(GpuStmt::WaitWgmma(unfinished as u16, self.vars));
        }
    }

    fn builder(&self) -> &'k Builder {
        self.thread.builder
    }

    fn by_threads(&self, tiles: [Tile<'k>; 2]) {
        let (b, first) = (self.builder(), self.first());
        let steps = tiles[0].shape[1] / FMA_DEPTH;
        let unrolled =
            common_power(steps, power_of_two(UNROLLED_SUMS / self.vars.count() as i64).min(4));
        b.range(0, steps / unrolled, |turn| {
            let mut sums: Vec<_> = self.vars.iter().map(|var| b.get(var)).collect();
            let mut loaded = BTreeMap::new();
            for k in 0..unrolled * FMA_DEPTH {
                // The left operand shares axis 0 with the sums, and the right one axis 1.
                let [rows, cols] = [0, 1].map(|axis| {
                    let (tile, offsets) = (tiles[axis], self.offsets(axis));
                    let run = if tile.along == axis { adjacent(&offsets) } else { FMA_DEPTH };
                    let element = |offset: i64| {
                        let cell = on_axis(axis, first[axis], turn * (unrolled * FMA_DEPTH));
                        let mut further = on_axis(axis, offset, k);
                        let lane = further[tile.along] % run;
                        further[tile.along] -= lane;
                        let load = || tile.load(Spot(cell, further), run as u16);
                        loaded.entry((axis, further)).or_insert_with(load).lane(lane as u16)
                    };
                    offsets.into_iter().map(element).collect::<Vec<_>>()
                });
                for (n, sum) in sums.iter_mut().enumerate() {
                    *sum = rows[n / cols.len()].fma(cols[n % cols.len()], *sum);
                }
            }
            self.vars.iter().zip(sums).for_each(|(var, sum)| b.set(var, sum));
        });
    }

    fn by_warps(&self, factors: Factors, left: Left<'_, 'k>, right: Tile<'k>) {
        let b = self.builder();
        let mut sums: Vec<_> = self.vars.iter().map(|var| b.get(var)).collect();
        for k in (0..right.shape[0]).step_by(factors.depth() as usize) {
            let rows =
                (0..self.offsets(0).len() / 2).map(|n| self.left_fragment(factors, left, n, k));
            let cols = (0..self.offsets(1).len() / 4).map(|n| {
                self.fragment(factors, (right, 1), n, k, matches!(left, Left::Accumulators(_)))
            });
            let (rows, cols): (Vec<_>, Vec<_>) = (rows.collect(), cols.collect());
            let halves = || cols.iter().flat_map(|&[a, b, c, d]| [[a, b], [c, d]]);
            let pairs = rows.iter().flat_map(|&left| halves().map(move |right| (left, right)));
            for (four, (left, right)) in sums.chunks_mut(4).zip(pairs) {
                let next = b.mma(factors, left, right, b.join(four));
                four.iter_mut().zip(0..).for_each(|(sum, lane)| *sum = next.lane(lane));
            }
        }
        self.vars.iter().zip(sums).for_each(|(var, sum)| b.set(var, sum));
    }

    fn by_warpgroups(&self, factors: Factors, left: Left<'_, 'k>, right: Tile<'k>, are_zero: bool) {
        let (b, steps) = (self.builder(), right.shape[0] / factors.depth());
        // A shuffle tells ptxas that the warp agrees, so the descriptors stay in uniform registers.
        let group = match b.threads() {
            WARPGROUP => b.index(0),
            _ => (self.thread & -WARPGROUP).cast(DType::U32).shuffle(b.index(0)).cast(DType::I64),
        };
        let corner = self.mapping.first(group);
        let start = |axis| Spot(on_axis(axis, corner[axis], b.index(0)), [0, 0]);
        let left = match left {
            // In registers, a `tf32` can be rounded first.
            Left::Tile(tile) if factors != Factors::Tf32 => {
                LeftFactor::Shared(tile.swizzled(start(0), 1))
            }
            _ => {
                let pieces = (0..steps)
                    .flat_map(|step| self.left_fragment(factors, left, 0, step * factors.depth()));
                LeftFactor::Registers(b.vars(&pieces.collect::<Vec<_>>()))
            }
        };
        let (right, steps) = (right.swizzled(start(1), 0), steps as u16);
        b.gpu(GpuStmt::Wgmma(Wgmma {
            factors,
            sums: self.vars,
            left,
            right,
            steps,
            accumulates: !are_zero,
        }));
    }

    /// The warp's `n`th fragment of rows, from `k` on along the inner axis.
    fn left_fragment(
        &self,
        factors: Factors,
        left: Left<'_, 'k>,
        n: usize,
        k: i64,
    ) -> [Val<'k>; 4] {
        match left {
            Left::Tile(tile) => self.fragment(factors, (tile, 0), n, k, false),
            // A thread has two neighbours where `mma` wants two that are four apart; see `fragment`.
            Left::Accumulators(sums) if factors == Factors::Tf32 => {
                std::array::from_fn(|quarter| {
                    self.builder()
                        .get(sums.row(2 * n + quarter % 2)[k as usize / 4 + quarter / 2])
                        .narrow(factors)
                })
            }
            Left::Accumulators(sums) => std::array::from_fn(|quarter| {
                let (row, col) = (sums.row(2 * n + quarter % 2), k as usize / 4 + quarter / 2 * 2);
                self.builder().get(row[col]).narrow_pair(self.builder().get(row[col + 1]), factors)
            }),
        }
    }

    /// The four quarters of the warp's `n`th fragment of `tile`, column by column, as `mma` takes
    /// them. `outer` is the axis that is not summed over. If the other operand is `tf32`
    /// accumulators (`meets_sums`), the inner axis is taken in their order.
    fn fragment(
        &self,
        factors: Factors,
        (tile, outer): (Tile<'k>, usize),
        n: usize,
        k: i64,
        meets_sums: bool,
    ) -> [Val<'k>; 4] {
        let (b, lane) = (self.builder(), self.thread & (WARP - 1));
        let corner = self.mapping.first(self.thread & -WARP)[outer];
        let (further, sides) =
            (on_axis(outer, FRAGMENT * n as i64, k), on_axis(outer, 8, factors.depth() / 2));
        if factors == Factors::Tf32 && (tile.along == outer || meets_sums) {
            let (step, sides) = if meets_sums { (2, on_axis(outer, 8, 1)) } else { (1, sides) };
            let first = Spot(
                on_axis(outer, corner + quotient(lane, b.index(4)), (lane & 3) * step),
                further,
            );
            let quarter = |n: i64| first.moved([n % 2 * sides[0], n / 2 * sides[1]]);
            return [0, 1, 2, 3].map(|n| tile.load(quarter(n), 1).narrow(factors));
        }
        let mut cell = [((lane >> 3) & 1) * sides[0], (lane >> 4) * sides[1]];
        cell[outer] = cell[outer] + corner;
        cell[1 - tile.along] = cell[1 - tile.along] + (lane & 7);
        let quarters =
            b.load_matrices(tile.buf, tile.offset(Spot(cell, further)), tile.along == outer);
        quarters.map(|bits| {
            if factors == Factors::Tf32 { bits.bitcast(tile.dtype).narrow(factors) } else { bits }
        })
    }

    /// Stores the accumulators in a row-major tile.
    pub fn store(&self, tile: Tile<'k>) {
        let (b, cols) = (self.builder(), self.offsets(1));
        let (first, run) = (self.mapping.first(b.thread()), adjacent(&cols) as usize);
        for (row, down) in self.offsets(0).into_iter().enumerate() {
            for (vars, across) in self.row(row).chunks(run).zip(cols.iter().step_by(run)) {
                let sums: Vec<_> = vars.iter().map(|&var| b.get(var)).collect();
                tile.store(Spot(first, [down, *across]), b.join(&sums));
            }
        }
    }
}

/// How many of `offsets` count up from 0.
fn adjacent(offsets: &[i64]) -> i64 {
    (0..).zip(offsets).take_while(|(n, offset)| n == *offset).count() as i64
}
