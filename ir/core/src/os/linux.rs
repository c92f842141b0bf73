//! What Linux does otherwise than other systems: huge pages, cgroups and `/proc`.

use std::ops::Range;
use std::path::{Path, PathBuf};

use libloading::Library;
use memmap2::{Advice, MmapRaw};
use procfs_core::process::{MMapPath, MemoryMaps, MountInfo};
use procfs_core::{FromBufRead, ProcessCGroup, ProcessCGroups};

/// Asks for transparent huge pages in `range`, at once or later. If the system declines, it keeps small ones.
pub fn use_huge_pages(pages: &MmapRaw, range: Range<usize>, at_once: bool) {
    assert!(range.start <= range.end && range.end <= pages.len());
    let _ = pages.advise_range(Advice::HugePage, range.start, range.len());
    if at_once {
        let start = pages.as_mut_ptr().wrapping_add(range.start).cast();
        // SAFETY: the range lies within the mapping, and this advice changes none of its bytes.
        unsafe { libc::madvise(start, range.len(), libc::MADV_COLLAPSE) };
    }
}

/// Whether this is the thread with which the process started, or the system cannot tell.
pub fn may_be_main_thread() -> bool {
    // SAFETY: neither call has a precondition.
    unsafe { libc::syscall(libc::SYS_gettid) == libc::getpid().into() }
}

/// The path of the program or shared library that this code is in. If the file has been replaced since it
/// was loaded, the name ends in "(deleted)".
pub fn own_file() -> Option<PathBuf> {
    let (address, maps) = ((own_file as *const ()).addr() as u64, std::fs::read("/proc/self/maps").ok()?);
    // The parser refuses all the text if any mapped file's name is not UTF-8.
    let maps = MemoryMaps::from_buf_read(String::from_utf8_lossy(&maps).as_bytes()).ok()?;
    let own = maps.into_iter().find(|map| (map.address.0..map.address.1).contains(&address))?;
    if let MMapPath::Path(path) = own.pathname { Some(path) } else { None }
}

/// Opens a shared library. A bare name is looked for in the system's folders, and never in the current one.
///
/// # Safety
///
/// This runs the library's initialisers.
pub unsafe fn open_library(name: &Path) -> Result<Library, libloading::Error> {
    // SAFETY: the caller vouches for the library.
    unsafe { Library::new(name) }
}

/// Gives this thread, and those that it starts, about a tenth of a core that another thread wants too.
pub fn lower_priority() {
    // SAFETY: `nice` has no precondition. On Linux it applies to the calling thread alone.
    unsafe { libc::nice(10) };
}

/// The machine's memory in bytes, or the limit of the process's cgroup if that is lower.
pub fn memory_limit() -> usize {
    let machine = super::unix::physical_memory();
    cgroup_limit(Path::new("/")).map_or(machine, |limit| limit.min(machine))
}

/// The lowest memory limit of the process's cgroups and their ancestors, in the file tree at `root`.
fn cgroup_limit(root: &Path) -> Option<usize> {
    let read = |path: &Path| {
        let bytes = std::fs::read(root.join(path.strip_prefix("/").unwrap_or(path)));
        String::from_utf8_lossy(&bytes.unwrap_or_default()).into_owned()
    };
    let groups = ProcessCGroups::from_buf_read(read("/proc/self/cgroup".as_ref()).as_bytes());
    let mounts = read("/proc/self/mountinfo".as_ref());
    let mounts: Vec<MountInfo> = mounts.lines().flat_map(MountInfo::from_line).collect();
    let files = groups.ok()?.into_iter().flat_map(|group| limit_files(&group, &mounts));
    files.filter_map(|file| read(&file).trim().parse().ok()).min()
}

/// The files that may hold the memory limit of `group` or of one of its ancestors.
fn limit_files(group: &ProcessCGroup, mounts: &[MountInfo]) -> Vec<PathBuf> {
    let (fs_type, file, usual_folders) = match &group.controllers[..] {
        [] => ("cgroup2", "memory.max", vec![String::new()]),
        names if names.iter().any(|name| name == "memory") => {
            ("cgroup", "memory.limit_in_bytes", vec![names.join(","), "memory".into()])
        }
        _ => return Vec::new(),
    };
    // Each mount point comes with the group at its top. A container sees no group above that.
    let usual = usual_folders.iter().map(|name| (Path::new("/sys/fs/cgroup").join(name), "/"));
    let mounted = mounts.iter().filter(|mount| mount.fs_type == fs_type);
    let mut files = Vec::new();
    for (folder, top) in usual.chain(mounted.map(|it| (it.mount_point.clone(), &*it.root))) {
        if let Ok(below) = Path::new(&group.pathname).strip_prefix(top) {
            files.extend(below.ancestors().map(|ancestor| folder.join(ancestor).join(file)));
        }
    }
    files
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_limit_of_any_cgroup_counts() {
        let root = tempfile::tempdir().unwrap();
        let write = |path: &str, text: &str| {
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
            cgroup_limit(root.path())
        };
        write("proc/self/cgroup", "4:memory:/docker/a\n0::/outer/inner\n");
        assert_eq!(write("sys/fs/cgroup/outer/inner/memory.max", "max\n"), None);
        assert_eq!(write("sys/fs/cgroup/outer/memory.max", "5000\n"), Some(5000));
        assert_eq!(write("sys/fs/cgroup/memory/memory.limit_in_bytes", "4000\n"), Some(4000));
        write("proc/self/cgroup", "4:cpu,memory:/docker/a\n");
        let shared = "sys/fs/cgroup/cpu,memory/docker/memory.limit_in_bytes";
        assert_eq!(write(shared, "3000\n"), Some(3000));
        write("proc/self/mountinfo", "9 1 0:3 /docker /both rw - cgroup cgroup rw,memory,cpu\n");
        assert_eq!(write("both/a/memory.limit_in_bytes", "2000\n"), Some(2000));
    }
}
