//! Constants, sizes, and operators that only change a shape.

use anyshape_core::dim::Atom;

use super::prelude::*;
use crate::trace::depends_on_data;

pub const OPERATORS: &[Operator] = &[
    one("Constant", 1, constant),
    one("ConstantOfShape", 9, constant_of_shape),
    one("Expand", 8, expand),
    one("EyeLike", 9, eye_like),
    one("Flatten", 1, flatten),
    values("Identity", 1, |_, n| Ok(vec![n.value(0).clone()])),
    one("MemcpyFromHost", 1, |_, n| n.input(0)),
    one("MemcpyToHost", 1, |_, n| n.input(0)),
    one("Range", 11, range),
    one("Reshape", 1, reshape).note(
        "A size that is computed from the tensor's own shape may be 0, and so copy an axis of \
         another size, only beside another 0, or beside a -1 if its formula has no condition.",
    ),
    one("Shape", 1, shape),
    one("Size", 1, |g, n| Ok(g.dim(&g.ty(n.input(0)?).count())?)),
    one("Squeeze", 1, squeeze)
        .note("With no `axes`, or empty ones, its [rank depends on sizes](#ranks-that-depend-on-sizes-or-data)."),
    one("Unsqueeze", 1, unsqueeze),
];

fn constant(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let values = n.attributes.iter().filter(|(name, _)| name.contains("value")).count();
    ensure!(values <= 1, "it has {values} values");
    let sparse = n.attribute("sparse_value").and_then(|value| value.sparse_tensor.as_deref());
    let tensor = if let Some(tensor) = n.tensor("value")? {
        tensor
    } else if let Some(sparse) = sparse {
        n.scope.model.storage().dense(sparse)?
    } else if let Some(value) = n.int("value_int") {
        Tensor::scalar(value.into())
    } else if let Some(value) = n.float("value_float") {
        Tensor::scalar(Scalar::float(DType::F32, value))
    } else if let Some(values) = n.ints("value_ints") {
        Tensor::new(&[values.len()], values)?
    } else if let Some(values) = n.floats("value_floats") {
        Tensor::new(&[values.len()], values)?
    } else {
        invalid!("it has no value")
    };
    Ok(g.constant(tensor))
}

fn constant_of_shape(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let value = n.tensor("value")?.unwrap_or_else(|| Tensor::scalar(0f32.into()));
    ensure!(value.len() == 1, "its value must have one element");
    let shape = n.sizes(g, n.input(0)?, "size")?;
    Ok(g.fill(value.get(0), &shape)?)
}

fn expand(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let [x, shape] = n.inputs()?;
    let shape = n.sizes(g, shape, "size")?;
    g.need(Cond::all(shape.iter().map(|size| size.ge(0))), "a size is negative")?;
    let shape = g.broadcast_shapes(&[g.shape(x), shape])?;
    Ok(g.broadcast(x, &shape)?)
}

fn eye_like(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let x = n.input(0)?;
    let (dtype, k) = (n.dtype("dtype")?.unwrap_or(g.dtype(x)), n.int("k").unwrap_or(0));
    let [one, zero] = [1, 0].map(|value| Expr::Const(Scalar::int(dtype, value)));
    Ok(g.compute(&g.sizes::<2>(x)?, |_, i| Expr::choose((&i[1] - &i[0]).equals(k), one, zero))?)
}

fn flatten(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let x = n.input(0)?;
    let rank = g.rank(x);
    let axis = if n.int("axis").unwrap_or(1) == rank as i64 { rank } else { n.axis(g, 1, rank)? };
    as_matrix(g, x, axis)
}

/// `x` with the axes before `axis` as its rows.
pub fn as_matrix(g: &mut Graph, x: NodeId, axis: usize) -> Result<NodeId> {
    let shape = g.shape(x);
    Ok(g.reshape(x, &[shape[..axis].iter().product(), shape[axis..].iter().product()])?)
}

fn range(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let dtype = g.dtype(n.input(0)?);
    let [start, limit, step] = n.inputs()?;
    ensure!([limit, step].map(|x| g.dtype(x)) == [dtype; 2], "it needs operands of one type");
    if dtype.is_int() {
        let [start, limit] = [g.size_from(start, "start")?, g.size_from(limit, "limit")?];
        let step = g.size_from(step, "step")?;
        g.need(step.differs(0), "its step is 0")?;
        let count = (limit - &start).ceil_div(&step).max(0);
        let values = g.compute(&[count], |_, i| Expr::Dim(start + &i[0] * step))?;
        return Ok(g.cast(values, dtype)?);
    }
    let [start, limit, step] = [g.only(start)?, g.only(limit)?, g.only(step)?];
    let count = match [start, limit, step].map(|x| whole(g, x)) {
        [Some(start), Some(limit), Some(step)] if step.as_const().is_some_and(|step| step != 0) => {
            // A float holds the limit only up to its last whole number.
            let exact = 1i64 << if dtype == DType::F64 { 53 } else { 24 };
            let sizes = [&start, &limit].map(|size| size.le(exact) & size.ge(-exact));
            g.need(Cond::all(sizes), "its limits are too large for its type")?;
            (limit - start).ceil_div(step).max(0)
        }
        _ => {
            let span = t(limit).cast(DType::F64) - t(start).cast(DType::F64);
            let count = g.eval((span / t(step).cast(DType::F64)).map(Unary::Ceil))?;
            g.size_from(count, "count")?.max(0)
        }
    };
    let stash = n.dtype("stash_type")?.filter(|stash| stash.is_float() && dtype.size() == 2);
    let (index, wide) = (g.iota(&count)?, stash.unwrap_or(dtype).widened());
    Ok(g.eval((t(index).cast(wide) * t(step).cast(wide) + t(start).cast(wide)).cast(dtype))?)
}

