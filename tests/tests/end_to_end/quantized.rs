//! Products of bytes, of codes of a few bits, and of halves.

use anyshape::DType::{self, BF16, F16, F32, I8, U8};
use anyshape::{Cpu, Tensor};
use anyshape_core::Scalar;
use anyshape_graph::{Graph, Op, Physical, Saturation};
use anyshape_onnx::write::Writer;
use anyshape_tests::{
    call, check_calls, checked, compile, difference, inputs, optimized, parse, simulator, targets,
};

use crate::cli::{folder, printed};

fn import(writer: Writer) -> Graph {
    anyshape_onnx::OnnxFile::from_bytes(&writer.bytes())
        .unwrap()
        .import(&Default::default())
        .unwrap()
}

/// Half of them at the ends of the type, where an instruction that saturates would.
fn bytes(dtype: DType, shape: &[usize]) -> Tensor {
    let mut random = fastrand::Rng::with_seed(shape.iter().sum::<usize>() as u64);
    let element = |_| match random.u8(..4) {
        0 => Scalar::float(dtype, -1e9),
        1 => Scalar::float(dtype, 1e9),
        _ => random.u8(..).into(),
    };
    Tensor::from_fn(dtype, shape, element).unwrap()
}

fn scales(shape: &[usize]) -> Tensor {
    Tensor::from_fn(F32, shape, |n| (0.01 + 0.001 * (n % 17) as f32).into()).unwrap()
}

fn uses(graph: &Graph, operator: &str) -> bool {
    let graph = optimized(graph).0;
    graph.ids().any(|id| graph[id].op.name() == operator && graph.dtype(graph[id].args[1]) != F32)
}

/// On each target; and the last call on the simulator, and for every CPU in the interpreter of loops.
/// Integers must match exactly.
pub fn check(graph: &Graph, operator: &str, calls: Vec<Vec<Tensor>>) {
    assert!(uses(graph, operator), "{}", optimized(graph).0.outline());
    let last = &calls[calls.len() - 1];
    for cpu in [Cpu::V3Vnni, Cpu::V4, Cpu::V4Bf16] {
        let expected = graph.interpret(last).unwrap();
        assert_eq!(difference(&checked::run(graph, cpu, last), &expected), None, "on {cpu}");
    }
    check_calls(graph, &[simulator()], [last.clone()]);
    check_calls(graph, &targets(), calls);
}

#[test]
fn integer_matmuls_are_exact_for_every_sign_and_zero_point() {
    for (left, right, depth, cols, zeros) in [
        (U8, I8, 64, 64, ""),
        (U8, I8, 1030, 33, ", p"),
        (I8, U8, 7, 97, ", p, q"),
        (U8, U8, 3101, 5, ", , q"),
        (I8, I8, 1, 700, ", p"),
    ] {
        let writer = Writer::new(21)
            .input("x", left, &format!("n, {depth}"))
            .input("p", left, "")
            .constant("w", &bytes(right, &[depth, cols]))
            .constant("q", &bytes(right, &[cols]))
            .op("MatMulInteger", &format!("x, w{zeros}"), "y");
        let calls = [0, 1, 2, 14, 97, 15].map(|n| vec![bytes(left, &[n, depth]), bytes(left, &[])]);
        check(&import(writer.output("y")), "packed_matmul", calls.into());
    }
}

#[test]
fn tiles_that_could_saturate_are_exact_too() {
    for (most, depth, cols, saturation) in [
        (64, 70, 40, Saturation::Never),
        (65, 64, 33, Saturation::Rare),
        (128, 44, 7, Saturation::Rare),
        (128, 1200, 64, Saturation::Rare),
    ] {
        let weights = bytes(I8, &[depth, cols]);
        let clamped = |at| weights.get(at).to_int().clamp(-most, most);
        let weights = Tensor::from_fn(I8, &[depth, cols], |at| Scalar::int(I8, clamped(at)));
        let writer = Writer::new(21)
            .input("x", F32, &format!("n, {depth}"))
            .scalar("s", 1f32)
            .constant("w", &weights.unwrap())
            .op("QuantizeLinear", "x, s", "q")
            .op("MatMulInteger", "q, w", "y");
        let graph = import(writer.output("y"));
        let (packed, wanted) = (
            optimized(&graph).0,
            Op::Physical(Physical::PackedMatMul { cols, saturation, skips_zeros: false }),
        );
        assert!(packed.ids().any(|id| packed[id].op == wanted), "{}", packed.outline());
        let call = |n| {
            let codes = bytes(U8, &[n, depth]);
            vec![Tensor::from_fn(F32, codes.shape(), |at| codes.get(at)).unwrap()]
        };
        check(&graph, "packed_matmul", [0, 1, 14, 200, 15].map(call).into());
    }
}

