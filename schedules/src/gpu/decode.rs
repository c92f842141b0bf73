//! GPU attention for one or two queries, as in a language model's decoding step. A thread block has
//! one query of one head. Its threads form small teams, which divide the keys and read them from
//! global memory.
//!
//! With many keys and few heads, the keys are split between blocks too, and a second phase joins
//! their results.

use anyshape_core::{DType, Dim};
use anyshape_loops::{Buf, Val, Var};
use anyshape_program::PHASE;

use super::attention::{exp2_int, headroom, pairwise};
use super::compute::each_vector;
use super::tile::{Layout, Spot, Tile};
use super::{Case, ENOUGH_BLOCKS, LANES, THREADS, Team, Variants, summary};
use crate::attention::Problem;
use crate::kernel::Summary;
use crate::math;
use crate::scope::{Scope, quotient, split};

/// With at most this many queries, a tile would be nearly empty and one block would visit all the
/// keys.
const FEW_QUERIES: i64 = 2;

/// The threads that share a key and its value. Each holds its part of a head in registers.
const TEAM: i64 = 8;
const TEAMS: i64 = THREADS / TEAM;
const WIDEST_HEAD: i64 = 256;

/// The elements of keys and values that a thread loads at once.
const AT_ONCE: i64 = 64;

/// The fewest keys that are worth a block of their own, and the phase that follows.
const KEYS_PER_PART: i64 = 128;

pub fn schedule(variants: &mut Variants<'_>, problem: &Problem<'_>) {
    let (Some(depth @ 1..=WIDEST_HEAD), Some(width @ 1..=WIDEST_HEAD)) =
        (problem.depth.as_const(), problem.width.as_const())
    else {
        return;
    };
    // The vector length must divide the sizes of both a key and a value.
    let vectors_along = (1i64 << (depth | width).trailing_zeros()).into();
    let case = Case {
        when: problem.queries.le(FEW_QUERIES),
        vectors_along,
        lanes: Some(LANES),
        ..Case::always(THREADS)
    };
    variants.add(case, |scope| write(scope, problem, [depth, width]));
}

/// The partial results that each part of the keys leaves for the second phase.
#[derive(Clone, Copy)]
struct Partial {
    sums: Buf,
    peaks: Buf,
    totals: Buf,
}

fn write(scope: &Scope<'_>, problem: &Problem<'_>, head: [i64; 2]) -> Summary {
    let (b, kernel, lanes) = (scope.builder(), scope.kernel, scope.kernel.lanes());
    let rows = [&problem.batch[..], std::slice::from_ref(&problem.queries)].concat();
    let count: Dim = rows.iter().product();
    let parts = Dim::from(2 * ENOUGH_BLOCKS)
        .floor_div(count.max(1))
        .min(problem.keys.floor_div(KEYS_PER_PART))
        .max(1);
    let [sums, peaks, totals] =
        [head[1], 1, 1].map(|each| kernel.scratch(DType::F32, &count * &parts * each));
    let (is_first, mut finishers) = (kernel.phase(parts.min(2)).eq(0), Dim::ZERO);

    b.tasks(|task| {
        let first_phase = || {
            let [row, part] = split(task, &[&count, &parts].map(|n| kernel.size(n)))[..] else {
                return;
            };
            let ((scope, index), each) =
                (scope.unravel(&rows, row), kernel.size(&problem.keys.ceil_div(&parts)));
            let query = Query::new(&scope, problem, &index, head);
            query.visit_keys([part * each, (part * each + each).min(kernel.size(&problem.keys))]);
            let (shares, [peak, total]) = query.publish();
            let thread = b.thread();
            b.when(thread.lt(head[1] / lanes), || {
                let (scope, col) = scope.vector(&problem.width, thread, None);
                let share = |team| {
                    shares.load(Spot([b.index(0), thread * lanes], [team, 0]), scope.lanes())
                };
                let sum = pairwise((0..TEAMS).map(share).collect(), |x, y| x + y);
                let index = [&index[..], &[col]].concat();
                let finish =
                    || scope.finish(&index, problem.normalized(&scope, &index, sum, total));
                b.branch(kernel.size(&parts).eq(1), finish, || {
                    b.store(sums, task * head[1] + thread * lanes, sum, None);
                    b.store(peaks, task, peak, Some(thread.eq(0)));
                    b.store(totals, task, total, Some(thread.eq(0)));
                });
            });
        };
        b.branch(is_first, first_phase, || {
            finishers = join(scope, problem, task, Partial { sums, peaks, totals }, &parts)
        });
    });
    let tasks = Dim::select(Dim::from(PHASE).equals(0), count * parts, finishers);
    summary("a block for each query; split if keys are many", tasks)
}

