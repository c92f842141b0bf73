//! Each template at 0, 1, and either side of every edge of its tiles, against the code for a CPU.

use anyshape::{DType, Model, Options, Tensor, Weights};
use anyshape_core::Cond;
use anyshape_core::dim::Env;
use anyshape_loops::{GpuStmt, Stmt};
use anyshape_program::{Launch, Step, Variant};
use anyshape_simulator::SimulatedKernels;
use anyshape_tests::{
    call, check_calls, compile, difference, gpus, inputs, parse, random, simulator,
};

use super::{altered, always_skipping, ptx_of};
use crate::templates::ATTENTION;

/// A variant that none of the `sizes` is large enough for is made to run at the last. Gives the PTX.
fn check_with<const N: usize>(
    text: &str,
    change: impl Fn(Options) -> Options,
    sizes: &[[i64; N]],
) -> String {
    let cpu = compile(&parse(text), &change(Options::new()));
    gpus()
        .into_iter()
        .map(|gpu| check_on(text, &compile(&parse(text), &change(gpu)), &cpu, sizes))
        .collect()
}

fn check_on<const N: usize>(text: &str, ours: &Model, cpu: &Model, sizes: &[[i64; N]]) -> String {
    let (graph, image) = (parse(text), &ours.artifact().unwrap().image);
    let compare = |syms: &[i64; N], run: &dyn Fn(&[Tensor]) -> anyshape::Result<Vec<Tensor>>| {
        // With few digits, products are exact on the tensor cores too.
        let rounded = |x: Tensor| match x.dtype() {
            DType::F32 => {
                Tensor::from_fn(x.dtype(), x.shape(), |n| x.get(n).cast(DType::F16)).unwrap()
            }
            _ => x,
        };
        let given: Vec<_> = inputs(&graph, syms).into_iter().map(rounded).collect();
        let problem = run(&given).map_or_else(
            |e| Some(e.to_string()),
            |it| difference(&it, &call(cpu, &given).unwrap()),
        );
        assert_eq!(problem, None, "at {syms:?} on {}\n{text}", image.target());
    };
    sizes.iter().for_each(|syms| compare(syms, &|given| call(ours, given)));
    for (position, step) in image.targets[0].procedure.steps.iter().enumerate() {
        let Step::Launch(launch) = step else { continue };
        let chosen = |syms: &[i64; N]| {
            launch.variants.iter().position(|it| it.when.eval(Env::new(syms)) == Some(true))
        };
        for (number, variant) in launch.variants.iter().enumerate() {
            if !sizes.iter().any(|syms| !syms.contains(&0) && chosen(syms) == Some(number)) {
                let variants = vec![Variant { when: Cond::TRUE, ..variant.clone() }];
                let forced = altered(image, |image| {
                    image.targets[0].procedure.steps[position] =
                        Step::Launch(Launch { variants, ..launch.clone() });
                });
                println!("forcing {}", variant.schedule);
                compare(&sizes[sizes.len() - 1], &|given| Ok(forced.run(given)?));
            }
        }
    }
    ptx_of(ours)
}

fn check<const N: usize>(text: &str, sizes: &[[i64; N]]) -> String {
    check_with(text, |options| options, sizes)
}

/// 0, 1, and each edge with its neighbours.
fn around(edges: &[i64]) -> Vec<i64> {
    [0, 1].into_iter().chain(edges.iter().flat_map(|edge| edge - 1..=edge + 1)).collect()
}

/// `base`, with one of its sizes at a time replaced by each of those listed for it.
fn varying<const N: usize>(base: [i64; N], lists: [Vec<i64>; N]) -> Vec<[i64; N]> {
    let one = |(axis, size)| std::array::from_fn(|n| if n == axis { size } else { base[n] });
    let changes = lists
        .into_iter()
        .enumerate()
        .flat_map(|(axis, list)| list.into_iter().map(move |size| (axis, size)));
    changes.map(one).collect()
}

const MATMUL: &str = "
    %a: f32[batch, m, k] = input a
    %b: f32[batch, k, n] = input b
    %p = matmul %a, %b
    %y = abs %p
    output y = %y";

