//! Reads `.safetensors` files.

use safetensors::{Dtype, SafeTensors};

use super::Sample;
use crate::{DType, Tensor};

/// Reads every tensor of the file, sorted by name.
pub fn all(bytes: &[u8]) -> Result<Sample, String> {
    let file = SafeTensors::deserialize(bytes)
        .map_err(|error| format!("it is not a whole .safetensors file: {error}"))?;
    let mut views = file.tensors();
    views.sort_by(|a, b| a.0.cmp(&b.0));
    let tensors = views.into_iter().map(|(name, view)| {
        let dtype = match view.dtype() {
            Dtype::F8_E4M3 => Some(DType::F8E4M3FN),
            other => DType::from_name(&other.to_string().to_lowercase().replace('_', "")),
        };
        let unsupported = || format!("`{name}` holds {}, which is not supported", view.dtype());
        let tensor = Tensor::from_bytes(dtype.ok_or_else(unsupported)?, view.shape(), view.data());
        Ok((Some(name), tensor.map_err(|error| error.to_string())?))
    });
    tensors.collect()
}
