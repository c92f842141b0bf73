//! Tensors that are defined by the expression for one element.

use std::panic::Location;
use std::rc::Rc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use anyshape_core::dim::Atom;
use anyshape_core::scalar::Binary;
use anyshape_core::{DType, Index};
use anyshape_graph::{self as ir, NodeId, Op, Result, ensure};

use super::functions::{Function, on_type};
use super::promote::{Typed, accumulated, common};
use super::shape::for_tuples;
use super::state::State;
use super::{Condition, Dim, Graph, Shape, Value};

/// The deepest expression that is accepted. Every walk over an expression recurses, and visits a
/// part once for each use.
const MAX_DEPTH: u32 = 200;
const MAX_PARTS: usize = 10_000;

/// One element within [`Graph::compute`]. It has the elementwise methods and operators of [`Value`].
///
/// It comes from [`Value::at`], or from a number, a [`Dim`] or a [`Condition`].
#[derive(Clone)]
#[must_use]
pub struct Expr {
    /// Indices are numbered by where an expression is used, so lowering waits until then.
    lower: Rc<Lower>,
    depth: u32,
    made_at: &'static Location<'static>,
}

type Lower = dyn Fn(&mut Lowering<'_>) -> Result<Typed>;

/// An index that no other open expression has.
fn fresh_index() -> Dim {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    Dim { inner: Index::new(NEXT.fetch_add(1, Relaxed) as usize).into(), scopes: Vec::new() }
}

/// The arguments and indices of one `compute`, while its expression is lowered.
struct Lowering<'s> {
    g: &'s mut State,
    args: Vec<NodeId>,
    /// The open indices, with the outermost first.
    indices: Vec<Dim>,
}

impl Lowering<'_> {
    fn lower(&mut self, expr: &Expr) -> Result<Typed> {
        let typed = (expr.lower)(self).and_then(|typed| {
            let mut parts = 0;
            if let Typed::Element(formula, _) = &typed {
                formula.visit(&mut |_| parts += 1);
            }
            ensure!(self.g, parts <= MAX_PARTS, "written out, this has over {MAX_PARTS} parts");
            Ok(typed)
        });
        typed.inspect_err(|error| self.g.fail(expr.made_at, error))
    }

    fn cast(&self, typed: &Typed, dtype: DType) -> Result<ir::Expr> {
        typed.cast(dtype).map_err(|problem| self.g.error(problem))
    }

    /// An expression in the type that it has alone.
    fn element(&mut self, expr: &Expr) -> Result<(ir::Expr, DType)> {
        let typed = self.lower(expr)?;
        let dtype = typed.dtype(self.g.float);
        Ok((self.cast(&typed, dtype)?, dtype))
    }

    fn dim(&mut self, dim: &Dim) -> Result<anyshape_core::Dim> {
        let dim = self.g.index(dim)?;
        let depth = |atom: &Atom| self.indices.iter().position(|i| i.inner.as_atom() == Some(atom));
        let strays = dim.mentions(|atom| matches!(atom, Atom::Index(_)) && depth(atom).is_none());
        ensure!(self.g, !strays, "an index is used outside the closure that was given it");
        Ok(dim.substitute(&|atom| Some(Index::new(depth(atom)?).into())))
    }

    fn with_index<T>(&mut self, index: &Dim, lower: impl FnOnce(&mut Self) -> T) -> T {
        self.indices.push(index.clone());
        let result = lower(self);
        self.indices.pop();
        result
    }

    /// `body`, in which `index` has the value of `position`.
    fn lookup(
        &mut self,
        (position, index): (&Expr, &Dim),
        extent: anyshape_core::Dim,
        wrap: bool,
        body: impl FnOnce(&mut Self) -> Result<(ir::Expr, DType)>,
    ) -> Result<(ir::Expr, DType)> {
        let (value, own) = self.element(position)?;
        ensure!(self.g, own.is_int(), "an index must be an integer, not {own}");
        let value = self.cast(&Typed::Element(value, own), DType::I64)?.into();
        let (body, dtype) = self.with_index(index, body)?;
        Ok((ir::Expr::Lookup { value, extent, wrap, body: body.into() }, dtype))
    }

    /// The element of `x` whose index starts with `known` and goes on with `rest`.
    fn load(
        &mut self,
        x: NodeId,
        mut known: Vec<anyshape_core::Dim>,
        rest: &[Coordinate],
    ) -> Result<(ir::Expr, DType)> {
        let Some((next, rest)) = rest.split_first() else {
            let position = self.args.iter().position(|&arg| arg == x).unwrap_or_else(|| {
                self.args.push(x);
                self.args.len() - 1
            });
            return Ok((ir::Expr::Load(position, known), self.g.dtype(x)));
        };
        let size = self.g.shape(x).swap_remove(known.len());
        match &next.0 {
            Place::Dim(at) => {
                let at = self.dim(at)?;
                known.push(if at.as_const().is_some_and(|at| at < 0) { at + size } else { at });
                self.load(x, known, rest)
            }
            Place::Data(position) => {
                known.push(Index::new(self.indices.len()).into());
                self.lookup((position, &fresh_index()), size, true, |l| l.load(x, known, rest))
            }
        }
    }
}

