//! Translates a loop nest to an LLVM function, for a CPU or a GPU.

use anyshape_core::{DType, Scalar};
use anyshape_loops::{Access, Buf, Matrix, Nest, Op, Range, Stmt, Tile, Type, Value};
use anyshape_program::POLL_SYMBOL;
use anyshape_program::{TileArgs, kernel_symbol};
use anyshape_targets::CpuSpec;
use inkwell::attributes::AttributeLoc;
use inkwell::module::Linkage;
use inkwell::values::{FunctionValue, InstructionOpcode};

use super::builder::{Emitted, IrBuilder, IrValue};
use super::memory::{MemoryAccess, in_memory};
use super::tile::{Microkernel, Operands, prefetch_to_l2};
use super::{gpu, ops};
use crate::arch;
use crate::routine::{self, Argument};
use crate::{Error, Kernel};

/// Emits the kernel's entry point, which unpacks the table of buffers and passes them to its body.
/// Only a parameter can be `noalias`.
pub(super) fn emit(
    code: &IrBuilder<'_>,
    cpu: &'static CpuSpec,
    kernel: Kernel<'_>,
) -> Result<(), Error> {
    let (name, pointer, index) =
        (kernel_symbol(kernel.index), code.pointer_type(), code.ty(Type::INDEX));
    let params = [pointer, pointer, index, index, pointer];
    let entry = code.function(&name, code.signature(&params, true));
    let buffers = vec![pointer; kernel.nest.buffers.len()];
    let signature = code.signature(&[&params[1..], &buffers].concat(), true);
    let body = code.function(&format!("{name}_body"), signature);

    let mut args = code.enter(entry);
    let table = args.remove(0);
    for position in 0..buffers.len() as i64 {
        args.push(code.read(pointer, code.address(table, DType::I64, code.scalar(position)))?);
    }
    code.builder.build_return(Some(&code.evaluate(body, &args)?))?;
    emit_body(code, cpu, kernel.nest, body)
}

fn emit_body<'c>(
    code: &IrBuilder<'c>,
    cpu: &'static CpuSpec,
    nest: &Nest,
    function: FunctionValue<'c>,
) -> Result<(), Error> {
    function.set_linkage(Linkage::Internal);
    function.add_attribute(AttributeLoc::Function, code.attribute("alwaysinline"));
    let params = code.enter(function);
    // Inputs may overlap each other: `noalias` speaks only of memory that is written.
    for (position, _) in (0..).zip(&params).filter(|(_, param)| param.is_pointer_value()) {
        function.add_attribute(AttributeLoc::Param(position), code.attribute("noalias"));
    }
    let frame =
        Frame::Cpu { cpu, dims: params[0], tasks: (params[1], params[2]), detail: params[3] };
    Emitter::run(code, nest, frame, &params[4..])?;
    exit(code, 0)
}

fn exit(code: &IrBuilder<'_>, status: u32) -> Result<(), Error> {
    code.builder.build_return(Some(&code.scalar(status)))?;
    Ok(())
}

/// A kernel's parameters other than its buffers.
#[derive(Clone, Copy)]
pub(super) enum Frame<'e, 'c> {
    Cpu {
        cpu: &'static CpuSpec,
        dims: IrValue<'c>,
        tasks: (IrValue<'c>, IrValue<'c>),
        detail: IrValue<'c>,
    },
    Gpu {
        dims: &'e [IrValue<'c>],
        status: IrValue<'c>,
        ticket: IrValue<'c>,
        /// The statement that must wait for the kernel launched before this one.
        waits_at: Option<&'e Stmt>,
        has_wgmma: bool,
    },
}

pub(super) struct Emitter<'e, 'c> {
    pub(super) code: &'e IrBuilder<'c>,
    pub(super) nest: &'e Nest,
    pub(super) frame: Frame<'e, 'c>,
    buffers: &'e [IrValue<'c>],
    constants: Vec<Option<Scalar>>,
    lane_steps: Vec<Option<i64>>,
    values: Vec<Option<IrValue<'c>>>,
    pub(super) vars: Vec<IrValue<'c>>,
    /// The stack slot for the arguments of a tile routine. LLVM drops it if it is not used.
    tile_args: Option<IrValue<'c>>,
}

