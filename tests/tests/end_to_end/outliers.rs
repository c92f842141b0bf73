//! No fast path may assume that values are finite or small. Each result here is held to the
//! interpreter's by its own size, so a huge neighbour excuses nothing.

use anyshape::{DType, Options, Tensor};
use anyshape_graph::Graph;
use anyshape_passes::precision::{self, Lowered, Range};
use anyshape_tests::{backends, call, compile, gpus, inputs, optimized, parse, simulator, targets};

const SPECIALS: [f32; 3] = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY];

/// `x` with `value` at these positions.
fn with(x: &Tensor, positions: &[usize], value: f32) -> Tensor {
    let element = |at| if positions.contains(&at) { value.into() } else { x.get(at) };
    Tensor::from_fn(x.dtype(), x.shape(), element).unwrap()
}

#[track_caller]
fn check(graph: &Graph, targets: &[Options], calls: impl IntoIterator<Item = Vec<Tensor>>) {
    let models: Vec<_> = targets.iter().map(|options| compile(graph, options)).collect();
    for (number, inputs) in calls.into_iter().enumerate() {
        let expected = graph.interpret(&inputs).unwrap().remove(0);
        for (model, options) in models.iter().zip(targets) {
            let ours = call(model, &inputs).unwrap().remove(0);
            for (at, (a, b)) in ours.scalars().zip(expected.scalars()).enumerate() {
                let (a, b) = (a.to_f64(), b.to_f64());
                let is_close = b.is_finite() && (a - b).abs() <= 1e-4 * b.abs().max(1.0);
                assert!(
                    is_close || a == b || a.is_nan() && b.is_nan(),
                    "in call {number}, element {at} is {a}, not {b}, with {options:?}\n{}",
                    graph.outline()
                );
            }
        }
    }
}

const KEYS: usize = 70;

/// Five queries. `score` makes `%s` of the product `%p` and the masks `%a` and `%b`.
fn attention(score: &str, weights: &str) -> Graph {
    let graph = parse(&format!(
        "%q: f32[m, 4] = input q\n %k: f32[4, n] = input k\n %v: f32[n, 3] = input v
         %a: f32[m, n] = input a\n %b: f32[m, n] = input b
         %zero: f32[] = fill 0\n %two: f32[] = fill 2\n %p = matmul %q, %k
         {}\n %soft = softmax %s\n %nan = ne %soft, %soft\n %safe = select %nan, %zero, %soft
         %y = matmul {weights}, %v\n output y = %y",
        score.replace(';', "\n")
    ));
    assert!(optimized(&graph).0.outline().to_string().contains("attention"));
    graph
}

/// `value` for the keys in `span`, and `otherwise` for the rest.
fn mask(span: std::ops::Range<usize>, value: f32, otherwise: f32) -> Tensor {
    let element = |at| if span.contains(&(at % KEYS)) { value } else { otherwise }.into();
    Tensor::from_fn(DType::F32, &[5, KEYS], element).unwrap()
}

#[test]
fn a_second_mask_may_leave_only_the_keys_that_the_first_hides() {
    for (score, second, otherwise) in [
        ("%t = add %p, %b; %u = mul %t, %two; %s = add %u, %a", -1e35, 0.0),
        ("%t = add %p, %b; %u = div %t, %two; %s = add %u, %a", -1e35, 0.0),
        ("%t = sub %p, %b; %s = add %t, %a", 1e35, 0.0),
        ("%t = sub %b, %p; %u = neg %t; %s = add %u, %a", 1e35, 0.0),
        ("%t = min %p, %b; %s = add %t, %a", -1e35, 1e35),
    ] {
        let graph = attention(score, "%soft");
        let mut inputs = inputs(&graph, &[5, KEYS as i64]);
        (inputs[3], inputs[4]) = (mask(20..KEYS, -1e31, 0.0), mask(0..20, second, otherwise));
        check(&graph, &backends(), [inputs]);
    }
}

#[test]
fn masked_keys_count_if_they_or_their_values_are_huge_or_not_finite() {
    for weights in ["%soft", "%safe"] {
        let graph = attention("%t = mul %p, %b; %s = add %t, %a", weights);
        let mut plain = inputs(&graph, &[5, KEYS as i64]);
        (plain[3], plain[4]) = (mask(9..KEYS, -1e30, 0.0), mask(0..0, 0.0, 1.0));
        // The last element of each operand belongs to the last key.
        let changes = [1, 2, 4].into_iter().flat_map(|operand| {
            SPECIALS.into_iter().chain([1e36, -1e36]).map(move |value| (operand, value))
        });
        let calls = changes.map(|(operand, value)| {
            let mut inputs = plain.clone();
            inputs[operand] = with(&plain[operand], &[plain[operand].len() - 1], value);
            inputs
        });
        check(&graph, &backends(), calls);
    }
}

