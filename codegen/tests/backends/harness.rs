//! Runs a nest in the interpreter and as compiled code, and compares every buffer.

use std::ops::Range;

use anyshape_codegen::{Backend, compile, open_llvm};
use anyshape_core::{DType, Scalar};
use anyshape_loops::{Buf, Builder, Nest, Role};
use anyshape_runtime::unstable::Code;
use anyshape_targets::{Cpu, CpuSpec};

pub const LANES: [u16; 5] = [1, 2, 4, 8, 16];

/// The element types of the loop IR.
pub fn dtypes() -> impl Iterator<Item = DType> {
    DType::ALL.iter().copied().filter(|dtype| dtype.widened() == *dtype)
}

/// Both back ends. A missing LLVM fails the test, unless it was turned off by name.
pub fn backends() -> Vec<Backend> {
    match open_llvm() {
        Ok(()) => vec![Backend::Cranelift, Backend::Llvm],
        Err(_) if std::env::var("ANYSHAPE_LLVM").is_ok_and(|name| name == "none") => {
            vec![Backend::Cranelift]
        }
        Err(error) => panic!("{error}\n  To test Cranelift alone, set ANYSHAPE_LLVM=none"),
    }
}

/// The levels that this machine runs.
pub fn cpus() -> impl Iterator<Item = Cpu> {
    assert!(Cpu::host().is_some(), "this machine runs no CPU level");
    Cpu::ALL.iter().copied().filter(|cpu| cpu.runs_here())
}

/// A nest under construction, with the initial contents of its buffers.
pub struct Draft {
    pub b: Builder,
    buffers: std::cell::RefCell<Vec<Vec<u8>>>,
}

impl Draft {
    pub fn new(cpu: Cpu) -> Self {
        Self { b: Builder::new(CpuSpec::of(cpu).has_fma), buffers: Default::default() }
    }

    pub fn buffer<T: Into<Scalar>>(&self, role: Role, values: impl IntoIterator<Item = T>) -> Buf {
        let values: Vec<Scalar> = values.into_iter().map(Into::into).collect();
        let dtype = values[0].dtype();
        let bytes = |value: &Scalar| value.bits().to_le_bytes().into_iter().take(dtype.size());
        self.buffers.borrow_mut().push(values.iter().flat_map(bytes).collect());
        self.b.buffer(dtype, role)
    }

    /// An output that starts as a pattern, so that a stray zero shows.
    pub fn output(&self, dtype: DType, count: usize) -> Buf {
        self.buffer(Role::Output, (0..count).map(|i| Scalar::int(dtype, i as i128 % 3 * 37)))
    }

    /// Finishes the nest, to be called once with each of these dims and task ranges.
    pub fn calls(self, calls: impl IntoIterator<Item = (Vec<i64>, Range<i64>)>) -> Case {
        let calls = calls.into_iter().collect();
        Case { nest: self.b.finish(), buffers: self.buffers.into_inner(), calls }
    }
}

pub struct Case {
    pub nest: Nest,
    buffers: Vec<Vec<u8>>,
    calls: Vec<(Vec<i64>, Range<i64>)>,
}

type Outcome = (Option<(u32, i64)>, Vec<Vec<u8>>);

/// Compares every call of the cases made for each level.
pub fn check(cases: impl Fn(Cpu) -> Vec<Case>) {
    for cpu in cpus() {
        let cases = cases(cpu);
        let nests: Vec<_> = cases.iter().map(|case| case.nest.clone()).collect();
        let load = |backend| {
            let objects = compile(backend, cpu, &nests).unwrap_or_else(|error| panic!("{error}"));
            (backend, Code::load(&objects, nests.len()).unwrap_or_else(|error| panic!("{error}")))
        };
        let programs: Vec<_> = backends().into_iter().map(load).collect();
        for (index, case) in cases.iter().enumerate() {
            for (dims, tasks) in &case.calls {
                let expected = case.interpret(cpu, dims, tasks);
                for (backend, code) in &programs {
                    if let Err(why) = case.compare(&expected, &case.run(code, index, dims, tasks)) {
                        panic!("{backend:?} for {cpu}, dims {dims:?}: {why}\n{}", case.nest);
                    }
                }
            }
        }
    }
}

