//! Finds and reads the files of a call's inputs, and writes those of its outputs.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::io::Write;
use std::path::{Path, PathBuf};

use crate::replace::{self, Input, Staged};
use crate::source::ends_in;
use crate::tensor_files;
use crate::{AnyValue, Error, ErrorKind, Port, Result, ValueKind};

/// Values in order, each with its name if its file has one. A value that cannot be read is an error
/// only where it is used.
pub type Sample = Vec<(Option<String>, Result<AnyValue>)>;

/// Which values of a call a folder's files hold. It is how their names begin.
#[derive(Clone, Copy)]
pub enum Role {
    Input,
    Output,
}

impl Display for Role {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(if let Self::Input = self { "input" } else { "output" })
    }
}

fn failed(verb: &str, path: &Path, problem: impl Display) -> Error {
    Error::new(ErrorKind::File, format!("cannot {verb} `{}`: {problem}", path.display()))
}

/// A sequence, a map or an optional for the first of `ports` that `bytes` can be meant for. Its message
/// does not say which of these it is.
fn read_composite(bytes: &[u8], ports: &[Port]) -> Option<Sample> {
    let composite = |port: &&Port| !matches!(port.kind(), ValueKind::Tensor | ValueKind::Strings);
    ports.iter().enumerate().filter(|(_, port)| composite(port)).find_map(|(position, port)| {
        let (name, value) = anyshape_onnx::read_value(bytes, port.kind()).ok()?;
        let is_meant = name == port.name() || name.is_empty() && position == 0 && !bytes.is_empty();
        is_meant.then(|| vec![(Some(port.name().to_owned()), Ok(value))])
    })
}

/// The values in a file. An unnamed one that is no tensor is for the first of `ports`.
fn read_file(path: &Path, ports: &[Port]) -> Result<Sample> {
    let bytes = std::fs::read(path).map_err(|error| failed("read", path, error))?;
    let all = match tensor_files::decode(path, &bytes) {
        Ok(all) => all,
        Err(problem) => return read_composite(&bytes, ports).ok_or(failed("read", path, problem)),
    };
    let locate = |(position, (name, tensor)): (usize, tensor_files::Entry)| {
        let label = name.clone().unwrap_or_else(|| format!("arr_{position}"));
        (name, tensor.map_err(|problem| failed("read", path, format!("in `{label}`, {problem}"))))
    };
    Ok(all.into_iter().enumerate().map(locate).collect())
}

/// The only value in a file, or else the one called `name`. `ports` are the model's inputs.
pub fn read_named(path: &Path, name: &str, ports: &[Port]) -> Result<AnyValue> {
    let port = ports.iter().find(|port| port.name() == name);
    let mut all = read_file(path, port.cloned().as_slice())?;
    match all.iter().position(|(own, _)| all.len() == 1 || own.as_deref() == Some(name)) {
        Some(position) => all.swap_remove(position).1,
        None => Err(failed("read", path, format!("none of its {} tensors is `{name}`", all.len()))),
    }
}

/// The entries of a folder, sorted.
pub fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = std::fs::read_dir(folder).map_err(|error| failed("read", folder, error))?;
    let mut paths: Vec<PathBuf> = entries.flatten().map(|entry| entry.path()).collect();
    paths.sort();
    Ok(paths)
}

/// The files of a call that is a folder: `input_0.pb`, `input_1.pb` and so on, or `.npy` files
/// numbered likewise.
pub fn numbered(folder: &Path, role: Role) -> Result<Vec<PathBuf>> {
    let entries = entries(folder)?;
    let file = |n: usize| {
        let is_named = |path: &&PathBuf, ending| {
            path.file_name()
                .is_some_and(|it| it.eq_ignore_ascii_case(format!("{role}_{n}.{ending}")))
        };
        ["pb", "npy"].iter().find_map(|ending| entries.iter().find(|path| is_named(path, ending)))
    };
    Ok((0..).map_while(file).cloned().collect())
}

/// The values of one call: all that a file holds, or the numbered files of a folder.
pub fn read_call(path: &Path, ports: &[Port], role: Role) -> Result<Sample> {
    if !path.is_dir() {
        return read_file(path, ports);
    }
    let read = |(number, path): (usize, &PathBuf)| {
        let (before, rest) = ports.split_at(number.min(ports.len()));
        read_file(path, &[rest, before].concat())
    };
    let files: Result<Vec<Sample>> = numbered(path, role)?.iter().enumerate().map(read).collect();
    Ok(files?.into_iter().flatten().collect())
}

/// The call at `path`, or if that is a folder without one, each call within it: its folders that have
/// numbered files, and its `.npz` and `.safetensors` files. A folder with neither is a call with no values.
pub fn calls_at(path: &Path, role: Role) -> Result<Vec<PathBuf>> {
    let mut calls = Vec::new();
    if path.is_dir() && numbered(path, role)?.is_empty() {
        for entry in entries(path)? {
            let is_call = match entry.is_dir() {
                true => !numbered(&entry, role)?.is_empty(),
                false => ends_in(&entry, "npz") || ends_in(&entry, "safetensors"),
            };
            calls.extend(is_call.then_some(entry));
        }
    }
    calls.extend(calls.is_empty().then(|| path.to_owned()));
    Ok(calls)
}

