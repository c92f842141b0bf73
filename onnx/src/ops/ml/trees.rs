//! The three tree ensemble operators: reads their attributes as a [`Forest`], and finishes its scores.

use std::collections::BTreeSet;

use rustc_hash::{FxHashMap, FxHashSet};

use super::forest::{Branch, Forest, Reached, Test};
use super::scores::{Transform, best_class, classified, labels, samples};
use crate::ops::common::vector;
use crate::ops::prelude::*;
use crate::value::Value;

/// The names of the nodes' modes, in the order of the numbers that TreeEnsemble gives them.
const MODES: [&str; 6] =
    ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"];

/// TreeEnsemble's mode for a test of set membership.
const MEMBER: usize = MODES.len();

fn test(mode: usize, x: f64) -> Result<Test> {
    Ok(match mode {
        0 => Test::AtMost(x),
        1 => Test::Below(x),
        2 => Test::AtLeast(x),
        3 => Test::Above(x),
        4 => Test::OneOf(vec![x]),
        5 => Test::Differs(x),
        _ => invalid!("a node has an unknown mode"),
    })
}

/// The numbers in the attribute `name`, which may be a list or a tensor, or in `{name}_as_tensor`.
fn numbers(n: &Node, name: &str) -> Result<Vec<f64>> {
    Ok(match n.tensor(name)?.or(n.tensor(&format!("{name}_as_tensor"))?) {
        Some(tensor) => tensor.scalars().map(Scalar::to_f64).collect(),
        None => n.floats(name).unwrap_or_default().iter().map(|&x| x.into()).collect(),
    })
}

/// The list attribute `name`, which must have `count` entries.
fn column<'m>(n: &Node<'_, 'm>, name: &str, count: usize) -> Result<&'m [i64]> {
    let values = n.ints(name).unwrap_or_default();
    ensure!(values.len() == count, "`{name}` has {} entries, not {count}", values.len());
    Ok(values)
}

/// Whether each of `count` nodes sends NaN to its true child.
fn nan_is_true(n: &Node, count: usize) -> Result<Vec<bool>> {
    const NAME: &str = "nodes_missing_value_tracks_true";
    Ok(match n.ints(NAME).unwrap_or_default() {
        [] => vec![false; count],
        _ => column(n, NAME, count)?.iter().map(|&flag| flag != 0).collect(),
    })
}

/// The trees of a classifier or a regressor, whose weights' attributes start with `prefix`.
fn listed_forest(n: &Node, prefix: &str, targets: usize) -> Result<Forest> {
    let (modes, values) =
        (&n.required("nodes_modes", Node::attribute)?.strings, numbers(n, "nodes_values")?);
    ensure!(values.len() == modes.len(), "it needs a value for each node");
    let [trees, ids, features, yes, no] =
        ["treeids", "nodeids", "featureids", "truenodeids", "falsenodeids"]
            .map(|name| column(n, &format!("nodes_{name}"), modes.len()));
    let (trees, ids, features, children) = (trees?, ids?, features?, [yes?, no?]);
    let (leaves, interior): (Vec<_>, Vec<_>) =
        (0..modes.len()).partition(|&at| modes[at] == b"LEAF");
    let numbered =
        leaves.iter().chain(&interior).zip(1..).map(|(&at, number)| ((trees[at], ids[at]), number));
    let numbers_by_id: FxHashMap<(i64, i64), usize> = numbered.collect();
    ensure!(numbers_by_id.len() == modes.len(), "two nodes of a tree have one id");
    let find = |tree: i64, id: i64| match numbers_by_id.get(&(tree, id)) {
        Some(&number) => Ok(number),
        None => invalid!("tree {tree} has no node {id}"),
    };

    let nan_is_true = nan_is_true(n, modes.len())?;
    let branch = |&at: &usize| {
        let mode = MODES.iter().position(|mode| mode.as_bytes() == modes[at]).unwrap_or(usize::MAX);
        let children = [find(trees[at], children[0][at])?, find(trees[at], children[1][at])?];
        Ok(Branch {
            feature: features[at],
            test: test(mode, values[at])?,
            children,
            nan_is_true: nan_is_true[at],
        })
    };
    let branches = interior.iter().map(branch).collect::<Result<_>>()?;
    // A tree's first node is its root.
    let mut seen = FxHashSet::default();
    let roots = (0..modes.len()).filter(|&at| seen.insert(trees[at]));
    let roots = roots.map(|at| find(trees[at], ids[at])).collect::<Result<_>>()?;

    let (weights, mut leaves) =
        (numbers(n, &format!("{prefix}_weights"))?, vec![Vec::new(); leaves.len() + 1]);
    let [trees, ids, classes] = ["treeids", "nodeids", "ids"]
        .map(|name| column(n, &format!("{prefix}_{name}"), weights.len()));
    for (((&tree, &id), &target), weight) in trees?.iter().zip(ids?).zip(classes?).zip(weights) {
        // Old exporters also give weights to interior nodes, at which no walk ends.
        if let Some(leaf) = leaves.get_mut(find(tree, id)?) {
            leaf.push((target as usize, weight));
        }
    }
    Ok(Forest { leaves, branches, roots, targets })
}

