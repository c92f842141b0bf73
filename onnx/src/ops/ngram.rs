//! Counts n-grams of tokens. The pool is a trie, which each position of the input walks down.

use std::collections::{BTreeMap, BTreeSet};

use super::common::vector;
use super::lookup::{Repeated, positions};
use super::prelude::*;
use crate::strings::Strings;

pub const OPERATORS: &[Operator] = &[one("TfIdfVectorizer", 9, tf_idf)];

/// Numbers the distinct tokens of `pool` from 0. Gives those numbers, and the pool in them.
fn numbered<T: Ord + Copy>(pool: &[T]) -> (BTreeMap<T, i64>, Vec<i64>) {
    let numbers = BTreeMap::from_iter(BTreeSet::from_iter(pool).into_iter().copied().zip(0..));
    let pool = pool.iter().map(|token| numbers[token]).collect();
    (numbers, pool)
}

/// The input and the pool as token numbers. A token that the pool lacks is -1.
fn tokens(g: &mut Graph, n: &Node) -> Result<(NodeId, Vec<i64>)> {
    if let Some(x) = Strings::of(n.value(0)) {
        let (numbers, pool) = numbered(&n.texts("pool_strings")?);
        return Ok((x.look_up(g, &numbers)?, pool));
    }
    let (numbers, pool) = numbered(n.required("pool_int64s", Node::ints)?);
    let x = g.indices(n.input(0)?)?;
    Ok((positions(g, numbers.into_keys(), x, Repeated::First)?, pool))
}

/// The n-grams of one length and the starts of longer ones.
#[derive(Default)]
struct Level {
    /// Each node's number, by its parent's number times the pool's length plus its last token.
    nodes: BTreeMap<i64, i64>,
    /// For each node that is an n-gram to count, the n-gram's position in the pool.
    grams: BTreeMap<i64, i64>,
}

fn trie(n: &Node, pool: &[i64], count: usize) -> Result<Vec<Level>> {
    let starts = n.required("ngram_counts", Node::ints)?;
    let lengths =
        n.required("min_gram_length", Node::int)?..=n.required("max_gram_length", Node::int)?;
    let (mut levels, mut position) = (Vec::<Level>::new(), 0);
    let ends = starts.iter().skip(1).copied().chain([pool.len() as i64]);
    for ((&start, end), length) in starts.iter().zip(ends).zip(1usize..) {
        let grams = pool.get(start as usize..end as usize).filter(|it| it.len() % length == 0);
        let Some(grams) = grams else { invalid!("its pool does not fit `ngram_counts`") };
        for (gram, at) in
            grams.chunks(length).zip(position..).filter(|_| lengths.contains(&(length as i64)))
        {
            levels.resize_with(length, Level::default);
            let node = gram.iter().zip(&mut levels).fold(0, |parent, (token, level)| {
                let next = level.nodes.len() as i64;
                *level.nodes.entry(parent * pool.len() as i64 + token).or_insert(next)
            });
            ensure!(
                levels[length - 1].grams.insert(node, at).is_none(),
                "its pool repeats an n-gram"
            );
        }
        position += (grams.len() / length) as i64;
    }
    ensure!(position <= count as i64, "its pool does not fit `ngram_indexes`");
    Ok(levels)
}

/// For each level of the trie, the position in the pool of the n-gram that starts at each of `tokens`,
/// or -1. Each result is `i64[rows, skips, length]`.
fn grams(
    g: &mut Graph,
    tokens: NodeId,
    levels: &[Level],
    skips: Dim,
    radix: usize,
) -> Result<Vec<NodeId>> {
    let ([rows, length], mut found) = (g.sizes(tokens)?, Vec::new());
    let mut nodes = g.scalar(0i64.into());
    for (depth, level) in levels.iter().enumerate() {
        let skips = if depth == 0 { Dim::ONE } else { (&skips + 1).min(&length) };
        let token = g.compute(&[rows.clone(), skips, length.clone()], |s, i| {
            let at = &i[2] + (&i[1] + 1) * depth;
            Expr::choose(at.lt(&length), s.load(tokens, [i[0].clone(), at]), Expr::Dim((-1).into()))
        })?;
        let key = t(nodes) * Scalar::from(radix as i64) + token;
        let key = g.eval((t(nodes).lt(0.0) | t(token).lt(0.0)).select(-1.0, key))?;
        let at = positions(g, level.nodes.keys().copied(), key, Repeated::First)?;
        // The position -1 counts from the end.
        let mut table = |entry: &dyn Fn(i64) -> i64| {
            let entries = Vec::from_iter(level.nodes.values().map(|&node| entry(node)).chain([-1]));
            vector(g, &entries).and_then(|entries| Ok(g.gather(entries, 0, at)?))
        };
        nodes = table(&|node| node)?;
        if !level.grams.is_empty() {
            found.push(table(&|node| level.grams.get(&node).copied().unwrap_or(-1))?);
        }
    }
    Ok(found)
}

fn tf_idf(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let (x, pool) = tokens(g, n)?;
    ensure!([1, 2].contains(&g.rank(x)), "it needs one or two axes");
    let batch = if g.rank(x) == 1 { g.unsqueeze(x, &[0])? } else { x };
    let (places, mode) =
        (n.required("ngram_indexes", Node::ints)?, n.required("mode", Node::string)?);
    ensure!(["TF", "IDF", "TFIDF"].contains(&mode), "there is no mode `{mode}`");
    ensure!(places.iter().all(|&place| place >= 0), "`ngram_indexes` has a negative entry");
    // Each n-gram of the pool has a weight, wherever its count goes.
    let ones = vec![1.0; places.len()];
    let weights = n.floats("weights").filter(|it| !it.is_empty() && mode != "TF").unwrap_or(&ones);
    ensure!(weights.len() == places.len(), "it needs a weight for each of `ngram_indexes`");
    let skips = Dim::from(n.required("max_skip_count", Node::int)?.max(0));
    let found = grams(g, batch, &trie(n, &pool, places.len())?, skips, pool.len())?;

    // What is no n-gram is counted in a spare last column.
    let ([rows, _], width) =
        (g.sizes(batch)?, places.iter().max().map_or(0, |last| last.saturating_add(1)));
    let columns = vector(g, &[places, &[width]].concat())?;
    let weights = vector(g, &[weights, &[0.0]].concat())?;
    let mut counts = g.fill(0f32.into(), &[&rows * (Dim::from(width) + 1)])?;
    for grams in found {
        let row = g.positions(grams, 0)?;
        let at = t(row) * (Dim::from(width) + 1) + g.gather(columns, 0, grams)?;
        let (at, values) = (g.eval(at)?, g.gather(weights, 0, grams)?);
        let args = [counts, g.reshape(at, &[g.ty(at).count(), Dim::ONE])?, g.flat(values)?];
        counts = g.add(Op::Scatter((mode != "IDF").then_some(Binary::Add)), &args)?;
    }
    let counts = g.reshape(counts, &[rows, Dim::from(width) + 1])?;
    let counts = g.part(counts, 1, &Dim::ZERO, &width.into())?;
    Ok(if g.rank(x) == 1 { g.squeeze(counts, &[0])? } else { counts })
}
