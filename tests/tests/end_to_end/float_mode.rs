//! A host program that has changed its thread's floating-point mode gets the same results, and
//! keeps its mode.

use std::arch::asm;

use anyshape::plugin::{self, Call, Operator};
use anyshape::{DType, Graph, Model, Operators, Options, Tensor};
use anyshape_tests::{backends, call};

/// Flush-to-zero and rounding towards zero: as MXCSR with denormals-are-zero too, or as FPCR.
const ODD: u64 =
    if cfg!(target_arch = "x86_64") { 0x1f80 | 0x8000 | 0x40 | 0x6000 } else { 7 << 22 };

fn mode() -> u64 {
    let mut value = 0u64;
    // SAFETY: either instruction only writes `value`.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("stmxcsr [{}]", in(reg) &mut value);
        #[cfg(target_arch = "aarch64")]
        asm!("mrs {}, fpcr", inout(reg) value);
    }
    value & !0x3f
}

fn set_odd_mode() {
    // SAFETY: no reserved bit is set, and the callers do no arithmetic of their own afterwards.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("ldmxcsr [{}]", in(reg) &ODD);
        #[cfg(target_arch = "aarch64")]
        asm!("msr fpcr, {}", in(reg) ODD);
    }
}

/// Runs `work` on a thread in the odd mode. Workers that it starts inherit that.
fn in_odd_mode<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let odd = || {
        set_odd_mode();
        let result = work();
        assert_eq!(mode(), ODD);
        result
    };
    std::thread::scope(|scope| scope.spawn(odd).join().unwrap())
}

/// Subnormal and inexact results: folded on import, computed at load, and computed in each call.
const MODEL: &str = "anyshape 1
    %x: f32[n] = input x
    %tiny: f32[] = fill 1e-20
    %folded = mul %tiny, %tiny
    %table: f32[1000] = random seed 1 scale 1e-20
    %at_load = mul %table, %tiny
    %scaled = mul %x, %tiny
    %in_call = sqrt %scaled
    output folded = %folded
    output at_load = %at_load
    output in_call = %in_call";

fn run(model: &Model, x: &Tensor) -> Vec<Tensor> {
    call(model, std::slice::from_ref(x)).unwrap()
}

#[test]
fn compiles_and_calls_do_not_depend_on_the_mode() {
    let x = Tensor::new(&[1 << 20], &vec![3e-20f32; 1 << 20]).unwrap();
    for options in backends().into_iter().map(|options| options.cache(false).threads(4)) {
        let load = || options.load_bytes(MODEL.as_bytes()).unwrap();
        let compiled_oddly = in_odd_mode(load);
        let called_oddly = in_odd_mode(|| run(&compiled_oddly, &x));
        let expected = run(&load(), &x);
        assert_eq!(expected[0].as_slice::<f32>().unwrap(), [1e-20f32 * 1e-20]);
        assert!(
            expected[2].as_slice::<f32>().unwrap().iter().all(|&y| y == (3e-20f32 * 1e-20).sqrt())
        );
        assert!(run(&compiled_oddly, &x) == expected && called_oddly == expected);
    }
}

#[test]
fn the_builder_does_not_depend_on_the_mode() {
    let build = || {
        let g = Graph::new();
        let y = g.input("x", DType::F32, ["n"]) + g.full((), 1e-20, DType::F32) * 1e-20 + 1e-41f32;
        g.compile([("y", y)]).unwrap()
    };
    let y = run(&in_odd_mode(build), &Tensor::new(&[1], &[0f32]).unwrap());
    assert_eq!(y[0].as_slice::<f32>().unwrap(), [1e-20f32 * 1e-20 + 1e-41]);
}

#[test]
fn a_mode_that_a_native_operator_sets_ends_with_it() {
    fn copy_and_flush(call: &Call) -> plugin::Result<()> {
        call.output::<f32>(0)?.copy_from_slice(&call.input::<f32>(0)?);
        set_odd_mode();
        Ok(())
    }
    let (g, mut operators) = (Graph::new(), Operators::new());
    operators.add(Operator::new("test.Flush", "f32[n] -> f32[n]", copy_and_flush)).unwrap();
    let [copy] = g.call(&operators, "test.Flush", [g.input("x", DType::F32, ["n"])], []);
    let (model, before) = (g.compile([("y", copy * 1e-20)]).unwrap(), mode());
    let y = run(&model, &Tensor::new(&[1], &[1e-20f32]).unwrap());
    assert_eq!((mode(), y[0].as_slice::<f32>().unwrap()), (before, &[1e-20f32 * 1e-20][..]));
}

#[test]
fn a_failed_load_restores_the_mode() {
    assert!(in_odd_mode(|| Options::new().load_bytes(b"anyshape 1\n%y = abs %x").is_err()));
}
