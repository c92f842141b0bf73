//! Makes a key/value cache, an output that extends an input, grow in place.
//!
//! ```text
//! present = concat past, new  =>  present = update cache, new at past;  readers take a slice of it
//! ```
//!
//! The cache is a new input, with a capacity apart from its length. The old input keeps its
//! position and gains a last axis of size 0, so that it still binds its sizes and holds no data.

use anyshape_core::{Dim, TensorType};
use anyshape_graph::{Graph, NodeId, Op, Result};

use super::Link;

/// The axis along which `link` can grow in place, given how often each node is used.
pub fn axis_in_place(graph: &Graph, uses: &[usize], link: &Link) -> Option<usize> {
    let (past, present) = (graph.inputs()[link.input].1, graph.outputs()[link.output].1);
    let (&Op::Concat(axis), &[first, _]) = (&graph[present].op, &graph[present].args[..]) else {
        return None;
    };
    // The runtime makes room before a call, so it must know the new length from the inputs alone.
    let is_known =
        graph.facts().binds_needed(&graph.shape(present)[axis]) <= graph.bound_at_start();
    let is_only_output = graph.outputs().iter().filter(|(_, id)| *id == present).count() == 1;
    let is_plain =
        first == past && uses[past.get()] == 1 && graph.shape(past)[axis].as_sym().is_some();
    (is_plain && is_known && is_only_output).then_some(axis)
}

/// Turns each of `links` that appends to its input into an in-place update. Also returns, for each
/// link that grows in place, the axis along which it does. Their caches follow the other inputs, in
/// order.
pub fn grow_in_place(graph: &Graph, links: &[Link]) -> Result<(Graph, Vec<Option<usize>>)> {
    let uses = graph.use_counts();
    let axes = Vec::from_iter(links.iter().map(|link| axis_in_place(graph, &uses, link)));
    let growing: Vec<(Link, usize)> =
        links.iter().zip(&axes).filter_map(|(link, axis)| Some((*link, (*axis)?))).collect();
    if growing.is_empty() {
        return Ok((graph.clone(), axes));
    }

    let (mut new, mut copies) = (graph.without_nodes(), vec![NodeId::new(0); graph.len()]);
    for (position, (port, id)) in graph.inputs().iter().enumerate() {
        let mut ty = port.ty.clone();
        ty.shape
            .extend(growing.iter().any(|(link, _)| link.input == position).then_some(Dim::ZERO));
        copies[id.get()] = new.input(&port.name, ty);
    }
    let mut caches = Vec::new();
    for &(link, axis) in &growing {
        let (port, past) = &graph.inputs()[link.input];
        let mut shape = graph.shape(*past);
        shape[axis] = new.symbol("capacity").into();
        caches.push(new.input(&port.name, TensorType::new(port.ty.dtype, shape)));
    }
    for id in graph.ids().filter(|id| uses[id.get()] > 0 && !matches!(graph[*id].op, Op::Input(_)))
    {
        let (node, shape) = (&graph[id], graph.shape(id));
        let args: Vec<NodeId> = node.args.iter().map(|arg| copies[arg.get()]).collect();
        new.set_origin(node.origin.clone());
        copies[id.get()] =
            match growing.iter().position(|(link, _)| graph.outputs()[link.output].1 == id) {
                Some(number) => {
                    let axis = growing[number].1;
                    let start = graph.shape(node.args[0]).swap_remove(axis);
                    caches[number] =
                        new.add(Op::Update { axis, start }, &[caches[number], args[1]])?;
                    new.narrow(caches[number], axis, &Dim::ZERO, &Dim::ONE, &shape[axis])?
                }
                None => new.add(node.op.clone(), &args)?,
            };
    }
    for (position, (name, id)) in graph.outputs().iter().enumerate() {
        let number = growing.iter().position(|(link, _)| link.output == position);
        new.output(name, number.map_or(copies[id.get()], |number| caches[number]));
    }
    Ok((new, axes))
}
