//! LLVM code for arithmetic. It follows `anyshape_core::scalar`, so no input has undefined
//! behaviour.

use anyshape_core::scalar::{Binary, Compare, Unary};
use anyshape_core::{Class, DType, Scalar};
use anyshape_loops::Type;
use inkwell::values::InstructionOpcode as Opcode;
use inkwell::{FloatPredicate, IntPredicate};

use super::builder::{Emitted, IrBuilder, IrValue};

pub(super) fn unary<'c>(code: &IrBuilder<'c>, op: Unary, ty: Type, x: IrValue<'c>) -> Emitted<'c> {
    match (op, ty.dtype.class()) {
        (Unary::Neg, Class::Float) => code.negate_float(x),
        (Unary::Neg, _) => code.binary(Opcode::Sub, code.number(ty, 0), x),
        (Unary::Abs, Class::Float) => code.apply("llvm.fabs", &[x]),
        (Unary::Abs, Class::Signed) => code.apply("llvm.abs", &[x, code.scalar(false)]),
        (Unary::Abs, _) => Ok(x),
        (Unary::Not, _) => code.binary(Opcode::Xor, x, code.number(ty, -1)),
        (Unary::Sqrt, _) => code.apply("llvm.sqrt", &[x]),
        (Unary::Floor, _) => code.apply("llvm.floor", &[x]),
        (Unary::Ceil, _) => code.apply("llvm.ceil", &[x]),
        (Unary::Trunc, _) => code.apply("llvm.trunc", &[x]),
        (Unary::Round, _) => code.apply("llvm.roundeven", &[x]),
    }
}

pub(super) fn binary<'c>(
    code: &IrBuilder<'c>,
    op: Binary,
    ty: Type,
    x: IrValue<'c>,
    y: IrValue<'c>,
) -> Emitted<'c> {
    let shift = |opcode| {
        let last_bit = code.number(ty, 8 * ty.dtype.size() as i128 - 1);
        code.binary(opcode, x, code.binary(Opcode::And, y, last_bit)?)
    };
    match (op, ty.dtype.class()) {
        (Binary::Add, Class::Float) => code.binary(Opcode::FAdd, x, y),
        (Binary::Sub, Class::Float) => code.binary(Opcode::FSub, x, y),
        (Binary::Mul, Class::Float) => code.binary(Opcode::FMul, x, y),
        (Binary::Div, Class::Float) => code.binary(Opcode::FDiv, x, y),
        (Binary::Add, _) => code.binary(Opcode::Add, x, y),
        (Binary::Sub, _) => code.binary(Opcode::Sub, x, y),
        (Binary::Mul, _) => code.binary(Opcode::Mul, x, y),
        (Binary::Div, Class::Signed) => divide(code, Opcode::SDiv, ty, x, y),
        (Binary::Div, _) => divide(code, Opcode::UDiv, ty, x, y),
        (Binary::Rem, Class::Signed) => divide(code, Opcode::SRem, ty, x, y),
        (Binary::Rem, _) => divide(code, Opcode::URem, ty, x, y),
        (Binary::Min, Class::Signed) => code.apply("llvm.smin", &[x, y]),
        (Binary::Min, _) => code.apply("llvm.umin", &[x, y]),
        (Binary::Max, Class::Signed) => code.apply("llvm.smax", &[x, y]),
        (Binary::Max, _) => code.apply("llvm.umax", &[x, y]),
        (Binary::And, _) => code.binary(Opcode::And, x, y),
        (Binary::Or, _) => code.binary(Opcode::Or, x, y),
        (Binary::Xor, _) => code.binary(Opcode::Xor, x, y),
        (Binary::Shl, _) => shift(Opcode::Shl),
        (Binary::Shr, Class::Signed) => shift(Opcode::AShr),
        (Binary::Shr, _) => shift(Opcode::LShr),
    }
}

