//! How a model is compiled and run.

use std::path::Path;
use std::sync::Once;

use anyshape_codegen as codegen;
use anyshape_ir::Cpu;

use crate::error::Explain;
use crate::source::Source;
use crate::{Error, ErrorKind, Model, Result, Size, Tensor};

/// What turns loop nests into machine code.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// LLVM if it is found, and else Cranelift.
    #[default]
    Auto,
    /// Built in. It compiles faster, and its code is slower.
    Cranelift,
    /// Needs libLLVM 22 at run time. `ANYSHAPE_LLVM` names the library, and `none` turns it off.
    Llvm,
}

/// Choices for loading a model.
///
/// ```
/// use anyshape::{Backend, Options};
///
/// let model = Options::new().backend(Backend::Cranelift).threads(1).load("examples/block.any")?;
/// assert_eq!(model.inputs()[0].to_string(), "x: f32[batch, seq, 64]");
/// # Ok::<(), anyshape::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Options {
    backend: Backend,
    cpu: Option<Cpu>,
    #[expect(dead_code, reason = "no program is stored yet")]
    no_cache: bool,
    pub(crate) threads: Option<usize>,
    pub(crate) bindings: Vec<(String, String)>,
    pub(crate) import: anyshape_onnx::Options,
}

impl Options {
    /// The defaults: the best back end, this machine's CPU, and every core.
    pub fn new() -> Self {
        Self::default()
    }

    /// Chooses the back end.
    pub fn backend(self, backend: Backend) -> Self {
        Self { backend, ..self }
    }

    /// Uses no instructions beyond those of `cpu`.
    pub fn target_cpu(self, cpu: Cpu) -> Self {
        Self { cpu: Some(cpu), ..self }
    }

    /// Runs each call on at most this many threads, the caller's included. 0 is one for each core.
    /// Results do not depend on it.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: (threads > 0).then_some(threads), ..self }
    }

    /// Whether a program that an earlier process compiled may be used. It may by default.
    pub fn cache(self, cache: bool) -> Self {
        Self { no_cache: !cache, ..self }
    }

    /// Replaces the shape that an ONNX model declares for an input.
    pub fn shape(mut self, input: &str, shape: impl IntoIterator<Item = Size>) -> Self {
        let sizes = shape.into_iter().map(|size| size.to_string()).collect();
        self.import.shapes.insert(input.to_owned(), sizes);
        self
    }

    /// Fixes the value of an ONNX model's input, which calls then leave out.
    pub fn constant(mut self, input: &str, value: Tensor) -> Self {
        self.import.constants.insert(input.to_owned(), value);
        self
    }

    /// Makes an intermediate value of an ONNX model one more output.
    pub fn expose(mut self, value: &str) -> Self {
        self.import.expose.push(value.to_owned());
        self
    }

    /// Feeds an output of each call to an input of the next, by way of a [`crate::State`]. Neither is
    /// then among the model's ports. If both names end in `*`, each output with that beginning is bound.
    ///
    /// An output that is the input with more appended, such as a key/value cache, grows in place and
    /// is copied only when its capacity doubles. That needs a model without If, Loop, or sizes
    /// that depend on data. Any other output replaces the input.
    pub fn bind(mut self, output: &str, input: &str) -> Self {
        self.bindings.push((output.to_owned(), input.to_owned()));
        self
    }

    /// Reads and compiles an ONNX or `.any` file.
    pub fn load(&self, path: impl AsRef<Path>) -> Result<Model> {
        Model::new(Source::open(path.as_ref())?, self)
    }

    /// Compiles the contents of such a file. An ONNX model cannot have external data.
    pub fn load_bytes(&self, bytes: &[u8]) -> Result<Model> {
        Model::new(Source::from_bytes(bytes)?, self)
    }

    pub(crate) fn choose_backend(&self) -> Result<codegen::Backend> {
        static ADVICE: Once = Once::new();
        if self.backend == Backend::Cranelift {
            return Ok(codegen::Backend::Cranelift);
        }
        match codegen::open_llvm() {
            Ok(()) => Ok(codegen::Backend::Llvm),
            Err(error) if self.backend == Backend::Llvm => Err(error.explain()),
            Err(error) => {
                ADVICE
                    .call_once(|| warn(&format!("using Cranelift, whose code is slower; {error}")));
                Ok(codegen::Backend::Cranelift)
            }
        }
    }

    /// The CPU level to compile for, which the host need not have.
    pub(crate) fn choose_cpu(&self) -> Result<Cpu> {
        let problem = "anyshape needs an x86-64 processor with SSE 4.2";
        self.cpu.or_else(Cpu::host).ok_or_else(|| Error::new(ErrorKind::Options, problem))
    }
}

/// Through `tracing` if the program listens to it, and else on standard error.
fn warn(message: &str) {
    use std::io::Write;
    if tracing::dispatcher::get_default(|to| to.is::<tracing::subscriber::NoSubscriber>()) {
        // There is nowhere to report a failure to report.
        let _ = writeln!(std::io::stderr(), "anyshape: {message}");
    } else {
        tracing::warn!("{message}");
    }
}
