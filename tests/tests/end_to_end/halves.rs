//! Arithmetic on halves is done in `f32`, and rounded only at the stated places.

use anyshape::DType::{self, BF16, F16, F32};
use anyshape::{Options, Tensor};
use anyshape_graph::{Graph, Op, Stage};
use anyshape_onnx::write::Writer;
use anyshape_passes::Device;
use anyshape_tests::{
    backends, call, check_calls, cpu_backends, inputs, optimized, parse, simulator,
};

fn tensor(dtype: DType, shape: &[usize], values: &[f64]) -> Tensor {
    Tensor::from_fn(dtype, shape, |at| values[at % values.len()].into()).unwrap()
}

fn everywhere() -> Vec<Options> {
    backends().into_iter().chain([simulator()]).collect()
}

/// Checks the interpreter and each target, on a file of either kind.
#[track_caller]
fn expect_on(targets: &[Options], file: &[u8], inputs: &[Tensor], expected: &[&[f64]]) {
    let graph = match str::from_utf8(file) {
        Ok(text) if text.starts_with("anyshape") => parse(text),
        _ => {
            anyshape_onnx::OnnxFile::from_bytes(file).unwrap().import(&Default::default()).unwrap()
        }
    };
    let compiled = targets.iter().map(|it| call(&it.load_bytes(file).unwrap(), inputs).unwrap());
    for outputs in compiled.chain([graph.interpret(inputs).unwrap()]) {
        for (y, expected) in outputs.iter().zip(expected) {
            assert_eq!(*y, tensor(y.dtype(), y.shape(), expected), "{}", graph.outline());
        }
    }
}

#[track_caller]
fn expect(body: &str, x: &[f64], expected: &[&[f64]]) {
    let text = format!("anyshape 1\n%x: f16[m, n] = input x\n{}", body.replace(';', "\n"));
    expect_on(&everywhere(), text.as_bytes(), &[tensor(F16, &[2, 4], x)], expected);
}

#[test]
fn intermediates_do_not_overflow() {
    let norm = "%q = mul %x, %x; %s = reduce %q with add axes [1]; %r = sqrt %s; %y = div %x, %r";
    expect(&format!("{norm}; output y = %y"), &[600.0], &[&[0.5]]);
    // An output is rounded for itself alone.
    expect(&format!("{norm}; output y = %y; output s = %s"), &[600.0], &[&[0.5], &[f64::INFINITY]]);
    expect(
        "%m = mean %x axes [1]; %c = sub %x, %m; %q = mul %c, %c; %v = mean %q axes [1]
         %e: f16[] = fill 1e-5; %t = add %v, %e; %d = sqrt %t; %y = div %c, %d; output y = %y",
        &[800.0, -800.0],
        &[&[1.0, -1.0]],
    );
    // Through views, a choice, an expression and constants.
    expect(
        "%q = mul %x, %x; %t = transpose %q axes [1, 0]; %j = concat %t, %t axis 0; %l = lt %j, %j
         %c = select %l, %j, %j; %y = sqrt %c; output y = %y",
        &[600.0],
        &[&[600.0]],
    );
    expect(
        "%y: f16[m, n] = compute %x as sqrt(mul($0[i0, i1], $0[i0, i1])); output y = %y",
        &[600.0],
        &[&[600.0]],
    );
    expect(
        "%c: f16[] = fill 600; %q = mul %c, %c; %y = div %q, %x; output y = %y",
        &[600.0],
        &[&[600.0]],
    );
    expect(
        "%t = transpose %x axes [1, 0]; %p = matmul %x, %t; %y = sqrt %p; output y = %y",
        &[600.0],
        &[&[1200.0]],
    );
    expect(
        "%choice = if %x, %x when n > 2 {; %a: f16[m, n] = input a; %q = mul %a, %a; %r = sqrt %q
         output y = %r; } else {; %a: f16[m, n] = input a; output y = %a; }
         %y = result %choice 0; output y = %y",
        &[600.0],
        &[&[600.0]],
    );
}

#[test]
fn casts_and_factors_are_rounded() {
    let sum = "%one: f16[] = fill 1; %s = add %x, %one";
    expect(&format!("{sum}; %y = sub %s, %x; output y = %y"), &[2048.0], &[&[1.0]]);
    expect(
        &format!(
            "{sum}; %w: f32[m, n] = cast %s; %h: f16[m, n] = cast %w; %y = sub %h, %x; output y = %y"
        ),
        &[2048.0],
        &[&[0.0]],
    );
    // Every reader of a factor gets it rounded.
    expect(
        &format!(
            "{sum}; %t = transpose %s axes [1, 0]; %p = matmul %x, %t; %y = sub %s, %x; output y = %y; output p = %p"
        ),
        &[2048.0],
        &[&[0.0], &[f64::INFINITY]],
    );
}

#[test]
fn onnx_operators_do_not_round_their_results_but_cast_does() {
    let x = [tensor(F16, &[1, 1, 4], &[600.0])];
    let start = || {
        Writer::new(17).input("x", F16, "b, 1, n").constant("w", &tensor(F16, &[1, 1, 1], &[600.0]))
    };
    for (operator, args, root) in [("ReduceSumSquare", "x", 1200.0), ("Conv", "x,w", 600.0)] {
        let twice = start().op(operator, args, "s").op(operator, args, "t");
        let file = twice.op("Sqrt", "s", "y").op("Sqrt", "t", "z").output("y").output("z").bytes();
        expect_on(&everywhere(), &file, &x, &[&[root], &[root]]);
    }
    let cast = |writer: Writer, from, to, dtype: DType| {
        writer.node("Cast", from, to, &[("to", dtype.into())])
    };
    let there_and_back =
        cast(cast(start().op("Mul", "x,x", "q"), "q", "wide", F32), "wide", "h", F16);
    let file =
        there_and_back.op("Identity", "h", "same").op("Sqrt", "same", "y").output("y").bytes();
    expect_on(&everywhere(), &file, &x, &[&[f64::INFINITY]]);
}

