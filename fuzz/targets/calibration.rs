//! Calibration and tuning files, and the passes that use their numbers.

#![no_main]

use anyshape::{Options, Precision};

const MODEL: &str = include_str!("../../tests/stored/version1.any");

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let options = Options::new().precision(Precision::Int8);
    drop(anyshape::internal::optimize_with_document(MODEL, options, bytes));
});
