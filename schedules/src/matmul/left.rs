//! The left operand of a CPU matmul. It is read in place if it is a strided view with the register
//! tiles' element type. Otherwise, as with the windows of a convolution, each block of rows is
//! gathered into scratch once for all its strips.

use std::ops::Range;

use anyshape_core::dim::unflatten;
use anyshape_core::{Cond, DType, Dim, Index};
use anyshape_graph::{Expr, NodeId, Op, Strides};
use anyshape_loops::{Buf, Val, Var};
use anyshape_targets::Word;

use super::Problem;
use crate::kernel::Job;
use crate::scope::{Scope, quotient};
use crate::tiles::{Operand, as_left_operand};

/// The most vectors in a row whose copy is unrolled.
const UNROLLED_VECTORS: i64 = 36;

/// The most values in an unrolled copy. Beside more work than that, a loop costs nothing but saves compile time.
const UNROLLED_VALUES: i64 = 4096;

pub enum Left {
    /// Read in place. The loop indices in the strides are those of the batch.
    Direct(Strides),
    Gathered(Gathered),
}

pub struct Gathered {
    /// The operand, or what it is a reshape of. Its axes from `inner` on make up one row.
    source: NodeId,
    inner: usize,
    /// Its axes from here on are copied as one run.
    run: usize,
    /// Whether a row is so short that loops over it would cost more than the copying.
    is_unrolled: bool,
    rows: Dim,
    /// The length of a row, if it is not a whole number of 32-bit words.
    ragged_end: Option<Dim>,
    into: Buf,
    stride: Dim,
    /// The number, among the rows of all matrices, of the first that `into` holds.
    holds: Var,
}

pub fn strides(job: Job<'_>) -> Option<Strides> {
    let all = job.graph.left_strides(job.group.head());
    all.into_iter().find(|strides| job.group.inputs.contains(&strides.base))
}

impl Left {
    pub fn has_strides(job: Job<'_>) -> bool {
        strides(job).is_some()
    }

    /// `height` is the most rows in a block.
    pub fn new(scope: &Scope<'_>, problem: &Problem, word: Word, height: i64) -> Self {
        let (job, graph, b) = (scope.kernel.job(), scope.kernel.graph, scope.builder());
        let left = graph[job.group.head()].args[0];
        let whole = |size: &Dim| scope.facts.proves(&size.modulo(word.parts()).equals(0));
        let readable = |it: &Strides| match (graph.dtype(left), word.left()) {
            (DType::F32, DType::F32) => true,
            (DType::U8, DType::U8) | (DType::BF16, DType::U16) => {
                it.col_step == 1 && whole(&it.row_step) && whole(&problem.depth)
            }
            _ => false,
        };
        if let Some(strides) = strides(job).filter(readable) {
            return Self::Direct(strides);
        }
        let unmerged = (matches!(graph[left].op, Op::Reshape(_))
            && scope.kernel.input(left).is_none())
        .then(|| graph[left].args[0])
        .and_then(|source| {
            let shape = graph.shape(source);
            Some((
                source,
                (0..shape.len())
                    .rfind(|&axis| shape[axis..].iter().product::<Dim>() == problem.depth)?,
            ))
        });
        let (source, inner) = unmerged.unwrap_or((left, graph.rank(left) - 1));
        let rank = graph.rank(source);
        // Where a tap has several vectors, it pays to test once whether it is inside the image.
        let is_long = graph.shape(source)[rank - 1].as_const() >= Some(2 * scope.kernel.lanes());
        let has_edge = |axis| edge(scope, source).is_some_and(|cond| varies(cond, axis..rank));
        let plain = |&axis: &usize| {
            job.irregularity_along(source, axis..rank) == 0 && !(is_long && has_edge(axis))
        };
        let run = (inner..rank - 1).find(plain).unwrap_or(rank - 1);
        // The slack takes the end of a row's last vector, and keeps the rows in different cache sets.
        let stride = problem.depth.ceil_div(16) * 16 + 16;
        let into = scope.kernel.scratch(word.left(), &stride * problem.rows.min(height));
        let [runs, length] =
            [inner..run, run..rank].map(|axes| graph.shape(source)[axes].iter().product::<Dim>());
        let vectors = (runs * length.ceil_div(scope.kernel.lanes())).as_const();
        let is_short = |count: i64| {
            count <= UNROLLED_VECTORS
                && count * job.size_of_first_vector(source, run..rank) <= UNROLLED_VALUES
        };
        Self::Gathered(Gathered {
            source,
            inner,
            run,
            is_unrolled: vectors.is_some_and(is_short),
            rows: problem.rows.clone(),
            ragged_end: (!whole(&problem.depth)).then(|| problem.depth.clone()),
            into,
            stride,
            holds: b.var(b.index(-1)),
        })
    }

    pub fn describe(&self) -> &'static str {
        if let Self::Direct(_) = self { "rows read in place" } else { "rows gathered" }
    }

    /// Makes these rows of a matrix readable. Gives where its row 0 would be, and the step along a row.
    pub fn block<'k>(
        &self,
        scope: &Scope<'k>,
        matrix: Val<'k>,
        [top, bottom]: [Val<'k>; 2],
    ) -> (Operand<'k>, Val<'k>) {
        let b = scope.builder();
        match self {
            Self::Direct(Strides { base, offset, row_step, col_step }) => {
                let buf = scope.kernel.input(*base).expect("found among the inputs");
                (
                    Operand { buf, offset: scope.int(offset), stride: scope.int(row_step) },
                    scope.int(col_step),
                )
            }
            Self::Gathered(gathered) => {
                let (before, stride) =
                    (matrix * scope.int(&gathered.rows), scope.int(&gathered.stride));
                b.when(b.get(gathered.holds).ne(before + top), || {
                    gathered.copy_rows(scope, [before + top, before + bottom]);
                    b.set(gathered.holds, before + top);
                });
                (Operand { buf: gathered.into, offset: -top * stride, stride }, b.index(1))
            }
        }
    }
}

