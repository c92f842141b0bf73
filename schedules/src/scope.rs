//! A position within a kernel's loops: the loop indices in scope, the facts known about them, and
//! the active lanes.
//!
//! Indices stay symbolic [`Dim`]s until an offset is needed, so views compose and cancel as algebra.

use std::cell::RefCell;

use anyshape_core::{Cond, DType, Dim, Facts, Index};
use anyshape_graph::NodeId;
use anyshape_loops::{Builder, Val};
use rustc_hash::FxHashMap;

use crate::gpu::Team;
use crate::kernel::Kernel;

/// The index that a scope's lanes run along: `whole = lanes * block + lane`.
#[derive(Clone, Copy)]
pub struct VectorAxis<'k> {
    pub whole: Index,
    pub block: Index,
    pub lane: Index,
    /// The value of `whole` in the first lane.
    pub first: Val<'k>,
}

#[derive(Clone)]
pub struct Scope<'k> {
    pub kernel: &'k Kernel<'k>,
    /// What is known to hold in the active lanes.
    pub facts: Facts,
    /// The value of each index.
    pub values: Vec<Val<'k>>,
    pub axis: Option<VectorAxis<'k>>,
    /// The active lanes, or `None` if all are. At least one always is, so a value that is the same
    /// in every lane may be loaded without the mask.
    pub mask: Option<Val<'k>>,
    /// A scalar predicate. While it is false, loads give zero, and nothing is stored or fails. A
    /// GPU overlaps predicated loads, but not loads in a branch that also uses them.
    pub guard: Option<Val<'k>>,
    /// On a GPU, threads that have the same indices, and so can share a loop over vectors.
    pub team: Option<Team<'k>>,
    /// The index of a reduction whose terms may be too many streams for the hardware's prefetcher.
    pub streams: Option<Index>,
    /// The elements that have already been emitted, for common-subexpression elimination.
    pub known: RefCell<FxHashMap<(NodeId, Vec<Dim>), Val<'k>>>,
}

impl<'k> Scope<'k> {
    pub fn outermost(kernel: &'k Kernel<'k>) -> Self {
        let facts = kernel.graph.facts().clone();
        Self {
            kernel,
            facts,
            values: Vec::new(),
            axis: None,
            mask: None,
            guard: None,
            team: None,
            streams: None,
            known: RefCell::default(),
        }
    }

