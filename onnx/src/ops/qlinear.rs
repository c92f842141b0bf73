//! ONNX Runtime's operators on quantised tensors. Most are a float operator between a
//! dequantisation and a quantisation.

use anyshape_graph::{channels_first, channels_last};

use super::linear::transposed_if;
use super::prelude::*;
use super::quantize::{
    along, dequantize, dequantize_to_f32, integer_matmul, linear_conv, minus_zero_point, quantize,
    quantize_dynamically, rounded,
};
use super::{activation, pool, reduce};

pub const OPERATORS: &[Operator] = &in_domain(
    MICROSOFT,
    [
        one("DequantizeLinear", 1, dequantize),
        one("DynamicQuantizeMatMul", 1, dynamic_matmul),
        one("MatMulInteger16", 1, |g, n| integer_matmul(g, n, [0, 2], [1, 3])),
        one("MatMulIntegerToFloat", 1, |g, n| scaled_matmul(g, n, [0, 2, 4], [1, 3, 5], 6)),
        one("NhwcMaxPool", 1, |g, n| {
            with_channels_first(g, n, true, |g, n| n.import_as(g, pool::OPERATORS, "MaxPool"))
        }),
        many("QAttention", 1, attention).note("No rotary embedding or shared buffer."),
        many("QEmbedLayerNormalization", 1, embed),
        one("QGemm", 1, gemm),
        one("QLinearAdd", 1, |g, n| binary(g, n, Binary::Add)),
        one("QLinearAveragePool", 1, |g, n| on_images(g, n, average_pool)),
        one("QLinearConcat", 1, concat),
        one("QLinearConv", 1, |g, n| on_images(g, n, linear_conv)),
        one("QLinearGlobalAveragePool", 1, |g, n| {
            on_images(g, n, |g, n| unary(g, n, pool::OPERATORS, "GlobalAveragePool"))
        }),
        one("QLinearLeakyRelu", 1, |g, n| unary(g, n, activation::OPERATORS, "LeakyRelu")),
        one("QLinearMul", 1, |g, n| binary(g, n, Binary::Mul)),
        one("QLinearReduceMean", 1, |g, n| unary(g, n, reduce::OPERATORS, "ReduceMean")),
        one("QLinearSigmoid", 1, |g, n| unary(g, n, activation::OPERATORS, "Sigmoid")),
        one("QLinearSoftmax", 1, softmax),
        one("QLinearWhere", 1, choose),
        one("QuantizeLinear", 1, quantize),
    ],
);

/// The input positions of a quantised tensor, its scale and its zero point.
type Operand = [usize; 3];

/// Dequantises an operand. Its scale and zero point may be vectors along `axis`.
fn value(g: &mut Graph, n: &Node, [x, scale, zero]: Operand, axis: i64) -> Result<NodeId> {
    dequantize_to_f32(g, n.input(x)?, n.input(scale)?, n.optional(zero)?, axis)
}

/// Quantises `y` to the type of the operand `like`. The zero point follows the scale.
fn result(g: &mut Graph, n: &Node, y: NodeId, like: usize, scale: usize) -> Result<NodeId> {
    let zero = n.optional(scale + 1)?.map(|zero| g.only(zero)).transpose()?;
    let steps = t(y) / g.only(n.input(scale)?)?;
    Ok(g.eval(rounded(steps, zero, g.dtype(n.input(like)?)))?)
}

fn unary(g: &mut Graph, n: &Node, family: &[Operator], operator: &str) -> Result<NodeId> {
    let x = value(g, n, [0, 1, 2], 1)?;
    let y = n.with_inputs([Some(x)]).import_as(g, family, operator)?;
    result(g, n, y, 0, 3)
}

/// Unlike AveragePool, it divides by the whole kernel wherever it counts the padding.
fn average_pool(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let x = value(g, n, [0, 1, 2], 1)?;
    let y = pool::average(g, &n.with_inputs([Some(x)]), true)?;
    result(g, n, y, 0, 3)
}

fn softmax(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let (x, flattens) = (value(g, n, [0, 1, 2], 1)?, n.required("opset", Node::int)? < 13);
    let axis = n.axis(g, -1, g.rank(x))?;
    let y = super::softmax::along(g, x, axis, flattens, super::softmax::softmax)?;
    result(g, n, y, 0, 3)
}

fn binary(g: &mut Graph, n: &Node, op: Binary) -> Result<NodeId> {
    let operands = [value(g, n, [0, 1, 2], 1)?, value(g, n, [3, 4, 5], 1)?];
    let y = g.map(op, &operands)?;
    result(g, n, y, 0, 6)
}

