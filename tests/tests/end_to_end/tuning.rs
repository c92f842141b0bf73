//! `tune`, and the files that it writes.

use std::fs;

use anyshape::{Cpu, Options};
use anyshape_graph::Stage;
use anyshape_passes::{Device, fuse};
use anyshape_schedules::{Blocks, candidates};
use anyshape_targets::CpuSpec;
use anyshape_tests::{call, compile, inputs, optimized, parse};
use serde_json::{Value, json};

use crate::cli::{anyshape, folder, printed, refusal};

const STORED: &str = include_str!("../../stored/version1.tuning.json");

/// One of each template that has candidates, with more than one block along each axis.
const HEAVY: &str = "
    %x: f32[n, 1600] = input x
    %q: f32[2, n, 16] = input q
    %image: f32[1, 32, n, 20] = input image
    %w: f32[1600, 80] = random seed 1 scale 0.1
    %y = matmul %x, %w
    %keys = transpose %q axes [0, 2, 1]
    %scores = matmul %q, %keys
    %weights = softmax %scores
    %z = matmul %weights, %q
    %filters: f32[32, 32, 3, 3] = random seed 2 scale 0.1
    %c: f32[1, 32, n, 20] = conv %image, %filters strides [1, 1] dilations [1, 1] before [1, 1] groups 1
    output y = %y\n output z = %z\n output c = %c";

#[test]
fn no_candidate_changes_a_bit_and_nor_does_a_wild_one() {
    let (graph, folder, cpu) = (parse(HEAVY), folder(), Cpu::host().unwrap());
    let fused = fuse(optimized(&graph).0, Device::Cpu);
    let of = |stage: &Stage| match stage {
        Stage::Kernel(group) => candidates(&fused.graph, group, CpuSpec::of(cpu)),
        _ => Vec::new(),
    };
    let mut all: Vec<Blocks> = fused.stages.iter().flat_map(of).collect();
    all.extend([0, u16::MAX].map(|size| Blocks { rows: size, depth: size, width: size }));
    let calls = [3, 211].map(|n| inputs(&graph, &[n]));
    let plain = compile(&graph, &Options::new());
    let (file, model) = (folder.path().join("t.json"), folder.path().join("heavy.any"));
    fs::write(model, graph.text().to_string()).unwrap();
    for Blocks { rows, depth, width } in all {
        let kinds =
            ["packed_matmul f32 1600 -> 80", "attention f32 16 -> 16", "winograd f32 32 -> 32"];
        let choices = kinds.map(|kernel| {
            json!({ "kernel": kernel, "min_flops": 0, "rows": rows, "depth": depth, "width": width })
        });
        let text = json!({ "format": "anyshape-tuning", "version": 1, "cpu": cpu.name(), "choices": choices });
        fs::write(&file, text.to_string()).unwrap();
        let tuned = compile(&graph, &Options::new().tuning(&file).unwrap());
        for given in &calls {
            assert!(call(&tuned, given).unwrap() == call(&plain, given).unwrap(), "{text}");
        }
    }
    let shown = printed(folder.path(), "explain heavy.any --tuning t.json");
    assert_eq!(
        shown.split("\n#").filter(|kernel| kernel.contains("; tuned")).count(),
        3,
        "{shown}"
    );
}

#[test]
fn tune_writes_what_tuning_reads() {
    let folder = folder();
    for (flags, contests) in
        [("--seconds 600 --dim batch=1 --dim seq=1..40", true), ("--seconds 0", false)]
    {
        let said = printed(folder.path(), &format!("tune block.any --backend cranelift {flags}"));
        assert_eq!(!said.contains("of 0 contests"), contests, "{said}");
        let file = fs::read(folder.path().join("block.tuning.json")).unwrap();
        let file: Value = serde_json::from_slice(&file).unwrap();
        assert!(file["format"] == "anyshape-tuning" && file["choices"].is_array());
        let ran = anyshape(folder.path(), "compile block.any --tuning block.tuning.json");
        assert_eq!((ran.status, &*ran.stderr), (Some(0), ""));
    }
}

#[test]
#[cfg_attr(not(target_arch = "x86_64"), ignore = "the stored tuning is for x86-64")]
fn a_stored_file_gives_a_variant_and_an_unfit_one_says_so() {
    let folder = folder();
    let write = |name, text: &str| fs::write(folder.path().join(name), text).unwrap();
    write("dense.any", include_str!("../../programs/dense.any"));
    write("t.json", &format!("\u{feff}{}", STORED.replace('\n', "\r\n")));
    let shown = printed(folder.path(), "explain dense.any --target-cpu x86-64-v2 --tuning t.json");
    assert!(
        shown.contains("when rows >= 32:")
            && shown.matches("tuned").count() == 1
            && shown.contains("strips of 32"),
        "{shown}"
    );
    for line in ["block.any --target-cpu x86-64-v2", "dense.any --target-cpu x86-64-v3"] {
        let ran = anyshape(folder.path(), &format!("compile {line} --tuning t.json"));
        assert!(ran.status == Some(0) && ran.stderr.contains("the tuning is not used"), "{line}");
    }
    for (text, expected) in [
        (STORED.replace("\"version\": 1", "\"version\": 9"), "from a newer anyshape"),
        (STORED.replace("\"rows\": 48", "\"rows\": -4"), "line 10"),
        (STORED.replace("tuning", "other"), "not a file that `anyshape tune` wrote"),
        (STORED[..40].to_owned(), "EOF"),
    ] {
        write("t.json", &text);
        let said = refusal(folder.path(), "compile dense.any --tuning t.json");
        assert!(said.contains(expected), "{said}");
    }
}
