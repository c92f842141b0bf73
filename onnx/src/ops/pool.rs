//! Pooling.

use anyshape_core::dim::{flatten, unflatten};

use super::prelude::*;
use super::window::{Window, WindowAxis, image, kernel_shape};

pub const OPERATORS: &[Operator] = &[
    one("AveragePool", 1, |g, n| average(g, n, false)).note(
        "What `ceil_mode` lets a window overhang is not counted as padding, as in ONNX Runtime.",
    ),
    one("GlobalAveragePool", 1, |g, n| Ok(g.mean(n.input(0)?, &image_axes(g, n)?)?)),
    one("GlobalLpPool", 2, |g, n| {
        lp(g, n, |g, n, x| Ok(g.reduce(Binary::Add, x, &image_axes(g, n)?)?))
    }),
    one("GlobalMaxPool", 1, |g, n| Ok(g.reduce(Binary::Max, n.input(0)?, &image_axes(g, n)?)?)),
    one("LRN", 1, local_response),
    one("LpPool", 2, |g, n| lp(g, n, |g, n, x| Ok(pool(g, n, Binary::Add, x)?.0))),
    many("MaxPool", 1, max).note("A window with a NaN gives NaN."),
    one("MaxUnpool", 9, unpool),
];

fn image_axes(g: &Graph, n: &Node) -> Result<Vec<usize>> {
    Ok((2..g.rank(n.input(0)?)).collect())
}

/// Reduces each of the node's windows over `x`.
fn pool(g: &mut Graph, n: &Node, op: Binary, x: NodeId) -> Result<(NodeId, Window)> {
    let (batch, channels, sizes) = image(g, x)?;
    let window = Window::over(g, n, &sizes, &kernel_shape(n)?)?;
    let padding = op.identity(g.dtype(x)).expect("sums and maxima have one");
    let mut y = x;
    for part in window.in_passes() {
        y =
            g.compute(&[vec![batch.clone(), channels.clone()], part.counts()].concat(), |s, i| {
                s.reduce_all(op, &part.reach(), &|tap| {
                    part.read_at([&i[2..], tap], padding, |at| s.load(y, [&i[..2], at].concat()))
                })
            })?;
    }
    Ok((y, window))
}

/// Average pooling. With `counts_overhang`, what `ceil_mode` adds to the image counts as padding.
pub fn average(g: &mut Graph, n: &Node, counts_overhang: bool) -> Result<NodeId> {
    let (x, wide) = (n.input(0)?, g.widen(n.input(0)?)?);
    let ((total, window), dtype) = (pool(g, n, Binary::Add, wide)?, g.dtype(wide));
    // On each axis, the taps that count are a run, so there is no need to visit them.
    let counted = g.compute(&window.counts(), |_, place| {
        let run = |(slide, place): (&WindowAxis, &Dim)| {
            let (start, end) = match n.flag("count_include_pad") {
                true => (-&slide.pads[0], &slide.size + &slide.pads[1]),
                false => (Dim::ZERO, slide.size.clone()),
            };
            let taps_before = |bound: Dim| {
                (bound - slide.source(place, &Dim::ZERO))
                    .ceil_div(slide.dilation)
                    .max(0)
                    .min(&slide.kernel)
            };
            Expr::Dim(taps_before(end) - taps_before(start)).cast(dtype)
        };
        window.0.iter().zip(place).map(run).reduce(|a, b| a * b).expect("an image has an axis")
    })?;
    let is_counted = !n.flag("ceil_mode") || counts_overhang && n.flag("count_include_pad");
    let whole = |slide: &WindowAxis| n.flag("count_include_pad") || slide.pads == [0, 0];
    let divisor = match is_counted && window.0.iter().all(whole) {
        true => t(window.kernel().iter().product::<Dim>()),
        false => t(counted),
    };
    Ok(g.eval((t(total) / divisor).cast(g.dtype(x)))?)
}

