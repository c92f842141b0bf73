//! Mixtures of experts. A loop visits each expert that some token chose, and multiplies only those
//! tokens by its weights. Quantised weights stay packed, and are dequantised as they are read.

use super::activation::tanh_gelu;
use super::common::divide_evenly;
use super::packed::bit_field;
use super::prelude::*;
use super::reduce::sum;
use super::shape::as_matrix;
use crate::body::{self, BodyBuilder, Step};

pub const OPERATORS: &[Operator] = &in_domain(
    MICROSOFT,
    [
        one("MoE", 1, plain).note("No sparse mixer."),
        many("MoEGroupRouter", 1, route_by_groups),
        one("QMoE", 1, quantized).note(
            "Integer weights of 2, 3, 4 or 8 bits, which stay packed. It computes in `f32` at every \
             `accuracy_level`. No sparse mixer.",
        ),
    ],
);

/// One linear layer of every expert.
struct Layer {
    /// `[experts, inputs, outputs]`, or for quantised weights, bytes that pack the inputs.
    weights: NodeId,
    quantization: Option<Quantization>,
    /// `[experts, outputs]`.
    bias: Option<NodeId>,
}

struct Quantization {
    bits: i64,
    /// How many inputs share a scale. `None` is all of them.
    block: Option<i64>,
    /// Both are `[experts, blocks, outputs]`.
    scales: NodeId,
    zero_points: Option<NodeId>,
}

impl Layer {
    /// The layer whose weights and bias are at these positions, if the node has it.
    fn read(g: &mut Graph, n: &Node, [weights, bias]: [usize; 2]) -> Result<Option<Self>> {
        let Some(weights) = n.optional(weights)? else { return Ok(None) };
        let ([experts, outputs, _], [_, routed]) = (g.sizes(weights)?, g.sizes(n.input(1)?)?);
        g.need(experts.equals(routed), "it needs a router score for each expert")?;
        let bias = n.optional(bias)?;
        if let Some(bias) = bias {
            g.need_shape(
                bias,
                &[experts, outputs],
                "it needs a bias for each output of each expert",
            )?;
        }
        Ok(Some(Self { weights: g.transpose(weights, &[0, 2, 1])?, quantization: None, bias }))
    }

    /// QMoE's layer `fc{number + 1}`, if the node has it.
    fn read_quantized(g: &mut Graph, n: &Node, number: usize) -> Result<Option<Self>> {
        let first = 2 + 3 * number;
        let Some(layer) = Self::read(g, n, [first, first + 2])? else { return Ok(None) };
        let own = n.int(&format!("fc{}_expert_weight_bits", number + 1));
        let bits = own.or(n.int("expert_weight_bits")).unwrap_or(4);
        ensure!([2, 3, 4, 8].contains(&bits), "its weights cannot have {bits} bits");
        ensure!(g.dtype(layer.weights) == DType::U8, "its weights must be u8");
        let ([experts, bytes, outputs], scales) = (g.sizes(layer.weights)?, n.input(first + 1)?);
        let block = n.int("block_size").filter(|&size| size > 0 && g.rank(scales) == 3);
        let blocks = block.map_or(Dim::ONE, |block| (bytes * 8).floor_div(bits).ceil_div(block));
        let shape = [experts.clone(), outputs.clone(), blocks.clone()];
        let stated = &shape[..g.rank(scales).clamp(2, 3)];
        g.need_shape(scales, stated, "it needs a scale for each block of each output")?;
        let scales = g.reshape(scales, &shape)?;
        let unpack = |packed: NodeId| {
            // Zero points are packed along their last axis, which has the blocks or else the outputs.
            let last = stated.len() - 1;
            let packed_shape = replaced(stated, last, (&stated[last] * bits).ceil_div(8));
            g.need_shape(packed, &packed_shape, "it needs a zero point for each scale")?;
            ensure!(g.dtype(packed) == DType::U8, "its zero points must be u8");
            Ok(g.compute(&[experts, blocks, outputs], |s, i| {
                let at = [i[0].clone(), i[2].clone(), i[1].clone()];
                let byte = |byte| s.load(packed, replaced(&at[..=last], last, byte));
                bit_field(byte, &at[last], bits, &packed_shape[last]).cast(DType::U8)
            })?)
        };
        let zero_points = n.optional(11 + number)?.map(unpack).transpose()?;
        let scales = g.transpose(scales, &[0, 2, 1])?;
        Ok(Some(Self {
            quantization: Some(Quantization { bits, block, scales, zero_points }),
            ..layer
        }))
    }

