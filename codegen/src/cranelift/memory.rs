//! Cranelift code for loads, stores and calls of tile routines.
//!
//! Cranelift has no masked access. A masked-off lane accesses a dummy stack slot instead, which
//! needs no branch. A packed access first tests whether all its lanes are on.

use anyshape_core::DType;
use anyshape_core::scalar::Binary;
use anyshape_loops::{Access, Buf, Op, Tile, Type, Value};
use anyshape_program::TileArgs;
use cranelift_codegen::ir::types::I64;
use cranelift_codegen::ir::{
    self as clif, AbiParam, BlockArg, InstBuilder, MemFlagsData, StackSlotData, StackSlotKind,
};
use cranelift_module::{Linkage, Module};

use super::kernel::{Emitter, Registers};
use super::{failed, packed, scalar};
use crate::routine::{self, Argument};
use crate::{Error, arch};

/// The flags of an access that is in bounds, but may be unaligned.
const UNALIGNED: MemFlagsData = MemFlagsData::new().with_notrap();

impl Emitter<'_> {
    pub(super) fn load(&mut self, access: Access, ty: Type) -> Registers {
        let by_lane = |emitter: &mut Self| {
            let dummy_slot = access.mask.map(|_| {
                let (dummy_slot, zero) =
                    (emitter.dummy_slot(), emitter.builder.ins().iconst(I64, 0));
                emitter.builder.ins().store(UNALIGNED, zero, dummy_slot, 0);
                dummy_slot
            });
            emitter.by_lane(ty, |emitter, lane| {
                let address = emitter.lane_address(access, lane, dummy_slot);
                emitter.builder.ins().load(scalar::register(ty.dtype), UNALIGNED, address, 0)
            })
        };
        let Some(register) = self.contiguous(access, ty) else { return by_lane(self) };
        let at_once = |emitter: &mut Self| {
            let address = emitter.displaced_address(access.buf, access.offset);
            let held = arch::of(emitter.cpu).cranelift_load_type(emitter.cpu, register);
            let bits = emitter.builder.ins().load(held, UNALIGNED, address, 0);
            vec![scalar::bitcast(&mut emitter.builder, register, bits)]
        };
        self.if_all_on(access.mask, &[register], at_once, by_lane)
    }

    pub(super) fn store(&mut self, access: Access, value: Value) {
        let ty = self.ty(value);
        let by_lane = |emitter: &mut Self| {
            let dummy_slot = access.mask.map(|_| emitter.dummy_slot());
            for lane in 0..ty.lanes {
                let address = emitter.lane_address(access, lane, dummy_slot);
                let element = emitter.lane(value, lane);
                emitter.builder.ins().store(UNALIGNED, element, address, 0);
            }
            Registers::new()
        };
        let at_once = |emitter: &mut Self| {
            let address = emitter.displaced_address(access.buf, access.offset);
            let vector = emitter.whole(value);
            emitter.builder.ins().store(UNALIGNED, vector, address, 0);
            Registers::new()
        };
        match self.contiguous(access, ty) {
            Some(_) => self.if_all_on(access.mask, &[], at_once, by_lane),
            None => by_lane(self),
        };
    }

    /// Calls the runtime's routine for the tile's shape.
    pub(super) fn tile(&mut self, tile: &Tile) -> Result<(), Error> {
        let fields = routine::arguments(self.nest, tile).map(|(offset, argument)| {
            let field = match argument {
                Argument::Zero => self.builder.ins().iconst(I64, 0),
                Argument::Flag(flag) => {
                    let flag = self.whole(flag);
                    self.builder.ins().uextend(I64, flag)
                }
                Argument::Scaled(count, 1) => self.whole(count),
                Argument::Scaled(count, by) => {
                    let count = self.whole(count);
                    self.builder.ins().imul_imm_s(count, by)
                }
                Argument::Address(buf, offset) => self.address(buf, self.whole(offset)),
            };
            (offset, field)
        });
        let slot = self.tile_args.unwrap_or_else(|| self.stack_slot(size_of::<TileArgs>()));
        self.tile_args = Some(slot);
        let args = self.builder.ins().stack_addr(I64, slot, 0);
        for (offset, field) in fields {
            self.builder.ins().store(MemFlagsData::trusted(), field, args, offset as i32);
        }

        let mut signature = self.module.make_signature();
        signature.params.push(AbiParam::new(I64));
        let name = self.cpu.tile_symbol(tile.word, tile.shape);
        let id =
            self.module.declare_function(&name, Linkage::Import, &signature).map_err(failed)?;
        let routine = self.module.declare_func_in_func(id, self.builder.func);
        self.builder.ins().call(routine, &[args]);
        Ok(())
    }

    /// The vector type for the access, if one plain vector load or store can do it.
    fn contiguous(&self, access: Access, data: Type) -> Option<clif::Type> {
        let same_layout = data.dtype != DType::Bool && self.ty(access.offset).lanes == 1;
        packed::register(data).filter(|_| same_layout)
    }

    /// Emits `fast` for when there is no mask or all its lanes are on, and `slow` for otherwise.
    /// Both produce values of the types `results`.
    fn if_all_on(
        &mut self,
        mask: Option<Value>,
        results: &[clif::Type],
        fast: impl Fn(&mut Self) -> Registers,
        slow: impl Fn(&mut Self) -> Registers,
    ) -> Registers {
        let Some(mask) = mask.map(|mask| self.whole(mask)) else { return fast(self) };
        let [full, partial, after] = self.blocks();
        let all_on = self.builder.ins().vall_true(mask);
        self.builder.ins().brif(all_on, full, &[], partial, &[]);
        self.builder.set_cold_block(partial);
        for (block, fill) in [(full, &fast as &dyn Fn(&mut Self) -> Registers), (partial, &slow)] {
            self.builder.switch_to_block(block);
            let parts: Vec<_> = fill(self).into_iter().map(BlockArg::from).collect();
            self.builder.ins().jump(after, &parts);
        }
        self.builder.switch_to_block(after);
        results.iter().map(|&ty| self.builder.append_block_param(after, ty)).collect()
    }

    fn lane_address(
        &mut self,
        access: Access,
        lane: u16,
        dummy_slot: Option<clif::Value>,
    ) -> clif::Value {
        let address = if self.ty(access.offset).lanes == 1 {
            let first = self.displaced_address(access.buf, access.offset);
            let further = i64::from(lane) * self.element_size(access.buf);
            self.builder.ins().iadd_imm_s(first, further)
        } else {
            let offset = self.lane(access.offset, lane);
            self.address(access.buf, offset)
        };
        let Some((mask, dummy_slot)) = access.mask.zip(dummy_slot) else { return address };
        let is_on = self.lane(mask, lane);
        self.builder.ins().select(is_on, address, dummy_slot)
    }

    /// The address of a scalar `offset`, with its constant terms added last. Cranelift does not
    /// reassociate, and only then do they become the displacement of an instruction.
    fn displaced_address(&mut self, buf: Buf, offset: Value) -> clif::Value {
        if let Some(Op::Binary(Binary::Add, rest, term)) = self.definitions[offset.get()]
            && let Some(Op::Const(term)) = self.definitions[term.get()]
        {
            let bytes = (term.to_int() as i64).wrapping_mul(self.element_size(buf));
            let base = self.displaced_address(buf, rest);
            return self.builder.ins().iadd_imm_s(base, bytes);
        }
        self.address(buf, self.whole(offset))
    }

    fn address(&mut self, buf: Buf, offset: clif::Value) -> clif::Value {
        let shift = i64::from(self.element_size(buf).ilog2());
        let bytes = self.builder.ins().ishl_imm_u(offset, shift);
        self.builder.ins().iadd(self.buffers[buf.get()], bytes)
    }

    fn element_size(&self, buf: Buf) -> i64 {
        self.nest.buffers[buf.get()].dtype.size() as i64
    }

    /// The address of the stack slot for masked-off lanes.
    fn dummy_slot(&mut self) -> clif::Value {
        let slot = self.dummy_slot.unwrap_or_else(|| self.stack_slot(size_of::<u64>()));
        self.dummy_slot = Some(slot);
        self.builder.ins().stack_addr(I64, slot, 0)
    }

    fn stack_slot(&mut self, bytes: usize) -> clif::StackSlot {
        let data = StackSlotData::new(StackSlotKind::ExplicitSlot, bytes as u32, 3);
        self.builder.create_sized_stack_slot(data)
    }
}
