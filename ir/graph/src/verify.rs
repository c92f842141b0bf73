//! The graph verifier, which checks the invariants that later stages rely on.

use anyshape_core::{Sym, TensorType};

use crate::{Graph, Op, Result};

impl Graph {
    /// Checks order, types, and that each symbol is bound before it is used.
    pub fn verify(&self) -> Result<()> {
        let mut bound = self.inherited;
        self.inputs.iter().for_each(|(port, _)| self.count_binds(&mut bound, &port.ty));
        let mut declared = self.inputs.iter().flat_map(|(port, _)| &port.ty.shape);
        if let Some(size) = declared.find(|size| self.facts.binds_needed(size) > bound) {
            let size = self.names().show(size);
            return Err(self.error(format!("no input axis gives a value to each symbol of {size}")));
        }
        for id in self.ids() {
            let node = &self[id];
            let fail = |message: &str| {
                let message = format!("%{} ({}) {message}", id.get(), node.op.name());
                Err(crate::Error { origin: node.origin.clone(), message })
            };
            if node.args.iter().any(|&arg| arg >= id) {
                return fail("comes before an argument");
            }
            let reads_control = node.args.iter().any(|&arg| matches!(self[arg].op, Op::Control(_)));
            if reads_control != matches!(node.op, Op::Result(_)) {
                return fail("mixes up an if or a loop and its results");
            }
            let types: Vec<TensorType> = node.args.iter().map(|&arg| self.ty(arg)).collect();
            match self.infer(&node.op, &node.args, &types) {
                Err(problem) => return fail(&problem),
                Ok((ty, _))
                    if ty.dtype != node.ty.dtype || ty.shape.len() != node.ty.shape.len() =>
                {
                    return fail("has the wrong type");
                }
                Ok((ty, needs)) => {
                    let same = ty.shape.iter().zip(&node.ty.shape).map(|(a, b)| a.equals(b));
                    let mut conds = needs.into_iter().map(|need| need.cond).chain(same);
                    if conds.any(|cond| self.facts.proves(&!cond)) {
                        return fail("has sizes that contradict the guards");
                    }
                }
            }
            let mut needed =
                node.ty.shape.iter().map(|size| self.facts.binds_needed(size)).max().unwrap_or(0);
            node.op.clone().map_dims(&mut |dim| {
                needed = needed.max(self.facts.binds_needed(dim));
                dim.clone()
            });
            let binds = node.op.binds();
            if needed > bound
                || !binds.is_empty() && self.facts.position(Sym::new(binds.start)) != bound
            {
                return fail("uses or binds a symbol out of turn");
            }
            if let Op::Control(control) = &node.op {
                let mut after = bound;
                control.results.iter().for_each(|ty| self.count_binds(&mut after, ty));
                if after != bound + binds.len() {
                    return fail("has results that do not bind its symbols");
                }
                control.bodies.iter().try_for_each(Graph::verify)?;
            }
            bound += binds.len();
        }
        match self.guards.iter().find(|guard| self.due(&guard.cond) > bound) {
            Some(guard) => {
                let cond = self.names().show(&guard.cond);
                Err(self.error(format!("the guard {cond} has a symbol that is never bound")))
            }
            None => Ok(()),
        }
    }

    /// Adds to `bound` each axis of `ty` whose size is the next symbol to be bound.
    fn count_binds(&self, bound: &mut usize, ty: &TensorType) {
        for size in &ty.shape {
            *bound +=
                usize::from(size.as_sym().is_some_and(|sym| self.facts.position(sym) == *bound));
        }
    }

    /// Checks a graph that a front end made: it is valid, and has no operator that only the passes add.
    pub fn verify_logical(&self) -> Result<()> {
        self.verify()?;
        match self
            .any_node(&|op| matches!(op, Op::Weight(..) | Op::Update { .. } | Op::Physical(_)))
        {
            Some(op) => Err(crate::Error {
                origin: Default::default(),
                message: format!(
                    "`{}` stands for what the compiler makes: an optimised dump cannot be run",
                    op.name()
                ),
            }),
            None => Ok(()),
        }
    }

    /// The first operator that passes `test`, here or in a body.
    fn any_node(&self, test: &dyn Fn(&Op) -> bool) -> Option<&Op> {
        self.nodes.iter().find_map(|node| match &node.op {
            Op::Control(control) => control.bodies.iter().find_map(|body| body.any_node(test)),
            op => test(op).then_some(op),
        })
    }
}
