//! Which nodes share a kernel. Each program is also run.

use anyshape::Cpu;
use anyshape_graph::Stage;
use anyshape_passes::Device;
use anyshape_tests::checked::Checked;
use anyshape_tests::{
    backends, check_calls, compile, cpu_backends, gpus, inputs, optimized, parse,
};

/// `expected` has the operators of each kernel, without fills and broadcasts.
fn expect(body: &str, expected: &[&str]) {
    let head = "%x: f32[m, 32] = input x\n %w: f32[32, 32] = random seed 1 scale 0.2\n";
    let graph = parse(&format!("{head}{}\noutput y = %y", body.replace(';', "\n")));
    let fused = anyshape_passes::fuse(optimized(&graph).0, Device::Cpu);
    let kernels = fused.stages.iter().filter_map(|stage| {
        let Stage::Kernel(group) = stage else { return None };
        let names = group.nodes.iter().map(|&id| fused.graph[id].op.name());
        Some(
            names
                .filter(|name| !["fill", "broadcast"].contains(name))
                .collect::<Vec<_>>()
                .join(" "),
        )
    });
    assert_eq!(kernels.collect::<Vec<_>>(), expected, "{fused}");
    check_calls(
        &graph,
        &[backends(), gpus()].concat(),
        [0, 1, 20, 129].map(|m| inputs(&graph, &[m])),
    );
}

#[test]
fn an_epilogue_may_branch_and_join() {
    expect(
        "%p = matmul %x, %w; %s = sigmoid %p; %a = mul %p, %s; %y = add %a, %x",
        &["packed_matmul sigmoid mul add"],
    );
}

#[test]
fn an_epilogue_stores_a_value_that_escapes_and_stops_at_a_reduction() {
    expect(
        "%p = matmul %x, %w; %a = abs %p; %y = neg %a; output a = %a",
        &["packed_matmul abs neg"],
    );
    expect(
        "%p = matmul %x, %w; %r = mean %p axes [1]; %y = sub %p, %r",
        &["packed_matmul", "mean", "sub"],
    );
}

#[test]
fn nothing_is_computed_twice() {
    expect(
        "%e = exp %x; %t = reduce %e with max axes [0]; %y = div %e, %t",
        &["exp", "reduce", "div"],
    );
    expect(
        "%e = exp %x; %a = mul %e, %e; %b = add %a, %e; %y = reduce %b with add axes [1]",
        &["exp mul add reduce"],
    );
}

#[test]
fn views_cost_no_kernel() {
    expect("%t = transpose %x axes [1, 0]; %y = matmul %t, %x", &["transpose matmul"]);
    expect("%y: f32[2*m, 16] = reshape %x", &[]);
    expect("%a = abs %x; %y: f32[2*m, 16] = reshape %a", &["abs"]);
}

#[test]
fn a_left_operand_without_strides_is_gathered() {
    let shuffled = |order: &str| {
        format!(
            "%r: f32[m, 2, 2, 8] = reshape %x; %t = transpose %r axes [0, {order}]
            %f: f32[m, 32] = reshape %t; %y = matmul %f, %w"
        )
    };
    expect(&shuffled("2, 1, 3"), &["transpose reshape packed_matmul"]);
    // Gathering across the last axis is slower than a transpose in tiles.
    expect(&shuffled("3, 1, 2"), &["transpose", "packed_matmul"]);
}

#[test]
fn projections_that_are_cut_into_heads_are_one_matmul() {
    let body = "%v: f32[32, 16] = random seed 2 scale 0.2; %b: f32[16] = random seed 3 scale 1
        %p = matmul %x, %w; %q: f32[m, 2, 16] = reshape %p
        %r = matmul %x, %v; %s = add %b, %r; %k: f32[m, 1, 16] = reshape %s; %y = mul %q, %k";
    expect(body, &["packed_matmul add", "slice reshape slice reshape mul"]);
}

#[test]
fn a_map_of_a_broadcast_runs_on_the_small_tensor() {
    let body = "%r = mean %x axes [1]; %b: f32[m, 32] = broadcast %r; %e = exp %b; %y = mul %e, %x";
    expect(body, &["mean exp", "mul"]);
}

#[test]
fn a_long_sum_of_rows_has_two_stages() {
    expect("%a = abs %x; %y = reduce %a with add axes [0]", &["abs compute", "cast reduce cast"]);
}

#[test]
fn a_long_chain_is_cut() {
    let chain: String =
        (0..2000).map(|n| format!("%v{} = {} %v{n}\n", n + 1, ["abs", "neg"][n % 2])).collect();
    let graph = parse(&format!("%v0: f32[n] = input x\n{chain}output y = %v2000"));
    check_calls(&graph, &backends(), [inputs(&graph, &[19])]);
}

