//! Packs the real tokens of a padded batch, so that no layer computes the padding.
//!
//! ```text
//! x[batch, seq, d] -> layers -> masked mean  =>  gather[1, tokens, d] -> layers -> spread -> masked mean
//! ```
//!
//! [`demand`] finds the nodes that are read only at real tokens, with what [`proofs`] can show of the
//! mask's effect, and [`build`] rewrites them. An item for which a proof's premise fails in a call is
//! *irregular*: it keeps all its positions, so it gets what the model defines.

mod build;
mod demand;
mod joins;
mod proofs;
mod rows;

use anyshape_core::{Dim, Scalar};
use anyshape_graph::{Graph, Layout, NodeId, Op, Result, t};

use self::demand::{Obstacle, Plan};
use self::proofs::Proofs;
use crate::constants::constant_nodes;

/// The most nodes that are tried as the mask.
const MOST_CANDIDATES: usize = 6;

/// What became of a model's padding.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Padding {
    /// The model has no attention with a mask for each token.
    #[default]
    Unmasked,
    /// Only real tokens are computed.
    Packed {
        /// The input or node that says which are real.
        mask: String,
        /// Whether requests can be joined: `mask` is an input, and an item's results depend neither on the
        /// other items nor on the zeros that are appended to it.
        joins: bool,
    },
    /// Padding is computed, for this reason.
    Computed(String),
}

impl Padding {
    /// What to tell the user. It is nothing if the model has no mask.
    pub fn lines(&self) -> Vec<String> {
        match self {
            Self::Unmasked => Vec::new(),
            Self::Packed { mask, joins } => vec![
                format!("packed: only the real tokens of `{mask}` are computed"),
                format!("a batcher {} join its requests", if *joins { "can" } else { "cannot" }),
            ],
            Self::Computed(reason) => vec![format!("not packed: {reason}")],
        }
    }
}

/// A node with one element for each position of each item.
#[derive(Clone, Copy, PartialEq)]
struct Mask {
    node: NodeId,
    /// Whether it is 1 at a real token and 0 at padding. Otherwise it is the reverse.
    marks_real: bool,
}

/// A graph, with a guess at its padding.
struct Batch<'g> {
    graph: &'g Graph,
    /// The masks. An item in which they disagree is irregular.
    masks: Vec<Mask>,
    /// The number of items, and of positions in each.
    sizes: [Dim; 2],
    /// For each node, whether it depends on a layer, and so is worth packing.
    is_heavy: &'g [bool],
    /// Whether the user allows a statistic of a whole tensor, such as a scale, to leave out the padding.
    is_asked: bool,
}

impl Batch<'_> {
    /// The likeliest layout of `node`. A wrong guess only packs less.
    fn layout_of(&self, node: NodeId) -> Option<Layout> {
        layout_in(&self.graph.shape(node), &self.sizes)
    }
}

fn layout_in(shape: &[Dim], sizes @ [batch, seq]: &[Dim; 2]) -> Option<Layout> {
    if shape.first() == Some(&(batch * seq)) && *batch != 1 {
        return Layout::plain(batch, [0, 1]).reshaped(&[sizes, &shape[1..]].concat(), shape, sizes);
    }
    let items = shape.iter().position(|size| size == batch).filter(|_| *batch != 1);
    let positions = (0..shape.len()).find(|&axis| shape[axis] == *seq && Some(axis) != items)?;
    (items.is_some() || *batch == 1).then(|| Layout::plain(batch, [items.unwrap_or(0), positions]))
}

fn is_layer(op: &Op) -> bool {
    matches!(op, Op::MatMul | Op::QuantizedMatMul { .. } | Op::Conv(_) | Op::Attention { .. })
}

/// For each node, whether it depends on a layer whose values depend on an input.
fn heavy_nodes(graph: &Graph) -> Vec<bool> {
    let (mut is_fed, mut is_heavy) = (Vec::new(), Vec::new());
    for id in graph.ids() {
        let any = |flags: &[bool]| graph[id].args.iter().any(|arg| flags[arg.get()]);
        let (fed, op) = (any(&is_fed), &graph[id].op);
        is_heavy.push(
            any(&is_heavy)
                || fed && is_layer(op) && graph.shape(graph[id].args[0]).last() != Some(&Dim::ONE),
        );
        is_fed.push(fed || matches!(op, Op::Input(_)));
    }
    is_heavy
}

/// Makes each output that has a value for every position of `mask`, an input, zero where that is 0.
pub fn zero_padding(graph: &Graph, mask: NodeId) -> Result<Graph> {
    let (sizes, is_heavy, mut new) = (graph.sizes(mask)?, heavy_nodes(graph), graph.clone());
    let mut zeroed = |x: NodeId| {
        let shape = graph.shape(x);
        let layout = layout_in(&shape, &sizes)
            .filter(|it| is_heavy[x.get()] && it.places().all(|it| it.axis < 2));
        let Some(split) = layout.and_then(|it| it.split(&shape, &sizes)) else { return Ok(x) };
        new.set_origin(graph[x].origin.clone());
        let flags = per_token(&mut new, mask, &split.layout, split.shape.len())?;
        let (rows, zero) = (new.reshape(x, &split.shape)?, Scalar::int(graph.dtype(x), 0));
        let rows = new.eval(t(flags).equals(0.0).select(zero, rows))?;
        new.reshape(rows, &shape)
    };
    let outputs: Vec<NodeId> =
        graph.outputs().iter().map(|(_, id)| zeroed(*id)).collect::<Result<_>>()?;
    new.redirect_outputs(&outputs);
    Ok(new)
}

