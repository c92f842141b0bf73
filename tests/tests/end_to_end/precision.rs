//! Models whose precision is lowered on request.

use anyshape::DType::{BF16, F16, F32, I64};
use anyshape::{Cpu, Options, Precision, Tensor, Weights};
use anyshape_graph::Graph;
use anyshape_passes::precision::{self as pass, Lowered, Range};
use anyshape_tests::{
    call, check_calls, checked, compile, difference, inputs, parse, simulator, targets,
};

use crate::quantized::check;

const DENSE: &str = "%x: f32[n, 64] = input x
    %w: f32[64, 70] = random seed 1 scale 1
    %y = matmul %x, %w
    output y = %y";

const CONV: &str = "%x: f32[n, 32, h, w] = input x
    %f: f32[40, 32, 3, 3] = random seed 1 scale 0.1
    %y: f32[n, 40, h, w] = conv %x, %f strides [1, 1] dilations [1, 1] before [1, 1] groups 1
    output y = %y";

const TABLE: &str = "%ids: i64[n] = input ids
    %table: f32[1000, 131] = random seed 1 scale 1
    %y = gather %table, %ids axis 0
    output y = %y";

pub const BLOCK: &str = include_str!("../../../examples/block.any");

fn lowered(text: &str, choice: Lowered<'_>) -> Graph {
    pass::lower(&pass::prepare(&parse(text)).unwrap(), &mut std::iter::repeat(choice)).unwrap()
}

/// The length of the difference over that of `expected`.
pub fn error(ours: &Tensor, expected: &Tensor) -> f64 {
    let pairs = ours.scalars().zip(expected.scalars()).map(|(a, b)| (a.to_f64(), b.to_f64()));
    let sums = pairs.fold([0.0; 2], |[apart, all], (a, b)| [apart + (a - b).powi(2), all + b * b]);
    (sums[0] / sums[1]).sqrt()
}

#[test]
fn every_target_rounds_a_layer_as_the_interpreter_does() {
    for (text, channels, sizes) in
        [(DENSE, 64, &[&[0][..], &[1], &[15]][..]), (CONV, 32, &[&[0, 2, 2], &[2, 5, 3]])]
    {
        let range = Range {
            min: -1.5,
            max: 2.5,
            factors: (0..channels).map(|n| 1.0 - n as f32 / 100.0).collect(),
        };
        for (choice, operator) in [
            (Lowered::Int8(None), "packed_matmul"),
            (Lowered::Int8(Some(&range)), "packed_matmul"),
            (Lowered::BlockQuantized { bits: 8, int8_activations: false }, "block_matmul"),
            (Lowered::BlockQuantized { bits: 4, int8_activations: true }, "block_matmul"),
        ] {
            let graph = lowered(text, choice);
            check(&graph, operator, sizes.iter().map(|syms| inputs(&graph, syms)).collect());
        }
    }
    // With a stride, the convolution is a matmul and not Winograd's.
    let strided = CONV
        .replace("strides [1, 1]", "strides [2, 2]")
        .replace("40, h, w", "40, (h + 1)/2, (w + 1)/2");
    for (text, syms) in [(DENSE, &[15][..]), (&strided, &[2, 5, 3])] {
        for half in [BF16, F16] {
            let graph = lowered(text, Lowered::Float16(half));
            check(&graph, "packed_matmul", vec![inputs(&graph, syms)]);
        }
    }
}

#[test]
fn products_of_two_inputs_take_pairs_of_bf16() {
    let attention = "%q: f32[2, m, 16] = input q\n%k: f32[2, n, 16] = input k\n%v: f32[2, n, 40] = input v
        %t = transpose %k axes [0, 2, 1]\n%p = matmul %q, %t\n%w = softmax %p\n%mixed = matmul %w, %v
        %y: bf16[2, m, 40] = cast %mixed\noutput y = %y";
    let product =
        "%a: f32[m, k] = input a\n%b: f32[k, 37] = input b\n%y = matmul %a, %b\noutput y = %y";
    for text in [attention, product] {
        let graph = lowered(text, Lowered::Float16(BF16));
        let calls = [[3, 0], [1, 9], [13, 1], [5, 34], [3, 1541]].map(|syms| inputs(&graph, &syms));
        for given in &calls {
            let (ours, expected) =
                (checked::run(&graph, Cpu::V4Bf16, given), graph.interpret(given).unwrap());
            assert_eq!(difference(&ours, &expected), None, "{text}");
        }
        check_calls(&graph, &[targets(), vec![simulator()]].concat(), calls);
    }
}

