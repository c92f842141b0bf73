//! Follows values and sizes back to the inputs whose elements they depend on.

use anyshape_core::Dim;
use anyshape_core::dim::Atom;
use anyshape_graph::{Graph, NodeId, Op};

/// The position of an input whose elements `value` depends on.
pub fn deciding_input(graph: &Graph, value: NodeId) -> Option<usize> {
    let mut trace = Trace::new(graph);
    trace.nodes[value.get()] = true;
    trace.input(graph)
}

/// Whether `size` may depend on tensor data, and not only on the first `input_symbols` symbols,
/// which are the sizes of the model's inputs. A size that float arithmetic derives from those has
/// its own symbol, but does not depend on data.
pub fn depends_on_data(graph: &Graph, size: &Dim, input_symbols: usize) -> bool {
    if size.syms_needed() <= input_symbols {
        return false;
    }
    let mut trace = Trace::new(graph);
    trace.mark(size);
    trace.input(graph).is_some() || trace.symbols[input_symbols..].contains(&true)
}

/// The nodes and symbols that the backward walk has reached. A symbol is dropped again once the
/// node that binds it is reached.
struct Trace {
    nodes: Vec<bool>,
    symbols: Vec<bool>,
}

impl Trace {
    fn new(graph: &Graph) -> Self {
        Self {
            nodes: vec![false; graph.len()],
            symbols: vec![false; graph.facts().symbols().len()],
        }
    }

    fn mark(&mut self, dim: &Dim) {
        dim.visit(&mut |atom| {
            if let Atom::Sym(sym) = atom {
                self.symbols[sym.get()] = true;
            }
        });
    }

    fn input(&mut self, graph: &Graph) -> Option<usize> {
        for id in graph.ids().rev() {
            let node = &graph[id];
            let bound = &mut self.symbols[node.op.binds()];
            if !self.nodes[id.get()] && !bound.contains(&true) {
                continue;
            }
            bound.fill(false);
            if let Op::Input(position) = node.op {
                return Some(position);
            }
            node.args.iter().for_each(|arg| self.nodes[arg.get()] = true);
            node.op.clone().map_dims(&mut |dim| {
                self.mark(dim);
                dim.clone()
            });
        }
        None
    }
}
