//! Packed tokens, with every spelling of a mask, and the batcher that is built on them.

use std::time::Duration;

use anyshape::Target;
use anyshape::{ErrorKind, Options, Precision};
use anyshape_core::{DType, Tensor};
use anyshape_graph::Graph;
use anyshape_passes::{Padding, pack_tokens};
use anyshape_targets::Cpu;
use anyshape_tests::{backends, call, check_calls, compile, difference, gpus, parse, sweep_size};

use crate::gpu::executed::{instructions_in, on_emulator};
use crate::gpu::{always_skipping, ptx_of};

/// Each defines `%s{n}`, the masked scores `[b, 2, s, s]`, from the products `%p{n}`.
const MASKS: [&str; 9] = [
    "%s# = add %p#, %least",
    "%s# = add %p#, %minus_infinity",
    "%s# = add %p#, %old",
    "%s# = select %real, %p#, %lowest",
    "%t# = tanh %p#; %u# = add %t#, %bias; %s# = add %u#, %least",
    "%t# = and %real, %causal; %s# = select %t#, %p#, %lowest",
    "%t# = and %real, %window; %s# = select %t#, %p#, %lowest",
    "%t# = and %real, %real_query; %s# = select %t#, %p#, %lowest",
    // Terms from a table of relative positions, for the queries and for the keys.
    "%wt#: f32[2, 16, 5] = random seed 5 scale 0.3; %wb#: f32[b, 2, 16, 5] = broadcast %wt#
     %qt# = matmul %q#, %wb#; %kp# = matmul %k#, %wb#
     %near#: f32[b, 2, s, s] = compute %qt#, %kp# as add($0[i0, i1, i2, min(max(i2 - i3 + 2, 0), 4)], $1[i0, i1, i3, min(max(i3 - i2 + 2, 0), 4)])
     %t# = add %p#, %near#; %s# = select %real, %t#, %lowest",
];

const MEAN: &str =
    "%w: f32[b, s, 1] = reshape %mf; %hw = mul %h2, %w; %sum = reduce %hw with add axes [1]
    %count = reduce %w with add axes [1]; %y = div %sum, %count";
const FIRST: &str = "%y: f32[b, 32] = compute %h2 as $0[i0, 0, i1]";

