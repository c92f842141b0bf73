//! Rounds both factors of a layer to int16, with [scales that need no calibration](anyshape_graph::int16).

use anyshape_graph::{Graph, NodeId, Op, Physical, Result, Windows, channels_first};

use crate::convolutions::winograd_share;

/// With a shorter inner axis or fewer columns, rounding a row takes as long as int16 saves.
const LEAST_SIZE: usize = 32;

/// A convolution stays in `f32` if Winograd takes less than this share of its direct time. Its transforms
/// would magnify the rounding error of int16 too much.
const WINOGRAD_SHARE: f64 = 0.45;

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
        Op::Conv(conv) if winograd_share(g, conv, w) < WINOGRAD_SHARE => g.add(op.clone(), &[x, w]),
        Op::Conv(conv) => {
            let zero = g.scalar(0f32.into());
            let Windows { rows, filters } = g.windows(conv, [x, w, zero])?;
            let y = multiply(g, rows, filters)?;
            g.transpose(y, &channels_first(g.rank(x)))
        }
        _ => multiply(g, x, w),
    }
}
