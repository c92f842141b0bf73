//! The GPU template for scatter. Updates to one place apply in order, however the threads are
//! scheduled.
//!
//! If updates replace, the first phases find the latest update of each place. If they combine, the
//! first phases sort them by place. In the last phase, each element of the result applies its own
//! updates.

use anyshape_core::dim::unflatten;
use anyshape_core::scalar::Binary;
use anyshape_core::{DType, Dim};
use anyshape_graph::{NodeId, Op};
use anyshape_loops::{Builder, GpuStmt, Val};
use anyshape_program::PHASE;

use super::sort::Sorter;
use super::{THREADS, each_position, summary};
use crate::element::rounded;
use crate::kernel::Summary;
use crate::scope::{Scope, split};

struct Scatter<'a, 'k> {
    scope: &'a Scope<'k>,
    node: NodeId,
    /// How many updates there are.
    listed: Dim,
    /// The axes that indices address, and those of one update.
    addressed: Vec<Dim>,
    slice: Vec<Dim>,
    places: Dim,
}

pub fn scatter(scope: &Scope<'_>) -> Summary {
    let (graph, node) = (scope.kernel.graph, scope.kernel.group.root());
    let (&Op::Scatter(combine), &[_, indices, updates]) = (&graph[node].op, &graph[node].args[..])
    else {
        unreachable!("scheduled for scatters only")
    };
    let mut addressed = graph.shape(node);
    let slice = addressed.split_off(addressed.len() + 1 - graph.rank(updates));
    let (listed, places) = (graph.shape(indices).swap_remove(0), addressed.iter().product());
    let scatter = Scatter { scope, node, listed, addressed, slice, places };
    combine.map_or_else(|| scatter.replace(), |op| scatter.combine(op))
}

impl<'k> Scatter<'_, 'k> {
    fn replace(&self) -> Summary {
        let (scope, b) = (self.scope, self.scope.builder());
        let (latest, phase) =
            (scope.kernel.scratch(DType::I64, &self.places), scope.kernel.phase(3));
        b.tasks(|block| {
            b.when(phase.eq(0), || {
                each_position(scope, block, &self.places, |place| {
                    b.store(latest, place, b.index(-1), None)
                });
            });
            b.when(phase.eq(1), || {
                each_position(scope, block, &self.listed, |number| {
                    let place = self.place_of(number);
                    b.when(place.ge(0), || {
                        b.gpu(GpuStmt::Raise(Builder::access(latest, place, 1, None), number.id))
                    });
                });
            });
            b.when(phase.eq(2), || {
                let own = |place| {
                    let last = b.load(latest, place, 1, None);
                    [last.max(0), last + 1]
                };
                self.apply(block, own, |number| number, |_, update| update);
            });
        });
        let earlier = Dim::select(Dim::from(PHASE).equals(0), &self.places, &self.listed);
        summary("each place finds its latest update", self.tasks(2.into(), earlier))
    }

    fn combine(&self, op: Binary) -> Summary {
        let (scope, b, dtype) =
            (self.scope, self.scope.builder(), self.scope.kernel.graph.dtype(self.node));
        let (sorter, row) =
            (Sorter::new(scope, DType::I64, [&Dim::ONE, &self.listed], false), b.index(0));
        let (phase, merges) = (scope.kernel.phase(&sorter.merges + 2), scope.int(&sorter.merges));
        b.tasks(|block| {
            let sort = |number| {
                let to = sorter.after(phase, row);
                b.branch(
                    phase.eq(0),
                    || to.set(number, [self.place_of(number), number]),
                    || {
                        let (place, element) = sorter.merge(phase, row, number);
                        to.set(place, element);
                    },
                );
            };
            b.branch(
                phase.le(merges),
                || _ = each_position(scope, block, &self.listed, sort),
                || {
                    let sorted = sorter.after(merges, row);
                    let own = |place: Val<'k>| {
                        [place, place + 1].map(|key| sorted.count_below(scope, key))
                    };
                    self.apply(
                        block,
                        own,
                        |at| sorted.get(at)[1],
                        |value, update| rounded(value.binary(op, update), dtype),
                    );
                },
            );
        });
        summary(
            "sorts the updates by place, and applies them in order",
            self.tasks(&sorter.merges + 1, self.listed.clone()),
        )
    }

    /// The number of blocks in each phase. The phases before number `last` need `earlier` threads.
    fn tasks(&self, last: Dim, earlier: Dim) -> Dim {
        let elements = self.scope.kernel.graph.ty(self.node).count();
        Dim::select(Dim::from(PHASE).equals(last), elements, earlier).ceil_div(THREADS)
    }

    /// Where the update with this number goes. If that is out of range, the call fails and it is -1.
    fn place_of(&self, number: Val<'k>) -> Val<'k> {
        let (b, (scope, at)) = (number.builder, self.scope.at(&self.listed, number));
        let (mut place, mut is_valid) = (b.index(0), b.constant(true));
        for (axis, size) in self.addressed.iter().enumerate() {
            let found =
                scope.value(scope.kernel.graph[self.node].args[1], &[at.clone(), axis.into()]);
            let index = scope.check_index(self.node, found, size, true);
            is_valid = is_valid & !scope.is_outside(index, size);
            place = place * scope.int(size) + index;
        }
        is_valid.select(place, -1)
    }

    /// The last phase. `own` gives a place's range of entries, and `number` gives the update that
    /// an entry names.
    fn apply(
        &self,
        block: Val<'k>,
        own: impl FnOnce(Val<'k>) -> [Val<'k>; 2],
        number: impl FnOnce(Val<'k>) -> Val<'k>,
        combine: impl FnOnce(Val<'k>, Val<'k>) -> Val<'k>,
    ) {
        let (scope, b, args) =
            (self.scope, block.builder, &self.scope.kernel.graph[self.node].args);
        let each: Dim = self.slice.iter().product();
        each_position(scope, block, &(&self.places * &each), |position| {
            let [place, within] = split(position, &[&self.places, &each].map(|n| scope.int(n)))[..]
            else {
                return;
            };
            let (scope, outer) = scope.at(&self.places, place);
            let (scope, inner) = scope.at(&each, within);
            let rest = unflatten(&inner, &self.slice);
            let index = [unflatten(&outer, &self.addressed), rest.clone()].concat();
            let (value, [start, end]) = (b.var(scope.value(args[0], &index)), own(place));
            b.range(start, end, |at| {
                let (scope, listed) = scope.at(&self.listed, number(at));
                b.set(
                    value,
                    combine(b.get(value), scope.value(args[2], &[&[listed], &rest[..]].concat())),
                );
            });
            scope.put(&index, b.get(value));
        });
    }
}
