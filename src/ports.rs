//! The public description of a graph's inputs and outputs.

use anyshape_core::{Dim, TensorType};
use anyshape_graph::Graph;
use anyshape_runtime::unstable::PortExt;

use crate::{Port, Size};

/// A list of [`Size`]s from numbers and names: `shape!["batch", 3, -1]`.
#[macro_export]
macro_rules! shape {
    ($($size:expr),* $(,)?) => {{
        let sizes: ::std::vec::Vec<$crate::Size> = ::std::vec![$($crate::Size::from($size)),*];
        sizes
    }};
}

/// The inputs and the outputs of `graph`, with all that its guards establish.
pub fn inferred(graph: &Graph) -> [Vec<Port>; 2] {
    let size = |dim: &Dim| match dim.as_sym() {
        Some(sym) => Size::Symbolic(graph.facts().symbols()[sym.get()].name.to_string()),
        None => Size::from(&*graph.names().show(dim).to_string()),
    };
    let port = |name: &str, ty: TensorType| {
        Port::new(name.to_owned(), Some(ty.dtype), Some(ty.shape.iter().map(size).collect()))
    };
    [
        graph.inputs().iter().map(|(input, id)| port(&input.name, graph.ty(*id))).collect(),
        graph.outputs().iter().map(|(name, id)| port(name, graph.ty(*id))).collect(),
    ]
}

pub fn declared(declared: anyshape_onnx::Declared) -> Port {
    let shape = declared.shape.map(|sizes| sizes.iter().map(|size| Size::from(&**size)).collect());
    Port::new(declared.name, declared.dtype, shape)
}
