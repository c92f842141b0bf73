//! Evaluates decision trees. Each sample walks each tree from its root, so a tree costs its depth.
//!
//! Every test becomes `x <= threshold` with a third child for NaN, so that one expression takes a
//! step in any tree. A leaf is its own child, which lets all trees take the same number of steps.

use anyshape_core::{AlignedBytes, limits};
use anyshape_graph::Scope;
use petgraph::algo::toposort;
use petgraph::graph::DiGraph;

use crate::body::{self, Step};
use crate::ops::common::vector;
use crate::ops::prelude::*;

/// The steps in one kernel. Deeper trees repeat the kernel until every walk has reached a leaf.
const STEPS_AT_ONCE: usize = 8;

/// The test of an interior node, which sends a sample to its true or its false child.
#[derive(Clone)]
pub enum Test {
    AtMost(f64),
    Below(f64),
    AtLeast(f64),
    Above(f64),
    OneOf(Vec<f64>),
    Differs(f64),
}

/// An interior node as the file states it.
pub struct Branch {
    pub feature: i64,
    pub test: Test,
    /// The true child and the false child.
    pub children: [usize; 2],
    pub nan_is_true: bool,
}

/// Trees whose nodes are numbered together: first the leaves, and then the branches.
pub struct Forest {
    /// For each leaf, the targets that it adds to and its weights for those.
    pub leaves: Vec<Vec<(usize, f64)>>,
    pub branches: Vec<Branch>,
    pub roots: Vec<usize>,
    pub targets: usize,
}

/// One step of a walk.
#[derive(Clone, Copy)]
struct Split {
    feature: i64,
    threshold: f64,
    /// The next node if the feature is at most the threshold, if it is above it, and if it is NaN.
    next: [usize; 3],
}

/// The greatest threshold that only numbers below `x` are at most.
fn below(x: f64) -> f64 {
    if x == f64::NEG_INFINITY { f64::NAN } else { x.next_down() }
}

/// Adds a balanced search of the sorted `members` to `splits`, and returns its root.
fn search(
    splits: &mut Vec<Split>,
    branch: &Branch,
    members: &[f64],
    [yes, no]: [usize; 2],
) -> usize {
    let (left, right) = members.split_at(members.len() / 2);
    let Some((&middle, right)) = right.split_first() else { return no };
    let [left, right] = [left, right].map(|part| search(splits, branch, part, [yes, no]));
    let mut add = |threshold, low, high| {
        splits.push(Split { feature: branch.feature, threshold, next: [low, high, no] });
        splits.len() - 1
    };
    let at_most = add(below(middle), left, yes);
    add(middle, at_most, right)
}

/// The splits as constant tables.
#[derive(Clone, Copy)]
struct Tables {
    features: NodeId,
    thresholds: NodeId,
    next: NodeId,
}

impl Tables {
    fn new(g: &mut Graph, splits: &[Split], dtype: DType) -> Result<Self> {
        // A threshold is rounded down, which keeps each comparison with an `f32` exact.
        let threshold = |split: &Split| match split.threshold as f32 {
            _ if dtype == DType::F64 => split.threshold.into(),
            near if f64::from(near) > split.threshold => near.next_down().into(),
            near => Scalar::from(near),
        };
        let features: Vec<i32> = splits.iter().map(|split| split.feature as i32).collect();
        let next: Vec<i32> =
            splits.iter().flat_map(|split| split.next).map(|id| id as i32).collect();
        Ok(Self {
            features: vector(g, &features)?,
            thresholds: g
                .constant(Tensor::from_fn(dtype, &[splits.len()], |id| threshold(&splits[id]))?),
            next: g.constant(Tensor::new(&[splits.len(), 3], &next)?),
        })
    }

    /// The nodes that are `steps` further than `nodes`, whose first axis is that of the samples `x`.
    fn walk(self, g: &mut Graph, x: NodeId, nodes: NodeId, steps: usize) -> Result<NodeId> {
        let ([count], [_, features]) = (g.sizes(self.features)?, g.sizes(x)?);
        let step = |s: &Scope, sample: &Dim, node: Expr| {
            s.lookup(node.cast(DType::I64), &count, false, |node| {
                let feature = s.load(self.features, [node.clone()]).cast(DType::I64);
                let way = s.lookup(feature, &features, false, |feature| {
                    let value = s.load(x, [sample.clone(), feature]);
                    let is_low = Expr::map(
                        Compare::Le,
                        [value.clone(), s.load(self.thresholds, [node.clone()])],
                    );
                    let is_nan = Expr::map(Compare::Ne, [value.clone(), value]);
                    Expr::Dim(Dim::ONE) - is_low.cast(DType::I64) + is_nan.cast(DType::I64)
                });
                s.lookup(way, &3.into(), false, |way| s.load(self.next, [node, way]))
            })
        };
        Ok(g.compute(&g.shape(nodes), |s, i| {
            (0..steps).fold(s.load(nodes, i), |node, _| step(s, &i[0], node))
        })?)
    }
}

