//! States with rows of their own lengths, and continuous batching.

use std::time::Duration;

use anyshape::{Backend, Canceller, DType, ErrorKind, Model, Options, State, Tensor};
use anyshape_runtime::unstable::{Keeping, ModelExt};
use anyshape_tests::decoders::{Export, WIDTH};
use anyshape_tests::{backends, compile, parse, simulator, sweep_size};
use fastrand::Rng;

use crate::cli::{folder, printed};

fn tokens(random: &mut Rng, count: usize) -> Vec<f32> {
    (0..count * WIDTH).map(|_| 2.0 * random.f32() - 1.0).collect()
}

fn floats(tensor: &Tensor) -> Vec<f32> {
    tensor.as_slice().unwrap().to_vec()
}

/// A state, and all the tokens that each of its rows has been given.
#[derive(Clone)]
struct Tracked {
    state: State,
    histories: Vec<Vec<f32>>,
}

struct Driver<'m> {
    export: Export,
    model: &'m Model,
    /// The same file without state.
    plain: &'m Model,
    random: Rng,
}

impl Driver<'_> {
    /// The outputs for all of `history`, computed from the start.
    fn recomputed(&self, history: &[f32]) -> Vec<f32> {
        let mut inputs = self.export.inputs(&[0], history, true);
        for port in self.plain.inputs().iter().filter(|port| port.name().starts_with("past_")) {
            let size = |size: &anyshape::Size| match size {
                anyshape::Size::Fixed(size) => *size,
                named => usize::from(named.to_string() == "batch"),
            };
            let shape = Vec::from_iter(port.shape().unwrap().iter().map(size));
            inputs.push((
                port.name(),
                Tensor::from_bytes(port.dtype().unwrap(), &shape, &[]).unwrap(),
            ));
        }
        floats(&self.plain.run_only(inputs, ["y"]).unwrap()["y"])
    }

    fn step(&mut self, Tracked { state, histories }: &mut Tracked) {
        let (is_first, random) = (histories.is_empty(), &mut self.random);
        let rows = if is_first { random.usize(1..4) } else { histories.len() };
        let mut lengths = Vec::from_iter(histories.iter().map(|history| history.len() / WIDTH));
        lengths.resize(rows, 0);
        let seq = [1, 1, 1, 2, 3, 17, 40][random.usize(..7)];
        let x = tokens(random, rows * seq);
        let inputs = self.export.inputs(&lengths, &x, is_first);
        let (canceller, mut wrong) = (Canceller::new(), inputs.clone());
        canceller.cancel();
        wrong[0].1 = Tensor::new(&[rows, seq * WIDTH, 1], &x).unwrap();
        let (before, mut y) = (state.clone(), vec![0f32; x.len()]);
        let failure = match random.u8(..6) {
            0 => Some((
                canceller.watch(|| self.model.run_with_state(inputs.clone(), state)).map(drop),
                ErrorKind::Cancelled,
            )),
            1 => Some((self.model.run_with_state(wrong, state).map(drop), ErrorKind::Inputs)),
            // This one fails only after the kernels have run.
            2 => Some((
                self.model
                    .run_into_with_state(inputs.clone(), [("y", y[1..].as_mut().into())], state)
                    .map(drop),
                ErrorKind::Inputs,
            )),
            _ => None,
        };
        failure.into_iter().for_each(|(result, kind)| assert_eq!(result.unwrap_err().kind(), kind));
        match random.u8(..3) {
            0 => y = floats(&self.model.run_with_state(inputs, state).unwrap()["y"]),
            1 => drop(
                self.model.run_into_with_state(inputs, [("y", (&mut y).into())], state).unwrap(),
            ),
            _ => {
                let batcher = self.model.new_batcher().unwrap().chunk_tokens(7);
                y = floats(
                    &self.model.run_batched_with_state(inputs, state, &batcher).unwrap()["y"],
                );
            }
        }
        histories.resize(rows, Vec::new());
        for (row, (history, (x, y))) in
            histories.iter_mut().zip(x.chunks(seq * WIDTH).zip(y.chunks(seq * WIDTH))).enumerate()
        {
            history.extend(x);
            let expected = self.recomputed(history).split_off(history.len() - x.len());
            assert!(
                y.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-4),
                "{:?} at {lengths:?}\n{y:?}\n{expected:?}",
                self.export
            );
            if seq <= 7
                && !is_first
                && !self.model.internals().program.as_ref().unwrap().is_on_device()
            {
                let mut alone = before.clone();
                alone.select(&[row]).unwrap();
                let inputs = self.export.inputs(&lengths[row..=row], x, false);
                assert_eq!(
                    floats(&self.model.run_with_state(inputs, &mut alone).unwrap()["y"]),
                    y,
                    "{:?}",
                    self.export
                );
            }
        }
    }

    fn operate(&mut self, all: &mut [Tracked; 2]) {
        let (random, other) = (&mut self.random, all[1].clone());
        let Tracked { state, histories } = &mut all[0];
        let rows = histories.len();
        match random.u8(..14) {
            0 | 1 if rows > 0 => {
                let chosen = Vec::from_iter((0..random.usize(..5)).map(|_| random.usize(..rows)));
                state.select(&chosen).unwrap();
                *histories = chosen.iter().map(|&row| histories[row].clone()).collect();
            }
            2 if rows + other.histories.len() < 6 => {
                state.join(&other.state).unwrap();
                histories.extend(other.histories);
            }
            3 | 4 if rows > 0 => {
                let (row, is_all) = (random.usize(..rows), random.bool());
                let length = (histories[row].len() / WIDTH + 2).saturating_sub(random.usize(..25));
                let result =
                    if is_all { state.truncate(length) } else { state.truncate_row(row, length) };
                match result {
                    Ok(()) => (0..rows)
                        .filter(|&own| is_all || own == row)
                        .for_each(|own| histories[own].truncate(length * WIDTH)),
                    // A saved window has lost what lay before it.
                    Err(error) => assert!(
                        self.export == Export::Window && error.to_string().contains("slid too far"),
                        "{error}"
                    ),
                }
            }
            5 => {
                let mut file = Vec::new();
                state.save(&mut file).unwrap();
                *state = self.model.new_state().unwrap();
                state.load(&file[..]).unwrap();
            }
            6 if rows > 0
                && self.export != Export::Window
                && histories.iter().all(|it| it.len() == histories[0].len())
                && self.export != Export::Grouped =>
            {
                let names = self
                    .plain
                    .inputs()
                    .iter()
                    .map(|port| port.name())
                    .filter(|name| name.starts_with("past_"));
                let values =
                    Vec::from_iter(names.map(|name| (name, state.get(name).unwrap().unwrap())));
                state.set(values).unwrap();
            }
            7 => all[1] = all[0].clone(),
            8 => all.swap(0, 1),
            _ => self.step(&mut all[0]),
        }
        for Tracked { state, histories } in all {
            assert_eq!(
                state.lengths(),
                Vec::from_iter(histories.iter().map(|it| it.len() / WIDTH)),
                "{:?}",
                self.export
            );
        }
    }
}

