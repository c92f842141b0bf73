//! Faults that a long-lived process meets. Those that need `fork` are in the Python tests.

use std::fs;

use anyshape::DType::{F32, I64};
use anyshape::{Backend, ErrorKind, Model, Options, Tensor};
use anyshape_onnx::write::Writer;
use anyshape_tests::{call, compile, inputs, parse, seeded};

use crate::cli::{folder, printed};

fn zeros(shape: &[usize]) -> Tensor {
    Tensor::new(shape, &vec![0f32; shape.iter().product()]).unwrap()
}

/// It has four megabytes of weights, and compiles again for a call in which `a` and `b` differ in their rows.
fn two_inputs(options: Options) -> Model {
    let weights = seeded(F32, &[1024, 1024], &mut fastrand::Rng::with_seed(1));
    let writer = Writer::new(17)
        .input("a", F32, "n, 1024")
        .input("b", F32, "n, 1024")
        .constant("w", &weights);
    options
        .load_bytes(
            &writer.op("Add", "a, b", "sum").op("MatMul", "sum, w", "y").output("y").bytes(),
        )
        .unwrap()
}

#[test]
fn a_malformed_request_compiles_nothing() {
    let model = two_inputs(Options::new());
    let numbers = Tensor::from_bytes(I64, &[0, 1024], &[]).unwrap();
    for b in [zeros(&[2, 1024]), zeros(&[1, 1000]), zeros(&[1]), numbers] {
        assert_eq!(call(&model, &[zeros(&[3, 1024]), b]).unwrap_err().kind(), ErrorKind::Inputs);
    }
    assert_eq!(model.stats().compiles, 1);
}

#[test]
fn a_program_that_a_call_compiles_shares_the_weights() {
    let model = two_inputs(Options::new().memory_limit(6 << 20));
    call(&model, &[zeros(&[3, 1024]), zeros(&[1, 1024])]).unwrap();
    assert_eq!(model.stats().compiles, 2);
}

#[test]
fn recycled_outputs_stay_within_the_limit() {
    let graph = parse("%x: f32[n] = input x\n %y = neg %x\n output y = %y");
    let model = compile(&graph, &Options::new().memory_limit(4 << 20));
    drop(Vec::from_iter((0..20).map(|_| call(&model, &[zeros(&[1 << 18])]).unwrap())));
    assert!((1..=4 << 20).contains(&model.stats().workspace_bytes));
}

#[test]
fn an_idle_model_gives_back_what_a_burst_took() {
    let graph =
        parse("%x: f32[n, 8] = input x\n %a = softmax %x\n %y = softmax %a\n output y = %y");
    let model = compile(&graph, &Options::new());
    call(&model, &[zeros(&[1 << 20, 8])]).unwrap();
    assert!(model.stats().workspace_bytes >= 64 << 20);
    let is_released = |_| {
        std::thread::sleep(std::time::Duration::from_millis(100));
        model.stats().workspace_bytes == 0
    };
    assert!((0..1200).any(is_released));
}

#[test]
fn a_thread_with_a_small_stack_compiles_and_calls() {
    let work = || {
        let graph = include_bytes!("../../../examples/block.any");
        let model = Options::new().backend(Backend::Llvm).load_bytes(graph).unwrap();
        call(&model, &[zeros(&[1, 3, 64])]).unwrap();
        call(&two_inputs(Options::new()), &[zeros(&[3, 1024]), zeros(&[1, 1024])]).unwrap();
    };
    std::thread::Builder::new().stack_size(128 << 10).spawn(work).unwrap().join().unwrap();
}

#[test]
#[cfg(unix)]
fn a_limit_on_file_size_stops_only_the_write() {
    let folder = folder();
    let limited = |line: &str| {
        let script = format!("ulimit -f 8; exec $ANYSHAPE_RUNNER \"$0\" {line}");
        let mut shell = std::process::Command::new("sh");
        shell.args(["-c", &script, env!("CARGO_BIN_EXE_anyshape-under-test")]);
        shell.current_dir(folder.path()).env("ANYSHAPE_CACHE_DIR", "cache").output().unwrap()
    };
    assert_eq!(limited("run block.any --at batch=1,seq=2").status.code(), Some(0));
    let refused = limited("compile block.any -o m.anyshape");
    assert!(
        refused.status.code() == Some(1)
            && String::from_utf8_lossy(&refused.stderr).contains("cannot write")
    );
}

#[test]
fn a_partial_file_goes_unless_it_is_being_written() {
    let folder = folder();
    let (folder, programs) = (folder.path(), folder.path().join("cache/programs"));
    printed(folder, "ANYSHAPE_CACHE_DIR=cache run negate.onnx --at batch=1");
    let entry = fs::read_dir(&programs)
        .unwrap()
        .map(|it| it.unwrap().path())
        .find(|it| it.extension().unwrap() == "anyshape")
        .unwrap();
    let [(left, _), (written, file)] = ["left", "written"].map(|name| {
        let path = entry.with_extension(format!("anyshape.{name}.partial"));
        let file = fs::File::create(&path).unwrap();
        file.set_len(999_000)
            .and_then(|()| {
                file.set_modified(std::time::SystemTime::now() - std::time::Duration::from_secs(5))
            })
            .unwrap();
        (path, file)
    });
    file.lock().unwrap();
    printed(folder, "ANYSHAPE_CACHE_DIR=cache ANYSHAPE_CACHE_MB=1 run positions.onnx --at seq=1");
    assert_eq!([left, written, entry].map(|path| path.exists()), [false, true, false]);
}

#[test]
fn stats_count_calls_and_name_the_code() {
    let graph = parse("%x: f32[n] = input x\n %y = neg %x\n output y = %y");
    let model = compile(&graph, &Options::new().backend(Backend::Cranelift));
    (0..3).for_each(|n| drop(call(&model, &inputs(&graph, &[n])).unwrap()));
    model.run([("z", zeros(&[1]))]).unwrap_err();
    let stats = model.stats();
    assert_eq!(
        (stats.calls, stats.latency.iter().sum(), Vec::from_iter(stats.errors())),
        (4, 3u64, vec![(ErrorKind::Inputs, 1)])
    );
    assert_eq!((stats.backend, stats.cpu), (Some("cranelift"), anyshape::Cpu::host()));
}

#[test]
fn an_artifact_tells_where_it_is_from() {
    let folder = folder();
    let check = |model: &str| {
        printed(
            folder.path(),
            &format!("compile {model} -o m.anyshape --dim batch=1..4 --precision bf16"),
        );
        printed(folder.path(), "check m.anyshape")
            .split_once("compiled with\n")
            .unwrap()
            .1
            .to_owned()
    };
    let (block, negate) = (check("block.any"), check("negate.onnx"));
    assert!(block.contains(concat!("version: ", env!("CARGO_PKG_VERSION"))), "{block}");
    assert!(block.contains("options: --dim batch=1..4 --precision bf16"), "{block}");
    assert_ne!(block.lines().nth(1), negate.lines().nth(1));
}
