//! Compiling ahead of time.

use std::fs;
use std::process::Command;

use anyshape::DType::F32;
use anyshape::{Cpu, ErrorKind, Model, Options, Tensor};
use anyshape_onnx::write::Writer;
use anyshape_tests::{backends, call, inputs, parse, random};

use crate::cli::{folder, printed, refusal};

#[test]
fn random_models_give_the_same_bits_from_their_artifacts() {
    let folder = folder();
    let path = folder.path().join("saved");
    for (seed, options) in (0..30).zip(backends().iter().cycle()) {
        let case = random::Case::new(seed);
        let model = options.load_bytes(&case.onnx).unwrap();
        model.save(&path).unwrap();
        let loaded = Model::load(&path).unwrap();
        assert_eq!((loaded.inputs(), loaded.outputs()), (model.inputs(), model.outputs()));
        for given in case.calls.iter().map(|it| &it.inputs) {
            assert_eq!(call(&loaded, given).unwrap(), call(&model, given).unwrap(), "seed {seed}");
        }
        assert_eq!(loaded.stats().compiles, 0);
    }
}

#[test]
fn every_command_takes_an_artifact_with_no_llvm() {
    let folder = folder();
    let run = |line: &str| printed(folder.path(), line);
    assert!(run("compile block.any").starts_with("wrote block.anyshape: "));
    run("run block.any --at batch=2,seq=33 --outputs jit");
    run("ANYSHAPE_LLVM=none run block.anyshape --at batch=2,seq=33 --outputs aot");
    let [jit, aot] = ["jit", "aot"].map(|it| fs::read(folder.path().join(it).join("output_0.pb")));
    assert_eq!(jit.unwrap(), aot.unwrap());
    // Only the model knows the names of the nodes that a rewrite replaced.
    let [stored, fresh] = ["block.anyshape", "block.any"].map(|it| run(&format!("explain {it}")));
    assert_eq!(stored.lines().count(), fresh.lines().count(), "{stored}\n{fresh}");
    for (stored, fresh) in stored.lines().zip(fresh.lines()) {
        let is_known = |name: &str| fresh.split([' ', ',']).any(|own| own == name);
        let has_its_nodes = |names: &str| names.split(", ").all(is_known);
        assert!(
            stored.strip_prefix("  nodes: ").map_or(stored == fresh, has_its_nodes),
            "{stored}"
        );
    }
    assert!(run("check block.anyshape").starts_with(&run("check block.any")));
    assert!(run("bench block.anyshape --at batch=1,seq=2 --seconds 0").contains("median"));
    for line in ["dump block.anyshape", "compile block.anyshape -o again"] {
        assert!(refusal(folder.path(), line).contains("the model that it was compiled from"));
    }
    assert!(refusal(folder.path(), "run block.anyshape --dim seq=4").contains("compiled already"));
}

#[test]
fn the_same_input_gives_the_same_bytes() {
    let folder = folder();
    let flags = "--target-cpu x86-64-v2 --target-cpu x86-64-v4 --specialize seq=5";
    printed(folder.path(), &format!("compile block.any -o a {flags}"));
    printed(folder.path(), &format!("compile ./block.any -o b --threads 1 {flags}"));
    let [a, b] = ["a", "b"].map(|name| fs::read(folder.path().join(name)).unwrap());
    assert!(a == b);
}

#[test]
#[cfg_attr(
    not(target_arch = "x86_64"),
    ignore = "it tells the levels of x86-64 apart by their rounding"
)]
fn the_loader_takes_the_best_code_that_it_may() {
    let folder = folder();
    let [model, output] = ["block.any", "all.anyshape"].map(|name| folder.path().join(name));
    let all = [Cpu::V2, Cpu::V3, Cpu::V4].into_iter().fold(Options::new(), Options::target_cpu);
    all.compile(&model, &output).unwrap();
    let given = inputs(&parse(&fs::read_to_string(&model).unwrap()), &[1, 20]);
    let bits = |options: Options, path| call(&options.load(path).unwrap(), &given).unwrap();
    let oldest = || Options::new().target_cpu(Cpu::V2);
    assert_eq!(bits(Options::new(), &output), bits(Options::new(), &model));
    assert_eq!(bits(oldest(), &output), bits(oldest(), &model));
    // Only the later levels multiply and add with one rounding.
    assert_eq!(bits(oldest(), &output) == bits(all, &output), Cpu::host() == Some(Cpu::V2));

    Options::new().target_cpu(Cpu::V4).compile(&model, &output).unwrap();
    let error = oldest().load(&output).unwrap_err();
    assert!(error.to_string().contains("CPU features of x86-64-v4 (AVX-512)"), "{error}");
    assert_eq!(Model::load(&output).is_ok(), Cpu::V4.runs_here());
}

