//! Task mappings, as in Hidet: which cells of a tile each worker has.
//!
//! `spatial(shape)` gives each worker one cell, and `repeat(shape)` gives one worker all of them.
//! In `outer * inner`, each cell of `outer` is a whole `inner`:
//!
//! ```text
//! repeat([1, 2]) * spatial([2, 2])      0 1 0 1
//!                                       2 3 2 3
//! ```

use anyshape_loops::Val;

use crate::scope::split;

/// A row and a column.
pub type Cell<'k> = [Val<'k>; 2];

#[derive(Clone, Copy)]
struct Factor {
    is_spatial: bool,
    shape: [i64; 2],
    /// The distance between its cells.
    steps: [i64; 2],
}

/// A product of mappings, with the outermost factor first.
#[derive(Clone)]
pub struct Mapping(Vec<Factor>);

pub fn spatial(shape: [i64; 2]) -> Mapping {
    Mapping(vec![Factor { is_spatial: true, shape, steps: [1, 1] }])
}

pub fn repeat(shape: [i64; 2]) -> Mapping {
    Mapping(vec![Factor { is_spatial: false, shape, steps: [1, 1] }])
}

impl std::ops::Mul for Mapping {
    type Output = Self;

    fn mul(mut self, inner: Self) -> Self {
        let size = inner.shape();
        for factor in &mut self.0 {
            factor.steps = [0, 1].map(|axis| factor.steps[axis] * size[axis]);
        }
        self.0.extend(inner.0);
        self
    }
}

/// The greatest divisor of `number` that also divides `power`, a power of two.
pub fn common_power(number: i64, power: i64) -> i64 {
    power.min(1 << number.trailing_zeros())
}

impl Mapping {
    /// Repeats it until it covers `shape`.
    pub fn filling(self, shape: [i64; 2]) -> Self {
        let own = self.shape();
        assert!(shape[0] % own[0] == 0 && shape[1] % own[1] == 0, "{own:?} cannot fill {shape:?}");
        repeat([shape[0] / own[0], shape[1] / own[1]]) * self
    }

    pub fn shape(&self) -> [i64; 2] {
        [0, 1].map(|axis| self.0[0].shape[axis] * self.0[0].steps[axis])
    }

    pub fn workers(&self) -> i64 {
        self.factors(true).flat_map(|factor| factor.shape).product()
    }

    fn factors(&self, is_spatial: bool) -> impl Iterator<Item = &Factor> {
        self.0.iter().filter(move |factor| factor.is_spatial == is_spatial)
    }

    /// The first cell of `worker`.
    pub fn first<'k>(&self, worker: Val<'k>) -> Cell<'k> {
        let b = worker.builder;
        let sizes = self.factors(true).flat_map(|factor| factor.shape.map(|n| b.index(n)));
        let digits = split(worker, &sizes.collect::<Vec<_>>());
        [0, 1].map(|axis| {
            let terms = self.factors(true).zip(digits.chunks(2));
            terms.fold(b.index(0), |sum, (factor, digits)| sum + digits[axis] * factor.steps[axis])
        })
    }

    /// How far each of a worker's rows or columns is from its first, in increasing order.
    pub fn offsets(&self, axis: usize) -> Vec<i64> {
        self.factors(false).fold(vec![0], |outer, factor| {
            let within =
                |start| (0..factor.shape[axis]).map(move |n| start + n * factor.steps[axis]);
            outer.into_iter().flat_map(within).collect()
        })
    }

    /// How far each of a worker's cells is from its first, row by row.
    pub fn cells(&self) -> Vec<[i64; 2]> {
        let cols = self.offsets(1);
        self.offsets(0)
            .into_iter()
            .flat_map(|down| cols.iter().map(move |&across| [down, across]))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use anyshape_loops::Builder;

    use super::*;

    /// The worker of each cell, row by row.
    fn owners(mapping: &Mapping) -> Vec<i64> {
        let (b, [rows, cols]) = (Builder::new(true), mapping.shape());
        let mut owners = vec![-1; (rows * cols) as usize];
        for worker in 0..rows * cols / mapping.cells().len() as i64 {
            let [row, col] = mapping.first(b.index(worker));
            for [down, across] in mapping.cells() {
                let cell = (row + down) * cols + col + across;
                let owner = &mut owners[cell.as_const().unwrap().bits() as usize];
                assert_eq!(std::mem::replace(owner, worker), -1);
            }
        }
        owners
    }

    #[test]
    fn the_order_of_the_factors_decides_who_has_which_cell() {
        assert_eq!(owners(&(repeat([1, 2]) * spatial([2, 2]))), [0, 1, 0, 1, 2, 3, 2, 3]);
        assert_eq!(owners(&(spatial([2, 2]) * repeat([1, 2]))), [0, 0, 1, 1, 2, 2, 3, 3]);
        assert_eq!(
            owners(&(spatial([1, 2]) * spatial([2, 1]).filling([2, 2]))),
            [0, 0, 2, 2, 1, 1, 3, 3]
        );
    }
}