#[test]
fn an_einsum_does_not_round_its_steps_and_is_inf_sees_an_overflow() {
    let (start, x) = (|| Writer::new(21).input("x", F16, "m, n"), [tensor(F16, &[1, 4], &[64.0])]);
    let chain = start().node("Einsum", "x,x,x,x", "e", &[("equation", "ij,kj,kl,ml->im".into())]);
    expect_on(&everywhere(), &chain.op("Sqrt", "e", "y").output("y").bytes(), &x, &[&[16_384.0]]);
    let cube = start().op("Mul", "x,x", "q").op("Mul", "q,x", "c");
    expect_on(&everywhere(), &cube.op("IsInf", "c", "y").output("y").bytes(), &x, &[&[1.0]]);
}

#[test]
fn the_builder_does_not_round_a_reduction() {
    let g = anyshape::Graph::new();
    let x = g.input("x", F16, ["n"]);
    let model = g.compile([("y", (&x * &x).sum(0).sqrt()), ("z", x.norm(1.0, 0) / 4.0)]).unwrap();
    let outputs = call(&model, &[tensor(F16, &[4], &[20_000.0])]).unwrap();
    assert_eq!(outputs, [tensor(F16, &[], &[40_000.0]), tensor(F16, &[], &[20_000.0])]);
}

/// A pre-norm transformer layer and the norm after it.
fn layer(half: DType) -> Graph {
    let head = |name: &str, seed, order| {
        format!(
            "%w{name}: {half}[32, 32] = random seed {seed} scale 0.2\n %p{name} = matmul %normed, %w{name}
             %r{name}: {half}[m, 2, 16] = reshape %p{name}\n %{name} = transpose %r{name} axes [{order}]\n"
        )
    };
    parse(&format!(
        "%x: {half}[m, 32] = input x\n %normed = layer_norm %x epsilon 0.01\n {}{}{}
         %p = matmul %q, %k\n %scale: {half}[] = fill 0.25\n %s = mul %p, %scale
         %weights = softmax %s\n %mixed = matmul %weights, %v\n %t = transpose %mixed axes [1, 0, 2]
         %joined: {half}[m, 32] = reshape %t\n %w: {half}[32, 32] = random seed 4 scale 0.2
         %out = matmul %joined, %w\n %sum = add %x, %out\n %y = layer_norm %sum epsilon 0.01
         output y = %y",
        head("q", 1, "1, 0, 2"),
        head("k", 2, "1, 2, 0"),
        head("v", 3, "1, 0, 2"),
    ))
}

#[test]
fn a_gpu_stores_only_halves_and_has_no_kernel_that_just_casts() {
    for half in [F16, BF16] {
        let graph = layer(half);
        let for_gpu = anyshape_passes::optimize(&graph, Device::Gpu { tf32: false }).unwrap();
        let fused = anyshape_passes::fuse(
            anyshape_passes::hoist_constants(&for_gpu).unwrap().0,
            Device::Gpu { tf32: false },
        );
        let kernels = fused.stages.iter().filter_map(|stage| {
            let Stage::Kernel(group) = stage else { return None };
            assert_eq!(fused.graph.dtype(group.root()), half, "{fused}");
            assert!(group.inputs.iter().all(|&it| fused.graph.dtype(it) == half), "{fused}");
            Some(fused.graph[group.head()].op.name())
        });
        let expected = ["layer_norm", "matmul", "attention", "matmul", "layer_norm"];
        assert_eq!(Vec::from_iter(kernels), expected, "{fused}");
        check_calls(&graph, &everywhere(), [1, 19].map(|m| inputs(&graph, &[m])));
    }
}

#[test]
fn attention_scores_may_pass_the_range_of_f16_before_they_are_scaled() {
    let text =
        "anyshape 1\n%x: f16[m, 64] = input x\n %t = transpose %x axes [1, 0]\n %p = matmul %x, %t
        %scale: f16[] = fill 0.125\n %s = mul %p, %scale\n %w = softmax %s\n %y = matmul %w, %x
        output y = %y";
    let graph = optimized(&parse(text)).0;
    assert!(graph.ids().any(|id| matches!(graph[id].op, Op::Attention { .. })));
    expect_on(&everywhere(), text.as_bytes(), &[tensor(F16, &[4, 64], &[40.0])], &[&[40.0]]);
}

#[test]
fn on_a_cpu_a_residual_sum_may_pass_the_range_of_f16() {
    let text =
        "anyshape 1\n%x: f16[m, 4] = input x\n %w: f16[4, 4] = fill 0.25\n %p = matmul %x, %w
        %sum = add %x, %p\n %y = rms_norm %sum epsilon 0\n output y = %y";
    expect_on(&cpu_backends(), text.as_bytes(), &[tensor(F16, &[2, 4], &[60_000.0])], &[&[1.0]]);
}
