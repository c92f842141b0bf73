//! Random operators. Each element is a hash of a seed, the numbers of the call and of the loops'
//! iterations, and its position.

use anyshape_graph::Stream;

use super::prelude::*;

const SEEDED: &str = "See [random numbers](#random-numbers-and-seeds).";

pub const OPERATORS: &[Operator] = &[
    one("Bernoulli", 15, bernoulli).note(SEEDED),
    many("Dropout", 7, dropout),
    one("Multinomial", 7, multinomial).note(SEEDED),
    one("RandomNormal", 1, |g, n| draw(g, n, normal)).note(SEEDED),
    one("RandomNormalLike", 1, |g, n| draw(g, n, normal)).note(SEEDED),
    one("RandomUniform", 1, |g, n| draw(g, n, uniform)).note(SEEDED),
    one("RandomUniformLike", 1, |g, n| draw(g, n, uniform)).note(SEEDED),
];

/// The node's random numbers in this call and iteration. Each `number` gives others.
fn stream(g: &mut Graph, n: &Node, number: u64) -> Result<Stream> {
    let (seed, mut keys) = match n.float("seed") {
        Some(seed) => (seed.to_bits(), Vec::new()),
        // Names can repeat within a model, and numbers between the parts of one that is split.
        None => {
            let hash = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
            let node = g.scalar((n.scope.node_number() as i64).into());
            (n.name.bytes().fold(0, hash), vec![node, g.add(Op::Seed, &[])?])
        }
    };
    keys.push(g.add(Op::CallNumber, &[])?);
    keys.extend(&n.scope.iterations);
    let first = Stream::new(seed.wrapping_add(number));
    Ok(keys.into_iter().try_fold(first, |stream, key| stream.split(g, key))?)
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
    ensure!(dtype.is_float() && !dtype.is_narrow(), "it gives floats, not {dtype}");
    let values = distribution(g, n, &shape, dtype)?;
    Ok(g.eval(values.cast(dtype))?)
}

fn uniform(g: &mut Graph, n: &Node, shape: &[Dim], dtype: DType) -> Result<Term> {
    let (low, high) = (n.float("low").unwrap_or(0.0), n.float("high").unwrap_or(1.0));
    let values = unit(g, n, shape, dtype.widened())? * (high - low) + low;
    // Rounding to `dtype` must not reach `high`, nor pass `low`.
    let [least, most] = [low, high].map(|end| Scalar::float(dtype, end));
    let least = if least.to_f64() < low { next(least, 1) } else { least };
    let most = if most.to_f64() < high { most } else { next(most, -1) };
    Ok(match [least, most].map(Scalar::to_f64) {
        [least, most] if least <= most => values.max(least).min(most),
        _ => values,
    })
}

/// The float of the same type that lies next to `value`, above it for 1 and below it for -1.
fn next(value: Scalar, direction: i64) -> Scalar {
    let (dtype, x) = (value.dtype(), value.to_f64());
    let bits = match x == 0.0 {
        true => Scalar::float(dtype, 0f64.copysign(direction as f64)).bits() + 1,
        false => value.bits().wrapping_add_signed(if x > 0.0 { direction } else { -direction }),
    };
    Scalar::read(dtype, &bits.to_le_bytes())
}

fn normal(g: &mut Graph, n: &Node, shape: &[Dim], dtype: DType) -> Result<Term> {
    let standard = Stream::normal([stream(g, n, 0)?, stream(g, n, 1)?], g, shape, dtype.widened())?;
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
