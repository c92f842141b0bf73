//! Recurrent layers on ragged batches, whose sequences lie end to end along one axis of tokens.

use anyshape_graph::Scope;

use super::activation::softplus;
use super::common::divide_evenly;
use super::conv::causal_activation;
use super::linear_attention::recur;
use super::prelude::*;
use super::reduce::sum;

pub const OPERATORS: &[Operator] = &in_domain(
    MICROSOFT,
    [
        many("GatedDeltaNet", 1, gated_delta_net)
            .note("Every sequence costs as much as the longest. No `state_update`."),
        many("VarlenCausalConvWithState", 1, causal_conv)
            .note("No `kernel_delta`, as on ONNX Runtime's CPU."),
    ],
);

/// What ONNX Runtime adds to the squared norm of a query or key.
const L2_EPSILON: f64 = 1e-12;

/// Where the sequences of a ragged batch lie.
struct Sequences {
    /// `i64[batch + 1]`: the first token of each sequence, and then the number of tokens.
    offsets: NodeId,
    batch: Dim,
    tokens: Dim,
}

impl Sequences {
    fn new(g: &mut Graph, offsets: NodeId, tokens: &Dim) -> Result<Self> {
        let ([count], offsets) = (g.sizes(offsets)?, g.indices(offsets)?);
        g.need(count.ge(1), "it needs an offset for each sequence, and one more")?;
        Ok(Self { offsets, batch: count - 1, tokens: tokens.clone() })
    }

    /// `body` of the first token and the length of the sequence `item`. Offsets that fall, or that
    /// pass the last token, fail the call as an index out of range does.
    fn span(&self, s: &Scope, item: &Dim, body: impl FnOnce(Dim, Dim) -> Expr) -> Expr {
        let [start, end] = [item.clone(), item + 1].map(|at| s.load(self.offsets, [at]));
        s.lookup(start, &(&self.tokens + 1), false, |start| {
            let length = end - Expr::Dim(start.clone());
            s.lookup(length, &(&self.tokens - &start + 1), false, |length| body(start, length))
        })
    }

    /// The sequence that each token belongs to. It is -1 or `batch` for a token outside them all.
    fn owners(&self, g: &mut Graph) -> Result<NodeId> {
        Ok(g.compute(std::slice::from_ref(&self.tokens), |s, i| {
            let begun = s.reduce(Binary::Add, &(&self.batch + 1), |item| {
                let start = s.load(self.offsets, [item]);
                Expr::map(Compare::Le, [start, Expr::Dim(i[0].clone())]).cast(DType::I64)
            });
            begun - Expr::Dim(Dim::ONE)
        })?)
    }

    fn longest(&self, g: &mut Graph) -> Result<Dim> {
        let longest = g.compute(&[], |s, _| {
            let length = |item| self.span(s, &item, |_, length| Expr::Dim(length));
            Expr::map(
                Binary::Max,
                [s.reduce(Binary::Max, &self.batch, length), Expr::Dim(Dim::ZERO)],
            )
        })?;
        Ok(g.size_from(longest, "longest")?)
    }
}

fn causal_conv(g: &mut Graph, n: &Node) -> Result<Vec<NodeId>> {
    if n.optional(6)?.or(n.optional(7)?).is_some() {
        unsupported!("`kernel_delta` and `previous_mask` are not supported");
    }
    let ([x, w, offsets], past) = (n.inputs()?, n.input(4)?);
    let ([tokens, channels], [_, _, kernel]) = (g.sizes(x)?, g.sizes(w)?);
    let (dtype, dilation) = (g.dtype(x), n.int("dilation").unwrap_or(1));
    g.need(kernel.ge(1) & (dilation >= 1).into(), "its kernel and dilation must be at least 1")?;
    let (sequences, history) = (Sequences::new(g, offsets, &tokens)?, (&kernel - 1) * dilation);
    let state = [sequences.batch.clone(), channels.clone(), history.clone()];
    g.need_shape(past, &state, "its state has the wrong shape")?;
    let (w, owners) = (g.reshape(w, &[channels.clone(), kernel.clone()])?, sequences.owners(g)?);
    // The sample at `token`, which is in the state if it comes before the sequence's `start`.
    let sample = |s: &Scope, [item, start, token, channel]: [&Dim; 4]| {
        let earlier = s.load(past, [item.clone(), channel.clone(), token - start + &history]);
        Expr::choose(token.lt(start), earlier, s.load(x, [token.clone(), channel.clone()]))
    };
    let y = g.compute(&g.shape(x), |s, i| {
        s.lookup(s.load(owners, &i[..1]), &sequences.batch, false, |item| {
            sequences.span(s, &item, |start, _| {
                s.reduce(Binary::Add, &kernel, |tap| {
                    let token = &i[0] - &history + &tap * dilation;
                    let value = sample(s, [&item, &start, &token, &i[1]]).cast(dtype.widened());
                    value * s.load(w, [i[1].clone(), tap]).cast(dtype.widened())
                })
            })
        })
    })?;
    let bias = n.optional(3)?.map(|bias| g.reshape(bias, std::slice::from_ref(&channels)));
    let y = bias.transpose()?.map_or(t(y), |bias| t(y) + t(bias).cast(dtype.widened()));
    let present = g.compute(&state, |s, i| {
        sequences.span(s, &i[0], |start, length| {
            sample(s, [&i[0], &start, &(&start + length - &history + &i[2]), &i[1]])
        })
    })?;
    let y = g.eval(causal_activation(n, y)?.cast(dtype))?;
    Ok(vec![y, present, captured(g, n, &sequences)?])
}