#[test]
fn zero_weights_times_a_value_that_is_not_finite_are_nan() {
    let graph = attention("%s = add %p, %a", "%safe");
    let calls = [1, 5].into_iter().flat_map(|queries| SPECIALS.map(|score| (queries, score)));
    let calls = calls.map(|(queries, score)| {
        let mut inputs = inputs(&graph, &[queries, KEYS as i64]);
        inputs[2] = with(&inputs[2], &[4], f32::INFINITY);
        inputs[3] = with(&inputs[3], &Vec::from_iter(0..KEYS), score);
        inputs
    });
    check(&graph, &[backends(), vec![simulator()]].concat(), calls);
}

#[test]
fn a_mean_of_huge_values_does_not_overflow() {
    let graph = attention("%s = add %p, %a", "%soft");
    let calls = [[1, 70], [5, 70], [2, 1200], [5, 1200]].map(|syms| {
        let mut inputs = inputs(&graph, &syms);
        inputs[2] = with(&inputs[2], &Vec::from_iter((0..inputs[2].len()).step_by(3)), -3e38);
        inputs
    });
    check(&graph, &[backends(), gpus()].concat(), calls);
}

fn convolution(channels: usize, filters: usize, pad: usize, groups: usize) -> Graph {
    let [height, width] = ["h", "w"].map(|size| format!("{size} + {} - 2", 2 * pad));
    parse(&format!(
        "%x: f32[1, {channels}, h, w] = input x
         %w: f32[{filters}, {}, 3, 3] = random seed 1 scale 0.05
         %y: f32[1, {filters}, {height}, {width}] = conv %x, %w strides [1, 1] dilations [1, 1] \
         before [{pad}, {pad}] groups {groups}\n output y = %y",
        channels / groups
    ))
}

#[test]
fn winograd_keeps_an_outlier_from_the_outputs_that_do_not_read_it() {
    for (channels, filters, pad, targets) in [
        (33, 70, 1, targets()),
        (32, 32, 0, backends()),
        (32, 32, 3, backends()),
        (260, 256, 1, backends()),
    ] {
        let graph = convolution(channels, filters, pad, 1);
        assert!(optimized(&graph).0.outline().to_string().contains("winograd"));
        let x = inputs(&graph, &[6, 7]).remove(0);
        let values = SPECIALS.into_iter().chain([-3e38, 1e20, 1e8, -99_999.0]).cycle();
        let pixels = (0..42).step_by(if channels > 100 { 5 } else { 1 });
        let calls =
            pixels.zip(values).map(|(pixel, value)| vec![with(&x, &[42 * 5 + pixel], value)]);
        check(&graph, &targets, calls);
    }
}

#[test]
fn winograd_does_not_overflow_where_the_convolution_does_not() {
    let graph = convolution(32, 32, 1, 1);
    let x = inputs(&graph, &[5, 5]).remove(0);
    check(&graph, &backends(), [vec![with(&x, &Vec::from_iter(0..25), -3e38)]]);
}

#[test]
fn padding_times_an_infinite_weight_is_nan_on_every_side() {
    let graph = parse(
        "%x: f32[1, 4, h, w] = input x\n %w: f32[4, 1, 3, 3] = input w
         %y: f32[1, 4, h, w] = conv %x, %w strides [1, 1] dilations [1, 1] before [1, 1] groups 4
         output y = %y",
    );
    let calls = (0..9).map(|tap| {
        let inputs = inputs(&graph, &[3, 4]);
        vec![inputs[0].clone(), with(&inputs[1], &[tap], f32::INFINITY)]
    });
    check(&graph, &backends(), calls);
}

#[test]
fn calibrated_int8_gives_nan_where_it_reads_what_is_not_finite() {
    let dense = "%x: f32[n, 32] = input x\n %w: f32[32, 20] = random seed 1 scale 1
        %y = matmul %x, %w\n output y = %y";
    for (graph, syms) in [(parse(dense), &[5][..]), (convolution(32, 20, 1, 1), &[5, 6])] {
        let plain = inputs(&graph, syms).remove(0);
        for min in [-1.0, 0.0] {
            let range = Range { min, max: 1.0, factors: vec![1.0; 32] };
            let mut choices = std::iter::repeat(Lowered::Int8(Some(&range)));
            let lowered = precision::lower(&precision::prepare(&graph).unwrap(), &mut choices);
            let lowered = lowered.unwrap();
            for options in backends().into_iter().chain([simulator()]) {
                let model = compile(&lowered, &options);
                let before = call(&model, std::slice::from_ref(&plain)).unwrap().remove(0);
                for special in SPECIALS {
                    let x = [with(&plain, &[67], special)];
                    let (ours, exact) = (call(&model, &x).unwrap(), graph.interpret(&x).unwrap());
                    for (at, (a, b)) in ours[0].scalars().zip(exact[0].scalars()).enumerate() {
                        match b.to_f64().is_finite() {
                            true => assert_eq!(a, before.get(at), "element {at}"),
                            false => assert!(a.to_f64().is_nan(), "element {at} is {a}"),
                        }
                    }
                }
            }
        }
    }
}
