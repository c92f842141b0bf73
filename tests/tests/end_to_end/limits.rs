//! What is far too large is refused, and what is merely long is compiled.

use anyshape::DType::F32;
use anyshape::{Backend, ErrorKind, Model, Options, Tensor};
use anyshape_onnx::write::Writer;
use anyshape_tests::{call, compile, inputs, parse};

use crate::cli::{folder, printed, refusal};

/// `step` adds the nodes from one value to the next.
fn chain(length: usize, step: impl Fn(Writer, usize, &str, &str) -> Writer) -> Vec<u8> {
    let start = Writer::new(21).input("v0", F32, "n").ints("zero", &[0]);
    let add = |writer, n| step(writer, n, &format!("v{n}"), &format!("v{}", n + 1));
    (0..length).fold(start, add).output(&format!("v{length}")).bytes()
}

fn load(file: &[u8]) -> anyshape::Result<Model> {
    Options::new().backend(Backend::Cranelift).load_bytes(file)
}

#[test]
fn a_chain_of_a_hundred_thousand_nodes_compiles_on_a_small_stack() {
    let file = chain(100_000, |writer, n, x, y| match n % 2 {
        0 => writer.op("Add", &format!("{x}, v0"), y),
        _ => writer.op("Abs", x, y),
    });
    let thread = std::thread::Builder::new().stack_size(1 << 20).spawn(move || load(&file));
    let model = thread.unwrap().join().unwrap().unwrap();
    let y = call(&model, &[Tensor::new(&[2], &[1f32, 2.0]).unwrap()]).unwrap();
    assert_eq!(y[0].as_slice::<f32>().unwrap(), [50_001.0, 100_002.0]);
}

#[test]
fn a_size_stays_small_through_many_slices() {
    let file = chain(40, |writer, n, x, y| {
        let writer = if n == 0 { writer.ints("start", &[1]).ints("end", &[-1]) } else { writer };
        writer.op("Slice", &format!("{x}, start, end"), y)
    });
    let model = load(&file).unwrap();
    for (length, expected) in [(82, &[40.0, 41.0][..]), (80, &[]), (3, &[]), (0, &[])] {
        let x = Tensor::from_fn(F32, &[length], |at| (at as f32).into()).unwrap();
        assert_eq!(call(&model, &[x]).unwrap()[0].as_slice::<f32>().unwrap(), expected);
    }
}

#[test]
fn ranks_and_sizes_that_grow_without_end_are_refused() {
    let axes = chain(1000, |writer, _, x, y| writer.op("Unsqueeze", &format!("{x}, zero"), y));
    let squares = chain(12, |writer, n, x, y| {
        writer
            .op("Shape", x, &format!("size{n}"))
            .op("Tile", &format!("{x}, size{n}"), &format!("tiled{n}"))
            .node("Concat", &format!("tiled{n}, v0"), y, &[("axis", 0.into())])
    });
    let error = load(&axes).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Model);
    assert!(error.to_string().contains("has 65 axes, and the limit is 64"), "{error}");

    // These sizes stay 0 for an empty input, so only a call can be refused.
    let (model, x) = (load(&squares).unwrap(), |n| [Tensor::new(&[n], &vec![1f32; n]).unwrap()]);
    assert_eq!(call(&model, &x(0)).unwrap(), x(0));
    let error = call(&model, &x(2)).unwrap_err();
    assert!(error.to_string().contains("a size within the model overflows"), "{error}");
}

#[test]
fn a_constant_larger_than_memory_is_refused() {
    let text = "anyshape 1\n %x: f32[n] = input x
        %all: f32[1000000000000000] = compute as cast(dim(i0), f32)\n %s = sin %all\n output y = %s";
    assert_eq!(load(text.as_bytes()).unwrap_err().kind(), ErrorKind::Memory);
}

#[test]
fn a_call_past_the_memory_limit_is_refused_and_the_model_goes_on() {
    let graph = parse(
        "%x: f32[n, 1] = input x\n %t = transpose %x axes [1, 0]\n %all = mul %x, %t
         %y = softmax %all\n output y = %y",
    );
    // The machine's own limit is below the four terabytes of the second.
    for (options, size) in [(Options::new().memory_limit(1 << 20), 600), (Options::new(), 1 << 20)]
    {
        let model = compile(&graph, &options);
        let error = call(&model, &inputs(&graph, &[size])).unwrap_err();
        assert!(error.kind() == ErrorKind::Memory && error.to_string().contains("the limit is"));
        assert!(call(&model, &inputs(&graph, &[100])).is_ok());
    }
    let folder = folder();
    printed(folder.path(), "run negate.onnx --at batch=10 --memory-limit 1KiB");
    let said = refusal(folder.path(), "run negate.onnx --at batch=100 --memory-limit 1KiB");
    assert!(said.contains("the limit is 1024"), "{said}");
}

#[test]
fn an_endless_loop_that_keeps_its_results_stops_at_the_limit() {
    let graph = parse(
        "%x: f32[n] = input x\n %times: i64[] = fill 9000000000000000000\n %yes: bool[] = fill true
         %endless = loop %times, %yes, %x carrying 0 {
           %i: i64[] = input i\n %x: f32[n] = input x\n %again: bool[] = fill true\n %y = neg %x
           output again = %again\n output y = %y
         }\n %all = result %endless 0\n output all = %all",
    );
    let model = compile(&graph, &Options::new().memory_limit(1 << 20));
    assert_eq!(call(&model, &inputs(&graph, &[3])).unwrap_err().kind(), ErrorKind::Memory);
}
