//! Nothing in a model is ignored, and an integer is the same wherever it comes from.

use anyshape_core::DType::{F32, I32, I64};
use anyshape_core::{Scalar, Tensor};
use anyshape_onnx::write::{Attribute, Writer};

use crate::harness::{Program, text};

fn start(opset: i64) -> Writer {
    Writer::new(opset).input("x", F32, "2, 3, 4")
}

#[test]
fn what_could_change_the_result_is_refused() {
    let one = || Attribute::from(1);
    let elu = || {
        Writer::new(17).node("Elu", "a", "b", &[("alpha", Attribute::reference("k"))]).output("b")
    };
    let function = || start(17).function("our.F", "a", &[], elu());
    let windowed = [("state_window", 2.into())];
    let cases = [
        (start(17).node("Softmax", "x", "y", &[("axes", one())]), "`axes` is unknown"),
        (
            start(18).node("ReduceMax", "x", "y", &[("axes", [1].into())]),
            "`axes` is unknown in opset 18",
        ),
        (start(17).node("Conv", "x, x", "y", &[("ceil_mode", one())]), "`ceil_mode` is unknown"),
        (start(17).node("Softmax", "x", "y", &[("axis", [1].into())]), "must have the type int"),
        (start(17).node("Softmax", "x", "y", &[("axis", one()), ("axis", one())]), "`axis` twice"),
        (function().node("our.F", "x", "y", &[("k", "two".into())]), "must have the type float"),
        (start(17).op("Add", "x, x, x", "y"), "3 inputs, and takes at most 2"),
        (start(17).ints("w", &[1]).ints("w", &[2]).op("Neg", "w", "y"), "`w` is defined twice"),
        (start(17).ints("y", &[1]).op("Neg", "x", "y"), "`y` is defined twice"),
        (
            function().function("our.F", "a", &[], elu()).op("our.F", "x", "y"),
            "`F` is defined twice",
        ),
        (
            start(17).node(
                "Constant",
                "",
                "y",
                &[("value_int", one()), ("value_float", 2.0.into())],
            ),
            "2 values",
        ),
        (
            start(17).node(
                "Conv",
                "x, x",
                "y",
                &[("auto_pad", "VALID".into()), ("pads", [1, 1].into())],
            ),
            "both `pads`",
        ),
        (start(17).ints("s", &[1, 1, 1]).op("Resize", "x, , s, s", "y"), "both scales and sizes"),
        (start(17).node("com.microsoft.LinearAttention", "x", "y", &windowed), "`state_window`"),
    ];
    for (writer, why) in cases {
        let error = Program::new(writer.output("y")).import().err().expect(why).to_string();
        assert!(error.contains(why), "{error}");
    }
    let noted = start(17).node("Neg", "x", "y", &[("__note", one())]);
    assert!(Program::new(noted.output("y")).import().is_ok());
}

#[test]
fn the_highest_version_of_a_domain_counts() {
    for [first, second] in [[11, 13], [13, 11]] {
        let writer = Writer::new(first).opset("ai.onnx", second).input("x", F32, "1, 2, 2");
        let softmax = writer.node("Softmax", "x", "y", &[("axis", 1.into())]);
        Program::new(softmax.output("y"))
            .check(&["f32[1, 2, 2] 0 0 0 0"], &["f32[1, 2, 2] 0.5 0.5 0.5 0.5"]);
    }
}

#[test]
fn integers_from_sizes_wrap() {
    const LENGTH: usize = 70;
    // Dividing by a factor, or asking for the sign, is what plain algebra would simplify.
    type Formula = fn(i128, i128) -> i128;
    let after: [(&str, &str, Formula); 4] = [
        ("Div", "k", |hash, k| hash / k),
        ("Mod", "prime", |hash, _| hash.rem_euclid(1009)),
        ("Max", "prime", |hash, _| hash.max(1009)),
        ("Sub", "prime", |hash, _| hash - 1009),
    ];
    let factors = [
        (I64, 6_364_136_223_846_793_005, 1),
        (I64, 2_654_435_761, 2),
        (I64, 31, 13),
        (I32, 1_103_515_245, 1),
        (I32, 40_503, 2),
    ];
    for (dtype, k, rounds) in factors {
        let wrapped = |value: i128| Scalar::int(dtype, value).to_int();
        let hash = |value: usize| (0..rounds).fold(value as i128, |hash, _| wrapped(hash * k));
        let writer = Writer::new(17).input("x", F32, "n").scalar("k", Scalar::int(dtype, k));
        let mut writer = writer
            .scalar("prime", Scalar::int(dtype, 1009))
            .scalar("zero", 0i64)
            .scalar("one", 1i64);
        writer = writer.op("Size", "x", "size").op("Range", "zero, size, one", "positions");
        let mut expected = Vec::new();
        for (name, shape, values) in
            [("size", &[][..], LENGTH..LENGTH + 1), ("positions", &[LENGTH], 0..LENGTH)]
        {
            writer = writer.node("Cast", name, &format!("{name}0"), &[("to", dtype.into())]);
            for round in 0..rounds {
                writer =
                    writer.op("Mul", &format!("{name}{round}, k"), &format!("{name}{}", round + 1));
            }
            for (operator, other, formula) in after {
                let result = format!("{name}_{operator}");
                writer = writer
                    .op(operator, &format!("{name}{rounds}, {other}"), &result)
                    .output(&result);
                expected.push(text(
                    dtype.name(),
                    shape,
                    values.clone().map(|it| wrapped(formula(hash(it), k))),
                ));
            }
        }
        Program::new(writer).check(
            &[&format!("f32[{LENGTH}]")],
            &Vec::from_iter(expected.iter().map(String::as_str)),
        );
    }
}

#[test]
fn a_size_that_could_wrap_stays_symbolic_in_a_shape() {
    let writer = Writer::new(17)
        .input("x", F32, "n, 768")
        .constant("k", &Tensor::new(&[1], &[768i32]).unwrap());
    let rows = writer.node("Shape", "x", "rows", &[("end", 1.into())]).node(
        "Cast",
        "rows",
        "narrow",
        &[("to", I32.into())],
    );
    let all = rows.op("Mul", "narrow, k", "all").node("Cast", "all", "wide", &[("to", I64.into())]);
    let graph = Program::new(all.op("Reshape", "x, wide", "y").output("y")).import().unwrap();
    assert_eq!(graph.facts().symbols().len(), 1);
}

#[test]
fn the_mean_of_nothing_is_chosen_only_where_it_shows() {
    let axes = [("axes", [1, 2].into())];
    let centred = Writer::new(17)
        .input("x", F32, "b, h, w")
        .scalar("one", 1f32)
        .node("ReduceMean", "x", "mean", &axes)
        .op("Sub", "x, mean", "d")
        .op("Mul", "d, d", "squares")
        .node("ReduceMean", "squares", "variance", &axes)
        .op("Add", "variance, one", "padded")
        .op("Sqrt", "padded", "root")
        .op("Div", "d, root", "y");
    let norm = Program::new(centred.clone().output("y")).import().unwrap();
    assert!(!norm.text().to_string().contains("select"), "{}", norm.text());
    Program::new(centred.output("y, root"))
        .check(&["f32[1, 0, 2]"], &["f32[1, 0, 2]", "f32[1, 1, 1] 1"]);
}
