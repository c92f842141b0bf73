use crate::dense::{Dense, indices};
use crate::harness::{Case, op};

/// The input's size, the kernel's, the stride, the dilation, and the padding before and after.
type Axis = [usize; 6];

const GEOMETRIES: [&[Axis]; 7] = [
    &[[7, 3, 2, 1, 1, 2]],
    &[[1, 3, 1, 1, 1, 1]],
    &[[9, 4, 3, 2, 0, 1]],
    &[[5, 2, 3, 1, 0, 0]],
    &[[3, 1, 1, 1, 0, 0], [4, 1, 1, 1, 0, 0]],
    &[[5, 3, 2, 1, 1, 0], [4, 2, 1, 2, 0, 2]],
    &[[3, 2, 1, 1, 1, 0], [2, 1, 2, 1, 0, 0], [4, 2, 2, 2, 0, 1]],
];

fn column(axes: &[Axis], field: usize) -> Vec<usize> {
    axes.iter().map(|axis| axis[field]).collect()
}

fn case(operator: &'static str, axes: &[Axis], groups: usize) -> Case {
    let ints = |fields: &[usize]| -> Vec<i64> {
        fields.iter().flat_map(|&field| column(axes, field)).map(|n| n as i64).collect()
    };
    let case = op(operator, 22).with("group", groups as i64).with("strides", &ints(&[2])[..]);
    case.with("dilations", &ints(&[3])[..]).with("pads", &ints(&[4, 5])[..])
}

/// Where a tap falls in an image of these sizes, unless that is in the padding.
fn source(axes: &[Axis], sizes: &[usize], place: &[usize], tap: &[usize]) -> Option<Vec<usize>> {
    let on_axis = |(n, [_, _, stride, dilation, before, _]): (usize, &Axis)| {
        (place[n] * stride + tap[n] * dilation).checked_sub(*before).filter(|&i| i < sizes[n])
    };
    axes.iter().enumerate().map(on_axis).collect()
}

#[test]
fn convolution_is_its_definition() {
    for axes in GEOMETRIES {
        for [batch, groups, depth, rows] in [[2, 1, 2, 3], [1, 2, 2, 1], [1, 3, 1, 2], [0, 1, 1, 1]]
        {
            let (sizes, kernel) = (column(axes, 0), column(axes, 1));
            let x = Dense::mixed(&[&[batch, groups * depth], &sizes[..]].concat(), 1);
            let w = Dense::mixed(&[&[groups * rows, depth], &kernel[..]].concat(), 2);
            let bias = Dense::mixed(&[groups * rows], 3);
            let counts =
                axes.iter().map(|[n, k, s, d, a, b]| (n + a + b - (k - 1) * d - 1) / s + 1);
            let shape: Vec<usize> = [batch, groups * rows].into_iter().chain(counts).collect();
            let y = Dense::from_fn(&shape, |i| {
                let products = indices(&w.shape[1..]).into_iter().filter_map(|k| {
                    let at = source(axes, &sizes, &i[2..], &k[1..])?;
                    let plane = [i[0], i[1] / rows * depth + k[0]];
                    Some(x.at(&[&plane, &at[..]].concat()) * w.at(&[&i[1..2], &k].concat()))
                });
                bias.at(&i[1..2]) + products.sum::<f64>()
            });
            case("Conv", axes, groups).check(&[&x.text(), &w.text(), &bias.text()], &[&y.text()]);
        }
    }
}

#[test]
fn transposed_convolution_is_its_definition() {
    for axes in GEOMETRIES {
        for [groups, rows, depth] in [[1, 2, 2], [2, 1, 2], [3, 1, 1]] {
            let x = Dense::mixed(&[&[2, groups * rows], &column(axes, 0)[..]].concat(), 1);
            let w = Dense::mixed(&[&[groups * rows, depth], &column(axes, 1)[..]].concat(), 2);
            let sizes = axes.iter().map(|[n, k, s, d, a, b]| (n - 1) * s + (k - 1) * d + 1 - a - b);
            let sizes: Vec<usize> = sizes.collect();
            let mut sums = std::collections::HashMap::new();
            for (i, k) in indices(&x.shape)
                .iter()
                .flat_map(|i| indices(&w.shape[1..]).into_iter().map(move |k| (i, k)))
            {
                if let Some(at) = source(axes, &sizes, &i[2..], &k[1..]) {
                    let target = [&[i[0], i[1] / rows * depth + k[0]], &at[..]].concat();
                    *sums.entry(target).or_default() += x.at(i) * w.at(&[&i[1..2], &k].concat());
                }
            }
            let shape = [&[2, groups * depth], &sizes[..]].concat();
            let y = Dense::from_fn(&shape, |i| *sums.get(i).unwrap_or(&0.0));
            case("ConvTranspose", axes, groups).check(&[&x.text(), &w.text()], &[&y.text()]);
        }
    }
}

