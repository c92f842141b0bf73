use std::f64::consts::TAU;

use anyshape_core::DType;
use anyshape_onnx::write::Writer;

use crate::dense::{Dense, sum};
use crate::harness::{Program, op, text};

#[test]
fn transforms_are_their_definition() {
    for (samples, length, parts) in [(1, 1, 1), (4, 4, 2), (5, 3, 2), (2, 5, 1), (0, 2, 1)] {
        let x = Dense::mixed(&[samples, 2, parts], 1);
        for (inverse, sign, divisor) in [(0, -1.0, 1.0), (1, 1.0, length as f64)] {
            let y = Dense::from_fn(&[length, 2, 2], |i| {
                let total = sum(samples.min(length), |n| {
                    let (sin, cos) = (sign * TAU * (n * i[0]) as f64 / length as f64).sin_cos();
                    sum(parts, |part| {
                        x.at(&[n, i[1], part]) * [[cos, sin], [-sin, cos]][part][i[2]]
                    })
                });
                (total / divisor * 1e9).round() / 1e9
            });
            let length = &format!("i64[] {length}");
            op("DFT", 20)
                .with("inverse", inverse)
                .check(&[&x.text(), length, "i64[] 0"], &[&y.text()]);
            op("DFT", 17)
                .with("inverse", inverse)
                .with("axis", 0)
                .check(&[&x.text(), length], &[&y.text()]);
        }
    }
}

/// A table of every angle would take 34 GB at the first length. The second is prime.
#[test]
fn long_transforms_are_factored() {
    for length in [65_536, 4099] {
        let bins = [0, 1, 1234, length - 1];
        let writer = Writer::new(17).input("x", DType::F64, "1, 3, 1").scalar("length", length);
        let writer = writer.op("DFT", "x, length", "all").ints("bins", &bins);
        let writer = writer.node("Gather", "all, bins", "y", &[("axis", 1.into())]);
        let spectrum = bins.iter().flat_map(|&bin| {
            let (sin, cos) = (-TAU * (2 * bin) as f64 / length as f64).sin_cos();
            [2.0 + cos, sin]
        });
        Program::new(writer.output("y"))
            .check(&["f64[1, 3, 1] 2 0 1"], &[&text("f64", &[1, 4, 2], spectrum)]);
    }
}

#[test]
fn half_spectra_go_there_and_back() {
    let (signal, spectrum) = ("f32[1, 4, 1] 1 2 3 4", "f32[1, 3, 2] 10 0 -2 2 -2 0");
    let half = op("DFT", 20).with("onesided", 1);
    half.check(&[signal], &[spectrum]).refuses(&["f32[1, 4, 3]"], "size 1 or 2");
    let back = half.with("inverse", 1);
    back.check(&[spectrum], &[signal])
        .check(&["f32[1, 2, 2] 6 0 3 0", "i64[] 3"], &["f32[1, 3, 1] 4 1 1"]);
}

#[test]
fn short_time_transforms_window_each_frame() {
    let (stft, signal) = (op("STFT", 17), "f32[1, 5, 1] 1 2 3 5 8");
    stft.check(&[signal, "i64[] 2", "", "i64[] 2"], &["f32[1, 2, 2, 2] 3 0 -1 0 8 0 -2 0"]);
    stft.check(&[signal, "i64[] 3", "f32[2] 10 1"], &["f32[1, 2, 2, 2] 12 0 8 0 58 0 42 0"]);
    stft.refuses(&[signal, "i64[] 0", "f32[2] 10 1"], "step >= 1");
}

#[test]
fn windows_and_mel_bands() {
    op("HannWindow", 17).check(&["i64[] 4"], &["f32[4] 0 0.5 1 0.5"]);
    op("BlackmanWindow", 17).with("periodic", 0).check(&["i32[] 5"], &["f32[5] 0 0.34 1 0.34 0"]);
    op("HammingWindow", 17).check(&["i64[] 2"], &["f32[2] 0.0869565 1"]);
    op("HammingWindow", 29).check(&["i64[] 2"], &["f32[2] 0.08 1"]);
    // The corners lie at 0, 700 and 2100 hertz, which are bins 0, 1 and 4.
    let operands = ["i64[] 1", "i64[] 8", "i64[] 4500", "f32[] 0", "f32[] 4900"];
    op("MelWeightMatrix", 17).check(&operands, &["f32[5, 1] 0 1 0.6666667 0.3333333 0"]);
}
