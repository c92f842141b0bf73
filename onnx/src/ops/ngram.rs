//! Counts n-grams of integer tokens.

use std::collections::BTreeSet;

use super::prelude::*;

pub const OPERATORS: &[Operator] =
    &[one("TfIdfVectorizer", 9, tf_idf).note("Integer tokens only.")];

fn tf_idf(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let x = g.indices(n.input(0)?)?;
    ensure!([1, 2].contains(&g.rank(x)), "it needs one or two axes");
    let batch = if g.rank(x) == 1 { g.unsqueeze(x, &[0])? } else { x };
    let (pool, starts) =
        (n.required("pool_int64s", Node::ints)?, n.required("ngram_counts", Node::ints)?);
    let lengths =
        n.required("min_gram_length", Node::int)?..=n.required("max_gram_length", Node::int)?;
    let skips = Dim::from(n.required("max_skip_count", Node::int)?);
    let mut places = n.required("ngram_indexes", Node::ints)?;
    let mode = n.required("mode", Node::string)?;
    ensure!(["TF", "IDF", "TFIDF"].contains(&mode), "there is no mode `{mode}`");
    // Each n-gram of the pool has a weight, wherever its count goes.
    let ones = vec![1.0; places.len()];
    let mut weights =
        n.floats("weights").filter(|it| !it.is_empty() && mode != "TF").unwrap_or(&ones);
    ensure!(weights.len() == places.len(), "it needs a weight for each of `ngram_indexes`");
    let shares_places = places.iter().collect::<BTreeSet<_>>().len() < places.len();
    let width = Dim::from(places.iter().copied().max().unwrap_or(-1)) + 1;
    let mut counts = g.fill(0f32.into(), &[width.clone(), g.shape(batch).swap_remove(0)])?;
    let ends = starts.iter().skip(1).copied().chain([pool.len() as i64]);
    for ((&start, end), length) in starts.iter().zip(ends).zip(1usize..) {
        let grams = pool.get(start as usize..end as usize);
        let Some((grams, at)) =
            grams.and_then(|all| Some((all, places.split_off(..all.len() / length)?)))
        else {
            invalid!("its pool does not fit `ngram_counts` and `ngram_indexes`")
        };
        let own = weights.split_off(..at.len()).unwrap_or_default();
        if lengths.contains(&(length as i64)) {
            let grams = g.constant(Tensor::new(&[at.len(), length], grams)?);
            let found =
                t(occurrences(g, batch, grams, if length == 1 { &Dim::ZERO } else { &skips })?);
            let own = g.constant(Tensor::new(&[at.len(), 1], own)?);
            let found = g.eval(if mode == "IDF" { found.min(1.0) } else { found } * own)?;
            let at = g.constant(Tensor::new(&[at.len(), 1], at)?);
            let join = if mode == "IDF" && shares_places { Binary::Max } else { Binary::Add };
            counts = g.add(Op::Scatter(Some(join)), &[counts, at, found])?;
        }
    }
    let counts = g.transpose(counts, &[1, 0])?;
    Ok(if g.rank(x) == 1 { g.squeeze(counts, &[0])? } else { counts })
}

/// For each row of `grams` and each of `tokens`, how often the one occurs in the other with up to
/// `skips` tokens, the same number each time, between its own.
fn occurrences(g: &mut Graph, tokens: NodeId, grams: NodeId, skips: &Dim) -> Result<NodeId> {
    let ([batch, length], [count, size]) = (g.sizes(tokens)?, g.sizes(grams)?);
    Ok(g.compute(&[count, batch], |s, i| {
        s.reduce_all(Binary::Add, &[(skips + 1).min(&length), length.clone()], &|from| {
            let matches = s.reduce(Binary::And, &size, |place| {
                let at = &from[1] + (&from[0] + 1) * &place;
                let pair = [
                    s.load(tokens, [i[1].clone(), at.clone()]),
                    s.load(grams, [i[0].clone(), place]),
                ];
                Expr::choose(
                    at.lt(&length),
                    Expr::map(Compare::Eq, pair),
                    Expr::Const(false.into()),
                )
            });
            matches.cast(DType::F32)
        })
    })?)
}