impl Case {
    fn interpret(&self, cpu: Cpu, dims: &[i64], tasks: &Range<i64>) -> Outcome {
        let mut buffers = self.buffers.clone();
        let mut slices: Vec<_> = buffers.iter_mut().map(Vec::as_mut_slice).collect();
        let status = self.nest.interpret(cpu, &mut slices, dims, tasks.clone());
        (status.unwrap_or_else(|why| panic!("{why}\n{}", self.nest)), buffers)
    }

    /// Each buffer is misaligned by a byte, and lies between bytes that must not change.
    fn run(&self, code: &Code, index: usize, dims: &[i64], tasks: &Range<i64>) -> Outcome {
        const FENCE: [u8; 129] = [0xa5; 129];
        let mut fenced: Vec<_> =
            self.buffers.iter().map(|b| [&FENCE, &b[..], &FENCE].concat()).collect();
        let table: Vec<_> = fenced.iter_mut().map(|b| b[FENCE.len()..].as_mut_ptr()).collect();
        let mut detail = 0;
        // SAFETY: the kernel needs every access to be within its buffers. The interpreter has made
        // the same call and checked that.
        let status = unsafe {
            code.kernel(index)(table.as_ptr(), dims.as_ptr(), tasks.start, tasks.end, &mut detail)
        };
        let inside = |buffer: &Vec<u8>| {
            let bytes = buffer.strip_prefix(&FENCE).and_then(|rest| rest.strip_suffix(&FENCE));
            bytes.unwrap_or_else(|| panic!("a write out of bounds in\n{}", self.nest)).to_vec()
        };
        ((status != 0).then_some((status, detail)), fenced.iter().map(inside).collect())
    }

    fn compare(&self, expected: &Outcome, actual: &Outcome) -> Result<(), String> {
        if expected.0 != actual.0 {
            return Err(format!("the status is {:?}, not {:?}", actual.0, expected.0));
        }
        for (buf, (want, got)) in expected.1.iter().zip(&actual.1).enumerate() {
            let dtype = self.nest.buffers[buf].dtype;
            for (i, (want, got)) in
                want.chunks(dtype.size()).zip(got.chunks(dtype.size())).enumerate()
            {
                let is_nan = |bytes| Scalar::read(dtype, bytes).to_f64().is_nan();
                if want != got && !(is_nan(want) && is_nan(got)) {
                    let [want, got] = [want, got].map(|bytes| Scalar::read(dtype, bytes));
                    return Err(format!("element {i} of buffer {buf} is {got}, not {want}"));
                }
            }
        }
        Ok(())
    }
}

/// 32 edge cases for operations on `dtype`.
pub fn edges(dtype: DType) -> [Scalar; 32] {
    let two = |power| 2f64.powi(power);
    if dtype.is_float() {
        let (tiny, huge) = (Scalar::from_bits(dtype, 1).to_f64(), f64::from(f32::MAX));
        #[rustfmt::skip]
        let values = [
            0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, -2.5, 0.1, -1.0 / 3.0, 127.5, -128.9, 255.9,
            256.0, -32769.0, 65535.5, two(23) - 0.5, two(31) - 0.5, -two(31), two(32) - 256.0,
            two(32), two(63), -two(63), two(64) - two(40), two(64), tiny, huge, -1e300,
            f64::INFINITY, f64::NEG_INFINITY, f64::NAN,
        ];
        return values.map(|value| Scalar::float(dtype, value));
    }
    if dtype == DType::Bool {
        return std::array::from_fn(|i| (0x9e37_00f5u32 >> i & 1 == 1).into());
    }
    let top = 1i128 << (8 * dtype.size() - 1);
    // The last four fall just beside a tie when they are rounded to a float.
    #[rustfmt::skip]
    let values = [
        0, 1, -1, 2, -2, 3, 7, -7, 8, 15, 16, 31, 32, 33, 63, 64, 100, -100, 255, 256, 65537, top,
        top - 1, top + 1, top / 2, top / 3, 0x1234_5678_9abc_def1, -0x0fed_cba9_8765_4321,
        (1 << 24) + 1, (1 << 53) + 1, (1 << 60) + (1 << 36) + 1, (1 << 63) + (1 << 39) + 1,
    ];
    values.map(|value| Scalar::int(dtype, value))
}
