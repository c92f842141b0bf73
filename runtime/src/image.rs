//! The compiler's output, called an image, and how it is linked for this machine.
//!
//! The JIT, the disk cache and artifacts all link an image, so they give the same results.

use std::ops::Range;
use std::sync::Arc;

use crate::unstable::TargetExt;
use anyshape_core::{AlignedBytes, DType, MappedFile, Tensor};
use anyshape_program::{Procedure, Step, Storage};
use anyshape_targets::{Architecture, Cpu, CpuSpec};

use crate::code::{Code, LoadError};
use crate::cuda::GpuProgram;
use crate::cuda::driver::VirtualGpu;
use crate::program::{LoadedKernels, Program};
use crate::{Error, ErrorKind, Options, Result, Target};

/// Code for one or more targets, and the weights that all of them use.
pub struct Image {
    /// At most one entry for each CPU level, and then at most one for a GPU.
    pub targets: Vec<TargetCode>,
    /// The packed weights.
    pub weights: Weights,
    /// The kernels for the GPU simulator, which replace PTX. An image that has them is never
    /// stored.
    pub simulated: Option<Arc<dyn VirtualGpu>>,
}

/// The steps and kernels for one target.
#[derive(Clone, Debug)]
pub struct TargetCode {
    /// The name of a [`Cpu`] or a [`Target`]. It is text, since a later release may add names.
    pub target: String,
    /// `cranelift` or `llvm`. It is empty where that was not recorded.
    pub backend: String,
    /// How many kernels the objects define.
    pub kernels: usize,
    /// ELF objects for a CPU, or PTX modules for a GPU.
    pub objects: Vec<Vec<u8>>,
    /// The cubin that `ptxas` assembled from each PTX module. It may be empty.
    pub cubins: Vec<Vec<u8>>,
    /// The launch configuration of each GPU kernel.
    pub blocks: Vec<anyshape_program::Block>,
    /// The steps that launch the kernels.
    pub procedure: Procedure,
}

/// All weights of an image, in one block of memory.
#[derive(Clone)]
pub struct Weights {
    /// The type and location of each weight, indexed by its number.
    pub entries: Vec<WeightEntry>,
    /// The block that holds their elements.
    pub memory: WeightMemory,
}

/// The type and location of one weight.
#[derive(Clone, Debug)]
pub struct WeightEntry {
    /// Its element type.
    pub dtype: DType,
    /// Its shape.
    pub shape: Vec<usize>,
    /// Its byte range within [`Weights::memory`].
    pub range: Range<usize>,
}

/// The memory of the weights.
#[derive(Clone)]
pub enum WeightMemory {
    /// Memory that belongs to this process.
    Owned(Arc<AlignedBytes>),
    /// A mapped file, which processes share, and the offset at which the weights start.
    Mapped(Arc<MappedFile>, usize),
}

impl WeightMemory {
    /// Asks for huge pages, at once or when the system has time.
    pub fn use_huge_pages(&self, at_once: bool) {
        if let Self::Owned(bytes) = self {
            bytes.use_huge_pages(bytes.len(), at_once);
        }
    }

    /// The bytes of all the weights.
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Owned(bytes) => bytes,
            Self::Mapped(map, start) => &map[*start..],
        }
    }
}

impl Weights {
    /// A tensor for each weight. They share the block and do not copy it.
    pub fn tensors(&self) -> Result<Vec<Tensor>> {
        let tensor = |WeightEntry { dtype, shape, range }: &WeightEntry| match &self.memory {
            WeightMemory::Owned(block) => Tensor::part(*dtype, shape, block.clone(), range.clone()),
            WeightMemory::Mapped(map, start) => {
                Tensor::mapped(*dtype, shape, map.clone(), start + range.start..start + range.end)
            }
        };
        Ok(self.entries.iter().map(tensor).collect::<Result<_, _>>()?)
    }
}

