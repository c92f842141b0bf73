//! Extraction: picks one e-node for each e-class, by the cost of the whole DAG.
//!
//! Tree cost counts a shared node once for each use, and overflows on residual networks. So the
//! first choice minimises the longest path, which also rules out cycles. Then each class tries its
//! other e-nodes, and keeps one that frees more cost than it adds.

use anyshape_graph::Elementwise;
use egg::Id;
use rustc_hash::FxHashMap;

use super::language::{EGraph, ENode, Head};

/// The cost of an e-node: roughly its passes over the data, in quarters. `None` cannot be
/// extracted.
fn cost(node: &ENode) -> Option<u64> {
    Some(match node.head {
        Head::Part(_) => return None,
        Head::Shape(_) | Head::Order(_) | Head::Number(_) | Head::Fill | Head::Reshape => 1,
        Head::Broadcast | Head::Transpose => 2,
        Head::Map(Elementwise::Pow) => 24,
        Head::Map(Elementwise::Func(_)) => 12,
        Head::Map(_) | Head::Opaque(_) => 4,
        Head::Last(_) | Head::MeanLast => 16,
        Head::Norm { .. } | Head::Softmax => 20,
        Head::MatMul => 64,
        Head::Attend { .. } => 72,
    })
}

struct Entry<'e> {
    node: &'e ENode,
    /// The length of the longest path, which exceeds that of every argument.
    height: u64,
    uses: usize,
}

pub struct Choice<'e>(FxHashMap<Id, Entry<'e>>);

impl<'e> Choice<'e> {
    pub fn cheapest(egraph: &'e EGraph, roots: &[Id]) -> Self {
        let mut classes: Vec<_> = egraph.classes().collect();
        classes.sort_by_key(|class| class.id);
        let mut choice = Self(FxHashMap::default());
        // Ids mostly follow the graph's order, so few sweeps are needed.
        let mut changed = true;
        while std::mem::take(&mut changed) {
            for (class, node) in classes.iter().flat_map(|c| c.nodes.iter().map(|n| (c.id, n))) {
                let Some(height) = cost(node).zip(choice.base(node)).map(|(a, b)| a + b) else {
                    continue;
                };
                if choice.0.get(&class).is_none_or(|best| height < best.height) {
                    choice.0.insert(class, Entry { node, height, uses: 0 });
                    changed = true;
                }
            }
        }
        choice.count(roots, true);
        for class in classes {
            class.nodes.iter().for_each(|node| choice.try_switch(class.id, node));
        }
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
                total += cost(entry.node).unwrap_or(0);
                pending.extend(&entry.node.args);
            }
        }
        total
    }

    fn try_switch(&mut self, class: Id, new: &'e ENode) {
        let Some(&Entry { node: old, height, uses: 1.. }) = self.0.get(&class) else { return };
        let acyclic = self.base(new).is_some_and(|base| base < height);
        let Some(own) = cost(new).filter(|_| acyclic && new != old) else { return };
        // Adding before removing stops both walks at what the two choices share.
        let added = own + self.count(&new.args, true);
        let freed = cost(old).unwrap_or(0) + self.count(&old.args, false);
        if added < freed {
            self.0.entry(class).and_modify(|entry| entry.node = new);
        } else {
            self.count(&old.args, true);
            self.count(&new.args, false);
        }
    }
}
