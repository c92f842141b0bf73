//! Proves what a mask does, by interval arithmetic at a symbolic item and position.
//!
//! Nothing here knows how an exporter spells a mask. Each proof evaluates the model's own expression with
//! the mask assumed to be real at one position, or padding. All are about regular items, whose mask has
//! only 0 and 1, and at least one real token.

use std::cell::Cell;

use anyshape_core::dim::{Atom, Env};
use anyshape_core::{DType, Dim, Facts, Scalar, Tensor, TensorType};
use anyshape_graph::{Layout, NodeId, Op, Packing};

use super::Batch;
use crate::ranges::{Interval, Ranges};

/// A score this far below another has a softmax weight of exactly zero in `f32`.
const UNDERFLOW: f64 = 120.0;

/// The greatest magnitude in the float inputs of a regular item.
pub const INPUT_LIMIT: f64 = 4096.0;

/// How far below the bound of the queries a limit on them may lie. Real ones are 70 times shorter or so.
const PLAUSIBLE: f64 = 32.0;

/// The most nodes that one proof looks through.
const FUEL: u32 = 400;

pub struct Proofs<'b> {
    pub batch: &'b Batch<'b>,
    ranges: Ranges<'b>,
}

/// What a proof assumes of one item.
struct Premise<'a> {
    batch: &'a Batch<'a>,
    ranges: &'a Ranges<'a>,
    item: Dim,
    /// Positions, each with whether it is real.
    positions: Vec<(Dim, bool)>,
    fuel: Cell<u32>,
}

/// Which key a score is for.
#[derive(Clone, Copy, PartialEq)]
enum Key {
    Any,
    Padding,
    Real,
    /// That at the query's own position.
    Own,
}

/// When the keys at padded positions have no weight.
#[derive(Clone, Copy)]
pub enum Drops {
    Always,
    /// If no query is longer than this. The mask is a number that a large score could beat.
    UpTo(f64),
}