fn matmul_sizes() -> Vec<[i64; 4]> {
    // Multiples of 8 get wide copies, and their neighbours the kernel for any size.
    let [depths, cols] =
        [&[32, 64, 256][..], &[64, 128]].map(|edges| [around(edges), vec![8, 56, 72]].concat());
    let mut sizes = varying([1, 20, 16, 16], [vec![0, 3], around(&[16, 64]), depths, cols]);
    // Few rows; an inner axis that is split; enough tiles for the largest.
    sizes.extend([[2, 3, 328, 72], [1, 1, 1096, 8], [1, 65, 1001, 9], [32, 129, 8, 136]]);
    sizes.extend([[128, 127, 8, 120], [128, 128, 8, 128], [128, 65, 72, 56]]);
    sizes
}

#[test]
fn matmul_of_bytes_and_of_codes() {
    let bytes = |depth: i64, cols: i64| {
        format!(
            "%x: f32[m, {depth}] = input x\n%k: f32[] = fill 127\n%wide = mul %x, %k
             %size = abs %wide\n%a: u8[m, {depth}] = cast %size
             %w: f32[{depth}, {cols}] = random seed 1 scale 128\n%b: i8[{depth}, {cols}] = cast %w
             %y = matmul %a, %b\noutput y = %y"
        )
    };
    let rows = around(&[16, 64]).into_iter().map(|m| [m]).collect::<Vec<_>>();
    for (depth, cols) in [(128, 64), (129, 63), (1040, 8), (36, 65)] {
        let sizes = [&rows[..], &[[128 * 256]][..usize::from(cols == 65)]].concat();
        let ptx = check(&bytes(depth, cols), &sizes);
        assert!(ptx.contains("s32.u8.s8"));
        assert_eq!(ptx.contains("cp.async.cg"), depth % 16 == 0);
    }
    let graph = parse(
        "%x: f32[m, 64] = input x\n%w: f32[64, 33] = random seed 1 scale 1\n%y = matmul %x, %w\noutput y = %y",
    );
    for (options, instruction) in [
        (gpus().remove(0).weights(Weights::Int4), "fma.rn.f32"),
        (gpus().remove(0).precision(anyshape::Precision::Bf16), "f32.bf16.bf16.f32"),
    ] {
        let model = compile(&graph, &options);
        let image = &model.artifact().unwrap().image;
        assert!(image.weights.memory.bytes().len() <= 64 * 33 * 2);
        assert!(ptx_of(&model).contains(instruction));
    }
}

#[test]
fn matmul_of_few_rows_reads_the_weights_once() {
    let text = |dtype: &str, depth: i64, cols: i64| {
        format!(
            "%x: {dtype}[m, {depth}] = input x\n%w: {dtype}[{depth}, {cols}] = random seed 1 scale 0.1
             %p = matmul %x, %w\n%y = abs %p\noutput y = %y"
        )
    };
    let sizes = [[0], [1], [2], [8], [9], [17], [70]];
    for (depth, cols) in [(8, 1), (72, 33), (1000, 7), (4104, 5), (16_448, 3), (27, 130)] {
        check(&text("f32", depth, cols), &sizes);
        check(&text("f16", depth, cols), &sizes);
    }
    for (dtype, depth, cols) in [("f32", 64, 33), ("f16", 160, 70), ("f32", 8224, 8)] {
        for weights in [Weights::Int4, Weights::Int8] {
            check_with(&text(dtype, depth, cols), |options| options.weights(weights), &sizes);
        }
    }
}

#[test]
fn tf32_weights_are_rounded_once() {
    let text = "%x: f32[m, 200] = input x\n%w: f16[200, 136] = random seed 1 scale 0.1
                %wide: f32[200, 136] = cast %w\n%size = abs %wide\n%y = matmul %x, %size\noutput y = %y";
    check_with(text, |options| options.tf32(true), &[[1], [16], [17], [130]]);
    let text = "%x: f32[m, 8] = input x\n%first: f32[1, 8] = random seed 1 scale 0\n%odd: f32[8, 8] = fill 1.000732421875
                %w = add %odd, %first\n%y = matmul %x, %w\noutput y = %y";
    let factors = Tensor::new(&[20, 8], &[1.0 + 3.0 / 4096f32; 160]).unwrap();
    for gpu in gpus() {
        let product =
            call(&compile(&parse(text), &gpu.tf32(true)), std::slice::from_ref(&factors)).unwrap();
        assert_eq!(
            product[0].as_slice::<f32>().unwrap(),
            [8.0 * (1.0 + 1.0 / 1024f32).powi(2); 160]
        );
    }
}

