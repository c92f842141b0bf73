//! Turns matmuls and convolutions of dequantised operands into int8 ones.
//!
//! ```text
//! matmul (x - p) * s, (w - q) * t  =>  (matmul x, w  -  p * sum(w)  -  q * sum(x - p)) * (s * t)
//! ```
//!
//! `x` becomes `u8` and `w` `i8`, which is what CPUs have instructions for. This
//! covers pairs of QuantizeLinear and DequantizeLinear, and without the scales, the integer
//! operators.

use anyshape_core::scalar::Binary;
use anyshape_core::{DType, Dim, Scalar};
use anyshape_graph::{Elementwise, Graph, NodeId, Op, Result, Windows, channels_first};

use crate::constants::constant_nodes;

/// The longest inner axis whose sum of int8 products, less their zero points, always fits an `i32`.
pub const MAX_DEPTH: i64 = i32::MAX as i64 / (255 * 255);

/// How many operators may lie between the int8 values and the product.
const MAX_STEPS: u32 = 8;

/// A quantised value: `(codes - zero) * scale`. The zero point and the scale have the codes' rank,
/// or rank 0, with a size of 1 on each axis that they repeat along.
#[derive(Clone, Copy)]
pub struct Quantized {
    pub codes: NodeId,
    pub zero: Option<NodeId>,
    pub scale: Option<NodeId>,
}

/// Replaces each matmul or convolution of two dequantised int8 operands by an integer one.
pub fn multiply_int8(graph: &Graph) -> Result<Graph> {
    let has_bytes = |id| {
        matches!(graph.dtype(id), DType::U8 | DType::I8) || matches!(graph[id].op, Op::Control(_))
    };
    if !graph.ids().any(has_bytes) {
        return Ok(graph.clone());
    }
    let constant = constant_nodes(graph);
    graph.rebuild(|new, id, args| {
        let node = &graph[id];
        let is_dense =
            node.op == Op::MatMul || matches!(&node.op, Op::Conv(conv) if conv.groups == 1);
        // A float product of two activations is left whole, since it may be part of an attention.
        let is_exact = node.op == Op::MatMul && node.ty.dtype.is_int();
        if !is_dense || !is_exact && (!constant[node.args[1].get()] || constant[node.args[0].get()])
        {
            return crate::within_bodies(new, &node.op, args, multiply_int8);
        }
        let (Some(x), Some(w)) =
            (quantized(new, args[0], MAX_STEPS)?, quantized(new, args[1], MAX_STEPS)?)
        else {
            return Ok(None);
        };
        let (left, right) = (new.rank(args[0]), new.shape(args[1]));
        // The reduction axes of each operand.
        let (ours, theirs) = match node.op {
            Op::MatMul => (left - 1..left, right.len() - 2..right.len() - 1),
            _ => (0..left, 1..left),
        };
        let depth = right[theirs.clone()].iter().product::<Dim>().as_const();
        let fits =
            depth.is_some_and(|depth| depth > 0 && (depth <= MAX_DEPTH || node.ty.dtype.is_int()));
        let has_one_matrix = node.op != Op::MatMul || right.len() == 2;
        if !(is_exact || fits && has_one_matrix) || x.varies(new, ours) || w.varies(new, theirs) {
            return Ok(None);
        }
        multiply(new, &node.op, x, w, node.ty.dtype).map(Some)
    })
}

