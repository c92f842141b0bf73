//! The command line against the emulator, which checks how NVIDIA's driver is called.

use std::path::Path;

use tempfile::TempDir;

use crate::cli::{printed, refusal};

/// A folder with the emulator, `block.any`, and its artifact for sm_90.
fn prepared() -> TempDir {
    let (folder, tests) = (super::with_emulator(), Path::new(env!("CARGO_MANIFEST_DIR")));
    std::fs::copy(tests.join("../examples/block.any"), folder.path().join("block.any")).unwrap();
    printed(folder.path(), "compile block.any --target cuda:sm_90");
    folder
}

/// The exit status and standard error of a command that finds the emulator, with the settings `machine`.
fn on(machine: &str, folder: &TempDir, line: &str) -> (Option<i32>, String) {
    let mut command = anyshape_tests::command(env!("CARGO_BIN_EXE_anyshape-under-test"));
    command.current_dir(folder).env("LD_LIBRARY_PATH", folder.path());
    command.env("ANYSHAPE_EMULATOR", format!("report {machine}"));
    let llvm = line.contains(".anyshape").then_some(("ANYSHAPE_LLVM", "none"));
    let ran = command.envs(llvm).args(line.split(' ')).output().unwrap();
    (ran.status.code(), String::from_utf8(ran.stderr).unwrap())
}

/// An H100 under the oldest driver that is supported.
const HOPPER: &str = "version=12010";

#[test]
fn an_artifact_needs_only_the_driver_and_leaves_nothing_behind() {
    let folder = prepared();
    let (status, report) =
        on(HOPPER, &folder, "bench block.anyshape --at batch=2,seq=9 --seconds 0");
    // Of eight calls, the first is no graph. Nor is the second if the pool gives it other addresses.
    let expected =
        |n| format!("sm_90 on device 0, 1 graphs launched {n} times, 0 overlaps, 0 leaks\n");
    assert!(status == Some(0) && [6, 7].map(expected).contains(&report), "{report}");

    for (machine, device, expected) in [
        ("version=13000 devices=2 capability=8", 1, "sm_80 on device 1"),
        ("version=12040", 0, "sm_90a on device 0"),
        ("version=12030", 0, "sm_90 on device 0"),
        ("version=13000 capability=10", 0, "sm_90 on device 0"),
    ] {
        assert_eq!(
            on(machine, &folder, &format!("compile block.any --target cuda --device {device}")).0,
            Some(0)
        );
        let line = format!("run block.anyshape --device {device} --at batch=1,seq=1");
        let (status, report) = on(machine, &folder, &line);
        assert!(status == Some(0) && report.starts_with(expected), "{report}");
    }
}

#[test]
fn a_device_that_computes_wrongly_or_is_not_there_is_refused() {
    let folder = prepared();
    for (flag, message) in [
        ("", "wrong in a known-answer test"),
        (" --device 1", "there is no device 1; the driver finds 1"),
    ] {
        let (status, report) =
            on("idle", &folder, &format!("run block.any --target cuda --at batch=1,seq=1{flag}"));
        assert!(status == Some(1) && report.contains(message), "{report}");
    }
}

#[test]
fn one_artifact_holds_cubins_and_code_for_a_cpu() {
    let (folder, ptxas) = (prepared(), super::PTXAS.display());
    let compile = "compile block.any --target cuda:sm_80 --target-cpu x86-64-v2 -o both.anyshape";
    printed(folder.path(), &format!("{compile} ANYSHAPE_PTXAS={ptxas}"));
    let model = anyshape::Model::load(folder.path().join("both.anyshape")).unwrap();
    let [cpu, gpu] = &model.artifact().unwrap().image.targets[..] else {
        panic!("it has two machines")
    };
    assert_eq!(
        (&*cpu.target, &*gpu.target, gpu.cubins.len()),
        ("x86-64-v2", "cuda:sm_80", gpu.objects.len())
    );
    let graph =
        anyshape_tests::parse(&std::fs::read_to_string(folder.path().join("block.any")).unwrap());
    let given = anyshape_tests::inputs(&graph, &[2, 3]);
    let ours = anyshape_tests::call(&model, &given).unwrap();
    assert_eq!(anyshape_tests::difference(&ours, &graph.interpret(&given).unwrap()), None);
    // The emulator refuses every cubin, so this also falls back on the PTX.
    let (status, report) =
        on(HOPPER, &folder, "run both.anyshape --target cuda --at batch=1,seq=1");
    assert!(status == Some(0) && report.starts_with("sm_80"), "{report}");
}