fn choose(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let (then, otherwise) = (value(g, n, [1, 2, 3], 1)?, value(g, n, [4, 5, 6], 1)?);
    let y = g.select(n.input(0)?, then, otherwise)?;
    result(g, n, y, 1, 7)
}

fn concat(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let parts = (2..n.inputs.len().max(3)).step_by(3).map(|x| {
        let part = value(g, n, [x, x + 1, x + 2], 1)?;
        result(g, n, part, 2, 0)
    });
    let parts = parts.collect::<Result<Vec<_>>>()?;
    super::movement::concat(g, n, &parts)
}

fn on_images(g: &mut Graph, n: &Node, import: Import<NodeId>) -> Result<NodeId> {
    with_channels_first(g, n, n.flag("channels_last"), import)
}

/// Imports an operator on images, whose first operand and result may have their channels last.
fn with_channels_first(
    g: &mut Graph,
    n: &Node,
    are_last: bool,
    import: Import<NodeId>,
) -> Result<NodeId> {
    if !are_last {
        return import(g, n);
    }
    let rank = g.rank(n.input(0)?);
    ensure!(rank > 2, "it needs a batch of images");
    let mut inputs = (0..n.inputs.len()).map(|at| n.optional(at)).collect::<Result<Vec<_>>>()?;
    inputs[0] = Some(g.transpose(n.input(0)?, &channels_first(rank))?);
    let y = import(g, &n.with_inputs(inputs))?;
    Ok(g.transpose(y, &channels_last(rank))?)
}

/// Dequantises a matmul's `sums`. The operands' scales may be vectors, for the rows and for the
/// columns.
fn scaled(g: &mut Graph, n: &Node, sums: NodeId, [a, b]: [usize; 2]) -> Result<Term> {
    let (a, b) = (along(g, n.input(a)?, sums, -2)?, along(g, n.input(b)?, sums, -1)?);
    Ok(t(sums).cast(DType::F32) * (t(a).cast(DType::F32) * t(b).cast(DType::F32)))
}

fn scaled_matmul(g: &mut Graph, n: &Node, a: Operand, b: Operand, bias: usize) -> Result<NodeId> {
    let sums = integer_matmul(g, n, [a[0], a[2]], [b[0], b[2]])?;
    let mut y = scaled(g, n, sums, [a[1], b[1]])?;
    if let Some(bias) = n.optional(bias)? {
        y = y + t(g.broadcast(bias, &g.shape(sums))?).cast(DType::F32);
    }
    Ok(g.eval(y.cast(g.dtype(n.input(b[1])?)))?)
}

fn dynamic_matmul(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let [quantized, scale, zero] = quantize_dynamically(g, n.input(0)?)?.map(Some);
    let inputs =
        [quantized, scale, zero, n.optional(1)?, n.optional(2)?, n.optional(3)?, n.optional(4)?];
    scaled_matmul(g, &n.with_inputs(inputs), [0, 1, 2], [3, 4, 5], 6)
}

fn gemm(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let [a, b] = [(0, "transA", -2), (3, "transB", -1)].map(|(position, flag, axis)| {
        g.sizes::<2>(n.input(position)?)?;
        let quantized = transposed_if(g, n.input(position)?, n.flag(flag))?;
        minus_zero_point(g, quantized, n.optional(position + 2)?, axis)
    });
    let mut sums = g.matmul(a?, b?)?;
    if let Some(bias) = n.optional(6)? {
        let bias = g.broadcast(bias, &g.shape(sums))?;
        sums = g.map(Binary::Add, &[sums, bias])?;
    }
    let (y, alpha) = (scaled(g, n, sums, [1, 4])?, n.float("alpha").unwrap_or(1.0));
    let y = g.eval(if alpha == 1.0 { y } else { y * alpha })?;
    if n.optional(7)?.is_some() { result(g, n, y, 8, 7) } else { Ok(y) }
}

fn attention(g: &mut Graph, n: &Node) -> Result<Vec<NodeId>> {
    let (x, w) = (value(g, n, [0, 3, 6], -2)?, value(g, n, [1, 4, 7], -1)?);
    let dtype = g.dtype(n.input(2)?);
    let [x, w] = [x, w].map(|operand| g.cast(operand, dtype));
    let inputs = [Some(x?), Some(w?), n.optional(2)?, n.optional(5)?, n.optional(8)?];
    super::fused_attention::attention_with_weights(g, &n.with_inputs(inputs))
}

fn embed(g: &mut Graph, n: &Node) -> Result<Vec<NodeId>> {
    // The scale and zero point of each table follow it by 6 and 11 places.
    super::fused::embed(g, n, None, &|g, position, quantized| {
        dequantize_to_f32(g, quantized, n.input(position + 6)?, n.optional(position + 11)?, -1)
    })
}
