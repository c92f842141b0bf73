//! Resize and Upsample, one axis at a time. Source coordinates are computed in small tables.

use super::prelude::*;
use super::taps::{Edge, Filter, Taps, interpolation_type};

pub const OPERATORS: &[Operator] = &[
    one("Resize", 10, resize)
        .note("A size times a scale is rounded to `f32` before its floor is taken. `nearest` finds its pixels in `f32`, as ONNX Runtime does."),
    one("Upsample", 7, resize),
];

/// As in ONNX Runtime, a coordinate within a millionth of a tie between two pixels is one.
const HALF: f64 = 0.5 + 1e-6;

/// How one axis is resized.
struct AxisResize {
    axis: usize,
    from: Dim,
    to: Dim,
    /// The scale as `f64` numerator and denominator. Dividing last keeps whole coordinates whole.
    scale: [Term; 2],
    /// The scale, if it is a whole number that is known.
    whole: Option<i64>,
    /// The start and end of the part that is read, as fractions.
    crop: Option<[Term; 2]>,
}

fn real(g: &mut Graph, size: &Dim) -> Result<Term> {
    Ok(t(g.dim(size)?).cast(DType::F64))
}

/// The `count` elements of a list, each as a scalar.
fn elements(g: &mut Graph, list: NodeId, count: usize) -> Result<Vec<NodeId>> {
    g.need(g.ty(list).count().equals(count), &format!("it needs a list of {count} values"))?;
    let list = g.reshape(list, &[count.into()])?;
    (0..count).map(|at| Ok(g.compute(&[], |s, _| s.load(list, [at.into()]))?)).collect()
}

/// Whether the node is Upsample, or Resize before opset 11, which have no attributes for
/// coordinates or rounding.
fn is_early(n: &Node) -> bool {
    n.opset < 11 || n.proto.op_type == "Upsample"
}

fn transform<'m>(n: &Node<'_, 'm>) -> &'m str {
    n.string("coordinate_transformation_mode").unwrap_or(if is_early(n) {
        "asymmetric"
    } else {
        "half_pixel"
    })
}

fn resize(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let x = n.input(0)?;
    let filter = match n.string("mode").unwrap_or("nearest") {
        "nearest" => Filter::Nearest,
        "linear" | "bilinear" => Filter::Linear,
        "cubic" => Filter::Cubic(n.float("cubic_coeff_a").unwrap_or(-0.75)),
        other => invalid!("there is no mode `{other}`"),
    };
    let (dtype, mut stretches) = (g.dtype(x), stretches(g, n, x)?);
    stretches.retain(|stretch| stretch.whole != Some(1) || stretch.crop.is_some());
    let mixes = filter != Filter::Nearest && !stretches.is_empty();
    let mut y = if mixes { g.cast(x, interpolation_type(dtype))? } else { x };
    // ONNX Runtime and PyTorch pick every pixel once if no size changes, whatever the scales.
    let is_copy =
        Cond::all(stretches.iter().map(|it| it.to.equals(&it.from) & it.crop.is_none().into()));
    let mut outside = None;
    // The last axis needs gathers, so it goes first, while an image that grows is still small.
    for stretch in stretches.iter().rev() {
        let positions = stretch.positions(g, n, filter)?;
        y = match filter {
            Filter::Nearest => stretch.pick(g, n, y, positions, &is_copy)?,
            _ => stretch.mix(g, n, y, positions, filter)?,
        };
        if stretch.crop.is_some() {
            let later: Vec<usize> = (1..g.rank(x) - stretch.axis).collect();
            let at = t(g.unsqueeze(positions, &later)?);
            outside = Some(
                outside.into_iter().fold(at.lt(0.0) | at.gt(&stretch.from - 1), |a, b: Term| a | b),
            );
        }
    }
    let y = if mixes && dtype.is_int() { t(y).map(Unary::Round) } else { t(y) }.cast(dtype);
    let beyond = n.float("extrapolation_value").unwrap_or(0.0);
    Ok(g.eval(outside.map_or(y.clone(), |outside| outside.select(beyond, y)))?)
}

