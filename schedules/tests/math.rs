//! Holds compiled vector math to the error table in its module's docs.

use std::f64::consts::{FRAC_PI_2, LN_2};

use anyshape_codegen::{Backend, compile, open_llvm};
use anyshape_core::DType::{self, BF16, F16, F32, F64, U16};
use anyshape_core::Scalar;
use anyshape_core::scalar::{Binary, Func};
use anyshape_loops::{Builder, Role, Val};
use anyshape_runtime::unstable::Code;
use anyshape_schedules::math;
use anyshape_targets::{Cpu, CpuSpec};
use fastrand::Rng;

/// Scalars and vectors, with and without FMA, on each back end.
fn targets() -> Vec<(Backend, Cpu, u16)> {
    let host = Cpu::host().expect("this machine runs a CPU level");
    open_llvm().expect("these tests need libLLVM");
    let lowest = CpuSpec::of(host).architecture.levels().next().unwrap();
    vec![(Backend::Cranelift, lowest, 4), (Backend::Cranelift, host, 1), (Backend::Llvm, host, 16)]
}

/// Runs `f` on every row of `columns` for each target, and asks `check` about each result.
fn run<const N: usize>(
    columns: [&[Scalar]; N],
    f: impl for<'b> Fn([Val<'b>; N]) -> Val<'b>,
    mut check: impl FnMut([Scalar; N], Scalar),
) {
    let count = columns[0].len();
    let padded = count.next_multiple_of(16);
    let mut inputs = columns.map(|column| {
        let size = column[0].dtype().size();
        let mut bytes = vec![0; padded * size];
        column.iter().zip(bytes.chunks_mut(size)).for_each(|(value, slot)| value.write(slot));
        bytes
    });
    for (backend, cpu, lanes) in targets() {
        let b = Builder::new(CpuSpec::of(cpu).has_fma);
        let buffers = columns.map(|column| b.buffer(column[0].dtype(), Role::Input));
        let mut dtype = F32;
        b.tasks(|task| {
            let at = task * i64::from(lanes);
            let result = f(buffers.map(|buffer| b.load(buffer, at, lanes, None)));
            dtype = result.ty.dtype;
            b.store(b.buffer(dtype, Role::Output), at, result, None);
        });
        let code = Code::load(&compile(backend, cpu, &[b.finish()]).unwrap(), 1).unwrap();
        let mut output = vec![0; padded * dtype.size()];
        let table: Vec<_> =
            inputs.iter_mut().chain([&mut output]).map(|b| b.as_mut_ptr()).collect();
        let tasks = padded as i64 / i64::from(lanes);
        // SAFETY: each buffer has `padded` elements, which is all that these tasks touch.
        assert_eq!(unsafe { code.kernel(0)(table.as_ptr(), [].as_ptr(), 0, tasks, &mut 0) }, 0);
        for (row, bytes) in output.chunks(dtype.size()).take(count).enumerate() {
            check(columns.map(|column| column[row]), Scalar::read(dtype, bytes));
        }
    }
}

/// The documented bound, in ULP.
fn bound(name: &str, dtype: DType) -> f64 {
    let start = format!("//! | `{name}` |");
    let row = include_str!("../src/math/mod.rs").lines().find_map(|line| line.strip_prefix(&start));
    let cell = row.expect("the table has every function").split('|').nth(usize::from(dtype == F64));
    cell.unwrap().trim().parse().unwrap()
}

/// The distance between floats of `dtype` near `x`.
fn ulp(dtype: DType, x: f64) -> f64 {
    let power = f64::from_bits(x.to_bits() & (0x7ff << 52));
    match dtype {
        F32 => power.max(f32::MIN_POSITIVE.into()) * f64::from(f32::EPSILON),
        _ => power.max(f64::MIN_POSITIVE) * f64::EPSILON,
    }
}

