//! Tests that the simulator finds each kind of fault, and accepts the same kernel without it.

use anyshape_core::DType::{self, F32, U16, U32};
use anyshape_core::Scalar;
use anyshape_loops::{Buf, Builder, Factors, GpuStmt, Role, Val};
use anyshape_simulator::Byte;

const THREADS: u32 = 64;

struct Kernel<'b> {
    b: &'b Builder,
    block: Val<'b>,
    thread: Val<'b>,
    /// 128 elements that count from 0.
    input: Buf,
    /// 128 elements.
    output: Buf,
    /// 64 elements.
    shared: Buf,
}

fn launch(
    threads: u32,
    blocks: i64,
    body: impl FnOnce(Kernel<'_>),
) -> Result<Vec<Option<f32>>, String> {
    let builder = Builder::for_gpu(threads);
    let b = &builder;
    let roles = [Role::Input, Role::Output, Role::Shared { start: 0, length: 64 }];
    let [input, output, shared] = roles.map(|role| b.buffer(F32, role));
    b.tasks(|block| body(Kernel { b, block, thread: b.thread(), input, output, shared }));
    let bytes = (0..128u8).flat_map(|n| f32::from(n).to_le_bytes());
    let given: Vec<Byte> = bytes.map(|byte| Some(byte).into()).collect();
    let results = vec![Byte::default(); 4 * 128];
    assert_eq!(
        anyshape_simulator::simulate(
            &builder.finish(),
            anyshape_targets::Gpu::Sm80,
            &[&given, &results],
            &[],
            blocks
        )?,
        None
    );
    let element = |bytes: &[Byte]| {
        let bytes: Vec<u8> = bytes.iter().map(Byte::get).collect::<Option<_>>()?;
        Some(Scalar::read(F32, &bytes).to_f64() as f32)
    };
    Ok(results.chunks(4).map(element).collect())
}

/// `body` is told whether to have the fault.
fn finds(message: &str, body: impl Fn(Kernel<'_>, bool)) {
    launch(THREADS, 2, |kernel| body(kernel, false)).unwrap();
    let error = launch(THREADS, 2, |kernel| body(kernel, true)).unwrap_err();
    assert!(error.contains(message), "{error}");
}

impl<'b> Kernel<'b> {
    fn put(&self, value: Val<'b>) {
        self.b.store(self.output, self.block * 64 + self.thread, value, None);
    }

    fn share(&self) {
        self.b.store(self.shared, self.thread, self.thread.cast(F32), None);
    }

    fn neighbours(&self) -> Val<'b> {
        self.b.load(self.shared, self.thread ^ 1, 1, None)
    }

    fn barrier_unless(&self, skipped: bool) {
        self.b.when(self.b.constant(!skipped), || self.b.barrier());
    }
}

#[test]
fn races_within_a_block() {
    finds("reads offset 1, which another thread, with no barrier between, writes", |k, fault| {
        k.share();
        k.barrier_unless(fault);
        k.put(k.neighbours());
    });
    finds("writes offset 0, which another thread, with no barrier between, reads", |k, fault| {
        k.share();
        k.b.barrier();
        k.put(k.neighbours());
        k.barrier_unless(fault);
        k.share();
    });
    finds("which another thread, with no barrier between, writes", |k, fault| {
        let is_on = k.thread.lt(1 + i64::from(fault));
        k.b.store(k.shared, k.b.index(0), k.b.zero(F32), Some(is_on));
    });
}

#[test]
fn races_between_blocks() {
    finds("which another block writes", |k, fault| {
        k.b.barrier();
        k.b.store(k.output, k.block * i64::from(!fault) * 64 + k.thread, k.b.zero(F32), None);
    });
}

#[test]
fn a_copy_that_is_not_waited_for() {
    finds("a copy that was not waited for", |k, fault| {
        let [to, from] = [k.shared, k.input].map(|buf| Builder::access(buf, k.thread, 1, None));
        k.b.gpu(GpuStmt::Copy(to, from, 1));
        k.b.gpu(GpuStmt::Commit);
        k.b.gpu(GpuStmt::Wait(fault.into()));
        k.b.barrier();
        k.put(k.neighbours());
    });
}

#[test]
fn stray_and_misaligned_accesses() {
    for shift in [-1, 65] {
        finds("outside the 128 elements", |k, fault| {
            k.put(k.b.load(k.input, k.thread + shift * i64::from(fault), 1, None))
        });
    }
    finds("misaligned for 16 bytes", |k, fault| {
        k.put(k.b.load(k.input, k.b.index(if fault { 2 } else { 4 }), 4, None).lane(0))
    });
}

#[test]
fn reads_of_unwritten_memory() {
    // What one block leaves in shared memory is not there for the next.
    finds("in block 1: thread 0 reads offset 1, which nothing has written", |k, fault| {
        k.b.when(k.block.lt(2 - i64::from(fault)), || k.share());
        k.b.barrier();
        k.put(k.neighbours());
    });
}

#[test]
fn collectives_that_some_threads_miss() {
    finds("only 32 threads of the block", |k, fault| {
        k.b.when(k.thread.lt(if fault { 32 } else { 64 }), || k.b.barrier())
    });
    finds("only part of warp 0", |k, fault| {
        let shuffle = || k.put(k.thread.cast(F32).shuffle(k.b.index(0)));
        k.b.when(k.thread.lt(if fault { 31 } else { 32 }), shuffle)
    });
}

#[test]
fn launches_beyond_the_limits() {
    let refusal = |threads, blocks, length| {
        launch(threads, blocks, |k| _ = k.b.buffer(F32, Role::Shared { start: 0, length })).err()
    };
    assert_eq!(refusal(1024, 1, 99 << 8), None);
    assert_eq!(refusal(1056, 1, 1).unwrap(), "no block has 1056 threads");
    assert_eq!(refusal(32, 1, 100 << 8).unwrap(), "no block has 102400 bytes of shared memory");
    assert_eq!(refusal(32, 1 << 31, 1).unwrap(), "a device cannot launch 2147483648 blocks");
}

#[test]
fn shuffles_stay_within_a_warp_and_keep_every_bit() {
    let results = launch(THREADS, 1, |k| {
        let wide = ((k.thread << 40) + 1).shuffle(k.thread + 1);
        k.put(((wide >> 40) * (wide & 0xff)).cast(F32))
    });
    let expected = (0..64u8).map(|n| Some(f32::from(n / 32 * 32 + (n + 1) % 32)));
    assert!(results.unwrap()[..64].iter().copied().eq(expected));
}

/// Checks single entries of the PTX manual's fragment figures: one element of `a`, one of `b`, and
/// the thread and lane of the result that get their product.
#[test]
fn fragments_lie_where_the_manual_says() {
    // Each is a thread, a register and the place within it.
    let cases = [
        // Row 9, column 11 of `a`, and row 11, column 5 of `b`.
        (Factors::F16, [(5, 3, 1), (21, 1, 1)], (6, 3)),
        // Row 2, column 14, and row 14, column 0.
        (Factors::BF16, [(11, 2, 0), (3, 1, 0)], (8, 0)),
        // Row 15, column 1, and row 1, column 6.
        (Factors::Tf32, [(29, 1, 0), (25, 0, 0)], (31, 2)),
    ];
    for (factors, [left, right], (thread, lane)) in cases {
        let results = launch(32, 1, |k| {
            let holding = |(thread, register, place): (i64, usize, i64), n: usize| {
                let bits = k.b.constant(3f32).narrow(factors).cast(U32) << (16 * place);
                (k.thread.eq(thread) & k.b.constant(n == register)).select(bits, 0)
            };
            let (a, b) =
                ([0, 1, 2, 3].map(|n| holding(left, n)), [0, 1].map(|n| holding(right, n)));
            k.b.store(k.output, k.thread * 4, k.b.mma(factors, a, b, k.b.zero(F32).splat(4)), None);
        });
        let expected = (0..128).map(|n| Some(if n == 4 * thread + lane { 9.0 } else { 0.0 }));
        assert!(results.unwrap().into_iter().eq(expected), "{factors}");
    }
}

#[test]
fn matrices_are_loaded_by_rows_or_transposed() {
    // Thread 6 has row 1, columns 4 and 5 of matrix 2, whose first element is number 128.
    for (transposed, pair) in [(false, [140.0, 141.0]), (true, [161.0, 169.0])] {
        let results = launch(32, 1, |k| {
            let shared_u16 = k.b.buffer(U16, Role::Shared { start: 0, length: 256 });
            let numbers = k.thread * 8 + k.b.iota(DType::I64, 8);
            k.b.store(shared_u16, k.thread * 8, numbers.cast(U16), None);
            k.b.barrier();
            let third = k.b.load_matrices(shared_u16, k.thread * 8, transposed)[2];
            for (n, half) in (0..).zip([third & 0xffff, third >> 16]) {
                k.b.store(k.output, k.thread * 2 + n, half.cast(F32), None);
            }
        });
        assert_eq!(results.unwrap()[12..14], pair.map(Some));
    }
}

#[test]
fn a_survey_finds_bank_conflicts_and_uncoalesced_accesses() {
    for (stride, factors) in [(1, vec![]), (2, vec![2, 2]), (33, vec![7]), (32, vec![7, 32])] {
        let builder = Builder::for_gpu(THREADS);
        let [input, shared] = [Role::Input, Role::Shared { start: 0, length: 4096 }]
            .map(|role| builder.buffer(F32, role));
        let offset = builder.thread() * stride;
        builder.store(shared, offset, builder.load(input, offset, 1, None), None);
        let found = anyshape_simulator::slow_accesses(&builder.finish(), &[]).unwrap();
        assert_eq!(Vec::from_iter(found.iter().map(|it| it.factor)), factors, "{found:?}");
    }
}
