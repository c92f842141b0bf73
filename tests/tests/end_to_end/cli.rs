//! The command line, run as a user runs it.

use std::path::Path;

use anyshape::DType::{F32, I64};
use anyshape::Tensor;
use anyshape_onnx::write::Writer;
use anyshape_onnx::{read_tensor, write_tensor};
use serde_json::{Value, json};
use tempfile::TempDir;

pub struct Ran {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// `line` is split at spaces. Words of the form `ANYSHAPE_X=value` set the environment.
pub fn anyshape(folder: &Path, line: &str) -> Ran {
    let (variables, args): (Vec<_>, Vec<_>) =
        line.split(' ').partition(|word| word.starts_with("ANYSHAPE_"));
    let mut command = anyshape_tests::command(env!("CARGO_BIN_EXE_anyshape-under-test"));
    command.current_dir(folder).envs(variables.iter().filter_map(|word| word.split_once('=')));
    let output = command.args(args).output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Ran { status: output.status.code(), stdout, stderr }
}

/// What a command that must succeed prints.
pub fn printed(folder: &Path, line: &str) -> String {
    let ran = anyshape(folder, line);
    assert_eq!(ran.status, Some(0), "{line}\n{}", ran.stderr);
    ran.stdout
}

/// What a command that must be refused says.
pub fn refusal(folder: &Path, line: &str) -> String {
    let ran = anyshape(folder, line);
    assert_eq!(ran.status, Some(1), "{line}\n{}", ran.stderr);
    ran.stderr
}

pub fn npy(descr: &str, fortran: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let header =
        format!("{{'descr': '{descr}', 'fortran_order': {fortran}, 'shape': ({shape}), }}\n");
    [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), data]
        .concat()
}

/// A folder with models, and inputs for `negate.onnx`.
pub fn folder() -> TempDir {
    let folder = TempDir::new().unwrap();
    std::fs::create_dir(folder.path().join("in")).unwrap();
    let x = Tensor::new(&[2, 3], &[1f32, 2.0, 3.0, 4.0, 5.0, 6.0]).unwrap();
    let by_columns: Vec<u8> =
        [1f32, 4.0, 2.0, 5.0, 3.0, 6.0].iter().flat_map(|x| x.to_be_bytes()).collect();
    let negate = Writer::new(17).input("x", F32, "batch_size, 3").op("Neg", "x", "y").output("y");
    let strange = Writer::new(17)
        .input("x", F32, "n")
        .op("Odd", "x", "a")
        .op("Odd", "a", "b")
        .op("Even", "b", "y")
        .output("y");
    let positions = Writer::new(17)
        .input("x", F32, "seq")
        .constant("table", &Tensor::new(&[8], &[1f32, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 9.0]).unwrap())
        .ints("zero", &[0])
        .op("Shape", "x", "length")
        .op("Slice", "table, zero, length", "used")
        .op("Add", "x, used", "y")
        .output("y");
    let unranked = Writer::new(17).unranked("x", I64).op("Neg", "x", "y").output("y");
    let files = [
        ("negate.onnx", negate.bytes()),
        ("strange.onnx", strange.bytes()),
        ("positions.onnx", positions.bytes()),
        ("unranked.onnx", unranked.bytes()),
        ("page.onnx", b"<!DOCTYPE html><html></html>".to_vec()),
        ("broken.any", b"anyshape 1\n%x = frobnicate".to_vec()),
        ("dump.any", b"anyshape 1\n%w: f32[2] = weight 0\noutput w = %w".to_vec()),
        ("block.any", include_bytes!("../../../examples/block.any").to_vec()),
        ("in/input_0.pb", write_tensor("x", &x)),
        ("x.npy", npy("<f4", "False", "2, 3", x.as_bytes())),
        ("odd.npy", npy(">f4", "True", "2, 3", &by_columns)),
        ("wide.npy", npy("<f8", "False", "1, 3", &[0; 24])),
        ("flat.npy", npy("<f4", "False", "6,", x.as_bytes())),
        ("tall.npy", npy("<f4", "False", "3, 2", x.as_bytes())),
        ("short.npy", npy("<f4", "False", "2, 3", &[0; 20])),
        ("text.npy", npy("<U1", "False", "1,", &[0; 4])),
    ];
    files.iter().for_each(|(name, bytes)| std::fs::write(folder.path().join(name), bytes).unwrap());
    folder
}