impl Batch<'_> {
    /// The float inputs that each call checks against [`INPUT_LIMIT`], item by item.
    pub fn is_checked(&self, id: NodeId) -> bool {
        let is_mask = self.masks.iter().any(|mask| mask.node == id);
        let is_floats =
            matches!(self.graph[id].op, Op::Input(_)) && self.graph.dtype(id).is_float();
        is_floats && !is_mask && self.graph.shape(id).first() == Some(&self.sizes[0])
    }

    fn ranges(&self, heavy: impl Fn(&Ranges<'_>, NodeId) -> Option<Interval>) -> Ranges<'_> {
        // With no items or no positions, nothing is dropped.
        let facts = self.graph.facts().assuming(&(self.sizes[0].ge(1) & self.sizes[1].ge(1)));
        Ranges::new(self.graph, facts, |ranges, id| {
            match self.masks.iter().any(|mask| mask.node == id) {
                true => Some(Interval::of_type(DType::Bool)),
                false if self.is_checked(id) => Some(Interval::within(INPUT_LIMIT)),
                false => heavy(ranges, id),
            }
        })
    }
}

impl<'b> Proofs<'b> {
    /// Proofs that suppose every layer and every large constant to be small. They only show what is worth
    /// proving.
    pub fn hopeful(batch: &'b Batch<'b>) -> Self {
        let is_large = |id| matches!(&batch.graph[id].op, Op::Constant(it) if it.len() > 256 && it.dtype().is_float());
        let small = |_: &Ranges<'_>, id: NodeId| {
            (batch.is_heavy[id.get()] || is_large(id)).then_some(Interval::within(1.0))
        };
        Self { batch, ranges: batch.ranges(small) }
    }

    pub fn new(batch: &'b Batch<'b>) -> Self {
        let attention = |ranges: &Ranges<'_>, id: NodeId| {
            let Op::Attention { nan_to_zero, .. } = batch.graph[id].op else { return None };
            let score = |key| score(batch, ranges, id, product_bound(ranges, id), (false, key));
            // A query at a padded position must not give NaN either, since it is a key of the next layer.
            let any = score(Key::Any);
            let has_weights = any.high < f64::INFINITY
                && (any.low.is_finite() || score(Key::Real).low.is_finite());
            let values = ranges[batch.graph[id].args[2]].peak();
            Some(if nan_to_zero || has_weights {
                Interval::within(1.01 * values)
            } else {
                Interval::ANY
            })
        };
        Self { batch, ranges: batch.ranges(attention) }
    }

    /// Whether `attention` gives the keys at padded positions no weight, and their values cannot spoil a
    /// sum. With `real_queries`, only the queries at real tokens count.
    pub fn drops_keys(&self, attention: NodeId, real_queries: bool) -> Option<Drops> {
        let (Self { batch, ranges }, graph) = (self, self.batch.graph);
        let [q, k, v] = [0, 1, 2].map(|position| ranges[graph[attention].args[position]].peak());
        let holds = |bound: f64| {
            let score = |key| score(batch, ranges, attention, bound, (real_queries, key));
            let dropped = score(Key::Padding).high;
            let outweighs = |key| {
                Some(score(key).low).is_some_and(|low| low.is_finite() && low - dropped > UNDERFLOW)
            };
            real_queries && outweighs(Key::Own) || outweighs(Key::Real)
        };
        let bound = product_bound(ranges, attention);
        if !(v.is_finite() && bound.is_finite()) {
            return None;
        } else if holds(bound) {
            return Some(Drops::Always);
        }
        let root = ranges.most(graph.shape(graph[attention].args[0]).last()?).sqrt();
        let shares = std::iter::successors(Some(0.7), |share| {
            Some(share * 0.7).filter(|it| it * PLAUSIBLE >= 1.0)
        });
        let share = shares.into_iter().find(|share| holds(bound * share))?;
        (k > 0.0).then_some(Drops::UpTo(q * root * share))
    }

    /// The value of `node` at every padded position, if it has just one.
    pub fn at_padding(&self, node: NodeId, layout: &Layout) -> Option<Scalar> {
        let (Self { batch, ranges }, shape) = (self, self.batch.graph.shape(node));
        let (split, mut facts) = (layout.split(&shape, &batch.sizes)?, ranges.facts.clone());
        let index = facts.indices(&split.shape);
        let item = split.layout.batch.map_or(Dim::ZERO, |place| index[place.axis].clone());
        let positions = vec![(index[split.layout.seq.axis].clone(), false)];
        let premise = Premise { batch, ranges, item, positions, fuel: FUEL.into() };
        let at = facts.simplify_all(&anyshape_graph::reindex(&index, &split.shape, &shape));
        let Interval { low, high } = premise.through(node, &at, &facts);
        (low == high).then(|| Scalar::float(batch.graph.dtype(node), low + 0.0))
    }
}

/// A bound on the magnitude of a query times a key.
fn product_bound(ranges: &Ranges<'_>, attention: NodeId) -> f64 {
    let [q, k] = [0, 1].map(|position| ranges.graph[attention].args[position]);
    let depth = ranges.graph.shape(q).last().map_or(1.0, |size| ranges.most(size));
    1.01 * depth * ranges[q].peak() * ranges[k].peak()
}