#[test]
fn integer_convolutions_pad_with_the_zero_point() {
    for (dtype, channels, taps, stride) in
        [(U8, 16, 3, 1), (I8, 9, 3, 2), (U8, 3, 5, 2), (U8, 32, 1, 1)]
    {
        let attributes = [("pads", [taps as i64 / 2; 4].into()), ("strides", [stride; 2].into())];
        let writer = Writer::new(21)
            .input("x", dtype, &format!("n, {channels}, h, w"))
            .input("p", dtype, "")
            .constant("filters", &bytes(dtype, &[40, channels, taps, taps]))
            .constant("q", &bytes(dtype, &[40]))
            .node(
                "ConvInteger",
                if channels == 9 { "x, filters, p, q" } else { "x, filters, p" },
                "y",
                &attributes,
            );
        let zero = Tensor::from_fn(dtype, &[], |_| 77.into()).unwrap();
        let call = |[n, h, w]: [usize; 3]| vec![bytes(dtype, &[n, channels, h, w]), zero.clone()];
        check(
            &import(writer.output("y")),
            "packed_matmul",
            [[0, 4, 4], [1, 1, 1], [2, 7, 5]].map(call).into(),
        );
    }
}

fn dequantized(operator: &str, shape: &str, weights: &[usize], axis: usize) -> Writer {
    let attributes = if operator == "Gemm" { vec![("transB", 1.into())] } else { Vec::new() };
    Writer::new(21)
        .input("x", U8, shape)
        .scalar("s", 0.02f32)
        .scalar("p", 131u8)
        .constant("w", &bytes(I8, weights))
        .constant("t", &scales(&[weights[axis]]))
        .op("DequantizeLinear", "x, s, p", "a")
        .node("DequantizeLinear", "w, t", "b", &[("axis", (axis as i64).into())])
        .node(operator, "a, b", "y", &attributes)
        .output("y")
}

#[test]
fn dequantized_operands_are_multiplied_as_bytes_if_their_scales_allow() {
    for (operator, shape, sizes, weights, axis) in [
        ("MatMul", "b, n, 40", &[2, 9, 40][..], &[40, 50][..], 1),
        ("Gemm", "n, 40", &[17, 40], &[50, 40], 0),
        ("Conv", "1, 8, n", &[1, 8, 20], &[12, 8, 3], 0),
    ] {
        let given = || vec![vec![bytes(U8, sizes)]];
        check(&import(dequantized(operator, shape, weights, axis)), "packed_matmul", given());
        // A scale for each term of a sum cannot be taken out of it.
        let other = import(dequantized(operator, shape, weights, 1 - axis));
        assert!(!uses(&other, "packed_matmul"));
        check_calls(&other, &targets()[..1], given());
    }
}

#[test]
fn codes_stay_packed_and_no_result_depends_on_the_rows() {
    for (bits, depth, cols, block, zeros, level) in [
        (4, 96, 64, 32, "", 0),
        (4, 808, 45, 128, ", zeros", 0),
        (8, 36, 7, 16, ", zeros", 0),
        (2, 64, 33, 16, "", 0),
        (4, 96, 64, 32, "", 4),
        (4, 256, 45, 128, ", zeros", 4),
        (8, 128, 7, 64, ", zeros", 4),
        (2, 64, 33, 16, "", 4),
    ] {
        let blocks = usize::div_ceil(depth, block);
        let sizes = [
            ("K", depth),
            ("N", cols),
            ("bits", bits),
            ("block_size", block),
            ("accuracy_level", level),
        ];
        let writer = Writer::new(21)
            .opset("com.microsoft", 1)
            .input("x", F32, &format!("n, {depth}"))
            .constant("codes", &bytes(U8, &[cols, blocks, block * bits / 8]))
            .constant("scales", &scales(&[cols * blocks]))
            .constant("zeros", &bytes(U8, &[cols * (blocks * bits).div_ceil(8)]))
            .node(
                "com.microsoft.MatMulNBits",
                &format!("x, codes, scales{zeros}"),
                "y",
                &sizes.map(|(name, size)| (name, (size as i64).into())),
            );
        let graph = import(writer.output("y"));
        let int8_activations = graph
            .ids()
            .any(|id| matches!(graph[id].op, Op::QuantizedMatMul { int8_activations: true, .. }));
        assert_eq!(int8_activations, level == 4);
        for rows in [&[0, 97, 1][..], &[2, 8, 5], &[9]] {
            check(&graph, "block_matmul", rows.iter().map(|&n| inputs(&graph, &[n])).collect());
        }
        let (model, many) = (compile(&graph, &Default::default()), inputs(&graph, &[20]).remove(0));
        let first = |rows: usize| {
            let x = Tensor::from_bytes(F32, &[rows, depth], &many.as_bytes()[..rows * depth * 4]);
            call(&model, &[x.unwrap()]).unwrap()[0].as_bytes()[..cols * 4].to_vec()
        };
        assert!(first(1) == first(3) && first(1) == first(20));
    }
}

