//! Linear quantisation, and the products of quantised tensors.

use super::cast::minifloat;
use super::conv::{add_bias, convolve};
use super::prelude::*;

pub const OPERATORS: &[Operator] = &[
    one("ConvInteger", 10, |g, n| integer_conv(g, n, [0, 2], [1, 3])),
    one("DequantizeLinear", 10, dequantize),
    many("DynamicQuantizeLinear", 11, |g, n| Ok(quantize_dynamically(g, n.input(0)?)?.into())),
    one("MatMulInteger", 10, |g, n| integer_matmul(g, n, [0, 2], [1, 3])),
    one("QLinearConv", 10, linear_conv),
    one("QLinearMatMul", 10, linear_matmul).note("Integers only."),
    one("QuantizeLinear", 10, quantize),
];

/// A scale or zero point in the shape of `x`. It is one value, or a list along `axis`.
pub fn along(g: &mut Graph, values: NodeId, x: NodeId, axis: i64) -> Result<NodeId> {
    let shape = g.shape(x);
    let values = match (g.rank(values), g.axis(axis, shape.len())) {
        (1, Ok(axis)) => g.unsqueeze(values, &(1..shape.len() - axis).collect::<Vec<_>>())?,
        (0 | 1, _) => g.only(values)?,
        _ => values,
    };
    Ok(g.broadcast(values, &shape)?)
}

/// The operand at `position` of QuantizeLinear or DequantizeLinear, in the shape of the first.
fn parameter(g: &mut Graph, n: &Node, position: usize) -> Result<Option<NodeId>> {
    let (x, block) = (n.input(0)?, n.int("block_size").unwrap_or(0));
    let Some(values) = n.optional(position)? else { return Ok(None) };
    if block <= 0 || g.ty(values).count() == 1 {
        return along(g, values, x, n.int("axis").unwrap_or(1)).map(Some);
    }
    let (shape, axis) = (g.shape(x), n.axis(g, 1, g.rank(x))?);
    let blocks = replaced(&shape, axis, shape[axis].ceil_div(block));
    g.need_shape(values, &blocks, "it needs a scale and zero point for each block")?;
    Ok(Some(g.compute(&shape, |s, i| s.load(values, replaced(i, axis, i[axis].floor_div(block))))?))
}

/// Rounds `x` to the nearest integer, adds the zero point, and saturates to `dtype`.
pub fn rounded(x: Term, zero: Option<NodeId>, dtype: DType) -> Term {
    let whole = x.map(Unary::Round).cast(DType::F32);
    zero.map_or(whole.clone(), |zero| whole + t(zero).cast(DType::F32)).cast(dtype)
}

pub fn quantize(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let [x, scale] = n.inputs()?;
    let dtype =
        n.optional(2)?.map(|zero| g.dtype(zero)).or(n.dtype("output_dtype")?).unwrap_or(DType::U8);
    ensure!(
        n.dtype("output_dtype")?.is_none_or(|it| it == dtype),
        "`output_dtype` is not the type of its zero point"
    );
    ensure!(dtype.is_int() || dtype.is_narrow(), "it cannot quantise to {dtype}");
    let precision = arithmetic(n.dtype("precision")?.unwrap_or(g.dtype(scale)));
    let (scale, zero) = (parameter(g, n, 1)?.unwrap_or(scale), parameter(g, n, 2)?);
    let steps = t(g.rounded(x)?).cast(precision) / t(scale).cast(precision);
    if dtype.is_int() {
        return Ok(g.eval(rounded(steps, zero, dtype))?);
    }
    // Adding a zero point of 0 would lose the sign of a negative zero.
    let moved = |zero| steps.cast(DType::F32) - (t(0.0) - t(zero).cast(DType::F32));
    Ok(g.eval(minifloat(n, zero.map_or(steps.clone(), moved), dtype)?)?)
}

/// The float that a scale of this type computes in.
fn arithmetic(scale: DType) -> DType {
    if scale.is_float() && !scale.is_narrow() { scale } else { DType::F32 }
}

