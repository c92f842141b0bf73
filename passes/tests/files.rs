//! File tests of single passes. Each file in `files/` has a graph, and after a line of `# =>` the graph
//! that one pass makes of it. Both are also interpreted, and must agree.
//!
//! The first line reads `# PASS on cpu|gpu at SIZES; SIZES...`, with a value for each symbol in each
//! call. `ANYSHAPE_BLESS=1` rewrites the second half of each file.

use std::collections::BTreeSet;
use std::path::Path;

use anyshape_core::{DType, Scalar, Tensor};
use anyshape_graph::Graph;
use anyshape_passes::{Device, pipeline};
use anyshape_program::run::sizes;

const DIVIDER: &str = "# =>\n";
const GPU: Device = Device::Gpu { tf32: false };

/// Seeded inputs: floats from -1 to 1, and integers from 0 to 3.
fn inputs(graph: &Graph, syms: &[i64]) -> Vec<Tensor> {
    let mut random = fastrand::Rng::with_seed(1);
    let ports = graph.inputs().iter().map(|(port, _)| &port.ty);
    let tensors = ports.map(|ty| {
        let value = |_| {
            if ty.dtype.is_float() {
                Scalar::from(2.0 * random.f64() - 1.0)
            } else {
                random.i64(0..4).into()
            }
        };
        Tensor::from_fn(ty.dtype, &sizes(&ty.shape, syms).unwrap(), value).unwrap()
    });
    tensors.collect()
}

fn assert_close(ours: &Tensor, expected: &Tensor, file: &str) {
    assert_eq!((ours.dtype(), ours.shape()), (expected.dtype(), expected.shape()), "{file}");
    // A pass may move a rounding, by an amount that follows the size of the terms.
    let share = if ours.dtype() == DType::F32 { 2e-6 } else { 2e-3 };
    let largest = expected.scalars().map(|it| it.to_f64().abs()).fold(0.0, f64::max);
    for (a, b) in ours.scalars().zip(expected.scalars()) {
        assert!((a.to_f64() - b.to_f64()).abs() <= share * largest, "{file}: {a} is not {b}");
    }
}

/// Checks one file, and gives the name of its pass.
fn check(path: &Path) -> &'static str {
    let (text, file) = (std::fs::read_to_string(path).unwrap(), path.display().to_string());
    let (input, expected) = text.split_once(DIVIDER).unwrap_or((&text, ""));
    let header = Vec::from_iter(input.lines().next().unwrap().splitn(6, ' '));
    let ["#", name, "on", device, "at", calls] = header[..] else { panic!("{file} has no header") };
    let device = if device == "gpu" { GPU } else { Device::Cpu };
    let pass = pipeline(device)
        .into_iter()
        .find(|pass| pass.name == name)
        .expect("the header names a pass");

    let before = Graph::parse_dump(input).unwrap_or_else(|error| panic!("{file}, {error}"));
    let actual = pass.run(&before, device).unwrap().tidied().unwrap().text().to_string();
    assert_ne!(actual, before.tidied().unwrap().text().to_string(), "{file}: the pass did nothing");
    if std::env::var_os("ANYSHAPE_BLESS").is_some() {
        std::fs::write(path, format!("{input}{DIVIDER}{actual}")).unwrap();
    } else {
        assert!(actual == expected, "{file} now gives\n{actual}\nANYSHAPE_BLESS=1 accepts that");
    }

    let after =
        Graph::parse_dump(&actual).unwrap_or_else(|error| panic!("{file}, after `# =>`, {error}"));
    for call in calls.split(';') {
        let syms = Vec::from_iter(call.split(',').map(|size| size.trim().parse().unwrap()));
        let [expected, ours] =
            [&before, &after].map(|graph| graph.interpret(&inputs(&before, &syms)).unwrap());
        ours.iter().zip(&expected).for_each(|(ours, expected)| assert_close(ours, expected, &file));
    }
    pass.name
}

#[test]
fn each_pass_gives_the_expected_graph_and_keeps_its_values() {
    let files = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/files")).unwrap();
    let tested = BTreeSet::from_iter(files.map(|entry| check(&entry.unwrap().path())));
    assert_eq!(
        tested,
        BTreeSet::from_iter(pipeline(GPU).iter().map(|pass| pass.name)),
        "every pass needs a file"
    );
}
