//! Long sums keep their accuracy, and every sum has one order.

use anyshape::{Backend, Cpu, DType, Options, Precision, Tensor, Weights};
use anyshape_tests::{backends, call, compile, cpu_backends, inputs, parse, seeded};

use crate::templates::ATTENTION;

fn floats(tensor: &Tensor) -> &[f32] {
    tensor.as_slice().unwrap()
}

fn filled(shape: &[usize], value: f32) -> Tensor {
    Tensor::new(shape, &vec![value; shape.iter().product()]).unwrap()
}

fn random(shape: &[usize]) -> Tensor {
    seeded(DType::F32, shape, &mut fastrand::Rng::with_seed(shape.iter().sum::<usize>() as u64))
}

/// The first elements of `x` along each axis.
fn corner(x: &Tensor, shape: &[usize]) -> Tensor {
    let element = |mut position: usize| {
        let (mut at, mut stride) = (0, 1);
        for (size, whole) in shape.iter().zip(x.shape()).rev() {
            (at, position, stride) =
                (at + position % size * stride, position / size, stride * whole);
        }
        x.get(at)
    };
    Tensor::from_fn(x.dtype(), shape, element).unwrap()
}

/// Both back ends at each level that runs here and has its own vectors.
fn levels() -> impl Iterator<Item = [Options; 2]> {
    let levels = [Cpu::V2, Cpu::V3].into_iter().filter(|cpu| cpu.runs_here());
    levels.chain(Cpu::host()).map(|cpu| {
        [Backend::Llvm, Backend::Cranelift].map(|it| Options::new().backend(it).target_cpu(cpu))
    })
}

/// Equal terms are the worst case, since their rounding errors all have one sign.
#[track_caller]
fn assert_near(text: &str, options: &[Options], inputs: &[Tensor], expected: f64, share: f64) {
    let graph = parse(text);
    for options in options {
        for y in call(&compile(&graph, options), inputs).unwrap() {
            let error = floats(&y).iter().map(|&it| (f64::from(it) / expected - 1.0).abs());
            let worst = error.max_by(f64::total_cmp).unwrap();
            assert!(worst < share, "{y} is not {expected} with {options:?}\n{text}");
        }
    }
}

const LONG: usize = 3_000_000;
const TENTH: f64 = 0.1f32 as f64;

#[test]
fn long_reductions_are_accurate() {
    let total = TENTH * LONG as f64;
    for (shape, sizes, sum) in [
        ("m, n", &[2, LONG][..], "reduce %x with add axes [1]"),
        ("2, n", &[2, LONG], "reduce %x with add axes [1]"),
        ("n, 2", &[LONG, 2], "reduce %x with add axes [0]"),
        ("n, m, k", &[LONG / 2, 2, 2], "reduce %x with add axes [0, 2]"),
    ] {
        let text = format!("%x: f32[{shape}] = input x\n %y = {sum}\n output y = %y");
        assert_near(&text, &backends(), &[filled(sizes, 0.1)], total, 1e-6);
    }
    let text = "%x: f32[n] = input x
        %y: f32[19] = compute %x as reduce(add, i1 < n - i0: $0[i0 + i1])\n output y = %y";
    assert_near(text, &backends(), &[filled(&[LONG], 0.1)], total, 1e-5);
}

#[test]
fn long_norms_and_softmax_are_accurate() {
    let alternating =
        |low: f32, high: f32| Tensor::new(&[LONG], &[low, high].repeat(LONG / 2)).unwrap();
    let text = |op| format!("%x: f32[n] = input x\n %z = {op}\n %y = abs %z\n output y = %y");
    let x = alternating(100.1, 100.9);
    assert_near(&text("layer_norm %x epsilon 1e-12"), &backends(), &[x], 1.0, 1e-4);
    let x = alternating(-0.3, 0.3);
    assert_near(&text("rms_norm %x epsilon 1e-12"), &backends(), &[x], 1.0, 1e-6);
    let text = "%x: f32[n] = input x\n %z = softmax %x
        %y: f32[min(n, 1)] = slice %z starts [0] steps [1]\n output y = %y";
    let first = 1.0 / (1.0 + (-1f64).exp()) / (LONG / 2) as f64;
    assert_near(text, &backends(), &[alternating(0.0, -1.0)], first, 1e-5);
}