/// The size that a float scalar was cast from, or its value if that is a small whole number.
fn whole(g: &Graph, x: NodeId) -> Option<Dim> {
    if let Some(value) = g.as_fill(x).map(Scalar::to_f64) {
        return (value.fract() == 0.0 && value.abs() < 1e6).then(|| (value as i64).into());
    }
    match g[x].op {
        Op::Map(Elementwise::Cast(DType::F32 | DType::F64)) => g.as_dims(g[x].args[0])?.pop(),
        Op::Reshape(_) => whole(g, g[x].args[0]),
        _ => None,
    }
}

fn reshape(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let x = n.input(0)?;
    let given = match n.ints("shape") {
        Some(sizes) => sizes.iter().map(|&size| size.into()).collect(),
        None => n.sizes(g, n.input(1)?, "size")?,
    };
    let from = g.shape(x);
    // Arithmetic on the inputs' sizes is never meant as -1, though that can be hard to prove.
    let chosen = |size: &Dim| size.mentions(|atom| matches!(atom, Atom::Select(..)));
    for size in given.iter().filter(|size| size.as_const().is_none() && !chosen(size)) {
        if !depends_on_data(g, size, n.scope.input_symbols) {
            g.need(size.ge(0), "a size is negative")?;
        }
    }
    let inferred: Dim = given.iter().map(|size| Dim::from(size.equals(-1))).sum();
    if inferred.as_const().is_none() && given.contains(&Dim::from(-1)) {
        let others = given.iter().filter(|size| **size != -1);
        g.need(Cond::all(others.map(|size| size.ge(0))), "only one size can be -1")?;
    }
    g.need(inferred.le(1), "only one size can be -1")?;
    let mut shape = g.facts().simplify_all(&given);
    for (axis, size) in shape.iter_mut().enumerate().filter(|_| !n.flag("allowzero")) {
        *size = match from.get(axis) {
            Some(old) => copied(g, n, size, old, &given)?,
            None if *size == 0 => invalid!("there is no axis {axis} to copy"),
            // Other engines fail where such a size turns out to be 0. It has only one meaning.
            None => size.clone(),
        };
    }
    let open: Vec<Cond> = given.iter().map(|n| g.facts().simplify_cond(&n.equals(-1))).collect();
    let settled = shape.iter().zip(&open).map(|(size, open)| Dim::select(open.clone(), 1, size));
    let product: Dim = settled.product();
    g.need(!Cond::any(open.clone()) | product.differs(0), "-1 has no value beside a size of 0")?;
    let rest = g.ty(x).count().floor_div(g.facts().simplify(&product));
    let shape = shape.into_iter().zip(open).map(|(size, open)| Dim::select(open, &rest, size));
    Ok(g.reshape(x, &shape.collect::<Vec<_>>())?)
}

/// The size that Reshape gives an axis: `size`, or `old` where `size` is 0.
fn copied(g: &mut Graph, n: &Node, size: &Dim, old: &Dim, given: &[Dim]) -> Result<Dim> {
    let zero = g.facts().simplify_cond(&size.equals(0));
    if zero == Cond::TRUE {
        return Ok(old.clone());
    }
    if zero == Cond::FALSE || g.facts().assuming(&zero).same(old, &Dim::ZERO) {
        return Ok(size.clone());
    }
    // The copy can keep the number of elements if another size makes up for it, or if the tensor's
    // own shape says nothing of this size.
    let (facts, count) = (g.facts().assuming(&zero), g.ty(n.input(0)?).count());
    // A choice around a size that already has choices would double the time to compile its readers.
    let is_plain = !size.mentions(|atom| matches!(atom, Atom::Select(..)));
    let is_open = |size: &&Dim| **size == -1 && is_plain || facts.same(size, &Dim::ZERO);
    let is_related =
        size.mentions(|atom| matches!(atom, Atom::Sym(_)) && count.mentions(|it| it == atom));
    let may_copy = given.iter().filter(is_open).count() > 1 || !is_related;
    if may_copy || depends_on_data(g, size, n.scope.input_symbols) {
        return Ok(Dim::select(zero, old, size));
    }
    // Otherwise the choice would spread through every later shape.
    g.require(size.differs(0) | old.equals(0))?;
    Ok(size.clone())
}

fn shape(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let shape = g.shape(n.input(0)?);
    let rank = shape.len() as i64;
    let place = |axis: i64| (if axis < 0 { axis + rank } else { axis }).clamp(0, rank) as usize;
    let (start, end) = (place(n.int("start").unwrap_or(0)), place(n.int("end").unwrap_or(rank)));
    Ok(g.dims(&shape[start..end.max(start)])?)
}

fn squeeze(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let x = n.input(0)?;
    let axes = match n.ints_or_input(g, "axes", 1)? {
        Some(axes) if !axes.is_empty() => g.axes(&axes, g.rank(x))?,
        _ => {
            let mut axes = Vec::new();
            for (axis, size) in g.shape(x).iter().enumerate() {
                axes.extend((!n.scope.decide(g, axis, &size.differs(1))?).then_some(axis));
            }
            axes
        }
    };
    Ok(g.squeeze(x, &axes)?)
}

fn unsqueeze(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let x = n.input(0)?;
    let Some(axes) = n.ints_or_input(g, "axes", 1)? else { invalid!("it has no axes") };
    let axes = g.axes(&axes, g.rank(x) + axes.len())?;
    Ok(g.unsqueeze(x, &axes)?)
}
