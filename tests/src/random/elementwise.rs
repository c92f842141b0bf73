//! Random-model steps that add elementwise operators.

use std::f64::consts::{FRAC_1_SQRT_2, SQRT_2};

use anyshape_core::DType;

use super::maker::{Maker, Value};

/// Maps `x` to values of at least 1, which are safe to divide by and to take roots of.
fn positive(m: &mut Maker, x: &Value) -> Value {
    let size = m.op("Abs", &[x]);
    m.with("Add", &size, 1.0)
}

pub fn binary(m: &mut Maker, x: Value) -> Option<Value> {
    let x = m.float(x);
    let y = m.partner(&x);
    Some(match m.any(&["Add", "Add", "Sub", "Mul", "Mul", "Max", "Min", "Div", "Mean", ""]) {
        "Div" => {
            let y = positive(m, &y);
            m.op("Div", &[&x, &y])
        }
        "" => {
            let (operator, number) = m.any(&[
                ("Mul", 1.0),
                ("Div", 1.0),
                ("Mul", 0.5),
                ("Mul", 0.0),
                ("Div", 3.0),
                ("Add", 0.0),
                ("Sub", 0.25),
                ("Mul", -1.0),
            ]);
            m.with(operator, &x, number)
        }
        operator => m.either(operator, &x, &y),
    })
}

pub fn activation(m: &mut Maker, x: Value) -> Option<Value> {
    const PLAIN: &[&str] = &[
        "Relu",
        "Relu",
        "Sigmoid",
        "Tanh",
        "Erf",
        "Neg",
        "Abs",
        "Sin",
        "Cos",
        "Atan",
        "Asinh",
        "LeakyRelu",
        "HardSigmoid",
        "HardSwish",
        "Elu",
        "Selu",
        "Softplus",
        "Softsign",
        "Mish",
        "Floor",
        "Ceil",
        "Round",
        "Sign",
        "Identity",
    ];
    let x = m.float(x);
    Some(match m.random.u8(..12) {
        0 => {
            let (x, operator) = (positive(m, &x), m.any(&["Sqrt", "Log", "Reciprocal"]));
            m.op(operator, &[&x])
        }
        1 => {
            let (x, power) = (m.op("Tanh", &[&x]), m.any(&[1.0, 2.0, 3.0, 4.0]));
            m.with("Pow", &x, power)
        }
        2 => {
            let gate = m.op("Sigmoid", &[&x]);
            m.either("Mul", &x, &gate)
        }
        3 => {
            let x = clipped(m, &x, -1.5, 1.0);
            if m.random.bool() { m.op("Exp", &[&x]) } else { x }
        }
        _ => {
            let operator = m.any(PLAIN);
            m.op(operator, &[&x])
        }
    })
}

fn clipped(m: &mut Maker, x: &Value, low: f64, high: f64) -> Value {
    let [low, high] = [low, high].map(|edge| m.number(x.dtype, edge));
    m.op("Clip", &[x, &low, &high])
}

/// Adds GELU spelled out, sometimes with a wrong constant so that the rewrite must not match.
pub fn gelu(m: &mut Maker, x: Value) -> Option<Value> {
    let x = m.float(x);
    if m.one_in(4) {
        let form = m.any(&["none", "tanh"]);
        return Some(m.node("Gelu", &[&x], &[("approximate", form.into())]));
    }
    let [root, one, half] = [(); 3].map(|()| if m.one_in(12) { 1.25 } else { 1.0 });
    let (operator, by) = m.any(&[("Div", SQRT_2), ("Mul", FRAC_1_SQRT_2)]);
    let scaled = m.with(operator, &x, by * root);
    let erf = m.op("Erf", &[&scaled]);
    let mut parts = [x, m.with("Add", &erf, one)];
    let (operator, by) = m.any(&[("Div", 2.0), ("Mul", 0.5)]);
    if let Some(part) = parts.get_mut(m.random.usize(..3)) {
        *part = m.with(operator, part, by * half);
        return Some(m.either("Mul", &parts[0], &parts[1]));
    }
    let product = m.either("Mul", &parts[0], &parts[1]);
    Some(m.with(operator, &product, by * half))
}