#[test]
fn long_products_are_accurate() {
    let text =
        "%a: f32[m, k] = input a\n %b: f32[k, n] = input b\n %y = matmul %a, %b\n output y = %y";
    let operands = [filled(&[2, LONG], 0.1), filled(&[LONG, 1], 1.0)];
    assert_near(text, &cpu_backends(), &operands, TENTH * LONG as f64, 3e-5);

    // Constant weights are streamed, tiled or decoded, by the rows and the options.
    let depth = 30_000;
    let text = format!(
        "%a: f32[m, {depth}] = input a\n %b: f32[{depth}, 2] = random seed 1 scale 0 offset 0.9375
         %y = matmul %a, %b\n output y = %y"
    );
    let coded = cpu_backends().into_iter().map(|options| options.weights(Weights::Int4));
    let options: Vec<_> = coded.chain(cpu_backends()).collect();
    for rows in [1, 3, 20] {
        let total = TENTH * 0.9375 * depth as f64;
        assert_near(&text, &options, &[filled(&[rows, depth], 0.1)], total, 3e-5);
    }
}

#[test]
fn attention_over_many_keys_or_a_long_depth_is_accurate() {
    let keys = 300_000;
    for queries in [1, 3] {
        let [q, k] = [queries, keys].map(|rows| filled(&[1, rows, 1], 1.0));
        let inputs = [q, k, filled(&[1, keys, 2], 0.1), filled(&[queries, keys], 0.0)];
        assert_near(ATTENTION, &cpu_backends(), &inputs, TENTH, 1e-5);

        // The first score is about 1 and the second is 1, so the result is about a half.
        let k = Tensor::new(&[1, 2, keys], &[vec![1.0f32; keys], vec![0.0; keys]].concat());
        let (v, mask) = (Tensor::new(&[1, 2, 1], &[1f32, 0.0]), [0f32, 1.0].repeat(queries));
        let q = filled(&[1, queries, keys], 1.0 / keys as f32);
        let inputs = [q, k.unwrap(), v.unwrap(), Tensor::new(&[queries, 2], &mask).unwrap()];
        assert_near(ATTENTION, &cpu_backends(), &inputs, 0.5, 2e-5);
    }
}

const LENGTHS: [i64; 16] = [1, 2, 3, 4, 5, 8, 15, 16, 17, 40, 255, 256, 257, 1025, 1537, 5000];

#[test]
fn the_back_ends_give_the_same_bits() {
    let sums = parse(
        "%x: f32[m, n] = input x\n %wide: f64[m, n] = cast %x\n %t = transpose %x axes [1, 0]
         %a = reduce %x with add axes [1]\n %b = mean %x axes [0]\n %c = reduce %x with add axes [0, 1]
         %d = softmax %x\n %e = layer_norm %x epsilon 0.01\n %f = rms_norm %wide epsilon 0.01
         %g = matmul %x, %t\n %h = reduce %x with mul axes [1]
         output a = %a\n output b = %b\n output c = %c\n output d = %d\n output e = %e
         output f = %f\n output g = %g\n output h = %h",
    );
    let attention = parse(ATTENTION);
    let of_sums = LENGTHS.iter().flat_map(|&n| [vec![3, n], vec![n.min(300), 7]]);
    let of_attention = LENGTHS.iter().flat_map(|&n| [vec![2, 1, 24, n, 9], vec![1, 5, n, 19, 8]]);
    for (graph, sizes) in [(sums, Vec::from_iter(of_sums)), (attention, of_attention.collect())] {
        for options in levels() {
            let models = options.each_ref().map(|options| compile(&graph, options));
            for syms in &sizes {
                let [ours, theirs] =
                    models.each_ref().map(|it| call(it, &inputs(&graph, syms)).unwrap());
                assert_eq!(ours, theirs, "at {syms:?} with {:?}", options[0]);
            }
        }
    }
}