/// The factor that rescales weights from the maximum score `peak` to `higher`. While every key is
/// masked it must be 0, not `exp(-inf + inf)`.
fn decay<'k>(peak: Val<'k>, higher: Val<'k>) -> Val<'k> {
    math::exp_nonpositive(peak - higher.at_least(f64::from(f32::MIN)))
}

/// The second phase, which joins the parts with a thread for each vector of the result. Returns the
/// number of blocks.
fn join<'k>(
    scope: &Scope<'k>,
    problem: &Problem<'_>,
    block: Val<'k>,
    partial: Partial,
    parts: &Dim,
) -> Dim {
    const AT_ONCE: i64 = 8;
    let (b, shape) = (scope.builder(), scope.kernel.graph.shape(scope.kernel.group.head()));
    each_vector(scope, block, &shape, shape.len() - 1, |scope, index| {
        let [row @ .., col] = &index[..] else { unreachable!("the result is a matrix") };
        let first = row.iter().zip(&shape).fold(Dim::ZERO, |at, (i, size)| at * size + i) * parts;
        let running = Running::new(scope, 1);
        b.range(0, scope.int(&parts.ceil_div(AT_ONCE)), |turn| {
            let part = |n: i64| {
                let exists = (turn * AT_ONCE + n).lt(scope.int(parts));
                let (scope, part) = scope.guarded(exists).at(parts, turn * AT_ONCE + n);
                let at = &first + part;
                let [peak, total] = [partial.peaks, partial.totals].map(|buf| scope.load(buf, &at));
                let sums = vec![scope.load(partial.sums, &(at * &problem.width + col))];
                Term { score: exists.select(peak, f64::NEG_INFINITY), total, sums }
            };
            running.add((0..AT_ONCE).map(part).collect());
        });
        scope.finish(
            &index,
            problem.normalized(scope, &index, b.get(running.sums[0]), b.get(running.total)),
        );
    })
}

/// A weighted sum of values and the total of its weights, as if the greatest score were `score`.
struct Term<'k> {
    score: Val<'k>,
    total: Val<'k>,
    sums: Vec<Val<'k>>,
}

/// The online softmax: a running sum of [`Term`]s.
struct Running {
    peak: Var,
    total: Var,
    sums: Vec<Var>,
}

impl Running {
    fn new(scope: &Scope<'_>, vectors: i64) -> Self {
        let b = scope.builder();
        let [peak, total] = [f32::NEG_INFINITY, 0.0].map(|start| b.var(b.constant(start)));
        let zero = b.zero(DType::F32).splat(scope.kernel.target.lanes);
        Self { peak, total, sums: (0..vectors).map(|_| b.var(zero)).collect() }
    }

    fn add(&self, terms: Vec<Term<'_>>) {
        let b = terms[0].score.builder;
        // The maximum skips a NaN, which makes the total NaN anyway.
        let peak = terms.iter().fold(b.get(self.peak), |peak, term| peak.max_number(term.score));
        let factor = decay(b.get(self.peak), peak);
        let all = || self.sums.iter().copied().chain([self.total]);
        all().for_each(|var| b.set(var, b.get(var) * factor));
        b.set(self.peak, peak);
        for Term { score, total, sums } in terms {
            let weight = decay(score, peak);
            all()
                .zip(sums.into_iter().chain([total]))
                .for_each(|(var, x)| b.set(var, x.fma(weight, b.get(var))));
        }
    }
}

/// One team's view of a query.
struct Query<'a, 'k> {
    scope: &'a Scope<'k>,
    problem: &'a Problem<'a>,
    index: &'a [Dim],
    /// The sizes of a key and of a value.
    head: [i64; 2],
    team: Team<'k>,
    running: Running,
}

impl<'a, 'k> Query<'a, 'k> {
    fn new(
        scope: &'a Scope<'k>,
        problem: &'a Problem<'a>,
        index: &'a [Dim],
        head: [i64; 2],
    ) -> Self {
        let each = TEAM * scope.kernel.lanes();
        let running = Running::new(scope, (head[1] + each - 1) / each);
        Self { scope, problem, index, head, team: Team::new(scope, TEAM), running }
    }

