//! Symbolic evaluation of integer tensors that depend only on sizes, by running each operator's
//! index expression over dims.

use anyshape_core::dim::flatten;
use anyshape_core::scalar::{Binary, Compare, Unary};
use anyshape_core::{Cond, DType, Dim, Facts, Scalar, Tensor, TensorType};

use crate::overflow::may_wrap;
use crate::{Elementwise, Expr, Graph, NodeId, Op};

/// A table of positions up to this long is recognised as a range.
const MAX_PROGRESSION: usize = 1 << 20;

/// An integer is computed as data once its dim would be larger than this.
const MAX_ATOMS: usize = 96;

/// Evaluates integer and bool expressions to dims.
pub struct Symbolic<'g> {
    graph: &'g Graph,
    facts: Facts,
    /// The conditions under which the resulting dims are right.
    pub needs: Vec<Cond>,
    /// How many more computed nodes may be looked through.
    fuel: u32,
    /// Whether the result is to be a size or an index. One that is in range is right even if sums and
    /// products wrapped on the way to it.
    is_tracing: bool,
    /// Whether the last evaluated value may have wrapped around.
    has_wrapped: bool,
}

impl<'g> Symbolic<'g> {
    pub fn new(graph: &'g Graph, facts: Facts, trace: bool) -> Self {
        let fuel = if trace { 32 } else { 0 };
        Self { graph, facts, needs: Vec::new(), fuel, is_tracing: trace, has_wrapped: false }
    }

    pub fn element(&mut self, x: NodeId, index: &[Dim]) -> Option<Dim> {
        let node = &self.graph[x];
        let position = || self.facts.simplify(&flatten(index, &node.ty.shape));
        let listed = |position: Dim| usize::try_from(position.as_const()?).ok();
        match &node.op {
            _ if node.ty.dtype.is_float() => None,
            Op::Fill(value, _) => integer(*value),
            Op::Dims(values, _) if values.len() == 1 => Some(self.facts.simplify(&values[0])),
            Op::Dims(values, _) => Some(self.facts.simplify(values.get(listed(position())?)?)),
            Op::Constant(tensor) => match listed(position()) {
                Some(at) => integer((at < tensor.len()).then(|| tensor.get(at))?),
                None => progression(tensor).map(|(first, step)| position() * step + first),
            },
            Op::Compute(expr, _) if node.args.is_empty() => self.eval(expr, &[], index),
            op => {
                self.fuel = self.fuel.checked_sub(1)?;
                let types: Vec<TensorType> = node.args.iter().map(|&x| self.graph.ty(x)).collect();
                self.eval(&op.formula(&types, &node.ty)?, &node.args, index)
            }
        }
    }

    pub fn eval(&mut self, expr: &Expr, args: &[NodeId], index: &[Dim]) -> Option<Dim> {
        let with = |next: Dim| [index, &[next]].concat();
        let value = match expr {
            Expr::Const(value) => integer(*value)?,
            Expr::Dim(dim) => dim.at(index),
            Expr::Load(arg, at) => {
                self.element(args[*arg], &at.iter().map(|i| i.at(index)).collect::<Vec<_>>())?
            }
            Expr::If(cond, arms) => {
                let holds = self.facts.simplify_cond(&cond.map(&mut |dim| dim.at(index)));
                self.eval(&arms[usize::from(!holds.as_const()?)], args, index)?
            }
            Expr::Map(function, parts) => {
                let before = std::mem::take(&mut self.has_wrapped);
                let values: Option<Vec<Dim>> =
                    parts.iter().map(|x| self.eval(x, args, index)).collect();
                let value =
                    self.apply(*function, &values?, self.dtype(expr, args, index.len())?)?;
                self.has_wrapped |= before;
                value
            }
            Expr::Reduce(op, extent, body) => {
                let count =
                    extent.at(index).as_const().filter(|n| (1..=Graph::MAX_DIMS).contains(n))?;
                let dtype = self.dtype(expr, args, index.len())?;
                let first = self.eval(body, args, &with(Dim::ZERO))?;
                (1..count).try_fold(first, |total, k| {
                    let next = self.eval(body, args, &with(k.into()))?;
                    self.apply((*op).into(), &[total, next], dtype)
                })?
            }
            Expr::Lookup { value, extent, wrap, body } => {
                let (mut found, extent) = (self.eval(value, args, index)?, extent.at(index));
                if *wrap && self.facts.proves(&found.lt(0)) {
                    found = found + &extent;
                }
                self.facts.proves(&found.within(extent)).then_some(())?;
                self.eval(body, args, &with(found))?
            }
        };
        (!value.is_undefined() && value.size() <= MAX_ATOMS).then(|| self.facts.simplify(&value))
    }