/// The scores of `attention` for some `key`, and for real queries or any, with products up to `bound`.
fn score(
    batch: &Batch<'_>,
    ranges: &Ranges<'_>,
    attention: NodeId,
    bound: f64,
    (is_real, key): (bool, Key),
) -> Interval {
    let (graph, scores) = (batch.graph, batch.graph.scores_shape(attention));
    let Op::Attention { score, .. } = &graph[attention].op else {
        unreachable!("only attention has scores")
    };
    let (rank, mut facts) = (scores.len(), ranges.facts.clone());
    let layout =
        Packing { scores: scores.clone(), has_queries: is_real }.layout(&batch.sizes[0], rank - 1);
    let fits =
        scores[rank - 1] == batch.sizes[1] && (!is_real || scores[rank - 2] == batch.sizes[1]);
    if key != Key::Any && !(fits && layout.is_some()) {
        return Interval::ANY;
    }
    let (mut index, item) = (facts.indices(&scores), facts.indices(&batch.sizes[..1]).remove(0));
    if let Some(place) = layout.and_then(|it| it.batch) {
        index[0] = &item * &place.step + facts.indices(std::slice::from_ref(&place.step)).remove(0);
    }
    if key == Key::Own {
        index[rank - 1] = index[rank - 2].clone();
    }
    let mut positions = Vec::from_iter(is_real.then(|| (index[rank - 2].clone(), true)));
    positions.extend((key != Key::Any).then(|| (index[rank - 1].clone(), key != Key::Padding)));
    let premise = Premise { batch, ranges, item, positions, fuel: FUEL.into() };
    let mut types: Vec<TensorType> =
        graph[attention].args.iter().map(|&arg| graph.ty(arg)).collect();
    types[0].dtype = DType::F32;
    ranges.eval(score, &types, (&index, &facts), &|position, at, facts| match position {
        0 => Interval::within(bound).rounded(DType::F32),
        _ => premise.element(graph[attention].args[position], at, facts),
    })
}

impl Premise<'_> {
    /// The values of `node` at `index`.
    fn element(&self, node: NodeId, index: &[Dim], facts: &Facts) -> Interval {
        let (graph, shape) = (self.batch.graph, self.batch.graph.shape(node));
        if let Some(mask) = self.batch.masks.iter().find(|mask| mask.node == node) {
            let at = anyshape_graph::reindex(index, &shape, &self.batch.sizes);
            let known = self.positions.iter().find(|(position, _)| facts.same(position, &at[1]));
            return match known.filter(|_| facts.same(&self.item, &at[0])) {
                Some(&(_, is_real)) => Interval::point((is_real == mask.marks_real).into()),
                None => self.ranges[node],
            };
        }
        match &graph[node].op {
            Op::Constant(tensor) => along_a_line(tensor, index).unwrap_or(self.ranges[node]),
            _ if self.batch.is_heavy[node.get()] && !matches!(graph[node].op, Op::Map(_)) => {
                self.ranges[node]
            }
            _ if self.batch.is_heavy[node.get()] && self.fuel.get() + 4 < FUEL => self.ranges[node],
            _ => self.through(node, index, facts),
        }
    }

    /// The values of `node` at `index`, from its formula.
    fn through(&self, node: NodeId, index: &[Dim], facts: &Facts) -> Interval {
        let graph = self.batch.graph;
        let Some(fuel) = self.fuel.get().checked_sub(1) else { return self.ranges[node] };
        self.fuel.set(fuel);
        if let Some((source, at)) = graph.view_source(node, index) {
            return self.element(source, &facts.simplify_all(&at), facts);
        }
        let types: Vec<TensorType> = graph[node].args.iter().map(|&arg| graph.ty(arg)).collect();
        let Some(formula) = graph[node].op.formula(&types, &graph.ty(node)) else {
            return self.ranges[node];
        };
        let load = |position: usize, at: &[Dim], facts: &Facts| {
            self.element(graph[node].args[position], at, facts)
        };
        self.ranges.eval(&formula, &types, (index, facts), &load)
    }
}

/// The elements of `tensor` at an `index` that follows one loop index, as the diagonal of a causal mask does.
fn along_a_line(tensor: &Tensor, index: &[Dim]) -> Option<Interval> {
    let moving = index.iter().find_map(Dim::as_index)?;
    let is_other = |atom: &Atom| *atom != Atom::Index(moving);
    if tensor.shape().len() < 2 || index.iter().any(|at| at.mentions(is_other)) {
        return None;
    }
    let shape = Vec::from_iter(tensor.shape().iter().map(|&size| Dim::from(size)));
    let (offset, length) =
        (anyshape_core::dim::flatten(index, &shape), *tensor.shape().iter().max()?);
    let element = |step: usize| {
        let at = offset.with(moving, &step.into()).eval(Env::new(&[]))?;
        (0..tensor.len() as i64).contains(&at).then(|| tensor.get(at as usize).to_f64())
    };
    (length <= 1 << 14).then(|| Interval::around((0..length).filter_map(element)))
}
