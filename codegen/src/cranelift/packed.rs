//! Cranelift code for operations on whole 128-bit vectors. A mask's lane is an `i32` with all bits
//! set or none.

use anyshape_core::scalar::{Binary, Compare, Unary};
use anyshape_core::{DType, Scalar};
use anyshape_loops::{Op, Type, Value};
use cranelift_codegen::ir::types::{F32X4, I8X16, I32X4};
use cranelift_codegen::ir::{self as clif, InstBuilder};
use cranelift_frontend::FunctionBuilder;

use super::kernel::Emitter;
use super::{LANES, scalar};

/// The register that holds a value of this type, if it is packed.
pub(super) fn register(ty: Type) -> Option<clif::Type> {
    match (ty.dtype, ty.lanes) {
        (DType::F32, LANES) => Some(F32X4),
        (DType::I32 | DType::U32 | DType::Bool, LANES) => Some(I32X4),
        _ => None,
    }
}

impl Emitter<'_> {
    /// Emits `op` for all lanes at once, or gives `None` if it must go lane by lane.
    pub(super) fn packed_op(&mut self, op: Op, ty: Type) -> Option<clif::Value> {
        let (target, dtype) = (register(ty)?, ty.dtype);
        let inputs: Vec<_> = op
            .operands()
            .map(|value| register(self.ty(value)).map(|_| self.whole(value)))
            .collect::<Option<_>>()?;
        let from = op.operands().next().map_or(dtype, |value| self.ty(value).dtype);
        if let Op::Binary(op @ (Binary::Shl | Binary::Shr), _, count) = op {
            let count = self.uniform(count)?;
            return Some(scalar::binary(&mut self.builder, op, dtype, inputs[0], count, None));
        }
        let b = &mut self.builder;
        Some(match op {
            Op::Const(value) => constant(b, target, |_| value),
            Op::Iota => constant(b, target, |lane| Scalar::int(dtype, lane.into())),
            Op::Butterfly(_, distance) => butterfly(b, target, inputs[0], distance),
            Op::Unary(Unary::Not, _) => b.ins().bnot(inputs[0]),
            Op::Unary(op, _) => scalar::unary(b, op, dtype, inputs[0]),
            Op::Binary(Binary::Div | Binary::Rem, ..) if dtype.is_int() => return None,
            Op::Binary(op, ..) => scalar::binary(b, op, dtype, inputs[0], inputs[1], None),
            Op::Compare(op, ..) => scalar::compare(b, op, from, inputs[0], inputs[1]),
            Op::Select(..) => {
                let mask = scalar::bitcast(b, target, inputs[0]);
                b.ins().bitselect(mask, inputs[1], inputs[2])
            }
            Op::Fma(..) => b.ins().fma(inputs[0], inputs[1], inputs[2]),
            Op::Dot(kind, ..) => {
                crate::arch::of(self.cpu).cranelift_dot(b, kind, [inputs[0], inputs[1], inputs[2]])
            }
            Op::Cast(_) => cast(b, from, dtype, target, inputs[0]),
            Op::Bitcast(_) => scalar::bitcast(b, target, inputs[0]),
            _ => return None,
        })
    }

    /// The scalar in every lane of `value`, if they are known to be the same.
    fn uniform(&mut self, value: Value) -> Option<clif::Value> {
        matches!(self.definition(value)?, Op::Const(_) | Op::Splat(_)).then(|| self.lane(value, 0))
    }
}

fn constant(
    b: &mut FunctionBuilder<'_>,
    target: clif::Type,
    lane: impl Fn(u16) -> Scalar,
) -> clif::Value {
    let bits = |value: Scalar| match value.dtype() {
        DType::Bool if value.is_true() => u32::MAX,
        _ => value.bits() as u32,
    };
    let bytes = (0..LANES).map(lane).map(bits).flat_map(u32::to_le_bytes).collect();
    let handle = b.func.dfg.constants.insert(bytes);
    b.ins().vconst(target, handle)
}

fn butterfly(
    b: &mut FunctionBuilder<'_>,
    target: clif::Type,
    x: clif::Value,
    distance: u16,
) -> clif::Value {
    let order = b.func.dfg.immediates.push((0..16).map(|i| i ^ (4 * distance as u8)).collect());
    let bytes = scalar::bitcast(b, I8X16, x);
    let swapped = b.ins().shuffle(bytes, bytes, order);
    scalar::bitcast(b, target, swapped)
}

fn cast(
    b: &mut FunctionBuilder<'_>,
    from: DType,
    to: DType,
    target: clif::Type,
    x: clif::Value,
) -> clif::Value {
    match (from, to) {
        _ if from == to => x,
        (_, DType::Bool) => {
            let zero = constant(b, b.func.dfg.value_type(x), |_| Scalar::int(from, 0));
            scalar::compare(b, Compare::Ne, from, x, zero)
        }
        (DType::Bool, _) => {
            let one = constant(b, I32X4, |_| Scalar::int(to, 1));
            let bits = b.ins().band(x, one);
            scalar::bitcast(b, target, bits)
        }
        (DType::F32, DType::I32) => b.ins().fcvt_to_sint_sat(target, x),
        (DType::F32, _) => b.ins().fcvt_to_uint_sat(target, x),
        (DType::I32, DType::F32) => b.ins().fcvt_from_sint(target, x),
        (_, DType::F32) => b.ins().fcvt_from_uint(target, x),
        _ => x,
    }
}
