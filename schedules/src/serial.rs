//! The CPU templates for scatter, scan and merge sort, in which one element depends on those before
//! it.

use anyshape_core::dim::{flatten, unflatten};
use anyshape_core::{DType, Dim};
use anyshape_graph::{Op, Physical};
use anyshape_loops::{Buf, Val};

use crate::kernel::{Summary, block_count};
use crate::scope::{Scope, share, split};
use crate::storage;

/// The scatter template. It has one task, since updates to one place must apply in order.
pub fn scatter(scope: &Scope<'_>) -> Summary {
    let (b, graph, node) = (scope.builder(), scope.kernel.graph, scope.kernel.group.root());
    let (Op::Scatter(combine), &[data, indices, updates]) =
        (&graph[node].op, &graph[node].args[..])
    else {
        unreachable!("scheduled for scatters only")
    };
    let (ty, listed) = (graph.ty(node), graph.shape(indices));
    let (addressed, slice) = ty.shape.split_at(ty.shape.len() + 1 - graph.rank(updates));
    b.tasks(|_| {
        each_element(scope, &ty.shape, |scope, index| scope.put(index, scope.value(data, index)));
        b.long_range(scope.int(&listed[0]), |number| {
            let (mut scope, number) = scope.at(&listed[0], number);
            let mut place = Vec::new();
            for (axis, size) in addressed.iter().enumerate() {
                let found = scope.value(indices, &[number.clone(), axis.into()]);
                let (inner, index) = scope.at(size, scope.check_index(node, found, size, true));
                scope = inner;
                place.push(index);
            }
            each_element(&scope, slice, |scope, rest| {
                let index = [&place, rest].concat();
                let update = scope.value(updates, &[std::slice::from_ref(&number), rest].concat());
                let combined = combine.map(|op| {
                    let bits = scope.load(scope.kernel.outputs[0], &flatten(&index, &ty.shape));
                    storage::widen(bits, ty.dtype).binary(op, update)
                });
                scope.put(&index, combined.unwrap_or(update));
            });
        });
    });
    Summary {
        schedule: "a copy, then each update in order".into(),
        tasks: Dim::ONE,
        work: Dim::ZERO,
    }
}

fn each_element<'k>(scope: &Scope<'k>, shape: &[Dim], body: impl Fn(&Scope<'k>, &[Dim])) {
    match shape.iter().product::<Dim>() {
        count if count == 1 => body(scope, &vec![Dim::ZERO; shape.len()]),
        count => scope.each_vector(&count, |scope, flat| body(scope, &unflatten(&flat, shape))),
    }
}

/// A task for each row. `body` gets the row's index and its length.
pub fn each_row<'k>(
    scope: &Scope<'k>,
    steps: i64,
    body: impl FnOnce(&Scope<'k>, &[Dim], &Dim),
) -> Summary {
    let mut outer = scope.kernel.graph.shape(scope.kernel.group.root());
    let length = outer.pop().expect("the operator has an axis");
    scope.builder().tasks(|task| {
        let (scope, leading) = scope.unravel(&outer, task);
        body(&scope, &leading, &length);
    });
    let tasks: Dim = outer.iter().product();
    Summary { schedule: "a row at a time, in order".into(), work: &tasks * length * steps, tasks }
}

/// The types of a scan's elements and of its running total. A scan is bound by latency or by memory,
/// so the wider total is free.
fn scan_types(scope: &Scope<'_>) -> (DType, DType) {
    let dtype = scope.kernel.graph.dtype(scope.kernel.group.root()).widened();
    (dtype, if dtype.is_float() { DType::F64 } else { dtype })
}

/// A scan down columns. A task takes a run of them, with vectors along the run.
pub fn outer_scan(scope: &Scope<'_>) -> Summary {
    /// The most vectors in a run. Their totals stay in the first-level cache.
    const RUN: i64 = 128;
    let (b, kernel, node) = (scope.builder(), scope.kernel, scope.kernel.group.root());
    let Op::Physical(Physical::OuterScan(op, axis)) = kernel.graph[node].op else {
        unreachable!("scheduled for outer scans only")
    };
    let (shape, (dtype, wide), lanes) =
        (kernel.graph.shape(node), scan_types(scope), kernel.lanes());
    let (outer, length, inner) = (&shape[..axis], &shape[axis], &shape[axis + 1..]);
    let [matrices, cols] = [outer, inner].map(|sizes| sizes.iter().product::<Dim>());
    let (vectors, totals) = (cols.ceil_div(lanes), kernel.scratch(wide, RUN * lanes));
    let runs = block_count(&vectors, RUN, &matrices);
    b.tasks(|task| {
        let [matrix, run] = split(task, &[scope.int(&matrices), kernel.size(&runs)])[..] else {
            return;
        };
        let edge = |run| share(run, kernel.size(&runs), scope.int(&vectors)) * lanes;
        let span = [edge(run), edge(run + 1).min(scope.int(&cols))];
        let (scope, leading) = scope.unravel(outer, matrix);
        let identity = b.constant(op.identity(wide).expect("the graph was verified"));
        scope.vectors(&cols, span, |scope, _| {
            b.store(totals, scope.first() - span[0], identity.splat(scope.lanes()), None);
        });
        b.long_range(scope.int(length), |position| {
            let (scope, at) = scope.at(length, position);
            scope.vectors(&cols, span, |scope, col| {
                let index = [&leading, std::slice::from_ref(&at), &unflatten(&col, inner)].concat();
                let term = scope.value(kernel.graph[node].args[0], &index).cast(wide);
                let held = scope.first() - span[0];
                let next = b.load(totals, held, scope.lanes(), None).binary(op, term);
                b.store(totals, held, next, None);
                scope.put(&index, next.cast(dtype));
            });
        });
    });
    let work = shape.iter().product::<Dim>() * 6;
    Summary { schedule: "vectors of columns, in order".into(), tasks: matrices * runs, work }
}

