//! `calibrate`, and `verify` with a lower precision.

use std::path::Path;

use anyshape::DType::F32;
use anyshape::Tensor;
use anyshape_onnx::write_tensor;
use serde_json::Value;
use tempfile::TempDir;

use crate::cli::{anyshape, printed, refusal};

/// The first layer's input has one channel that is 100 times the others, and little weight on it.
const MODEL: &str = "anyshape 1
    %x: f32[n, 32] = input x
    %a: f32[31, 48] = random seed 1 scale 0.3
    %quiet: f32[1, 48] = random seed 2 scale 0.003
    %w = concat %quiet, %a axis 0
    %first = matmul %x, %w
    %h = abs %first
    %v: f32[48, 8] = random seed 3 scale 0.3
    %second = matmul %h, %v
    output y = %second";

fn sample(folder: &Path, rows: usize, value: impl Fn(usize, f32) -> f32) {
    let mut random = fastrand::Rng::with_seed(rows as u64);
    let x = Tensor::from_fn(F32, &[rows, 32], |n| value(n % 32, 2.0 * random.f32() - 1.0).into());
    std::fs::create_dir_all(folder).unwrap();
    std::fs::write(folder.join("input_0.pb"), write_tensor("x", &x.unwrap())).unwrap();
}

fn folder() -> TempDir {
    let folder = TempDir::new().unwrap();
    std::fs::write(folder.path().join("m.any"), MODEL).unwrap();
    for (name, rows) in [("seen/a", 200), ("seen/b", 0), ("more", 77), ("unseen", 50)] {
        sample(
            &folder.path().join(name),
            rows,
            |channel, x| if channel == 0 { 100.0 * x } else { x },
        );
    }
    folder
}

/// The last error that a report gives for `y`.
fn error_in(report: &str) -> f64 {
    report.rsplit_once("y: error ").unwrap().1.lines().next().unwrap().parse().unwrap()
}

#[test]
fn each_method_beats_ranges_that_are_measured_at_run_time() {
    let folder = folder();
    let (folder, verify) = (folder.path(), "verify m.any --precision int8 --inputs unseen");
    let measured = error_in(&printed(folder, verify));
    let mut ranges = Vec::new();
    for method in ["min-max", "entropy", "percentile", "percentile --percentile 99.9"] {
        let said = printed(
            folder,
            &format!("calibrate m.any --inputs seen more -o c.json --method {method}"),
        );
        assert_eq!(said, "wrote c.json: 2 layers, from 3 samples\n");
        let calibrated = error_in(&printed(folder, &format!("{verify} --calibration c.json")));
        assert!(calibrated < measured / 3.0, "{method}: {calibrated} against {measured}");

        let text = std::fs::read_to_string(folder.join("c.json")).unwrap();
        let file: Value = serde_json::from_str(&text).unwrap();
        assert!(
            file["version"] == 1
                && file["layers"][1]["name"] == "second"
                && text.lines().count() < 30
        );
        ranges.push(file["layers"][1]["max"].as_f64().unwrap());
    }
    assert!(ranges[3] < ranges[0] && ranges.iter().all(|&max| max <= ranges[0]), "{ranges:?}");
}

#[test]
fn verify_blames_a_layer_and_keeps_it() {
    let folder = folder();
    let (folder, flags) = (folder.path(), "m.any --precision int8 --inputs unseen");
    let report = printed(folder, &format!("verify {flags} --max-error 0.02"));
    let lines: Vec<&str> = report.lines().collect();
    assert!(lines[3].ends_with("  first") && lines[4].ends_with("  second"), "{report}");
    assert!(lines[5] == "with --keep-f32='first'" && error_in(&report) <= 0.02, "{report}");
    assert_eq!(
        error_in(&printed(folder, &format!("verify {flags} --keep-f32=first"))),
        error_in(&report)
    );
    assert!(
        refusal(folder, &format!("verify {flags} --tolerance 0.02")).contains("2e-2 is allowed")
    );
    assert!(!printed(folder, &format!("verify {flags} --max-error 0.9")).contains("--keep-f32"));
    assert!(
        refusal(folder, "verify m.any --inputs unseen --max-error 0.1")
            .contains("needs --precision")
    );

    assert!(
        anyshape(folder, &format!("compile {flags} --max-error 0.02 -o found.anyshape"))
            .stderr
            .contains("'first'")
    );
    printed(folder, "compile m.any --precision int8 --keep-f32 first -o told.anyshape");
    let [found, told] = ["found", "told"]
        .map(|name| std::fs::read(folder.join(format!("{name}.anyshape"))).unwrap());
    assert!(found == told);
}

