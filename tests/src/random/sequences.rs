//! Random-model steps that pass a tensor through a sequence, mostly of varying length.

use anyshape_core::DType;
use anyshape_onnx::write::Writer;

use super::maker::{Maker, Value};
use super::size::{CALLS, Size, replaced};
use super::sizes::{joined, over_rows};

/// Splits an axis into pieces, changes the sequence, and reads one piece or joins them all.
pub fn split(m: &mut Maker, x: Value) -> Option<Value> {
    let (axis, piece, x) = (m.axis(&x), m.any(&[1, 1, 2, 5]), m.float(x));
    let length = Some(x.shape[axis]).filter(|length| length.least() > 0)?;
    let (at, size) = ([("axis", m.spelled(&x, axis).into())], m.number(DType::I64, piece as f64));
    let (mut all, count) =
        (m.node("SplitToSequence", &[&x, &size], &at), length.map(|n| (n + piece - 1) / piece));
    let place = Size(std::array::from_fn::<_, CALLS, _>(|call| {
        m.random.i64(-count.0[call]..count.0[call])
    }));
    let position = m.tensor(DType::I64, &[], false, |_, call| place.0[call].into());
    let picked = (length - place.zip(count, i64::rem_euclid) * piece).map(|rest| rest.min(piece));
    let size = match m.random.u8(..5) {
        0 => {
            return Some(
                m.op("SequenceAt", &[&all, &position]).shaped(replaced(&x.shape, axis, picked)),
            );
        }
        1 => {
            let item = m.op("SequenceAt", &[&all, &position]);
            all = m.op("SequenceErase", &[&all, &position]);
            all = m.op("SequenceInsert", &[&all, &item]);
            length
        }
        2 => {
            all = m.op("SequenceInsert", &[&all, &x, &position]);
            length * 2
        }
        3 => {
            let item = Value { name: m.name(), ..x.clone() };
            m.graphs.push(Writer::default().unranked(&item.name, x.dtype));
            let other = m.op("Tanh", &[&item]);
            let both = joined(m, [&item, &other], axis);
            let body = m.graphs.pop()?.output(&both.name);
            all = m.node("SequenceMap", &[&all], &[("body", body.into())]);
            length * 2
        }
        _ => length,
    };
    Some(m.node("ConcatFromSequence", &[&all], &at).shaped(replaced(&x.shape, axis, size)))
}

/// A Loop appends a function of each row to a sequence, which is then stacked.
pub fn fill(m: &mut Maker, x: Value) -> Option<Value> {
    let (axis, x) = (m.axis(&x), Some(m.float(x)).filter(|x| x.shape[0].least() > 0)?);
    let empty = Value { name: m.name(), ..x.clone() };
    m.write(true, |it| it.node("SequenceEmpty", "", &empty.name, &[("dtype", x.dtype.into())]));
    let all = over_rows(m, &x, (&empty, Writer::sequence), |m, all, row| {
        let row = m.op("Sigmoid", &[&row]);
        m.op("SequenceInsert", &[&all, &row])
    })?;
    let mut shape = x.shape[1..].to_vec();
    shape.insert(axis, x.shape[0]);
    let attributes = [("axis", (axis as i64).into()), ("new_axis", 1.into())];
    Some(m.node("ConcatFromSequence", &[&all], &attributes).shaped(shape))
}
