//! Hoists the computation that depends on no input into a set-up graph, which runs once at load.
//!
//! ```text
//! add x, broadcast(mul c, d)  =>  add x, broadcast(weight 0)    set-up: weight 0 = mul c, d
//! ```
//!
//! A broadcast is not hoisted, since storing it would cost more than computing it. Nor is a final
//! transpose of a copy, or a final widening from f16 or bf16, of a matmul's weights: the kernel
//! reads through those. Bodies share one set-up with the graph around them, so a weight that two
//! branches use is packed once.

use anyshape_core::{Dim, Tensor};
use anyshape_graph::{Expr, Graph, NodeId, Op, Result};
use rustc_hash::FxHashMap;

/// The set-up, which computes a program's weights from the model's constants.
#[derive(Clone, Default)]
pub struct Setup {
    /// The graph whose outputs are the weights.
    pub graph: Graph,
    /// The graph's inputs: the model's constants as they were stored.
    pub constants: Vec<Tensor>,
}

/// Splits `graph` into the part that runs in each call and the set-up. Neither has an
/// [`Op::Constant`] afterwards.
pub fn hoist_constants(graph: &Graph) -> Result<(Graph, Setup)> {
    let mut hoist = Hoist::default();
    let rest = hoist.split(graph, false)?;
    Ok((rest, hoist.setup))
}

/// For each node, whether it has the same value in every call.
pub(crate) fn constant_nodes(graph: &Graph) -> Vec<bool> {
    constant_nodes_if(graph, |_| true)
}

fn constant_nodes_if(graph: &Graph, allowed: impl Fn(NodeId) -> bool) -> Vec<bool> {
    let mut constant = vec![false; graph.len()];
    for id in graph.ids() {
        let node = &graph[id];
        let varies = matches!(
            node.op,
            Op::Input(_)
                | Op::Weight(..)
                | Op::CallNumber
                | Op::Seed
                | Op::Bind(_)
                | Op::Define(..)
                | Op::Control(_)
        );
        constant[id.get()] = !varies
            && node.args.iter().all(|arg| constant[arg.get()])
            && !has_symbols(&node.op)
            && node.ty.fixed_shape().is_some()
            && allowed(id);
    }
    constant
}

fn has_symbols(op: &Op) -> bool {
    let mut found = false;
    op.clone().map_dims(&mut |dim: &Dim| {
        found |= dim.syms_needed() > 0;
        dim.clone()
    });
    found
}

#[derive(Default)]
struct Hoist {
    setup: Setup,
    inputs: FxHashMap<Tensor, NodeId>,
    weights: FxHashMap<NodeId, usize>,
}

impl Hoist {
    fn split(&mut self, graph: &Graph, conditional: bool) -> Result<Graph> {
        // A branch that is never taken must not make the load fail.
        let constant = constant_nodes_if(graph, |id| !(conditional && graph.may_fault(id)));
        let mut hoisted = constant.clone();
        for id in graph.ids() {
            hoisted[id.get()] &= match (&graph[id].op, &graph[id].args[..]) {
                (Op::Constant(_), _) => true,
                (Op::Broadcast(_), _) | (_, []) => false,
                (Op::Reshape(_) | Op::Transpose(_) | Op::Slice { .. }, [x]) => hoisted[x.get()],
                _ => true,
            };
        }
        for id in graph.ids().filter(|id| graph[*id].op == Op::MatMul && !constant[id.get()]) {
            let mut weights = graph[id].args[1];
            if graph.widens(weights) {
                hoisted[weights.get()] = false;
                weights = graph[weights].args[0];
            }
            let is_copy = |id: NodeId| matches!(graph[id].op, Op::Compute(Expr::Load(..), _));
            hoisted[weights.get()] &=
                !(matches!(graph[weights].op, Op::Transpose(_)) && is_copy(graph[weights].args[0]));
        }
        let mut needed = vec![false; graph.len()];
        graph.roots().into_iter().for_each(|root| needed[root.get()] = true);
        for id in graph.ids().rev() {
            if needed[id.get()] && !hoisted[id.get()] {
                graph[id].args.iter().for_each(|arg| needed[arg.get()] = true);
            }
        }

        let (mut rest, uses) = (graph.empty_like(), graph.use_counts());
        let (mut moved, mut kept) = (FxHashMap::default(), FxHashMap::default());
        for id in graph.ids().filter(|id| uses[id.get()] > 0) {
            let node = &graph[id];
            let args = |copies: &FxHashMap<NodeId, NodeId>| -> Vec<NodeId> {
                node.args.iter().map(|arg| copies[arg]).collect()
            };
            if constant[id.get()] {
                moved.insert(id, self.copy(graph, id, &args(&moved)));
            }
            let (op, args) = match &node.op {
                _ if !needed[id.get()] => continue,
                _ if hoisted[id.get()] => {
                    (Op::Weight(self.weight(moved[&id]), graph.ty(id)), vec![])
                }
                Op::Control(control) => {
                    (control.map_bodies(|body| self.split(body, true))?, args(&kept))
                }
                op => (op.clone(), args(&kept)),
            };
            rest.set_origin(node.origin.clone());
            kept.insert(id, rest.push(op, args, graph.ty(id)));
        }
        graph.outputs().iter().for_each(|(name, id)| rest.output(name, kept[id]));
        Ok(rest)
    }

    fn copy(&mut self, graph: &Graph, id: NodeId, args: &[NodeId]) -> NodeId {
        let Setup { graph: setup, constants } = &mut self.setup;
        setup.set_origin(graph[id].origin.clone());
        match &graph[id].op {
            Op::Constant(tensor) => *self.inputs.entry(tensor.clone()).or_insert_with(|| {
                constants.push(tensor.clone());
                setup.input(&format!("constant{}", constants.len() - 1), graph.ty(id))
            }),
            op => setup.push(op.clone(), args.to_vec(), graph.ty(id)),
        }
    }

    fn weight(&mut self, value: NodeId) -> usize {
        let position = self.weights.len();
        *self.weights.entry(value).or_insert_with(|| {
            self.setup.graph.output(&format!("weight{position}"), value);
            position
        })
    }
}
