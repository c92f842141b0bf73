//! Block-quantised weights that stay packed: gathering rows from a table, and matmuls with a
//! dequantised operand.

use anyshape_core::dim::Atom;
use anyshape_core::{Class, Index};
use anyshape_graph::{Blockwise, Scope};

use super::prelude::*;

pub const OPERATORS: &[Operator] = &[one("GatherBlockQuantized", 1, gather)
    .domain(MICROSOFT)
    .note("The table stays packed. An index out of range gives zeros.")];

/// Sub-byte integers that are packed along the last axis, from each byte's low bits up.
struct Packed {
    bytes: NodeId,
    dtype: DType,
}

impl Packed {
    /// `x` either has a sub-byte type, or is `u8` that packs unsigned integers of `bits` bits.
    fn new(g: &mut Graph, x: NodeId, bits: i64) -> Result<Self> {
        let (dtype, shape) = (g.dtype(x), g.shape(x));
        let Some(length) = shape.last() else { invalid!("its operands need an axis") };
        if dtype == DType::U8 {
            let fits = |dtype: &DType| dtype.bits() as i64 == bits;
            let found = [DType::U2, DType::U4, DType::U8].into_iter().find(fits);
            let Some(dtype) = found else { invalid!("`bits` must be 2, 4 or 8") };
            return Ok(Self { bytes: x, dtype });
        }
        ensure!(dtype.is_narrow(), "it cannot dequantise {dtype}");
        let (last, bits) = (shape.len() - 1, dtype.bits() as i64);
        let parts = 8 / bits;
        let bytes = g.compute(&replaced(&shape, last, length.ceil_div(parts)), |s, i| {
            let part = |part: i64| {
                let code = s.load(x, replaced(i, last, (&i[last] * parts + part).min(length - 1)));
                let code = Expr::map(Elementwise::Bitcast(DType::U8), [code]);
                Expr::map(Binary::Shl, [code, Expr::Const(((part * bits) as u8).into())])
            };
            (1..parts).fold(part(0), |byte, next| Expr::map(Binary::Or, [byte, part(next)]))
        })?;
        Ok(Self { bytes, dtype })
    }

    /// The elements in a byte.
    fn parts(&self) -> i64 {
        8 / self.dtype.bits() as i64
    }

    fn load(&self, s: &Scope, at: &[Dim]) -> Expr {
        let last = at.len() - 1;
        let byte = s.load(self.bytes, replaced(at, last, at[last].floor_div(self.parts())));
        let shift = Expr::Dim(at[last].modulo(self.parts()) * self.dtype.bits()).cast(DType::U8);
        let code = Expr::map(Binary::Shr, [byte, shift]);
        Expr::map(Elementwise::Bitcast(self.dtype), [code]).cast(DType::F32)
    }
}

fn gather(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let ([data, indices, scales], bits) = (n.inputs()?, n.int("bits").unwrap_or(4));
    let (quantized, mut shape) = (Packed::new(g, data, bits)?, g.shape(data));
    let (last, is_bytes) = (shape.len() - 1, g.dtype(data) == DType::U8);
    shape[last] = &shape[last] * if is_bytes { quantized.parts() } else { 1 };
    let [axis, blocked] = [("gather_axis", 0), ("quantize_axis", 1)]
        .map(|(name, default)| g.axis(n.int(name).unwrap_or(default), shape.len()));
    let (axis, blocked) = (axis?, blocked?);
    let block = match n.int("block_size").unwrap_or(128) {
        0 => shape[blocked].max(1),
        size @ 1.. => size.into(),
        _ => invalid!("`block_size` must not be negative"),
    };

    // One scale may serve a whole axis.
    let shared: Vec<bool> = g.shape(scales).iter().map(|size| *size == 1).collect();
    let mut blocks = replaced(&shape, blocked, shape[blocked].ceil_div(&block));
    for (other, size) in blocks.iter_mut().enumerate() {
        if other != blocked && shared.get(other) == Some(&true) {
            *size = Dim::ONE;
        }
    }
    g.need_shape(scales, &blocks, "it needs a scale for each block")?;
    let zeros = n.optional(3)?.map(|zeros| Packed::new(g, zeros, bits)).transpose()?;
    if let Some(zeros) = &zeros {
        ensure!(zeros.dtype == quantized.dtype, "its zero points must have the type of its data");
        let packed = replaced(&blocks, last, blocks[last].ceil_div(zeros.parts()));
        g.need_shape(zeros.bytes, &packed, "it needs a zero point for each block")?;
    }

    let (indices, dtype) = (g.indices(indices)?, g.dtype(scales));
    let (picked, middle) = (g.shape(indices), if is_bytes { 1 << (bits - 1) } else { 0 });
    let is_valid = g.eval(t(indices).ge(-&shape[axis]) & t(indices).lt(&shape[axis]))?;
    let indices = g.eval(t(is_valid).select(indices, 0.0))?;
    Ok(g.compute(&[&shape[..axis], &picked, &shape[axis + 1..]].concat(), |s, i| {
        let (index, after) = i[axis..].split_at(picked.len());
        let value = s.lookup(s.load(indices, index), &shape[axis], true, |row| {
            let at = [&i[..axis], &[row], after].concat();
            let mut of_block = replaced(&at, blocked, at[blocked].floor_div(&block));
            of_block.iter_mut().zip(&shared).filter(|it| *it.1).for_each(|(i, _)| *i = Dim::ZERO);
            let usual = || Expr::Const((middle as f32).into());
            let zero = zeros.as_ref().map_or_else(usual, |zeros| zeros.load(s, &of_block));
            ((quantized.load(s, &at) - zero) * s.load(scales, of_block).cast(DType::F32))
                .cast(dtype)
        });
        let zero = Expr::Const(Scalar::int(dtype, 0));
        Expr::map(Elementwise::Select, [s.load(is_valid, index), value, zero])
    })?)
}