/// What the walks need to know of each tree.
#[derive(Clone, Copy)]
struct Subtree {
    depth: usize,
    /// The least and the greatest target of its leaves, if they have any.
    targets: Option<[usize; 2]>,
}

/// The leaves that the samples reach.
pub struct Reached<'f> {
    forest: &'f Forest,
    /// `i32[samples, groups, trees]`. Either each target has a group of trees, or there is one group.
    leaves: NodeId,
}

impl Forest {
    /// A split for each leaf and each branch, and then those that tests of equality need.
    fn splits(&self) -> Vec<Split> {
        let count = self.leaves.len() + self.branches.len();
        let mut splits: Vec<_> =
            (0..count).map(|id| Split { feature: 0, threshold: 0.0, next: [id; 3] }).collect();
        for (id, branch) in (self.leaves.len()..).zip(&self.branches) {
            let [yes, no] = branch.children;
            let mut search = |members: &[f64], children: [usize; 2]| {
                let mut members: Vec<f64> =
                    members.iter().copied().filter(|x| !x.is_nan()).collect();
                members.sort_by(f64::total_cmp);
                members.dedup();
                if members.is_empty() {
                    return (0.0, children[1], children[1]);
                }
                let root = search(&mut splits, branch, &members, children);
                let Split { threshold, next, .. } = splits.swap_remove(root);
                (threshold, next[0], next[1])
            };
            let (threshold, low, high) = match branch.test {
                Test::AtLeast(x) | Test::Above(x) if x.is_nan() => (x, no, no),
                Test::AtMost(x) => (x, yes, no),
                Test::Below(x) => (below(x), yes, no),
                Test::AtLeast(x) => (below(x), no, yes),
                Test::Above(x) => (x, no, yes),
                Test::OneOf(ref members) => search(members, [yes, no]),
                Test::Differs(x) => search(&[x], [no, yes]),
            };
            let is_true = branch.nan_is_true || matches!(branch.test, Test::Differs(_));
            splits[id] = Split {
                feature: branch.feature,
                threshold,
                next: [low, high, if is_true { yes } else { no }],
            };
        }
        splits
    }

    /// The tree under each root. Fails if the nodes have a cycle.
    fn subtrees(&self, splits: &[Split]) -> Result<Vec<Subtree>> {
        let interior = splits.iter().zip(0u32..).skip(self.leaves.len());
        let edges = interior.flat_map(|(split, id)| split.next.map(|child| (child as u32, id)));
        let Ok(order) = toposort(&DiGraph::<(), ()>::from_edges(edges), None) else {
            invalid!("its nodes form a cycle")
        };
        let span = |a: [usize; 2], b: [usize; 2]| [a[0].min(b[0]), a[1].max(b[1])];
        let mut all = vec![Subtree { depth: 0, targets: None }; splits.len()];
        for (own, weights) in all.iter_mut().zip(&self.leaves) {
            own.targets = weights.iter().map(|&(target, _)| [target; 2]).reduce(span);
        }
        for id in order.into_iter().map(|id| id.index()).filter(|&id| id >= self.leaves.len()) {
            let children = splits[id].next.map(|child| all[child]);
            all[id] = Subtree {
                depth: children.iter().fold(0, |depth, child| depth.max(child.depth + 1)),
                targets: children.iter().filter_map(|child| child.targets).reduce(span),
            };
        }
        Ok(self.roots.iter().map(|&root| all[root]).collect())
    }

    /// The roots as `i32[groups, trees]`. If each tree has one target, as in boosting, each target
    /// gets its own trees, and leaf 0 pads the shorter groups.
    fn grouped_roots(&self, trees: &[Subtree]) -> Result<Tensor> {
        let is_apart =
            trees.iter().filter_map(|tree| tree.targets).all(|[least, most]| least == most);
        let mut groups = vec![Vec::new(); if is_apart { self.targets } else { 1 }];
        for (&root, tree) in self.roots.iter().zip(trees) {
            groups[tree.targets.filter(|_| is_apart).map_or(0, |[target, _]| target)]
                .push(root as i32);
        }
        let longest = groups.iter().map(Vec::len).fold(1, usize::max);
        require_table(groups.len(), longest)?;
        let root = |at: usize| groups[at / longest].get(at % longest).copied().unwrap_or(0).into();
        Ok(Tensor::from_fn(DType::I32, &[groups.len(), longest], root)?)
    }

    /// Walks every tree for each row of `x`, which is `f32` or `f64`. Leaf 0 must have no weights.
    pub fn walk(&self, g: &mut Graph, x: NodeId) -> Result<Reached<'_>> {
        ensure!(self.targets > 0, "it needs at least one target");
        require_table(self.targets, 1)?;
        let is_known = |&(target, _): &(usize, f64)| target < self.targets;
        ensure!(self.leaves.iter().flatten().all(is_known), "a leaf's target is out of range");
        let features = self.branches.iter().map(|branch| branch.feature);
        ensure!(features.clone().all(|it| (0..1 << 31).contains(&it)), "a feature is out of range");
        let ([samples, given], needed) = (g.sizes(x)?, features.max().map_or(0, |last| last + 1));
        g.need(given.ge(needed), &format!("it needs at least {needed} features"))?;

