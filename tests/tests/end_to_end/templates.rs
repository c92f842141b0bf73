//! Each template at 0, 1, and either side of every edge of its tiles and blocks.

use anyshape::{Cpu, Options, Tensor};
use anyshape_graph::Stage;
use anyshape_passes::Device;
use anyshape_schedules::{Target, schedule};
use anyshape_tests::random::EDGES;
use anyshape_tests::{
    call, check, check_calls, checked, compile, difference, inputs, optimized, parse, targets,
};

/// [`EDGES`], and those of the blocks of rows.
fn rows() -> impl Iterator<Item = i64> {
    EDGES.iter().copied().chain([95, 96, 97, 255, 256, 257])
}

fn packed(depth: i64, cols: i64) -> String {
    format!(
        "%x: f32[m, {depth}] = input x
         %w: f32[{depth}, {cols}] = random seed 1 scale 0.1
         %b: f32[{cols}] = random seed 2 scale 1
         %p = matmul %x, %w
         %y = add %p, %b
         output y = %y"
    )
}

const BATCHED: &str = "
    %a: f32[batch, m, k] = input a
    %b: f32[batch, k, n] = input b
    %y = matmul %a, %b
    output y = %y";

pub const ATTENTION: &str = "
    %q: f32[heads, m, d] = input q
    %k: f32[heads, n, d] = input k
    %v: f32[heads, n, e] = input v
    %mask: f32[m, n] = input mask
    %kt = transpose %k axes [0, 2, 1]
    %p = matmul %q, %kt
    %s = add %p, %mask
    %w = softmax %s
    %y = matmul %w, %v
    output y = %y";

#[test]
fn matmul_with_packed_weights() {
    for (depth, cols) in
        [(1, 1), (7, 16), (33, 17), (16, 32), (9, 33), (20, 64), (17, 65), (8, 130), (0, 3)]
    {
        check(&packed(depth, cols), rows().map(|m| [m]));
    }
    for depth in [768, 769, 1537] {
        check(&packed(depth, 97), [[1], [14], [15], [100]]);
    }
}

#[test]
fn weights_that_fit_a_half_are_held_as_one() {
    for half in ["bf16", "f16"] {
        let narrowed = format!(
            "%h: {half}[700, 97] = random seed 1 scale 0.1\n %w: f32[700, 97] = cast %h\n %unused"
        );
        let graph = parse(
            &packed(700, 97).replace("%w: f32[700, 97]", &format!("{narrowed}: f32[700, 97]")),
        );
        // The same values, stored as f32.
        let widened = graph.rebuild(|new, id, _| {
            let is_cast = graph[id].op.name() == "cast";
            Ok(is_cast.then(|| {
                new.constant(
                    graph.with_outputs([id]).interpret(&inputs(&graph, &[0])).unwrap().remove(0),
                )
            }))
        });
        for graph in [widened.unwrap(), graph] {
            assert!(
                optimized(&graph)
                    .0
                    .outline()
                    .to_string()
                    .contains(&format!(" {half}[4, 350, 64] = weight"))
            );
            check_calls(
                &graph,
                &targets(),
                [1, 2, 3, 7, 14, 15, 100].map(|m| inputs(&graph, &[m])),
            );
            let inputs = inputs(&graph, &[3]);
            assert_eq!(
                difference(
                    &checked::run(&graph, Cpu::V4, &inputs),
                    &graph.interpret(&inputs).unwrap()
                ),
                None
            );
        }
    }
    assert!(
        optimized(&parse(&packed(700, 97)))
            .0
            .outline()
            .to_string()
            .contains(" f32[4, 700, 32] = weight")
    );
}

