//! The fused layers that ONNX Runtime's tools put in deployed models, decomposed into graph
//! operators.

use super::activation::{self, tanh_gelu};
use super::norm::{normalize, rms_norm};
use super::prelude::*;
use super::{conv, elementwise, linear, retired};
use crate::proto::Attribute;

pub const OPERATORS: &[Operator] = &[
    one("BiasGelu", 1, |g, n| biased(g, n, |_, x| x.map(Func::Gelu))).domain(MICROSOFT),
    many("EmbedLayerNormalization", 1, |g, n| embed(g, n, n.optional(8)?, &|_, _, x| Ok(x)))
        .domain(MICROSOFT),
    one("FastGelu", 1, |g, n| biased(g, n, |_, x| tanh_gelu(x))).domain(MICROSOFT),
    one("FusedConv", 1, conv).domain(MICROSOFT),
    one("FusedGemm", 1, gemm).domain(MICROSOFT),
    one("FusedMatMul", 1, matmul).domain(MICROSOFT),
    one("Gelu", 1, |g, n| biased(g, n, |_, x| x.map(Func::Gelu))).domain(MICROSOFT),
    one("QuickGelu", 1, |g, n| biased(g, n, quick_gelu)).domain(MICROSOFT),
    many("SimplifiedLayerNormalization", 1, simplified),
    many("SimplifiedLayerNormalization", 1, simplified).domain(MICROSOFT),
    many("SkipLayerNormalization", 1, |g, n| skip(g, n, true)).domain(MICROSOFT),
    many("SkipSimplifiedLayerNormalization", 1, |g, n| skip(g, n, false)),
    many("SkipSimplifiedLayerNormalization", 1, |g, n| skip(g, n, false)).domain(MICROSOFT),
    one("TransposeMatMul", 1, matmul).domain(MICROSOFT),
];

/// The sum of `x` and those of `addends` that are given, in the shape of `x`. f16 and bf16 are
/// widened to `f32`.
fn sum(g: &mut Graph, x: NodeId, addends: &[Option<NodeId>]) -> Result<NodeId> {
    addends.iter().flatten().try_fold(g.widen(x)?, |sum, &addend| {
        let addend = g.broadcast(addend, &g.shape(x))?;
        Ok(g.eval(t(sum) + t(addend).cast(g.dtype(sum)))?)
    })
}

fn biased(g: &mut Graph, n: &Node, formula: fn(&Node, &Term) -> Term) -> Result<NodeId> {
    let x = sum(g, n.input(0)?, &[n.optional(1)?])?;
    Ok(g.eval(formula(n, &t(x)).cast(g.dtype(n.input(0)?)))?)
}

fn quick_gelu(n: &Node, x: &Term) -> Term {
    x * (x * n.float("alpha").unwrap_or(1.702)).map(Func::Sigmoid)
}

fn matmul(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let [a, b] = [(0, "A"), (1, "B")].map(|(position, name)| -> Result<_> {
        let (mut x, rank) = (n.input(position)?, g.rank(n.input(position)?));
        if rank > 2 && n.flag(&format!("transBatch{name}")) {
            x = g.move_axis(x, 0, rank - 2)?;
        }
        if rank > 1 && n.flag(&format!("trans{name}")) {
            Ok(g.move_axis(x, rank - 1, rank - 2)?)
        } else {
            Ok(x)
        }
    });
    let product = t(g.matmul(a?, b?)?);
    Ok(g.eval(
        n.float("alpha")
            .filter(|&alpha| alpha != 1.0)
            .map_or(product.clone(), |alpha| product * alpha),
    )?)
}

/// The activations that a fused layer may name: each one's family, and its parameters in order.
const ACTIVATIONS: &[(&str, &[Operator], &[&str])] = &[
    ("Celu", activation::OPERATORS, &["alpha"]),
    ("Clip", elementwise::OPERATORS, &["min", "max"]),
    ("Elu", activation::OPERATORS, &["alpha"]),
    ("HardSigmoid", activation::OPERATORS, &["alpha", "beta"]),
    ("HardSwish", activation::OPERATORS, &[]),
    ("LeakyRelu", activation::OPERATORS, &["alpha"]),
    ("ParametricSoftplus", retired::OPERATORS, &["alpha", "beta"]),
    ("Relu", activation::OPERATORS, &[]),
    ("ScaledTanh", retired::OPERATORS, &["alpha", "beta"]),
    ("Selu", activation::OPERATORS, &["alpha", "gamma"]),
    ("Sigmoid", activation::OPERATORS, &[]),
    ("Softplus", activation::OPERATORS, &[]),
    ("Softsign", activation::OPERATORS, &[]),
    ("Tanh", elementwise::OPERATORS, &[]),
    ("ThresholdedRelu", activation::OPERATORS, &["alpha"]),
];

/// Applies the node's `activation` to `x`. `parameter` gives a parameter by its number and its name.
fn activated(
    g: &mut Graph,
    n: &Node,
    x: NodeId,
    parameter: impl Fn(usize, &str) -> Option<f32>,
) -> Result<NodeId> {
    let Some(wanted) = n.string("activation").filter(|name| !name.is_empty()) else { return Ok(x) };
    let Some((_, family, names)) = ACTIVATIONS.iter().find(|it| it.0 == wanted) else {
        unsupported!("the activation `{wanted}` is not supported")
    };
    let attribute = |(number, &name): (usize, &&str)| {
        let Some(value) = parameter(number, name) else {
            invalid!("`{wanted}` needs its `{name}`")
        };
        Ok(Attribute { name: name.into(), f: Some(value), ..Attribute::default() })
    };
    let attributes = names.iter().enumerate().map(attribute).collect::<Result<Vec<_>>>()?;
    n.with_attributes(&attributes).with_inputs([Some(x)]).import_as(g, family, wanted)
}