/// A causal convolution's `state_update`: the first `capture_count` tokens of each sequence, and then
/// zeros.
fn captured(g: &mut Graph, n: &Node, sequences: &Sequences) -> Result<NodeId> {
    let (x, capacity) = (n.input(0)?, n.int("state_update_capacity").unwrap_or(0));
    let shape = [sequences.batch.clone(), capacity.into(), g.shape(x).swap_remove(1)];
    let zero = Scalar::int(g.dtype(x), 0);
    if capacity == 0 {
        return Ok(g.fill(zero, &shape)?);
    }
    let counts = g.eval(t(n.input(5)?).cast(DType::I64).max(0.0).min(Scalar::from(capacity)))?;
    let counts = g.reshape(counts, &shape[..1])?;
    Ok(g.compute(&shape, |s, i| {
        s.lookup(s.load(counts, &i[..1]), &(&shape[1] + 1), false, |count| {
            sequences.span(s, &i[0], |start, length| {
                let token = s.load(x, [start + &i[1], i[2].clone()]);
                Expr::choose(i[1].lt(count) & i[1].lt(length), token, Expr::Const(zero))
            })
        })
    })?)
}

/// GatedDeltaNet's queries, keys and values as `f32[tokens, heads, width]`, and the sizes of the one
/// or two axes that the node's tokens lie along.
fn token_heads(g: &mut Graph, n: &Node) -> Result<([NodeId; 3], Vec<Dim>)> {
    let mut parts = [n.input(0)?; 3];
    if n.optional(1)?.or(n.optional(2)?).is_some() {
        parts = n.inputs()?;
    } else {
        let ([_, heads, width, depth], shape) = (g.sizes(n.input(6)?)?, g.shape(parts[0]));
        let last = g.axis(-1, shape.len())?;
        let keys = divide_evenly(g, &(&shape[last] - &heads * &width), &(&depth * 2))?;
        let sizes = [[&keys, &depth], [&keys, &depth], [&heads, &width]];
        for (number, (x, [count, size])) in parts.iter_mut().zip(sizes).enumerate() {
            *x = g.part(*x, last, &(&keys * &depth * number), &(count * size))?;
            *x = g.reshape(*x, &[&shape[..last], &[count.clone(), size.clone()]].concat())?;
        }
    }
    let rank = g.rank(parts[0]);
    let is_alike = parts.iter().all(|&x| g.rank(x) == rank);
    ensure!(is_alike && [3, 4].contains(&rank), "it needs one or two axes of tokens");
    let leading = g.shape(parts[0])[..rank - 2].to_vec();
    for (number, x) in parts.iter_mut().enumerate() {
        let shape = [&[leading.iter().product()], &g.shape(*x)[rank - 2..]].concat();
        *x = g.reshape(*x, &shape)?;
        *x = g.cast(*x, DType::F32)?;
        if number < 2 && n.flag("qk_l2_norm") {
            let norm = (t(sum(g, t(*x) * *x, &[2])?) + L2_EPSILON).map(Unary::Sqrt);
            *x = g.eval(t(*x) / norm)?;
        }
    }
    g.need_shape(parts[1], &g.shape(parts[0]), "its queries and keys must have one shape")?;
    Ok((parts, leading))
}

