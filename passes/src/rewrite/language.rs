//! The graph's operators as e-nodes.
//!
//! Shapes, axis orders and numbers are leaves, so that patterns can bind them. Shapes are interned:
//! dim arithmetic and guards stay out of the e-graph.

use std::hash::Hash;

use anyshape_core::dim::Env;
use anyshape_core::scalar::Binary;
use anyshape_core::{DType, Dim, Scalar, Shape, TensorType};
use anyshape_graph::{Elementwise, Graph, NodeId, Op};
use egg::{Analysis, DidMerge, FromOp, Id, Language};
use rustc_hash::FxHashMap;

pub type EGraph = egg::EGraph<ENode, Tables>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Head {
    Shape(usize),
    Order(usize),
    Number(Scalar),
    /// An operator that no rule looks into.
    Opaque(usize),
    Map(Elementwise),
    Fill,
    Reshape,
    Transpose,
    Broadcast,
    /// A reduction of the last axis alone.
    Last(Binary),
    MeanLast,
    MatMul,
    Softmax,
    Norm {
        center: bool,
    },
    /// `softmax(scores) v`. If `v` is f16 or bf16, the softmax may be rounded to that type.
    Attend {
        nan_to_zero: bool,
    },
    /// Names a part of a pattern, so that its spellings are listed once. It is never extracted.
    Part(&'static str),
}

/// Every part has the type of its first argument.
const PARTS: &[&str] = &["scaled", "centered", "erf_step", "safe_softmax"];

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ENode {
    pub head: Head,
    pub args: Vec<Id>,
}

impl Language for ENode {
    type Discriminant = Head;

    fn discriminant(&self) -> Head {
        self.head
    }

    fn matches(&self, other: &Self) -> bool {
        self.head == other.head && self.args.len() == other.args.len()
    }

    fn children(&self) -> &[Id] {
        &self.args
    }

    fn children_mut(&mut self) -> &mut [Id] {
        &mut self.args
    }
}

impl FromOp for ENode {
    type Error = String;

    fn from_op(name: &str, args: Vec<Id>) -> Result<Self, String> {
        let head = match name {
            "fill" => Head::Fill,
            "reshape" => Head::Reshape,
            "transpose" => Head::Transpose,
            "broadcast" => Head::Broadcast,
            "sum_last" => Head::Last(Binary::Add),
            "max_last" => Head::Last(Binary::Max),
            "mean_last" => Head::MeanLast,
            _ if let Some(to) = name.strip_prefix("to_").and_then(DType::from_name) => {
                Head::Map(Elementwise::Cast(to))
            }
            "matmul" => Head::MatMul,
            "softmax" => Head::Softmax,
            "rms_norm" => Head::Norm { center: false },
            "layer_norm" => Head::Norm { center: true },
            "attend" => Head::Attend { nan_to_zero: false },
            "safe_attend" => Head::Attend { nan_to_zero: true },
            _ => (Elementwise::from_name(name).map(Head::Map))
                .or(PARTS.iter().find(|part| **part == name).map(|part| Head::Part(part)))
                .ok_or(format!("no operator is called `{name}`"))?,
        };
        Ok(Self { head, args })
    }
}

/// An interner: gives equal values the same number.
pub struct Interned<T> {
    items: Vec<T>,
    numbers: FxHashMap<T, usize>,
}

impl<T> Default for Interned<T> {
    fn default() -> Self {
        Self { items: Vec::new(), numbers: FxHashMap::default() }
    }
}

impl<T: Clone + Eq + Hash> Interned<T> {
    fn number(&mut self, item: T) -> usize {
        *self.numbers.entry(item).or_insert_with_key(|item| {
            self.items.push(item.clone());
            self.items.len() - 1
        })
    }
}

/// What the leaves refer to.
#[derive(Default)]
pub struct Tables {
    shapes: Interned<Shape>,
    orders: Interned<Vec<usize>>,
    opaque: Interned<(Op, TensorType)>,
    /// A typical value of each symbol, for costs.
    typical: Vec<i64>,
}

/// The value that costs assume for a size that is only known in a call.
const TYPICAL_SIZE: i64 = 128;

impl Tables {
    /// Empty tables for the nodes of `graph`.
    pub fn new(graph: &Graph) -> Self {
        let mut typical = vec![TYPICAL_SIZE; graph.facts().symbols().len()];
        for id in graph.ids() {
            if let Op::Define(sym, size) = &graph[id].op {
                typical[sym.get()] = size.eval(Env::new(&typical)).unwrap_or(TYPICAL_SIZE);
            }
        }
        Self { typical, ..Self::default() }
    }

    /// The number of elements of `shape` at typical sizes. It is at least 1.
    pub fn elements(&self, shape: &[Dim]) -> u64 {
        let value = |size: &Dim| size.eval(Env::new(&self.typical)).unwrap_or(1).max(1) as u64;
        shape.iter().map(value).fold(1, u64::saturating_mul).min(1 << 36)
    }
}

/// The type of an e-class that is a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Type {
    pub dtype: DType,
    shape: usize,
    /// Whether the value is the same in every call, so that it is computed at load.
    pub is_constant: bool,
}