/// An int8 matmul or convolution, as `op` says. The weights may have a scale and a zero point for
/// each output channel. `x` may have them for each row of a matrix, or a scale for each image or
/// each window.
pub fn multiply(
    g: &mut Graph,
    op: &Op,
    x: Quantized,
    w: Quantized,
    dtype: DType,
) -> Result<NodeId> {
    let (x, w) = (x.with_8_bit_type(g, DType::U8)?, w.with_8_bit_type(g, DType::I8)?);
    let Op::Conv(conv) = op else { return product(g, x, w, dtype) };
    let w = w.map(g, Graph::flat)?;
    let (rank, zero) = (g.rank(x.codes), x.zero.map(|zero| g.reshape(zero, &[])).transpose()?);
    let fill = zero.unwrap_or_else(|| g.scalar(0i32.into()));
    let fill = g.cast(fill, DType::U8)?;
    let Windows { rows, filters } = g.windows(conv, [x.codes, w.codes, fill])?;
    let (x, w) = (Quantized { codes: rows, zero, ..x }, Quantized { codes: filters, ..w });
    let y = product(g, x, w, dtype)?;
    g.transpose(y, &channels_first(rank))
}

fn product(g: &mut Graph, x: Quantized, w: Quantized, dtype: DType) -> Result<NodeId> {
    let mut sums = g.add(Op::MatMul, &[x.codes, w.codes])?;
    let mut subtract = |g: &mut Graph, zero, terms, axis| -> Result<()> {
        let totals = g.add(Op::Reduce(Binary::Add, vec![axis]), &[terms])?;
        let excess = g.map(Binary::Mul, &[totals, zero])?;
        g.map(Binary::Sub, &[sums, excess]).map(|less| sums = less)
    };
    if let Some(zero) = x.zero {
        let weights = g.cast(w.codes, DType::I32)?;
        subtract(g, zero, weights, g.rank(weights) - 2)?;
    }
    if let Some(zero) = w.zero {
        let codes = g.cast(x.codes, DType::I32)?;
        let centred = x.zero.map_or(Ok(codes), |own| g.map(Binary::Sub, &[codes, own]))?;
        subtract(g, zero, centred, g.rank(codes) - 1)?;
    }
    let scale = match (x.scale, w.scale) {
        (Some(a), Some(b)) => Some(g.map(Binary::Mul, &[a, b])?),
        (a, b) => a.or(b),
    };
    let sums = g.cast(sums, dtype)?;
    scale.map_or(Ok(sums), |scale| g.map(Binary::Mul, &[sums, scale]))
}

fn quantized(g: &mut Graph, id: NodeId, steps: u32) -> Result<Option<Quantized>> {
    if steps == 0 || !matches!(g.dtype(id), DType::F32 | DType::I32) {
        return Ok(None);
    }
    let (op, args) = (g[id].op.clone(), g[id].args.clone());
    let inner = match (&op, args.first()) {
        (Op::Map(Elementwise::Cast(_)), Some(&codes))
            if matches!(g.dtype(codes), DType::U8 | DType::I8) =>
        {
            return Ok(Some(Quantized { codes, zero: None, scale: None }));
        }
        (
            Op::Map(Elementwise::Binary(Binary::Sub | Binary::Mul))
            | Op::Transpose(_)
            | Op::Reshape(_),
            Some(&x),
        ) => quantized(g, x, steps - 1)?,
        _ => None,
    };
    let Some(inner) = inner else { return Ok(None) };
    Ok(match op {
        Op::Map(Elementwise::Binary(Binary::Sub)) if inner.zero.or(inner.scale).is_none() => {
            let zero = before_broadcast(g, args[1])?;
            is_like(g, zero, inner.codes).then_some(Quantized { zero: Some(zero), ..inner })
        }
        Op::Map(Elementwise::Binary(Binary::Mul))
            if inner.scale.is_none() && g.dtype(id) == DType::F32 =>
        {
            Some(Quantized { scale: Some(before_broadcast(g, args[1])?), ..inner })
        }
        Op::Transpose(_) => {
            let moved = inner.map(g, |g, part| {
                if g.rank(part) == 0 { Ok(part) } else { g.add(op.clone(), &[part]) }
            })?;
            Some(Quantized { codes: g.add(op, &[inner.codes])?, ..moved })
        }
        Op::Reshape(_) if !inner.varies(g, 0..g.rank(inner.codes)) => {
            let scalars = inner.map(g, |g, part| g.reshape(part, &[]))?;
            Some(Quantized { codes: g.add(op, &[inner.codes])?, ..scalars })
        }
        _ => None,
    })
}

