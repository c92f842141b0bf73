//! Small helpers on types and sizes that several operator families share.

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