#[test]
fn attention_with_shared_heads_and_a_computed_causal_mask() {
    let text = "
        %q: f32[batch, 6, m, 16] = input q
        %k: f32[batch, 2, 1, n, 16] = input k
        %v: f32[batch, 2, 1, n, 8] = input v
        %kb: f32[batch, 2, 3, n, 16] = broadcast %k
        %vb: f32[batch, 2, 3, n, 8] = broadcast %v
        %kr: f32[batch, 6, n, 16] = reshape %kb
        %vr: f32[batch, 6, n, 8] = reshape %vb
        %kt = transpose %kr axes [0, 1, 3, 2]
        %seen: bool[m, n] = compute as cast(dim(select(i1 + m <= i0 + n, 1, 0)), bool)
        %zero: f32[] = fill 0
        %lowest: f32[] = fill -3.4e38
        %mask = select %seen, %zero, %lowest
        %p = matmul %q, %kt
        %s = add %p, %mask
        %w = softmax %s
        %y = matmul %w, %vr
        output y = %y";
    let fused = anyshape_passes::fuse(optimized(&parse(text)).0, Device::Cpu);
    let [Stage::Kernel(group)] =
        &fused.stages.iter().filter(|stage| matches!(stage, Stage::Kernel(_))).collect::<Vec<_>>()
            [..]
    else {
        panic!("the mask is stored:\n{fused}")
    };
    let nests = schedule(&fused.graph, group, Target::new(Cpu::V3, 8));
    assert!(
        nests[1].1.schedule.ends_with("packed once for 3 heads, masked keys at the ends skipped")
    );
    // With more queries than keys, the first have every key masked.
    check(text, [[2, 1, 9], [1, 2, 70], [1, 40, 40], [2, 33, 20], [1, 20, 530], [1, 1, 0]]);
}

#[test]
fn matmul_of_two_inputs() {
    let one_axis = rows().flat_map(|n| [[2, n, 5, 7], [1, 7, n, 5], [2, 5, 7, n]]);
    check(
        BATCHED,
        one_axis.chain([[0, 3, 3, 3], [1, 9, 768, 70], [2, 9, 769, 70], [1, 270, 1540, 33]]),
    );
}

#[test]
fn attention() {
    // The symbols are heads, m, d, n and e.
    let one_axis = rows()
        .take(25)
        .flat_map(|n| [[2, n, 8, 9, 8], [1, 5, n, 7, 3], [2, 3, 8, n, 8], [1, 7, 4, 5, n]]);
    check(ATTENTION, rows().flat_map(|n| [[2, 1, n, 9, 8], [1, 2, 8, n, 3], [2, 1, 3, 5, n]]));
    check(ATTENTION, one_axis.chain([511, 512, 513, 1025].map(|n| [2, 13, 4, n, 17])));
}

#[test]
fn attention_with_masked_rows_and_blocks() {
    let safe = ATTENTION.replace(
        "%y = matmul %w, %v",
        "%nan = ne %w, %w\n %zero: f32[] = fill 0\n %safe = select %nan, %zero, %w\n %y = matmul %safe, %v",
    );
    for graph in [parse(ATTENTION), parse(&safe)] {
        let calls = [f32::NEG_INFINITY, f32::MIN, f32::INFINITY, f32::NAN].map(|masked| {
            // By row: no key, the first block, the later blocks, one key, and every key.
            let spans = [0..0, 0..512, 512..1100, 700..701, 0..1100];
            let row = |span: &std::ops::Range<usize>| {
                (0..1100)
                    .map(|key| if span.contains(&key) { masked } else { 0.0 })
                    .collect::<Vec<_>>()
            };
            let mut inputs = inputs(&graph, &[2, 5, 4, 1100, 3]);
            inputs[3] =
                Tensor::new(&[5, 1100], &spans.iter().flat_map(row).collect::<Vec<_>>()).unwrap();
            inputs
        });
        check_calls(&graph, &targets(), calls);
    }
}

#[test]
fn softmax_and_norms_in_every_float_type() {
    for dtype in ["f32", "f64"] {
        let text = format!(
            "%x: {dtype}[m, n] = input x
             %a = softmax %x
             %b = layer_norm %x epsilon 0.01
             %c = rms_norm %x epsilon 0.01
             output a = %a\n output b = %b\n output c = %c"
        );
        check(&text, EDGES.iter().map(|&n| [3, n]).chain([[0, 4], [1, 5000]]));
    }
    for dtype in ["f16", "bf16"] {
        check(
            &format!("%x: {dtype}[m, n] = input x\n %a = softmax %x\n output a = %a"),
            [[2, 1], [3, 37]],
        );
    }
}

