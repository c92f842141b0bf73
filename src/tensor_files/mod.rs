//! Decodes files of tensors. The format is detected from the contents, not from the name.

mod numpy;
mod safetensors;

use anyshape_core::foreign;

use crate::Tensor;

/// Tensors in order, each with its name if its file has one.
pub type Sample = Vec<(Option<String>, Tensor)>;

/// The tensors in a `.npy`, `.npz` or `.safetensors` file, or in an ONNX `TensorProto`.
pub fn decode(bytes: &[u8]) -> Result<Sample, String> {
    match bytes {
        [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => Ok(vec![(None, numpy::array(bytes)?)]),
        [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => numpy::archive(bytes),
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => safetensors::all(bytes),
        _ => match anyshape_onnx::read_tensor(bytes) {
            Ok((name, tensor)) => Ok(vec![((!name.is_empty()).then_some(name), tensor)]),
            Err(error) => {
                Err(foreign::identify(bytes).map_or_else(|| error.to_string(), str::to_owned))
            }
        },
    }
}
