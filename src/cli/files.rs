//! Finds and reads the files of a call's inputs, and writes those of its outputs.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use crate::source::ends_in;
use crate::tensor_files::{self, Sample};
use crate::{Error, ErrorKind, Outputs, Result, Tensor};

fn failed(verb: &str, path: &Path, problem: impl Display) -> Error {
    Error::new(ErrorKind::File, format!("cannot {verb} `{}`: {problem}", path.display()))
}

fn read_file(path: &Path) -> Result<Sample> {
    let bytes = std::fs::read(path).map_err(|error| failed("read", path, error))?;
    tensor_files::decode(&bytes).map_err(|problem| failed("read", path, problem))
}

/// The only tensor in a file, or else the one called `name`.
pub fn read_named(path: &Path, name: &str) -> Result<Tensor> {
    let mut all = read_file(path)?;
    match all.iter().position(|(own, _)| all.len() == 1 || own.as_deref() == Some(name)) {
        Some(position) => Ok(all.swap_remove(position).1),
        None => Err(failed("read", path, format!("none of its {} tensors is `{name}`", all.len()))),
    }
}

/// A file's only tensor, and its name if the file has one.
fn read_tensor(path: &Path) -> Result<(Option<String>, Tensor)> {
    let several =
        |all: Sample| failed("read", path, format!("it has {} tensors, not one", all.len()));
    <[_; 1]>::try_from(read_file(path)?).map(|[only]| only).map_err(several)
}

/// In order.
fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = std::fs::read_dir(folder).map_err(|error| failed("read", folder, error))?;
    let mut paths: Vec<PathBuf> = entries.flatten().map(|entry| entry.path()).collect();
    paths.sort();
    Ok(paths)
}

/// The inputs of one call: all that a file holds, or in a folder, `input_0.pb`, `input_1.pb` and so
/// on, or `.npy` files numbered likewise.
pub fn read_call(path: &Path) -> Result<Sample> {
    if !path.is_dir() {
        return read_file(path);
    }
    let entries = entries(path)?;
    let file = |n: usize| {
        let is_named = |path: &&PathBuf, ending| {
            path.file_name()
                .is_some_and(|it| it.eq_ignore_ascii_case(format!("input_{n}.{ending}")))
        };
        ["pb", "npy"].iter().find_map(|ending| entries.iter().find(|path| is_named(path, ending)))
    };
    (0..).map_while(file).map(|path| read_tensor(path)).collect()
}

/// The call at `path`, or if that is a folder without one, each call within it: its folders, and
/// its `.npz` and `.safetensors` files.
pub fn read_samples(path: &Path) -> Result<Vec<(PathBuf, Sample)>> {
    let mut samples = vec![(path.to_owned(), read_call(path)?)];
    if samples[0].1.is_empty() && path.is_dir() {
        let is_call =
            |it: &PathBuf| it.is_dir() || ends_in(it, "npz") || ends_in(it, "safetensors");
        let read = |path: PathBuf| read_call(&path).map(|inputs| (path, inputs));
        samples = entries(path)?.into_iter().filter(is_call).map(read).collect::<Result<_>>()?;
    }
    samples.retain(|(_, inputs)| !inputs.is_empty());
    if samples.is_empty() {
        let wanted = "no input_0.pb or input_0.npy, and no .npz or .safetensors file with tensors";
        return Err(failed("read", path, format!("it has no samples: {wanted}")));
    }
    Ok(samples)
}

pub fn write(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    std::fs::write(path, contents).map_err(|error| failed("write", path, error))
}

/// Writes `output_0.pb`, `output_1.pb` and so on.
pub fn write_folder(folder: &Path, outputs: &Outputs) -> Result<()> {
    std::fs::create_dir_all(folder).map_err(|error| failed("create", folder, error))?;
    outputs.iter().enumerate().try_for_each(|(n, (name, tensor))| {
        write(&folder.join(format!("output_{n}.pb")), anyshape_onnx::write_tensor(name, tensor))
    })
}
