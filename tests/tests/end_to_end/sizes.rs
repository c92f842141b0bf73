//! Chains of operators whose size expressions would grow without bound, guards, and fixed sizes.

use anyshape::DType::F32;
use anyshape::{Error, ErrorKind, Model, Options, Tensor};
use anyshape_graph::{Graph, Op};
use anyshape_onnx::OnnxFile;
use anyshape_onnx::write::Writer;
use anyshape_tests::{backends, call, check_calls, compile, parse, simulator};

use crate::cli::{folder, printed};

/// Adds layer `k` of a chain, which reads `x{k}` and gives `x{k + 1}`.
type Layer = fn(Writer, usize) -> Writer;

/// What layer `k` computes.
type Expected = fn(Vec<f32>, usize) -> Vec<f32>;

fn chain(layer: Layer, depth: usize) -> Vec<u8> {
    let numbers = (-3..7).map(|n| (format!("n{n}"), n)).chain([("end".to_owned(), i64::MAX)]);
    let start = Writer::new(17).input("x0", F32, "n").ints("front", &[1, 0]);
    let start = numbers.fold(start, |model, (name, n)| model.ints(&name, &[n]));
    (0..depth).fold(start, layer).output(&format!("x{depth}")).bytes()
}

fn import(model: &[u8]) -> Graph {
    OnnxFile::from_bytes(model).unwrap().import(&Default::default()).unwrap()
}

fn vector(values: &[f32]) -> Tensor {
    Tensor::new(&[values.len()], values).unwrap()
}

fn scattered(length: usize) -> Vec<f32> {
    (0..length).map(|n| (n * 37 % 101) as f32).collect()
}

/// Checks a chain in the interpreter, on each back end, and after a trip through the text form.
/// Returns how many sizes it had to name.
fn check_chain(layer: Layer, expected: Expected, lengths: &[usize]) -> usize {
    const DEPTH: usize = 16;
    let file = chain(layer, DEPTH);
    let graph = import(&file);
    let options = backends().into_iter().chain([simulator()]);
    let mut models: Vec<Model> = options.map(|it| it.load_bytes(&file).unwrap()).collect();
    models.push(compile(&graph, &backends()[0]));
    for &length in lengths {
        let x = [vector(&scattered(length))];
        let y = [vector(&(0..DEPTH).fold(scattered(length), expected))];
        assert_eq!(graph.interpret(&x).unwrap(), y, "at {length}");
        models.iter().for_each(|model| assert_eq!(call(model, &x).unwrap(), y, "at {length}"));
    }
    let [short, long] =
        [DEPTH, 4 * DEPTH].map(|n| import(&chain(layer, n)).text().to_string().len());
    assert!(long < 6 * short, "four times the layers take {long} bytes, against {short}");
    graph.ids().filter(|&id| matches!(graph[id].op, Op::Define(..))).count()
}

fn joined(model: Writer, k: usize, output: &str) -> Writer {
    model.node("Concat", &format!("a{k}, b{k}"), output, &[("axis", 0.into())])
}

fn slice(model: Writer, k: usize, bounds: &str, output: &str) -> Writer {
    model.op("Slice", &format!("x{k}, {bounds}"), &format!("{output}{k}"))
}

fn max(model: Writer, k: usize, a: &str, b: &str) -> Writer {
    model.op("Max", &format!("{a}{k}, {b}{k}"), &format!("x{}", k + 1))
}

fn pairwise_max(a: &[f32], b: &[f32]) -> Vec<f32> {
    a.iter().zip(b).map(|(a, b)| a.max(*b)).collect()
}

#[test]
fn rolls_keep_their_length() {
    let layer: Layer = |model, k| {
        let model = slice(slice(model, k, "n3, end", "a"), k, "n0, n3", "b");
        joined(model, k, &format!("x{}", k + 1))
    };
    let roll: Expected = |x, _| [&x[x.len().min(3)..], &x[..x.len().min(3)]].concat();
    assert_eq!(check_chain(layer, roll, &[0, 2, 3, 50]), 0);
}

#[test]
fn differences_keep_one_clamp() {
    let layer: Layer =
        |model, k| max(slice(slice(model, k, "n1, end", "a"), k, "n0, n-1", "b"), k, "a", "b");
    let expected: Expected = |x, _| pairwise_max(&x, &x[x.len().min(1)..]);
    assert_eq!(check_chain(layer, expected, &[0, 5, 17, 40]), 0);
}

#[test]
fn shifts_by_padding() {
    let layer: Layer = |model, k| {
        let model = slice(model, k, "n0, n-1", "a");
        max(model.op("Pad", &format!("a{k}, front"), &format!("b{k}")), k, "x", "b")
    };
    let expected: Expected = |x, _| pairwise_max(&x, &[&[0.0], &x[..]].concat());
    assert!(check_chain(layer, expected, &[0, 1, 2, 40]) > 0);
}

#[test]
fn residuals_cropped_to_a_computed_length() {
    let layer: Layer = |model, k| {
        let model = slice(model, k, "n0, n-2", "a").op("Shape", &format!("a{k}"), &format!("s{k}"));
        let model = model.op("Neg", &format!("s{k}"), &format!("from{k}"));
        max(slice(model, k, &format!("from{k}, end"), "b"), k, "a", "b")
    };
    let expected: Expected = |x, _| pairwise_max(&x, &x[2..]);
    assert!(check_chain(layer, expected, &[33, 34, 70]) > 0);
}

