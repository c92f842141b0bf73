//! What macOS does otherwise than Linux. `linux.rs` documents the items.
#![expect(missing_docs, clippy::missing_safety_doc)]

use std::ops::Range;
use std::path::{Path, PathBuf};

use libloading::Library;
use memmap2::MmapRaw;

pub fn use_huge_pages(_: &MmapRaw, _: Range<usize>, _: bool) {}

pub fn memory_limit() -> usize {
    super::unix::physical_memory()
}

pub fn may_be_main_thread() -> bool {
    // SAFETY: it has no precondition.
    unsafe { libc::pthread_main_np() == 1 }
}

pub fn lower_priority() {
    // SAFETY: it has no precondition.
    unsafe { libc::pthread_set_qos_class_self_np(libc::qos_class_t::QOS_CLASS_UTILITY, 0) };
}

pub fn own_file() -> Option<PathBuf> {
    super::path_from_c(super::unix::own_name()?).ok().map(Into::into)
}

pub unsafe fn open_library(name: &Path) -> Result<Library, libloading::Error> {
    // For a bare name, the loader would try the current folder.
    let folder = if name.parent() == Some(Path::new("")) { "/usr/local/lib" } else { "" };
    // SAFETY: the caller vouches for the library.
    unsafe { Library::new(Path::new(folder).join(name)) }
}
