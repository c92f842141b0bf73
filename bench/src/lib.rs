//! Helpers for the benchmark programs.

use std::path::Path;

use anyshape::Tensor;

/// A result with any error.
pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// The named tensors in a folder's `input_0.pb`, `input_1.pb` and so on.
pub fn read_inputs(folder: &Path) -> Result<Vec<(String, Tensor)>> {
    let files = (0..).map(|n| folder.join(format!("input_{n}.pb")));
    let read = |file| Ok(anyshape_onnx::read_tensor(&std::fs::read(file)?)?);
    files.take_while(|file| file.exists()).map(read).collect()
}
