//! Seeded random models against the interpreter, and the tools that judge and shrink them.

use std::collections::BTreeMap;

use anyshape::{DType, Tensor};
use anyshape_core::scalar::Func;
use anyshape_graph::Op;
use anyshape_tests::random::Case;
use anyshape_tests::reference::{Reference, Rounding};
use anyshape_tests::shrink::{Example, Shrink};
use anyshape_tests::{inputs, optimized, parse, sweep_size};

fn check(arguments: &str, mode: &[(&str, &str)]) {
    let mut command = anyshape_tests::command(env!("CARGO_BIN_EXE_random-models"));
    command.arg("check").args(arguments.split(' ')).args(["--out", env!("CARGO_TARGET_TMPDIR")]);
    let ran = command.envs(mode.iter().copied()).output().unwrap();
    assert!(ran.status.success(), "{}", String::from_utf8_lossy(&ran.stderr));
}

#[test]
fn each_subject_in_turn() {
    check(&format!("0..{} --in-turn", sweep_size(250, 5000)), &[]);
}

#[test]
fn each_subject_in_turn_between_guard_pages() {
    check(
        &format!("5000..{} --in-turn", 5000 + sweep_size(250, 5000)),
        &[("ANYSHAPE_GUARD_PAGES", "1")],
    );
}

#[test]
fn each_subject_in_turn_with_every_pipeline() {
    check(&format!("0..{} --in-turn", sweep_size(150, 5000)), &[("ANYSHAPE_PIPELINES", "all")]);
}

#[test]
fn the_models_reach_every_kind_of_kernel() {
    let mut counts = BTreeMap::<&str, usize>::new();
    for seed in 0..300 {
        let (graph, _) = optimized(&Case::new(seed).graph());
        graph.ids().for_each(|id| *counts.entry(graph[id].op.name()).or_default() += 1);
    }
    let wanted = "matmul packed_matmul block_matmul depthwise winograd attention softmax layer_norm
                  rms_norm gelu scan sort scatter gather bind if loop";
    for name in wanted.split_whitespace() {
        assert!(counts.contains_key(name), "none has {name}: {counts:?}");
    }
}

#[test]
fn an_error_of_a_thousandth_in_one_element_is_seen() {
    let (mut seen, mut tried) = (0, 0);
    for case in (0..100).map(Case::new) {
        let (graph, call) = (case.graph(), &case.calls[3]);
        let mut reference = Reference::new(&graph, &call.inputs, Rounding::Ours).unwrap();
        let mut outputs = reference.expected.clone();
        let Some(y) = outputs.iter_mut().find(|y| y.dtype() == DType::F32 && !y.is_empty()) else {
            continue;
        };
        let nudged = |at| (y.get(at).to_f64() + if at == y.len() / 2 { 1e-3 } else { 0.0 }).into();
        *y = Tensor::from_fn(y.dtype(), y.shape(), nudged).unwrap();
        seen += usize::from(reference.difference(&outputs).is_some());
        tried += 1;
    }
    // The others have passed through halves, or lie on a jump.
    assert!(tried > 80 && 10 * seen > 8 * tried, "{seen} of {tried}");
}

#[test]
fn exact_results_have_no_slack_and_a_jump_after_rounding_has_some() {
    let graph = parse(
        "%x: f32[n] = input x\n %twice = add %x, %x\n %exact = floor %twice
         %total = reduce %x with add axes [0]\n %rounded = floor %total
         output exact = %exact\n output rounded = %rounded",
    );
    let vector = |values: &[f32]| Tensor::new(&[values.len()], values).unwrap();
    let given = [vector(&[0.5, 1.5])];
    let mut reference = Reference::new(&graph, &given, Rounding::Ours).unwrap();
    assert_eq!(reference.difference(&[vector(&[1.0, 3.0]), vector(&[1.0])]), None);
    assert!(reference.difference(&[vector(&[1.0, 3.0000002]), vector(&[2.0])]).is_some());
}

#[test]
fn a_failure_shrinks_to_the_nodes_that_matter() {
    let graph = parse(
        "%x: f32[m, n] = input x\n %w: f32[n, 3] = input w\n %p = matmul %x, %w\n %a = abs %p
         %t = transpose %a axes [1, 0]\n %e = erf %t\n %y = softmax %e\n output y = %y",
    );
    let fails = |Example { graph, .. }: &Example| {
        let reads_transposed = |id| matches!(graph[graph[id].args[0]].op, Op::Transpose(_));
        graph.ids().any(|id| graph[id].op == Op::Map(Func::Erf.into()) && reads_transposed(id))
    };
    let least = Example { inputs: inputs(&graph, &[2, 5]), graph }.shrunk(fails).graph;
    let operators: Vec<&str> = least.ids().map(|id| least[id].op.name()).collect();
    assert_eq!(operators, ["input", "transpose", "erf"]);
}
