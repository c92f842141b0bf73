//! LLVM code that only GPU kernels need: the entry point, memory accesses and NVVM intrinsics.
//!
//! A kernel's parameters are the address of two status words, a ticket, the buffers and then the
//! dims. The first thread to fail writes the ticket plus its fault code to one word, and its detail
//! to the other.

use anyshape_core::DType;
use anyshape_loops::{
    Access, Factors, GpuOp, GpuStmt, Nest, Range, Role, Stmt, Swizzled, Type, WARP,
};
use anyshape_program::{WIDEST_ACCESS, kernel_symbol};
use anyshape_targets::{Gpu, GpuSpec};
use inkwell::attributes::AttributeLoc;
use inkwell::module::Linkage;
use inkwell::types::BasicTypeEnum;
use inkwell::values::{BasicValue, InstructionOpcode as Opcode};
use inkwell::{AddressSpace, AtomicOrdering, AtomicRMWBinOp};

use super::builder::{Emitted, IrBuilder, IrValue};
use super::kernel::{Emitter, Frame};
use super::memory::{MemoryAccess, in_memory};
use super::{failed, ops};
use crate::{Error, Kernel};

/// NVPTX's address spaces, and the calling convention of its kernels.
const GLOBAL: u16 = 1;
const SHARED: u16 = 3;
const PTX_KERNEL: u32 = 71;

const WORD: Type = Type::scalar(DType::U32);

pub(super) fn emit<'c>(
    code: &IrBuilder<'c>,
    gpu: Gpu,
    Kernel { index, nest }: Kernel<'_>,
) -> Result<(), Error> {
    let pointer: BasicTypeEnum<'c> = code.context.ptr_type(GLOBAL.into()).into();
    let (number, given) = (code.ty(Type::INDEX), nest.parameters().count());
    let params = [vec![pointer, number], vec![pointer; given], vec![number; nest.dim_count()]];
    let signature = code.signature(&params.concat(), false);
    let function = code.module.add_function(&kernel_symbol(index), signature, None);
    function.set_call_conventions(PTX_KERNEL);
    for name in ["nounwind", "convergent"] {
        function.add_attribute(AttributeLoc::Function, code.attribute(name));
    }
    // Without `minctasm`, ptxas may spill registers to fit more blocks on a multiprocessor.
    for (key, value) in [("nvvm.reqntid", nest.threads), ("nvvm.minctasm", nest.resident)] {
        let attribute = code.context.create_string_attribute(key, &value.to_string());
        function.add_attribute(AttributeLoc::Function, attribute);
    }

    let params = code.enter(function);
    let mut positions = 2..;
    let mut buffers = Vec::new();
    for (buf, buffer) in nest.buffers.iter().enumerate() {
        if let Role::Shared { start, .. } = buffer.role {
            buffers.push(code.address(
                shared_memory(code),
                DType::U8,
                code.scalar(i64::from(start)),
            ));
            continue;
        }
        let position = positions.next().expect("the range has no end");
        // `noalias` and `readonly` let loads use the read-only cache, and move above the wait for
        // the previous kernel. So where launches overlap, only weights get them.
        let is_settled =
            !GpuSpec::of(gpu).overlaps_launches || nest.weights.iter().any(|it| it.get() == buf);
        for name in
            ["noalias", "readonly"].into_iter().filter(|_| buffer.role == Role::Input && is_settled)
        {
            function.add_attribute(AttributeLoc::Param(position), code.attribute(name));
        }
        buffers.push(params[position as usize]);
    }
    let waits_at = GpuSpec::of(gpu).overlaps_launches.then(|| first_dependent(nest, &nest.body));
    let (dims, has_wgmma) = (&params[2 + given..], nest.has_wgmma());
    let frame = Frame::Gpu {
        status: params[0],
        ticket: params[1],
        dims,
        waits_at: waits_at.flatten(),
        has_wgmma,
    };
    Emitter::run(code, nest, frame, &buffers)?;
    // Wait even if nothing here depends on the previous kernel, since the next one takes this
    // kernel's end to mean that all earlier ones have ended.
    if let Some(None) = waits_at {
        wait_for_earlier_kernel(code)?;
    }
    code.builder.build_return(None)?;
    Ok(())
}