/// The files that hold the calls at `path`, as far as they can be listed.
pub fn files_of_calls(path: &Path, role: Role) -> impl Iterator<Item = PathBuf> {
    let files = move |call: PathBuf| numbered(&call, role).unwrap_or_else(|_| vec![call]);
    calls_at(path, role).into_iter().flatten().flat_map(files)
}

/// The files that [`read_samples`] reads.
pub fn sample_files(path: &Path) -> Vec<Input> {
    files_of_calls(path, Role::Input).map(|file| (file, "a sample")).collect()
}

/// Fails if `path` is a folder with no files of inputs.
pub fn require_samples(path: &Path) -> Result<()> {
    calls_at(path, Role::Input)?;
    if sample_files(path).is_empty() {
        let wanted = "no input_0.pb or input_0.npy, and no .npz or .safetensors file";
        return Err(failed("read", path, format!("it has no samples: {wanted}")));
    }
    Ok(())
}

/// The inputs of each of the calls at `path`.
pub fn read_samples(path: &Path) -> Result<Vec<Sample>> {
    require_samples(path)?;
    calls_at(path, Role::Input)?.iter().map(|call| read_call(call, &[], Role::Input)).collect()
}

pub fn write(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    replace::output(path, |file| file.write_all(contents.as_ref()))
}

/// Writes the folders in which one command saves the outputs, or the inputs, of calls.
pub struct OutputFolders {
    /// The files that the command reads or has written, none of which may be replaced.
    kept: Vec<Input>,
    role: Role,
}

impl OutputFolders {
    /// Fails if writing `folders` would lose a file of `read`, or the outputs of one call.
    pub fn new(folders: &[PathBuf], read: Vec<Input>, role: Role) -> Result<Self> {
        let (mut seen, all) = (BTreeSet::new(), Self { kept: read, role });
        for folder in folders {
            if !seen.insert(replace::resolved(folder)) {
                return Err(failed("write", folder, "it is given for two calls"));
            }
            all.earlier_in(folder)?;
        }
        Ok(all)
    }

    /// The outputs that `folder` has, all of which may be replaced.
    fn earlier_in(&self, folder: &Path) -> Result<Vec<PathBuf>> {
        let number = |path: &Path| {
            path.file_name()?
                .to_str()?
                .strip_prefix(&format!("{}_", self.role))?
                .strip_suffix(".pb")?
                .parse()
                .ok()
        };
        let mut earlier = if folder.is_dir() { entries(folder)? } else { Vec::new() };
        earlier.retain(|path| number(path).is_some_and(|n| *path == self.file(folder, n)));
        for path in &earlier {
            replace::spare(&self.kept, path)?;
            replace::require_writable(path)?;
            if path.is_dir() {
                return Err(failed("write", path, "it is a folder"));
            }
        }
        Ok(earlier)
    }

    /// Makes `output_0.pb`, `output_1.pb` and so on the only outputs in `folder`. None that was
    /// there changes until all the new ones are written.
    pub fn write(
        &mut self,
        folder: &Path,
        outputs: &[(String, AnyValue)],
        ports: &[Port],
    ) -> Result<()> {
        std::fs::create_dir_all(folder).map_err(|error| failed("create", folder, error))?;
        let (mut stale, mut staged, mut targets) =
            (self.earlier_in(folder)?, Vec::new(), BTreeSet::new());
        for (number, (name, value)) in outputs.iter().enumerate() {
            // An input that has an initializer is a tensor, and is not among the ports.
            let kind = ports
                .iter()
                .find(|port| port.name() == name)
                .map_or(&ValueKind::Tensor, Port::kind);
            let (path, bytes) =
                (self.file(folder, number), anyshape_onnx::write_value(name, value, kind));
            if !targets.insert(replace::resolved(&path)) && path.is_file() {
                return Err(failed("write", &path, "it is the same file as another output"));
            }
            staged.push(Staged::new(&path, |file| file.write_all(&bytes))?);
            stale.retain(|earlier| *earlier != path);
        }
        // A link among the new outputs may lead to one of the old.
        if let Some(path) =
            stale.iter().find(|it| !it.is_symlink() && targets.contains(&replace::resolved(it)))
        {
            return Err(failed("write", path, "it is the same file as another output"));
        }
        staged.into_iter().try_for_each(Staged::commit)?;
        self.kept.extend(targets.into_iter().map(|path| (path, "an output of another call")));
        stale.iter().try_for_each(|path| {
            std::fs::remove_file(path).map_err(|error| failed("remove", path, error))
        })
    }

    fn file(&self, folder: &Path, number: usize) -> PathBuf {
        folder.join(format!("{}_{number}.pb", self.role))
    }
}
