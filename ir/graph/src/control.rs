//! Nodes with several results: If and Loop, which call graphs of their own, and native operators.
//!
//! A body sees the symbols that were bound around it, and adds its own after them. Its guards hold
//! only there. A result size that only the body can tell becomes a new symbol of the outer graph.

use std::ops::Range;
use std::sync::Arc;

use anyshape_core::dim::Atom;
use anyshape_core::{Cond, DType, Dim, Shape, TensorType};
use anyshape_program::Kind;
use rustc_hash::FxHashMap;

use crate::{Graph, NodeId, Op, Result};

/// An If, a Loop or a call to a native operator. Two are equal only if they are the same object.
pub struct Control {
    /// How the bodies are run.
    pub kind: Kind,
    /// The two branches, or the loop's body.
    pub bodies: Vec<Graph>,
    /// As with inputs, an axis whose size is the next unbound symbol binds it.
    pub results: Vec<TensorType>,
    /// The numbers of the symbols that the results bind.
    pub binds: Range<usize>,
}

impl PartialEq for Control {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Eq for Control {}

impl std::hash::Hash for Control {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.results.hash(state);
    }
}

impl std::fmt::Debug for Control {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.name())
    }
}

impl Control {
    /// The operator's name in the text form.
    pub fn name(&self) -> &'static str {
        match self.kind {
            Kind::If(_) => "if",
            Kind::Loop { .. } => "loop",
            Kind::Native(_) => "native",
        }
    }

    /// A copy with `map` applied to each body.
    pub fn map_bodies<E>(&self, map: impl FnMut(&Graph) -> Result<Graph, E>) -> Result<Op, E> {
        let bodies = self.bodies.iter().map(map).collect::<Result<_, E>>()?;
        let (kind, results, binds) = (self.kind.clone(), self.results.clone(), self.binds.clone());
        Ok(Op::Control(Arc::new(Control { kind, bodies, results, binds })))
    }

    /// Whether this is a loop whose stack `result` joins its parts along their own first axis.
    pub(super) fn joins(&self, result: usize) -> bool {
        let (Kind::Loop { carried }, [body]) = (&self.kind, &self.bodies[..]) else { return false };
        let rank = body.outputs.get(result + 1).map(|&(_, part)| body.rank(part));
        result >= *carried && rank.is_some_and(|n| n > 0 && n == self.results[result].shape.len())
    }

    /// Checks element types and ranks. Sizes are checked when a body is called.
    pub(super) fn check_arguments(&self, args: &[TensorType]) -> Result<(), String> {
        type Form = (DType, usize);
        let form = |ty: &TensorType| (ty.dtype, ty.shape.len());
        let inputs =
            |body: &Graph| body.inputs.iter().map(|(p, _)| form(&p.ty)).collect::<Vec<_>>();
        let outputs = |body: &Graph| {
            body.outputs.iter().map(|&(_, id)| form(&body[id].ty)).collect::<Vec<_>>()
        };
        let args: Vec<Form> = args.iter().map(form).collect();
        let results: Vec<Form> = self.results.iter().map(form).collect();
        let fits = match (&self.kind, self.bodies.as_slice()) {
            (Kind::If(_), [then, otherwise]) => {
                args == [inputs(then), inputs(otherwise)].concat()
                    && outputs(then) == results
                    && outputs(otherwise) == results
            }
            (&Kind::Loop { carried }, [body]) if carried <= results.len() => {
                let (count, flag) = ((DType::I64, 0), (DType::Bool, 0));
                let stacked = (carried..results.len()).map(|result| {
                    let (dtype, rank) = results[result];
                    (dtype, rank.wrapping_sub(usize::from(!self.joins(result))))
                });
                let given = [flag].into_iter().chain(results[..carried].iter().copied());
                args.starts_with(&[&[count, flag], &results[..carried]].concat())
                    && inputs(body) == [&[count], &args[2..]].concat()
                    && given.chain(stacked).eq(outputs(body))
            }
            (Kind::Native(_), []) => true,
            _ => false,
        };
        if fits { Ok(()) } else { Err("has a body whose types or ranks do not fit".into()) }
    }
}

/// A branch or a loop's body, while it is built.
#[derive(Clone)]
pub struct Body {
    /// The body's graph. Add a loop's own inputs first, and the outputs last.
    pub graph: Graph,
    captured: Vec<NodeId>,
    copies: FxHashMap<NodeId, NodeId>,
}

impl Body {
    /// A finished body whose last inputs stand for these nodes of the graph around it.
    pub(super) fn reading(graph: Graph, captured: &[NodeId]) -> Self {
        Self { graph, captured: captured.to_vec(), copies: FxHashMap::default() }
    }