/// The error in ULP of `scale`. A wrong sign, NaN or infinity is an infinite error.
fn error(actual: Scalar, expected: f64, scale: f64) -> f64 {
    let (dtype, actual) = (actual.dtype(), actual.to_f64());
    let rounded = Scalar::float(dtype, expected).to_f64();
    if actual.is_nan() && expected.is_nan() || actual.to_bits() == rounded.to_bits() {
        0.0
    } else if (actual - rounded).is_finite() && actual.signum() == expected.signum() {
        (actual - expected).abs() / ulp(dtype, scale)
    } else {
        f64::INFINITY
    }
}

/// Checks the largest of the errors that `measure` finds against the table.
fn hold<const N: usize>(
    name: &str,
    columns: [&[Scalar]; N],
    f: impl for<'b> Fn([Val<'b>; N]) -> Val<'b>,
    measure: impl Fn([Scalar; N], Scalar) -> f64,
) {
    let dtype = columns[0][0].dtype();
    let mut worst = (0.0, String::new());
    run(columns, f, |arguments, result| {
        let error = measure(arguments, result);
        if error > worst.0 {
            worst = (error, format!("{:?} gives {result}", arguments.map(Scalar::to_f64)));
        }
    });
    let report = format!("{dtype} {name} is off by {:.2} ULP: {}", worst.0, worst.1);
    println!("{report}");
    assert!(worst.0 <= bound(name, dtype), "{report}");
}

fn specials(dtype: DType) -> Vec<Scalar> {
    let infinity = Scalar::float(dtype, f64::INFINITY).bits();
    let raw = [1, 2, 12345, infinity - 1, infinity + 1, infinity + 0x1ff];
    let values = [0.0, 0.25, 0.5, 1.0, 1.5, 2.0, 3.0, 10.0, 8388609.0, f64::INFINITY, f64::NAN];
    let raw = raw.map(|bits| Scalar::from_bits(dtype, bits));
    let positive = raw.into_iter().chain(values.map(|x| Scalar::float(dtype, x)));
    positive.flat_map(|x| [x, x.unary(anyshape_core::scalar::Unary::Neg)]).collect()
}

/// Every exponent, the ranges where functions bend, and the neighbours of their edges.
fn arguments(dtype: DType, seed: u64) -> Vec<Scalar> {
    let mut rng = Rng::with_seed(seed);
    let mut values = specials(dtype);
    values.extend((0..40_000).map(|_| Scalar::from_bits(dtype, rng.u64(..))));
    for reach in [1e-3, 1.0, 2.0, 8.0, 110.0, 760.0, 2e6] {
        values.extend((0..20_000).map(|_| Scalar::float(dtype, (rng.f64() * 2.0 - 1.0) * reach)));
    }
    let overflows = [126.0, 128.0, 129.0, 150.0, 1022.0, 1024.0, 1025.0, 1075.0].map(|n| n * LN_2);
    let turns = (1..200).map(|n| f64::from(n * n * n) * FRAC_PI_2);
    // No f64 is closer to a multiple of a quarter turn.
    let closest = 6381956970095103.0 * 2f64.powi(797);
    for edge in [0.875, 1.0, 4.0, 5.7, 1e6, 1e18, closest].into_iter().chain(overflows).chain(turns)
    {
        for bits in [edge, -edge].map(|edge| Scalar::float(dtype, edge).bits()) {
            values.extend((bits - 4..bits + 5).map(|bits| Scalar::from_bits(dtype, bits)));
        }
    }
    values
}

fn flushed(result: Scalar, expected: f64) -> bool {
    result == Scalar::from(0f32) && expected < 1.7e-38
}

fn hold_functions(xs: &[Scalar]) {
    for &func in Func::ALL {
        let measure = |[x]: [Scalar; 1], result: Scalar| {
            let (x, expected) = (x.to_f64(), func.eval(x.to_f64()));
            match func {
                Func::Sigmoid if flushed(result, expected) => 0.0,
                Func::Gelu if result.dtype() == F32 && x < 0.0 => error(result, expected, x),
                Func::Gelu => error(result, expected, expected.abs().max(1e-306)),
                _ => error(result, expected, expected),
            }
        };
        hold(&func.to_string(), [xs], |[x]| math::apply(func, x), measure);
    }
}

