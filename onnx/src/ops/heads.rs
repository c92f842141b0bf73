//! The steps that the attention operators share. A tensor of heads is `[batch, heads, length,
//! width]`.

use super::common::divide_evenly;
use super::prelude::*;

/// `[batch, length, count * width]` as `count` heads.
pub fn split(g: &mut Graph, x: NodeId, count: &Dim) -> Result<NodeId> {
    let [batch, length, hidden] = g.sizes(x)?;
    let width = divide_evenly(g, &hidden, count)?;
    let x = g.reshape(x, &[batch, length, count.clone(), width])?;
    Ok(g.transpose(x, &[0, 2, 1, 3])?)
}

/// Undoes [`split`].
pub fn merge(g: &mut Graph, x: NodeId) -> Result<NodeId> {
    let [batch, count, length, width] = g.sizes(x)?;
    let x = g.transpose(x, &[0, 2, 1, 3])?;
    Ok(g.reshape(x, &[batch, length, count * width])?)
}

/// The number of heads that the attribute `name` gives.
pub fn count(n: &Node, name: &str) -> Result<Dim> {
    n.required(name, Node::int).map(Dim::from)
}

/// Repeats each head in place, so that there are `count`.
pub fn spread(g: &mut Graph, x: NodeId, count: &Dim) -> Result<NodeId> {
    let [batch, own, length, width] = g.sizes(x)?;
    if g.facts().same(&own, count) {
        return Ok(x);
    }
    let (times, x) = (divide_evenly(g, count, &own)?, g.unsqueeze(x, &[2])?);
    let x = g.broadcast(x, &[batch.clone(), own, times, length.clone(), width.clone()])?;
    Ok(g.reshape(x, &[batch, count.clone(), length, width])?)
}

/// Appends `x` to the cache `past`, if there is one.
pub fn after(g: &mut Graph, past: Option<NodeId>, x: NodeId) -> Result<NodeId> {
    past.map_or(Ok(x), |past| Ok(g.concat(&[past, x], 2)?))
}

/// `x` times `scale`, which by default is one over the square root of `width`.
pub fn scaled(g: &mut Graph, x: NodeId, scale: Option<f64>, width: &Dim) -> Result<NodeId> {
    let width = t(g.dim(width)?).cast(DType::F64);
    let scale = scale.map_or(t(1.0) / width.map(Unary::Sqrt), |scale| t(Scalar::from(scale)));
    Ok(g.eval(t(x) * scale.cast(g.dtype(x)))?)
}

/// The scaled products of queries and keys, `[batch, heads, queries, keys]`. f16 and bf16 are
/// widened to `f32`.
pub fn products(g: &mut Graph, [q, k]: [NodeId; 2], scale: Option<f64>) -> Result<NodeId> {
    let ([_, count, _, width], q, k) = (g.sizes(q)?, g.widen(q)?, g.widen(k)?);
    let k = spread(g, k, &count)?;
    let k = g.transpose(k, &[0, 1, 3, 2])?;
    let product = g.add(Op::MatMul, &[q, k])?;
    scaled(g, product, scale, &width)
}

/// Squashes scores to within the attribute `softcap`, if that is positive.
pub fn capped(g: &mut Graph, n: &Node, scores: NodeId) -> Result<NodeId> {
    let cap = n.float("softcap").filter(|&cap| cap > 0.0);
    Ok(g.eval(cap.map_or(t(scores), |cap| (t(scores) / cap).map(Func::Tanh) * cap))?)
}

/// The weighted sums of the values: `weights` times `v`.
pub fn weighted_values(g: &mut Graph, weights: NodeId, v: NodeId) -> Result<NodeId> {
    let (v, count) = (g.cast(v, g.dtype(weights))?, g.shape(weights).swap_remove(1));
    let v = spread(g, v, &count)?;
    Ok(g.add(Op::MatMul, &[weights, v])?)
}

/// An integer for each item of the batch, as `i64[batch, 1, 1, 1]`.
pub fn per_item(g: &mut Graph, x: NodeId, batch: &Dim) -> Result<Term> {
    Ok(t(g.reshape(x, &[batch.clone(), Dim::ONE, Dim::ONE, Dim::ONE])?).cast(DType::I64))
}

/// Collects the masks and biases that are added to scores. Their sum is broadcast only as far as
/// its parts need.
pub struct Bias {
    /// The shape of the scores.
    pub shape: [Dim; 4],
    dtype: DType,
    parts: Vec<NodeId>,
    /// Each query's number, as a column, and each key's, as a row.
    pub query: Term,
    pub key: Term,
}

impl Bias {
    pub fn on(g: &mut Graph, scores: NodeId) -> Result<Self> {
        let shape: [Dim; 4] = g.sizes(scores)?;
        let (query, key) = (g.iota(&shape[2])?, t(g.iota(&shape[3])?));
        let query = t(g.unsqueeze(query, &[1])?);
        Ok(Self { shape, dtype: g.dtype(scores), parts: Vec::new(), query, key })
    }

    pub fn add(&mut self, g: &mut Graph, part: Term) -> Result<()> {
        let part = g.eval(part.cast(self.dtype))?;
        ensure!(g.rank(part) <= 4, "a mask or bias has at most 4 axes");
        self.parts.push(part);
        Ok(())
    }

    /// Adds `penalty` wherever `allowed` is false.
    pub fn restrict(&mut self, g: &mut Graph, allowed: Term, penalty: f64) -> Result<()> {
        self.add(g, allowed.select(Scalar::int(self.dtype, 0), penalty))
    }

    /// The sum, with each axis of size 1 or as in the scores.
    pub fn total(&self, g: &mut Graph) -> Result<Option<NodeId>> {
        let mut shape = vec![Dim::ONE; 4];
        for part in self.parts.iter().map(|&part| g.shape(part)) {
            for (axis, _) in (0..4).rev().zip(part.iter().rev()).filter(|(_, size)| **size != 1) {
                shape[axis] = self.shape[axis].clone();
            }
        }
        let parts: Result<Vec<_>> =
            self.parts.iter().map(|&x| Ok(t(g.broadcast(x, &shape)?))).collect();
        Ok(parts?.into_iter().reduce(|a, b| a + b).map(|sum| g.eval(sum)).transpose()?)
    }

    /// For each query, whether every key is masked with minus infinity. Its softmax is then NaN.
    pub fn is_fully_masked(&self, g: &mut Graph) -> Result<Term> {
        let Some(total) = self.total(g)? else { return Ok(t(Scalar::from(false))) };
        Ok(t(g.reduce(Binary::Max, total, &[3])?).equals(f64::NEG_INFINITY))
    }

    pub fn apply(&self, g: &mut Graph, scores: NodeId) -> Result<NodeId> {
        self.total(g)?.map_or(Ok(scores), |total| Ok(g.eval(t(scores) + total)?))
    }
}

/// Cuts the last of three axes into parts of these sizes.
pub fn split_qkv(g: &mut Graph, x: NodeId, sizes: [Dim; 3]) -> Result<[NodeId; 3]> {
    let [_, _, all] = g.sizes(x)?;
    g.need(all.equals(sizes.iter().sum::<Dim>()), "its queries, keys and values do not add up")?;
    let [q, k, v] = [0, 1, 2].map(|part| g.part(x, 2, &sizes[..part].iter().sum(), &sizes[part]));
    Ok([q?, k?, v?])
}

/// The attribute `scale` of ONNX Runtime's operators, in which 0 stands for the default.
pub fn stated_scale(n: &Node) -> Option<f64> {
    n.float("scale").filter(|&scale| scale != 0.0)
}
