//! Interprets a GPU kernel with the semantics of the PTX manual, and reports what a device would
//! not: data races, out-of-bounds or misaligned accesses, reads of uninitialised memory, and
//! launches beyond its limits.
//!
//! The threads of a block run each statement in lockstep, and those that a branch leaves out wait.
//! That is one of the orders that a device may choose. Races are found from which barriers lie
//! between two accesses, so they show whether or not this order gives a wrong result.

mod memory;
mod slow_access;
mod warp;
mod warpgroup;

use std::collections::VecDeque;

pub use memory::Byte;
pub use slow_access::{SlowAccess, slow_accesses};

use anyshape_core::scalar::Binary;
use anyshape_core::{DType, Scalar};
use anyshape_loops::Printer;
use anyshape_loops::lane_of;
use anyshape_loops::{Access, Buf, GpuOp, GpuStmt, Nest, Op, Range, Stmt, Type, Value, WARP};
use anyshape_program::{Block, WIDEST_ACCESS};
use anyshape_targets::Gpu;
use memory::{Memory, WriteKind};

/// A value's bits in each lane of each thread. A value that is uniform across threads is stored
/// once.
#[derive(Clone, Default)]
struct Register {
    bits: Vec<u64>,
    /// The distance from one thread's lanes to the next thread's, or 0 for a uniform value.
    stride: usize,
}

impl Register {
    fn get(&self, thread: usize, lane: usize) -> u64 {
        self.bits[thread * self.stride + lane]
    }
}

/// A statement with undefined behaviour on a device, and the reason.
struct Fault<'n>(&'n Stmt, String);

/// One element of an asynchronous copy to shared memory that has not been waited for.
struct InFlight {
    thread: usize,
    buf: Buf,
    offset: i64,
    bits: u64,
}

struct Interpreter<'n> {
    nest: &'n Nest,
    dims: &'n [i64],
    memory: Memory<'n>,
    block: i64,
    values: Vec<Register>,
    vars: Vec<Register>,
    /// The groups of asynchronous copies, oldest first. The last is not yet committed.
    copies: VecDeque<Vec<InFlight>>,
    /// The `wgmma` operations that have not been waited for, oldest first.
    products: VecDeque<warpgroup::PendingWgmma>,
    failure: Option<(u32, i64)>,
    findings: slow_access::Findings,
}

/// Simulates a launch of `blocks` thread blocks. `buffers` has one entry for each of
/// [`Nest::parameters`].
///
/// Returns the code and detail of the first [`Stmt::Fail`] that ran, if one did. An error means
/// that the nest or its arguments are wrong.
pub fn simulate(
    nest: &Nest,
    gpu: Gpu,
    buffers: &[&[Byte]],
    dims: &[i64],
    blocks: i64,
) -> Result<Option<(u32, i64)>, String> {
    nest.verify_for_gpu(gpu)?;
    if !(1..=Block::MOST_IN_GRID).contains(&blocks) {
        return Err(format!("a device cannot launch {blocks} blocks"));
    }
    let shared = vec![Byte::default(); nest.block().shared_bytes as usize];
    let threads: Vec<usize> = (0..nest.threads as usize).collect();
    let mut interpreter = Interpreter::new(nest, dims, Some(Memory::new(nest, buffers, &shared)?))?;
    for block in 0..blocks {
        (interpreter.block, interpreter.copies) = (block, [Vec::new()].into());
        interpreter.memory.start_block();
        if let Err(Fault(stmt, why)) = interpreter.run(&nest.body, &threads) {
            return Err(format!("`{}` in block {block}: {why}", Printer::new(nest).line(stmt)));
        }
        if !interpreter.products.is_empty() {
            return Err(format!("block {block} ends before its wgmma"));
        }
    }
    Ok(interpreter.failure)
}