impl<'e, 'c> Emitter<'e, 'c> {
    /// Emits the statements of `nest` into a function that has just been entered.
    pub(super) fn run(
        code: &'e IrBuilder<'c>,
        nest: &'e Nest,
        frame: Frame<'e, 'c>,
        buffers: &'e [IrValue<'c>],
    ) -> Result<(), Error> {
        let (constants, values) = (nest.constants(), vec![None; nest.values.len()]);
        let vars = nest.vars.iter().map(|&ty| code.local(ty)).collect::<Result<_, _>>()?;
        let lane_steps = nest.lane_steps();
        let words = code.context.i64_type().array_type((size_of::<TileArgs>() / 8) as u32);
        let is_cpu = matches!(frame, Frame::Cpu { .. });
        let tile_args =
            is_cpu.then(|| code.builder.build_alloca(words, "")).transpose()?.map(IrValue::from);
        Self { code, nest, frame, buffers, constants, lane_steps, values, vars, tile_args }
            .block(&nest.body)
    }

    fn is_gpu(&self) -> bool {
        matches!(self.frame, Frame::Gpu { .. })
    }

    fn has_masks(&self) -> bool {
        !matches!(self.frame, Frame::Cpu { cpu, .. } if !arch::of(cpu).has_masked_access())
    }

    /// Emits a load or a store. Without masked instructions LLVM tests each lane in turn, so the usual case,
    /// in which all are on, gets a plain access.
    fn whole_if_all_on(
        &self,
        access: Access,
        emit: impl Fn(MemoryAccess<'c>) -> Result<Option<IrValue<'c>>, Error>,
    ) -> Result<Option<IrValue<'c>>, Error> {
        let (code, MemoryAccess { address, mask }) = (self.code, self.memory_access(access));
        let is_split = |mask: &IrValue<'c>| !self.has_masks() && mask.is_vector_value();
        let Some(lanes) = mask.filter(is_split) else {
            return emit(MemoryAccess { address, mask });
        };
        let mut results = Vec::new();
        code.branch(code.apply("llvm.vector.reduce.and", &[lanes])?, |all_on| {
            let result = emit(MemoryAccess { address, mask: mask.filter(|_| !all_on) })?;
            results.extend(result.map(|value| (value, code.current_block())));
            Ok(())
        })?;
        let [(whole, first), (masked, second)] = results[..] else { return Ok(None) };
        let merged = code.builder.build_phi(whole.get_type(), "")?;
        merged.add_incoming(&[(&whole, first), (&masked, second)]);
        Ok(Some(merged.as_basic_value()))
    }

    fn block(&mut self, body: &[Stmt]) -> Result<(), Error> {
        let code = self.code;
        for stmt in body {
            if matches!(self.frame, Frame::Gpu { waits_at: Some(first), .. } if std::ptr::eq(first, stmt))
            {
                gpu::wait_for_earlier_kernel(code)?;
            }
            match *stmt {
                Stmt::Let(value, op) => {
                    self.values[value.get()] = Some(self.op(op, self.ty(value))?)
                }
                Stmt::Set(var, value) => code.write(self.vars[var.get()], self.get(value))?,
                Stmt::Store(access, value) if self.is_gpu() => {
                    self.memory_access(access).store_on_gpu(
                        code,
                        self.ty(value),
                        self.get(value),
                    )?;
                }
                Stmt::Store(access, value) => {
                    self.whole_if_all_on(access, |it| {
                        it.store(code, self.ty(value), self.get(value)).map(|()| None)
                    })?;
                }
                Stmt::For(counter, range, ref body) => {
                    let (start, end) = match (range, self.frame) {
                        (Range::Serial(start, end), _) => (self.get(start), self.get(end)),
                        (Range::Tasks, Frame::Cpu { tasks, .. }) => tasks,
                        (Range::Tasks, Frame::Gpu { .. }) => {
                            self.values[counter.get()] = Some(gpu::special(code, "ctaid.x")?);
                            self.block(body)?;
                            continue;
                        }
                    };
                    code.repeat(start, end, |index| {
                        self.values[counter.get()] = Some(index);
                        self.block(body)
                    })?;
                }
                Stmt::If(condition, ref then, ref otherwise) => {
                    let condition = self.get(condition);
                    code.branch(condition, |taken| {
                        self.block(if taken { then } else { otherwise })
                    })?;
                }
                Stmt::Fail(number, detail) => self.fail(number, self.get(detail))?,
                Stmt::Prefetch(buf, offset) => prefetch_to_l2(code, self.address(buf, offset))?,
                Stmt::Poll => self.poll()?,
                Stmt::Gpu(step) => self.gpu_step(step)?,
                Stmt::Tile(ref tile) => match self.frame {
                    Frame::Cpu { cpu, .. } if arch::of(cpu).llvm_multiply_add().is_none() => {
                        self.call_routine(cpu, tile)?
                    }
                    _ => self.tile(tile)?,
                },
            }
        }
        Ok(())
    }

    fn poll(&self) -> Result<(), Error> {
        let code = self.code;
        let status = code.call(code.function(POLL_SYMBOL, code.signature(&[], true)), &[])?;
        let status = status.expect("the routine has a result");
        let (stop, after) = (code.block("stop"), code.block("after"));
        code.builder.build_switch(
            status.into_int_value(),
            stop,
            &[(code.scalar(0u32).into_int_value(), after)],
        )?;
        code.builder.position_at_end(stop);
        code.builder.build_return(Some(&status))?;
        code.builder.position_at_end(after);
        Ok(())
    }

    fn fail(&self, number: u32, value: IrValue<'c>) -> Result<(), Error> {
        let code = self.code;
        match self.frame {
            Frame::Cpu { detail, .. } => {
                code.write(detail, value)?;
                exit(code, number)?;
                code.builder.position_at_end(code.block("unreachable"));
                Ok(())
            }
            Frame::Gpu { status, ticket, .. } => {
                let number = code.scalar(i64::from(number));
                gpu::fail(
                    code,
                    status,
                    [code.binary(InstructionOpcode::Add, ticket, number)?, value],
                )
            }
        }
    }

    fn op(&self, op: Op, ty: Type) -> Emitted<'c> {
        let (code, get) = (self.code, |value| self.get(value));
        match op {
            Op::Const(value) => Ok(code.lanes(ty.lanes, |_| value)),
            Op::Dim(position) => match self.frame {
                Frame::Cpu { dims, .. } => {
                    let position = code.scalar(i64::from(position));
                    code.read(code.ty(ty), code.address(dims, DType::I64, position))
                }
                Frame::Gpu { dims, .. } => Ok(dims[position as usize]),
            },
            Op::Iota => Ok(code.lanes(ty.lanes, |lane| Scalar::int(ty.dtype, lane.into()))),
            Op::Splat(a) => code.shuffle(get(a), ty.lanes, |_| 0),
            Op::Extract(a, lane) => code.extract(get(a), lane),
            Op::Butterfly(a, distance) => code.shuffle(get(a), ty.lanes, |lane| lane ^ distance),
            Op::Any(a) => code.apply("llvm.vector.reduce.or", &[code.as_vector(get(a))?]),
            Op::Unary(op, a) => ops::unary(code, op, ty, get(a)),
            Op::Binary(op, a, b) => ops::binary(code, op, ty, get(a), get(b)),
            Op::Compare(op, a, b) => ops::compare(code, op, self.ty(a).dtype, get(a), get(b)),
            Op::Select(condition, a, b) => code.select(get(condition), get(a), get(b)),
            Op::Fma(a, b, c) => code.apply("llvm.fma", &[a, b, c].map(get)),
            Op::Dot(kind, a, b, c) => match self.frame {
                Frame::Cpu { cpu, .. } => {
                    arch::of(cpu).llvm_dot(code, cpu, kind, ty.lanes, [a, b, c].map(get))
                }
                Frame::Gpu { .. } => unreachable!("the verifier keeps dot products off a GPU"),
            },
            Op::Cast(a) => ops::cast(code, self.ty(a), ty, get(a)),
            Op::Half(a) => {
                let halves = code.context.f16_type().vec_type(ty.lanes.into());
                let (first, second) = match ty.dtype {
                    DType::F32 => (InstructionOpcode::BitCast, InstructionOpcode::FPExt),
                    _ => (InstructionOpcode::FPTrunc, InstructionOpcode::BitCast),
                };
                code.convert(second, code.builder.build_cast(first, get(a), halves, "")?, ty)
            }
            Op::Bitcast(a) => code.convert(InstructionOpcode::BitCast, get(a), ty),
            Op::Load(access) if self.is_gpu() => self.memory_access(access).load_on_gpu(code, ty),
            Op::Gpu(op) => self.gpu_op(op, ty),
            Op::Load(access) => match self.lane_steps[access.offset.get()] {
                Some(step) if ty.lanes > 1 && Nest::is_short_step(step) && self.has_masks() => {
                    self.memory_access(access).load_strided(code, ty, step as i16)
                }
                _ => self
                    .whole_if_all_on(access, |it| it.load(code, ty).map(Some))
                    .map(|loaded| loaded.expect("a load has a result")),
            },
            Op::Get(var) => code.read(code.ty(ty), self.vars[var.get()]),
        }
    }

    /// Calls the runtime's routine for the tile's shape.
    fn call_routine(&self, cpu: &CpuSpec, tile: &Tile) -> Result<(), Error> {
        let (code, args) = (self.code, self.tile_args.expect("a CPU's kernel has the slot"));
        for (offset, argument) in routine::arguments(self.nest, tile) {
            let word = match argument {
                Argument::Zero => code.scalar(0i64),
                Argument::Flag(flag) => {
                    code.convert(InstructionOpcode::ZExt, self.get(flag), Type::INDEX)?
                }
                Argument::Scaled(count, by) => {
                    code.binary(InstructionOpcode::Mul, self.get(count), code.scalar(by))?
                }
                Argument::Address(buf, offset) => self.address(buf, offset),
            };
            code.write(code.address(args, DType::U8, code.scalar(offset as i64)), word)?;
        }
        let signature = code.signature(&[code.pointer_type()], false);
        code.call(code.function(&cpu.tile_symbol(tile.word, tile.shape), signature), &[args])
            .map(drop)
    }

    /// Switches to the microkernel for exactly the rows that the tile has.
    fn tile(&self, tile: &Tile) -> Result<(), Error> {
        let (code, start) = (self.code, |matrix: Matrix| self.address(matrix.buf, matrix.offset));
        let operands = Operands {
            depth: self.get(tile.depth),
            accumulate: self.get(tile.accumulate),
            a: start(tile.a),
            b: start(tile.b),
            c: start(tile.c),
            c_stride: self.get(tile.c.stride),
            prefetch: tile.prefetch.map(|ahead| self.address(ahead.buf, ahead.offset)),
            strides: Microkernel::strides(tile).map(|stride| stride.map(|value| self.get(value))),
        };
        let (before, after) = (code.current_block(), code.block("after"));
        let mut cases = Vec::new();
        for microkernel in Microkernel::choices(self.nest, tile, &self.constants) {
            let block = code.block("rows");
            cases.push((code.scalar(i64::from(microkernel.rows)).into_int_value(), block));
            code.builder.position_at_end(block);
            microkernel.call(code, &operands)?;
            code.builder.build_unconditional_branch(after)?;
        }
        code.builder.position_at_end(before);
        code.builder.build_switch(self.get(tile.rows).into_int_value(), after, &cases)?;
        code.builder.position_at_end(after);
        Ok(())
    }

    fn memory_access(&self, access: Access) -> MemoryAccess<'c> {
        let mask = access.mask.map(|mask| self.get(mask));
        MemoryAccess { address: self.address(access.buf, access.offset), mask }
    }

    pub(super) fn address(&self, buf: Buf, offset: Value) -> IrValue<'c> {
        let element = in_memory(Type::scalar(self.nest.buffers[buf.get()].dtype));
        self.code.address(self.buffers[buf.get()], element.dtype, self.get(offset))
    }

    pub(super) fn get(&self, value: Value) -> IrValue<'c> {
        self.values[value.get()].expect("the verifier has checked scopes")
    }

    fn ty(&self, value: Value) -> Type {
        self.nest.values[value.get()]
    }
}