#[test]
fn run_reads_and_writes_folders() {
    let folder = folder();
    assert_eq!(
        printed(
            folder.path(),
            "run negate.onnx --inputs in --outputs out/a --inputs in --outputs out/b"
        ),
        ""
    );
    let expected = Tensor::new(&[2, 3], &[-1f32, -2.0, -3.0, -4.0, -5.0, -6.0]).unwrap();
    for file in ["out/a/output_0.pb", "out/b/output_0.pb"] {
        let written = read_tensor(&std::fs::read(folder.path().join(file)).unwrap()).unwrap();
        assert_eq!(written, ("y".to_owned(), expected.clone()));
    }
}

#[test]
fn run_prints_outputs_of_npy_files_in_any_layout() {
    let folder = folder();
    for file in ["x.npy", "odd.npy", "in/input_0.pb"] {
        let text = printed(folder.path(), &format!("run negate.onnx --input x={file}"));
        assert!(text.contains("  y: f32[2, 3] [-1.0, -2.0, -3.0, -4.0, -5.0, -6.0]\n"), "{text}");
    }
}

#[test]
fn seeded_inputs_take_their_sizes_by_name_or_prefix() {
    let folder = folder();
    let values = |line| {
        printed(folder.path(), line).lines().filter(|line| line.contains("y:")).collect::<String>()
    };
    let text = values("run negate.onnx --at batch_size=4 --at batch=0");
    assert!(text.contains("f32[4, 3]") && text.contains("f32[0, 3] []"), "{text}");
    assert_eq!(
        values("run block.any --at batch=1,seq=7"),
        values("run block.any --at seq=7,batch=1")
    );
    assert!(values("run unranked.onnx --shape x=rows,2 --at rows=5").contains("i64[5, 2]"));
}

#[test]
fn bench_reports_each_call() {
    let text = printed(
        folder().path(),
        "bench negate.onnx --inputs in --inputs in --threads 1 --seconds 0 --json",
    );
    let report: Value = serde_json::from_str(&text).unwrap();
    assert!(report["load_ms"].is_f64());
    let runs = report["runs"].as_array().unwrap();
    assert_eq!(runs.len(), 2);
    assert!(
        runs.iter()
            .all(|run| run["first_ms"].is_f64() && run["median_ms"].is_f64() && run["calls"] == 5)
    );
}

#[test]
fn bad_input_gets_one_error_that_names_it() {
    let folder = folder();
    let cases = [
        ("run absent.onnx", "`absent.onnx`"),
        ("run in", "`in`"),
        ("run page.onnx", "`page.onnx`"),
        ("run broken.any", "`broken.any`, line 2"),
        ("run dump.any", "`weight`"),
        ("run strange.onnx --at n=1", "Odd"),
        ("run negate.onnx", "--at batch_size=N"),
        ("run negate.onnx --at seq=1", "`seq` is not one of the model's sizes"),
        ("run negate.onnx --at batch=-1", "`-1` is not a size"),
        ("run negate.onnx --at batch=9999999999999999", "out of memory"),
        ("run negate.onnx --input z=x.npy", "no input `z`"),
        ("run negate.onnx --input x=absent.npy", "`absent.npy`"),
        ("run negate.onnx --input x=wide.npy", "`x` holds f64"),
        ("run negate.onnx --input x=flat.npy", "must have rank 2"),
        ("run negate.onnx --input x=tall.npy", "`x` axis 1 is 2, but must be 3"),
        ("run negate.onnx --input x=short.npy", "`short.npy`"),
        ("run negate.onnx --input x=text.npy", "`x` must be a tensor of numbers"),
        ("run negate.onnx --inputs absent", "`absent`"),
        ("run negate.onnx --inputs in --inputs in --outputs out", "one --outputs for each call"),
        ("run negate.onnx --inputs in --outputs x.npy", "`x.npy`"),
        ("run positions.onnx --at seq=9", "`x` axis 0 is 9, but must be at most 8"),
        ("run negate.onnx --backend gcc", "gcc"),
        ("bench negate.onnx --seconds nan", "number of seconds"),
        ("dump unranked.onnx", "--shape x="),
        ("ANYSHAPE_LLVM=none run negate.onnx --inputs in --backend llvm", "ANYSHAPE_LLVM"),
        ("ANYSHAPE_LLVM=absent.so run negate.onnx --inputs in --backend llvm", "absent.so"),
    ];
    for (line, expected) in cases {
        let Ran { status, stderr, .. } = anyshape(folder.path(), line);
        assert!(status == Some(1) && stderr.contains(expected), "{line}: {status:?}\n{stderr}");
        assert_eq!(stderr.matches("error:").count(), 1, "{line}\n{stderr}");
    }
}

