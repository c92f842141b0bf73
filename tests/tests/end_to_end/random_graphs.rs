//! Seeded random graphs against the interpreter. `ANYSHAPE_SEEDS=1000..5000` tries others.

use anyshape::Cpu;
use anyshape_tests::{backends, check_calls, checked, difference, inputs, random, targets};

pub fn seeds(default: std::ops::Range<u64>) -> std::ops::Range<u64> {
    let Ok(text) = std::env::var("ANYSHAPE_SEEDS") else { return default };
    let (start, end) = text.split_once("..").expect("ANYSHAPE_SEEDS is a range");
    start.parse().unwrap()..end.parse().unwrap()
}

#[test]
fn compiled_code_agrees_on_both_back_ends() {
    let levels = targets();
    for seed in seeds(0..150) {
        println!("seed {seed}");
        let (graph, mut random) = (random::graph(seed), fastrand::Rng::with_seed(seed));
        let calls: Vec<_> = (0..6).map(|_| inputs(&graph, &random::sizes(&mut random))).collect();
        let other = levels[seed as usize % levels.len()].clone();
        check_calls(&graph, &[backends(), vec![other]].concat(), calls);
    }
}

#[test]
fn no_nest_strays_outside_its_buffers() {
    for seed in seeds(1000..1150) {
        let (graph, mut random) = (random::graph(seed), fastrand::Rng::with_seed(seed));
        for cpu in [Cpu::V2, Cpu::V3, Cpu::V4] {
            let inputs = inputs(&graph, &random::sizes(&mut random));
            println!("seed {seed} on {cpu}");
            let problem =
                difference(&checked::run(&graph, cpu, &inputs), &graph.interpret(&inputs).unwrap());
            assert_eq!(problem, None, "on {inputs:#?}\n{}", graph.outline());
        }
    }
}
