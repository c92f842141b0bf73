//! Sizes that depend on data.

use anyshape_core::DType::*;
use anyshape_onnx::write::Writer;

use crate::harness::{Program, op};

#[test]
fn non_zero_and_compress() {
    op("NonZero", 13)
        .check(&["f32[2,3] 0 nan 0 -0 0 2"], &["i64[2,2] 0 1 1 2"])
        .check(&["i32[2,1,2] 0 1 1 1"], &["i64[3,3] 0 1 1 0 0 0 1 0 1"])
        .check(&["bool[3] 0 0 0"], &["i64[1,0]"])
        .check(&["bool[2,0]"], &["i64[2,0]"])
        .check(&["f32[] 3"], &["i64[0,1]"]);
    op("Compress", 11).check(&["f32[2,2]", "bool[3] 0 1 1"], &["f32[2] 1 2"]);
    op("Compress", 11)
        .with("axis", -1)
        .check(&["f32[2,2]", "bool[2] 0 1"], &["f32[2,1] 1 3"])
        .check(&["f32[2,2]", "bool[2] 0 0"], &["f32[2,0]"])
        .refuses(&["f32[2,2]", "bool[3] 0 0 1"], "out of range");
}

#[test]
fn top_k_keeps_the_order_of_ties() {
    let x = "f32[2,3] 1 3 3 5 4 nan";
    op("TopK", 11)
        .check(&[x, "i64[1] 2"], &["f32[2,2] 3 3 nan 5", "i64[2,2] 1 2 2 0"])
        .check(&[x, "i64[1] 0"], &["f32[2,0]", "i64[2,0]"])
        .refuses(&[x, "i64[1] 4"], "`y0`");
    let least = op("TopK", 11).with("largest", 0).with("axis", 0);
    least.check(&[x, "i64[1] 1"], &["f32[1,3] 1 3 3", "i64[1,3] 0 0 0"]);
    op("TopK", 9).with("k", 1).check(&["i32[3] 1 9 2"], &["i32[1] 9", "i64[1] 1"]);
}

#[test]
fn unique_values_and_rows() {
    let x = "f32[2,3] 5 2 5 nan 2 nan";
    op("Unique", 11)
        .check(&[x], &["f32[3] 2 5 nan", "i64[3] 1 0 3", "i64[6] 1 0 1 2 0 2", "i64[3] 2 2 2"])
        .check(&["i32[0]"], &["i32[0]", "i64[0]", "i64[0]", "i64[0]"]);
    let first_seen = op("Unique", 11).with("sorted", 0);
    first_seen.check(
        &["i64[5] 9 1 4 1 1"],
        &["i64[3] 9 1 4", "i64[3] 0 1 2", "i64[5] 0 1 2 1 1", "i64[3] 1 3 1"],
    );
    let columns = ["i32[2,3] 1 1 2 3 7 0", "i64[3] 3 1 0", "i64[4] 2 1 2 0", "i64[3] 1 1 2"];
    op("Unique", 11).with("axis", 1).check(&["i32[2,4] 2 1 2 1 0 7 0 3"], &columns);
}

#[test]
fn what_follows_a_selection_works_with_none_some_or_all() {
    let program = Program::new(
        Writer::new(18)
            .input("scores", F32, "n")
            .input("boxes", F32, "n, 2")
            .scalar("limit", 0.5f32)
            .ints("first", &[0])
            .ints("flat", &[-1])
            .op("Greater", "scores, limit", "good")
            .op("NonZero", "good", "found")
            .op("Transpose", "found", "at")
            .op("GatherND", "boxes, at", "kept")
            .op("Neg", "kept", "negated")
            .op("ScatterND", "boxes, at, negated", "marked")
            .op("Reshape", "kept, flat", "list")
            .op("Shape", "kept", "shape")
            .op("Reshape", "list, shape", "ignored")
            .node("ReduceSum", "kept, first", "total", &[("keepdims", 0.into())])
            .output("list, total, marked"),
    );
    let boxes = "f32[3,2] 1 2 3 4 5 6";
    program
        .check(
            &["f32[3] 1 0 1", boxes],
            &["f32[4] 1 2 5 6", "f32[2] 6 8", "f32[3,2] -1 -2 3 4 -5 -6"],
        )
        .check(&["f32[3] 0 0 0", boxes], &["f32[0]", "f32[2] 0 0", boxes])
        .check(&["f32[1] 1", "f32[1,2] 1 2"], &["f32[2] 1 2", "f32[2] 1 2", "f32[1,2] -1 -2"])
        .check(&["f32[0]", "f32[0,2]"], &["f32[0]", "f32[2] 0 0", "f32[0,2]"]);
}