pub fn choice(m: &mut Maker, x: Value) -> Option<Value> {
    let x = if x.dtype == DType::Bool { m.float(x) } else { x };
    let y = m.partner(&x);
    let compare = m.any(&["Less", "Greater", "LessOrEqual", "GreaterOrEqual", "Equal"]);
    let [a, b] = [&x, &y].map(|it| if compare == "Equal" { whole(m, it) } else { it.clone() });
    let mut holds = m.either(compare, &a, &b).typed(DType::Bool);
    for _ in 0..m.random.u8(..3) {
        holds = match m.any(&["Not", "Not", "And", "Or", "Xor"]) {
            "Not" => m.op("Not", &[&holds]),
            operator => {
                let other = m.partner(&holds);
                m.either(operator, &holds, &other)
            }
        };
    }
    if m.one_in(6) {
        return Some(holds);
    }
    let other = m.partner(&x);
    let [a, b] = if m.random.bool() { [&x, &other] } else { [&other, &x] };
    Some(m.op("Where", &[&holds, a, b]).typed(x.dtype))
}

pub fn cast(m: &mut Maker, x: Value) -> Option<Value> {
    use DType::*;
    let to = match x.dtype {
        F32 => m.any(&[F16, F16, F16, BF16, BF16, F64, F64, I8, U8, I16, I32, I64, Bool]),
        _ if x.dtype.is_float() || m.random.bool() => F32,
        _ => m.any(&[F16, F64, I8, U8, I16, U16, I32, U32, I64, U64, Bool]),
    };
    // ONNX leaves open what becomes of a float that is out of range.
    let x = if x.dtype.is_float() && to.is_int() {
        let scaled = m.with("Mul", &x, 8.0);
        clipped(m, &scaled, if to == U8 { 0.0 } else { -100.0 }, 100.0)
    } else if x.dtype.is_int() && to.is_float() {
        // They may have wrapped, and would then dwarf every other value.
        m.with("Mod", &x, 7.0)
    } else if to == Bool {
        whole(m, &x)
    } else {
        x
    };
    (to != x.dtype).then(|| m.cast(&x, to))
}

/// Rounds `x` to whole numbers, whose equality does not depend on rounding error.
fn whole(m: &mut Maker, x: &Value) -> Value {
    if x.dtype.is_float() { m.op("Round", &[x]) } else { x.clone() }
}

pub fn integer(m: &mut Maker, x: Value) -> Option<Value> {
    let mut x = if x.dtype.is_int() { x } else { cast(m, x).filter(|it| it.dtype.is_int())? };
    for _ in 0..m.random.u8(1..4) {
        let operator = m.any(&[
            "Add",
            "Sub",
            "Mul",
            "Max",
            "Min",
            "BitwiseAnd",
            "BitwiseOr",
            "BitwiseXor",
            "Div",
            "Mod",
        ]);
        x = if let "Div" | "Mod" = operator {
            let (trailing, is_constant) = (m.random.usize(..=x.rank()), m.random.bool());
            let by = m.uniform(x.dtype, &x.shape[trailing..], is_constant, 1.0..=9.0);
            m.op(operator, &[&x, &by])
        } else {
            let y = m.partner(&x);
            m.either(operator, &x, &y)
        };
    }
    Some(x)
}

/// Arithmetic on a size or on positions, whose result meets the data.
pub fn sizes_as_values(m: &mut Maker, x: Value) -> Option<Value> {
    let (x, axis) = (m.cast(&x, DType::F32), m.axis(&x));
    let mut ints =
        if m.random.bool() { m.size_of(&x, axis) } else { m.positions(&x, x.rank() - 1) };
    for _ in 0..m.random.u8(1..4) {
        let operator = m.any(&["Add", "Sub", "Sub", "Mul", "Div", "Mod", "Min", "Max"]);
        let number = m.any(&[-3.0, -2.0, 1.0, 2.0, 3.0, 7.0]);
        ints = m.with(operator, &ints, number);
    }
    let floats = m.float(ints);
    let scaled = m.with("Mul", &floats, 0.0625);
    Some(m.either("Add", &x, &scaled))
}
