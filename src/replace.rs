//! Replaces files atomically, so that a failure or a kill leaves the earlier file whole.

use std::fs::{self, File};
use std::io;
use std::path::{Component, Path, PathBuf};

use anyshape_core::os;
use tempfile::TempPath;

use crate::{Error, ErrorKind, Result};

/// The ending of a file that is being written.
pub const PARTIAL: &str = "partial";

/// The path of a file that a command reads, and its role in messages, such as "the calibration".
pub type Input = (PathBuf, &'static str);

/// Writes a file beside `path`, called `PREFIX` + random letters + `.partial`. Renaming it to `path`
/// replaces that in one step, and whoever has the old file open or mapped keeps it.
pub fn beside(
    path: &Path,
    (prefix, mode): (&str, u32),
    write: impl FnOnce(&mut File) -> io::Result<()>,
) -> io::Result<TempPath> {
    let (mut builder, suffix) = (tempfile::Builder::new(), format!(".{PARTIAL}"));
    if let Some(permissions) = os::permissions(mode) {
        builder.permissions(permissions);
    }
    let folder = path.parent().ok_or(io::ErrorKind::IsADirectory)?;
    let mut file = builder.prefix(prefix).suffix(&suffix).tempfile_in(folder)?;
    write(file.as_file_mut()).map(|()| file.into_temp_path())
}

/// Moves a file from [`beside`] into place.
pub fn rename(new: TempPath, path: &Path) -> io::Result<()> {
    // On Windows, only the standard library's way replaces a file that another process has open.
    new.persist(path).or_else(|failure| fs::rename(&failure.path, path))
}

pub fn unwritable(path: &Path, problem: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::File, format!("cannot write `{}`: {problem}", path.display()))
}

/// An output file that has been written under a temporary name. Committing renames it into place.
pub struct Staged {
    /// The path as the user gave it, for messages.
    path: PathBuf,
    /// The temporary file and its destination. `None` for a pipe or a device, which was written
    /// directly.
    pending: Option<(TempPath, PathBuf)>,
}

impl Staged {
    pub fn new(path: &Path, write: impl FnOnce(&mut File) -> io::Result<()>) -> Result<Self> {
        require_writable(path)?;
        // Follow a symbolic link, as a plain write would.
        let target = resolved(path);
        let pending = match fs::metadata(path) {
            Ok(old) if !old.is_file() => {
                File::create(path).and_then(|mut stream| write(&mut stream)).map(|()| None)
            }
            old => beside(&target, ("anyshape-", 0o666), |file| {
                old.into_iter().try_for_each(|old| file.set_permissions(old.permissions()))?;
                // Sync before the rename, so that a power cut cannot leave an empty file.
                write(file).and_then(|()| file.sync_all())
            })
            .map(|new| Some((new, target))),
        };
        Ok(Self { pending: pending.map_err(|error| unwritable(path, error))?, path: path.into() })
    }

    pub fn commit(self) -> Result<()> {
        let renamed = self.pending.map_or(Ok(()), |(new, target)| rename(new, &target));
        renamed.map_err(|error| unwritable(&self.path, error))
    }
}

/// Writes an output file atomically.
pub fn output(path: &Path, write: impl FnOnce(&mut File) -> io::Result<()>) -> Result<()> {
    Staged::new(path, write)?.commit()
}

/// Fails if the file at `path` is write-protected. Renaming over it or removing it would ignore
/// that.
pub fn require_writable(path: &Path) -> Result<()> {
    let Ok(old) = fs::metadata(path) else { return Ok(()) };
    // Check the mode too, since `access` lets the superuser write to anything.
    if old.is_file() && old.permissions().readonly() {
        return Err(unwritable(path, "it is read-only"));
    }
    os::check_writable(path).map_err(|error| unwritable(path, error))
}

/// Fails if `output` is one of `inputs`, under any name.
pub fn spare(inputs: &[Input], output: &Path) -> Result<()> {
    // Comparing opens both files, which for a pipe would block.
    let is_output =
        |path: &Path| path.is_file() && same_file::is_same_file(path, output).unwrap_or(false);
    match inputs.iter().find(|(path, _)| output.is_file() && is_output(path)) {
        Some((_, role)) => Err(unwritable(output, format!("it is {role}"))),
        None => Ok(()),
    }
}

/// Makes `path` absolute, and follows the symbolic links among those of its parts that exist.
pub fn resolved(path: &Path) -> PathBuf {
    let mut resolved = PathBuf::new();
    for part in std::path::absolute(path).unwrap_or_else(|_| path.into()).components() {
        match part {
            Component::ParentDir => _ = resolved.pop(),
            _ => resolved.push(part),
        }
        resolved = fs::canonicalize(&resolved).unwrap_or(resolved);
    }
    resolved
}