impl Expr {
    #[track_caller]
    fn new(parts: &[&Expr], lower: impl Fn(&mut Lowering<'_>) -> Result<Typed> + 'static) -> Self {
        let depth = parts.iter().map(|part| part.depth).max().unwrap_or(0) + 1;
        let too_deep =
            |l: &mut Lowering<'_>| Err(l.g.error(format!("this is nested over {MAX_DEPTH} deep")));
        let lower: Rc<Lower> = if depth > MAX_DEPTH { Rc::new(too_deep) } else { Rc::new(lower) };
        Self { lower, depth, made_at: Location::caller() }
    }

    #[track_caller]
    pub(super) fn call<const N: usize>(&self, function: Function, operands: [Expr; N]) -> Expr {
        Self::elementwise(function, operands.into())
    }

    #[track_caller]
    pub(super) fn elementwise(function: Function, operands: Vec<Expr>) -> Expr {
        Self::new(&Vec::from_iter(&operands.clone()), move |l| {
            let typed: Result<Vec<_>> = operands.iter().map(|operand| l.lower(operand)).collect();
            function.apply(&typed?, l.g.float).map_err(|problem| l.g.error(problem))
        })
    }

    #[track_caller]
    fn reduce<E: Into<Expr>>(op: Binary, count: Dim, term: impl FnOnce(&Dim) -> E) -> Expr {
        let index = fresh_index();
        let term: Expr = term(&index).into();
        Self::new(&[&term.clone()], move |l| {
            let (term, own) = l.with_index(&index, |l| l.element(&term))?;
            let dtype = if let Binary::Add | Binary::Mul = op { accumulated(own) } else { own };
            let term = l.cast(&Typed::Element(term, own), dtype)?.into();
            Ok(Typed::Element(ir::Expr::Reduce(on_type(op, dtype), l.dim(&count)?, term), dtype))
        })
    }

    /// The sum of `term` for each index below `count`, which may depend on other indices.
    #[track_caller]
    pub fn sum<E: Into<Expr>>(count: impl Into<Dim>, term: impl FnOnce(&Dim) -> E) -> Expr {
        Self::reduce(Binary::Add, count.into(), term)
    }

    /// The product of `term` for each index below `count`, which may depend on other indices.
    #[track_caller]
    pub fn prod<E: Into<Expr>>(count: impl Into<Dim>, term: impl FnOnce(&Dim) -> E) -> Expr {
        Self::reduce(Binary::Mul, count.into(), term)
    }

    /// The maximum of `term` for each index below `count`. With no terms, it is the type's least
    /// value.
    #[track_caller]
    pub fn max<E: Into<Expr>>(count: impl Into<Dim>, term: impl FnOnce(&Dim) -> E) -> Expr {
        Self::reduce(Binary::Max, count.into(), term)
    }

    /// The minimum of `term` for each index below `count`. With no terms, it is the type's greatest
    /// value.
    #[track_caller]
    pub fn min<E: Into<Expr>>(count: impl Into<Dim>, term: impl FnOnce(&Dim) -> E) -> Expr {
        Self::reduce(Binary::Min, count.into(), term)
    }

    /// `body` of this integer as a [`Dim`], so that data can give an offset or the count of a
    /// reduction. The call fails unless it is at least 0 and below `limit`.
    #[track_caller]
    pub fn as_index<E: Into<Expr>>(
        &self,
        limit: impl Into<Dim>,
        body: impl FnOnce(&Dim) -> E,
    ) -> Expr {
        let (position, index, limit) = (self.clone(), fresh_index(), limit.into());
        let body: Expr = body(&index).into();
        Self::new(&[self, &body.clone()], move |l| {
            let limit = l.dim(&limit)?;
            let found = l.lookup((&position, &index), limit, false, |l| l.element(&body));
            found.map(|(formula, dtype)| Typed::Element(formula, dtype))
        })
    }
}

impl std::fmt::Debug for Expr {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the expression made at {}", self.made_at)
    }
}

