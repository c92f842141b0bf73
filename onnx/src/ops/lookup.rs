//! Finds numbers in a constant list, in a table if they lie close together, and else by binary search.

use anyshape_graph::Scope;

use super::common::vector;
use super::prelude::*;

/// Which entry counts where a key is listed twice.
#[derive(Clone, Copy, PartialEq)]
pub enum Repeated {
    First,
    Last,
}

/// Numbers as `i64` keys. Both zeros have one key, and so do all NaNs.
pub fn as_keys(g: &mut Graph, x: NodeId) -> Result<NodeId> {
    if !g.dtype(x).is_float() {
        return Ok(g.cast(x, DType::I64)?);
    }
    let bits = t(x).cast(DType::F64).map(Elementwise::Bitcast(DType::I64));
    Ok(g.eval(t(x).differs(x).select(-1.0, t(x).equals(0.0).select(0.0, bits)))?)
}

/// The position in `keys` of each element of `x`, or -1. Both are `i64`, and `keys` is a vector.
pub fn positions(g: &mut Graph, keys: NodeId, x: NodeId, repeated: Repeated) -> Result<NodeId> {
    let [count] = g.sizes(keys)?;
    let Some(length @ 1..) = count.as_const() else {
        return Ok(g.fill((-1i64).into(), &g.shape(x))?);
    };
    if let Some(found) = from_table(g, keys, x, repeated)? {
        return Ok(found);
    }
    // The search ends on the last of equal keys. The sort is stable, so reversing a descending order
    // puts the first entry there.
    let mut order = g.add(Op::Sort { descending: repeated == Repeated::First }, &[keys])?;
    if repeated == Repeated::First {
        order = g.reverse(order, 0)?;
    }
    let sorted = g.gather(keys, 0, order)?;
    Ok(g.compute(&g.shape(x), |s, i| {
        let search = Search { s, sorted, order, length, wanted: s.load(x, i) };
        search.within(Dim::ZERO, length)
    })?)
}

/// [`positions`] from a table with an entry for each number in the range of the keys, if that is small.
fn from_table(
    g: &mut Graph,
    keys: NodeId,
    x: NodeId,
    repeated: Repeated,
) -> Result<Option<NodeId>> {
    let Some(keys) = g.as_tensor(keys) else { return Ok(None) };
    let mut entries = Vec::from_iter(keys.scalars().map(Scalar::to_int).zip(0..));
    let (least, most) = entries
        .iter()
        .fold((i128::MAX, i128::MIN), |(least, most), &(key, _)| (least.min(key), most.max(key)));
    if most - least > 16 * entries.len() as i128 + 1024 || entries.len() > i32::MAX as usize {
        return Ok(None);
    }
    if repeated == Repeated::First {
        entries.reverse();
    }
    // The last entry is for every number outside the range.
    let mut table = vec![-1i32; (most - least + 2) as usize];
    entries.into_iter().for_each(|(key, position)| table[(key - least) as usize] = position);
    let [least, most] = [least, most].map(|end| Scalar::int(DType::I64, end));
    let at = (t(x).lt(least) | t(x).gt(most)).select(-1.0, t(x) - least);
    let (table, at) = (vector(g, &table)?, g.eval(at)?);
    let found = g.gather(table, 0, at)?;
    Ok(Some(g.cast(found, DType::I64)?))
}

/// Writes a binary search as one expression.
struct Search<'a> {
    s: &'a Scope,
    sorted: NodeId,
    /// The position in the node's list of each sorted key.
    order: NodeId,
    length: i64,
    wanted: Expr,
}

impl Search<'_> {
    /// Searches the `size` sorted keys from `low` on.
    fn within(&self, low: Dim, size: i64) -> Expr {
        let Self { s, sorted, order, length, wanted } = self;
        let key = |at: &Dim| s.load(*sorted, [at.min(length - 1)]);
        if size == 1 {
            let is_found = Expr::map(Compare::Eq, [key(&low), wanted.clone()]);
            return Expr::map(
                Elementwise::Select,
                [is_found, s.load(*order, [low]), Expr::Dim((-1).into())],
            );
        }
        let middle = &low + size / 2;
        let is_above = Expr::map(Compare::Le, [key(&middle), wanted.clone()]);
        let next = Expr::map(Elementwise::Select, [is_above, Expr::Dim(middle), Expr::Dim(low)]);
        s.lookup(next, &(*length).into(), false, |low| self.within(low, size - size / 2))
    }
}