#[test]
fn depthwise_convolution() {
    for (dtype, channels, side, stride) in [("f32", 12, 3, 1), ("f16", 16, 5, 2), ("f32", 5, 3, 2)]
    {
        let text = format!(
            "%x: {dtype}[1, h, w, {channels}] = input x
             %planes = transpose %x axes [0, 3, 1, 2]
             %w: {dtype}[{channels}, 1, {side}, {side}] = random seed 1 scale 0.2
             %y: {dtype}[1, {channels}, (h + {stride} - 1)/{stride}, (w + {stride} - 1)/{stride}] = conv %planes, %w strides [{stride}, {stride}] dilations [1, 1] before [{0}, {0}] groups {channels}
             %last = transpose %y axes [0, 2, 3, 1]
             output y = %last",
            side / 2
        );
        check(&text, &[[0, 3], [1, 1], [4, 8], [7, 13]]);
    }
}

#[test]
fn matmul_in_f32() {
    let ptx = check(MATMUL, &matmul_sizes());
    assert!(ptx.contains("cp.async.cg.shared.global") && !ptx.contains("mma.sync"));
}

#[test]
fn matmul_on_the_tensor_cores() {
    let sizes = [matmul_sizes(), vec![[128, 65, 136, 72], [1, 130, 392, 264]]].concat();
    for (half, types) in [("f16", "f32.f16.f16.f32"), ("bf16", "f32.bf16.bf16.f32")] {
        let ptx = check(&MATMUL.replace("f32", half), &sizes);
        assert!(ptx.contains(&format!("mma.sync.aligned.m16n8k16.row.col.{types}")));
    }
    let ptx = check_with(MATMUL, |options| options.tf32(true), &matmul_sizes());
    assert!(ptx.contains("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"));
}

#[test]
fn only_tf32_rounds_the_factors() {
    let factor = Tensor::new(&[1, 1, 1], &[1.0 + 3.0 / 4096f32]).unwrap();
    let given = [factor.clone(), Tensor::new(&[1, 1, 1], &[1f32]).unwrap()];
    let product =
        |tf32| call(&compile(&parse(MATMUL), &simulator().tf32(tf32)), &given).unwrap().remove(0);
    assert_eq!(product(false), factor);
    assert_eq!(product(true).as_slice::<f32>().unwrap(), [1.0 + 1.0 / 1024.0]);
}

#[test]
fn matmul_reads_transposes_in_place_and_computes_prologues() {
    let transposed = "
        %a: f32[1, k, 40] = input a
        %b: f32[1, 24, 2*k] = input b
        %even: f32[1, 24, k] = slice %b starts [0, 0, 0] steps [1, 1, 1]
        %right = transpose %even axes [0, 2, 1]
        %rows: f32[1, k, 40] = reshape %a
        %left = transpose %rows axes [0, 2, 1]
        %y = matmul %left, %right
        output y = %y";
    let prologue = transposed
        .replace("%right = transpose %even", "%size = abs %even\n%right = transpose %size");
    for text in [transposed, &prologue] {
        let sizes = [[0], [1], [8], [33], [72]];
        check(text, &sizes);
        check(&text.replace("f32", "f16"), &sizes);
        check_with(text, |options| options.tf32(true), &sizes);
    }
}

