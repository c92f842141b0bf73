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

/// What a relocation makes of the 32 bits at offset `site` of the image, or `None` if `target` is too far.
/// Every supported type is a displacement.
pub fn patch(_r_type: u32, _bits: u32, site: i64, target: i64) -> Option<u32> {
    i32::try_from(target.checked_sub(site)?).ok().map(i32::cast_unsigned)
}

/// Does nothing: an x86 CPU keeps its instruction cache coherent.
pub fn flush_instruction_cache(_code: &[u8]) {}

/// The address of the routine that machine code imports by this name, if this CPU can run it.
pub fn routine_address(name: &str) -> Option<usize> {
    v1::tiles::address_of(name)
}
