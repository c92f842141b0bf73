use crate::harness::{op, text};

#[test]
fn layer_and_rms_norms() {
    let x = "f32[2,2] 1 3 0 8";
    let exact = |name| op(name, 23).with("epsilon", 0.0);
    let outputs = ["f32[2,2] 8 23 8 23", "f32[2,1] 2 4", "f32[2,1] 1 0.25"];
    exact("LayerNormalization").check(&[x, "f32[2] 2 3", "f32[2] 10 20"], &outputs);
    let whole = exact("LayerNormalization").with("axis", 0);
    whole.check(&["f32[2,2] 1 1 5 5", "f32[2,2] 1 2 3 4"], &["f32[2,2] -1 -2 3 4"]);
    exact("LayerNormalization")
        .check(&["f32[0,2]", "f32[2]"], &["f32[0,2]"])
        .refuses(&[x, "f32[3]"], "equal or 1");
    exact("RMSNormalization").check(&["f16[1,2] 100 700", "f16[2] 1 2"], &["f16[1,2] 0.2 2.8"]);
}

#[test]
fn a_large_mean_does_not_swamp_the_variance() {
    for mean in [0.0, 3000.0, -100_000.0] {
        let values = [-3.0, -1.0, 1.0, 3.0];
        let x = text("f32", &[1, 1, 4], values.map(|value| value + mean));
        let want = text("f32", &[1, 1, 4], values.map(|value| value / 5f64.sqrt()));
        let (one, zero) = ("f32[1] 1", "f32[1] 0");
        op("LayerNormalization", 17).check(&[&x, "f32[4] 1 1 1 1"], &[&want]);
        op("InstanceNormalization", 22).check(&[&x, one, zero], &[&want]);
        op("GroupNormalization", 21).with("num_groups", 1).check(&[&x, one, zero], &[&want]);
        op("MeanVarianceNormalization", 13).with("axes", [2]).check(&[&x], &[&want]);
        let training = op("BatchNormalization", 15).with("training_mode", 1);
        training.check(&[&x, one, zero, zero, one], &[&want]);
    }
    op("LayerNormalization", 17).check(&["f32[1,2] 777 777", "f32[2] 1 1"], &["f32[1,2] 0 0"]);
}

#[test]
fn batch_norm() {
    let operands =
        ["f32[1,2,2] 1 3 10 30", "f32[2] 2 1", "f32[2] 0 100", "f32[2] 1 10", "f32[2] 4 25"];
    let norm = op("BatchNormalization", 15).with("epsilon", 0.0);
    norm.check(&operands, &["f32[1,2,2] 0 2 100 104"]);
    let trained = ["f32[1,2,2] -2 2 99 101", "f32[2] 1.5 15", "f32[2] 2.5 62.5"];
    norm.with("training_mode", 1).with("momentum", 0.5).check(&operands, &trained);
    let each = ["f32[1,1,2] 5 5", "f32[1,2] 1 2", "f32[1,2] 0 0", "f32[1,2] 1 3", "f32[1,2] 1 4"];
    op("BatchNormalization", 7).with("spatial", 0).check(&each, &["f32[1,1,2] 4 2"]);
}

#[test]
fn group_norm_scales_groups_in_opset_18_and_channels_later() {
    let x = "f32[1,4,1] 1 3 10 50";
    let norm = |opset| op("GroupNormalization", opset).with("num_groups", 2);
    norm(18).check(&[x, "f32[2] 1 2", "f32[2] 0 10"], &["f32[1,4,1] -1 1 8 12"]);
    norm(21).check(&[x, "f32[4] 1 2 3 4", "f32[4] 0 0 0 10"], &["f32[1,4,1] -1 2 -3 14"]);
    norm(21).refuses(&["f32[1,3,1]", "f32[3]", "f32[3]"], "do not divide");
}

#[test]
fn lp_norm_leaves_zeros() {
    op("LpNormalization", 22).check(&["f32[2,2] 3 -4 0 0"], &["f32[2,2] 0.6 -0.8 0 0"]);
    op("LpNormalization", 22)
        .with("p", 1)
        .with("axis", 0)
        .check(&["f32[2] 1 -3"], &["f32[2] 0.25 -0.75"]);
}

#[test]
fn dropout_passes_everything() {
    op("Dropout", 7).check(&["f32[2]"], &["f32[2]", "f32[2] 1 1"]);
    op("Dropout", 22)
        .check(&["f32[2]", "f32[] 0.5"], &["f32[2]", "bool[2] 1 1"])
        .check(&["f32[2]", "f32[] 0", "bool[] 1"], &["f32[2]"]);
}
