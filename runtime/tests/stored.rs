//! Artifacts of every format version, which each later release must run.

use anyshape_runtime::unstable::Artifact;
use anyshape_runtime::{AnyValue, ErrorKind, Model, Options, Strings, Tensor};
use anyshape_targets::{Architecture, CpuSpec};

/// Version 1 has code only for x86-64 Linux.
const VERSIONS: &[u32] = if cfg!(all(target_arch = "x86_64", unix)) { &[1, 2] } else { &[2] };

fn floats(shape: &[usize], values: &[f32]) -> Tensor {
    Tensor::new(shape, values).unwrap()
}

#[test]
fn a_matmul_runs_at_each_level_and_keeps_its_range() {
    for (version, cpu) in
        VERSIONS.iter().flat_map(|it| Architecture::HOST.levels().map(move |cpu| (it, cpu)))
    {
        let path = format!("tests/stored/version{version}.anyshape");
        let model = Options::new().target_cpu(cpu).load(path).unwrap();
        assert_eq!(model.inputs()[0].to_string(), "x: f32[n, 4]");
        let run = |n: usize| model.run([("x", floats(&[n, 4], &[1.0, 0.0, 2.0, 1.0].repeat(n)))]);
        for n in [0, 1, 3, 100] {
            assert_eq!(run(n).unwrap()["y"], floats(&[n, 2], &[11.0, 0.0].repeat(n)));
        }
        assert!(run(1001).unwrap_err().to_string().contains("n=0..1000"));
    }
}

/// The checksums are of what release 0.1.0 gave on x86-64. Every level with FMA gives the same bits.
#[test]
fn the_tile_routines_give_the_bits_that_they_gave() {
    let version = VERSIONS[0];
    for cpu in Architecture::HOST.levels() {
        if !cpu.runs_here() {
            let notice = format!("NOT TESTED: this machine cannot run {cpu}\n");
            std::io::Write::write_all(&mut std::io::stderr(), notice.as_bytes()).unwrap();
            continue;
        }
        let model = Options::new()
            .target_cpu(cpu)
            .load(format!("tests/stored/version{version}-tiles.anyshape"))
            .unwrap();
        let mut checksum = crc32fast::Hasher::new();
        for count in 1..=17 {
            let rows = Tensor::new(&[count], &Vec::from_iter(0..count as i64)).unwrap();
            let outputs = model.run([("rows", rows)]).unwrap();
            outputs.iter().for_each(|(_, output)| checksum.update(output.as_bytes()));
        }
        // Version 2 has only the lowest level of x86-64.
        let has_fma = CpuSpec::of(cpu).has_fma && (version == 1 || cfg!(target_arch = "aarch64"));
        let expected = if has_fma { 0x8d43_70da } else { 0x4f43_5b8c };
        assert_eq!(checksum.finalize(), expected, "on {cpu}");
    }
}

#[test]
fn loops_branches_sizes_from_data_and_faults_work() {
    for version in VERSIONS {
        let model = Model::load(format!("tests/stored/version{version}-steps.anyshape")).unwrap();
        let mut state = model.new_state().unwrap();
        let mut run = |times: i64| {
            let times = Tensor::new(&[], &[times]).unwrap();
            let inputs = [("x", floats(&[3], &[1.0, 2.0, 4.0])), ("times", times)];
            model.run_with_state(inputs, &mut state)
        };
        assert_eq!(run(0).unwrap()["y"], floats(&[3], &[1.0, 2.0, 4.0]));
        let outputs = run(2).unwrap();
        assert_eq!(outputs["y"], floats(&[4], &[1.0, 2.0, 4.0, 1.0]));
        assert_eq!(outputs["first"], floats(&[2], &[1.0, 2.0]));
        let error = run(3).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Inputs);
        assert!(error.to_string().contains("node `pick` failed: index 3"), "{error}");
        assert_eq!(state.get("total").unwrap(), Some(floats(&[1], &[5.0])));
    }
}

#[test]
fn the_seed_is_the_one_given_or_else_new() {
    for version in VERSIONS.iter().filter(|&&it| it > 1) {
        let drawn = |options: Options| {
            let model =
                options.load(format!("tests/stored/version{version}-seed.anyshape")).unwrap();
            [0, 1].map(|_| model.run::<&str>([]).unwrap()["y"].as_slice::<i64>().unwrap()[0])
        };
        assert_eq!(drawn(Options::new().seed(40)), [40, 41]);
        assert_ne!(drawn(Options::new()), drawn(Options::new()));
    }
}

