//! Proves that a cache's present is its past with positions appended, however the exporter spelled that.
//!
//! The present's element is written out through the nodes that only move or convert the past. At an old
//! position it must be the past's own element, and at a new one it must not read the past.

use anyshape_core::Cond;
use anyshape_core::dim::Atom;
use anyshape_core::{DType, Dim, Facts, Shape, TensorType};
use anyshape_graph::{Elementwise, Expr, Graph, NodeId, Op, Scope, replaced};
use anyshape_program::Kind;

use super::Link;

/// The most nodes between a past and its present.
const MOST_MOVES: u32 = 12;

/// How a cache follows from its past.
pub struct Growth {
    /// The axis of the positions.
    pub axis: usize,
    pub(super) change: Change,
}

/// What a graph or a branch does to a cache.
pub(super) enum Change {
    /// It writes the new positions, which are an expression of these nodes with this shape.
    Write { new: (Expr, Vec<NodeId>, Shape), place: Place },
    /// The If at this node decides, and gives the cache as this result.
    Branch { control: NodeId, result: usize, changes: Box<[Change; 2]> },
}

/// Where the new positions go. Caches that agree on this share their blocks.
#[derive(Clone, PartialEq)]
pub(super) enum Place {
    Write { start: Start, added: Dim, length: Dim },
    Branch(NodeId, Box<[Place; 2]>),
}

/// How many past positions stay before the new ones.
#[derive(Clone, PartialEq)]
pub(super) enum Start {
    None,
    All(Dim),
    /// An `i64` for each item.
    PerItem(NodeId),
}

impl Change {
    pub(super) fn place(&self) -> Place {
        match self {
            Self::Write { place, .. } => place.clone(),
            Self::Branch { control, changes, .. } => {
                Place::Branch(*control, Box::new(changes.each_ref().map(Self::place)))
            }
        }
    }
}

impl Place {
    pub(super) fn any(&self, test: &impl Fn(&Start, &Dim) -> bool) -> bool {
        match self {
            Self::Write { start, added, .. } => test(start, added),
            Self::Branch(_, places) => places.iter().any(|place| place.any(test)),
        }
    }

    /// Whether some call appends.
    pub(super) fn grows(&self) -> bool {
        self.any(&|start, added| *start != Start::None && *added != 0)
    }
}

impl Growth {
    /// How the cache of `link` grows, or the end of a sentence that says why it is no cache. `batch` is the size of
    /// the batch, and `uses` has how often each node is used.
    pub fn of(
        graph: &Graph,
        uses: &[usize],
        link: &Link,
        batch: Option<&Dim>,
    ) -> Result<Self, &'static str> {
        let (past, present) = (graph.inputs()[link.input].1, graph.outputs()[link.output].1);
        let ty = graph.ty(past);
        let open = (0..ty.shape.len())
            .filter(|&axis| ty.shape[axis].as_const().is_none() && Some(&ty.shape[axis]) != batch);
        let axis = match Vec::from_iter(open)[..] {
            [axis] => axis,
            [] => return Err("its size is fixed"),
            _ => return Err("more than one of its sizes can change"),
        };
        let change = Prover { graph, past: Some(past), ty: &ty, axis }.change(present, uses);
        let change = change.filter(|change| change.place().any(&|start, _| *start != Start::None));
        Ok(Self { axis, change: change.ok_or("its output is not proved to extend its input")? })
    }

    /// Whether the output is all of the cache for the next call, and only ever longer. A branch may give a
    /// placeholder, a sliding window drops positions, and GroupQueryAttention's shape hides its rows' lengths.
    pub fn can_be_fed_back(&self) -> bool {
        match self.change.place() {
            Place::Write { start: Start::All(start), added, length } => {
                added != 0 && start + added == length
            }
            _ => false,
        }
    }
}

struct Prover<'p> {
    graph: &'p Graph,
    /// A branch need not read the past.
    past: Option<NodeId>,
    ty: &'p TensorType,
    axis: usize,
}

/// The nodes of the two bodies of the If `control` that stand for its argument `outer`.
pub(super) fn inside(graph: &Graph, control: NodeId, outer: Option<NodeId>) -> [Vec<NodeId>; 2] {
    let Op::Control(it) = &graph[control].op else { return Default::default() };
    let mut args = graph[control].args.iter();
    [0, 1].map(|body| {
        it.bodies[body]
            .inputs()
            .iter()
            .zip(&mut args)
            .filter(|(_, arg)| Some(**arg) == outer)
            .map(|((_, id), _)| *id)
            .collect()
    })
}