#[test]
fn each_choice_costs_the_digits_that_it_should() {
    let int8 = || Options::new().precision(Precision::Int8);
    for (text, syms) in [(DENSE, &[9][..]), (CONV, &[2, 6, 5]), (BLOCK, &[2, 9])] {
        let graph = parse(text);
        let (given, exact) = (inputs(&graph, syms), compile(&graph, &Options::new()));
        let expected = call(&exact, &given).unwrap().remove(0);
        // Rounding evenly to a step of `s` leaves an error of `s / sqrt(12)` in each factor.
        for (options, bounds) in [
            (Options::new().precision(Precision::F16), 1e-4..1e-3),
            (Options::new().precision(Precision::Bf16), 1e-3..8e-3),
            (Options::new().weights(Weights::Int8), 2e-3..1.5e-2),
            (int8(), 3e-3..2.5e-2),
            (Options::new().weights(Weights::Int4), 3e-2..2e-1),
            (int8().weights(Weights::Int4), 3e-2..2e-1),
            (int8().keep_f32("*"), 0.0..1e-6),
        ] {
            let error = error(&call(&compile(&graph, &options), &given).unwrap()[0], &expected);
            assert!(bounds.contains(&error), "{error} with {options:?}\n{text}");
        }
    }
}

#[test]
fn weights_and_tables_shrink() {
    let wide = DENSE.replace("70]", "2048]").replace("64", "128");
    for (text, count) in [(TABLE, 131_000.0), (&wide, 128.0 * 2048.0)] {
        let graph = parse(text);
        let ids = Tensor::from_fn(I64, &[3], |n| [0, 999, -7][n].into()).unwrap();
        let given = if text == TABLE { vec![ids] } else { inputs(&graph, &[3]) };
        for (weights, bits, most) in [(Weights::Int8, 8.5, 6e-3), (Weights::Int4, 5.1, 8e-2)] {
            let model = compile(&graph, &Options::new().weights(weights));
            let bytes = model.artifact().unwrap().image.weights.memory.bytes().len();
            assert!(bytes as f64 * 8.0 / count < bits, "{bytes} bytes for {count} weights");
            let error =
                error(&call(&model, &given).unwrap()[0], &graph.interpret(&given).unwrap()[0]);
            assert!(error < most, "{error} with {weights:?}");
        }
    }
}

#[test]
fn a_row_is_quantised_by_itself_and_nan_stays() {
    let model = compile(&parse(DENSE), &Options::new().precision(Precision::Int8));
    let run = |sizes: &[f32]| {
        let x =
            Tensor::from_fn(F32, &[sizes.len(), 64], |n| (sizes[n / 64] * (n % 64) as f32).into());
        call(&model, &[x.unwrap()]).unwrap()[0].as_slice::<f32>().unwrap().to_vec()
    };
    let all = run(&[0.5, 1e30, 0.0, f32::NAN]);
    assert_eq!(all[..70], run(&[0.5]));
    assert!(all[70..140].iter().all(|y| y.is_finite()) && all[140..210] == [0.0; 70]);
    assert!(all[210..].iter().all(|y| y.is_nan()));
}

#[test]
fn layers_in_bodies_are_lowered_and_short_sums_are_not() {
    let short = parse(&DENSE.replace("64", "3"));
    let given = inputs(&short, &[5]);
    let run = |options: Options| call(&compile(&short, &options), &given).unwrap();
    assert_eq!(run(Options::new().precision(Precision::Bf16)), run(Options::new()));

    let g = anyshape::Graph::new();
    let x = g.input("x", F32, anyshape::shape!["n", 16]);
    let w = Tensor::from_fn(F32, &[16, 16], |n| (n as f32).sin().into()).unwrap();
    let y = g.cond(x.shape()[0].gt(1), || x.matmul(g.constant(w.clone())), || x.clone());
    let x = Tensor::from_fn(F32, &[2, 16], |n| (n as f32).cos().into()).unwrap();
    let run = |options: Options| {
        call(&g.compile_with([("y", y.clone())], &options).unwrap(), std::slice::from_ref(&x))
            .unwrap()
            .remove(0)
    };
    assert!(
        (1e-4..0.1).contains(&error(
            &run(Options::new().precision(Precision::Int8)),
            &run(Options::new())
        ))
    );
}

#[test]
fn a_pattern_that_fits_no_layer_is_refused() {
    let options = Options::new().precision(Precision::Bf16).keep_f32("qq*");
    let error = options.load_bytes(BLOCK.as_bytes()).unwrap_err().to_string();
    assert!(
        error.contains("`qq*` is not the name of a layer") && error.contains("such as `"),
        "{error}"
    );
}

