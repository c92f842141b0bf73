//! The Rust interface.

use anyshape::DType::{F32, I64};
use anyshape::{ErrorKind, Graph, Model, Options, Size, Tensor, shape};
use anyshape_onnx::write::Writer;
use anyshape_tests::{backends, call, compile, difference, inputs, parse, seeded};

const BLOCK: &str = include_str!("../../../examples/block.any");

fn ones(shape: &[usize]) -> Tensor {
    Tensor::new(shape, &vec![1f32; shape.iter().product()]).unwrap()
}

#[test]
fn a_hundred_shapes_compile_no_kernel_after_load() {
    let graph = parse(BLOCK);
    for options in backends() {
        let model = compile(&graph, &options);
        let at_load = model.stats().kernels_compiled;
        assert!(at_load > 0);
        for (batch, seq) in (1..=4).flat_map(|batch| (1..=25).map(move |seq| (batch, 3 * seq))) {
            let inputs = inputs(&graph, &[batch, seq]);
            let outputs = call(&model, &inputs).unwrap();
            assert_eq!(outputs[0].shape(), [batch as usize, seq as usize, 64]);
            if seq % 15 == 0 {
                assert_eq!(difference(&outputs, &graph.interpret(&inputs).unwrap()), None);
            }
        }
        call(&model, &inputs(&graph, &[1, 3])).unwrap();
        let stats = model.stats();
        assert_eq!((stats.kernels_compiled, stats.plan_misses, stats.plan_hits), (at_load, 100, 1));
    }
}

#[test]
fn concurrent_callers_get_their_own_results() {
    let graph = parse(BLOCK);
    let model = compile(&graph, &Options::new());
    let cases = [5, 40, 130, 17]
        .map(|seq| inputs(&graph, &[2, seq]))
        .map(|x| (call(&model, &x).unwrap(), x));
    std::thread::scope(|scope| {
        for (expected, inputs) in cases.iter().chain(&cases) {
            scope.spawn(|| {
                (0..30).for_each(|_| assert_eq!(call(&model, inputs).unwrap(), *expected))
            });
        }
    });
}

#[test]
fn the_workspace_shrinks_after_one_large_call() {
    let graph = parse(BLOCK);
    let model = compile(&graph, &Options::new());
    call(&model, &inputs(&graph, &[64, 64])).unwrap();
    let (large, small) = (model.stats().workspace_bytes, inputs(&graph, &[1, 4]));
    (0..100).for_each(|_| drop(call(&model, &small).unwrap()));
    assert!(model.stats().workspace_bytes < large / 20);
}

#[test]
fn a_model_describes_itself() {
    let onnx =
        Writer::new(17).metadata("author", "us").input("a", F32, "n, 3").input("b", F32, "m, ?");
    let onnx = onnx.op("Abs", "a", "c").op("Abs", "b", "d");
    let onnx = onnx.node("Concat", "c, d", "y", &[("axis", 0.into())]).output("y");
    let model = Model::from_bytes(&onnx.bytes()).unwrap();
    assert_eq!(model.inputs()[1].shape(), Some(&shape!["m", 3][..]));
    assert_eq!(model.outputs()[0].to_string(), "y: f32[n + m, 3]");
    assert_eq!((&*model.metadata()["author"], &*model.metadata()["opset"]), ("us", "17"));
    let outputs = model.run([("b", ones(&[2, 3])), ("a", ones(&[1, 3]))]).unwrap();
    assert_eq!((&outputs["y"], outputs.get("z")), (&ones(&[3, 3]), None));
}

#[test]
fn a_scalar_input_takes_a_vector_of_one_element() {
    let onnx = Writer::new(17).input("x", F32, "").op("Abs", "x", "y").output("y");
    let model = Model::from_bytes(&onnx.bytes()).unwrap();
    assert_eq!(model.run([("x", ones(&[1]))]).unwrap()["y"], ones(&[]));
    assert!(model.run([("x", ones(&[2]))]).unwrap_err().to_string().contains("rank 0"));
}

#[test]
fn wrong_inputs_are_named() {
    let model = Model::from_bytes(BLOCK.as_bytes()).unwrap();
    let x = ones(&[1, 2, 64]);
    let cases = [
        (vec![], "`x` is missing"),
        (vec![("X", x.clone())], "no input `X`"),
        (vec![("x", x.clone()), ("x", x.clone())], "`x` was given twice"),
        (
            vec![("x", Tensor::new(&[1, 1, 64], &[0f64; 64]).unwrap())],
            "`x` holds f64, but must hold f32",
        ),
        (vec![("x", ones(&[2, 64]))], "`x` has shape [2, 64], but must have rank 3"),
        (vec![("x", ones(&[1, 2, 63]))], "`x` axis 2 is 63, but must be 64"),
    ];
    for (inputs, expected) in cases {
        let error = model.run(inputs).unwrap_err();
        assert!(
            error.kind() == ErrorKind::Inputs && error.to_string().contains(expected),
            "{error}"
        );
    }
    assert!(model.run([("x", x)]).is_ok());
}