    /// Captures a node of the enclosing graph, and returns the node that stands for it in the body.
    pub fn capture(&mut self, outer: &Graph, x: NodeId) -> Result<NodeId> {
        if let Some(&copy) = self.copies.get(&x) {
            return Ok(copy);
        }
        // Constants are copied, so that they fold and are packed as they would be outside.
        let copy = if outer.is_constant(x, &mut 64) {
            let args: Result<Vec<_>> =
                outer[x].args.iter().map(|&a| self.capture(outer, a)).collect();
            self.graph.add(outer[x].op.clone(), &args?)?
        } else {
            self.captured.push(x);
            self.graph.input(&format!("outer{}", self.captured.len() - 1), outer.ty(x))
        };
        self.copies.insert(x, copy);
        Ok(copy)
    }

    /// The size of an output axis, if the graph around the body can compute it.
    fn outer_size(&self, output: usize, axis: usize) -> Option<Dim> {
        let size = self.graph.shape(self.graph.outputs[output].1).into_iter().nth(axis)?;
        (size.syms_needed() <= self.graph.inherited).then_some(size)
    }

    /// As [`Body::outer_size`], for a loop's first iteration, whose carried shapes are `initial`. A
    /// stacked output has that size even if the loop never runs, so the body's guards need not
    /// hold.
    fn first_size(&self, output: usize, axis: usize, initial: &[Shape]) -> Option<Dim> {
        let Graph { inputs, outputs, inherited, .. } = &self.graph;
        let carried = inputs[1..]
            .iter()
            .zip(initial)
            .flat_map(|((port, _), to)| port.ty.shape.iter().zip(to));
        let size = self.graph.shape(outputs[output].1).into_iter().nth(axis)?.substitute(&|atom| {
            let own = matches!(atom, Atom::Sym(sym) if sym.get() >= *inherited);
            carried
                .clone()
                .find(|(from, _)| own && from.as_atom() == Some(atom))
                .map(|(_, to)| to.clone())
        });
        (size.syms_needed() <= *inherited && !size.is_undefined()).then(|| size.max(0))
    }
}

/// The types of a loop's carried values, while its body is built.
///
/// Each size is first assumed to be loop-invariant. One that is not gets a symbol, and the body is
/// built again.
pub struct Carried(Vec<(DType, Vec<Option<Dim>>)>);

impl Carried {
    /// Starts from the values before the first iteration.
    pub fn new(outer: &Graph, initial: &[NodeId]) -> Self {
        let form = |&x: &NodeId| (outer.dtype(x), outer.shape(x).into_iter().map(Some).collect());
        Self(initial.iter().map(form).collect())
    }

    /// Adds an empty body's inputs: the iteration's number, and the carried values.
    pub fn declare(&self, body: &mut Graph) -> (NodeId, Vec<NodeId>) {
        let number = body.input("iteration", TensorType::new(DType::I64, []));
        let carried = self.0.iter().enumerate().map(|(position, (dtype, sizes))| {
            let size =
                |size: &Option<Dim>| size.clone().unwrap_or_else(|| body.symbol("size").into());
            let ty = TensorType::new(*dtype, sizes.iter().map(size).collect::<Vec<_>>());
            body.input(&format!("carried{position}"), ty)
        });
        (number, carried.collect())
    }

    /// Whether `next`, of the right types and ranks, keeps every size that was assumed to be
    /// loop-invariant.
    pub fn settle(&mut self, body: &Graph, next: &[NodeId]) -> bool {
        let mut settled = true;
        for ((_, sizes), &next) in self.0.iter_mut().zip(next) {
            for (size, next) in sizes.iter_mut().zip(body.shape(next)) {
                settled &= size.take_if(|size| !body.facts.same(size, &next)).is_none();
            }
        }
        settled
    }
}

impl Graph {
    /// Whether `x` depends on no input data, looking through at most `fuel` nodes.
    fn is_constant(&self, x: NodeId, fuel: &mut u32) -> bool {
        *fuel = fuel.saturating_sub(1);
        *fuel > 0
            && !matches!(
                self[x].op,
                Op::Input(_) | Op::CallNumber | Op::Seed | Op::Bind(_) | Op::Control(_)
            )
            && self[x].args.iter().all(|&arg| self.is_constant(arg, fuel))
    }

    /// An empty body in which `cond` is known to hold. Bind no symbol until it has been added.
    pub fn body(&self, cond: &Cond) -> Body {
        let (mut facts, inherited) = (self.facts.assuming(cond), self.facts.symbols().len());
        facts.advance_binds(inherited);
        let (origin, names_large_sizes) = (self.origin.clone(), self.names_large_sizes);
        let graph = Graph { facts, inherited, origin, names_large_sizes, ..Graph::default() };
        Body { graph, captured: Vec::new(), copies: FxHashMap::default() }
    }

