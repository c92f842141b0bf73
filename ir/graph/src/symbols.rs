//! Gives symbols their places in the run-time table.
//!
//! A symbol keeps its id through every pass, so a pass can add one in the middle of a graph. The runtime
//! and the interpreter keep the values in a table that grows as symbols are bound. So they take a copy
//! of the graph in which each id is the symbol's position in that order.

use std::borrow::Cow;
use std::sync::Arc;

use anyshape_core::dim::Atom;
use anyshape_core::{Cond, Dim, Facts, Guard, Port, Sym, TensorType};
use anyshape_program::Kind;

use crate::{Control, Graph, Node, Op};

/// For each old id, the new one. `None` is for a symbol of an outer graph that is bound after a body.
struct Renumbering(Vec<Option<Sym>>);

impl Renumbering {
    fn dim(&self, dim: &Dim) -> Dim {
        dim.substitute(&|atom| match atom {
            Atom::Sym(sym) => self.0[sym.get()].map(Dim::from),
            _ => None,
        })
    }

    fn cond(&self, cond: &Cond) -> Cond {
        cond.map(&mut |dim| self.dim(dim))
    }

    fn ty(&self, ty: &TensorType) -> TensorType {
        TensorType::new(ty.dtype, Vec::from_iter(ty.shape.iter().map(|size| self.dim(size))))
    }

    /// Whether every symbol of `cond` has a new id.
    fn covers(&self, cond: &Cond) -> bool {
        !Dim::from(cond.clone())
            .mentions(|atom| matches!(atom, Atom::Sym(sym) if self.0[sym.get()].is_none()))
    }
}

impl Graph {
    /// How many symbols must have been bound for `cond` to be checked.
    pub(crate) fn due(&self, cond: &Cond) -> usize {
        self.facts.binds_needed(&cond.clone().into())
    }

    /// How many symbols are bound before the first node runs: the inherited ones and those of the inputs.
    pub fn bound_at_start(&self) -> usize {
        let declared = self.inputs.iter().flat_map(|(port, _)| &port.ty.shape);
        declared.map(|size| self.facts.binds_needed(size)).fold(self.inherited, usize::max)
    }

    /// This graph, with the id of each symbol equal to its position in the order of binding.
    pub fn with_symbols_in_binding_order(&self) -> Cow<'_, Graph> {
        if self.is_in_binding_order() {
            Cow::Borrowed(self)
        } else {
            Cow::Owned(self.renumbered(&[], &[]))
        }
    }

    fn is_in_binding_order(&self) -> bool {
        let mut bound = self.bound_at_start();
        (0..self.facts.symbols().len()).all(|id| self.facts.position(Sym::new(id)) == id)
            && self.nodes.iter().all(|node| {
                let before = bound;
                bound += node.op.binds().len();
                let Op::Control(control) = &node.op else { return true };
                control
                    .bodies
                    .iter()
                    .all(|body| body.inherited <= before && body.is_in_binding_order())
            })
    }

    /// For a body, `outer` has the new ids of the outer graph's symbols, and `names` has the names of
    /// those that are bound before the body runs, in their new order.
    fn renumbered(&self, outer: &[Option<Sym>], names: &[Arc<str>]) -> Graph {
        let (symbols, mut facts) = (self.facts.symbols(), Facts::default());
        names.iter().for_each(|name| _ = facts.symbol(name, None));
        let is_bound = |sym: &Sym| sym.get() < names.len();
        let mut new =
            Renumbering(outer[..self.inherited].iter().map(|sym| sym.filter(is_bound)).collect());
        new.0.resize(symbols.len(), None);
        let mut own = Vec::from_iter(self.inherited..symbols.len());
        own.sort_by_key(|&id| self.facts.position(Sym::new(id)));
        own.into_iter().for_each(|id| new.0[id] = Some(facts.symbol(&symbols[id].name, None)));
        for cond in self.facts.conditions().iter().filter(|cond| new.covers(cond)) {
            facts.assume(&new.cond(cond));
        }

        let port =
            |(port, id): &(Port, _)| (Port { name: port.name.clone(), ty: new.ty(&port.ty) }, *id);
        let guard =
            |guard: &Guard| Guard { cond: new.cond(&guard.cond), origin: guard.origin.clone() };
        let mut graph = Graph {
            inputs: self.inputs.iter().map(port).collect(),
            outputs: self.outputs.clone(),
            dropped_axes: self.dropped_axes.iter().map(|(at, n)| (*at, new.dim(n))).collect(),
            guards: self.guards.iter().map(guard).collect(),
            inherited: names.len(),
            facts,
            ..Graph::default()
        };
        let names = Vec::from_iter(graph.facts.symbols().iter().map(|symbol| symbol.name.clone()));
        let mut bound = graph.bound_at_start();
        for Node { op, args, ty, origin } in &self.nodes {
            let op = match op {
                Op::Bind(_) => Op::Bind(Sym::new(bound)),
                Op::Define(_, size) => Op::Define(Sym::new(bound), new.dim(size)),
                Op::Control(control) => Op::Control(Arc::new(Control {
                    kind: match &control.kind {
                        Kind::If(cond) => Kind::If(new.cond(cond)),
                        other => other.clone(),
                    },
                    bodies: control
                        .bodies
                        .iter()
                        .map(|body| body.renumbered(&new.0, &names[..bound]))
                        .collect(),
                    results: control.results.iter().map(|ty| new.ty(ty)).collect(),
                    binds: bound..bound + control.binds.len(),
                })),
                op => op.clone().map_dims(&mut |dim| new.dim(dim)),
            };
            bound += op.binds().len();
            graph.nodes.push(Node {
                op,
                args: args.clone(),
                ty: new.ty(ty),
                origin: origin.clone(),
            });
        }
        graph
    }
}
