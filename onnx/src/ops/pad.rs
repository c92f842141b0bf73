//! Padding and cropping.

use super::prelude::*;

pub const OPERATORS: &[Operator] = &[
    one("CenterCropPad", 18, center_crop_pad),
    one("Pad", 2, pad).note("Negative amounts crop, before any edge is repeated or reflected."),
];

fn chosen_axes(g: &Graph, x: NodeId, axes: Option<Vec<i64>>) -> Result<Vec<usize>> {
    axes.map_or(Ok((0..g.rank(x)).collect()), |axes| Ok(g.axes(&axes, g.rank(x))?))
}

fn center_crop_pad(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let [x, sizes] = n.inputs()?;
    let axes = chosen_axes(g, x, n.ints("axes").map(<[i64]>::to_vec))?;
    let sizes = g.reshape(sizes, &[axes.len().into()])?;
    let (mut before, mut shape) = (vec![Dim::ZERO; g.rank(x)], g.shape(x));
    for (axis, size) in axes.into_iter().zip(n.sizes(g, sizes, "size")?) {
        before[axis] = (&size - &shape[axis]).trunc_div(2);
        shape[axis] = size;
    }
    let zero = g.scalar(Scalar::int(g.dtype(x), 0));
    Ok(g.add(Op::Pad { before, shape }, &[x, zero])?)
}

fn pad(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let mut x = n.input(0)?;
    let axes = chosen_axes(g, x, n.ints_or_input(g, "axes", 3)?)?;
    let pads = n.sizes_or_input(g, "pads", 1)?.unwrap_or_default();
    ensure!(pads.len() == 2 * axes.len(), "it needs two amounts for each of {} axes", axes.len());
    let amounts = axes.iter().zip(&pads).zip(&pads[axes.len()..]);
    let source: Source = match n.string("mode").unwrap_or("constant") {
        "constant" => {
            let (mut starts, mut shape) = (vec![Dim::ZERO; g.rank(x)], g.shape(x));
            for ((&axis, before), after) in amounts {
                (starts[axis], shape[axis]) = (before.clone(), before + &shape[axis] + after);
            }
            let value = match n.optional(2)?.filter(|&value| g.ty(value).count() != 0) {
                Some(value) => g.only(value)?,
                None => g.scalar(Scalar::float(g.dtype(x), n.float("value").unwrap_or(0.0))),
            };
            return Ok(g.add(Op::Pad { before: starts, shape }, &[x, value])?);
        }
        "edge" => [|i, _| i.clone(); 2],
        "reflect" => [
            |i, length| i.max(-i).min(length * 2 - 2 - i),
            |i, length| {
                let period = (length * 2 - 2).max(1);
                i.modulo(&period).min(&period - i.modulo(&period))
            },
        ],
        "wrap" => [
            |i, length| Dim::select(i.lt(0), i + length, i - length),
            |i, length| i.modulo(length.max(1)),
        ],
        other => invalid!("there is no mode `{other}`"),
    };
    for ((&axis, before), after) in amounts {
        x = extend(g, x, axis, [before, after], source)?;
    }
    Ok(x)
}

/// For an index outside an axis of some length, where to read instead. It is then clamped. The first
/// formula needs no division, and holds for amounts below the length.
type Source = [fn(&Dim, &Dim) -> Dim; 2];

fn extend(
    g: &mut Graph,
    x: NodeId,
    axis: usize,
    pads: [&Dim; 2],
    source: Source,
) -> Result<NodeId> {
    let mut shape = g.shape(x);
    let length = g.facts().simplify(&(&shape[axis] + pads[0].min(0) + pads[1].min(0)));
    let x = g.part(x, axis, &-pads[0].min(0), &length)?;
    let [before, after] = pads.map(|amount| g.facts().simplify(&amount.max(0)));
    if before == 0 && after == 0 {
        return Ok(x);
    }
    g.need(length.ge(1) | (&before + &after).equals(0), "it cannot extend an empty axis")?;
    shape[axis] = &before + &length + &after;
    let is_near = before.lt(&length) & after.lt(&length);
    Ok(g.compute(&shape, |s, i| {
        let inner = &i[axis] - before;
        let read = |at: Dim| s.load(x, replaced(i, axis, at));
        let [near, far] = source.map(|it| read(it(&inner, &length).max(0).min(&length - 1)));
        let border = if near == far { near } else { Expr::choose(is_near, near, far) };
        Expr::choose(inner.within(&length), read(inner), border)
    })?)
}
