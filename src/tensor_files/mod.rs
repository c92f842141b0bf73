//! Decodes files of tensors. A file's extension gives its format.

mod numpy;
mod safetensors;

use std::path::Path;

use anyshape_core::foreign;

use crate::source::ends_in;
use crate::{AnyValue, ValueKind};

/// One tensor of a file: its name if it has one, and its value or why that cannot be read.
pub type Entry = (Option<String>, Result<AnyValue, String>);

/// The tensors in `bytes`, the contents of the file at `path`. That is a `.npy`, `.npz` or
/// `.safetensors` file if its name ends so, and otherwise an ONNX `TensorProto`.
///
/// Unnamed tensors come first. One that cannot be read, such as an array of dates, does not keep
/// the others from being read.
pub fn decode(path: &Path, bytes: &[u8]) -> Result<Vec<Entry>, String> {
    if let Some(problem) = foreign::stand_in(bytes) {
        Err(problem.to_owned())
    } else if ends_in(path, "npy") {
        Ok(vec![(None, Ok(numpy::array(bytes)?))])
    } else if ends_in(path, "npz") {
        numpy::archive(bytes)
    } else if ends_in(path, "safetensors") {
        safetensors::all(bytes)
    } else {
        let (name, tensor) = anyshape_onnx::read_value(bytes, &ValueKind::Tensor).map_err(|error| {
            let problem = foreign::identify(bytes).map_or_else(|| error.to_string(), str::to_owned);
            format!("{problem}\n  a file is read as an ONNX TensorProto unless its name ends in .npy, .npz or .safetensors")
        })?;
        Ok(vec![((!name.is_empty()).then_some(name), Ok(tensor))])
    }
}
