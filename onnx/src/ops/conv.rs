//! Convolutions: plain, transposed, deformable and causal, and Col2Im.

use anyshape_core::dim::{flatten, unflatten};
use anyshape_graph::{Conv, channels_first, channels_last};

use super::common::divide_evenly;
use super::prelude::*;
use super::taps::{Edge, Filter, Taps};
use super::window::{Window, WindowAxis, image, kernel_shape};
use crate::proto::Attribute;

pub const OPERATORS: &[Operator] = &[
    many("CausalConvWithState", 27, causal),
    many("CausalConvWithState", 1, causal_any_layout)
        .domain(MICROSOFT)
        .note("One spatial axis, and none of the attributes that only a GPU takes."),
    one("Col2Im", 18, col2im),
    one("Conv", 1, |g, n| in_floats(g, n, 2, convolve)),
    one("ConvTranspose", 1, |g, n| in_floats(g, n, 2, transposed)),
    one("ConvTransposeWithDynamicPads", 1, transposed_with_pads)
        .domain(MICROSOFT)
        .note("The pads must be known on import."),
    one("DeformConv", 19, |g, n| in_floats(g, n, 3, deformed)),
];

type Convolution = fn(&mut Graph, &Node, NodeId, NodeId) -> Result<NodeId>;

/// Convolves the first two operands, and adds the one at position `bias`.
fn in_floats(g: &mut Graph, n: &Node, bias: usize, convolution: Convolution) -> Result<NodeId> {
    let [x, w] = n.inputs()?;
    let (dtype, x, w) = (g.dtype(x), g.widen(x)?, g.widen(w)?);
    let y = convolution(g, n, x, w)?;
    let y = add_bias(g, y, n.optional(bias)?)?;
    Ok(g.cast(y, dtype)?)
}

/// Adds one value to each channel.
pub fn add_bias(g: &mut Graph, y: NodeId, bias: Option<NodeId>) -> Result<NodeId> {
    let Some(bias) = bias else { return Ok(y) };
    let mut shape = vec![Dim::ONE; g.rank(y) - 1];
    shape[0] = g.shape(y).swap_remove(1);
    let (bias, dtype) = (g.reshape(bias, &shape)?, g.dtype(y));
    Ok(g.eval(t(y) + t(bias).cast(dtype))?)
}

/// The sizes of a convolution's weights.
struct Filters {
    groups: Dim,
    /// The size of the first axis within one group.
    rows: Dim,
    /// The size of the second axis.
    depth: Dim,
    kernel: Vec<Dim>,
}

impl Filters {
    fn of(g: &mut Graph, n: &Node, w: NodeId) -> Result<Self> {
        let (all, depth, kernel) = image(g, w)?;
        if n.ints("kernel_shape").is_some_and(|sizes| !sizes.is_empty()) {
            let stated = kernel_shape(n)?;
            let same = Cond::all(stated.iter().zip(&kernel).map(|(a, b)| a.equals(b)));
            g.need(
                same & (stated.len() == kernel.len()).into(),
                "`kernel_shape` is not that of its weights",
            )?;
        }
        let has_pads = n.ints("pads").unwrap_or_default().iter().any(|&amount| amount != 0);
        let is_automatic = !matches!(n.string("auto_pad"), None | Some("" | "NOTSET"));
        ensure!(!(has_pads && is_automatic), "it cannot have both `pads` and `auto_pad`");
        let groups = n.int("group").unwrap_or(1).into();
        Ok(Self { rows: divide_evenly(g, &all, &groups)?, groups, depth, kernel })
    }

    /// The window over `x`, whose channels must be those that the filters read.
    fn window(&self, g: &mut Graph, n: &Node, x: NodeId) -> Result<Window> {
        let (_, channels, sizes) = image(g, x)?;
        g.need(channels.equals(&self.groups * &self.depth), "its weights are for other channels")?;
        Window::over(g, n, &sizes, &self.kernel)
    }

    /// The shape of a stack of matrices, one for each group. A single group has no axis.
    fn stack(&self, batch: &[Dim], matrix: [Dim; 2]) -> Vec<Dim> {
        let group = (self.groups != 1).then(|| self.groups.clone());
        batch.iter().cloned().chain(group).chain(matrix).collect()
    }
}

