//! Fuzzes ONNX models, through the importer and the passes.

#![no_main]

use anyshape_onnx::{OnnxFile, Options};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(model) = OnnxFile::from_bytes(bytes) else { return };
    drop((model.inputs(), model.outputs(), model.initializer_names()));
    match model.import(&Options::default()) {
        Ok(graph) => anyshape_fuzz::compile(&graph),
        Err(error) => drop(error.to_string()),
    }
});
