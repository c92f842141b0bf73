//! The element types of 8 bits or fewer, which kernels must convert as the interpreter does.

use anyshape::{DType, Tensor};
use anyshape_core::Scalar;
use anyshape_graph::Graph;
use anyshape_tests::{backends, call, compile, parse, simulator};

fn narrow_types() -> impl Iterator<Item = DType> {
    DType::ALL.iter().copied().filter(|dtype| dtype.is_narrow())
}

fn assert_exact(text: &str, inputs: &[Tensor]) {
    let graph = parse(text);
    let expected = graph.interpret(inputs).unwrap();
    for options in backends().into_iter().chain([simulator()]) {
        let ours = call(&compile(&graph, &options), inputs).unwrap();
        for (ours, expected) in ours.iter().zip(&expected) {
            assert_eq!((ours.dtype(), ours.shape()), (expected.dtype(), expected.shape()));
            for (at, (a, b)) in ours.scalars().zip(expected.scalars()).enumerate() {
                let are_nan = a.to_f64().is_nan() && b.to_f64().is_nan();
                assert!(a == b || are_nan, "{} {at} is {a}, not {b}, with {options:?}", a.dtype());
            }
        }
    }
}

#[test]
fn every_code_and_every_tie_converts_exactly() {
    for dtype in narrow_types() {
        // The unused bits of a byte are set too.
        let codes = Tensor::from_bytes(dtype, &[256], &Vec::from_iter(0..=255)).unwrap();
        let values = || (0..256).map(|at| codes.get(at).to_f64() as f32);
        let ties = values().zip(values().skip(1)).map(|(a, b)| a / 2.0 + b / 2.0);
        let beyond = values().flat_map(|x| [x * 1.04, x * 1.5, -x]);
        let floats = values().chain(ties).chain(beyond).chain([f32::INFINITY, f32::MIN, 0.0]);
        let floats: Vec<f32> = floats.flat_map(|x| [x.next_down(), x, x.next_up()]).collect();
        let text = format!(
            "%codes: {dtype}[n] = input codes
             %x: f32[m] = input x
             %values: f32[n] = cast %codes
             %whole: i32[n] = cast %codes
             %rounded: {dtype}[m] = cast %x
             %ints: i32[m] = cast %x
             %wrapped: {dtype}[m] = cast %ints
             output values = %values
             output whole = %whole
             output rounded = %rounded
             output wrapped = %wrapped"
        );
        assert_exact(&text, &[codes, Tensor::new(&[floats.len()], &floats).unwrap()]);
    }
}

#[test]
fn narrow_elements_are_moved_and_chosen() {
    for dtype in [DType::F8E4M3FNUZ, DType::I4] {
        let text = format!(
            "%x: {dtype}[n, 3] = input x
             %at: i64[k] = input at
             %row: {dtype}[1, 3] = constant [-2, 0, 3]
             %all = concat %x, %row axis 0
             %picked = gather %all, %at axis 0
             %less = lt %picked, %row
             %least = select %less, %picked, %row
             %y = transpose %least axes [1, 0]
             output y = %y"
        );
        let x = Tensor::from_fn(dtype, &[5, 3], |at| Scalar::from(at as i64 - 8)).unwrap();
        assert_exact(&text, &[x, Tensor::new(&[4], &[4i64, -1, 0, 2]).unwrap()]);
    }
}

#[test]
fn narrow_types_have_no_arithmetic() {
    for line in ["add %x, %x", "exp %x", "matmul %x, %x", "softmax %x", "neg %x"] {
        let text = format!("anyshape 1\n%x: f8e5m2[2, 2] = input x\n%y = {line}\noutput y = %y");
        let error = Graph::parse(&text).err().expect(line).to_string();
        assert!(error.contains("is not defined for"), "{error}");
    }
}
