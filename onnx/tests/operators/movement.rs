use anyshape_core::DType::*;
use anyshape_onnx::write::Writer;

use crate::harness::{Program, ints, op, tensor, text};

/// The indices that ONNX's Slice takes from an axis, by the steps that its schema lists.
fn sliced(length: i64, start: i64, end: i64, step: i64) -> Vec<i64> {
    let [start, end] = [start, end].map(|bound| if bound < 0 { bound + length } else { bound });
    let (mut at, end) = match step > 0 {
        true => (start.clamp(0, length), end.clamp(0, length)),
        false => (start.max(0).min(length - 1), end.clamp(-1, length - 1)),
    };
    let mut taken = Vec::new();
    while if step > 0 { at < end } else { at > end } {
        taken.push(at);
        at = at.saturating_add(step);
    }
    taken
}

#[test]
fn slices_with_any_bounds_and_steps() {
    let bounds = [i64::MIN, -i64::MAX, -7, -2, 0, 1, 4, i32::MAX.into(), i64::MAX];
    let model = || {
        Writer::new(17).input("x", I32, "n").op("Slice", "x, start, end, , step", "y").output("y")
    };
    let from_data = Program::new(
        model().input("start", I64, "1").input("end", I64, "1").input("step", I64, "1"),
    );
    for (start, end) in bounds.into_iter().flat_map(|start| bounds.map(|end| (start, end))) {
        for step in [i64::MIN, -3, -1, 1, 2, i64::MAX] {
            let fixed = Program::new(
                model().ints("start", &[start]).ints("end", &[end]).ints("step", &[step]),
            )
            .compiled([-2, 1].contains(&start) && end.unsigned_abs() > 4);
            for length in [0, 1, 5] {
                let (x, taken) = (format!("i32[{length}]"), sliced(length, start, end, step));
                let want = text("i32", &[taken.len()], taken);
                fixed.check(&[&x], &[&want]);
                from_data.check(&[&x, &ints(&[start]), &ints(&[end]), &ints(&[step])], &[&want]);
            }
        }
    }
}

#[test]
fn slices_in_each_opset() {
    let early = op("Slice", 9).with("starts", [1, -2]).with("ends", [9, 9]);
    early.check(&["f32[2,3]"], &["f32[1,2] 4 5"]);
    op("Slice", 13)
        .check(
            &["f32[2,3]", "i32[1] 2", "i32[1] -9", "i32[1] -1", "i32[1] -2"],
            &["f32[2,2] 2 0 5 3"],
        )
        .refuses(&["f32[2]", "i64[1] 0", "i64[1] 1", "", "i64[1] 0"], "`y0`")
        .refuses(&["f32[2]", "i64[1] 0", "i64[1] 1", "i64[1] 1"], "no axis 1");
}

#[test]
fn reshapes_with_zero_and_minus_one() {
    op("Reshape", 14)
        .check(&["f32[2,3,2]", "i64[2] 0 -1"], &["f32[2,6]"])
        .check(&["f32[2,3,2]", "i64[4] -1 0 1 2"], &["f32[2,3,1,2]"])
        .check(&["f32[2,0,3]", "i64[2] 0 -1"], &["f32[2,0]"])
        .check(&["f32[1,1]", "i64[0]"], &["f32[]"])
        .refuses(&["f32[2,3]", "i64[2] 4 -1"], "`y0`")
        .refuses(&["f32[2,3]", "i64[2] -1 -1"], "`y0`")
        .refuses(&["f32[2,3]", "i64[2] -2 -3"], "`y0`")
        .refuses(&["f32[0,3]", "i64[2] 0 -1"], "`y0`");
    op("Reshape", 14)
        .with("allowzero", 1)
        .check(&["f32[2,0]", "i64[2] 0 5"], &["f32[0,5]"])
        .check(&["f32[2,3]", "i64[2] -1 2"], &["f32[3,2]"])
        .refuses(&["f32[2,3]", "i64[2] 0 3"], "`y0`");
}

