//! A model's interface: its ports, and the outputs that are fed back to inputs as state.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyshape_core::dim::Atom;
use anyshape_core::{Dim, Sym, TensorType};
use anyshape_graph::{Fused, Graph, NodeId, Op};
use anyshape_passes::{
    Growth, Link, PagedFamily, axis_in_place, grow_in_place, joint_kernels, page_caches,
};
use anyshape_runtime::unstable::{Binding, Bindings, Interface, PortExt};
use anyshape_runtime::unstable::{Family, Keeping};
use anyshape_runtime::{Error, ErrorKind, Port, Result, Size};

/// Binds each named output to an input as state. Gives the graph to compile, and `interface` with
/// the ports that callers still see. If it `is_for_gpu`, state stays on the device wherever it can.
pub fn bind_state(
    mut graph: Graph,
    interface: Interface,
    names: &[(String, String)],
    is_for_gpu: bool,
) -> Result<(Graph, Interface)> {
    let [inputs, outputs] = ports(&graph);
    let shapes = graph.inputs().iter().map(|(_, id)| graph.shape(*id)).collect();
    let mut interface = Interface { inputs, outputs, shapes, ..interface };
    if !names.is_empty() {
        let bindings;
        (graph, bindings) = wire(&graph, names, is_for_gpu)?;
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
fn wire(graph: &Graph, names: &[(String, String)], is_for_gpu: bool) -> Result<(Graph, Bindings)> {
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
    let types = Vec::from_iter(graph.inputs().iter().map(|(_, id)| graph.ty(*id)));
    let batch = Bindings::batch(&types, |input| links.iter().any(|link| link.input == input))
        .map(Dim::from);
    let (uses, mut paged, mut others) = (graph.use_counts(), Vec::new(), Vec::new());
    for link in links {
        let (Link { output, input }, in_place) = (link, axis_in_place(graph, &uses, &link));
        let (axis, keeping) = match (Growth::of(graph, &uses, &link, batch.as_ref()), in_place) {
            (Ok(growth), _) if !is_for_gpu || !growth.can_be_fed_back() => {
                paged.push((link, growth));
                continue;
            }
            (_, Some(axis)) => (
                Some(axis),
                Keeping::InPlace(graph.shape(graph.outputs()[output].1).swap_remove(axis)),
            ),
            (Ok(growth), None) => {
                (Some(growth.axis), Keeping::Replaced("that keeps it on the GPU".into()))
            }
            (Err(why), None) => (None, Keeping::Replaced(why.into())),
        };
        others.push(Binding { output, input, axis, keeping });
    }
    let (wired, families) = page_caches(graph, &paged, batch.as_ref()).map_err(Error::bug)?;
    let in_place = others.iter().filter(|it| matches!(it.keeping, Keeping::InPlace(_)));
    let in_place = Vec::from_iter(in_place.map(|it| Link { output: it.output, input: it.input }));
    let (wired, axes) = grow_in_place(&wired, &in_place).map_err(Error::bug)?;
    if axes.contains(&None) {
        return Err(Error::bug("paging changed a cache that grows in place"));
    }
    let mut all = Vec::new();
    for (number, family) in families.iter().enumerate() {
        all.extend(family.members.iter().map(|&member| {
            let (Link { output, input }, growth) = &paged[member];
            Binding {
                output: *output,
                input: *input,
                axis: Some(growth.axis),
                keeping: Keeping::Paged(number),
            }
        }));
    }
    all.extend(others);
    let family = |PagedFamily { block, strides, grows, length, .. }| Family {
        block,
        strides,
        grows,
        length,
    };
    let (families, mut signature) = (families.into_iter().map(family).collect(), wired.signature());
    signature.inputs.truncate(graph.inputs().len());
    let of_state = symbols(all.iter().map(|binding| &types[binding.input]));
    let mut ties = BTreeSet::new();
    find_ties(graph, &(&symbols(&types) - &of_state), &of_state, &mut ties);
    let ties = ties.into_iter().map(|(read, along)| Dim::from(read) + Dim::from(along)).collect();
    Ok((wired, Bindings { all, signature, types, families, joint_launches: Vec::new(), ties }))
}

fn symbols<'t>(types: impl IntoIterator<Item = &'t TensorType>) -> BTreeSet<Sym> {
    let mut found = BTreeSet::new();
    for size in types.into_iter().flat_map(|ty| &ty.shape) {
        size.visit(&mut |atom| {
            if let Atom::Sym(sym) = atom {
                found.insert(*sym);
            }
        });
    }
    found
}

/// Collects each size of `free` that a node reads and does not keep, with each size of `state` that it gives instead.
fn find_ties(
    graph: &Graph,
    free: &BTreeSet<Sym>,
    state: &BTreeSet<Sym>,
    ties: &mut BTreeSet<(Sym, Sym)>,
) {
    for node in graph.ids().map(|id| &graph[id]) {
        if let Op::Control(control) = &node.op {
            control.bodies.iter().for_each(|body| find_ties(body, free, state, ties));
            continue;
        }
        let given = symbols([&node.ty]);
        let read = &symbols(node.args.iter().map(|&arg| &graph[arg].ty)) - &given;
        for &size in read.intersection(free) {
            ties.extend(given.intersection(state).map(|&along| (size, along)));
        }
    }
}

/// Records which launches of `fused` can serve the rows of several states at once.
pub fn note_joint_launches(interface: &mut Interface, fused: &Fused) {
    if let Some(bindings) = interface.bindings.as_mut().map(Arc::make_mut)
        && let Some(batch) = Bindings::batch(&bindings.types, |input| bindings.has_input(input))
    {
        bindings.joint_launches = joint_kernels(fused, batch);
    }
}
