//! Cross-compiling, and artifacts for several architectures. These tests run on every platform.

use std::fs;

use anyshape::{Cpu, Model, Options};
use anyshape_runtime::unstable::Artifact;
use anyshape_targets::Architecture;
use anyshape_tests::{call, inputs, parse};

use crate::cli::{anyshape, folder, printed, refusal};

/// The lowest level of this machine's architecture, and that of the other.
fn levels() -> [Cpu; 2] {
    if Architecture::HOST == Architecture::X86_64 {
        [Cpu::V2, Cpu::Arm]
    } else {
        [Cpu::Arm, Cpu::V2]
    }
}

#[test]
fn the_wrong_machine_is_told_what_the_file_holds() {
    let (folder, [own, other]) = (folder(), levels());
    printed(folder.path(), &format!("compile block.any --target-cpu {other}"));
    let error = refusal(folder.path(), "run block.anyshape --at batch=1,seq=3");
    let expected = format!("holds code for {other}, but this machine is {}", Cpu::host().unwrap());
    assert!(
        error.contains(&expected) && error.contains(&format!("--target-cpu {own} too")),
        "{error}"
    );
}

#[test]
fn one_artifact_serves_both_architectures_with_one_copy_of_the_weights() {
    let (folder, [own, other]) = (folder(), levels());
    let [model, alone, both] = ["block.any", "alone", "both"].map(|name| folder.path().join(name));
    Options::new().target_cpu(own).compile(&model, &alone).unwrap();
    Options::new().target_cpu(own).target_cpu(other).compile(&model, &both).unwrap();
    let [small, large] = [&alone, &both].map(|path| Artifact::open(path, false).unwrap().image);
    assert_eq!(Vec::from_iter(large.targets.iter().map(|it| &it.target)), ["x86-64-v2", "aarch64"]);
    assert!(small.weights.memory.bytes() == large.weights.memory.bytes());

    let given = inputs(&parse(&fs::read_to_string(model).unwrap()), &[2, 20]);
    let [alone, both] =
        [alone, both].map(|path| call(&Model::load(path).unwrap(), &given).unwrap());
    assert_eq!(alone, both);
}

#[test]
fn each_arm_level_calls_its_own_tiles() {
    let folder = folder();
    let text = "anyshape 1
        %x: u8[n, 64] = input x\n %w: i8[64, 64] = random seed 1 scale 127\n %p = matmul %x, %w
        %h: bf16[n, 64] = input h\n %v: bf16[64, 64] = random seed 2 scale 1\n %q = matmul %h, %v
        output p = %p\n output q = %q";
    fs::write(folder.path().join("narrow.any"), text).unwrap();
    for (cpu, routines) in [
        (Cpu::Arm, ["shorts_tile_6x16_aarch64", "tile_6x16_aarch64"]),
        (Cpu::ArmDotprod, ["centered_tile_6x16_aarch64_dotprod", "tile_3x32_aarch64"]),
        (Cpu::ArmI8mm, ["bytes_tile_96x64_aarch64_i8mm", "bytes_tile_6x16_aarch64_i8mm"]),
        (Cpu::ArmBf16, ["bytes_tile_96x64_aarch64_i8mm", "odd_bf16_tile_96x64_aarch64_bf16"]),
    ] {
        let code =
            printed(folder.path(), &format!("dump narrow.any --stage asm --target-cpu {cpu}"));
        for routine in routines {
            assert!(code.contains(&format!("; anyshape_{routine}\n")), "{cpu} lacks {routine}");
        }
        let reserved = code.lines().find(|line| line.contains(" x18") || line.contains(" w18"));
        assert_eq!(reserved, None, "on {cpu}");
    }
}

#[test]
fn the_cache_is_filled_before_the_exit_and_then_used() {
    let folder = folder();
    let run =
        || printed(folder.path(), "ANYSHAPE_CACHE_DIR=né/cache run block.any --at batch=1,seq=3");
    assert!(run().starts_with("compiled") && !run().starts_with("compiled"));
    let cleared = printed(folder.path(), "ANYSHAPE_CACHE_DIR=né/cache cache clear");
    assert!(cleared.starts_with("removed"), "{cleared}");
    assert!(run().starts_with("compiled"));
}

#[test]
fn an_output_replaces_a_file_that_is_open_but_never_the_model() {
    let folder = folder();
    let output = folder.path().join("block.anyshape");
    fs::write(&output, "older").unwrap();
    let older = fs::File::open(&output).unwrap();
    let compile = "compile block.any --backend cranelift";
    let ran = anyshape(folder.path(), compile);
    assert_eq!(std::io::read_to_string(older).unwrap(), "older");
    // Some file systems of Windows cannot replace an open file, and nor can Wine 8.
    if cfg!(windows) && ran.status == Some(1) {
        assert!(ran.stderr.contains("cannot write `block.anyshape`"), "{}", ran.stderr);
        assert_eq!(fs::read(&output).unwrap(), b"older");
        printed(folder.path(), compile);
    }
    Model::load(output).unwrap();
    assert!(
        refusal(folder.path(), "compile block.any -o in/../block.any").contains("it is the model")
    );
}

#[test]
fn a_missing_llvm_comes_with_advice_for_this_system() {
    let folder = folder();
    let ran = anyshape(folder.path(), "ANYSHAPE_LLVM=absent compile block.any");
    let advice = cfg_select! {
        windows => { "winget install" }
        target_os = "macos" => { "brew install" }
        _ => { "libllvm22" }
    };
    assert_eq!(ran.status, Some(0), "{}", ran.stderr);
    assert!(
        ["using Cranelift", "absent", advice].iter().all(|it| ran.stderr.contains(it)),
        "{}",
        ran.stderr
    );
}