#[test]
fn any_sequence_of_operations_gives_what_recomputing_gives() {
    for export in Export::ALL {
        let plain = Options::new().backend(Backend::Cranelift).load_bytes(&export.file()).unwrap();
        let targets = backends()
            .into_iter()
            .map(|it| (it, sweep_size(12, 500)))
            .chain([(simulator(), sweep_size(1, 10))]);
        for (options, seeds) in targets {
            let model = export.load(&options);
            for seed in 0..seeds {
                let mut driver = Driver {
                    export,
                    model: &model,
                    plain: &plain,
                    random: Rng::with_seed(seed as u64),
                };
                let mut all = [0, 1]
                    .map(|_| Tracked { state: model.new_state().unwrap(), histories: Vec::new() });
                (0..40).for_each(|_| driver.operate(&mut all));
            }
        }
    }
}

#[test]
fn every_usual_cache_is_paged_and_its_matmuls_serve_all_rows() {
    for export in Export::ALL {
        let model = export.load(&Options::new().backend(Backend::Cranelift));
        let bindings = model.internals().interface.bindings.as_ref().unwrap();
        assert!(
            bindings.all.iter().all(|it| matches!(it.keeping, Keeping::Paged(_))),
            "{export:?}"
        );
        assert_eq!(bindings.joint_launches.is_empty(), export == Export::Merged, "{export:?}");
    }
}

