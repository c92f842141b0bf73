//! Random operators. Each element is a hash of the seed, the call's number and its position.

use anyshape_ir::graph::Stream;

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

/// The node's random numbers in this call. Each `number` gives others.
fn stream(g: &mut Graph, n: &Node, number: u64) -> Result<Stream> {
    // Nodes without a seed must differ from each other, so their names stand in.
    let by_name = || {
        n.name
            .bytes()
            .fold(0u64, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
    };
    let seed = n.float("seed").map_or_else(by_name, f64::to_bits);
    let call = g.add(Op::CallNumber, &[])?;
    Ok(Stream::new(seed.wrapping_add(number)).split(g, call)?)
}

fn unit(g: &mut Graph, n: &Node, shape: &[Dim], dtype: DType) -> Result<Term> {
    Ok(stream(g, n, 0)?.uniform(g, shape, dtype)?)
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
    Ok(g.eval(values.cast(dtype))?)
}

fn uniform(g: &mut Graph, n: &Node, shape: &[Dim], dtype: DType) -> Result<Term> {
    let (low, high) = (n.float("low").unwrap_or(0.0), n.float("high").unwrap_or(1.0));
    Ok(unit(g, n, shape, dtype)? * (high - low) + low)
}

fn normal(g: &mut Graph, n: &Node, shape: &[Dim], dtype: DType) -> Result<Term> {
    let standard = Stream::normal([stream(g, n, 0)?, stream(g, n, 1)?], g, shape, dtype)?;
    Ok(standard * n.float("scale").unwrap_or(1.0) + n.float("mean").unwrap_or(0.0))
}

fn bernoulli(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let (chance, dtype) = (g.widen(n.input(0)?)?, g.dtype(n.input(0)?));
    let hit = unit(g, n, &g.shape(chance), g.dtype(chance))?.lt(chance);
    Ok(g.eval(hit.cast(n.dtype("dtype")?.unwrap_or(dtype)))?)
}

fn multinomial(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let (logits, count) = (g.widen(n.input(0)?)?, n.int("sample_size").unwrap_or(1));
    let ([batch, classes], chances) = (g.sizes(logits)?, g.add(Op::Softmax, &[logits])?);
    let bounds = g.add(Op::Scan(Binary::Add), &[chances])?;
    let bounds = g.unsqueeze(bounds, &[1])?;
    // The last bound is only near 1, and a draw must stay below it.
    let total = g.part(bounds, 2, &(&classes - 1), &Dim::ONE)?;
    let drawn = unit(g, n, &[batch, count.into(), Dim::ONE], g.dtype(logits))? * total;
    let passed = g.eval(drawn.ge(bounds).cast(n.dtype("dtype")?.unwrap_or(DType::I32)))?;
    let chosen = g.reduce(Binary::Add, passed, &[2])?;
    Ok(g.squeeze(chosen, &[2])?)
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
    let kept = unit(g, n, &shape, dtype.widened())?.ge(&ratio);
    let y = kept.select(t(x).cast(dtype.widened()) / (t(1.0) - ratio), 0.0);
    Ok(vec![g.eval(y.cast(dtype))?, g.eval(kept)?])
}
