//! Scalar expressions of an index: the bodies of `Compute` nodes.

use std::cell::RefCell;
use std::sync::Arc;

use anyshape_core::dim::Atom;
use anyshape_core::scalar::Binary;
use anyshape_core::{Cond, DType, Dim, Facts, Index, Scalar, TensorType};

use crate::{Elementwise, Graph, NodeId, Op, Result};

/// One element, as a function of its index.
///
/// In a node of rank `n`, indices `0..n` are the element's. Each [`Expr::Reduce`] and
/// [`Expr::Lookup`] gives its body one more, with the next number.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Expr {
    /// A constant.
    Const(Scalar),
    /// A dim, as an `i64`.
    Dim(Dim),
    /// An element of the node's argument at this position.
    Load(usize, Vec<Dim>),
    /// A function of other expressions.
    Map(Elementwise, Arc<[Expr]>),
    /// The first if the condition holds, else the second. Only that one is evaluated.
    If(Cond, Arc<[Expr; 2]>),
    /// Reduces the body over a new index with this extent.
    Reduce(Binary, Dim, Arc<Expr>),
    /// The body, with a new index that comes from data. One outside the extent is an error.
    Lookup {
        /// The index, an `i64`.
        value: Arc<Expr>,
        /// The new index lies within this.
        extent: Dim,
        /// Whether a negative value counts from the end.
        wrap: bool,
        /// The result.
        body: Arc<Expr>,
    },
}

impl Expr {
    /// `function` of `args`.
    pub fn map(function: impl Into<Elementwise>, args: impl Into<Arc<[Expr]>>) -> Expr {
        Expr::Map(function.into(), args.into())
    }

    /// Casts this expression to `dtype`.
    pub fn cast(self, dtype: DType) -> Expr {
        Expr::map(Elementwise::Cast(dtype), [self])
    }

    /// `then` if `cond` holds, else `otherwise`. Only that one is evaluated.
    pub fn choose(cond: Cond, then: Expr, otherwise: Expr) -> Expr {
        match cond.as_const() {
            Some(true) => then,
            Some(false) => otherwise,
            None => Expr::If(cond, Arc::new([then, otherwise])),
        }
    }

    /// The direct subexpressions.
    pub fn parts(&self) -> Vec<&Expr> {
        match self {
            Expr::Const(_) | Expr::Dim(_) | Expr::Load(..) => Vec::new(),
            Expr::Map(_, args) => args.iter().collect(),
            Expr::If(_, arms) => arms.iter().collect(),
            Expr::Reduce(_, _, body) => vec![body],
            Expr::Lookup { value, body, .. } => vec![value, body],
        }
    }

    /// Calls `visit` on this expression and on every subexpression.
    pub fn visit<'a>(&'a self, visit: &mut impl FnMut(&'a Expr)) {
        visit(self);
        self.parts().into_iter().for_each(|part| part.visit(visit));
    }

    /// The expression with each of its dims replaced.
    pub fn map_dims(&self, map: &mut dyn FnMut(&Dim) -> Dim) -> Expr {
        match self {
            Expr::Const(_) => self.clone(),
            Expr::Dim(dim) => Expr::Dim(map(dim)),
            Expr::Load(arg, index) => Expr::Load(*arg, index.iter().map(map).collect()),
            Expr::Map(op, args) => Expr::Map(*op, args.iter().map(|x| x.map_dims(map)).collect()),
            Expr::If(cond, arms) => {
                Expr::choose(cond.map(map), arms[0].map_dims(map), arms[1].map_dims(map))
            }
            Expr::Reduce(op, extent, body) => {
                Expr::Reduce(*op, map(extent), body.map_dims(map).into())
            }
            Expr::Lookup { value, extent, wrap, body } => Expr::Lookup {
                value: value.map_dims(map).into(),
                extent: map(extent),
                wrap: *wrap,
                body: body.map_dims(map).into(),
            },
        }
    }

    /// The expression with each load replaced by what `map` gives for its argument and index.
    pub fn map_loads(&self, map: &dyn Fn(usize, &[Dim]) -> Expr) -> Expr {
        let part = |expr: &Expr| expr.map_loads(map);
        match self {
            Expr::Const(_) | Expr::Dim(_) => self.clone(),
            Expr::Load(arg, index) => map(*arg, index),
            Expr::Map(op, args) => Expr::Map(*op, args.iter().map(part).collect()),
            Expr::If(cond, arms) => Expr::choose(cond.clone(), part(&arms[0]), part(&arms[1])),
            Expr::Reduce(op, extent, body) => Expr::Reduce(*op, extent.clone(), part(body).into()),
            Expr::Lookup { value, extent, wrap, body } => {
                let (value, body) = (part(value).into(), part(body).into());
                Expr::Lookup { value, extent: extent.clone(), wrap: *wrap, body }
            }
        }
    }

