//! Finds the keys at either end whose softmax weight is exactly zero, so that attention can skip them.
//!
//! Nothing is assumed of the mask or the data. At run time the kernel bounds the query-key products
//! from the largest query and key, and evaluates the score expression at both ends of that
//! interval. Skipping then changes no bit of the result.

use anyshape_core::scalar::{Binary, Func, Unary};
use anyshape_core::{DType, Dim, Scalar};
use anyshape_graph::{Elementwise, Expr};
use anyshape_loops::Val;
use anyshape_loops::Var;
use anyshape_program::PANEL;

use super::{Attention, Problem};
use crate::scope::{Scope, quotient};

/// A score this low gets a softmax weight of zero if another score is above half of this value.
pub const MASKED: f64 = -1e30;

/// Two score expressions that bound the true score from either side. In them, the load of the
/// product stands for a bound on its magnitude. If the true score can be NaN, so is one of the two.
#[derive(Clone)]
pub struct ScoreBounds([Expr; 2]);

fn has_product(expr: &Expr) -> bool {
    let mut found = false;
    expr.visit(&mut |part| found |= matches!(part, Expr::Load(0, _)));
    found
}

/// Whether `score` adds to the scaled product or selects another value in its place, as a mask
/// does.
fn has_mask(score: &Expr) -> bool {
    let mut found = false;
    score.visit(&mut |part| {
        found |= matches!(part, Expr::If(..) | Expr::Map(Elementwise::Select, _))
            || matches!(part, Expr::Map(Elementwise::Binary(Binary::Add | Binary::Sub), _));
    });
    found
}

/// Interval arithmetic on `score`. `None` unless each operation on the product is monotonic or has
/// a bounded result.
fn bounds(score: &Expr) -> Option<[Expr; 2]> {
    let (function, parts) = match score {
        _ if !has_product(score) => return Some([score.clone(), score.clone()]),
        Expr::Load(..) => return Some([Expr::map(Unary::Neg, [score.clone()]), score.clone()]),
        Expr::If(cond, arms) => {
            let (then, otherwise) = (bounds(&arms[0])?, bounds(&arms[1])?);
            let end = |n: usize| Expr::choose(cond.clone(), then[n].clone(), otherwise[n].clone());
            return Some([0, 1].map(end));
        }
        Expr::Map(function, parts) => (*function, parts),
        _ => return None,
    };
    let mut args = parts.iter().map(bounds).collect::<Option<Vec<_>>>()?;
    let varies: Vec<bool> = parts.iter().map(has_product).collect();
    match (function, &varies[..]) {
        (Elementwise::Select, [false, ..]) | (Elementwise::Unary(Unary::Neg), _) => {}
        (Elementwise::Cast(to), _) if to.is_float() && !to.is_narrow() => {}
        (Elementwise::Binary(op), [true, false] | [false, true]) => {
            let fixed = usize::from(varies[0]);
            let by = || parts[fixed].clone();
            // Zero times infinity, and zero over zero, are NaN inside the interval but not at its
            // ends.
            let checked = match op {
                Binary::Add | Binary::Sub | Binary::Min | Binary::Max => by(),
                Binary::Mul => by() + (by() - by()),
                Binary::Div if fixed == 1 => by() * (by() / by()),
                _ => return None,
            };
            args[fixed] = [checked.clone(), checked];
        }
        (Elementwise::Func(Func::Tanh), _) if !has_cast(&parts[0]) => {
            let end = |n: usize| {
                let limit = || Expr::Const(Scalar::int(DType::F32, 2 * n as i128 - 1));
                // It is the limit, or NaN.
                let least = Expr::map(Binary::Min, [args[0][n].clone(), limit()]);
                Expr::map(Binary::Max, [least, limit()])
            };
            return Some([0, 1].map(end));
        }
        _ => return None,
    }
    Some([0, 1].map(|n| Expr::map(function, Vec::from_iter(args.iter().map(|it| it[n].clone())))))
}

/// Whether `expr` casts the product, which may then no longer be `f32`.
fn has_cast(expr: &Expr) -> bool {
    let mut found = false;
    expr.visit(&mut |part| {
        found |= matches!(part, Expr::Map(Elementwise::Cast(_), _)) && has_product(part);
    });
    found
}

impl ScoreBounds {
    /// `None` if `score` has no mask, or cannot be bounded.
    pub fn of(score: &Expr) -> Option<Self> {
        bounds(score).filter(|_| has_mask(score)).map(Self)
    }

    /// The two bounds on the score at `index`, if its product's magnitude is at most `bound`.
    pub fn at<'k>(
        &self,
        scope: &Scope<'k>,
        problem: &Problem<'_>,
        index: &[Dim],
        bound: Val<'k>,
    ) -> [Val<'k>; 2] {
        self.0.each_ref().map(|end| scope.eval(problem.formula(Some(bound)), end, index).0)
    }

    /// Widens `span`, a range of keys, to those that the query at `index` needs. `bound` is at least the
    /// magnitude of each of its products, or NaN if no key may be skipped.
    pub(super) fn widen<'k>(
        &self,
        scope: &Scope<'k>,
        attention: &Attention<'_>,
        index: &[Dim],
        bound: Val<'k>,
        span: [Var; 2],
    ) {
        let (b, lanes, keys) = (scope.builder(), scope.kernel.lanes(), scope.int(&attention.keys));
        let blocks = quotient(keys + (lanes - 1), b.index(lanes));
        // Calls `found` unless a vector of keys is masked, with whether one of them outweighs a masked one.
        let probe = |block: Val<'k>, count, found: &dyn Fn(Val<'k>)| {
            let (scope, key) = scope.vector(&attention.keys, block, count);
            let index = [index, &[attention.key_position(key)]].concat();
            let [x, y] = self.at(&scope, attention, &index, bound);
            b.when(scope.any(!(x.le(MASKED) & y.le(MASKED))), || {
                found(scope.any(x.ge(MASKED / 2.0) & y.ge(MASKED / 2.0)))
            });
        };
        // 0 while every key so far is masked, and -1 if none may be skipped. A query whose keys are all
        // masked averages them all.
        let end = b.var(b.index(0));
        b.when(blocks.gt(1) & bound.lt(f64::INFINITY) & !attention.has_holes(scope), || {
            let from_end = |block: Val<'k>, count| {
                probe(block, count, &|outweighs| b.set(end, outweighs.select(block + 1, -1)))
            };
            from_end(blocks - 1, Some(keys - (blocks - 1) * lanes));
            b.when(b.get(end).eq(0), || {
                b.range(1, blocks, |back| {
                    b.when(b.get(end).eq(0), || from_end(blocks - 1 - back, None))
                });
            });
        });
        let (end, may_skip) = (b.get(end), b.get(end).gt(0));
        b.set(span[1], b.get(span[1]).max(may_skip.select((end * lanes).min(keys), keys)));
        // The keys that are visited start at a pair of panels, as the widest register tile does.
        let aligned = |block: Val<'k>| (block * lanes) & (-2 * PANEL);
        let start = b.var(b.get(span[0]).min(may_skip.select(aligned(end - 1), 0)));
        b.range(0, quotient(b.get(start), b.index(lanes)), |block| {
            b.when((block * lanes).lt(b.get(start)), || {
                probe(block, None, &|_| b.set(start, aligned(block)))
            });
        });
        b.set(span[0], b.get(start));
    }
}
