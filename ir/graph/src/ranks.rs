//! Outputs whose rank depends on sizes.
//!
//! A node has one rank. So such an output is computed at its greatest rank, with leading axes of size
//! 1 where the rank is lower, and the graph records how many of those to drop when a call returns it.

use anyshape_core::{Cond, Dim};

use crate::{Body, Graph, NodeId, Result};

impl Graph {
    /// For each output whose rank varies: its position, and how many leading axes a call drops.
    pub fn dropped_axes(&self) -> &[(usize, Dim)] {
        &self.dropped_axes
    }

    /// How many leading axes a call drops from the output at `position`, if its rank varies.
    pub fn axes_dropped_from(&self, position: usize) -> Option<&Dim> {
        self.dropped_axes.iter().find(|(output, _)| *output == position).map(|(_, count)| count)
    }

    /// Like [`Graph::if_else`], but the branches may differ in rank. The results must become this
    /// graph's outputs, in order. `None` if their element types differ, or if a rank depends on a size
    /// that only a branch knows.
    pub fn if_else_as_outputs(
        &mut self,
        cond: Cond,
        mut then: Body,
        mut otherwise: Body,
    ) -> Result<Option<Vec<NodeId>>> {
        let mut arms = [&mut then.graph, &mut otherwise.graph];
        let dtypes = |arm: &Graph| Vec::from_iter(arm.outputs.iter().map(|&(_, x)| arm.dtype(x)));
        let is_known_outside = |arm: &Graph| {
            arm.dropped_axes.iter().all(|(_, count)| count.syms_needed() <= arm.inherited)
        };
        if dtypes(arms[0]) != dtypes(arms[1]) || !arms.iter().all(|arm| is_known_outside(arm)) {
            return Ok(None);
        }
        for output in 0..arms[0].outputs.len() {
            let rank_in = |arm: &Graph| arm.rank(arm.outputs[output].1);
            let rank = rank_in(arms[0]).max(rank_in(arms[1]));
            let counts = (arms[0].pad_output(output, rank)?, arms[1].pad_output(output, rank)?);
            let count = Dim::select(cond.clone(), counts.0, counts.1);
            self.dropped_axes.extend((count != 0).then_some((output, count)));
        }
        arms.iter_mut().for_each(|arm| arm.dropped_axes.clear());
        self.if_else(cond, then, otherwise).map(Some)
    }

    /// Gives an output leading axes of size 1 up to `rank`. Returns how many it must then drop.
    fn pad_output(&mut self, output: usize, rank: usize) -> Result<Dim> {
        let x = self.outputs[output].1;
        let added = rank - self.rank(x);
        if added > 0 {
            let shape = [vec![Dim::ONE; added], self.shape(x)].concat();
            self.outputs[output].1 = self.reshape(x, &shape)?;
        }
        Ok(self.axes_dropped_from(output).unwrap_or(&Dim::ZERO) + added)
    }
}