/// [`Graph::quantized_matmul`], in which a vector `x` counts as one row.
pub fn quantized_matmul(
    g: &mut Graph,
    x: NodeId,
    weights: [NodeId; 3],
    format: Blockwise,
    as_int8: bool,
) -> Result<NodeId> {
    let added: &[usize] = if g.rank(x) == 1 { &[0] } else { &[] };
    let rows = g.unsqueeze(x, added)?;
    let product = g.quantized_matmul(rows, weights, format, as_int8)?;
    Ok(g.squeeze(product, added)?)
}

/// `x` times `w`. If DequantizeLinear made `w` from constant sub-byte integers, or from int8 with a
/// scale for each block, the weights stay packed.
pub fn matmul(g: &mut Graph, x: NodeId, w: NodeId) -> Result<NodeId> {
    let found = Dequantized::find(g, w).filter(|_| g.dtype(x) == g.dtype(w));
    let Some(Dequantized { quantized, scales, zeros, axis, block }) = found else {
        return Ok(g.matmul(x, w)?);
    };
    let (dtype, blocks) = (g.dtype(quantized), g.shape(quantized)[axis].ceil_div(block));
    let shift = if dtype.class() == Class::Signed { 1 << (dtype.bits() - 1) } else { 0 };
    let zeros = zeros.map_or_else(|| g.fill(0f32.into(), &g.shape(quantized)), Ok)?;
    let [scales, zeros] =
        [scales, zeros].map(|it| g.narrow(it, axis, &Dim::ZERO, &block.into(), &blocks));
    let unsigned = |g: &mut Graph, x, dtype| g.eval(t(x).cast(dtype) + f64::from(shift));
    let parts = [unsigned(g, quantized, DType::I32)?, scales?, unsigned(g, zeros?, DType::F32)?];
    let [quantized, scales, zeros] = parts.map(|part| g.move_axis(part, axis, 0));
    quantized_matmul(
        g,
        x,
        [quantized?, scales?, zeros?],
        Blockwise { bits: dtype.bits(), block },
        false,
    )
}

/// A dequantised matrix, `(quantized - zeros) * scales`, whose three parts have one shape.
struct Dequantized {
    quantized: NodeId,
    scales: NodeId,
    zeros: Option<NodeId>,
    /// The axis of the three parts that is the matrix's first axis.
    axis: usize,
    /// How many adjacent elements along that axis share a scale and a zero point.
    block: usize,
}

impl Dequantized {
    fn find(g: &Graph, w: NodeId) -> Option<Self> {
        let operands = |x: NodeId, op: Binary| match g[x].args[..] {
            [a, b] if g[x].op == Op::Map(op.into()) => Some((a, b)),
            _ => None,
        };
        let (w, axis) = if let Op::Transpose(_) = g[w].op { (g[w].args[0], 1) } else { (w, 0) };
        let is_rounded = g.dtype(w).is_float() && g.dtype(w).size() == 2;
        let (centred, scales) = operands(if is_rounded { uncast(g, w) } else { w }, Binary::Mul)?;
        let difference = operands(centred, Binary::Sub);
        let (quantized, zeros) =
            (uncast(g, difference.map_or(centred, |it| it.0)), difference.map(|it| it.1));
        let (Op::Constant(stored), DType::F32) = (&g[quantized].op, g.dtype(scales)) else {
            return None;
        };
        let (dtype, depth) = (stored.dtype(), <[usize; 2]>::try_from(stored.shape()).ok()?[axis]);
        let block = run(g, scales, axis, depth)?;
        let zeros_fit =
            zeros.is_none_or(|it| [Some(block), Some(depth)].contains(&run(g, it, axis, depth)));
        // int8 weights with a scale for each column go to the integer kernels instead.
        let packs = dtype.is_int() && (dtype.is_narrow() || dtype.size() == 1 && block < depth);
        (packs && zeros_fit).then_some(Self { quantized, scales, zeros, axis, block })
    }
}

fn uncast(g: &Graph, x: NodeId) -> NodeId {
    if let Op::Map(Elementwise::Cast(_)) = g[x].op { g[x].args[0] } else { x }
}

/// The length of the runs of equal elements along an axis of a matrix, which is `depth` long.
fn run(g: &Graph, x: NodeId, axis: usize, depth: usize) -> Option<usize> {
    let (x, index) = (uncast(g, x), Index::new(axis));
    match &g[x].op {
        Op::Fill(..) => Some(depth),
        Op::Broadcast(_) => {
            let source = g.shape(g[x].args[0]);
            source.iter().rev().nth(1 - axis).is_none_or(|size| *size == 1).then_some(depth)
        }
        Op::Compute(Expr::Load(_, at), _) if at.len() == 2 && !at[1 - axis].has_index(index) => {
            match at[axis].as_atom() {
                Some(Atom::Div(i, block)) if *i == Dim::from(index) => {
                    block.as_const()?.try_into().ok()
                }
                _ => (at[axis] == 0).then_some(depth),
            }
        }
        _ => None,
    }
    .filter(|&run| run > 0)
}