fn stretches(g: &mut Graph, n: &Node, x: NodeId) -> Result<Vec<AxisResize>> {
    let shape = g.shape(x);
    let axes =
        n.ints("axes").map_or(Ok((0..shape.len()).collect()), |axes| g.axes(axes, shape.len()))?;
    // Opset 11 has no way to leave an operand out, but to make it empty.
    let given = |g: &Graph, position| -> Result<_> {
        Ok(n.optional(position)?.filter(|&x| g.ty(x).count() != 0))
    };
    let scales = match n.floats("scales") {
        Some(scales) => Some(g.constant(Tensor::new(&[scales.len()], scales)?)),
        None => given(g, if is_early(n) { 1 } else { 2 })?,
    };
    let mut stretches = match (given(g, 3)?, scales) {
        (Some(sizes), scales) => {
            let count = scales.map_or(Dim::ZERO, |scales| g.ty(scales).count());
            g.need(count.equals(0), "it cannot have both scales and sizes")?;
            to_sizes(g, n, &shape, &axes, sizes)?
        }
        (None, Some(scales)) => {
            let scales = elements(g, scales, axes.len())?.into_iter().zip(&axes);
            scales
                .map(|(scale, &axis)| by_scale(g, axis, &shape[axis], scale))
                .collect::<Result<_>>()?
        }
        (None, None) => invalid!("it needs scales or sizes"),
    };
    if transform(n) == "tf_crop_and_resize" {
        let bounds = elements(g, n.input(1)?, 2 * axes.len())?;
        for (position, stretch) in stretches.iter_mut().enumerate() {
            let ends = [bounds[position], bounds[axes.len() + position]];
            let all = ends.map(|end| g.as_fill(end).map(Scalar::to_f64)) == [Some(0.0), Some(1.0)];
            stretch.crop =
                (!all || stretch.whole != Some(1)).then(|| ends.map(|end| t(end).cast(DType::F64)));
        }
    }
    stretches.sort_by_key(|stretch| stretch.axis);
    Ok(stretches)
}

fn by_scale(g: &mut Graph, axis: usize, from: &Dim, scale: NodeId) -> Result<AxisResize> {
    /// A multiple of one over this times any likely size is exact, so the size can stay symbolic.
    const FINEST: i64 = 64;
    let known = g.as_fill(scale).map(Scalar::to_f64);
    ensure!(known.is_none_or(|scale| scale > 0.0 && scale < 1e9), "a scale is out of range");
    let multiple =
        |of: i64| known.map(|x| x * of as f64).filter(|x| x.fract() == 0.0).map(|x| x as i64);
    let to = match multiple(FINEST) {
        Some(parts) => (from * parts).floor_div(FINEST),
        None => {
            let size = g.eval((t(scale).cast(DType::F32) * from).map(Unary::Floor))?;
            g.size_from(size, "resized")?
        }
    };
    let scale = [t(scale).cast(DType::F64), t(Scalar::from(1.0f64))];
    Ok(AxisResize { axis, from: from.clone(), to, scale, whole: multiple(1), crop: None })
}

fn to_sizes(
    g: &mut Graph,
    n: &Node,
    shape: &[Dim],
    axes: &[usize],
    sizes: NodeId,
) -> Result<Vec<AxisResize>> {
    g.need(g.ty(sizes).count().equals(axes.len()), "it needs a size for each axis")?;
    let sizes = g.reshape(sizes, &[axes.len().into()])?;
    let mut stretches = Vec::new();
    for (&axis, to) in axes.iter().zip(n.sizes(g, sizes, "resized")?) {
        let from = shape[axis].clone();
        let whole = to.floor_div(&from).as_const().filter(|&k| k > 0 && &from * k == to);
        let scale = [real(g, &to.max(1))?, real(g, &from.max(1))?];
        stretches.push(AxisResize { axis, from, to, scale, whole, crop: None });
    }
    let choose = match n.string("keep_aspect_ratio_policy").unwrap_or("stretch") {
        "stretch" => return Ok(stretches),
        "not_larger" => Binary::Min,
        "not_smaller" => Binary::Max,
        other => invalid!("there is no policy `{other}`"),
    };
    let scales = stretches.iter().map(|stretch| &stretch.scale[0] / &stretch.scale[1]);
    let Some(scale) = scales.reduce(|a, b| a.with(choose, b)) else { return Ok(stretches) };
    for stretch in &mut stretches {
        let size = g.eval((&scale * &stretch.from + 0.5).map(Unary::Floor))?;
        (stretch.to, stretch.whole) = (g.size_from(size, "resized")?, None);
        stretch.scale = [scale.clone(), t(Scalar::from(1.0f64))];
    }
    Ok(stretches)
}