/// Whether two indices are equal, whichever way the first few clamps in them go.
fn agree(facts: &Facts, ours: &[Dim], theirs: &[Dim]) -> bool {
    fn is_zero(facts: &Facts, dim: &Dim, splits: u32) -> bool {
        let (dim, mut cond) = (facts.simplify(dim), None);
        dim.visit(&mut |atom| {
            if let Atom::Min(a, b) | Atom::Max(a, b) = atom {
                cond = Some(a.le(b));
            }
        });
        let holds = |cond: &Cond| {
            let facts = facts.assuming(cond);
            facts.is_contradictory() || is_zero(&facts, &dim, splits - 1)
        };
        facts.same(&dim, &Dim::ZERO)
            || splits > 0 && cond.is_some_and(|cond| holds(&cond) && holds(&!cond))
    }
    ours.iter().zip(theirs).all(|(a, b)| is_zero(facts, &(a - b), 3))
}

impl Prover<'_> {
    fn change(&self, present: NodeId, uses: &[usize]) -> Option<Change> {
        let (g, axis, before) = (self.graph, self.axis, &self.ty.shape[self.axis]);
        let (shape, args) = (g.shape(present), &g[present].args);
        let write = |(expr, args), start, added: Dim, length| {
            let new = (expr, args, replaced(&self.ty.shape, axis, added.clone()));
            Some(Change::Write { new, place: Place::Write { start, added, length } })
        };
        let whole = |node| Scope::write(shape.len(), |s, i| s.load(node, i));
        if let (&Op::Result(result), Some(&control)) = (&g[present].op, args.first()) {
            let Op::Control(it) = &g[control].op else { return None };
            (matches!(it.kind, Kind::If(_)) && uses[present.get()] == 1).then_some(())?;
            let branch = |(graph, pasts): (&Graph, Vec<NodeId>)| {
                let prover = Prover { graph, past: pasts.first().copied(), ..*self };
                let change = prover.change(graph.outputs()[result].1, &graph.use_counts())?;
                // The If's result gets its size without a new symbol.
                let is_inner = |_: &Start, added: &Dim| added.syms_needed() > graph.inherited();
                (pasts.len() <= 1 && !change.place().any(&is_inner)).then_some(change)
            };
            let mut changes = it.bodies.iter().zip(inside(g, control, self.past)).map(branch);
            return Some(Change::Branch {
                control,
                result,
                changes: Box::new([changes.next()??, changes.next()??]),
            });
        }
        // A branch that leaves a cache alone gives the cache itself, or a placeholder with no rows.
        let is_placeholder =
            g.inherited() > 0 && (0..shape.len()).any(|other| other != axis && shape[other] == 0);
        if Some(present) == self.past || is_placeholder {
            let nothing = (Expr::Const(anyshape_core::Scalar::int(self.ty.dtype, 0)), Vec::new());
            return write(nothing, Start::All(before.clone()), Dim::ZERO, before.clone());
        }
        g.facts()
            .same_shape(&replaced(&shape, axis, before.clone()), &self.ty.shape)
            .then_some(())?;
        let length = shape[axis].clone();
        if let Some(it) =
            g.as_appended(present).filter(|it| Some(it.past) == self.past && axis == 2)
        {
            return write(
                whole(it.new),
                Start::PerItem(it.starts),
                g.shape(it.new).swap_remove(axis),
                length,
            );
        } else if !self.moves_past(present, MOST_MOVES) {
            return write(whole(present), Start::None, length.clone(), length);
        }

        // A sliding window cuts the front off the result, or off the past.
        let (mut casts, mut all) = (Vec::new(), present);
        while let Some(to) = self.conversion(all) {
            casts.push(to);
            all = g[all].args[0];
        }
        if let Op::Slice { starts, steps, .. } = &g[all].op {
            let (source, mut due) = (g.shape(g[all].args[0]), vec![Dim::ZERO; shape.len()]);
            due[axis] = &source[axis] - &length;
            let is_end = steps.iter().all(|step| *step == 1) && agree(g.facts(), starts, &due);
            (is_end && g.facts().same_shape(&replaced(&source, axis, length.clone()), &shape))
                .then_some(())?;
            all = g[all].args[0];
        }
        let kept = if g[all].op == Op::Concat(axis) {
            g.shape(g[all].args[0]).swap_remove(axis)
        } else {
            before.clone()
        };
        let added = g.facts().simplify(&(&g.shape(all)[axis] - &kept));
        g.facts().proves(&(added.ge(0) & kept.le(before))).then_some(())?;
        let element = |count: &Dim, first: &Dim| {
            let mut facts = g.facts().clone();
            let (index, mut is_known) =
                (facts.indices(&replaced(&shape, axis, count.clone())), true);
            let (expr, args) = Scope::write(shape.len(), |s, _| {
                let found =
                    self.element(s, all, &replaced(&index, axis, &index[axis] + first), &facts);
                is_known = found.is_some();
                casts.iter().rfold(found.unwrap_or(Expr::Dim(Dim::ZERO)), |expr, &to| expr.cast(to))
            });
            is_known.then_some((expr, args, facts, index))
        };
        let ((old, olds, facts, index), (new, news, ..)) =
            (element(&kept, &Dim::ZERO)?, element(&added, &kept)?);
        let due = replaced(&index, axis, &index[axis] + before - &kept);
        (olds == Vec::from_iter(self.past)
            && self.is_copy(&old, &due, &facts)
            && !news.iter().any(|&it| Some(it) == self.past))
        .then_some(())?;
        write((new, news), Start::All(before.clone()), added, length)
    }

    /// The type that `node` converts its argument to, if that is all it does.
    fn conversion(&self, node: NodeId) -> Option<DType> {
        if let Op::Map(Elementwise::Cast(to)) | Op::Demote(to) = self.graph[node].op {
            Some(to)
        } else {
            None
        }
    }

    /// Whether `node` is the past, or only moves and converts elements of which some are the past's.
    fn moves_past(&self, node: NodeId, moves: u32) -> bool {
        let is_move = matches!(
            self.graph[node].op,
            Op::Concat(_)
                | Op::Reshape(_)
                | Op::Transpose(_)
                | Op::Slice { .. }
                | Op::Compute(Expr::Load(..), _)
        );
        Some(node) == self.past
            || moves > 0
                && (is_move || self.conversion(node).is_some())
                && self.graph[node].args.iter().take(4).any(|&arg| self.moves_past(arg, moves - 1))
    }

    /// The element of `node` at `index`, in loads of the past and of nodes that do not move it.
    fn element(&self, s: &Scope, node: NodeId, index: &[Dim], facts: &Facts) -> Option<Expr> {
        let (g, index) = (self.graph, facts.simplify_all(index));
        if Some(node) == self.past || !self.moves_past(node, MOST_MOVES) {
            return Some(s.load(node, index));
        } else if let Some(to) = self.conversion(node) {
            return Some(self.element(s, g[node].args[0], &index, facts)?.cast(to));
        } else if let Some((arg, at)) = g.view_source(node, &index) {
            return self.element(s, arg, &at, facts);
        }
        let types = Vec::from_iter(g[node].args.iter().map(|&arg| g.ty(arg)));
        let formula = g[node].op.formula(&types, &g.ty(node))?.map_dims(&mut |dim| dim.at(&index));
        self.inlined(s, node, &formula, facts)
    }

    fn inlined(&self, s: &Scope, node: NodeId, expr: &Expr, facts: &Facts) -> Option<Expr> {
        match expr {
            Expr::Load(arg, at) => self.element(s, self.graph[node].args[*arg], at, facts),
            Expr::If(cond, arms) => {
                let arm = |taken: bool, facts: &Facts| {
                    self.inlined(s, node, &arms[usize::from(!taken)], facts)
                };
                let cond = facts.simplify_cond(cond);
                match cond.as_const() {
                    Some(taken) => arm(taken, facts),
                    None => Some(Expr::choose(
                        cond.clone(),
                        arm(true, &facts.assuming(&cond))?,
                        arm(false, &facts.assuming(&!cond))?,
                    )),
                }
            }
            _ => None,
        }
    }

    /// Whether `expr`, whose only argument is the past, is its element at `due`.
    fn is_copy(&self, expr: &Expr, due: &[Dim], facts: &Facts) -> bool {
        match expr {
            Expr::Load(_, at) => agree(facts, at, due),
            Expr::If(cond, arms) => {
                self.is_copy(&arms[0], due, &facts.assuming(cond))
                    && self.is_copy(&arms[1], due, &facts.assuming(&!cond.clone()))
            }
            Expr::Map(Elementwise::Cast(to), parts) => {
                let own = self.ty.dtype;
                (*to == own || own.is_float() && (*to == own.widened() || *to == DType::F64))
                    && self.is_copy(&parts[0], due, facts)
            }
            _ => false,
        }
    }
}