    /// This layer as a loop's body sees it.
    fn captured(&self, body: &mut BodyBuilder) -> Result<Self> {
        let mut capture = |x: Option<NodeId>| x.map(|x| body.capture(x)).transpose();
        let (bias, zero_points) = (
            capture(self.bias)?,
            capture(self.quantization.as_ref().and_then(|it| it.zero_points))?,
        );
        let quantization = match &self.quantization {
            Some(it) => Some(Quantization { scales: body.capture(it.scales)?, zero_points, ..*it }),
            None => None,
        };
        Ok(Self { weights: body.capture(self.weights)?, quantization, bias })
    }

    /// The rows of `x` through this layer of one expert.
    fn apply(&self, g: &mut Graph, x: NodeId, expert: &Dim) -> Result<NodeId> {
        let ([_, inputs], [_, stored, outputs], dtype) =
            (g.sizes(x)?, g.sizes(self.weights)?, g.dtype(x));
        let needed =
            self.quantization.as_ref().map_or(inputs.clone(), |it| (&inputs * it.bits).ceil_div(8));
        g.need(stored.equals(needed), "its experts' weights do not fit their inputs")?;
        let weights = g.compute(&[inputs, outputs], |s, i| {
            let load = |x, row: Dim| s.load(x, [expert.clone(), row, i[1].clone()]);
            let Some(Quantization { bits, block, scales, zero_points }) = self.quantization else {
                return load(self.weights, i[0].clone()).cast(dtype);
            };
            let of_block =
                |x| load(x, block.map_or(Dim::ZERO, |size| i[0].floor_div(size))).cast(dtype);
            let zero =
                zero_points.map_or(Expr::Const(Scalar::int(dtype, 1 << (bits - 1))), of_block);
            let quantized = bit_field(|byte| load(self.weights, byte), &i[0], bits, &stored);
            (quantized.cast(dtype) - zero) * of_block(scales)
        })?;
        let product = t(g.matmul(x, weights)?);
        let bias = self.bias.map(|bias| g.part(bias, 0, expert, &Dim::ONE)).transpose()?;
        Ok(g.eval(bias.map_or(product.clone(), |bias| product + t(bias).cast(dtype)))?)
    }
}

/// The activation of the first layer's result `x`. `third` is that of the optional third layer.
fn activation(g: &mut Graph, n: &Node, x: NodeId, third: Option<NodeId>) -> Result<NodeId> {
    let (name, [_, width]) = (n.string("activation_type").unwrap_or("relu"), g.sizes(x)?);
    let is_gated = ["swiglu", "geglu"].contains(&name);
    let (mut gate, mut linear) = (t(x), third.map(t));
    if is_gated && third.is_none() {
        g.need(width.modulo(2).equals(0), "its first layer needs two outputs for each gate")?;
        let half = width.floor_div(2);
        let (second, step) = match n.int("swiglu_fusion").unwrap_or(0) {
            1 => (Dim::ONE, 2),
            2 => (half.clone(), 1),
            _ => invalid!("`{name}` needs a third layer, or a `swiglu_fusion` of 1 or 2"),
        };
        let [first, second] =
            [Dim::ZERO, second].map(|start| g.narrow(x, 1, &start, &step.into(), &half));
        (gate, linear) = (t(first?), Some(t(second?)));
    }
    let activated = match name {
        "identity" => gate,
        "relu" => gate.max(0.0),
        "relu2" => gate.max(0.0) * gate.max(0.0),
        "gelu" | "geglu" => tanh_gelu(&gate),
        "silu" => &gate * gate.map(Func::Sigmoid),
        "swiglu" => {
            let limit = n.float("swiglu_limit").unwrap_or(f64::INFINITY);
            linear = linear
                .map(|x| x.min(limit).max(-limit) + n.float("activation_beta").unwrap_or(0.0));
            let swish =
                |x: Term| &x * (&x * n.float("activation_alpha").unwrap_or(1.0)).map(Func::Sigmoid);
            if n.flag("swiglu_limit_after_activation") {
                swish(gate).min(limit)
            } else {
                swish(gate.min(limit))
            }
        }
        other => invalid!("there is no activation `{other}`"),
    };
    Ok(g.eval(linear.map_or(activated.clone(), |linear| activated * linear))?)
}