#[test]
fn one_name_on_two_sizes_costs_one_more_compile() {
    let onnx = Writer::new(17).input("a", F32, "n").input("b", F32, "n");
    let model = Model::from_bytes(
        &onnx.node("Concat", "a, b", "y", &[("axis", 0.into())]).output("y").bytes(),
    )
    .unwrap();
    let compiled_after = [(2, 2), (2, 3), (7, 1), (4, 4)].map(|(a, b)| {
        assert_eq!(call(&model, &[ones(&[a]), ones(&[b])]).unwrap(), [ones(&[a + b])]);
        model.stats().kernels_compiled
    });
    assert_eq!(compiled_after, [1, 2, 2, 2]);
}

#[test]
fn a_rank_and_axes_can_come_from_the_call() {
    let onnx = Writer::new(18).unranked("x", F32).input("axes", I64, "1");
    let onnx =
        onnx.node("ReduceSum", "x, axes", "y", &[("keepdims", 0.into())]).output("y").bytes();
    let model = Model::from_bytes(&onnx).unwrap();
    assert_eq!((model.inputs()[0].shape(), model.stats().kernels_compiled), (None, 0));
    let axes = |axis: i64| Tensor::new(&[1], &[axis]).unwrap();
    let cases: [(&[usize], i64, &[usize]); 4] =
        [(&[2, 3], 0, &[3]), (&[2, 3], 1, &[2]), (&[2, 3, 4], 1, &[2, 4]), (&[5, 6], 0, &[6])];
    let compiled_after = cases.map(|(shape, axis, reduced)| {
        assert_eq!(call(&model, &[ones(shape), axes(axis)]).unwrap()[0].shape(), reduced);
        model.stats().kernels_compiled
    });
    assert!(compiled_after[1] < compiled_after[2] && compiled_after[2] == compiled_after[3]);
    assert_eq!(call(&model, &[ones(&[2]), axes(5)]).unwrap_err().kind(), ErrorKind::Inputs);

    let fixed = Options::new()
        .shape("x", shape!["rows", -1])
        .constant("axes", axes(1))
        .load_bytes(&onnx)
        .unwrap();
    assert_eq!((fixed.inputs().len(), &*fixed.outputs()[0].to_string()), (1, "y: f32[rows]"));
}

#[test]
fn an_intermediate_value_can_be_exposed() {
    let onnx = Writer::new(17)
        .input("x", F32, "n")
        .op("Neg", "x", "inner")
        .op("Abs", "inner", "y")
        .output("y")
        .bytes();
    let outputs =
        Options::new().expose("inner").load_bytes(&onnx).unwrap().run([("x", ones(&[1]))]).unwrap();
    assert_eq!(outputs["inner"].as_slice::<f32>().unwrap(), [-1.0]);
    assert_eq!(
        Options::new().expose("other").load_bytes(&onnx).unwrap_err().kind(),
        ErrorKind::Options
    );
}

#[test]
fn a_model_outlives_its_file() {
    let table = seeded(F32, &[300, 4], &mut fastrand::Rng::with_seed(1));
    let onnx = Writer::new(17)
        .input("i", I64, "n")
        .constant("t", &table)
        .op("Gather", "t, i", "y")
        .output("y");
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, onnx.bytes()).unwrap();
    let model = Model::load(&file).unwrap();
    std::fs::write(&file, "").unwrap();
    let row = call(&model, &[Tensor::new(&[1], &[299i64]).unwrap()]).unwrap();
    assert_eq!(row[0].as_bytes(), &table.as_bytes()[299 * 16..]);
}

#[test]
fn the_builder_agrees_with_the_text_form() {
    let reference = parse(
        "%x: f32[batch, seq, 8] = input x
         %w: f32[8, 6] = random seed 1 scale 1
         %two: f32[] = fill 2
         %p = matmul %x, %w\n %g = gelu %p\n %d = div %g, %two\n %n = layer_norm %d epsilon 0.1
         %r: f32[batch, 2*seq, 3] = reshape %n
         %t = transpose %r axes [0, 2, 1]\n %s = softmax %t\n %e = neg %s\n %m = mean %e axes [1]
         %y: f32[batch, 2*seq] = reshape %m
         output y = %y\n output w = %w",
    );
    let inputs = inputs(&reference, &[2, 5]);
    let expected = reference.interpret(&inputs).unwrap();
    let g = Graph::new();
    let x = g.input("x", F32, shape!["batch", "seq", 8]);
    let normal = (x.matmul(&expected[1]).gelu() / 2).layer_norm(0.1);
    let y = (-normal.reshape(shape!["batch", -1, 3]).transpose(&[0, 2, 1]).softmax(-1)).mean(1);
    let model = g.compile([("y", y)]).unwrap();
    assert_eq!(model.outputs()[0].shape().unwrap()[1], Size::from("2*seq"));
    assert_eq!(difference(&call(&model, &inputs).unwrap(), &expected[..1]), None);
}

#[test]
fn the_builder_reports_its_first_error_with_the_line() {
    let g = Graph::new();
    let x = g.input("x", F32, shape!["n", 3]);
    let (y, line) = (x.matmul(ones(&[4, 2])), line!());
    let message = g.compile([("y", y.exp().sum(7))]).unwrap_err().to_string();
    assert!(
        message.contains(&format!("api.rs:{line}: matmul of (f32[n, 3], f32[4, 2])")),
        "{message}"
    );

    let (g, other) = (Graph::new(), Graph::new());
    let sum = g.input("a", F32, shape![2]) + other.input("b", F32, shape![2]);
    assert!(g.compile([("y", sum)]).unwrap_err().to_string().contains("different graphs"));
}