/// GatedDeltaNet's logarithms of the decay and its update rates, after their activations, as
/// `f32[tokens, heads, _]`. Each is absent if the rule has no use for it.
fn gates(g: &mut Graph, n: &Node, [tokens, heads]: [&Dim; 2]) -> Result<[Option<NodeId>; 2]> {
    let rule = n.string("update_rule").unwrap_or("gated_delta");
    ensure!(
        ["linear", "gated", "delta", "gated_delta"].contains(&rule),
        "there is no rule `{rule}`"
    );
    let is_given = [n.optional(4)?.is_some(), n.optional(5)?.is_some()];
    let is_read = [rule.contains("gated"), rule.contains("delta")];
    ensure!(is_given == is_read, "its inputs are not those of the rule `{rule}`");
    let mut read = |position: usize, rows: &Dim| -> Result<_> {
        let x = g.cast(n.input(position)?, DType::F32)?;
        let width = g.ty(x).count().floor_div((rows * heads).max(1)).max(1);
        Ok(t(g.reshape(x, &[rows.clone(), heads.clone(), width])?))
    };
    let (mut decay, mut beta) = (None, None);
    if is_read[0] {
        let (raw, name) = (read(4, tokens)?, n.string("gate_activation").unwrap_or("none"));
        let mut rate_and_shifted = || -> Result<_> {
            Ok((read(7, &Dim::ONE)?.map(Func::Exp), &raw + read(8, &Dim::ONE)?))
        };
        decay = Some(match name {
            "none" => raw,
            "softplus" | "qwen" => rate_and_shifted().map(|(rate, x)| -rate * softplus(&x))?,
            "sigmoid" | "kda" => {
                let (rate, x) = rate_and_shifted()?;
                (rate * x).map(Func::Sigmoid) * n.float("gate_lower_bound").unwrap_or(-5.0)
            }
            other => invalid!("there is no activation `{other}`"),
        });
    }
    if is_read[1] {
        beta = Some(match n.string("beta_activation").unwrap_or("none") {
            "none" => read(5, tokens)?,
            "sigmoid" => read(5, tokens)?.map(Func::Sigmoid),
            other => invalid!("there is no activation `{other}`"),
        });
    }
    let [decay, beta] = [decay, beta].map(|gate| gate.map(|gate| g.eval(gate)).transpose());
    Ok([decay?, beta?])
}

/// Linear attention. Short sequences are padded with zeros, which leave the state as it is.
fn gated_delta_net(g: &mut Graph, n: &Node) -> Result<Vec<NodeId>> {
    if n.flag("state_update_capacity") || n.wants(2) {
        unsupported!("`state_update` is not supported");
    }
    let ([q, k, v], leading) = token_heads(g, n)?;
    let ([tokens, heads, width], [_, _, depth]) = (g.sizes(v)?, g.sizes(k)?);
    let (sequences, longest) = match n.optional(3)? {
        Some(offsets) => {
            let sequences = Sequences::new(g, offsets, &tokens)?;
            let longest = sequences.longest(g)?;
            (sequences, longest)
        }
        None => {
            let batch = if leading.len() == 2 {
                leading[0].clone()
            } else {
                g.sizes::<4>(n.input(6)?)?[0].clone()
            };
            let (length, items) = (divide_evenly(g, &tokens, &batch)?, g.iota(&(batch + 1))?);
            let offsets = g.eval(t(items) * &length)?;
            (Sequences::new(g, offsets, &tokens)?, length)
        }
    };
    let [decay, beta] = gates(g, n, [&tokens, &heads])?;
    let padded = |g: &mut Graph, x: NodeId| -> Result<_> {
        let [_, own, size] = g.sizes(x)?;
        let sharing = divide_evenly(g, &heads, &own)?.max(1);
        let shape = [longest.clone(), sequences.batch.clone(), heads.clone(), Dim::ONE, size];
        Ok(g.compute(&shape, |s, i| {
            sequences.span(s, &i[1], |start, length| {
                let value = s.load(x, [start + &i[0], i[2].floor_div(&sharing), i[4].clone()]);
                Expr::choose(i[0].lt(length), value, Expr::Const(0f32.into()))
            })
        })?)
    };
    let qkv = [padded(g, q)?, padded(g, k)?, padded(g, v)?];
    let decay = decay.map(|decay| -> Result<_> {
        let decay = padded(g, decay)?;
        let decay = g.move_axis(decay, 4, 3)?;
        Ok(g.eval(t(decay).map(Func::Exp))?)
    });
    let gates = [decay.transpose()?, beta.map(|beta| padded(g, beta)).transpose()?];
    let shape = [sequences.batch.clone(), heads.clone(), width.clone(), depth];
    let initial = n.optional(6)?.map_or_else(|| g.fill(0f32.into(), &shape), Ok)?;
    g.need_shape(initial, &shape, "its state has the wrong shape")?;
    let initial = g.move_axis(initial, 3, 2)?;
    let (results, owners) = (recur(g, n, qkv, gates, initial)?, sequences.owners(g)?);
    let y = g.compute(&g.shape(v), |s, i| {
        s.lookup(s.load(owners, &i[..1]), &sequences.batch, false, |item| {
            let position = Expr::Dim(i[0].clone()) - s.load(sequences.offsets, [item.clone()]);
            s.lookup(position, &longest, false, |position| {
                s.load(results[1], [position, item, i[1].clone(), Dim::ZERO, i[2].clone()])
            })
        })
    })?;
    let y = g.reshape(y, &[leading, vec![heads, width]].concat())?;
    Ok(vec![g.cast(y, g.dtype(n.input(0)?))?, g.move_axis(results[0], 3, 2)?])
}
