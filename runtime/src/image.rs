//! A program as the compiler leaves it, and linking it for this machine.
//!
//! The JIT, the disk cache and artifacts all come this way.

use std::ops::Range;
use std::sync::Arc;

use anyshape_core::{AlignedBytes, DType, Tensor};
use anyshape_program::{Procedure, Step, Storage};
use anyshape_targets::{Cpu, CpuSpec};
use memmap2::Mmap;

use crate::code::{Code, LoadError};
use crate::cuda::Accelerator;
use crate::cuda::driver::VirtualGpu;
use crate::program::{Engine, Program};
use crate::{Error, ErrorKind, Options, Result, Target};

/// Code for one or more targets, and the weights that all of them use.
pub struct Image {
    /// At most one for each level of CPU, and then at most one for a GPU.
    pub machines: Vec<Machine>,
    /// Packed.
    pub weights: Weights,
    /// What the simulator runs in place of PTX. An image that has this is never stored.
    pub simulated: Option<Arc<dyn VirtualGpu>>,
}

/// The steps and kernels for one target.
#[derive(Clone, Debug)]
pub struct Machine {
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

impl Machine {
    /// Its target, with every level of CPU as one.
    pub fn kind(&self) -> Target {
        self.target.parse().unwrap_or(Target::Cpu)
    }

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
    /// What runs unless the options name a target: the CPU, if it has code for one.
    pub fn target(&self) -> Target {
        self.machines.first().map_or(Target::Cpu, Machine::kind)
    }

    /// One image with the code and the weights of both.
    pub fn joined(mut self, gpu: Self) -> Result<Self> {
        let [ours, theirs] = [&self, &gpu].map(|image| image.weights.block.bytes());
        let (start, before) =
            (ours.len().next_multiple_of(AlignedBytes::ALIGN), self.weights.places.len());
        let mut block = AlignedBytes::zeroed(start + theirs.len())?;
        block[..ours.len()].copy_from_slice(ours);
        block[start..].copy_from_slice(theirs);
        self.weights.block = Block::Owned(Arc::new(block));
        let moved = |place: Place| Place {
            range: start + place.range.start..start + place.range.end,
            ..place
        };
        self.weights.places.extend(gpu.weights.places.into_iter().map(moved));
        for mut machine in gpu.machines {
            each_weight(&mut machine.procedure, &mut |number| *number += before);
            self.machines.push(machine);
        }
        Ok(self)
    }

    /// The machine for a GPU, if that is what `options` choose.
    fn on_gpu(&self, options: &Options) -> Result<Option<&Machine>> {
        let asked = options.target.unwrap_or(self.target());
        let fits = |it: &&Machine| {
            it.kind() == asked || asked == Target::Cuda && it.kind().gpu().is_some()
        };
        let machine = self.machines.iter().find(fits).ok_or_else(|| {
            let mut held: Vec<_> = self.machines.iter().map(|it| it.kind().to_string()).collect();
            held.dedup();
            let problem =
                format!("the artifact was compiled for {}, not for {asked}", held.join(" and "));
            Error::new(ErrorKind::Options, problem)
        })?;
        Ok((asked != Target::Cpu).then_some(machine))
    }

    /// The best code that this machine runs and `options` allow.
    pub fn best(&self, options: &Options) -> Result<&Machine> {
        let level = |machine: &&Machine| Cpu::from_name(&machine.target);
        let allowed = |cpu: Cpu| options.cpu.is_none_or(|limit| CpuSpec::of(limit).includes(cpu));
        let runs =
            |machine: &&Machine| level(machine).is_some_and(|it| it.runs_here() && allowed(it));
        self.machines.iter().filter(runs).max_by_key(level).ok_or_else(|| {
            let least = self.machines.iter().min_by_key(level).map_or("", |it| &it.target);
            let features = Cpu::from_name(least).map_or("unknown", |cpu| CpuSpec::of(cpu).summary);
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
        let Some(machine) = self.on_gpu(options)? else {
            // SAFETY: as the caller promises, and this machine has the CPU.
            return unsafe { self.best(options)?.link(self.weights.tensors()?, options) };
        };
        let gpu = match (machine.kind().gpu(), &self.simulated) {
            // SAFETY: as the caller promises.
            (Some(gpu), _) => unsafe { Accelerator::load(machine, gpu, options.device)? },
            (None, Some(gpu)) => Accelerator::simulated(&**gpu),
            (None, None) => {
                return Err(Error::new(
                    ErrorKind::File,
                    format!("nothing runs {}", machine.target),
                ));
            }
        };
        let (mut procedure, mut first) = (machine.procedure.clone(), self.weights.places.len());
        each_weight(&mut procedure, &mut |number| first = first.min(*number));
        each_weight(&mut procedure, &mut |number| *number -= first);
        let operators = options.operators.needed_by(&machine.procedure)?;
        let weights = gpu.upload(self.weights.block.bytes(), &self.weights.places[first..])?;
        // SAFETY: likewise, and the device has these kernels and weights.
        Ok(unsafe { Program::new(Engine::Gpu(gpu), procedure, weights, operators, options) })
    }
}