    /// The outputs of `then` if `cond` holds, else those of `otherwise`.
    /// They must agree in number, type and rank, but not in size.
    pub fn if_else(&mut self, cond: Cond, then: Body, otherwise: Body) -> Result<Vec<NodeId>> {
        if then.graph.outputs.len() != otherwise.graph.outputs.len() {
            return Err(self.error("its branches have different numbers of outputs"));
        }
        let first = self.facts.symbols().len();
        let mut results = Vec::new();
        for (output, &(_, id)) in then.graph.outputs.iter().enumerate() {
            let shape = (0..then.graph.rank(id)).map(|axis| {
                match then.outer_size(output, axis).zip(otherwise.outer_size(output, axis)) {
                    Some((a, b)) if then.graph.facts.same(&a, &b) && a.size() >= b.size() => b,
                    Some((a, b)) => Dim::select(cond.clone(), a, b),
                    None => self.symbol("size").into(),
                }
            });
            results.push(TensorType::new(then.graph.dtype(id), shape.collect::<Vec<_>>()));
        }
        let args = [then.captured, otherwise.captured].concat();
        self.control(Kind::If(cond), &[then.graph, otherwise.graph], results, first, &args)
    }

    /// Runs `body` at most `limit` times, while its condition holds; see [`Kind::Loop`].
    /// A carried size may change only if the body's input has a symbol of its own for it.
    pub fn repeat(
        &mut self,
        limit: NodeId,
        start: NodeId,
        initial: &[NodeId],
        body: Body,
    ) -> Result<Vec<NodeId>> {
        self.repeat_joining([limit, start], initial, body, &[])
    }

    /// As [`Graph::repeat`], but the body's last outputs are joined along their first axis and not
    /// stacked. `joined` has the sizes of their other axes.
    pub(super) fn repeat_joining(
        &mut self,
        [limit, start]: [NodeId; 2],
        initial: &[NodeId],
        body: Body,
        joined: &[Shape],
    ) -> Result<Vec<NodeId>> {
        let (inner, carried) = (&body.graph, initial.len());
        if inner.inputs.len() <= carried || inner.outputs.len() <= carried {
            return Err(self.error("its body has too few inputs or outputs"));
        }
        let first = self.facts.symbols().len();
        let always = Some(true.into());
        let counted = self.as_fill(start) == always && inner.as_fill(inner.outputs[0].1) == always;
        let mut count =
            self.as_dims(limit).and_then(|n| Some(n.first()?.max(0))).filter(|_| counted);
        let sizes: Vec<Shape> = initial.iter().map(|&x| self.shape(x)).collect();
        let mut results = Vec::new();
        for (output, &(_, id)) in inner.outputs.iter().enumerate().skip(1) {
            let mut shape = Vec::new();
            if output <= carried {
                for size in &inner.inputs[output].0.ty.shape {
                    let fixed = size.syms_needed() <= inner.inherited;
                    shape.push(if fixed { size.clone() } else { self.symbol("size").into() });
                }
            } else if let Some(position) = (output + joined.len()).checked_sub(inner.outputs.len())
            {
                shape.push(self.symbol("rows").into());
                shape.extend_from_slice(&joined[position]);
            } else {
                shape.push(count.get_or_insert_with(|| self.symbol("iterations").into()).clone());
                for axis in 0..inner.rank(id) {
                    let size = body.first_size(output, axis, &sizes);
                    let size = size.unwrap_or_else(|| self.symbol("size").into());
                    shape.push(self.facts.simplify(&size));
                }
            }
            results.push(TensorType::new(inner.dtype(id), shape));
        }
        let args = [&[limit, start], initial, &body.captured].concat();
        self.control(Kind::Loop { carried }, &[body.graph], results, first, &args)
    }

    pub(super) fn control(
        &mut self,
        kind: Kind,
        bodies: &[Graph],
        results: Vec<TensorType>,
        first_symbol: usize,
        args: &[NodeId],
    ) -> Result<Vec<NodeId>> {
        let (count, binds) = (results.len(), first_symbol..self.facts.symbols().len());
        let bodies = bodies.iter().map(Graph::tidied).collect::<Result<_>>()?;
        let node =
            self.add(Op::Control(Arc::new(Control { kind, bodies, results, binds })), args)?;
        (0..count).map(|position| self.add(Op::Result(position), &[node])).collect()
    }
}
