//! What the loader needs to know about the instruction set of the host.
//!
//! Each architecture has one module with the same items. A program runs in the process that loads
//! it, so the module is chosen when the runtime is built.

#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
#[cfg_attr(target_arch = "aarch64", path = "aarch64/mod.rs")]
mod host;
pub use host::*;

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

#[cfg(test)]
mod tests {
    use anyshape_targets::{Architecture, CpuSpec};

    #[test]
    fn every_routine_that_the_compiler_can_import_here_exists() {
        for spec in Architecture::HOST.levels().filter(|cpu| cpu.runs_here()).map(CpuSpec::of) {
            for &(word, _) in spec.words {
                for symbol in spec.tiles_of(word).map(|shape| spec.tile_symbol(word, shape)) {
                    assert!(super::routine_address(&symbol).is_some(), "{symbol} is missing");
                }
            }
        }
    }
}