/// If `x` is an image with zeros put around it, that image and how many come before it on each axis.
/// A convolution reads zeros outside its image anyway, so it can do without the copy.
fn without_zeros(g: &Graph, x: NodeId) -> Option<(NodeId, Vec<Dim>)> {
    let (Op::Pad { before, .. }, &[image, value]) = (&g[x].op, &g[x].args[..]) else { return None };
    let (inner, outer) = (g.shape(image), g.shape(x));
    let only_grows = |axis: usize| match axis {
        0 | 1 => before[axis] == 0 && inner[axis] == outer[axis],
        _ => g.facts().proves(&(before[axis].ge(0) & outer[axis].ge(&before[axis] + &inner[axis]))),
    };
    let is_zero = g.as_fill(value)?.bits() == 0;
    (is_zero && (0..outer.len()).all(only_grows)).then(|| (image, before[2..].to_vec()))
}

/// The node's convolution of `x` with `w`, which have one type.
pub fn convolve(g: &mut Graph, n: &Node, x: NodeId, w: NodeId) -> Result<NodeId> {
    let filters = Filters::of(g, n, w)?;
    let window = filters.window(g, n, x)?;
    let each =
        |of: fn(&WindowAxis) -> i64| window.0.iter().map(|slide| of(slide) as usize).collect();
    let (x, padded) = without_zeros(g, x).unwrap_or((x, vec![Dim::ZERO; window.0.len()]));
    let conv = Conv {
        strides: each(|slide| slide.stride),
        dilations: each(|slide| slide.dilation),
        before: window.0.iter().zip(padded).map(|(slide, more)| more + &slide.pads[0]).collect(),
        sizes: window.counts(),
        groups: n.int("group").unwrap_or(1) as usize,
    };
    Ok(g.add(Op::Conv(conv), &[x, w])?)
}

/// On one axis of a transposed convolution, offsets within a stride that equally many taps fall on.
#[derive(Clone, Copy)]
struct Phases {
    first: i64,
    count: i64,
    taps: i64,
}

/// The outputs of a transposed convolution at these phases, as `[batch, places.., phases.., filters]`.
/// The axes after those `chosen` have all their phases.
fn at_phases(
    g: &mut Graph,
    [x, w]: [NodeId; 2],
    window: &Window,
    chosen: &[Phases],
) -> Result<NodeId> {
    let (axes, filters) = (window.0.len(), g.shape(w));
    if let Some(slide) = window.0.get(chosen.len()) {
        let kernel = slide.kernel.as_const().expect("the caller checked that it is fixed");
        let (taps, longer) = (kernel / slide.stride, kernel % slide.stride);
        let runs = [
            Phases { first: 0, count: longer, taps: taps + 1 },
            Phases { first: longer, count: slide.stride - longer, taps },
        ];
        let runs = runs.into_iter().filter(|run| run.count > 0);
        let parts = runs.map(|run| at_phases(g, [x, w], window, &[chosen, &[run]].concat()));
        let parts: Vec<NodeId> = parts.collect::<Result<_>>()?;
        return Ok(g.concat(&parts, 1 + axes + chosen.len())?);
    }
    let counts: Vec<Dim> = chosen.iter().map(|run| run.count.into()).collect();
    let taps: Vec<Dim> = chosen.iter().map(|run| run.taps.into()).collect();
    let sorted = g.compute(&[&counts, &filters[1..2], &filters[..1], &taps].concat(), |s, i| {
        let tap = |axis: usize| {
            let phase = &i[axis] + chosen[axis].first;
            (&taps[axis] - 1 - &i[axes + 2 + axis]) * window.0[axis].stride + phase
        };
        s.load(
            w,
            [vec![i[axes + 1].clone(), i[axes].clone()], (0..axes).map(tap).collect()].concat(),
        )
    })?;
    let count = counts.iter().product::<Dim>() * &filters[1];
    let w = g.reshape(sorted, &[&[count, filters[0].clone()], &taps[..]].concat())?;
    let places = |slide: &WindowAxis| (&slide.size + &slide.pads[0]).ceil_div(slide.stride);
    let sizes: Vec<Dim> = window.0.iter().map(places).collect();
    let shape = [&g.shape(x)[..1], &sizes, &counts, &filters[1..2]].concat();
    let before = taps.iter().map(|count| count - 1).collect();
    let conv = Conv { strides: vec![1; axes], dilations: vec![1; axes], before, sizes, groups: 1 };
    let y = g.add(Op::Conv(conv), &[x, w])?;
    let y = g.transpose(y, &channels_last(axes + 2))?;
    Ok(g.reshape(y, &shape)?)
}