#[test]
fn convolution_copies_its_windows() {
    for (dtype, channels, stride, groups) in [
        ("f16", 3, 2, 1),
        ("f16", 21, 1, 1),
        ("f32", 1, 1, 1),
        ("f32", 16, 1, 1),
        ("f16", 8, 2, 1),
        ("f32", 3, 2, 1),
        ("f32", 8, 1, 2),
        ("f32", 8, 1, 8),
    ] {
        let text = format!(
            "%x: {dtype}[1, h, w, {channels}] = input x
             %planes = transpose %x axes [0, 3, 1, 2]
             %w: {dtype}[24, {}, 3, 3] = random seed 1 scale 0.2
             %y: {dtype}[1, 24, (h + {stride} - 1)/{stride}, (w + {stride} - 1)/{stride}] = conv %planes, %w strides [{stride}, {stride}] dilations [1, 1] before [1, 1] groups {groups}
             output y = %y",
            channels / groups
        );
        let graph = parse(&text);
        let calls =
            [[0, 3], [1, 1], [7, 9], [8, 8], [5, 13], [17, 16]].map(|syms| inputs(&graph, &syms));
        check_calls(&graph, &gpus(), calls);
        let model = compile(&graph, &gpus().remove(0));
        let image = &model.artifact().unwrap().image;
        ptx_of(&model);
        let steps = format!("{:?}", image.targets[0].procedure.steps);
        assert!(
            channels / groups < 3 || steps.contains("left copied") && !steps.contains("computed;")
        );
    }
}

#[test]
fn attention() {
    let edges = [vec![0, 2], around(&[32]), around(&[64]), around(&[64, 128]), around(&[64])];
    let few =
        varying([2, 1, 5, 7, 6], [vec![], vec![2], around(&[4, 256]), vec![0, 1], around(&[64])]);
    check(ATTENTION, &[varying([1, 3, 5, 7, 6], edges), few, vec![[256, 65, 1, 2, 1]]].concat());
}

#[test]
fn attention_with_known_heads_on_each_unit() {
    for (half, head, tf32) in [
        ("f32", 24, false),
        ("f32", 128, false),
        ("f16", 64, false),
        ("bf16", 80, false),
        ("f16", 32, false),
        ("f16", 128, false),
        ("f16", 136, false),
        ("f32", 32, true),
    ] {
        let result = if tf32 { "f16" } else { half };
        let text = format!(
            "%q.in: {half}[1, m, {head}] = input q
             %k.in: {half}[1, n, {head}] = input k
             %v.in: {half}[1, n, {head}] = input v
             %q: f32[1, m, {head}] = cast %q.in
             %k: f32[1, n, {head}] = cast %k.in
             %v: f32[1, n, {head}] = cast %v.in
             %kt = transpose %k axes [0, 2, 1]
             %wide = attention %q, %kt, %v nan_to_zero score if(i2 < i1, mul($0[i0, i1, i2], f32(0.2)), f32(-inf))
             %y: {result}[1, m, {head}] = cast %wide
             output y = %y"
        );
        let ptx = check_with(
            &text,
            |options| options.tf32(tf32),
            &[
                [1, 0],
                [1, 1],
                [2, 17],
                [3, 0],
                [1, 129],
                [2, 1030],
                [31, 33],
                [33, 32],
                [70, 65],
                [130, 200],
            ],
        );
        assert_eq!(ptx.contains("mma"), result != "f32");
    }
}

/// Queries, keys and values `[2, _, head]`, and a `mask` of the shape `[m, n]` that `score` may use as `$3`.
pub fn masked_attention(dtype: &str, head: i64, score: &str) -> String {
    format!(
        "%q.in: {dtype}[2, m, {head}] = input q\n %k.in: {dtype}[2, n, {head}] = input k
         %v.in: {dtype}[2, n, {head}] = input v\n %mask: f32[m, n] = input mask
         %q: f32[2, m, {head}] = cast %q.in\n %k: f32[2, n, {head}] = cast %k.in
         %v: f32[2, n, {head}] = cast %v.in\n %kt = transpose %k axes [0, 2, 1]
         %wide = attention %q, %kt, %v, %mask {score}
         %y: {dtype}[2, m, {head}] = cast %wide\n output y = %y"
    )
}

fn with_element(tensor: &Tensor, position: usize, value: f64) -> Tensor {
    let element = |n| if n == position { value.into() } else { tensor.get(n) };
    Tensor::from_fn(tensor.dtype(), tensor.shape(), element).unwrap()
}

