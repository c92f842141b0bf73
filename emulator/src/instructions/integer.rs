//! Arithmetic, logic and comparisons of integers and predicates.

use super::{Action, Operands, unknown};
use crate::Result;
use crate::types::Type;

pub(super) fn decode(words: &[&str], ty: Type, operands: Operands<'_, '_>) -> Result<Action> {
    let (bits, extend, int) = (ty.bits(), ty.extender(), move |x| ty.integer(x));
    let unsigned = Type::Int { bits, signed: false }.extender();
    // Flipping the sign bit puts signed integers in the order of unsigned ones.
    let flip = u64::from(ty.is_signed()) << 63;
    let rank = move |x| extend(x) ^ flip;
    match words {
        ["add"] => operands.map(|[a, b]| a.wrapping_add(b)),
        ["sub"] => operands.map(|[a, b]| a.wrapping_sub(b)),
        ["neg"] => operands.map(|[a]| a.wrapping_neg()),
        ["abs"] => operands.map(move |[a]| int(a).unsigned_abs() as u64),
        ["mul", "lo"] => operands.map(|[a, b]| a.wrapping_mul(b)),
        ["mul", "wide"] => operands.map(move |[a, b]| extend(a).wrapping_mul(extend(b))),
        ["mul", "hi"] => operands.map(move |[a, b]| (int(a).wrapping_mul(int(b)) >> bits) as u64),
        ["mad", "lo"] => operands.map(|[a, b, c]| a.wrapping_mul(b).wrapping_add(c)),
        ["mad", "wide"] => {
            operands.map(move |[a, b, c]| extend(a).wrapping_mul(extend(b)).wrapping_add(c))
        }
        // The result of a division by zero is unspecified.
        ["div"] => operands.map(move |[a, b]| int(a).checked_div(int(b)).unwrap_or(-1) as u64),
        ["rem"] => operands.map(move |[a, b]| int(a).checked_rem(int(b)).unwrap_or(-1) as u64),
        ["min"] => operands.map(move |[a, b]| if rank(a) < rank(b) { a } else { b }),
        ["max"] => operands.map(move |[a, b]| if rank(a) > rank(b) { a } else { b }),
        ["and"] => operands.map(|[a, b]| a & b),
        ["or"] => operands.map(|[a, b]| a | b),
        ["xor"] => operands.map(|[a, b]| a ^ b),
        ["not"] => operands.map(|[a]| !a),
        // A shift by more than the width is a shift by the width.
        ["shl"] => operands.map(|[a, by]| a.unbounded_shl(by as u32)),
        ["shr"] if ty.is_signed() => {
            operands.map(move |[a, by]| (extend(a) as i64).unbounded_shr(by as u32) as u64)
        }
        ["shr"] => operands.map(move |[a, by]| extend(a).unbounded_shr(by as u32)),
        ["shf", direction @ ("l" | "r"), mode @ ("wrap" | "clamp")] if bits == 32 => {
            let (is_left, wraps) = (*direction == "l", *mode == "wrap");
            operands.map(move |[low, high, by]| {
                let by = if wraps { by & 31 } else { unsigned(by).min(32) };
                let both = high << 32 | unsigned(low);
                if is_left { both << by >> 32 } else { both >> by }
            })
        }
        ["popc"] => operands.map(move |[a]| unsigned(a).count_ones().into()),
        ["clz"] => operands.map(move |[a]| (unsigned(a).leading_zeros() + bits - 64).into()),
        ["brev"] => operands.map(move |[a]| a.reverse_bits() >> (64 - bits)),
        ["bfe"] => operands.map(move |[a, start, len]| {
            let (field, len) = (int(a) >> (start & 0xff).min(64), (len & 0xff).min(64) as u32);
            if len == 0 {
                0
            } else {
                Type::Int { bits: len, signed: ty.is_signed() }.extender()(field as u64)
            }
        }),
        ["bfi"] => operands.map(|[field, base, start, len]| {
            let [start, len] = [start, len].map(|it| it as u32 & 0xff);
            let mask = (!u64::MAX.unbounded_shl(len)).unbounded_shl(start);
            base & !mask | field.unbounded_shl(start) & mask
        }),
        ["prmt"] if bits == 32 => operands.map(move |[a, b, selectors]| {
            let bytes = (b << 32 | unsigned(a)).to_le_bytes();
            let byte = |n: usize| {
                let selector = (selectors >> (4 * n)) as usize;
                let byte = bytes[selector & 7];
                if selector & 8 == 0 { byte } else { (byte as i8 >> 7) as u8 }
            };
            u32::from_le_bytes(std::array::from_fn(byte)).into()
        }),
        ["setp", "eq"] => operands.map(move |[a, b]| (rank(a) == rank(b)).into()),
        ["setp", "ne"] => operands.map(move |[a, b]| (rank(a) != rank(b)).into()),
        ["setp", "lt"] => operands.map(move |[a, b]| (rank(a) < rank(b)).into()),
        ["setp", "le"] => operands.map(move |[a, b]| (rank(a) <= rank(b)).into()),
        ["setp", "gt"] => operands.map(move |[a, b]| (rank(a) > rank(b)).into()),
        ["setp", "ge"] => operands.map(move |[a, b]| (rank(a) >= rank(b)).into()),
        _ => unknown(),
    }
}
