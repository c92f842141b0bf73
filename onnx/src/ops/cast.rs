//! Conversions between element types.

use anyshape_core::Minifloat;

use super::prelude::*;

pub const OPERATORS: &[Operator] = &[
    one("BitCast", 26, bit_cast),
    one("Cast", 6, |g, n| cast(g, n, target(n)?)).note(
        "A float outside an integer type's range saturates, and NaN gives 0. To an integer of under 8 bits, a float is rounded to nearest, with ties to even, and one outside the range gives 0, as in ONNX's tests.",
    ),
    one("CastLike", 15, |g, n| cast(g, n, g.dtype(n.input(1)?))),
];

fn target(n: &Node) -> Result<DType> {
    let Some(dtype) = n.dtype("to")? else { invalid!("the attribute `to` is missing") };
    Ok(dtype)
}

fn bit_cast(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let (x, to) = (n.input(0)?, target(n)?);
    ensure!(g.dtype(x).bits() == to.bits(), "{to} is not as wide as {}", g.dtype(x));
    let bits = |dtype| if dtype == DType::Bool { DType::U8 } else { dtype };
    Ok(g.eval(t(x).cast(bits(g.dtype(x))).map(Elementwise::Bitcast(bits(to))).cast(to))?)
}

fn cast(g: &mut Graph, n: &Node, to: DType) -> Result<NodeId> {
    let x = n.input(0)?;
    Ok(g.eval(match to {
        _ if to == g.dtype(x) || !to.is_narrow() => t(x).cast(to),
        _ if to.is_int() && g.dtype(x).is_float() => {
            let (x, [least, most]) = (
                t(x).cast(g.dtype(x).widened()),
                [f64::MIN, f64::MAX].map(|end| Scalar::float(to, end).to_f64()),
            );
            (x.gt(least - 1.0) & x.lt(most + 1.0))
                .select(x.map(Unary::Round), 0.0)
                .cast(DType::I32)
                .cast(to)
        }
        _ if to.is_int() => t(x).cast(to),
        _ => minifloat(n, t(x), to)?,
    })?)
}

/// `x` as a float of a few bits, by the node's `saturate` and `round_mode`.
pub fn minifloat(n: &Node, x: Term, to: DType) -> Result<Term> {
    let (x, saturates) = (x.cast(DType::F32), n.int("saturate") != Some(0));
    let greatest = Minifloat::of(to).map_or(f64::INFINITY, Minifloat::greatest);
    Ok(match to {
        DType::F8E8M0 => {
            let (least, size) = (1.0 / greatest, x.map(Unary::Abs));
            let size = if saturates { size.max(least).min(greatest) } else { size };
            // The cast rounds to nearest. Any other rounding is done on the bits before it, where
            // the least power, being subnormal, is a bit of the mantissa.
            let bits = size.map(Elementwise::Bitcast(DType::I32));
            let power = |added: f64| {
                let whole =
                    ((&bits + added) & f64::from(0xff << 23)).map(Elementwise::Bitcast(DType::F32));
                size.gt(least).select(whole.max(least), &size)
            };
            match n.string("round_mode").unwrap_or("up") {
                "nearest" => size.clone(),
                "up" => power(f64::from((1 << 23) - 1)),
                "down" => power(0.0),
                other => invalid!("there is no rounding mode `{other}`"),
            }
        }
        _ if saturates => x.max(-greatest).min(greatest),
        _ => x,
    }
    .cast(to))
}
