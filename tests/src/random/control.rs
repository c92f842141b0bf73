//! Random-model steps that add If and Loop, whose bodies are made of other steps.

use anyshape_core::DType;
use anyshape_onnx::write::Writer;

use super::maker::{Maker, Value};
use super::size::{CALLS, Size};
use super::{STEPS, elementwise};

/// Fills a subgraph with steps from `x`, until there is a value of its type and rank.
fn body(m: &mut Maker, graph: Writer, x: &Value) -> Option<Value> {
    m.graphs.push(graph);
    let outside = std::mem::replace(&mut m.values, vec![x.clone()]);
    let y = (0..m.random.u8(1..3)).map(|_| m.step(STEPS)).collect::<Option<Vec<_>>>()?.pop()?;
    m.values = outside;
    let y = Some(m.cast(&y, x.dtype)).filter(|y| y.rank() == x.rank())?;
    Some(m.op("Identity", &[&y]))
}

pub fn branch(m: &mut Maker, x: Value) -> Option<Value> {
    let (axis, x) = (m.axis(&x), m.float(x));
    let (holds, taken) = if m.random.bool() {
        let taken = Size([(); CALLS].map(|()| m.random.i64(0..2)));
        (m.tensor(DType::Bool, &[], false, |_, call| taken.0[call].into()), taken)
    } else {
        let (size, limit) = (m.size_of(&x, axis), m.random.i64(1..4));
        let taken = x.shape[axis].map(|size| i64::from(size > limit));
        (m.with("Greater", &size, limit as f64), taken)
    };
    let mut arm = |name| {
        let y = body(m, Writer::default(), &x)?;
        Some(((name, m.graphs.pop()?.output(&y.name).into()), y.shape))
    };
    let ((then, first), (otherwise, second)) = (arm("then_branch")?, arm("else_branch")?);
    let shape: Vec<Size> = first.iter().zip(second).map(|(&a, b)| b + (a - b) * taken).collect();
    Some(m.node("If", &[&holds], &[then, otherwise]).typed(x.dtype).shaped(shape))
}

/// Adds a Loop, and returns its last carried value or the stack of all of them.
pub fn repeat(m: &mut Maker, x: Value) -> Option<Value> {
    let (x, stacks) = (m.float(x), m.random.bool());
    // ONNX leaves the shape of a stack of nothing open.
    let times = Size([(); CALLS].map(|()| m.random.i64(i64::from(stacks)..4)));
    let limit = m.tensor(DType::I64, &[], false, |_, call| times.0[call].into());
    let [number, goes_on, carried] = [DType::I64, DType::Bool, x.dtype].map(|dtype| Value {
        name: m.name(),
        dtype,
        shape: Vec::new(),
    });
    let graph = Writer::default()
        .input(&number.name, DType::I64, "")
        .input(&goes_on.name, DType::Bool, "")
        .unranked(&carried.name, x.dtype);
    let y = body(m, graph, &carried.shaped(&x.shape[..])).filter(|y| y.shape == x.shape)?;
    let (y, number) = (m.op("Tanh", &[&y]), m.cast(&number, x.dtype));
    let (y, goes_on) = (m.either("Sub", &y, &number), m.op("Identity", &[&goes_on]));
    let kept = elementwise::activation(m, y.clone())?;
    let graph = m.graphs.pop()?.output(&[goes_on.name, y.name, kept.name].join(","));
    let yes = m.number(DType::Bool, 1.0);
    let [last, all] = m.node_of("Loop", &[&limit, &yes, &x], &[("body", graph.into())]);
    let stacked = [&[times], &x.shape[..]].concat();
    Some(if stacks { all.shaped(stacked) } else { last.shaped(x.shape) }.typed(x.dtype))
}
