//! The runtime's calls to the operating system that the standard library lacks.

use std::io;
use std::ops::Range;

pub use anyshape_core::os::read_exact_at;
use memmap2::MmapRaw;

/// NVIDIA's driver. The unversioned `libcuda.so` is often the toolkit's stub.
pub const CUDA_DRIVER: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

/// What a page of memory allows.
#[derive(Clone, Copy)]
pub enum Protection {
    NoAccess,
    ReadOnly,
    ReadWrite,
}

/// Sets the protection of `range` within `pages`. The range must start on a page boundary.
pub fn protect(pages: &MmapRaw, range: Range<usize>, protection: Protection) -> io::Result<()> {
    assert!(range.start <= range.end && range.end <= pages.len());
    let flags = match protection {
        _ if range.is_empty() => return Ok(()),
        Protection::NoAccess => region::Protection::NONE,
        Protection::ReadOnly => region::Protection::READ,
        Protection::ReadWrite => region::Protection::READ_WRITE,
    };
    // SAFETY: this must not take access away from memory that a reference points to. The range lies within a
    // raw mapping, which hands out no references.
    unsafe { region::protect(pages.as_ptr().wrapping_add(range.start), range.len(), flags) }
        .map_err(io::Error::other)
}

/// Whether the byte at `address` can be read, found out without touching it.
#[cfg(test)]
pub fn is_readable(address: *const u8) -> bool {
    region::query(address).is_ok_and(|pages| pages.is_readable())
}

/// The cores that a thread may run on, with a bit for each.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Affinity([u64; 16]);

impl Affinity {
    /// No core, which also stands for an affinity that the system does not tell.
    pub const NONE: Self = Self([0; 16]);

    pub fn of_this_thread() -> Self {
        Self::of(0)
    }

    pub fn of_main_thread() -> Self {
        Self::of(std::process::id() as i32)
    }

    /// The cores of both.
    pub fn with(&self, other: &Self) -> Self {
        Self(std::array::from_fn(|word| self.0[word] | other.0[word]))
    }
}

/// Only on Linux does a thread inherit the affinity of the one that starts it.
#[cfg(not(target_os = "linux"))]
impl Affinity {
    fn of(_thread: i32) -> Self {
        Self::NONE
    }

    pub fn adopt(&self) -> bool {
        false
    }
}

#[cfg(target_os = "linux")]
impl Affinity {
    fn of(thread: libc::pid_t) -> Self {
        let mut cores = Self::NONE;
        // SAFETY: the call writes at most the given number of bytes.
        unsafe { libc::sched_getaffinity(thread, size_of::<Self>(), cores.0.as_mut_ptr().cast()) };
        cores
    }

    /// Moves this thread to these cores, and returns whether the system allowed it.
    pub fn adopt(&self) -> bool {
        // SAFETY: the call reads the given number of bytes.
        unsafe { libc::sched_setaffinity(0, size_of::<Self>(), self.0.as_ptr().cast()) == 0 }
    }
}
