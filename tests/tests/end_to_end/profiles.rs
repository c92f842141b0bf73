//! Declared ranges and specialised kernels.

use anyshape::{ErrorKind, Options};
use anyshape_tests::{backends, call, compile, inputs, parse, random};
use serde_json::Value;

use crate::cli::{folder, printed, refusal};

const BLOCK: &str = include_str!("../../../examples/block.any");

#[test]
fn specialising_changes_no_bit() {
    let block = (parse(BLOCK), [1, 5, 37].map(|size| inputs(&parse(BLOCK), &[size; 2])));
    let random = (0..20).map(random::Case::new);
    let random = random.map(|it| (it.graph(), [1, 2, 3].map(|call| it.calls[call].inputs.clone())));
    let cases = random.chain([block.clone(), block]);
    for ((graph, calls), options) in cases.zip(backends().into_iter().cycle()) {
        let names = || graph.inputs().iter().map(|(port, _)| &port.name);
        let generic = compile(&graph, &options);
        let samples = [&calls[0], &calls[2]].into_iter();
        let options = samples.fold(options, |all, it| all.specialize_for(names().zip(it.clone())));
        let special = compile(&graph, &options);
        for given in &calls {
            assert_eq!(call(&special, given), call(&generic, given), "{}", graph.outline());
        }
    }
}

#[test]
fn only_its_own_signature_runs_a_specialised_kernel() {
    let folder = folder();
    let ran = |line: &str| {
        let text = printed(folder.path(), &format!("explain --profile {line}"));
        text.lines().filter(|line| line.contains("(ran)") && line.contains("specialised")).count()
    };
    printed(folder.path(), "compile block.any --specialize batch=1,seq=20");
    assert!(ran("block.anyshape --at batch=1,seq=20") >= 5);
    assert_eq!(ran("block.anyshape --at batch=2,seq=20"), 0);
    for samples in ["in", "."] {
        let text =
            printed(folder.path(), &format!("explain negate.onnx --specialize-for {samples}"));
        assert!(text.contains("when batch_size == 2"), "{text}");
    }
}

#[test]
fn a_size_outside_its_range_is_refused_by_name() {
    let graph = parse(BLOCK);
    let model = compile(&graph, &Options::new().dim("seq", 2..9).dim("batch", 1..=1));
    assert_eq!(model.inputs()[0].to_string(), "x: f32[1, seq, 64]");
    assert!([2, 8].iter().all(|&seq| call(&model, &inputs(&graph, &[1, seq])).is_ok()));
    for (sizes, expected) in [
        ([1, 9], "axis 1 is 9, but must be at most 8\n  needed by the declared size seq=2..8"),
        ([1, 1], "axis 1 is 1, but must be at least 2"),
        ([2, 4], "axis 0 is 2, but must be 1\n  needed by the declared size batch=1"),
    ] {
        let error = call(&model, &inputs(&graph, &sizes)).unwrap_err();
        assert!(
            error.kind() == ErrorKind::Inputs && error.to_string().contains(expected),
            "{error}"
        );
    }
}

#[test]
fn profiles_that_cannot_hold_are_refused() {
    let folder = folder();
    for (flags, expected) in [
        ("--dim length=1..4", "`length` is not one of the model's sizes; it has `seq`"),
        ("--dim seq=4..1", "the range 4..1 is empty"),
        ("--dim seq=-1", "`-1` is not a size"),
        ("--dim seq=9..20", "accepts no seq=9..20"),
        ("--dim seq=1..4 --specialize seq=5", "rule out seq = 5"),
        ("--specialize seq", "expected NAME=SIZE"),
        ("--specialize-for in", "the sample `x`, of shape [2, 3], fits no input"),
        ("--specialize-for nowhere", "cannot read `nowhere`"),
    ] {
        let said = refusal(folder.path(), &format!("compile positions.onnx {flags}"));
        assert!(said.contains(expected), "{flags}: {said}");
    }
}

#[test]
fn check_gives_the_memory_of_the_largest_call() {
    let folder = folder();
    let flags = "--dim batch=1..3 --dim seq=1..200";
    let worst = |line: &str| {
        let report: Value = serde_json::from_str(&printed(folder.path(), line)).unwrap();
        report["workspace"]["bytes"].as_u64().unwrap() as usize
    };
    printed(folder.path(), &format!("compile block.any {flags}"));
    let bytes = worst(&format!("check block.any --json {flags} --backend llvm"));
    assert_eq!(worst("check block.anyshape --json"), bytes);

    let graph = parse(BLOCK);
    let [with_llvm, at_first] =
        [anyshape::Backend::Llvm, anyshape::Backend::Cranelift].map(|backend| {
            let model = compile(
                &graph,
                &Options::new().backend(backend).dim("batch", 1..=3).dim("seq", 1..=200),
            );
            let output = call(&model, &inputs(&graph, &[3, 200])).unwrap().remove(0);
            model.stats().workspace_bytes + output.as_bytes().len()
        });
    assert_eq!(with_llvm, bytes);
    assert_eq!(worst(&format!("check block.any --json {flags}")), bytes.max(at_first));
    let open = printed(folder.path(), "check block.any --dim seq=1..200");
    assert!(open.contains("unbounded: `batch` has no declared range"), "{open}");
}
