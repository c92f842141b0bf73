//! ONNX Runtime's own operators and those that ONNX has retired, against ONNX Runtime's values.

use crate::harness::op;

#[test]
fn what_the_optimiser_fuses() {
    let x = "f32[1, 1, 2, 3] 2 -1.5 -0.5 2 -1 -1";
    let kernel = "f32[2, 1, 2, 2] -0.5 1.5 1 -0.5 -1 0.5 0.5 -0.5";
    op("com.microsoft.FusedConv", 1)
        .with("activation", "Clip")
        .with("activation_params", [-1.0, 2.5])
        .check(
            &[x, kernel, "f32[2] 1 -1.5", "f32[1, 2, 1, 2] 1.5 0.5 -1.5 1"],
            &["f32[1, 2, 1, 2] 1.75 1 -1 0.75"],
        );
    op("com.microsoft.FusedConv", 1)
        .with("activation", "LeakyRelu")
        .with("activation_params", [0.25])
        .check(&[x, kernel], &["f32[1, 2, 1, 2] -0.1875 -0.125 -0.3125 1.25"]);
    op("com.microsoft.FusedGemm", 1)
        .with("transB", 1)
        .with("alpha", 0.5)
        .with("activation", "HardSigmoid")
        .with("activation_alpha", 0.125)
        .with("activation_beta", 0.25)
        .check(
            &["f32[2, 2] 1.5 -0.5 0.5 1", "f32[3, 2] 0.5 0.5 0.5 1 -1 -1.5", "f32[3] 2 0.5 -1"],
            &["f32[2, 3] 0.53125 0.32812 0.078125 0.54688 0.39062 0"],
        );
    op("com.microsoft.TransposeMatMul", 1)
        .with("transA", 1)
        .with("alpha", 2.0)
        .check(&["f32[3, 2]", "f32[3, 1]"], &["f32[2, 1] 20 26"]);
    op("com.microsoft.ConvTransposeWithDynamicPads", 1).check(
        &[x, "f32[1, 1, 2, 2] 2 0.5 -0.5 -1", "i64[4] 1 0 0 1"],
        &["f32[1, 1, 2, 3] 3 -2.25 -0.75 -1 -1.5 1.5"],
    );
}

#[test]
fn inverses_and_distances() {
    op("com.microsoft.Inverse", 1).check(
        &["f32[2, 2, 2] 0 2 4 1 1 2 3 4"],
        &["f32[2, 2, 2] -0.125 0.25 0.5 0 -2 1 1.5 -0.5"],
    );
    op("com.microsoft.Inverse", 1).check(
        &["f64[3, 3] 1 2 1 4 1 3 2 5 8"],
        &["f64[3, 3] 0.17073 0.26829 -0.12195 0.63415 -0.14634 -0.02439 -0.43902 0.02439 \
             0.17073"],
    );
    op("com.microsoft.CDist", 1)
        .with("metric", "euclidean")
        .check(&["f32[2, 2]", "f32[1, 2] 3 5"], &["f32[2, 1] 5 2.2361"]);
    op("com.microsoft.CDist", 1)
        .with("metric", "sqeuclidean")
        .check(&["f32[2, 2]", "f32[1, 2] 3 5"], &["f32[2, 1] 25 5"]);
}

