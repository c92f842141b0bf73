//! Kernels whose loops the user writes.

use std::sync::Arc;

use anyshape_graph::{self as ir, NodeId};
use anyshape_program::{Attributes, Native};
use anyshape_schedules::{self as schedules, script};
use anyshape_targets::{CpuSpec, Gpu};

use crate::{Cpu, Error, ErrorKind, Result, Tensor};

/// A hand-written kernel, for [`Graph::launch`](crate::Graph::launch) and
/// [`Operators::add_kernel`](crate::Operators::add_kernel). **Experimental**: its language may change.
///
/// It is compiled with the model for any CPU or GPU, and an artifact holds it. An index that cannot be proved to be
/// in range is checked. `docs/kernels.md` describes the language, which is a subset of Python.
///
/// ```
/// use anyshape::{DType, Graph, Kernel, Tensor};
///
/// let source = "
/// def running_sum(x, y):
///     rows, length = x.shape
///     for i in tasks(rows):
///         total = 0.0
///         for j in range(length):
///             total += x[i, j]
///             y[i, j] = total
/// ";
/// let kernel = Kernel::new("f32[rows, length] -> f32[rows, length]", source)?;
/// let g = Graph::new();
/// let [y] = g.launch(&kernel, [g.input("x", DType::F32, ("batch", "seq"))]);
///
/// let x = Tensor::new(&[1, 3], &[1.0f32, 2.0, 3.0])?;
/// let outputs = g.compile([("y", y)])?.run([("x", x.clone())])?;
/// assert_eq!(outputs["y"].as_slice::<f32>()?, [1.0, 3.0, 6.0]);
/// assert_eq!(kernel.interpret(&[x])?, [outputs["y"].clone()]);
/// # Ok::<(), anyshape::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Kernel {
    call: Arc<Native>,
    is_portable: bool,
}

impl Kernel {
    /// Parses a kernel. Its `signature` is as a native operator's, and its function has a parameter for each input
    /// and then for each output.
    pub fn new(signature: &str, source: &str) -> Result<Self> {
        let invalid = |problem| Error::new(ErrorKind::Model, problem);
        let unreadable = |error: ir::ParseError| {
            format!("the signature `{signature}` cannot be read: {}", error.message)
        };
        ir::check_signature(signature).map_err(unreadable).map_err(invalid)?;
        let is_portable = script::Script::parse(source).map_err(invalid)?.is_portable();
        let (name, attributes) = (script::OPERATOR.into(), script::attributes(source)?);
        let call = Native { name, signature: signature.into(), attributes, sizes: Vec::new() };
        Ok(Self { call: call.into(), is_portable })
    }

    /// Runs the function over `tasks` in an interpreter that checks every access. It also fails where an output is
    /// not written, depends on the order of the tasks, or comes from local memory that was not written.
    ///
    /// The simulator, which [`Options::target`](crate::Options::target) chooses, checks a function over `blocks`.
    pub fn interpret(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let inputs: Vec<Tensor> = inputs.iter().map(Tensor::to_host).collect::<Result<_, _>>()?;
        anyshape_compiler::cancellable(|| {
            script::interpret(&self.call, &inputs, host())
                .map_err(|problem| Error::new(ErrorKind::Inputs, problem))
        })
    }

    /// Adds a call to `g`. It is scheduled once here, so that a mistake in it is reported where it is used.
    pub(crate) fn add_to(&self, g: &mut ir::Graph, args: &[NodeId]) -> ir::Result<Vec<NodeId>> {
        let (Native { name, signature, attributes, .. }, node) =
            (&*self.call, NodeId::new(g.len()));
        let results = g.call_native(name, signature, attributes.clone(), args)?;
        let target = match self.is_portable {
            true => schedules::Target::new(host(), CpuSpec::of(host()).lanes),
            false => schedules::Target::gpu(Gpu::ALL[Gpu::ALL.len() - 1], false),
        };
        script::schedule(g, node, target).map(|_| results).map_err(|problem| g.error(problem))
    }

    /// The definition of an ONNX operator that launches it.
    pub(crate) fn definition(self) -> anyshape_onnx::Definition {
        Arc::new(move |g, args, attributes: &Attributes| match attributes.keys().next() {
            Some(name) => Err(format!("a kernel takes no attributes, and `{name}` is one")),
            None => self.add_to(g, args).map_err(|error| error.message),
        })
    }
}

pub(crate) fn host() -> Cpu {
    Cpu::host().unwrap_or(Cpu::ALL[0])
}
