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
    one("MeanVarianceNormalization", 1, mean_variance_norm),
    one("RMSNormalization", 23, rms_norm),
];

fn epsilon(n: &Node) -> f64 {
    n.float("epsilon").unwrap_or(1e-5)
}

/// Casts `x` to the node's `stash_type`, if that is more precise than `f32`.
fn stashed(g: &mut Graph, n: &Node, x: NodeId) -> Result<NodeId> {
    Ok(if n.dtype("stash_type")? == Some(DType::F64) { g.cast(x, DType::F64)? } else { x })
}

/// Normalises `x` over the axes from `axis` on. The result is `f32` for f16 and bf16.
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
    Ok(g.eval(result.cast(dtype))?)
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

fn group_norm(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let [x, scale, bias] = n.inputs()?;
    let (shape, groups) = (g.shape(x), n.required("num_groups", Node::int)?);
    let [batch, channels, rest @ ..] = &shape[..] else { invalid!("it needs a channel axis") };
    ensure!(groups > 0, "it needs at least one group");
    g.need(channels.modulo(groups).equals(0), "its groups do not divide its channels")?;
    let size = channels.floor_div(groups) * rest.iter().product::<Dim>();
    let grouped = g.reshape(x, &[batch.clone(), groups.into(), size])?;
    let grouped = stashed(g, n, grouped)?;
    let mut normal = normalize(g, grouped, 2, true, epsilon(n))?;
    // Opset 18 has a scale and a bias for each group, and later ones for each channel.
    if n.opset >= 21 {
        normal = g.reshape(normal, &shape)?;
    }
    let [scale, bias] = [by_channel(g, scale, normal)?, by_channel(g, bias, normal)?];
    let result = affine(g, normal, scale, Some(bias), g.dtype(x))?;
    Ok(g.reshape(result, &shape)?)
}

fn instance_norm(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let [x, scale, bias] = n.inputs()?;
    ensure!(g.rank(x) >= 2, "it needs a channel axis");
    let normal = normalize(g, x, 2, true, epsilon(n))?;
    let [scale, bias] = [by_channel(g, scale, x)?, by_channel(g, bias, x)?];
    affine(g, normal, scale, Some(bias), g.dtype(x))
}

fn layer_norm(g: &mut Graph, n: &Node) -> Result<Vec<NodeId>> {
    let [x, scale] = n.inputs()?;
    let axis = n.axis(g, -1, g.rank(x))?;
    let precise = stashed(g, n, x)?;
    let normal = normalize(g, precise, axis, true, epsilon(n))?;
    let mut outputs = vec![affine(g, normal, scale, n.optional(2)?, g.dtype(x))?];
    if n.wants(1) || n.wants(2) {
        let stash = n.dtype("stash_type")?.unwrap_or(DType::F32);
        let [mean, variance] = moments(g, precise, &(axis..g.rank(x)).collect::<Vec<_>>())?;
        let inverse = t(1.0) / (t(variance) + epsilon(n)).map(Unary::Sqrt);
        outputs.extend([g.cast(mean, stash)?, g.eval(inverse.cast(stash))?]);
    }
    Ok(outputs)
}

pub fn rms_norm(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let [x, scale] = n.inputs()?;
    let x = stashed(g, n, x)?;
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
    Ok(g.eval(norm.equals(0.0).select(0.0, t(x) / &norm).cast(dtype))?)
}

fn mean_variance_norm(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let x = n.input(0)?;
    let axes = match n.ints("axes").unwrap_or(&[0, 2, 3]) {
        _ if n.opset < 9 => {
            (0..g.rank(x)).filter(|&axis| axis != 1 || n.flag("across_channels")).collect()
        }
        [] => (0..g.rank(x)).collect(),
        axes => g.axes(axes, g.rank(x))?,
    };
    let [mean, variance] = moments(g, x, &axes)?;
    let deviation = t(variance).map(Unary::Sqrt) + n.float("epsilon").unwrap_or(1e-9);
    let centered = t(g.widen(x)?) - mean;
    let y = if n.int("normalize_variance") == Some(0) { centered } else { centered / deviation };
    Ok(g.eval(y.cast(g.dtype(x)))?)
}
