//! Fuzzes the readers of `.npy`, `.npz`, `.safetensors` and `TensorProto` files.

#![no_main]

use anyshape_onnx::{read_tensor, write_tensor};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for (_, tensor) in anyshape::cli::read_tensors(bytes).unwrap_or_default() {
        drop(tensor.to_string());
        let (_, again) = read_tensor(&write_tensor("x", &tensor)).expect("what we write, we read");
        assert_eq!(again, tensor);
    }
});
