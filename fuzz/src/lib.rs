//! The checks that the fuzz targets for models share.

use anyshape_graph::Graph;
use anyshape_passes::Device;

/// Larger constants are left out of the text, as printing them finds nothing and takes long.
const PRINTED_BYTES: usize = 1 << 16;

/// Runs the passes and fusion on a graph that a reader accepted. The graph must be valid, and its
/// text must parse back.
pub fn compile(graph: &Graph) {
    graph.verify().expect("a graph that was read is valid");
    let is_small = |id| match &graph[id].op {
        anyshape_graph::Op::Constant(tensor) => tensor.as_bytes().len() <= PRINTED_BYTES,
        _ => true,
    };
    if !graph.ids().all(is_small) {
        return;
    }
    Graph::parse(&graph.text().to_string()).expect("what we write, we read");
    if let Ok((graph, setup)) = anyshape_passes::optimize(graph, Device::Cpu)
        .and_then(|it| anyshape_passes::hoist_constants(&it))
    {
        drop([graph, setup.graph].map(|graph| anyshape_passes::fuse(graph, Device::Cpu)));
    }
}
