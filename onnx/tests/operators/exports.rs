//! Whole models, with the habits and mistakes of real exporters.

use anyshape_core::DType::*;
use anyshape_onnx::Error;
use anyshape_onnx::write::Writer;

use crate::harness::{Program, tensor};

fn shape(sizes: &[&str]) -> Vec<String> {
    sizes.iter().map(|&size| size.into()).collect()
}

#[test]
fn shape_arithmetic_leaves_no_nodes() {
    let program = Program::new(
        Writer::new(17)
            .input("x", F32, "batch, seq, 6")
            .scalar("zero", 0i64)
            .scalar("heads", 3i64)
            .ints("first", &[0])
            .ints("rest", &[-1, 2])
            .op("Shape", "x", "shape")
            .op("Gather", "shape, zero", "batch")
            .op("Mul", "batch, heads", "rows")
            .op("Unsqueeze", "rows, first", "list")
            .node("Concat", "list, rest", "target", &[("axis", 0.into())])
            .op("Reshape", "x, target", "y")
            .output("y"),
    );
    assert_eq!(program.output_types(), ["f32[3*batch, seq, 2]"]);
    assert_eq!(program.import().unwrap().len(), 2);
    program.check(&["f32[2,1,6]"], &["f32[6,1,2]"]).check(&["f32[2,0,6]"], &["f32[6,0,2]"]);
}

#[test]
fn sizes_that_keep_meeting_stay_small() {
    let mut model = Writer::new(17).input("a", I32, "p").input("b", I32, "q").input("v0", I32, "r");
    for n in 0..12 {
        let operands = [format!("v{n}, a"), format!("b, v{n}"), format!("v0, v{n}")];
        model = model.op("Add", &operands[n % 3], &format!("v{}", n + 1));
    }
    let program = Program::new(model.output("v12"));
    assert_eq!(program.output_types(), ["i32[select(p == 1, select(q == 1, r, q), p)]"]);
    assert_eq!(program.guards().len(), 3);
    program.check(&["i32[1] 1", "i32[2] 10 20", "i32[1] 100"], &["i32[2] 544 584"]);
    program.refuses(&["i32[1]", "i32[2]", "i32[3]"], "node `v2`");
}

#[test]
fn a_position_table_limits_the_length() {
    let program = Program::new(
        Writer::new(17)
            .input("x", F32, "seq")
            .constant("positions", &tensor("f32[4]"))
            .ints("zero", &[0])
            .op("Shape", "x", "seq")
            .op("Slice", "positions, zero, seq", "used")
            .op("Add", "x, used", "y")
            .output("y"),
    );
    assert_eq!(program.output_types(), ["f32[seq]"]);
    assert_eq!(program.guards(), ["seq <= 4"]);
    program.check(&["f32[2] 5 5"], &["f32[2] 5 6"]).refuses(&["f32[5]"], "must be at most 4");
}

#[test]
fn attention_over_a_cache_that_starts_empty() {
    let program = Program::new(
        Writer::new(17)
            .input("past", F32, "past, 1")
            .input("new", F32, "seq, 1")
            .scalar("zero", 0i64)
            .scalar("one", 1i64)
            .scalar("even", 0f32)
            .scalar("never", f32::NEG_INFINITY)
            .ints("last", &[1])
            .node("Concat", "past, new", "all", &[("axis", 0.into())])
            .op("Size", "past", "start")
            .op("Size", "all", "total")
            .op("Range", "start, total, one", "queries")
            .op("Range", "zero, total, one", "keys")
            .op("Unsqueeze", "queries, last", "rows")
            .op("LessOrEqual", "keys, rows", "visible")
            .op("Where", "visible, even, never", "scores")
            .op("Softmax", "scores", "weights")
            .op("MatMul", "weights, all", "y")
            .output("y, all"),
    );
    assert_eq!(program.output_types(), ["f32[seq, 1]", "f32[past + seq, 1]"]);
    program
        .check(&["f32[0,1]", "f32[2,1] 2 4"], &["f32[2,1] 2 3", "f32[2,1] 2 4"])
        .check(&["f32[2,1] 2 4", "f32[1,1] 9"], &["f32[1,1] 5", "f32[3,1] 2 4 9"])
        .check(&["f32[1,1] 2", "f32[0,1]"], &["f32[0,1]", "f32[1,1] 2"])
        .check(&["f32[0,1]", "f32[0,1]"], &["f32[0,1]", "f32[0,1]"]);
}

