//! Sizes from data, If and Loop.

use anyshape::{Options, Tensor};
use anyshape_passes::Device;
use anyshape_tests::{backends, call, check_calls, compile, inputs, optimized, parse};

fn scalar(n: i64) -> Tensor {
    Tensor::new(&[], &[n]).unwrap()
}

const COUNTED: &str = "
    %x: f32[n] = input x
    %k: i64[] = input k
    %early = exp %x
    %bound = bind %k as count
    require count >= 0 and count <= n
    %head: f32[count] = slice %early starts [0] steps [1]
    %y = softmax %head
    %total = reduce %early with add axes [0]
    output y = %y\n output total = %total";

#[test]
fn a_size_from_data_costs_a_plan_and_no_compile() {
    let graph = parse(COUNTED);
    let given = |n, k| vec![inputs(&graph, &[n]).remove(0), scalar(k)];
    check_calls(&graph, &backends(), [given(5, 0), given(5, 5), given(40, 33), given(0, 0)]);

    let model = compile(&graph, &Options::new());
    let kernels = model.stats().kernels_compiled;
    for k in [3, 4, 3] {
        assert_eq!(call(&model, &given(9, k)).unwrap()[0].shape(), [k as usize]);
    }
    // The first segment does not depend on `count`.
    assert_eq!((model.stats().plan_misses, model.stats().kernels_compiled), (3, kernels));
    assert!(call(&model, &given(9, 10)).unwrap_err().to_string().contains("count = 10"));
}

#[test]
fn a_carried_value_grows_and_branches_differ_in_size() {
    let graph = parse(
        "%x: f32[n] = input x
         %times: i64[] = input times
         %yes: bool[] = fill true
         %doubling = loop %times, %yes, %x carrying 1 {
           %iteration: i64[] = input iteration
           %so_far: f32[length] = input so_far
           %again: bool[] = fill true
           %negated = neg %so_far
           %longer = concat %so_far, %negated axis 0
           %peak = reduce %so_far with max axes [0]
           output again = %again\n output so_far = %longer\n output peak = %peak
         } -> (f32[total], f32[rounds, 1])
         %long = result %doubling 0
         %peaks = result %doubling 1
         %choice = if %long, %long when total > 4 {
           %a: f32[total] = input a
           %head: f32[4] = slice %a starts [1] steps [1]
           output y = %head
         } else {
           %a: f32[total] = input a
           output y = %a
         }
         %y = result %choice 0
         output y = %y\n output peaks = %peaks",
    );
    let given = |(n, times)| vec![inputs(&graph, &[n]).remove(0), scalar(times)];
    check_calls(&graph, &backends(), [(1, 0), (1, 2), (3, 1), (5, 6), (0, 3), (2, -1)].map(given));
}

#[test]
fn branches_fuse_and_share_their_packed_weights() {
    let branch = |f| {
        format!(
            "%a: f32[m, 40] = input a\n %w: f32[40, 40] = random seed 1 scale 0.1\n %p = matmul %a, %w\n %y = {f} %p\n output y = %y"
        )
    };
    let (first, second) = (branch("tanh"), branch("abs"));
    let graph = parse(&format!(
        "%x: f32[m, 40] = input x\n %c = if %x, %x when m == 1 {{\n{first}\n}} else {{\n{second}\n}}\n %y = result %c 0\n output y = %y"
    ));
    let (main, setup) = optimized(&graph);
    assert_eq!(setup.graph.outputs().len(), 1);
    assert_eq!(anyshape_passes::fuse(main, Device::Cpu).to_string().matches("kernel ").count(), 2);
    check_calls(&graph, &backends(), [1, 2, 30].map(|m| inputs(&graph, &[m])));
}
