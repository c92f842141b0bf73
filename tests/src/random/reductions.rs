//! Random-model steps that reduce, normalise or sort along axes.

use anyshape_core::DType;

use super::maker::{Maker, Value};
use super::size::{ONE, count, replaced};

fn reduced(m: &mut Maker, operator: &str, x: &Value, axes: &[usize], keeps: bool) -> Value {
    let spelled: Vec<i64> = axes.iter().map(|&axis| m.spelled(x, axis)).collect();
    let size = |axis| if axes.contains(&axis) { keeps.then_some(ONE) } else { Some(x.shape[axis]) };
    let (axes, shape) = (m.ints(&spelled), (0..x.rank()).filter_map(size).collect::<Vec<_>>());
    m.node(operator, &[x, &axes], &[("keepdims", i64::from(keeps).into())]).shaped(shape)
}

/// A random axis of `x`, which is usually the last.
fn usual_axis(m: &mut Maker, x: &Value) -> usize {
    if m.one_in(3) { m.axis(x) } else { x.rank() - 1 }
}

pub fn reduce(m: &mut Maker, x: Value) -> Option<Value> {
    let (first, keeps) = (m.axis(&x), m.random.bool());
    let axes: Vec<usize> = (0..x.rank()).filter(|&axis| axis == first || m.one_in(4)).collect();
    let terms = count(&axes.iter().map(|&axis| x.shape[axis]).collect::<Vec<_>>());
    let is_int = matches!(x.dtype, DType::I32 | DType::I64);
    let x = if is_int { x } else { m.float(x) };
    // Some would give NaN or an infinity for no terms, which hides whatever follows.
    let always = ["ReduceSum", "ReduceSum", "CumSum", "ReduceL1"];
    let others =
        ["ReduceMax", "ReduceMin", "ReduceMean", "ReduceMean", "ReduceL2", "ReduceLogSumExp"];
    let operator = match (terms.least() == 0 && !m.one_in(8), is_int) {
        (false, false) => m.any(&[&always[..], &others].concat()),
        (false, true) => m.any(&[&always[..], &others[..2]].concat()),
        _ => m.any(&always),
    };
    let y = if operator == "CumSum" {
        let [exclusive, reverse] =
            ["exclusive", "reverse"].map(|it| (it, m.random.i64(0..2).into()));
        let axis = m.number(DType::I64, first as f64);
        m.node(operator, &[&x, &axis], &[exclusive, reverse])
    } else {
        reduced(m, operator, &x, &axes, keeps)
    };
    let grows = always.contains(&operator) && !is_int && terms.most() > 8;
    let y = if grows { m.with("Div", &y, (terms.most() as f64).powf(0.75).round()) } else { y };
    Some(if keeps && m.one_in(3) { m.either("Sub", &x, &y) } else { y })
}

pub fn softmax_along(m: &mut Maker, x: &Value, axis: usize) -> Value {
    if !m.one_in(3) {
        let axis = m.spelled(x, axis);
        return m.node("Softmax", &[x], &[("axis", axis.into())]);
    }
    let peak = reduced(m, "ReduceMax", x, &[axis], true);
    let shifted = m.op("Sub", &[x, &peak]);
    let powers = m.op("Exp", &[&shifted]);
    let total = reduced(m, "ReduceSum", &powers, &[axis], true);
    m.op("Div", &[&powers, &total])
}

pub fn softmax(m: &mut Maker, x: Value) -> Option<Value> {
    let (axis, x) = (usual_axis(m, &x), m.float(x));
    Some(match m.one_in(4) {
        true => m.node("LogSoftmax", &[&x], &[("axis", (axis as i64).into())]),
        false => softmax_along(m, &x, axis),
    })
}

pub fn norm(m: &mut Maker, x: Value) -> Option<Value> {
    let (axis, mut x) = (usual_axis(m, &x), m.float(x));
    let (centers, epsilon) = (m.random.bool(), m.any(&[1e-3, 0.25]));
    if m.one_in(3) && count(&x.shape[axis..]).least() > 0 {
        let [gain, shift] = [(); 2].map(|()| m.fresh(x.dtype, &x.shape[axis..]));
        let attributes = [("axis", (axis as i64).into()), ("epsilon", epsilon.into())];
        return Some(match centers {
            true => m.node("LayerNormalization", &[&x, &gain, &shift], &attributes),
            false => m.node("RMSNormalization", &[&x, &gain], &attributes),
        });
    }
    if centers {
        let mean = reduced(m, "ReduceMean", &x, &[axis], true);
        x = m.op("Sub", &[&x, &mean]);
    }
    let square = if m.random.bool() { m.with("Pow", &x, 2.0) } else { m.op("Mul", &[&x, &x]) };
    let variance = reduced(m, "ReduceMean", &square, &[axis], true);
    let variance = m.with("Add", &variance, epsilon);
    if m.one_in(4) {
        let factor = m.with("Pow", &variance, -0.5);
        return Some(m.either("Mul", &x, &factor));
    }
    let deviation = m.op("Sqrt", &[&variance]);
    if m.random.bool() {
        return Some(m.op("Div", &[&x, &deviation]));
    }
    let factor = m.op("Reciprocal", &[&deviation]);
    Some(m.either("Mul", &x, &factor))
}

pub fn order(m: &mut Maker, x: Value) -> Option<Value> {
    let (axis, x) = (usual_axis(m, &x), m.float(x));
    let (at, flag) = (("axis", (axis as i64).into()), m.random.i64(0..2).into());
    let least = Some(x.shape[axis].least()).filter(|&least| least > 0)?;
    if m.random.bool() {
        let operator = m.any(&["ArgMax", "ArgMin"]);
        let y = m.node(operator, &[&x], &[at, ("select_last_index", flag)]);
        return Some(y.typed(DType::I64).shaped(replaced(&x.shape, axis, ONE)));
    }
    let (k, size) = match m.random.i64(1..=least) {
        _ if m.random.bool() => (m.size_of(&x, axis), x.shape[axis]),
        k => (m.ints(&[k]), k.into()),
    };
    let [values, places] = m.node_of("TopK", &[&x, &k], &[at, ("largest", flag)]);
    Some(m.any(&[values, places.typed(DType::I64)]).shaped(replaced(&x.shape, axis, size)))
}
