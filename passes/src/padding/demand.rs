//! Finds the nodes that are read only at real tokens, from the outputs backwards.
//!
//! Such a demand starts where a mask gives padding a constant value, where a few positions are picked, or
//! at the keys of an attention. It passes through every operator that works on each token alone.

use anyshape_core::Scalar;
use anyshape_core::scalar::Binary;
use anyshape_graph::{Graph, Layout, NodeId, Op, Packing};

use super::Batch;
use super::is_layer;
use super::proofs::{Drops, Proofs};
use super::rows::{Arguments, Picks};

/// How one node is computed.
#[derive(Clone, Default)]
pub struct Form {
    /// The layout of its tokens, if only the real ones are computed.
    pub packed: Option<Layout>,
    /// Its value at padded positions, for the users that read those.
    pub fill: Option<Scalar>,
    /// The layout in which it takes each argument packed. It takes the others whole.
    pub args: Arguments,
    /// Whether it takes those arguments spread out again, with any value at padded positions.
    pub spreads: bool,
    /// For a node that picks a few positions: from which argument, and which.
    pub picks: Option<(usize, Picks)>,
    /// For an attention with packed keys: when that is right.
    pub drops: Option<Drops>,
}

/// The form of each node that is needed.
pub struct Plan(pub Vec<Option<Form>>);

/// Why a model is not packed.
pub enum Obstacle {
    Output(usize),
    /// This node reads padded positions.
    Reader(NodeId),
    Attention(NodeId),
    /// This node takes a statistic of a whole tensor.
    Statistic(NodeId),
    /// The model has control flow, state or sizes that come from data.
    Dynamic(NodeId),
}

impl Obstacle {
    pub fn explain(&self, graph: &Graph, mask: &str) -> String {
        let node = |id: &NodeId| format!("node `{}` ({})", graph[*id].origin, graph[*id].op.name());
        match self {
            Self::Output(position) => format!(
                "output `{}` has values at padded positions; --skip-padding {mask} makes those zero",
                graph.outputs()[*position].0
            ),
            Self::Reader(id) => format!("{} may read padded positions", node(id)),
            Self::Attention(id) => {
                format!("padded keys cannot be proved to have no effect on {}", node(id))
            }
            Self::Statistic(id) => format!(
                "{} takes an extreme of a tensor with its padding; --skip-padding {mask} leaves that out",
                node(id)
            ),
            Self::Dynamic(id) => {
                format!("{} is state, control flow, or gives a size from data", node(id))
            }
        }
    }
}

#[derive(Clone, PartialEq)]
enum Demand {
    Real(Layout),
    /// Where each of these layouts has a real token, as with a term of the scores, which has an element for
    /// each pair of tokens. Such a node is computed whole, from packed factors.
    Pairs(Vec<Layout>),
    All,
}

impl Plan {
    /// Plans the packing, if it leaves most layers with only real tokens.
    pub fn new(proofs: &Proofs<'_>) -> Result<Self, Obstacle> {
        let (batch, graph) = (proofs.batch, proofs.batch.graph);
        if let Some(id) = graph
            .ids()
            .find(|&id| matches!(graph[id].op, Op::Bind(_) | Op::Control(_) | Op::Update { .. }))
        {
            return Err(Obstacle::Dynamic(id));
        }
        let (mut demands, mut forms) = (vec![None; graph.len()], vec![None; graph.len()]);
        let has_tokens = |id: NodeId| batch.is_heavy[id.get()] && batch.layout_of(id).is_some();
        let mut obstacle = graph
            .outputs()
            .iter()
            .position(|&(_, id)| has_tokens(id) && !is_filled(proofs, id))
            .map(Obstacle::Output);
        let masks = batch.masks.iter().map(|mask| mask.node);
        graph
            .roots()
            .into_iter()
            .chain(masks)
            .for_each(|root| demands[root.get()] = Some(Demand::All));
        let (mut layers, mut packed) = (0, 0);
        for id in graph.ids().rev() {
            let Some(demand) = demands[id.get()].take() else { continue };
            let mut form = form(proofs, id, &demand);
            form.args.resize(graph[id].args.len(), None);
            let pairs = pairs_read(batch, id, &demand, &form);
            for (position, &arg) in graph[id].args.iter().enumerate() {
                let read = Vec::from_iter(pairs.iter().filter_map(|it| it.get(position).cloned()?));
                let own = match (&form.args[position], &read[..]) {
                    (Some(layout), _) => Demand::Real(layout.clone()),
                    (_, [layout]) if graph[id].op == Op::MatMul && batch.is_heavy[arg.get()] => {
                        (form.args[position], form.spreads) = (Some(layout.clone()), true);
                        Demand::Real(layout.clone())
                    }
                    (_, [_, ..]) if batch.is_heavy[arg.get()] => Demand::Pairs(read),
                    _ => Demand::All,
                };
                if own == Demand::All
                    && obstacle.is_none()
                    && has_tokens(arg)
                    && !is_filled(proofs, arg)
                    || matches!(graph[id].op, Op::Attention { .. })
                        && form.drops.is_none()
                        && obstacle.is_none()
                {
                    obstacle = Some(match &graph[id].op {
                        Op::Attention { .. } => Obstacle::Attention(id),
                        _ if is_statistic(graph, id) => Obstacle::Statistic(id),
                        _ => Obstacle::Reader(id),
                    });
                }
                let known = &mut demands[arg.get()];
                *known = Some(if known.as_ref().is_none_or(|known| *known == own) {
                    own
                } else {
                    Demand::All
                });
            }
            if is_layer(&graph[id].op)
                && !form.spreads
                && graph[id].args.iter().any(|&arg| batch.layout_of(arg).is_some())
            {
                layers += 1;
                packed += usize::from(form.packed.is_some());
            }
            forms[id.get()] = Some(form);
        }
        match obstacle {
            Some(obstacle) if 2 * packed <= layers => Err(obstacle),
            _ => Ok(Self(forms)),
        }
    }

