//! Measures this machine's peak arithmetic throughput and memory bandwidth, the two limits of a
//! roofline model.

use std::hint::black_box;
use std::sync::Barrier;
use std::time::{Duration, Instant};

use anyshape_codegen::{self as codegen, Backend};
use anyshape_core::{AlignedBytes, DType};
use anyshape_loops::{Builder, Matrix, Nest, Prefetch, Role, Tile};
use anyshape_program::{KernelFn, PANEL};
use anyshape_runtime::unstable::Code;
use anyshape_runtime::{Error, Result};
use anyshape_targets::{Cpu, CpuSpec, Word};

use crate::codegen_error;

/// Operands of this depth stay in the first-level cache.
const DEPTH: i64 = 64;

/// The number of register tiles in one trial, which then is shorter than a scheduler's time slice.
const TILES: i64 = 1_000;

/// How long trials are repeated for each limit.
const DURATION: Duration = Duration::from_millis(200);

/// The bytes that all threads read in the bandwidth trial, far more than any cache holds.
const STREAMED: usize = 512 << 20;

/// The peak rates of a machine, over all the threads of a call.
pub struct Limits {
    /// Floating-point operations per second.
    pub flops: f64,
    /// Bytes read from main memory per second.
    pub bytes: f64,
}

/// Builds the probe kernel, in which each task accumulates one register tile. With `streams`, a
/// tile is one row and reads fresh memory, which measures bandwidth. Otherwise it is a whole tile
/// over cached data, which measures arithmetic.
fn probe(cpu: Cpu, streams: bool) -> Nest {
    let b = Builder::new(CpuSpec::of(cpu).has_fma);
    let (source, sums) = (b.buffer(DType::F32, Role::Input), b.buffer(DType::F32, Role::Output));
    let shapes = CpuSpec::of(cpu).tiles;
    let shape = *shapes
        .iter()
        .find(|shape| !streams || i64::from(shape.cols) == PANEL)
        .unwrap_or(&shapes[0]);
    b.tasks(|task| {
        let offset = if streams { task * (DEPTH * PANEL) } else { b.index(0) };
        let matrix = |buf, offset: anyshape_loops::Val<'_>, stride| Matrix {
            buf,
            offset: offset.id,
            stride: b.index(stride).id,
        };
        b.tile(Tile {
            word: Word::F32,
            shape,
            rows: b.index(if streams { 1 } else { shape.rows.into() }).id,
            depth: b.index(DEPTH).id,
            accumulate: b.constant(false).id,
            a: matrix(source, b.index(0), DEPTH),
            a_step: b.index(1).id,
            b: matrix(source, offset, PANEL),
            b_panel: b.index(DEPTH * PANEL).id,
            c: matrix(sums, b.index(0), 2 * PANEL),
            prefetch: streams.then(|| Prefetch {
                buf: source,
                offset: (offset + DEPTH * PANEL).id,
                stride: b.index(PANEL).id,
                second: Some(b.index(PANEL / 2).id),
            }),
        });
    });
    b.finish()
}

/// The time in which each of `threads` runs `tasks` on its own `bytes` of memory, while the others do.
///
/// Other work on the machine only ever adds time, so this is a low quantile of many short trials. It is
/// not the least, which may be of a moment when a thread had a shared core to itself.
fn seconds(kernel: KernelFn, threads: usize, tasks: i64, bytes: usize) -> Result<f64> {
    let mut sources: Vec<_> =
        (0..threads).map(|_| AlignedBytes::zeroed(bytes)).collect::<Result<_, _>>()?;
    // Untouched pages would all be one page of zeros. These bytes make floats near 0.01.
    sources.iter_mut().for_each(|source| source.fill(0x3c));
    let run = |source: &AlignedBytes| {
        let mut sums = [0f32; 16 * 2 * PANEL as usize];
        let buffers = [source.start(), sums.as_mut_ptr().cast()];
        // SAFETY: the probe reads no dims, and stays within these buffers for this many tasks.
        black_box(unsafe { kernel(buffers.as_ptr(), std::ptr::null(), 0, tasks, &mut 0) });
    };
    let ready = Barrier::new(threads);
    let trials = |source| {
        ready.wait();
        let (start, mut times) = (Instant::now(), Vec::new());
        while times.is_empty() || start.elapsed() < DURATION {
            let before = Instant::now();
            run(source);
            times.push(before.elapsed());
        }
        times
    };
    let mut times: Vec<Duration> = std::thread::scope(|scope| {
        let running = Vec::from_iter(sources.iter().map(|source| scope.spawn(|| trials(source))));
        running
            .into_iter()
            .flat_map(|thread| thread.join().expect("a trial cannot panic"))
            .collect()
    });
    times.sort_unstable();
    Ok(times[times.len() / 10].as_secs_f64())
}

/// Measures the peaks on this many threads, with code for `cpu`, which this machine must run.
pub fn measure(cpu: Cpu, threads: usize) -> Result<Limits> {
    // Cranelift's code calls the runtime's tile routines, which reach peak speed and need no
    // libLLVM.
    let objects = codegen::compile(Backend::Cranelift, cpu, &[probe(cpu, false), probe(cpu, true)]);
    let code = Code::load(&objects.map_err(codegen_error)?, 2).map_err(Error::bug)?;
    let (shape, block) = (CpuSpec::of(cpu).tiles[0], (DEPTH * PANEL) as usize * size_of::<f32>());
    let flops = 2.0 * f64::from(shape.rows * shape.cols) * (DEPTH * TILES) as f64;
    let blocks = STREAMED / threads / block;
    Ok(Limits {
        flops: threads as f64 * flops / seconds(code.kernel(0), threads, TILES, 2 * block)?,
        bytes: (threads * blocks * block) as f64
            / seconds(code.kernel(1), threads, blocks as i64, blocks * block)?,
    })
}
