//! The PTX itself, executed by the emulator behind the runtime's own calls to the driver.
//!
//! A process opens one driver, so each test starts this binary again, with the emulator as its driver.

use std::process::Command;

use anyshape::{Options, Precision, Target};
use anyshape_tests::{call, compile, difference, gpus, inputs, parse, sweep_size};

use super::templates::masked_attention;
use super::{altered, with_emulator};

/// Set in a process whose driver is the emulator.
const SETTINGS: &str = "ANYSHAPE_EMULATOR";
const BLOCK: &str = include_str!("../../../../examples/block.any");

/// Runs the tests that `filters` select, for `target` and on the emulator.
fn run_on_emulator(target: Target, filters: &[&str]) {
    let (folder, mut command) = (with_emulator(), Command::new(std::env::current_exe().unwrap()));
    command.env("LD_LIBRARY_PATH", folder.path()).env(SETTINGS, "");
    let ran = command.env("ANYSHAPE_TARGET", target.to_string()).args(filters).output().unwrap();
    let [report, errors] = [ran.stdout, ran.stderr].map(|it| String::from_utf8(it).unwrap());
    assert!(ran.status.success() && !report.contains(" 0 passed"), "{target}: {report}{errors}");
}

/// Runs `body` as the current test, on the emulator, with the options for each of `targets`.
pub fn on_emulator(targets: &[Target], body: impl FnOnce(Options)) {
    if std::env::var_os(SETTINGS).is_some() {
        return body(gpus().remove(0));
    }
    let thread = std::thread::current();
    let test = thread.name().expect("the harness names a thread after its test");
    targets.iter().for_each(|&target| run_on_emulator(target, &["--exact", test]));
}

/// How many instructions the emulator's warps execute during `work`.
pub fn instructions_in(work: impl FnOnce()) -> u64 {
    // SAFETY: the emulator has no initialisers, and this is the type of its function.
    unsafe {
        let driver = libloading::Library::new("libcuda.so.1").unwrap();
        let count = driver.get::<extern "C" fn() -> u64>(b"executed_instructions").unwrap();
        let before = count();
        work();
        count() - before
    }
}

#[test]
fn every_template_for_ampere() {
    run_on_emulator(Target::CudaSm80, &["gpu::templates::"]);
}

#[test]
fn hoppers_templates() {
    run_on_emulator(Target::CudaSm90a, &["gpu::templates::"]);
}

/// Launches with several outputs, loops, sequences, state, narrow types and failures.
#[test]
fn the_tests_of_compiled_code() {
    let mut modules = vec!["fusion::", "control::", "state::", "faults::"];
    if sweep_size(0, 1) == 1 {
        modules.extend(["halves::", "narrow::", "quantized::", "rewrites::", "padding::every"]);
    }
    run_on_emulator(Target::CudaSm80, &modules);
}

#[test]
fn a_causal_mask_saves_work() {
    on_emulator(&[Target::CudaSm80, Target::CudaSm90a], |gpu| {
        let [some, all] = [0, 1024].map(|ahead| {
            let score = format!("score if(i2 <= i1 + {ahead}, $0[i0, i1, i2], f32(-inf))");
            let graph = parse(&masked_attention("f16", 64, &score));
            let (model, given) = (compile(&graph, &gpu), inputs(&graph, &[512, 1024]));
            let expected = call(&compile(&graph, &Options::new()), &given).unwrap();
            instructions_in(|| {
                assert_eq!(difference(&call(&model, &given).unwrap(), &expected), None)
            })
        });
        // The queries need 9 in 32 of the tiles, and a look at the mask of the others is not free.
        assert!(3 * some < 2 * all, "{some} of {all}");
    });
}

#[test]
fn a_transformer_block_in_each_precision() {
    on_emulator(&[Target::CudaSm80, Target::CudaSm90a], |gpu| {
        let graph = parse(BLOCK);
        let given = inputs(&graph, &[2, 37]);
        let exact = graph.interpret(&given).unwrap();
        let error = |options: Options, precision| {
            let ours = call(&compile(&graph, &options.precision(precision)), &given).unwrap();
            let errors = ours[0].scalars().zip(exact[0].scalars());
            errors.map(|(x, y)| (x.to_f64() - y.to_f64()).powi(2)).sum::<f64>().sqrt()
        };
        assert_eq!(difference(&call(&compile(&graph, &gpu), &given).unwrap(), &exact), None);
        for precision in [Precision::F16, Precision::Bf16, Precision::Int8, Precision::Int16] {
            let [ours, cpu] = [gpu.clone(), Options::new()].map(|it| error(it, precision));
            assert!(ours <= 2.0 * cpu, "{precision:?}: {ours}, and {cpu} on a CPU");
        }
    });
}

/// Exchanges the second and the third register of each left fragment.
fn with_wrong_fragments(ptx: &str) -> String {
    let mut pieces = Vec::from_iter(ptx.split("mma.sync").map(str::to_owned));
    for piece in &mut pieces[1..] {
        let left = piece.split(['{', '}']).nth(3).unwrap().to_owned();
        let mut registers = Vec::from_iter(left.split(", "));
        registers.swap(1, 2);
        *piece = piece.replacen(&left, &registers.join(", "), 1);
    }
    pieces.join("mma.sync")
}

/// None of these changes a loop nest, so the simulator cannot see them.
#[test]
fn faults_of_the_emitter_are_caught() {
    on_emulator(&[Target::CudaSm80], |gpu| {
        let graph = parse(
            "%a: f16[m, 64] = input a\n %b: f16[64, 64] = input b\n %y = matmul %a, %b\n output y = %y",
        );
        let (model, given) = (compile(&graph, &gpu), inputs(&graph, &[40]));
        let expected = graph.interpret(&given).unwrap();
        let outcome = |fault: &dyn Fn(&str) -> String| {
            let program = altered(&model.artifact().unwrap().image, |image| {
                for ptx in &mut image.targets[0].objects {
                    *ptx = fault(str::from_utf8(ptx).unwrap()).into_bytes();
                }
            });
            program.run(&given).map(|it| difference(&it, &expected)).map_err(|it| it.to_string())
        };
        assert_eq!(outcome(&str::to_owned), Ok(None));
        assert!(outcome(&with_wrong_fragments).unwrap().is_some());
        for (right, wrong, message) in [
            ("bar.sync", "// bar.sync", "data race"),
            ("cp.async.wait_group", "// cp.async.wait_group", "data race"),
            ("ld.shared", "ld.global", "not in global memory"),
            ("st.global", "st.shared", "not in shared memory"),
        ] {
            let error = outcome(&|ptx| ptx.replace(right, wrong)).unwrap_err();
            assert!(error.contains(message), "{wrong}: {error}");
        }
    });
}
