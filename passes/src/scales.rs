//! Moves scalar factors from the operands of an f16 matmul of two activations to its result.
//!
//! ```text
//! matmul (mul q, a), transpose(mul k, b)  =>  mul (matmul q, transpose k), a*b
//! ```
//!
//! Exporters scale both the queries and the keys of an attention. A GPU can copy an operand to
//! shared memory asynchronously only if it is stored as it is, and scaling the result costs almost
//! nothing. Only products of f16 are so small that their unscaled `f32` sum cannot overflow.

use anyshape_core::scalar::Binary;
use anyshape_core::{DType, Scalar};
use anyshape_graph::{Elementwise, Graph, NodeId, Op, Result, t};

use crate::constants::constant_nodes;

/// The range of scales that are moved.
const MILD: std::ops::RangeInclusive<f64> = 1.0 / 256.0..=1.0;

/// How many operators may lie between a scale and the numbers that it is made of.
const MAX_STEPS: u32 = 8;

/// Moves scalar factors out of the operands of each f16 matmul of two activations.
pub fn delay_scales(graph: &Graph) -> Result<Graph> {
    let constant = constant_nodes(graph);
    graph.rebuild(|new, id, args| {
        let (node, dtype) = (&graph[id], graph.dtype(id));
        if node.op != Op::MatMul
            || dtype != DType::F16
            || node.args.iter().any(|it| constant[it.get()])
        {
            return crate::within_bodies(new, &node.op, args, delay_scales);
        }
        let (mut args, mut scale) = (args.to_vec(), 1.0);
        for arg in &mut args {
            if let Some((plain, factor)) = unscaled(new, *arg)? {
                (*arg, scale) = (plain, scale * factor);
            }
        }
        let product = new.add(Op::MatMul, &args)?;
        if scale == 1.0 {
            return Ok(Some(product));
        }
        let scaled = new.eval(t(product).cast(DType::F32) * scale)?;
        new.demote(scaled, dtype).map(Some)
    })
}

/// If `x` is a view of a multiple of some node: the same view of that node, and the multiple.
fn unscaled(graph: &mut Graph, x: NodeId) -> Result<Option<(NodeId, f64)>> {
    let (op, args) = (graph[x].op.clone(), graph[x].args.clone());
    match op {
        Op::Map(Elementwise::Binary(Binary::Mul)) => {
            let scale = |n: usize| {
                uniform(graph, args[n], MAX_STEPS)
                    .map(Scalar::to_f64)
                    .filter(|it| MILD.contains(it))
            };
            Ok([1, 0].into_iter().find_map(|n| Some((args[1 - n], scale(n)?))))
        }
        Op::Map(Elementwise::Binary(Binary::Div)) => {
            let scale = uniform(graph, args[1], MAX_STEPS).map(|by| 1.0 / by.to_f64());
            Ok(scale.filter(|it| MILD.contains(it)).map(|scale| (args[0], scale)))
        }
        Op::Transpose(_) | Op::Reshape(_) | Op::Broadcast(_) => {
            let found = unscaled(graph, args[0])?;
            found.map(|(plain, scale)| Ok((graph.add(op, &[plain])?, scale))).transpose()
        }
        _ => Ok(None),
    }
}

/// The scalar that fills `x`. Arithmetic on f16 has not been folded yet, and is evaluated
/// without rounding.
fn uniform(graph: &Graph, x: NodeId, steps: u32) -> Option<Scalar> {
    let arg = |n: usize| uniform(graph, graph[x].args[n], steps.checked_sub(1)?);
    let number = match graph[x].op {
        Op::Fill(number, _) => number,
        Op::Broadcast(_) | Op::Reshape(_) => arg(0)?,
        Op::Map(Elementwise::Cast(to)) => arg(0)?.cast(to),
        Op::Map(Elementwise::Unary(op)) => arg(0)?.unary(op),
        Op::Map(Elementwise::Binary(op)) => arg(0)?.binary(op, arg(1)?)?,
        _ => return None,
    };
    Some(number.cast(number.dtype().widened()))
}
