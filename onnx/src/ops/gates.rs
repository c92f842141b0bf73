//! The fused gates and grouped norms of hybrid decoders, as ONNX Runtime's model builder writes them.
//! All compute `f16` and `bf16` in `f32`.

use super::activation::softplus;
use super::common::divide_evenly;
use super::norm::normalize;
use super::prelude::*;
use super::reduce::sum;

pub const OPERATORS: &[Operator] = &in_domain(
    MICROSOFT,
    [
        one("BranchwiseRMSNorm", 1, branchwise_norm),
        many("EngramGate", 1, engram),
        one("GatedAdd", 1, gated_add).note("No `gate_weight`, as on ONNX Runtime's CPU."),
        one("GatedRMSNorm", 1, gated_norm),
        one("HyperConnectionPostMix", 1, post_mix),
        one("HyperConnectionPreMix", 1, pre_mix),
        many("LinearAttentionGate", 1, decay_and_rate),
        one("ScaledSiLU", 1, scaled_silu),
    ],
);

/// The input at `position` in the type that the node computes in, broadcast to `shape`.
fn operand(g: &mut Graph, n: &Node, position: usize, shape: &[Dim]) -> Result<Term> {
    let x = g.cast(n.input(position)?, g.dtype(n.input(0)?).widened())?;
    Ok(t(g.broadcast(x, shape)?))
}

/// `y` with the type of the first input, in `shape`.
fn result(g: &mut Graph, n: &Node, y: Term, shape: &[Dim]) -> Result<NodeId> {
    let y = g.eval(y.cast(g.dtype(n.input(0)?)))?;
    Ok(g.reshape(y, shape)?)
}

/// The RMS norm along the last axis.
fn rms_norm(g: &mut Graph, n: &Node, x: NodeId) -> Result<Term> {
    let last = g.axis(-1, g.rank(x))?;
    Ok(t(normalize(g, x, last, false, n.float("epsilon").unwrap_or(1e-5))?))
}

/// `x` with its last axis cut into `count` groups.
fn in_groups(g: &mut Graph, x: NodeId, count: &Dim) -> Result<NodeId> {
    let (mut shape, last) = (g.shape(x), g.axis(-1, g.rank(x))?);
    let size = divide_evenly(g, &shape[last], count)?;
    shape.splice(last.., [count.clone(), size]);
    Ok(g.reshape(x, &shape)?)
}

/// The first input as `[.., branches, width]`. With `num_branches`, it has those two axes as one.
fn branches(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let x = g.widen(n.input(0)?)?;
    match n.int("num_branches").unwrap_or(0) {
        0 if g.rank(x) < 2 => invalid!("it needs an axis of branches"),
        0 => Ok(x),
        count => in_groups(g, x, &count.into()),
    }
}

/// The input at `position`, which has a gate for each branch of `x` or for each element, in the
/// shape of `x`.
fn branch_gates(g: &mut Graph, n: &Node, position: usize, x: NodeId) -> Result<Term> {
    let (mut gates, shape) = (g.cast(n.input(position)?, g.dtype(x))?, g.shape(x));
    if g.rank(gates) < shape.len() {
        gates = in_groups(g, gates, &shape[shape.len() - 2])?;
    }
    Ok(t(g.broadcast(gates, &shape)?))
}

fn branchwise_norm(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let x = branches(g, n)?;
    let (mut y, shape) = (rms_norm(g, n, x)?, g.shape(x));
    if let Some(scale) = n.optional(1)? {
        let width = &shape[shape.len() - 1];
        let rows = divide_evenly(g, &g.ty(scale).count(), width)?;
        let scale = g.reshape(scale, &[rows, width.clone()])?;
        y = y * t(g.broadcast(scale, &shape)?).cast(g.dtype(x));
    }
    result(g, n, y, &g.shape(n.input(0)?))
}

fn pre_mix(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let x = branches(g, n)?;
    let (weighted, mut shape) = (t(x) * branch_gates(g, n, 1, x)?, g.shape(x));
    let total = t(sum(g, weighted, &[shape.len() - 2])?);
    shape.remove(shape.len() - 2);
    result(g, n, total * n.float("reduction_scale").unwrap_or(1.0), &shape)
}

