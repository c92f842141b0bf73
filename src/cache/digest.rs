//! Hashes of files. That of a large one is remembered, so a warm load does not read it.

use std::convert::Infallible;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyshape_ir::parallel::map_batches;
use blake3::{Hash, Hasher};
use memmap2::Mmap;

use super::folder::{DIGEST_ENDING, Folder};
use crate::replace::replace;

/// Hashing less than this is about as quick as remembering it.
const WORTH_REMEMBERING: u64 = 1 << 20;

/// A file that changed more recently could change again within one tick of a file system's clock.
const SETTLED: Duration = Duration::from_secs(2);

/// What one thread hashes at a time.
const PART: usize = 8 << 20;

/// What changes whenever a file does. The time of a change of status cannot be set back.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stamp {
    file: [u64; 2],
    size: u64,
    modified: [i64; 2],
    changed: [i64; 2],
}

impl Stamp {
    pub fn of(path: &Path) -> io::Result<Self> {
        let about = fs::metadata(path)?;
        about.is_file().then_some(()).ok_or(io::ErrorKind::InvalidInput)?;
        Ok(Self {
            file: [about.dev(), about.ino()],
            size: about.size(),
            modified: [about.mtime(), about.mtime_nsec()],
            changed: [about.ctime(), about.ctime_nsec()],
        })
    }

    fn is_settled(&self) -> bool {
        let changed = UNIX_EPOCH + Duration::from_secs(self.changed[0].max(0) as u64 + 1);
        SystemTime::now().duration_since(changed).is_ok_and(|age| age >= SETTLED)
    }
}

/// The hash of the contents of `path`. It is an error if the file no longer has `stamp`.
pub fn of_file(folder: &Folder, path: &Path, stamp: &Stamp) -> io::Result<Hash> {
    let name = blake3::hash(format!("{stamp:?}").as_bytes()).to_hex();
    let note = folder.path().join(format!("{}.{DIGEST_ENDING}", &name[..40]));
    let remembers = stamp.size >= WORTH_REMEMBERING && stamp.is_settled();
    let remembered = remembers.then(|| Hash::from_hex(fs::read(&note).ok()?).ok()).flatten();
    let hash = remembered.map_or_else(|| contents(path), Ok)?;
    if Stamp::of(path)? != *stamp {
        return Err(io::Error::other("the file changed"));
    }
    if remembers && remembered.is_none() {
        // Failure only means that it is hashed again.
        let _ = replace(&note, 0o600, |file| write!(file, "{hash}"));
    }
    Ok(hash)
}

fn contents(path: &Path) -> io::Result<Hash> {
    // SAFETY: the mapping is read-only. As with any loader, the file must not change while in use.
    Ok(of_bytes(&unsafe { Mmap::map(&File::open(path)?)? }))
}

/// Hashes parts on every core, and then their hashes.
pub fn of_bytes(bytes: &[u8]) -> Hash {
    let parts: Vec<&[u8]> = bytes.chunks(PART).collect();
    let hash = |batch: &[&[u8]]| {
        Ok::<_, Infallible>(batch.iter().map(|part| blake3::hash(part)).collect::<Vec<_>>())
    };
    let (Ok(hashes), mut whole) = (map_batches(&parts, |part| part.len(), hash), Hasher::new());
    hashes.iter().flatten().for_each(|hash| _ = whole.update(hash.as_bytes()));
    whole.finalize()
}

/// Lets a value that can be hashed be part of a key.
pub struct Feed<'h>(pub &'h mut Hasher);

impl std::hash::Hasher for Feed<'_> {
    fn write(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    fn finish(&self) -> u64 {
        u64::from_le_bytes(std::array::from_fn(|n| self.0.finalize().as_bytes()[n]))
    }
}

/// The hash of the program or library that this code is in, which every build changes.
/// `None` if that file has been replaced since it was loaded.
pub fn of_compiler(folder: &Folder) -> Option<Hash> {
    static HASH: OnceLock<Option<Hash>> = OnceLock::new();
    *HASH.get_or_init(|| {
        let path = own_file()?;
        let hash = of_file(folder, &path, &Stamp::of(&path).ok()?).ok()?;
        // The system adds "(deleted)" to the name of a file that was replaced.
        (own_file()? == path).then_some(hash)
    })
}

fn own_file() -> Option<PathBuf> {
    let (address, maps) = ((own_file as *const ()).addr(), fs::read("/proc/self/maps").ok()?);
    String::from_utf8_lossy(&maps).lines().find_map(|line| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        let [start, end] = [start, end].map(|hex| usize::from_str_radix(hex, 16).ok());
        (start?..end?).contains(&address).then(|| Some(line[line.find('/')?..].into()))?
    })
}
