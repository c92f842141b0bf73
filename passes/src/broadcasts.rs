//! Moves elementwise maps before broadcasts, so that they run on fewer elements.
//!
//! ```text
//! select(broadcast mask, 0, -inf)  =>  broadcast(select(mask, 0, -inf))
//! ```
//!
//! This is not a rewrite rule because it always pays.

use anyshape_graph::{Graph, NodeId, Op, Result};

/// Moves each elementwise map of broadcast operands before the broadcast.
pub fn delay_broadcasts(graph: &Graph) -> Result<Graph> {
    graph.rebuild(|new, id, args| {
        let (op, shape) = (&graph[id].op, graph.shape(id));
        // With an empty result, a division by zero would be new.
        let (&Op::Map(function), false) = (op, graph.may_fault(id)) else {
            return crate::within_bodies(new, op, args, delay_broadcasts);
        };
        let source = |&arg: &NodeId| match new[arg].op {
            Op::Fill(value, _) => Some(new.scalar(value)),
            Op::Broadcast(_) => {
                let (inner, from) = (new[arg].args[0], new.shape(new[arg].args[0]));
                from.iter()
                    .rev()
                    .zip(shape.iter().rev())
                    .all(|(from, to)| *from == 1 || from == to)
                    .then_some(inner)
            }
            _ => None,
        };
        let Some(sources) = args.iter().map(source).collect::<Option<Vec<_>>>() else {
            return Ok(None);
        };
        let small = new.map(function, &sources)?;
        new.broadcast(small, &shape).map(Some)
    })
}
