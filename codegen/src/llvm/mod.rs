//! The LLVM back end.
//!
//! Schedules have done the tiling and the vectorising, so few passes run. No instruction has a
//! fast-math flag, and none becomes a call to a library.

mod builder;
mod gpu;
mod kernel;
mod library;
mod memory;
mod ops;
mod symbols;
mod tile;
#[cfg(windows)]
mod unused;
mod wgmma;

use std::collections::BTreeSet;

use anyshape_core::exit;
use anyshape_core::parallel;
use anyshape_targets::{CpuSpec, Gpu, GpuSpec};
use inkwell::OptimizationLevel;
use inkwell::builder::BuilderError;
use inkwell::context::Context;
use inkwell::module::Module;
use inkwell::passes::PassBuilderOptions;
use inkwell::targets::{CodeModel, FileType, RelocMode, Target, TargetMachine, TargetTriple};

pub(crate) use builder::{Emitted, IrBuilder, IrValue};
pub use library::is_off;
pub(crate) use library::{ADVICE, open};

use crate::{Backend, Error, Kernel, arch};
use tile::Microkernel;

/// The optimisation passes for a CPU. A matmul runs as fast as with `default<O3>`, and compiles in
/// under half the time. Inlining comes last so that the other passes see the `noalias` parameters
/// of each kernel's body.
const PASSES: &str = "function(mem2reg,early-cse,instcombine<no-verify-fixpoint>,simplifycfg,\
                      loop-mssa(licm)),always-inline";

/// The optimisation passes for a GPU. They keep vectors only in loads and stores, and leave the
/// rest of the optimising to ptxas.
const GPU_PASSES: &str = "function(mem2reg,nvvm-intr-range,scalarizer,early-cse,\
                          instcombine<no-verify-fixpoint>,simplifycfg,loop-mssa(licm))";

const GPU_TRIPLE: &str = "nvptx64-nvidia-cuda";

/// A function to compile.
enum Unit<'n> {
    Kernel(Kernel<'n>),
    /// Compiled once for the whole program: the loader links the calls from other objects.
    Microkernel(Microkernel),
}

impl Unit<'_> {
    fn size(&self) -> usize {
        match self {
            Self::Kernel(kernel) => kernel.size(),
            Self::Microkernel(microkernel) => microkernel.size(),
        }
    }
}

pub(crate) fn compile(
    cpu: &'static CpuSpec,
    kernels: &[Kernel<'_>],
) -> Result<Vec<Vec<u8>>, Error> {
    in_batches(&units(cpu, kernels), Unit::size, |batch| {
        let (context, machine) = (Context::create(), cpu_machine(cpu)?);
        let module = for_cpu(&context, &machine, cpu, batch)?;
        let object = machine.write_to_memory_buffer(&module, FileType::Object).map_err(failed)?;
        Ok(object.as_slice().to_vec())
    })
}

pub(crate) fn listing(cpu: &'static CpuSpec, kernels: &[Kernel<'_>]) -> Result<String, Error> {
    open()?;
    let (context, machine) = (Context::create(), cpu_machine(cpu)?);
    Ok(for_cpu(&context, &machine, cpu, &units(cpu, kernels))?.print_to_string().to_string())
}

