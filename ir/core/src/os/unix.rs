//! What Linux and macOS do alike.

use std::ffi::{CStr, OsStr};
use std::fs::{DirBuilder, File, Metadata, Permissions};
use std::io;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, PermissionsExt};
use std::path::Path;

use memmap2::{Mmap, UncheckedAdvice};
use rustix::process::{Resource, geteuid, getrlimit};

use super::ForkHandler;

/// Drops the pages of `range` from this process. If the system declines, they stay.
///
/// # Safety
///
/// `map` must be a shared mapping of a file that does not change.
pub unsafe fn release_pages(map: &Mmap, range: Range<usize>) {
    let len = map[range.clone()].len();
    // SAFETY: `DontNeed` must not change bytes that are borrowed. The range is within the mapping,
    // and by the caller's contract its pages come back from the file as they were.
    let _ = unsafe { map.unchecked_advise_range(UncheckedAdvice::DontNeed, range.start, len) };
}

pub(super) fn physical_memory() -> usize {
    // SAFETY: `sysconf` has no precondition. It returns -1 for what it does not know.
    let ask = |name| usize::try_from(unsafe { libc::sysconf(name) }).unwrap_or(usize::MAX);
    ask(libc::_SC_PHYS_PAGES).saturating_mul(ask(libc::_SC_PAGESIZE))
}

/// Makes each later `fork` call `before`, and then `in_parent` and `in_child`, unless the system is out of
/// memory.
///
/// # Safety
///
/// `in_child` must be async-signal-safe.
pub unsafe fn on_fork(before: ForkHandler, in_parent: ForkHandler, in_child: ForkHandler) {
    // SAFETY: the child of a threaded process may run only async-signal-safe code, which is the
    // caller's contract.
    unsafe { libc::pthread_atfork(before, in_parent, in_child) };
}

pub(super) fn exit_handlers_see_threads() -> bool {
    true
}

/// Makes a write past the limit on a file's size fail, where it would otherwise end the process.
pub fn survive_file_size_limit() {
    // SAFETY: ignoring a signal installs no handler.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
}

/// The process's limit on the size of a file. Writing past it raises a signal that ends the process.
pub fn largest_file() -> u64 {
    getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX)
}

/// Fills `buffer` from `offset` in `file`. Several threads may read one file at once.
pub fn read_exact_at(file: &File, buffer: &mut [u8], offset: usize) -> io::Result<()> {
    file.read_exact_at(buffer, offset as u64)
}

/// Whether a file has a name in a file system, which a memfd has not.
pub fn is_named(about: &Metadata) -> bool {
    about.nlink() > 0
}

/// Numbers that change whenever a file is written or replaced.
pub fn file_stamp(about: &Metadata) -> Vec<i128> {
    let times = [about.mtime(), about.mtime_nsec(), about.ctime(), about.ctime_nsec()];
    let identity = [about.dev(), about.ino(), about.size()];
    identity.map(i128::from).into_iter().chain(times.map(i128::from)).collect()
}

/// Fails unless this user may write the file at `path`.
pub fn check_writable(path: &Path) -> io::Result<()> {
    Ok(rustix::fs::access(path, rustix::fs::Access::WRITE_OK)?)
}

/// The permissions of a new file with this Unix `mode`, where the system has such a thing.
pub fn permissions(mode: u32) -> Option<Permissions> {
    Some(Permissions::from_mode(mode))
}

/// Creates a folder that only this user can use, with its parents, unless it exists.
pub fn create_private_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Opens a folder, for [`is_private`].
pub fn open_folder(path: &Path) -> io::Result<File> {
    File::open(path)
}

/// Whether only this user and the system's administrators can write the file or folder.
pub fn is_private(file: &File) -> bool {
    file.metadata().is_ok_and(|it| it.uid() == geteuid().as_raw() && it.mode() & 0o022 == 0)
}

/// A path from C, which is any bytes here, and UTF-8 on Windows.
pub fn path_from_c(path: &CStr) -> Result<&Path, std::str::Utf8Error> {
    Ok(OsStr::from_bytes(path.to_bytes()).as_ref())
}

/// The name by which the loader opened the program or shared library that this code is in.
pub(super) fn own_name() -> Option<&'static CStr> {
    // SAFETY: `Dl_info` is plain data, and `dladdr` fills it in. The name lives as long as this code does.
    unsafe {
        let mut about: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(own_name as *const _, &mut about) != 0).then(|| CStr::from_ptr(about.dli_fname))
    }
}

/// Keeps the shared library that this code is in loaded after its host closes it.
pub fn stay_loaded() {
    let flags = libc::RTLD_NOW | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
    // SAFETY: with `RTLD_NOLOAD`, `dlopen` only changes the flags of what is loaded.
    own_name().inspect(|name| _ = unsafe { libc::dlopen(name.as_ptr(), flags) });
}
