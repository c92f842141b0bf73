//! Extraction: picks one e-node for each e-class, by the cost of the whole DAG.
//!
//! Tree cost counts a shared node once for each use, and overflows on residual networks. So the
//! first choice minimises the longest path, which also rules out cycles. Then each class tries its
//! other e-nodes, and keeps one that frees more cost than it adds.

use anyshape_graph::Elementwise;
use egg::Id;
use rustc_hash::FxHashMap;

use super::language;
use super::language::{EGraph, ENode, Head};

/// The cost of an e-node of `class` at typical sizes: roughly the bytes that it moves, where 8
/// multiply-adds of a matmul count as one. `None` cannot be extracted.
fn cost(egraph: &EGraph, class: Id, node: &ENode) -> Option<u64> {
    let shape = |class: Id| language::shape(egraph, class);
    let elements = |class: Id| egraph.analysis.elements(shape(class));
    let product = || {
        let (left, right) = (shape(node.args[0]), shape(node.args[1]));
        egraph.analysis.elements(&[left, &right[right.len() - 1..]].concat()) / 8
            + 4 * elements(class)
    };
    let (each, count) = match node.head {
        Head::Part(_) => return None,
        Head::Shape(_) | Head::Order(_) | Head::Number(_) | Head::Fill | Head::Reshape => {
            return Some(1);
        }
        Head::Broadcast | Head::Transpose => (2, elements(class)),
        Head::Map(Elementwise::Pow) => (24, elements(class)),
        Head::Map(Elementwise::Func(_)) => (12, elements(class)),
        Head::Map(_) | Head::Opaque(_) => (4, elements(class)),
        Head::Last(_) | Head::MeanLast => (16, elements(node.args[0])),
        Head::Norm { .. } | Head::Softmax => (20, elements(class)),
        Head::MatMul => (1, product()),
        Head::Attend { .. } => (1, product() + 8 * elements(node.args[0])),
    };
    // What is constant costs only once, at load.
    Some(1 + if egraph[class].data?.is_constant { each } else { each * count })
}

struct Entry<'e> {
    node: &'e ENode,
    cost: u64,
    /// The length of the longest path, which exceeds that of every argument.
    height: u64,
    uses: usize,
}

pub struct Choice<'e>(FxHashMap<Id, Entry<'e>>);

impl<'e> Choice<'e> {
    pub fn cheapest(egraph: &'e EGraph, roots: &[Id]) -> Self {
        let mut classes: Vec<_> = egraph.classes().collect();
        classes.sort_by_key(|class| class.id);
        let nodes = classes.iter().flat_map(|class| {
            class.nodes.iter().map(|node| (class.id, node, cost(egraph, class.id, node)))
        });
        let nodes = Vec::from_iter(nodes);
        let mut choice = Self(FxHashMap::default());
        // Ids mostly follow the graph's order, so few sweeps are needed.
        let mut changed = true;
        while std::mem::take(&mut changed) {
            for &(class, node, cost) in &nodes {
                let Some((cost, base)) = cost.zip(choice.base(node)) else { continue };
                let height = cost + base;
                if choice.0.get(&class).is_none_or(|best| height < best.height) {
                    choice.0.insert(class, Entry { node, cost, height, uses: 0 });
                    changed = true;
                }
            }
        }
        choice.count(roots, true);
        nodes.into_iter().for_each(|(class, node, cost)| choice.try_switch(class, node, cost));
        choice
    }

    pub fn node(&self, class: Id) -> &'e ENode {
        self.0[&class].node
    }

    /// The height of the highest argument, once each has one.
    fn base(&self, node: &ENode) -> Option<u64> {
        node.args.iter().try_fold(0, |most, arg| Some(self.0.get(arg)?.height.max(most)))
    }

    /// Adds or removes a use of each of `classes`. Returns the cost of the nodes that became live
    /// or dead.
    fn count(&mut self, classes: &[Id], add: bool) -> u64 {
        let (mut pending, mut total) = (classes.to_vec(), 0);
        while let Some(class) = pending.pop() {
            let entry = self.0.get_mut(&class).expect("a chosen node has chosen arguments");
            entry.uses = if add { entry.uses + 1 } else { entry.uses - 1 };
            if entry.uses == usize::from(add) {
                total += entry.cost;
                pending.extend(&entry.node.args);
            }
        }
        total
    }

    fn try_switch(&mut self, class: Id, new: &'e ENode, cost: Option<u64>) {
        let Some(&Entry { node: old, cost: before, height, uses: 1.. }) = self.0.get(&class) else {
            return;
        };
        let acyclic = self.base(new).is_some_and(|base| base < height);
        let Some(own) = cost.filter(|_| acyclic && new != old) else { return };
        // Adding before removing stops both walks at what the two choices share.
        let added = own + self.count(&new.args, true);
        let freed = before + self.count(&old.args, false);
        if added < freed {
            self.0.entry(class).and_modify(|entry| (entry.node, entry.cost) = (new, own));
        } else {
            self.count(&old.args, true);
            self.count(&new.args, false);
        }
    }
}
