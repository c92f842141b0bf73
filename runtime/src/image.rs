//! A program as the compiler leaves it, and linking it for this machine.
//!
//! The JIT, the disk cache and artifacts all come this way.

use std::ops::Range;
use std::sync::Arc;

use anyshape_ir::loops::{self, Nest};
use anyshape_ir::program::Procedure;
use anyshape_ir::{AlignedBytes, Cpu, DType, Tensor};
use memmap2::Mmap;

use crate::code::{Code, LoadError};
use crate::cuda::{self, Accelerator};
use crate::program::{Engine, Program};
use crate::{Error, ErrorKind, Options, Result, Target};

/// Code for one or more targets, and the weights that all of them use.
pub struct Image {
    /// At most one for each target.
    pub machines: Vec<Machine>,
    /// Packed.
    pub weights: Weights,
    /// What the simulator runs in place of PTX. An image that has them is never stored.
    pub nests: Option<Vec<Nest>>,
}

/// The steps and kernels for one target.
#[derive(Clone, Debug)]
pub struct Machine {
    /// The name of a [`Cpu`] or a [`Target`], which a later release may have added.
    pub target: String,
    /// How many the objects define.
    pub kernels: usize,
    /// ELF objects, or for a GPU one module of PTX.
    pub objects: Vec<Vec<u8>>,
    /// For a GPU, what each kernel asks of it.
    pub blocks: Vec<loops::Block>,
    /// The steps.
    pub procedure: Procedure,
}

/// Every weight, in one block.
#[derive(Clone)]
pub struct Weights {
    /// In the order of their numbers.
    pub places: Vec<Place>,
    /// Their elements.
    pub block: Block,
}

/// One weight.
#[derive(Clone, Debug)]
pub struct Place {
    /// Its element type.
    pub dtype: DType,
    /// Its sizes.
    pub shape: Vec<usize>,
    /// Its bytes within the block.
    pub range: Range<usize>,
}

/// The memory of the weights.
#[derive(Clone)]
pub enum Block {
    /// This process's own.
    Owned(Arc<AlignedBytes>),
    /// A file from this offset on, which processes share.
    Mapped(Arc<Mmap>, usize),
}

impl Block {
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
        let tensor = |Place { dtype, shape, range }: &Place| match &self.block {
            Block::Owned(block) => Tensor::part(*dtype, shape, block.clone(), range.clone()),
            Block::Mapped(map, start) => {
                Tensor::mapped(*dtype, shape, map.clone(), start + range.start..start + range.end)
            }
        };
        Ok(self.places.iter().map(tensor).collect::<Result<_, _>>()?)
    }
}

impl Machine {
    /// The program, with the threads and the operators of `options`.
    ///
    /// # Safety
    ///
    /// It must be as the compiler made it, for these `weights` and a CPU that this machine has.
    pub unsafe fn link(&self, weights: Vec<Tensor>, options: &Options) -> Result<Program> {
        let operators = options.operators.needed_by(&self.procedure)?;
        let code = Code::load(&self.objects, self.kernels).map_err(|error| match error {
            LoadError::Map(_) => Error::new(ErrorKind::Memory, error),
            _ => Error::bug(error),
        })?;
        // SAFETY: as the caller promises.
        Ok(unsafe {
            Program::new(Engine::Cpu(code), self.procedure.clone(), weights, operators, options)
        })
    }
}

impl Image {
    /// What the code is for. An image for a GPU has only that code.
    pub fn target(&self) -> Target {
        self.machines.first().and_then(|machine| machine.target.parse().ok()).unwrap_or(Target::Cpu)
    }

    /// The best code that this machine runs and `options` allow.
    pub fn best(&self, options: &Options) -> Result<&Machine> {
        let level = |machine: &&Machine| Cpu::from_name(&machine.target);
        let allowed = |cpu: Cpu| options.cpu.is_none_or(|limit| limit.includes(cpu));
        let runs =
            |machine: &&Machine| level(machine).is_some_and(|it| it.runs_here() && allowed(it));
        self.machines.iter().filter(runs).max_by_key(level).ok_or_else(|| {
            let least = self.machines.iter().min_by_key(level).map_or("", |it| &it.target);
            let features = Cpu::from_name(least).map_or("unknown", Cpu::features);
            let (who, limit) = match options.cpu.filter(|asked| asked.runs_here()) {
                Some(asked) => ("the options allow", asked.name()),
                None => ("this machine runs", Cpu::host().map_or("no x86-64 level", Cpu::name)),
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
    /// The image must be as the compiler made it.
    pub unsafe fn link(&self, options: &Options) -> Result<Program> {
        let target = self.target();
        if target == Target::Cpu {
            // SAFETY: as the caller promises, and this machine has the CPU.
            return unsafe { self.best(options)?.link(self.weights.tensors()?, options) };
        }
        if let Some(needed) = target.gpu()
            && let found = cuda::host_gpu()?
            && found < needed
        {
            let problem = format!("the code is for {target}, but this GPU runs only cuda:{found}");
            return Err(Error::new(ErrorKind::Device, problem));
        }
        let machine = &self.machines[0];
        let operators = options.operators.needed_by(&machine.procedure)?;
        // SAFETY: as the caller promises.
        let gpu = unsafe { Accelerator::open(machine, self.nests.as_deref())? };
        let weights = gpu.upload(&self.weights)?;
        // SAFETY: likewise, and the device has these kernels and weights.
        Ok(unsafe {
            Program::new(Engine::Gpu(gpu), machine.procedure.clone(), weights, operators, options)
        })
    }
}
