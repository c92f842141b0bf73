//! Support vector machines, in libsvm's one-against-one form.

use super::scores::{Transform, best_class, classified, dot_rows, labels, matrix, samples};
use crate::body::{self, Step};
use crate::ops::common::{squared_distances, vector};
use crate::ops::prelude::*;
use crate::ops::reduce::sum;
use crate::value::Value;

/// libsvm's limit on the sweeps that fit the class probabilities.
const MAX_SWEEPS: i64 = 100;

/// The kernel function of each sample with each of `count` support vectors.
fn kernel(g: &mut Graph, n: &Node, x: NodeId, count: usize) -> Result<NodeId> {
    let vectors = matrix(g, n, "support_vectors", count)?;
    let [gamma, offset, degree] = match n.floats("kernel_params").unwrap_or_default() {
        [] => [0.0; 3],
        &[gamma, offset, degree] => [gamma, offset, degree].map(f64::from),
        _ => invalid!("`kernel_params` needs 3 values"),
    };
    let products = t(dot_rows(g, x, vectors)?);
    let values = match n.string("kernel_type").unwrap_or("LINEAR") {
        "LINEAR" => products,
        "POLY" => (products * gamma + offset).with(Elementwise::Pow, degree),
        "SIGMOID" => (products * gamma + offset).map(Func::Tanh),
        "RBF" => (t(squared_distances(g, x, vectors)?) * -gamma).map(Func::Exp),
        other => invalid!("there is no kernel `{other}`"),
    };
    Ok(g.eval(values)?)
}

/// `rows` linear functions of the rows of `x`, which all have the first `rho` as their intercept.
fn linear(g: &mut Graph, n: &Node, x: NodeId, rows: usize) -> Result<NodeId> {
    let Some(&rho) = n.required("rho", Node::floats)?.first() else { invalid!("`rho` is empty") };
    let weights = matrix(g, n, "coefficients", rows)?;
    let products = dot_rows(g, x, weights)?;
    Ok(g.eval(t(products) + f64::from(rho))?)
}

pub fn regressor(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let mut x = samples(g, n, DType::F32)?;
    if let Some(count @ 1..) = n.int("n_supports") {
        x = kernel(g, n, x, count as usize)?;
    }
    let mut y = linear(g, n, x, 1)?;
    if n.flag("one_class") {
        y = g.eval(t(y).gt(0.0).cast(DType::F32) * 2.0 - 1.0)?;
    }
    Transform::of(n)?.apply(g, y)
}

/// The number of the pair of classes `i < j`, among all pairs in lexicographic order.
fn pair_number(i: &Dim, j: &Dim, classes: usize) -> Dim {
    (i * (-i + (2 * classes - 1))).floor_div(2) + j - i - 1
}

/// The attribute `name`, which has a value for each of `pairs` pairs of classes.
fn for_pairs(g: &mut Graph, n: &Node, name: &str, pairs: usize) -> Result<NodeId> {
    let values = n.required(name, Node::floats)?.get(..pairs);
    let Some(values) = values else { invalid!("`{name}` needs a value for each pair of classes") };
    vector(g, values)
}

/// The decision value of each pair of classes, which is positive where the first of the two wins.
fn decisions(g: &mut Graph, n: &Node, x: NodeId, counts: &[i64]) -> Result<NodeId> {
    ensure!(counts.iter().all(|count| (0..1 << 31).contains(count)), "a count is out of range");
    let (classes, total) = (counts.len(), counts.iter().sum::<i64>() as usize);
    let (kernel, weights) = (kernel(g, n, x, total)?, matrix(g, n, "coefficients", classes - 1)?);
    g.need(g.shape(weights)[1].equals(total), "its coefficients do not fit its support vectors")?;
    let rho = for_pairs(g, n, "rho", classes * (classes - 1) / 2)?;
    // Each class's own vectors give one term for its pair with each of the other classes.
    let (mut terms, mut start) = (Vec::new(), 0);
    for &count in counts {
        let [own, weights] =
            [kernel, weights].map(|it| g.part(it, 1, &start.into(), &count.into()));
        terms.push(dot_rows(g, own?, weights?)?);
        start += count;
    }
    let terms = g.concat(&terms, 1)?;
    let pairs = (0..classes as i64).flat_map(|i| (i + 1..classes as i64).map(move |j| (i, j)));
    let others = classes as i64 - 1;
    let (first, second): (Vec<_>, Vec<_>) =
        pairs.map(|(i, j)| (i * others + j - 1, j * others + i)).unzip();
    let (first, second) = (vector(g, &first)?, vector(g, &second)?);
    let sum = t(g.gather(terms, 1, first)?) + g.gather(terms, 1, second)? + rho;
    Ok(g.eval(sum)?)
}