    /// The expression's element type, given the arguments' types and the number of indices in
    /// scope.
    pub fn dtype(&self, args: &[TensorType], depth: usize) -> Result<DType, String> {
        let scoped = |dim: &Dim| {
            if dim.is_undefined() {
                Err("has a dim that overflows or divides by zero".to_owned())
            } else if dim.mentions(|atom| matches!(atom, Atom::Index(i) if i.get() >= depth)) {
                Err("uses an index outside its scope".to_owned())
            } else {
                Ok(())
            }
        };
        match self {
            Expr::Const(value) => Ok(value.dtype()),
            Expr::Dim(dim) => scoped(dim).map(|()| DType::I64),
            Expr::Load(arg, index) => {
                index.iter().try_for_each(scoped)?;
                let ty = args.get(*arg).filter(|ty| ty.shape.len() == index.len());
                ty.map(|ty| ty.dtype)
                    .ok_or(format!("has no argument {arg} of rank {}", index.len()))
            }
            Expr::Map(op, parts) => {
                let types: Result<Vec<_>, _> = parts.iter().map(|x| x.dtype(args, depth)).collect();
                let types = types?;
                let names = || types.iter().map(|ty| ty.name()).collect::<Vec<_>>().join(", ");
                op.result(&types)
                    .ok_or_else(|| format!("cannot apply {} to {}", op.name(), names()))
            }
            Expr::If(cond, arms) => {
                scoped(&cond.clone().into())?;
                let (a, b) = (arms[0].dtype(args, depth)?, arms[1].dtype(args, depth)?);
                if a == b { Ok(a) } else { Err(format!("chooses between {a} and {b}")) }
            }
            Expr::Reduce(op, extent, body) => {
                scoped(extent)?;
                let dtype = body.dtype(args, depth + 1)?;
                let reduces = op.accepts(dtype) && op.identity(dtype).is_some();
                if reduces { Ok(dtype) } else { Err(format!("cannot reduce {dtype} with {op}")) }
            }
            Expr::Lookup { value, extent, body, .. } => {
                scoped(extent)?;
                match value.dtype(args, depth)? {
                    DType::I64 => body.dtype(args, depth + 1),
                    other => Err(format!("needs an i64 index, not {other}")),
                }
            }
        }
    }

    /// The condition under which one of this expression's own dims divides by zero. Subexpressions
    /// are not included.
    fn divides_by_zero(&self) -> Cond {
        match self {
            Expr::Dim(dim) | Expr::Reduce(_, dim, _) | Expr::Lookup { extent: dim, .. } => {
                dim.divides_by_zero()
            }
            Expr::Load(_, index) => Cond::any(index.iter().map(Dim::divides_by_zero)),
            Expr::If(cond, _) => cond.divides_by_zero(),
            Expr::Const(_) | Expr::Map(..) => Cond::FALSE,
        }
    }

    /// This expression with a run-time bounds check on each index that is not provably in range.
    fn checked(&self, facts: &Facts, args: &[TensorType], depth: usize) -> Expr {
        // Proofs assume that no divisor is 0, so they hold only where none is.
        let undefined = facts.simplify_cond(&self.divides_by_zero());
        if facts.proves(&!undefined.clone()) {
            return self.with_checked_indices(facts, args, depth);
        }
        let dtype = self.dtype(args, depth).expect("its type was inferred");
        let failure = (Expr::Const(1i64.into()) / Expr::Const(0i64.into())).cast(dtype);
        let defined = self.with_checked_indices(&facts.assuming(&!undefined.clone()), args, depth);
        Expr::choose(undefined, failure, defined)
    }

    fn with_checked_indices(&self, facts: &Facts, args: &[TensorType], depth: usize) -> Expr {
        let within = |extent: &Dim, body: &Expr| {
            let mut facts = facts.clone();
            facts.index(extent);
            Arc::new(body.checked(&facts, args, depth + 1))
        };
        match self {
            Expr::Const(_) | Expr::Dim(_) => self.clone(),
            Expr::Load(arg, index) => {
                let (mut index, mut doubtful) = (index.clone(), Vec::new());
                for (i, extent) in index.iter_mut().zip(&args[*arg].shape) {
                    if !facts.proves(&i.within(extent)) {
                        let looked_up = Index::new(depth + doubtful.len()).into();
                        doubtful.push((std::mem::replace(i, looked_up), extent.clone()));
                    }
                }
                doubtful.into_iter().rfold(Expr::Load(*arg, index), |body, (i, extent)| {
                    let (value, body) = (Expr::Dim(i).into(), body.into());
                    Expr::Lookup { value, extent, wrap: false, body }
                })
            }
            Expr::Map(op, parts) => {
                Expr::Map(*op, parts.iter().map(|x| x.checked(facts, args, depth)).collect())
            }
            Expr::If(cond, arms) => Expr::choose(
                facts.simplify_cond(cond),
                arms[0].checked(&facts.assuming(cond), args, depth),
                arms[1].checked(&facts.assuming(&!cond.clone()), args, depth),
            ),
            Expr::Reduce(op, extent, body) => {
                Expr::Reduce(*op, extent.clone(), within(extent, body))
            }
            Expr::Lookup { value, extent, wrap, body } => Expr::Lookup {
                value: value.checked(facts, args, depth).into(),
                extent: extent.clone(),
                wrap: *wrap,
                body: within(extent, body),
            },
        }
    }
}

