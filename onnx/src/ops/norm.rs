//! Normalisation.

use super::prelude::*;
use super::reduce::sum;

pub const OPERATORS: &[Operator] = &[
    many("BatchNormalization", 7, batch_norm).note("Training mode needs opset 14."),
    one("GroupNormalization", 18, group_norm),
    one("InstanceNormalization", 1, instance_norm),
    // ONNX Runtime had it in the standard domain long before opset 17, and models rely on that.
    many("LayerNormalization", 1, layer_norm),
    one("LpNormalization", 1, lp_norm),
    one("MeanVarianceNormalization", 9, mean_variance_norm),
    one("RMSNormalization", 23, rms_norm),
];

fn epsilon(n: &Node) -> f64 {
    n.float("epsilon").unwrap_or(1e-5)
}

/// Normalises `x` over the axes from `axis` on. The result is `f32` for the half types.
pub fn normalize(
    g: &mut Graph,
    x: NodeId,
    axis: usize,
    center: bool,
    epsilon: f64,
) -> Result<NodeId> {
    let (shape, wide) = (g.shape(x), g.widen(x)?);
    let rows = g.reshape(wide, &[&shape[..axis], &[shape[axis..].iter().product()]].concat())?;
    let epsilon = Scalar::float(g.dtype(wide), epsilon);
    let normal = g.add(Op::Norm { center, epsilon }, &[rows])?;
    Ok(g.reshape(normal, &shape)?)
}

/// `x * scale + bias` as `dtype`, in the shape of `x`.
fn affine(
    g: &mut Graph,
    x: NodeId,
    scale: NodeId,
    bias: Option<NodeId>,
    dtype: DType,
) -> Result<NodeId> {
    let mut result = t(x);
    for (op, operand) in [(Binary::Mul, Some(scale)), (Binary::Add, bias)] {
        if let Some(operand) = operand {
            let operand = g.cast(operand, g.dtype(x))?;
            result = result.with(op, g.broadcast(operand, &g.shape(x))?);
        }
    }
    g.eval(result.cast(dtype))
}

/// The mean and the variance over `axes`, which remain with size 1.
fn moments(g: &mut Graph, x: NodeId, axes: &[usize]) -> Result<[NodeId; 2]> {
    let x = g.widen(x)?;
    let mean = g.mean(x, axes)?;
    let squares = g.eval((t(x) - mean) * (t(x) - mean))?;
    Ok([mean, g.mean(squares, axes)?])
}

/// One value for each channel of `x`, shaped to broadcast against it.
fn by_channel(g: &mut Graph, values: NodeId, x: NodeId) -> Result<NodeId> {
    let shape = g.shape(x);
    let mut channels = vec![Dim::ONE; shape.len().max(2) - 1];
    channels[0] = shape.get(1).cloned().unwrap_or(Dim::ONE);
    let values = g.cast(values, g.dtype(x).widened())?;
    Ok(g.reshape(values, &channels)?)
}

fn batch_norm(g: &mut Graph, n: &Node) -> Result<Vec<NodeId>> {
    let [x, mut parameters @ ..] = n.inputs::<5>()?;
    let (shape, mut wide) = (g.shape(x), g.widen(x)?);
    ensure!(!shape.is_empty(), "it needs an axis");
    for parameter in &mut parameters {
        *parameter = if n.int("spatial") == Some(0) {
            let cast = g.cast(*parameter, g.dtype(wide))?;
            g.reshape(cast, &shape[1..])?
        } else {
            by_channel(g, *parameter, x)?
        };
    }
    let [scale, bias, mut mean, mut variance] = parameters;
    let mut running = Vec::new();
    if n.flag("training_mode") {
        let axes: Vec<usize> = (0..shape.len()).filter(|&axis| axis != 1).collect();
        let (momentum, current) = (n.float("momentum").unwrap_or(0.9), moments(g, x, &axes)?);
        for ((old, new), like) in [mean, variance].into_iter().zip(current).zip([3, 4]) {
            let ty = g.ty(n.input(like)?);
            let next = g.eval((t(old) * momentum + t(new) * (1.0 - momentum)).cast(ty.dtype))?;
            running.push(g.reshape(next, &ty.shape)?);
        }
        // A batch's own mean can dwarf its spread, so it is subtracted first.
        wide = g.eval(t(wide) - current[0])?;
        (mean, variance) = (g.scalar(Scalar::int(g.dtype(wide), 0)), current[1]);
    } else if n.opset < 14 && (1..5).any(|output| n.wants(output)) {
        unsupported!("training mode needs opset 14");
    }
    // As one product and one sum, it folds into the weights of a convolution.
    let factor = g.eval(t(scale) / (t(variance) + epsilon(n)).map(Unary::Sqrt))?;
    let offset = g.eval(t(bias) - t(mean) * factor)?;
    Ok([vec![affine(g, wide, factor, Some(offset), g.dtype(x))?], running].concat())
}

