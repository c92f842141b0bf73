//! Random-model steps that add data movement.

use anyshape_core::DType;

use super::maker::{Maker, Value};
use super::size::{CALLS, ONE, Size, count, replaced};

pub fn transpose(m: &mut Maker, x: Value) -> Option<Value> {
    let mut order: Vec<usize> = (0..x.rank()).collect();
    m.random.shuffle(&mut order);
    let y = m.transpose(&x, &order);
    if !m.one_in(3) {
        return Some(y);
    }
    let y = super::elementwise::binary(m, y)?;
    let back: Option<Vec<_>> =
        (0..x.rank()).map(|n| order.iter().position(|&it| it == n)).collect();
    Some(m.transpose(&y, &back?))
}

pub fn reshape(m: &mut Maker, x: Value) -> Option<Value> {
    let (axis, mut shape) = (m.axis(&x), x.shape.clone());
    match m.random.u8(..7) {
        0 | 1 => {
            let joined = count(shape.get(axis..axis + 2)?);
            shape.splice(axis..axis + 2, [joined]);
        }
        2 | 3 => {
            let divides = |by: &i64| shape[axis].0.iter().all(|size| size % by == 0);
            let by =
                m.any(&[2, 3, 4, 8].into_iter().filter(divides).chain([1]).collect::<Vec<_>>());
            let mut parts = [by.into(), shape[axis].map(|size| size / by)];
            m.random.shuffle(&mut parts);
            shape.splice(axis..=axis, parts);
        }
        4 => m.random.shuffle(&mut shape),
        5 if shape[axis] == ONE => {
            let at = m.spelled(&x, axis);
            let axes = m.ints(&[at]);
            shape.remove(axis);
            return Some(m.op("Squeeze", &[&x, &axes]).shaped(shape));
        }
        5 => return Some(m.unsqueeze(&x, axis)),
        _ => {
            let shape = [count(&shape[..axis]), count(&shape[axis..])];
            return Some(m.node("Flatten", &[&x], &[("axis", (axis as i64).into())]).shaped(shape));
        }
    }
    m.reshape(&x, &shape)
}

/// How many elements Slice takes from an axis of this size.
pub fn sliced(size: i64, [start, end, step]: [i64; 3]) -> i64 {
    let placed = |at: i64| if at < 0 { at.saturating_add(size) } else { at };
    let span = if step > 0 {
        placed(end).clamp(0, size) - placed(start).clamp(0, size)
    } else {
        placed(start).max(0).min(size - 1) - placed(end).max(-1).min(size - 1)
    };
    (span.max(0) + step.abs() - 1) / step.abs()
}

pub fn slice(m: &mut Maker, x: Value) -> Option<Value> {
    let (axis, step) = (m.axis(&x), m.any(&[1, 1, 1, 2, 3, -1, -2]));
    let mut bound = |usual: &[i64]| match m.random.u8(..8) {
        0 | 1 => {
            // Half of a size, or a little less than it.
            let (from, halves) = (m.axis(&x), m.random.bool());
            let size = m.size_of(&x, from);
            let values = x.shape[from].map(|n| if halves { n / 2 } else { n - 2 });
            (m.with(if halves { "Div" } else { "Sub" }, &size, 2.0), values)
        }
        2 => {
            let values = Size([(); CALLS].map(|()| m.any(usual)));
            (m.tensor(DType::I64, &[ONE], false, |_, call| values.0[call].into()), values)
        }
        _ => {
            let value = m.any(usual);
            (m.ints(&[value]), value.into())
        }
    };
    let (mut start, mut end) = (bound(&[0, 0, 1, 2, -3, -20]), bound(&[-1, 4, 20, i64::MAX >> 2]));
    if step < 0 {
        std::mem::swap(&mut start, &mut end);
    }
    let size = |call: usize| sliced(x.shape[axis].0[call], [start.1.0[call], end.1.0[call], step]);
    let size = Some(Size(std::array::from_fn(size))).filter(|size| size.most() > 0)?;
    let at = m.spelled(&x, axis);
    let [axes, steps] = [at, step].map(|it| m.ints(&[it]));
    Some(
        m.op("Slice", &[&x, &start.0, &end.0, &axes, &steps])
            .shaped(replaced(&x.shape, axis, size)),
    )
}

