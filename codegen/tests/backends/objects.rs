//! Tests of the objects' contents, and of what the back ends and the loader refuse.

use anyshape_codegen::{Backend, Error, compile, disassemble, listing};
use anyshape_core::DType;
use anyshape_loops::{Builder, Dot, Matrix, Nest, Role, Tile, Val};
use anyshape_runtime::unstable::{Code, LoadError};
use anyshape_targets::{Architecture, Cpu, CpuSpec, Word};

use crate::harness::backends;

fn map(dtype: DType, lanes: u16, function: impl Fn(Val<'_>) -> Val<'_>) -> Nest {
    let b = Builder::new(true);
    let [input, output] = [Role::Input, Role::Output].map(|role| b.buffer(dtype, role));
    b.store(output, b.index(0), function(b.load(input, b.index(0), lanes, None)), None);
    b.finish()
}

fn tile(cpu: Cpu) -> Nest {
    let b = Builder::new(CpuSpec::of(cpu).has_fma);
    let n = b.dim(0).id;
    let matrix = Matrix { buf: b.buffer(DType::F32, Role::Scratch), offset: n, stride: n };
    b.tile(Tile {
        word: Word::F32,
        shape: CpuSpec::of(cpu).tiles[0],
        rows: n,
        depth: n,
        accumulate: b.constant(true).id,
        a: matrix,
        a_step: n,
        b: matrix,
        b_panel: n,
        c: matrix,
        prefetch: None,
    });
    b.finish()
}

fn lowest() -> Cpu {
    Architecture::HOST.levels().next().unwrap()
}

fn assembly(backend: Backend, nest: Nest) -> String {
    disassemble(&compile(backend, Cpu::V4, &[nest]).unwrap()).unwrap()
}

#[test]
fn clamps_are_single_instructions() {
    for backend in backends() {
        for lanes in [1, backend.lanes(Cpu::V4)] {
            let text = assembly(backend, map(DType::F32, lanes, |x| x.at_least(-3.0).at_most(5.0)));
            assert!(text.starts_with("kernel_0:"), "{text}");
            assert!(
                text.contains("vmax") && text.contains("vmin") && !text.contains("cmp"),
                "{text}"
            );
            assert_eq!(text.contains("zmm"), lanes == 16, "{text}");
        }
    }
}

#[test]
fn a_constant_divisor_needs_no_check() {
    for backend in backends() {
        let text = assembly(backend, map(DType::I64, 1, |x| x / 7));
        assert!(!["div", "cmp", "cmov"].iter().any(|word| text.contains(word)), "{text}");
    }
}

#[test]
fn a_program_has_each_microkernel_once_and_the_same_bytes_each_time() {
    let nests: Vec<_> = (0..200).map(|_| tile(Cpu::V4)).collect();
    for backend in backends() {
        let objects = compile(backend, Cpu::V4, &nests).unwrap();
        assert!(objects.len() > 1);
        assert!(objects == compile(backend, Cpu::V4, &nests).unwrap());
        let text = disassemble(&objects).unwrap();
        let microkernels = text.lines().filter(|line| line.starts_with("tile_")).count();
        assert_eq!(microkernels, if backend == Backend::Llvm { 6 } else { 0 });
    }
}

#[test]
fn listings_are_in_the_back_ends_own_ir() {
    for backend in backends() {
        let text = listing(backend, Cpu::V3, &[map(DType::F32, 4, |x| x.sqrt())]).unwrap();
        let sqrt = if backend == Backend::Llvm { "@llvm.sqrt.v4f32" } else { " = sqrt v" };
        assert!(text.contains("kernel_0") && text.contains(sqrt), "{text}");
    }
}

#[test]
fn a_nest_for_another_cpu_is_refused() {
    for backend in backends() {
        for nest in [map(DType::F32, 4, |x| x.fma(x, x)), tile(Cpu::V4)] {
            let error = compile(backend, Cpu::V2, &[Nest::default(), nest]).unwrap_err();
            assert!(matches!(error, Error::InvalidNest { kernel: 1, .. }), "{error}");
        }
    }
}

#[test]
fn the_loader_names_what_is_missing_or_repeated() {
    assert!(Code::load(&[], 0).is_ok());
    let mut objects = compile(Backend::Cranelift, lowest(), &[tile(lowest())]).unwrap();
    let error =
        |objects: &[Vec<u8>], kernels| Code::load(objects, kernels).unwrap_err().to_string();
    assert!(error(&objects, 2).contains("needs `kernel_1`"));
    assert!(error(&[objects.clone(), objects.clone()].concat(), 1).contains("defined twice"));

    let name = objects[0].windows(7).position(|bytes| bytes == b"tile_6x").unwrap();
    objects[0][name] = b'm';
    assert!(error(&objects, 1).contains("needs `anyshape_mile_6x"));
}

#[test]
fn damaged_objects_cause_no_panic() {
    for backend in backends() {
        let nests = [map(DType::F32, 4, |x| x + 1.5), tile(lowest())];
        let mut objects = compile(backend, lowest(), &nests).unwrap();
        let mut refused = 0;
        for position in 0..objects[0].len() {
            objects[0][position] ^= 0xff;
            refused += usize::from(matches!(Code::load(&objects, 2), Err(LoadError::Invalid(_))));
            objects[0][position] ^= 0xff;
        }
        assert!(refused > 0 && Code::load(&objects, 2).is_ok());
        objects[0].truncate(100);
        assert!(Code::load(&objects, 2).is_err() && disassemble(&objects).is_err());
    }
}

#[test]
fn code_for_the_other_architecture_is_refused() {
    let other = if lowest() == Cpu::Arm { Cpu::V2 } else { Cpu::Arm };
    let objects = compile(Backend::Cranelift, other, &[tile(other)]).unwrap();
    assert!(Code::load(&objects, 1).unwrap_err().to_string().contains("it is not a relocatable"));
}

#[test]
fn arm_code_uses_neon_and_calls_the_runtimes_tiles() {
    for backend in backends() {
        for (cpu, nest, expected) in [
            (Cpu::Arm, map(DType::F32, 4, |x| x.fma(x, x)), "fmla v"),
            (Cpu::Arm, tile(Cpu::Arm), "; anyshape_tile_6x16_aarch64\n"),
            (Cpu::Arm, map(DType::I32, 4, |x| x.dot(Dot::Signed, x, x)), "addp v"),
            (Cpu::ArmDotprod, map(DType::I32, 4, |x| x.dot(Dot::Signed, x, x)), " sdot v"),
            (Cpu::ArmI8mm, map(DType::I32, 4, |x| x.dot(Dot::Bytes, x, x)), " usdot v"),
        ] {
            let text = disassemble(&compile(backend, cpu, &[nest]).unwrap()).unwrap();
            assert!(text.contains(expected), "{backend:?} for {cpu}:\n{text}");
            assert_eq!(text.contains("dot"), expected.contains("dot"), "{text}");
        }
    }
}

/// Windows grows a stack only through its guard page, and may overwrite what lies below the stack pointer.
#[test]
fn large_frames_are_probed_and_nothing_lies_below_the_stack_pointer() {
    let spilling = |count: i64| {
        let b = Builder::new(false);
        let buf = b.buffer(DType::F32, Role::Output);
        let values = Vec::from_iter((0..count).map(|n| b.load(buf, b.dim(0) + 4 * n, 4, None)));
        (0..).zip(values).for_each(|(n, it)| b.store(buf, b.dim(1) + 4 * n, it + 1.0, None));
        b.finish()
    };
    for backend in backends() {
        let [small, large] = [20, 1000].map(|count| {
            disassemble(&compile(backend, Cpu::V2, &[spilling(count)]).unwrap()).unwrap()
        });
        assert!(small.contains("[rsp") && !small.contains("[rsp-"), "{small}");
        assert!(large.matches("sub rsp, 0x1000\n").count() >= 3, "{backend:?}:\n{}", &large[..999]);
    }
}
