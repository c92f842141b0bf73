//! Operators that create tensors: constants, fills and ranges.

use anyshape_graph::ensure;

use super::{Dim, Expr, Graph, Operand, Shape, Value};
use crate::DType;

impl Graph {
    /// A tensor, a number or a size as a value. An integer is an `i64`, and a float has the
    /// default type.
    #[track_caller]
    pub fn constant(&self, value: impl Operand) -> Value {
        self.build(|g| g.operand(value))
    }

    /// `value`, converted to `dtype`, everywhere.
    #[track_caller]
    pub fn full(&self, shape: impl Shape, value: impl Operand, dtype: DType) -> Value {
        self.build(|g| g.converted(&super::operand::Argument::of(value), dtype)).broadcast_to(shape)
    }

    /// 0 everywhere.
    #[track_caller]
    pub fn zeros(&self, shape: impl Shape, dtype: DType) -> Value {
        self.full(shape, 0, dtype)
    }

    /// 1 everywhere.
    #[track_caller]
    pub fn ones(&self, shape: impl Shape, dtype: DType) -> Value {
        self.full(shape, 1, dtype)
    }

    /// The identity matrix.
    #[track_caller]
    pub fn eye(&self, size: impl Into<Dim>, dtype: DType) -> Value {
        let size = size.into();
        self.compute([&size, &size], |[i, j]| i.eq(j)).astype(dtype)
    }

    /// The `i64`s from 0 up to `stop`, which is left out.
    #[track_caller]
    pub fn arange(&self, stop: impl Into<Dim>) -> Value {
        self.compute([stop.into().max(0)], |[i]| Expr::from(i))
    }

    /// `count` evenly spaced values of the default float, from `start` to `stop` inclusive.
    #[track_caller]
    pub fn linspace(&self, start: f64, stop: f64, count: impl Into<Dim>) -> Value {
        let count = count.into();
        let float = self.attempt(|g| {
            ensure!(g, (stop - start).is_finite(), "the ends must be finite");
            Ok(g.float)
        });
        self.require(count.ge(0));
        let share = self.arange(&count).astype(DType::F64) / (count - 1).max(1);
        let spaced = share.eq(1).select(stop, &share * (stop - start) + start);
        spaced.astype(float.unwrap_or(DType::F32))
    }
}