pub fn pad(m: &mut Maker, x: Value) -> Option<Value> {
    let mode = m.any(&["constant", "constant", "constant", "reflect", "edge", "wrap"]);
    let (mut amounts, mut shape) = (vec![0; 2 * x.rank()], x.shape.clone());
    for axis in [m.axis(&x), m.axis(&x)] {
        let least = x.shape[axis].least();
        let range = match mode {
            "constant" => -i64::from(least > 2)..=3,
            _ => 0..=(least - i64::from(mode == "reflect")).clamp(0, 3),
        };
        [amounts[axis], amounts[axis + x.rank()]] = [(); 2].map(|()| m.random.i64(range.clone()));
        shape[axis] = x.shape[axis] + amounts[axis] + amounts[axis + x.rank()];
    }
    let (amounts, value) = (m.ints(&amounts), m.any(&[0.0, 1.0]));
    let value = m.number(x.dtype, value);
    Some(m.node("Pad", &[&x, &amounts, &value], &[("mode", mode.into())]).shaped(shape))
}

pub fn concat(m: &mut Maker, x: Value) -> Option<Value> {
    let (axis, mut parts) = (m.axis(&x), vec![x.clone()]);
    for _ in 0..m.random.u8(1..3) {
        let fits = |y: &&Value| {
            y.dtype == x.dtype
                && y.rank() == x.rank()
                && replaced(&y.shape, axis, ONE) == replaced(&x.shape, axis, ONE)
        };
        let (earlier, size) = (m.values.iter().filter(fits).cloned().collect::<Vec<_>>(), m.size());
        parts.push(match !earlier.is_empty() && m.random.bool() {
            true => m.any(&earlier),
            false => m.fresh(x.dtype, &replaced(&x.shape, axis, size)),
        });
    }
    m.random.shuffle(&mut parts);
    let size = parts.iter().fold(Size::from(0), |sum, part| sum + part.shape[axis]);
    let (parts, at) = (parts.iter().collect::<Vec<_>>(), m.spelled(&x, axis));
    Some(m.node("Concat", &parts, &[("axis", at.into())]).shaped(replaced(&x.shape, axis, size)))
}

/// Two halves that gate each other, or change places as in a rotary embedding.
pub fn split(m: &mut Maker, x: Value) -> Option<Value> {
    let x = m.float(x);
    let is_even = |&axis: &usize| x.shape[axis].0.iter().all(|&size| size % 2 == 0 && size > 0);
    let axis = (0..x.rank()).rfind(is_even)?;
    let (at, half) = (("axis", (axis as i64).into()), x.shape[axis].map(|size| size / 2));
    let halves = m.node_of("Split", &[&x], &[at.clone(), ("num_outputs", 2.into())]);
    let [a, b] = halves.map(|it| it.shaped(replaced(&x.shape, axis, half)));
    if m.random.bool() {
        let gate = m.op("Sigmoid", &[&b]);
        return Some(m.either("Mul", &a, &gate));
    }
    let b = m.op("Neg", &[&b]);
    Some(m.node("Concat", &[&b, &a], &[at]).shaped(x.shape))
}

pub fn repeat(m: &mut Maker, x: Value) -> Option<Value> {
    let (axis, times) = (m.axis(&x), m.any(&[2, 3]));
    match m.random.u8(..4) {
        0 => {
            let repeats: Vec<i64> =
                (0..x.rank()).map(|n| if n == axis { times } else { 1 }).collect();
            let (repeats, size) = (m.ints(&repeats), x.shape[axis] * times);
            Some(m.op("Tile", &[&x, &repeats]).shaped(replaced(&x.shape, axis, size)))
        }
        1 if x.rank() > 1 => {
            let (diagonal, upper) = (m.any(&[-1.0, 0.0, 2.0]), m.random.i64(0..2));
            let diagonal = m.number(DType::I64, diagonal);
            Some(m.node("Trilu", &[&x, &diagonal], &[("upper", upper.into())]))
        }
        _ => {
            let (opened, own) = (m.unsqueeze(&x, axis), m.any(&x.shape));
            let size = m.any(&[times.into(), own]);
            let sizes = m.sizes(&x, &replaced(&vec![ONE; opened.rank()], axis, size))?;
            Some(m.op("Expand", &[&opened, &sizes]).shaped(replaced(&opened.shape, axis, size)))
        }
    }
}

