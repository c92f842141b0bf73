use anyshape_core::DType::F32;
use anyshape_onnx::write::Writer;

use crate::harness::{Case, Program, ints, op, tensor, text};

fn resize(mode: &str, transform: &str) -> Case {
    op("Resize", 19).with("mode", mode).with("coordinate_transformation_mode", transform)
}

/// On a ramp, linear interpolation gives the coordinate itself.
#[test]
fn each_transform_gives_its_coordinates() {
    type Coordinate = fn(f64, f64, f64) -> f64;
    type Rounding = fn(f64) -> f64;
    let transforms: [(&str, Coordinate); 4] = [
        ("asymmetric", |i, from, to| i * from / to),
        ("half_pixel", |i, from, to| (i + 0.5) * from / to - 0.5),
        (
            "pytorch_half_pixel",
            |i, from, to| if to > 1.0 { (i + 0.5) * from / to - 0.5 } else { 0.0 },
        ),
        ("align_corners", |i, from, to| i * (from - 1.0) / (to - 1.0).max(1.0)),
    ];
    for (name, coordinate) in transforms {
        for (from, to) in [(1, 3), (4, 1), (4, 7), (6, 4), (3, 6), (5, 5), (3, 0)] {
            let at = (0..to).map(|i| {
                coordinate(i as f64, from as f64, to as f64).clamp(0.0, from as f64 - 1.0)
            });
            let operands = [&format!("f32[{from}]"), "", "", &ints(&[to as i64])];
            resize("linear", name).check(&operands, &[&text("f32", &[to], at.clone())]);
            let roundings: [(&str, Rounding); 4] = [
                ("floor", f64::floor),
                ("ceil", f64::ceil),
                ("round_prefer_ceil", f64::round),
                ("round_prefer_floor", |x| (x - 0.5).ceil().abs()),
            ];
            for (mode, round) in roundings {
                let nearest = resize("nearest", name).with("nearest_mode", mode);
                nearest.check(&operands, &[&text("f32", &[to], at.clone().map(round))]);
            }
        }
    }
}

#[test]
fn scales_axes_and_aspect_ratios() {
    let nearest = resize("nearest", "asymmetric").with("nearest_mode", "floor");
    nearest.check(&["f32[2, 2]", "", "f32[2] 1 2"], &["f32[2, 4] 0 0 1 1 2 2 3 3"]);
    nearest.check(&["f32[10]", "", "f32[1] 0.7"], &["f32[7] 0 1 2 4 5 7 8"]);
    nearest
        .clone()
        .with("axes", [-2])
        .check(&["f32[2, 2]", "", "f32[1] 1.5"], &["f32[3, 2] 0 1 0 1 2 3"]);
    let keeping = |policy| nearest.clone().with("keep_aspect_ratio_policy", policy);
    keeping("not_larger").check(&["f32[2, 4]", "", "", "i64[2] 2 2"], &["f32[1, 2] 0 2"]);
    keeping("not_smaller")
        .check(&["f32[1, 2]", "", "", "i64[2] 2 2"], &["f32[2, 4] 0 0 1 1 0 0 1 1"]);
    resize("linear", "half_pixel_symmetric").check(&["f32[5]", "", "f32[1] 0.5"], &["f32[2] 1 3"]);
    nearest
        .refuses(&["f32[2]"], "scales or sizes")
        .refuses(&["f32[2]", "", "f32[2] 1 2"], "list of 1");
}

#[test]
fn early_opsets() {
    op("Upsample", 7).with("scales", &[2f32][..]).check(&["f32[2]"], &["f32[4] 0 0 1 1"]);
    op("Upsample", 9).with("mode", "linear").check(&["f32[2]", "f32[1] 2"], &["f32[4] 0 0.5 1 1"]);
    op("Resize", 10).check(&["f32[4]", "f32[1] 0.75"], &["f32[3] 0 2 3"]);
    op("Resize", 11).check(&["f32[2]", "f32[0]", "f32[0]", "i64[1] 4"], &["f32[4] 0 0 1 1"]);
}

#[test]
fn filters_and_edges() {
    let halve = ["f32[4] 8 0 0 0", "", "f32[1] 0.5"];
    // The weights at distances 0.5 and 1.5 are 19/32 and -3/32.
    resize("cubic", "half_pixel").check(&halve, &["f32[2] 4 0"]);
    resize("cubic", "half_pixel").with("exclude_outside", 1).check(&halve, &["f32[2] 4.342857 0"]);
    // A triangle twice as wide has the weights 1, 3, 3 and 1 eighths.
    resize("linear", "half_pixel")
        .with("antialias", 1)
        .check(&halve, &["f32[2] 4 0"])
        .check(&["f32[4] 0 8 0 0", "", "f32[1] 0.5"], &["f32[2] 3 1"]);
    let crop = resize("linear", "tf_crop_and_resize").with("extrapolation_value", 9.0);
    crop.check(&["f32[5]", "f32[2] 0.25 1.5", "", "i64[1] 3"], &["f32[3] 1 3.5 9"]);
    let corners = resize("linear", "align_corners");
    corners.check(&["u8[2] 0 255", "", "", "i64[1] 5"], &["u8[5] 0 64 128 191 255"]);
    corners.check(&["f32[2] 1 inf", "", "", "i64[1] 3"], &["f32[3] 1 inf inf"]);
}

#[test]
fn simple_scales_keep_sizes_symbolic() {
    let model =
        Writer::new(19).input("x", F32, "n, h, w").constant("scales", &tensor("f32[3] 1 2 0.5"));
    let program = Program::new(model.op("Resize", "x, , scales", "y").output("y"));
    assert_eq!(program.output_types(), ["f32[n, 2*h, w/2]"]);
}