/// `[samples, classes, classes]` with `shares` of each pair above the diagonal, one minus those
/// below it, and zeros on it.
fn by_opponent(g: &mut Graph, shares: NodeId, classes: usize) -> Result<NodeId> {
    let [samples, _] = g.sizes(shares)?;
    Ok(g.compute(&[samples, classes.into(), classes.into()], |s, i| {
        let share = |a, b| s.load(shares, [i[0].clone(), pair_number(a, b, classes)]);
        let rest = Expr::Const(1f32.into()) - share(&i[2], &i[1]);
        let below = Expr::choose(i[1].gt(&i[2]), rest, Expr::Const(0f32.into()));
        Expr::choose(i[1].lt(&i[2]), share(&i[1], &i[2]), below)
    })?)
}

/// Class probabilities from those of each pair, by the second method of Wu, Lin and Weng. It
/// minimises `p' Q p` by coordinate descent, and stops each sample where libsvm does.
fn couple(g: &mut Graph, pairwise: NodeId) -> Result<NodeId> {
    let [samples, classes, _] = g.sizes(pairwise)?;
    let against = g.transpose(pairwise, &[0, 2, 1])?;
    let is_diagonal = t(g.positions(pairwise, 1)?).equals(g.positions(pairwise, 2)?);
    let q = is_diagonal.select(sum(g, t(against) * against, &[2])?, -t(against) * pairwise);
    let (q, uniform) = (g.eval(q)?, g.eval(t(Scalar::from(1f32)) / &classes)?);
    // The probabilities are `[samples, 1, classes]`.
    let uniform = g.broadcast(uniform, &[samples, Dim::ONE, classes.clone()])?;
    let gradient = |g: &mut Graph, q, p| -> Result<_> {
        let qp = sum(g, t(q) * p, &[2])?;
        let qp = g.transpose(qp, &[0, 2, 1])?;
        Ok(t(sum(g, t(qp) * p, &[2])?) - qp)
    };
    let results = body::counted(g, &MAX_SWEEPS.into(), &[uniform], &|sweep, _, carried| {
        let (q, g) = (sweep.capture(q)?, sweep.graph());
        let error = gradient(g, q, carried[0])?.map(Unary::Abs);
        let is_large = g.eval((error * &classes).ge(0.005))?;
        let is_open = g.reduce(Binary::Or, is_large, &[2])?;
        let swept = body::counted(g, &classes, carried, &|step, class, p| {
            let (q, g) = (step.capture(q)?, step.graph());
            let (row, is_own) = (g.unsqueeze(class, &[0])?, t(g.iota(&classes)?).equals(class));
            let moves = gradient(g, q, p[0])? / g.gather(q, 1, row)?;
            let moves = is_own.select(moves, 0.0);
            let total = t(sum(g, moves.clone(), &[2])?) + 1.0;
            Ok(Step {
                again: None,
                carried: vec![g.eval((moves + p[0]) / total)?],
                stacked: vec![],
            })
        })?;
        let next = g.select(is_open, swept[0], carried[0])?;
        let again = Some(g.reduce(Binary::Or, is_open, &[0, 1, 2])?);
        Ok(Step { again, carried: vec![next], stacked: vec![] })
    })?;
    Ok(g.squeeze(results[0], &[1])?)
}

/// A classifier without support vectors, which has one row of coefficients for each class.
pub fn classifier(g: &mut Graph, n: &Node) -> Result<Vec<Value>> {
    let ((labels, classes), transform) = (labels(g, n, "classlabels_ints")?, Transform::of(n)?);
    let (x, counts) = (samples(g, n, DType::F32)?, n.ints("vectors_per_class").unwrap_or_default());
    if counts.iter().all(|&count| count == 0) {
        let scores = linear(g, n, x, classes)?;
        let (class, scores) = (best_class(g, scores)?, transform.apply(g, scores)?);
        return classified(g, &labels, class, scores);
    }
    ensure!(
        classes > 1 && counts.len() == classes,
        "it needs a count for each of 2 or more classes"
    );
    let decisions = decisions(g, n, x, counts)?;
    let wins = g.eval(t(decisions).gt(0.0).cast(DType::F32))?;
    let wins = by_opponent(g, wins, classes)?;
    let votes = g.reduce(Binary::Add, wins, &[2])?;
    let class = best_class(g, votes)?;
    let scores = if n.floats("prob_a").is_some_and(|slopes| !slopes.is_empty()) {
        let pairs = classes * (classes - 1) / 2;
        let logits =
            t(decisions) * for_pairs(g, n, "prob_a", pairs)? + for_pairs(g, n, "prob_b", pairs)?;
        let shares = g.eval((-logits).map(Func::Sigmoid).max(1e-7).min(1.0 - 1e-7))?;
        let pairwise = by_opponent(g, shares, classes)?;
        let probabilities = couple(g, pairwise)?;
        transform.apply(g, probabilities)?
    } else if classes == 2 {
        transform.both_classes(g, decisions, transform != Transform::None)?
    } else {
        transform.apply(g, decisions)?
    };
    classified(g, &labels, class, scores)
}