#[test]
fn functions_keep_their_bounds() {
    [F32, F64].into_iter().for_each(|dtype| hold_functions(&arguments(dtype, 1)));
}

/// Every so many bit patterns, from the first to the last. `ANYSHAPE_MATH_STRIDE=1` tries them all.
#[test]
fn functions_keep_their_bounds_across_the_range_of_f32() {
    let stride = std::env::var("ANYSHAPE_MATH_STRIDE").map_or(16_381, |it| it.parse().unwrap());
    let mut all = (0..=u32::MAX).step_by(stride).map(|bits| f32::from_bits(bits).into()).peekable();
    while all.peek().is_some() {
        let xs: Vec<Scalar> = all.by_ref().take(1 << 22).collect();
        hold_functions(&xs);
        hold_exp_nonpositive(xs);
    }
}

#[test]
fn saturating_functions_reach_their_limits_exactly() {
    let cases = [
        (Func::Tanh, 10f32, 1f32),
        (Func::Erf, -4.0, -1.0),
        (Func::Sigmoid, 20.0, 1.0),
        (Func::Sigmoid, 0.0, 0.5),
        (Func::Gelu, -5.7, -0.0),
        (Func::Gelu, -1e30, -0.0),
        (Func::Gelu, 7.0, 7.0),
        (Func::Exp, 0.0, 1.0),
        (Func::Cos, 0.0, 1.0),
    ];
    for (func, x, expected) in cases {
        run(
            [&[x.into()]],
            |[x]| math::apply(func, x),
            |_, y| assert_eq!(y, expected.into(), "{func}"),
        );
    }
}

#[test]
fn exp_nonpositive_is_exact_at_its_ends_and_never_subnormal() {
    hold_exp_nonpositive(arguments(F32, 2));
}

fn hold_exp_nonpositive(mut xs: Vec<Scalar>) {
    xs.push(0f32.into());
    xs.retain(|x| x.to_f64() <= 0.0 || x.to_f64().is_nan());
    let measure = |[x]: [Scalar; 1], result: Scalar| {
        let expected = x.to_f64().exp();
        assert!(!(result.to_f64() as f32).is_subnormal(), "exp({x}) is {result}");
        if expected == 0.0 || expected == 1.0 {
            assert_eq!(result.to_f64(), expected);
        }
        if flushed(result, expected) { 0.0 } else { error(result, expected, expected) }
    };
    hold("exp_nonpositive", [&xs], |[x]| math::exp_nonpositive(x), measure);
}

fn all_pairs(values: &[Scalar]) -> (Vec<Scalar>, Vec<Scalar>) {
    values.iter().flat_map(|&a| values.iter().map(move |&b| (a, b))).unzip()
}

#[test]
fn float_powers_keep_their_bound() {
    for dtype in [F32, F64] {
        let mut rng = Rng::with_seed(3);
        let (mut bases, mut exponents) = all_pairs(&specials(dtype));
        for base in arguments(dtype, 4) {
            // The results span the whole range, and half of the exponents are whole.
            let reach = if dtype == F32 { 105.0 } else { 750.0 };
            let exponent = (rng.f64() * 2.0 - 1.0) * reach / base.to_f64().abs().ln();
            bases.push(base);
            exponents
                .push(Scalar::float(dtype, if rng.bool() { exponent } else { exponent.round() }));
        }
        let measure = |[x, y]: [Scalar; 2], result| {
            let expected = x.cast(F64).pow(y.cast(F64)).to_f64();
            error(result, expected, expected)
        };
        hold("pow", [&bases, &exponents], |[x, y]| math::pow(x, y), measure);
        for y in [1.0, 2.0, 3.0, 0.5] {
            let measure = |[x]: [Scalar; 1], result| measure([x, y.into()], result);
            hold("pow", [&bases], |[x]| math::pow(x, x.like(y)), measure);
        }
    }
}