#[test]
fn sizes_without_names_are_unrelated() {
    let model = Writer::new(17).input("a", F32, "?, -1, ").input("b", F32, "?, -1, ");
    let program = Program::new(model.op("Shape", "a", "y").op("Shape", "b", "z").output("y, z"));
    program.check(&["f32[1,2,3]", "f32[4,5,6]"], &["i64[3] 1 2 3", "i64[3] 4 5 6"]);
}

#[test]
fn one_name_on_different_sizes() {
    let model = Writer::new(17).input("a", F32, "seq, seq").input("b", F32, "seq");
    let mut program = Program::new(model.op("Size", "a", "y").op("Neg", "b", "z").output("y, z"));
    program.check(&["f32[1,1]", "f32[1] 2"], &["i64[] 1", "f32[1] -2"]);
    program.refuses(&["f32[2,2]", "f32[1]"], "`b` axis 0 is 1, but must be seq = 2");
    program.options.split_dims.insert("seq".into());
    program.check(&["f32[2,3]", "f32[1] 2"], &["i64[] 6", "f32[1] -2"]);
}

#[test]
fn declared_outputs_are_only_hints() {
    let model = Writer::new(17).input("x", F32, "n").op("Neg", "x", "y").op("Shape", "y", "z");
    let program = Program::new(model.typed_output("y", F32, "1, 4").typed_output("z", I64, "n"));
    program.check(&["f32[2] 1 2"], &["f32[2] -1 -2", "i64[1] 2"]);
}

#[test]
fn a_weight_fixes_an_unnamed_size() {
    let model =
        Writer::new(17).input("x", F32, "batch, ?").constant("w", &tensor("f32[3,1] 1 1 1"));
    let program =
        Program::new(model.op("Neg", "x", "early").op("MatMul", "x, w", "y").output("early, y"));
    assert_eq!(program.output_types(), ["f32[batch, 3]", "f32[batch, 1]"]);
    program.refuses(&["f32[1,2]"], "`x` axis 1 is 2, but must be 3");
}

#[test]
fn initializers_listed_as_inputs() {
    let mut program = Program::new(
        Writer::new(17)
            .input("w", F32, "1")
            .input("x", F32, "n")
            .input("target", I64, "2")
            .constant("w", &tensor("f32[1] 10"))
            .ints("target", &[-1, 1])
            .op("Add", "x, w", "sum")
            .op("Reshape", "sum, target", "y")
            .output("y"),
    );
    program.check(&["f32[2]"], &["f32[2,1] 10 11"]);
    program.options.constants.insert("w".into(), tensor("f32[1] 20"));
    program.check(&["f32[2]"], &["f32[2,1] 20 21"]);
}

#[test]
fn outputs_may_be_intermediates_inputs_constants_or_repeats() {
    let model = Writer::new(17).input("x", F32, "n").scalar("c", 2f32).op("Mul", "x, c", "a");
    let model = model.op("Relu", "a", "b").op("Identity", "a", "same").op("Add", "b, c", "y");
    let (x, doubled) = ("f32[2] -1 1", "f32[2] -2 2");
    let mut program = Program::new(model.output("y, a, x, c, same"));
    program.options.expose = vec!["b".into(), "a".into()];
    program.check(&[x], &["f32[2] 2 4", doubled, x, "f32[] 2", doubled, "f32[2] 0 2"]);
    program.options.expose = vec!["nothing".into()];
    program.refuses(&[x], "no value `nothing`");
}

#[test]
fn nodes_out_of_order_dead_nodes_and_unused_inputs() {
    let model = Writer::new(17).input("unused", I32, "m").input("x", F32, "n").op("Neg", "a", "y");
    let model = model.op("Invented", "x", "dead").op("Det", "x", "invalid").op("Abs", "x", "a");
    Program::new(model.output("y")).check(&["i32[0]", "f32[2] -1 2"], &["f32[2] -1 -2"]);
}