#[test]
fn a_computed_size_of_zero_copies_an_axis() {
    let writer = Writer::new(17).input("x", F32, "a, b").input("like", F32, "n");
    let writer = writer.op("Shape", "like", "rows").ints("rest", &[-1]);
    let writer = writer.node("Concat", "rows, rest", "shape", &[("axis", 0.into())]);
    Program::new(writer.op("Reshape", "x, shape", "y").output("y"))
        .check(&["f32[2,3]", "f32[3]"], &["f32[3,2]"])
        .check(&["f32[2,3]", "f32[0]"], &["f32[2,3]"]);
}

#[test]
fn shapes_and_unit_axes() {
    op("Shape", 15).with("start", -2).check(&["f32[2,0,4]"], &["i64[2] 0 4"]);
    op("Shape", 15).with("start", 2).with("end", 1).check(&["f32[2,0,4]"], &["i64[0]"]);
    op("Size", 13).check(&["f32[2,3]"], &["i64[] 6"]);
    op("Flatten", 13).with("axis", 0).check(&["f32[2,3]"], &["f32[1,6]"]);
    op("Flatten", 13).with("axis", 2).check(&["f32[2,0]"], &["f32[0,1]"]);
    op("Flatten", 13).with("axis", -1).check(&["f32[2,2,3]"], &["f32[4,3]"]);
    op("Squeeze", 11).with("axes", [-1]).check(&["f32[1,2,1]"], &["f32[1,2]"]);
    op("Squeeze", 13)
        .check(&["f32[2,3]"], &["f32[2,3]"])
        .refuses(&["f32[2]", "i64[1] 0"], "size 1");
    op("Unsqueeze", 13).check(&["f32[2,3]", "i64[2] -1 0"], &["f32[1,2,3,1]"]);
    op("Unsqueeze", 13).refuses(&["f32[2]", "i64[2] 0 -3"], "repeat");
}

#[test]
fn squeezing_without_axes_never_guesses() {
    let program =
        Program::new(Writer::new(17).input("x", F32, "1, n").op("Squeeze", "x", "y").output("y"));
    program.check(&["f32[1,3]"], &["f32[3]"]).check(&["f32[1,1]"], &["f32[]"]);

    let model = Writer::new(17).input("x", F32, "a, b, c").op("Squeeze", "x", "y");
    Program::new(model.op("Shape", "y", "sizes").output("y, sizes"))
        .check(&["f32[2,3,2]"], &["f32[2,3,2]", "i64[3] 2 3 2"])
        .check(&["f32[2,1,3]"], &["f32[2,3]", "i64[2] 2 3"])
        .check(&["f32[1,0,1]"], &["f32[0]", "i64[1] 0"])
        .check(&["f32[1,1,1]"], &["f32[]", "i64[0]"]);

    let start = Writer::new(17).input("x", F32, "n").op("Squeeze", "x", "y0");
    let long =
        (0..2048).fold(start, |it, k| it.op("Neg", &format!("y{k}"), &format!("y{}", k + 1)));
    let program = Program::new(long.output("y2048"));
    program.check(&["f32[3]"], &["f32[3]"]).refuses(&["f32[1]"], "must not be 1");
}