pub fn dequantize(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let [x, scale] = n.inputs()?;
    let dtype = n.dtype("output_dtype")?.unwrap_or(arithmetic(g.dtype(scale)));
    let (scale, zero) = (parameter(g, n, 1)?.unwrap_or(scale), parameter(g, n, 2)?);
    let [x, scale] = [x, scale].map(|x| t(x).cast(dtype.widened()));
    let minus_zero_point = zero.map_or(x.clone(), |zero| x - t(zero).cast(dtype.widened()));
    Ok(g.eval((minus_zero_point * scale).cast(dtype))?)
}

/// Dequantises the integers `x` to `f32`. Their scale and zero point may be vectors along `axis`.
pub fn dequantize_to_f32(
    g: &mut Graph,
    x: NodeId,
    scale: NodeId,
    zero: Option<NodeId>,
    axis: i64,
) -> Result<NodeId> {
    ensure!(g.dtype(x).is_int(), "it needs integers, not {}", g.dtype(x));
    let mut float = |values| along(g, values, x, axis).map(|it| t(it).cast(DType::F32));
    let mut minus_zero_point = t(x).cast(DType::F32);
    if let Some(zero) = zero {
        minus_zero_point = minus_zero_point - float(zero)?;
    }
    let value = minus_zero_point * float(scale)?;
    Ok(g.eval(value)?)
}

/// Quantises `x` to `u8` over its own range. Returns the quantised tensor, the scale and the zero
/// point.
pub fn quantize_dynamically(g: &mut Graph, x: NodeId) -> Result<[NodeId; 3]> {
    let [low, high] = [Binary::Min, Binary::Max].map(|op| -> Result<_> {
        let extreme = g.reduce(op, x, &(0..g.rank(x)).collect::<Vec<_>>())?;
        Ok(t(g.only(extreme)?).with(op, 0.0))
    });
    let (low, high) = (low?, high?);
    let scale = g.eval(high.equals(&low).select(1.0, (&high - &low) / 255.0))?;
    let zero = g.eval(rounded(-low / scale, None, DType::U8))?;
    Ok([g.eval(rounded(t(x) / scale, Some(zero), DType::U8))?, scale, zero])
}

/// An operand as `i32`, less its zero point, which may be a list along `axis`.
pub fn minus_zero_point(
    g: &mut Graph,
    x: NodeId,
    zero: Option<NodeId>,
    axis: i64,
) -> Result<NodeId> {
    ensure!(g.dtype(x).is_int(), "it needs integers, not {}", g.dtype(x));
    let x = g.cast(x, DType::I32)?;
    let Some(zero) = zero else { return Ok(x) };
    let zero = along(g, zero, x, axis)?;
    Ok(g.eval(t(x) - t(zero).cast(DType::I32))?)
}

pub fn integer_matmul(g: &mut Graph, n: &Node, a: [usize; 2], b: [usize; 2]) -> Result<NodeId> {
    let a = minus_zero_point(g, n.input(a[0])?, n.optional(a[1])?, -2)?;
    let b = minus_zero_point(g, n.input(b[0])?, n.optional(b[1])?, -1)?;
    Ok(g.matmul(a, b)?)
}

fn integer_conv(g: &mut Graph, n: &Node, x: [usize; 2], w: [usize; 2]) -> Result<NodeId> {
    let x = minus_zero_point(g, n.input(x[0])?, n.optional(x[1])?, 1)?;
    let w = minus_zero_point(g, n.input(w[0])?, n.optional(w[1])?, 0)?;
    convolve(g, n, x, w)
}

/// Quantises the sums of a QLinear operator. Its operands' scales may be lists along `axes`.
fn requantized(g: &mut Graph, n: &Node, sums: NodeId, axes: [i64; 2]) -> Result<NodeId> {
    let mut operand = |position, axis| along(g, n.input(position)?, sums, axis);
    let [a, b, y] = [operand(1, axes[0])?, operand(4, axes[1])?, operand(6, axes[0])?]
        .map(|x| t(x).cast(DType::F32));
    let zero = operand(7, axes[0])?;
    Ok(g.eval(rounded(t(sums).cast(DType::F32) * (a * b / y), Some(zero), g.dtype(zero)))?)
}

fn linear_matmul(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let sums = integer_matmul(g, n, [0, 2], [3, 5])?;
    requantized(g, n, sums, [-2, -1])
}

pub fn linear_conv(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let sums = integer_conv(g, n, [0, 2], [3, 5])?;
    let sums = add_bias(g, sums, n.optional(8)?)?;
    requantized(g, n, sums, [1, 1])
}