/// The trees of TreeEnsemble, which lists its leaves apart from its interior nodes.
fn indexed_forest(n: &Node) -> Result<Forest> {
    let (modes, splits, weights) =
        (numbers(n, "nodes_modes")?, numbers(n, "nodes_splits")?, numbers(n, "leaf_weights")?);
    ensure!(splits.len() == modes.len(), "it needs a split for each node");
    let targets = column(n, "leaf_targetids", weights.len())?;
    let listed =
        targets.iter().zip(&weights).map(|(&target, &weight)| vec![(target as usize, weight)]);
    let leaves: Vec<_> = std::iter::once(Vec::new()).chain(listed).collect();
    let number = |at: i64, is_leaf: bool| {
        let (first, count) = if is_leaf { (1, weights.len()) } else { (leaves.len(), modes.len()) };
        ensure!((0..count as i64).contains(&at), "there is no node or leaf {at}");
        Ok(first + at as usize)
    };
    let [features, yes, yes_is_leaf, no, no_is_leaf] =
        ["featureids", "truenodeids", "trueleafs", "falsenodeids", "falseleafs"]
            .map(|name| column(n, &format!("nodes_{name}"), modes.len()));
    let (features, sides) = (features?, [(yes?, yes_is_leaf?), (no?, no_is_leaf?)]);
    let (members, nan_is_true) = (numbers(n, "membership_values")?, nan_is_true(n, modes.len())?);
    let mut sets = members.split(|x| x.is_nan());
    let branch = |at: usize| {
        let test = match modes[at] as usize {
            MEMBER if let Some(set) = sets.next() => Test::OneOf(set.to_vec()),
            MEMBER => invalid!("`membership_values` has too few sets"),
            mode => test(mode, splits[at])?,
        };
        let [yes, no] = sides.map(|(ids, is_leaf)| number(ids[at], is_leaf[at] != 0));
        Ok(Branch {
            feature: features[at],
            test,
            children: [yes?, no?],
            nan_is_true: nan_is_true[at],
        })
    };
    let branches = (0..modes.len()).map(branch).collect::<Result<_>>()?;
    let roots = n.required("tree_roots", Node::ints)?.iter().map(|&root| number(root, false));
    Ok(Forest { roots: roots.collect::<Result<_>>()?, leaves, branches, targets: target_count(n)? })
}

fn target_count(n: &Node) -> Result<usize> {
    Ok(n.required("n_targets", Node::int)?.max(0) as usize)
}

/// Walks `forest` for the node's input. Returns the leaves, and the type that the node computes in.
fn walk<'f>(g: &mut Graph, n: &Node, forest: &'f Forest) -> Result<(Reached<'f>, DType)> {
    let dtype = if g.dtype(n.input(0)?) == DType::F64 { DType::F64 } else { DType::F32 };
    let x = samples(g, n, dtype)?;
    Ok((forest.walk(g, x)?, dtype))
}

/// The scores of `forest` under the aggregate function that has this name.
fn aggregated(g: &mut Graph, n: &Node, forest: &Forest, function: &str) -> Result<NodeId> {
    let op = match function {
        "SUM" | "AVERAGE" => Binary::Add,
        "MIN" => Binary::Min,
        "MAX" => Binary::Max,
        other => invalid!("there is no aggregate function `{other}`"),
    };
    let (reached, dtype) = walk(g, n, forest)?;
    let scores = t(reached.aggregate(g, op, dtype)?);
    Ok(g.eval(if function == "AVERAGE" { scores / forest.roots.len() as f64 } else { scores })?)
}

