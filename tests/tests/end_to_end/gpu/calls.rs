//! What surrounds the kernels: failures, control flow, state, tensors on the device, and graphs.

use anyshape::{ErrorKind, Options, Tensor};
use anyshape_tests::{call, check_calls, compile, difference, gpus, inputs, parse, simulator};

const BLOCK: &str = include_str!("../../../../examples/block.any");

#[test]
fn a_signature_that_repeats_is_one_graph_launch() {
    let graph = parse(BLOCK);
    let model = compile(&graph, &simulator());
    let mut launches = Vec::new();
    for (scale, seq) in [(1.0, 5), (2.0, 5), (3.0, 5), (1.0, 4), (4.0, 5)] {
        let x = inputs(&graph, &[1, seq]).remove(0);
        let x =
            [Tensor::from_fn(x.dtype(), x.shape(), |n| (x.get(n).to_f64() * scale).into())
                .unwrap()];
        assert_eq!(difference(&call(&model, &x).unwrap(), &graph.interpret(&x).unwrap()), None);
        launches.push(model.stats().graph_launches);
    }
    assert_eq!(launches, [0, 1, 2, 2, 3]);
    let kept = model.stats().workspace_bytes;
    call(&model, &inputs(&graph, &[1, 5])).unwrap();
    assert!(kept > 0 && model.stats().workspace_bytes == kept);
}

#[test]
fn tensors_may_stay_on_the_device() {
    let graph = parse(BLOCK);
    let [ours, other, cpu] =
        [simulator(), simulator(), Options::new()].map(|it| compile(&graph, &it));
    let x = inputs(&graph, &[2, 3]).remove(0);
    let y = ours.run_on_device([("x", ours.upload(&x).unwrap())]).unwrap()["y"].clone();
    assert_eq!((y.is_on_device(), y.len(), &*y.to_string()), (true, 384, "f32[2, 3, 64] on a GPU"));
    let once = call(&ours, std::slice::from_ref(&x)).unwrap();
    assert!(!once[0].is_on_device() && !cpu.upload(&y).unwrap().is_on_device());
    assert_eq!(y.as_slice::<f32>().unwrap(), once[0].as_slice::<f32>().unwrap());

    let twice = graph.interpret(&once).unwrap();
    for model in [&ours, &other, &cpu] {
        assert_eq!(difference(&call(model, std::slice::from_ref(&y)).unwrap(), &twice), None);
    }
    let mut room = vec![0f32; 400];
    assert_eq!(ours.run_into([("x", x)], [("y", (&mut room).into())]).unwrap(), [[2, 3, 64]]);
    drop(ours);
    assert_eq!(y.to_host().unwrap().as_slice::<f32>().unwrap(), &room[..384]);
}

#[test]
fn concurrent_calls_keep_apart() {
    let graph = parse(BLOCK);
    let model = compile(&graph, &simulator());
    std::thread::scope(|scope| {
        for seq in 1..=4 {
            let (model, given) = (&model, inputs(&graph, &[1, seq]));
            let expected = graph.interpret(&given).unwrap();
            scope.spawn(move || {
                (0..3).for_each(|_| {
                    assert_eq!(difference(&call(model, &given).unwrap(), &expected), None)
                })
            });
        }
    });
}

#[test]
fn loops_branches_and_sizes_from_data() {
    let graph = parse(
        "%x: f32[n] = input x
         %times: i64[] = input times
         %yes: bool[] = fill true
         %doubling = loop %times, %yes, %x, %x carrying 1 {
           %iteration: i64[] = input iteration
           %so_far: f32[length] = input so_far
           %x: f32[n] = input x
           %three: i64[] = fill 2
           %again = lt %iteration, %three
           %longer = concat %so_far, %so_far axis 0
           %factor: f32[] = cast %iteration
           %scaled = mul %x, %factor
           output again = %again\n output so_far = %longer\n output scaled = %scaled
         } -> (f32[total], f32[steps, n])
         %long = result %doubling 0
         %stacked = result %doubling 1
         %count = bind %times as count
         %zeros: f32[count] = fill 0
         %choice = if %long, %long when total > 4 {
           %a: f32[total] = input a
           %y = neg %a
           output y = %y
         } else {
           %a: f32[total] = input a
           output y = %a
         }
         %y = result %choice 0
         output y = %y\n output stacked = %stacked\n output zeros = %zeros",
    );
    let given =
        |[n, times]: [i64; 2]| vec![inputs(&graph, &[n]).remove(0), Tensor::scalar(times.into())];
    check_calls(&graph, &[simulator()], [[0, 2], [1, 0], [1, 1], [3, 2], [70, 9]].map(given));
}

