//! Convolution against its textbook loops, which share nothing with how it is lowered.

use anyshape::Cpu;
use anyshape_core::Tensor;
use anyshape_graph::Graph;
use anyshape_graph::Stage;
use anyshape_passes::Device;
use anyshape_tests::{backends, check_calls};
use anyshape_tests::{call, checked, compile, difference, inputs, optimized, parse, targets};

/// A convolution over `[batch, channels, h, w]` with "same" padding.
#[derive(Clone, Copy)]
struct Layer {
    channels: usize,
    filters: usize,
    kernel: usize,
    stride: usize,
    dilation: usize,
    groups: usize,
}

const PLAIN: Layer =
    Layer { channels: 16, filters: 24, kernel: 3, stride: 1, dilation: 1, groups: 1 };

impl Layer {
    /// With `anchor`, by the `conv` operator, and otherwise as a sum over channels and taps.
    /// A residual, an activation and a pooling follow.
    fn graph(self, anchor: bool) -> Graph {
        let Layer { channels, filters, kernel, stride, dilation, groups } = self;
        let (depth, each, pad) = (channels / groups, filters / groups, kernel / 2 * dilation);
        let [rows, cols] = ["h", "w"].map(|size| format!("({size} + {stride} - 1)/{stride}"));
        let [y, x] = [(2, 5), (3, 6)]
            .map(|(place, tap)| format!("{stride}*i{place} + {dilation}*i{tap} - {pad}"));
        let convolved = if anchor {
            format!(
                "conv %x, %w strides [{stride}, {stride}] dilations [{dilation}, {dilation}] before [{pad}, {pad}] groups {groups}"
            )
        } else {
            format!(
                "compute %x, %w as reduce(add, i4 < {depth}: reduce(add, i5 < {kernel}: reduce(add, i6 < {kernel}:
                   if({y} >= 0 and {y} < h and {x} >= 0 and {x} < w,
                      mul($0[i0, (i1/{each})*{depth} + i4, {y}, {x}], $1[i1, i4, i5, i6]), f32(0)))))"
            )
        };
        parse(&format!(
            "%x: f32[batch, {channels}, h, w] = input x
             %w: f32[{filters}, {depth}, {kernel}, {kernel}] = random seed 1 scale 0.1
             %bias: f32[{filters}, 1, 1] = random seed 2 scale 1
             %c: f32[batch, {filters}, {rows}, {cols}] = {convolved}
             %b = add %c, %bias
             %a = abs %b
             %j = concat %a, %b axis 1
             %p = reduce %j with max axes [2]
             output a = %a\n output p = %p"
        ))
    }

    fn check(self, schedule: &str, sizes: &[[i64; 3]]) {
        let (graph, reference) = (self.graph(true), self.graph(false));
        let fused = anyshape_passes::fuse(optimized(&graph).0, Device::Cpu).to_string();
        assert!(fused.contains(&format!("kernel {schedule} ")), "{fused}");
        let models: Vec<_> = targets().iter().map(|options| compile(&graph, options)).collect();
        for (number, syms) in sizes.iter().enumerate() {
            let inputs = inputs(&graph, syms);
            let expected = reference.interpret(&inputs).unwrap();
            let mut results = vec![graph.interpret(&inputs).unwrap()];
            results.extend(models.iter().map(|model| call(model, &inputs).unwrap()));
            results.extend((number == 0).then(|| checked::run(&graph, Cpu::V4, &inputs)));
            results.iter().for_each(|ours| {
                assert_eq!(difference(ours, &expected), None, "at {syms:?}\n{fused}")
            });
        }
    }
}

const SIZES: &[[i64; 3]] = &[[2, 5, 3], [1, 1, 1], [0, 4, 4], [1, 0, 3], [1, 11, 10]];

#[test]
fn dense_with_strides_and_dilations() {
    let thin = Layer { channels: 9, ..PLAIN };
    for layer in [thin, Layer { stride: 2, ..PLAIN }, Layer { dilation: 2, ..thin }] {
        layer.check("packed_matmul", SIZES);
    }
}

#[test]
fn few_channels() {
    Layer { channels: 3, kernel: 7, stride: 2, ..PLAIN }.check("packed_matmul", SIZES);
    Layer { channels: 1, filters: 5, ..PLAIN }.check("packed_matmul", SIZES);
}