#[test]
fn without_a_graph_the_kernels_are_launched_one_by_one() {
    let line = "bench block.anyshape --at batch=2,seq=9 --seconds 0";
    let (status, report) = on("no-graphs", &prepared(), line);
    assert_eq!(
        (status, &*report),
        (Some(0), "sm_90 on device 0, 0 graphs launched 0 times, 0 overlaps, 0 leaks\n")
    );
}

#[test]
fn hoppers_own_code_overlaps_its_launches() {
    let (folder, line) = (prepared(), "bench block.anyshape --at batch=2,seq=9 --seconds 0");
    printed(folder.path(), "compile block.any --target cuda:sm_90a");
    let (status, report) = on("version=12040", &folder, line);
    assert!(
        status == Some(0) && report.starts_with("sm_90a") && !report.contains(" 0 overlaps"),
        "{report}"
    );
    for (machine, message) in [
        (HOPPER, "it has CUDA 12.1, and 12.4 is needed"),
        (
            "version=13000 capability=10",
            "the code is for cuda:sm_90a, but this GPU needs cuda:sm_90",
        ),
    ] {
        let (status, report) = on(machine, &folder, line);
        assert!(status == Some(1) && report.contains(message), "{report}");
    }
}

#[test]
fn a_machine_that_will_not_do_is_an_error() {
    let folder = prepared();
    for (machine, message) in [
        ("version=11080", "the driver is too old: it has CUDA 11.8, and 12.1 is needed"),
        ("devices=0", "cannot use a GPU: the driver finds no device"),
        ("capability=7", "the device has compute capability 7.0, and 8.0 is needed"),
        ("capability=8", "the code is for cuda:sm_90, but this GPU needs cuda:sm_80"),
        ("devices=-1", "an unknown error (CUDA error 12345)"),
        ("memory=0", "out of GPU memory"),
        ("memory=100000", "out of GPU memory"),
        ("memory=1000000", "out of GPU memory"),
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
        (
            "run block.any --target cuda:sm_70",
            "expected cpu, cuda, cuda:sm_80, cuda:sm_90 or cuda:sm_90a",
        ),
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
    assert!(ptx.contains(".version 8.1\n.target sm_80"));
}

#[test]
fn explain_needs_no_gpu_and_finds_the_main_loops_free_of_slow_accesses() {
    let (folder, ptxas) = (prepared(), super::PTXAS.display());
    for flags in [
        "sm_80",
        "sm_80 --tf32",
        "sm_80 --precision f16",
        "sm_90a --precision f16",
        "sm_90a --precision int8",
    ] {
        let said = printed(
            folder.path(),
            &format!("explain block.any --target cuda:{flags} ANYSHAPE_PTXAS={ptxas}"),
        );
        let facts: Vec<_> = said.lines().filter(|line| line.contains("threads, ")).collect();
        assert!(
            facts.len() > 10 && facts.iter().all(|line| line.contains(" 0 bytes spilled")),
            "{said}"
        );
        let in_main_loops =
            said.matches(" in the main loop").count() - said.matches(" 0 in the main loop").count();
        assert!(in_main_loops == 0 && !said.contains("not surveyed"), "{flags}: {said}");
    }
}