/// Normalises each of `groups` runs of channels of `x`. The node's scale and bias have a value for
/// each group if `per_group`, and otherwise for each channel.
fn normalize_groups(
    g: &mut Graph,
    n: &Node,
    x: NodeId,
    groups: &Dim,
    per_group: bool,
) -> Result<NodeId> {
    let shape = g.shape(x);
    let each = if *groups == shape[1] { Dim::ONE } else { shape[1].floor_div(groups) };
    let split = [shape[0].clone(), groups.clone(), each];
    let [_, mut parameters @ ..] = n.inputs::<3>()?;
    for parameter in &mut parameters {
        if per_group {
            let column = g.reshape(*parameter, &[groups.clone(), Dim::ONE])?;
            *parameter = g.broadcast(column, &split[1..])?;
        }
        *parameter = by_channel(g, *parameter, x)?;
    }
    let [scale, bias] = parameters;
    if shape.len() < 4 {
        let size = split[2..].iter().chain(&shape[2..]).product();
        let grouped = g.reshape(x, &[&split[..2], &[size]].concat())?;
        let normal = normalize(g, grouped, 2, true, epsilon(n))?;
        let normal = g.reshape(normal, &shape)?;
        return affine(g, normal, scale, Some(bias), g.dtype(x));
    }
    // An image is not reshaped, so that it can stay in the layout of the convolutions around it.
    // Moments are taken by rows and then joined, which also keeps each sum short.
    let join = |g: &mut Graph, rows: NodeId| -> Result<NodeId> {
        let channels = g.mean(rows, &(2..shape.len() - 1).collect::<Vec<_>>())?;
        let grouped = g.reshape(channels, &split)?;
        let mean = g.mean(grouped, &[2])?;
        let repeated = g.broadcast(mean, &split)?;
        Ok(g.reshape(repeated, &g.shape(channels))?)
    };
    let [rows, within] = moments(g, x, &[shape.len() - 1])?;
    let mean = join(g, rows)?;
    let squares = g.eval(t(within) + (t(rows) - mean) * (t(rows) - mean))?;
    let factor = t(scale) / (t(join(g, squares)?) + epsilon(n)).map(Unary::Sqrt);
    let (factor, wide) = (g.eval(factor)?, g.widen(x)?);
    g.eval(((t(wide) - mean) * factor + bias).cast(g.dtype(x)))
}

fn group_norm(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let (x, groups) = (n.input(0)?, n.required("num_groups", Node::int)?);
    ensure!(g.rank(x) >= 2, "it needs a channel axis");
    ensure!(groups > 0, "it needs at least one group");
    g.need(g.shape(x)[1].modulo(groups).equals(0), "its groups do not divide its channels")?;
    // Opset 18 has a scale and a bias for each group, and later ones for each channel.
    normalize_groups(g, n, x, &groups.into(), n.opset < 21)
}

/// The image whose channels a reshape has gathered into the second axis of `x`, if there is one.
/// That is how exporters spell a group norm.
fn ungrouped(g: &Graph, x: NodeId) -> Option<NodeId> {
    let (Op::Reshape(_), &[image]) = (&g[x].op, &g[x].args[..]) else { return None };
    let (from, to) = (g.shape(image), g.shape(x));
    let [batch, channels, _, _, ..] = &from[..] else { return None };
    let whole = channels.as_const()?.checked_rem(to[1].as_const()?)? == 0;
    (whole && *batch == to[0]).then_some(image)
}

fn instance_norm(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let (x, shape) = (n.input(0)?, g.shape(n.input(0)?));
    ensure!(shape.len() >= 2, "it needs a channel axis");
    let result = normalize_groups(g, n, ungrouped(g, x).unwrap_or(x), &shape[1], true)?;
    Ok(g.reshape(result, &shape)?)
}

fn layer_norm(g: &mut Graph, n: &Node) -> Result<Vec<NodeId>> {
    let [x, scale] = n.inputs()?;
    let axis = n.axis(g, -1, g.rank(x))?;
    let normal = normalize(g, x, axis, true, epsilon(n))?;
    let mut outputs = vec![affine(g, normal, scale, n.optional(2)?, g.dtype(x))?];
    if n.wants(1) || n.wants(2) {
        let stash = n.dtype("stash_type")?.unwrap_or(DType::F32);
        let [mean, variance] = moments(g, x, &(axis..g.rank(x)).collect::<Vec<_>>())?;
        let inverse = t(1.0) / (t(variance) + epsilon(n)).map(Unary::Sqrt);
        outputs.extend([g.cast(mean, stash)?, g.eval(inverse.cast(stash))?]);
    }
    Ok(outputs)
}

pub fn rms_norm(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let [x, scale] = n.inputs()?;
    let normal = normalize(g, x, n.axis(g, -1, g.rank(x))?, false, epsilon(n))?;
    affine(g, normal, scale, None, g.dtype(scale))
}

fn lp_norm(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let dtype = g.dtype(n.input(0)?);
    let x = g.widen(n.input(0)?)?;
    let axis = [n.axis(g, -1, g.rank(x))?];
    let norm = match n.int("p").unwrap_or(2) {
        1 => t(sum(g, t(x).map(Unary::Abs), &axis)?),
        2 => t(sum(g, t(x) * x, &axis)?).map(Unary::Sqrt),
        other => invalid!("`p` must be 1 or 2, not {other}"),
    };
    g.eval(norm.equals(0.0).select(0.0, t(x) / &norm).cast(dtype))
}

fn mean_variance_norm(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let x = n.input(0)?;
    let axes = match n.ints("axes").unwrap_or(&[0, 2, 3]) {
        [] => (0..g.rank(x)).collect(),
        axes => g.axes(axes, g.rank(x))?,
    };
    let [mean, variance] = moments(g, x, &axes)?;
    let deviation = t(variance).map(Unary::Sqrt) + n.float("epsilon").unwrap_or(1e-9);
    let centered = t(g.widen(x)?) - mean;
    g.eval((centered / deviation).cast(g.dtype(x)))
}
