//! Scatter, with the updates to one place applied in order however the threads are scheduled.
//!
//! The first two phases find the earliest and the latest update of each place. In the third, each
//! element of the result looks at those two and, if updates are combined, at the ones between.

use anyshape_ir::DType;
use anyshape_ir::Dim;
use anyshape_ir::dim::unflatten;
use anyshape_ir::graph::Op;
use anyshape_ir::loops::{Builder, GpuStmt};
use anyshape_ir::program::PHASE;

use super::{each_position, summary};
use crate::element::rounded;
use crate::kernel::Summary;
use crate::scope::{Scope, split};

pub fn scatter(scope: &Scope<'_>) -> Summary {
    let (b, kernel, graph) = (scope.builder(), scope.kernel, scope.kernel.graph);
    let node = kernel.group.root();
    let (&Op::Scatter(combine), &[data, indices, updates]) =
        (&graph[node].op, &graph[node].args[..])
    else {
        unreachable!("scheduled for scatters only")
    };
    let (ty, listed) = (graph.ty(node), graph.shape(indices).swap_remove(0));
    let (addressed, slice) = ty.shape.split_at(ty.shape.len() + 1 - graph.rank(updates));
    let [places, each] = [addressed, slice].map(|sizes| sizes.iter().product::<Dim>());
    let latest = kernel.scratch(DType::I64, &places);
    // The earliest is negated, so that one kind of atomic finds both.
    let ordered = combine
        .map(|op| (op, kernel.scratch(DType::I64, &places), kernel.scratch(DType::I64, &listed)));
    let (phase, mut tasks) = (kernel.phase(3), [Dim::ZERO; 3]);

    b.tasks(|block| {
        b.when(phase.eq(0), || {
            tasks[0] = each_position(scope, block, &places, |place| {
                b.store(latest, place, b.index(-1), None);
                ordered.inspect(|&(_, earliest, _)| {
                    b.store(earliest, place, b.index(-i64::MAX), None)
                });
            });
        });
        b.when(phase.eq(1), || {
            tasks[1] = each_position(scope, block, &listed, |number| {
                let (scope, at) = scope.at(&listed, number);
                let (mut place, mut is_valid) = (b.index(0), b.constant(true));
                for (axis, size) in addressed.iter().enumerate() {
                    let found = scope.value(indices, &[at.clone(), axis.into()]);
                    let index = scope.check_index(node, found, size, true);
                    is_valid = is_valid & !scope.is_outside(index, size);
                    place = place * scope.int(size) + index;
                }
                let raise =
                    |buf, value| b.gpu(GpuStmt::Raise(Builder::access(buf, place, 1, None), value));
                b.when(is_valid, || raise(latest, number.id));
                if let Some((_, earliest, targets)) = ordered {
                    b.store(targets, number, is_valid.select(place, -1), None);
                    b.when(is_valid, || raise(earliest, (-number).id));
                }
            });
        });
        b.when(phase.eq(2), || {
            tasks[2] = each_position(scope, block, &ty.count(), |position| {
                let [place, within] = split(position, &[&places, &each].map(|n| scope.int(n)))[..]
                else {
                    return;
                };
                let (scope, outer) = scope.at(&places, place);
                let (scope, inner) = scope.at(&each, within);
                let rest = unflatten(&inner, slice);
                let index = [unflatten(&outer, addressed), rest.clone()].concat();
                let (value, last) =
                    (b.var(scope.value(data, &index)), b.load(latest, place, 1, None));
                let update = |number| {
                    let (scope, at) = scope.at(&listed, number);
                    scope.value(updates, &[&[at], &rest[..]].concat())
                };
                match ordered {
                    None => b.when(last.ge(0), || b.set(value, update(last))),
                    Some((op, earliest, targets)) => {
                        b.range(-b.load(earliest, place, 1, None), last + 1, |number| {
                            b.when(b.load(targets, number, 1, None).eq(place), || {
                                b.set(
                                    value,
                                    rounded(b.get(value).binary(op, update(number)), ty.dtype),
                                );
                            });
                        })
                    }
                }
                scope.put(&index, b.get(value));
            });
        });
    });
    let ([first, second, third], number) = (tasks, Dim::from(PHASE));
    let tasks = Dim::select(number.equals(0), first, Dim::select(number.equals(1), second, third));
    summary("each place finds its updates, and applies them in order", tasks)
}
