//! Writes a file so that a failure or a kill leaves the earlier one whole.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::{Error, ErrorKind, Result};

/// The ending of a file that is being written.
pub const PARTIAL: &str = "partial";

/// Puts a new file at `path` in one step. Whoever has the old one open or mapped keeps it.
pub fn replace(
    path: &Path,
    mode: u32,
    write: impl FnOnce(&mut File) -> io::Result<()>,
) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let mut file = tempfile::Builder::new()
        .prefix("anyshape-")
        .suffix(&format!(".{PARTIAL}"))
        .permissions(Permissions::from_mode(mode))
        .tempfile_in(path.parent().ok_or(io::ErrorKind::IsADirectory)?)?;
    write(file.as_file_mut())?;
    file.persist(path).map(drop).map_err(|failure| failure.error)
}

/// The same for a file that the user named, which must also survive a power cut.
pub fn output(path: &Path, write: impl FnOnce(&mut File) -> io::Result<()>) -> Result<()> {
    // A link is written through, as a plain write would.
    let target = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    let written = match fs::metadata(path) {
        // A pipe or a device must not be replaced.
        Ok(old) if !old.is_file() => File::create(path).and_then(|mut stream| write(&mut stream)),
        old => replace(&target, 0o666, |file| {
            old.into_iter().try_for_each(|old| file.set_permissions(old.permissions()))?;
            write(file).and_then(|()| file.sync_all())
        }),
    };
    written.map_err(|error| {
        Error::new(ErrorKind::File, format!("cannot write `{}`: {error}", path.display()))
    })
}

/// Fails if writing `output` would destroy the model that it is made from.
pub fn spare(model: &Path, output: &Path) -> Result<()> {
    let [from, to] = [model, output].map(|path| fs::canonicalize(path).ok());
    if from.is_some() && from == to {
        let problem = format!("cannot write `{}`: it is the model itself", output.display());
        return Err(Error::new(ErrorKind::File, problem));
    }
    Ok(())
}