#[test]
fn what_only_a_call_could_tell_must_be_given() {
    let folder = folder();
    let path = |name| folder.path().join(name);
    assert!(refusal(folder.path(), "compile unranked.onnx").contains("--shape x="));
    assert!(Model::load(path("unranked.onnx")).unwrap().save(path("never")).is_err());

    let both = Writer::new(17).metadata("owner", "us").input("a", F32, "n").input("b", F32, "n");
    let both = both.op("Neg", "a", "c").op("Neg", "b", "d").output("c, d");
    fs::write(path("both.onnx"), both.bytes()).unwrap();
    let given = [1, 2].map(|n| Tensor::new(&[n], &vec![1f32; n]).unwrap());
    let run = |flags: &str| {
        printed(folder.path(), format!("compile both.onnx {flags}").trim_end());
        let model = Model::load(path("both.anyshape")).unwrap();
        assert_eq!(model.metadata()["owner"], "us");
        call(&model, &given)
    };
    let error = run("").unwrap_err().to_string();
    assert!(error.contains("`a` axis 0 is 1 and `b` axis 0 is 2"), "{error}");
    assert!(error.contains("--split-dim n"));
    assert_eq!(run("--split-dim n").unwrap()[1].shape(), [2]);
}

#[test]
fn a_full_disk_leaves_the_earlier_file() {
    let folder = folder();
    printed(folder.path(), "compile negate.onnx -o out.anyshape");
    let read = || fs::read(folder.path().join("out.anyshape")).unwrap();
    let (before, count) = (read(), || fs::read_dir(folder.path()).unwrap().count());
    let files = count();
    // A write beyond the limit fails as on a full disk, whether or not its signal is ignored.
    let limited = |first: &str| {
        let line = format!(
            "{first} ulimit -c 0; ulimit -f 8; exec $ANYSHAPE_RUNNER \"$0\" compile block.any -o out.anyshape"
        );
        let mut shell = Command::new("sh");
        shell.args(["-c", &line, env!("CARGO_BIN_EXE_anyshape-under-test")]);
        shell.current_dir(folder.path()).output().unwrap()
    };
    for full in ["trap '' XFSZ;", ""].map(limited) {
        assert_eq!(full.status.code(), Some(1));
        assert!(String::from_utf8(full.stderr).unwrap().contains("cannot write `out.anyshape`"));
        assert!(read() == before && count() == files);
    }
    assert!(
        refusal(folder.path(), "compile block.any -o ./block.any").contains("the model itself")
    );
}

#[test]
fn a_loaded_artifact_may_be_replaced_but_never_passes_for_onnx() {
    let folder = folder();
    let path = |name| folder.path().join(name);
    Options::new().compile(path("positions.onnx"), path("live.anyshape")).unwrap();
    let model = Model::load(path("live.anyshape")).unwrap();
    Options::new().compile(path("negate.onnx"), path("live.anyshape")).unwrap();
    let outputs = call(&model, &[Tensor::new(&[2], &[0f32; 2]).unwrap()]).unwrap();
    assert_eq!(outputs[0].as_slice(), Ok(&[1f32, 2.0][..]));

    fs::rename(path("live.anyshape"), path("innocent.onnx")).unwrap();
    let error = Model::load(path("innocent.onnx")).unwrap_err();
    assert!(error.kind() == ErrorKind::File && error.to_string().contains("machine code"));
    fs::write(path("empty.anyshape"), "").unwrap();
    assert!(refusal(folder.path(), "run empty.anyshape").contains("truncated"));
}
