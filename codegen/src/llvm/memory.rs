//! LLVM code for loads and stores: plain, masked, gathered and scattered.

use anyshape_core::DType;
use anyshape_loops::Type;
use inkwell::values::InstructionOpcode;

use super::builder::{Emitted, IrBuilder, IrValue};
use super::ops;
use crate::Error;

/// The elements that one access touches.
pub(super) struct MemoryAccess<'c> {
    /// The first element's address, or a vector with one for each lane.
    pub(super) address: IrValue<'c>,
    pub(super) mask: Option<IrValue<'c>>,
}

impl<'c> MemoryAccess<'c> {
    pub(super) fn load(&self, code: &IrBuilder<'c>, ty: Type) -> Emitted<'c> {
        let held = in_memory(ty);
        let value = match self.lane_mask(code, ty)? {
            None => code.read(code.ty(held), self.address)?,
            Some(mask) => {
                let name =
                    if self.is_scattered() { "llvm.masked.gather" } else { "llvm.masked.load" };
                let zeros = code.as_vector(code.number(held, 0))?;
                let load = code.intrinsic(name, &[zeros.get_type(), self.address.get_type()])?;
                let vector = code.evaluate(load, &[self.address, mask, zeros])?;
                if ty.lanes == 1 { code.extract(vector, 0)? } else { vector }
            }
        };
        ops::cast(code, held, ty, value)
    }

    /// A gather whose elements are a few apart, or in reverse, as a masked load of their whole span and
    /// a shuffle. That is several times as fast.
    pub(super) fn load_strided(&self, code: &IrBuilder<'c>, ty: Type, step: i16) -> Emitted<'c> {
        let (last, apart) = (ty.lanes - 1, step.unsigned_abs());
        let span = Type { lanes: ty.lanes * apart.next_power_of_two(), ..ty };
        let in_order = |lane: u16| if step < 0 { last - lane } else { lane };
        let mut mask = code.lanes(span.lanes, |at| (at % apart == 0 && at / apart <= last).into());
        if let Some(active) = self.mask {
            let active = code.shuffle(active, span.lanes, |at| in_order((at / apart).min(last)))?;
            mask = code.binary(InstructionOpcode::And, mask, active)?;
        }
        let whole = Self { address: code.extract(self.address, in_order(0))?, mask: Some(mask) };
        code.shuffle(whole.load(code, span)?, ty.lanes, |lane| in_order(lane) * apart)
    }

    pub(super) fn store(
        &self,
        code: &IrBuilder<'c>,
        ty: Type,
        value: IrValue<'c>,
    ) -> Result<(), Error> {
        let held = in_memory(ty);
        let value = ops::cast(code, ty, held, value)?;
        let Some(mut mask) = self.lane_mask(code, ty)? else {
            return code.write(self.address, value);
        };
        // LLVM 22 miscompiles a truncating store with a constant mask of one lane: it stores the
        // whole lane, before truncation. So it must never see a constant mask on a store of
        // integers.
        if self.mask.is_some() && mask.into_vector_value().is_const() {
            return self.store_known_lanes(code, held, value, mask);
        } else if self.mask.is_some() && held.dtype.is_int() {
            let unknown = code.shuffle(code.opaque_true()?, ty.lanes, |_| 0)?;
            mask = code.binary(InstructionOpcode::And, mask, code.as_vector(unknown)?)?;
        }
        let name = if self.is_scattered() { "llvm.masked.scatter" } else { "llvm.masked.store" };
        let vector = code.as_vector(value)?;
        let store = code.intrinsic(name, &[vector.get_type(), self.address.get_type()])?;
        code.call(store, &[vector, self.address, mask]).map(drop)
    }

    /// Plain stores for the lanes that the constant `mask` has on, in runs of a power of two.
    fn store_known_lanes(
        &self,
        code: &IrBuilder<'c>,
        ty: Type,
        value: IrValue<'c>,
        mask: IrValue<'c>,
    ) -> Result<(), Error> {
        let is_on = |lane| Ok(code.extract(mask, lane)? == code.scalar(true));
        let on = (0..ty.lanes).map(is_on).collect::<Result<Vec<bool>, Error>>()?;
        let mut first = 0;
        while first < ty.lanes {
            let run = on[first.into()..].iter().take_while(|&&is_on| is_on).count();
            let length = if run == 0 || self.is_scattered() { 1 } else { 1 << run.ilog2() };
            if run > 0 {
                let address = if self.is_scattered() {
                    code.extract(self.address, first)?
                } else {
                    code.address(self.address, ty.dtype, code.scalar(i64::from(first)))
                };
                code.write(address, code.shuffle(value, length, |lane| first + lane)?)?;
            }
            first += length;
        }
        Ok(())
    }

    fn is_scattered(&self) -> bool {
        self.address.is_vector_value()
    }

    /// The mask for an intrinsic, or `None` if a plain instruction will do.
    fn lane_mask(&self, code: &IrBuilder<'c>, ty: Type) -> Result<Option<IrValue<'c>>, Error> {
        let all_on = || code.lanes(ty.lanes, |_| true.into());
        let mask = self.mask.or_else(|| self.is_scattered().then(all_on));
        mask.map(|mask| code.as_vector(mask)).transpose()
    }
}

/// The type in which a value is stored. A bool takes a byte, where a vector of `i1` would be packed
/// bits.
pub(super) fn in_memory(ty: Type) -> Type {
    if ty.dtype == DType::Bool { Type { dtype: DType::U8, ..ty } } else { ty }
}
