//! Quantises both the weights and the activations of a layer to int8.

use anyshape_core::scalar::{Binary, Unary};
use anyshape_core::{DType, Dim, Tensor};
use anyshape_graph::{Graph, NodeId, Op, Result, Term, t};

use crate::int8::{Quantized, multiply};
use crate::saturation::SAFE_WEIGHT;

/// With a calibrated range, the `u8` value that marks NaN and infinities. Finite values quantise to
/// less.
const NOT_FINITE: f64 = 255.0;

/// The calibrated range of a layer's input: divided by its channel's smoothing factor, each value
/// is taken to lie from `min` to `max`.
#[derive(Clone, Debug, PartialEq)]
pub struct Range {
    /// The lower end, at most 0.
    pub min: f32,
    /// The upper end, at least 0.
    pub max: f32,
    /// A positive smoothing factor for each channel. It moves into the weights, so that a few large
    /// channels do not take the precision of the rest.
    pub factors: Vec<f32>,
}

/// An int8 matmul or convolution, as `op` says, of `x` and `w`.
pub fn layer(
    g: &mut Graph,
    op: &Op,
    [x, mut w]: [NodeId; 2],
    range: Option<&Range>,
) -> Result<NodeId> {
    let (rank, is_matmul) = (g.rank(x), *op == Op::MatMul);
    // The axes that share a scale: those within one row or image, and those of one output channel's
    // weights.
    let (ours, theirs) = if is_matmul { (rank - 1..rank, 0..1) } else { (1..rank, 1..rank) };
    let x = match range {
        None => quantize_dynamically(g, x, &Vec::from_iter(ours))?,
        Some(range) => {
            let factors = Tensor::new(&[range.factors.len()], &range.factors);
            let factors = g.constant(factors.map_err(|error| g.error(error.to_string()))?);
            let before = |g: &mut Graph, axes: usize| {
                g.reshape(factors, &[g.shape(factors), vec![Dim::ONE; axes]].concat())
            };
            let of_weights = before(g, g.rank(w) - 1 - theirs.start)?;
            w = g.map(Binary::Mul, &[w, of_weights])?;
            let of_input = before(g, ours.len() - 1)?;
            quantize_statically(g, op, [x, w], of_input, range)?
        }
    };
    // Activations centred on a zero point are large as `u8`, and without VNNI would saturate
    // against weights that use all eight bits.
    let is_centred = x.zero.and_then(|zero| g.as_fill(zero)).is_some_and(|zero| zero.to_int() > 0);
    let top = f64::from(if is_centred { SAFE_WEIGHT } else { i8::MAX });
    let scale = g.step(w, &Vec::from_iter(theirs), top)?;
    let codes = g.eval((t(w) / scale).map(Unary::Round).max(-top).min(top).cast(DType::I8))?;
    multiply(g, op, x, Quantized { codes, zero: None, scale: Some(scale) }, DType::F32)
}

/// Dynamic quantisation of `x`. Each row or image gets its own scale, so that no result depends on
/// the rest of its batch.
fn quantize_dynamically(g: &mut Graph, x: NodeId, axes: &[usize]) -> Result<Quantized> {
    let is_rectified = g[x].op == Op::Map(Binary::Max.into())
        && g[x].args.iter().any(|&arg| g.as_fill(arg).is_some_and(|least| least.to_f64() >= 0.0));
    let (zero, steps) = if is_rectified { (0, 255.0) } else { (128, 127.0) };
    let scale = g.step(x, axes, steps)?;
    let codes = g.eval(rounded(t(x) * (t(1.0) / scale), zero).cast(DType::U8))?;
    Ok(Quantized { codes, zero: Some(g.scalar(zero.into())), scale: Some(scale) })
}

/// Static quantisation of `x` to a calibrated range. The scale is NaN for each row or window that
/// has a value which is not finite. Those are found among the quantised values, so that the floats
/// need not be stored.
fn quantize_statically(
    g: &mut Graph,
    op: &Op,
    [x, w]: [NodeId; 2],
    factors: NodeId,
    range: &Range,
) -> Result<Quantized> {
    let (width, top) = (f64::from(range.max) - f64::from(range.min), NOT_FINITE - 1.0);
    // An input that was always zero in calibration says nothing of its magnitude.
    let step =
        if width > 0.0 { ((width / top) as f32).max(f32::MIN_POSITIVE) } else { 1.0 / 128.0 };
    let zero = if width > 0.0 { (-range.min / step).round() as u8 } else { 128 };
    let step = g.scalar(step.into());
    let steps = (t(x) * (t(1.0) / (t(factors) * step))).min(top - f64::from(zero));
    let is_finite = t(x).map(Unary::Abs).lt(f64::INFINITY);
    let codes = g.eval(is_finite.select(rounded(steps, zero), NOT_FINITE).cast(DType::U8))?;
    let greatest = match op {
        Op::Conv(conv) => {
            let of_pixels = g.reduce(Binary::Max, codes, &[1])?;
            g.greatest_in_windows(conv, of_pixels, &g.shape(w)[2..])?
        }
        _ => g.reduce(Binary::Max, codes, &[g.rank(x) - 1])?,
    };
    let scale = g.eval(t(greatest).equals(NOT_FINITE).select(f64::NAN, step))?;
    Ok(Quantized { codes, zero: Some(g.scalar(zero.into())), scale: Some(scale) })
}

/// The quantised values, still as floats. The cast that follows saturates.
fn rounded(steps: Term, zero: u8) -> Term {
    steps.map(Unary::Round) + f64::from(zero)
}