#[test]
fn skipping_masked_keys_changes_no_result() {
    const M: usize = 70;
    const N: usize = 260;
    let lowest = f64::from(f32::MIN);
    // Causal after a cache, a window, padding at either end, a query with no key, and no key at all.
    let masks: [&dyn Fn(usize, usize) -> bool; 5] = [
        &|row, col| col <= row + 60,
        &|row, col| (row + 130..row + 140).contains(&col),
        &|_, col| (64..129).contains(&col),
        &|row, col| row != 5 && (70..100).contains(&col),
        &|_, _| false,
    ];
    for (dtype, head, score, masked) in [
        ("f32", 8, "score add($0[i0, i1, i2], $3[i1, i2])", lowest),
        ("f16", 16, "nan_to_zero score add($0[i0, i1, i2], $3[i1, i2])", f64::NEG_INFINITY),
        (
            "bf16",
            136,
            "score if(i2 <= i1 + 60, add($0[i0, i1, i2], $3[i1, i2]), f32(-1e38))",
            -1e38,
        ),
    ] {
        let graph = parse(&masked_attention(dtype, head, score));
        let with_mask = |keeps: &&dyn Fn(usize, usize) -> bool| {
            let element = |n| if keeps(n / N, n % N) { 0.0 } else { masked }.into();
            let mut given = inputs(&graph, &[M as i64, N as i64]);
            given[3] = Tensor::from_fn(DType::F32, &[M, N], element).unwrap();
            given
        };
        let mut calls =
            Vec::from_iter(masks.iter().take(if head > 16 { 1 } else { 5 }).map(with_mask));
        // The last key is masked, and still spoils the result if it or its value is not finite.
        for (operand, value) in
            [(1, f64::NAN), (2, f64::INFINITY)].into_iter().filter(|_| head <= 16)
        {
            let mut given = calls[0].clone();
            given[operand] = with_element(&given[operand], N * head as usize - 1, value);
            calls.push(given);
        }
        for gpu in gpus() {
            let model = compile(&graph, &gpu);
            let skipping = always_skipping(&model);
            for (number, given) in calls.iter().enumerate() {
                let problem =
                    difference(&skipping.run(given).unwrap(), &call(&model, given).unwrap());
                assert_eq!(problem, None, "call {number} of {dtype}");
            }
            ptx_of(&model);
        }
    }
}

const ROWS: &str = "
    %x: f32[rows, n] = input x
    %s = softmax %x
    %l = layer_norm %x epsilon 1e-5
    %r = rms_norm %x epsilon 1e-5
    %y = add %r, %x
    output s = %s\n output l = %l\n output y = %y";

#[test]
fn softmax_and_norms() {
    let sizes = varying([2, 5], [around(&[8]), around(&[32, 1024, 1280])]);
    for dtype in ["f32", "f16", "f64"] {
        assert!(check(&ROWS.replace("f32", dtype), &sizes).contains("shfl.sync"));
    }
    for length in ["4", "132", "1028", "8196"] {
        assert!(
            check(&ROWS.replace(", n]", &format!(", {length}]")), &[[1], [9]])
                .contains("st.global.v4")
        );
    }
}

const REDUCTIONS: &str = "
    %x: f32[rows, n] = input x
    %i: i64[rows, n] = input i
    %sum = reduce %x with add axes [1]
    %most = reduce %i with max axes [1]
    output sum = %sum\n output most = %most";

#[test]
fn reductions_by_threads_warps_and_blocks() {
    check(
        REDUCTIONS,
        &[varying([3, 40], [around(&[8]), around(&[32, 1024, 1280])]), vec![[1025, 33], [12, 40]]]
            .concat(),
    );
}

const TRANSPOSE: &str =
    "%x: f32[batch, m, n] = input x\n %y = transpose %x axes [0, 2, 1]\n output y = %y";

