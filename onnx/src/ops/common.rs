//! Small helpers on types and sizes that several operator families share.

use anyshape_core::Element;

use super::prelude::*;

/// The type in which a function of real numbers is applied to `dtype`.
pub fn float_type(dtype: DType) -> DType {
    if dtype.is_float() { dtype } else { DType::F64 }
}

/// The size of each of `groups` equal parts of `total`.
pub fn divide_evenly(g: &mut Graph, total: &Dim, groups: &Dim) -> Result<Dim> {
    let problem = {
        let (total, groups) = (g.names().show(total), g.names().show(groups));
        format!("{total} does not divide into {groups} equal parts")
    };
    g.need(groups.ge(1), &problem)?;
    g.need(total.modulo(groups).equals(0), &problem)?;
    Ok(g.facts().simplify(&total.floor_div(groups)))
}

/// A constant vector of `values`.
pub fn vector<T: Element>(g: &mut Graph, values: &[T]) -> Result<NodeId> {
    Ok(g.constant(Tensor::new(&[values.len()], values)?))
}

/// The squared Euclidean distance of each row of `a` from each row of `b`. It sums the squares of
/// the differences, since expanding them into a matmul would cancel for points that are close.
pub fn squared_distances(g: &mut Graph, a: NodeId, b: NodeId) -> Result<NodeId> {
    let ([rows, length], [cols, other]) = (g.sizes(a)?, g.sizes(b)?);
    g.need(length.equals(other), "its points differ in their number of features")?;
    Ok(g.compute(&[rows, cols], |s, i| {
        s.reduce(Binary::Add, &length, |k| {
            let difference = s.load(a, [i[0].clone(), k.clone()]) - s.load(b, [i[1].clone(), k]);
            difference.clone() * difference
        })
    })?)
}