        let splits = self.splits();
        let (trees, tables) = (self.subtrees(&splits)?, Tables::new(g, &splits, g.dtype(x))?);
        let depth = trees.iter().map(|tree| tree.depth).max().unwrap_or(0);
        let roots = g.constant(self.grouped_roots(&trees)?);
        let roots = g.broadcast(roots, &[vec![samples], g.shape(roots)].concat())?;
        if depth <= STEPS_AT_ONCE {
            return Ok(Reached { forest: self, leaves: tables.walk(g, x, roots, depth)? });
        }
        let rounds = depth.div_ceil(STEPS_AT_ONCE / 2);
        let results = body::counted(g, &rounds.into(), &[roots], &|round, _, nodes| {
            let [x, features, thresholds, next] =
                [x, tables.features, tables.thresholds, tables.next].map(|it| round.capture(it));
            let (tables, g) = (
                Tables { features: features?, thresholds: thresholds?, next: next? },
                round.graph(),
            );
            let nodes = tables.walk(g, x?, nodes[0], STEPS_AT_ONCE / 2)?;
            let highest = g.reduce(Binary::Max, nodes, &[0, 1, 2])?;
            let again = Some(g.eval(t(highest).ge(self.leaves.len() as f64))?);
            Ok(Step { again, carried: vec![nodes], stacked: vec![] })
        })?;
        Ok(Reached { forest: self, leaves: results[0] })
    }
}

/// A few numbers in a file must not ask for a table that fills the memory.
fn require_table(rows: usize, cols: usize) -> Result<()> {
    let most = limits::UNLISTED_ELEMENTS / 16;
    if rows.saturating_mul(cols) > 16 * most || rows > most {
        unsupported!("its trees need a table of {rows} by {cols}, which is too large");
    }
    Ok(())
}

impl Reached<'_> {
    /// `[samples, targets]`: `op` over `value` of each weight of the leaves that were reached.
    fn reduce(
        &self,
        g: &mut Graph,
        op: Binary,
        dtype: DType,
        value: impl Fn(f64) -> Scalar,
    ) -> Result<NodeId> {
        let (Forest { leaves, targets, .. }, [samples, groups, trees]) =
            (self.forest, g.sizes(self.leaves)?);
        let width = if groups == 1 { *targets } else { 1 };
        require_table(leaves.len(), width)?;
        let identity = op.identity(dtype).expect("sums and extremes have one");
        let mut bytes = AlignedBytes::for_tensor(dtype, &[leaves.len(), width])?;
        for (row, weights) in bytes.chunks_mut(width * dtype.size()).zip(leaves) {
            row.chunks_mut(dtype.size()).for_each(|entry| identity.write(entry));
            for &(target, weight) in weights {
                let entry = &mut row[target % width * dtype.size()..][..dtype.size()];
                let total = Scalar::read(dtype, entry).binary(op, value(weight));
                total.expect("only a division can fail").write(entry);
            }
        }
        let table = g.constant(Tensor::from_aligned(dtype, &[leaves.len(), width], bytes)?);
        let totals = g.compute(&[samples.clone(), groups, width.into()], |s, i| {
            s.reduce(op, &trees, |tree| {
                let leaf = s.load(self.leaves, [i[0].clone(), i[1].clone(), tree]).cast(DType::I64);
                s.lookup(leaf, &leaves.len().into(), false, |leaf| {
                    s.load(table, [leaf, i[2].clone()])
                })
            })
        })?;
        Ok(g.reshape(totals, &[samples, (*targets).into()])?)
    }

    /// For each sample and target, whether a leaf that the sample reached has a weight for it.
    pub fn has_weight(&self, g: &mut Graph) -> Result<NodeId> {
        let (leaves, targets) = (&self.forest.leaves[1..], self.forest.targets);
        let is_full = |weights: &Vec<(usize, f64)>| weights.iter().map(|it| it.0).eq(0..targets);
        if leaves.iter().all(is_full) && !self.forest.roots.is_empty() {
            return Ok(g.scalar(true.into()));
        }
        let counts = self.reduce(g, Binary::Max, DType::I32, |_| 1i32.into())?;
        Ok(g.eval(t(counts).gt(0.0))?)
    }

    /// The sum, minimum or maximum of the weights for each sample and target, or 0 if there are none.
    pub fn aggregate(&self, g: &mut Graph, op: Binary, dtype: DType) -> Result<NodeId> {
        let totals = self.reduce(g, op, dtype, |weight| Scalar::float(dtype, weight))?;
        if op == Binary::Add {
            return Ok(totals);
        }
        let or_zero = t(self.has_weight(g)?).select(totals, 0.0);
        Ok(g.eval(or_zero)?)
    }
}