#[test]
fn the_largest_codes_times_the_largest_bytes_do_not_saturate() {
    for bits in [4, 8] {
        let sizes =
            [("K", 128), ("N", 32), ("bits", bits), ("block_size", 128), ("accuracy_level", 4)];
        let codes = Tensor::from_fn(U8, &[32, 1, 16 * bits as usize], |_| 255.into()).unwrap();
        let writer = Writer::new(21)
            .opset("com.microsoft", 1)
            .input("x", F32, "n, 128")
            .constant("codes", &codes)
            .constant("scales", &scales(&[32]))
            .node(
                "com.microsoft.MatMulNBits",
                "x, codes, scales",
                "y",
                &sizes.map(|(name, size): (_, i64)| (name, size.into())),
            );
        let x = Tensor::from_fn(F32, &[2, 128], |n| if n < 128 { 1 } else { -1 }.into()).unwrap();
        check(&import(writer.output("y")), "block_matmul", vec![vec![x]]);
    }
}

#[test]
fn a_code_at_its_zero_point_is_exactly_zero() {
    let sizes = [("K", 32), ("N", 32), ("bits", 4), ("block_size", 32)];
    let writer = Writer::new(21)
        .input("x", F32, "n, 32")
        .constant("codes", &Tensor::new(&[32, 1, 16], &[0xbbu8; 512]).unwrap())
        .constant("scales", &scales(&[32]))
        .constant("zeros", &Tensor::new(&[32], &[0xbbu8; 32]).unwrap())
        .node(
            "com.microsoft.MatMulNBits",
            "x, codes, scales, zeros",
            "y",
            &sizes.map(|(name, size): (_, i64)| (name, size.into())),
        );
    let model = anyshape::Model::from_bytes(&writer.output("y").bytes()).unwrap();
    for rows in [1, 3, 20] {
        let x = Tensor::from_fn(F32, &[rows, 32], |_| 1e6.into()).unwrap();
        assert_eq!(
            model.run([("x", x)]).unwrap()["y"].as_slice::<f32>().unwrap(),
            vec![0.0; rows * 32]
        );
    }
}

fn halves(dtype: DType, depth: usize) -> String {
    format!(
        "anyshape 1\n%x: {dtype}[n, 1, {depth}] = input x\n%e = exp %x
         %rows: {dtype}[n, {depth}] = reshape %e\n%w: {dtype}[{depth}, 70] = random seed 1 scale 1
         %y = matmul %rows, %w\n output y = %y"
    )
}

#[test]
fn halves_are_summed_wide() {
    for (dtype, depth) in [(BF16, 64), (BF16, 1601), (F16, 33)] {
        let graph = parse(&halves(dtype, depth));
        check(&graph, "packed_matmul", [1, 100, 15].map(|n| inputs(&graph, &[n])).into());
    }
}

#[test]
fn each_cpu_gets_its_own_instruction() {
    let folder = folder();
    let write = |name, bytes: &[u8]| std::fs::write(folder.path().join(name), bytes).unwrap();
    write("bytes.onnx", &dequantized("MatMul", "n, 40", &[40, 64], 1).bytes());
    write("halves.any", halves(BF16, 64).as_bytes());
    write("block.any", include_bytes!("../../../examples/block.any"));
    for (model, cpu, instruction) in [
        ("block.any --precision int8 --weights int4", "v3", "vpmaddubsw ymm"),
        ("block.any --precision int8 --weights int4", "v4", "vpmaddubsw zmm"),
        ("block.any --precision int8 --weights int4", "v4-vnni", "vpdpbusd zmm"),
        (
            "block.any --precision bf16 --keep-f32 *.product --keep-f32 *up* --keep-f32 *down*",
            "v4-bf16",
            "vdpbf16ps zmm",
        ),
        ("bytes.onnx", "v2", "pmaddwd xmm"),
        ("bytes.onnx", "v3", "vpmaddwd ymm"),
        ("bytes.onnx", "v3-vnni", "vpdpbusd ymm"),
        ("bytes.onnx", "v4", "vpmaddwd zmm"),
        ("bytes.onnx", "v4-vnni", "vpdpbusd zmm"),
        ("halves.any", "v4-bf16", "vdpbf16ps zmm"),
    ] {
        let code = printed(
            folder.path(),
            &format!("dump {model} --stage asm --backend llvm --target-cpu x86-64-{cpu}"),
        );
        let code = code.split_whitespace().collect::<Vec<_>>().join(" ");
        // That instruction would saturate with whole bytes.
        assert!(
            code.contains(instruction) && (model.contains("int4") || !code.contains("pmaddubsw")),
            "{model} {cpu}"
        );
    }
}