#[test]
fn broken_wiring() {
    let model = || Writer::new(17).input("x", F32, "1").output("y");
    let cases = [
        (model().op("Add", "x, z", "y"), "nothing computes the value `z`"),
        (model().op("Neg", "z", "y").op("Neg", "y", "z"), "depends on its own output"),
        (model().op("Neg", "x", "y").op("Abs", "x", "y"), "`y` is computed twice"),
        (model().op("Neg", "x", "z, y"), "it has 1 outputs, not 2"),
        (model(), "nothing computes the value `y`"),
    ];
    for (model, message) in cases {
        Program::new(model).refuses(&["f32[1]"], message);
    }
}

#[test]
fn an_input_without_a_rank_asks_for_its_shape() {
    let mut program =
        Program::new(Writer::new(17).unranked("x", F32).op("Neg", "x", "y").output("y"));
    assert_eq!(program.import().err(), Some(Error::NeedsShape { input: "x".into() }));
    program.options.shapes.insert("x".into(), shape(&["batch", "3", "?"]));
    assert_eq!(program.output_types(), ["f32[batch, 3, x_2]"]);
}

#[test]
fn only_axes_ask_for_a_value() {
    let model = Writer::new(18).input("x", F32, "a, b").input("list", I64, "1").ints("one", &[1]);
    let axes = Program::new(
        model.clone().op("Sub", "list, one", "axes").op("ReduceSum", "x, axes", "y").output("y"),
    );
    assert_eq!(
        axes.import().err(),
        Some(Error::NeedsValue { input: "list".into(), node: "y".into() })
    );
    for sizing in ["Reshape", "Expand", "TopK"] {
        let program = Program::new(model.clone().op(sizing, "x, list", "y").output("y"));
        assert_eq!(program.import().unwrap().inputs().len(), 2);
    }
}

#[test]
fn options_that_do_not_fit() {
    let with = |change: fn(&mut anyshape_onnx::Options)| {
        let mut program = Program::new(Writer::new(17).input("x", F32, "n, 2").output("x"));
        change(&mut program.options);
        program.import().err().expect("a refusal").to_string()
    };
    assert_eq!(
        with(|o| _ = o.shapes.insert("z".into(), vec![])),
        "the model has no input `z`; it has `x`"
    );
    assert_eq!(
        with(|o| _ = o.shapes.insert("x".into(), shape(&["n"]))),
        "input `x` has rank 2, so it cannot be [n]"
    );
    assert_eq!(with(|o| _ = o.split_dims.insert("m".into())), "no input has a size called `m`");
    assert_eq!(
        with(|o| _ = o.constants.insert("x".into(), tensor("i32[1,2]"))),
        r#"input `x` holds i32, but must hold f32; convert it, in NumPy with .astype("float32")"#
    );
    assert_eq!(
        with(|o| _ = o.constants.insert("x".into(), tensor("f32[1,3]"))),
        "input `x` has shape [1, 3], but must be [n, 2]"
    );
}

#[test]
fn a_convolution_takes_over_only_padding_with_zeros() {
    for (before, after, value, merged, want) in [
        (2, 1, 0f32, true, "f32[1,1,6] 0 0 10 21 32 3"),
        (1, 0, 7.0, false, "f32[1,1,4] 70 17 21 32"),
        (-1, 0, 0.0, false, "f32[1,1,2] 20 32"),
        (0, -1, 0.0, false, "f32[1,1,2] 10 21"),
    ] {
        let program = Program::new(
            Writer::new(17)
                .input("x", F32, "batch, 1, length")
                .input("w", F32, "1, 1, 2")
                .ints("pads", &[0, 0, before, 0, 0, after])
                .scalar("value", value)
                .op("Pad", "x, pads, value", "padded")
                .node("Conv", "padded, w", "y", &[("pads", [1, 0].into())])
                .output("y"),
        );
        let graph = program.import().unwrap();
        let image = graph[graph.outputs()[0].1].args[0];
        assert_eq!(image == graph.inputs()[0].1, merged);
        program.check(&["f32[1,1,3] 1 2 3", "f32[1,1,2] 1 10"], &[want]);
    }
}
