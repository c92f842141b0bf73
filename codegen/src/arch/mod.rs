//! What the back ends need to know about a CPU's instruction set, beyond its [`CpuSpec`].
//!
//! A new architecture is one more module that implements [`Isa`], and its arms in the two functions
//! here; CONTRIBUTING.md lists the other places. A new CPU of a known architecture needs nothing here.

mod x86_64;

use anyshape_loops::Dot;
use anyshape_targets::{Architecture, CpuSpec};
use cranelift_codegen::settings::SetResult;
use cranelift_codegen::{ir as clif, isa};
use cranelift_frontend::FunctionBuilder;
#[cfg(target_arch = "x86_64")]
pub(crate) use x86_64::jump_through;

use crate::llvm::{Emitted, IrBuilder, IrValue};

/// The parts of code generation that differ between instruction sets.
pub(crate) trait Isa {
    /// Enables the instructions of `cpu` in Cranelift's settings.
    fn configure_cranelift(&self, cpu: &CpuSpec, settings: &mut isa::Builder) -> SetResult<()>;

    /// The type as which Cranelift must load a `vector` from an address that may be unaligned.
    fn cranelift_load_type(&self, cpu: &CpuSpec, vector: clif::Type) -> clif::Type;

    /// Emits an integer dot product of 128-bit vectors. The operands are two factors and the sum.
    fn cranelift_dot(
        &self,
        builder: &mut FunctionBuilder<'_>,
        kind: Dot,
        operands: [clif::Value; 3],
    ) -> clif::Value;

    /// Registers LLVM's back end for the architecture.
    fn initialize_llvm(&self);

    /// Emits an integer dot product of vectors with `lanes` 32-bit words. The operands are two
    /// factors and the sum.
    fn llvm_dot<'c>(
        &self,
        code: &IrBuilder<'c>,
        kind: Dot,
        lanes: u16,
        operands: [IrValue<'c>; 3],
    ) -> Emitted<'c>;

    /// The features that only tune LLVM's choice of instructions.
    fn llvm_tuning(&self) -> &'static str;

    /// Emits [`Dot::Shorts`] on the widest vectors of `cpu`, in one instruction if it has one.
    fn llvm_int16_dot<'c>(
        &self,
        code: &IrBuilder<'c>,
        cpu: &CpuSpec,
        operands: [IrValue<'c>; 3],
    ) -> Emitted<'c>;

    /// Emits a dot product of bf16 pairs that adds to f32 sums, with operands as for `llvm_dot`.
    fn llvm_bf16_dot<'c>(
        &self,
        code: &IrBuilder<'c>,
        lanes: u16,
        operands: [IrValue<'c>; 3],
    ) -> Emitted<'c>;

    /// Decodes machine code into the byte range and the assembly text of each instruction.
    fn disassemble(&self, code: &[u8]) -> Vec<(std::ops::Range<u64>, String)>;
}

/// The instruction set of `cpu`.
pub(crate) fn of(cpu: &CpuSpec) -> &'static dyn Isa {
    match cpu.architecture {
        Architecture::X86_64 => &x86_64::X86_64,
    }
}

/// The instruction set of an object file, if it is one that code is generated for.
pub(crate) fn of_object(machine: object::Architecture) -> Option<&'static dyn Isa> {
    match machine {
        object::Architecture::X86_64 => Some(&x86_64::X86_64),
        _ => None,
    }
}