#[test]
fn a_classifier_computes_its_last_layer_for_one_token() {
    let text = "%x: f32[batch, seq, 8] = input x\n require seq >= 1
        %wq: f32[8, 8] = random seed 1 scale 1\n %wo: f32[8, 8] = random seed 2 scale 1
        %p = matmul %x, %wq\n %r: f32[batch, seq, 2, 4] = reshape %p\n %q = transpose %r axes [0, 2, 1, 3]
        %h: f32[batch, seq, 2, 4] = reshape %x
        %k = transpose %h axes [0, 2, 3, 1]\n %v = transpose %h axes [0, 2, 1, 3]
        %s = matmul %q, %k\n %w = softmax %s\n %m = matmul %w, %v
        %t = transpose %m axes [0, 2, 1, 3]\n %j: f32[batch, seq, 8] = reshape %t
        %o = matmul %j, %wo\n %sum = add %o, %x\n %normal = layer_norm %sum epsilon 0.1
        %y: f32[batch, 8] = compute %normal as $0[i0, seq - 1, i1]\n output y = %y";
    let graph = anyshape_tests::optimized(&anyshape_tests::parse(text)).0;
    let anchors = Vec::from_iter(graph.ids().filter(|&id| graph[id].op.is_anchor()));
    assert_eq!(anchors.len(), 4, "{}", graph.outline());
    assert!(anchors.iter().all(|&id| graph.shape(id).contains(&1.into())), "{}", graph.outline());
    anyshape_tests::check(text, [[2, 5], [1, 1], [0, 3], [1, 40]]);
}

#[test]
fn a_kernel_stores_several_values() {
    let sum = "%v: f32[m, 32] = input v; %s = add %x, %v; output s = %s";
    expect(&format!("{sum}; %y = layer_norm %s epsilon 0.001"), &["add layer_norm"]);
    expect(&format!("{sum}; %t = tanh %s; %y = mul %t, %v"), &["add tanh mul"]);
    // A reader at another index needs the whole sum first.
    expect(
        &format!("{sum}; %r: f32[m, 32] = compute %s as $0[i0, 31 - i1]; %y = mul %r, %s"),
        &["add", "compute mul"],
    );
}

#[test]
fn a_cheap_map_is_recomputed_and_a_dear_one_is_stored() {
    let readers = "%r = reduce %a with max axes [1]; %y = reduce %a with min axes [1]; output r = %r; output x = %x";
    expect(&format!("%a = abs %x; {readers}"), &["abs reduce", "abs reduce"]);
    expect(&format!("%a = exp %x; {readers}"), &["exp", "reduce", "reduce"]);
}

#[test]
fn producers_write_straight_into_a_concatenation() {
    let parts = "%p = matmul %x, %w; %a = abs %p; %n = rms_norm %a epsilon 0.001";
    expect(&format!("{parts}; %y = concat %n, %a axis 1"), &["packed_matmul abs", "rms_norm"]);
    // The input takes a copy, which computes no node.
    expect(
        &format!("{parts}; %e = exp %x; %y = concat %x, %n, %e, %n axis 1"),
        &["packed_matmul abs", "rms_norm", "", "exp"],
    );
}

#[test]
fn a_chain_of_matmuls_takes_the_cheaper_order() {
    let thin = "%d: f32[32, 2] = random seed 2 scale 1; %u: f32[2, 32] = random seed 3 scale 1";
    expect(&format!("{thin}; %p = matmul %x, %w; %y = matmul %p, %d"), &["packed_matmul"]);
    expect(
        &format!("{thin}; %p = matmul %x, %d; %y = matmul %p, %u"),
        &["packed_matmul", "packed_matmul"],
    );
}

#[test]
fn pointwise_layers_share_code_whatever_their_channels() {
    let plain = "strides [1, 1] dilations [1, 1] before [0, 0] groups 1";
    let mut text = String::from("%v0: f32[batch, 64, h, w] = input x\n");
    for layer in 1..=12 {
        let (last, filters) = (layer - 1, 64 * (layer + 1));
        text += &format!(
            "%w{layer}: f32[{filters}, {}, 1, 1] = random seed {layer} scale 0.1
            %c{layer}: f32[batch, {filters}, h, w] = conv %v{last}, %w{layer} {plain}
            %v{layer} = abs %c{layer}\n",
            64 * layer
        );
    }
    let graph = parse(&format!("{text}output y = %v12"));
    // Unshared, the layers and the two transposes would take 14. A smaller cache cuts their sums in more ways.
    let most = if Cpu::V4.runs_here() { 6 } else { 9 };
    for options in cpu_backends() {
        assert!(compile(&graph, &options).stats().kernels_compiled <= most);
    }
    check_calls(
        &graph,
        &cpu_backends(),
        [[1, 3, 5], [2, 9, 4]].map(|sizes| inputs(&graph, &sizes)),
    );
}

#[test]
fn a_costly_left_operand_is_not_unrolled_in_narrow_vectors() {
    let mut text = String::new();
    for part in 0..4 {
        text += &format!(
            "%x{part}: f32[m, 32] = input x{part}
            %t{part} = tanh %x{part}; %e{part} = erf %t{part}; %s{part} = sin %e{part}\n"
        );
    }
    text += "%c = concat %s0, %s1, %s2, %s3 axis 1; %w: f32[128, 32] = random seed 1 scale 0.2
        %y = matmul %c, %w; output y = %y";
    let graph = parse(&text.replace(';', "\n"));
    for cpu in [Cpu::V2, Cpu::Arm] {
        let size = Checked::new(&graph, cpu).largest_nest();
        assert!(size < 3000, "{size} values for {cpu}");
    }
    check_calls(&graph, &backends(), [1, 20].map(|m| inputs(&graph, &[m])));
}
