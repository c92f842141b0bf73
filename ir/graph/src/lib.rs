//! The graph IR: tensor operators over symbolic shapes, in an arena.
//!
//! Every node comes after its arguments, and after the node that binds any symbol that it mentions.
//! [`Graph::add`] infers a node's type, and proves, guards or refuses the operator's preconditions
//! on sizes. So a graph that could be built is valid for all sizes that pass its guards.

mod accumulators;
mod append;
mod build;
mod compose;
mod control;
mod conv;
mod define;
mod expr;
mod flops;
mod fold;
mod fused;
mod halves;
mod infer;
mod interpret;
mod named_sizes;
mod op;
mod overflow;
mod physical;
mod quantized;
mod ranks;
mod symbolic;
mod symbols;
mod template;
mod text;
mod tokens;
mod verify;
mod view;

use std::sync::Arc;

use anyshape_core::{Guard, Port, Shape, TensorType};
use anyshape_program::Kind;
use rustc_hash::FxHashMap;

pub use append::Appended;
pub use compose::{Stream, Term, replaced, t};
pub use control::{Body, Carried, Control};
pub use conv::{Conv, Windows, channels_first, channels_last};
pub use expr::{Expr, Scope};
pub use fused::{Fused, Group, Stage, Store};
pub use view::{Strides, permuted, reindex};

pub use op::{Elementwise, Op};
pub use physical::{Filtering, Physical, Saturation, Winograd, int16};
pub use quantized::Blockwise;
pub use template::{Prologue, Template};
pub use text::{Defined, ParseError, Print, check_signature};
pub use tokens::{Layout, Packing, Place, Tokens};

use anyshape_core::dim::Names;
use anyshape_core::{Cond, DType, Dim, Facts, Sym, id, limits};

/// The most characters of a type in an error, so that its cause stays in sight.
const MAX_SHOWN: usize = 200;

id!(
    /// A node of a graph, which is also the tensor that it computes.
    NodeId
);

/// An operator applied to earlier nodes.
#[derive(Clone, Debug)]
pub struct Node {
    /// The operator.
    pub op: Op,
    /// The operands.
    pub args: Vec<NodeId>,
    /// The result's type.
    pub ty: TensorType,
    /// The name of the source node that it came from, for errors. May be empty.
    pub origin: Arc<str>,
}

/// Why a node cannot be added to a graph.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}{message}", if origin.is_empty() { String::new() } else { format!("node `{origin}`: ") })]
pub struct Error {
    /// The source node, if it has a name.
    pub origin: Arc<str>,
    /// What is wrong with the node.
    pub message: String,
}

/// The result of building part of a graph.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A tensor program.
#[derive(Clone, Default)]
pub struct Graph {
    nodes: Vec<Node>,
    inputs: Vec<(Port, NodeId)>,
    outputs: Vec<(String, NodeId)>,
    /// See [`Graph::dropped_axes`].
    dropped_axes: Vec<(usize, Dim)>,
    facts: Facts,
    guards: Vec<Guard>,
    /// In a body, how many symbols belong to the graphs around it.
    inherited: usize,
    /// Hash-consing: maps an operator and its arguments to the node that already computes them.
    known: FxHashMap<(Op, Vec<NodeId>), NodeId>,
    origin: Arc<str>,
    definitions: named_sizes::Definitions,
    /// See [`Graph::naming_large_sizes`].
    names_large_sizes: bool,
    /// How many guards there were before the first node, if that is known. While there are no more, each
    /// node is as simple as the guards make it.
    guards_at_start: Option<usize>,
}

impl std::ops::Index<NodeId> for Graph {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id.get()]
    }
}

impl Graph {
    /// An empty graph.
    pub fn new() -> Self {
        Self::default()
    }

