//! What a binding of the builder for a dynamic language needs beyond the public methods. Only the Python package
//! uses it, and it changes without notice.

use std::path::Path;

use anyshape_graph::{Elementwise, ensure};
pub use anyshape_onnx::write::Attribute as OnnxAttribute;

use super::functions::Function;
pub use super::operand::Argument;
use super::{Condition, Dim, Expr, Graph, Value};
use crate::model_file::Kind;
use crate::source::Source;
use crate::{DType, Error, ErrorKind, Kernel, ModelFile, Options, Result, compile};

/// Makes `place`, a line of the user's source, the origin of new nodes and errors.
pub fn locate(graph: &Graph, place: &str) {
    graph.0.borrow_mut().place = Some(place.to_owned());
}

/// Removes the first error, so that building can go on once it has been reported.
pub fn take_failure(graph: &Graph) -> Option<String> {
    graph.0.borrow_mut().failure.take()
}

/// The program with these outputs, as a model that can be loaded and analysed.
pub fn finish(graph: &Graph, outputs: Vec<(String, Value)>) -> Result<ModelFile> {
    Ok(ModelFile(Kind::Source(Source::Graph(graph.finish(outputs)?.into(), None))))
}

/// As [`Options::compile`], for a model from [`finish`].
pub fn write_artifact(model: &ModelFile, output: &Path, options: &Options) -> Result<()> {
    let source = model
        .source()
        .ok_or_else(|| Error::new(ErrorKind::Options, "this is an artifact already"))?;
    anyshape_compiler::cancellable(|| {
        compile::source_to_file(source, output, options, &|_: &str| {})
    })
    .map(drop)
}

fn function(name: &str, operands: usize) -> Option<Function> {
    Function::named(name).filter(|(_, count)| *count == operands).map(|(function, _)| function)
}

/// The elementwise function that NumPy calls `name`, if it takes that many operands.
pub fn map(graph: &Graph, name: &str, operands: &[Argument]) -> Option<Value> {
    Some(graph.elementwise(function(name, operands.len())?, operands))
}

/// As [`map`], within a `compute`.
pub fn map_elements(name: &str, operands: Vec<Expr>) -> Option<Expr> {
    Some(Expr::elementwise(function(name, operands.len())?, operands))
}

/// The value of `dim`, if the guards so far fix it.
pub fn fixed(graph: &Graph, dim: &Dim) -> Option<i64> {
    let simplify = || graph.0.borrow().facts().simplify(&dim.inner);
    if dim.inner.has_indices() || !graph.0.borrow().sees(dim) {
        None
    } else {
        simplify().as_const()
    }
}

/// 1 where `condition` holds, else 0.
pub fn indicator(condition: &Condition) -> Dim {
    condition.as_dim()
}

/// `dim` in terms of the graph's named sizes.
pub fn show(graph: &Graph, dim: &Dim) -> String {
    let state = graph.0.borrow();
    if state.sees(dim) { state.names().show(&dim.inner).to_string() } else { "?".into() }
}

/// An `f32` result as f16 or bf16. Unlike a cast, it is rounded only where the results of arithmetic are.
pub fn demote(x: &Value, dtype: DType) -> Value {
    x.apply(|g, x| g.demote(x, dtype))
}

/// The same bits as another type of the same size.
pub fn bitcast(x: &Value, dtype: DType) -> Value {
    x.apply(|g, x| g.map(Elementwise::Bitcast(dtype), &[x]))
}

/// `size` elements along an axis, from `start` on. Unlike a slice, it fails if they are not all there.
pub fn narrow(x: &Value, axis: isize, [start, step, size]: [Dim; 3]) -> Value {
    x.along(axis, |g, x, axis| {
        let (start, step, size) = (g.size(&start)?, g.size(&step)?, g.size(&size)?);
        g.narrow(x, axis, &start, &step, &size)
    })
}

/// The first `outputs` results of ONNX's operator `name`, for layers that the builder has no method for.
pub fn onnx_operator(
    graph: &Graph,
    name: &str,
    operands: &[Option<Value>],
    attributes: &[(&str, OnnxAttribute)],
    outputs: usize,
) -> Vec<Value> {
    graph.build_all(outputs, |g| {
        let args = operands.iter().map(|x| x.as_ref().map(|x| g.node(x)).transpose());
        let args: Vec<_> = args.collect::<Result<_, _>>()?;
        let results = anyshape_onnx::add_operator(g, name, &args, attributes, outputs);
        let results = results.map_err(|problem| g.error(format!("{name}: {problem}")))?;
        ensure!(g, results.len() == outputs, "{name} does not give {outputs} tensors");
        Ok(results)
    })
}

/// As [`Graph::launch`], for any number of outputs.
pub fn launch(graph: &Graph, kernel: &Kernel, inputs: &[Argument]) -> Vec<Value> {
    graph.build_all(0, |g| g.launch(kernel, inputs))
}
