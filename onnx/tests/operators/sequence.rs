use anyshape_core::DType::*;
use anyshape_onnx::write::Writer;

use crate::harness::Program;

#[test]
fn unbinding_and_stacking() {
    let program = Program::new(
        Writer::new(18)
            .input("x", F32, "n, 3")
            .scalar("first", 0i64)
            .scalar("last", -1i64)
            .node("SplitToSequence", "x", "all", &[("axis", 1.into()), ("keepdims", 0.into())])
            .op("SequenceAt", "all, last", "end")
            .op("SequenceErase", "all", "fewer")
            .op("SequenceInsert", "fewer, end, first", "rotated")
            .op("SequenceLength", "fewer", "length")
            .node(
                "ConcatFromSequence",
                "rotated",
                "y",
                &[("axis", (-1).into()), ("new_axis", 1.into())],
            )
            .output("y, length"),
    );
    program.check(&["f32[2,3]"], &["f32[2,3] 2 0 1 5 3 4", "i64[] 2"]);
}

#[test]
fn chunks_of_a_symbolic_axis() {
    let program = Program::new(
        Writer::new(18)
            .input("x", F32, "n")
            .scalar("one", 1i64)
            .scalar("two", 2i64)
            .op("Size", "x", "n")
            .op("Add", "n, one", "more")
            .op("Div", "more, two", "size")
            .op("SplitToSequence", "x, size", "halves")
            .op("SequenceAt", "halves, one", "y")
            .output("y"),
    );
    program.check(&["f32[4]"], &["f32[2] 2 3"]).check(&["f32[5]"], &["f32[2] 3 4"]);
    program.refuses(&["f32[1]"], "node `halves`");
}

#[test]
fn a_sequence_may_have_any_length() {
    let model = Writer::new(18).input("x", F32, "2, n").input("at", I64, "").scalar("two", 2i64);
    let model = model
        .node("SplitToSequence", "x, two", "all", &[("axis", 1.into())])
        .op("SequenceLength", "all", "length")
        .op("SequenceAt", "all, at", "item")
        .op("SequenceErase", "all, at", "fewer")
        .op("SequenceInsert", "fewer, item", "moved")
        .node("ConcatFromSequence", "moved", "y", &[("axis", 1.into())]);
    let moved = "f32[2,5] 2 3 4 0 1 7 8 9 5 6";
    Program::new(model.output("length, item, y"))
        .check(&["f32[2,5]", "i64[] 0"], &["i64[] 3", "f32[2,2] 0 1 5 6", moved])
        .check(&["f32[2,5]", "i64[] -1"], &["i64[] 3", "f32[2,1] 4 9", "f32[2,5]"])
        .check(&["f32[2,1]", "i64[] 0"], &["i64[] 1", "f32[2,1]", "f32[2,1]"])
        .refuses(&["f32[2,5]", "i64[] 3"], "needed by node `item`");
    let model = Writer::new(18).input("x", F32, "n").op("SequenceConstruct", "x", "all");
    Program::new(model.output("all")).refuses(&["f32[2]"], "is declared as a tensor");
}

#[test]
fn mapping_over_a_sequence() {
    let body =
        Writer::default().unranked("item", F32).op("Mul", "item, b", "scaled").output("scaled");
    let program = Program::new(
        Writer::new(18)
            .input("a", F32, "n")
            .input("b", F32, "1")
            .op("SequenceConstruct", "a, b", "both")
            .node("SequenceMap", "both", "mapped", &[("body", body.into())])
            .node("ConcatFromSequence", "mapped", "y", &[("axis", 0.into())])
            .output("y"),
    );
    program.check(&["f32[2] 1 2", "f32[1] 3"], &["f32[3] 3 6 9"]);
}

#[test]
fn optionals() {
    let model =
        Writer::new(18).input("x", F32, "n").op("Optional", "x", "some").op("Optional", "", "none");
    let asked =
        model.clone().op("OptionalHasElement", "some", "a").op("OptionalHasElement", "none", "b");
    let program = Program::new(asked.op("OptionalGetElement", "some", "y").output("a, b, y"));
    program.check(&["f32[2]"], &["bool[] 1", "bool[] 0", "f32[2]"]);
    Program::new(model.op("OptionalGetElement", "none", "y").output("y"))
        .refuses(&["f32[2]"], "is empty");
}
