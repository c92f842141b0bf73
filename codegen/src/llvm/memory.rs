//! Loads and stores: plain, masked, gathered and scattered.

use anyshape_ir::DType;
use anyshape_ir::loops::Type;

use super::code::{Code, Emitted, Reg};
use super::ops;
use crate::Error;

/// The elements that one access touches.
pub(super) struct Place<'c> {
    /// The first element's address, or a vector with one for each lane.
    pub(super) address: Reg<'c>,
    pub(super) mask: Option<Reg<'c>>,
}

impl<'c> Place<'c> {
    pub(super) fn load(&self, code: &Code<'c>, ty: Type) -> Emitted<'c> {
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

    pub(super) fn store(&self, code: &Code<'c>, ty: Type, value: Reg<'c>) -> Result<(), Error> {
        let value = ops::cast(code, ty, in_memory(ty), value)?;
        let Some(mask) = self.lane_mask(code, ty)? else { return code.write(self.address, value) };
        let name = if self.is_scattered() { "llvm.masked.scatter" } else { "llvm.masked.store" };
        let vector = code.as_vector(value)?;
        let store = code.intrinsic(name, &[vector.get_type(), self.address.get_type()])?;
        code.call(store, &[vector, self.address, mask]).map(drop)
    }

    fn is_scattered(&self) -> bool {
        self.address.is_vector_value()
    }

    /// The mask for an intrinsic, or `None` if a plain instruction will do.
    fn lane_mask(&self, code: &Code<'c>, ty: Type) -> Result<Option<Reg<'c>>, Error> {
        let all_on = || code.lanes(ty.lanes, |_| true.into());
        let mask = self.mask.or_else(|| self.is_scattered().then(all_on));
        mask.map(|mask| code.as_vector(mask)).transpose()
    }
}

/// A bool is a byte in memory, where a vector of `i1` would be bits.
pub(super) fn in_memory(ty: Type) -> Type {
    if ty.dtype == DType::Bool { Type { dtype: DType::U8, ..ty } } else { ty }
}
