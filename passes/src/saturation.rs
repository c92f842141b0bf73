//! Predicts whether an int8 matmul would saturate in `vpmaddubsw`, which a CPU without VNNI
//! multiplies with. That instruction adds adjacent products in 16 bits.

use anyshape_core::DType;
use anyshape_core::scalar::{Binary, Unary};
use anyshape_graph::{Elementwise, Expr, Graph, NodeId, Op, Saturation};

/// The largest weight that never saturates: twice this, times 255, fits an `i16`.
pub const SAFE_WEIGHT: i8 = 64;

pub fn saturation(g: &Graph, x: NodeId, w: NodeId) -> Saturation {
    if g.dtype(w) != DType::I8 {
        Saturation::Common
    } else if are_small(g, before_views(g, w)) {
        Saturation::Never
    } else if is_rectified(g, x) {
        Saturation::Rare
    } else {
        Saturation::Common
    }
}

/// `id` before any views, so a node with all of its elements.
fn before_views(g: &Graph, mut id: NodeId) -> NodeId {
    while let Op::Reshape(_)
    | Op::Transpose(_)
    | Op::Slice { .. }
    | Op::Compute(Expr::Load(0, _), _) = g[id].op
    {
        id = g[id].args[0];
    }
    id
}

/// The other operand, if `id` is `op` of a scalar that `fits`.
fn other_operand(g: &Graph, id: NodeId, op: Binary, fits: impl Fn(f64) -> bool) -> Option<NodeId> {
    let is_number = |arg| g.as_fill(arg).is_some_and(|number| fits(number.to_f64()));
    match g[id].args[..] {
        [a, b] if g[id].op == Op::Map(op.into()) => {
            [(a, b), (b, a)].into_iter().find(|&(number, _)| is_number(number)).map(|it| it.1)
        }
        _ => None,
    }
}

fn are_small(g: &Graph, w: NodeId) -> bool {
    let is_safe = |value: f64| value.abs() <= SAFE_WEIGHT.into();
    match &g[w].op {
        Op::Constant(codes) => {
            codes.as_bytes().iter().all(|&code| (code as i8).unsigned_abs() <= SAFE_WEIGHT as u8)
        }
        Op::Map(Elementwise::Cast(_)) => other_operand(g, g[w].args[0], Binary::Min, is_safe)
            .is_some_and(|inner| other_operand(g, inner, Binary::Max, is_safe).is_some()),
        _ => false,
    }
}

/// Whether the activations are rounded floats with a zero point of 0, as after a ReLU. Few of those
/// come near the top of their range. A wrong guess costs only time.
fn is_rectified(g: &Graph, mut x: NodeId) -> bool {
    loop {
        x = match (&g[x].op, g[x].args.first()) {
            (Op::Map(Elementwise::Unary(Unary::Round)), _) => return true,
            (
                Op::Map(Elementwise::Cast(_))
                | Op::Reshape(_)
                | Op::Transpose(_)
                | Op::Slice { .. }
                | Op::Pad { .. }
                | Op::Concat(_)
                | Op::Compute(..),
                Some(&first),
            ) => first,
            (Op::Map(Elementwise::Select), _) => g[x].args[1],
            _ if let Some(rounded) = other_operand(g, x, Binary::Add, |zero| zero == 0.0) => {
                rounded
            }
            _ => return false,
        }
    }
}