impl<'n> Interpreter<'n> {
    /// Without `memory`, the interpreter only looks for slow access patterns.
    fn new(nest: &'n Nest, dims: &'n [i64], memory: Option<Memory<'n>>) -> Result<Self, String> {
        if dims.len() < nest.dim_count() {
            return Err("the launch has too few dims".into());
        }
        let var = |ty: &Type| {
            let stride = usize::from(ty.lanes);
            Register { bits: vec![0; stride * nest.threads as usize], stride }
        };
        Ok(Self {
            nest,
            dims,
            memory: memory.unwrap_or_default(),
            block: 0,
            values: vec![Register::default(); nest.values.len()],
            vars: nest.vars.iter().map(var).collect(),
            copies: [Vec::new()].into(),
            products: VecDeque::new(),
            failure: None,
            findings: slow_access::Findings::new(),
        })
    }

    fn run(&mut self, body: &'n [Stmt], active: &[usize]) -> Result<(), Fault<'n>> {
        for stmt in body.iter().take_while(|_| !active.is_empty()) {
            let fault = |why| Fault(stmt, why);
            if self.memory.is_absent() {
                self.record_slow_access(stmt, active);
            }
            match *stmt {
                Stmt::Let(value, op) => self.define(value, op, active).map_err(fault)?,
                Stmt::Set(var, value) => {
                    self.check_unused(var).map_err(fault)?;
                    let (to, from) = (&mut self.vars[var.get()], &self.values[value.get()]);
                    for lane in 0..to.stride {
                        active
                            .iter()
                            .for_each(|&t| to.bits[t * to.stride + lane] = from.get(t, lane));
                    }
                }
                Stmt::Store(access, value) => self.store(access, value, active).map_err(fault)?,
                Stmt::For(counter, Range::Tasks, ref body) => {
                    self.values[counter.get()] =
                        Register { bits: vec![self.block as u64], stride: 0 };
                    self.run(body, active)?;
                }
                Stmt::For(counter, Range::Serial(start, end), ref body) => {
                    self.values[counter.get()] = self.values[start.get()].clone();
                    let mut running = active.to_vec();
                    let iterations =
                        if self.memory.is_absent() { slow_access::ITERATIONS } else { usize::MAX };
                    for _ in 0..iterations {
                        running.retain(|&t| self.index(counter, t) < self.index(end, t));
                        if running.is_empty() {
                            break;
                        }
                        self.run(body, &running)?;
                        let counts = &mut self.values[counter.get()].bits;
                        counts.iter_mut().for_each(|count| *count = count.wrapping_add(1));
                    }
                }
                Stmt::If(condition, ref then, ref otherwise) => {
                    let (taken, others): (Vec<_>, Vec<_>) =
                        active.iter().partition(|&&t| self.index(condition, t) != 0);
                    self.run(then, &taken)?;
                    self.run(otherwise, &others)?;
                }
                Stmt::Fail(code, detail) => {
                    self.failure = self.failure.or(Some((code, self.index(detail, active[0]))));
                }
                Stmt::Gpu(step) => self.step(step, active).map_err(fault)?,
                Stmt::Tile(_) | Stmt::Poll | Stmt::Prefetch(..) => {
                    unreachable!("the verifier keeps these off a GPU")
                }
            }
        }
        Ok(())
    }

    fn define(&mut self, value: Value, op: Op, active: &[usize]) -> Result<(), String> {
        let (nest, mut result) = (self.nest, std::mem::take(&mut self.values[value.get()]));
        let ty = nest.values[value.get()];
        let lanes = usize::from(ty.lanes);
        let is_pure = match op {
            Op::Load(_) | Op::Get(_) => false,
            Op::Gpu(op) => op.is_pure(),
            _ => true,
        };
        let uniform = is_pure && op.operands().all(|x| self.values[x.get()].stride == 0);
        let threads = if uniform { &[0] } else { active };
        result.stride = if uniform { 0 } else { lanes };
        result.bits.resize(if uniform { lanes } else { lanes * nest.threads as usize }, 0);

        macro_rules! each {
            (|$thread:ident, $lane:pat_param| $bits:expr) => {
                for lane in 0..lanes {
                    for &$thread in threads {
                        let $lane = lane;
                        result.bits[$thread * lanes + lane] = $bits;
                    }
                }
            };
        }
        let of = |value: Value| &self.values[value.get()];
        let float = |value: Value, thread| f32::from_bits(of(value).get(thread, 0) as u32);
        // The first cases are fast paths for the operations of inner loops, which avoid `Scalar`.
        match (op, ty.dtype) {
            (Op::Binary(Binary::Add, a, b), DType::I64) => {
                let (a, b) = (of(a), of(b));
                each!(|t, lane| a.get(t, lane).wrapping_add(b.get(t, lane)));
            }
            (Op::Fma(a, b, c), DType::F32) => {
                let [a, b, c] = [a, b, c].map(of);
                let at = |x: &Register, t, lane| f32::from_bits(x.get(t, lane) as u32);
                each!(|t, l| libm::fmaf(at(a, t, l), at(b, t, l), at(c, t, l)).to_bits().into());
            }
            (Op::Extract(a, lane), _) => each!(|t, _| of(a).get(t, lane.into())),
            (Op::Get(var), _) => {
                self.check_unused(var)?;
                each!(|t, lane| self.vars[var.get()].get(t, lane))
            }
            (Op::Dim(position), _) => each!(|_t, _| self.dims[position as usize] as u64),
            (Op::Load(access), _) => {
                each!(|t, lane| match self.lane_offset(access, ty, t, lane)? {
                    Some(offset) => self.memory.read(access.buf, offset, t)?,
                    None => 0,
                })
            }
            (Op::Gpu(GpuOp::Thread), _) => each!(|t, _| t as u64),
            (Op::Gpu(GpuOp::Widen(from, a)), _) => each!(|t, l| warp::widen(from, of(a).get(t, l))),
            (Op::Gpu(GpuOp::Narrow(to, a)), _) => each!(|t, l| warp::narrow(to, of(a).get(t, l))),
            (Op::Gpu(GpuOp::NarrowPair(to, a, b)), _) => {
                let half = |x, t| warp::narrow(to, of(x).get(t, 0));
                each!(|t, _| half(a, t) | half(b, t) << 16)
            }
            (Op::Gpu(GpuOp::Join(parts)), _) => each!(|t, lane| of(parts[lane]).get(t, 0)),
            (Op::Gpu(GpuOp::MaxNumber(a, b)), _) => {
                each!(|t, _| float(a, t).max(float(b, t)).to_bits().into())
            }
            (Op::Gpu(GpuOp::Exp2(a)), _) => each!(|t, _| {
                let power = float(a, t).exp2();
                if power.is_subnormal() { 0 } else { power.to_bits().into() }
            }),
            (Op::Gpu(op), _) => {
                for threads in active.chunks(WARP as usize) {
                    let (first, size) = (threads[0], WARP as usize);
                    if first % size != 0 || threads.get(size - 1) != Some(&(first + size - 1)) {
                        return Err(format!("only part of warp {} gets here", first / size));
                    }
                    self.as_warp(op, first, &mut result.bits[first * lanes..][..size * lanes])?;
                }
            }
            _ => each!(|t, lane| {
                let read = |x: Value, lane| {
                    Scalar::from_bits(nest.values[x.get()].dtype, of(x).get(t, lane))
                };
                lane_of(nest, op, ty, lane, read).bits()
            }),
        }
        self.values[value.get()] = result;
        Ok(())
    }

    fn store(&mut self, access: Access, value: Value, active: &[usize]) -> Result<(), String> {
        let ty = self.nest.values[value.get()];
        for &thread in active {
            for lane in 0..usize::from(ty.lanes) {
                if let Some(offset) = self.lane_offset(access, ty, thread, lane)? {
                    let bits = self.values[value.get()].get(thread, lane);
                    self.memory.write(access.buf, offset, thread, WriteKind::Write, bits)?;
                }
            }
        }
        Ok(())
    }

    fn step(&mut self, step: GpuStmt, active: &[usize]) -> Result<(), String> {
        let whole = active.len() == self.nest.threads as usize;
        match step {
            _ if !whole && !matches!(step, GpuStmt::Copy(..) | GpuStmt::Raise(..)) => {
                return Err(format!("only {} threads of the block get here", active.len()));
            }
            GpuStmt::Barrier => self.memory.barrier(),
            GpuStmt::Wgmma(_) if self.memory.is_absent() => {}
            GpuStmt::Wgmma(product) => self.start_product(product)?,
            GpuStmt::WaitWgmma(unfinished, _) => self.finish_products(unfinished.into())?,
            GpuStmt::Commit => self.copies.push_back(Vec::new()),
            GpuStmt::Wait(unfinished) => {
                let done = (self.copies.len() - 1).saturating_sub(unfinished.into());
                for InFlight { thread, buf, offset, bits } in self.copies.drain(..done).flatten() {
                    self.memory.write(buf, offset, thread, WriteKind::AsyncCopyEnd, bits)?;
                }
            }
            GpuStmt::Copy(to, from, count) => {
                for &thread in active {
                    let [target, source] = [to, from].map(|at| self.index(at.offset, thread));
                    self.check_alignment(to.buf, target, count, thread)?;
                    self.check_alignment(from.buf, source, count, thread)?;
                    let is_on = from.mask.is_none_or(|mask| self.index(mask, thread) != 0);
                    for n in 0..i64::from(count) {
                        let bits = if is_on {
                            self.memory.read(from.buf, source + n, thread)?
                        } else {
                            0
                        };
                        self.memory.write(
                            to.buf,
                            target + n,
                            thread,
                            WriteKind::AsyncCopyStart,
                            0,
                        )?;
                        let open = self.copies.back_mut().expect("one group is always open");
                        open.push(InFlight { thread, buf: to.buf, offset: target + n, bits });
                    }
                }
            }
            GpuStmt::Raise(at, value) => {
                for &thread in active {
                    let (offset, bits) = (self.index(at.offset, thread), self.index(value, thread));
                    self.memory.write(at.buf, offset, thread, WriteKind::AtomicMax, bits as u64)?;
                }
            }
        }
        Ok(())
    }

    /// The offset that one lane of an access touches, or `None` if the lane is masked off.
    fn lane_offset(
        &self,
        access: Access,
        ty: Type,
        thread: usize,
        lane: usize,
    ) -> Result<Option<i64>, String> {
        let offsets = &self.values[access.offset.get()];
        if access.mask.is_some_and(|mask| self.values[mask.get()].get(thread, lane) == 0) {
            return Ok(None);
        }
        if self.nest.values[access.offset.get()].lanes > 1 {
            return Ok(Some(offsets.get(thread, lane) as i64));
        }
        let first = offsets.get(thread, 0) as i64;
        if lane == 1 && access.mask.is_none() {
            self.check_alignment(access.buf, first, ty.lanes, thread)?;
        }
        Ok(Some(first.wrapping_add(lane as i64)))
    }

    /// Checks the alignment of an instruction that moves `count` elements at once.
    fn check_alignment(&self, buf: Buf, at: i64, count: u16, thread: usize) -> Result<(), String> {
        let size = self.nest.buffers[buf.get()].dtype.size();
        let bytes = (size * usize::from(count)).min(WIDEST_ACCESS);
        if !(at as usize).wrapping_mul(size).is_multiple_of(bytes) {
            return Err(format!("thread {thread} has offset {at}, misaligned for {bytes} bytes"));
        }
        Ok(())
    }

    fn index(&self, value: Value, thread: usize) -> i64 {
        self.values[value.get()].get(thread, 0) as i64
    }
}