/// Whether each token chooses each expert, from the router's `scores`.
fn choices(g: &mut Graph, n: &Node, scores: NodeId) -> Result<NodeId> {
    if n.flag("use_sparse_mixer") {
        unsupported!("`use_sparse_mixer` is not supported");
    }
    let (k, [_, experts]) = (Dim::from(n.int("k").unwrap_or(1)), g.sizes(scores)?);
    g.need(k.ge(1) & k.le(&experts), "`k` must be from 1 to the number of experts")?;
    // The sort is stable, so the later expert wins a tie, as in ONNX Runtime.
    let order = g.add(Op::Sort { descending: false }, &[scores])?;
    is_ranked(g, order, &(&experts - &k), &k)
}

/// Whether each column is among the `count` that each row of `order` lists from `start` on.
fn is_ranked(g: &mut Graph, order: NodeId, start: &Dim, count: &Dim) -> Result<NodeId> {
    let best = g.part(order, 1, start, count)?;
    Ok(g.compute(&g.shape(order), |s, i| {
        s.reduce(Binary::Or, count, |place| {
            Expr::map(Compare::Eq, [s.load(best, [i[0].clone(), place]), Expr::Dim(i[1].clone())])
        })
    })?)
}

/// DeepSeek-V3's router, which chooses groups of experts, and then experts within those.
fn route_by_groups(g: &mut Graph, n: &Node) -> Result<Vec<NodeId>> {
    let [input, bias] = n.inputs()?;
    let logits = as_matrix(g, input, g.axis(-1, g.rank(input))?)?;
    let mut logits = g.cast(logits, DType::F32)?;
    if let Some(weights) = n.optional(2)? {
        let weights = g.cast(weights, DType::F32)?;
        let weights = g.transpose(weights, &[1, 0])?;
        logits = g.matmul(logits, weights)?;
    }
    let ([tokens, experts], shares) = (g.sizes(logits)?, g.eval(t(logits).map(Func::Sigmoid))?);
    g.need_shape(bias, std::slice::from_ref(&experts), "it needs a bias for each expert")?;
    let scores = g.eval(t(shares) + bias)?;
    if !n.wants(0) {
        return Ok(vec![scores, scores, shares]);
    }
    let [groups, kept, summed] = [("n_group", 1), ("topk_group", 1), ("group_topk", 2)]
        .map(|(name, usual)| Dim::from(n.int(name).unwrap_or(usual)));
    let k = Dim::from(n.required("top_k", Node::int)?);
    let size = divide_evenly(g, &experts, &groups)?;
    let fits = kept.ge(1) & kept.le(&groups) & summed.ge(1) & k.ge(1) & k.le(&kept * &size);
    g.need(fits, "it chooses more groups or experts than there are, or none")?;
    let by_group = [tokens.clone(), groups, size.clone()];
    let grouped = g.reshape(scores, &by_group)?;
    let order = g.add(Op::Sort { descending: true }, &[grouped])?;
    let totals = g.compute(&by_group[..2], |s, i| {
        s.reduce(Binary::Add, &summed.min(&size), |place| {
            let expert = s.load(order, [i, &[place]].concat());
            s.lookup(expert, &size, false, |expert| s.load(grouped, [i, &[expert]].concat()))
        })
    })?;
    let order = g.add(Op::Sort { descending: true }, &[totals])?;
    let is_kept = is_ranked(g, order, &Dim::ZERO, &kept)?;
    let candidates = t(g.unsqueeze(is_kept, &[2])?).select(grouped, f64::NEG_INFINITY);
    let candidates = g.eval(candidates)?;
    let candidates = g.reshape(candidates, &[tokens, experts])?;
    let order = g.add(Op::Sort { descending: true }, &[candidates])?;
    let (is_chosen, logs) =
        (is_ranked(g, order, &Dim::ZERO, &k)?, t(shares).max(1e-20).map(Func::Log));
    let routed = t(is_chosen).select(logs, n.float("router_sentinel").unwrap_or(-10000.0));
    Ok(vec![g.eval(routed.cast(g.dtype(input)))?, scores, shares])
}