fn lp(
    g: &mut Graph,
    n: &Node,
    sum: fn(&mut Graph, &Node, NodeId) -> Result<NodeId>,
) -> Result<NodeId> {
    let (x, p) = (n.input(0)?, n.float("p").unwrap_or(2.0));
    ensure!(p.is_normal() && p > 0.0, "`p` must be positive");
    let powers = t(g.widen(x)?).map(Unary::Abs).with(Elementwise::Pow, p);
    let powers = g.eval(powers)?;
    let total = t(sum(g, n, powers)?);
    let root =
        if p == 2.0 { total.map(Unary::Sqrt) } else { total.with(Elementwise::Pow, 1.0 / p) };
    Ok(g.eval(root.cast(g.dtype(x)))?)
}

fn max(g: &mut Graph, n: &Node) -> Result<Vec<NodeId>> {
    let x = n.input(0)?;
    let (y, window) = pool(g, n, Binary::Max, x)?;
    if !n.wants(1) {
        return Ok(vec![y]);
    }
    // The first match in the window is the one with the least position.
    let (shape, none) = (g.shape(x), Scalar::from(i64::MAX));
    let first = g.compute(&g.shape(y), |s, i| {
        s.reduce_all(Binary::Min, &window.reach(), &|tap| {
            window.read_at([&i[2..], tap], none, |at| {
                let at = [&i[..2], at].concat();
                let equal = Expr::map(Compare::Eq, [s.load(x, &at[..]), s.load(y, i)]);
                let nan = Expr::map(Compare::Ne, [s.load(x, &at[..]), s.load(x, &at[..])]);
                let choices = [
                    Expr::map(Binary::Or, [equal, nan]),
                    Expr::Dim(flatten(&at, &shape)),
                    Expr::Const(none),
                ];
                Expr::map(Elementwise::Select, choices)
            })
        })
    })?;
    if !n.flag("storage_order") {
        return Ok(vec![y, g.eval(t(first).equals(none).select(-1.0, first))?]);
    }
    let by_columns = g.compute(&g.shape(y), |s, i| {
        s.lookup(s.load(first, i), &shape.iter().product(), false, |position| {
            let (mut at, mut shape) = (unflatten(&position, &shape), shape.clone());
            at[2..].reverse();
            shape[2..].reverse();
            Expr::Dim(flatten(&at, &shape))
        })
    })?;
    Ok(vec![y, by_columns])
}

fn unpool(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let [x, positions] = n.inputs()?;
    let (batch, channels, counts) = image(g, x)?;
    let shape = match n.optional(2)? {
        Some(shape) => n.sizes(g, shape, "size")?,
        None => [vec![batch, channels], Window::taking(g, n, &counts, &kernel_shape(n)?)?.sizes()]
            .concat(),
    };
    g.need(Cond::all(shape.iter().map(|size| size.ge(0))), "a size cannot be negative")?;
    let (count, zeros) =
        (g.ty(x).count(), g.fill(Scalar::int(g.dtype(x), 0), &[shape.iter().product()])?);
    let (positions, values) =
        (g.reshape(positions, &[count.clone(), Dim::ONE])?, g.reshape(x, &[count])?);
    let flat = g.add(Op::Scatter(None), &[zeros, positions, values])?;
    Ok(g.reshape(flat, &shape)?)
}

fn local_response(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let (x, size) = (n.input(0)?, n.required("size", Node::int)?);
    ensure!(size >= 1 && g.rank(x) >= 2, "it needs channels, and a `size` of at least 1");
    let (wide, shape) = (g.widen(x)?, g.shape(x));
    let (squares, zero) = (g.eval(t(wide) * wide)?, Scalar::int(g.dtype(wide), 0));
    let total = g.compute(&shape, |s, i| {
        s.reduce(Binary::Add, &size.into(), |k| {
            let mut at = i.to_vec();
            at[1] = &i[1] + k - (size - 1) / 2;
            Expr::choose(at[1].within(&shape[1]), s.load(squares, at), Expr::Const(zero))
        })
    })?;
    let (alpha, beta) = (n.float("alpha").unwrap_or(1e-4), n.float("beta").unwrap_or(0.75));
    let base = t(total) * (alpha / size as f64) + n.float("bias").unwrap_or(1.0);
    Ok(g.eval((t(wide) / base.with(Elementwise::Pow, beta)).cast(g.dtype(x)))?)
}