/// `x`, which is `[batch, seq]`, in a shape that broadcasts to a tensor with this plain layout and rank.
fn per_token(g: &mut Graph, x: NodeId, layout: &Layout, rank: usize) -> Result<NodeId> {
    let ([batch, seq], mut shape) = (g.sizes(x)?, vec![Dim::ONE; rank]);
    layout.batch.iter().for_each(|place| shape[place.axis] = batch.clone());
    shape[layout.seq.axis] = seq;
    let is_swapped = layout.batch.as_ref().is_some_and(|place| place.axis > layout.seq.axis);
    let x = if is_swapped { g.transpose(x, &[1, 0])? } else { x };
    g.reshape(x, &shape)
}

/// The nodes that could be the mask of `attention`, with their sizes. Inputs come first.
fn candidates(graph: &Graph, attention: NodeId, is_heavy: &[bool]) -> Vec<(NodeId, [Dim; 2])> {
    let (scores, constant) = (graph.scores_shape(attention), constant_nodes(graph));
    let (mut is_read, mut found) = (vec![false; graph.len()], Vec::new());
    graph[attention].args[3..].iter().for_each(|arg| is_read[arg.get()] = true);
    for id in graph.ids().rev() {
        if !is_read[id.get()] || is_heavy[id.get()] || constant[id.get()] {
            continue;
        }
        graph[id].args.iter().for_each(|arg| is_read[arg.get()] = true);
        let is_input = matches!(graph[id].op, Op::Input(_));
        let compares = matches!(graph[id].op, Op::Map(anyshape_graph::Elementwise::Compare(_)));
        let sizes = match &Vec::from_iter(graph.shape(id).into_iter().filter(|size| *size != 1))[..]
        {
            [seq] => [Dim::ONE, seq.clone()],
            [batch, seq] if scores.len() > 2 && scores[0].exactly_over(batch).is_some() => {
                [batch.clone(), seq.clone()]
            }
            _ => continue,
        };
        if (is_input || compares)
            && scores.last() == Some(&sizes[1])
            && graph.shape(id).last() == scores.last()
        {
            found.push((id, sizes));
        }
    }
    found.reverse();
    found.truncate(MOST_CANDIDATES);
    found
}

/// The name of the first input of rank 2 that `nodes` come from with no layer between.
fn input_behind<'g>(graph: &'g Graph, nodes: &[NodeId], is_heavy: &[bool]) -> Option<&'g str> {
    let mut is_read = vec![false; graph.len()];
    nodes.iter().for_each(|node| is_read[node.get()] = true);
    for id in graph.ids().rev() {
        if is_read[id.get()] && !is_heavy[id.get()] {
            graph[id].args.iter().for_each(|arg| is_read[arg.get()] = true);
        }
    }
    graph
        .inputs()
        .iter()
        .find(|&&(_, id)| is_read[id.get()] && graph.rank(id) == 2)
        .map(|(port, _)| &*port.name)
}

/// Packs the tokens of `graph`, whose attention has been recognised, if no output depends on its padding.
/// `asked` is the input that the user named as the mask. Also says what became of the padding.
pub fn pack_tokens(graph: &Graph, asked: Option<&str>) -> Result<(Option<Graph>, Padding)> {
    let is_masked =
        |id: &NodeId| matches!(graph[*id].op, Op::Attention { .. }) && graph[*id].args.len() > 3;
    let Some(first) = graph.ids().find(is_masked) else { return Ok((None, Padding::Unmasked)) };
    let is_heavy = &heavy_nodes(graph);
    let name = |mask: &Mask| {
        input_behind(graph, &[mask.node], is_heavy).unwrap_or(&graph[mask.node].origin).to_owned()
    };
    let mut verdict = Padding::Unmasked;
    for (node, sizes) in candidates(graph, first, is_heavy) {
        // An exporter may give attention the lengths, and the pooling the mask that they come from.
        let others = graph
            .inputs()
            .iter()
            .map(|(_, id)| *id)
            .filter(|&id| id != node && graph.shape(id) == sizes);
        let batches = [true, false].into_iter().flat_map(|marks_real| {
            let seconds = [None].into_iter().chain(others.clone().map(Some));
            seconds.map(move |second| {
                let second = second.map(|node| Mask { node, marks_real: true });
                Vec::from_iter(second.into_iter().chain([Mask { node, marks_real }]))
            })
        });
        for masks in batches {
            let batch =
                Batch { graph, masks, sizes: sizes.clone(), is_heavy, is_asked: asked.is_some() };
            // Bounding the values reads every weight, so the structure is tried first with modest ones.
            let hopeful = Proofs::hopeful(&batch);
            if hopeful
                .drops_keys(first, true)
                .or_else(|| hopeful.drops_keys(first, false))
                .is_none()
            {
                break;
            }
            let proved = Plan::new(&hopeful).and_then(|_| {
                let proofs = Proofs::new(&batch);
                Plan::new(&proofs).map(|plan| (proofs, plan))
            });
            match proved {
                Ok((proofs, plan)) => {
                    let is_input = matches!(graph[batch.masks[0].node].op, Op::Input(_))
                        && batch.masks[0].marks_real;
                    let joins = is_input && joins::items_are_independent(&proofs, &plan);
                    return Ok((
                        Some(build::build(&batch, &plan)?),
                        Padding::Packed { mask: name(&batch.masks[0]), joins },
                    ));
                }
                Err(obstacle) if verdict == Padding::Unmasked => {
                    verdict = Padding::Computed(obstacle.explain(graph, &name(&batch.masks[0])))
                }
                Err(_) => {}
            }
        }
    }
    if verdict == Padding::Unmasked
        && let Some(mask) = input_behind(graph, &graph[first].args[3..], is_heavy)
    {
        verdict = Padding::Computed(Obstacle::Attention(first).explain(graph, mask));
    }
    Ok((None, verdict))
}
