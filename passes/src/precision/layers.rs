//! Finds the nodes whose precision can be lowered, and names them.

use anyshape_core::dim::Env;
use anyshape_core::{DType, Dim, Tensor};
use anyshape_graph::{Graph, NodeId, Op};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::constants::constant_nodes;
use crate::int8::MAX_DEPTH;

/// The shortest inner axis of a layer. Shorter sums gain nothing, and tend to be of positions or
/// coordinates, which need full precision.
const MIN_DEPTH: i64 = 8;

/// The value of every symbol where the work of layers is compared.
const TYPICAL_SIZE: i64 = 128;

/// The fewest elements and the shortest rows of an embedding table that is worth quantising.
const MIN_TABLE: [usize; 2] = [1 << 16, 32];

/// The fewest columns of a matmul that is taken to score a vocabulary. Hidden layers are narrower.
const MIN_VOCABULARY: i64 = 30_000;

/// What a layer does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A matmul with one constant matrix, or a convolution with constant filters and one group.
    Weighted,
    /// An attention.
    Attention,
    /// Any other matmul or convolution that is not depthwise.
    Product,
    /// Picks rows of a large constant matrix, as an embedding does.
    Table,
}

/// A node whose precision can be lowered.
#[derive(Clone, Debug)]
pub struct Layer {
    /// The name of the source node. From the second layer with one name on, `#2` and so on is
    /// appended.
    pub name: String,
    /// The kind of layer.
    pub kind: Kind,
    /// For a weighted layer outside If and Loop: its input, and the axis of that input's channels.
    pub input: Option<(NodeId, usize)>,
    /// For a weighted layer, the largest constant that its weights are made of.
    pub weights: Option<Tensor>,
    /// For a weighted layer, the number of its input's channels.
    pub channels: usize,
    /// Whether it is a matmul that scores each word of a vocabulary, as a language model's last one does.
    pub is_head: bool,
    /// Its arithmetic operations, with each symbol at [`TYPICAL_SIZE`].
    pub work: f64,
}

/// The layers of a prepared graph, in order, with those of its bodies.
pub fn layers(graph: &Graph) -> Vec<Layer> {
    let (mut all, mut counts) = (Vec::new(), FxHashMap::<String, usize>::default());
    collect(graph, true, &mut all);
    for layer in &mut all {
        let count = counts.entry(layer.name.clone()).or_default();
        *count += 1;
        if *count > 1 {
            layer.name = format!("{}#{count}", layer.name);
        }
    }
    all
}

fn collect(graph: &Graph, is_outermost: bool, all: &mut Vec<Layer>) {
    let (constant, uses) = (constant_nodes(graph), graph.use_counts());
    let sizes = vec![TYPICAL_SIZE; graph.facts().symbols().len()];
    for id in graph.ids().filter(|id| uses[id.get()] > 0) {
        let node = &graph[id];
        if let Op::Control(control) = &node.op {
            control.bodies.iter().for_each(|body| collect(body, false, all));
        }
        let Some(kind) = kind(graph, &constant, id) else { continue };
        let name = if node.origin.is_empty() { node.op.name() } else { &node.origin }.to_owned();
        let (x, is_weighted) = (node.args[0], kind == Kind::Weighted);
        let axis = if node.op == Op::MatMul { graph.rank(x) - 1 } else { 1 };
        all.push(Layer {
            name,
            kind,
            input: (is_weighted && is_outermost).then_some((x, axis)),
            weights: is_weighted.then(|| largest_constant(graph, node.args[1])).flatten(),
            work: graph.flops(id).eval(Env::new(&sizes)).unwrap_or(i64::MAX) as f64,
            is_head: node.op == Op::MatMul
                && graph.shape(id).last().and_then(Dim::as_const) >= Some(MIN_VOCABULARY),
            channels: graph.shape(x)[axis].as_const().unwrap_or(0) as usize,
        });
    }
}

pub(super) fn kind(graph: &Graph, constant: &[bool], id: NodeId) -> Option<Kind> {
    let &[x, w, ..] = &graph[id].args[..] else { return None };
    if constant[id.get()] || graph.dtype(id).widened() != DType::F32 {
        return None;
    }
    let (depth, is_dense) = match &graph[id].op {
        Op::MatMul => (graph.shape(x).pop()?, graph.rank(w) == 2),
        Op::Conv(conv) if conv.groups == 1 || graph.shape(w)[1] != 1 => {
            (graph.shape(w)[1..].iter().product::<Dim>(), conv.groups == 1)
        }
        Op::Attention { .. } => return Some(Kind::Attention),
        Op::Gather(0) if constant[x.get()] => {
            let &[rows, cols] = &graph.ty(x).fixed_shape()?[..] else { return None };
            let is_large = rows.saturating_mul(cols) >= MIN_TABLE[0] && cols >= MIN_TABLE[1];
            return (is_large && largest_constant(graph, x)?.dtype().is_float())
                .then_some(Kind::Table);
        }
        _ => return None,
    };
    match depth.as_const() {
        Some(..MIN_DEPTH) => None,
        Some(..=MAX_DEPTH) if is_dense && constant[w.get()] => Some(Kind::Weighted),
        _ => Some(Kind::Product),
    }
}

fn largest_constant(graph: &Graph, node: NodeId) -> Option<Tensor> {
    let (mut pending, mut seen, mut found) = (vec![node], FxHashSet::default(), Vec::new());
    while let Some(id) = pending.pop() {
        if let Op::Constant(tensor) = &graph[id].op {
            found.push(tensor);
        }
        pending.extend(graph[id].args.iter().filter(|&&arg| seen.insert(arg)));
    }
    found.into_iter().max_by_key(|tensor| tensor.len()).cloned()
}
