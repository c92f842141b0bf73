//! Fuzzes the readers of `.npy`, `.npz`, `.safetensors` and `TensorProto` files.

#![no_main]

use anyshape::ValueKind;
use anyshape_onnx::{read_value, write_value};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for name in ["x.npy", "x.npz", "x.safetensors", "x.pb"] {
        let entries = anyshape::cli::read_tensors(name.as_ref(), bytes).unwrap_or_default();
        for tensor in entries.into_iter().filter_map(|(_, tensor)| tensor.ok()) {
            drop(tensor.to_string());
            let written = write_value("x", &tensor, &ValueKind::Tensor);
            let read = read_value(&written, &ValueKind::Tensor).expect("what we write, we read");
            assert_eq!(read.1, tensor);
        }
    }
});