impl Condition {
    /// `then` if this holds, else `otherwise`. Only that one is evaluated, so the other may read
    /// out of range.
    #[track_caller]
    pub fn select(&self, then: impl Into<Expr>, otherwise: impl Into<Expr>) -> Expr {
        let (holds, arms) = (self.as_dim(), [then.into(), otherwise.into()]);
        Expr::new(&arms.clone().each_ref(), move |l| {
            let arms = [l.lower(&arms[0])?, l.lower(&arms[1])?];
            let dtype = common(&arms, l.g.float);
            let (then, otherwise) = (l.cast(&arms[0], dtype)?, l.cast(&arms[1], dtype)?);
            let holds = l.dim(&holds)?.differs(0);
            let holds = l.g.facts().simplify_cond(&holds);
            Ok(Typed::Element(ir::Expr::choose(holds, then, otherwise), dtype))
        })
    }
}

macro_rules! conversions {
    ($($($from:ty),* => |$x:ident, $l:pat_param| $typed:expr;)*) => {$($(
        impl From<$from> for Expr {
            #[track_caller]
            fn from($x: $from) -> Self {
                let $x = $x.to_owned();
                Self::new(&[], move |$l| Ok($typed))
            }
        }
    )*)*};
}

conversions! {
    f32 => |number, _| Typed::Float(number.into());
    f64 => |number, _| Typed::Float(number);
    i32, i64, u64, usize => |number, _| Typed::Int(number as i128);
    bool => |flag, _| Typed::Element(ir::Expr::Const(flag.into()), DType::Bool);
    Dim, &Dim => |dim, l| Typed::Size(l.dim(&dim)?);
    Condition => |condition, l| {
        Typed::Element(ir::Expr::Dim(l.dim(&condition.as_dim())?).cast(DType::Bool), DType::Bool)
    };
}

impl From<&Expr> for Expr {
    fn from(expr: &Expr) -> Self {
        expr.clone()
    }
}

/// A position on one axis: a [`Dim`], a number, or an integer [`Expr`]. A negative number or
/// [`Expr`] counts from the end.
#[derive(Clone, Debug)]
pub struct Coordinate(Place);

#[derive(Clone, Debug)]
enum Place {
    Dim(Dim),
    Data(Expr),
}

impl<T: Into<Dim>> From<T> for Coordinate {
    fn from(at: T) -> Self {
        Self(Place::Dim(at.into()))
    }
}

impl From<Expr> for Coordinate {
    fn from(at: Expr) -> Self {
        Self(Place::Data(at))
    }
}