impl Analysis<ENode> for Tables {
    type Data = Option<Type>;

    fn make(egraph: &mut EGraph, node: &ENode, _: Id) -> Option<Type> {
        let arg = |position: usize| egraph[node.args[position]].data.expect("a tensor");
        let of = |position: usize| shape(egraph, node.args[position]).to_vec();
        let with_last = |size: Dim| [&of(0)[..of(0).len() - 1], &[size]].concat();
        let is_constant = match node.head {
            Head::Opaque(number) if node.args.is_empty() => {
                matches!(egraph.analysis.opaque.items[number].0, Op::Constant(_))
            }
            _ => node.args.iter().all(|&arg| egraph[arg].data.is_none_or(|it| it.is_constant)),
        };
        let (dtype, shape) = match node.head {
            Head::Shape(_) | Head::Order(_) | Head::Number(_) => return None,
            Head::Softmax | Head::Norm { .. } | Head::Part(_) => return Some(arg(0)),
            Head::Map(function) => {
                let dtypes: Vec<DType> = (0..node.args.len()).map(|n| arg(n).dtype).collect();
                return Some(Type { dtype: function.result(&dtypes)?, is_constant, ..arg(0) });
            }
            Head::Opaque(number) => {
                let TensorType { dtype, shape } = egraph.analysis.opaque.items[number].1.clone();
                (dtype, shape)
            }
            Head::Fill => (number(egraph, node.args[0]).dtype(), of(1)),
            Head::Reshape | Head::Broadcast => (arg(0).dtype, of(1)),
            Head::Transpose => {
                let (from, order) = (of(0), order(egraph, node.args[1]));
                (arg(0).dtype, anyshape_graph::permuted(&from, order))
            }
            Head::Last(_) | Head::MeanLast => (arg(0).dtype, with_last(Dim::ONE)),
            Head::MatMul | Head::Attend { .. } => (arg(0).dtype, with_last(of(1).pop()?)),
        };
        let is_constant = is_constant && shape.iter().all(|size| size.as_const().is_some());
        Some(Type { dtype, shape: egraph.analysis.shapes.number(shape), is_constant })
    }

    fn merge(&mut self, kept: &mut Option<Type>, other: Option<Type>) -> DidMerge {
        DidMerge(false, *kept != other)
    }
}

/// The shape of a tensor, or that which a leaf holds.
pub fn shape(egraph: &EGraph, class: Id) -> &[Dim] {
    let number = match (egraph[class].data, egraph[class].nodes[0].head) {
        (Some(Type { shape, .. }), _) | (_, Head::Shape(shape)) => shape,
        (_, head) => unreachable!("{head:?} has no shape"),
    };
    &egraph.analysis.shapes.items[number]
}

