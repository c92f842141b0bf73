//! The x86 instructions for narrow products, which LLVM does not find by itself.

use anyshape_core::DType;
use anyshape_loops::{Dot, Type};
use inkwell::values::InstructionOpcode as Opcode;

use super::code::{Code, Emitted, Reg};

/// Calls `llvm.x86.NAME`, which has its own view of the operands' bits.
pub(super) fn instruction<'c>(code: &Code<'c>, name: &str, operands: &[Reg<'c>]) -> Emitted<'c> {
    let function = code.intrinsic(&format!("llvm.x86.{name}"), &[])?;
    let views = operands.iter().zip(function.get_param_iter());
    let views = views.map(|(&bits, like)| code.builder.build_bit_cast(bits, like.get_type(), ""));
    let result = code.call(function, &views.collect::<Result<Vec<_>, _>>()?)?;
    Ok(result.expect("it has a result"))
}

pub(super) fn dot<'c>(
    code: &Code<'c>,
    kind: Dot,
    lanes: u16,
    [a, b, sum]: [Reg<'c>; 3],
) -> Emitted<'c> {
    let by_width = |names: [&str; 3]| instruction(code, names[lanes.ilog2() as usize - 2], &[a, b]);
    match kind {
        Dot::Bytes => instruction(code, &format!("avx512.vpdpbusd.{}", lanes * 32), &[sum, a, b]),
        Dot::Shorts => {
            let products = by_width(["sse2.pmadd.wd", "avx2.pmadd.wd", "avx512.pmaddw.d.512"])?;
            code.binary(Opcode::Add, products, sum)
        }
        Dot::Pairs => {
            let products =
                by_width(["ssse3.pmadd.ub.sw.128", "avx2.pmadd.ub.sw", "avx512.pmaddubs.w.512"])?;
            let halves =
                code.convert(Opcode::BitCast, sum, Type { dtype: DType::I16, lanes: 2 * lanes })?;
            let halves = code.binary(Opcode::Add, products, halves)?;
            code.convert(Opcode::BitCast, halves, Type { dtype: DType::I32, lanes })
        }
    }
}
