//! A model's interface: its ports, and the outputs that are fed back to inputs as state.

use std::sync::Arc;

use anyshape_core::{Dim, TensorType};
use anyshape_graph::{Graph, NodeId};
use anyshape_passes::{Link, grow_in_place};
use anyshape_runtime::unstable::{Binding, Bindings, Interface, PortExt};
use anyshape_runtime::{Error, ErrorKind, Port, Result, Size};

/// Binds each named output to an input as state. Gives the graph to compile, and `interface` with
/// the ports that callers still see.
pub fn bind_state(
    mut graph: Graph,
    interface: Interface,
    names: &[(String, String)],
) -> Result<(Graph, Interface)> {
    let [inputs, outputs] = ports(&graph);
    let shapes = graph.inputs().iter().map(|(_, id)| graph.shape(*id)).collect();
    let mut interface = Interface { inputs, outputs, shapes, ..interface };
    if !names.is_empty() {
        let bindings;
        (graph, bindings) = wire(&graph, names)?;
        remove_at(&mut interface.inputs, |at| bindings.has_input(at));
        remove_at(&mut interface.shapes, |at| bindings.has_input(at));
        remove_at(&mut interface.outputs, |at| bindings.has_output(at));
        // Splitting a shared size name would compile a second program, which a state would not fit.
        interface.shared_names.clear();
        interface.bindings = Some(Arc::new(bindings));
    }
    Ok((graph, interface))
}

fn remove_at<T>(list: &mut Vec<T>, goes: impl Fn(usize) -> bool) {
    let mut positions = 0..;
    list.retain(|_| !positions.next().is_some_and(&goes));
}

/// The inputs and the outputs of `graph`, with all that its guards establish.
pub fn ports(graph: &Graph) -> [Vec<Port>; 2] {
    let size = |dim: &Dim| match dim.as_sym() {
        Some(sym) => Size::Symbolic(graph.facts().symbols()[sym.get()].name.to_string()),
        None => Size::from(&*graph.names().show(dim).to_string()),
    };
    let port = |name: &str, ty: TensorType| {
        Port::new(name.to_owned(), Some(ty.dtype), Some(ty.shape.iter().map(size).collect()))
    };
    let output = |(position, (name, id)): (usize, &(String, NodeId))| match graph
        .axes_dropped_from(position)
    {
        Some(_) => Port::new(name.clone(), Some(graph.dtype(*id)), None),
        None => port(name, graph.ty(*id)),
    };
    [
        graph.inputs().iter().map(|(input, id)| port(&input.name, graph.ty(*id))).collect(),
        graph.outputs().iter().enumerate().map(output).collect(),
    ]
}

/// The links that a pair of names asks for. A final `*` in both matches any one ending.
fn find_links(graph: &Graph, (output, input): &(String, String)) -> Result<Vec<Link>> {
    let refuse = |problem: String| {
        Error::new(ErrorKind::Options, format!("cannot bind `{output}` to `{input}`: {problem}"))
    };
    let mut links = Vec::new();
    for (position, (name, id)) in graph.outputs().iter().enumerate() {
        let wanted = match output.strip_suffix('*').zip(input.strip_suffix('*')) {
            Some((from, to)) => name.strip_prefix(from).map(|ending| format!("{to}{ending}")),
            None => (name == output).then(|| input.clone()),
        };
        let Some(wanted) = wanted else { continue };
        let found = graph.inputs().iter().position(|(port, _)| port.name == wanted);
        let input = found.ok_or_else(|| refuse(format!("the model has no input `{wanted}`")))?;
        if graph.axes_dropped_from(position).is_some() {
            return Err(refuse(format!("the rank of `{name}` depends on sizes")));
        }
        let (from, to) = (graph.ty(*id), &graph.inputs()[input].0.ty);
        if (from.dtype, from.shape.len()) != (to.dtype, to.shape.len()) {
            return Err(refuse(format!(
                "`{name}` is {}, and `{wanted}` is {}",
                graph.names().show(&from),
                graph.names().show(to)
            )));
        }
        links.push(Link { output: position, input });
    }
    if links.is_empty() { Err(refuse("the model has no such output".into())) } else { Ok(links) }
}

/// The graph to compile, and how its state is wired.
fn wire(graph: &Graph, names: &[(String, String)]) -> Result<(Graph, Bindings)> {
    let links =
        names.iter().map(|pair| find_links(graph, pair)).collect::<Result<Vec<_>>>()?.concat();
    for (position, link) in links.iter().enumerate() {
        if links[..position]
            .iter()
            .any(|other| other.input == link.input || other.output == link.output)
        {
            let (output, input) =
                (&graph.outputs()[link.output].0, &graph.inputs()[link.input].0.name);
            return Err(Error::new(
                ErrorKind::Options,
                format!("`{output}` or `{input}` is bound twice"),
            ));
        }
    }
    let (wired, axes) = grow_in_place(graph, &links).map_err(Error::bug)?;
    let binding = |(link, axis): (Link, Option<usize>)| {
        let growth =
            axis.map(|axis| (axis, graph.shape(graph.outputs()[link.output].1).swap_remove(axis)));
        Binding { output: link.output, input: link.input, growth }
    };
    let mut signature = wired.signature();
    signature.inputs.truncate(graph.inputs().len());
    let types = graph.inputs().iter().map(|(_, id)| graph.ty(*id)).collect();
    Ok((
        wired,
        Bindings { all: links.into_iter().zip(axes).map(binding).collect(), signature, types },
    ))
}