/// Calls `visit` on each weight number in `procedure` and its bodies.
fn each_weight(procedure: &mut Procedure, visit: &mut impl FnMut(&mut usize)) {
    for slot in &mut procedure.slots {
        if let Storage::Weight(number) = slot {
            visit(number);
        }
    }
    for step in &mut procedure.steps {
        if let Step::Call(call) = step {
            call.bodies.iter_mut().for_each(|body| each_weight(body, visit));
        }
    }
}

impl TargetCode {
    /// The code's target. Every CPU level counts as [`Target::Cpu`].
    pub fn kind(&self) -> Target {
        self.target.parse().unwrap_or(Target::Cpu)
    }

    pub(crate) fn backend_name(&self) -> Option<&'static str> {
        ["cranelift", "llvm"].into_iter().find(|name| *name == self.backend)
    }

    pub(crate) fn load(&self) -> Result<Code> {
        Code::load(&self.objects, self.kernels).map_err(|error| match error {
            LoadError::Map(_) => Error::new(ErrorKind::Memory, error),
            _ => Error::bug(error),
        })
    }

    /// Links CPU code into a program that has the threads and native operators of `options`.
    ///
    /// # Safety
    ///
    /// - `self` must be the compiler's unchanged output, and `weights` those packed for it.
    /// - A procedure that was compiled with state bindings writes to its cache inputs. In each call
    ///   of the program, nothing else may read or write the elements of those tensors.
    pub unsafe fn link(&self, weights: Vec<Tensor>, options: &Options) -> Result<Program> {
        if !Cpu::from_name(&self.target).is_some_and(Cpu::runs_here) {
            let problem = format!("this machine cannot run code for {}", self.target);
            return Err(Error::new(ErrorKind::Options, problem));
        }
        let operators = options.operators.needed_by(&self.procedure)?;
        let code = self.load()?;
        // SAFETY: the host's CPU features were checked above. The caller vouches that the procedure
        // describes these kernels and weights, and that updated inputs are not shared.
        Ok(unsafe {
            Program::new(
                LoadedKernels::Cpu(code),
                (self, self.procedure.clone()),
                weights,
                operators,
                options,
            )
        }?)
    }
}

impl Image {
    /// The default target: the CPU if the image has code for one, and otherwise its GPU.
    pub fn target(&self) -> Target {
        self.targets.first().map_or(Target::Cpu, TargetCode::kind)
    }

    /// Merges a GPU's image into this one. The result has the code and the weights of both.
    pub fn joined(mut self, gpu: Self) -> Result<Self> {
        let [ours, theirs] = [&self, &gpu].map(|image| image.weights.memory.bytes());
        let (start, before) =
            (ours.len().next_multiple_of(AlignedBytes::ALIGN), self.weights.entries.len());
        let mut block = AlignedBytes::zeroed(start + theirs.len())?;
        block[..ours.len()].copy_from_slice(ours);
        block[start..].copy_from_slice(theirs);
        self.weights.memory = WeightMemory::Owned(Arc::new(block));
        let moved = |entry: WeightEntry| WeightEntry {
            range: start + entry.range.start..start + entry.range.end,
            ..entry
        };
        self.weights.entries.extend(gpu.weights.entries.into_iter().map(moved));
        for mut code in gpu.targets {
            each_weight(&mut code.procedure, &mut |number| *number += before);
            self.targets.push(code);
        }
        Ok(self)
    }

    /// The GPU code that `options` select, or `None` if they select the CPU.
    fn on_gpu(&self, options: &Options) -> Result<Option<&TargetCode>> {
        let asked = options.target.unwrap_or(self.target());
        let fits = |it: &&TargetCode| {
            it.kind() == asked || asked == Target::Cuda && it.kind().gpu().is_some()
        };
        let code = self.targets.iter().find(fits).ok_or_else(|| {
            let mut held: Vec<_> = self.targets.iter().map(|it| it.kind().to_string()).collect();
            held.dedup();
            let problem =
                format!("the artifact was compiled for {}, not for {asked}", held.join(" and "));
            Error::new(ErrorKind::Options, problem)
        })?;
        Ok((asked != Target::Cpu).then_some(code))
    }

