//! Small arrays for the plain loops that say what an operator should give.

use crate::harness::text;

#[derive(Clone)]
pub struct Dense {
    pub shape: Vec<usize>,
    pub values: Vec<f64>,
}

/// Every index of `shape`, in order.
pub fn indices(shape: &[usize]) -> Vec<Vec<usize>> {
    shape.iter().fold(vec![Vec::new()], |all, &size| {
        all.iter().flat_map(|index| (0..size).map(|i| [&index[..], &[i]].concat())).collect()
    })
}

impl Dense {
    pub fn from_fn(shape: &[usize], mut element: impl FnMut(&[usize]) -> f64) -> Self {
        Self { shape: shape.to_vec(), values: indices(shape).iter().map(|i| element(i)).collect() }
    }

    /// Multiples of 1/8 from -1 to 1, whose sums of products are exact.
    pub fn mixed(shape: &[usize], seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        Self::from_fn(shape, |_| f64::from(rng.i8(-8..=8)) / 8.0)
    }

    pub fn at(&self, index: &[usize]) -> f64 {
        assert!(
            index.len() == self.shape.len() && index.iter().zip(&self.shape).all(|(i, n)| i < n)
        );
        self.values[index.iter().zip(&self.shape).fold(0, |position, (i, n)| position * n + i)]
    }

    pub fn text(&self) -> String {
        text("f32", &self.shape, &self.values)
    }
}

pub fn sum(count: usize, term: impl Fn(usize) -> f64) -> f64 {
    (0..count).map(term).sum()
}
