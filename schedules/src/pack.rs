//! Packing: copies a matrix into the panels that register tiles read, computing its elements on the
//! way.

use anyshape_core::{DType, Dim};
use anyshape_graph::NodeId;
use anyshape_loops::{Buf, Val};
use anyshape_program::PANEL;
use anyshape_targets::Word;

use crate::scope::{Scope, quotient};

/// Transposes a block of lanes by lanes elements in registers. `value` is computed with the lanes
/// along the rows, and `put` gets each row's number and a vector along its columns. Each axis is an
/// extent and the number of a vector within it. Columns beyond the extent are zero.
pub fn transposed<'k>(
    scope: &Scope<'k>,
    dtype: DType,
    [(rows, row_block), (cols, col_block)]: [(&Dim, Val<'k>); 2],
    value: impl Fn(&Scope<'k>, Dim, Dim) -> Val<'k>,
    put: impl FnOnce(Val<'k>, Val<'k>),
) {
    let (b, lanes, width) = (scope.builder(), scope.kernel.lanes(), scope.kernel.target.lanes);
    // Staging the block in scratch keeps one copy of the code for `value` and for `put`.
    let staging = scope.kernel.scratch(dtype, lanes * lanes);
    let left = |extent: &Dim, block: Val<'k>| {
        let all = b.index(lanes);
        if scope.fills_vectors(extent) { all } else { (scope.int(extent) - block * lanes).min(all) }
    };
    let (row_count, col_count) = (left(rows, row_block), left(cols, col_block));
    b.range(0, col_count, |offset| {
        let (scope, col) = scope.at(cols, col_block * lanes + offset);
        let count = (!scope.fills_vectors(rows)).then_some(row_count);
        let (scope, row) = scope.vector(rows, row_block, count);
        b.store(staging, offset * lanes, value(&scope, row, col).splat(width), None);
    });
    b.range(col_count, lanes, |offset| {
        b.store(staging, offset * lanes, b.zero(dtype).splat(width), None)
    });

    let mut vectors: Vec<_> =
        (0..lanes).map(|n| b.load(staging, b.index(n * lanes), width, None)).collect();
    // Each round swaps the off-diagonal blocks of every pair of vectors `distance` apart.
    for distance in (0..width.ilog2()).map(|level| 1 << level) {
        let upper = (b.iota(DType::I32, width) & i64::from(distance)).ne(0);
        for low in (0..usize::from(width)).filter(|n| n & usize::from(distance) == 0) {
            let high = low + usize::from(distance);
            let (x, y) = (vectors[low], vectors[high]);
            vectors[low] = upper.select(y.butterfly(distance), x);
            vectors[high] = upper.select(y, x.butterfly(distance));
        }
    }
    (0..lanes)
        .zip(vectors)
        .for_each(|(n, vector)| b.store(staging, b.index(n * lanes), vector, None));
    b.range(0, row_count, |row| {
        put(row_block * lanes + row, b.load(staging, row * lanes, width, None))
    });
}

/// Part of one matrix, and where it goes.
pub struct Packing<'a, 'k> {
    pub node: NodeId,
    /// The index of the matrix.
    pub leading: &'a [Dim],
    /// Where the part that counts as the matrix starts, and its sizes. `None` is the whole.
    pub window: Option<[[Dim; 2]; 2]>,
    /// The range of rows. Its start is a multiple of the lanes, and so is its end unless that is
    /// the extent.
    pub rows: [Val<'k>; 2],
    /// The range of columns. Its start is a multiple of a panel, and so is its end unless that is
    /// the extent.
    pub cols: [Val<'k>; 2],
    pub into: Buf,
    /// The format of `into`, in which several rows may share a word.
    pub word: Word,
    /// The distance between panels.
    pub panel_stride: Val<'k>,
    /// Maps each vector before it is packed.
    pub map: &'a dyn Fn(Val<'k>) -> Val<'k>,
}

/// Fills whole panels, with zeros beyond the last column: leftover bits could be subnormal and slow.
pub fn pack<'k>(scope: &Scope<'k>, packing: &Packing<'_, 'k>) {
    let &Packing { node, leading, rows: [top, bottom], cols: [left, right], .. } = packing;
    let (b, lanes, width) = (scope.builder(), scope.kernel.lanes(), scope.kernel.target.lanes);
    let shape = scope.kernel.graph.shape(node);
    let whole = [[Dim::ZERO, Dim::ZERO], [2, 1].map(|back| shape[shape.len() - back].clone())];
    let [origin, [height, length]] = packing.window.as_ref().unwrap_or(&whole);
    let (dtype, parts) = (packing.word.sum(), packing.word.parts());
    let value = |scope: &Scope<'k>, row: Dim, col: Dim| {
        scope.value(node, &[leading, &[row + &origin[0], col + &origin[1]]].concat()).cast(dtype)
    };
    let blocks = |end: Val<'k>| quotient(end + (lanes - 1), b.index(lanes));
    let put = |row: Val<'k>, block: Val<'k>, vector: Val<'k>| {
        let col = block * lanes - left;
        let start = quotient(col, b.index(PANEL)) * packing.panel_stride + (col & (PANEL - 1));
        let (into, vector) = (packing.into, (packing.map)(vector.splat(width)));
        if parts == 1 {
            return b.store(into, start - top * PANEL + row * PANEL, vector, None);
        }
        // Rows arrive in order, and the last word may not be filled.
        let (at, part) = (start + quotient(row - top, b.index(parts)) * PANEL, row & (parts - 1));
        let bits = if dtype.is_float() { vector.bitcast(DType::I32) >> 16 } else { vector };
        let field = bits & ((1 << (32 / parts)) - 1);
        let shifted = || field << (part * (32 / parts)).cast(DType::I32);
        b.branch(
            part.eq(0),
            || b.store(into, at, field, None),
            || b.store(into, at, b.load(into, at, width, None) | shifted(), None),
        );
    };
    let zero = b.zero(dtype);

    let by_columns = !is_transposed(scope, node);
    b.range(blocks(left), blocks(right), |block| {
        if by_columns {
            let count = (!scope.fills_vectors(length)).then(|| right - block * lanes);
            let (scope, col) = scope.vector(length, block, count);
            b.range(top, bottom, |row| {
                let (scope, at) = scope.at(height, row);
                put(row, block, scope.or_else(value(&scope, at, col), zero));
            });
        } else {
            b.range(blocks(top), blocks(bottom), |row_block| {
                let axes = [(height, row_block), (length, block)];
                transposed(scope, dtype, axes, value, |row, vector| put(row, block, vector));
            });
        }
    });
    if !scope.facts.proves(&length.modulo(PANEL).equals(0)) {
        let padded = blocks((right + (PANEL - 1)) & -PANEL);
        b.range(blocks(right), padded, |block| b.range(top, bottom, |row| put(row, block, zero)));
    }
}

/// Whether the matrices of `node` load contiguously down their columns but not along their rows.
pub fn is_transposed(scope: &Scope<'_>, node: NodeId) -> bool {
    let (job, last) = (scope.kernel.job(), scope.kernel.graph.rank(node) - 1);
    job.irregularity_along(node, last..last + 1) > 0
        && job.irregularity_along(node, last - 1..last) == 0
}