/// `scores` plus one of `base` for each target, if it has any.
fn with_base(g: &mut Graph, scores: NodeId, base: &[f64]) -> Result<NodeId> {
    if base.is_empty() {
        return Ok(scores);
    }
    g.need(g.shape(scores)[1].equals(base.len()), "it needs a base value for each target")?;
    let sum = t(scores) + t(vector(g, base)?).cast(g.dtype(scores));
    Ok(g.eval(sum)?)
}

pub fn ensemble(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let function =
        ["AVERAGE", "SUM", "MIN", "MAX"].get(n.int("aggregate_function").unwrap_or(1) as usize);
    let transform = Transform::ALL.get(n.int("post_transform").unwrap_or(0) as usize);
    let (Some(function), Some((_, transform))) = (function, transform) else {
        invalid!("its aggregate function or its transform is unknown")
    };
    let scores = aggregated(g, n, &indexed_forest(n)?, function)?;
    let scores = transform.apply(g, scores)?;
    Ok(g.cast(scores, g.dtype(n.input(0)?))?)
}

pub fn regressor(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let forest = listed_forest(n, "target", target_count(n)?)?;
    let scores = aggregated(g, n, &forest, n.string("aggregate_function").unwrap_or("SUM"))?;
    let scores = with_base(g, scores, &numbers(n, "base_values")?)?;
    let scores = Transform::of(n)?.apply(g, scores)?;
    Ok(g.cast(scores, DType::F32)?)
}

pub fn classifier(g: &mut Graph, n: &Node) -> Result<Vec<Value>> {
    let (labels, classes) = labels(g, n, "classlabels_int64s")?;
    let (mut forest, base) = (listed_forest(n, "class", classes)?, numbers(n, "base_values")?);
    let scored: BTreeSet<usize> = forest.leaves.iter().flatten().map(|it| it.0).collect();
    let (class, scores) = match Vec::from_iter(scored)[..] {
        [listed @ (0 | 1)] if classes == 2 => {
            forest.targets = 1;
            forest.leaves.iter_mut().flatten().for_each(|it| it.0 = 0);
            binary_scores(g, n, &forest, listed, &base)?
        }
        _ => {
            let (reached, dtype) = walk(g, n, &forest)?;
            let scores = reached.aggregate(g, Binary::Add, dtype)?;
            let scores = with_base(g, scores, &base)?;
            // A class with no score at all cannot win.
            let has_score =
                if base.is_empty() { reached.has_weight(g)? } else { g.scalar(true.into()) };
            let candidates = g.eval(t(has_score).select(scores, f64::NEG_INFINITY))?;
            (best_class(g, candidates)?, Transform::of(n)?.apply(g, scores)?)
        }
    };
    let scores = g.cast(scores, DType::F32)?;
    classified(g, &labels, class, scores)
}

/// The class and the scores of a binary classifier whose weights are all `listed` under one class.
/// They score the second class either way: as a probability if none is negative, else as a margin.
fn binary_scores(
    g: &mut Graph,
    n: &Node,
    forest: &Forest,
    listed: usize,
    base: &[f64],
) -> Result<(Term, NodeId)> {
    if base.len() > 2 - listed {
        unsupported!(
            "{} base values have no meaning beside weights for class {listed}",
            base.len()
        );
    }
    let (score, transform) = (aggregated(g, n, forest, "SUM")?, Transform::of(n)?);
    let score = with_base(g, score, base.get(listed..=listed).unwrap_or_default())?;
    let is_probability = forest.leaves.iter().flatten().all(|it| it.1 >= 0.0);
    let class = t(score).gt(if is_probability { 0.5 } else { 0.0 });
    if listed == 0 && base.len() < 2 {
        return Ok((class, transform.both_classes(g, score, is_probability)?));
    }
    // ONNX Runtime leaves the other class at 0 in these forms.
    let mut both = [g.fill(Scalar::int(g.dtype(score), 0), &g.shape(score))?; 2];
    both[listed] = score;
    let both = g.concat(&both, 1)?;
    Ok((class, transform.apply(g, both)?))
}
