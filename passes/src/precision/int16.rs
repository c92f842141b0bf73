//! Rounds both factors of a layer to int16, with [scales that need no calibration](anyshape_graph::int16).

use anyshape_core::DType;
use anyshape_graph::int16::MOST_TERMS;
use anyshape_graph::{Graph, NodeId, Op, Physical, Result, Windows, channels_first};

use crate::convolutions::beats_pairs;

/// With a shorter inner axis or fewer columns, rounding a row takes as long as int16 saves.
const LEAST_SIZE: usize = 32;

/// The least width of an attention's queries and values.
const LEAST_HEAD: i64 = 48;

/// A matmul or a convolution, as `op` says, of `x` and the constant `w`. Each row or window has its own scale.
pub fn layer(g: &mut Graph, op: &Op, [x, w]: [NodeId; 2]) -> Result<NodeId> {
    let multiply = |g: &mut Graph, x, w| {
        let x = g.add(Physical::RoundInt16(g.rank(x) - 1).into(), &[x])?;
        let w = g.add(Physical::RoundInt16(0).into(), &[w])?;
        g.add(Op::MatMul, &[x, w])
    };
    let shape = g.ty(w).fixed_shape().expect("weights are constant");
    match op {
        _ if shape[0].min(shape[1..].iter().product()) < LEAST_SIZE => g.add(op.clone(), &[x, w]),
        Op::Conv(conv) if beats_pairs(g, conv, w) => g.add(op.clone(), &[x, w]),
        Op::Conv(conv) => {
            let zero = g.scalar(0f32.into());
            let Windows { rows, filters } = g.windows(conv, [x, w, zero])?;
            let y = multiply(g, rows, filters)?;
            g.transpose(y, &channels_first(g.rank(x)))
        }
        _ => multiply(g, x, w),
    }
}

/// An attention in int16. With narrow heads the softmax takes most of the time, so those stay as they are.
pub fn attention(g: &mut Graph, op: &Op, args: &[NodeId]) -> Result<NodeId> {
    let is_wide = |&x: &NodeId| {
        let width = g.shape(x).pop().and_then(|it| it.as_const());
        g.dtype(x) == DType::F32 && width.is_some_and(|it| (LEAST_HEAD..=MOST_TERMS).contains(&it))
    };
    let mut op = op.clone();
    if let Op::Attention { int16, .. } = &mut op {
        *int16 = [args[0], args[2]].iter().all(is_wide);
    }
    g.add(op, args)
}