#[test]
fn without_llvm_auto_says_once_how_to_get_it() {
    let ran = anyshape(
        folder().path(),
        "ANYSHAPE_LLVM=none run unranked.onnx --shape x=n --at n=1 --at n=2",
    );
    assert_eq!(
        (ran.status, ran.stderr.matches("libllvm22").count()),
        (Some(0), 1),
        "{}",
        ran.stderr
    );
    assert_eq!(
        anyshape(
            folder().path(),
            "ANYSHAPE_LLVM=none run negate.onnx --inputs in --backend cranelift"
        )
        .stderr,
        ""
    );
}

#[test]
fn check_shows_shapes_and_conditions() {
    let folder = folder();
    let text = printed(folder.path(), "check positions.onnx");
    assert_eq!(
        text,
        "inputs\n  x: f32[seq]\noutputs\n  y: f32[seq]\nconditions\n  seq <= 8  (node `y`)\n"
    );
    let report: Value =
        serde_json::from_str(&printed(folder.path(), "check negate.onnx --json")).unwrap();
    assert_eq!(
        report["outputs"],
        json!([{ "name": "y", "dtype": "f32", "shape": ["batch_size", 3] }])
    );
    assert!(printed(folder.path(), "check unranked.onnx").contains("no declared rank"));
}

#[test]
fn check_lists_every_unsupported_operator() {
    let ran = anyshape(folder().path(), "check strange.onnx --json");
    let report: Value = serde_json::from_str(&ran.stdout).unwrap();
    let found = report["unsupported"].as_array().unwrap().iter();
    let found: Vec<_> =
        found.map(|one| json!([one["operator"], one["count"], one["node"]])).collect();
    assert_eq!(
        (ran.status, found),
        (Some(1), vec![json!(["Odd", 2, "a"]), json!(["Even", 1, "y"])])
    );
}

#[test]
fn verify_names_the_first_node_that_differs() {
    let folder = folder();
    assert!(printed(folder.path(), "verify block.any --at batch=2,seq=9").contains("y: error"));
    // The interpreter sums in f64, and so keeps the ones that f32 loses by adding them to 1e8 first.
    let cancelling = "anyshape 1
        %x: f32[n] = input x
        %terms: f32[3] = constant [1e8, -1e8, 1]
        %column: f32[n, 1] = reshape %x
        %size = abs %column
        %products = mul %size, %terms
        %total = reduce %products with add axes [1] @\"culprit\"
        %y = tanh %total
        output y = %y";
    std::fs::write(folder.path().join("cancelling.any"), cancelling).unwrap();
    let ran = anyshape(folder.path(), "verify cancelling.any --at n=20");
    assert!(
        ran.status == Some(1) && ran.stderr.contains("at node `culprit` (reduce)"),
        "{}",
        ran.stderr
    );
}

#[test]
fn a_whole_import_dump_is_a_model() {
    let folder = folder();
    let text = printed(folder.path(), "dump block.any --stage import --whole");
    std::fs::write(folder.path().join("copy.any"), text).unwrap();
    let last_line = |model| {
        printed(folder.path(), &format!("run {model} --at batch=1,seq=3"))
            .lines()
            .last()
            .map(str::to_owned)
    };
    assert_eq!(last_line("copy.any"), last_line("block.any"));
}

#[test]
fn explain_lists_profiles_traces_and_draws_the_kernels() {
    let folder = folder();
    let text = printed(folder.path(), "explain block.any");
    assert!(
        text.contains("#0 packed_matmul f32[batch, seq, 192]")
            && text.contains("when batch*seq <= 14"),
        "{text}"
    );
    let kernels = text.matches('#').count();

    let text = printed(
        folder.path(),
        "explain block.any --at batch=1,seq=3 --profile --trace t.json --svg g.svg",
    );
    assert!(text.contains("<= 14 (ran)") && text.contains("limits of this machine"), "{text}");
    let read = |name| std::fs::read_to_string(folder.path().join(name)).unwrap();
    let trace: Value = serde_json::from_str(&read("t.json")).unwrap();
    assert_eq!(trace["traceEvents"].as_array().unwrap().len(), kernels);
    assert_eq!(trace["traceEvents"][0]["args"]["flops"], 3 * 192 * (2 * 64 + 1));
    assert_eq!(read("g.svg").matches("<title>").count(), kernels);

    let marked = "anyshape 1\n%x: f32[n] = input x\n%y = neg %x @\"<b>\"\noutput y = %y";
    std::fs::write(folder.path().join("marked.any"), marked).unwrap();
    printed(folder.path(), "explain marked.any --svg g.svg");
    assert!(read("g.svg").contains("&#60;b&#62;") && !read("g.svg").contains("<b>"));
}