/// Along a row or down a column, cut into stages or not, with a fixed length or a symbolic one.
#[test]
fn the_order_of_a_reduction_depends_only_on_its_length() {
    for length in LENGTHS {
        let graph = parse(&format!(
            "%rows: f32[m, n] = input rows\n %fixed: f32[1, {length}] = input fixed
             %one: f32[1, k] = input one\n %columns: f32[k, 20] = input columns
             %known: f32[{length}, 20] = input known
             %a = reduce %rows with add axes [1]\n %b = reduce %fixed with add axes [1]
             %c = reduce %one with add axes [1]\n %d = reduce %columns with add axes [0]
             %e: f32[20] = compute %columns as reduce(add, i1 < k: $0[i1, i0])
             %f = reduce %known with add axes [0]
             output a = %a\n output b = %b\n output c = %c\n output d = %d\n output e = %e
             output f = %f"
        ));
        let row = random(&[1, length as usize]);
        let columns = Tensor::from_fn(DType::F32, &[length as usize, 20], |at| row.get(at / 20));
        let inputs = [vec![row.clone(); 3], vec![columns.unwrap(); 2]].concat();
        for options in cpu_backends() {
            let outputs = call(&compile(&graph, &options), &inputs).unwrap();
            let firsts: Vec<f32> = outputs.iter().map(|y| floats(y)[0]).collect();
            assert_eq!(firsts, [firsts[0]; 6], "{length} terms with {options:?}");
        }
    }
}

#[test]
fn a_row_of_a_long_product_has_the_same_bits_alone_and_among_others() {
    let graph = parse(
        "%x: f32[m, 5000] = input x\n %w: f32[5000, 40] = random seed 1 scale 1
         %y = matmul %x, %w\n output y = %y",
    );
    let x = random(&[30, 5000]);
    for options in cpu_backends().into_iter().flat_map(|it| [it.clone().weights(Weights::Int8), it])
    {
        let model = compile(&graph, &options);
        let all = call(&model, std::slice::from_ref(&x)).unwrap().remove(0);
        for rows in [1, 2, 8, 14] {
            let few = call(&model, &[corner(&x, &[rows, 5000])]).unwrap().remove(0);
            assert_eq!(few, corner(&all, &[rows, 40]), "{rows} rows with {options:?}");
        }
    }
}

/// Alone, one or two queries take another template. In a batch, their keys are padded and masked.
#[test]
fn a_short_sentence_has_the_same_bits_alone_and_in_a_batch() {
    let shared = ATTENTION
        .replace("%q: f32[heads, m, d]", "%q: f32[6, m, 32]")
        .replace(
            "%k: f32[heads, n, d] = input k",
            "%k1: f32[1, n, 32] = input k\n %k: f32[6, n, 32] = broadcast %k1",
        )
        .replace(
            "%v: f32[heads, n, e] = input v",
            "%v1: f32[1, n, 64] = input v\n %v: f32[6, n, 64] = broadcast %v1",
        );
    for (text, heads, depth, width) in [(ATTENTION, [2, 2], 23, 9), (&shared, [6, 1], 32, 64)] {
        let halves = cpu_backends().into_iter().map(|options| options.precision(Precision::Bf16));
        for options in levels().flatten().chain(halves) {
            let model = compile(&parse(text), &options);
            for (queries, keys, padded) in [(2, 2, 9), (1, 37, 100), (2, 500, 600), (1, 1100, 1100)]
            {
                let bias = |at: usize| if at % padded < keys { 0.0 } else { f32::MIN }.into();
                let batch = [
                    random(&[heads[0], 20, depth]),
                    random(&[heads[1], padded, depth]),
                    random(&[heads[1], padded, width]),
                    Tensor::from_fn(DType::F32, &[20, padded], bias).unwrap(),
                ];
                let alone = [
                    corner(&batch[0], &[heads[0], queries, depth]),
                    corner(&batch[1], &[heads[1], keys, depth]),
                    corner(&batch[2], &[heads[1], keys, width]),
                    filled(&[queries, keys], 0.0),
                ];
                let [alone, batch] = [alone, batch].map(|it| call(&model, &it).unwrap().remove(0));
                assert_eq!(alone, corner(&batch, alone.shape()), "{keys} keys with {options:?}");
            }
        }
    }
}
