//! A model starts on Cranelift's code, and LLVM's takes over.

use std::fs;
use std::path::{Path, PathBuf};

use anyshape::{Backend, Options};
use anyshape_graph::Graph;
use anyshape_runtime::unstable::ModelExt;
use anyshape_tests::{call, compile, inputs, parse};

use crate::cli::{anyshape, folder, printed};

/// Layers of different widths, so that LLVM takes far longer than Cranelift.
fn layers(count: usize) -> Graph {
    let layer = |n: usize| {
        let [from, to] = [n, n + 1].map(|n| 40 + 3 * n);
        format!(
            "%w{n}: f32[{from}, {to}] = random seed {n} scale 0.2\n %y{n} = matmul %x{n}, %w{n}\n %x{} = softmax %y{n}\n",
            n + 1
        )
    };
    parse(&format!(
        "%x0: f32[n, 40] = input x\n{}output y = %x{count}",
        (0..count).map(layer).collect::<String>()
    ))
}

fn files(folder: &Path, ending: &str) -> Vec<PathBuf> {
    let all = fs::read_dir(folder.join("cache/programs")).unwrap().map(|it| it.unwrap().path());
    all.filter(|path| path.extension().is_some_and(|own| own == ending)).collect()
}

#[test]
fn calls_give_the_same_bits_before_during_and_after_the_swap() {
    let graph = layers(12);
    let (llvm, x) =
        (compile(&graph, &Options::new().backend(Backend::Llvm)), inputs(&graph, &[37]));
    let (expected, model) = (call(&llvm, &x).unwrap(), compile(&graph, &Options::new()));
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| model.wait_until_optimized().unwrap());
        while !waiter.is_finished() {
            assert_eq!(call(&model, &x).unwrap(), expected);
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
    });
    assert_eq!(call(&model, &x).unwrap(), expected);

    let steps = |model: &anyshape::Model| {
        format!("{:?}", model.internals().program.as_ref().unwrap().procedure())
    };
    assert_eq!(steps(&model), steps(&llvm));
    let objects =
        [model.first_artifact(), model.artifact()].map(|it| &it.unwrap().image.targets[0].objects);
    assert!(objects[0] != objects[1] && model.stats().compiles == 1);
}

#[test]
fn what_is_saved_is_the_final_code() {
    let bytes = |backend| compile(&layers(3), &Options::new().backend(backend)).to_bytes().unwrap();
    assert!(bytes(Backend::Auto) == bytes(Backend::Llvm));
}

#[test]
fn a_process_that_ends_at_once_leaves_the_final_code_or_has_the_next_one_make_it() {
    let folder = folder();
    let folder = folder.path();
    fs::write(folder.join("m.any"), layers(12).text().to_string()).unwrap();
    let run = |flags: &str| {
        printed(folder, &format!("ANYSHAPE_CACHE_DIR=cache run m.any --at n=2{flags}"))
    };
    assert!(run("").starts_with("compiled") && files(folder, "begun").is_empty());
    assert!(!run(" --backend llvm").starts_with("compiled"));

    // A process that is killed leaves only its marker.
    let entry = files(folder, "anyshape").remove(0);
    let whole = fs::read(&entry).unwrap();
    fs::remove_file(&entry).unwrap();
    let mut command = anyshape_tests::command(env!("CARGO_BIN_EXE_anyshape-under-test"));
    command
        .current_dir(folder)
        .env("ANYSHAPE_CACHE_DIR", "cache")
        .args(["run", "m.any", "--at", "n=2"]);
    let mut child = command.stdout(std::process::Stdio::null()).spawn().unwrap();
    while files(folder, "begun").is_empty() {
        assert!(child.try_wait().unwrap().is_none(), "no marker was seen");
    }
    child.kill().and_then(|()| child.wait()).unwrap();
    run("");
    assert!(fs::read(&entry).unwrap() == whole && files(folder, "begun").is_empty());
}

#[test]
fn an_exit_during_the_compile_is_clean() {
    let folder = folder();
    for count in 1..=24 {
        fs::write(folder.path().join("m.any"), layers(count).text().to_string()).unwrap();
        let ran = anyshape(folder.path(), &format!("run m.any --no-cache --at n={}", 40 * count));
        assert_eq!((ran.status, &*ran.stderr), (Some(0), ""));
    }
}
