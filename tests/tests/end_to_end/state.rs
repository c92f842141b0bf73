//! State, outputs in the caller's memory, and asking for only some outputs.

use anyshape::{ErrorKind, Model, Options, State, Tensor};
use anyshape_tests::{backends, call, compile, difference, inputs, parse, simulator};

/// One step of a decoder, whose keys are a cache and whose total is replaced.
const DECODER: &str = "
    %x: f32[batch, seq, 8] = input x
    %past: f32[batch, past, 8] = input past_keys
    %total: f32[batch, 1, 8] = input total
    %pick: i64[1] = input pick
    %new = tanh %x
    %present = concat %past, %new axis 1
    %keys = transpose %present axes [0, 2, 1]
    %scores = matmul %x, %keys
    %weights = softmax %scores
    %mixed = matmul %weights, %present
    %y = gather %mixed, %pick axis 2
    %added = reduce %x with add axes [1]
    %next = add %total, %added
    output y = %y\n output present_keys = %present\n output next = %next";

fn load(options: Options) -> Model {
    compile(&parse(DECODER), &options.bind("present_*", "past_*"))
}

fn given(seq: i64, pick: i64) -> Vec<(&'static str, Tensor)> {
    let mut all = inputs(&parse(DECODER), &[2, seq, 0]);
    vec![
        ("x", all.remove(0)),
        ("total", all.remove(1)),
        ("pick", Tensor::new(&[1], &[pick]).unwrap()),
    ]
}

fn keys(state: &State) -> Tensor {
    state.get("past_keys").unwrap().unwrap()
}

#[test]
fn state_gives_what_feeding_outputs_back_gives() {
    let graph = parse(DECODER);
    for options in [backends(), vec![simulator()]].concat() {
        let model = load(options.bind("next", "total"));
        assert_eq!((model.inputs().len(), model.outputs().len()), (2, 1));
        let mut state = model.new_state().unwrap();
        let mut carried = [
            Tensor::new::<f32>(&[2, 0, 8], &[]).unwrap(),
            Tensor::new(&[2, 1, 8], &[0f32; 16]).unwrap(),
        ];
        for seq in [3, 1, 1, 0, 1, 20, 1, 1] {
            let mut step = given(seq, 5);
            step.remove(1);
            let all =
                [step[0].1.clone(), carried[0].clone(), carried[1].clone(), step[1].1.clone()];
            let expected = graph.interpret(&all).unwrap();
            let y = model.run_with_state(step, &mut state).unwrap()["y"].clone();
            assert_eq!(
                difference(&[y, keys(&state), state.get("total").unwrap().unwrap()], &expected),
                None
            );
            carried = [expected[1].clone(), expected[2].clone()];
        }
        assert!(state.truncate(1).unwrap_err().to_string().contains("`total`"));
    }
}

#[test]
fn a_gpus_cache_moves_only_when_its_capacity_doubles() {
    let model = load(simulator());
    let mut state = model.new_state().unwrap();
    for _ in 0..2 {
        state.truncate(0).unwrap();
        (0..16).for_each(|_| drop(model.run_with_state(given(1, 0), &mut state).unwrap()));
    }
    // The capacity is part of a plan's key, and is already 16 in the second half of the first round.
    assert_eq!((model.stats().plan_misses, keys(&state).shape()), (16 + 8, &[2, 16, 8][..]));
}

#[test]
fn state_is_cloned_truncated_and_reset() {
    [Options::new(), simulator()].map(load).iter().for_each(clone_truncate_and_reset);
}

fn clone_truncate_and_reset(model: &Model) {
    let step = |state: &mut State, seq| model.run_with_state(given(seq, 0), state).unwrap();
    let mut state = model.new_state().unwrap();
    let first = step(&mut state, 5);
    let (five, mut early) = (keys(&state), state.clone());
    step(&mut state, 1);
    let (six, mut fork) = (keys(&state), state.clone());

    fork.truncate(5).unwrap();
    assert_eq!(keys(&fork), five);
    assert_eq!(step(&mut fork, 2), step(&mut early, 2));
    assert_eq!(keys(&state), six);

    assert_eq!(
        model.run_with_state(given(3, 8), &mut state).unwrap_err().kind(),
        ErrorKind::Inputs
    );
    assert_eq!(keys(&state), six);
    state.reset();
    assert_eq!((step(&mut state, 5), model.run(given(5, 0)).unwrap()), (first.clone(), first));
    assert!(load(Options::new()).run_with_state(given(1, 0), &mut state).is_err());
}

