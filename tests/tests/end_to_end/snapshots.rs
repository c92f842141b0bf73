//! Every stage's dump of the programs in `programs/`, each of which is also run.
//!
//! `INSTA_UPDATE=always` rewrites the snapshots. The `llvm` stage needs LLVM 22.1.

use std::path::Path;

use anyshape_tests::{check_calls, inputs, parse, simulator};

use crate::cli::printed;

const GRAPH: &[&str] = &["import", "optimized", "fused"];
const ALL: &[&str] = &["import", "optimized", "fused", "loops", "clif", "llvm", "asm"];

fn snapshot(name: &str, stages: &[&str], sizes: &[&[i64]]) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("programs");
    for stage in stages {
        // Cranelift's code is pinned by the lock file, whereas LLVM's varies with its release.
        let backend = if *stage == "asm" { "cranelift" } else { "llvm" };
        let flags = format!("--stage {stage} --backend {backend} --target-cpu x86-64-v4");
        insta::assert_snapshot!(
            format!("{name}.{stage}"),
            printed(&folder, &format!("dump {name}.any {flags}"))
        );
    }
    anyshape_tests::check(
        &std::fs::read_to_string(folder.join(format!("{name}.any"))).unwrap(),
        sizes,
    );
}

/// The nests are the same for every GPU, and are what the simulator runs.
#[test]
fn on_a_gpu() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("programs");
    for (name, stages, syms) in [
        ("lookup", &["loops", "ptx"][..], &[9][..]),
        ("half_dense", &["loops"], &[17]),
        ("spelled_out", &["loops"], &[2, 19]),
    ] {
        for stage in stages {
            let text =
                printed(&folder, &format!("dump {name}.any --stage {stage} --target cuda:sm_80"));
            insta::assert_snapshot!(format!("{name}.gpu.{stage}"), text);
        }
        let graph = parse(&std::fs::read_to_string(folder.join(format!("{name}.any"))).unwrap());
        check_calls(&graph, &[simulator()], [inputs(&graph, syms)]);
    }
}

#[test]
fn scaled_sum() {
    snapshot("scaled_sum", ALL, &[&[0], &[1], &[37]]);
}

#[test]
fn lookup() {
    snapshot("lookup", ALL, &[&[0], &[1], &[9]]);
}

#[test]
fn dense() {
    snapshot("dense", &ALL[..5], &[&[1], &[14], &[15]]);
}

#[test]
fn spelled_out() {
    snapshot("spelled_out", &[GRAPH, &["loops"]].concat(), &[&[1, 1], &[2, 19]]);
}
