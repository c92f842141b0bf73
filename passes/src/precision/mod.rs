//! Lowers the precision of the layers that the user chose.
//!
//! ```text
//! matmul x, w  =>  matmul widen(narrow x), widen(narrow w)      halves
//!              =>  (matmul bytes(x), bytes(w)) * scales         int8
//!              =>  quantized_matmul x, codes(w), scales, zeros      weights only
//! ```
//!
//! The rounding is written as ordinary operators, so every target and the interpreter agree on it,
//! and the rounding of weights moves to the set-up. The schedules recognise the narrow operands.

mod blocks;
mod int16;
mod int8;
mod layers;

use anyshape_core::DType;
use anyshape_graph::{Graph, NodeId, Op, Result, t};

pub use int8::Range;
pub use layers::{Kind, Layer, layers};

use crate::constants::constant_nodes;

/// The precision that one layer is lowered to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lowered<'r> {
    /// The layer keeps its precision.
    Kept,
    /// The layer's operands are rounded to `bf16` or `f16`.
    Float16(DType),
    /// A [`Kind::Weighted`] layer or an attention multiplies in int16, if that is faster.
    Int16,
    /// A [`Kind::Weighted`] layer multiplies in int8. Without a calibrated range, each call
    /// measures its own.
    Int8(Option<&'r Range>),
    /// The weights of a [`Kind::Weighted`] or [`Kind::Table`] layer are block-quantised.
    BlockQuantized {
        /// The bits of a weight: 4 or 8.
        bits: usize,
        /// Whether the activations are quantised to int8 too.
        int8_activations: bool,
    },
}

/// Prepares a graph for [`layers`]: recognises attention, and turns layers that are quantised
/// already into integer ones, so that they are not lowered again.
pub fn prepare(graph: &Graph) -> Result<Graph> {
    let graph = crate::int8::multiply_int8(&*graph.widen_halves()?)?;
    let graph = crate::pointwise::split_pointwise(&graph)?;
    crate::rewrite(&crate::broadcasts::delay_broadcasts(&graph)?)
}

/// Lowers the layers of a prepared graph, with one of `choices` for each of its [`layers`].
pub fn lower<'r>(graph: &Graph, choices: &mut dyn Iterator<Item = Lowered<'r>>) -> Result<Graph> {
    let constant = constant_nodes(graph);
    graph.rebuild(|new, id, args| {
        let op = &graph[id].op;
        if layers::kind(graph, &constant, id).is_none() {
            return crate::within_bodies(new, op, args, |body| lower(body, choices));
        }
        let wide = |new: &mut Graph| Ok([new.widen(args[0])?, new.widen(args[1])?]);
        let lowered = match choices.next().expect("one for each layer") {
            Lowered::Float16(half) if !has_16_bit_operands(graph, id) => {
                halves(new, op, args, half)
            }
            Lowered::Kept | Lowered::Float16(_) => return Ok(None),
            Lowered::Int16 if let Op::Attention { .. } = op => int16::attention(new, op, args),
            Lowered::Int16 => wide(new).and_then(|args| int16::layer(new, op, args)),
            Lowered::Int8(range) => wide(new).and_then(|args| int8::layer(new, op, args, range)),
            Lowered::BlockQuantized { bits, .. } if let Op::Gather(_) = op => {
                blocks::table(new, [args[0], args[1]], bits)
            }
            Lowered::BlockQuantized { bits, int8_activations } => {
                wide(new).and_then(|args| blocks::layer(new, op, args, bits, int8_activations))
            }
        }?;
        new.cast(lowered, graph.dtype(id)).map(Some)
    })
}

/// Whether the layer's operands are f16 or bf16 already.
fn has_16_bit_operands(graph: &Graph, layer: NodeId) -> bool {
    graph.dtype(layer).is_half() || graph.halves_of(layer).is_some()
}

fn halves(g: &mut Graph, op: &Op, args: &[NodeId], half: DType) -> Result<NodeId> {
    let mut args = args.to_vec();
    if let Op::Attention { .. } = op {
        args[..3].iter_mut().try_for_each(|arg| g.cast(*arg, half).map(|it| *arg = it))?;
    } else {
        // A product of f16 or bf16 operands would be rounded to that type.
        let rounded =
            |arg: &mut NodeId| g.eval(t(*arg).cast(half).cast(DType::F32)).map(|it| *arg = it);
        args.iter_mut().try_for_each(rounded)?;
    }
    g.add(op.clone(), &args)
}
