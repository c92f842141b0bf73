//! The runtime's calls to the operating system that the standard library lacks. It is for Linux.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use memmap2::MmapRaw;

/// NVIDIA's driver. The unversioned `libcuda.so` is often the toolkit's stub.
pub const CUDA_DRIVER: &str = "libcuda.so.1";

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
        Protection::NoAccess => libc::PROT_NONE,
        Protection::ReadOnly => libc::PROT_READ,
        Protection::ReadWrite => libc::PROT_READ | libc::PROT_WRITE,
    };
    let start = pages.as_mut_ptr().wrapping_add(range.start).cast();
    // SAFETY: `mprotect` must not take access away from memory that a reference points to. The range
    // lies within a raw mapping, which hands out no references.
    let status = unsafe { libc::mprotect(start, range.len(), flags) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Fills `buffer` from `offset` in `file`. Several threads may read one file at once.
pub fn read_exact_at(file: &File, buffer: &mut [u8], offset: usize) -> io::Result<()> {
    file.read_exact_at(buffer, offset as u64)
}

/// Whether the byte at `address` can be read, found out without touching it.
#[cfg(test)]
pub fn is_readable(address: *const u8) -> bool {
    let (_reader, pipe) = io::pipe().unwrap();
    // SAFETY: `write` accepts any address, and fails with EFAULT if the kernel cannot read it.
    unsafe { libc::write(std::os::fd::AsRawFd::as_raw_fd(&pipe), address.cast(), 1) == 1 }
}

/// The cores that a thread may run on, with a bit for each.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Affinity([u64; 16]);

impl Affinity {
    /// No core, which also stands for an affinity that the system does not tell.
    pub const NONE: Self = Self([0; 16]);

    fn of(thread: libc::pid_t) -> Self {
        let mut cores = Self::NONE;
        // SAFETY: the call writes at most the given number of bytes.
        unsafe { libc::sched_getaffinity(thread, size_of::<Self>(), cores.0.as_mut_ptr().cast()) };
        cores
    }

    pub fn of_this_thread() -> Self {
        Self::of(0)
    }

    pub fn of_main_thread() -> Self {
        Self::of(std::process::id() as libc::pid_t)
    }

    /// The cores of both.
    pub fn with(&self, other: &Self) -> Self {
        Self(std::array::from_fn(|word| self.0[word] | other.0[word]))
    }

    /// Moves this thread to these cores, and returns whether the system allowed it.
    pub fn adopt(&self) -> bool {
        // SAFETY: the call reads the given number of bytes.
        unsafe { libc::sched_setaffinity(0, size_of::<Self>(), self.0.as_ptr().cast()) == 0 }
    }
}
