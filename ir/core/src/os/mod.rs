//! What the standard library lacks of the operating system: memory limits, paging advice, hooks for `fork` and
//! `exit`, who may write a file, and shared libraries.
//!
//! Each system has one module with the same items. Linux and macOS share those of `unix`, where they are
//! documented.

cfg_select! {
    windows => {
        mod windows;
        pub use windows::*;
    }
    target_os = "macos" => {
        mod macos;
        mod unix;
        pub use {macos::*, unix::*};
    }
    _ => {
        mod linux;
        mod unix;
        pub use {linux::*, unix::*};
    }
}

/// A function that the C library calls around a `fork`.
pub type ForkHandler = Option<unsafe extern "C" fn()>;

/// Makes `exit` call `handler`, unless the system is out of memory or ends the other threads first.
pub fn at_exit(handler: extern "C" fn()) {
    if exit_handlers_see_threads() {
        // SAFETY: `atexit` has no precondition.
        unsafe { libc::atexit(handler) };
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};

    use super::*;

    #[test]
    fn the_machine_has_a_finite_memory() {
        assert!((64 << 20..1 << 50).contains(&memory_limit()));
    }

    #[test]
    fn the_own_file_is_this_test() {
        let [ours, known] = [own_file().unwrap(), std::env::current_exe().unwrap()];
        assert_eq!(ours.canonicalize().unwrap(), known.canonicalize().unwrap());
    }

    #[test]
    fn a_private_folder_and_its_files_are_private() {
        let root = tempfile::tempdir().unwrap();
        let folder = root.path().join("a/b");
        for _ in 0..2 {
            create_private_folder(&folder).unwrap();
        }
        assert!(is_private(&open_folder(&folder).unwrap()));
        let file = tempfile::tempfile_in(&folder).unwrap();
        assert!(is_private(&file));
    }

    #[test]
    fn a_read_past_the_end_fails() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("file"), "abcde").unwrap();
        let (file, mut part) = (File::open(folder.path().join("file")).unwrap(), [0; 3]);
        read_exact_at(&file, &mut part, 2).unwrap();
        assert_eq!(&part, b"cde");
        let error = read_exact_at(&file, &mut part, 3).unwrap_err();
        assert_eq!(error.kind(), std::io::ErrorKind::UnexpectedEof);
    }
}
