//! Cranelift code for scalar operations. A bool is an `i8` that holds 0 or 1.
//!
//! Where Cranelift has the same instruction for vectors, these functions serve packed vectors too.

use anyshape_core::scalar::{Binary, Compare, Unary};
use anyshape_core::{Class, DType, Scalar};
use cranelift_codegen::ir::condcodes::{FloatCC, IntCC};
use cranelift_codegen::ir::{Endianness, InstBuilder, MemFlagsData, Type, Value, types};
use cranelift_frontend::FunctionBuilder;

pub(super) fn register(dtype: DType) -> Type {
    match (dtype.is_float(), dtype.size()) {
        (true, 4) => types::F32,
        (true, _) => types::F64,
        (false, 1) => types::I8,
        (false, 2) => types::I16,
        (false, 4) => types::I32,
        (false, _) => types::I64,
    }
}

pub(super) fn constant(b: &mut FunctionBuilder<'_>, value: Scalar) -> Value {
    match value.dtype() {
        DType::F32 => b.ins().f32const(f32::from_bits(value.bits() as u32)),
        DType::F64 => b.ins().f64const(f64::from_bits(value.bits())),
        dtype => b.ins().iconst(register(dtype), value.bits() as i64),
    }
}

pub(super) fn unary(b: &mut FunctionBuilder<'_>, op: Unary, dtype: DType, x: Value) -> Value {
    match (op, dtype.class()) {
        (Unary::Neg, Class::Float) => b.ins().fneg(x),
        (Unary::Neg, _) => b.ins().ineg(x),
        (Unary::Abs, Class::Float) => b.ins().fabs(x),
        (Unary::Abs, Class::Signed) => b.ins().iabs(x),
        (Unary::Abs, _) => x,
        (Unary::Not, Class::Bool) => b.ins().bxor_imm_u(x, 1),
        (Unary::Not, _) => b.ins().bnot(x),
        (Unary::Sqrt, _) => b.ins().sqrt(x),
        (Unary::Floor, _) => b.ins().floor(x),
        (Unary::Ceil, _) => b.ins().ceil(x),
        (Unary::Trunc, _) => b.ins().trunc(x),
        (Unary::Round, _) => b.ins().nearest(x),
    }
}

/// Emits a binary operation. `known` is the value of `y`, if that is a constant.
pub(super) fn binary(
    b: &mut FunctionBuilder<'_>,
    op: Binary,
    dtype: DType,
    x: Value,
    y: Value,
    known: Option<Scalar>,
) -> Value {
    match (op, dtype.class()) {
        (Binary::Add, Class::Float) => b.ins().fadd(x, y),
        (Binary::Sub, Class::Float) => b.ins().fsub(x, y),
        (Binary::Mul, Class::Float) => b.ins().fmul(x, y),
        (Binary::Div, Class::Float) => b.ins().fdiv(x, y),
        (Binary::Add, _) => b.ins().iadd(x, y),
        (Binary::Sub, _) => b.ins().isub(x, y),
        (Binary::Mul, _) => b.ins().imul(x, y),
        (Binary::Div | Binary::Rem, _) => match known.map(Scalar::to_int) {
            None | Some(0 | -1) => divide_by_anything(b, op, dtype, x, y),
            Some(_) => divide(b, op, dtype, x, y),
        },
        (Binary::Min, Class::Signed) => b.ins().smin(x, y),
        (Binary::Min, _) => b.ins().umin(x, y),
        (Binary::Max, Class::Signed) => b.ins().smax(x, y),
        (Binary::Max, _) => b.ins().umax(x, y),
        (Binary::And, _) => b.ins().band(x, y),
        (Binary::Or, _) => b.ins().bor(x, y),
        (Binary::Xor, _) => b.ins().bxor(x, y),
        (Binary::Shl, _) => b.ins().ishl(x, y),
        (Binary::Shr, Class::Signed) => b.ins().sshr(x, y),
        (Binary::Shr, _) => b.ins().ushr(x, y),
    }
}