pub fn order(egraph: &EGraph, leaf: Id) -> &[usize] {
    let Head::Order(number) = egraph[leaf].nodes[0].head else { unreachable!("not an order") };
    &egraph.analysis.orders.items[number]
}

pub fn number(egraph: &EGraph, leaf: Id) -> Scalar {
    let Head::Number(value) = egraph[leaf].nodes[0].head else { unreachable!("not a number") };
    value
}

/// What a leaf holds.
pub enum Leaf {
    Shape(Shape),
    Order(Vec<usize>),
    Number(Scalar),
}

pub fn add_leaf(egraph: &mut EGraph, leaf: Leaf) -> Id {
    let head = match leaf {
        Leaf::Shape(shape) => Head::Shape(egraph.analysis.shapes.number(shape)),
        Leaf::Order(order) => Head::Order(egraph.analysis.orders.number(order)),
        Leaf::Number(value) => Head::Number(value),
    };
    egraph.add(ENode { head, args: Vec::new() })
}

/// Adds a node of `graph`, whose arguments are already in the classes `args`.
pub fn add_node(egraph: &mut EGraph, graph: &Graph, id: NodeId, mut args: Vec<Id>) -> Id {
    let ty = graph.ty(id);
    let is_last = |axes: &[usize]| matches!(axes, [axis] if axis + 1 == ty.shape.len());
    let shape = || Leaf::Shape(ty.shape.clone());
    let (head, leaves) = match &graph[id].op {
        Op::Map(function) => (Head::Map(*function), vec![]),
        Op::Fill(value, _) => (Head::Fill, vec![Leaf::Number(*value), shape()]),
        Op::Reshape(_) => (Head::Reshape, vec![shape()]),
        Op::Broadcast(_) => (Head::Broadcast, vec![shape()]),
        Op::Transpose(order) => (Head::Transpose, vec![Leaf::Order(order.clone())]),
        Op::Reduce(op, axes) if is_last(axes) => (Head::Last(*op), vec![]),
        Op::Mean(axes) if is_last(axes) => (Head::MeanLast, vec![]),
        Op::MatMul if graph.dtype(graph[id].args[0]) == ty.dtype => (Head::MatMul, vec![]),
        Op::Softmax => (Head::Softmax, vec![]),
        &Op::Norm { center, epsilon } => (Head::Norm { center }, vec![Leaf::Number(epsilon)]),
        op => (Head::Opaque(egraph.analysis.opaque.number((op.clone(), ty.clone()))), vec![]),
    };
    args.extend(leaves.into_iter().map(|leaf| add_leaf(egraph, leaf)));
    egraph.add(ENode { head, args })
}

/// The operator of an e-node that [`add_node`] could have made.
pub fn to_op(egraph: &EGraph, node: &ENode) -> Op {
    let last = || vec![shape(egraph, node.args[0]).len() - 1];
    let target = || shape(egraph, node.args[1]).to_vec();
    match node.head {
        Head::Opaque(number) => egraph.analysis.opaque.items[number].0.clone(),
        Head::Map(function) => Op::Map(function),
        Head::Fill => Op::Fill(number(egraph, node.args[0]), target()),
        Head::Reshape => Op::Reshape(target()),
        Head::Broadcast => Op::Broadcast(target()),
        Head::Transpose => Op::Transpose(order(egraph, node.args[1]).to_vec()),
        Head::Last(op) => Op::Reduce(op, last()),
        Head::MeanLast => Op::Mean(last()),
        Head::MatMul => Op::MatMul,
        Head::Softmax => Op::Softmax,
        Head::Norm { center } => Op::Norm { center, epsilon: number(egraph, node.args[1]) },
        Head::Shape(_) | Head::Order(_) | Head::Number(_) | Head::Attend { .. } | Head::Part(_) => {
            unreachable!("{:?} is not an operator of the graph", node.head)
        }
    }
}
