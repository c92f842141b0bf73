//! Seeded random numbers.

use std::cell::Cell;

use anyshape_core::{self as ir, DType};
use anyshape_graph::{Op, Result, Stream, Term};

use super::state::State;
use super::{Graph, Shape, Value};

/// A source of random tensors, of the graph's default float.
///
/// Each draw differs from the others, from one call of the model to the next, and between the
/// iterations of a loop. The `n`th call of a model gives the same values on every run, whatever
/// the threads.
#[derive(Debug)]
pub struct Rng {
    graph: Graph,
    seed: u64,
    streams: Cell<u64>,
}

impl Graph {
    /// NumPy's `default_rng`. The values are not those that NumPy gives.
    pub fn rng(&self, seed: u64) -> Rng {
        Rng { graph: self.clone(), seed, streams: Cell::new(0) }
    }
}

impl Rng {
    /// Values that are uniform from 0 up to 1, which is left out.
    #[track_caller]
    pub fn uniform(&self, shape: impl Shape) -> Value {
        self.draw(shape, |g, shape, float| self.stream(g)?.uniform(g, shape, float))
    }

    /// Normal values with mean 0 and variance 1.
    #[track_caller]
    pub fn normal(&self, shape: impl Shape) -> Value {
        self.draw(shape, |g, shape, float| {
            Stream::normal([self.stream(g)?, self.stream(g)?], g, shape, float)
        })
    }

    #[track_caller]
    fn draw(
        &self,
        shape: impl Shape,
        values: impl FnOnce(&mut State, &[ir::Dim], DType) -> Result<Term>,
    ) -> Value {
        self.graph.build(|g| {
            let shape = g.resolve(shape)?;
            let values = values(g, &shape, g.float)?;
            g.eval(values)
        })
    }

    fn stream(&self, g: &mut State) -> Result<Stream> {
        let number = self.streams.replace(self.streams.get() + 1);
        let mut keys = vec![g.scalar(number.into()), g.add(Op::CallNumber, &[])?];
        for (scope, iteration) in g.iterations.clone() {
            keys.push(g.capture(scope, iteration)?);
        }
        keys.into_iter().try_fold(Stream::new(self.seed), |stream, key| stream.split(g, key))
    }
}
