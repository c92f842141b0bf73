//! Random-model steps that add attention, as exporters spell it.

use anyshape_core::DType;

use super::maker::{Maker, Value};
use super::products::{product, project};
use super::reductions::softmax_along;
use super::size::{ONE, Size, count, replaced};

pub fn attention(m: &mut Maker, x: Value) -> Option<Value> {
    m.has_fast_path = true;
    let x = m.float(x);
    let [ref batch @ .., rows, depth] = x.shape[..] else { return None };
    let has_heads = batch.len() == 1 && m.random.bool();
    let [q, k, v] = if has_heads {
        let (heads, size) = (m.any(&[1, 2, 3]), m.any(&[2, 4, 8, 9, 16]));
        let mut parts = Vec::new();
        for heads in [heads, m.any(&[1, heads, heads]), m.any(&[1, heads, heads])] {
            let y = project(m, &x, (heads * size).into());
            let y = m.reshape(&y, &[batch[0], rows, heads.into(), size.into()])?;
            parts.push(m.transpose(&y, &[0, 2, 1, 3]));
        }
        parts.try_into().ok()?
    } else if m.one_in(3) {
        [x.clone(), x.clone(), x.clone()]
    } else {
        let (keys, width) = (m.size(), m.size());
        let [k, v] = [depth, width].map(|last| m.fresh(x.dtype, &[batch, &[keys, last]].concat()));
        [x.clone(), k, v]
    };
    let [k, v] = if m.one_in(4) { cached(m, [k, v]) } else { [k, v] };
    let y = if q.rank() == 4 && k.shape[1] == v.shape[1] && m.one_in(3) {
        whole(m, [&q, &k, &v])?
    } else {
        spelled_out(m, [&q, &k, &v])
    };
    if !has_heads {
        return Some(y);
    }
    let y = m.transpose(&y, &[0, 2, 1, 3]);
    m.reshape(&y, &[batch[0], rows, count(&y.shape[2..])])
}

/// Appends new keys and values to cached ones from earlier calls.
fn cached(m: &mut Maker, new: [Value; 2]) -> [Value; 2] {
    let past = m.size();
    new.map(|new| {
        let axis = new.rank() - 2;
        let old = m.input(new.dtype, &replaced(&new.shape, axis, past));
        let all = m.node("Concat", &[&old, &new], &[("axis", (-2).into())]);
        all.shaped(replaced(&new.shape, axis, past + new.shape[axis]))
    })
}

fn whole(m: &mut Maker, [q, k, v]: [&Value; 3]) -> Option<Value> {
    let scores = replaced(&q.shape, 3, k.shape[2]);
    m.expect_elements(&scores);
    let mask = if m.random.bool() { m.input(q.dtype, &scores[2..]) } else { m.absent() };
    let attributes =
        [("is_causal", m.random.i64(0..2).into()), ("softcap", m.any(&[0.0, 2.0]).into())];
    let has_heads = [q.shape[1], k.shape[1], q.shape[3]].iter().all(|it| it.fixed() > Some(0));
    let y = has_heads.then(|| m.node("Attention", &[q, k, v, &mask], &attributes))?;
    Some(y.shaped(replaced(&q.shape, 3, v.shape[3])))
}

fn spelled_out(m: &mut Maker, [q, k, v]: [&Value; 3]) -> Value {
    let (keys, root) = (m.flipped(k), (q.shape[q.rank() - 1].most().max(1) as f64).sqrt());
    let mut scores = if m.one_in(4) {
        let q = m.with("Mul", q, root.recip());
        product(m, &q, &keys)
    } else {
        let (scores, (operator, by)) =
            (product(m, q, &keys), m.any(&[("Div", root), ("Mul", root.recip())]));
        m.with(operator, &scores, by)
    };
    if m.one_in(8) {
        scores = m.op("Tanh", &[&scores]);
    }
    let is_safe = m.one_in(4);
    let lowest = match q.dtype {
        _ if is_safe => f64::NEG_INFINITY,
        DType::F16 => -1e4,
        _ => m.any(&[-1e4, -1e30, -3e38]),
    };
    for number in 0..m.any(&[0, 1, 1, 1, 2, 2]) {
        if number > 0 && m.random.bool() {
            let (operator, by) = m.any(&[("Mul", 0.5), ("Div", 2.0), ("Sub", 1.0)]);
            scores = m.with(operator, &scores, by);
        }
        scores = masked(m, &scores, lowest);
    }
    let mut weights = softmax_along(m, &scores, scores.rank() - 1);
    if is_safe {
        let (is_nan, zero) = (m.op("IsNaN", &[&weights]), m.number(q.dtype, 0.0));
        weights = m.op("Where", &[&is_nan, &zero, &weights]).typed(q.dtype);
    }
    product(m, &weights, v)
}

fn masked(m: &mut Maker, scores: &Value, lowest: f64) -> Value {
    let last = scores.rank() - 1;
    let seen = match m.random.u8(..4) {
        0 => {
            let bias = m.partner(scores);
            return m.either("Add", scores, &bias);
        }
        1 => {
            // Padding: each row of keys ends or begins somewhere, perhaps at once.
            let mut shape = replaced(&vec![ONE; last + 1], 0, scores.shape[0]);
            shape[last] = scores.shape[last];
            let seen = padding(m, &shape);
            if m.one_in(3) { m.op("Not", &[&seen]) } else { seen }
        }
        _ => {
            let [rows, cols] = [last - 1, last].map(|axis| m.positions(scores, axis));
            let (rows, offset) = (m.unsqueeze(&rows, 1), m.any(&[0.0, 0.0, 2.0, -1.0]));
            let rows = if offset == 0.0 { rows } else { m.with("Add", &rows, offset) };
            m.op("LessOrEqual", &[&cols, &rows]).typed(DType::Bool)
        }
    };
    let lowest = m.number(scores.dtype, lowest);
    if m.random.bool() {
        return m.op("Where", &[&seen, scores, &lowest]).typed(scores.dtype);
    }
    let zero = m.number(scores.dtype, 0.0);
    let bias = m.op("Where", &[&seen, &zero, &lowest]).typed(scores.dtype);
    m.either("Add", scores, &bias)
}

fn padding(m: &mut Maker, shape: &[Size]) -> Value {
    let (keys, mut made, mut length) = (shape[shape.len() - 1], Size::from(0), 0);
    m.tensor(DType::Bool, shape, false, |random, call| {
        let position = made.0[call] % keys.0[call];
        made.0[call] += 1;
        if position == 0 {
            length = random.i64(0..=keys.0[call]);
        }
        (position < length).into()
    })
}
