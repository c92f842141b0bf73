//! Finds the keys that a query's mask leaves no weight, so that their products can be skipped.
//!
//! This assumes that the skipped keys and values are finite.

use anyshape_ir::Dim;
use anyshape_ir::graph::{Elementwise, Expr};
use anyshape_ir::loops::Val;
use anyshape_ir::scalar::Binary;

use super::Attention;
use crate::scope::{Scope, quotient};

/// A score this low absorbs any sane product, and lies far enough below the next `f32` that its
/// weight is exactly 0 beside any key that is not masked.
const MASKED: f64 = -1e30;

fn has_product(expr: &Expr) -> bool {
    let mut found = false;
    expr.visit(&mut |part| found |= matches!(part, Expr::Load(0, _)));
    found
}

/// What `score` adds to, or puts in place of, its function of the product. `None` if nothing.
pub fn mask_of(score: &Expr) -> Option<Expr> {
    let or_zero = |expr: &Expr| mask_of(expr).unwrap_or(Expr::Const(0f32.into()));
    match score {
        _ if !has_product(score) => Some(score.clone()),
        Expr::Map(Elementwise::Binary(Binary::Add), parts) => {
            parts.iter().filter_map(mask_of).reduce(|a, b| a + b)
        }
        Expr::Map(Elementwise::Select, parts) if !has_product(&parts[0]) => Some(Expr::map(
            Elementwise::Select,
            [parts[0].clone(), or_zero(&parts[1]), or_zero(&parts[2])],
        )),
        Expr::If(cond, arms) => {
            Some(Expr::choose(cond.clone(), or_zero(&arms[0]), or_zero(&arms[1])))
        }
        _ => None,
    }
}

/// The end of the last vector of keys in which the query at `index` has one that is not masked.
///
/// Exporters mask with a finite number, so a query with every key masked averages them all.
/// Then nothing is skipped.
pub fn reach<'k>(scope: &Scope<'k>, attention: &Attention<'_>, index: &[Dim]) -> Val<'k> {
    let (b, lanes, keys) = (scope.builder(), scope.kernel.lanes(), scope.int(&attention.keys));
    let Some(mask) = mask_of(attention.score) else { return keys };
    let (found, blocks) = (b.var(b.index(0)), quotient(keys + (lanes - 1), b.index(lanes)));
    let probe = |block: Val<'k>, count| {
        let (scope, key) = scope.vector(&attention.keys, block, count);
        let added = scope.eval(attention.formula(None), &mask, &[index, &[key]].concat()).0;
        b.when(scope.any(!added.le(MASKED)), || b.set(found, block + 1));
    };
    b.when(blocks.gt(0), || probe(blocks - 1, Some(keys - (blocks - 1) * lanes)));
    b.when(b.get(found).eq(0), || {
        b.range(1, blocks, |back| b.when(b.get(found).eq(0), || probe(blocks - 1 - back, None)));
    });
    let found = b.get(found);
    found.eq(0).select(keys, (found * lanes).min(keys))
}