#[test]
fn a_cache_grows_in_place() {
    for version in VERSIONS {
        let model = Model::load(format!("tests/stored/version{version}-cache.anyshape")).unwrap();
        let mut state = model.new_state().unwrap();
        for step in 1..=5 {
            let outputs = model.run_with_state([("x", floats(&[1, 2], &[1.0, 2.0]))], &mut state);
            let sums = [step as f32, 2.0 * step as f32];
            assert_eq!(outputs.unwrap()["sums"], floats(&[1, 2], &sums));
        }
        state.truncate(2).unwrap();
        assert_eq!(state.get("past").unwrap(), Some(floats(&[2, 2], &[1.0, 2.0, 1.0, 2.0])));
    }
}

#[test]
fn a_saved_state_of_version_1_goes_on() {
    let (model, file) = (
        Model::load("tests/stored/version2-cache.anyshape").unwrap(),
        std::fs::read("tests/stored/version1.state").unwrap(),
    );
    let (mut state, mut written) = (model.new_state().unwrap(), Vec::new());
    state.load(&file[..]).and_then(|()| state.save(&mut written)).unwrap();
    assert!(written == file, "the format changed");
    assert_eq!(
        model.run_with_state([("x", floats(&[1, 2], &[5.0, 6.0]))], &mut state).unwrap()["sums"],
        floats(&[1, 2], &[9.0, 12.0])
    );
}

#[test]
fn strings_sequences_maps_and_optionals_work() {
    let model = Model::load("tests/stored/version2-values.anyshape").unwrap();
    let ports =
        Vec::from_iter(model.inputs().iter().chain(model.outputs()).map(|it| it.to_string()));
    assert_eq!(
        ports[..3],
        ["rows: sequence of f32[n]", "names: string[k]", "scale: optional f32[1]"]
    );
    assert_eq!(ports[4], "scores: sequence of map from i64 to f32");
    let rows = AnyValue::Sequence(vec![floats(&[2], &[1.0, 2.0]).into(), floats(&[0], &[]).into()]);
    let run = |more: (&str, AnyValue)| {
        let names = Strings::new(&[2], ["é", ""]).unwrap().into();
        model.run_values([("rows", rows.clone()), ("names", names), more])
    };
    let scores = |values: [f32; 2]| {
        let keys = Box::new(AnyValue::from(Tensor::new(&[1], &[7i64]).unwrap()));
        let map =
            |it| AnyValue::Map { keys: keys.clone(), values: Box::new(floats(&[1], &[it]).into()) };
        AnyValue::Sequence(values.map(map).into())
    };
    let outputs = run(("scale", AnyValue::None)).unwrap();
    assert_eq!(outputs["twice"], Strings::new(&[2], ["éé", ""]).unwrap().into());
    assert_eq!(outputs["scores"], scores([4.0, 1.0]));
    let five = || AnyValue::from(floats(&[1], &[5.0]));
    assert_eq!(run(("scale", five())).unwrap()["scores"], scores([15.0, 0.0]));
    assert!(run(("bias", five())).unwrap_err().to_string().contains("--feed bias"));
}

#[test]
fn the_newest_version_is_written_as_it_was_stored() {
    for name in ["", "-cache", "-seed", "-steps", "-values"] {
        let stored = std::fs::read(format!("tests/stored/version2{name}.anyshape")).unwrap();
        let mut written = Vec::new();
        Artifact::from_bytes(&stored).unwrap().write(&mut written).unwrap();
        assert!(written == stored, "version2{name} changed");
    }
}

#[test]
fn every_truncation_and_every_altered_byte_is_refused_as_such() {
    let whole = std::fs::read(format!("tests/stored/version{}.anyshape", VERSIONS[0])).unwrap();
    let refusal = |bytes: &[u8]| {
        let error = Options::new().load_bytes(bytes).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::File);
        error.to_string()
    };
    for at in 0..whole.len() {
        assert!(refusal(&whole[..at]).contains("it is truncated"), "at {at}");
        let mut altered = whole.clone();
        altered[at] ^= 0x10;
        let expected = if at < 8 { "not an anyshape artifact" } else { "altered or damaged" };
        assert!(refusal(&altered).contains(expected), "at {at}");
    }
    assert!(refusal(&[&whole[..], &[0]].concat()).contains("bytes after its end"));

    let mut newer = whole;
    newer[8] = 200;
    let checksum = crc32fast::hash(&newer[..60]);
    newer[60..64].copy_from_slice(&checksum.to_le_bytes());
    assert!(refusal(&newer).contains("from a newer version of anyshape: its format is 200"));
}

#[test]
#[cfg(windows)]
fn code_with_a_red_zone_is_refused_on_windows() {
    let error = Model::load("tests/stored/version1.anyshape").unwrap_err();
    assert!(error.to_string().contains("for Linux alone"), "{error}");
}
