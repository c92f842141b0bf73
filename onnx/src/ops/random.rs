//! Random operators. Each element is a hash of the seed, the call's number and its position.

use std::f64::consts::TAU;

use super::prelude::*;

const REPEATABLE: &str =
    "The same on every run, and in each iteration of a loop; new in each call.";

pub const OPERATORS: &[Operator] = &[
    one("Bernoulli", 15, bernoulli).note(REPEATABLE),
    many("Dropout", 7, dropout),
    one("Multinomial", 7, multinomial).note(REPEATABLE),
    one("RandomNormal", 1, |g, n| draw(g, n, normal)).note(REPEATABLE),
    one("RandomNormalLike", 1, |g, n| draw(g, n, normal)).note(REPEATABLE),
    one("RandomUniform", 1, |g, n| draw(g, n, uniform)).note(REPEATABLE),
    one("RandomUniformLike", 1, |g, n| draw(g, n, uniform)).note(REPEATABLE),
];

/// Output `position` of SplitMix64 from `seed`.
fn splitmix(g: &mut Graph, seed: Term, position: NodeId) -> Result<Term> {
    let fold = |z: Term, shift: f64| z.with(Binary::Xor, z.with(Binary::Shr, shift));
    let z = (t(position).cast(DType::U64) + 1.0) * Scalar::from(0x9e37_79b9_7f4a_7c15u64) + seed;
    let z = fold(z, 30.0) * Scalar::from(0xbf58_476d_1ce4_e5b9u64);
    let z = fold(t(g.eval(z)?), 27.0) * Scalar::from(0x94d0_49bb_1331_11ebu64);
    Ok(fold(t(g.eval(z)?), 31.0))
}

/// Values in `[0, 1)` of the float type `dtype`. Each `stream` gives others.
fn unit(g: &mut Graph, n: &Node, shape: &[Dim], dtype: DType, stream: u64) -> Result<Term> {
    // Nodes without a seed must differ from each other, so their names stand in.
    let by_name = || {
        n.name
            .bytes()
            .fold(0u64, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
    };
    let seed = n.float("seed").map_or_else(by_name, f64::to_bits);
    let call = g.add(Op::CallNumber, &[])?;
    let key = splitmix(g, t(Scalar::from(seed.wrapping_add(stream))), call)?;
    let positions = g.compute(shape, |_, i| Expr::Dim(anyshape_ir::dim::flatten(i, shape)))?;
    let (digits, whole) = if dtype == DType::F64 { (53, DType::I64) } else { (24, DType::I32) };
    let kept = splitmix(g, key, positions)?.with(Binary::Shr, f64::from(64 - digits));
    Ok(kept.cast(whole).cast(dtype) * 0.5f64.powi(digits))
}

type Distribution = fn(&mut Graph, &Node, &[Dim], DType) -> Result<Term>;

/// Fills the shape of the operand, or else that of the attribute.
fn draw(g: &mut Graph, n: &Node, distribution: Distribution) -> Result<NodeId> {
    let (shape, like) = match n.optional(0)? {
        Some(x) => (g.shape(x), g.dtype(x)),
        None => {
            (n.required("shape", Node::ints)?.iter().map(|&size| size.into()).collect(), DType::F32)
        }
    };
    let dtype = n.dtype("dtype")?.unwrap_or(like);
    ensure!(dtype.is_float(), "it gives floats, not {dtype}");
    let values = distribution(g, n, &shape, dtype.widened())?;
    g.eval(values.cast(dtype))
}

fn uniform(g: &mut Graph, n: &Node, shape: &[Dim], dtype: DType) -> Result<Term> {
    let (low, high) = (n.float("low").unwrap_or(0.0), n.float("high").unwrap_or(1.0));
    Ok(unit(g, n, shape, dtype, 0)? * (high - low) + low)
}

/// The Box-Muller transform.
fn normal(g: &mut Graph, n: &Node, shape: &[Dim], dtype: DType) -> Result<Term> {
    let radius = ((t(1.0) - unit(g, n, shape, dtype, 0)?).map(Func::Log) * -2.0).map(Unary::Sqrt);
    let standard = radius * (unit(g, n, shape, dtype, 1)? * TAU).map(Func::Cos);
    Ok(standard * n.float("scale").unwrap_or(1.0) + n.float("mean").unwrap_or(0.0))
}

fn bernoulli(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let (chance, dtype) = (g.widen(n.input(0)?)?, g.dtype(n.input(0)?));
    let hit = unit(g, n, &g.shape(chance), g.dtype(chance), 0)?.lt(chance);
    g.eval(hit.cast(n.dtype("dtype")?.unwrap_or(dtype)))
}

fn multinomial(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let (logits, count) = (g.widen(n.input(0)?)?, n.int("sample_size").unwrap_or(1));
    let ([batch, classes], chances) = (g.sizes(logits)?, g.add(Op::Softmax, &[logits])?);
    let bounds = g.add(Op::Scan(Binary::Add), &[chances])?;
    let bounds = g.unsqueeze(bounds, &[1])?;
    // The last bound is only near 1, and a draw must stay below it.
    let total = g.part(bounds, 2, &(&classes - 1), &Dim::ONE)?;
    let drawn = unit(g, n, &[batch, count.into(), Dim::ONE], g.dtype(logits), 0)? * total;
    let passed = g.eval(drawn.ge(bounds).cast(n.dtype("dtype")?.unwrap_or(DType::I32)))?;
    let chosen = g.reduce(Binary::Add, passed, &[2])?;
    g.squeeze(chosen, &[2])
}

fn dropout(g: &mut Graph, n: &Node) -> Result<Vec<NodeId>> {
    let (x, training) = (n.input(0)?, n.optional(2)?);
    let (shape, dtype) = (g.shape(x), g.dtype(x));
    let Some(training) = training.filter(|&flag| g.as_fill(flag) != Some(false.into())) else {
        let kept = Scalar::int(if n.opset < 10 { dtype } else { DType::Bool }, 1);
        return Ok(vec![x, g.fill(kept, &shape)?]);
    };
    let ratio = n.optional(1)?.map_or(Ok(t(0.5)), |ratio| g.only(ratio).map(t))?;
    let ratio = t(g.only(training)?).select(ratio.cast(dtype.widened()), 0.0);
    let kept = unit(g, n, &shape, dtype.widened(), 0)?.ge(&ratio);
    let y = kept.select(t(x).cast(dtype.widened()) / (t(1.0) - ratio), 0.0);
    Ok(vec![g.eval(y.cast(dtype))?, g.eval(kept)?])
}