#[test]
fn ifs_that_pad() {
    let layer: Layer = |model, k| {
        let x = format!("x{k}");
        let keep = Writer::default().op("Identity", &x, "kept").output("kept");
        let pad = Writer::default().op("Pad", &format!("{x}, front"), "padded").output("padded");
        let branches = [("then_branch", keep.into()), ("else_branch", pad.into())];
        model
            .op("Shape", &x, &format!("s{k}"))
            .op("Mod", &format!("s{k}, n{}", k % 5 + 2), &format!("r{k}"))
            .op("Equal", &format!("r{k}, n0"), &format!("fits{k}"))
            .node("If", &format!("fits{k}"), &format!("x{}", k + 1), &branches)
    };
    let expected: Expected =
        |x, k| if x.len() % (k % 5 + 2) == 0 { x } else { [vec![0.0], x].concat() };
    assert!(check_chain(layer, expected, &[0, 3, 60]) > 0);
}

const DEFINED: &str = "anyshape 2
%x: f32[n] = input x
%w: f32[m] = input w
define half = n/m
%y: f32[half] = slice %x starts [0] steps [1]
output y = %y";

#[test]
fn a_defined_size_is_evaluated_by_the_plan_and_stored() {
    let graph = parse(DEFINED);
    let inputs = |m| vec![vector(&scattered(7)), vector(&scattered(m))];
    check_calls(&graph, &backends(), [inputs(1), inputs(2), inputs(9)]);
    let error = call(&compile(&graph, &backends()[0]), &inputs(0)).unwrap_err();
    assert!(error.to_string().contains("`w` axis 0 is 0"), "{error}");

    let folder = folder();
    std::fs::write(folder.path().join("m.any"), DEFINED).unwrap();
    printed(folder.path(), "compile m.any -o m.anyshape");
    assert!(printed(folder.path(), "run m.anyshape --at n=7,m=2").contains("y: f32[3]"));
    let report = printed(folder.path(), "check m.any --dim n=1..9 --dim m=1..2");
    assert!(report.contains("for each concurrent call") && !report.contains("data"), "{report}");
}

#[test]
fn sizes_that_agree_beyond_a_clamp_are_not_limited() {
    let model = Writer::new(17).input("x0", F32, "n");
    let model = [0, 2, 4, 8, 99].iter().fold(model, |it, n| it.ints(&format!("n{n}"), &[*n]));
    let model = model.ints("end", &[i64::MAX]).op("Slice", "x0, n0, n8", "cut");
    let model = model.op("Slice", "cut, n0, end, n0, n2", "a");
    let model =
        model.op("Slice", "x0, n0, end, n0, n2", "halved").op("Slice", "halved, n0, n4", "b");
    let graph = import(&model.op("Add", "a, b", "y").output("y").bytes());
    for length in [5, 8, 13] {
        let x = scattered(length);
        let y: Vec<f32> = x.iter().step_by(2).take(4).map(|x| 2.0 * x).collect();
        assert_eq!(graph.interpret(&[vector(&x)]).unwrap(), [vector(&y)]);
    }
}

#[test]
fn a_fixed_size_decides_a_rank_as_a_declared_one_does() {
    let file = Writer::new(17).input("x", F32, "batch, time").op("Squeeze", "x", "y").output("y");
    let options = Options::new().dim("bat", 1..=1).dim("time", 3..=3);
    let model = options.load_bytes(&file.bytes()).unwrap();
    let x = |rows| [Tensor::new(&[rows, 3], &scattered(3 * rows)).unwrap()];
    assert_eq!(call(&model, &x(1)).unwrap(), [vector(&scattered(3))]);
    let error = call(&model, &x(2)).unwrap_err().to_string();
    assert!(error.contains("the declared size batch=1"), "{error}");
}

#[test]
fn an_output_of_varying_rank_is_stored_and_has_no_declared_shape() {
    let file = Writer::new(17).input("x", F32, "n, 2").op("Squeeze", "x", "y").output("y").bytes();
    for options in backends().into_iter().chain([simulator()]) {
        let model = options.load_bytes(&file).unwrap();
        assert_eq!(model.outputs()[0].shape(), None);
        let x = Tensor::new(&[1, 2], &scattered(2)).unwrap();
        assert_eq!(call(&model, &[x]).unwrap(), [vector(&scattered(2))]);
    }
    let error = Options::new().bind("y", "x").load_bytes(&file).unwrap_err().to_string();
    assert!(error.contains("the rank of `y` depends on sizes"), "{error}");

    let folder = folder();
    std::fs::write(folder.path().join("m.onnx"), file).unwrap();
    printed(folder.path(), "compile m.onnx -o m.anyshape");
    let text = printed(folder.path(), "run m.anyshape --at n=1 --at n=3");
    assert!(text.contains("y: f32[2] ") && text.contains("y: f32[3, 2] "), "{text}");
    printed(folder.path(), "verify m.onnx --at n=1 --at n=3");

    let graph = parse("anyshape 2\n%x: f32[n] = input x\noutput y = %x dropping 1");
    let error = call(&compile(&graph, &backends()[0]), &[vector(&scattered(2))]).unwrap_err();
    assert!(error.to_string().contains("cannot drop 1 leading axes"), "{error}");
}

#[test]
fn an_error_fits_a_screen() {
    let text = |message: String| Error::new(ErrorKind::Model, message).to_string();
    let wide = text(format!("node `a` {} never holds", "é".repeat(30_000)));
    assert!(wide.starts_with("node `a`") && wide.ends_with("never holds"));
    assert!(wide.chars().count() <= 600);
    for width in [5, 500] {
        let tall =
            text(format!("subject\n{}advice", format!("{}\n", "x".repeat(width)).repeat(99)));
        assert!(tall.starts_with("subject") && tall.ends_with("more lines\nadvice"), "{tall}");
        assert!(tall.lines().count() <= 24 && tall.len() <= 2400);
        assert_eq!(text(tall.clone()), tall);
    }
}