/// The sum over each token's `chosen` experts of their results times their `shares`.
fn mix(
    g: &mut Graph,
    n: &Node,
    layers: [Option<Layer>; 3],
    chosen: NodeId,
    shares: NodeId,
) -> Result<NodeId> {
    let [Some(first), Some(second), third] = layers else {
        invalid!("it needs two layers of weights")
    };
    let (input, [tokens, experts]) = (n.input(0)?, g.sizes(chosen)?);
    ensure!(g.rank(input) >= 2 && g.dtype(input).is_float(), "it needs rows of floats");
    let x = as_matrix(g, input, g.rank(input) - 1)?;
    let (x, shape) = (g.widen(x)?, g.shape(x));
    g.need(shape[0].equals(tokens), "it needs a row of router scores for each token")?;
    let is_used = g.reduce(Binary::Or, chosen, &[0])?;
    let is_used = g.flat(is_used)?;
    let used = g.true_positions(is_used)?;
    let ([count], zeros) = (g.sizes(used)?, g.fill(Scalar::int(g.dtype(x), 0), &shape)?);
    let results = body::counted(g, &count, &[zeros], &|body, number, total| {
        let [x, used, chosen, shares] = [x, used, chosen, shares].map(|it| body.capture(it));
        let (first, second) = (first.captured(body)?, second.captured(body)?);
        let third = third.as_ref().map(|layer| layer.captured(body)).transpose()?;
        let g = body.graph();
        let expert = g.gather(used?, 0, number)?;
        let is_routed = g.gather(chosen?, 1, expert)?;
        let rows = g.true_positions(is_routed)?;
        let expert = g.size_from(expert, "expert")?;
        g.require(expert.within(&experts))?;

        let x = g.gather(x?, 0, rows)?;
        let third = third.map(|layer| layer.apply(g, x, &expert)).transpose()?;
        let hidden = first.apply(g, x, &expert)?;
        let hidden = activation(g, n, hidden, third)?;
        let y = second.apply(g, hidden, &expert)?;
        g.need_shape(y, &g.shape(x), "its experts must keep the width of a token")?;
        let shares = g.part(shares?, 1, &expert, &Dim::ONE)?;
        let weighted = t(y) * t(g.gather(shares, 0, rows)?).cast(g.dtype(y));
        let (weighted, rows) = (g.eval(weighted)?, g.unsqueeze(rows, &[1])?);
        let total = g.add(Op::Scatter(Some(Binary::Add)), &[total[0], rows, weighted])?;
        Ok(Step { again: None, carried: vec![total], stacked: vec![] })
    })?;
    let y = g.reshape(results[0], &g.shape(input))?;
    Ok(g.cast(y, g.dtype(input))?)
}

/// The softmax of each token's `scores` over only its `chosen` experts.
fn softmax_of_chosen(g: &mut Graph, scores: NodeId, chosen: NodeId) -> Result<NodeId> {
    let scores = g.eval(t(chosen).select(scores, f64::NEG_INFINITY))?;
    Ok(g.add(Op::Softmax, &[scores])?)
}

fn plain(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let [first, second, third] = [2, 4, 6].map(|at| Layer::read(g, n, [at, at + 1]));
    let scores = g.widen(n.input(1)?)?;
    let chosen = choices(g, n, scores)?;
    let shares = match n.flag("normalize_routing_weights") {
        true => softmax_of_chosen(g, scores, chosen)?,
        false => g.add(Op::Softmax, &[scores])?,
    };
    mix(g, n, [first?, second?, third?], chosen, shares)
}

fn quantized(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let has_float_scales = (15..n.inputs.len()).any(|at| !matches!(n.optional(at), Ok(None)));
    if n.string("quant_type").is_some_and(|kind| kind != "int") || has_float_scales {
        unsupported!("only integer weights, without global or activation scales, are supported");
    } else if n.int("weights_prepacked") > Some(0) {
        unsupported!("weights that are packed for a GPU are not supported");
    }
    let [first, second, third] = [0, 1, 2].map(|number| Layer::read_quantized(g, n, number));
    let scores = g.widen(n.input(1)?)?;
    let chosen = choices(g, n, scores)?;
    let shares = match n.optional(14)? {
        // On a CPU, ONNX Runtime normalises these whatever `normalize_routing_weights` says.
        None => softmax_of_chosen(g, scores, chosen)?,
        Some(shares) => {
            g.need_shape(shares, &g.shape(scores), "it needs a router weight for each score")?;
            let mut shares = t(chosen).select(g.widen(shares)?, 0.0);
            if n.flag("normalize_routing_weights") {
                let total = t(sum(g, shares.clone(), &[1])?);
                shares = total.equals(0.0).select(0.0, shares / &total);
            }
            g.eval(shares)?
        }
    };
    mix(g, n, [first?, second?, third?], chosen, shares)
}