    /// The number of each of this thread's vectors along an axis of `size`, and whether it exists.
    fn share(&self, size: i64) -> impl Iterator<Item = [Val<'k>; 2]> {
        let (vectors, member) = (size / self.scope.kernel.lanes(), self.team.member());
        let share = move |first| {
            [
                member + first,
                member.builder.constant(first + TEAM <= vectors) | member.lt(vectors - first),
            ]
        };
        (0..vectors).step_by(TEAM as usize).map(share)
    }

    /// This thread's vectors of an operand. Those that do not exist are zero.
    fn vectors(
        &self,
        scope: &Scope<'k>,
        operand: usize,
        at: impl Fn(Dim) -> [Dim; 2],
    ) -> Vec<Val<'k>> {
        let (size, batch) = (self.head[operand / 2], &self.index[..self.problem.batch.len()]);
        let vector = |[number, exists]: [Val<'k>; 2]| {
            let (scope, index) = scope.guarded(exists).vector(&size.into(), number, None);
            let value = scope
                .value(self.problem.operands[operand], &[batch, &at(index)].concat())
                .splat(scope.lanes());
            scope.guard.map_or(value, |guard| guard.select(value, 0.0))
        };
        self.share(size).map(vector).collect()
    }

    fn visit_keys(&self, [start, end]: [Val<'k>; 2]) {
        let (b, problem) = (self.scope.builder(), self.problem);
        let ours = self.vectors(self.scope, 0, |k| [self.index[problem.batch.len()].clone(), k]);
        let weight = exp2_int(headroom(self.scope, problem));
        let at_once = (AT_ONCE * TEAM / (self.head[0] + self.head[1])).clamp(1, 4);
        b.range(
            0,
            quotient((end - start).max(0) + (at_once * TEAMS - 1), b.index(at_once * TEAMS)),
            |round| {
                let load = |n: i64| {
                    let number = start + (round * at_once + n) * TEAMS + self.team.number();
                    let (scope, key) = self.scope.guarded(number.lt(end)).at(&problem.keys, number);
                    let (theirs, sums) = (
                        self.vectors(&scope, 1, |k| [k, key.clone()]),
                        self.vectors(&scope, 2, |col| [key.clone(), col]),
                    );
                    (scope, key, number.lt(end), theirs, sums)
                };
                let loaded: Vec<_> = (0..at_once).map(load).collect();
                let terms = loaded.into_iter().map(|(scope, key, exists, theirs, sums)| {
                    let dot = ours
                        .iter()
                        .zip(theirs)
                        .fold(b.zero(DType::F32), |dot, (x, y)| x.fma(y, dot));
                    let product = self.team.combine(
                        &scope,
                        dot.across_lanes(|x, y| x + y).lane(0),
                        |x, y| x + y,
                    );
                    let score = scope
                        .eval(
                            problem.formula(Some(product)),
                            problem.score,
                            &[self.index, &[key]].concat(),
                        )
                        .0;
                    Term {
                        score: exists.select(score, f64::NEG_INFINITY),
                        total: weight,
                        sums: sums.into_iter().map(|value| value * weight).collect(),
                    }
                });
                self.running.add(terms.collect());
            },
        );
    }

    /// Rescales the teams to one maximum score. Returns a row of sums from each team, that maximum
    /// and the total weight.
    fn publish(&self) -> (Tile<'k>, [Val<'k>; 2]) {
        let (b, scope, block) = (self.scope.builder(), self.scope, Team::new(self.scope, THREADS));
        let peak = block.combine(scope, b.get(self.running.peak), Val::max_number);
        let factor = decay(b.get(self.running.peak), peak);
        let shares = Tile::new(scope, DType::F32, [TEAMS, self.head[1]], (1, Layout::Padded(0)), 1);
        for ([number, exists], &sum) in self.share(self.head[1]).zip(&self.running.sums) {
            let spot = Spot([self.team.number(), number * scope.kernel.lanes()], [0, 0]);
            b.when(exists, || shares.store(spot, b.get(sum) * factor));
        }
        // The barriers in `combine` also make the stored rows visible.
        let own = self.team.member().eq(0).select(b.get(self.running.total) * factor, 0.0);
        (shares, [peak, block.combine(scope, own, |x, y| x + y)])
    }
}