#[test]
fn a_binding_that_cannot_be_is_named() {
    let text = format!("anyshape 1\n{DECODER}");
    let cases = [
        ("absent", "x", "no such output"),
        ("next", "absent", "no input `absent`"),
        ("next", "pick", "is i64[1]"),
    ];
    for (output, input, expected) in cases {
        let error = Options::new().bind(output, input).load_bytes(text.as_bytes()).unwrap_err();
        assert!(
            error.kind() == ErrorKind::Options && error.to_string().contains(expected),
            "{error}"
        );
    }
    let twice = Options::new().bind("next", "total").bind("y", "total").load_bytes(text.as_bytes());
    assert!(twice.unwrap_err().to_string().contains("bound twice"));
}

#[test]
fn outputs_that_are_not_asked_for_are_not_computed() {
    let graph = parse(DECODER);
    let (model, mut all) = (compile(&graph, &Options::new()), inputs(&graph, &[2, 3, 4]));
    let expected = call(&model, &all).unwrap();
    // This index would fail the call if `y` were computed.
    all[3] = Tensor::new(&[1], &[99i64]).unwrap();
    let named = || model.inputs().iter().map(|port| port.name()).zip(all.clone());
    let outputs = model.run_only(named(), ["next"]).unwrap();
    assert_eq!((outputs.iter().len(), &outputs["next"]), (1, &expected[2]));
    assert!(model.run_only(named(), ["y"]).is_err() && model.run_only(named(), ["z"]).is_err());

    let (mut keys, mut next) = (vec![9f32; 200], vec![9f32; 16]);
    let shapes = model
        .run_into(named(), [("next", (&mut next).into()), ("present_keys", (&mut keys).into())]);
    assert_eq!(shapes.unwrap(), [[2, 1, 8], [2, 7, 8]]);
    assert_eq!(
        (&keys[..112], &next[..], keys[112]),
        (expected[1].as_slice().unwrap(), expected[2].as_slice().unwrap(), 9.0)
    );
    let small = model.run_into(named(), [("next", next[..15].as_mut().into())]).unwrap_err();
    assert!(
        small.to_string().contains("`next` is f32[2, 1, 8], but its buffer holds 15"),
        "{small}"
    );
}

/// The cache's capacity is a new symbol, which is bound before those that the model binds in mid-run.
#[test]
fn a_cache_grows_in_place_beside_branches_and_sizes_from_data() {
    let graph = parse(
        "%x: f32[seq, 2] = input x\n %past: f32[past, 2] = input past\n %n: i64[] = input n
         %present = concat %past, %x axis 0
         %count = bind %n as count\n require count >= 0 and count <= past + seq
         %first: f32[count, 2] = slice %present starts [0, 0] steps [1, 1]
         %branch = if %first, %n, %first when count >= 2 {
           %a: f32[count, 2] = input a\n %m: i64[] = input m
           %again = bind %m as again\n require again >= 1 and again <= count
           %fewer: f32[again - 1, 2] = slice %a starts [1, 0] steps [1, 1]\n output y = %fewer
         } else {
           %b: f32[count, 2] = input b\n %negated = neg %b\n output y = %negated
         }
         %y = result %branch 0\n output y = %y\n output present = %present",
    );
    for options in [backends(), vec![simulator()]].concat() {
        let model = compile(&graph, &options.bind("present", "past"));
        let (mut state, mut past) =
            (model.new_state().unwrap(), Tensor::new::<f32>(&[0, 2], &[]).unwrap());
        for (seq, count) in [(3, 1i64), (1, 4), (9, 7), (1, 0)] {
            let (x, n) = (inputs(&graph, &[seq, 0]).remove(0), Tensor::new(&[], &[count]).unwrap());
            let expected = graph.interpret(&[x.clone(), past, n.clone()]).unwrap();
            let y = model.run_with_state([("x", x), ("n", n)], &mut state).unwrap()["y"].clone();
            past = state.get("past").unwrap().unwrap();
            assert_eq!([y, past.clone()][..], expected);
        }
        // Only a cache that grows in place can be truncated.
        state.truncate(2).unwrap();
    }
}
