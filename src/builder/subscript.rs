//! NumPy's indexing: slices, new axes, arrays of indices and masks.

use std::ops::{Range, RangeFrom, RangeFull, RangeTo};

use anyshape_core::scalar::Binary;
use anyshape_core::{self as ir, DType};
use anyshape_graph::{Expr, NodeId, Op, Result, Scope, ensure, replaced};

use super::functions::on_type;
use super::operand::Argument;
use super::state::State;
use super::{Dim, Operand, Value};

/// What NumPy has between square brackets, for [`Value::get`].
///
/// | NumPy | Here |
/// |---|---|
/// | `x[1:-1, :, 0]` | `x.get(s![1..-1, .., 0])` |
/// | `x[::2, ::-1]` | `x.get(s![..;2, ..;-1])` |
/// | `x[..., None]` | `x.get(s![..., None])` |
/// | `x[rows, cols]`, `x[mask]` | `x.get(s![&rows, &cols])`, `x.get(s![&mask])` |
///
/// Positions, bounds and steps are numbers or [`Dim`]s.
#[macro_export]
macro_rules! s {
    (@[$($done:expr,)*]) => {{
        #[allow(clippy::reversed_empty_ranges)]
        let subscripts = [$($done),*];
        subscripts
    }};
    (@[$($done:tt)*] ... $(, $($rest:tt)*)?) => {
        $crate::s!(@[$($done)* $crate::Subscript::ELLIPSIS,] $($($rest)*)?)
    };
    (@[$($done:tt)*] None $(, $($rest:tt)*)?) => {
        $crate::s!(@[$($done)* $crate::Subscript::NEW_AXIS,] $($($rest)*)?)
    };
    (@[$($done:tt)*] $item:expr $(; $step:expr)? $(, $($rest:tt)*)?) => {
        $crate::s!(@[$($done)* $crate::Subscript::from($item)$(.step($step))?,] $($($rest)*)?)
    };
    (@$($other:tt)*) => { compile_error!("expected subscripts, as in s![1..-1, ..;2, None, ...]") };
    ($($items:tt)*) => { $crate::s!(@[] $($items)*) };
}

/// One item of [`s!`]: a position, a range, or a [`Value`] of integers or bools.
#[derive(Clone, Debug)]
pub struct Subscript {
    kind: Kind,
    step: Option<Dim>,
}

#[derive(Clone, Debug)]
enum Kind {
    Position(Dim),
    Range([Option<Dim>; 2]),
    Array(Value),
    NewAxis,
    Ellipsis,
}

impl Subscript {
    /// Adds an axis of size 1.
    pub const NEW_AXIS: Self = Self::new(Kind::NewAxis);
    /// Stands for all the axes that the other items leave.
    pub const ELLIPSIS: Self = Self::new(Kind::Ellipsis);

    const fn new(kind: Kind) -> Self {
        Self { kind, step: None }
    }

    /// Takes every `step`th element of a range. A negative step runs from its start down to its end.
    pub fn step(self, step: impl Into<Dim>) -> Self {
        Self { step: Some(step.into()), ..self }
    }
}

macro_rules! conversions {
    ($($(for $bound:ident:)? ($from:ty) => |$x:pat_param| $kind:expr;)*) => {$(
        impl$(<$bound: Into<Dim>>)? From<$from> for Subscript {
            fn from($x: $from) -> Self {
                Self::new($kind)
            }
        }
    )*};
}

conversions! {
    for T: (T) => |at| Kind::Position(at.into());
    for T: (Range<T>) => |range| Kind::Range([Some(range.start.into()), Some(range.end.into())]);
    for T: (RangeFrom<T>) => |range| Kind::Range([Some(range.start.into()), None]);
    for T: (RangeTo<T>) => |range| Kind::Range([None, Some(range.end.into())]);
    (RangeFull) => |_| Kind::Range([None, None]);
    (Value) => |array| Kind::Array(array);
    (&Value) => |array| Kind::Array(array.clone());
}

impl Value {
    /// `self[subscripts]` by NumPy's rules; see [`s!`]. An index out of range fails the call.
    #[track_caller]
    pub fn get(&self, subscripts: impl AsRef<[Subscript]>) -> Value {
        let subscripts = subscripts.as_ref();
        self.apply(|g, x| select(g, x, subscripts))
    }

    /// A copy after `copy[subscripts] = values`. Where an index repeats, the last value stays.
    #[track_caller]
    pub fn set(&self, subscripts: impl AsRef<[Subscript]>, values: impl Operand) -> Value {
        self.update(None, subscripts.as_ref(), Argument::of(values))
    }

    /// A copy after NumPy's `add.at(copy, subscripts, values)`, in which a repeated index adds again.
    #[track_caller]
    pub fn add_at(&self, subscripts: impl AsRef<[Subscript]>, values: impl Operand) -> Value {
        self.update(Some(Binary::Add), subscripts.as_ref(), Argument::of(values))
    }

