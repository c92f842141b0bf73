//! Turns loop nests into machine code. It decides nothing: schedules have chosen tiles and vectors.
//!
//! Both back ends write position-independent ELF objects, which `anyshape-runtime` loads, and both
//! give the same bits as [`Nest::interpret`]. For a GPU, LLVM writes PTX.
//!
//! This crate is internal. Its interface changes without notice; use `anyshape` instead.

mod arch;
mod cranelift;
mod disassemble;
mod llvm;
mod routine;

use anyshape_loops::Nest;
use anyshape_targets::{Cpu, CpuSpec, Gpu};

pub use disassemble::disassemble;
pub use llvm::is_off as is_llvm_off;

/// The code generator for a CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Backend {
    /// Cranelift, which is built in and compiles quickly. Its vectors have 128 bits, and register
    /// tiles call routines in the runtime.
    Cranelift,
    /// LLVM, which is opened at run time. Its vectors have the CPU's full width.
    Llvm,
}

impl Backend {
    /// How many `f32` values the back end keeps in one register. Any other lane count works, but is
    /// slower.
    pub fn lanes(self, cpu: Cpu) -> u16 {
        match self {
            Self::Cranelift => cranelift::LANES,
            Self::Llvm => CpuSpec::of(cpu).lanes,
        }
    }
}

/// Why code generation failed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No usable libLLVM was found.
    #[error(
        "cannot use LLVM: {0}\n  \
         anyshape needs libLLVM 22. {advice}.\n  \
         Set ANYSHAPE_LLVM to the library's path, or for a CPU use the Cranelift back end",
        advice = llvm::ADVICE
    )]
    NoLlvm(String),
    /// A nest breaks a rule of the loop IR.
    #[error("compiler bug: kernel {kernel} is not valid: {why}")]
    InvalidNest {
        /// The nest's position.
        kernel: usize,
        /// What the verifier said.
        why: String,
    },
    /// A back end rejected the IR that it was given.
    #[error("compiler bug: {0:?} failed: {1}")]
    Backend(Backend, String),
    /// LLVM can no longer be used.
    #[error("the process is exiting")]
    Exiting,
    /// The bytes to disassemble are not an object.
    #[error("cannot read the compiled code: {0}")]
    InvalidObject(String),
}

/// Compiles `nests` to objects that together define `kernel_0`, `kernel_1` and so on.
///
/// The work is spread over the machine's cores, and the bytes do not depend on how many it has.
pub fn compile(backend: Backend, cpu: Cpu, nests: &[Nest]) -> Result<Vec<Vec<u8>>, Error> {
    let kernels = verified(nests, |nest| nest.verify_for(cpu))?;
    match backend {
        Backend::Cranelift => cranelift::compile(CpuSpec::of(cpu), &kernels),
        Backend::Llvm => llvm::compile(CpuSpec::of(cpu), &kernels),
    }
}

/// The back end's own IR for `nests`: CLIF, or LLVM IR after its passes.
pub fn listing(backend: Backend, cpu: Cpu, nests: &[Nest]) -> Result<String, Error> {
    let kernels = verified(nests, |nest| nest.verify_for(cpu))?;
    match backend {
        Backend::Cranelift => cranelift::listing(CpuSpec::of(cpu), &kernels),
        Backend::Llvm => llvm::listing(CpuSpec::of(cpu), &kernels),
    }
}

/// Compiles `nests` to modules of PTX, as [`compile`] does to objects.
pub fn ptx(gpu: Gpu, nests: &[Nest]) -> Result<Vec<String>, Error> {
    llvm::ptx(gpu, &verified(nests, |nest| nest.verify_for_gpu(gpu))?)
}

/// The LLVM IR that [`ptx`] comes from.
pub fn gpu_listing(gpu: Gpu, nests: &[Nest]) -> Result<String, Error> {
    llvm::gpu_listing(gpu, &verified(nests, |nest| nest.verify_for_gpu(gpu))?)
}

/// Opens libLLVM, or says why [`Backend::Llvm`] cannot be used. Only the first call searches.
///
/// `ANYSHAPE_LLVM` names the library, and `none` turns it off. Without that, the search covers
/// the program's own folder, the rustc that built this crate, the system's libraries and the rustc on `PATH`.
pub fn open_llvm() -> Result<(), Error> {
    llvm::open()
}

/// A verified nest and its place in the program.
#[derive(Clone, Copy)]
struct Kernel<'n> {
    index: usize,
    nest: &'n Nest,
}

impl Kernel<'_> {
    /// The number of statements, which estimates the time to compile the kernel.
    fn size(&self) -> usize {
        let mut statements = 0;
        self.nest.walk(|_| statements += 1);
        statements
    }
}

fn verified(
    nests: &[Nest],
    verify: impl Fn(&Nest) -> Result<(), String>,
) -> Result<Vec<Kernel<'_>>, Error> {
    let check = |(index, nest)| match verify(nest) {
        Ok(()) => Ok(Kernel { index, nest }),
        Err(why) => Err(Error::InvalidNest { kernel: index, why }),
    };
    nests.iter().enumerate().map(check).collect()
}