#[test]
fn auto_gives_each_layer_the_fastest_precision_within_the_bound() {
    let folder = folder();
    let (folder, flags) = (folder.path(), "m.any --precision auto --inputs unseen");
    let verify = |bound: f64| printed(folder, &format!("verify {flags} --max-error {bound}"));
    assert!(verify(0.9).contains("int8: 2 of 2 layers"));
    let report = verify(0.02);
    assert!(
        report.contains("int8: 1 of 2")
            && report.contains("'second=int8'")
            && error_in(&report) <= 0.02,
        "{report}"
    );
    assert!(!verify(1e-5).contains("=int8"));

    let told =
        report.lines().find_map(|line| line.strip_prefix("with ")).unwrap().replace('\'', "");
    printed(folder, &format!("compile m.any {told} -o told.anyshape"));
    assert_eq!(
        anyshape(folder, &format!("compile {flags} --max-error 0.02 -o found.anyshape")).status,
        Some(0)
    );
    let [found, told] = ["found", "told"]
        .map(|name| std::fs::read(folder.join(format!("{name}.anyshape"))).unwrap());
    assert!(found == told);
    assert!(refusal(folder, "compile m.any --precision auto").contains("with --max-error"));
    assert!(
        refusal(folder, "compile m.any --layer-precision third=int8").contains("`third` is not")
    );
}

#[test]
fn a_precision_that_gains_nothing_is_warned_of() {
    let folder = folder();
    let warning = |flags: &str| anyshape(folder.path(), &format!("compile m.any {flags}")).stderr;
    assert!(warning("--precision bf16 --target-cpu x86-64-v3").contains("int16 is faster"));
    assert_eq!(warning("--precision bf16 --target-cpu x86-64-v4-bf16"), "");
}

#[test]
fn constant_and_zero_samples_calibrate() {
    let folder = folder();
    let folder = folder.path();
    for (value, method) in
        [(0.0, "min-max"), (0.0, "entropy"), (-3.0, "entropy"), (2.0, "percentile")]
    {
        sample(&folder.join("flat"), 4, |_, _| value);
        printed(folder, &format!("calibrate m.any --inputs flat -o c.json --method {method}"));
        let report =
            printed(folder, "verify m.any --precision int8 --calibration c.json --inputs flat");
        assert!(error_in(&report) < 0.03, "{value} by {method}: {report}");
    }
}

#[test]
fn bad_samples_and_foreign_files_are_named() {
    let folder = folder();
    let folder = folder.path();
    let write = |name: &str, text: &str| std::fs::write(folder.join(name), text).unwrap();
    printed(folder, "calibrate m.any --inputs more -o c.json");
    let good = std::fs::read_to_string(folder.join("c.json")).unwrap();
    std::fs::create_dir(folder.join("empty")).unwrap();
    sample(&folder.join("nan"), 3, |channel, x| if channel == 5 { f32::NAN } else { x });
    sample(&folder.join("huge"), 3, |_, _| f32::MAX);
    write("retrained.any", &MODEL.replace("seed 3", "seed 4"));
    write("renamed.any", &MODEL.replace("first", "one").replace("second", "two"));
    write("plain.any", "anyshape 1\n%x: f32[n, 32] = input x\noutput y = %x");
    write("newer.json", &good.replace("\"version\": 1", "\"version\": 9"));
    write("negative.json", &good.replacen("\"max\": ", "\"max\": -", 1));
    let run = "--at n=1 --precision int8 --calibration";
    for (line, expected) in [
        ("calibrate m.any --inputs more empty -o c.json", "`empty`: it has no samples"),
        ("calibrate m.any -o c.json", "--inputs"),
        ("calibrate m.any --inputs more nan -o c.json", "in the sample `nan`: `x` has NaN"),
        (
            "calibrate m.any --inputs huge -o c.json",
            "`huge` gives the layer `second` NaN or an infinity",
        ),
        ("calibrate plain.any --inputs more -o c.json", "nothing to calibrate"),
        ("calibrate m.any --inputs more -o m.any", "it is the model itself"),
        (
            &format!("run retrained.any {run} c.json"),
            "for another model: its layer `second` has other weights",
        ),
        (
            &format!("run renamed.any {run} c.json"),
            "for another model: this one has none of its layers",
        ),
        (&format!("run m.any {run} newer.json"), "from a newer anyshape"),
        (&format!("run m.any {run} negative.json"), "the range of `first`"),
        (&format!("run m.any {run} m.any"), "not a file that `anyshape calibrate` wrote"),
        ("run m.any --at n=1 --calibration c.json", "a calibration is for the precision int8"),
    ] {
        let said = refusal(folder, line);
        assert!(said.contains(expected), "{line}: {said}");
    }
    assert_eq!(std::fs::read_to_string(folder.join("c.json")).unwrap(), good);
}
