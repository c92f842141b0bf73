//! Stopping a run or a compile.

use std::time::Duration;

use anyshape::{Canceller, ErrorKind, Options, Tensor};
use anyshape_tests::{call, compile, inputs, parse};

/// The kind of error that `work`, which would not end, gives when another thread cancels it.
fn cancelled<T>(work: impl FnOnce() -> anyshape::Result<T>) -> Option<ErrorKind> {
    let canceller = Canceller::new();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(Duration::from_millis(50));
            canceller.cancel();
        });
        canceller.watch(work).err().map(|error| error.kind())
    })
}

#[test]
fn an_endless_loop_stops_and_the_model_goes_on() {
    let graph = parse(
        "%times: i64[] = input times
         %yes: bool[] = fill true
         %all = loop %times, %yes, %times carrying 1 {
           %iteration: i64[] = input iteration
           %last: i64[] = input last
           %again: bool[] = fill true
           output again = %again\n output last = %iteration
         }
         %y = result %all 0\n output y = %y",
    );
    let (model, scalar) =
        (compile(&graph, &Options::new()), |n: i64| Tensor::new(&[], &[n]).unwrap());
    assert_eq!(cancelled(|| call(&model, &[scalar(i64::MAX)])), Some(ErrorKind::Cancelled));
    assert_eq!(call(&model, &[scalar(5)]).unwrap(), [scalar(4)]);
}

#[test]
fn one_very_long_kernel_stops() {
    let graph = parse(
        "%a: f32[n, 1] = input a\n %b: f32[1, m] = input b
         %all = mul %a, %b\n %waves = sin %all\n %y = reduce %waves with max axes [1]
         output y = %y",
    );
    let (model, given) = (compile(&graph, &Options::new()), inputs(&graph, &[1 << 22, 1 << 20]));
    assert_eq!(cancelled(|| call(&model, &given)), Some(ErrorKind::Cancelled));
}

#[test]
fn a_compile_stops_and_only_while_it_is_watched() {
    let canceller = Canceller::new();
    canceller.cancel();
    let load = || Options::new().load("../examples/block.any").map(drop).map_err(|it| it.kind());
    assert_eq!([canceller.watch(load), load()], [Err(ErrorKind::Cancelled), Ok(())]);
}
