//! What Windows does. `unix.rs` and `linux.rs` document the items.
#![expect(missing_docs, clippy::missing_safety_doc)]

use std::ffi::{CStr, OsString};
use std::fs::{self, File, Metadata, OpenOptions, Permissions};
use std::io;
use std::ops::Range;
use std::os::windows::ffi::OsStringExt;
use std::os::windows::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};

use libloading::Library;
use libloading::os::windows as dll;
use memmap2::{Mmap, MmapRaw};
use windows_sys::Win32::Foundation::HMODULE;
use windows_sys::Win32::Storage::FileSystem::FILE_FLAG_BACKUP_SEMANTICS;
use windows_sys::Win32::System::LibraryLoader::{
    GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS, GET_MODULE_HANDLE_EX_FLAG_PIN,
    GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT, GetModuleFileNameW, GetModuleHandleExW,
    GetModuleHandleW,
};
use windows_sys::Win32::System::SystemInformation::{GlobalMemoryStatusEx, MEMORYSTATUSEX};
use windows_sys::Win32::System::Threading::{
    GetCurrentThread, SetThreadPriority, THREAD_PRIORITY_BELOW_NORMAL,
};

use super::ForkHandler;

mod access;
pub use access::is_private;

// Large pages need a privilege that programs lack by default, and the system trims mapped pages by itself.
pub fn use_huge_pages(_: &MmapRaw, _: Range<usize>, _: bool) {}
pub unsafe fn release_pages(_: &Mmap, _: Range<usize>) {}

// Windows has no `fork`, and no limit on a file's size.
pub unsafe fn on_fork(_: ForkHandler, _: ForkHandler, _: ForkHandler) {}
pub fn survive_file_size_limit() {}
pub fn largest_file() -> u64 {
    u64::MAX
}

pub fn memory_limit() -> usize {
    let mut status =
        MEMORYSTATUSEX { dwLength: size_of::<MEMORYSTATUSEX>() as u32, ..Default::default() };
    // SAFETY: it fills in a structure of the length that the structure gives.
    let is_known = unsafe { GlobalMemoryStatusEx(&mut status) } != 0;
    if is_known { status.ullTotalPhys as usize } else { usize::MAX }
}

/// Windows does not say which thread was the first.
pub fn may_be_main_thread() -> bool {
    true
}

pub fn lower_priority() {
    // SAFETY: neither call has a precondition.
    unsafe { SetThreadPriority(GetCurrentThread(), THREAD_PRIORITY_BELOW_NORMAL) };
}

/// A DLL's exit handlers run once every other thread has been killed. A program's run before that.
pub(super) fn exit_handlers_see_threads() -> bool {
    // SAFETY: a null name asks for the program.
    own_module(GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT) == unsafe { GetModuleHandleW(null()) }
}

fn own_module(flag: u32) -> HMODULE {
    let (mut module, flags) = (null_mut(), flag | GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS);
    // SAFETY: with that flag the second argument is an address within the module, and is not read.
    unsafe { GetModuleHandleExW(flags, own_module as *const _, &mut module) };
    module
}

pub fn own_file() -> Option<PathBuf> {
    let (module, mut name) = (own_module(GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT), vec![0; 1 << 15]);
    // SAFETY: it writes at most the given number of characters, which no path exceeds.
    let len = unsafe { GetModuleFileNameW(module, name.as_mut_ptr(), name.len() as u32) };
    (len > 0).then(|| OsString::from_wide(&name[..len as usize]).into())
}

pub fn stay_loaded() {
    own_module(GET_MODULE_HANDLE_EX_FLAG_PIN);
}

pub unsafe fn open_library(name: &Path) -> Result<Library, libloading::Error> {
    // Without flags, the loader would try the current folder, and not look beside a library for those that it
    // needs. With them, a path must be absolute and have backslashes.
    let path = std::path::absolute(name).ok().filter(|_| name.parent() != Some(Path::new("")));
    let beside = if path.is_some() { dll::LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR } else { 0 };
    let flags = dll::LOAD_LIBRARY_SEARCH_DEFAULT_DIRS | beside;
    // SAFETY: the caller vouches for the library.
    unsafe { dll::Library::load_with_flags(path.as_deref().unwrap_or(name), flags) }.map(Into::into)
}

pub fn read_exact_at(file: &File, mut buffer: &mut [u8], mut offset: usize) -> io::Result<()> {
    while !buffer.is_empty() {
        match file.seek_read(buffer, offset as u64)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            count => (buffer, offset) = (&mut buffer[count..], offset + count),
        }
    }
    Ok(())
}

pub fn is_named(_: &Metadata) -> bool {
    true
}

pub fn file_stamp(about: &Metadata) -> Vec<i128> {
    [about.creation_time(), about.last_write_time(), about.file_size()].map(i128::from).into()
}

pub fn check_writable(path: &Path) -> io::Result<()> {
    // Opening a pipe would use it up, and a file that is only in use can still be replaced.
    match path.is_file().then(|| OpenOptions::new().write(true).open(path)) {
        Some(Err(error)) if error.kind() == io::ErrorKind::PermissionDenied => Err(error),
        _ => Ok(()),
    }
}

/// A new file inherits the access rights of its folder.
pub fn permissions(_: u32) -> Option<Permissions> {
    None
}

pub fn create_private_folder(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    access::create_folder(path).or_else(|error| if path.is_dir() { Ok(()) } else { Err(error) })
}

pub fn open_folder(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).custom_flags(FILE_FLAG_BACKUP_SEMANTICS).open(path)
}

pub fn path_from_c(path: &CStr) -> Result<&Path, std::str::Utf8Error> {
    path.to_str().map(Path::new)
}