#[test]
fn constants_and_ranges() {
    op("Constant", 13).with("value_ints", [3, 4]).check(&[], &["i64[2] 3 4"]);
    op("Constant", 13).with("value_float", 0.5).check(&[], &["f32[] 0.5"]);
    let sevens = op("ConstantOfShape", 20).with("value", crate::harness::tensor("i8[1] 7"));
    sevens.check(&["i64[2] 1 2"], &["i8[1,2] 7 7"]).check(&["i64[0]"], &["i8[] 7"]);
    sevens.check(&["i64[2] 0 2"], &["i8[0,2]"]).refuses(&["i64[1] -1"], "`y0`");
    op("EyeLike", 22)
        .with("k", 1)
        .with("dtype", I32)
        .check(&["f32[2,3]"], &["i32[2,3] 0 1 0 0 0 1"]);
    op("Range", 11)
        .check(&["i64[] 10", "i64[] 3", "i64[] -3"], &["i64[3] 10 7 4"])
        .check(&["i32[] -1", "i32[] 4", "i32[] 2"], &["i32[3] -1 1 3"])
        .check(&["i64[] 5", "i64[] 4", "i64[] 2"], &["i64[0]"])
        .check(&["f32[] 1", "f32[] 2.1", "f32[] 0.5"], &["f32[3] 1 1.5 2"])
        .check(&["f32[] 3", "f32[] 0", "f32[] -2"], &["f32[2] 3 1"])
        .refuses(&["i64[] 0", "i64[] 4", "i64[] 0"], "`y0`");
}

#[test]
fn a_scalar_input_may_be_fixed_to_one_element() {
    let writer = Writer::new(17).input("x", F32, "").op("Neg", "x", "y");
    let mut program = Program::new(writer.output("y"));
    program.options.constants.insert("x".into(), tensor("f32[1] 2"));
    program.check(&[], &["f32[] -2"]);
}

#[test]
fn expanding_and_tiling() {
    op("Expand", 13)
        .check(&["f32[2,1]", "i64[3] 1 1 2"], &["f32[1,2,2] 0 0 1 1"])
        .check(&["f32[1,2]", "i64[2] 0 1"], &["f32[0,2]"])
        .check(&["f32[2,2]", "i64[1] 1"], &["f32[2,2]"])
        .refuses(&["f32[2]", "i64[1] 3"], "`y0`");
    op("Tile", 13)
        .check(&["f32[2,2]", "i64[2] 1 2"], &["f32[2,4] 0 1 0 1 2 3 2 3"])
        .check(&["f32[2,1]", "i64[2] 2 1"], &["f32[4,1] 0 1 0 1"])
        .check(&["f32[2]", "i64[1] 0"], &["f32[0]"])
        .refuses(&["f32[2]", "i64[1] -1"], "`y0`");
}

#[test]
fn joining_and_splitting() {
    op("Concat", 13)
        .with("axis", -1)
        .check(&["f32[2,1] 8 9", "f32[2,0]", "f32[2,2]"], &["f32[2,3] 8 0 1 9 2 3"])
        .check(&["f32[2,0]", "f32[2,0]"], &["f32[2,0]"])
        .refuses(&["f32[2,1]", "f32[1,1]"], "equal sizes");
    op("Split", 11)
        .with("split", [1, 0, 2])
        .check(&["f32[3]"], &["f32[1] 0", "f32[0]", "f32[2] 1 2"]);
    op("Split", 13).with("axis", 1).check(&["f32[2,2]"], &["f32[2,1] 0 2", "f32[2,1] 1 3"]);
    op("Split", 13).refuses(&["f32[3]", "i64[1] 2"], "`y0`");
    let thirds = op("Split", 18).with("num_outputs", 3);
    thirds.check(&["f32[5]"], &["f32[2] 0 1", "f32[2] 2 3", "f32[1] 4"]);
    thirds.check(&["f32[0]"], &["f32[0]"; 3]);
}

#[test]
fn an_empty_part_may_have_other_sizes() {
    op("Concat", 13)
        .with("axis", 1)
        .check(&["f32[1,0,5]", "f32[2,1,2]"], &["f32[2,1,2]"])
        .check(&["f32[2,1,1] 7 8", "f32[0,0,0]", "f32[2,1,1]"], &["f32[2,2,1] 7 0 8 1"])
        .refuses(&["f32[1,1,5]", "f32[2,1,2]"], "equal sizes");
}