/// Divides without trapping, which the instruction does on 0 and may on -1. For divisors of -1, 0
/// and 1, the quotient is `x * y` and the remainder is 0. With a constant divisor, the other cases
/// fold away.
fn divide<'c>(
    code: &IrBuilder<'c>,
    opcode: Opcode,
    ty: Type,
    x: IrValue<'c>,
    y: IrValue<'c>,
) -> Emitted<'c> {
    let one = code.number(ty, 1);
    let is_trivial = code.compare_ints(IntPredicate::ULE, unary(code, Unary::Abs, ty, y)?, one)?;
    let result = code.binary(opcode, x, code.select(is_trivial, one, y)?)?;
    if matches!(opcode, Opcode::SRem | Opcode::URem) {
        return Ok(result);
    }
    code.select(is_trivial, code.binary(Opcode::Mul, x, y)?, result)
}

pub(super) fn compare<'c>(
    code: &IrBuilder<'c>,
    op: Compare,
    dtype: DType,
    x: IrValue<'c>,
    y: IrValue<'c>,
) -> Emitted<'c> {
    let (float, signed, unsigned) = match op {
        Compare::Eq => (FloatPredicate::OEQ, IntPredicate::EQ, IntPredicate::EQ),
        Compare::Ne => (FloatPredicate::UNE, IntPredicate::NE, IntPredicate::NE),
        Compare::Lt => (FloatPredicate::OLT, IntPredicate::SLT, IntPredicate::ULT),
        Compare::Le => (FloatPredicate::OLE, IntPredicate::SLE, IntPredicate::ULE),
    };
    match dtype.class() {
        Class::Float => code.compare_floats(float, x, y),
        Class::Signed => code.compare_ints(signed, x, y),
        Class::Unsigned | Class::Bool => code.compare_ints(unsigned, x, y),
    }
}

pub(super) fn cast<'c>(code: &IrBuilder<'c>, from: Type, to: Type, x: IrValue<'c>) -> Emitted<'c> {
    let (old, new) = (from.dtype, to.dtype);
    let opcode = match (old.class(), new.class()) {
        _ if old == new => return Ok(x),
        (_, Class::Bool) => return compare(code, Compare::Ne, old, x, code.number(from, 0)),
        (Class::Float, Class::Float) if new == DType::F64 => Opcode::FPExt,
        (Class::Float, Class::Float) => Opcode::FPTrunc,
        (Class::Float, _) => return saturate(code, from, to, x),
        (Class::Signed, Class::Float) => Opcode::SIToFP,
        (_, Class::Float) => Opcode::UIToFP,
        (Class::Bool, _) => Opcode::ZExt,
        _ if old.size() == new.size() => return Ok(x),
        _ if old.size() > new.size() => Opcode::Trunc,
        (Class::Signed, _) => Opcode::SExt,
        _ => Opcode::ZExt,
    };
    code.convert(opcode, x, to)
}

/// Converts a float to an integer with saturation. `llvm.fptosi.sat` would do so, but x86 compiles
/// that one lane at a time.
fn saturate<'c>(code: &IrBuilder<'c>, from: Type, to: Type, x: IrValue<'c>) -> Emitted<'c> {
    let [low, high] = [f64::MIN, f64::MAX].map(|end| Scalar::float(to.dtype, end).to_int());
    if to.dtype.size() < 4 {
        // If the float type holds both bounds exactly, clamping the float saves narrowing three
        // masks.
        let keep = |x, test, bound, otherwise| {
            let stays = code.compare_floats(test, x, code.number(from, bound))?;
            code.select(stays, x, code.number(from, otherwise))
        };
        let x = if low < 0 { keep(x, FloatPredicate::ORD, 0, 0)? } else { x };
        let x = keep(keep(x, FloatPredicate::OGT, low, low)?, FloatPredicate::OLT, high, high)?;
        let whole = code.convert(Opcode::FPToSI, x, Type { dtype: DType::I32, ..to })?;
        return code.convert(Opcode::Trunc, whole, to);
    }
    let opcode = if low < 0 { Opcode::FPToSI } else { Opcode::FPToUI };
    // `low` and `high + 1` are 0 or powers of two, so a float holds them exactly.
    let cases = [
        (FloatPredicate::OLE, low, low),
        (FloatPredicate::OGE, high + 1, high),
        (FloatPredicate::UNO, 0, 0),
    ];
    cases.into_iter().try_fold(code.convert(opcode, x, to)?, |result, (test, bound, limit)| {
        let applies = code.compare_floats(test, x, code.number(from, bound))?;
        code.select(applies, code.number(to, limit), result)
    })
}