#[test]
fn a_norm_survives_a_large_mean() {
    let graph = parse("%x: f32[n] = input x\n %y = layer_norm %x epsilon 1e-12\n output y = %y");
    let x = Tensor::new(&[4], &[8192.0f32, 8194.0, 8192.0, 8194.0]).unwrap();
    for options in targets() {
        let y = call(&compile(&graph, &options), std::slice::from_ref(&x)).unwrap();
        assert_eq!(y[0].as_slice::<f32>().unwrap(), [-1.0, 1.0, -1.0, 1.0]);
    }
}

#[test]
fn matmul_in_other_types() {
    for dtype in ["f16", "bf16", "f64", "i32", "u8"] {
        check(&BATCHED.replace("f32", dtype), [[2, 3, 5, 19], [1, 1, 0, 2]]);
    }
    let edges = [[1, 1, 1, 1], [1, 7, 257, 33], [2, 193, 3, 65], [1, 0, 2, 9]];
    for dtype in ["f64", "i32", "u64"] {
        check(&BATCHED.replace("f32", dtype), edges);
    }
}

#[test]
fn matmul_of_two_inputs_of_bytes() {
    let text = "%x: f32[2, m, k] = input x\n %z: f32[2, n, k] = input z\n %c: f32[] = fill 130
        %wide = mul %x, %c\n %a: u8[2, m, k] = cast %wide
        %tall = mul %z, %c\n %t: i8[2, n, k] = cast %tall
        %b = transpose %t axes [0, 2, 1]\n %y = matmul %a, %b\n output y = %y";
    check(text, [[1, 1, 1], [7, 0, 3], [5, 18, 33], [2, 3075, 2], [15, 7, 65]]);
}

#[test]
fn matmul_by_a_vector() {
    let text =
        "%a: f32[m, k] = input a\n %b: f32[k, 1] = input b\n %y = matmul %a, %b\n output y = %y";
    check(text, [[1, 0], [3, 1], [17, 33], [2, 1600]]);
}

#[test]
fn the_first_few_of_a_sort() {
    for (dtype, order) in [("f32", "descending"), ("f32", ""), ("i64", ""), ("u8", "descending")] {
        // The quotients have ties, both zeros, both infinities and NaN.
        let text = format!(
            "%x: f32[2, n] = input x\n %wanted: f32[k] = input wanted\n require k <= n
            %whole = round %x\n %down = floor %x\n %odd = div %whole, %down\n %both = concat %odd, %x axis 0
            %keys: {dtype}[4, n] = cast %both\n %all = sort %keys {order}
            %y: i64[4, k] = slice %all starts [0, 0] steps [1, 1]\n output y = %y"
        );
        let fused = anyshape_passes::fuse(optimized(&parse(&text)).0, Device::Cpu).to_string();
        assert!(fused.contains("top_k"), "{fused}");
        check(
            &text,
            [[0, 0], [5, 0], [1, 1], [17, 2], [32, 32], [33, 33], [90, 7], [1100, 34], [2100, 300]],
        );
        // Rows that are known to be short are selected from.
        let short =
            text.replace("require k <= n", "require k <= n\n require k <= 16\n require n <= 256");
        check(&short, [[0, 0], [5, 0], [1, 1], [17, 2], [16, 16], [64, 4], [256, 16]]);
    }
}

#[test]
fn scans_down_columns() {
    for (dtype, op) in [("f32", "add"), ("f16", "max"), ("i64", "add")] {
        let text = format!(
            "%x: {dtype}[2, m, n] = input x\n %t = transpose %x axes [0, 2, 1]\n %s = scan %t with {op}
            %y = transpose %s axes [0, 2, 1]\n output y = %y"
        );
        let fused = anyshape_passes::fuse(optimized(&parse(&text)).0, Device::Cpu).to_string();
        assert!(fused.contains("outer_scan") && !fused.contains("transpose"), "{fused}");
        check(&text, [[0, 3], [3, 0], [1, 1], [40, 17], [2, 4200]]);
    }
}