#[test]
fn rows_that_would_mix_in_a_batch_do_not_when_they_are_joined() {
    let graph = parse(
        "%x: f32[batch, 2] = input x\n %past: f32[batch, past] = input past
         %all = reduce %x with add axes [0]\n %mixed = add %x, %all
         %numbered: f32[batch, 2] = compute %mixed as add($0[batch - 1 - i0, i1], cast(dim(i0 + batch), f32))
         %present = concat %past, %numbered axis 1\n output y = %numbered\n output present = %present",
    );
    let model = compile(&graph, &Options::new().bind("present", "past"));
    let (x, batcher) =
        (Tensor::new(&[2, 2], &[1f32, 2.0, 10.0, 20.0]).unwrap(), model.new_batcher().unwrap());
    assert_eq!(
        floats(&model.run_batched([("x", x)], &batcher).unwrap()["y"]),
        [3.0, 5.0, 21.0, 41.0]
    );
}

#[test]
fn concurrent_requests_get_their_own_bits_and_a_bad_one_fails_alone() {
    for export in [Export::Concat, Export::Grouped, Export::Merged] {
        let model = export.load(&Options::new());
        let batcher = model.new_batcher().unwrap().max_wait(Duration::from_millis(2));
        let generate = |client: usize, is_batched: bool| {
            let (mut state, mut x, mut all) = (
                model.new_state().unwrap(),
                tokens(&mut Rng::with_seed(client as u64), 1 + 5 * client),
                Vec::new(),
            );
            for step in 0..10 + client {
                let mut inputs =
                    export.inputs(&[state.lengths().pop().unwrap_or(0)], &x, step == 0);
                if is_batched && (client, step) == (3, 4) {
                    let good = std::mem::replace(
                        &mut inputs[0].1,
                        Tensor::new(&[1, 1, 1], &[0f32]).unwrap(),
                    );
                    assert!(
                        model.run_batched_with_state(inputs.clone(), &mut state, &batcher).is_err()
                    );
                    inputs[0].1 = good;
                }
                let outputs = if is_batched {
                    model.run_batched_with_state(inputs, &mut state, &batcher)
                } else {
                    model.run_with_state(inputs, &mut state)
                };
                all.extend(floats(&outputs.unwrap()["y"]));
                x = all[all.len() - WIDTH..].iter().map(|y| y.sin()).collect();
            }
            all
        };
        std::thread::scope(|scope| {
            let clients =
                Vec::from_iter((0..8).map(|client| scope.spawn(move || generate(client, true))));
            (0..).zip(clients).for_each(|(client, thread)| {
                assert_eq!(thread.join().unwrap(), generate(client, false))
            });
        });
    }
}

/// One row of `positions`, which take 64 bytes each.
fn prompted(model: &Model, positions: usize) -> anyshape::Result<State> {
    let (mut state, zeros) =
        (model.new_state()?, Tensor::new(&[1, 2, positions, 4], &vec![0f32; 8 * positions])?);
    state.set([("past_k", zeros)]).map(|()| state)
}

#[test]
fn a_shared_prompt_is_stored_once_and_state_counts_towards_the_limit() {
    let model = Export::Attention.load(&Options::new().memory_limit(3 << 20));
    let mut state = prompted(&model, 1 << 15).unwrap();
    state.select(&[0; 50]).unwrap();
    let inputs =
        |rows: usize| Export::Attention.inputs(&vec![0; rows], &vec![0.5; rows * WIDTH], false);
    model.run_with_state(inputs(50), &mut state).unwrap();
    assert_eq!(prompted(&model, 1 << 15).unwrap_err().kind(), ErrorKind::Memory);
    drop(state);

    let mut states = vec![prompted(&model, 1 << 15).unwrap()];
    let error = std::iter::repeat_with(|| {
        let mut state = model.new_state()?;
        model.run_with_state(inputs(1), &mut state).map(|_| states.push(state))
    });
    assert_eq!(error.take(2000).find_map(Result::err).unwrap().kind(), ErrorKind::Memory);
}

#[test]
fn a_window_forgets_what_is_far_behind_it() {
    let model = Export::Window.load(&Options::new().memory_limit(1 << 20));
    let mut state = model.new_state().unwrap();
    for _ in 0..400 {
        model
            .run_with_state(Export::Window.inputs(&[0], &[0.5; 100 * WIDTH], false), &mut state)
            .unwrap();
    }
    assert!(state.truncate(39_000).unwrap_err().to_string().contains("slid too far"));
    state.truncate(39_800).unwrap();
    assert_eq!(
        (state.lengths(), state.get("past_k").unwrap().unwrap().shape()[2]),
        (vec![39_800], 5)
    );
}