#[test]
fn powers_of_small_integers_are_exact() {
    for (dtype, limit) in [(F32, 1 << 24), (F64, 1 << 53)] {
        let pairs = (-300i128..300).flat_map(|x| (0..54).map(move |y| (x, y)));
        let (xs, ys): (Vec<_>, Vec<_>) = pairs
            .filter(|&(x, y)| x.checked_pow(y).is_some_and(|power| power.abs() < limit))
            .map(|(x, y)| (Scalar::int(dtype, x), Scalar::int(dtype, y.into())))
            .unzip();
        let check = |[x, y]: [Scalar; 2], result| {
            assert_eq!(result, Scalar::int(dtype, x.to_int().pow(y.to_int() as u32)), "{x}^{y}");
        };
        run([&xs, &ys], |[x, y]| math::pow(x, y), check);
    }
}

#[test]
fn integer_powers_wrap_and_truncate() {
    for &dtype in DType::ALL.iter().filter(|dtype| dtype.is_int() && !dtype.is_narrow()) {
        let top = 1 << (8 * dtype.size() - 1);
        let values = [0, 1, -1, 2, -2, 3, -3, 7, 31, 64, 101, top, top - 1];
        let (xs, ys) = all_pairs(&values.map(|value| Scalar::int(dtype, value)));
        run([&xs, &ys], |[x, y]| math::pow(x, y), |[x, y], z| assert_eq!(z, x.pow(y), "{x}^{y}"));
        for y in [0, 5, -3] {
            let check = |[x]: [Scalar; 1], z| assert_eq!(z, x.pow(Scalar::int(dtype, y.into())));
            run([&xs], |[x]| math::pow(x, x.like(y)), check);
        }
    }
}

#[test]
fn remainders_are_exact() {
    for dtype in [F32, F64] {
        let (mut xs, mut ys) = all_pairs(&specials(dtype));
        let mut divisors = arguments(dtype, 6);
        Rng::with_seed(7).shuffle(&mut divisors);
        xs.extend(arguments(dtype, 5));
        ys.extend(divisors);
        let measure = |[x, y]: [Scalar; 2], result| {
            let expected = x.binary(Binary::Rem, y).unwrap().to_f64();
            error(result, expected, expected)
        };
        hold("rem", [&xs, &ys], |[x, y]| math::rem(x, y), measure);
    }
}

#[test]
fn half_types_convert_exactly() {
    let same = |a: Scalar, b: Scalar| a == b || a.to_f64().is_nan() && b.to_f64().is_nan();
    for dtype in [F16, BF16] {
        let half = |bits: Scalar| Scalar::from_bits(dtype, bits.bits());
        let all: Vec<_> = (0..1 << 16).map(|bits| Scalar::from_bits(U16, bits)).collect();
        let check = |[x]: [Scalar; 1], y| assert!(same(y, half(x).cast(F32)), "{dtype} {x}: {y}");
        run([&all], |[x]| math::widen(x, dtype), check);

        // Every tie between neighbours, and the floats on either side of it.
        let mut xs = arguments(F32, 8);
        xs.extend([65519.996f32, 65520.0].map(Scalar::from));
        for pair in all.windows(2) {
            let tie = Scalar::float(F32, (half(pair[0]).to_f64() + half(pair[1]).to_f64()) / 2.0);
            xs.extend(
                [-1, 0, 1].map(|d| Scalar::from_bits(F32, tie.bits().wrapping_add_signed(d))),
            );
        }
        let check = |[x]: [Scalar; 1], y| assert!(same(half(y), x.cast(dtype)), "{dtype} {x}: {y}");
        run([&xs], |[x]| math::narrow(x, dtype), check);
    }
}
