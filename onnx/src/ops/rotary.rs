//! Rotary position embeddings.

use super::common::{divide_evenly, vector};
use super::heads;
use super::prelude::*;

pub const OPERATORS: &[Operator] = &[
    one("MRotaryEmbedding", 1, multimodal).domain(MICROSOFT),
    one("RotaryEmbedding", 23, standard),
    one("RotaryEmbedding", 1, microsoft).domain(MICROSOFT),
];

/// Turns pairs of features of each head. Those beyond the pairs that have angles stay as they are.
/// `tables` are cosines and sines: `[batch, length, pairs]`, or rows to take at `positions`.
pub fn rotate(
    g: &mut Graph,
    x: NodeId,
    tables: [NodeId; 2],
    positions: Option<NodeId>,
    (pairs, interleaved): (&Dim, bool),
) -> Result<NodeId> {
    let (shape, dtype) = (g.sizes::<4>(x)?, g.dtype(x));
    g.need(pairs.ge(0) & (pairs * 2).le(&shape[3]), "it turns more features than a head has")?;
    let [cos, sin] = tables.map(|table| -> Result<_> {
        let rows = positions.map_or(Ok(table), |positions| g.gather(table, 0, positions))?;
        let rows = g.part(rows, g.axis(-1, g.rank(rows))?, &Dim::ZERO, pairs)?;
        Ok(g.broadcast(rows, &[shape[0].clone(), shape[2].clone(), pairs.clone()])?)
    });
    let (cos, sin, wide) = (cos?, sin?, dtype.widened());
    Ok(g.compute(&shape, |s, i| {
        let feature = |at: Dim| s.load(x, [&i[..3], &[at]].concat()).cast(wide);
        let turned = |op, pair: Dim, partner: Dim| {
            let [cos, sin] = [cos, sin]
                .map(|x| s.load(x, [i[0].clone(), i[2].clone(), pair.clone()]).cast(wide));
            Expr::map(op, [feature(i[3].clone()) * cos, feature(partner) * sin]).cast(dtype)
        };
        let (at, half) = (&i[3], i[3].floor_div(2));
        let (is_first, first, second) = match interleaved {
            true => (at.le(&half * 2), [half.clone(), &half * 2 + 1], [half.clone(), half * 2]),
            false => (at.lt(pairs), [at.clone(), at + pairs], [at - pairs, at - pairs]),
        };
        let ([a, b], [c, d]) = (first, second);
        let turned = Expr::choose(is_first, turned(Binary::Sub, a, b), turned(Binary::Add, c, d));
        Expr::choose(at.lt(pairs * 2), turned, s.load(x, i))
    })?)
}

/// Rotates `x`, which is heads already or else holds `count` of them.
fn embed(
    g: &mut Graph,
    n: &Node,
    count: &Dim,
    tables: [NodeId; 2],
    positions: Option<NodeId>,
) -> Result<NodeId> {
    let (x, packed) = (n.input(0)?, g.rank(n.input(0)?) == 3);
    let x = if packed { heads::split(g, x, count)? } else { x };
    let ([.., width], stated) =
        (g.sizes::<4>(x)?, n.int("rotary_embedding_dim").filter(|&size| size != 0));
    let pairs = divide_evenly(g, &stated.map_or(width, Dim::from), &2.into())?;
    let y = rotate(g, x, tables, positions, (&pairs, n.flag("interleaved")))?;
    if packed { heads::merge(g, y) } else { Ok(y) }
}

fn standard(g: &mut Graph, n: &Node) -> Result<NodeId> {
    embed(g, n, &n.int("num_heads").unwrap_or(0).into(), [n.input(1)?, n.input(2)?], n.optional(3)?)
}

fn microsoft(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let [x, mut positions, cos, sin] = n.inputs()?;
    if n.flag("is_packed_batching") {
        unsupported!("packed batches are not supported");
    }
    let (shape, [_, pairs]) = (g.shape(x), g.sizes(cos)?);
    let [_, .., length, _] = &shape[..] else { invalid!("it needs 3 or 4 axes") };
    if g.rank(positions) < 2 {
        // One number is where the sequence starts.
        let all = t(g.only(positions)?).cast(DType::I64) + g.iota(length)?;
        positions = g.eval(all)?;
    }
    let count = head_count(g, n, x, &pairs)?;
    embed(g, n, &count, [cos, sin], Some(positions))
}

/// For each pair of features, which of the time, the row and the column gives its position.
fn position_sources(n: &Node) -> Result<Vec<i64>> {
    let &[time, rows, cols] = n.required("mrope_section", Node::ints)? else {
        invalid!("`mrope_section` needs 3 sizes")
    };
    let is_valid = [time, rows, cols].iter().all(|size| (0..1 << 16).contains(size));
    ensure!(is_valid, "a size in `mrope_section` is out of range");
    let pairs = 0..time + rows + cols;
    Ok(match n.int("mrope_layout").unwrap_or(0) {
        0 => pairs.map(|pair| i64::from(pair >= time) + i64::from(pair >= time + rows)).collect(),
        1 => pairs
            .map(|pair| if pair / 3 < [0, rows, cols][pair as usize % 3] { pair % 3 } else { 0 })
            .collect(),
        other => invalid!("there is no layout {other}"),
    })
}

/// The rotary embedding of vision-language models, in which a token has three positions.
fn multimodal(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let [x, positions, cos, sin] = n.inputs()?;
    if n.flag("is_packed_batching") {
        unsupported!("packed batches are not supported");
    }
    let (sources, [_, batch, length], positions) =
        (position_sources(n)?, g.sizes(positions)?, g.indices(positions)?);
    let (pairs, sources) = (Dim::from(sources.len()), vector(g, &sources)?);
    let positions = g.gather(positions, 0, sources)?;
    let [cos, sin] = [cos, sin].map(|table| -> Result<_> {
        let [rows, cols] = g.sizes(table)?;
        g.need(cols.ge(&pairs), "its tables are narrower than its sections")?;
        let values = g.compute(&[batch.clone(), length.clone(), pairs.clone()], |s, i| {
            let position = s.load(positions, [i[2].clone(), i[0].clone(), i[1].clone()]);
            s.lookup(position, &rows, false, |row| s.load(table, [row, i[2].clone()]))
        })?;
        let values = t(g.widen(values)?);
        Ok(g.eval(values * n.float("scale").unwrap_or(1.0))?)
    });
    let count = head_count(g, n, x, &pairs)?;
    embed(g, n, &count, [cos?, sin?], None)
}

/// The heads in `x`. Unless the node states them, every feature is in one of `pairs` pairs.
fn head_count(g: &mut Graph, n: &Node, x: NodeId, pairs: &Dim) -> Result<Dim> {
    match (n.int("num_heads").unwrap_or(0), &g.shape(x)[..]) {
        (0, [_, _, features]) => divide_evenly(g, features, &(pairs * 2)),
        (count, _) => Ok(count.into()),
    }
}