    /// The form of a node that is needed.
    pub fn of(&self, id: NodeId) -> &Form {
        self.0[id.get()].as_ref().expect("a needed node has needed arguments")
    }
}

/// For each layout in which only real tokens of `id` or of its scores count, that of each argument.
fn pairs_read(batch: &Batch<'_>, id: NodeId, demand: &Demand, form: &Form) -> Vec<Arguments> {
    let layouts = match (&batch.graph[id].op, demand) {
        (Op::Attention { .. }, _) => Vec::from_iter(form.args[..2].iter().flatten()),
        (_, Demand::Pairs(layouts)) => Vec::from_iter(layouts),
        _ => Vec::new(),
    };
    let mut all = Vec::from_iter(layouts.into_iter().map(|layout| batch.reads(id, layout)));
    if let Op::Attention { .. } = batch.graph[id].op {
        // The score's first arguments are not the node's.
        all.iter_mut().for_each(|args| args[..3].fill(None));
    }
    all
}

/// Whether `id` is the least or the greatest element of a whole tensor, as dynamic quantisation takes.
pub fn is_statistic(graph: &Graph, id: NodeId) -> bool {
    matches!(graph[id].op, Op::Reduce(Binary::Min | Binary::Max, _)) && graph.ty(id).count() == 1
}

/// Whether `id`, or what it is a view of, has a constant value at padded positions.
fn is_filled(proofs: &Proofs<'_>, id: NodeId) -> bool {
    proofs.batch.layout_of(id).is_some_and(|layout| proofs.at_padding(id, &layout).is_some())
}

fn form(proofs: &Proofs<'_>, id: NodeId, demand: &Demand) -> Form {
    let (batch, graph) = (proofs.batch, proofs.batch.graph);
    let (node, rank) = (&graph[id], graph.rank(id));
    if let Op::Attention { .. } = node.op {
        let packing = Packing { scores: graph.scores_shape(id), has_queries: true };
        let [queries, keys] = [2, 1].map(|back| packing.layout(&batch.sizes[0], rank - back));
        let packed = queries.clone().filter(|own| *demand == Demand::Real(own.clone()));
        let Some(drops) = proofs.drops_keys(id, packed.is_some()) else { return Form::default() };
        return Form {
            args: vec![packed.clone(), keys, queries],
            packed,
            drops: Some(drops),
            ..Form::default()
        };
    }
    let (layout, fill) = match demand {
        Demand::Real(layout) => (Some(layout.clone()), None),
        Demand::All if batch.is_heavy[id.get()] && matches!(node.op, Op::Map(_)) => {
            let filled = batch
                .layout_of(id)
                .and_then(|layout| Some((proofs.at_padding(id, &layout)?, layout)));
            filled.map(|(fill, layout)| (layout, fill)).unzip()
        }
        Demand::All => (None, None),
        Demand::Pairs(_) => return Form::default(),
    };
    if let Some(args) = layout.as_ref().and_then(|layout| batch.row_wise(id, layout)) {
        return Form { packed: layout, fill, args, ..Form::default() };
    }
    let is_statistic = batch.is_asked && is_statistic(graph, id);
    let sparse = node
        .args
        .iter()
        .enumerate()
        .filter(|(_, arg)| is_statistic || batch.is_heavy[arg.get()])
        .find_map(|(position, &arg)| {
            let layout = batch.layout_of(arg)?;
            let picks = if is_statistic {
                None
            } else {
                Some((position, batch.picks(id, position, &layout)?))
            };
            Some(Form {
                args: [vec![None; position], vec![Some(layout)]].concat(),
                spreads: picks.is_some(),
                picks,
                ..Form::default()
            })
        });
    sparse.unwrap_or_default()
}