/// `id` before any broadcast.
fn before_broadcast(g: &mut Graph, id: NodeId) -> Result<NodeId> {
    match (g[id].op.clone(), g[id].args.first().copied()) {
        (Op::Fill(value, _), _) => Ok(g.scalar(value)),
        (Op::Broadcast(shape), Some(x)) => {
            let ones = vec![Dim::ONE; shape.len() - g.rank(x)];
            g.reshape(x, &[ones, g.shape(x)].concat())
        }
        (Op::Map(Elementwise::Cast(to)), Some(x)) if !matches!(g[x].op, Op::Map(_)) => {
            let x = before_broadcast(g, x)?;
            g.cast(x, to)
        }
        _ => Ok(id),
    }
}

/// The tensor of a constant, looking through views and widening casts.
fn values(g: &Graph, mut id: NodeId) -> Option<Vec<f64>> {
    loop {
        match &g[id].op {
            Op::Fill(value, _) => return Some(vec![value.to_f64()]),
            Op::Constant(tensor) => return Some(tensor.scalars().map(|it| it.to_f64()).collect()),
            Op::Map(Elementwise::Cast(_))
                if g.dtype(g[id].args[0]).size() >= g.dtype(id).size() =>
            {
                return None;
            }
            Op::Reshape(_) | Op::Transpose(_) | Op::Map(Elementwise::Cast(_)) => id = g[id].args[0],
            _ => return None,
        }
    }
}

/// Whether `id` is known to hold only values that the type of `codes` can.
fn is_like(g: &Graph, id: NodeId, codes: NodeId) -> bool {
    let dtype = g.dtype(codes);
    let widens =
        matches!(g[id].op, Op::Map(Elementwise::Cast(_))) && g.dtype(g[id].args[0]) == dtype;
    let fits = |&value: &f64| Scalar::float(dtype, value).to_f64() == value;
    widens || values(g, id).is_some_and(|all| all.iter().all(fits))
}

impl Quantized {
    /// This value with `change` applied to its zero point and its scale.
    fn map(
        self,
        g: &mut Graph,
        change: impl Fn(&mut Graph, NodeId) -> Result<NodeId>,
    ) -> Result<Self> {
        let [zero, scale] =
            [self.zero, self.scale].map(|it| it.map(|it| change(g, it)).transpose());
        Ok(Self { zero: zero?, scale: scale?, ..self })
    }

    fn varies(self, g: &Graph, axes: std::ops::Range<usize>) -> bool {
        let varies =
            |part| g.shape(part).get(axes.clone()).unwrap_or_default().iter().any(|n| *n != 1);
        self.zero.into_iter().chain(self.scale).any(varies)
    }

    /// This value with codes of the 8-bit type `dtype`, and an `i32` zero point unless that is 0.
    fn with_8_bit_type(self, g: &mut Graph, dtype: DType) -> Result<Self> {
        let (mut codes, mut shift) = (self.codes, 0i32);
        if g.dtype(codes) != dtype {
            shift = if dtype == DType::U8 { 128 } else { -128 };
            let (wide, by) = (g.cast(codes, DType::I32)?, g.scalar(shift.into()));
            let moved = g.map(Binary::Add, &[wide, by])?;
            codes = g.cast(moved, dtype)?;
        }
        let known = self.zero.map_or(Some(vec![0.0]), |zero| values(g, zero));
        if known.is_some_and(|all| all.iter().all(|&zero| zero == -f64::from(shift))) {
            return Ok(Self { codes, zero: None, ..self });
        }
        let mut zero = g.scalar(shift.into());
        if let Some(own) = self.zero {
            let own = g.cast(own, DType::I32)?;
            zero = g.map(Binary::Add, &[own, zero])?;
        }
        Ok(Self { codes, zero: Some(zero), ..self })
    }
}