fn divide(b: &mut FunctionBuilder<'_>, op: Binary, dtype: DType, x: Value, y: Value) -> Value {
    match (op, dtype.class()) {
        (Binary::Div, Class::Signed) => b.ins().sdiv(x, y),
        (Binary::Div, _) => b.ins().udiv(x, y),
        (_, Class::Signed) => b.ins().srem(x, y),
        _ => b.ins().urem(x, y),
    }
}

/// Divides without trapping, which the instruction does on 0 and may on -1. For divisors of -1, 0
/// and 1, the quotient is `x * y` and the remainder is 0.
fn divide_by_anything(
    b: &mut FunctionBuilder<'_>,
    op: Binary,
    dtype: DType,
    x: Value,
    y: Value,
) -> Value {
    let magnitude = unary(b, Unary::Abs, dtype, y);
    let one = constant(b, Scalar::int(dtype, 1));
    let is_trivial = b.ins().icmp(IntCC::UnsignedLessThanOrEqual, magnitude, one);
    let divisor = b.ins().select(is_trivial, one, y);
    let result = divide(b, op, dtype, x, divisor);
    if op == Binary::Rem {
        return result;
    }
    let product = b.ins().imul(x, y);
    b.ins().select(is_trivial, product, result)
}

pub(super) fn compare(
    b: &mut FunctionBuilder<'_>,
    op: Compare,
    dtype: DType,
    x: Value,
    y: Value,
) -> Value {
    let (float, signed, unsigned) = match op {
        Compare::Eq => (FloatCC::Equal, IntCC::Equal, IntCC::Equal),
        Compare::Ne => (FloatCC::NotEqual, IntCC::NotEqual, IntCC::NotEqual),
        Compare::Lt => (FloatCC::LessThan, IntCC::SignedLessThan, IntCC::UnsignedLessThan),
        Compare::Le => {
            (FloatCC::LessThanOrEqual, IntCC::SignedLessThanOrEqual, IntCC::UnsignedLessThanOrEqual)
        }
    };
    match dtype.class() {
        Class::Float => b.ins().fcmp(float, x, y),
        Class::Signed => b.ins().icmp(signed, x, y),
        Class::Unsigned | Class::Bool => b.ins().icmp(unsigned, x, y),
    }
}

pub(super) fn cast(b: &mut FunctionBuilder<'_>, from: DType, to: DType, x: Value) -> Value {
    let target = register(to);
    match (from.class(), to.class()) {
        _ if from == to => x,
        (_, Class::Bool) => {
            let zero = constant(b, Scalar::int(from, 0));
            compare(b, Compare::Ne, from, x, zero)
        }
        (Class::Float, Class::Float) if to == DType::F64 => b.ins().fpromote(target, x),
        (Class::Float, Class::Float) => b.ins().fdemote(target, x),
        // Cranelift converts floats only to and from integers of 32 and 64 bits.
        (Class::Float, _) if to.size() < 4 => {
            let limit = |end| Scalar::float(to, end).cast(DType::I32);
            let [low, high] = [f64::MIN, f64::MAX].map(|end| constant(b, limit(end)));
            let wide = b.ins().fcvt_to_sint_sat(types::I32, x);
            let wide = b.ins().smax(wide, low);
            let wide = b.ins().smin(wide, high);
            b.ins().ireduce(target, wide)
        }
        (_, Class::Float) if from.size() < 4 => {
            let wide = cast(b, from, DType::I32, x);
            b.ins().fcvt_from_sint(target, wide)
        }
        (Class::Float, Class::Signed) => b.ins().fcvt_to_sint_sat(target, x),
        (Class::Float, _) => b.ins().fcvt_to_uint_sat(target, x),
        (Class::Signed, Class::Float) => b.ins().fcvt_from_sint(target, x),
        (_, Class::Float) => b.ins().fcvt_from_uint(target, x),
        _ if from.size() == to.size() => x,
        _ if from.size() > to.size() => b.ins().ireduce(target, x),
        (Class::Signed, _) => b.ins().sextend(target, x),
        _ => b.ins().uextend(target, x),
    }
}

pub(crate) fn bitcast(b: &mut FunctionBuilder<'_>, to: Type, x: Value) -> Value {
    if b.func.dfg.value_type(x) == to {
        return x;
    }
    b.ins().bitcast(to, MemFlagsData::new().with_endianness(Endianness::Little), x)
}
