//! Arithmetic and comparisons of floats.
//!
//! Narrower types are computed in `f64` and rounded again. That is exact for the basic operations,
//! since `f64` has more than twice their digits. It is not for `fma.f32`.

use super::{Action, Operands, independent, unknown};
use crate::Result;
use crate::block::State;
use crate::kernel::Register;
use crate::types::Type;

fn arithmetic<const N: usize>(
    ty: Type,
    operands: Operands<'_, '_>,
    function: impl Fn([f64; N]) -> f64 + Copy + Send + Sync + 'static,
) -> Result<Action> {
    let apply = move |ty: Type, bits: [u64; N]| ty.nearest(function(bits.map(|x| ty.value(x))));
    match ty {
        // With a constant type, the loop over the lanes has no branch.
        Type::F32 => operands.map(move |bits| apply(Type::F32, bits)),
        _ => operands.map(move |bits| apply(ty, bits)),
    }
}

pub(super) fn decode(words: &[&str], ty: Type, operands: Operands<'_, '_>) -> Result<Action> {
    let sign = 1 << (ty.bits() - 1);
    match words {
        ["add", "rn"] => arithmetic(ty, operands, |[a, b]| a + b),
        ["sub", "rn"] => arithmetic(ty, operands, |[a, b]| a - b),
        ["mul", "rn"] => arithmetic(ty, operands, |[a, b]| a * b),
        ["div", "rn"] => arithmetic(ty, operands, |[a, b]| a / b),
        ["rcp", "rn"] => arithmetic(ty, operands, |[a]| a.recip()),
        ["sqrt", "rn"] => arithmetic(ty, operands, |[a]| a.sqrt()),
        ["fma", "rn"] if ty == Type::F32 => {
            let (target, sources) = operands.registers()?;
            independent(move |state| {
                fma_f32(state, target, sources);
                Ok(())
            })
        }
        ["fma", "rn"] => arithmetic(ty, operands, |[a, b, c]| a.mul_add(b, c)),
        ["ex2", "approx", "ftz"] if ty == Type::F32 => {
            arithmetic(
                ty,
                operands,
                |[a]| {
                    if a < f64::from(f32::MIN_EXP - 1) { 0.0 } else { a.exp2() }
                },
            )
        }
        ["neg"] => operands.map(move |[a]| a ^ sign),
        ["abs"] => operands.map(move |[a]| a & !sign),
        ["copysign"] => operands.map(move |[from, a]| a & !sign | from & sign),
        [which @ ("min" | "max"), nan @ ..] if matches!(nan, [] | ["NaN"]) => {
            let (is_min, keeps_nan) = (*which == "min", !nan.is_empty());
            arithmetic(ty, operands, move |[a, b]| match (a.is_nan(), b.is_nan()) {
                (false, false) => {
                    if a.total_cmp(&b).is_lt() == is_min {
                        a
                    } else {
                        b
                    }
                }
                (is_first, _) => {
                    if is_first == keeps_nan {
                        a
                    } else {
                        b
                    }
                }
            })
        }
        ["setp", comparison] => {
            // Whether it holds for less, equal, greater and unordered operands.
            let [less, equal, greater] = match comparison.strip_suffix('u').unwrap_or(comparison) {
                "eq" => [false, true, false],
                "ne" => [true, false, true],
                "lt" => [true, false, false],
                "le" => [true, true, false],
                "gt" => [false, false, true],
                "ge" => [false, true, true],
                "num" => [true; 3],
                "nan" => [false; 3],
                _ => return unknown(),
            };
            let outcomes =
                [less, equal, greater, comparison.ends_with('u') || *comparison == "nan"];
            operands.map(move |[a, b]| {
                let order = ty.value(a).partial_cmp(&ty.value(b));
                outcomes[order.map_or(3, |order| (order as i8 + 1) as usize)].into()
            })
        }
        _ => unknown(),
    }
}

/// Most of a network's instructions are this one, so it uses the CPU's own where there is one.
fn fma_f32(state: &mut State<'_>, target: Register, sources: [Register; 3]) {
    #[inline(always)]
    fn lane([a, b, c]: [u64; 3]) -> u64 {
        let float = |x| f32::from_bits(x as u32);
        float(a).mul_add(float(b), float(c)).to_bits().into()
    }
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
        #[target_feature(enable = "avx2,fma")]
        fn vectorised(state: &mut State<'_>, target: Register, sources: [Register; 3]) {
            state.map(target, sources, lane);
        }
        // SAFETY: the function needs the two features, which were just detected.
        return unsafe { vectorised(state, target, sources) };
    }
    state.map(target, sources, lane);
}
