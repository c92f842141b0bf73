//! Non-maximum suppression. Each round picks the best remaining box of every image and class.

use anyshape_core::dim::unflatten;

use super::prelude::*;
use super::sample::component;
use crate::body::{self, Step};

pub const OPERATORS: &[Operator] = &[one("NonMaxSuppression", 10, suppress)];

/// The low and high sides of each box on one axis and then on the other, as `[batch, 1, boxes]`.
fn sides(g: &mut Graph, n: &Node, boxes: NodeId) -> Result<[NodeId; 4]> {
    let boxes = g.unsqueeze(boxes, &[1])?;
    let mut sides = [boxes; 4];
    for axis in 0..2 {
        let (a, b) = (t(component(g, boxes, axis)?), t(component(g, boxes, axis + 2)?));
        let (low, high) = match n.flag("center_point_box") {
            true => (&a - &b * 0.5, a + b * 0.5),
            false => (a.min(&b), a.max(b)),
        };
        (sides[2 * axis], sides[2 * axis + 1]) = (g.eval(low)?, g.eval(high)?);
    }
    Ok(sides)
}

/// The intersection over union of two boxes.
fn overlap(a: &[Term], b: &[Term]) -> Term {
    let area = |sides: &[Term]| (&sides[1] - &sides[0]) * (&sides[3] - &sides[2]);
    let common = |low: usize| (a[low + 1].min(&b[low + 1]) - a[low].max(&b[low])).max(0.0);
    let shared = common(0) * common(2);
    &shared / (area(a) + area(b) - &shared)
}

fn suppress(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let [boxes, scores] = n.inputs()?;
    let [batch, classes, count] = g.sizes(scores)?;
    g.need_shape(
        boxes,
        &[batch.clone(), count.clone(), 4.into()],
        "its boxes and scores do not agree",
    )?;
    let sides = sides(g, n, boxes)?;
    let [limit, tolerance, least] = [2, 3, 4].map(|position| {
        let given = n.optional(position)?.filter(|&x| g.ty(x).count() != 0);
        Result::<_>::Ok(given.map(|x| g.only(x)).transpose()?)
    });
    let limit =
        limit?.map_or(Ok(Dim::ZERO), |limit| g.size_from(limit, "limit"))?.min(&count).max(0);
    let tolerance = tolerance?.unwrap_or_else(|| g.scalar(0f32.into()));
    let candidates =
        g.eval(least?.map_or(t(scores).equals(scores), |least| t(scores).gt(least)))?;

    let rounds = body::counted(g, &limit, &[candidates], &|step, _, state| {
        let (scores, tolerance) = (step.capture(scores)?, step.capture(tolerance)?);
        let sides = step.capture_all(&sides)?;
        let (g, alive) = (step.graph(), t(state[0]));
        let live_scores = g.eval(alive.select(scores, f64::NEG_INFINITY))?;
        let (best, numbers) = (g.reduce(Binary::Max, live_scores, &[2])?, t(g.iota(&count)?));
        // Where no box is left, the pick is `count`.
        let tied = g.eval((&alive & t(scores).equals(best)).select(&numbers, &count))?;
        let pick = g.reduce(Binary::Min, tied, &[2])?;
        let valid = g.eval(t(pick).min(&count - 1))?;
        let picked = sides.iter().map(|&side| {
            let of_pick = g.compute(&[batch.clone(), classes.clone(), Dim::ONE], |s, i| {
                s.lookup(s.load(valid, i), &count, false, |k| {
                    s.load(side, [i[0].clone(), Dim::ZERO, k])
                })
            });
            Ok(t(of_pick?))
        });
        let picked: Vec<Term> = picked.collect::<Result<_>>()?;
        let covered = overlap(&picked, &sides.into_iter().map(t).collect::<Vec<_>>()).gt(tolerance);
        let alive = g.eval(alive & !covered & numbers.differs(pick))?;
        let again = Some(g.reduce(Binary::Or, alive, &[0, 1, 2])?);
        Ok(Step { again, carried: vec![alive], stacked: vec![g.squeeze(pick, &[2])?] })
    })?;

    let picks = g.move_axis(rounds[1], 0, 2)?;
    let (shape, picks) = (g.shape(picks), g.reshape(picks, &[g.ty(picks).count()])?);
    let made = g.eval(t(picks).lt(&count))?;
    let order = g.true_positions(made)?;
    let [total] = g.sizes(order)?;
    Ok(g.compute(&[total, 3.into()], |s, i| {
        s.lookup(s.load(order, &i[..1]), &shape.iter().product(), false, |position| {
            let at = unflatten(&position, &shape);
            let owner = Expr::Dim(Dim::select(i[1].equals(0), &at[0], &at[1]));
            Expr::choose(i[1].lt(2), owner, s.load(picks, [position]))
        })
    })?)
}