/// Each reads `%h2`, and is packed or not.
const HEADS: [(&str, bool); 8] = [
    (MEAN, true),
    (FIRST, true),
    ("%y: f32[b, 1, 32] = slice %h2 starts [0, s - 1, 0] steps [1, 1, 1]", true),
    ("%at: i64[b, 1] = slice %ids starts [0, 0] steps [1, 1]; %seq: i64[] = dims [s]; %rest = rem %at, %seq
      %y: f32[b, 32] = compute %h2, %rest as lookup($1[i0, 0], i2 < s: $0[i0, i2, i1])", true),
    ("%w: bool[b, s, 1] = reshape %m; %hw = select %w, %h2, %lowest; %y = reduce %hw with max axes [1]", true),
    ("%y = mean %h2 axes [1]", false),
    ("%y = abs %h2", false),
    ("%t = transpose %h2 axes [0, 2, 1]; %f: f32[4, 32, 3] = random seed 9 scale 0.2
      %c: f32[b, 4, s] = conv %t, %f strides [1] dilations [1] before [1] groups 1; %y = reduce %c with max axes [2]", false),
];

/// Each turns `%x@` into `%y@`, and works on each token alone or not.
const STEPS: [(&str, bool); 12] = [
    ("%y@ = tanh %x@", true),
    ("%w@: f32[32, 32] = random seed 7 scale 0.2; %m@ = matmul %x@, %w@; %y@ = add %x@, %m@", true),
    ("%y@ = softmax %x@", true),
    ("%w@: f32[b, s, 1] = reshape %mf; %y@ = mul %x@, %w@", true),
    ("%y@: f32[b, s, 32] = compute %x@ as $0[i0, i1, 31 - i2]", true),
    (
        "%m@: f32[s, 32] = compute as cast(dim(i0 - i1), f32); %w@ = sin %m@; %y@ = add %x@, %w@",
        true,
    ),
    ("%m@ = mean %x@ axes [1]; %y@ = sub %x@, %m@", false),
    ("%m@ = mean %x@ axes [0]; %y@ = sub %x@, %m@", false),
    ("%y@: f32[b, s, 32] = compute %x@ as $0[i0, s - 1 - i1, i2]", false),
    ("%y@: f32[b, s, 32] = compute %x@ as $0[i0, max(i1 - 1, 0), i2]", false),
    (
        "%t@ = transpose %x@ axes [0, 2, 1]; %m@ = softmax %t@; %y@ = transpose %m@ axes [0, 2, 1]",
        false,
    ),
    (
        "%t@ = transpose %x@ axes [0, 2, 1]; %w@: f32[32, 32, 3] = random seed 8 scale 0.1
      %m@: f32[b, 32, s] = conv %t@, %w@ strides [1] dilations [1] before [1] groups 1
      %y@ = transpose %m@ axes [0, 2, 1]",
        false,
    ),
];

fn encoder(mask: &str, head: &str) -> Graph {
    encoder_with([(mask, STEPS[0].0); 2], head)
}

/// Two layers with rotary-like factors, on embeddings of `ids`. Each has a mask, and ends in a step.
fn encoder_with(layers: [(&str, &str); 2], head: &str) -> Graph {
    let mut text = "%ids: i64[b, s] = input ids; %mask: i64[b, s] = input mask; require s >= 1
        %table: f32[5, 32] = random seed 1 scale 1; %h0 = gather %table, %ids axis 0
        %m: bool[b, s] = cast %mask; %mf: f32[b, s] = cast %mask
        %real: bool[b, 1, 1, s] = reshape %m; %real_query: bool[b, 1, s, 1] = reshape %m
        %zero: f32[] = fill 0; %one: f32[] = fill 1; %lowest: f32[] = fill -3.4028235e38
        %infinite: f32[] = fill -inf; %large: f32[] = fill -10000
        %least = select %real, %zero, %lowest; %minus_infinity = select %real, %zero, %infinite
        %inverse = sub %one, %mf; %scaled = mul %inverse, %large; %old: f32[b, 1, 1, s] = reshape %scaled
        %causal: bool[s, s] = compute as cast(dim(select(i1 <= i0, 1, 0)), bool)
        %window: bool[s, s] = compute as cast(dim(select(i1 <= i0 + 3 and i0 <= i1 + 3, 1, 0)), bool)
        %distance: f32[s, s] = compute as cast(dim(i0 - i1), f32); %bias = sin %distance
        %angle: f32[s, 16] = compute as cast(dim(i0 + i1), f32); %turn = cos %angle"
        .to_owned();
    for (n, (mask, step)) in layers.into_iter().enumerate() {
        let mut layer = "%n# = layer_norm %h# epsilon 0.001".to_owned();
        for (seed, name, axes) in
            [(2, "q", "0, 2, 1, 3"), (3, "k", "0, 2, 1, 3"), (4, "v", "0, 2, 1, 3")]
        {
            layer += &format!(
                "; %w{name}#: f32[32, 32] = random seed {seed}# scale 0.3; %a{name}# = matmul %n#, %w{name}#
                 %b{name}#: f32[b, s, 2, 16] = reshape %a{name}#; %{name}# = transpose %b{name}# axes [{axes}]"
            );
        }
        layer += &format!(
            "; %qr# = mul %q#, %turn; %kr#: f32[2*b, s, 16] = reshape %k#; %kt# = transpose %kr# axes [0, 2, 1]
             %ku#: f32[b, 2, 16, s] = reshape %kt#; %p# = matmul %qr#, %ku#; {mask}; %e# = softmax %s#
             %o# = matmul %e#, %v#; %r# = transpose %o# axes [0, 2, 1, 3]; %j#: f32[b, s, 32] = reshape %r#
             %x@ = add %h#, %j#; {step}; %h{}: f32[b, s, 32] = reshape %y@",
            n + 1
        );
        text += &format!("\n{}", layer.replace('@', "step#").replace('#', &n.to_string()));
    }
    parse(&format!("{text}\n{head}\noutput y = %y").replace(';', "\n"))
}

fn padding(graph: &Graph) -> Padding {
    let prepared = anyshape_passes::precision::prepare(graph).unwrap();
    pack_tokens(&anyshape_passes::hoist_slices(&prepared).unwrap(), None).unwrap().1
}

/// Inputs whose mask has a row of digits for each item.
fn batch(rows: &[&str]) -> Vec<Tensor> {
    let (shape, digits) = ([rows.len(), rows[0].len()], rows.concat().into_bytes());
    let mask = Vec::from_iter(digits.iter().map(|digit| i64::from(digit - b'0')));
    let ids = Vec::from_iter((0..mask.len()).map(|at| (at % shape[1] * 7 % 11 % 5) as i64));
    [ids, mask].map(|values| Tensor::new(&shape, &values).unwrap()).into()
}

fn calls() -> Vec<Vec<Tensor>> {
    let long = [(0, 70), (66, 150), (140, 141)].map(|(from, to)| {
        String::from_iter(
            (0..150).map(|at| if (from..to).contains(&at) && at != 100 { '1' } else { '0' }),
        )
    });
    vec![
        batch(&["1"]),
        batch(&["11111", "11000", "00111", "10101", "00000", "12100"]),
        batch(&long.each_ref().map(String::as_str)),
        batch(&["1"]).iter().map(|_| Tensor::new::<i64>(&[0, 3], &[]).unwrap()).collect(),
    ]
}

#[test]
fn every_mask_and_head_agrees_with_the_interpreter() {
    let mut all = Vec::from_iter(
        (0..MASKS.len()).flat_map(|mask| (0..HEADS.len()).map(move |head| (mask, head))),
    );
    // The usual sample has each mask and each head once.
    all.sort_by_key(|(mask, head)| (head + HEADS.len() - mask) % HEADS.len());
    for &(mask, head) in &all[..sweep_size(MASKS.len(), all.len()).min(all.len())] {
        let graph = encoder(MASKS[mask], HEADS[head].0);
        check_calls(&graph, &backends()[(mask + head) % 2..][..1], calls());
    }
}

#[test]
fn random_models_with_masks_agree_with_the_interpreter() {
    let (count, mut packed) = (sweep_size(10, 400), 0);
    for seed in 0..count {
        let mut random = fastrand::Rng::with_seed(seed as u64);
        // Half of the models have only steps that work on each token alone.
        let steps = Vec::from_iter(STEPS.iter().filter(|(_, is_local)| *is_local || seed % 2 == 0));
        let layers =
            [(); 2].map(|()| (random.choice(MASKS).unwrap(), random.choice(&steps).unwrap().0));
        let graph = encoder_with(layers, random.choice(HEADS).unwrap().0);
        let row = |_| String::from_iter((0..9).map(|_| random.choice(['1', '1', '0']).unwrap()));
        let rows: [String; 4] = std::array::from_fn(row);
        let calls = [batch(&rows.each_ref().map(String::as_str)), calls().remove(1)];
        check_calls(&graph, &backends()[seed / 2 % 2..][..1], calls);
        packed += usize::from(matches!(padding(&graph), Padding::Packed { .. }));
    }
    assert!(packed > 0 && packed < count, "{packed} of {count} were packed");
}

#[test]
fn what_can_be_packed_is_packed_and_nothing_else() {
    let is_packed = |mask, head| matches!(padding(&encoder(mask, head)), Padding::Packed { .. });
    for mask in MASKS {
        assert!(is_packed(mask, MEAN), "{mask}: {:?}", padding(&encoder(mask, MEAN)));
    }
    for (head, packs) in HEADS {
        assert_eq!(
            is_packed(MASKS[0], head),
            packs,
            "{head}: {:?}",
            padding(&encoder(MASKS[0], head))
        );
    }
    // A weak mask leaves padded keys some weight. With minus infinity, a padded query may be NaN.
    assert!(!is_packed("%f#: f32[b, 1, 1, s] = reshape %mf; %s# = add %p#, %f#", MEAN));
    assert!(!is_packed("%t# = and %real, %causal; %s# = select %t#, %p#, %infinite", MEAN));
    assert!(padding(&encoder(MASKS[0], "%y = abs %h2")).lines()[0].contains("--skip-padding mask"));
}

#[test]
fn packed_masks_and_heads_run_on_every_target() {
    for (mask, head) in [(5, MEAN), (6, MEAN), (7, MEAN), (2, FIRST)] {
        check_calls(&encoder(MASKS[mask], head), &backends(), calls());
    }
    let (graph, inputs) = (encoder(MASKS[5], MEAN), &calls()[2]);
    let prepared = anyshape_passes::precision::prepare(&graph).unwrap();
    let packed = pack_tokens(&prepared, None).unwrap().0.unwrap();
    let expected = graph.interpret(inputs).unwrap();
    assert_eq!(difference(&packed.interpret(inputs).unwrap(), &expected), None);
    assert_eq!(
        difference(&anyshape_tests::checked::run(&packed, Cpu::V3, inputs), &expected),
        None
    );
}

#[test]
fn a_gpu_attends_within_each_item() {
    for (mask, head) in [(0, MEAN), (5, MEAN), (7, MEAN), (2, FIRST)] {
        check_calls(&encoder(MASKS[mask], head), &gpus()[..1], calls());
    }
    let (graph, given) = (encoder(MASKS[6], MEAN), &calls()[2]);
    for gpu in gpus() {
        let model = compile(&graph, &gpu.precision(Precision::F16));
        assert_eq!(always_skipping(&model).run(given).unwrap(), call(&model, given).unwrap());
        ptx_of(&model);
    }
}

#[test]
fn padding_costs_a_gpu_little() {
    on_emulator(&[Target::CudaSm80, Target::CudaSm90a], |gpu| {
        let graph = encoder(MASKS[4], MEAN);
        let rows = |real: usize| batch(&[&*("1".repeat(real) + &"0".repeat(256 - real)); 2]);
        check_calls(&graph, std::slice::from_ref(&gpu), calls());
        let [half, cpu] =
            [gpu, Options::new()].map(|it| compile(&graph, &it.precision(Precision::F16)));
        let [few, all] = [30, 256].map(|real| {
            let (given, mut ours) = (rows(real), Vec::new());
            let count = instructions_in(|| ours = call(&half, &given).unwrap());
            let narrow = |it: &[Tensor]| {
                [Tensor::from_fn(DType::F16, it[0].shape(), |n| it[0].get(n)).unwrap()]
            };
            assert_eq!(difference(&narrow(&ours), &narrow(&call(&cpu, &given).unwrap())), None);
            count
        });
        assert!(4 * few < all, "{few} of {all}");
    });
}

#[test]
fn an_old_mask_is_checked_in_the_call() {
    // The scores are inputs, so a padded key can win. The second item's does.
    let graph = parse(
        "%q: f32[b, s, 2] = input q\n %mask: f32[b, s] = input mask\n %one: f32[] = fill 1
         %w: f32[2, 2] = fill 0.01\n %large: f32[] = fill -2000\n %v = matmul %q, %w\n %k = transpose %v axes [0, 2, 1]
         %inverse = sub %one, %mask\n %scaled = mul %inverse, %large\n %old: f32[b, 1, s] = reshape %scaled
         %p = matmul %v, %k\n %masked = add %p, %old\n %e = softmax %masked\n %o = matmul %e, %v
         %kept: f32[b, s, 1] = reshape %mask\n %y = mul %o, %kept\n output y = %y",
    );
    let packed = pack_tokens(&anyshape_passes::precision::prepare(&graph).unwrap(), None).unwrap();
    assert!(packed.0.is_some_and(|it| it.outline().to_string().contains("loop")), "{:?}", packed.1);
    let mask = Tensor::new(&[3, 2], &[1f32, 0.0, 1.0, 0.0, 1.0, 0.0]).unwrap();
    let scores = Tensor::new(
        &[3, 2, 2],
        [9f32, 50.0, 2000.0, 4000.0, 9.0, f32::NAN].map(|it| [it; 2]).as_flattened(),
    )
    .unwrap();
    check_calls(&graph, &backends(), [vec![scores, mask]]);
}

#[test]
fn an_item_has_the_bits_that_it_has_alone() {
    for precision in [Precision::F32, Precision::Bf16, Precision::Int8] {
        let model = compile(&encoder(MASKS[4], MEAN), &Options::new().precision(precision));
        let together =
            call(&model, &batch(&["11100000", "00000000", "11111111", "13000000"])).unwrap();
        for (item, alone) in [(0, "111"), (2, "11111111")] {
            let alone = call(&model, &batch(&[alone])).unwrap();
            assert_eq!(&together[0].as_bytes()[item * 128..][..128], alone[0].as_bytes());
        }
    }
}

#[test]
fn the_command_line_says_what_is_packed_and_verifies_it() {
    let folder = crate::cli::folder();
    let print = |head, line: &str| {
        std::fs::write(folder.path().join("m.any"), encoder(MASKS[0], head).text().to_string())
            .unwrap();
        crate::cli::printed(folder.path(), line)
    };
    for command in ["check", "explain"] {
        assert!(
            print(MEAN, &format!("{command} m.any")).contains("only the real tokens of `mask`")
        );
        assert!(print("%y = abs %h2", &format!("{command} m.any")).contains("--skip-padding mask"));
    }
    let mask =
        crate::cli::npy("<i8", "False", "1, 3", &[1i64, 1, 0].map(i64::to_le_bytes).concat());
    std::fs::write(folder.path().join("mask.npy"), mask).unwrap();
    let verified = print(
        "%y = abs %h2",
        "verify m.any --skip-padding mask --input mask=mask.npy --at b=1,s=3",
    );
    assert!(verified.contains("agrees"), "{verified}");
}

#[test]
fn skipped_positions_are_zero() {
    let graph = encoder(MASKS[0], "%y = abs %h2");
    let model = compile(&graph, &Options::new().skip_padding("mask"));
    for inputs in calls() {
        let whole = graph.interpret(&inputs).unwrap().remove(0);
        let zeroed =
            |at: usize| if inputs[1].get(at / 32).is_true() { whole.get(at) } else { 0f32.into() };
        let expected = Tensor::from_fn(DType::F32, whole.shape(), zeroed).unwrap();
        assert_eq!(difference(&call(&model, &inputs).unwrap(), &[expected]), None);
    }
    let error = Options::new()
        .skip_padding("masc")
        .load_bytes(graph.text().to_string().as_bytes())
        .unwrap_err();
    assert!(error.to_string().contains("no such input"), "{error}");
}

#[test]
fn a_batcher_gives_each_caller_its_own_bits_or_its_own_error() {
    for (head, options) in [
        (MEAN, Options::new()),
        (FIRST, Options::new()),
        ("%y = abs %h2", Options::new().skip_padding("mask")),
    ] {
        let model = compile(&encoder(MASKS[4], head), &options);
        let batcher =
            model.new_batcher().unwrap().max_tokens(40).max_wait(Duration::from_millis(20));
        std::thread::scope(|scope| {
            for caller in 0..12 {
                let (model, batcher) = (&model, &batcher);
                scope.spawn(move || {
                    for round in 0..6 {
                        let row = ["1", "111", "1101111", "000", "0110", "121", &"1".repeat(50)]
                            [(caller + round) % 7]
                            .to_owned();
                        let mut inputs = batch(&vec![row.as_str(); 1 + caller % 2]);
                        if (caller, round) == (3, 2) || (caller, round) == (4, 3) {
                            inputs[0] =
                                Tensor::from_fn(DType::I64, inputs[0].shape(), |_| 99i64.into())
                                    .unwrap();
                        }
                        let named = || ["ids", "mask"].into_iter().zip(inputs.clone());
                        assert_eq!(model.run_batched(named(), batcher), model.run(named()));
                    }
                });
            }
        });
    }
}

#[test]
fn a_batcher_refuses_a_model_whose_padding_or_batch_matters() {
    let by_length = MEAN.replace(
        "%count = reduce %w with add axes [1]",
        "%seq: i64[] = dims [s]; %count: f32[] = cast %seq",
    );
    let across =
        MEAN.replace("%y =", "%own =") + "; %all = mean %own axes [0]; %y = sub %own, %all";
    for head in [HEADS[2].0, HEADS[5].0, &by_length, &across] {
        let model = compile(&encoder(MASKS[0], head), &backends()[0]);
        assert_eq!(model.new_batcher().unwrap_err().kind(), ErrorKind::Options, "{head}");
    }
}
