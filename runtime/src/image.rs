//! A program as the compiler leaves it, and linking it for this machine.
//!
//! The JIT, the disk cache and artifacts all come this way.

use std::ops::Range;
use std::sync::Arc;

use crate::unstable::TargetExt;
use anyshape_core::{AlignedBytes, DType, MappedFile, Tensor};
use anyshape_program::{Procedure, Step, Storage};
use anyshape_targets::{Cpu, CpuSpec};

use crate::code::{Code, LoadError};
use crate::cuda::GpuProgram;
use crate::cuda::driver::VirtualGpu;
use crate::program::{LoadedKernels, Program};
use crate::{Error, ErrorKind, Options, Result, Target};

/// Code for one or more targets, and the weights that all of them use.
pub struct Image {
    /// At most one for each level of CPU, and then at most one for a GPU.
    pub targets: Vec<TargetCode>,
    /// Packed.
    pub weights: Weights,
    /// What the simulator runs in place of PTX. An image that has this is never stored.
    pub simulated: Option<Arc<dyn VirtualGpu>>,
}

/// The steps and kernels for one target.
#[derive(Clone, Debug)]
pub struct TargetCode {
    /// The name of a [`Cpu`] or a [`Target`], which a later release may have added.
    pub target: String,
    /// How many the objects define.
    pub kernels: usize,
    /// ELF objects, or for a GPU modules of PTX.
    pub objects: Vec<Vec<u8>>,
    /// For a GPU, none, or what `ptxas` made of each module.
    pub cubins: Vec<Vec<u8>>,
    /// For a GPU, what each kernel asks of it.
    pub blocks: Vec<anyshape_program::Block>,
    /// The steps.
    pub procedure: Procedure,
}

/// Every weight, in one block.
#[derive(Clone)]
pub struct Weights {
    /// In the order of their numbers.
    pub entries: Vec<WeightEntry>,
    /// Their elements.
    pub memory: WeightMemory,
}

/// One weight.
#[derive(Clone, Debug)]
pub struct WeightEntry {
    /// Its element type.
    pub dtype: DType,
    /// Its sizes.
    pub shape: Vec<usize>,
    /// Its bytes within the block.
    pub range: Range<usize>,
}

/// The memory of the weights.
#[derive(Clone)]
pub enum WeightMemory {
    /// This process's own.
    Owned(Arc<AlignedBytes>),
    /// A file from this offset on, which processes share.
    Mapped(Arc<MappedFile>, usize),
}

impl WeightMemory {
    /// All of it.
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Owned(bytes) => bytes,
            Self::Mapped(map, start) => &map[*start..],
        }
    }
}

impl Weights {
    /// Each weight, sharing the block.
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

/// Gives `visit` the number of each weight that `procedure` or its bodies read.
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
    /// Its target, with every level of CPU as one.
    pub fn kind(&self) -> Target {
        self.target.parse().unwrap_or(Target::Cpu)
    }

    /// The program, with the threads and the operators of `options`.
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
        let code = Code::load(&self.objects, self.kernels).map_err(|error| match error {
            LoadError::Map(_) => Error::new(ErrorKind::Memory, error),
            _ => Error::bug(error),
        })?;
        // SAFETY: the host's CPU features were checked above. The caller vouches that the procedure
        // describes these kernels and weights, and that updated inputs are not shared.
        Ok(unsafe {
            Program::new(
                LoadedKernels::Cpu(code),
                self.procedure.clone(),
                weights,
                operators,
                options,
            )
        })
    }
}

impl Image {
    /// What runs unless the options name a target: the CPU, if it has code for one.
    pub fn target(&self) -> Target {
        self.targets.first().map_or(Target::Cpu, TargetCode::kind)
    }

    /// One image with the code and the weights of both.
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

    /// The machine for a GPU, if that is what `options` choose.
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

    /// The best code that this machine runs and `options` allow.
    pub fn best(&self, options: &Options) -> Result<&TargetCode> {
        let level = |code: &&TargetCode| Cpu::from_name(&code.target);
        let allowed = |cpu: Cpu| options.cpu.is_none_or(|limit| CpuSpec::of(limit).includes(cpu));
        let runs = |code: &&TargetCode| level(code).is_some_and(|it| it.runs_here() && allowed(it));
        self.targets.iter().filter(runs).max_by_key(level).ok_or_else(|| {
            let least = self.targets.iter().min_by_key(level).map_or("", |it| &it.target);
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

    /// Links [`Image::best`], or loads the code and the weights onto the GPU.
    ///
    /// # Safety
    ///
    /// The image must be the compiler's unchanged output. Inputs that the program updates in place
    /// must not be shared during a call; see [`TargetCode::link`].
    pub unsafe fn link(&self, options: &Options) -> Result<Program> {
        let Some(code) = self.on_gpu(options)? else {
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
        Ok(unsafe { Program::new(LoadedKernels::Gpu(gpu), procedure, weights, operators, options) })
    }
}