macro_rules! operators {
    ($($name:ident $method:ident),*) => {$(
        impl std::ops::$name for Expr {
            type Output = Expr;

            fn $method(self, other: Expr) -> Expr {
                Expr::map(Binary::$name, [self, other])
            }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul, Div div);

/// Numbers the arguments and indices of an expression while it is written.
///
/// An expression that has a reduction or lookup of its own belongs to the depth at which it was
/// written: write it inside the closure where it is used.
pub struct Scope {
    args: RefCell<Vec<NodeId>>,
    depth: RefCell<usize>,
}

impl Scope {
    /// Writes the expression for an element of a node of this rank. Gives its arguments too.
    pub fn write(rank: usize, element: impl FnOnce(&Scope, &[Dim]) -> Expr) -> (Expr, Vec<NodeId>) {
        let scope = Scope { args: RefCell::default(), depth: rank.into() };
        (element(&scope, &Self::index(rank)), scope.args.into_inner())
    }

    /// The index of an element of a node of this rank.
    pub fn index(rank: usize) -> Vec<Dim> {
        (0..rank).map(|axis| Index::new(axis).into()).collect()
    }

    /// An element of `node`.
    pub fn load(&self, node: NodeId, index: impl Into<Vec<Dim>>) -> Expr {
        let mut args = self.args.borrow_mut();
        let position = args.iter().position(|&arg| arg == node).unwrap_or(args.len());
        if position == args.len() {
            args.push(node);
        }
        Expr::Load(position, index.into())
    }

    fn nested(&self, body: impl FnOnce(Dim) -> Expr) -> Arc<Expr> {
        let depth = self.depth.replace_with(|depth| *depth + 1);
        let body = body(Index::new(depth).into());
        self.depth.replace(depth);
        body.into()
    }

    /// Reduces `body` over `0..extent`.
    pub fn reduce(&self, op: Binary, extent: &Dim, body: impl FnOnce(Dim) -> Expr) -> Expr {
        Expr::Reduce(op, extent.clone(), self.nested(body))
    }

    /// Reduces `body` over every index of `shape`.
    pub fn reduce_all(&self, op: Binary, shape: &[Dim], body: &dyn Fn(&[Dim]) -> Expr) -> Expr {
        let Some((extent, inner)) = shape.split_first() else { return body(&[]) };
        self.reduce(op, extent, |i| {
            self.reduce_all(op, inner, &|rest| body(&[std::slice::from_ref(&i), rest].concat()))
        })
    }

    /// `body` at an index that comes from data; see [`Expr::Lookup`].
    pub fn lookup(
        &self,
        value: Expr,
        extent: &Dim,
        wrap: bool,
        body: impl FnOnce(Dim) -> Expr,
    ) -> Expr {
        Expr::Lookup { value: value.into(), extent: extent.clone(), wrap, body: self.nested(body) }
    }
}

impl Graph {
    /// Adds a node whose elements are `element` of their index. An index that cannot be proved to
    /// be in range is checked at run time, which is safe and slow.
    pub fn compute(
        &mut self,
        shape: &[Dim],
        element: impl FnOnce(&Scope, &[Dim]) -> Expr,
    ) -> Result<NodeId> {
        let (expr, args) = Scope::write(shape.len(), element);
        self.add(Op::Compute(expr, shape.to_vec()), &args)
    }

    /// `op` with a bounds check on each load of its expression that is not provably in range.
    pub(super) fn with_checked_loads(&self, op: Op, args: &[NodeId], ty: &TensorType) -> Op {
        let check = |expr: &Expr, shape: &[Dim], types: &[TensorType]| {
            let mut facts = self.facts.clone();
            facts.indices(shape);
            expr.checked(&facts, types, shape.len())
        };
        let types = || args.iter().map(|&arg| self.ty(arg)).collect::<Vec<_>>();
        match op {
            Op::Compute(expr, shape) => Op::Compute(check(&expr, &ty.shape, &types()), shape),
            Op::Attention { score, nan_to_zero, int16, packing } => {
                let types = crate::infer::score_arguments(&types(), packing.as_ref());
                Op::Attention {
                    score: check(&score, &types[0].shape, &types),
                    nan_to_zero,
                    int16,
                    packing,
                }
            }
            other => other,
        }
    }
}
