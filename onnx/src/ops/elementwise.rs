//! Arithmetic, logic and comparisons.

use anyshape_core::Class;

use super::common::float_type;
use super::prelude::*;

pub const OPERATORS: &[Operator] = &[
    one("Abs", 1, |g, n| unary(g, n, Unary::Abs)),
    one("Acos", 7, |g, n| function(g, n, Func::Acos)),
    one("Acosh", 9, |g, n| function(g, n, Func::Acosh)),
    one("Add", 7, |g, n| binary(g, n, Binary::Add)),
    one("And", 7, |g, n| binary(g, n, Binary::And)),
    one("Asin", 7, |g, n| function(g, n, Func::Asin)),
    one("Asinh", 9, |g, n| function(g, n, Func::Asinh)),
    one("Atan", 7, |g, n| function(g, n, Func::Atan)),
    one("Atanh", 9, |g, n| function(g, n, Func::Atanh)),
    one("BitShift", 11, bit_shift),
    one("BitwiseAnd", 18, |g, n| binary(g, n, Binary::And)),
    one("BitwiseNot", 18, |g, n| unary(g, n, Unary::Not)),
    one("BitwiseOr", 18, |g, n| binary(g, n, Binary::Or)),
    one("BitwiseXor", 18, |g, n| binary(g, n, Binary::Xor)),
    one("Ceil", 1, |g, n| rounding(g, n, Unary::Ceil)),
    one("Clip", 1, clip),
    one("Cos", 7, |g, n| function(g, n, Func::Cos)),
    one("Cosh", 9, |g, n| function(g, n, Func::Cosh)),
    one("Div", 7, |g, n| binary(g, n, Binary::Div))
        .note("Integers truncate. An integer divisor of 0 is an error."),
    one("Equal", 7, |g, n| binary(g, n, Compare::Eq)),
    one("Erf", 9, |g, n| function(g, n, Func::Erf)),
    one("Exp", 1, |g, n| function(g, n, Func::Exp)),
    one("Expm1", 29, |g, n| function(g, n, Func::Expm1)),
    one("Floor", 1, |g, n| rounding(g, n, Unary::Floor)),
    one("Greater", 7, |g, n| Ok(g.eval(t(n.input(0)?).gt(n.input(1)?))?)),
    one("GreaterOrEqual", 12, |g, n| Ok(g.eval(t(n.input(0)?).ge(n.input(1)?))?)),
    one("IsInf", 10, is_inf),
    one("IsNaN", 9, |g, n| Ok(g.eval(t(n.input(0)?).differs(n.input(0)?))?)),
    one("Less", 7, |g, n| binary(g, n, Compare::Lt)),
    one("LessOrEqual", 12, |g, n| binary(g, n, Compare::Le)),
    one("Log", 1, |g, n| function(g, n, Func::Log)),
    one("Log1p", 29, |g, n| function(g, n, Func::Log1p)),
    one("Max", 1, |g, n| fold(g, Binary::Max, &n.variadic()?)),
    one("Mean", 1, mean),
    one("Min", 1, |g, n| fold(g, Binary::Min, &n.variadic()?)),
    one("Mod", 10, modulo).note("An integer divisor of 0 is an error."),
    one("Mul", 7, |g, n| binary(g, n, Binary::Mul)),
    one("Neg", 1, |g, n| unary(g, n, Unary::Neg)),
    one("Not", 1, |g, n| unary(g, n, Unary::Not)),
    one("Or", 7, |g, n| binary(g, n, Binary::Or)),
    one("Pow", 7, pow),
    one("Reciprocal", 1, |g, n| Ok(g.eval(t(1.0) / n.input(0)?)?)),
    one("Round", 11, |g, n| rounding(g, n, Unary::Round)),
    one("Sign", 9, sign),
    one("Sin", 7, |g, n| function(g, n, Func::Sin)),
    one("Sinh", 9, |g, n| function(g, n, Func::Sinh)),
    one("Sqrt", 1, |g, n| function(g, n, Unary::Sqrt)),
    one("Sub", 7, |g, n| binary(g, n, Binary::Sub)),
    one("Sum", 1, |g, n| fold(g, Binary::Add, &n.variadic()?)),
    one("Tan", 7, |g, n| function(g, n, Func::Tan)),
    one("Tanh", 1, |g, n| function(g, n, Func::Tanh)),
    one("Where", 9, |g, n| Ok(g.map(Elementwise::Select, &n.inputs::<3>()?)?)),
    one("Xor", 7, |g, n| binary(g, n, Binary::Xor)),
];

fn unary(g: &mut Graph, n: &Node, op: Unary) -> Result<NodeId> {
    Ok(g.map(op, &[n.input(0)?])?)
}

fn binary(g: &mut Graph, n: &Node, op: impl Into<Elementwise>) -> Result<NodeId> {
    /// A variance, an epsilon, a root, a reciprocal, and some to spare.
    const DEPTH: u32 = 6;
    let mut operands = n.inputs::<2>()?;
    if g.shape(operands[0]) != g.shape(operands[1]) {
        let [a, b] = operands.map(|x| g.ty(x).count());
        for (x, count) in operands.iter_mut().zip([b, a]) {
            *x = super::reduce::with_plain_means(g, *x, &count, DEPTH)?;
        }
    }
    Ok(g.map(op, &operands)?)
}

fn function(g: &mut Graph, n: &Node, op: impl Into<Elementwise>) -> Result<NodeId> {
    let x = n.input(0)?;
    let dtype = g.dtype(x);
    Ok(g.eval(t(x).cast(float_type(dtype)).map(op).cast(dtype))?)
}