    /// The slices at `indices` along an axis.
    #[track_caller]
    pub fn take(&self, indices: impl Operand, axis: isize) -> Value {
        self.along(axis, |g, x, axis| {
            let indices = g.operand(indices)?;
            let indices = g.indices(indices)?;
            g.gather(x, axis, indices)
        })
    }

    /// For each of `indices`, the element in the same place but for `axis`. The other axes broadcast.
    #[track_caller]
    pub fn take_along_axis(&self, indices: impl Operand, axis: isize) -> Value {
        self.along(axis, |g, x, axis| {
            let indices = g.operand(indices)?;
            ensure!(g, g.rank(indices) == g.rank(x), "the indices need {} axes", g.rank(x));
            let [ours, theirs] = [x, indices].map(|x| g.shape(x));
            let others = [&ours, &theirs].map(|shape| replaced(shape, axis, ir::Dim::ONE));
            let others = g.broadcast_shapes(&others)?;
            let x = g.broadcast(x, &replaced(&others, axis, ours[axis].clone()))?;
            let indices = g.broadcast(indices, &replaced(&others, axis, theirs[axis].clone()))?;
            g.take_along(x, axis, indices)
        })
    }

    /// For each axis, the indices on it of the elements that are not zero.
    #[track_caller]
    pub fn nonzero(&self) -> Vec<Value> {
        self.graph.build_all(self.ndim().max(1), |g| {
            let mask = g.converted(&Argument::of(self), DType::Bool)?;
            ensure!(g, g.rank(mask) > 0, "it needs an axis");
            Ok(g.true_indices(mask)?.1)
        })
    }

    /// The subscripts pick from the elements' positions, which gives the places to scatter to.
    #[track_caller]
    fn update(&self, combine: Option<Binary>, subscripts: &[Subscript], values: Argument) -> Value {
        self.apply(|g, x| {
            let ty = g.ty(x);
            let positions =
                g.compute(&ty.shape, |_, i| Expr::Dim(ir::dim::flatten(i, &ty.shape)))?;
            let places = select(g, positions, subscripts)?;
            let (picked, values) = (g.ty(places), g.converted(&values, ty.dtype)?);
            let values = g.broadcast(values, &picked.shape)?;
            let args =
                [g.flat(x)?, g.reshape(places, &[picked.count(), 1.into()])?, g.flat(values)?];
            let updated = g.add(Op::Scatter(combine.map(|op| on_type(op, ty.dtype))), &args)?;
            g.reshape(updated, &ty.shape)
        })
    }
}

fn select(g: &mut State, mut x: NodeId, subscripts: &[Subscript]) -> Result<NodeId> {
    let (mut taken, mut ellipses, mut has_arrays) = (0, 0, false);
    for Subscript { kind, step } in subscripts {
        ensure!(g, step.is_none() || matches!(kind, Kind::Range(_)), "only a range takes a step");
        match kind {
            Kind::Position(_) | Kind::Range(_) => taken += 1,
            Kind::Array(array) => {
                let array = g.node(array)?;
                taken += if g.dtype(array) == DType::Bool { g.rank(array) } else { 1 };
                has_arrays = true;
            }
            Kind::NewAxis => {}
            Kind::Ellipsis => ellipses += 1,
        }
    }
    let rank = g.rank(x);
    ensure!(g, taken <= rank, "{taken} indices are too many for {}", g.names().show(&g.ty(x)));
    ensure!(g, ellipses <= 1, "there can be only one `...`");

    let (mut axis, mut arrays, mut places) = (0, Vec::new(), Vec::new());
    for (place, Subscript { kind, step }) in subscripts.iter().enumerate() {
        let array = match kind {
            Kind::Ellipsis => {
                axis += rank - taken;
                continue;
            }
            Kind::Position(at) if !has_arrays => {
                x = element(g, x, axis, at)?;
                continue;
            }
            Kind::NewAxis => {
                x = g.unsqueeze(x, &[axis])?;
                None
            }
            Kind::Range(bounds) => {
                x = slice(g, x, axis, bounds, step.as_ref())?;
                None
            }
            // Beside arrays, a position counts as one.
            Kind::Position(at) => Some(g.operand(at)?),
            Kind::Array(array) => {
                let mut array = g.node(array)?;
                if g.dtype(array) == DType::Bool {
                    (x, array) = masked(g, x, axis, array)?;
                }
                Some(g.indices(array)?)
            }
        };
        if let Some(array) = array {
            arrays.push((axis, array));
            places.push(place);
        }
        axis += 1;
    }
    gather(g, x, &arrays, places.windows(2).all(|pair| pair[0] + 1 == pair[1]))
}

