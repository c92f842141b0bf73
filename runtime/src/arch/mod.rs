//! What the loader needs to know about the instruction set of the host.
//!
//! Each architecture has one module with the same items. A program runs in the process that loads
//! it, so the module is chosen when the runtime is built.

#[cfg(target_arch = "x86_64")]
mod x86_64;
#[cfg(target_arch = "x86_64")]
pub use x86_64::*;

/// What an ELF relocation refers to.
pub enum Reference {
    /// The symbol itself, or for an imported routine the stub that jumps to it.
    Direct,
    /// The entry in the global offset table (GOT) that holds an imported routine's address.
    GotEntry,
}

/// Code that jumps to an imported routine, which may be too far away for a relative call.
pub struct Stub {
    pub bytes: Vec<u8>,
    /// Where in `bytes` the routine's address is. That word also serves as its GOT entry.
    pub got_offset: usize,
}