impl AxisResize {
    /// Where each element of the result lies in the input.
    fn positions(&self, g: &mut Graph, n: &Node, filter: Filter) -> Result<NodeId> {
        g.need(self.to.ge(0), "a size cannot be negative")?;
        // 6 over the `f32` nearest to 1.2 is just under 5, and is 5 once it is rounded to `f32`. So
        // where a coordinate picks a pixel, each step is rounded as other engines round it.
        let step = |x: Term| match filter {
            Filter::Nearest => x.cast(DType::F32).cast(DType::F64),
            _ => x,
        };
        let (i, [up, down]) = (t(g.iota(&self.to)?).cast(DType::F64), &self.scale);
        let unscaled = |x: Term| match filter {
            Filter::Nearest => x / step(up / down),
            _ => x * down / up,
        };
        let (from, to) = (real(g, &self.from)?, real(g, &self.to)?);
        let (centred, last) = (step(unscaled(&i + 0.5)), &from - 1.0);
        let gaps = (&self.to - 1).max(1);
        let positions = match (transform(n), &self.crop) {
            (_, Some([start, end])) => {
                let along = step(step(step(&i * step(end - start)) * &last) / gaps);
                to.gt(1.0).select(step(start * &last) + along, step(start + end) * 0.5 * last)
            }
            ("asymmetric", _) => unscaled(i),
            ("half_pixel", _) => centred - 0.5,
            ("half_pixel_symmetric", _) => {
                let adjustment = step(to / step(step(up / down) * &from));
                step(from * 0.5 * step(t(1.0) - adjustment)) + unscaled(i + 0.5) - 0.5
            }
            ("pytorch_half_pixel", _) => to.gt(1.0).select(centred - 0.5, 0.0),
            ("tf_half_pixel_for_nn", _) => centred,
            ("align_corners", _) => step(i * last) / gaps,
            (other, _) => invalid!("there is no coordinate transformation `{other}`"),
        };
        Ok(g.eval(step(positions))?)
    }

    fn pick(
        &self,
        g: &mut Graph,
        n: &Node,
        x: NodeId,
        positions: NodeId,
        is_copy: &Cond,
    ) -> Result<NodeId> {
        let mode = n.string("nearest_mode").unwrap_or("round_prefer_floor");
        let repeats = match transform(n) {
            "asymmetric" | "tf_half_pixel_for_nn" => is_early(n) || mode == "floor",
            "half_pixel" | "pytorch_half_pixel" | "half_pixel_symmetric" => {
                mode.starts_with("round_prefer_")
            }
            _ => false,
        };
        let shape = replaced(&g.shape(x), self.axis, self.to.clone());
        if let Some(times) = self.whole.filter(|_| repeats) {
            let source = |i: &[Dim]| replaced(i, self.axis, i[self.axis].floor_div(times));
            return Ok(g.compute(&shape, |s, i| s.load(x, source(i)))?);
        }
        let at = t(positions);
        let at = match mode {
            _ if is_early(n) => {
                self.scale[0].lt(&self.scale[1]).select(at.map(Unary::Ceil), at.map(Unary::Floor))
            }
            "round_prefer_floor" => (at - HALF).map(Unary::Ceil),
            "round_prefer_ceil" => (at + HALF).map(Unary::Floor),
            "floor" => at.map(Unary::Floor),
            "ceil" => at.map(Unary::Ceil),
            other => invalid!("there is no nearest mode `{other}`"),
        };
        let at = at.cast(DType::I64).min(&self.from - 1).max(0.0);
        let (is_copy, own) =
            (t(g.dim(&is_copy.clone().into())?).cast(DType::Bool), g.iota(&self.to)?);
        let at = g.eval(is_copy.select(own, at))?;
        Ok(g.gather(x, self.axis, at)?)
    }

    fn mix(
        &self,
        g: &mut Graph,
        n: &Node,
        x: NodeId,
        positions: NodeId,
        filter: Filter,
    ) -> Result<NodeId> {
        let (mut factor, mut count) = (t(1.0), Dim::from(filter.width()));
        if n.flag("antialias") {
            factor = (&self.scale[0] / &self.scale[1]).min(1.0);
            let reach = g.eval((t(filter.width() as f64 / 2.0) / &factor).map(Unary::Ceil))?;
            count = g.size_from(reach, "reach")? * 2;
        }
        let edge = if n.flag("exclude_outside") { Edge::Zero } else { Edge::Border };
        let mut taps = Taps::stretched(g, positions, (filter, factor, count), &self.from, edge)?;
        let total = g.reduce(Binary::Add, taps.weights, &[1])?;
        taps.weights = g.eval((t(taps.weights) / total).cast(g.dtype(x)))?;
        let shape = replaced(&g.shape(x), self.axis, self.to.clone());
        Ok(g.compute(&shape, |s, i| {
            let read = |found| s.load(x, replaced(i, self.axis, found));
            taps.reduce(s, Binary::Add, &i[self.axis..=self.axis], read)
        })?)
    }
}