/// Exporters also round integers, which stay as they are.
fn rounding(g: &mut Graph, n: &Node, op: Unary) -> Result<NodeId> {
    if g.dtype(n.input(0)?).is_int() { n.input(0) } else { unary(g, n, op) }
}

fn fold(g: &mut Graph, op: Binary, operands: &[NodeId]) -> Result<NodeId> {
    operands[1..].iter().try_fold(operands[0], |total, &x| Ok(g.map(op, &[total, x])?))
}

fn mean(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let operands: Vec<_> =
        n.variadic()?.into_iter().map(|x| g.widen(x)).collect::<Result<_, _>>()?;
    let total = fold(g, Binary::Add, &operands)?;
    Ok(g.eval((t(total) / operands.len() as f64).cast(g.dtype(n.input(0)?)))?)
}

fn bit_shift(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let [x, count] = n.inputs()?;
    let last = (8 * g.dtype(x).size() - 1) as f64;
    let in_range = t(count).ge(0.0) & t(count).le(last);
    Ok(g.eval(match n.required("direction", Node::string)? {
        "LEFT" => in_range.select(t(x).with(Binary::Shl, count), 0.0),
        "RIGHT" if g.dtype(x).class() == Class::Signed => {
            t(x).with(Binary::Shr, in_range.select(count, last))
        }
        "RIGHT" => in_range.select(t(x).with(Binary::Shr, count), 0.0),
        other => invalid!("there is no direction `{other}`"),
    })?)
}

fn clip(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let (mut x, dtype) = (t(n.input(0)?), g.dtype(n.input(0)?));
    // A bound that is left out is the last finite number, so it still clips an infinity.
    let greatest = match dtype {
        DType::F16 => Some(65504.0),
        DType::BF16 => Some(f32::from_bits(0x7f7f_0000).into()),
        DType::F64 if n.opset >= 11 => Some(f64::MAX),
        _ => dtype.is_float().then_some(f32::MAX.into()),
    };
    // The upper limit comes last, so it wins if it is below the lower one.
    for (position, name, op, sign) in [(1, "min", Binary::Max, -1.0), (2, "max", Binary::Min, 1.0)]
    {
        if let Some(limit) = n.optional(position)? {
            x = x.with(op, g.only(limit)?);
        } else if let Some(limit) = n.float(name).or(greatest.map(|it: f64| sign * it)) {
            x = x.with(op, limit);
        }
    }
    Ok(g.eval(x)?)
}

fn is_inf(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let x = g.rounded(n.input(0)?)?;
    let x = g.widen(x)?;
    ensure!(g.dtype(x).is_float(), "it needs floats");
    match ["detect_negative", "detect_positive"].map(|name| n.int(name) != Some(0)) {
        [true, true] => Ok(g.eval(t(x).map(Unary::Abs).equals(f64::INFINITY))?),
        [true, false] => Ok(g.eval(t(x).equals(f64::NEG_INFINITY))?),
        [false, true] => Ok(g.eval(t(x).equals(f64::INFINITY))?),
        [false, false] => Ok(g.fill(false.into(), &g.shape(x))?),
    }
}

fn modulo(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let [a, b] = n.inputs()?;
    let (a, b) = (g.rounded(a)?, g.rounded(b)?);
    let rest = t(a).with(Binary::Rem, b);
    if n.flag("fmod") || g.dtype(a).class() == Class::Unsigned {
        return Ok(g.eval(rest)?);
    }
    if let Some(size) = modulo_of_sizes(g, a, b)? {
        return Ok(size);
    }
    let opposed = rest.lt(0.0).differs(t(b).lt(0.0));
    // For floats, this 0 has the divisor's sign.
    let zero = t(b).lt(0.0).select(Scalar::float(g.dtype(a), -0.0), 0.0);
    Ok(g.eval(rest.equals(0.0).select(zero, opposed.select(&rest + b, &rest)))?)
}

/// Dims have this remainder built in, and know its range.
fn modulo_of_sizes(g: &mut Graph, a: NodeId, b: NodeId) -> Result<Option<NodeId>> {
    let (Some(values), Some(divisor)) = (g.as_dims(a), g.as_fill(b)) else { return Ok(None) };
    let shape = g.broadcast_shapes(&[g.shape(a), g.shape(b)])?;
    if [g.dtype(a), g.dtype(b)] != [DType::I64; 2] || divisor.to_int() <= 0 || shape != g.shape(a) {
        return Ok(None);
    }
    let rests = values.iter().map(|value| value.modulo(divisor.to_int() as i64)).collect();
    Ok(Some(g.add(Op::Dims(rests, g.ty(a)), &[])?))
}

fn pow(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let [x, power] = n.inputs()?;
    let (dtype, other) = (g.dtype(x), g.dtype(power));
    let exact = |value: Scalar| value.cast(dtype).cast(other) == value;
    let common = match (dtype.is_float(), other.is_float()) {
        _ if dtype == other || g.as_fill(power).is_some_and(exact) && dtype.is_float() => dtype,
        (false, false) => DType::I64,
        (true, true) if dtype != DType::F64 && other != DType::F64 => DType::F32,
        _ => DType::F64,
    };
    Ok(g.eval(t(x).cast(common).with(Elementwise::Pow, t(power).cast(common)).cast(dtype))?)
}

fn sign(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let x = t(n.input(0)?);
    // What is left is 0 or NaN.
    Ok(g.eval(x.gt(0.0).select(1.0, x.lt(0.0).select(-1.0, &x)))?)
}