    fn dtype(&self, expr: &Expr, args: &[NodeId], depth: usize) -> Option<DType> {
        let types: Vec<TensorType> = args.iter().map(|&arg| self.graph[arg].ty.clone()).collect();
        expr.dtype(&types, depth).ok()
    }

    fn apply(&mut self, function: Elementwise, args: &[Dim], dtype: DType) -> Option<Dim> {
        use Elementwise as E;
        let set = |dim: &Dim| dim.differs(0);
        let commutes_with_wrapping = match function {
            E::Binary(Binary::Add | Binary::Sub | Binary::Mul) | E::Unary(Unary::Neg) | E::Pow => {
                true
            }
            E::Cast(_) => dtype != DType::Bool,
            _ => false,
        };
        if self.has_wrapped && !commutes_with_wrapping {
            return None;
        }
        let value = match (function, args, dtype) {
            (E::Cast(_), [a], DType::Bool) => set(a).into(),
            (E::Unary(Unary::Not), [a], DType::Bool) => a.equals(0).into(),
            (E::Binary(Binary::And), [a, b], DType::Bool) => (set(a) & set(b)).into(),
            (E::Binary(Binary::Or), [a, b], DType::Bool) => (set(a) | set(b)).into(),
            (E::Binary(Binary::Xor), [a, b], DType::Bool) => a.differs(b).into(),
            (E::Compare(Compare::Eq), [a, b], _) => a.equals(b).into(),
            (E::Compare(Compare::Ne), [a, b], _) => a.differs(b).into(),
            (E::Compare(Compare::Lt), [a, b], _) => a.lt(b).into(),
            (E::Compare(Compare::Le), [a, b], _) => a.le(b).into(),
            (E::Select, [pick, a, b], _) => Dim::select(set(pick), a, b),
            (E::Cast(_), [a], _) => a.clone(),
            (E::Unary(Unary::Neg), [a], _) => -a,
            (E::Unary(Unary::Abs), [a], _) => a.max(-a),
            (E::Binary(Binary::Add), [a, b], _) => a + b,
            (E::Binary(Binary::Sub), [a, b], _) => a - b,
            (E::Binary(Binary::Mul), [a, b], _) => a * b,
            (E::Binary(Binary::Min), [a, b], _) => a.min(b),
            (E::Binary(Binary::Max), [a, b], _) => a.max(b),
            (E::Binary(op @ (Binary::Div | Binary::Rem)), [a, b], _) if *b != 0 => {
                self.need(set(b));
                if op == Binary::Div { a.trunc_div(b) } else { a - a.trunc_div(b) * b }
            }
            (E::Pow, [a, b], _) => {
                let power = b.as_const().filter(|power| (0..=4).contains(power))?;
                (0..power).map(|_| a).product()
            }
            _ => return None,
        };
        let can_grow = commutes_with_wrapping && function != E::Cast(DType::I64);
        if can_grow && value.as_const().is_none() && may_wrap(&value, dtype, &self.facts) {
            self.is_tracing.then_some(())?;
            self.has_wrapped = true;
        }
        // An `i32` that does wrap fails a guard at run time. Constants are allowed to wrap.
        let fits = value.ge(i32::MIN) & value.le(i32::MAX);
        match dtype {
            DType::I64 | DType::Bool => {}
            DType::I32 if self.facts.simplify_cond(&fits) != Cond::FALSE => self.need(fits),
            _ => return None,
        }
        Some(value)
    }

    fn need(&mut self, cond: Cond) {
        if !self.facts.proves(&cond) {
            self.needs.push(cond);
        }
    }
}

fn integer(value: Scalar) -> Option<Dim> {
    i64::try_from(value.to_int()).ok().filter(|_| !value.dtype().is_float()).map(Dim::from)
}

/// The first element and the step, if the elements are evenly spaced.
fn progression(tensor: &Tensor) -> Option<(Dim, Dim)> {
    if !(2..=MAX_PROGRESSION).contains(&tensor.len()) {
        return None;
    }
    let (first, step) = (tensor.get(0).to_int(), tensor.get(1).to_int() - tensor.get(0).to_int());
    let even = tensor.scalars().zip(0..).all(|(value, n)| value.to_int() == first + n * step);
    Some((integer(tensor.get(0))?, i64::try_from(step).ok().filter(|_| even)?.into()))
}
