//! Random numbers are new wherever they should be, and repeat only when that is asked for.

use std::collections::HashSet;

use anyshape::DType::{BF16, Bool, F16, F32, I64};
use anyshape::plugin::Operator;
use anyshape::{Model, Operators, Options, Tensor};
use anyshape_onnx::write::{Attribute, Writer};
use anyshape_tests::{backends, call};

use crate::cli::{folder, printed};

fn zeros(count: usize) -> Tensor {
    Tensor::new(&[count], &vec![0f32; count]).unwrap()
}

#[track_caller]
fn assert_all_differ(tensors: &[Tensor]) {
    let values: Vec<u64> = tensors.iter().flat_map(|it| it.scalars().map(|x| x.bits())).collect();
    assert!(
        values.len() > 1 && values.len() == HashSet::<_>::from_iter(&values).len(),
        "{values:?}"
    );
}

/// As `f64`, so that no two draws are equal by chance.
fn noise(seed: Option<f64>) -> Vec<(&'static str, Attribute)> {
    let seed = seed.map(|seed| ("seed", seed.into()));
    seed.into_iter().chain([("dtype", anyshape::DType::F64.into())]).collect()
}

fn pair(seed: Option<f64>) -> Vec<u8> {
    let start = Writer::new(17).input("a", F32, "n").input("b", F32, "n");
    start.node("RandomUniformLike", "a", "y", &noise(seed)).output("y, b").bytes()
}

#[test]
fn each_process_draws_anew_unless_it_is_given_a_seed() {
    let folder = folder();
    std::fs::write(folder.path().join("m.onnx"), pair(None)).unwrap();
    printed(folder.path(), "compile m.onnx");
    let drawn = |line: &str| {
        printed(folder.path(), &format!("run {line} --at n=4")).lines().nth(2).unwrap().to_owned()
    };
    for model in ["m.onnx", "m.anyshape"] {
        assert_ne!(drawn(model), drawn(model));
        assert_eq!(drawn(&format!("{model} --seed 1")), drawn("m.onnx --seed 1"));
        assert_ne!(drawn(&format!("{model} --seed 2")), drawn("m.onnx --seed 1"));
    }
    assert!(printed(folder.path(), "verify m.onnx --at n=4").starts_with("verified"));
}

#[test]
fn a_compile_in_a_call_does_not_start_the_numbers_again() {
    for (options, seed) in [(Options::new(), Some(3.0)), (Options::new().seed(3), None)] {
        let model = options.load_bytes(&pair(seed)).unwrap();
        assert_all_differ(
            &[4, 5].map(|other| call(&model, &[zeros(4), zeros(other)]).unwrap().remove(0)),
        );
        assert_eq!(model.stats().compiles, 2);
    }
}

/// Models in which `operator` of `x` runs several times in one call.
fn repeating(operator: &str, attributes: &[(&str, Attribute)]) -> Vec<Writer> {
    let start = || Writer::new(17).input("x", F32, "2").scalar("three", 3i64);
    let body = || Writer::default().input("i", I64, "").input("go", Bool, "");
    let drawing = |body: Writer| body.node(operator, "x", "drawn", attributes);
    let looped = |body: Writer| [("body", body.into())];
    let branch = || drawing(Writer::default()).output("drawn").into();
    let branching = body().op("Less", "i, three", "is").node(
        "If",
        "is",
        "r",
        &[("then_branch", branch()), ("else_branch", branch())],
    );
    let inner = body().node("Loop", "three, ", "r", &looped(drawing(body()).output("go, drawn")));
    let item = || drawing(Writer::default().input("item", F32, "")).output("drawn");
    let listed = start().op("SequenceConstruct", "x, x, x", "list");
    let joined = [("axis", 0.into())];
    vec![
        start().node("Loop", "three, ", "y", &looped(drawing(body()).output("go, drawn"))),
        start().node("Loop", "three, ", "y", &looped(branching.output("go, r"))),
        start().node("Loop", "three, ", "y", &looped(inner.output("go, r"))),
        start().node("Scan", "x", "y", &[("body", item().into()), ("num_scan_inputs", 1.into())]),
        // Carrying a sequence unrolls it.
        listed.clone().node(
            "Loop",
            "three, , list",
            "last, y",
            &looped(drawing(body().unranked("s", F32)).output("go, s, drawn")),
        ),
        listed.node("SequenceMap", "list", "all", &looped(item())).node(
            "ConcatFromSequence",
            "all",
            "y",
            &joined,
        ),
    ]
}

#[test]
fn each_iteration_draws_anew() {
    for seed in [None, Some(1.0)] {
        for writer in repeating("RandomNormalLike", &noise(seed)) {
            let model = Model::from_bytes(&writer.output("y").bytes()).unwrap();
            assert_all_differ(&[0, 1].map(|_| call(&model, &[zeros(2)]).unwrap().remove(0)));
        }
    }
}

#[test]
fn a_native_operator_gets_another_number_in_each_iteration() {
    let mut operators = Operators::new();
    let number = Operator::new("test.Number", "f32[n] -> u64[1]", |call| {
        call.output::<u64>(0)?[0] = call.number();
        Ok(())
    });
    operators.add(number).unwrap();
    for writer in repeating("test.Number", &[]) {
        let model = Options::new()
            .operators(operators.clone())
            .load_bytes(&writer.output("y").bytes())
            .unwrap();
        let numbers = [0, 1].map(|_| call(&model, &[zeros(2)]).unwrap().remove(0));
        assert_all_differ(&numbers);
        assert_eq!(numbers.map(|all| all.get(0).bits()), [0, 1]);
    }
}

#[test]
fn a_uniform_draw_stays_below_its_upper_end_in_any_type() {
    for (dtype, low, high) in
        [(F16, 0.0, 1.0), (BF16, -1.0, 0.0), (F16, 0.1f32, 0.101f32), (F32, 1e6, 1e6 + 1.0)]
    {
        let (low, high) = (f64::from(low), f64::from(high));
        let attributes = [
            ("dtype", dtype.into()),
            ("low", low.into()),
            ("high", high.into()),
            ("shape", [50_000].into()),
        ];
        let file = Writer::new(22).node("RandomUniform", "", "y", &attributes).output("y").bytes();
        for options in backends() {
            let drawn = call(&options.seed(1).load_bytes(&file).unwrap(), &[]).unwrap().remove(0);
            assert!(drawn.scalars().all(|value| (low..high).contains(&value.to_f64())), "{dtype}");
        }
    }
}
