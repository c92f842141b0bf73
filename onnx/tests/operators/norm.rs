use anyshape_core::DType::F32;
use anyshape_onnx::write::Writer;

use crate::dense::{Dense, indices};
use crate::harness::{Program, op, text};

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
        let (image, normal) = (x.replace("4]", "2, 2]"), want.replace("4]", "2, 2]"));
        op("InstanceNormalization", 22).check(&[&image, one, zero], &[&normal]);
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
fn groups_of_an_image_however_they_are_spelled() {
    let reshaped = Program::new(
        Writer::new(17)
            .input("x", F32, "batch, 6, height, width")
            .input("scale", F32, "groups")
            .input("bias", F32, "groups")
            .ints("rows", &[0, 3, -1])
            .op("Reshape", "x, rows", "grouped")
            .op("InstanceNormalization", "grouped, scale, bias", "normal")
            .op("Shape", "x", "shape")
            .op("Reshape", "normal, shape", "y")
            .output("y"),
    );
    for (shape, groups) in [(&[2, 6, 3, 5][..], 3), (&[1, 6, 1, 2], 3), (&[2, 6, 2, 3, 2], 6)] {
        let (x, each) = (Dense::mixed(shape, 1), 6 / groups);
        let [scale, bias] = [2, 3].map(|seed| Dense::mixed(&[groups], seed));
        let want = Dense::from_fn(shape, |i| {
            let (all, group) = (indices(shape), i[1] / each);
            let peers = all.iter().filter(|j| j[0] == i[0] && j[1] / each == group);
            let values: Vec<f64> = peers.map(|j| x.at(j)).collect();
            let count = values.len() as f64;
            let mean = values.iter().sum::<f64>() / count;
            let variance = values.iter().map(|v| (v - mean).powi(2)).sum::<f64>() / count;
            (x.at(i) - mean) / (variance + 1e-5).sqrt() * scale.at(&[group]) + bias.at(&[group])
        });
        let by_channel = |p: &Dense| Dense::from_fn(&[6], |i| p.at(&[i[0] / each])).text();
        let (x, want) = (x.text(), want.text());
        let operands = [&x[..], &scale.text(), &bias.text()];
        let norm = |opset| op("GroupNormalization", opset).with("num_groups", groups as i64);
        norm(18).check(&operands, &[&want]);
        norm(21).check(&[&x, &by_channel(&scale), &by_channel(&bias)], &[&want]);
        match each {
            1 => _ = op("InstanceNormalization", 22).check(&operands, &[&want]),
            _ => _ = reshaped.check(&operands, &[&want]),
        }
    }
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