pub(crate) fn ptx(gpu: Gpu, kernels: &[Kernel<'_>]) -> Result<Vec<String>, Error> {
    in_batches(kernels, Kernel::size, |batch| {
        let (context, machine) = (Context::create(), gpu_machine(gpu)?);
        let module = for_gpu(&context, &machine, gpu, batch)?;
        let text = machine.write_to_memory_buffer(&module, FileType::Assembly).map_err(failed)?;
        Ok(String::from_utf8_lossy(text.as_slice()).trim_end_matches('\0').to_owned())
    })
}

pub(crate) fn gpu_listing(gpu: Gpu, kernels: &[Kernel<'_>]) -> Result<String, Error> {
    open()?;
    let (context, machine) = (Context::create(), gpu_machine(gpu)?);
    Ok(for_gpu(&context, &machine, gpu, kernels)?.print_to_string().to_string())
}

/// Runs `work` on batches of `items` in parallel. The process exits only between batches.
fn in_batches<T: Sync, R: Send>(
    items: &[T],
    size: fn(&T) -> usize,
    work: impl Fn(&[T]) -> Result<R, Error> + Sync,
) -> Result<Vec<R>, Error> {
    open()?;
    parallel::map_batches(items, size, |batch| {
        exit::delayed(|| work(batch)).ok_or(Error::Exiting)?
    })
}

fn units<'n>(cpu: &CpuSpec, kernels: &[Kernel<'n>]) -> Vec<Unit<'n>> {
    let callers = kernels.iter().filter(|_| arch::of(cpu).llvm_multiply_add().is_some());
    let called: BTreeSet<_> = callers.flat_map(|k| Microkernel::called_by(k.nest)).collect();
    let kernels = kernels.iter().copied().map(Unit::Kernel);
    kernels.chain(called.into_iter().map(Unit::Microkernel)).collect()
}

fn machine(triple: &str, name: &str, features: &str) -> Result<TargetMachine, Error> {
    let (triple, level) = (TargetTriple::create(triple), OptimizationLevel::Default);
    Target::from_triple(&triple)
        .map_err(failed)?
        .create_target_machine(&triple, name, features, level, RelocMode::PIC, CodeModel::Small)
        .ok_or_else(|| failed(format!("it cannot target {name}")))
}

fn cpu_machine(cpu: &'static CpuSpec) -> Result<TargetMachine, Error> {
    let (name, features) = arch::of(cpu).llvm_machine(cpu);
    machine(cpu.architecture.triple(), name, &features)
}

fn gpu_machine(gpu: Gpu) -> Result<TargetMachine, Error> {
    // CUDA 12.n reads PTX 8.n.
    machine(GPU_TRIPLE, gpu.name(), &format!("+ptx8{}", GpuSpec::of(gpu).cuda_version[1]))
}

fn for_cpu<'c>(
    context: &'c Context,
    machine: &TargetMachine,
    cpu: &'static CpuSpec,
    units: &[Unit<'_>],
) -> Result<Module<'c>, Error> {
    optimised(context, machine, PASSES, |code| {
        units.iter().try_for_each(|unit| match unit {
            Unit::Kernel(kernel) => kernel::emit(code, cpu, *kernel),
            Unit::Microkernel(microkernel) => microkernel.emit(code, cpu),
        })
    })
}

fn for_gpu<'c>(
    context: &'c Context,
    machine: &TargetMachine,
    gpu: Gpu,
    kernels: &[Kernel<'_>],
) -> Result<Module<'c>, Error> {
    optimised(context, machine, GPU_PASSES, |code| {
        kernels.iter().try_for_each(|&kernel| gpu::emit(code, gpu, kernel))
    })
}

fn optimised<'c>(
    context: &'c Context,
    machine: &TargetMachine,
    passes: &str,
    emit: impl FnOnce(&IrBuilder<'c>) -> Result<(), Error>,
) -> Result<Module<'c>, Error> {
    let module = context.create_module("anyshape");
    module.set_triple(&machine.get_triple());
    module.set_data_layout(&machine.get_target_data().get_data_layout());
    let code = IrBuilder { context, module, builder: context.create_builder() };
    emit(&code)?;
    // On invalid IR, LLVM would abort the process or emit wrong code.
    code.module.verify().map_err(failed)?;
    code.module.run_passes(passes, machine, PassBuilderOptions::create()).map_err(failed)?;
    Ok(code.module)
}

fn failed(error: impl ToString) -> Error {
    Error::Backend(Backend::Llvm, error.to_string())
}

impl From<BuilderError> for Error {
    fn from(error: BuilderError) -> Self {
        failed(error)
    }
}