#[test]
fn a_full_device_is_an_error_and_the_model_goes_on() {
    let graph = parse("%x: f32[n, 0] = input x\n %y: f32[n, n] = fill 1\n output y = %y");
    let model = compile(&graph, &simulator());
    let error = call(&model, &inputs(&graph, &[1 << 16])).unwrap_err();
    let message = "out of GPU memory: cannot allocate 17179869184 bytes";
    assert_eq!((error.kind(), &*error.to_string()), (ErrorKind::Memory, message));
    assert_eq!(call(&model, &inputs(&graph, &[1])).unwrap()[0].as_slice::<f32>().unwrap(), [1.0]);
}

#[test]
fn the_first_failure_is_reported_and_later_kernels_survive_it() {
    let graph = parse(
        "%table: f32[3, 8] = input table
         %i: i64[n] = input i
         %rows = gather %table, %i axis 0 @\"first\"
         %weights = softmax %rows
         %y = gather %weights, %i axis 0 @\"second\"
         output y = %y",
    );
    let (model, table) = (compile(&graph, &simulator()), inputs(&graph, &[0]).remove(0));
    let run = |index: i64| call(&model, &[table.clone(), Tensor::new(&[2], &[0, index]).unwrap()]);
    let message = |node, index, size| {
        format!("node `{node}` failed: index {index} is out of range for an axis of size {size}")
    };
    assert_eq!(run(1 << 40).unwrap_err().to_string(), message("first", 1i64 << 40, 3));
    assert_eq!(run(2).unwrap_err().to_string(), message("second", 2, 2));
    assert!(run(1).is_ok());
}

#[test]
fn a_loop_that_never_ends_early_runs_ahead_of_the_device() {
    let graph = parse(
        "%x: f32[n] = input x
         %times: i64[] = input times
         %yes: bool[] = fill true
         %turning = loop %times, %yes, %x carrying 1 {
           %iteration: i64[] = input iteration
           %so_far: f32[n] = input so_far
           %again: bool[] = fill true
           %next = cos %so_far
           output again = %again\n output so_far = %next\n output each = %iteration
         } -> (f32[n], i64[steps])
         %y = result %turning 0\n %steps = result %turning 1
         output y = %y\n output steps = %steps",
    );
    let given = |times: i64| vec![inputs(&graph, &[3]).remove(0), Tensor::scalar(times.into())];
    check_calls(&graph, &gpus(), [0, 1, 2, 200].map(given));
}

#[test]
fn a_gpu_finds_attention_however_its_factors_are_scaled() {
    let text =
        "%q: f16[2, m, 16] = input q\n %k: f16[2, n, 16] = input k\n %v: f16[2, n, 16] = input v
         %quarter: f16[] = fill 0.25\n %half = sqrt %quarter\n %four: f16[] = fill 4
         %qs = mul %q, %half\n %ks = div %k, %four\n %kt = transpose %ks axes [0, 2, 1]
         %p = matmul %qs, %kt\n %w = softmax %p\n %y = matmul %w, %v\n output y = %y";
    let graph = parse(text);
    check_calls(&graph, &gpus(), [[1, 5], [70, 130]].map(|syms| inputs(&graph, &syms)));
    let model = compile(&graph, &simulator());
    let steps = &model.artifact().unwrap().image.targets[0].procedure.steps;
    assert!(
        steps.len() == 1 && format!("{steps:?}").contains("in f16; keys copied 16"),
        "{steps:?}"
    );
}