/// A transposed convolution as plain ones. The outputs at each offset within a stride are a
/// convolution with every stride-th tap, and those are interleaved.
fn by_phases(g: &mut Graph, [x, w]: [NodeId; 2], window: &Window) -> Result<NodeId> {
    let (axes, y) = (window.0.len(), at_phases(g, [x, w], window, &[])?);
    let shape = g.shape(y);
    let paired = (1..=axes).flat_map(|axis| [axis, axis + axes]);
    let y =
        g.transpose(y, &[0].into_iter().chain(paired).chain([2 * axes + 1]).collect::<Vec<_>>())?;
    let whole: Vec<Dim> = (1..=axes).map(|axis| &shape[axis] * &shape[axis + axes]).collect();
    let mut y = g.reshape(y, &[&shape[..1], &whole, &shape[2 * axes + 1..]].concat())?;
    for (axis, slide) in window.0.iter().enumerate() {
        y = g.part(y, axis + 1, &slide.pads[0], &slide.size)?;
    }
    Ok(g.transpose(y, &channels_first(axes + 2))?)
}

/// ConvTranspose. In the general case, one matmul gives what each input element adds to each
/// output, and a gather sums those.
fn transposed(g: &mut Graph, n: &Node, x: NodeId, w: NodeId) -> Result<NodeId> {
    let (filters, (batch, channels, counts)) = (Filters::of(g, n, w)?, image(g, x)?);
    g.need(channels.equals(&filters.groups * &filters.rows), "its weights are for other channels")?;
    let window = Window::taking(g, n, &counts, &filters.kernel)?;
    let regular = |slide: &WindowAxis| {
        slide.dilation == 1
            && slide.kernel.as_const().is_some_and(|size| size >= slide.stride)
            && g.facts().proves(&slide.pads[0].ge(0))
    };
    if filters.groups == 1 && window.0.iter().all(regular) {
        return by_phases(g, [x, w], &window);
    }
    // With the channels last, as around any convolution, each sum is of whole vectors.
    let (rank, taps) = (g.rank(x), filters.kernel.iter().product::<Dim>());
    let (groups, rows, depth) = (&filters.groups, &filters.rows, &filters.depth);
    let (x, places) = (g.transpose(x, &channels_last(rank))?, counts.iter().product::<Dim>());
    let w = g.reshape(w, &[groups, rows, depth, &taps].map(Dim::clone))?;
    let shape = [vec![batch.clone()], window.sizes(), vec![groups * depth]].concat();
    let zero = Scalar::int(g.dtype(x), 0);
    let y = if *rows == 1 && *depth == 1 {
        let w = g.reshape(w, &[groups.clone(), taps])?;
        let w = g.transpose(w, &[1, 0])?;
        g.compute(&shape, |s, i| {
            window.overlap_sum(s, &i[1..rank - 1], zero, &|place, tap| {
                s.load(x, [&i[..1], place, &i[rank - 1..]].concat())
                    * s.load(w, [flatten(tap, &filters.kernel), i[rank - 1].clone()])
            })
        })?
    } else {
        let w = g.transpose(w, &[0, 1, 3, 2])?;
        let w = g.reshape(w, &filters.stack(&[], [rows.clone(), &taps * depth]))?;
        let x = g.reshape(x, &[&batch * &places, groups.clone(), rows.clone()])?;
        let x = g.transpose(x, &[1, 0, 2])?;
        let x = g.reshape(x, &filters.stack(&[], [&batch * &places, rows.clone()]))?;
        let shares = g.matmul(x, w)?;
        let shares = g.reshape(shares, &[groups.clone(), batch, places, taps, depth.clone()])?;
        g.compute(&shape, |s, i| {
            let filter = unflatten(&i[rank - 1], &[groups.clone(), depth.clone()]);
            window.overlap_sum(s, &i[1..rank - 1], zero, &|place, tap| {
                let (place, tap) = (flatten(place, &counts), flatten(tap, &filters.kernel));
                s.load(shares, [filter[0].clone(), i[0].clone(), place, tap, filter[1].clone()])
            })
        })?
    };
    Ok(g.transpose(y, &channels_first(rank))?)
}