impl From<&Expr> for Coordinate {
    fn from(at: &Expr) -> Self {
        at.clone().into()
    }
}

/// A [`Coordinate`] for each axis, from a tuple, an array, a vector or a slice.
#[derive(Clone, Debug)]
pub struct Coordinates(Vec<Coordinate>);

macro_rules! tuple {
    ($rank:literal: $($type:ident $field:ident)*) => {
        impl<$($type: Into<Coordinate>),*> From<($($type,)*)> for Coordinates {
            fn from(($($field,)*): ($($type,)*)) -> Self {
                Self(vec![$($field.into()),*])
            }
        }
    };
}

for_tuples!(tuple);

impl<T: Into<Coordinate>, const N: usize> From<[T; N]> for Coordinates {
    fn from(index: [T; N]) -> Self {
        Vec::from(index).into()
    }
}

impl<T: Into<Coordinate>> From<Vec<T>> for Coordinates {
    fn from(index: Vec<T>) -> Self {
        Self(index.into_iter().map(T::into).collect())
    }
}

impl<T: Into<Coordinate> + Clone> From<&[T]> for Coordinates {
    fn from(index: &[T]) -> Self {
        index.to_vec().into()
    }
}

impl Value {
    /// One element, for [`Graph::compute`]. An index that cannot be proved to be in range is
    /// checked in each call, and fails it if it is not.
    #[track_caller]
    pub fn at(&self, index: impl Into<Coordinates>) -> Expr {
        let (value, Coordinates(index)) = (self.clone(), index.into());
        let data =
            |at: &Coordinate| if let Place::Data(at) = &at.0 { Some(at.clone()) } else { None };
        let parts: Vec<Expr> = index.iter().filter_map(data).collect();
        Expr::new(&parts.iter().collect::<Vec<_>>(), move |l| {
            let (x, given) = (l.g.node(&value)?, index.len());
            let ty = l.g.names().show(&l.g.ty(x)).to_string();
            ensure!(l.g, given == l.g.rank(x), "an element of {ty} does not have {given} indices");
            l.load(x, Vec::new(), &index).map(|(formula, dtype)| Typed::Element(formula, dtype))
        })
    }
}

impl Graph {
    /// A tensor whose elements are `element` of their index. It is vectorised, threaded and fused
    /// like any other operator.
    ///
    /// ```
    /// use anyshape::{DType, Expr, Graph, Tensor};
    ///
    /// let g = Graph::new();
    /// let x = g.input("x", DType::F32, ("n", "d"));
    /// let [n, d] = x.dims();
    /// let distances = g.compute((&n, &n), |[i, j]| {
    ///     Expr::sum(&d, |k| (x.at([i, k]) - x.at([j, k])).square()).sqrt()
    /// });
    /// let model = g.compile([("distances", distances)])?;
    ///
    /// let outputs = model.run([("x", Tensor::new(&[2, 2], &[0.0f32, 0.0, 3.0, 4.0])?)])?;
    /// assert_eq!(outputs["distances"].as_slice::<f32>()?, [0.0, 5.0, 5.0, 0.0]);
    /// # Ok::<(), anyshape::Error>(())
    /// ```
    #[track_caller]
    pub fn compute<S: Shape, E: Into<Expr>>(
        &self,
        shape: S,
        element: impl FnOnce(S::Index<'_>) -> E,
    ) -> Value {
        // After an error the shape may be too short for the closure.
        let Some(shape) = self.attempt(|g| g.resolve(shape)).filter(|_| !self.has_failed()) else {
            return self.value(None);
        };
        let indices: Vec<Dim> = shape.iter().map(|_| fresh_index()).collect();
        let element = element(S::index(&indices)).into();
        self.build(|g| {
            let mut lowering = Lowering { g, args: Vec::new(), indices };
            let (formula, _) = lowering.element(&element)?;
            lowering.g.add(Op::Compute(formula, shape), &lowering.args)
        })
    }
}