#[test]
fn rearranging() {
    op("Transpose", 13).check(&["f32[2,3]"], &["f32[3,2] 0 3 1 4 2 5"]);
    op("Transpose", 13).with("perm", [1, 2, 0]).check(&["f32[2,1,2]"], &["f32[1,2,2] 0 2 1 3"]);
    for (mode, spread) in [("DCR", "f32[1,2,2,2] 0 2 4 6 1 3 5 7"), ("CRD", "f32[1,2,2,2]")] {
        let with = |name| op(name, 28).with("blocksize", 2).with("mode", mode);
        with("DepthToSpace")
            .check(&["f32[1,8,1,1]"], &[spread])
            .refuses(&["f32[1,6,1,1]"], "blocks");
        with("SpaceToDepth")
            .check(&[spread], &["f32[1,8,1,1]"])
            .refuses(&["f32[1,1,3,2]"], "multiples");
    }
    op("Trilu", 14).check(&["i32[2,3] 1 2 3 4 5 6", "i64[] 1"], &["i32[2,3] 0 2 3 0 0 6"]);
    op("Trilu", 14).with("upper", 0).check(&["f32[1,2,2] 1 nan 3 4"], &["f32[1,2,2] 1 0 3 4"]);
}

#[test]
fn padding_in_every_mode() {
    type Source = fn(i64, i64) -> i64;
    let bounce: Source = |mut i, length| {
        while length > 1 && !(0..length).contains(&i) {
            i = if i < 0 { -i } else { 2 * (length - 1) - i };
        }
        i.clamp(0, length - 1)
    };
    let modes: [(&str, Source); 3] = [
        ("edge", |i, length| i.clamp(0, length - 1)),
        ("wrap", i64::rem_euclid),
        ("reflect", bounce),
    ];
    for (mode, source) in modes {
        let pad = op("Pad", 19).with("mode", mode);
        for (length, before, after) in
            [(4, 2, 1), (4, 0, 3), (1, 2, 2), (3, 7, 5), (4, -1, 2), (4, 2, -2)]
        {
            let (first, kept) = (-before.min(0), length + before.min(0) + after.min(0));
            let want: Vec<i64> =
                (-before.max(0)..kept + after.max(0)).map(|i| first + source(i, kept)).collect();
            let want = text("f32", &[want.len()], want);
            pad.check(&[&format!("f32[{length}]"), &ints(&[before, after])], &[&want]);
        }
        pad.check(&["f32[0,1]", "i64[4] 0 1 0 0"], &["f32[0,2]"]);
        pad.refuses(&["f32[0]", "i64[2] 1 0"], "`y0`");
    }
    op("Pad", 7).with("pads", [1, 0]).with("value", 9.0).check(&["f32[2]"], &["f32[3] 9 0 1"]);
    op("Pad", 18)
        .check(&["f32[2,2]", "i64[2] -1 1", "f32[] 9", "i64[1] -1"], &["f32[2,2] 1 9 3 9"])
        .check(&["i32[0]", "i64[2] 1 1"], &["i32[2] 0 0"])
        .refuses(&["f32[2]", "i64[2] -2 -1"], "`y0`");
    op("CenterCropPad", 18).check(&["f32[1,5] 1 2 3 4 5", "i64[2] 2 2"], &["f32[2,2] 2 3 0 0"]);
}

#[test]
fn packing_bits() {
    let (codes, words) = ("u8[2,3] 1 2 3 7 0 4", "u8[2,2] 209 0 7 1");
    op("Pack", 29).with("bits", 3).check(&[codes], &[words]).check(&["u8[0]"], &["u8[0]"]);
    op("Unpack", 29)
        .with("bits", 3)
        .check(&[words, "i64[] 3"], &[codes])
        .refuses(&[words, "i64[] 9"], "`y0`");
    // Groups of 2 + 1 * 3 and of 1, in four bits each.
    let ternary = |name| op(name, 29).with("radix", 3).with("group_size", 2);
    ternary("Pack").with("output_type", U32).check(&["u8[3] 2 1 1"], &["u32[1] 21"]);
    ternary("Unpack").check(&["u32[1] 21", "i64[] 3"], &["u8[3] 2 1 1"]);
}
