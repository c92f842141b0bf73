//! What no model may exceed, so that a bad one is refused quickly. `docs/limits.md` lists them.

use std::path::Path;
use std::sync::LazyLock;

/// The axes of a tensor, as in NumPy.
pub const RANK: usize = 64;

/// The nodes of one graph. An operator of a model often becomes several.
pub const NODES: usize = 1 << 22;

/// The symbols and operations that it takes to write one size.
pub const DIM_ATOMS: usize = 4096;

/// The elements of a constant that a file describes without listing them.
pub const UNLISTED_ELEMENTS: usize = 1 << 28;

/// The bytes that this process could have: the machine's memory, or less if a cgroup says so.
pub fn memory() -> usize {
    static BYTES: LazyLock<usize> = LazyLock::new(|| memory_under(Path::new("/")));
    *BYTES
}

fn memory_under(root: &Path) -> usize {
    let read = |path: &Path| std::fs::read_to_string(root.join(path)).unwrap_or_default();
    let machine = read("proc/meminfo".as_ref()).lines().find_map(|line| {
        let kibibytes = line.strip_prefix("MemTotal:")?.strip_suffix("kB")?;
        kibibytes.trim().parse::<usize>().ok()?.checked_mul(1024)
    });
    let mut least = machine.unwrap_or(usize::MAX);
    let mounts = read("proc/self/mountinfo".as_ref());
    let has_memory = |controllers: &str| controllers.split(',').any(|name| name == "memory");
    for line in read("proc/self/cgroup".as_ref()).lines() {
        let (kind, file, usual, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => ("cgroup2", "memory.max", vec![""], group),
            [_, names, group] if has_memory(names) => {
                ("cgroup", "memory.limit_in_bytes", vec![names, "memory"], group)
            }
            _ => continue,
        };
        // Each is a folder, and the group that it shows.
        let usual = usual.into_iter().map(|name| (Path::new("sys/fs/cgroup").join(name), "/"));
        let mounted = mounts.lines().filter_map(|line| {
            let (mount, system) = line.split_once(" - ")?;
            let [_, _, _, shown, folder, ..] = mount.split(' ').collect::<Vec<_>>()[..] else {
                return None;
            };
            let is_ours = system.split(' ').next() == Some(kind);
            is_ours.then(|| (folder.trim_start_matches('/').into(), shown))
        });
        for (folder, shown) in usual.chain(mounted) {
            // A group has no more than those around it. In a container, only the outermost is mounted.
            for group in Path::new(group).strip_prefix(shown).into_iter().flat_map(Path::ancestors)
            {
                let limit = read(&folder.join(group).join(file));
                least = least.min(limit.trim().parse().unwrap_or(usize::MAX));
            }
        }
    }
    least
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_of_the_machine_and_its_cgroups_counts() {
        let root = tempfile::tempdir().unwrap();
        let write = |path: &str, text: &str| {
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
            memory_under(root.path())
        };
        assert_eq!(write("proc/meminfo", "MemTotal:   100 kB\nMemFree: 5 kB\n"), 102_400);
        write("proc/self/cgroup", "4:memory:/docker/a\n0::/outer/inner\n");
        assert_eq!(write("sys/fs/cgroup/outer/inner/memory.max", "max\n"), 102_400);
        assert_eq!(write("sys/fs/cgroup/outer/memory.max", "5000\n"), 5000);
        assert_eq!(write("sys/fs/cgroup/memory/memory.limit_in_bytes", "4000\n"), 4000);
        write("proc/self/cgroup", "4:cpu,memory:/docker/a\n");
        assert_eq!(write("sys/fs/cgroup/cpu,memory/docker/memory.limit_in_bytes", "3000\n"), 3000);
        write("proc/self/mountinfo", "9 1 0:3 /docker /both rw - cgroup cgroup rw,memory,cpu\n");
        assert_eq!(write("both/a/memory.limit_in_bytes", "2000\n"), 2000);
    }
}