    pub fn builder(&self) -> &'k Builder {
        &self.kernel.builder
    }

    /// 1, unless there is a vector axis.
    pub fn lanes(&self) -> u16 {
        if self.axis.is_some() { self.kernel.target.lanes } else { 1 }
    }

    fn bind(&mut self, extent: &Dim, value: Val<'k>) -> Index {
        self.values.push(value);
        self.facts.index(extent)
    }

    /// A scope with one more index, whose `value` lies within `extent`.
    pub fn at(&self, extent: &Dim, value: Val<'k>) -> (Self, Dim) {
        let mut inner = self.clone();
        let index = inner.bind(extent, value);
        (inner, index.into())
    }

    /// A scope with an index for each axis of `shape`, at a row-major `position` within it.
    pub fn unravel(&self, shape: &[Dim], position: Val<'k>) -> (Self, Vec<Dim>) {
        let sizes: Vec<Val<'k>> = shape
            .iter()
            .map(|size| if size.has_indices() { self.int(size) } else { self.kernel.size(size) })
            .collect();
        let mut inner = self.clone();
        let axes = shape.iter().zip(split(position, &sizes));
        let index = axes.map(|(size, value)| inner.bind(size, value).into()).collect();
        (inner, index)
    }

    /// A scope whose lanes are the elements of vector number `block` along `extent`.
    /// Unless all of them lie within it, `count` says how many do: at least one.
    pub fn vector(&self, extent: &Dim, block: Val<'k>, count: Option<Val<'k>>) -> (Self, Dim) {
        let (b, lanes) = (self.builder(), self.kernel.target.lanes);
        let (first, iota) = (block * i64::from(lanes), b.iota(DType::I64, lanes));
        let mut inner = self.clone();
        let whole = inner.bind(extent, first + iota);
        let block = inner.bind(&extent.ceil_div(i64::from(lanes)), block);
        let lane = inner.bind(&i64::from(lanes).into(), iota);
        inner.axis = Some(VectorAxis { whole, block, lane, first });
        inner.team = None;
        inner.mask = count.map(|count| b.first_lanes(count, lanes));
        (inner, whole.into())
    }

    /// Whether `extent` is a whole number of vectors.
    pub fn fills_vectors(&self, extent: &Dim) -> bool {
        self.facts.proves(&extent.modulo(self.kernel.lanes()).equals(0))
    }

    /// Loops over `start..end` of `extent` in vectors. `start` is a multiple of the lanes, and so
    /// is `end` unless it is the extent and there is no team.
    pub fn vectors(
        &self,
        extent: &Dim,
        [start, end]: [Val<'k>; 2],
        mut body: impl FnMut(&Scope<'k>, Dim),
    ) {
        let (b, lanes) = (self.builder(), self.kernel.lanes());
        let whole = quotient(end, b.index(lanes));
        let mut run = |block, count| {
            let (inner, index) = self.vector(extent, block, count);
            body(&inner, index);
        };
        if let Some(team) = self.team {
            let first = quotient(start, b.index(lanes));
            return team.each(whole - first, |number| run(first + number, None));
        }
        if self.facts.range(extent).1 >= lanes.into() {
            b.range(quotient(start, b.index(lanes)), whole, |block| run(block, None));
        }
        if !self.fills_vectors(extent) {
            let left = end - whole * lanes;
            b.when(left.gt(0), || run(whole, Some(left)));
        }
    }

    /// Loops over all of `extent` in vectors.
    pub fn each_vector(&self, extent: &Dim, body: impl FnMut(&Scope<'k>, Dim)) {
        self.vectors(extent, [self.builder().index(0), self.int(extent)], body);
    }

    /// Combines the partial results that [`Scope::each_vector`] left in the lanes and in the team's
    /// threads. Each of them gets the result.
    pub fn across(
        &self,
        partial: Val<'k>,
        combine: impl Fn(Val<'k>, Val<'k>) -> Val<'k>,
    ) -> Val<'k> {
        let total = partial.across_lanes(&combine);
        self.team.map_or(total, |team| team.combine(self, total.lane(0), combine))
    }

    /// The vector axis's index in the first lane.
    pub fn first(&self) -> Val<'k> {
        self.axis.expect("the scope has a vector axis").first
    }

    /// `value` in the active lanes, and `otherwise` in the rest.
    pub fn or_else(&self, value: Val<'k>, otherwise: Val<'k>) -> Val<'k> {
        self.mask.map_or(value.splat(self.lanes()), |mask| mask.select(value, otherwise))
    }

    /// Whether `flag` is set in an active lane.
    pub fn any(&self, flag: Val<'k>) -> Val<'k> {
        let found = self.mask.filter(|_| flag.ty.lanes > 1).map_or(flag, |mask| flag & mask).any();
        self.guard.map_or(found, |guard| found & guard)
    }

    /// A scope whose [guard](Self::guard) also needs `flag`.
    pub fn guarded(&self, flag: Val<'k>) -> Self {
        let guard = self.guard.map_or(flag, |guard| guard & flag);
        Self { guard: Some(guard).filter(|it| it.as_const() != Some(true.into())), ..self.clone() }
    }

    /// Runs `body` if the guard is set.
    pub fn under_guard(&self, body: impl FnOnce()) {
        self.builder().when(self.guard.unwrap_or(self.builder().constant(true)), body);
    }

    /// A scope for the lanes in which `cond`, whose value is `flag`, holds.
    /// Enter it only where [`Scope::any`] says that there is one.
    pub fn given(&self, cond: &Cond, flag: Val<'k>) -> Self {
        let mut inner = self.clone();
        inner.facts.assume(cond);
        if flag.ty.lanes > 1 {
            inner.mask = Some(self.mask.map_or(flag, |mask| mask & flag));
        }
        inner
    }
}

/// `a / b` where neither is negative, which makes a division by a power of two a shift.
pub fn quotient<'k>(a: Val<'k>, b: Val<'k>) -> Val<'k> {
    match b.as_const().map(|b| b.bits()).filter(|b| b.is_power_of_two()) {
        Some(power) => a >> i64::from(power.ilog2()),
        None => (a.bitcast(DType::U64) / b.bitcast(DType::U64)).bitcast(DType::I64),
    }
}

/// The index at a row-major `position` within `sizes`.
pub fn split<'k>(mut position: Val<'k>, sizes: &[Val<'k>]) -> Vec<Val<'k>> {
    let zero = position.builder.index(0);
    let is_one = |size: &Val<'k>| size.as_const() == Some(1i64.into());
    let outermost = sizes.iter().position(|size| !is_one(size));
    let mut index = vec![zero; sizes.len()];
    for (axis, &size) in sizes.iter().enumerate().rev().filter(|(_, size)| !is_one(size)) {
        let rest = if Some(axis) == outermost { zero } else { quotient(position, size) };
        (index[axis], position) = (position - rest * size, rest);
    }
    index
}

/// Where part number `part` starts when `total` is cut into `parts` that differ by at most one.
pub fn share<'k>(part: Val<'k>, parts: Val<'k>, total: Val<'k>) -> Val<'k> {
    if let Some(1) = parts.as_const().map(|parts| parts.to_int()) {
        return part * total;
    }
    let each = quotient(total, parts);
    part * each + part.min(total - each * parts)
}