#[test]
fn few_channels_and_few_filters() {
    let (few, sizes) =
        (Layer { channels: 3, filters: 3, ..PLAIN }, [SIZES, &[[1, 2, 35]]].concat());
    let in_groups = Layer { channels: 2, filters: 4, groups: 2, dilation: 2, ..few };
    for layer in [few, Layer { groups: 3, kernel: 5, ..few }, in_groups] {
        layer.check("abs", &sizes);
    }
    let deep = Layer { channels: 9, filters: 8, ..PLAIN };
    for layer in [deep, Layer { filters: 3, kernel: 5, dilation: 2, ..deep }] {
        layer.check("add", &sizes);
    }
}

#[test]
fn pointwise() {
    Layer { kernel: 1, filters: 70, ..PLAIN }.check("packed_matmul", SIZES);
    Layer { kernel: 1, stride: 2, ..PLAIN }.check("packed_matmul", SIZES);
}

#[test]
fn grouped_and_depthwise() {
    Layer { groups: 4, ..PLAIN }.check("packed_matmul", SIZES);
    let depthwise = Layer { channels: 19, groups: 19, filters: 19, ..PLAIN };
    for layer in
        [depthwise, Layer { kernel: 5, stride: 2, ..depthwise }, Layer { dilation: 2, ..depthwise }]
    {
        layer.check("depthwise", &[SIZES, &[[1, 2, 7], [1, 2, 8], [1, 2, 29]]].concat());
    }
    for (members, groups, stride) in [(2, 3, 1), (4, 5, 2), (8, 3, 1)] {
        let small = Layer {
            channels: members * groups,
            filters: members * groups,
            groups,
            stride,
            ..PLAIN
        };
        small.check("depthwise", &[SIZES, &[[1, 2, 29]]].concat());
        let graph = small.graph(true);
        let lowered = anyshape_passes::lower_convolutions(&graph, Device::Cpu).unwrap();
        let [ours, expected] = [&lowered, &graph].map(|it| it.interpret(&inputs(it, &[1, 3, 4])));
        assert_eq!(difference(&ours.unwrap(), &expected.unwrap()), None);
    }
    Layer { groups: 16, filters: 32, stride: 2, ..PLAIN }.check("add", SIZES);
}

#[test]
fn winograd_with_dilations_and_larger_kernels() {
    let wide = Layer { channels: 32, filters: 32, ..PLAIN };
    for layer in [
        Layer { dilation: 3, ..wide },
        Layer { kernel: 5, ..wide },
        Layer { kernel: 7, dilation: 2, ..wide },
    ] {
        layer.check("winograd", SIZES);
    }
}

#[test]
fn winograd_along_one_axis_and_along_three() {
    for (kernel, dilations, image) in [
        ("3", "1", "t"),
        ("5", "3", "t"),
        ("7", "12", "t"),
        ("11", "1", "t"),
        ("1, 7", "2, 1", "3, t"),
        ("4, 1", "1, 1", "t, 2"),
        ("3, 3, 3", "1, 1, 1", "3, 2, t"),
    ] {
        let ones = vec!["1"; kernel.split(',').count()].join(", ");
        let graph = parse(&format!(
            "%x: f32[batch, 40, {image}] = input x\n %w: f32[48, 40, {kernel}] = random seed 1 scale 0.1
             %y: f32[batch, 48, {image}] = conv %x, %w strides [{ones}] dilations [{dilations}] before [{ones}] groups 1
             output y = %y"
        ));
        assert!(optimized(&graph).0.outline().to_string().contains("winograd"), "{kernel}");
        let mut calls =
            Vec::from([[2, 1], [1, 0], [1, 9], [2, 67]].map(|syms| inputs(&graph, &syms)));
        for value in [f32::NAN, 1e9] {
            let x = &calls[3][0];
            let spoilt = Tensor::from_fn(x.dtype(), x.shape(), |at| {
                if at == 30 { value.into() } else { x.get(at) }
            });
            calls.push(vec![spoilt.unwrap()]);
        }
        assert_eq!(
            difference(
                &checked::run(&graph, Cpu::V4, &calls[2]),
                &graph.interpret(&calls[2]).unwrap()
            ),
            None
        );
        check_calls(&graph, &backends(), calls);
    }
}

