//! Runs a compiled partition on ONNX Runtime's own tensors.
//!
//! Inputs are read in place. An output is written in place if the inputs' shapes give its own.
//! ONNX Runtime allocates an output only once its shape is known, so any other is copied.

use std::sync::Arc;

use anyshape::{AnyValue, Buffer, DType, Error, ErrorKind, Model, Result, Tensor, ValueKind};
use anyshape_core::dim::Env;
use anyshape_program::{Procedure, Step, run, values};
use anyshape_runtime::unstable::{BufferExt, ModelExt, Program, Sink};

use crate::hints::Hinted;
use crate::ort::{KernelContext, RunOptions};
use crate::{Host, inputs};

pub struct Kernel {
    pub model: Arc<Model>,
    /// Set if an input has sizes that ONNX Runtime does not check.
    pub hinted: Option<Hinted>,
    /// For each of the model's inputs, its position among the fused node's.
    pub inputs: Vec<usize>,
    /// For each of the model's outputs, its position among the fused node's, if it is used.
    pub outputs: Vec<Option<usize>>,
    /// How many threads a call uses, if ONNX Runtime's own must be kept from spinning meanwhile.
    pub displaced_threads: Option<usize>,
    /// The program that runs the session, if it has the provider built in, and the names of the
    /// partition's nodes.
    pub host: Option<(Arc<Host>, Vec<String>)>,
}

/// The destination of one tensor of the program, on its way to the thread that runs it.
enum Destination<'c> {
    Unused,
    InPlace(Buffer<'c>),
    Copied,
}

fn overlap(a: *const [u8], b: *const [u8]) -> bool {
    a.addr() < b.addr() + b.len() && b.addr() < a.addr() + a.len()
}

/// The shape of each output of `procedure` that follows from the shapes of `inputs` alone.
fn output_shapes(procedure: &Procedure, inputs: &[Tensor]) -> Result<Vec<Option<Vec<usize>>>> {
    let mut syms = Vec::new();
    procedure.signature.accept(&mut syms, inputs)?;
    for step in &procedure.steps {
        match step {
            Step::Define(size) if let Some(value) = size.eval(Env::new(&syms)) => syms.push(value),
            Step::Launch(_) => {}
            Step::Call(call) if call.binds == 0 => {}
            // The symbols from here on depend on data.
            _ => break,
        }
    }
    // Sizes that fail a guard give meaningless shapes, and the run reports the guard.
    let mut due = procedure.guards.iter().filter(|guard| guard.cond.syms_needed() <= syms.len());
    let are_valid = due.all(|guard| procedure.signature.check(guard, &syms).is_ok());
    let shapes = procedure.outputs.iter().enumerate().map(|(position, (_, view))| {
        let has_one_rank = procedure.dropped_axes.iter().all(|(output, _)| *output != position);
        run::sizes(&view.ty.shape, &syms).ok().filter(|_| are_valid && has_one_rank)
    });
    Ok(shapes.collect())
}

/// The memory of the fused node's output at `position`, for elements of `dtype`.
fn room(
    context: &KernelContext<'_>,
    position: usize,
    dtype: DType,
    shape: &[usize],
) -> Result<*mut [u8]> {
    let (code, room) = context.output(position, shape)?;
    if code != dtype.onnx_number() {
        let problem = format!("an output holds {dtype}, but ONNX Runtime expects the type {code}");
        return Err(Error::new(ErrorKind::Model, problem));
    }
    Ok(room)
}