pub fn scan(scope: &Scope<'_>) -> Summary {
    let (b, graph, node) = (scope.builder(), scope.kernel.graph, scope.kernel.group.root());
    let Op::Scan(op) = graph[node].op else { unreachable!("scheduled for scans only") };
    let (dtype, wide) = scan_types(scope);
    each_row(scope, 32, |scope, leading, length| {
        let total = b.var(b.constant(op.identity(wide).expect("the graph was verified")));
        b.long_range(scope.int(length), |position| {
            let (scope, at) = scope.at(length, position);
            let index = [leading, &[at]].concat();
            let next = b.get(total).binary(op, scope.value(graph[node].args[0], &index).cast(wide));
            b.set(total, next);
            scope.put(&index, next.cast(dtype));
        });
    })
}

/// A bottom-up merge sort, which is stable. Each round moves the positions between two halves of
/// one scratch buffer.
pub fn sort(scope: &Scope<'_>) -> Summary {
    let (b, graph, node) = (scope.builder(), scope.kernel.graph, scope.kernel.group.root());
    let Op::Sort { descending } = graph[node].op else { unreachable!("scheduled for sorts only") };
    let arg = graph[node].args[0];
    each_row(scope, 1024, |scope, leading, length| {
        let keys = scope.kernel.scratch(graph.dtype(arg).widened(), length);
        let order = scope.kernel.scratch(DType::I64, length * 2);
        let count = scope.int(length);
        scope.each_vector(length, |scope, at| {
            scope.store(
                keys,
                &at,
                scope.value(arg, &[leading, std::slice::from_ref(&at)].concat()),
            );
            scope.store(order, &at, scope.int(&at));
        });
        let source = b.var(b.index(0));
        b.range(0, 62, |round| {
            let run = b.index(1) << round;
            b.when(run.lt(count), || {
                let from = b.get(source);
                b.range(0, ((count - 1) >> (round + 1)) + 1, |pair| {
                    let edges = [0, 1, 2].map(|n| ((pair * 2 + n) * run).min(count));
                    merge([keys, order], [from, count - from], edges, descending);
                });
                b.set(source, count - from);
            });
        });
        put_positions(scope, (leading, length), order, b.get(source));
    })
}

/// Writes a row of a sort's result from `order`, where it begins at `start`.
pub fn put_positions<'k>(
    scope: &Scope<'k>,
    (leading, length): (&[Dim], &Dim),
    order: Buf,
    start: Val<'k>,
) {
    scope.each_vector(length, |scope, at| {
        let positions =
            scope.builder().load(order, start + scope.first(), scope.lanes(), scope.mask);
        scope.put(&[leading, &[at]].concat(), positions);
    });
}

/// Whether `a` comes strictly before `b`. NaN is the greatest.
pub fn sorts_before<'k>(a: Val<'k>, b: Val<'k>, descending: bool) -> Val<'k> {
    let (low, high) = if descending { (b, a) } else { (a, b) };
    low.lt(high) | high.is_nan() & !low.is_nan()
}

fn merge<'k>(
    [keys, order]: [Buf; 2],
    [from, to]: [Val<'k>; 2],
    [start, middle, end]: [Val<'k>; 3],
    descending: bool,
) {
    let b = start.builder;
    let next_left = b.var(start);
    b.range(start, end, |slot| {
        let left = b.get(next_left);
        let right = middle + slot - left;
        // A run that is used up is read at a place that exists, and its element is not taken.
        let [x, y] = [left, right].map(|at| b.load(order, from + at.min(end - 1), 1, None));
        let [key_x, key_y] = [x, y].map(|position| b.load(keys, position, 1, None));
        let overtakes = sorts_before(key_y, key_x, descending);
        let takes_right = right.lt(end) & (left.ge(middle) | overtakes);
        b.store(order, to + slot, takes_right.select(y, x), None);
        b.set(next_left, takes_right.select(left, left + 1));
    });
}
