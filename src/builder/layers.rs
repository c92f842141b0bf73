//! The layers of neural networks.

use anyshape_core::{DType, Scalar};
use anyshape_graph::{self as ir, Op, ensure};

use super::operand::Argument;
use super::{Operand, Value};

/// How [`Value::conv`] slides its filters. Each list has one number for every axis of the image,
/// or one for all.
#[derive(Clone, Debug)]
#[must_use]
pub struct Conv {
    strides: Vec<usize>,
    dilations: Vec<usize>,
    before: Vec<usize>,
    after: Vec<usize>,
    groups: usize,
}

impl Default for Conv {
    fn default() -> Self {
        Self { strides: vec![1], dilations: vec![1], before: vec![0], after: vec![0], groups: 1 }
    }
}

impl Conv {
    /// A stride of 1, no padding and one group.
    pub fn new() -> Self {
        Self::default()
    }

    /// How far the filters move at each step.
    pub fn strides(self, strides: impl Into<Vec<usize>>) -> Self {
        Self { strides: strides.into(), ..self }
    }

    /// The distance between a filter's taps.
    pub fn dilations(self, dilations: impl Into<Vec<usize>>) -> Self {
        Self { dilations: dilations.into(), ..self }
    }

    /// How many zeros go before the image, and how many after it.
    pub fn padding(self, before: impl Into<Vec<usize>>, after: impl Into<Vec<usize>>) -> Self {
        Self { before: before.into(), after: after.into(), ..self }
    }

    /// Divides the channels and the filters into this many groups. Each group of filters reads only
    /// its own group of channels.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }
}

/// How [`Value::attention`] scores its keys.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Attention {
    scale: Option<f64>,
    mask: Option<Value>,
    causal: bool,
}

impl Attention {
    /// Every query sees every key, and products are divided by the square root of the width.
    pub fn new() -> Self {
        Self::default()
    }

    /// Multiplies the products by `scale` instead.
    pub fn scale(self, scale: f64) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Bools that say which keys a query sees, or floats to add to the scores. It broadcasts to
    /// `[.., queries, keys]`. A query that sees no key gives NaN.
    pub fn mask(self, mask: &Value) -> Self {
        Self { mask: Some(mask.clone()), ..self }
    }

    /// A query sees no key after its own. The last query goes with the last key, as with a cache.
    pub fn causal(self) -> Self {
        Self { causal: true, ..self }
    }
}

impl Value {
    /// Softmax along an axis.
    #[track_caller]
    pub fn softmax(&self, axis: isize) -> Value {
        self.floats().along(axis, |g, x, axis| g.along(axis, Op::Softmax, x))
    }

    /// `(x - mean) / sqrt(variance + epsilon)` along the last axis.
    #[track_caller]
    pub fn layer_norm(&self, epsilon: f64) -> Value {
        self.normalize(true, epsilon)
    }

    /// `x / sqrt(mean(x * x) + epsilon)` along the last axis.
    #[track_caller]
    pub fn rms_norm(&self, epsilon: f64) -> Value {
        self.normalize(false, epsilon)
    }

    #[track_caller]
    fn normalize(&self, center: bool, epsilon: f64) -> Value {
        self.floats().apply(|g, x| {
            let epsilon = Scalar::float(g.dtype(x), epsilon);
            g.add(Op::Norm { center, epsilon }, &[x])
        })
    }

    /// Slides `[filters, channels / groups, kernel..]` over `[batch, channels, image..]`. As in
    /// PyTorch and ONNX, the filters are not flipped.
    #[track_caller]
    pub fn conv(&self, filters: impl Operand, options: Conv) -> Value {
        self.graph.build(|g| {
            let operands = g.promoted(&[Argument::of(self), Argument::of(filters)])?;
            let (dtype, x, w) =
                (g.dtype(operands[0]), g.widen(operands[0])?, g.widen(operands[1])?);
            let (image, kernel) = (g.shape(x), g.shape(w));
            let fits = image.len() > 2 && image.len() == kernel.len();
            ensure!(g, fits, "the image and the filters need the same number of axes, at least 3");
            let axes = image.len() - 2;
            let each = |list: Vec<usize>| {
                ensure!(
                    g,
                    [1, axes].contains(&list.len()),
                    "{list:?} does not fit an image of {axes} axes"
                );
                Ok(list.repeat(axes / list.len()))
            };
            let (strides, dilations) = (each(options.strides)?, each(options.dilations)?);
            let (before, after) = (each(options.before)?, each(options.after)?);
            let mut sizes = Vec::new();
            for n in 0..axes {
                let span = (&kernel[n + 2] - 1) * dilations[n] + 1;
                let room = &image[n + 2] + before[n] + after[n] - span;
                let problem = "a filter is empty, or larger than the padded image";
                g.need(room.ge(0) & kernel[n + 2].ge(1), problem)?;
                sizes.push(room.floor_div(strides[n].max(1)) + 1);
            }
            let before = before.into_iter().map(Into::into).collect();
            let conv = ir::Conv { strides, dilations, before, sizes, groups: options.groups };
            let y = g.add(Op::Conv(conv), &[x, w])?;
            g.demote(y, dtype)
        })
    }

    /// `softmax(scale * self @ keys.T + mask) @ values`, for queries `[.., m, d]`, keys `[.., n,
    /// d]` and values `[.., n, e]`. In `f32`, `f16` and `bf16`, the scores are never stored.
    #[track_caller]
    pub fn attention(&self, keys: &Value, values: &Value, options: Attention) -> Value {
        let dtype = [keys.dtype(), values.dtype()]
            .into_iter()
            .fold(self.floats().dtype(), super::promote::promote);
        let (g, wide) = (&self.graph, dtype.widened());
        let scale = match options.scale {
            Some(scale) => g.full((), scale, wide),
            None => (1.0 / g.full((), self.dim(-1), DType::F64).sqrt()).astype(wide),
        };
        let mut scores = self.astype(wide).matmul(keys.astype(wide).swapaxes(-1, -2)) * scale;
        let shape = scores.shape();
        let mut masks = Vec::from_iter(options.mask);
        if options.causal {
            let (m, n) = (scores.dim(-2), scores.dim(-1));
            masks.push(g.compute([&m, &n], |[query, key]| key.le(query + &n - &m)));
        }
        for mask in masks {
            let bias = match mask.dtype() {
                DType::Bool => mask.select(g.zeros((), wide), f64::NEG_INFINITY),
                _ => mask.astype(wide),
            };
            scores = scores + bias.broadcast_to(&shape);
        }
        scores.softmax(-1).matmul(values.astype(wide)).apply(|g, y| g.demote(y, dtype))
    }
}
