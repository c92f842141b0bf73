//! Tensors in files: NumPy's `.npy`, and ONNX's `.pb`.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use anyshape_ir::DType;
use npyz::{Endianness, NpyHeader, Order, TypeChar};

use crate::{Error, ErrorKind, Outputs, Result, Tensor};

/// The inputs of one call, in order, each with its name if its file has one.
pub type Sample = Vec<(Option<String>, Tensor)>;

fn failed(verb: &str, path: &Path, problem: impl Display) -> Error {
    Error::new(ErrorKind::File, format!("cannot {verb} `{}`: {problem}", path.display()))
}

/// A tensor, and its name if the file has one.
pub fn read_tensor(path: &Path) -> Result<(Option<String>, Tensor)> {
    let bytes = std::fs::read(path).map_err(|error| failed("read", path, error))?;
    let is_npy = path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("npy"));
    if is_npy || bytes.starts_with(b"\x93NUMPY") {
        return Ok((None, read_npy(&bytes).map_err(|problem| failed("read", path, problem))?));
    }
    let (name, tensor) =
        anyshape_onnx::read_tensor(&bytes).map_err(|error| failed("read", path, error))?;
    Ok(((!name.is_empty()).then_some(name), tensor))
}

fn read_npy(mut bytes: &[u8]) -> Result<Tensor, String> {
    let header = NpyHeader::from_reader(&mut bytes)
        .map_err(|error| format!("it is not a .npy file: {error}"))?;
    let unsupported =
        || format!("its element type {} is not a number or a bool", header.dtype().descr());
    let npyz::DType::Plain(ty) = header.dtype() else { return Err(unsupported()) };
    let name = match ty.type_char() {
        TypeChar::Bool => "bool".to_owned(),
        kind @ (TypeChar::Int | TypeChar::Uint | TypeChar::Float) => {
            format!("{}{}", kind.to_str(), ty.size_field().saturating_mul(8))
        }
        _ => return Err(unsupported()),
    };
    let dtype = DType::from_name(&name).ok_or_else(unsupported)?;
    let mut data = bytes.to_vec();
    if ty.endianness() == Endianness::Big {
        data.chunks_exact_mut(dtype.size()).for_each(<[u8]>::reverse);
    }
    let shape: Vec<usize> = header.shape().iter().map(|&size| size as usize).collect();
    let stored = Tensor::from_bytes(dtype, &shape, &data).map_err(|error| error.to_string())?;
    if header.order() == Order::C {
        return Ok(stored);
    }
    let column_major = |mut position: usize| {
        shape.iter().rev().fold(0, |from, &size| {
            let index = position % size;
            position /= size;
            from * size + index
        })
    };
    Tensor::from_fn(dtype, &shape, |position| stored.get(column_major(position)))
        .map_err(|error| error.to_string())
}

/// The tensors in `input_0.pb`, `input_1.pb` and so on, or in `.npy` files numbered likewise.
pub fn read_folder(folder: &Path) -> Result<Sample> {
    std::fs::read_dir(folder).map_err(|error| failed("read", folder, error))?;
    let file = |n: usize| {
        ["pb", "npy"]
            .iter()
            .map(|ending| folder.join(format!("input_{n}.{ending}")))
            .find(|path| path.exists())
    };
    (0..).map_while(file).map(|path| read_tensor(&path)).collect()
}

/// The inputs in `folder`, or if it has none, those in each folder within it.
pub fn read_samples(folder: &Path) -> Result<Vec<(PathBuf, Sample)>> {
    let own = read_folder(folder)?;
    if !own.is_empty() {
        return Ok(vec![(folder.to_owned(), own)]);
    }
    let entries = std::fs::read_dir(folder).map_err(|error| failed("read", folder, error))?;
    let within = entries.flatten().map(|entry| entry.path()).filter(|path| path.is_dir());
    let read = |path: PathBuf| read_folder(&path).map(|inputs| (path, inputs));
    let mut samples = within.map(read).collect::<Result<Vec<_>>>()?;
    samples.retain(|(_, inputs)| !inputs.is_empty());
    samples.sort_by(|a, b| a.0.cmp(&b.0));
    if samples.is_empty() {
        return Err(failed("read", folder, "it has no samples: no input_0.pb or input_0.npy"));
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
