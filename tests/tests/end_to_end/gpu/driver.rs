//! The command line against a stand-in for NVIDIA's driver, which checks how it is called.

use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use crate::cli::{printed, refusal};

/// A folder with `block.any`, its artifact for sm_90, and `libcuda.so`.
fn prepared() -> TempDir {
    let (folder, tests) = (tempfile::tempdir().unwrap(), Path::new(env!("CARGO_MANIFEST_DIR")));
    std::fs::copy(tests.join("../examples/block.any"), folder.path().join("block.any")).unwrap();
    printed(folder.path(), "compile block.any --target cuda:sm_90");
    let mut cc = Command::new("cc");
    cc.current_dir(&folder).args(["-shared", "-fPIC", "-Wall", "-Werror", "-o", "libcuda.so"]);
    assert!(cc.arg(tests.join("tests/end_to_end/gpu/libcuda.c")).status().unwrap().success());
    folder
}

/// The exit status and standard error of a command that finds the stand-in, set up as `machine` says.
fn on(machine: &str, folder: &TempDir, line: &str) -> (Option<i32>, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_anyshape-under-test"));
    command.current_dir(folder).env("LD_LIBRARY_PATH", folder.path()).env("MACHINE", machine);
    let llvm = line.contains(".anyshape").then_some(("ANYSHAPE_LLVM", "none"));
    let ran = command.envs(llvm).args(line.split(' ')).output().unwrap();
    (ran.status.code(), String::from_utf8(ran.stderr).unwrap())
}

/// The driver's version, its devices, their compute capability and their memory.
const HOPPER: &str = "12010 1 9 100000000";

#[test]
fn an_artifact_needs_only_the_driver_and_leaves_nothing_behind() {
    let folder = prepared();
    let (status, report) =
        on(HOPPER, &folder, "bench block.anyshape --at batch=2,seq=9 --seconds 0");
    // Of eight calls, all but the first are a graph.
    let expected = "1 modules for sm_90, 1 streams, 1 graphs launched 7 times, 0 leaks\n";
    assert_eq!((status, &*report), (Some(0), expected));

    let line = "run block.any --target cuda --at batch=1,seq=1 --no-cache";
    let (status, report) = on("13000 2 8 100000000", &folder, line);
    assert!(status == Some(0) && report.starts_with("1 modules for sm_80"), "{report}");
}

#[test]
fn a_machine_that_will_not_do_is_an_error() {
    let folder = prepared();
    for (machine, message) in [
        ("11080 1 9 100000000", "the driver is too old: it has CUDA 11.8, and 12.1 is needed"),
        ("12010 0 9 100000000", "cannot use a GPU: the driver finds no device"),
        ("12010 1 7 100000000", "the device has compute capability 7.x, and 8.0 is needed"),
        ("12010 1 8 100000000", "the code is for cuda:sm_90, but this GPU runs only cuda:sm_80"),
        ("12010 1 9 100000", "out of GPU memory"),
        ("12010 1 9 1000000", "out of GPU memory"),
    ] {
        let (status, report) = on(machine, &folder, "run block.anyshape --at batch=8,seq=100");
        assert!(status == Some(1) && report.contains(message), "{machine}: {report}");
        assert!(report.ends_with(" 0 leaks\n"), "{report}");
    }
}

#[test]
fn without_a_driver_nothing_moves_to_the_cpu() {
    let folder = prepared();
    let Err(error) = anyshape::Target::Cuda.resolved() else {
        return anyshape_tests::announce(
            "NOT TESTED: the lack of a GPU, since this machine has one",
        );
    };
    assert_eq!(error.kind(), anyshape::ErrorKind::Device);
    for line in
        ["run block.anyshape", "run block.any --target cuda", "run block.any --target cuda:sm_80"]
    {
        let said = refusal(folder.path(), &format!("{line} --at batch=1,seq=1"));
        assert_eq!(said, format!("error: {error}\n"));
        assert!(said.contains("cannot use a GPU: "));
    }
}

#[test]
fn options_that_do_not_fit_a_gpu() {
    let folder = prepared();
    printed(folder.path(), "compile block.any -o cpu.anyshape");
    for (line, message) in [
        ("run block.any --target cuda:sm_70", "expected cpu, cuda, cuda:sm_80 or cuda:sm_90"),
        ("run cpu.anyshape --target cuda", "compiled for cpu, not for cuda"),
        ("run block.anyshape --target cpu", "compiled for cuda:sm_90, not for cpu"),
        ("compile block.any --target cuda-sim", "cannot be stored"),
        ("compile block.any --target cuda:sm_80 --backend cranelift", "Cranelift cannot be chosen"),
        ("compile block.any --target cuda:sm_80 ANYSHAPE_LLVM=none", "cannot use LLVM"),
        ("dump block.any --stage ptx", "PTX needs --target"),
        ("dump block.any --stage asm --target cuda:sm_80", "no such stage"),
        ("tune block.any --target cuda-sim", "only schedules for CPUs"),
    ] {
        let said = refusal(folder.path(), line);
        assert!(said.contains(message), "{line}: {said}");
    }
    assert!(!printed(folder.path(), "run --help").contains("cuda-sim"));
    let ptx = printed(folder.path(), "dump block.any --target cuda:sm_80 --stage ptx");
    assert_eq!((ptx.matches(".version").count(), ptx.matches(".target sm_80").count()), (1, 1));
}
