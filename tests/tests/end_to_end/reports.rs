//! What the commands print is true.

use std::fs;
use std::path::Path;

use anyshape::{Cpu, Options};
use anyshape_tests::{call, compile, inputs, parse};
use serde_json::Value;

use crate::cli::{anyshape, folder, printed, refusal};

fn write(folder: &Path, name: &str, text: &str) {
    fs::write(folder.join(name), format!("anyshape 1\n{text}")).unwrap();
}

#[test]
fn verify_runs_each_level_or_fails() {
    let folder = folder();
    let flags: String = Cpu::ALL.iter().map(|cpu| format!(" --target-cpu {cpu}")).collect();
    let ran = anyshape(folder.path(), &format!("verify negate.onnx --inputs in{flags}"));
    for cpu in Cpu::ALL {
        let is_verified = ran.stdout.contains(&format!("with code for {cpu}\nverified in\n"));
        assert_eq!(is_verified, cpu.runs_here(), "{}", ran.stdout);
        assert!(cpu.runs_here() || ran.stderr.contains(cpu.name()), "{}", ran.stderr);
    }
    assert_eq!(ran.status, Some(1), "no machine runs every level");
}

#[test]
fn agreeing_on_nan_verifies_nothing() {
    let folder = folder();
    let text =
        "%x: f32[n, 8] = input x\n %w: f32[8, 8] = random seed 1 scale 1\n %p = matmul %x, %w
                %size = abs %p\n %below = neg %size\n %y = log %below\n output y = %y";
    write(folder.path(), "nan.any", text);
    for flags in ["", " --precision bf16 --tolerance 0.1"] {
        let ran = anyshape(folder.path(), &format!("verify nan.any --at n=3{flags}"));
        assert!(ran.status == Some(1) && ran.stderr.contains("`y` is all NaN"), "{}", ran.stderr);
        assert!(!ran.stdout.contains("verified"), "{}", ran.stdout);
    }
}

#[test]
fn a_bound_state_has_the_size_that_is_printed() {
    let folder = folder();
    let text = "%x: f32[n, 3] = input x\n %past: f32[past, 3] = input past
                %all = concat %past, %x axis 0\n %y = neg %all\n output y = %y\n output present = %all";
    write(folder.path(), "m.any", text);
    let bound = |line: &str| format!("{line} m.any --bind present=past");
    let run = |flags: &str| printed(folder.path(), &format!("{} {flags}", bound("run")));
    assert!(run("--at n=2,past=40").contains("y: f32[42, 3]"));
    assert!(run("--at n=2").contains("y: f32[2, 3]"));
    assert!(run("--at n=1 --input past=x.npy").contains("y: f32[3, 3] [-1.0, -2.0, -3.0, -4.0,"));
    let said = refusal(folder.path(), &bound("run --at n=1,past=5 --input past=x.npy"));
    assert!(said.contains("`past` has past=2"), "{said}");

    // Only a call at the size that was asked for, and at no larger one, fits these.
    let bench = |range| bound(&format!("bench --at n=2,past=40 --seconds 0 --dim past={range}"));
    assert!(printed(folder.path(), &bench("40..40")).contains("median"));
    assert!(refusal(folder.path(), &bench("0..39")).contains("past=0..39"));

    let verified = printed(folder.path(), &bound("verify --at n=2,past=40"));
    assert!(
        verified.starts_with("verified") && verified.contains("present: error 0.0"),
        "{verified}"
    );
    assert!(
        refusal(folder.path(), "verify m.any --at n=1,past=1 --bind odd=past").contains("`odd`")
    );
    assert!(printed(folder.path(), &bound("dump")).contains("pool"));
    assert!(!printed(folder.path(), &bound("check")).contains("present"));
}

#[test]
fn no_call_passes_the_worst_case() {
    let folder = folder();
    // The second range has too many calls to plan each.
    for most in [1000, 3_000_000] {
        let text = format!(
            "%x: f32[n] = input x\n require n <= {most}\n %one = reduce %x with add axes [0]
             %rest: f32[{most} - n, 4] = broadcast %one\n %sums = scan %rest with add
             %y = softmax %sums\n output y = %y"
        );
        write(folder.path(), "m.any", &text);
        let line = format!("check m.any --json --backend llvm --dim n=1..{most}");
        let report: Value = serde_json::from_str(&printed(folder.path(), &line)).unwrap();
        let worst = report["workspace"]["bytes"].as_u64().unwrap() as usize;
        let graph = parse(&text);
        let model =
            compile(&graph, &Options::new().backend(anyshape::Backend::Llvm).dim("n", 1..=most));
        let output = call(&model, &inputs(&graph, &[1])).unwrap().remove(0);
        let taken = model.stats().workspace_bytes + output.as_bytes().len();
        assert!(taken <= worst && worst <= taken + taken / 1000, "{taken} against {worst}");
    }
}

#[test]
fn a_gap_that_a_smaller_call_leaves_does_not_pass_the_worst_case() {
    // `%second` takes the place of `%first` only if `n` is large.
    let text =
        "%x: f32[n] = input x\n require n >= 1\n %one: f32[1] = slice %x starts [0] steps [1]
                %many: f32[1000000] = broadcast %one\n %first = scan %many with add
                %head: f32[1] = slice %first starts [1] steps [1]\n %most = softmax %head
                %sum = add %x, %most\n %second = scan %sum with max
                %y = reduce %second with min axes [0]\n output y = %y";
    let (folder, graph) = (folder(), parse(text));
    write(folder.path(), "m.any", text);
    let report = printed(folder.path(), "check m.any --json --dim n=1..1000000");
    let worst = serde_json::from_str::<Value>(&report).unwrap()["workspace"]["bytes"].as_u64();
    let taken = |options: Options| {
        let (model, given) = (compile(&graph, &options), inputs(&graph, &[100_000]));
        assert_eq!(call(&model, &given).unwrap(), graph.interpret(&given).unwrap());
        Some(model.stats().workspace_bytes as u64)
    };
    assert!(
        taken(Options::new().dim("n", 1..=1_000_000)) <= worst && worst < taken(Options::new())
    );
}

#[test]
fn a_layer_that_the_model_lacks_is_an_error_in_a_calibration() {
    let folder = folder();
    printed(folder.path(), "run block.any --at batch=1,seq=9 --outputs out");
    let (_, y) =
        anyshape_onnx::read_tensor(&fs::read(folder.path().join("out/output_0.pb")).unwrap())
            .unwrap();
    fs::write(folder.path().join("out/input_0.pb"), anyshape_onnx::write_tensor("x", &y)).unwrap();
    printed(folder.path(), "calibrate block.any --inputs out -o c.json");
    let good: Value =
        serde_json::from_slice(&fs::read(folder.path().join("c.json")).unwrap()).unwrap();
    for (name, why) in
        [("mistyped".into(), "no layer `mistyped`"), (good["layers"][0]["name"].clone(), "twice")]
    {
        let mut bad = good.clone();
        bad["layers"][1]["name"] = name;
        fs::write(folder.path().join("c.json"), bad.to_string()).unwrap();
        let said =
            refusal(folder.path(), "compile block.any --precision int8 --calibration c.json");
        assert!(said.contains(why), "{said}");
    }
}
