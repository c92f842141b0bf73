//! Attention on packed tokens. A task works on one item: it counts queries and keys from the item's first
//! token, so its sums have the order that they have alone, and scores them at their padded positions.

use anyshape_core::Dim;
use anyshape_graph::{NodeId, Op, Tokens};
use anyshape_loops::Val;

use super::Problem;
use crate::scope::Scope;

/// One item of packed tokens. Its dims are loop indices.
#[derive(Clone)]
pub struct Item {
    /// The number of its first token.
    start: Dim,
    /// The position of its first token, and the number of padded positions between its tokens.
    first: Dim,
    holes: Dim,
    /// The padded length.
    seq: Dim,
    /// The size of the first axis of a packed operand, which is a part of the scores' first axis.
    groups: Dim,
    positions: NodeId,
    has_queries: bool,
}

impl Item {
    fn position<'k>(&self, scope: &Scope<'k>, token: &Dim) -> Val<'k> {
        scope.value(self.positions, &[&self.start + token])
    }
}

impl Problem<'_> {
    /// If the tokens are packed, narrows the problem to the item at `leading`, an index of the scores.
    pub fn enter_item<'k>(&mut self, scope: &Scope<'k>, leading: &[Dim]) -> Scope<'k> {
        let (graph, node) = (scope.kernel.graph, &scope.kernel.graph[self.node]);
        let Op::Attention { packing: Some(packing), .. } = &node.op else { return scope.clone() };
        let (tokens, groups) = (Tokens::of(&node.args), graph.shape(node.args[1]).swap_remove(0));
        let number = leading
            .first()
            .map_or(Dim::ZERO, |first| scope.facts.simplify(&first.floor_div(&groups)));
        let [start, end] = [0, 1].map(|next| scope.value(tokens.starts, &[&number + next]));
        let (b, count, seq) = (scope.builder(), graph.ty(tokens.items).count(), self.keys.clone());
        let (scope, keys) = scope.at(&(&seq + 1), end - start);
        let (scope, from) = scope.at(&(count + 1), start);
        let mut item = Item {
            start: from,
            first: Dim::ZERO,
            holes: Dim::ZERO,
            seq,
            groups,
            positions: tokens.positions,
            has_queries: packing.has_queries,
        };
        let ends = [0, -1].map(|end| b.var(b.index(end)));
        b.when(end.gt(start), || {
            let inner = scope.clone();
            ends.iter()
                .zip([Dim::ZERO, &keys - 1])
                .for_each(|(&end, token)| b.set(end, item.position(&inner, &token)));
        });
        let [first, last] = ends.map(|end| b.get(end));
        let (scope, first_position) = scope.at(&(&item.seq + 1), first);
        let (scope, holes) = scope.at(&(&item.seq + 1), last + 1 - first - (end - start));
        (item.first, item.holes) = (first_position, holes);
        if item.has_queries {
            self.queries = keys.clone();
        }
        (self.keys, self.item) = (keys, Some(item));
        scope
    }

    /// For an index of the scores' leading axes: that of the keys and values, and the number of the first.
    pub fn keys_at(&self, leading: &[Dim]) -> (Vec<Dim>, Dim) {
        let (Some(item), mut leading) = (&self.item, leading.to_vec()) else {
            return (leading.to_vec(), Dim::ZERO);
        };
        leading.first_mut().into_iter().for_each(|first| *first = first.modulo(&item.groups));
        (leading, item.start.clone())
    }

    /// Like [`Problem::keys_at`], for the queries and the result.
    pub fn queries_at(&self, leading: &[Dim]) -> (Vec<Dim>, Dim) {
        let are_packed = self.item.as_ref().is_some_and(|item| item.has_queries);
        if are_packed { self.keys_at(leading) } else { (leading.to_vec(), Dim::ZERO) }
    }

    /// The position of key `number` in the scores, for a scope without vectors. It is loaded only
    /// if the item has holes.
    pub fn key_at<'k>(&self, scope: &Scope<'k>, number: Val<'k>) -> (Scope<'k>, Dim) {
        let (scope, number) = scope.at(&self.keys, number);
        let Some(item) = &self.item else { return (scope, number) };
        let has_holes = self.has_holes(&scope);
        let loaded = item.position(&scope.guarded(has_holes), &number);
        scope.at(&item.seq, has_holes.select(loaded, scope.int(&self.key_position(number))))
    }

    /// The index of query `number` in the queries and the result, and in the scores.
    pub fn query_at<'k>(
        &self,
        scope: Scope<'k>,
        leading: &[Dim],
        number: &Dim,
    ) -> (Scope<'k>, [Vec<Dim>; 2]) {
        let Some(item) = self.item.as_ref().filter(|item| item.has_queries) else {
            return (scope, [0, 1].map(|_| [leading, std::slice::from_ref(number)].concat()));
        };
        let ((scope, position), (own, start)) =
            (scope.at(&item.seq, item.position(&scope, number)), self.keys_at(leading));
        let stored = scope.facts.simplify_all(&[own, vec![start + number]].concat());
        (scope, [stored, [leading, &[position]].concat()])
    }

    /// Whether padding lies between the keys. Otherwise [`Problem::key_position`] holds.
    pub(super) fn has_holes<'k>(&self, scope: &Scope<'k>) -> Val<'k> {
        self.item
            .as_ref()
            .map_or(scope.builder().constant(false), |item| scope.int(&item.holes).gt(0))
    }

    /// The position of key `number` in the scores, in an item without holes.
    pub(super) fn key_position(&self, number: Dim) -> Dim {
        self.item.iter().fold(number, |number, item| number + &item.first)
    }

    /// Loops over a `span` of the keys in vectors, and gives `body` their positions in the scores.
    pub(super) fn each_key_vector<'k>(
        &self,
        scope: &Scope<'k>,
        span: [Val<'k>; 2],
        body: &dyn Fn(&Scope<'k>, Dim),
    ) {
        let gathered = || {
            scope.vectors(&self.keys, span, |scope, key| {
                let item = self.item.as_ref().expect("only an item has holes");
                let (scope, position) = scope.at(&item.seq, item.position(scope, &key));
                body(&scope, position);
            });
        };
        let adjacent =
            || scope.vectors(&self.keys, span, |scope, key| body(scope, self.key_position(key)));
        scope.builder().branch(self.has_holes(scope), gathered, adjacent);
    }
}