fn element(g: &mut State, x: NodeId, axis: usize, at: &Dim) -> Result<NodeId> {
    let (at, length) = (g.size(at)?, g.shape(x).swap_remove(axis));
    let problem = format!(
        "index {} is out of range for a size of {}",
        g.names().show(&at),
        g.names().show(&length)
    );
    g.need(at.lt(&length) & at.ge(-&length), &problem)?;
    let x = g.part(x, axis, &ir::Dim::select(at.lt(0), &at + length, &at), &ir::Dim::ONE)?;
    g.squeeze(x, &[axis])
}

/// Larger bounds and steps go the general way, which keeps them from overflowing.
const MARGIN: i64 = 1 << 20;
const LAST_MARGIN: i64 = -MARGIN;

fn slice(
    g: &mut State,
    x: NodeId,
    axis: usize,
    [start, end]: &[Option<Dim>; 2],
    step: Option<&Dim>,
) -> Result<NodeId> {
    let step = step.map_or(Ok(ir::Dim::ONE), |step| g.size(step))?;
    let length = g.shape(x).swap_remove(axis);
    let ends = match step.as_const() {
        Some(..0) => [i64::MAX.into(), i64::MIN.into()],
        Some(_) => [ir::Dim::ZERO, i64::MAX.into()],
        None => [[&length, &ir::Dim::ZERO], [&(-&length - 1), &length]]
            .map(|[backward, forward]| ir::Dim::select(step.lt(0), backward, forward)),
    };
    let mut bound =
        |given: &Option<Dim>, end: &ir::Dim| given.as_ref().map_or(Ok(end.clone()), |n| g.size(n));
    let (start, end) = (bound(start, &ends[0])?, bound(end, &ends[1])?);
    // So that `1..-1`, `..-2` and `2..` have one size, and a stencil needs no broadcasting.
    if let [Some(first @ 0..=MARGIN), Some(last @ (LAST_MARGIN..0 | i64::MAX)), Some(1..=MARGIN)] =
        [&start, &end, &step].map(ir::Dim::as_const)
    {
        let size = (length - first + last.min(0)).max(0).ceil_div(&step);
        return g.narrow(x, axis, &start, &step, &size);
    }
    g.slice(x, axis, [&start, &end, &step])
}

/// `x` with the axes that `mask` covers as one, and the positions on it where `mask` is true.
fn masked(g: &mut State, x: NodeId, axis: usize, mask: NodeId) -> Result<(NodeId, NodeId)> {
    let mut shape = g.shape(x);
    let covered: Vec<_> = shape.drain(axis..axis + g.rank(mask)).collect();
    let (given, needed) = (g.shape(mask), g.names().show(&covered));
    let problem = format!("a mask of shape {} does not fit {needed}", g.names().show(&given));
    g.need_shape(mask, &covered, &problem)?;
    shape.insert(axis, covered.iter().product());
    let mask = g.flat(mask)?;
    Ok((g.reshape(x, &shape)?, g.true_positions(mask)?))
}

/// Replaces each axis by the array beside it. The arrays broadcast together, and their axes go where
/// those were if they are `adjacent`, and else first.
fn gather(g: &mut State, x: NodeId, arrays: &[(usize, NodeId)], adjacent: bool) -> Result<NodeId> {
    let first = match *arrays {
        [] => return Ok(x),
        [(axis, array)] => return g.gather(x, axis, array),
        [(first, _), ..] => first * usize::from(adjacent),
    };
    let shapes: Vec<_> = arrays.iter().map(|&(_, array)| g.shape(array)).collect();
    let (picked, source, mut spread) = (g.broadcast_shapes(&shapes)?, g.shape(x), Vec::new());
    for &(axis, array) in arrays {
        // A range of positions needs no lookup, so later passes see which element is read.
        let array = g.broadcast(array, &picked)?;
        spread.push((axis, array, g.affine_index(array, &[], &source[axis])?));
    }
    let mut shape = source.clone();
    arrays.iter().rev().for_each(|&(axis, _)| _ = shape.remove(axis));
    shape.splice(first..first, picked.iter().cloned());

    fn load(
        s: &Scope,
        x: (NodeId, &[ir::Dim]),
        arrays: &[(usize, NodeId, Option<ir::Dim>)],
        at: &[ir::Dim],
        mut index: Vec<ir::Dim>,
    ) -> Expr {
        let Some((&(axis, array, ref affine), later)) = arrays.split_first() else {
            return s.load(x.0, index);
        };
        if let Some(position) = affine {
            index.insert(axis, position.at(at));
            return load(s, x, later, at, index);
        }
        s.lookup(s.load(array, at), &x.1[axis], true, |found| {
            index.insert(axis, found);
            load(s, x, later, at, index)
        })
    }
    g.compute(&shape, |s, i| {
        let (at, after) = i[first..].split_at(picked.len());
        load(s, (x, &source), &spread, at, [&i[..first], after].concat())
    })
}