    /// The code for the highest CPU level that this machine runs and `options` allow.
    pub fn best(&self, options: &Options) -> Result<&TargetCode> {
        let level = |code: &&TargetCode| Cpu::from_name(&code.target);
        let allowed = |cpu: Cpu| options.cpu.is_none_or(|limit| CpuSpec::of(limit).includes(cpu));
        let runs = |code: &&TargetCode| level(code).is_some_and(|it| it.runs_here() && allowed(it));
        self.targets.iter().filter(runs).max_by_key(level).ok_or_else(|| {
            let is_foreign = |cpu| CpuSpec::of(cpu).architecture != Architecture::HOST;
            let own = self.targets.iter().filter(|code| !level(code).is_some_and(is_foreign));
            let Some(least) = own.filter(|it| it.kind() == Target::Cpu).min_by_key(level) else {
                return self.wrong_architecture();
            };
            let least = &least.target;
            let features = Cpu::from_name(least).map_or("unknown", |cpu| CpuSpec::of(cpu).summary);
            let (who, limit) = match options.cpu.filter(|asked| asked.runs_here()) {
                Some(asked) => ("the options allow", asked.name()),
                None => ("this machine runs", Cpu::host().map_or("an unsupported CPU", Cpu::name)),
            };
            let problem = format!(
                "the code needs the CPU features of {least} ({features}), but {who} only {limit}; \
                 compile with --target-cpu for that too"
            );
            Error::new(ErrorKind::Options, problem)
        })
    }

    fn wrong_architecture(&self) -> Error {
        let held: Vec<&str> = self.targets.iter().map(|it| &*it.target).collect();
        let lowest = Architecture::HOST.levels().next().map_or("", Cpu::name);
        let problem = format!(
            "the artifact holds code for {}, but this machine is {}; compile with --target-cpu {lowest} \
             too, or with a higher level",
            held.join(", "),
            Cpu::host().map_or(crate::arch::NAME, Cpu::name),
        );
        Error::new(ErrorKind::Options, problem)
    }

    /// Links [`Image::best`], or loads the code and the weights onto the GPU.
    ///
    /// # Safety
    ///
    /// The image must be the compiler's unchanged output. Inputs that the program updates in place
    /// must not be shared during a call; see [`TargetCode::link`].
    pub unsafe fn link(&self, options: &Options) -> Result<Program> {
        let Some(code) = self.on_gpu(options)? else {
            self.weights.memory.use_huge_pages(false);
            // SAFETY: the caller's contract is that of `TargetCode::link`, for the image's own weights.
            return unsafe { self.best(options)?.link(self.weights.tensors()?, options) };
        };
        let gpu = match (code.kind().gpu(), &self.simulated) {
            // SAFETY: the caller vouches for the code, and `gpu` is the target that the code names.
            (Some(gpu), _) => unsafe { GpuProgram::load(code, gpu, options.device)? },
            (None, Some(gpu)) => GpuProgram::simulated(&**gpu),
            (None, None) => {
                return Err(Error::new(ErrorKind::File, format!("nothing runs {}", code.target)));
            }
        };
        let (mut procedure, mut first) = (code.procedure.clone(), self.weights.entries.len());
        each_weight(&mut procedure, &mut |number| first = first.min(*number));
        each_weight(&mut procedure, &mut |number| *number -= first);
        let operators = options.operators.needed_by(&code.procedure)?;
        let weights = gpu.upload(self.weights.memory.bytes(), &self.weights.entries[first..])?;
        // SAFETY: the caller vouches for the procedure and for the inputs that it updates. The device
        // holds this code's kernels, and its weights under the numbers that were just assigned.
        Ok(unsafe {
            Program::new(LoadedKernels::Gpu(gpu), (code, procedure), weights, operators, options)
        }?)
    }
}
