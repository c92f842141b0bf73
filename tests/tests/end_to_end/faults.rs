//! Data that is unfit for a node is an error that names it, and the model stays usable.

use anyshape::{ErrorKind, Options, Tensor};
use anyshape_tests::{
    backends, call, check, check_calls, compile, inputs, parse, simulator, targets,
};

/// Runs `text`, whose last input is `i64[n]`, with one `bad` element at each of several places.
fn expect(text: &str, bad: i64, message: &str) {
    let graph = parse(text);
    for model in targets().iter().chain([&simulator()]).map(|options| compile(&graph, options)) {
        for (count, place) in [(1, 0), (16, 15), (19, 17), (40_000, 39_990)] {
            let (mut given, mut values) = (inputs(&graph, &[count as i64]), vec![1i64; count]);
            let last = given.len() - 1;
            values[place] = bad;
            given[last] = Tensor::new(&[count], &values).unwrap();
            let error = call(&model, &given).unwrap_err();
            assert_eq!((error.kind(), &*error.to_string()), (ErrorKind::Inputs, message));
            // Lanes beyond the end hold zero, which must not count as a fault.
            given[last] = Tensor::new(&[count], &vec![1i64; count]).unwrap();
            assert!(call(&model, &given).is_ok());
        }
    }
}

#[test]
fn an_index_out_of_range() {
    for shape in ["3", "3, 20"] {
        let text = format!(
            "%t: f32[{shape}] = input t\n %i: i64[n] = input i\n %y = gather %t, %i axis 0 @\"pick\"\n output y = %y"
        );
        for bad in [3, -4, i64::MAX, i64::MIN] {
            expect(
                &text,
                bad,
                &format!("node `pick` failed: index {bad} is out of range for an axis of size 3"),
            );
        }
    }
}

#[test]
fn a_scatter_out_of_range() {
    let text = "%t: f32[3] = input t\n %u: f32[n] = input u\n %i: i64[n] = input i\n %r: i64[n, 1] = reshape %i
                %y = scatter %t, %r, %u @\"put\"\n output y = %y";
    expect(text, 7, "node `put` failed: index 7 is out of range for an axis of size 3");
}

#[test]
fn an_integer_division_by_zero() {
    for op in ["div", "rem"] {
        let text = format!(
            "%a: i64[n] = input a\n %b: i64[n] = input b\n %y = {op} %a, %b @\"share\"\n output y = %y"
        );
        expect(&text, 0, "node `share` failed: integer division by zero");
    }
}

#[test]
fn a_reshape_that_does_not_divide() {
    let graph =
        parse("%x: f32[n] = input x\n %y: f32[n/4, 4] = reshape %x @\"fold\"\n output y = %y");
    let model = compile(&graph, &Options::new());
    let message = call(&model, &inputs(&graph, &[6])).unwrap_err().to_string();
    assert!(
        message.contains("`fold`") && message.contains("`x` axis 0") && message.contains('6'),
        "{message}"
    );
    assert_eq!(call(&model, &inputs(&graph, &[8])).unwrap()[0].shape(), [2, 4]);
}

#[test]
fn a_size_that_is_divided_by_zero() {
    for node in [
        "f32[1] = slice %x starts [mod(n, m)] steps [1]",
        "f32[mod(n, m)] = slice %x starts [0] steps [1]",
        "f32[n] = compute %x as $0[mod(n, m)]",
        "f32[n] = compute %x as if(i0 < mod(n, m), $0[i0], f32(0))",
        "f32[n] = compute %x as reduce(add, i1 < mod(n, m): $0[i1])",
    ] {
        let graph = parse(&format!(
            "%x: f32[m] = input x\n %z: f32[n] = input z\n %y: {node} @\"share\"
             %total = reduce %y with add axes [0]\n output total = %total"
        ));
        let model = compile(&graph, &Options::new());
        let error = call(&model, &inputs(&graph, &[0, 5])).unwrap_err();
        assert!(error.to_string().contains("`share`"), "{node}: {error}");
        check_calls(&graph, &backends(), [inputs(&graph, &[3, 5])]);
    }
    let tested = "%x: f32[m] = input x\n %z: f32[n] = input z
        %y: f32[n] = compute %x as if(m > 0 and i0 < mod(n, m), $0[i0], f32(0))\n output y = %y";
    check(tested, [[0, 5], [3, 5]]);
}

#[test]
fn a_tensor_too_large_for_memory() {
    let graph = parse("%x: f32[n, 0] = input x\n %y: f32[n, n] = fill 1\n output y = %y");
    let model = compile(&graph, &Options::new());
    for n in [1 << 30, 1 << 62] {
        assert_eq!(call(&model, &inputs(&graph, &[n])).unwrap_err().kind(), ErrorKind::Memory);
    }
}
