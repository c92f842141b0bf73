use crate::harness::op;

#[test]
fn grids_beyond_each_kind_of_edge() {
    // The positions are -1.5, 0.5, 2 and 4.5 between the corners' centres.
    let operands = ["f32[1, 1, 3] 1 2 4", "f32[1, 4, 1] -2.5 -0.5 1 3.5"];
    let sample = |mode, edge| {
        op("GridSample", 22).with("mode", mode).with("padding_mode", edge).with("align_corners", 1)
    };
    sample("linear", "zeros").check(&operands, &["f32[1, 1, 4] 0 1.5 4 0"]);
    sample("linear", "border").check(&operands, &["f32[1, 1, 4] 1 1.5 4 4"]);
    sample("linear", "reflection").check(&operands, &["f32[1, 1, 4] 3 1.5 4 1.5"]);
    sample("nearest", "reflection").check(&operands, &["f32[1, 1, 4] 4 1 4 1"]);
    sample("cubic", "zeros").check(&operands, &["f32[1, 1, 4] -0.09375 1.40625 4 0"]);
    sample("linear", "reflection")
        .check(&["f32[1, 1, 1] 7", operands[1]], &["f32[1, 1, 4] 7 7 7 7"]);
    sample("linear", "zeros")
        .check(&[operands[0], "f32[1, 2, 1] 1e30 -inf"], &["f32[1, 1, 2] 0 0"]);
}

#[test]
fn grids_list_the_last_axis_first() {
    let operands = ["f32[1, 1, 2, 2] 1 2 3 4", "f32[1, 1, 3, 2] 0.5 -0.5 0 0 -1 0.5"];
    op("GridSample", 16).check(&operands, &["f32[1, 1, 1, 3] 2 2.5 1.5"]);
    op("GridSample", 16)
        .with("padding_mode", "reflection")
        .check(&operands, &["f32[1, 1, 1, 3] 2 2.5 3"]);
    let operands = ["f32[1, 2, 3] 2 0 10 0 1 0", "i64[4] 1 1 1 2"];
    op("AffineGrid", 20).check(&operands, &["f32[1, 1, 2, 2] 9 0 11 0"]);
    op("AffineGrid", 20).with("align_corners", 1).check(&operands, &["f32[1, 1, 2, 2] 8 -1 12 -1"]);
}

/// Each image is a plane, so the mean over a bin is the value at its centre.
#[test]
fn regions_are_pooled() {
    let (x, regions, items) =
        ("f32[2, 1, 4, 4]", "f32[2, 4] 1 1 3 2 0.5 0.5 3.5 3.5", "i64[2] 0 1");
    let align = |opset| op("RoiAlign", opset).with("output_width", 2);
    align(16).check(&[x, regions, items], &["f32[2, 1, 1, 2] 5 6 22.75 24.25"]);
    align(16).check(&[x, "f32[0, 4]", "i64[0]"], &["f32[0, 1, 1, 2]"]);
    align(16).check(&[x, "f32[1, 4] 2 2 2 2", "i64[1] 0"], &["f32[1, 1, 1, 2] 0 0"]);
    align(10)
        .with("sampling_ratio", 2)
        .check(&[x, "f32[1, 4] 1 1 3 2", "i64[1] 0"], &["f32[1, 1, 1, 2] 7.5 8.5"]);
    align(16)
        .with("mode", "max")
        .check(&[x, "f32[1, 4] 0 0 4 2", "i64[1] 0"], &["f32[1, 1, 1, 2] 5 7"]);
    align(16).refuses(&[x, regions, "i64[2] 0 2"], "2");
    let pool = op("MaxRoiPool", 22).with("pooled_shape", [1, 2]);
    pool.check(&[x, "f32[2, 5] 0 0 0 2 1 1 3 0 6 0"], &["f32[2, 1, 1, 2] 5 6 19 0"]);
}

#[test]
fn suppression_is_greedy_within_each_class() {
    // Neighbours share a third of what they cover, and the first and last nothing.
    let boxes = "f32[1, 3, 4] 0 0 1 2 1 3 0 1 0 2 1 4";
    let (scores, many, nms) = (
        "f32[1, 2, 3] 0.9 0.8 0.7 0.1 0.6 0.6",
        "i64[1] 9223372036854775807",
        op("NonMaxSuppression", 11),
    );
    nms.check(&[boxes, scores, many, "f32[] 0.3"], &["i64[3, 3] 0 0 0 0 0 2 0 1 1"])
        .check(&[boxes, scores, "i64[1] 2", "f32[] 0.4"], &["i64[4, 3] 0 0 0 0 0 1 0 1 1 0 1 2"])
        .check(&[boxes, scores, many, "f32[] 0.4", "f32[] 0.8"], &["i64[1, 3] 0 0 0"])
        .check(&[boxes, scores, many, "f32[] 0.4", "f32[] 1"], &["i64[0, 3]"])
        .check(&[boxes, scores], &["i64[0, 3]"])
        .check(&["f32[1, 0, 4]", "f32[1, 2, 0]", many], &["i64[0, 3]"]);
    let centred = ["f32[1, 2, 4] 0 0 2 2 1 0 2 2", "f32[1, 1, 2] 1 2", many, "f32[] 0.3"];
    nms.with("center_point_box", 1).check(&centred, &["i64[1, 3] 0 0 1"]);
}