#[test]
fn loads_with_a_small_step() {
    for (dtype, step) in [("f32", 2), ("f32", 3), ("f64", 4), ("i64", 2), ("f32", -1), ("f64", -1)]
    {
        let (length, start) = if step < 0 { (1, "n - 1") } else { (step, "0") };
        let graph = parse(&format!(
            "%n: f32[n] = input n\n %x: {dtype}[2, {length}*n - {length} + 1] = input x
            %y: {dtype}[2, n] = slice %x starts [0, {start}] steps [1, {step}]\n output y = %y"
        ));
        check_calls(&graph, &targets(), [1, 15, 16, 17, 40].map(|n| inputs(&graph, &[n])));
    }
}

#[test]
fn maps_transposes_and_reductions() {
    let text = "
        %x: f32[m, n] = input x
        %t = transpose %x axes [1, 0]
        %r = reduce %x with add axes [1]
        %c = reduce %x with max axes [0]
        %a = abs %x
        output t = %t\n output r = %r\n output c = %c\n output a = %a";
    check(text, rows().flat_map(|n| [[n, 19], [19, n]]).chain([[1, 4095], [1, 4096], [2, 4097]]));
}

#[test]
fn sort_is_stable_and_puts_nan_last() {
    let graph = parse(
        "%x: f32[n] = input x\n %a = sort %x\n %d = sort %x descending\n output a = %a\n output d = %d",
    );
    let x = Tensor::new(&[6], &[1.0, f32::NAN, -1.0, 1.0, f32::INFINITY, f32::NAN]).unwrap();
    for options in targets() {
        let orders = call(&compile(&graph, &options), std::slice::from_ref(&x)).unwrap();
        assert_eq!(orders[0].as_slice::<i64>().unwrap(), [2, 0, 3, 4, 1, 5]);
        assert_eq!(orders[1].as_slice::<i64>().unwrap(), [1, 5, 4, 0, 3, 2]);
    }
    check("%x: i64[m, n] = input x\n %y = sort %x\n output y = %y", rows().map(|n| [2, n]));
}

#[test]
fn long_rows_sort_as_short_ones_do() {
    for dtype in ["bool", "i8", "u16", "i32", "i64", "u64", "f16", "f32", "f64"] {
        // The quotients have ties, both zeros, both infinities and NaN.
        let text = format!(
            "%x: f32[2, n] = input x\n %whole = round %x\n %down = floor %x\n %odd = div %whole, %down
            %less = sub %down, %x\n %few = mul %odd, %less\n %both = concat %odd, %few, %whole axis 0
            %keys: {dtype}[6, n] = cast %both\n %up = sort %keys\n %back = sort %keys descending
            output up = %up\n output back = %back"
        );
        check(&text, [0, 7, 8, 31, 32, 64, 301].map(|n| [n]));
    }
}

#[test]
fn kth_agrees_with_sorting() {
    for dtype in ["f16", "f32", "f64"] {
        // Rounding makes ties, and the quotients have both infinities and NaN.
        let text = format!(
            "%x: {dtype}[2, n] = input x
            %ranks: i64[6] = dims [0, n/2, min(n/2 + 1, n - 1), n - 1, n/3, n/3]
            %whole = round %x\n %down = floor %x\n %odd = div %whole, %down
            %a = kth %x, %ranks\n %b = kth %odd, %ranks\n output a = %a\n output b = %b"
        );
        check(&text, [1, 2, 15, 16, 17, 300].map(|n| [n]));
    }
}

#[test]
fn long_reductions_to_a_few_results() {
    let text = "%x: f32[2, m, n] = input x\n %ints: i32[2, m, n] = cast %x
        %mean = mean %x axes [1, 2]\n %most = reduce %x with max axes [0, 1, 2]
        %sum = reduce %ints with add axes [1, 2]
        output mean = %mean\n output most = %most\n output sum = %sum";
    check(text, [[0, 3], [3, 0], [1, 1], [1, 8192], [2, 8193], [50, 7]]);
}