#[test]
fn misuse_is_named() {
    let model = Export::Attention.load(&Options::new());
    let (mut state, other) = (
        prompted(&model, 3).unwrap(),
        prompted(&Export::Attention.load(&Options::new()), 3).unwrap(),
    );
    let zeros = |dtype: DType, shape: &[usize]| {
        Tensor::from_bytes(dtype, shape, &vec![0; dtype.size() * shape.iter().product::<usize>()])
            .unwrap()
    };
    let errors = [
        (state.get("x").map(drop), "no input `x`"),
        (state.select(&[1]), "no row 1"),
        (state.truncate_row(1, 0), "no row 1"),
        (state.join(&other), "another model"),
        (state.set([("past_k", zeros(DType::F64, &[1, 2, 1, 4]))]), "must hold f32"),
        (state.set([("past_k", zeros(DType::F32, &[1, 3, 1, 4]))]), "need [1, 2, 1, 4]"),
        (
            state.set([
                ("past_k", zeros(DType::F32, &[1, 2, 1, 4])),
                ("past_v", zeros(DType::F32, &[2, 2, 1, 4])),
            ]),
            "`past_v` has shape",
        ),
        (
            model
                .run_with_state(Export::Attention.inputs(&[3, 3], &[0.0; 16], false), &mut state)
                .map(drop),
            "has 1 rows, but the inputs have 2",
        ),
    ];
    for (result, expected) in errors {
        let error = result.unwrap_err();
        assert!(
            error.kind() == ErrorKind::Inputs && error.to_string().contains(expected),
            "{error}"
        );
    }
    assert_eq!(state.lengths(), [3]);
}

#[test]
fn a_saved_state_is_refused_if_it_is_damaged_or_of_another_model() {
    let (model, mut file) = (Export::Attention.load(&Options::new()), Vec::new());
    prompted(&model, 2).unwrap().save(&mut file).unwrap();
    let refusal =
        |model: &Model, file: &[u8]| model.new_state().unwrap().load(file).unwrap_err().to_string();
    assert!(refusal(&Export::Grouped.load(&Options::new()), &file).contains("of another model"));
    for at in 0..file.len() {
        let mut altered = file.clone();
        altered[at] ^= 0x10;
        assert!(
            refusal(&model, &file[..at]).contains("cut short")
                && refusal(&model, &altered).starts_with("cannot load")
        );
    }
    // An artifact of the same file, and code for another target, take it.
    let artifact = Model::from_bytes(&model.to_bytes().unwrap()).unwrap();
    for same in [artifact, Export::Attention.load(&simulator())] {
        same.new_state().unwrap().load(&file[..]).unwrap();
    }
}

#[test]
fn check_says_how_each_state_is_kept_and_bounds_it() {
    let folder = folder();
    let check = |export: Export, flags: &str| {
        std::fs::write(folder.path().join("m.any"), export.file()).unwrap();
        printed(folder.path(), &format!("check m.any --bind present_*=past_*{flags}"))
    };
    assert!(
        check(Export::Merged, "")
            .contains("past_e: in blocks that rows share, since it is set once")
    );
    assert!(check(Export::Concat, " --target cuda-sim").contains("past_k: in one buffer"));
    let said = check(Export::Concat, " --dim batch=1..2 --dim seq=1..24 --dim past=0..1000");
    assert!(
        said.contains("at most 65.54 kB for each row") && said.contains("for each concurrent call"),
        "{said}"
    );
}

#[test]
fn tied_embeddings_are_stored_once() {
    for (dtype, bytes) in [("f32", 4), ("f16", 2)] {
        let graph = parse(&format!(
            "%ids: i64[n] = input ids\n %held: {dtype}[8200, 129] = random seed 1 scale 0.1\n %table: f32[8200, 129] = cast %held
             %x = gather %table, %ids axis 0\n %head = transpose %table axes [1, 0]\n %y = matmul %x, %head\n output x = %x\n output y = %y"
        ));
        let ids = [Tensor::new(&[4], &[0i64, 8199, -3, 77]).unwrap()];
        anyshape_tests::check_calls(&graph, &backends(), [ids.to_vec()]);
        assert!(
            compile(&graph, &Options::new()).to_bytes().unwrap().len()
                < 8200 * 129 * bytes * 11 / 10
        );
    }
}