/// The statement before which to wait for the previous kernel: the last that every thread reaches
/// before it touches memory that other kernels use.
fn first_dependent<'n>(nest: &Nest, body: &'n [Stmt]) -> Option<&'n Stmt> {
    match body.iter().find(|stmt| nest.depends_on_others(stmt))? {
        Stmt::For(_, Range::Tasks, body) => first_dependent(nest, body),
        stmt => Some(stmt),
    }
}

/// Waits for the previous kernel, and then lets the next one start, so that at most two overlap.
pub(super) fn wait_for_earlier_kernel(code: &IrBuilder<'_>) -> Result<(), Error> {
    nvvm(code, "griddepcontrol.wait", &[])?;
    nvvm(code, "griddepcontrol.launch.dependents", &[]).map(drop)
}

/// The base of dynamic shared memory. Only memory whose size is given at the launch can exceed 48
/// KB.
fn shared_memory<'c>(code: &IrBuilder<'c>) -> IrValue<'c> {
    let global = code.module.get_global("shared").unwrap_or_else(|| {
        let bytes = code.context.i8_type().array_type(0);
        let global = code.module.add_global(bytes, Some(AddressSpace::from(SHARED)), "shared");
        global.set_linkage(Linkage::External);
        global.set_alignment(Swizzled::ALIGNMENT as u32);
        global
    });
    global.as_pointer_value().into()
}

/// Calls `llvm.nvvm.NAME`, which is not overloaded.
fn nvvm<'c>(
    code: &IrBuilder<'c>,
    name: &str,
    args: &[IrValue<'c>],
) -> Result<Option<IrValue<'c>>, Error> {
    code.call(code.intrinsic(&format!("llvm.nvvm.{name}"), &[])?, args)
}

fn nvvm_value<'c>(code: &IrBuilder<'c>, name: &str, args: &[IrValue<'c>]) -> Emitted<'c> {
    nvvm(code, name, args)?.ok_or_else(|| failed(format!("`{name}` returns nothing")))
}

/// Reads a special register, such as `ctaid.x`, as an index.
pub(super) fn special<'c>(code: &IrBuilder<'c>, name: &str) -> Emitted<'c> {
    code.convert(
        Opcode::ZExt,
        nvvm_value(code, &format!("read.ptx.sreg.{name}"), &[])?,
        Type::INDEX,
    )
}

/// Records a failure, unless an earlier one has been.
pub(super) fn fail<'c>(
    code: &IrBuilder<'c>,
    status: IrValue<'c>,
    [word, detail]: [IrValue<'c>; 2],
) -> Result<(), Error> {
    let (relaxed, none) = (AtomicOrdering::Monotonic, code.scalar(0i64));
    let pair =
        code.builder.build_cmpxchg(status.into_pointer_value(), none, word, relaxed, relaxed)?;
    code.branch(code.builder.build_extract_value(pair, 1, "")?, |is_first| {
        let memory_access = || code.address(status, DType::I64, code.scalar(1i64));
        if is_first { write(code, memory_access(), Type::INDEX, detail) } else { Ok(()) }
    })
}

/// Builds a value of `lanes` lanes from a scalar for each.
fn assemble<'c>(
    code: &IrBuilder<'c>,
    lanes: u16,
    lane: impl Fn(u16) -> Emitted<'c>,
) -> Emitted<'c> {
    (1..lanes).try_fold(code.shuffle(lane(0)?, lanes, |_| 0)?, |vector, n| {
        let position = code.scalar(i32::from(n)).into_int_value();
        let vector = vector.into_vector_value();
        Ok(code.builder.build_insert_element(vector, lane(n)?, position, "")?.into())
    })
}

fn narrow_pair<'c>(
    code: &IrBuilder<'c>,
    to: Factors,
    [low, high]: [IrValue<'c>; 2],
) -> Emitted<'c> {
    code.convert(Opcode::BitCast, nvvm_value(code, &format!("ff2{to}x2.rn"), &[high, low])?, WORD)
}

fn alignment(ty: Type) -> u32 {
    (ty.dtype.size() * usize::from(ty.lanes)).min(WIDEST_ACCESS) as u32
}

fn read<'c>(code: &IrBuilder<'c>, address: IrValue<'c>, ty: Type) -> Emitted<'c> {
    let value = code.builder.build_load(code.ty(ty), address.into_pointer_value(), "")?;
    let load = value.as_instruction_value().expect("a load is an instruction");
    load.set_alignment(alignment(ty)).map_err(failed)?;
    Ok(value)
}

