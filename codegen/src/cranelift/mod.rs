//! The Cranelift back end.
//!
//! Four lanes of `f32`, `i32`, `u32` or `bool` are *packed* in one 128-bit register. Any other
//! vector is split into scalars.

mod kernel;
mod memory;
mod packed;
mod scalar;

use anyshape_core::parallel;
use anyshape_program::kernel_symbol;
use anyshape_targets::CpuSpec;
use cranelift_codegen::ir::UserFuncName;
use cranelift_codegen::settings::{self, Configurable};
use cranelift_codegen::{Context, isa};
use cranelift_module::{Linkage, Module, default_libcall_names};
use cranelift_object::{ObjectBuilder, ObjectModule};
pub(crate) use scalar::bitcast;

use crate::{Backend, Error, Kernel, arch};

/// The lanes of a packed vector.
pub(crate) const LANES: u16 = 4;

pub(crate) fn compile(
    cpu: &'static CpuSpec,
    kernels: &[Kernel<'_>],
) -> Result<Vec<Vec<u8>>, Error> {
    parallel::map_batches(kernels, Kernel::size, |batch| {
        let mut module = module(cpu)?;
        for kernel in batch {
            let mut context = Context::for_function(kernel::emit(&mut module, cpu, kernel.nest)?);
            let (name, signature) = (kernel_symbol(kernel.index), &context.func.signature);
            let id = module.declare_function(&name, Linkage::Export, signature).map_err(failed)?;
            module.define_function(id, &mut context).map_err(failed)?;
        }
        module.finish().emit().map_err(failed)
    })
}

pub(crate) fn listing(cpu: &'static CpuSpec, kernels: &[Kernel<'_>]) -> Result<String, Error> {
    let mut module = module(cpu)?;
    let texts = kernels.iter().map(|kernel| {
        let mut function = kernel::emit(&mut module, cpu, kernel.nest)?;
        function.name = UserFuncName::testcase(kernel_symbol(kernel.index));
        Ok(function.to_string())
    });
    Ok(texts.collect::<Result<Vec<_>, Error>>()?.join("\n"))
}

fn module(cpu: &'static CpuSpec) -> Result<ObjectModule, Error> {
    let mut flags = settings::builder();
    for (name, value) in [
        ("opt_level", "speed"),
        ("is_pic", "true"),
        ("unwind_info", "false"),
        ("enable_probestack", "true"),
        ("probestack_strategy", "inline"),
        ("enable_verifier", if cfg!(debug_assertions) { "true" } else { "false" }),
    ] {
        flags.set(name, value).map_err(failed)?;
    }
    let mut target = isa::lookup_by_name(cpu.architecture.triple()).map_err(failed)?;
    arch::of(cpu).configure_cranelift(cpu, &mut target).map_err(failed)?;
    let target = target.finish(settings::Flags::new(flags)).map_err(failed)?;
    let builder = ObjectBuilder::new(target, "anyshape", default_libcall_names());
    Ok(ObjectModule::new(builder.map_err(failed)?))
}

/// Cranelift's errors keep their details out of `Display`.
fn failed(error: impl std::fmt::Debug) -> Error {
    Error::Backend(Backend::Cranelift, format!("{error:?}"))
}