#[test]
fn a_depthwise_kernel_sums_its_rows_for_a_pooled_mean() {
    let graph = parse(
        "%x: f32[batch, 19, h, w] = input x\n %w: f32[19, 1, 3, 3] = random seed 1 scale 0.5
         %c: f32[batch, 19, h, w] = conv %x, %w strides [1, 1] dilations [1, 1] before [1, 1] groups 19
         %a = abs %c\n %m = mean %a axes [2, 3]\n %y = mul %a, %m\n output y = %y\n output m = %m",
    );
    let fused = anyshape_passes::fuse(optimized(&graph).0, Device::Cpu);
    assert!(
        fused.stages.iter().any(|it| matches!(it, Stage::Kernel(group) if group.pooled.is_some())),
        "{fused}"
    );
    check_calls(
        &graph,
        &targets(),
        [SIZES, &[[1, 3, 0], [1, 2, 300]]].concat().iter().map(|it| inputs(&graph, it)),
    );
}

#[test]
fn winograd_with_squares_of_four() {
    PLAIN.check("winograd", SIZES);
    Layer { channels: 17, filters: 1, ..PLAIN }.check("winograd", SIZES);
    Layer { channels: 33, filters: 35, ..PLAIN }.check("winograd", SIZES);
    Layer { channels: 32, filters: 32, ..PLAIN }.check("winograd", &[[1, 4, 4], [1, 1, 125]]);
}

#[test]
fn winograd_with_squares_of_two() {
    Layer { channels: 260, filters: 256, ..PLAIN }.check("winograd", &[[1, 1, 2], [1, 3, 3]]);
}

#[test]
fn winograd_means_what_its_definition_says() {
    let graph = Layer { channels: 32, filters: 33, ..PLAIN }.graph(true);
    let (lowered, inputs) = (
        anyshape_passes::lower_convolutions(&graph, Device::Cpu).unwrap(),
        inputs(&graph, &[2, 5, 3]),
    );
    assert_eq!(
        difference(&lowered.interpret(&inputs).unwrap(), &graph.interpret(&inputs).unwrap()),
        None
    );
}

#[test]
fn channels_stay_last_between_convolutions() {
    let conv = "strides [1] dilations [1] before [1] groups 1";
    let graph = parse(&format!(
        "%x: f32[batch, 16, t] = input x
         %w: f32[16, 16, 3] = random seed 1 scale 0.1
         %a: f32[batch, 16, t] = conv %x, %w {conv}
         %m = mean %a axes [1]
         %c = sub %a, %m
         %u: f32[batch, 16, 2*t] = compute %c as $0[i0, i1, i2/2]
         %y: f32[batch, 16, 2*t] = conv %u, %w {conv}
         output y = %y"
    ));
    assert_eq!(
        anyshape_passes::fuse(optimized(&graph).0, Device::Cpu)
            .to_string()
            .matches("kernel transpose")
            .count(),
        2
    );
    anyshape_tests::check_calls(&graph, &targets(), [inputs(&graph, &[2, 19])]);
}

#[test]
fn a_group_norm_between_convolutions_needs_no_transpose() {
    let conv = "strides [1, 1] dilations [1, 1] before [0, 0] groups 1";
    for groups in [1, 4, 16] {
        let graph = parse(&format!(
            "%x: f32[batch, 3, h, w] = input x
             %v: f32[16, 3, 1, 1] = random seed 1 scale 1
             %w: f32[16, 16, 1, 1] = random seed 2 scale 0.2
             %a: f32[batch, 16, h, w] = conv %x, %v {conv}
             %r: f32[batch, {groups}, 16*h*w/{groups}] = reshape %a
             %n = layer_norm %r epsilon 0.1
             %two: f32[] = fill 2
             %s = mul %n, %two
             %b: f32[batch, 16, h, w] = reshape %s
             %c: f32[batch, 16, h, w] = conv %b, %w {conv}
             %flat: f32[batch, 16, h*w] = reshape %c
             %y = transpose %flat axes [0, 2, 1]
             output y = %y"
        ));
        let fused = anyshape_passes::fuse(optimized(&graph).0, Device::Cpu).to_string();
        assert!(!fused.contains("transpose"), "{fused}");
        let sizes = [[2, 3, 5], [1, 0, 2], [1, 8, 16], [1, 3, 43], [2, 30, 20]];
        anyshape_tests::check_calls(&graph, &targets(), sizes.map(|syms| inputs(&graph, &syms)));
    }
}
