use anyshape_core::DType::*;
use anyshape_graph::Op;
use anyshape_onnx::write::{Attribute, Writer};

use crate::harness::{Program, op, tensor};

/// A subgraph of one node.
fn branch(operator: &str, inputs: &str) -> Writer {
    let axis = (operator == "Concat").then(|| ("axis", 0.into()));
    Writer::default().node(operator, inputs, "result", axis.as_slice()).output("result")
}

fn branches(then: Writer, otherwise: Writer) -> [(&'static str, Attribute); 2] {
    [("then_branch", then.into()), ("else_branch", otherwise.into())]
}

/// PyTorch's `x.squeeze(0)`, as `squeezed`.
fn maybe_squeezed() -> Writer {
    Writer::new(18)
        .input("x", F32, "batch, 2")
        .ints("zero", &[0])
        .ints("one", &[1])
        .node("Shape", "x", "batch", &[("end", 1.into())])
        .op("Equal", "batch, one", "single")
        .node(
            "If",
            "single",
            "squeezed",
            &branches(branch("Squeeze", "x, zero"), branch("Identity", "x")),
        )
}

#[test]
fn branches_of_different_sizes() {
    let model = Writer::new(18).input("flag", Bool, "1").input("x", F32, "n");
    let model =
        model.node("If", "flag", "picked", &branches(branch("Concat", "x, x"), branch("Neg", "x")));
    Program::new(model.op("Abs", "picked", "y").output("y"))
        .check(&["bool[1] 1", "f32[2] -1 2"], &["f32[4] 1 2 1 2"])
        .check(&["bool[1] 0", "f32[2] -1 2"], &["f32[2] 1 2"])
        .check(&["bool[1] 1", "f32[0]"], &["f32[0]"]);
}

#[test]
fn nested_branches_read_outer_values_and_make_their_own_sizes() {
    let inner = branches(branch("Compress", "x, mask"), branch("Add", "x, weight"));
    let outer = branches(
        Writer::default().node("If", "b", "deep", &inner).output("deep"),
        Writer::default().output("x"),
    );
    let model = Writer::new(18)
        .input("a", Bool, "")
        .input("b", Bool, "")
        .input("x", F32, "n")
        .input("mask", Bool, "n");
    let program =
        Program::new(model.scalar("weight", 10f32).node("If", "a", "y", &outer).output("y"));
    for (a, b, want) in [(1, 1, "f32[1] 1"), (1, 0, "f32[2] 10 11"), (0, 1, "f32[2] 0 1")] {
        program.check(
            &[&format!("bool[] {a}"), &format!("bool[] {b}"), "f32[2]", "bool[2] 0 1"],
            &[want],
        );
    }
}

#[test]
fn a_guard_in_a_branch_holds_only_there() {
    let model = Writer::new(18)
        .input("flag", Bool, "")
        .input("x", F32, "n")
        .constant("w", &tensor("f32[2,1] 1 1"));
    let model =
        model.node("If", "flag", "y", &branches(branch("MatMul", "x, w"), branch("Neg", "x")));
    Program::new(model.output("y"))
        .check(&["bool[] 1", "f32[2] 3 4"], &["f32[1] 7"])
        .check(&["bool[] 0", "f32[3]"], &["f32[3] 0 -1 -2"])
        .refuses(&["bool[] 1", "f32[3]"], "node `result`");
}

#[test]
fn a_branch_that_can_never_work_fails_only_when_taken() {
    for (works, arms) in [(1, ["Neg", "Det"]), (0, ["Det", "Neg"])] {
        let [then, otherwise] = arms.map(|name| branch(name, "x"));
        let model = Writer::new(18).input("flag", Bool, "").input("x", F32, "n");
        Program::new(model.node("If", "flag", "y", &branches(then, otherwise)).output("y"))
            .check(&[&format!("bool[] {works}"), "f32[1] 2"], &["f32[1] -2"])
            .refuses(&[&format!("bool[] {}", 1 - works), "f32[1] 2"], "node `result`");
    }
}

#[test]
fn branches_of_different_ranks_both_run() {
    let model =
        maybe_squeezed().node("ReduceSum", "squeezed, zero", "sum", &[("keepdims", 0.into())]);
    Program::new(model.ints("flat", &[-1]).op("Reshape", "sum, flat", "y").output("y"))
        .check(&["f32[1,2] 3 4"], &["f32[1] 7"])
        .check(&["f32[2,2] 1 2 3 4"], &["f32[2] 4 6"])
        .check(&["f32[0,2]"], &["f32[2] 0 0"]);
}

#[test]
fn a_rank_that_nothing_can_use_becomes_a_guard() {
    let program = Program::new(
        maybe_squeezed().node("Transpose", "squeezed", "y", &[("perm", [0].into())]).output("y"),
    );
    assert!(
        !program
            .import()
            .unwrap()
            .ids()
            .any(|id| matches!(program.import().unwrap()[id].op, Op::Control(_)))
    );
    program.check(&["f32[1,2]"], &["f32[2]"]).refuses(&["f32[3,2]"], "axis 0 is 3, but must be 1");
    let program = Program::new(
        maybe_squeezed().node("Transpose", "squeezed", "y", &[("perm", [1, 0].into())]).output("y"),
    );
    program.check(&["f32[2,2]"], &["f32[2,2] 0 2 1 3"]).refuses(&["f32[1,2]"], "must not be 1");
}

#[test]
fn an_output_whose_rank_depends_on_data() {
    let found = Writer::new(17).input("x", F32, "n, 2").input("keep", Bool, "n").ints("zero", &[0]);
    let model = found
        .constant("nothing", &anyshape_core::Tensor::new::<f32>(&[0], &[]).unwrap())
        .node("Compress", "x, keep", "kept", &[("axis", 0.into())])
        .op("Size", "kept", "count")
        .op("Equal", "count, zero", "none")
        .node("If", "none", "y", &branches(branch("Identity", "nothing"), branch("Neg", "kept")));
    let program = Program::new(model.output("count, y"));
    program.import().expect("one program serves every call");
    program
        .check(&["f32[2,2]", "bool[2] 0 0"], &["i64[] 0", "f32[0]"])
        .check(&["f32[2,2]", "bool[2] 0 1"], &["i64[] 2", "f32[1,2] -2 -3"]);
}

#[test]
fn an_output_whose_rank_varies() {
    let mut program = Program::new(maybe_squeezed().output("squeezed"));
    program.check(&["f32[1,2]"], &["f32[2]"]).check(&["f32[3,2]"], &["f32[3,2]"]);
    program.options.shapes.insert("x".into(), vec!["3".into(), "2".into()]);
    program.check(&["f32[3,2]"], &["f32[3,2]"]);

    let model = Writer::new(18).input("flag", Bool, "").input("x", F32, "n");
    Program::new(
        model
            .node("If", "flag", "y", &branches(branch("Size", "x"), branch("Shape", "x")))
            .output("y"),
    )
    .check(&["bool[] 1", "f32[3]"], &["i64[] 3"])
    .check(&["bool[] 0", "f32[3]"], &["i64[1] 3"]);
}

#[test]
fn an_input_that_decides_axes_within_a_branch() {
    let model =
        Writer::new(18).input("flag", Bool, "").input("x", F32, "2, 2").input("axes", I64, "1");
    let model = model.node(
        "If",
        "flag",
        "y",
        &branches(branch("ReduceSum", "x, axes"), branch("Neg", "x")),
    );
    Program::new(model.output("y")).check(&["bool[] 1", "f32[2,2]", "i64[1] 1"], &["f32[2,1] 1 5"]);
}

fn loop_body() -> Writer {
    Writer::default().input("i", I64, "").input("go", Bool, "")
}

#[test]
fn a_loop_with_a_count_and_a_stack() {
    let body = loop_body().unranked("total", F32).op("Gather", "x, i", "row").op(
        "Add",
        "total, row",
        "next",
    );
    let model = Writer::new(18)
        .input("count", I64, "")
        .input("x", F32, "n, 2")
        .constant("zeros", &tensor("f32[2] 0 0"));
    let body = [("body", body.output("go, next, next").into())];
    Program::new(model.node("Loop", "count, , zeros", "last, all", &body).output("last, all"))
        .check(&["i64[] 3", "f32[3,2]"], &["f32[2] 6 9", "f32[3,2] 0 1 2 4 6 9"])
        .check(&["i64[] 0", "f32[3,2]"], &["f32[2] 0 0", "f32[0,2]"])
        .check(&["i64[] -1", "f32[0,2]"], &["f32[2] 0 0", "f32[0,2]"])
        .refuses(&["i64[] 4", "f32[3,2]"], "node `row`");
}

#[test]
fn carried_values_that_grow_until_a_condition_fails() {
    let body = loop_body()
        .unranked("list", F32)
        .unranked("before", F32)
        .node("Concat", "list, x", "longer", &[("axis", 0.into())])
        .op("Size", "longer", "size")
        .op("Less", "size, limit", "again")
        .output("again, longer, list");
    let model = Writer::new(18).input("start", Bool, "").input("x", F32, "n").scalar("limit", 5i64);
    let model = model.constant("empty", &tensor("f32[0]"));
    // The second carried value changes size only because the first does.
    Program::new(
        model
            .node("Loop", ", start, empty, empty", "y, z", &[("body", body.into())])
            .output("y, z"),
    )
    .check(&["bool[] 1", "f32[2]"], &["f32[6] 0 1 0 1 0 1", "f32[4] 0 1 0 1"])
    .check(&["bool[] 1", "f32[5]"], &["f32[5]", "f32[0]"])
    .check(&["bool[] 0", "f32[2]"], &["f32[0]", "f32[0]"]);
}

#[test]
fn a_loop_fills_a_sequence_without_copying_it() {
    let body = loop_body().unranked("list", F32).op("Gather", "x, i", "row");
    let body = body.op("SequenceInsert", "list, row", "longer").output("go, longer");
    let model = Writer::new(18)
        .input("x", F32, "n, 2")
        .op("SequenceEmpty", "", "empty")
        .node("Loop", "count, , empty", "rows", &[("body", body.into())])
        .node("ConcatFromSequence", "rows", "y", &[("axis", 0.into())])
        .output("y");
    Program::new(model.clone().scalar("count", 2i64)).check(&["f32[3,2]"], &["f32[4]"]);
    let counted = model.node("Shape", "x", "count", &[("end", 1.into())]);
    let program = Program::new(counted);
    program.check(&["f32[3,2]"], &["f32[6]"]).check(&["f32[1,2]"], &["f32[2]"]);
    let graph = program.import().unwrap();
    for id in graph.ids() {
        let Op::Control(control) = &graph[id].op else { continue };
        let body = &control.bodies[0];
        assert!(body.ids().all(|id| !matches!(body[id].op, Op::Concat(_))), "{}", body.text());
    }
}

#[test]
fn scans_in_each_direction_and_opset() {
    let body = Writer::default().unranked("total", F32).unranked("item", F32).op(
        "Add",
        "total, item",
        "next",
    );
    let scan = |opset| {
        op("Scan", opset).with("num_scan_inputs", 1).with("body", body.clone().output("next, next"))
    };
    let zeros = "f32[2] 0 0";
    scan(16)
        .check(&[zeros, "f32[3,2]"], &["f32[2] 6 9", "f32[3,2] 0 1 2 4 6 9"])
        .check(&[zeros, "f32[0,2]"], &[zeros, "f32[0,2]"]);
    scan(16)
        .with("scan_input_axes", [-1])
        .with("scan_input_directions", [1])
        .with("scan_output_axes", [1])
        .with("scan_output_directions", [1])
        .check(&[zeros, "f32[2,3]"], &["f32[2] 3 12", "f32[2,3] 3 3 2 12 9 5"]);
    scan(8).check(&["", "f32[2,1] 0 10", "f32[2,2,1]"], &["f32[2,1] 1 15", "f32[2,2,1] 0 1 12 15"]);
}

#[test]
fn functions_with_attributes_defaults_and_their_own_opset() {
    let leak =
        Writer::new(18).node("LeakyRelu", "a", "b", &[("alpha", Attribute::reference("slope"))]);
    let limited = Writer::new(11)
        .opset("local", 1)
        .node("local.Leak", "a", "b", &[("slope", Attribute::reference("by"))])
        .op("Clip", "b, low", "c")
        .node("Unsqueeze", "c", "d", &[("axes", [0].into())]);
    let program = Program::new(
        Writer::new(18)
            .opset("local", 1)
            .function("local.Leak", "a", &[("slope", 0.5.into())], leak.output("b"))
            .function("local.Limited", "a, low", &[], limited.output("d"))
            .input("x", F32, "n")
            .scalar("floor", -3f32)
            .op("local.Limited", "x", "y")
            .node("local.Limited", "x, floor", "z", &[("by", 2.0.into())])
            .output("y, z"),
    );
    program.check(&["f32[3] -8 -1 4"], &["f32[1,3] -4 -0.5 4", "f32[1,3] -3 -2 4"]);
}

#[test]
fn functions_that_unfold_without_end_are_refused() {
    let mut model = Writer::new(18).function("local.F0", "a", &[], Writer::new(18).output("a"));
    for level in 0..40 {
        let inner = format!("local.F{level}");
        let body = Writer::new(18).op(&inner, "a", "b").op(&inner, "b", "c").output("c");
        model = model.function(&format!("local.F{}", level + 1), "a", &[], body);
    }
    let model = model.input("x", F32, "1").op("local.F40", "x", "y").output("y");
    Program::new(model).refuses(&["f32[1]"], "unfolds into more than");
}

#[test]
fn a_function_that_calls_itself_is_refused() {
    let body = Writer::new(18).op("local.F", "a", "b").output("b");
    let model = Writer::new(18).function("local.F", "a", &[], body).input("x", F32, "1");
    Program::new(model.op("local.F", "x", "y").output("y")).refuses(&["f32[1]"], "nest more than");
}
