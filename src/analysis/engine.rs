//! The ways to run a model that can be compared: our compiled code, the interpreter and ONNX Runtime.

use std::cell::RefCell;
use std::collections::BTreeMap;

use anyshape_graph::{Graph, NodeId};
use anyshape_program::values;
use anyshape_runtime::unstable::{CallNumbers, Interface, ModelExt, NativeContext, OperatorsExt};
use anyshape_schedules::script;

use super::samples::Call;
use super::{OnnxRuntime, Values, usage};
use crate::jit::{Assumed, Jit};
use crate::source::Source;
use crate::{Error, ErrorKind, Model, Options, Port, Result, Tensor};

/// What runs a model.
#[derive(Clone, Copy)]
pub enum Engine<'e> {
    Compiled,
    Interpreter,
    OnnxRuntime(&'e OnnxRuntime),
}

/// A loaded model, as a function from its inputs to all its outputs.
pub type Runner = Box<dyn Fn(&Values) -> Result<Values>>;

impl Engine<'_> {
    /// Loads `source`, with the values `exposed` as further outputs.
    pub fn load(self, source: &Source, options: &Options, exposed: &[String]) -> Result<Runner> {
        let (source, options) = exposing(source, options, exposed);
        Ok(match (self, source) {
            (Self::Compiled, source) => runner(Model::new(source, &options.untiered())?),
            (Self::Interpreter, source) => interpreter(source, options),
            (Self::OnnxRuntime(runtime), Source::Onnx(model)) => {
                let session =
                    runtime.load(&model, &model.values_matching(&options.import.expose))?;
                Box::new(move |inputs| session.run(&with_constants(inputs, &options)))
            }
            (Self::OnnxRuntime(_), _) => return Err(usage("ONNX Runtime needs an ONNX model")),
        })
    }
}

/// `inputs`, with those that `options` fix.
pub fn with_constants(inputs: &Values, options: &Options) -> Values {
    let fixed = options.import.constants.iter().map(|(name, it)| (name.clone(), it.clone().into()));
    inputs.iter().cloned().chain(fixed).collect()
}

/// A graph's node as a value that can be exposed.
pub fn value_name(id: NodeId) -> String {
    format!("%{}", id.get())
}

/// The model and options under which `values` are outputs too.
pub fn exposing(source: &Source, options: &Options, values: &[String]) -> (Source, Options) {
    let mut options = options.clone();
    if values.is_empty() {
        return (source.clone(), options);
    }
    options.cache = Some(false);
    let Source::Graph(graph, _) = source else {
        options.import.expose.extend_from_slice(values);
        return (source.clone(), options);
    };
    let mut graph = graph.clone();
    for name in values {
        let id = name.strip_prefix('%').and_then(|number| number.parse().ok());
        graph.output(name, NodeId::new(id.expect("it is from `value_name`")));
    }
    (Source::Graph(graph, None), options)
}

/// Calls `model` with its bound inputs as the state, and gives the new state among the outputs.
pub fn runner(model: Model) -> Runner {
    Box::new(move |inputs| {
        let interface = &model.internals().interface;
        let outputs = Call::new(&model, encode(interface, inputs)?)?.all_outputs()?;
        decode(&interface.composite_outputs, outputs)
    })
}

fn interpreter(source: Source, options: Options) -> Runner {
    let (interface, jit) = (source.interface(&options.import), Jit::new(source, options.clone()));
    let imported = RefCell::new(None::<(Graph, Assumed)>);
    Box::new(move |inputs| {
        let arguments = interface.in_order(encode(&interface, inputs)?)?;
        let known = imported.take().filter(|(_, it)| it.hold_for(&interface, &arguments));
        let import = || -> Result<_> {
            let (graph, assumed) = jit.import_for(&interface, &arguments)?;
            Ok((options.settings.with_padding_zeroed(graph)?, assumed))
        };
        let (graph, assumed) = known.map_or_else(import, Ok)?;
        let (numbering, natives) =
            (RefCell::new(CallNumbers::default()), &options.operators.natives);
        let outputs =
            graph.interpret_with(&assumed.remaining(arguments.tensors), &|native, call| {
                if native.name == script::OPERATOR {
                    let outputs = script::interpret(native, call.args, crate::kernel::host());
                    return outputs.map_err(|problem| call.failure(problem));
                }
                let call_number = numbering.borrow_mut().next_run(call.node, native);
                let context =
                    NativeContext { threads: 1, call_number, memory: &Default::default() };
                natives.run(native, call, context)
            })?;
        let outputs = graph.outputs().iter().map(|(name, _)| name.clone()).zip(outputs).collect();
        imported.replace(Some((graph, assumed)));
        decode(&interface.composite_outputs, outputs)
    })
}

/// The tensors that encode `inputs`.
pub fn encode(interface: &Interface, inputs: &Values) -> Result<Vec<(String, Tensor)>> {
    let each = inputs.iter().map(|(name, value)| interface.encode(name, value.clone()));
    Ok(each.collect::<Result<Vec<_>>>()?.concat())
}

/// The values that `tensors` encode, where `composites` are the ports that are not plain tensors.
pub fn decode(composites: &[Port], tensors: Vec<(String, Tensor)>) -> Result<Values> {
    let (mut rest, mut all) = (BTreeMap::from_iter(tensors.iter().cloned()), Values::new());
    let mut decoded = BTreeMap::new();
    for port in composites {
        let names = port.kind().tensor_names(port.name());
        let parts: Vec<Tensor> = names.iter().filter_map(|name| rest.remove(name)).collect();
        // An optional that a call leaves out has no tensors.
        if !parts.is_empty() {
            let unfit = |why| Error::new(ErrorKind::Inputs, format!("`{}`: {why}", port.name()));
            decoded.insert(port.name(), values::decode(&parts, port.kind()).map_err(unfit)?);
        }
    }
    for (name, tensor) in tensors {
        let value = decoded.remove(&*name).or(rest.contains_key(&name).then(|| tensor.into()));
        all.extend(value.map(|value| (name, value)));
    }
    Ok(all)
}
