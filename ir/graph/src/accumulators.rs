//! Finds the values that a loop only appends to, and joins their parts once, after the loop.
//!
//! Copying such a value in each iteration would take time that is quadratic in their number.

use anyshape_core::dim::Atom;
use anyshape_core::{Dim, Sym};
use anyshape_program::Kind;

use crate::{Body, Graph, NodeId, Op, Result};

impl Graph {
    /// As [`Graph::repeat`], with the same results. Accumulators are not copied in each iteration.
    pub fn repeat_accumulating(
        &mut self,
        limit: NodeId,
        start: NodeId,
        initial: &[NodeId],
        mut body: Body,
    ) -> Result<Vec<NodeId>> {
        let (inner, mut accumulators, mut joined) = (&mut body.graph, Vec::new(), Vec::new());
        for (position, &first) in initial.iter().enumerate() {
            let Some((axis, parts)) = inner.appended_to(position + 1) else { continue };
            let part = inner.concat(&parts, axis)?;
            let part = inner.move_axis(part, axis, 0)?;
            inner.outputs[position + 1].1 = inner.inputs[position + 1].1;
            inner.output("", part);
            let mut sizes = self.shape(first);
            sizes.remove(axis);
            accumulators.push((position, axis));
            joined.push(sizes);
        }
        let mut results = self.repeat_joining([limit, start], initial, body, &joined)?;
        let parts = results.split_off(results.len() - joined.len());
        for ((position, axis), parts) in accumulators.into_iter().zip(parts) {
            let parts = self.move_axis(parts, 0, axis)?;
            results[position] = self.concat(&[initial[position], parts], axis)?;
        }
        Ok(results)
    }

    /// In a loop's body, the axis and the parts by which an iteration extends the carried value at
    /// input and output `port`. `None` unless that is all that depends on the value and on its size.
    fn appended_to(&self, port: usize) -> Option<(usize, Vec<NodeId>)> {
        let ((declared, carried), mut next) = (self.inputs.get(port)?, self.outputs.get(port)?.1);
        let Op::Concat(axis) = self[next].op else { return None };
        let mut parts = Vec::new();
        while next != *carried {
            let (first, rest) = self[next].args.split_first()?;
            (self[next].op == Op::Concat(axis)).then_some(())?;
            parts.splice(0..0, rest.iter().copied());
            next = *first;
        }
        let varies = |size: &Dim| size.syms_needed() > self.inherited;
        let shape = &declared.ty.shape;
        let length = shape[axis].as_sym().filter(|_| varies(&shape[axis]))?;
        let others = self.outputs.iter().enumerate().filter(|(output, _)| *output != port);
        let rest = self.with_outputs(others.map(|(_, output)| output.1).chain(parts.clone()));
        let is_unread = rest.use_counts()[carried.get()] == 0 && !rest.depends_on(length);
        (is_unread && shape.iter().filter(|size| varies(size)).count() == 1)
            .then_some((axis, parts))
    }

    /// Whether a guard or a needed node, here or in a body, mentions `sym`.
    fn depends_on(&self, sym: Sym) -> bool {
        let mentions = |dim: &Dim| dim.mentions(|atom| *atom == Atom::Sym(sym));
        let uses = self.use_counts();
        self.guards.iter().any(|guard| mentions(&guard.cond.clone().into()))
            || self.ids().filter(|id| uses[id.get()] > 0).any(|id| {
                let mut found = self[id].ty.shape.iter().any(mentions);
                self[id].op.clone().map_dims(&mut |dim| {
                    found |= mentions(dim);
                    dim.clone()
                });
                let Op::Control(control) = &self[id].op else { return found };
                matches!(&control.kind, Kind::If(cond) if mentions(&cond.clone().into()))
                    || control.results.iter().flat_map(|ty| &ty.shape).any(mentions)
                    || control.bodies.iter().any(|body| body.depends_on(sym))
            })
    }
}
