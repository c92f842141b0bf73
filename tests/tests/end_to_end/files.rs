//! No command loses a file.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyshape::DType::F32;
use anyshape::{Model, Tensor};
use anyshape_onnx::write::Writer;
use anyshape_onnx::write_tensor;
use tempfile::TempDir;

use crate::cli::{printed, refusal};

/// Adds `dense.onnx`, whose weights are in `w.bin`, and `both.onnx`, which has two outputs.
fn folder() -> TempDir {
    let folder = crate::cli::folder();
    let write = |name, bytes: &[u8]| fs::write(folder.path().join(name), bytes).unwrap();
    let (w, start) =
        (Tensor::new(&[3, 2], &[1f32; 6]).unwrap(), Writer::new(17).input("x", F32, "n, 3"));
    let dense = start.clone().external("w", &w, "w.bin", 0).op("MatMul", "x, w", "y");
    write("dense.onnx", &dense.output("y").bytes());
    write("w.bin", w.as_bytes());
    write("both.onnx", &start.op("Abs", "x", "y").op("Exp", "x", "z").output("y, z").bytes());
    write("ops.any", include_bytes!("../../stored/version1.operators.any"));
    write("tuning.json", include_bytes!("../../stored/version1.tuning.json"));
    folder
}

/// Every file under `folder`.
fn contents(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let within = |path: PathBuf| match path.is_dir() {
        true => contents(&path),
        false => {
            path.is_file().then(|| (path.clone(), fs::read(path).unwrap())).into_iter().collect()
        }
    };
    paths.flat_map(within).collect()
}

#[track_caller]
fn assert_refused(folder: &Path, line: &str, why: &str) {
    let before = contents(folder);
    let said = refusal(folder, line);
    assert!(said.contains(why), "{line}\n{said}");
    assert!(contents(folder) == before, "{line}");
}

#[test]
fn no_command_writes_over_a_file_that_it_reads() {
    let folder = folder();
    let folder = folder.path();
    symlink("w.bin", folder.join("soft")).unwrap();
    fs::hard_link(folder.join("dense.onnx"), folder.join("hard")).unwrap();
    let commands = [
        "compile dense.onnx --precision f16 --max-error 1 --inputs in -o",
        "compile dense.onnx --specialize-for in -o",
        "calibrate dense.onnx --inputs in -o",
        "tune dense.onnx --inputs in --seconds 0 -o",
        "explain dense.onnx --inputs in --svg",
        "explain dense.onnx --inputs in --trace",
    ];
    let victims = [
        ("./dense.onnx", "the model itself"),
        ("hard", "the model itself"),
        ("w.bin", "external data"),
        ("soft", "external data"),
        ("in/input_0.pb", "a sample"),
        ("ops.any --ops ops.any", "a file of operators"),
        ("tuning.json --tuning tuning.json", "the tuning"),
    ];
    for (command, (victim, why)) in
        commands.iter().flat_map(|it| victims.map(|victim| (it, victim)))
    {
        assert_refused(folder, &format!("{command} {victim}"), why);
    }
    assert_refused(folder, "compile dense.onnx --const x=x.npy -o x.npy", "the value of an input");
    assert_refused(folder, "explain dense.onnx --inputs in --svg a --trace ./a", "the same file");
    printed(folder, "compile dense.onnx");
    assert_refused(folder, "explain dense.anyshape --svg dense.anyshape", "the model itself");
    printed(folder, "run dense.onnx --inputs in --outputs out");
    fs::write(
        folder.join("out/output_1.pb"),
        write_tensor("x", &Tensor::new(&[1, 3], &[0f32; 3]).unwrap()),
    )
    .unwrap();
    assert_refused(folder, "run dense.onnx --input x=out/output_1.pb --outputs out", "an input");

    let model = Model::load(folder.join("dense.onnx")).unwrap();
    assert!(model.save(folder.join("soft")).unwrap_err().to_string().contains("external data"));
}

#[test]
fn a_read_only_file_stays() {
    let folder = folder();
    let folder = folder.path();
    printed(folder, "run both.onnx --inputs in --outputs out");
    for name in ["x.npy", "out/output_1.pb"] {
        fs::set_permissions(folder.join(name), Permissions::from_mode(0o444)).unwrap();
    }
    for command in
        ["compile dense.onnx -o", "calibrate dense.onnx --inputs in -o", "explain dense.onnx --svg"]
    {
        assert_refused(folder, &format!("{command} x.npy"), "read-only");
    }
    assert_refused(folder, "run negate.onnx --inputs in --outputs out", "read-only");
}

#[test]
fn a_folder_holds_the_outputs_of_one_whole_call() {
    let folder = folder();
    let folder = folder.path();
    symlink(".", folder.join("in/here")).unwrap();
    for (first, second) in [("out", "./new/../out/"), ("in/out", "in/here/out")] {
        let line = format!(
            "run negate.onnx --at batch=1 --outputs {first} --at batch=2 --outputs {second}"
        );
        assert!(refusal(folder, &line).contains("two calls") && !folder.join(first).exists());
    }
    fs::remove_file(folder.join("in/here")).unwrap();

    printed(folder, "run both.onnx --inputs in --outputs out");
    fs::write(folder.join("out/output_01.pb"), "mine").unwrap();
    printed(folder, "run negate.onnx --inputs in --outputs out");
    let left = Vec::from_iter(contents(&folder.join("out")).into_keys());
    assert_eq!(left, ["out/output_0.pb", "out/output_01.pb"].map(|name| folder.join(name)));

    symlink("/dev/full", folder.join("out/output_1.pb")).unwrap();
    assert_refused(folder, "run both.onnx --inputs in --outputs out", "No space left");
}

#[test]
fn the_cache_removes_only_what_it_wrote() {
    let folder = folder();
    let (folder, cache) = (folder.path(), folder.path().join("cache/programs"));
    let cached =
        |line| printed(folder, &format!("ANYSHAPE_CACHE_DIR=cache ANYSHAPE_CACHE_MB=1 {line}"));
    cached("run negate.onnx --inputs in");
    let by_commit = format!("model-{}.anyshape", "ab".repeat(20));
    let names = ["mine.anyshape", "anyshape-abcdef.partial", "sums.digest", &by_commit];
    for name in names {
        let file = fs::File::create(cache.join(name)).unwrap();
        file.set_len(2_000_000).and_then(|()| file.set_modified(std::time::UNIX_EPOCH)).unwrap();
    }
    cached("run both.onnx --inputs in");
    assert!(cached("cache clear").starts_with("removed 2 programs"));
    assert!(names.iter().all(|name| cache.join(name).exists()));
    assert_eq!(contents(&cache).len(), names.len());
}
