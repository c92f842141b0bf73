//! The disk cache's folder: its location, its permissions, its file names and its eviction.

use std::fs::{self, File, Metadata};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyshape_core::os::{self, largest_file};
use anyshape_runtime::unstable::Artifact;

use crate::replace::{PARTIAL, beside, rename};

pub const ENDING: &str = "anyshape";
pub const DIGEST_ENDING: &str = "digest";
pub const BEGUN_ENDING: &str = "begun";

/// Room for about ten models of the size of BERT.
const DEFAULT_MEGABYTES: u64 = 4000;

/// The most files that are kept. It bounds the time of a store, which lists the whole folder.
const MAX_FILES: usize = 1000;

/// A partial file this old that nobody has locked was left by a process that was killed.
const ABANDONED: Duration = Duration::from_secs(2);

pub struct Folder(PathBuf);

/// One of the cache's own files.
pub struct Stored {
    pub path: PathBuf,
    pub bytes: u64,
    pub age: Duration,
}

/// Whether only this user can write the file. Entries are machine code, so no other is trusted.
pub fn is_ours(file: &File) -> bool {
    os::is_private(file)
}

/// The hex digits of the key in a file's name. The digits of the seal follow them.
const KEY_DIGITS: usize = 32;
const SEAL_DIGITS: usize = 8;

/// Appends a seal to `stem`: a hash of it, which tells the cache's files from any that a user put
/// there.
fn sealed(stem: &str) -> String {
    let hash =
        blake3::Hasher::new_derive_key("anyshape cache name").update(stem.as_bytes()).finalize();
    format!("{stem}{}", &hash.to_hex()[..SEAL_DIGITS])
}

/// Whether this is the name of an entry, or of the temporary file from which one is written.
fn is_own_name(name: &str) -> bool {
    let (stem, endings) = name.split_once('.').unwrap_or_default();
    let has_ending = match endings.split('.').collect::<Vec<_>>()[..] {
        [ending] | [ending, _, PARTIAL] => [ENDING, DIGEST_ENDING, BEGUN_ENDING].contains(&ending),
        _ => false,
    };
    has_ending
        && stem.get(..stem.len().saturating_sub(SEAL_DIGITS)).is_some_and(|it| sealed(it) == stem)
}

/// A file that refuses to grow past [`largest_file`].
pub struct Limited<'f> {
    file: &'f mut File,
    room: u64,
}

impl io::Write for Limited<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.room = self.room.checked_sub(bytes.len() as u64).ok_or(io::ErrorKind::FileTooLarge)?;
        self.file.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

impl Stored {
    pub fn ends_in(&self, ending: &str) -> bool {
        self.path.extension().is_some_and(|own| own == ending)
    }

    /// Removes the file. It is no error if another process already has.
    pub fn remove(&self) -> io::Result<()> {
        let gone = |error: &io::Error| error.kind() == io::ErrorKind::NotFound;
        fs::remove_file(&self.path).or_else(|error| if gone(&error) { Ok(()) } else { Err(error) })
    }
}

impl Folder {
    /// Finds the folder. `None` if the cache is turned off, or the user has no home.
    pub fn locate() -> Option<Self> {
        let root = match std::env::var_os("ANYSHAPE_CACHE_DIR").filter(|it| !it.is_empty()) {
            Some(off) if off == "none" => return None,
            Some(chosen) => PathBuf::from(chosen),
            None => dirs::cache_dir()?.join("anyshape"),
        };
        // Use a subfolder, so that it can be private and be cleared whichever folder the user
        // names.
        Some(Self(root.join("programs")))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// The path of the entry for `key`. `label` must have no dots.
    pub fn entry(&self, label: &str, key: &blake3::Hash, ending: &str) -> PathBuf {
        let stem = sealed(&format!("{label}-{}", &key.to_hex()[..KEY_DIGITS]));
        self.0.join(format!("{stem}.{ending}"))
    }

    /// Writes the entry at `path` atomically.
    pub fn write(
        &self,
        path: &Path,
        write: impl FnOnce(&mut Limited<'_>) -> io::Result<()>,
    ) -> io::Result<()> {
        let prefix = format!("{}.", path.file_name().unwrap_or_default().display());
        let write = |file: &mut File| {
            // The lock tells other processes that the writer lives. Not every file system has locks.
            let _ = file.lock();
            write(&mut Limited { file, room: largest_file() })
        };
        rename(beside(path, (&prefix, 0o600), write)?, path)
    }

    /// The most bytes that the cache may hold.
    pub fn bound(&self) -> u64 {
        let chosen = std::env::var("ANYSHAPE_CACHE_MB").ok().and_then(|text| text.parse().ok());
        chosen.unwrap_or(DEFAULT_MEGABYTES).saturating_mul(1_000_000)
    }

    pub fn create(&self) -> io::Result<()> {
        os::create_private_folder(&self.0)?;
        let shared = || io::Error::other("another user can write to it");
        is_ours(&os::open_folder(&self.0)?).then_some(()).ok_or_else(shared)
    }

    /// Lists the files that the cache wrote, the most recently used first.
    pub fn files(&self) -> io::Result<Vec<Stored>> {
        let entries = match fs::read_dir(&self.0) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries?,
        };
        let now = SystemTime::now();
        let stored = |entry: fs::DirEntry| {
            entry.file_name().to_str().filter(|name| is_own_name(name))?;
            let about = entry.metadata().ok().filter(Metadata::is_file)?;
            let age = now.duration_since(about.modified().ok()?).unwrap_or_default();
            Some(Stored { path: entry.path(), bytes: about.len(), age })
        };
        let mut files: Vec<Stored> = entries.flatten().filter_map(stored).collect();
        files.sort_by_key(|file| file.age);
        Ok(files)
    }

    /// Stores `artifact` at `path`, and evicts the least recently used entries that no longer fit.
    pub fn add(&self, path: &Path, artifact: &Artifact) -> io::Result<()> {
        let weights = artifact.image.weights.entries.last().map_or(0, |place| place.range.end);
        if weights as u64 >= self.bound().min(largest_file()) {
            return Ok(());
        }
        self.write(path, |file| artifact.write(file))?;
        let (mut files, bound) = (self.files()?, self.bound());
        // Files that are being written cannot go, so they take their room first.
        files.sort_by_key(|file| !file.ends_in(PARTIAL));
        let mut total = 0;
        for (newer, file) in files.iter().enumerate() {
            let stays = if file.ends_in(PARTIAL) {
                let is_written = file.age < ABANDONED
                    || File::open(&file.path)
                        .is_ok_and(|it| matches!(it.try_lock(), Err(fs::TryLockError::WouldBlock)));
                total += if is_written { file.bytes } else { 0 };
                is_written
            } else {
                total += file.bytes;
                // A digest takes almost no room, and is slow to compute again.
                newer < MAX_FILES && (total <= bound || file.ends_in(DIGEST_ENDING))
            };
            if !stays {
                // Windows refuses while a process has the file mapped. A later store tries again.
                file.remove().or_else(|error| if cfg!(windows) { Ok(()) } else { Err(error) })?;
            }
        }
        Ok(())
    }
}
