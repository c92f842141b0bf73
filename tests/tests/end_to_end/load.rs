//! Many callers of one model, some of which get it wrong.

use std::sync::Barrier;
use std::thread;

use anyshape::{ErrorKind, Tensor};
use anyshape_tests::{backends, call, compile, inputs, parse};

const CALLERS: usize = 16;

/// Has scratch, weights, a size from data, and a gather that fails in mid-run on a bad index.
const MODEL: &str = "
    %x: f32[b, s, 48] = input x\n %at: i64[n] = input at\n require s >= 5
    %w: f32[48, 48] = random seed 1 scale 0.2\n %q = matmul %x, %w
    %k = transpose %x axes [0, 2, 1]\n %scores = matmul %q, %k\n %weights = softmax %scores
    %mixed = matmul %weights, %x\n %rows = gather %mixed, %at axis 1
    %most = reduce %at with max axes [0]\n %last: i64[] = reshape %most\n %bound = bind %last as last
    %kept: f32[b, last, 48] = slice %mixed starts [0, 0, 0] steps [1, 1, 1]
    %y = layer_norm %kept epsilon 1e-5\n output y = %y\n output rows = %rows";

#[test]
fn each_good_call_gives_the_bits_of_a_lone_one() {
    let graph = parse(MODEL);
    // More signatures than the cache of plans holds, and some large enough for several threads.
    let sizes =
        (0..600).map(|n| [1 + n % 3, if n % 25 == 0 { 130 } else { 5 + n % 20 }, 1 + n / 7]);
    let calls: Vec<Vec<Tensor>> = sizes.map(|syms| inputs(&graph, &syms)).collect();
    let spoiled = |given: &[Tensor], how: usize| match how {
        0 => vec![given[0].clone(), Tensor::new(&[2], &[1i64, -999]).unwrap()],
        1 => inputs(&graph, &[2, 4, 3]),
        2 => vec![given[1].clone(), given[0].clone()],
        _ => vec![given[0].clone()],
    };
    for options in backends() {
        let (lone, shared) =
            (compile(&graph, &options.clone().threads(1)), compile(&graph, &options));
        let expected: Vec<_> = calls.iter().map(|given| call(&lone, given).unwrap()).collect();
        let start = Barrier::new(CALLERS);
        let caller = |seed| {
            let mut random = fastrand::Rng::with_seed(seed as u64);
            start.wait();
            for _ in 0..200 {
                let which = random.usize(..calls.len());
                match random.usize(..16) {
                    how @ 0..4 => {
                        let error = call(&shared, &spoiled(&calls[which], how)).unwrap_err();
                        assert_eq!(error.kind(), ErrorKind::Inputs, "{error}");
                    }
                    _ => assert!(
                        call(&shared, &calls[which]).unwrap() == expected[which],
                        "call {which}"
                    ),
                }
            }
        };
        thread::scope(|scope| {
            (0..CALLERS).for_each(|seed| drop(scope.spawn(move || caller(seed))))
        });
    }
}