/// A convolution, plus an optional residual, and then an activation.
fn conv(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let y = n.import_as(g, conv::OPERATORS, "Conv")?;
    let total = sum(g, y, &[n.optional(3)?])?;
    let total =
        activated(g, n, total, |number, _| n.floats("activation_params")?.get(number).copied())?;
    Ok(g.cast(total, g.dtype(y))?)
}

fn gemm(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let y = linear::gemm(g, n)?;
    activated(g, n, y, |_, name| Some(n.float(&format!("activation_{name}"))? as f32))
}

/// Normalises the last axis, centring it if asked, and applies a gain and a shift.
pub fn normalised(
    g: &mut Graph,
    x: NodeId,
    (center, epsilon): (bool, f64),
    gain: NodeId,
    shift: Option<NodeId>,
) -> Result<NodeId> {
    let (last, full) = (g.axis(-1, g.rank(x))?, g.dtype(x).widened());
    let y = normalize(g, x, last, center, epsilon)?;
    let y = t(y) * t(g.broadcast(gain, &g.shape(x))?).cast(full);
    let y = g.eval(y)?;
    let y = sum(g, y, &[shift])?;
    Ok(g.cast(y, g.dtype(gain))?)
}

/// The mean that a norm over `axes` takes off, and the factor that it then applies.
fn statistics(
    g: &mut Graph,
    x: NodeId,
    axes: &[usize],
    (center, epsilon): (bool, f64),
) -> Result<[NodeId; 2]> {
    let x = g.cast(x, DType::F32)?;
    let mean = g.mean(x, axes)?;
    let mean = if center { mean } else { g.fill(0f32.into(), &g.shape(mean))? };
    let squares = g.eval((t(x) - mean) * (t(x) - mean))?;
    let variance = t(g.mean(squares, axes)?);
    Ok([mean, g.eval(t(1.0) / (variance + epsilon).map(Unary::Sqrt))?])
}

fn simplified(g: &mut Graph, n: &Node) -> Result<Vec<NodeId>> {
    let (x, epsilon) = (n.input(0)?, n.float("epsilon").unwrap_or(1e-5));
    let axes: Vec<usize> = (n.axis(g, -1, g.rank(x))?..g.rank(x)).collect();
    Ok(vec![rms_norm(g, n)?, statistics(g, x, &axes, (false, epsilon))?[1]])
}

fn skip(g: &mut Graph, n: &Node, center: bool) -> Result<Vec<NodeId>> {
    let [x, skipped, gain] = n.inputs()?;
    let (shift, bias) =
        if center { (n.optional(3)?, n.optional(4)?) } else { (None, n.optional(3)?) };
    let (total, norm) =
        (sum(g, x, &[bias, Some(skipped)])?, (center, n.float("epsilon").unwrap_or(1e-12)));
    let (y, [mean, factor]) =
        (normalised(g, total, norm, gain, shift)?, statistics(g, total, &[g.rank(x) - 1], norm)?);
    Ok(vec![y, mean, factor, g.cast(total, g.dtype(x))?])
}

/// Dequantises elements of the operand at a position, or returns them unchanged if they are floats.
type Decode<'a> = &'a dyn Fn(&mut Graph, usize, NodeId) -> Result<NodeId>;

pub fn embed(
    g: &mut Graph,
    n: &Node,
    positions: Option<NodeId>,
    decode: Decode,
) -> Result<Vec<NodeId>> {
    let [batch, length] = g.sizes(n.input(0)?)?;
    let positions = positions.map_or_else(|| g.iota(&length), Ok)?;
    ensure!(
        n.optional(1)?.is_some() == n.optional(4)?.is_some(),
        "it needs segments and their table, or neither"
    );
    let mut rows = |table, ids| {
        let rows = g.gather(n.input(table)?, 0, ids)?;
        decode(g, table, rows)
    };
    let (words, places) = (rows(2, n.input(0)?)?, rows(3, positions)?);
    let segments = n.optional(4)?.and(n.optional(1)?).map(|ids| rows(4, ids)).transpose()?;
    let (total, dtype) = (sum(g, words, &[Some(places), segments])?, g.dtype(words));
    let norm = (true, n.float("epsilon").unwrap_or(1e-12));
    let (gain, shift) = (decode(g, 5, n.input(5)?)?, n.optional(6)?.map(|x| decode(g, 6, x)));
    let y = normalised(g, total, norm, gain, shift.transpose()?)?;
    let lengths = match n.optional(7)? {
        Some(mask) => {
            let kept = g.eval(t(mask).equals(1.0).cast(DType::I32))?;
            g.reduce(Binary::Add, kept, &[1])?
        }
        None => g.fill(0i32.into(), std::slice::from_ref(&batch))?,
    };
    Ok(vec![y, g.reshape(lengths, &[batch])?, g.cast(total, dtype)?])
}
