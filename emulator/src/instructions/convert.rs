//! Moves and conversions.

use super::{Action, Operands, independent, named, unknown};
use crate::Result;
use crate::kernel::Names;
use crate::types::Type;

/// A move, which may pack a vector into a scalar or unpack one. The first element is the lowest.
pub(super) fn mov(ty: Type, to: &str, from: &str, names: &mut Names<'_>) -> Result<Action> {
    let (targets, sources) = (names.vector(to)?, names.vector(from)?);
    let bits = ty.bits() / targets.len().max(sources.len()) as u32;
    let part = Type::Int { bits, signed: false }.extender();
    match (&targets[..], &sources[..]) {
        (_, &[source]) => independent(move |state| {
            for (n, &target) in (0..).zip(&targets) {
                state.map(target, [source], |[whole]| whole >> (n * bits));
            }
            Ok(())
        }),
        (&[target], &[low, high]) => independent(move |state| {
            state.map(target, [low, high], |[low, high]| part(low) | high << bits);
            Ok(())
        }),
        _ => unknown(),
    }
}

pub(super) fn cvt(
    modifiers: &[&str],
    to: &str,
    from: Type,
    operands: Operands<'_, '_>,
) -> Result<Action> {
    if let (Some(half @ ("f16" | "bf16")), ["rn"], Type::F32) =
        (to.strip_suffix("x2"), modifiers, from)
    {
        let to = named(half)?;
        let narrow = move |x| to.nearest(from.value(x));
        return operands.map(move |[high, low]| narrow(high) << 16 | narrow(low));
    }
    let to = named(to)?;
    let (read, write) = (from.extender(), to.extender());
    match (modifiers, to.is_float(), from.is_float()) {
        ([], false, false) => operands.map(move |[x]| write(read(x))),
        // A 64-bit integer would be rounded twice on its way through `f64`.
        (["rn"], true, false) if to == Type::F32 => {
            operands.map(move |[x]| (from.integer(x) as f32).to_bits().into())
        }
        (["rna"], true, true) if (to, from) == (Type::TF32, Type::F32) => {
            operands.map(move |[x]| {
                if from.value(x).is_nan() { 0x7fff_e000 } else { (read(x) + 0x1000) & !0x1fff }
            })
        }
        (["rn"], true, _) => operands.map(move |[x]| to.nearest(from.value(x))),
        ([], true, true) if to.bits() > from.bits() => {
            operands.map(move |[x]| to.nearest(from.value(x)))
        }
        ([rounding], _, true) => {
            let round = match *rounding {
                "rni" => f64::round_ties_even,
                "rzi" => f64::trunc,
                "rmi" => f64::floor,
                "rpi" => f64::ceil,
                _ => return unknown(),
            };
            if to.is_float() {
                return operands.map(move |[x]| to.nearest(round(from.value(x))));
            }
            let top = 1 << (to.bits() - 1);
            let least = if to.is_signed() { -top } else { 0 };
            let of_nan = if from == Type::F64 || to.bits() == 64 { top } else { 0 };
            operands.map(move |[x]| match round(from.value(x)) {
                x if x.is_nan() => write(of_nan as u64),
                x => (x as i128).clamp(least, least + 2 * top - 1) as u64,
            })
        }
        _ => unknown(),
    }
}