#[test]
fn blocked_templates_stay_inside_their_buffers() {
    let cases: [(&str, &[i64]); 5] = [
        (&packed(769, 97), &[15]),
        (&packed(40, 97), &[97]),
        (BATCHED, &[2, 7, 769, 33]),
        (ATTENTION, &[2, 13, 3, 513, 33]),
        (ATTENTION, &[2, 97, 17, 5, 3]),
    ];
    for (text, syms) in cases {
        let graph = parse(text);
        let inputs = inputs(&graph, syms);
        for &cpu in Cpu::ALL {
            assert_eq!(
                difference(&checked::run(&graph, cpu, &inputs), &graph.interpret(&inputs).unwrap()),
                None
            );
        }
    }
}

#[test]
fn results_do_not_depend_on_the_number_of_threads() {
    let graph = parse(include_str!("../../../examples/block.any"));
    let inputs = inputs(&graph, &[3, 211]);
    let results =
        [1, 2, 5, 64].map(|n| call(&compile(&graph, &Options::new().threads(n)), &inputs).unwrap());
    assert!(results.iter().all(|result| *result == results[0]));
}

#[test]
fn attention_skips_masked_keys_at_both_ends_with_the_same_bits() {
    let text = |mask: &str| {
        format!(
            "%q: f32[m, 8] = input q\n %k: f32[8, n] = input k\n %v: f32[n, 8] = input v
             %y = attention %q, %k, %v score if(i1 >= 60*i0 + {mask} and i1 <= 60*i0 + 700, $0[i0, i1], f32(-inf))
             output y = %y"
        )
    };
    anyshape_tests::check(&text("70"), [[3, 300], [26, 1700]]);
    // Two queries take the template that skips nothing.
    let graph = anyshape_tests::parse(&text("600"));
    let model = anyshape_tests::compile(&graph, &anyshape::Options::new());
    let mut inputs = anyshape_tests::inputs(&graph, &[3, 1100]);
    let many = anyshape_tests::call(&model, &inputs).unwrap();
    inputs[0] =
        anyshape::Tensor::new(&[2, 8], &inputs[0].as_slice::<f32>().unwrap()[..16]).unwrap();
    assert_eq!(
        anyshape_tests::call(&model, &inputs).unwrap()[0].as_bytes(),
        &many[0].as_bytes()[..64]
    );
}

#[test]
fn skipping_products_with_zeros_changes_no_bit() {
    use anyshape_tests::{call, compile, inputs, optimized, parse, targets};
    let graph = parse(
        "%x: f32[m, 3100] = input x\n %zero: f32[] = fill 0\n %w: f32[3100, 130] = random seed 1 scale 0.1
         %r = max %x, %zero\n %y = matmul %r, %w\n output y = %y",
    );
    let skips = |op: &anyshape_graph::Op| {
        matches!(
            op,
            anyshape_graph::Op::Physical(anyshape_graph::Physical::PackedMatMul {
                skips_zeros: true,
                ..
            })
        )
    };
    let packed = optimized(&graph).0;
    assert!(packed.ids().any(|id| skips(&packed[id].op)));
    for (options, rows) in targets().iter().zip([1, 5, 40].into_iter().cycle()) {
        let (model, dense) = (compile(&graph, options), inputs(&graph, &[2 * rows]).remove(0));
        // Every other row is sparse, so a block of all rows is not, and a block of only those is.
        let value = |at: usize| {
            if (at / 3100).is_multiple_of(2) && !at.is_multiple_of(9) {
                (-1f32).into()
            } else {
                dense.get(at)
            }
        };
        let mixed = anyshape::Tensor::from_fn(dense.dtype(), dense.shape(), value).unwrap();
        let even = |x: &anyshape::Tensor| {
            x.as_bytes().chunks(4 * x.shape()[1]).step_by(2).collect::<Vec<_>>().concat()
        };
        let sparse =
            anyshape::Tensor::from_bytes(dense.dtype(), &[rows as usize, 3100], &even(&mixed))
                .unwrap();
        assert_eq!(
            call(&model, &[sparse]).unwrap()[0].as_bytes(),
            even(&call(&model, &[mixed]).unwrap()[0])
        );
    }
}

#[test]
fn a_sum_across_many_planes() {
    let text = "%x: f32[2, c, n] = input x\n %y = reduce %x with add axes [1]\n output y = %y";
    check(text, [[0, 5], [17, 1], [40, 1030], [300, 33]]);
}