fn write<'c>(
    code: &IrBuilder<'c>,
    address: IrValue<'c>,
    ty: Type,
    value: IrValue<'c>,
) -> Result<(), Error> {
    let store = code.builder.build_store(address.into_pointer_value(), value)?;
    store.set_alignment(alignment(ty)).map_err(failed)
}

/// A GPU has no masked or gathering instruction, so those accesses go lane by lane.
impl<'c> MemoryAccess<'c> {
    fn is_whole(&self) -> bool {
        self.mask.is_none() && !self.address.is_vector_value()
    }

    fn lane(
        &self,
        code: &IrBuilder<'c>,
        element: DType,
        lane: u16,
    ) -> Result<[IrValue<'c>; 2], Error> {
        let is_on = self.mask.map_or(Ok(code.scalar(true)), |mask| code.extract(mask, lane))?;
        if self.address.is_vector_value() {
            return Ok([is_on, code.extract(self.address, lane)?]);
        }
        Ok([is_on, code.address(self.address, element, code.scalar(i64::from(lane)))])
    }

    pub(super) fn load_on_gpu(&self, code: &IrBuilder<'c>, ty: Type) -> Emitted<'c> {
        let (held, element) = (in_memory(ty), Type::scalar(in_memory(ty).dtype));
        let one = |lane| {
            let ([is_on, address], mut arms) = (self.lane(code, held.dtype, lane)?, Vec::new());
            code.branch(is_on, |is_on| {
                let value =
                    if is_on { read(code, address, element)? } else { code.number(element, 0) };
                arms.push((value, code.current_block()));
                Ok(())
            })?;
            let merged = code.builder.build_phi(code.ty(element), "")?;
            arms.iter().for_each(|(value, block)| merged.add_incoming(&[(value, *block)]));
            Ok(merged.as_basic_value())
        };
        let value = if self.is_whole() {
            read(code, self.address, held)?
        } else {
            assemble(code, ty.lanes, one)?
        };
        ops::cast(code, held, ty, value)
    }

    pub(super) fn store_on_gpu(
        &self,
        code: &IrBuilder<'c>,
        ty: Type,
        value: IrValue<'c>,
    ) -> Result<(), Error> {
        let held = in_memory(ty);
        let value = ops::cast(code, ty, held, value)?;
        if self.is_whole() {
            return write(code, self.address, held, value);
        }
        (0..ty.lanes).try_for_each(|lane| {
            let ([is_on, address], value) =
                (self.lane(code, held.dtype, lane)?, code.extract(value, lane)?);
            let element = Type::scalar(held.dtype);
            code.branch(
                is_on,
                |is_on| if is_on { write(code, address, element, value) } else { Ok(()) },
            )
        })
    }
}

impl<'c> Emitter<'_, 'c> {
    pub(super) fn gpu_op(&self, op: GpuOp, ty: Type) -> Emitted<'c> {
        let (code, builder) = (self.code, &self.code.builder);
        let half = |factors| match factors {
            Factors::F16 => code.context.f16_type(),
            _ => code.context.bf16_type(),
        };
        let fields = |all: IrValue<'c>| {
            assemble(code, 4, |n| {
                Ok(builder.build_extract_value(all.into_struct_value(), n.into(), "")?)
            })
        };
        let element = Type::scalar(ty.dtype);
        match op {
            GpuOp::Thread => special(code, "tid.x"),
            GpuOp::Shuffle(value, source) => {
                let source = code.convert(Opcode::Trunc, self.get(source), WORD)?;
                let (everyone, last) = (code.scalar(u32::MAX), code.scalar(WARP as u32 - 1));
                nvvm_value(code, "shfl.sync.idx.i32", &[everyone, self.get(value), source, last])
            }
            GpuOp::Widen(from, bits) => assemble(code, ty.lanes, |lane| {
                let number = builder.build_cast(
                    Opcode::BitCast,
                    code.extract(self.get(bits), lane)?,
                    half(from),
                    "",
                )?;
                code.convert(Opcode::FPExt, number, element)
            }),
            GpuOp::NarrowPair(to, low, high) => {
                narrow_pair(code, to, [low, high].map(|x| self.get(x)))
            }
            // One instruction converts two values to f16 or bf16.
            GpuOp::Narrow(to, x) if to.bytes() == 2 && ty.lanes > 1 => {
                let pairs = assemble(code, ty.lanes / 2, |n| {
                    let lane = |lane| code.extract(self.get(x), lane);
                    narrow_pair(code, to, [lane(2 * n)?, lane(2 * n + 1)?])
                })?;
                code.convert(Opcode::BitCast, pairs, ty)
            }
            GpuOp::Join(parts) => {
                assemble(code, ty.lanes, |lane| Ok(self.get(parts[usize::from(lane)])))
            }
            GpuOp::MaxNumber(a, b) => code.apply("llvm.maximumnum", &[self.get(a), self.get(b)]),
            GpuOp::Exp2(x) => code.apply("llvm.nvvm.ex2.approx.ftz", &[self.get(x)]),
            GpuOp::Narrow(to, x) => assemble(code, ty.lanes, |lane| {
                let x = code.extract(self.get(x), lane)?;
                if to == Factors::Tf32 {
                    return nvvm_value(code, "f2tf32.rna", &[x]);
                }
                code.convert(
                    Opcode::BitCast,
                    builder.build_cast(Opcode::FPTrunc, x, half(to), "")?,
                    element,
                )
            }),
            GpuOp::LoadMatrices(buf, offset, transposed) => {
                let (row, how) =
                    (self.address(buf, offset), if transposed { ".trans" } else { "" });
                fields(
                    code.apply(
                        &format!("llvm.nvvm.ldmatrix.sync.aligned.m8n8.x4{how}.b16"),
                        &[row],
                    )?,
                )
            }
            GpuOp::Mma(factors, a, b, c) => {
                let register = |value| match factors {
                    Factors::F16 => {
                        let pair = half(factors).vec_type(2);
                        Ok(builder.build_cast(Opcode::BitCast, self.get(value), pair, "")?)
                    }
                    _ => Ok(self.get(value)),
                };
                let sums = (0..4).map(|lane| code.extract(self.get(c), lane));
                let args: Vec<_> =
                    a.into_iter().chain(b).map(register).chain(sums).collect::<Result<_, _>>()?;
                let types = match factors {
                    Factors::F16 => "f32.f32",
                    Factors::Bytes => "u8.s8",
                    Factors::BF16 | Factors::Tf32 => factors.name(),
                };
                let name = format!("mma.m16n8k{}.row.col.{types}", factors.depth());
                fields(nvvm_value(code, &name, &args)?)
            }
        }
    }

    pub(super) fn gpu_step(&self, step: GpuStmt) -> Result<(), Error> {
        let (code, address) = (self.code, |at: Access| self.address(at.buf, at.offset));
        match step {
            GpuStmt::Barrier => {
                // A barrier alone does not order a thread's writes with the reads of `wgmma`.
                if matches!(self.frame, Frame::Gpu { has_wgmma: true, .. }) {
                    nvvm(code, "fence.proxy.async.shared_cta", &[])?;
                }
                nvvm(code, "barrier.cta.sync.aligned.all", &[code.scalar(0u32)])?
            }
            GpuStmt::Wgmma(product) => return self.start_product(product),
            GpuStmt::WaitWgmma(unfinished, sums) => {
                return self.wait_for_products(unfinished, sums);
            }
            GpuStmt::Commit => nvvm(code, "cp.async.commit.group", &[])?,
            GpuStmt::Wait(groups) => {
                nvvm(code, "cp.async.wait.group", &[code.scalar(u32::from(groups))])?
            }
            GpuStmt::Copy(to, from, count) => {
                let bytes =
                    self.nest.buffers[from.buf.get()].dtype.size() as u32 * u32::from(count);
                let is_on = from.mask.map_or(code.scalar(true), |mask| self.get(mask));
                let taken = code.select(is_on, code.scalar(bytes), code.scalar(0u32))?;
                // Only the widest copy can bypass the first-level cache.
                let cache = if bytes == 16 { "cg" } else { "ca" };
                let name = format!("cp.async.{cache}.shared.global.{bytes}.s");
                nvvm(code, &name, &[address(to), address(from), taken])?
            }
            GpuStmt::Raise(at, value) => {
                let (at, value) =
                    (address(at).into_pointer_value(), self.get(value).into_int_value());
                let relaxed = AtomicOrdering::Monotonic;
                Some(code.builder.build_atomicrmw(AtomicRMWBinOp::Max, at, value, relaxed)?.into())
            }
        };
        Ok(())
    }
}
