use anyshape_core::DType::*;
use anyshape_onnx::write::Writer;

use crate::harness::{Program, op};

#[test]
fn gathering() {
    op("Gather", 13)
        .with("axis", 1)
        .check(&["f32[2,3]", "i32[2,1] -1 0"], &["f32[2,2,1] 2 0 5 3"])
        .check(&["f32[2,3]", "i64[] -3"], &["f32[2] 0 3"])
        .check(&["f32[2,0]", "i64[0]"], &["f32[2,0]"])
        .refuses(&["f32[2,3]", "i64[2] 0 3"], "index 3 is out of range")
        .refuses(&["f32[2,3]", "i64[1] -4"], "index -4 is out of range");
    op("GatherElements", 13)
        .check(&["f32[3,2]", "i64[2,2] 2 -3 1 1"], &["f32[2,2] 4 1 2 3"])
        .check(&["f32[3,2]", "i32[1,1] 1"], &["f32[1,1] 2"])
        .refuses(&["f32[3,2]", "i64[1,2] 0 3"], "out of range")
        .refuses(&["f32[3,2]", "i64[1,3] 0 0 0"], "larger shape");
    op("GatherND", 13)
        .check(&["f32[2,3]", "i64[2,2] 1 0 -2 -1"], &["f32[2] 3 2"])
        .check(&["f32[2,3]", "i64[1,1] 1"], &["f32[1,3] 3 4 5"])
        .check(&["f32[2,3]", "i64[0,2]"], &["f32[0]"])
        .refuses(&["f32[2,3]", "i64[1,2] 0 3"], "out of range");
    op("GatherND", 13).with("batch_dims", 1).check(&["f32[2,3]", "i64[2,1] 2 0"], &["f32[2] 2 3"]);
}

#[test]
fn a_lookup_at_ranges_is_guarded_once() {
    let program = Program::new(
        Writer::new(18)
            .input("x", F32, "n")
            .input("table", I32, "2, total")
            .scalar("zero", 0i64)
            .scalar("one", 1i64)
            .ints("last", &[1])
            .op("Size", "x", "n")
            .op("Range", "zero, n, one", "range")
            .op("Unsqueeze", "range, last", "column")
            .op("Mul", "column, zero", "zeros")
            .op("Add", "zeros, one", "row")
            .node("Concat", "row, column", "at", &[("axis", 1.into())])
            .op("GatherND", "table, at", "y")
            .output("y"),
    );
    program
        .check(&["f32[2]", "i32[2,3]"], &["i32[2] 3 4"])
        .check(&["f32[0]", "i32[2,0]"], &["i32[0]"]);
    program.refuses(&["f32[4]", "i32[2,3]"], "`table` axis 1 is 3, but must be at least n = 4");
}

#[test]
fn one_hot_and_reversal() {
    let operands = ["i64[3] 1 -1 5", "f32[] 3", "i32[2] 7 9"];
    op("OneHot", 11).check(&operands, &["i32[3,3] 7 9 7 7 7 9 7 7 7"]);
    op("OneHot", 11).with("axis", 0).check(&operands, &["i32[3,3] 7 7 7 9 7 7 7 9 7"]);
    op("OneHot", 9).check(&operands, &["i32[3,3] 7 9 7 7 7 7 7 7 7"]);
    op("ReverseSequence", 10)
        .check(&["f32[3,3]", "i64[3] 3 2 0"], &["f32[3,3] 6 4 2 3 1 5 0 7 8"])
        .refuses(&["f32[3,1]", "i64[1] 4"], "out of range");
}

#[test]
fn scattering() {
    op("ScatterElements", 18)
        .with("axis", 1)
        .check(&["f32[2,3]", "i32[2,1] -1 0", "f32[2,1] 8 9"], &["f32[2,3] 0 1 8 9 4 5"])
        .check(&["f32[2,3]", "i64[2,0]", "f32[2,0]"], &["f32[2,3]"])
        .refuses(&["f32[2,3]", "i64[1,1] 3", "f32[1,1]"], "out of range");
    op("Scatter", 9).check(&["f32[3]", "i64[1] 1", "f32[1] 9"], &["f32[3] 0 9 2"]);
    op("ScatterND", 18)
        .check(&["f32[2,2]", "i64[1,1] -1", "f32[1,2] 8 9"], &["f32[2,2] 0 1 8 9"])
        .check(&["f32[2,2]", "i64[2] 0 1", "f32[] 9"], &["f32[2,2] 0 9 2 3"])
        .refuses(&["f32[2,2]", "i64[1,1] 0", "f32[2,1]"], "one slice for each index");
    let results =
        [("add", "-3 5"), ("mul", "-48 5"), ("max", "3 5"), ("min", "-8 5"), ("mean", "-1 5")];
    for (reduction, want) in results {
        let want = format!("i32[2] {want}");
        let (x, updates) = ("i32[2] 2 5", "i32[2] 3 -8");
        op("ScatterND", 29)
            .with("reduction", reduction)
            .check(&[x, "i64[2,1] 0 -2", updates], &[&want]);
        op("ScatterElements", 29)
            .with("reduction", reduction)
            .check(&[x, "i64[2] 0 -2", updates], &[&want]);
    }
    let mean = op("ScatterElements", 29).with("reduction", "mean");
    mean.check(&["i8[2] -100 100", "i64[2] 0 1", "i8[2] -101 101"], &["i8[2] -101 100"]);
}

#[test]
fn scattering_at_repeated_indices() {
    let program = |width: &str| {
        let model = Writer::new(18).input("x", F32, "n, 2").input("at", I64, "e, 1");
        let model = model.input("new", F32, &format!("e, {width}")).op("Shape", "new", "shape");
        let model = model.op("Expand", "at, shape", "all");
        let add = [("reduction", "add".into())];
        Program::new(model.node("ScatterElements", "x, all, new", "y", &add).output("y"))
    };
    let at = "i64[3,1] 1 0 -1";
    for width in ["2", "w"] {
        program(width)
            .check(&["f32[2,2]", at, "f32[3,2] 10 20 30 40 50 60"], &["f32[2,2] 30 41 62 83"]);
    }
    program("w").check(&["f32[2,2]", at, "f32[3,1] 10 30 50"], &["f32[2,2] 30 1 62 3"]);
}

#[test]
fn writing_into_a_cache() {
    let (cache, update) = ("f32[2,3,1]", "f32[2,2,1] 10 11 12 13");
    op("TensorScatter", 24)
        .check(&[cache, update], &["f32[2,3,1] 10 11 2 12 13 5"])
        .check(&[cache, update, "i64[2] 1 0"], &["f32[2,3,1] 0 10 11 12 13 5"])
        .refuses(&[cache, update, "i64[2] 2 0"], "out of range");
    let ring = op("TensorScatter", 24).with("mode", "circular");
    ring.check(&[cache, update, "i64[2] 2 7"], &["f32[2,3,1] 11 1 10 3 12 13"]);
}