#[test]
fn equal_selections_share_one_size() {
    let model =
        Writer::new(18).input("x", F32, "n").op("NonZero", "x", "a").op("NonZero", "x", "b");
    let program = Program::new(model.op("Add", "a, b", "y").output("y"));
    assert_eq!(program.output_types(), ["i64[1, count]"]);
}

#[test]
fn a_length_from_data_sizes_a_mask() {
    let program = Program::new(
        Writer::new(18)
            .input("lengths", I64, "batch")
            .scalar("zero", 0i64)
            .scalar("one", 1i64)
            .ints("last", &[1])
            .node("ReduceMax", "lengths", "longest", &[("keepdims", 0.into())])
            .op("Range", "zero, longest, one", "range")
            .op("Unsqueeze", "lengths, last", "column")
            .op("Less", "range, column", "mask")
            .output("mask"),
    );
    program
        .check(&["i64[2] 1 3"], &["bool[2,3] 1 0 0 1 1 1"])
        .check(&["i64[1] -2"], &["bool[1,0]"]);
}

#[test]
fn float_arithmetic_on_a_size_is_done_in_floats() {
    let program = Program::new(
        Writer::new(18)
            .input("x", F32, "n")
            .scalar("scale", 0.7f32)
            .ints("zero", &[0])
            .op("Shape", "x", "n")
            .node("Cast", "n", "real", &[("to", F32.into())])
            .op("Mul", "real, scale", "scaled")
            .node("Cast", "scaled", "end", &[("to", I64.into())])
            .op("Slice", "x, zero, end", "y")
            .output("y"),
    );
    // As an `f32`, 0.7 is a little less than that, yet ten times it rounds to 7.
    for (length, kept) in [(0, 0), (3, 2), (10, 7)] {
        program.check(&[&format!("f32[{length}]")], &[&format!("f32[{kept}]")]);
    }
}

#[test]
fn windows_counted_in_floats_keep_plain_shapes() {
    let program = Program::new(
        Writer::new(18)
            .input("x", F32, "n")
            .scalar("width", 3f32)
            .ints("zero", &[0])
            .ints("three", &[3])
            .op("Shape", "x", "n")
            .node("Cast", "n", "real", &[("to", F32.into())])
            .op("Div", "real, width", "ratio")
            .op("Ceil", "ratio", "whole")
            .node("Cast", "whole", "windows", &[("to", I64.into())])
            .op("Mul", "windows, three", "length")
            .op("Sub", "length, n", "extra")
            .node("Concat", "zero, extra", "pads", &[("axis", 0.into())])
            .op("Pad", "x, pads", "padded")
            .node("Concat", "three, windows", "shape", &[("axis", 0.into())])
            .op("Reshape", "padded, shape", "y")
            .output("y"),
    );
    assert!(!program.output_types()[0].contains("select"), "{:?}", program.output_types());
    program.check(&["f32[4]"], &["f32[3,2] 0 1 2 3 0 0"]).check(&["f32[0]"], &["f32[3,0]"]);
}

#[test]
fn a_float_range_up_to_a_size_keeps_that_size() {
    let program = Program::new(
        Writer::new(18)
            .input("x", F32, "n")
            .scalar("zero", 0f32)
            .scalar("one", 1f32)
            .op("Size", "x", "n")
            .node("Cast", "n", "limit", &[("to", F32.into())])
            .op("Range", "zero, limit, one", "y")
            .output("y"),
    );
    assert_eq!(program.output_types(), ["f32[n]"]);
    program.check(&["f32[3] 9 9 9"], &["f32[3] 0 1 2"]);
}

#[test]
fn counting_ngrams() {
    let counter = |mode, skips| {
        op("TfIdfVectorizer", 9)
            .with("mode", mode)
            .with("pool_int64s", [7, 7, 8, 8, 8])
            .with("ngram_counts", [0, 1])
            .with("ngram_indexes", [2, 0, 1])
            .with("weights", &[1.0f32, 10.0, 100.0][..])
            .with("min_gram_length", 1)
            .with("max_gram_length", 2)
            .with("max_skip_count", skips)
    };
    counter("TF", 0).check(&["i32[2,4] 7 8 7 8 1 8 8 8"], &["f32[2,3] 2 0 2 0 2 0"]);
    counter("TFIDF", 2).check(&["i32[4] 7 8 7 8"], &["f32[3] 30 100 2"]);
    counter("IDF", 0)
        .check(&["i32[4] 7 8 7 8"], &["f32[3] 10 0 1"])
        .check(&["i32[0]"], &["f32[3] 0 0 0"]);
}