#[test]
fn forerunners_of_standard_operators() {
    let x = "f32[2, 3]";
    op("com.microsoft.ExpandDims", 1).check(&[x, "i32[] -1"], &["f32[2, 3, 1]"]);
    op("com.microsoft.GatherND", 1).check(&[x, "i32[1, 2] 1 2"], &["f32[1] 5"]);
    op("com.microsoft.Pad", 1)
        .check(&[x, "i64[4] 0 1 0 0", "f32[1] 9"], &["f32[2, 4] 9 0 1 2 9 3 4 5"]);
    op("com.microsoft.Range", 1).check(&["i32[1] 2", "i32[1] 5"], &["i32[3] 2 3 4"]);
    op("com.microsoft.Trilu", 1).with("upper", 0).check(&[x], &["f32[2, 3] 0 0 0 3 4 0"]);
    op("com.microsoft.Unique", 1)
        .check(&["f32[5] 2 1 1 3 2"], &["f32[3] 2 1 3", "i64[5] 0 1 1 2 0", "i64[3] 2 2 1"]);
    op("com.microsoft.GridSample", 1)
        .check(&["f32[1, 1, 2, 2]", "f32[1, 1, 1, 2] 0.25 -0.25"], &["f32[1, 1, 1, 1] 1.25"]);
    op("com.microsoft.UnfoldTensor", 1)
        .with("size", 3)
        .with("step", 2)
        .check(&["f32[1, 5]"], &["f32[1, 2, 3] 0 1 2 2 3 4"]);
    op("com.microsoft.CropAndResize", 1)
        .with("mode", "bilinear")
        .with("extrapolation_value", 7.0)
        .check(
            &["f32[1, 1, 3, 3]", "f32[1, 4] 0.1 0.2 0.8 1.3", "i32[1] 0", "i32[2] 2 2"],
            &["f32[1, 1, 2, 2] 1 7 5.2 7"],
        );
    op("com.microsoft.CropAndResize", 1)
        .with("mode", "nearest")
        .with("extrapolation_value", 7.0)
        .check(
            &["f32[1, 1, 3, 3]", "f32[1, 4] 0.1 0.2 0.8 1.3", "i32[1] 0", "i32[2] 2 2"],
            &["f32[1, 1, 2, 2] 0 7 6 7"],
        );
}

#[test]
fn hashes_and_repeated_ngrams() {
    op("com.microsoft.MurmurHash3", 1)
        .with("seed", 42)
        .with("positive", 0)
        .check(&["i32[2] 0 -5"], &["i32[2] 933211791 1369497261"]);
    op("com.microsoft.MurmurHash3", 1)
        .with("positive", 1)
        .check(&["i64[1, 2] 3 -9895604649984"], &["u32[1, 2] 2738575283 73338765"]);
    op("com.microsoft.NGramRepeatBlock", 1)
        .with("ngram_size", 2)
        .check(&["i64[2, 4] 1 2 0 1 0 0 2 1", "f32[2, 3]"], &["f32[2, 3] 0 1 -inf 3 4 5"]);
}

#[test]
fn retired_operators() {
    let x = "f32[1, 2, 1, 2] -1.5 1 1 2";
    op("Affine", 8)
        .with("alpha", 2.0)
        .with("beta", 0.5)
        .check(&[x], &["f32[1, 2, 1, 2] -2.5 2.5 2.5 4.5"]);
    op("ImageScaler", 8)
        .with("scale", 0.5)
        .with("bias", [1.0, 2.0])
        .check(&[x], &["f32[1, 2, 1, 2] 0.25 1.5 2.5 3"]);
    op("ParametricSoftplus", 8)
        .with("alpha", 2.0)
        .with("beta", 0.75)
        .check(&[x], &["f32[1, 2, 1, 2] 0.5623 2.2737 2.2737 3.4028"]);
    op("ScaledTanh", 8)
        .with("alpha", 2.0)
        .with("beta", 0.75)
        .check(&[x], &["f32[1, 2, 1, 2] -1.6186 1.2703 1.2703 1.8103"]);
    op("Scale", 8).with("scale", 3.0).check(&[x], &["f32[1, 2, 1, 2] -4.5 3 3 6"]);
    op("MeanVarianceNormalization", 8)
        .with("across_channels", 1)
        .check(&[x], &["f32[1, 2, 1, 2] -1.6435 0.29002 0.29002 1.0634"]);
    op("MeanVarianceNormalization", 8)
        .with("normalize_variance", 0)
        .check(&[x], &["f32[1, 2, 1, 2] -1.25 1.25 -0.5 0.5"]);
    op("Crop", 8)
        .with("border", [1, 1, 1, 0])
        .check(&["f32[1, 1, 3, 4]"], &["f32[1, 1, 2, 2] 5 6 9 10"]);
    op("Crop", 8)
        .with("border", [2, 1, 0, 0])
        .with("scale", [1, 2])
        .check(&["f32[1, 1, 3, 4]"], &["f32[1, 1, 1, 2] 6 7"]);
    op("DynamicSlice", 9)
        .check(&["f32[2, 3]", "i64[1] 1", "i64[1] 9", "i64[1] 1"], &["f32[2, 2] 1 2 4 5"]);
    op("Reshape", 4).with("shape", [-1, 2]).check(&["f32[2, 3]"], &["f32[3, 2]"]);
}
