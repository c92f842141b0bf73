//! Activation functions and gates.

use std::f64::consts::PI;

use super::prelude::*;

pub const OPERATORS: &[Operator] = &[
    one("Celu", 12, |g, n| activate(g, n, celu)),
    one("Elu", 1, |g, n| activate(g, n, elu)),
    one("GeGLU", 29, |g, n| gate(g, n, gelu)),
    one("Gelu", 20, |g, n| activate(g, n, gelu)),
    one("HardSigmoid", 1, |g, n| activate(g, n, hard_sigmoid)),
    one("HardSwish", 14, |g, n| activate(g, n, |_, x| Ok(&x * ramp(&x, 1.0 / 6.0, 0.5)))),
    one("LeakyRelu", 1, |g, n| Ok(g.eval(leaky(n.input(0)?, n.float("alpha").unwrap_or(0.01)))?)),
    one("Mish", 18, |g, n| activate(g, n, |_, x| Ok(&x * softplus(&x).map(Func::Tanh)))),
    one("PRelu", 7, |g, n| Ok(g.eval(leaky(n.input(0)?, n.input(1)?))?)),
    one("Relu", 1, |g, n| Ok(g.eval(t(n.input(0)?).max(0.0))?)),
    one("Selu", 6, |g, n| activate(g, n, selu)),
    one("Shrink", 9, shrink),
    one("Sigmoid", 1, |g, n| Ok(g.eval(t(n.input(0)?).map(Func::Sigmoid))?)),
    one("Softplus", 1, |g, n| activate(g, n, |_, x| Ok(softplus(&x)))),
    one("Softsign", 1, |g, n| activate(g, n, |_, x| Ok(&x / (x.map(Unary::Abs) + 1.0)))),
    one("SwiGLU", 28, |g, n| gate(g, n, swish)),
    one("Swish", 24, |g, n| activate(g, n, swish)),
    one("ThresholdedRelu", 1, |g, n| activate(g, n, thresholded)),
];

pub type Formula = fn(&Node, Term) -> Result<Term>;

/// Applies `formula` to the first input, which must be floats.
pub fn activate(g: &mut Graph, n: &Node, formula: Formula) -> Result<NodeId> {
    let x = n.input(0)?;
    let dtype = g.dtype(x);
    ensure!(dtype.is_float(), "it needs floats");
    Ok(g.eval(formula(n, t(x).cast(dtype.widened()))?.cast(dtype))?)
}

fn gate(g: &mut Graph, n: &Node, formula: Formula) -> Result<NodeId> {
    let [x, value] = n.inputs()?;
    let dtype = g.dtype(x);
    let (x, value) = (g.widen(x)?, g.widen(value)?);
    let gate = g.eval(formula(n, t(x))?)?;
    let product = g.add(Op::Map(Binary::Mul.into()), &[gate, value])?;
    Ok(g.cast(product, dtype)?)
}

fn alpha(n: &Node) -> f64 {
    n.float("alpha").unwrap_or(1.0)
}

fn celu(n: &Node, x: Term) -> Result<Term> {
    Ok(x.max(0.0) + ((&x / alpha(n)).map(Func::Expm1) * alpha(n)).min(0.0))
}

fn elu(n: &Node, x: Term) -> Result<Term> {
    Ok(x.lt(0.0).select(x.map(Func::Expm1) * alpha(n), &x))
}

fn gelu(n: &Node, x: Term) -> Result<Term> {
    match n.string("approximate").unwrap_or("none") {
        "none" => Ok(x.map(Func::Gelu)),
        "tanh" => Ok(tanh_gelu(&x)),
        other => invalid!("there is no approximation `{other}`"),
    }
}

/// `(1 + tanh(u)) / 2` is `sigmoid(2u)`, which keeps its digits where `x` is very negative.
pub fn tanh_gelu(x: &Term) -> Term {
    let scale = 2.0 * (2.0 / PI).sqrt();
    x * (x * (x * x * (0.044715 * scale) + scale)).map(Func::Sigmoid)
}

fn hard_sigmoid(n: &Node, x: Term) -> Result<Term> {
    Ok(ramp(&x, n.float("alpha").unwrap_or(0.2), n.float("beta").unwrap_or(0.5)))
}

/// A line, clipped to lie between 0 and 1.
pub fn ramp(x: &Term, slope: f64, offset: f64) -> Term {
    (x * slope + offset).min(1.0).max(0.0)
}

fn leaky(x: NodeId, slope: impl Into<Term>) -> Term {
    t(x).lt(0.0).select(t(x) * slope, x)
}

fn selu(n: &Node, x: Term) -> Result<Term> {
    let alpha = n.float("alpha").unwrap_or(1.673_263_192_176_818_8);
    let gamma = n.float("gamma").unwrap_or(1.050_701_022_148_132_3);
    Ok(x.gt(0.0).select(&x, x.map(Func::Expm1) * alpha) * gamma)
}

fn shrink(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let (bias, limit) = (n.float("bias").unwrap_or(0.0), n.float("lambd").unwrap_or(0.5));
    let dtype = g.dtype(n.input(0)?);
    let x = t(n.input(0)?).cast(super::common::float_type(dtype).widened());
    Ok(g.eval(x.lt(-limit).select(&x + bias, x.gt(limit).select(&x - bias, 0.0)).cast(dtype))?)
}

/// `log(1 + exp(x))`, written so that it cannot overflow.
pub fn softplus(x: &Term) -> Term {
    x.max(0.0) + (-x.map(Unary::Abs)).map(Func::Exp).map(Func::Log1p)
}

fn swish(n: &Node, x: Term) -> Result<Term> {
    let scaled = if alpha(n) == 1.0 { x.clone() } else { &x * alpha(n) };
    Ok(x * scaled.map(Func::Sigmoid))
}

fn thresholded(n: &Node, x: Term) -> Result<Term> {
    Ok(x.gt(alpha(n)).select(&x, 0.0))
}
