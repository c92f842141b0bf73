//! Random-model steps whose sizes or ranks are hard to reason about, as exporters write them.

use anyshape_core::DType;
use anyshape_onnx::write::Writer;

use super::maker::{Maker, Value};
use super::movement::sliced;
use super::size::{ONE, Size, replaced};

/// Python's `x[start:end:step]` on one axis.
fn cut(m: &mut Maker, x: &Value, axis: usize, bounds: [i64; 3]) -> Value {
    let [start, end, step] = bounds.map(|it| m.ints(&[it]));
    let (axes, size) = (m.ints(&[axis as i64]), x.shape[axis].map(|size| sliced(size, bounds)));
    m.op("Slice", &[x, &start, &end, &axes, &step]).shaped(replaced(&x.shape, axis, size))
}

pub fn joined(m: &mut Maker, [a, b]: [&Value; 2], axis: usize) -> Value {
    let shape = replaced(&a.shape, axis, a.shape[axis] + b.shape[axis]);
    m.node("Concat", &[a, b], &[("axis", (axis as i64).into())]).shaped(shape)
}

/// Pads the end of an axis by `amount`, a vector of one element whose values are `size`.
fn padded(m: &mut Maker, x: &Value, axis: usize, amount: &Value, size: Size) -> Value {
    let (zero, axes, absent) = (m.ints(&[0]), m.ints(&[axis as i64]), m.absent());
    let amounts = m.node("Concat", &[&zero, amount], &[("axis", 0.into())]);
    let shape = replaced(&x.shape, axis, x.shape[axis] + size);
    m.op("Pad", &[x, &amounts, &absent, &axes]).shaped(shape)
}

/// Rolls, token shifts, residuals on tails and padding to a multiple, several times over.
pub fn chain(m: &mut Maker, x: Value) -> Option<Value> {
    let (axis, mut x) = (m.axis(&x), m.float(x));
    for _ in 0..m.random.u8(2..6) {
        let by = m.any(&[1, 2, 3, 8]);
        x = match m.random.u8(..5) {
            0 => {
                let parts = [cut(m, &x, axis, [-by, i64::MAX, 1]), cut(m, &x, axis, [0, -by, 1])];
                joined(m, parts.each_ref(), axis)
            }
            1 => {
                let (earlier, amount) = (cut(m, &x, axis, [by, i64::MAX, 1]), m.ints(&[by]));
                padded(m, &earlier, axis, &amount, by.into())
            }
            2 => {
                let parts = [cut(m, &x, axis, [by, i64::MAX, 1]), cut(m, &x, axis, [0, -by, 1])];
                m.either("Add", &parts[0], &parts[1])
            }
            3 => {
                let bounds = [0, m.any(&[5, 20]), by];
                cut(m, &x, axis, bounds)
            }
            _ => {
                let size = m.size_of(&x, axis);
                let negated = m.op("Neg", &[&size]);
                let amount = m.with("Mod", &negated, by as f64);
                padded(m, &x, axis, &amount, x.shape[axis].map(|size| (-size).rem_euclid(by)))
            }
        };
    }
    (x.shape[axis].most() > 0).then_some(x)
}

/// Drops axes where their size is 1, by an If or by a Squeeze with no axes, and restores the shape.
pub fn squeeze(m: &mut Maker, x: Value) -> Option<Value> {
    let (axis, x) = (m.axis(&x), m.float(x));
    let squeezed = if m.random.bool() {
        m.op("Squeeze", &[&x])
    } else {
        let (size, axes) = (m.size_of(&x, axis), m.ints(&[axis as i64]));
        let is_one = m.with("Equal", &size, 1.0);
        let mut arm = |name, operator, args: &[&Value]| {
            m.graphs.push(Writer::default());
            let y = m.op(operator, args);
            Some((name, m.graphs.pop()?.output(&y.name).into()))
        };
        let arms =
            [arm("then_branch", "Squeeze", &[&x, &axes])?, arm("else_branch", "Identity", &[&x])?];
        m.node("If", &[&is_one], &arms).typed(x.dtype)
    };
    let (y, shape) = (m.op("Tanh", &[&squeezed]), m.op("Shape", &[&x]));
    Some(m.node("Reshape", &[&y, &shape], &[("allowzero", 1.into())]).shaped(x.shape))
}

/// Adds an input with a name and an element type to a subgraph.
type Declare = fn(Writer, &str, DType) -> Writer;

/// Adds a Loop over the first axis of `x`. `step` gets the carried value and the iteration's row.
pub fn over_rows(
    m: &mut Maker,
    x: &Value,
    (initial, declare): (&Value, Declare),
    step: impl FnOnce(&mut Maker, Value, Value) -> Value,
) -> Option<Value> {
    let (limit, yes) = (m.size_of(x, 0), m.number(DType::Bool, 1.0));
    let [number, goes_on, carried] = [DType::I64, DType::Bool, x.dtype].map(|dtype| Value {
        name: m.name(),
        dtype,
        shape: Vec::new(),
    });
    let graph =
        Writer::default().input(&number.name, DType::I64, "").input(&goes_on.name, DType::Bool, "");
    m.graphs.push(declare(graph, &carried.name, x.dtype));
    let row = m.op("Gather", &[x, &number]).shaped(replaced(&x.shape, 0, ONE));
    let (next, goes_on) = (step(m, carried, row), m.op("Identity", &[&goes_on]));
    let graph = m.graphs.pop()?.output(&[goes_on.name, next.name].join(","));
    Some(m.node("Loop", &[&limit, &yes, initial], &[("body", graph.into())]).typed(x.dtype))
}

/// A total that starts as a scalar, and gets its rank in the first iteration.
pub fn total(m: &mut Maker, x: Value) -> Option<Value> {
    let x = m.float(x);
    let zero = m.number(x.dtype, 0.0);
    let total =
        over_rows(m, &x, (&zero, Writer::unranked), |m, total, row| m.op("Add", &[&total, &row]))?;
    Some(m.op("Add", &[&x, &total]).shaped(x.shape))
}
