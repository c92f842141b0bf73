//! Linking for AArch64: its ELF relocations, its jump stub, and the routines that code may import.

mod matrices;
mod tiles;

use object::elf;
pub use tiles::address_of as routine_address;

use super::{Reference, Stub};

/// The machine type of the objects that can be loaded.
pub const ELF_MACHINE: object::Architecture = object::Architecture::Aarch64;

/// The architecture's name in error messages.
pub const NAME: &str = "AArch64";

/// Fills the gaps between sections. Four of them are `udf`, which traps.
pub const PADDING: u8 = 0;

/// `ldr x16, .+8`, `br x16`, and the routine's address.
pub fn stub(address: usize) -> Stub {
    let jump = [0x5800_0050u32, 0xd61f_0200].map(u32::to_le_bytes).concat();
    Stub { got_offset: jump.len(), bytes: [&jump[..], &address.to_le_bytes()].concat() }
}

/// Where a relocation puts its target.
enum Field {
    /// A whole word, which holds the distance.
    Word,
    /// A branch, which holds the distance in instructions.
    Branch,
    /// An `adrp`, which holds the distance in pages of 4 KB, whatever size the system's pages have.
    Page,
    /// The offset within such a page, divided by 2 to this power.
    WithinPage(u32),
}

fn describe(r_type: u32) -> Option<(Reference, Field)> {
    use Reference::{Direct, GotEntry};
    Some(match r_type {
        elf::R_AARCH64_PREL32 => (Direct, Field::Word),
        elf::R_AARCH64_CALL26 | elf::R_AARCH64_JUMP26 => (Direct, Field::Branch),
        elf::R_AARCH64_ADR_PREL_PG_HI21 => (Direct, Field::Page),
        elf::R_AARCH64_ADD_ABS_LO12_NC | elf::R_AARCH64_LDST8_ABS_LO12_NC => {
            (Direct, Field::WithinPage(0))
        }
        elf::R_AARCH64_LDST16_ABS_LO12_NC => (Direct, Field::WithinPage(1)),
        elf::R_AARCH64_LDST32_ABS_LO12_NC => (Direct, Field::WithinPage(2)),
        elf::R_AARCH64_LDST64_ABS_LO12_NC => (Direct, Field::WithinPage(3)),
        elf::R_AARCH64_LDST128_ABS_LO12_NC => (Direct, Field::WithinPage(4)),
        elf::R_AARCH64_ADR_GOT_PAGE => (GotEntry, Field::Page),
        elf::R_AARCH64_LD64_GOT_LO12_NC => (GotEntry, Field::WithinPage(3)),
        _ => return None,
    })
}

/// What a relocation of this type refers to, or `None` if the type is not supported.
pub fn classify(r_type: u32) -> Option<Reference> {
    describe(r_type).map(|(reference, _)| reference)
}

/// What a relocation makes of the 32 `bits` at offset `site` of the image, or `None` if they cannot hold
/// `target`.
pub fn patch(r_type: u32, bits: u32, site: i64, target: i64) -> Option<u32> {
    const PAGE: i64 = 1 << 12;
    const IS_ADRP: u32 = 1 << 31;
    // The low `width` bits of `value` in units of 2 to the power `scale`, if that loses nothing.
    let fit = |value: i64, scale: u32, width: u32| {
        let (units, unused) = (value >> scale, 64 - width);
        (units << unused >> unused << scale == value)
            .then(|| units as u32 & u32::MAX >> (32 - width))
    };
    let adr = |field: u32| bits & 0x9f00_001f | (field & 3) << 29 | field >> 2 << 5;
    match describe(r_type)?.1 {
        Field::Word => fit(target.checked_sub(site)?, 0, 32),
        Field::Branch => Some(bits & 0xfc00_0000 | fit(target.checked_sub(site)?, 2, 26)?),
        Field::Page => {
            let page = target & -PAGE;
            // On a Cortex-A53 an `adrp` at the end of a page can give a later load a wrong address (erratum
            // 843419). The linker's usual remedy is an `adr` of the same page, where that reaches it.
            match fit(page.checked_sub(site)?, 0, 21).filter(|_| site % PAGE >= PAGE - 8) {
                Some(near) => Some(adr(near) & !IS_ADRP),
                None => fit(page.checked_sub(site & -PAGE)?, 12, 21).map(adr),
            }
        }
        Field::WithinPage(scale) => {
            Some(bits & !(0xfff << 10) | fit(target & (PAGE - 1), scale, 13)? << 10)
        }
    }
}

/// Makes all cores fetch `code` as it was just written. Arm's instruction caches do not see stores.
pub fn flush_instruction_cache(code: &[u8]) {
    unsafe extern "C" {
        /// Comes from the C compiler's runtime library, and is what `__builtin___clear_cache` calls.
        #[cfg(not(target_vendor = "apple"))]
        fn __clear_cache(start: *const u8, end: *const u8);
        #[cfg(target_vendor = "apple")]
        fn sys_icache_invalidate(start: *const u8, len: usize);
    }
    // SAFETY: the range must be mapped and readable, as a slice is.
    unsafe {
        #[cfg(not(target_vendor = "apple"))]
        __clear_cache(code.as_ptr(), code.as_ptr_range().end);
        #[cfg(target_vendor = "apple")]
        sys_icache_invalidate(code.as_ptr(), code.len());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ADRP_X8: u32 = 0x9000_0008;
    const BL: u32 = 0x9400_0000;
    const LDR_Q0_X8: u32 = 0x3dc0_0100;

    #[test]
    fn relocations_give_the_encodings_of_the_manual() {
        let page = |site, target| patch(elf::R_AARCH64_ADR_PREL_PG_HI21, ADRP_X8, site, target);
        assert_eq!(page(0xff0, 0x5010), Some(0xb000_0028));
        assert_eq!(page(0x1004, 0x10), Some(0xf0ff_ffe8));
        assert_eq!(page(0xffc, 0x1010), Some(0x1000_0028), "`adr x8, .+4` at the end of a page");
        assert_eq!(patch(elf::R_AARCH64_CALL26, BL, 8, 0), Some(0x97ff_fffe));
        let load = |target| patch(elf::R_AARCH64_LDST128_ABS_LO12_NC, LDR_Q0_X8, 0, target);
        assert_eq!((load(0x5ff0), load(0x5ff8)), (Some(0x3dc3_fd00), None));
        assert_eq!(patch(elf::R_AARCH64_CALL26, BL, 0, 1 << 27), None);
    }
}