/// Makes images of `columns`, which hold a value for each plane, tap and place of the window.
fn sum_overlaps(
    g: &mut Graph,
    columns: NodeId,
    planes: [Dim; 2],
    window: &Window,
) -> Result<NodeId> {
    let columns =
        g.reshape(columns, &[&planes[..], &window.kernel(), &window.counts()].concat())?;
    let zero = Scalar::int(g.dtype(columns), 0);
    Ok(g.compute(&[&planes[..], &window.sizes()].concat(), |s, i| {
        window.overlap_sum(s, &i[2..], zero, &|place, tap| {
            s.load(columns, [&i[..2], tap, place].concat())
        })
    })?)
}

fn col2im(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let [x, sizes, kernel] = n.inputs()?;
    let (sizes, kernel) = (n.sizes(g, sizes, "image")?, n.sizes(g, kernel, "block")?);
    let (window, [batch, rows, places]) = (Window::over(g, n, &sizes, &kernel)?, g.sizes(x)?);
    g.need(
        places.equals(window.counts().iter().product::<Dim>()),
        "it needs a column for each block",
    )?;
    let (channels, wide) = (divide_evenly(g, &rows, &kernel.iter().product())?, g.widen(x)?);
    let images = sum_overlaps(g, wide, [batch, channels], &window)?;
    Ok(g.cast(images, g.dtype(x))?)
}

fn deformed(g: &mut Graph, n: &Node, x: NodeId, w: NodeId) -> Result<NodeId> {
    let filters = Filters::of(g, n, w)?;
    let (window, (batch, channels, sizes)) = (filters.window(g, n, x)?, image(g, x)?);
    let (kernel, counts) = (window.kernel(), window.counts());
    let sets = Dim::from(n.int("offset_group").unwrap_or(1));
    let (shared, dtype) = (divide_evenly(g, &channels, &sets)?, g.dtype(x));
    let (outer, area) = ([batch.clone(), sets], kernel.iter().product::<Dim>());
    // Every axis stays apart until the product: quotients by symbolic sizes are slow to simplify.
    let shape = [&outer[..], &kernel, &counts].concat();
    let places = 2 + kernel.len();
    let offsets = [&shape[..places], &[sizes.len().into()], &counts].concat();
    let offsets = g.reshape(n.input(2)?, &offsets)?;
    let mask = n.optional(4)?.map(|mask| g.reshape(mask, &shape)).transpose()?;
    let mut taps = Vec::new();
    for (axis, slide) in window.0.iter().enumerate() {
        let position = g.compute(&shape, |s, i| {
            let regular = slide.source(&i[places + axis], &i[2 + axis]);
            let offset = s.load(offsets, [&i[..places], &[axis.into()], &i[places..]].concat());
            Expr::Dim(regular).cast(dtype) + offset.cast(dtype)
        })?;
        taps.push(Taps::around(g, position, Filter::Linear, &slide.size, Edge::Zero)?);
    }
    let x = g.reshape(x, &[&outer[..], std::slice::from_ref(&shared), &sizes].concat())?;
    let patches = g.compute(&[&outer[..], &[shared], &shape[2..]].concat(), |s, i| {
        let at = [&i[..2], &i[3..]].concat();
        let value = Taps::sum_all(&taps, s, &at, &|found| s.load(x, [&i[..3], found].concat()));
        mask.into_iter().fold(value, |value, mask| value * s.load(mask, &at[..]).cast(dtype))
    })?;
    let (length, batch) = (&filters.depth * area, [batch]);
    let patches =
        g.reshape(patches, &filters.stack(&batch, [length.clone(), counts.iter().product()]))?;
    let w = g.reshape(w, &filters.stack(&[], [filters.rows.clone(), length]))?;
    let product = g.matmul(w, patches)?;
    Ok(g.reshape(product, &[&batch[..], &[&filters.groups * &filters.rows], &counts].concat())?)
}

