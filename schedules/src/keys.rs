//! Sort keys: unsigned integers that have the same order as the elements that they encode.

use anyshape_core::{Class, DType};
use anyshape_loops::Val;

/// The type of the keys of `dtype`.
pub fn key_type(dtype: DType) -> DType {
    match dtype.widened().size() {
        1 => DType::U8,
        2 => DType::U16,
        4 => DType::U32,
        _ => DType::U64,
    }
}

/// How many bits `value` has.
pub fn width(value: Val<'_>) -> i64 {
    8 * value.ty.dtype.size() as i64
}

fn sign(key: Val<'_>) -> Val<'_> {
    key.like(1) << (width(key) - 1)
}

/// Every NaN gets the greatest key, and both zeros get the same.
pub fn to_key(value: Val<'_>) -> Val<'_> {
    let unsigned = key_type(value.ty.dtype);
    match value.ty.dtype.class() {
        Class::Bool | Class::Unsigned => value.cast(unsigned),
        Class::Signed => value.bitcast(unsigned) ^ sign(value.bitcast(unsigned)),
        Class::Float => {
            let bits = value.bitcast(unsigned);
            let key = bits.le(sign(bits)).select(bits | sign(bits), !bits);
            value.is_nan().select(!bits.like(0), key)
        }
    }
}

/// A float that has this key.
pub fn to_float(key: Val<'_>, float: DType) -> Val<'_> {
    key.lt(sign(key)).select(!key, key ^ sign(key)).bitcast(float)
}
