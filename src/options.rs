//! How a model is compiled and run.

use std::collections::BTreeSet;
use std::hash::Hash;
use std::ops::{Bound, RangeBounds};
use std::path::Path;
use std::sync::{Arc, Once};

use anyshape_compiler::calibration::Calibration;
use anyshape_compiler::tuning::Tuning;
use anyshape_compiler::{self as compiler, Precision, Processor, Settings, Weights, cancellable};
use anyshape_core::limits;
use anyshape_runtime::unstable::Account;
use anyshape_runtime::unstable::{OptionsExt, TargetExt};
use anyshape_targets::Cpu;

use crate::document::{self, Document};
use crate::model_file::{Accepted, ModelFile};
use crate::replace::{self, Input};
use crate::{Error, ErrorKind, Model, Operators, Result, Size, Target, Tensor, compile};

/// What turns loop nests into machine code.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// Cranelift at first, and LLVM, if it is found, once that has compiled in the background. Both give
    /// the same bits. See [`Model::wait_until_optimized`].
    #[default]
    Auto,
    /// The built-in back end. It compiles faster than LLVM, and its code is slower.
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
    pub(crate) backend: Backend,
    /// Whether [`Backend::Auto`] compiles the final code at once.
    pub(crate) is_untiered: bool,
    pub(crate) target: Option<Target>,
    pub(crate) device: usize,
    pub(crate) settings: Settings,
    pub(crate) cpus: BTreeSet<Cpu>,
    /// Whether to use the disk cache. `None` caches only models whose weights are on a disk
    /// already.
    pub(crate) cache: Option<bool>,
    pub(crate) share_weights: bool,
    pub(crate) seed: Option<u64>,
    /// What all the programs of one model share, and the weights that they have so far.
    pub(crate) account: Option<Arc<Account>>,
    pub(crate) known_weights: Vec<Tensor>,
    pub(crate) accepted: Accepted,
    /// The files that the other fields came from.
    pub(crate) read: Vec<Input>,
    pub(crate) threads: Option<usize>,
    pub(crate) memory_limit: usize,
    pub(crate) import: anyshape_onnx::Options,
    pub(crate) operators: Operators,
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

    /// Chooses between the CPU and a GPU. If the GPU cannot be used, that is an error: a model never
    /// moves to the CPU by itself.
    pub fn target(self, target: Target) -> Self {
        Self { target: Some(target), ..self }
    }

    /// Chooses the GPU by its number, counted from 0 among those that `CUDA_VISIBLE_DEVICES` leaves.
    pub fn device(self, device: usize) -> Self {
        Self { device, ..self }
    }

    /// Whether a GPU may round the operands of `f32` matmuls to tf32, with 11 significant bits, to
    /// use its tensor cores. It does not by default.
    pub fn tf32(mut self, tf32: bool) -> Self {
        self.settings.tf32 = tf32;
        self
    }

    /// Rounds the operands of matmuls, convolutions and attention to a narrower type.
    pub fn precision(mut self, precision: Precision) -> Self {
        self.settings.precision.precision = precision;
        self
    }

    /// Quantises weights and embedding tables to 4 or 8 bits.
    pub fn weights(mut self, weights: Weights) -> Self {
        self.settings.precision.weights = Some(weights);
        self
    }

    /// Exempts layers from [`Options::precision`] and [`Options::weights`], by the names of their
    /// nodes. `*` stands for any text and `?` for one character. It is an error if none matches.
    pub fn keep_f32(mut self, pattern: &str) -> Self {
        self.settings.precision.kept.push(pattern.to_owned());
        self
    }

    /// Gives the layers that `pattern` matches, as in [`Options::keep_f32`], a precision of their own. Where
    /// several match, the last counts.
    pub fn layer_precision(mut self, pattern: &str, precision: Precision) -> Self {
        self.settings.precision.layers.push((pattern.to_owned(), precision));
        self
    }

    /// Uses the ranges that `anyshape calibrate` wrote to this file for [`Precision::Int8`].
    /// Without them, each call measures its own.
    pub fn calibration(self, file: impl AsRef<Path>) -> Result<Self> {
        self.calibration_from(file.as_ref(), &document::contents(file.as_ref())?)
    }

    /// Takes the `contents` of a calibration file that has been read already. Errors name it as `file`.
    pub fn calibration_from(mut self, file: &Path, contents: &[u8]) -> Result<Self> {
        self.settings.precision.calibration = Some(Calibration::read(file, contents)?.into());
        Ok(self.having_read(file, "the calibration"))
    }

    /// Uses no instructions beyond those of `cpu`. Given several, [`Options::compile`] writes code
    /// for each, and loading takes the best that the machine runs.
    pub fn target_cpu(mut self, cpu: Cpu) -> Self {
        self.cpus.insert(cpu);
        self
    }

    /// Runs each call on at most this many threads, the caller's included. 0 is one for each core.
    /// Results do not depend on it.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: (threads > 0).then_some(threads), ..self }
    }

    /// Refuses a call on the CPU whose intermediate values and outputs, with the weights, would take
    /// more than this many bytes. 0 is what the machine has, or the process's cgroup if that is less.
    pub fn memory_limit(self, memory_limit: usize) -> Self {
        Self { memory_limit, ..self }
    }

    /// Whether compiled programs, with their weights, are stored on disk and used again.
    ///
    /// By default they are only if the weights are on a disk already: not for a model in memory or
    /// in a file with no name, such as a memfd, nor with [`Options::constant`].
    pub fn cache(self, cache: bool) -> Self {
        Self { cache: Some(cache), ..self }
    }

    /// Whether files are mapped and not copied, so that processes share one copy of the weights.
    /// Another file may then be renamed over one, but changing it in place changes or ends the process.
    pub fn share_weights(self, share_weights: bool) -> Self {
        Self { share_weights, ..self }
    }

    /// Makes the random operators that have no seed of their own give the same numbers in every run.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Whether to refuse all but ONNX models, whatever a file's name. Set it for a stranger's model,
    /// since an artifact holds machine code.
    pub fn onnx_only(self, only: bool) -> Self {
        Self { accepted: if only { Accepted::Onnx } else { Accepted::Any }, ..self }
    }

    /// Takes an artifact only from a file whose name ends in `.anyshape`, and never from bytes.
    pub fn named_artifacts_only(self) -> Self {
        let accepted =
            if self.accepted == Accepted::Any { Accepted::NamedArtifacts } else { self.accepted };
        Self { accepted, ..self }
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

    /// Ignores the initializer of this input of an ONNX model, so that every call must give its value.
    pub fn feed(mut self, input: &str) -> Self {
        self.import.fed.push(input.to_owned());
        self
    }

    /// Lets the axes of an ONNX model's inputs that share this name differ in size.
    pub fn split_dim(mut self, name: &str) -> Self {
        self.import.split_dims.insert(name.to_owned());
        self
    }

    /// Declares the range of a size, as in `dim("seq", 1..=512)`, or fixes it, as in
    /// `dim("batch", 1..=1)`. A call outside it is an error.
    pub fn dim(mut self, name: &str, range: impl RangeBounds<usize>) -> Self {
        let edge = |bound: Bound<&usize>, inwards: i64, open| match bound
            .map(|&size| i64::try_from(size).unwrap_or(i64::MAX))
        {
            Bound::Included(size) => size,
            Bound::Excluded(size) => size.saturating_add(inwards),
            Bound::Unbounded => open,
        };
        let ends = [edge(range.start_bound(), 1, 0), edge(range.end_bound(), -1, i64::MAX)];
        self.import.fixed_sizes.remove(name);
        self.import.fixed_sizes.extend((ends[0] == ends[1]).then(|| (name.to_owned(), ends[0])));
        self.settings.shapes.ranges.insert(name.to_owned(), ends);
        self
    }

    /// Adds kernels in which these sizes are constants, as in `[("batch", 1), ("seq", 128)]`.
    /// Other sizes use the generic kernels, and no result changes.
    pub fn specialize<N: AsRef<str>>(
        mut self,
        sizes: impl IntoIterator<Item = (N, usize)>,
    ) -> Self {
        let sizes = sizes.into_iter().map(|(name, size)| (name.as_ref().to_owned(), size));
        self.settings.shapes.signatures.push(sizes.collect());
        self
    }

    /// As [`Options::specialize`], for the sizes of these inputs.
    pub fn specialize_for<N: AsRef<str>>(
        mut self,
        inputs: impl IntoIterator<Item = (N, Tensor)>,
    ) -> Self {
        let shape = |(name, input): (N, Tensor)| (Some(name.as_ref().into()), input.shape().into());
        self.settings.shapes.samples.push(inputs.into_iter().map(shape).collect());
        self
    }

    /// Uses the schedules that `anyshape tune` wrote to this file. No result changes.
    pub fn tuning(self, file: impl AsRef<Path>) -> Result<Self> {
        self.tuning_from(file.as_ref(), &document::contents(file.as_ref())?)
    }

    /// Takes the `contents` of a tuning file that has been read already. Errors name it as `file`.
    pub fn tuning_from(mut self, file: &Path, contents: &[u8]) -> Result<Self> {
        self.settings.shapes.tuning = Tuning::read(file, contents)?;
        Ok(self.having_read(file, "the tuning"))
    }

    /// Makes intermediate values of an ONNX model further outputs, by the name of a value or of its
    /// node. `*` stands for any text and `?` for one character.
    pub fn expose(mut self, value: &str) -> Self {
        self.import.expose.push(value.to_owned());
        self
    }

    /// Feeds an output of each call to an input of the next, by way of a [`crate::State`]. Neither is
    /// then among the model's ports. If both names end in `*`, each output with that beginning is bound.
    ///
    /// An output that is the input with more appended, such as a key/value cache, grows in place and
    /// is copied only when its capacity doubles. That needs an appended length that does
    /// not depend on data. Any other output replaces the input.
    pub fn bind(mut self, output: &str, input: &str) -> Self {
        self.settings.bindings.push((output.to_owned(), input.to_owned()));
        self.import.binds_state = true;
        self
    }

    /// Makes the outputs zero at the padded positions of a batch, which are where the input `mask` is 0,
    /// so that they need not be computed. A model whose outputs do not depend on its padding skips it anyway.
    pub fn skip_padding(mut self, mask: &str) -> Self {
        self.settings.skip_padding = Some(mask.to_owned());
        self
    }

    /// Lets a model use these operators, and gives an artifact the native ones that it names.
    pub fn operators(self, operators: Operators) -> Self {
        Self { operators, ..self }
    }

    /// Compiles an ONNX or `.any` file, or loads an artifact.
    ///
    /// An artifact holds machine code. Trust one only as you would a shared library.
    pub fn load(&self, path: impl AsRef<Path>) -> Result<Model> {
        self.loading(|| ModelFile::open(path, self)?.load(self))
    }

    /// As [`Options::load`], for the contents of such a file. An ONNX model cannot have external
    /// data.
    pub fn load_bytes(&self, bytes: &[u8]) -> Result<Model> {
        self.loading(|| ModelFile::from_bytes(bytes, self)?.load(self))
    }

    /// Compiles an ONNX or `.any` file to an artifact, which needs no compiler to run. This machine
    /// need not have the target CPUs. An earlier file at `output` stays whole if this fails.
    pub fn compile(&self, model: impl AsRef<Path>, output: impl AsRef<Path>) -> Result<()> {
        self.loading(|| {
            compile::to_file(model.as_ref(), output.as_ref(), self, &|_: &str| {}).map(drop)
        })
    }

    pub(crate) fn having_read(mut self, file: &Path, role: &'static str) -> Self {
        self.read.push((replace::resolved(file), role));
        self
    }

    /// The files that the options came from, which no output may replace.
    pub(crate) fn files_read(&self) -> Vec<Input> {
        let operators =
            self.operators.files.iter().map(|file| (file.clone(), "a file of operators"));
        self.read.iter().cloned().chain(operators).collect()
    }

    /// The options that affect the compiled program, for the cache key. The model, the back end,
    /// the target and the operators are hashed separately.
    pub(crate) fn of_program(&self) -> impl Hash + PartialEq + '_ {
        (&self.settings, &self.import)
    }

    pub(crate) fn changes_program(&self) -> bool {
        let defaults = Self::new();
        self.of_program() != defaults.of_program()
    }

    /// Runs `work`, which loads a model, within the memory limit, and lets a `Canceller` stop it.
    pub(crate) fn loading<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let limit = if self.memory_limit > 0 { self.memory_limit } else { limits::memory() };
        cancellable(|| limits::expanding_at_most(limit, work))
    }

    pub(crate) fn linking(&self) -> anyshape_runtime::Options {
        let linking = anyshape_runtime::Options::new()
            .threads(self.threads.unwrap_or(0))
            .memory_limit(self.memory_limit)
            .sharing(self.account.clone(), self.known_weights.clone())
            .device(self.device)
            .operators(self.operators.natives.clone());
        let linking = self.target.into_iter().fold(linking, anyshape_runtime::Options::target);
        let linking = self.seed.into_iter().fold(linking, anyshape_runtime::Options::seed);
        self.cpus
            .iter()
            .rfind(|cpu| cpu.runs_here())
            .or(self.cpus.last())
            .into_iter()
            .fold(linking, |linking, &cpu| linking.target_cpu(cpu))
    }

    pub(crate) fn is_for_gpu(&self) -> bool {
        self.target.is_some_and(|target| target != Target::Cpu)
    }

    /// The target to compile for. The device is asked only if the options leave it to that.
    pub(crate) fn choose_target(&self) -> Result<Target> {
        let target = self.target.unwrap_or_default().resolved_on(self.device)?;
        let conflict = match target {
            Target::Cpu => return Ok(target),
            _ if !self.cpus.is_empty() => "a CPU level",
            _ if self.backend == Backend::Cranelift && target.gpu().is_some() => "Cranelift",
            _ => return Ok(target),
        };
        Err(Error::new(ErrorKind::Options, format!("{conflict} cannot be chosen for {target}")))
    }

    /// These options for a tool that looks at the code, which must not change under it.
    pub(crate) fn untiered(&self) -> Self {
        Self { is_untiered: true, ..self.clone() }
    }

    pub(crate) fn is_tiered(&self) -> bool {
        self.backend == Backend::Auto
            && !self.is_untiered
            && !self.is_for_gpu()
            && !compiler::is_llvm_off()
    }

    pub(crate) fn choose_backend(&self) -> Result<compiler::Backend> {
        static ADVICE: Once = Once::new();
        if self.backend == Backend::Cranelift {
            return Ok(compiler::Backend::Cranelift);
        }
        let needs_ptx = self.is_for_gpu() && self.target.and_then(Target::simulated).is_none();
        match compiler::open_llvm() {
            Ok(()) => Ok(compiler::Backend::Llvm),
            Err(error)
                if self.backend == Backend::Llvm
                    || needs_ptx
                    || error.kind() == ErrorKind::Cancelled =>
            {
                Err(error)
            }
            Err(error) => {
                ADVICE.call_once(|| {
                    compiler::warn(&format!("using Cranelift, whose code is slower; {error}"))
                });
                Ok(compiler::Backend::Cranelift)
            }
        }
    }

    /// The CPU levels to compile for, in increasing order. The host need not have them.
    pub(crate) fn all_cpus(&self) -> Result<Vec<Cpu>> {
        let problem = "anyshape needs an x86-64 processor with SSE 4.2";
        match Cpu::host() {
            _ if !self.cpus.is_empty() => Ok(self.cpus.iter().copied().collect()),
            Some(host) => Ok(vec![host]),
            None => Err(Error::new(ErrorKind::Options, problem)),
        }
    }

    /// Every processor that an artifact gets code for: the chosen CPU levels, and then the chosen GPU.
    pub(crate) fn all_processors(&self) -> Result<Vec<Processor>> {
        if !self.is_for_gpu() {
            return Ok(self.all_cpus()?.into_iter().map(Processor::Cpu).collect());
        }
        let gpu = Self { cpus: BTreeSet::new(), ..self.clone() }.choose_target()?;
        Ok(self.cpus.iter().copied().map(Processor::Cpu).chain([Processor::Gpu(gpu)]).collect())
    }

    /// The chosen GPU, or else the lowest of the chosen CPU levels. This machine need not have it.
    pub(crate) fn first_processor(&self) -> Result<Processor> {
        match self.choose_target()? {
            Target::Cpu => Ok(Processor::Cpu(self.all_cpus()?[0])),
            gpu => Ok(Processor::Gpu(gpu)),
        }
    }

    /// The processor to compile for in order to run on this machine.
    pub(crate) fn host_processor(&self) -> Result<Processor> {
        match self.choose_target()? {
            Target::Cpu => self.host_cpu().map(Processor::Cpu),
            gpu => Ok(Processor::Gpu(gpu)),
        }
    }

    /// These options with no output bound as state.
    pub(crate) fn without_state(mut self) -> Self {
        self.settings.bindings.clear();
        self
    }

    /// These options with no layer in a lower precision.
    pub(crate) fn in_full_precision(mut self) -> Self {
        self.settings.precision = Default::default();
        self
    }

    /// The highest of the chosen CPU levels that this machine runs.
    pub(crate) fn host_cpu(&self) -> Result<Cpu> {
        let cpus = self.all_cpus()?;
        cpus.iter().copied().rfind(|cpu| cpu.runs_here()).ok_or_else(|| {
            Error::new(ErrorKind::Options, format!("this machine cannot run code for {}", cpus[0]))
        })
    }
}
