//! Read-only memory maps of files, for weights that processes share.

use std::fs::File;
use std::io;
use std::ops::{Deref, Range};

use memmap2::Mmap;

/// A shared, read-only mapping of a whole file.
///
/// Unlike a bare `Mmap`, it cannot be anonymous or copy-on-write. Its pages can therefore be
/// dropped at any time without changing what it holds.
pub struct MappedFile(Mmap);

impl MappedFile {
    /// Maps `file`.
    ///
    /// # Safety
    ///
    /// Nothing may change or truncate the file while the mapping exists. Renaming another file
    /// over it is harmless.
    pub unsafe fn new(file: &File) -> io::Result<Self> {
        // SAFETY: `Mmap::map` needs the file to stay unchanged, which is the caller's contract.
        unsafe { Mmap::map(file) }.map(Self)
    }

    /// Lets the system drop the pages of `range` from this process. A later access reads them again.
    ///
    /// # Panics
    ///
    /// If `range` is not within the file.
    pub fn release_pages(&self, range: Range<usize>) {
        // SAFETY: `new` made this a shared mapping of a file, whose caller keeps the file unchanged.
        unsafe { crate::os::release_pages(&self.0, range) }
    }
}

impl Deref for MappedFile {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}