/// Indices of either sign into an axis of this size, if it has elements wherever they have.
fn indices(m: &mut Maker, size: Size, shape: &[Size]) -> Option<Value> {
    let lacks = size.zip(count(shape), |size, count| i64::from(size == 0 && count > 0));
    let is_constant = size.least() > 0 && m.random.bool();
    let (size, dtype) = (if is_constant { size.least().into() } else { size }, DType::I64);
    let index = |random: &mut fastrand::Rng, call: usize| random.i64(-size.0[call]..size.0[call]);
    (lacks.most() == 0)
        .then(|| m.tensor(dtype, shape, is_constant, |r, call| index(r, call).into()))
}

pub fn gather(m: &mut Maker, x: Value) -> Option<Value> {
    let axis = m.axis(&x);
    let (at, size) = ([("axis", m.spelled(&x, axis).into())], m.size());
    let found = match m.random.u8(..6) {
        0 => {
            let found = indices(m, x.shape[axis], &replaced(&x.shape, axis, size))?;
            return Some(m.node("GatherElements", &[&x, &found], &at).shaped(found.shape));
        }
        1 => {
            // An embedding.
            let (x, (&width, rows)) = (m.float(x.clone()), x.shape.split_last()?);
            let (table, ids) = (m.fresh(x.dtype, &[size, width]), indices(m, size, rows)?);
            let found = m.op("Gather", &[&table, &ids]).shaped(&x.shape[..]);
            return Some(m.either("Add", &x, &found));
        }
        2 => {
            let (positions, operator) = (m.positions(&x, axis), m.any(&["Div", "Mod", "Min"]));
            m.with(operator, &positions, 2.0)
        }
        _ => {
            let shape = m.any(&[vec![], vec![size], vec![size], vec![2.into(), size]]);
            indices(m, x.shape[axis], &shape)?
        }
    };
    let shape = [&x.shape[..axis], &found.shape, &x.shape[axis + 1..]].concat();
    Some(m.node("Gather", &[&x, &found], &at).shaped(shape))
}

/// Indices may repeat, so the updates are combined.
pub fn scatter(m: &mut Maker, x: Value) -> Option<Value> {
    let (x, axis, size) = (m.cast(&x, DType::F32), m.axis(&x), m.size());
    let reduction = ("reduction", m.any(&["add", "max", "min"]).into());
    if m.random.bool() {
        let found = indices(m, x.shape[0], &[size, ONE])?;
        let updates = m.fresh(x.dtype, &replaced(&x.shape, 0, size));
        return Some(m.node("ScatterND", &[&x, &found, &updates], &[reduction]).shaped(x.shape));
    }
    let found = indices(m, x.shape[axis], &replaced(&x.shape, axis, size))?;
    let (updates, at) = (m.fresh(x.dtype, &found.shape), ("axis", (axis as i64).into()));
    Some(m.node("ScatterElements", &[&x, &found, &updates], &[at, reduction]).shaped(x.shape))
}

/// A size that depends on data.
pub fn compact(m: &mut Maker, x: Value) -> Option<Value> {
    let (axis, mut kept) = (m.axis(&x), Size::from(0));
    let mask = m.tensor(DType::Bool, &x.shape[axis..=axis], false, |random, call| {
        let keeps = random.u8(..4) > 0;
        kept.0[call] += i64::from(keeps);
        keeps.into()
    });
    let at = [("axis", (axis as i64).into())];
    let y = if m.random.bool() {
        m.node("Compress", &[&x, &mask], &at)
    } else {
        let (found, first) = (m.op("NonZero", &[&mask]), m.ints(&[0]));
        let found = m.op("Squeeze", &[&found, &first]);
        m.node("Gather", &[&x, &found], &at)
    };
    Some(y.shaped(replaced(&x.shape, axis, kept)))
}
