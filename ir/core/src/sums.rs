//! The summation order of floats on a CPU, which depends only on the number of terms.
//!
//! A reduction distributes its terms round-robin over [`LANES`] partial sums. A tree then adds
//! those: each to the one 8 further on, then 4, 2 and 1. A reduction of `f32` does that for each
//! [`BLOCK`] of terms, and sums the block totals in the same way in `f64`. So its error does not
//! grow with its length.
//!
//! A matmul sums each [`PRODUCT_BLOCK`] of its inner axis in order, and then the block totals in
//! order in `f64`.

use crate::DType;
use crate::scalar::Binary;

/// The number of partial sums of a reduction: the lanes of the widest `f32` vector.
pub const LANES: i64 = 16;

/// The number of terms in a block of a reduction. Threads also split a long reduction at these
/// blocks.
pub const BLOCK: i64 = 256;

/// The number of terms in a block of a matmul's inner axis. It is a multiple of every usual cache
/// block, and long enough that adding the totals takes negligible time.
pub const PRODUCT_BLOCK: i64 = 1536;

/// Whether the result of such a reduction depends on its order.
pub fn is_ordered(op: Binary, dtype: DType) -> bool {
    dtype.is_float() && matches!(op, Binary::Add | Binary::Mul)
}
