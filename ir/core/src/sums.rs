//! The order of every sum of floats on a CPU. It depends only on the number of terms.
//!
//! A reduction deals its terms in turn to [`LANES`] partial sums, which a tree then joins: each with
//! the one 8 further on, then 4, 2 and 1. A reduction of `f32` does that for each [`BLOCK`] of terms,
//! and sums the totals of the blocks in the same way in `f64`. So its error does not grow with its
//! length.
//!
//! A matrix product sums each [`PRODUCT_BLOCK`] of its inner axis in order, and then the totals of
//! the blocks in order in `f64`.

use crate::DType;
use crate::scalar::Binary;

/// The partial sums of a reduction: the widest vector of `f32`.
pub const LANES: i64 = 16;

/// Terms in a block of a reduction. It is also the unit that threads share a long one by.
pub const BLOCK: i64 = 256;

/// Terms in a block of a matrix product: a multiple of every usual pass over the inner axis, and
/// long enough that adding up the totals takes no time to speak of.
pub const PRODUCT_BLOCK: i64 = 1536;

/// Whether the result of such a reduction depends on its order.
pub fn is_ordered(op: Binary, dtype: DType) -> bool {
    dtype.is_float() && matches!(op, Binary::Add | Binary::Mul)
}
