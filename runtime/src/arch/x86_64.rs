//! Linking for x86-64: its ELF relocations, its jump stub, and the routines that code may import.

use object::elf;

use super::{Reference, Stub};
use crate::artifact::v1;

/// The machine type of the objects that can be loaded.
pub const ELF_MACHINE: object::Architecture = object::Architecture::X86_64;

/// The architecture's name in error messages.
pub const NAME: &str = "x86-64";

/// Fills the gaps between sections. It is `int3`, which traps.
pub const PADDING: u8 = 0xcc;

/// `jmp [rip + 2]`, padding, and the routine's address.
pub fn stub(address: usize) -> Stub {
    let jump = [0xff, 0x25, 2, 0, 0, 0, PADDING, PADDING];
    Stub { bytes: [jump, address.to_le_bytes()].concat(), got_offset: jump.len() }
}

/// What a relocation of this type refers to, or `None` if the type is not supported.
pub fn classify(r_type: u32) -> Option<Reference> {
    match r_type {
        elf::R_X86_64_PC32 | elf::R_X86_64_PLT32 => Some(Reference::Direct),
        elf::R_X86_64_GOTPCREL | elf::R_X86_64_GOTPCRELX | elf::R_X86_64_REX_GOTPCRELX => {
            Some(Reference::GotEntry)
        }
        _ => None,
    }
}

/// Applies a relocation to the start of `code`, which is `distance` bytes before its target.
/// Every supported type is a 32-bit displacement.
pub fn patch(_r_type: u32, code: &mut [u8], distance: i64) -> Result<(), &'static str> {
    let field = code.first_chunk_mut().ok_or("a relocation lies outside its section")?;
    *field = i32::try_from(distance).map_err(|_| "a target is too far")?.to_le_bytes();
    Ok(())
}

/// The address of the routine that machine code imports by this name, if this CPU can run it.
pub fn routine_address(name: &str) -> Option<usize> {
    v1::tiles::address_of(name)
}

#[cfg(test)]
mod tests {
    use anyshape_targets::{Architecture, Cpu, CpuSpec};

    use super::routine_address;

    #[test]
    fn every_routine_that_the_compiler_can_import_here_exists() {
        let specs = Cpu::ALL.iter().filter(|cpu| cpu.runs_here()).map(|&cpu| CpuSpec::of(cpu));
        for spec in specs.filter(|spec| spec.architecture == Architecture::X86_64) {
            for &(word, _) in spec.words {
                for symbol in spec.tiles.iter().map(|&shape| spec.tile_symbol(word, shape)) {
                    assert!(routine_address(&symbol).is_some(), "{symbol} is missing");
                }
            }
        }
    }
}