    /// The number of nodes.
    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    /// Whether there are no nodes.
    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }

    /// Every node, in order.
    pub fn ids(&self) -> impl DoubleEndedIterator<Item = NodeId> + use<> {
        (0..self.nodes.len()).map(NodeId::new)
    }

    /// The inputs, in order.
    pub fn inputs(&self) -> &[(Port, NodeId)] {
        &self.inputs
    }

    /// The outputs, in order.
    pub fn outputs(&self) -> &[(String, NodeId)] {
        &self.outputs
    }

    /// The symbols, with all that the guards establish.
    pub fn facts(&self) -> &Facts {
        &self.facts
    }

    /// Prints dims with this graph's symbol names.
    pub fn names(&self) -> Names<'_> {
        Names(self.facts.symbols())
    }

    /// The run-time guards, in the order that they are checked. Each assumes the earlier ones.
    pub fn guards(&self) -> &[Guard] {
        &self.guards
    }

    /// In a body, how many symbols belong to the graphs around it.
    pub fn inherited(&self) -> usize {
        self.inherited
    }

    /// A node's element type.
    pub fn dtype(&self, id: NodeId) -> DType {
        self[id].ty.dtype
    }

    /// A node's number of axes.
    pub fn rank(&self, id: NodeId) -> usize {
        self[id].ty.shape.len()
    }

    /// A node's shape, simplified by the guards so far.
    pub fn shape(&self, id: NodeId) -> Shape {
        let shape = &self[id].ty.shape;
        if self.is_settled() { shape.clone() } else { self.facts.simplify_all(shape) }
    }

    /// Whether every node was added under all the guards.
    fn is_settled(&self) -> bool {
        self.guards_at_start == Some(self.guards.len())
    }

    /// A node's type, simplified by the guards so far.
    pub fn ty(&self, id: NodeId) -> TensorType {
        TensorType::new(self.dtype(id), self.shape(id))
    }

    /// The name of the source node that new nodes, guards and errors are attributed to.
    pub fn origin(&self) -> &Arc<str> {
        &self.origin
    }

    /// Changes [`Graph::origin`].
    pub fn set_origin(&mut self, origin: impl Into<Arc<str>>) {
        self.origin = origin.into();
    }

    /// An error about the current origin.
    pub fn error(&self, message: impl Into<String>) -> Error {
        Error { origin: self.origin.clone(), message: message.into() }
    }

    /// A new size. The next input or result must bind it, by having it as the size of an axis. A pass may
    /// add one anywhere in the graph that it builds.
    pub fn symbol(&mut self, name: &str) -> Sym {
        self.facts.symbol(name, Some(0))
    }

    /// Adds an input. All of them come before any node that binds a symbol.
    pub fn input(&mut self, name: &str, ty: TensorType) -> NodeId {
        let simplified = TensorType::new(ty.dtype, self.facts.simplify_all(&ty.shape));
        let id = self.push(Op::Input(self.inputs.len()), Vec::new(), simplified);
        ty.shape.iter().for_each(|size| self.facts.advance_binds(self.facts.binds_needed(size)));
        self.inputs.push((Port { name: name.to_owned(), ty }, id));
        id
    }

    /// Makes a node an output.
    pub fn output(&mut self, name: &str, id: NodeId) {
        self.outputs.push((name.to_owned(), id));
    }

    /// Makes `nodes` the outputs, under the names that those have now.
    pub fn redirect_outputs(&mut self, nodes: &[NodeId]) {
        self.outputs.iter_mut().zip(nodes).for_each(|((_, id), node)| *id = *node);
    }

    /// A copy whose outputs are these nodes.
    pub fn with_outputs(&self, outputs: impl IntoIterator<Item = NodeId>) -> Graph {
        let outputs = outputs.into_iter().map(|id| (format!("%{}", id.get()), id)).collect();
        Graph { outputs, dropped_axes: Vec::new(), ..self.clone() }
    }

    /// Proves `cond`, or else guards it. It is an error if it can never hold.
    pub fn require(&mut self, cond: Cond) -> Result<()> {
        if let Cond::All(parts) = cond {
            return parts.into_iter().try_for_each(|part| self.require(part));
        }
        match self.facts.simplify_cond(&cond) {
            simplified @ Cond::All(_) => self.require(simplified),
            Cond::Any(none) if none.is_empty() => {
                Err(self.error(format!("needs {}, which never holds", self.names().show(&cond))))
            }
            cond if self.follows_from_definitions(&cond) => Ok(()),
            cond => {
                self.assume(&cond)?;
                self.guards.push(Guard { cond, origin: self.origin.clone() });
                Ok(())
            }
        }
    }

    /// Takes `cond` as true, which the caller guards or knows to hold. A guard on a data-dependent
    /// size is checked in mid-run, but every node is simplified with it. So what `cond` implies for
    /// earlier symbols becomes a guard too, which is checked before those nodes run.
    fn assume(&mut self, cond: &Cond) -> Result<()> {
        // Nothing is derived from a disjunction, so it needs no copy of the facts.
        if matches!(self.facts.simplify_cond(cond), Cond::Any(parts) if !parts.is_empty()) {
            self.facts.assume(cond);
            return Ok(());
        }
        let (before, due) = (self.facts.clone(), self.due(cond));
        self.facts.assume(cond);
        if self.facts.is_contradictory() {
            self.facts = before;
            let cond = self.names().show(cond);
            return Err(
                self.error(format!("needs {cond}, which never holds with what earlier nodes need"))
            );
        }
        let at_start = self.bound_at_start();
        let mut conds = self.facts.learned_since(&before);
        conds.retain(|implied| self.due(implied).max(at_start) < due);
        self.guards
            .extend(conds.into_iter().map(|cond| Guard { cond, origin: self.origin.clone() }));
        Ok(())
    }

    /// Adds `op` with its arguments exactly as it takes them, or finds a simpler equal node.
    pub fn add(&mut self, op: Op, args: &[NodeId]) -> Result<NodeId> {
        let (op, ty) = self.check(op, args)?;
        let op = self.with_checked_loads(op, args, &ty);
        let ty = match &op {
            Op::Input(_) => ty,
            Op::Define(sym, size) => self.assume_definition(*sym, size).map(|()| ty)?,
            _ => self.with_named_sizes(ty)?,
        };
        Ok(self.fold(&op, args, &ty)?.unwrap_or_else(|| self.push(op, args.to_vec(), ty)))
    }

    /// Proves or guards the preconditions of `op` on `args`. Returns `op` with its dims simplified,
    /// and its result type.
    fn check(&mut self, op: Op, args: &[NodeId]) -> Result<(Op, TensorType)> {
        if self.len() >= limits::NODES {
            return Err(self.error(format!("the graph has more than {} nodes", limits::NODES)));
        }
        self.require_divisors(&op)?;
        let op = op.map_dims(&mut |dim| self.facts.simplify(dim));
        let types: Vec<TensorType> = args.iter().map(|&arg| self.ty(arg)).collect();
        let refuse = |graph: &Self, problem: String| {
            let shown = |ty| match graph.names().show(ty).to_string() {
                text if text.chars().nth(MAX_SHOWN).is_some() => format!("{text:.MAX_SHOWN$}..."),
                text => text,
            };
            let types: Vec<String> = types.iter().map(shown).collect();
            graph.error(format!("{} of ({}) {problem}", op.name(), types.join(", ")))
        };
        let (ty, needs) = self.infer(&op, args, &types).map_err(|problem| refuse(self, problem))?;
        for need in needs {
            if self.require(need.cond).is_err() {
                return Err(refuse(self, format!("needs {}", need.why)));
            }
        }
        Ok((op, TensorType::new(ty.dtype, self.facts.simplify_all(&ty.shape))))
    }

    /// Guards each divisor among the dims of `op`, before a proof relies on it. An expression checks
    /// its own, since it may have arms that do not run.
    fn require_divisors(&mut self, op: &Op) -> Result<()> {
        let mut undefined = Vec::new();
        match op {
            Op::Compute(_, shape) => undefined.extend(shape.iter().map(Dim::divides_by_zero)),
            Op::Attention { .. } => {}
            op => drop(op.clone().map_dims(&mut |dim| {
                undefined.push(dim.divides_by_zero());
                dim.clone()
            })),
        }
        match Cond::any(undefined) {
            never if never == Cond::FALSE => Ok(()),
            undefined => self.require(!undefined),
        }
    }

    /// Adds a node of a known type without checking or folding it. Its preconditions must hold
    /// already.
    pub fn push(&mut self, op: Op, args: Vec<NodeId>, ty: TensorType) -> NodeId {
        // Every importer and every pass adds nodes here, so a compile can be cancelled here.
        anyshape_core::cancel::checkpoint();
        let fresh = NodeId::new(self.nodes.len());
        let id = match &op {
            // Two equal calls differ if the operator draws random numbers.
            Op::Control(control) if matches!(control.kind, Kind::Native(_)) => fresh,
            _ => *self.known.entry((op.clone(), args.clone())).or_insert(fresh),
        };
        if id == fresh {
            if let Op::Define(sym, size) = &op {
                self.definitions.insert(*sym, size);
            }
            op.binds()
                .for_each(|sym| self.facts.advance_binds(self.facts.position(Sym::new(sym)) + 1));
            self.nodes.push(Node { op, args, ty, origin: self.origin.clone() });
        }
        id
    }

    /// Whether some data could make the node fail.
    pub fn may_fault(&self, id: NodeId) -> bool {
        match &self[id].op {
            Op::Gather(_) | Op::Scatter(_) | Op::Kth => true,
            Op::Map(map) => map.divides() && self.dtype(id).is_int(),
            Op::Compute(expr, _) | Op::Attention { score: expr, .. } => {
                let mut found = false;
                expr.visit(&mut |part| {
                    found |= matches!(part, Expr::Lookup { .. })
                        || matches!(part, Expr::Map(map, _) if map.divides());
                });
                found
            }
            _ => false,
        }
    }

    /// The nodes that must run: those that bind symbols, in order, and then the outputs.
    pub fn roots(&self) -> Vec<NodeId> {
        let binders = self.ids().filter(|&id| !self[id].op.binds().is_empty());
        binders.chain(self.outputs.iter().map(|(_, id)| *id)).collect()
    }

    /// For each node that the roots need, its number of uses. Being a root counts as a use.
    pub fn use_counts(&self) -> Vec<usize> {
        let mut uses = vec![0; self.len()];
        self.roots().into_iter().for_each(|root| uses[root.get()] += 1);
        for id in self.ids().rev() {
            if uses[id.get()] > 0 {
                self[id].args.iter().for_each(|arg| uses[arg.get()] += 1);
            }
        }
        uses
    }

    /// For each node, the live nodes that read it, once for each use.
    pub fn users(&self) -> Vec<Vec<NodeId>> {
        let (uses, mut users) = (self.use_counts(), vec![Vec::new(); self.len()]);
        for id in self.ids().filter(|id| uses[id.get()] > 0) {
            self[id].args.iter().for_each(|arg| users[arg.get()].push(id));
        }
        users
    }

    /// A graph with the same symbols and guards, and no nodes.
    pub fn without_nodes(&self) -> Graph {
        let (mut facts, guards) = (self.facts.clone(), self.guards.clone());
        facts.rewind_binds(self.inherited);
        let Graph { inherited, names_large_sizes, .. } = *self;
        let dropped_axes = self.dropped_axes.clone();
        let guards_at_start = Some(guards.len());
        Graph {
            dropped_axes,
            facts,
            guards,
            inherited,
            names_large_sizes,
            guards_at_start,
            ..Graph::default()
        }
    }

    /// A graph with the same symbols, guards and inputs, and no other nodes.
    pub fn empty_like(&self) -> Graph {
        let mut graph = self.without_nodes();
        for (port, _) in &self.inputs {
            graph.input(&port.name, port.ty.clone());
        }
        graph
    }

    /// Copies the nodes that are needed into a new graph, simplifying their dims. `rewrite` gets
    /// each node and the copies of its arguments, and may build something else in its place.
    pub fn rebuild(
        &self,
        mut rewrite: impl FnMut(&mut Graph, NodeId, &[NodeId]) -> Result<Option<NodeId>>,
    ) -> Result<Graph> {
        let (mut graph, uses) = (self.empty_like(), self.use_counts());
        let mut copies = vec![NodeId::new(0); self.len()];
        for id in self.ids().filter(|id| uses[id.get()] > 0) {
            let node = &self[id];
            let args: Vec<NodeId> = node.args.iter().map(|arg| copies[arg.get()]).collect();
            graph.origin = node.origin.clone();
            copies[id.get()] = match rewrite(&mut graph, id, &args)? {
                Some(replacement) => replacement,
                // A node's checks and folds look only at its arguments, so they need not be repeated.
                None if self.is_settled()
                    && graph.is_settled()
                    && node.op.binds().is_empty()
                    && node.args.iter().zip(&args).all(|(&old, &new)| {
                        self[old].op == graph[new].op && self[old].ty == graph[new].ty
                    }) =>
                {
                    graph.push(node.op.clone(), args, node.ty.clone())
                }
                None => graph.add(node.op.clone(), &args)?,
            };
        }
        graph.outputs = self.outputs.iter().map(|(n, id)| (n.clone(), copies[id.get()])).collect();
        Ok(graph)
    }

    /// A copy without dead nodes, in which every dim is simplified under all the guards.
    pub fn tidied(&self) -> Result<Graph> {
        // Folding in the first copy can leave new nodes unused.
        self.rebuild(|_, _, _| Ok(None))?.rebuild(|_, _, _| Ok(None))
    }
}