/// A layer in int16 on every target, and the same as plain algebra in the interpreter.
fn check_int16(
    text: &str,
    tolerance: f64,
    calls: impl Fn(&anyshape_graph::Graph) -> Vec<Vec<anyshape::Tensor>>,
) {
    use anyshape_passes::precision::{Lowered, lower, prepare};
    use anyshape_tests::{call, compile, gpus, parse, targets};
    let graph = parse(text);
    let lowered = lower(&prepare(&graph).unwrap(), &mut std::iter::repeat(Lowered::Int16)).unwrap();
    assert!(lowered.outline().to_string().contains("int16"));
    let options = [targets(), gpus()[..1].to_vec()]
        .concat()
        .into_iter()
        .map(|it| it.precision(anyshape::Precision::Int16));
    let models = Vec::from_iter(options.map(|it| compile(&graph, &it)));
    for inputs in calls(&graph) {
        let [exact, rounded] =
            [&graph, &lowered].map(|it| it.interpret(&inputs).unwrap().remove(0));
        let results =
            Vec::from_iter(models.iter().map(|model| call(model, &inputs).unwrap().remove(0)));
        let width = *exact.shape().last().unwrap();
        for ours in results.iter().chain([&rounded]) {
            let rows = |x: &anyshape::Tensor| {
                Vec::from_iter(x.as_slice::<f32>().unwrap().chunks(width).map(<[f32]>::to_vec))
            };
            for (ours, exact) in rows(ours).iter().zip(rows(&exact)) {
                let length =
                    |row: &mut dyn Iterator<Item = f64>| row.map(|x| x * x).sum::<f64>().sqrt();
                let error = length(
                    &mut ours.iter().zip(&exact).map(|(&a, &b)| f64::from(a) - f64::from(b)),
                );
                match length(&mut exact.iter().map(|&x| x.into())) {
                    size if size.is_finite() => {
                        assert!(error <= tolerance * size, "{error} of {size}")
                    }
                    _ => assert!(ours.iter().all(|x| x.is_nan())),
                }
            }
        }
        // The last is the GPU's.
        assert!(results[1..results.len() - 1].iter().all(|it| {
            anyshape_tests::difference(std::slice::from_ref(it), &results[..1]).is_none()
        }));
    }
}

#[test]
fn int16_scales_each_row_and_never_overflows() {
    for depth in [33, 1601] {
        // The first column is all ones, so a row of equal values meets the Cauchy-Schwarz bound.
        let text = format!(
            "%x: f32[m, {depth}] = input x\n %r: f32[{depth}, 69] = random seed 1 scale 0.1
             %ones: f32[{depth}, 1] = fill 1\n %w = concat %ones, %r axis 1\n %y = matmul %x, %w\n output y = %y"
        );
        check_int16(&text, 5e-4, |graph| {
            let x = anyshape_tests::inputs(graph, &[17]).remove(0);
            let element = |at: usize| {
                let (own, is_first) = (x.get(at).to_f64(), at.is_multiple_of(depth));
                let rows = [
                    1.0,
                    0.0,
                    own * 1e30,
                    own * 1e-30,
                    if is_first { 9.0 } else { 0.0 },
                    if is_first { f64::NAN } else { own },
                    if is_first { f64::INFINITY } else { own },
                ];
                rows.get(at / depth).copied().unwrap_or(own).into()
            };
            vec![
                vec![anyshape::Tensor::from_fn(x.dtype(), x.shape(), element).unwrap()],
                anyshape_tests::inputs(graph, &[2]),
            ]
        });
    }
}

#[test]
fn int16_convolves_window_by_window() {
    check_int16(
        "%x: f32[1, 16, h, w] = input x\n %f: f32[40, 16, 3, 3] = random seed 1 scale 0.1
         %c: f32[1, 40, (h + 1)/2, (w + 1)/2] = conv %x, %f strides [2, 2] dilations [1, 1] before [1, 1] groups 1
         %y = transpose %c axes [0, 2, 3, 1]\n output y = %y",
        5e-4,
        |graph| vec![anyshape_tests::inputs(graph, &[9, 11])],
    );
}

#[test]
fn int16_attention_is_unaffected_by_masked_keys() {
    // An odd depth, and a width that is no whole panel. The first three keys are masked.
    let text = "%q: f32[2, m, 49] = input q\n %k: f32[2, n, 49] = input k\n %v: f32[2, n, 72] = input v
        %t = transpose %k axes [0, 2, 1]
        %y = attention %q, %t, %v score if(i2 >= 3, mul($0[i0, i1, i2], f32(0.1)), f32(-inf))\n output y = %y";
    // Three roundings follow each other, and the softmax magnifies the first two.
    check_int16(text, 1.5e-3, |graph| {
        let with_huge_masked_keys = |sizes: [i64; 2]| {
            let mut all = anyshape_tests::inputs(graph, &sizes);
            for x in &mut all[1..] {
                let is_masked = |at: usize| at / x.shape()[2] % x.shape()[1] < 3;
                let element =
                    |at| (x.get(at).to_f64() * if is_masked(at) { 1e20 } else { 1.0 }).into();
                *x = anyshape::Tensor::from_fn(x.dtype(), x.shape(), element).unwrap();
            }
            all
        };
        Vec::from([[13, 97], [5, 531], [3, 20], [1, 128]].map(with_huge_masked_keys))
    });
}
