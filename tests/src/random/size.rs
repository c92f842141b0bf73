//! A size as its value in each call.

use std::ops::{Add, Mul, Sub};

pub const CALLS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size(pub [i64; CALLS]);

pub const ONE: Size = Size([1; CALLS]);

impl From<i64> for Size {
    fn from(value: i64) -> Self {
        Self([value; CALLS])
    }
}

impl Size {
    pub fn fixed(self) -> Option<i64> {
        (self.least() == self.most()).then_some(self.0[0])
    }

    pub fn least(self) -> i64 {
        self.0.into_iter().fold(i64::MAX, i64::min)
    }

    pub fn most(self) -> i64 {
        self.0.into_iter().fold(i64::MIN, i64::max)
    }

    pub fn map(self, change: impl FnMut(i64) -> i64) -> Self {
        Self(self.0.map(change))
    }

    pub fn zip(self, other: Self, combine: impl Fn(i64, i64) -> i64) -> Self {
        Self(std::array::from_fn(|call| combine(self.0[call], other.0[call])))
    }
}

macro_rules! operators {
    ($($name:ident $method:ident),*) => {$(
        impl<T: Into<Size>> $name<T> for Size {
            type Output = Size;

            fn $method(self, other: T) -> Size {
                self.zip(other.into(), i64::$method)
            }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul);

pub fn count(shape: &[Size]) -> Size {
    shape.iter().fold(ONE, |count, &size| count * size)
}

pub fn in_call(shape: &[Size], call: usize) -> Vec<usize> {
    shape.iter().map(|size| size.0[call] as usize).collect()
}

pub fn replaced(shape: &[Size], axis: usize, size: impl Into<Size>) -> Vec<Size> {
    [&shape[..axis], &[size.into()], &shape[axis + 1..]].concat()
}