#[test]
fn same_padding_puts_the_odd_element_on_the_named_side() {
    let conv = |pad, stride: i64| op("Conv", 11).with("auto_pad", pad).with("strides", [stride]);
    let w = "f32[1, 1, 2] 1 10";
    conv("SAME_UPPER", 1).check(&["f32[1, 1, 3] 1 2 3", w], &["f32[1, 1, 3] 21 32 3"]);
    conv("SAME_LOWER", 1).check(&["f32[1, 1, 3] 1 2 3", w], &["f32[1, 1, 3] 10 21 32"]);
    conv("SAME_LOWER", 2).check(&["f32[1, 1, 3] 1 2 3", w], &["f32[1, 1, 2] 10 32"]);
    conv("SAME_LOWER", 2).check(&["f32[1, 1, 4] 1 2 3 4", w], &["f32[1, 1, 2] 21 43"]);
    conv("SAME_LOWER", 4).check(&["f32[1, 1, 4] 1 2 3 4", w], &["f32[1, 1, 1] 21"]);
    conv("SAME_UPPER", 2).check(&["f32[1, 1, 0]", w], &["f32[1, 1, 0]"]);
}

#[test]
fn transposed_convolution_sizes_its_output() {
    let (operands, plain) = (
        ["f32[1, 1, 2] 1 2", "f32[1, 1, 3] 1 10 100"],
        op("ConvTranspose", 11).with("strides", [2]),
    );
    plain.clone().with("output_padding", [1]).check(&operands, &["f32[1, 1, 6] 1 10 102 20 200 0"]);
    plain.clone().with("output_shape", [4]).check(&operands, &["f32[1, 1, 4] 10 102 20 200"]);
    plain.with("auto_pad", "SAME_UPPER").check(&operands, &["f32[1, 1, 4] 1 10 102 20"]);
}

#[test]
fn convolutions_that_do_not_fit_are_refused() {
    op("Conv", 11).refuses(&["f32[1, 2, 4]", "f32[1, 3, 2]"], "other channels");
    op("Conv", 11).refuses(&["f32[1, 1, 2]", "f32[1, 1, 5]"], "larger than its padded input");
    op("Conv", 11).with("group", 2).refuses(&["f32[1, 2, 4]", "f32[3, 1, 2]"], "3 does not divide");
    op("Conv", 11).with("group", 0).refuses(&["f32[1, 2, 4]", "f32[2, 1, 2]"], "0 equal parts");
    op("Conv", 11).with("strides", [0]).refuses(&["f32[1, 1, 4]", "f32[1, 1, 2]"], "`strides`");
}

#[test]
fn columns_overlap_into_an_image() {
    let columns = "f32[1, 2, 3] 1 2 3 10 20 30";
    op("Col2Im", 18).check(&[columns, "i64[1] 4", "i64[1] 2"], &["f32[1, 1, 4] 1 12 23 30"]);
    let dilated = op("Col2Im", 18).with("dilations", [2]).with("pads", [1, 0]);
    dilated.check(&[columns, "i64[1] 4", "i64[1] 2"], &["f32[1, 1, 4] 2 13 20 30"]);
    op("Col2Im", 18).refuses(&[columns, "i64[1] 5", "i64[1] 2"], "`y0`");
}

#[test]
fn deformed_taps_interpolate_and_fade_at_the_edge() {
    let (x, w) = ("f32[1, 1, 1, 3] 1 2 4", "f32[1, 1, 1, 2] 1 10");
    let offsets = "f32[1, 4, 1, 2] 0 0.5 0.5 0 0 0 0 0.5";
    op("DeformConv", 22).check(&[x, w, offsets], &["f32[1, 1, 1, 2] 21.5 21"]);
    let operands = [x, w, offsets, "f32[1] 100", "f32[1, 2, 1, 2] 2 0 0 1"];
    op("DeformConv", 22).check(&operands, &["f32[1, 1, 1, 2] 103 120"]);
}

#[test]
fn causal_convolution_carries_its_history() {
    let (conv, w) = (op("CausalConvWithState", 29).with("dilation", 2), "f32[1, 1, 2] 10 1");
    conv.check(&["f32[1, 1, 3] 1 2 3", w], &["f32[1, 1, 3] 1 2 13", "f32[1, 1, 2] 2 3"])
        .check(
            &["f32[1, 1, 1] 4", w, "f32[1] 100", "f32[1, 1, 2] 2 3"],
            &["f32[1, 1, 1] 124", "f32[1, 1, 2] 3 4"],
        )
        .check(&["f32[1, 1, 0]", w, "", "f32[1, 1, 2] 2 3"], &["f32[1, 1, 0]", "f32[1, 1, 2] 2 3"]);
}
