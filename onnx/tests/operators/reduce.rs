use anyshape_core::DType::*;
use anyshape_onnx::write::Writer;

use crate::harness::{Program, op, text};

#[test]
fn reductions_over_full_and_empty_axes() {
    let results = [
        ("ReduceSum", "-1 7", "0"),
        ("ReduceProd", "-2 12", "1"),
        ("ReduceMax", "1 4", "-inf"),
        ("ReduceMin", "-2 3", "inf"),
        ("ReduceMean", "-0.5 3.5", "0"),
        ("ReduceL1", "3 7", "0"),
        ("ReduceL2", "2.236068 5", "0"),
        ("ReduceSumSquare", "5 25", "0"),
        ("ReduceLogSum", "nan 1.94591", "-inf"),
        ("ReduceLogSumExp", "1.048587 4.313262", "-inf"),
    ];
    for (name, rows, of_nothing) in results {
        let x = "f32[2,2] 1 -2 3 4";
        op(name, 11).with("axes", [-1]).check(&[x], &[&format!("f32[2,1] {rows}")]);
        op(name, 18)
            .with("keepdims", 0)
            .check(&[x, "i64[1] 1"], &[&format!("f32[2] {rows}")])
            .check(&["f32[0,3]"], &[&format!("f32[] {of_nothing}")])
            .check(&["f32[0,3]", "i64[1] 1"], &["f32[0]"])
            .refuses(&[x, "i64[1] 2"], "no axis 2");
    }
}

#[test]
fn an_empty_list_of_axes() {
    let operands = ["f32[2] -3 4", "i64[0]"];
    op("ReduceSum", 13).check(&operands, &["f32[1] 1"]);
    op("ReduceSum", 13).with("noop_with_empty_axes", 1).check(&operands, &["f32[2] -3 4"]);
    op("ReduceSumSquare", 18).with("noop_with_empty_axes", 1).check(&operands, &["f32[2] 9 16"]);
}

#[test]
fn reductions_of_other_types_and_extreme_values() {
    op("ReduceMax", 20).check(&["bool[2,2] 0 1 0 0", "i64[1] 1"], &["bool[2,1] 1 0"]);
    op("ReduceMin", 20).check(&["bool[0]"], &["bool[1] 1"]).check(&["i8[0]"], &["i8[1] 127"]);
    op("ReduceMax", 20).check(&["f32[3] 1 nan 2"], &["f32[1] nan"]);
    op("ReduceMean", 18).check(&["i32[2] -3 -4"], &["i32[1] -3"]);
    op("ReduceL2", 18)
        .check(&["f16[2] 300 400"], &["f16[1] 500"])
        .check(&["i32[2] 3 5"], &["i32[1] 5"]);
    let rows = "f32[3,2] 1000 1000 -inf -inf inf 0";
    op("ReduceLogSumExp", 18).check(&[rows, "i64[1] 1"], &["f32[3,1] 1000.6931 -inf inf"]);
}

#[test]
fn positions_of_extremes() {
    let x = "f32[2,3] 5 1 5 2 nan 9";
    op("ArgMax", 13).with("axis", 1).check(&[x], &["i64[2,1] 0 1"]).refuses(&["f32[2,0]"], "empty");
    op("ArgMax", 13).with("axis", -1).with("select_last_index", 1).check(&[x], &["i64[2,1] 2 1"]);
    op("ArgMin", 13).with("keepdims", 0).check(&["u8[2,2] 200 1 3 1"], &["i64[2] 1 0"]);
    op("Hardmax", 13).check(&["f32[2,2] 3 3 1 2"], &["f32[2,2] 1 0 0 1"]);
    op("Hardmax", 11).with("axis", 0).check(&["f32[2,2] 3 3 1 2"], &["f32[2,2] 1 0 0 0"]);
}