fn post_mix(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let x = branches(g, n)?;
    let (shape, axis) = (g.shape(x), g.rank(x) - 2);
    let block = g.cast(n.input(1)?, g.dtype(x))?;
    g.need_shape(
        block,
        &[&shape[..axis], &shape[axis + 1..]].concat(),
        "it needs a block output for each token",
    )?;
    let injected = branch_gates(g, n, 2, x)? * g.unsqueeze(block, &[axis])?;
    let mut mixed = x;
    if n.optional(3)?.is_some() {
        let matrix = operand(g, n, 3, &replaced(&shape, axis + 1, shape[axis].clone()))?;
        let matrix = g.eval(matrix)?;
        let matrix = g.move_axis(matrix, axis + 1, axis)?;
        mixed = g.matmul(matrix, x)?;
    }
    result(g, n, injected + mixed, &g.shape(n.input(0)?))
}

fn gated_add(g: &mut Graph, n: &Node) -> Result<NodeId> {
    if n.optional(3)?.is_some() {
        unsupported!("`gate_weight` is not supported");
    }
    let shape = g.shape(n.input(0)?);
    let [x, y, gate] = [0, 1, 2].map(|position| operand(g, n, position, &shape));
    result(g, n, x? + y? * gate?, &shape)
}

fn gated_norm(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let ([x, scale], shape) = (n.inputs()?, g.shape(n.input(0)?));
    let [width] = g.sizes(scale)?;
    let count = divide_evenly(g, &shape[g.axis(-1, shape.len())?], &width)?;
    let groups = g.reshape(x, &[&shape[..shape.len() - 1], &[count, width]].concat())?;
    let normal = rms_norm(g, n, groups)? * operand(g, n, 1, &g.shape(groups))?;
    let normal = g.eval(normal)?;
    let (normal, gate) = (t(g.reshape(normal, &shape)?), operand(g, n, 2, &shape)?);
    let gate = match n.string("activation").unwrap_or("silu") {
        "silu" | "swish" => &gate * gate.map(Func::Sigmoid),
        "sigmoid" => gate.map(Func::Sigmoid),
        other => invalid!("there is no activation `{other}`"),
    };
    result(g, n, normal * gate, &shape)
}

/// The `decay` and `beta` inputs of LinearAttention, from their projections.
fn decay_and_rate(g: &mut Graph, n: &Node) -> Result<Vec<NodeId>> {
    let shape = g.shape(n.input(0)?);
    let [a, bias, scale] = [0, 1, 2].map(|position| operand(g, n, position, &shape));
    let mut outputs = vec![result(g, n, scale? * softplus(&(a? + bias?)), &shape)?];
    if n.wants(1) {
        let rate = operand(g, n, 3, &shape)?.map(Func::Sigmoid);
        outputs.push(result(g, n, rate, &shape)?);
    }
    Ok(outputs)
}

fn scaled_silu(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let shape = g.shape(n.input(0)?);
    let scale = match n.optional(1)? {
        Some(scale) => t(g.only(scale)?).cast(g.dtype(n.input(0)?).widened()),
        None => t(n.float("alpha").unwrap_or(1.0)),
    };
    let x = operand(g, n, 0, &shape)? * scale;
    result(g, n, &x * x.map(Func::Sigmoid), &shape)
}

/// Gates one value for each branch by how well that branch's key and query agree.
fn engram(g: &mut Graph, n: &Node) -> Result<Vec<NodeId>> {
    let shape = g.sizes::<4>(n.input(0)?)?;
    g.need_shape(n.input(1)?, &shape, "its keys and queries must have one shape")?;
    let [key, query] = [0, 1].map(|position| -> Result<_> {
        Ok(rms_norm(g, n, n.input(position)?)? * operand(g, n, position + 3, &shape)?)
    });
    let (products, dtype) = (sum(g, key? * query?, &[3])?, g.dtype(n.input(0)?).widened());
    let dot = t(products) / t(g.dim(&shape[3])?).cast(dtype).map(Unary::Sqrt);
    let root = dot.map(Unary::Abs).max(1e-6).map(Unary::Sqrt);
    let gate =
        dot.gt(0.0).select(&root, dot.lt(0.0).select(-root.clone(), &dot)).map(Func::Sigmoid);
    let value = g.unsqueeze(n.input(2)?, &[2])?;
    let value = t(g.broadcast(value, &shape)?).cast(dtype);
    let gated = g.eval(gate * value)?;
    let mut outputs = vec![result(g, n, t(gated), &shape)?];
    if n.wants(1) {
        let normal = rms_norm(g, n, gated)? * operand(g, n, 5, &shape)?;
        outputs.push(result(g, n, normal, &shape)?);
    }
    Ok(outputs)
}