impl Kernel {
    pub fn run(&self, context: &KernelContext<'_>) -> Result<()> {
        // A host watches for cancellation itself, and for signals too.
        let options = if self.host.is_some() { RunOptions::NONE } else { RunOptions::current() };
        let internals = self.model.internals();
        let mut named = Vec::with_capacity(self.inputs.len());
        for (port, &position) in self.model.inputs().iter().zip(&self.inputs) {
            // SAFETY: the tensors end with this call. A model copies any input that it keeps.
            let value = unsafe {
                inputs::convert(port.name(), port.kind(), context.input(position)?, true)
            }?;
            named.extend(internals.interface.encode(port.name(), value)?);
        }
        let hinted = self.hinted.as_ref().map(|it| options.watch(|| it.model_for(&named)));
        let internals = hinted.as_ref().map_or(internals, |model| model.internals());
        let arguments = internals.interface.in_order(named)?;
        let found = options.watch(|| internals.program_for(arguments));
        if let (Err(error), Some((host, nodes))) = (&found, &self.host)
            && error.kind() == ErrorKind::Unsupported
        {
            host.refuse(nodes, &format!("the compile failed: {error}"));
        }
        let (program, inputs) = found?;
        let destinations = self.destinations(context, &program, &inputs)?;
        let call = move || {
            let sink = |destination| match destination {
                Destination::Unused => Sink::Skip,
                Destination::InPlace(buffer) => Sink::Into(buffer),
                Destination::Copied => Sink::Tensor,
            };
            let sinks = Vec::from_iter(destinations.into_iter().map(sink));
            let delivered = options.watch(|| program.run_to(&inputs, &sinks))?;
            Ok(Vec::from_iter(delivered.into_iter().map(|it| it.into_tensor())))
        };
        let tensors = match self.displaced_threads {
            Some(threads) => context.with_pool_asleep(threads, call)?,
            None => call()?,
        };
        self.copy_outputs(context, tensors)
    }

    /// For each of the model's outputs: its kind, its place in the fused node, and how many of the
    /// program's tensors encode it.
    fn layout(&self) -> impl Iterator<Item = (&ValueKind, Option<usize>, usize)> {
        self.model.outputs().iter().zip(&self.outputs).map(|(port, &position)| {
            let kind = port.kind();
            (
                kind,
                position,
                if *kind == ValueKind::Tensor { 1 } else { kind.tensor_names("").len() },
            )
        })
    }

    fn destinations<'c>(
        &self,
        context: &KernelContext<'c>,
        program: &Program,
        inputs: &[Tensor],
    ) -> Result<Vec<Destination<'c>>> {
        let procedure = program.procedure();
        let (shapes, mut all) = (output_shapes(procedure, inputs)?, Vec::new());
        for (kind, position, count) in self.layout() {
            let (dtype, shape) = (procedure.outputs[all.len()].1.ty.dtype, &shapes[all.len()]);
            match (kind, position, shape) {
                (_, None, _) => all.extend((0..count).map(|_| Destination::Unused)),
                (ValueKind::Tensor, Some(position), Some(shape)) => {
                    let room = room(context, position, dtype, shape)?;
                    let is_in_the_way = |(number, input): (usize, &Tensor)| {
                        let is_same = std::ptr::eq(input.as_bytes(), room);
                        overlap(input.as_bytes(), room)
                            && !(is_same && program.can_append_in_place(all.len(), number))
                    };
                    all.push(if inputs.iter().enumerate().any(is_in_the_way) {
                        Destination::Copied
                    } else {
                        // SAFETY: the memory is this output's for the call, and only a cache that it extends shares it.
                        Destination::InPlace(Buffer::of_bytes(dtype, unsafe { &mut *room }))
                    });
                }
                _ => all.extend((0..count).map(|_| Destination::Copied)),
            }
        }
        Ok(all)
    }

    /// Hands over the outputs that were not written in place.
    fn copy_outputs(
        &self,
        context: &KernelContext<'_>,
        tensors: Vec<Option<Tensor>>,
    ) -> Result<()> {
        let mut tensors = tensors.into_iter();
        for (kind, position, count) in self.layout() {
            let parts = Vec::from_iter(tensors.by_ref().take(count).flatten());
            let Some(position) = position.filter(|_| !parts.is_empty()) else { continue };
            match values::decode(&parts, kind).map_err(|why| Error::new(ErrorKind::Model, why))? {
                AnyValue::Strings(strings) => context.set_strings(position, &strings)?,
                AnyValue::Tensor(tensor) => {
                    let room = room(context, position, tensor.dtype(), tensor.shape())?;
                    // SAFETY: the run is over, so nothing reads an input that may share the memory.
                    unsafe { &mut *room }.copy_from_slice(tensor.as_bytes());
                }
                _ => return Err(Error::new(ErrorKind::Model, "an output is not a tensor")),
            }
        }
        Ok(())
    }
}
