//! Fuzzes calibration and tuning files, and the compile that uses their numbers.

#![no_main]

use anyshape::{Backend, Options, Precision};

const MODEL: &str = include_str!("../../tests/stored/version1.any");

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let options = || Options::new().backend(Backend::Cranelift).precision(Precision::Int8);
    let file = "fuzzed.json".as_ref();
    let read =
        options().calibration_from(file, bytes).or_else(|_| options().tuning_from(file, bytes));
    drop(read.and_then(|options| options.load_bytes(MODEL.as_bytes())));
});