#[test]
fn maps_and_transposes() {
    let text = "%x: f32[m, n] = input x\n %b: f32[n] = input b\n %s = add %x, %b\n %y = tanh %s\n output y = %y";
    let sizes = varying([1, 4], [around(&[256]), around(&[4, 256, 1024])]);
    assert!(check(text, &sizes).contains("st.global.v4"));
    check(&text.replace("f32", "bf16"), &sizes);
    check(TRANSPOSE, &varying([2, 5, 7], [vec![0, 1], around(&[32]), around(&[32])]));
}

const SCAN: &str = "%x: f32[rows, n] = input x\n %y = scan %x with add\n output y = %y";

#[test]
fn scan() {
    let sizes = varying([2, 3], [vec![0, 1], around(&[32, 256, 4096, 8192])]);
    check(SCAN, &sizes);
    check(&SCAN.replace("f32", "i64").replace("add", "max"), &sizes);
}

#[test]
fn sort_is_stable() {
    let text = "%x: i64[rows, n] = input x\n %y = sort %x\n output y = %y";
    let sizes = varying([2, 3], [vec![0, 1], [around(&[16, 256]), vec![4097]].concat()]);
    check(text, &sizes);
    // A quarter of these are NaN.
    let floats =
        "%x: f32[rows, n] = input x\n %one: f32[] = fill 1\n %s = add %x, %one\n %r = sqrt %s";
    check(
        &format!("{floats}\n %y = sort %r descending\n output y = %y"),
        &sizes[..sizes.len() - 1],
    );
}

#[test]
fn scatter_applies_updates_in_order() {
    for combine in ["", "with add", "with mul"] {
        let text = format!(
            "%x: f32[places, each] = input x
             %i: i64[n, 1] = input i
             %u: f32[n, each] = input u
             %y = scatter %x, %i, %u {combine}
             output y = %y"
        );
        let sizes = varying([5, 2, 9], [vec![255, 256, 257], around(&[52]), around(&[16, 256])]);
        check(&text, &sizes);
    }
}

#[test]
fn random_models_assemble() {
    for seed in 2000..2020 {
        println!("seed {seed}");
        let gpu = gpus().into_iter().cycle().nth(seed as usize % 2).unwrap();
        ptx_of(&gpu.load_bytes(&random::Case::new(seed).onnx).unwrap());
    }
}

/// Removes barrier number `skipped`, counting those that are passed. `false` if there are too few.
fn remove_barrier(body: &mut Vec<Stmt>, skipped: &mut usize) -> bool {
    (0..body.len()).any(|position| match &mut body[position] {
        Stmt::Gpu(GpuStmt::Barrier) if *skipped == 0 => {
            body.remove(position);
            true
        }
        Stmt::Gpu(GpuStmt::Barrier) => {
            *skipped -= 1;
            false
        }
        Stmt::For(.., inner) => remove_barrier(inner, skipped),
        Stmt::If(_, then, otherwise) => {
            remove_barrier(then, skipped) || remove_barrier(otherwise, skipped)
        }
        _ => false,
    })
}

#[test]
fn the_simulator_catches_the_removal_of_any_barrier() {
    for (text, syms, barriers) in [
        (MATMUL, &[1, 64, 128, 64][..], 3),
        (
            &ATTENTION.replace(", d]", ", 16]").replace("%kt =", "require n <= 512\n %kt ="),
            &[1, 32, 129, 8],
            4,
        ),
        (TRANSPOSE, &[1, 32, 32], 1),
    ] {
        let (graph, given) = (parse(text), inputs(&parse(text), syms));
        let model = compile(&graph, &simulator());
        let image = &model.artifact().unwrap().image;
        for number in 0..=barriers {
            let mut removed = false;
            let program = altered(image, |image| {
                let mut kernels = SimulatedKernels::of(image).unwrap().clone();
                for nest in &mut kernels.nests {
                    removed |= remove_barrier(&mut nest.body, &mut { number });
                }
                image.simulated = Some(std::sync::Arc::new(kernels));
            });
            assert_eq!(removed, number < barriers);
            let error = program.run(&given).err().map(|error| error.to_string());
            assert_eq!(
                error.as_ref().is_some_and(|why| why.contains("data race")),
                removed,
                "barrier {number}: {error:?}\n{text}"
            );
        }
    }
}
