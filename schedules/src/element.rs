//! Emits the code for one element of a node. A stored node is loaded, and any other is computed in
//! place, which is how producers and epilogues fuse.

use anyshape_core::dim::flatten;
use anyshape_core::scalar::Binary;
use anyshape_core::{Cond, DType, Dim, Scalar, TensorType};
use anyshape_graph::Store;
use anyshape_graph::{Elementwise, Expr, NodeId, Op, reindex};
use anyshape_loops::{Buf, Val};
use anyshape_program::run::Fault;

use crate::accesses::Touch;
use crate::kernel::Kernel;
use crate::math;
use crate::scope::Scope;
use crate::storage::{narrow, stored, widen};

/// The node whose expression is evaluated.
#[derive(Clone, Copy)]
pub struct Formula<'a, 'k> {
    pub node: NodeId,
    /// The value that loads of argument 0 give, in an attention's score expression.
    pub product: Option<Val<'k>>,
    pub types: &'a [TensorType],
}

/// Rounds a widened value to `dtype`, so that an f16 or bf16 overflows where it would if it were
/// stored.
pub fn rounded(value: Val<'_>, dtype: DType) -> Val<'_> {
    widen(narrow(value, dtype), dtype)
}

impl<'k> Scope<'k> {
    /// The element of `node` at `index`, in the widened type that kernels compute in.
    pub fn value(&self, node: NodeId, index: &[Dim]) -> Val<'k> {
        if let Some(&known) = self.known.borrow().get(&(node, index.to_vec())) {
            return known;
        }
        let (graph, dtype) = (self.kernel.graph, self.kernel.graph.dtype(node));
        let value = if let Some(buf) = self.kernel.input(node) {
            self.touch(buf, node, || index.to_vec());
            widen(self.load(buf, &flatten(index, &graph.shape(node))), dtype)
        } else if let Op::Map(function) = graph[node].op {
            let args =
                graph[node].args.iter().map(|&arg| (self.value(arg, index), graph.dtype(arg)));
            self.apply(node, function, &args.collect::<Vec<_>>()).0
        } else if let Some((arg, at)) = graph.view_source(node, index) {
            self.value(arg, &self.facts.simplify_all(&at))
        } else {
            let types: Vec<TensorType> =
                graph[node].args.iter().map(|&arg| graph.ty(arg)).collect();
            let expr = graph[node].op.formula(&types, &graph.ty(node));
            let formula = Formula { node, product: None, types: &types };
            self.eval(formula, &expr.expect("fusion stores what has no formula"), index).0
        };
        self.define(node, index, value);
        value
    }

    /// Records the element of `node` at `index`, and writes it if the group stores it beside its root.
    fn define(&self, node: NodeId, index: &[Dim], value: Val<'k>) {
        let is_new = self.known.borrow_mut().insert((node, index.to_vec()), value).is_none();
        if is_new && node != self.kernel.group.root() {
            self.write(node, index, value);
        }
    }

    /// Writes an element of `node` wherever the group stores it.
    pub fn write(&self, node: NodeId, index: &[Dim], value: Val<'k>) {
        let Kernel { graph, group, outputs, .. } = self.kernel;
        for (Store { buffer, start, .. }, &buf) in
            group.stores.iter().zip(outputs).filter(|(it, _)| it.value == node)
        {
            let ty = graph.ty(*buffer);
            let offset = flatten(index, &ty.shape)
                + if start.is_empty() { Dim::ZERO } else { flatten(start, &ty.shape) };
            let moved = |(axis, at): (usize, &Dim)| at + start.get(axis).unwrap_or(&Dim::ZERO);
            self.touch(buf, *buffer, || index.iter().enumerate().map(moved).collect());
            self.store(buf, &offset, narrow(value, ty.dtype));
        }
    }

    /// Notes an access to the buffer of `node`, if the kernel records them.
    fn touch(&self, buf: Buf, node: NodeId, index: impl FnOnce() -> Vec<Dim>) {
        if let Some(touches) = &mut *self.kernel.touches.borrow_mut() {
            let (ty, facts) = (self.kernel.graph.ty(node), self.facts.clone());
            touches.push(Touch { buffer: buf.get(), ty, index: index(), facts });
        }
    }

    /// Writes the group's root at `index`.
    pub fn put(&self, index: &[Dim], value: Val<'k>) {
        self.write(self.kernel.group.root(), index, value);
    }

    /// Runs the epilogue on `value`, the anchor's element at `index`, and stores the result.
    pub fn finish(&self, index: &[Dim], value: Val<'k>) {
        let (index, value) = self.epilogue(index, value);
        self.put(&index, value);
    }

    /// The index and value that [`Self::finish`] would store.
    pub fn epilogue(&self, index: &[Dim], value: Val<'k>) -> (Vec<Dim>, Val<'k>) {
        let (graph, chain) = (self.kernel.graph, &self.kernel.group.chain);
        let (mut index, mut value) = (index.to_vec(), value);
        if chain.len() > 1 {
            value = rounded(value, graph.dtype(chain[0]));
        }
        for (&previous, &node) in chain.iter().zip(&chain[1..]) {
            self.define(previous, &index, value);
            match &graph[node].op {
                Op::Reshape(_) => {
                    index = reindex(&index, &graph.shape(previous), &graph.shape(node))
                }
                Op::Transpose(order) => {
                    index = order.iter().map(|&axis| index[axis].clone()).collect()
                }
                _ => value = self.value(node, &index),
            }
        }
        (index, value)
    }

    /// The value of `expr` and its type before widening.
    pub fn eval(&self, formula: Formula<'_, 'k>, expr: &Expr, index: &[Dim]) -> (Val<'k>, DType) {
        let (b, graph) = (self.builder(), self.kernel.graph);
        let here = |dim: &Dim| self.facts.simplify(&dim.at(index));
        let dtype = || expr.dtype(formula.types, index.len()).expect("the graph was verified");
        match expr {
            Expr::Const(value) => (b.constant(value.cast(value.dtype().widened())), value.dtype()),
            Expr::Dim(dim) => (self.int(&here(dim)), DType::I64),
            Expr::Load(position, at) => {
                let arg = graph[formula.node].args[*position];
                let load = || self.value(arg, &at.iter().map(here).collect::<Vec<_>>());
                (
                    formula.product.filter(|_| *position == 0).unwrap_or_else(load),
                    formula.types[*position].dtype,
                )
            }
            // A condition on indices stays a mask, and never becomes a vector of integers.
            Expr::Map(Elementwise::Cast(DType::Bool), parts) if let Expr::Dim(dim) = &parts[0] => {
                (self.flag(&here(dim).differs(0)), DType::Bool)
            }
            Expr::Map(function, parts) => {
                let args: Vec<_> =
                    parts.iter().map(|part| self.eval(formula, part, index)).collect();
                self.apply(formula.node, *function, &args)
            }
            Expr::If(cond, arms) => {
                let cond = self.facts.simplify_cond(&cond.map(&mut |dim| dim.at(index)));
                let arm = |scope: &Self, taken: bool| {
                    scope.eval(formula, &arms[usize::from(!taken)], index).0
                };
                let is_cheap =
                    arms.iter().all(|arm| matches!(arm, Expr::Load(..) | Expr::Const(_)));
                let choose = if is_cheap { Self::choose_cheap } else { Self::choose };
                (choose(self, &cond, dtype().widened(), arm), dtype())
            }
            Expr::Reduce(op, extent, body) => {
                let mut nested = false;
                body.visit(&mut |part| nested |= matches!(part, Expr::Reduce(..)));
                let step = |scope: &Self, k: Dim, total: Val<'k>| {
                    let value = |expr| {
                        scope.eval(formula, expr, &[index, std::slice::from_ref(&k)].concat()).0
                    };
                    match (op, &**body) {
                        (Binary::Add, Expr::Map(Elementwise::Binary(Binary::Mul), factors)) => {
                            value(&factors[0]).fma(value(&factors[1]), total)
                        }
                        _ => total.binary(*op, value(body)),
                    }
                };
                let total = self.reduce(*op, &here(extent), dtype().widened(), !nested, &step);
                (rounded(total, dtype()), dtype())
            }
            Expr::Lookup { value, extent, wrap, body } => {
                let (found, extent) = (self.eval(formula, value, index).0, here(extent));
                let checked = self.check_index(formula.node, found, &extent, *wrap);
                let (inner, at) = match &**value {
                    // A computed index keeps its form, which may be linear.
                    Expr::Dim(dim) if !wrap => {
                        (self.given(&here(dim).within(&extent), b.constant(true)), here(dim))
                    }
                    _ => self.at(&extent, checked),
                };
                let index = [index, &[at]].concat();
                if !b.is_gpu() {
                    return inner.eval(formula, body, &index);
                }
                // A GPU's thread goes on after a failure, and must not use the index.
                let result = b.var(b.zero(dtype().widened()).splat(self.lanes()));
                let is_valid = !self.any(self.is_outside(checked, &extent));
                b.when(is_valid, || b.set(result, inner.eval(formula, body, &index).0));
                (b.get(result), dtype())
            }
        }
    }

    /// A [`Self::choose`] for cheap arms: a GPU runs both, each with predicated loads.
    pub fn choose_cheap(
        &self,
        cond: &Cond,
        dtype: DType,
        arm: impl Fn(&Self, bool) -> Val<'k>,
    ) -> Val<'k> {
        let is_open = self.builder().is_gpu() && cond.as_const().is_none();
        let Some(flag) = is_open.then(|| self.flag(cond)).filter(|flag| flag.ty.lanes == 1) else {
            return self.choose(cond, dtype, arm);
        };
        let then = arm(&self.given(cond, flag).guarded(flag), true);
        flag.select(then, arm(&self.given(&!cond.clone(), !flag).guarded(!flag), false))
    }

    /// Evaluates the arm that `cond` selects. Each arm runs under its own mask, so it loads only
    /// where it is taken.
    pub fn choose(
        &self,
        cond: &Cond,
        dtype: DType,
        arm: impl Fn(&Self, bool) -> Val<'k>,
    ) -> Val<'k> {
        if let Some(taken) = cond.as_const() {
            return arm(self, taken);
        }
        let (b, flag) = (self.builder(), self.flag(cond));
        let result = b.var(b.zero(dtype).splat(self.lanes()));
        let then = || b.set(result, arm(&self.given(cond, flag), true));
        let otherwise = || arm(&self.given(&!cond.clone(), !flag), false);
        if flag.ty.lanes == 1 {
            b.branch(flag, then, || b.set(result, otherwise()));
        } else {
            b.when(self.any(flag), then);
            b.when(self.any(!flag), || b.set(result, flag.select(b.get(result), otherwise())));
        }
        b.get(result)
    }

    pub fn is_outside(&self, index: Val<'k>, extent: &Dim) -> Val<'k> {
        index.lt(0) | index.ge(self.int(extent))
    }

    /// Emits a bounds check of `found` against `extent`, and returns the index counted from the
    /// start.
    pub fn check_index(&self, node: NodeId, found: Val<'k>, extent: &Dim, wrap: bool) -> Val<'k> {
        let (b, size) = (self.builder(), self.int(extent));
        let index = if wrap { found.lt(0).select(found + size, found) } else { found };
        let outside = self.is_outside(index, extent);
        b.when(self.any(outside), || {
            let none = b.index(i64::MIN);
            let culprit = self.or_else(outside.select(found, none), none).across_lanes(Val::max);
            b.fail(self.kernel.status(node, Fault::Index(extent.clone())), culprit.lane(0));
        });
        index
    }

    /// Applies `function` for `node`, which is named if it fails.
    pub fn apply(
        &self,
        node: NodeId,
        function: Elementwise,
        args: &[(Val<'k>, DType)],
    ) -> (Val<'k>, DType) {
        let dtypes: Vec<DType> = args.iter().map(|arg| arg.1).collect();
        let dtype = function.result(&dtypes).expect("the graph was verified");
        let (b, (x, from), y) = (self.builder(), args[0], args[args.len().min(2) - 1].0);
        let lanes = x.ty.lanes.max(y.ty.lanes);
        let value = match function {
            Elementwise::Unary(op) => x.unary(op),
            Elementwise::Func(func) => math::apply(func, x),
            Elementwise::Pow => math::pow(x.splat(lanes), y.splat(lanes)),
            Elementwise::Binary(Binary::Rem) if dtype.is_float() => {
                math::rem(x.splat(lanes), y.splat(lanes))
            }
            Elementwise::Binary(op) => {
                if dtype.is_int() && matches!(op, Binary::Div | Binary::Rem) {
                    b.when(self.any(y.eq(0)), || {
                        b.fail(self.kernel.status(node, Fault::DivisionByZero), b.index(0));
                    });
                }
                x.binary(op, y)
            }
            Elementwise::Cast(to) if from.is_float() && to.is_int() && to.is_narrow() => {
                let [least, most] =
                    [f64::MIN, f64::MAX].map(|end| Scalar::float(to, end).to_int() as i64);
                x.cast(to.widened()).max(least).min(most)
            }
            Elementwise::Cast(to) => x.cast(to.widened()),
            Elementwise::Compare(op) => return (x.compare(op, y), dtype),
            Elementwise::Select => return (x.select(y, args[2].0), dtype),
            Elementwise::Bitcast(to) => {
                return (widen(narrow(x, from).bitcast(stored(to)), to), to);
            }
        };
        (rounded(value, dtype), dtype)
    }
}
