//! A graph whose nodes are grouped into kernels.

use std::fmt::{self, Display, Formatter};
use std::sync::Arc;

use anyshape_core::Cond;
use anyshape_core::Dim;
use anyshape_program::About;

use crate::Template;
use crate::{Graph, NodeId, Op};

/// A graph, and the order in which its stored nodes get their values.
#[derive(Clone)]
pub struct Fused {
    /// The graph, in which constants have become [`crate::Op::Weight`] nodes.
    pub graph: Graph,
    /// The stages in execution order. Each reads only what earlier ones stored.
    pub stages: Vec<Stage>,
}

/// How one node gets a buffer.
#[derive(Clone)]
pub enum Stage {
    /// A node that needs no kernel: an input, a weight, a result, a bind, a reshape of a stored
    /// node, or a concatenation whose parts earlier kernels wrote in place.
    Stored(NodeId),
    /// A group of nodes that one kernel computes.
    Kernel(Group),
    /// An If or a Loop with its bodies, or a native operator.
    Control(NodeId, Vec<Fused>),
}

/// A fusion group: the nodes of one kernel. A view may be in several groups.
#[derive(Clone, Debug)]
pub struct Group {
    /// The anchor, which picks the schedule, and then its epilogue in order. The last node is
    /// stored.
    ///
    /// Each node of the epilogue is a reshape, a transpose, or an elementwise map of earlier ones
    /// and of operands from elsewhere.
    pub chain: Vec<NodeId>,
    /// Every node that the kernel computes, in topological order.
    pub nodes: Vec<NodeId>,
    /// The stored nodes that the kernel reads.
    pub inputs: Vec<NodeId>,
    /// What the kernel writes, in the order of its output buffers. The last node of `chain` is first.
    pub stores: Vec<Store>,
    /// A sum of the root's rows, which a task computes after it has stored one. It is among `stores`.
    pub pooled: Option<NodeId>,
}

/// A value that a kernel writes, and where it goes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Store {
    /// The node whose elements are written.
    pub value: NodeId,
    /// The node that owns the buffer: `value`, or a concatenation that it is a part of.
    pub buffer: NodeId,
    /// The index in `buffer` of the first element. It is empty if `value` is the whole.
    pub start: Vec<Dim>,
}

impl Store {
    /// Writes `value` to a buffer of its own.
    pub fn whole(value: NodeId) -> Self {
        Self { value, buffer: value, start: Vec::new() }
    }
}

impl Group {
    /// The anchor: the node that picks the schedule.
    pub fn head(&self) -> NodeId {
        self.chain[0]
    }

    /// The node whose value the kernel stores.
    pub fn root(&self) -> NodeId {
        self.chain[self.chain.len() - 1]
    }

    /// The template that schedules the group. A copy of a stored node has none, whatever made that node.
    pub fn template(&self, graph: &Graph) -> Option<Template> {
        Template::of(&graph[self.head()].op).filter(|_| !self.nodes.is_empty())
    }

    /// The nodes that own the kernel's output buffers, in order.
    pub fn outputs(&self) -> Vec<NodeId> {
        let mut outputs = Vec::new();
        for Store { buffer, .. } in &self.stores {
            outputs.extend((!outputs.contains(buffer)).then_some(*buffer));
        }
        outputs
    }

    /// The condition under which the kernel has nothing to write, and must not run.
    pub fn is_idle(&self, graph: &Graph) -> Cond {
        let is_empty = |store: &Store| graph.ty(store.value).count().equals(0);
        graph.facts().simplify_cond(&Cond::all(self.stores.iter().map(is_empty)))
    }

    /// Describes this group for `explain`, as the launch with this number.
    pub fn about(&self, graph: &Graph, number: usize) -> About {
        let mut nodes: Vec<Arc<str>> = Vec::new();
        // A fill is shared by all users of its value, and has the name of the first, so it is left
        // out.
        for id in self.nodes.iter().filter(|&&id| id == self.root() || !graph[id].args.is_empty()) {
            let origin = &graph[*id].origin;
            nodes.extend((!origin.is_empty() && !nodes.contains(origin)).then(|| origin.clone()));
        }
        let touched = |id: NodeId| {
            let picks = |user: &&NodeId| {
                let args = &graph[**user].args;
                match &graph[**user].op {
                    Op::Gather(_) | Op::Slice { .. } => args[0] == id,
                    Op::Compute(crate::Expr::Lookup { body, .. }, _) => {
                        matches!(**body, crate::Expr::Load(arg, _) if args[arg] == id)
                    }
                    _ => false,
                }
            };
            let picked: Vec<Dim> =
                self.nodes.iter().filter(picks).map(|&user| graph.ty(user).count()).collect();
            let count = graph.ty(id).count();
            (if picked.is_empty() { count } else { count.min(picked.iter().sum::<Dim>()) })
                * graph.dtype(id).size()
        };
        About {
            number,
            operator: if self.nodes.is_empty() { "copy" } else { graph[self.head()].op.name() }
                .to_owned(),
            nodes,
            flops: self.nodes.iter().map(|&id| graph.flops(id)).sum(),
            bytes: self
                .inputs
                .iter()
                .copied()
                .chain(self.stores.iter().map(|it| it.value))
                .map(touched)
                .sum(),
        }
    }
}

impl Fused {
    fn print(&self, f: &mut Formatter<'_>, indent: usize) -> fmt::Result {
        let (graph, text) = (&self.graph, self.graph.outline().indented(indent));
        text.inputs(f)?;
        text.guards(f, 0..=usize::MAX)?;
        for stage in &self.stages {
            match stage {
                Stage::Stored(id) if matches!(graph[*id].op, Op::Input(_)) => {}
                Stage::Stored(id) => text.node(f, *id)?,
                Stage::Kernel(group) => {
                    writeln!(f, "{:indent$}kernel {} {{", "", graph[group.head()].op.name())?;
                    group.nodes.iter().try_for_each(|&id| text.indented(2).node(f, id))?;
                    if group.stores != [Store::whole(group.root())] {
                        let stores = group.stores.iter().map(|Store { value, buffer, .. }| {
                            match value == buffer {
                                true => format!("%{}", value.get()),
                                false => format!("%{} in %{}", value.get(), buffer.get()),
                            }
                        });
                        writeln!(f, "{:indent$}  store {}", "", Vec::from_iter(stores).join(", "))?;
                    }
                    writeln!(f, "{:indent$}}}", "")?;
                }
                Stage::Control(id, bodies) if bodies.is_empty() => text.node(f, *id)?,
                Stage::Control(id, bodies) => {
                    let args = graph[*id].args.iter().map(|arg| format!("%{}", arg.get()));
                    let (name, args) = (graph[*id].op.name(), args.collect::<Vec<_>>().join(", "));
                    writeln!(f, "{:indent$}%{} = {name} {args}", "", id.get())?;
                    for body in bodies {
                        writeln!(f, "{:indent$}{{", "")?;
                        body.print(f, indent + 2)?;
                        writeln!(f, "{:indent$}}}", "")?;
                    }
                }
            }
        }
        text.outputs(f)
    }
}

impl Display for Fused {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.print(f, 0)
    }
}
