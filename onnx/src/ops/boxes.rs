//! Non-maximum suppression, which runs on the host.

use anyshape_program::Attributes;

use super::prelude::*;

pub const OPERATORS: &[Operator] =
    &[one("NonMaxSuppression", 10, suppress).note("It runs on the host.")];

fn suppress(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let [boxes, scores] = n.inputs()?;
    let [batch, _, count] = g.sizes(scores)?;
    g.need_shape(boxes, &[batch, count, 4.into()], "its boxes and scores do not agree")?;
    let (mut boxes, scores) = (g.cast(boxes, DType::F32)?, g.cast(scores, DType::F32)?);
    if n.flag("center_point_box") {
        let [centre, size] = [0, 2].map(|start| g.part(boxes, 2, &start.into(), &2.into()));
        let (centre, half) = (t(centre?), t(size?) * 0.5);
        let corners = [g.eval(&centre - &half)?, g.eval(centre + half)?];
        boxes = g.concat(&corners, 2)?;
    }
    let mut args = vec![boxes, scores];
    for (position, default) in [(2, Scalar::from(0i64)), (3, 0f32.into()), (4, f32::NAN.into())] {
        let given = n.optional(position)?.filter(|&x| g.ty(x).count() != 0);
        let value = given.map(|x| g.only(x)).transpose()?.unwrap_or_else(|| g.scalar(default));
        args.push(g.cast(value, default.dtype())?);
    }
    Ok(g.call_built_in("suppress", Attributes::new(), &args)?[0])
}
