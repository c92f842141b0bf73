//! Sets the thread's floating-point mode, which a host program may have changed.
//!
//! With flush-to-zero or another rounding mode, constants would fold differently and kernels would
//! give other bits. So each compile and each call runs in the standard mode, on all its threads.

use crate::cancel::Finally;

/// Runs `work` with subnormal numbers, rounding to nearest and no traps, and then restores the
/// mode. Threads that `work` starts have the standard mode too.
pub fn standard<T>(work: impl FnOnce() -> T) -> T {
    let before = register::read();
    register::set_mode(register::STANDARD);
    let _restore = Finally(|| register::set_mode(before));
    call_opaquely(work)
}

/// Calls `work` opaquely, so that the optimiser cannot move its arithmetic across a change of mode.
#[inline(never)]
fn call_opaquely<T>(work: impl FnOnce() -> T) -> T {
    std::hint::black_box(std::hint::black_box(work)())
}

#[cfg(target_arch = "x86_64")]
mod register {
    use std::arch::asm;

    /// MXCSR with every exception masked, and nothing else set.
    pub const STANDARD: u32 = 0x1f80;

    /// The bits that only record which exceptions have happened.
    const FLAGS: u32 = 0x3f;

    pub fn read() -> u32 {
        let mut value = 0u32;
        // SAFETY: `stmxcsr` writes four bytes to its operand, which is the local `value`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &mut value, options(nostack, preserves_flags)) };
        value
    }

    /// Writes the register only if the mode differs, since that stalls the CPU.
    pub fn set_mode(value: u32) {
        if (read() ^ value) & !FLAGS != 0 {
            // SAFETY: `ldmxcsr` faults on a reserved bit, and the value is the standard one or was
            // read from the register. Rust code assumes the standard mode, and the only other value
            // written is the host's own, on the way back to the host.
            unsafe { asm!("ldmxcsr [{}]", in(reg) &value, options(nostack, readonly)) };
        }
    }
}

#[cfg(target_arch = "aarch64")]
mod register {
    use std::arch::asm;

    /// FPCR with nothing set. The bits that record exceptions are in another register.
    pub const STANDARD: u64 = 0;

    pub fn read() -> u64 {
        let value;
        // SAFETY: reading FPCR has no precondition and no effect.
        unsafe { asm!("mrs {}, fpcr", out(reg) value, options(nostack, preserves_flags)) };
        value
    }

    /// Writes the register only if the mode differs, since that stalls the CPU.
    pub fn set_mode(value: u64) {
        if read() != value {
            // SAFETY: Rust code assumes the standard mode, and the only other value written is the host's
            // own, on the way back to the host.
            unsafe { asm!("msr fpcr, {}", in(reg) value, options(nostack, preserves_flags)) };
        }
    }
}