#[test]
fn running_totals() {
    let results = [
        (0, 0, "1 3 6", "1 2 6"),
        (1, 0, "0 1 3", "1 1 2"),
        (0, 1, "6 5 3", "6 6 3"),
        (1, 1, "5 3 0", "6 3 1"),
    ];
    for (exclusive, reverse, sums, products) in results {
        for (name, want) in [("CumSum", sums), ("CumProd", products)] {
            op(name, 26)
                .with("exclusive", exclusive)
                .with("reverse", reverse)
                .check(&["i32[3,1] 1 2 3", "i32[] -2"], &[&format!("i32[3,1] {want}")])
                .check(&["f32[2,0]", "i64[] 1"], &["f32[2,0]"]);
        }
    }
}

#[test]
fn running_log_sums() {
    for length in [0, 1, 2, 3, 8, 9] {
        let values: Vec<f64> = (0..length).map(|n| (n * 5 % 7) as f64 + 1.0).collect();
        let want = (1..=length).map(|end| values[..end].iter().map(|x| x.exp()).sum::<f64>().ln());
        op("LogCumSumExp", 29)
            .check(&[&text("f32", &[length], &values)], &[&text("f32", &[length], want)]);
    }
    let wild = op("LogCumSumExp", 29).with("axis", 1);
    wild.check(&["f32[1,6] -inf -inf -900 900 inf nan"], &["f32[1,6] -inf -inf -900 900 inf nan"]);
}

#[test]
fn softmax_in_each_opset() {
    let x = "f32[1,2,2] 0 0 0 1.609438";
    op("Softmax", 11).check(&[x], &["f32[1,2,2] 0.125 0.125 0.125 0.625"]);
    op("Softmax", 13)
        .check(&[x], &["f32[1,2,2] 0.5 0.5 0.166667 0.833333"])
        .check(&["f32[2,0]"], &["f32[2,0]"]);
    op("Softmax", 13).with("axis", 1).check(&[x], &["f32[1,2,2] 0.5 0.166667 0.5 0.833333"]);
    op("LogSoftmax", 13)
        .check(&["f32[2,2] 1e4 1e4 0 -inf"], &["f32[2,2] -0.693147 -0.693147 0 -inf"])
        .check(&["f32[2] 0 -20"], &["f32[2] -2.061154e-9 -20"]);
}

#[test]
fn rows_in_which_every_key_is_masked() {
    let masked_by = |filler: f32, combine, operands| {
        Program::new(
            Writer::new(17)
                .input("x", F32, "rows, keys")
                .input("keep", Bool, "rows, keys")
                .scalar("filler", filler)
                .scalar("zero", 0f32)
                .op("Where", "keep, zero, filler", "bias")
                .op(combine, operands, "scores")
                .op("Softmax", "scores", "p")
                .op("IsNaN", "p", "bad")
                .op("Where", "bad, zero, p", "y")
                .output("p, y"),
        )
    };
    let inputs = ["f32[2,2] 1 2 3 4", "bool[2,2] 0 0 0 1"];
    for (combine, operands) in [("Add", "x, bias"), ("Where", "keep, x, filler")] {
        let infinite = masked_by(f32::NEG_INFINITY, combine, operands);
        infinite.check(&inputs, &["f32[2,2] nan nan 0 1", "f32[2,2] 0 0 0 1"]);
        masked_by(f32::MIN, combine, operands).check(&inputs, &["f32[2,2] 0.5 0.5 0 1"; 2]);
    }
}

#[test]
fn losses() {
    let (logs, labels, weights) = ("f32[3,2] -1 -2 -3 -4 -inf -6", "i64[3] 1 0 9", "f32[2] 1 3");
    let loss = |reduction| {
        op("NegativeLogLikelihoodLoss", 22).with("ignore_index", 9).with("reduction", reduction)
    };
    loss("none").check(&[logs, labels, weights], &["f32[3] 6 3 0"]);
    loss("sum").check(&[logs, labels], &["f32[] 5"]);
    loss("mean")
        .check(&[logs, labels, weights], &["f32[] 2.25"])
        .check(&[logs, labels], &["f32[] 2.5"]);
    loss("mean").refuses(&[logs, "i64[3] 0 2 0"], "out of range");
    let outputs = ["f32[] 0.693147", "f32[1,2,1] -0.693147 -0.693147"];
    op("SoftmaxCrossEntropyLoss", 13).check(&["f32[1,2,1] 5 5", "i32[1,1] 1"], &outputs);
}