impl Gathered {
    /// Copies these of the rows of all matrices. It walks along the innermost axis of the rows, so
    /// that finding a row takes no division.
    fn copy_rows<'k>(&self, scope: &Scope<'k>, [top, bottom]: [Val<'k>; 2]) {
        let (b, shape) = (scope.builder(), scope.kernel.graph.shape(self.source));
        let (length, lines) = match shape[..self.inner].split_last() {
            Some((length, lines)) => (length.clone(), lines),
            None => (Dim::ONE, &[][..]),
        };
        let width = scope.int(&length);
        b.range(quotient(top, width), quotient(bottom - 1, width) + 1, |line| {
            let ((scope, leading), start) = (scope.unravel(lines, line), line * width);
            b.range((top - start).max(0), (bottom - start).min(width), |position| {
                let (scope, at) = scope.at(&length, position);
                let to = (start - top + position) * scope.int(&self.stride);
                self.copy(&scope, [leading, vec![at]].concat()[..self.inner].to_vec(), to);
                if let Some(end) = &self.ragged_end {
                    let zeros = b.zero(b.element_type(self.into)).splat(4);
                    b.store(self.into, to + scope.int(end), zeros, None);
                }
            });
        });
    }

    /// Loops over `0..count`.
    fn repeat<'k>(&self, count: Val<'k>, body: impl Fn(Val<'k>)) {
        match count.as_const().filter(|_| self.is_unrolled) {
            Some(known) => (0..known.to_int() as i64).for_each(|n| body(count.builder.index(n))),
            None => count.builder.range(0, count, body),
        }
    }

    /// Copies all of the source that starts with `index`.
    fn copy<'k>(&self, scope: &Scope<'k>, index: Vec<Dim>, to: Val<'k>) {
        let (b, shape) = (scope.builder(), scope.kernel.graph.shape(self.source));
        let rest = &shape[index.len()..];
        if index.len() < self.run {
            let apart = scope.int(&rest[1..].iter().product());
            return self.repeat(scope.int(&rest[0]), |position| {
                let (scope, at) = scope.at(&rest[0], position);
                self.copy(&scope, [&index[..], &[at]].concat(), to + position * apart);
            });
        }
        // Whole vectors are stored, since what overshoots is overwritten by the next run.
        let (length, lanes) = (rest.iter().product::<Dim>(), scope.kernel.lanes());
        let element = |scope: &Scope<'k>, flat: Dim| {
            let value = scope.value(self.source, &[index.clone(), unflatten(&flat, rest)].concat());
            as_left_operand(value, b.element_type(self.into)).splat(scope.lanes())
        };
        // A vector of int8 is a quarter of a register. Four loads and then four stores can be
        // merged.
        let together = 4 / b.element_type(self.into).size() as i64;
        let run = |scope: &Scope<'k>| match length.as_const() {
            Some(count) if together == 4 && count % (together * lanes) == 0 => {
                self.repeat(b.index(count / (together * lanes)), |group| {
                    let vector = |n| scope.vector(&length, group * together + n, None);
                    let values = (0..together)
                        .map(vector)
                        .map(|(scope, flat)| (scope.first(), element(&scope, flat)));
                    for (first, value) in values.collect::<Vec<_>>() {
                        b.store(self.into, to + first, value, None);
                    }
                });
            }
            Some(count) if self.is_unrolled => {
                for first in (0..count).step_by(lanes as usize) {
                    let active = (count - first < lanes).then(|| b.index(count - first));
                    let (scope, flat) = scope.vector(&length, b.index(first / lanes), active);
                    // A store that crosses a cache line is slow, so a short run takes a short one.
                    let stored = ((count - first) as u64).next_power_of_two().max(4) as i64;
                    let mask =
                        (stored < lanes).then(|| b.first_lanes(b.index(stored), scope.lanes()));
                    b.store(self.into, to + first, element(&scope, flat), mask);
                }
            }
            _ => scope.each_vector(&length, |scope, flat| {
                b.store(self.into, to + scope.first(), element(scope, flat), None);
            }),
        };
        match self.edge_test(scope, &index) {
            Some(cond) => {
                let flag = scope.flag(&cond);
                b.branch(
                    flag,
                    || run(&scope.given(&cond, flag)),
                    || run(&scope.given(&!cond.clone(), flag)),
                );
            }
            None => run(scope),
        }
    }

    /// Whether a window's tap is inside the image, if that is the same for a whole run.
    fn edge_test(&self, scope: &Scope<'_>, index: &[Dim]) -> Option<Cond> {
        let rank = scope.kernel.graph.rank(self.source);
        let cond = edge(scope, self.source).filter(|cond| !varies(cond, index.len()..rank))?;
        Some(scope.facts.simplify_cond(&cond.map(&mut |dim| dim.at(index))))
    }
}

/// The condition under which an element of the computed `windows` lies inside the image.
fn edge<'k>(scope: &Scope<'k>, windows: NodeId) -> Option<&'k Cond> {
    match &scope.kernel.graph[windows].op {
        Op::Compute(Expr::If(cond, _), _) if scope.kernel.input(windows).is_none() => Some(cond),
        _ => None,
    }
}

fn varies(cond: &Cond, mut axes: Range<usize>) -> bool {
    axes.any(|axis| Dim::from(cond.clone()).has_index(Index::new(axis)))
}