fn causal(g: &mut Graph, n: &Node) -> Result<Vec<NodeId>> {
    let [x, w] = n.inputs()?;
    let ([batch, channels, length], [_, _, kernel]) = (g.sizes(x)?, g.sizes(w)?);
    let (dtype, dilation) = (g.dtype(x), n.int("dilation").unwrap_or(1));
    g.need(kernel.ge(1) & (dilation >= 1).into(), "its kernel and dilation must be at least 1")?;
    let w = g.reshape(w, &[channels.clone(), kernel.clone()])?;
    let history = [batch, channels, (&kernel - 1) * dilation];
    let past = match n.optional(3)? {
        Some(past) => g.reshape(past, &history)?,
        None => g.fill(Scalar::int(dtype, 0), &history)?,
    };
    let (joined, wide) = (g.concat(&[past, x], 2)?, dtype.widened());
    let y = g.compute(&g.shape(x), |s, i| {
        s.reduce(Binary::Add, &kernel, |tap| {
            let value = s.load(joined, [i[0].clone(), i[1].clone(), &i[2] + &tap * dilation]);
            value.cast(wide) * s.load(w, [i[1].clone(), tap]).cast(wide)
        })
    })?;
    let y = t(add_bias(g, y, n.optional(2)?)?);
    let y = causal_activation(n, y)?;
    Ok(vec![g.eval(y.cast(dtype))?, g.part(joined, 2, &length, &history[2])?])
}

/// Applies the `activation` of a causal convolution.
pub fn causal_activation(n: &Node, y: Term) -> Result<Term> {
    Ok(match n.string("activation").unwrap_or("none") {
        "none" => y,
        "silu" | "swish" => &y * y.map(Func::Sigmoid),
        other => invalid!("there is no activation `{other}`"),
    })
}

/// ONNX Runtime's CausalConvWithState, which may have its channels last, in any number of axes.
fn causal_any_layout(g: &mut Graph, n: &Node) -> Result<Vec<NodeId>> {
    let extended = [
        "input_channel_offset",
        "input_channels",
        "state_length",
        "state_update_capacity",
        "state_window",
    ];
    let changed = [("ndim", 1), ("state_channels_last", -1)]
        .into_iter()
        .chain(extended.map(|name| (name, 0)));
    if let Some((name, _)) =
        changed.into_iter().find(|&(name, usual)| n.int(name).unwrap_or(usual) != usual)
    {
        unsupported!("`{name}` is not supported");
    }
    if !n.flag("channels_last") {
        return causal(g, n);
    }
    let shape = g.shape(n.input(0)?);
    let [x, past] = [0, 3].map(|position| -> Result<_> {
        let Some(x) = n.optional(position)? else { return Ok(None) };
        let [batch, length, channels @ ..] = &g.shape(x)[..] else {
            invalid!("it needs a sequence axis")
        };
        let merged = g.reshape(x, &[batch.clone(), length.clone(), channels.iter().product()])?;
        Ok(Some(g.transpose(merged, &[0, 2, 1])?))
    });
    let outputs = causal(g, &n.with_inputs([x?, n.optional(1)?, n.optional(2)?, past?]))?;
    let restore = |y| {
        let y = g.transpose(y, &[0, 2, 1])?;
        Ok(g.reshape(y, &replaced(&shape, 1, g.shape(y).swap_remove(1)))?)
    };
    outputs.into_iter().map(restore).collect()
}

fn transposed_with_pads(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let ints = n.ints_or_input(g, "pads", 2)?.unwrap_or_default();
    let pads = [Attribute { name: "pads".into(), ints, ..Attribute::default() }];
    in_floats(g, &n.with_attributes(&pads), 3, transposed)
}
