//! Loads tiles of a matmul's operand into shared memory.
//!
//! An operand that only moves stored elements about, and fills in zeros, is copied by `cp.async`.
//! That covers transposes, slices and the windows of a convolution. Any other is computed.

use anyshape_core::dim::{flatten, unflatten};
use anyshape_core::{Cond, DType, Dim};
use anyshape_graph::{Blockwise, Elementwise, Expr, NodeId, Op};
use anyshape_loops::{Buf, Builder, GpuStmt, Val, WARP};
use anyshape_program::WIDEST_ACCESS;

use super::THREADS;
use super::invariant::LoopIndex;
use super::mapping::Cell;
use super::tile::{Sharing, Tile, Window, on_axis};
use super::unit::Unit;
use crate::element::Formula;
use crate::kernel::is_weight;
use crate::scope::Scope;

/// The copies whose addresses a thread keeps in registers from one tile to the next.
const COPIES_AT_ONCE: i64 = 8;

/// The threads that copy one line. With more, each would have more lines, and their addresses.
const COPIES_BESIDE: i64 = 8;

/// The elements that a thread computes together, so that their loads overlap.
const ELEMENTS_AT_ONCE: i64 = 8;

/// One matrix of a node.
pub struct Operand<'a, 'k> {
    node: NodeId,
    leading: &'a [Dim],
    /// The axes that its rows span.
    row_axes: Vec<Dim>,
    /// Where the part of the matrix that is used starts, and its sizes.
    origin: [Dim; 2],
    extents: [Dim; 2],
    unit: Unit,
    /// The axis along which its elements are adjacent in a tile.
    along: usize,
    /// The axis that a product sums over.
    inner: usize,
    sharing: Sharing,
    fill: Fill,
    thread: Val<'k>,
}

/// How a tile gets its elements.
#[derive(Clone, Copy)]
enum Fill {
    Copied {
        is_weight: bool,
    },
    Computed,
    /// Dequantised from the block-quantised weights of the node, a matmul.
    Decoded(Blockwise),
}

/// Where an element is stored. Unless it is `inside`, it is zero.
struct Source {
    node: NodeId,
    buf: Buf,
    offset: Dim,
    inside: Cond,
}

impl<'a, 'k> Operand<'a, 'k> {
    /// The matrix at the index `leading`. Its columns are the node's last axis, and a product sums
    /// along its axis `inner`. The lines of its tiles run along that too, unless it `may_transpose`.
    pub fn new(
        scope: &Scope<'k>,
        node: NodeId,
        leading: &'a [Dim],
        unit: Unit,
        inner: (usize, bool),
    ) -> Self {
        Self::part(scope, node, leading, None, unit, inner)
    }

    /// Like [`Self::new`]. A `range` narrows the matrix: it has an axis, and a start and a length
    /// along it.
    pub fn part(
        scope: &Scope<'k>,
        node: NodeId,
        leading: &'a [Dim],
        range: Option<(usize, [&Dim; 2])>,
        unit: Unit,
        (inner, may_transpose): (usize, bool),
    ) -> Self {
        let mut row_axes = scope.kernel.graph.shape(node).split_off(leading.len());
        let cols = row_axes.pop().expect("a matrix has columns");
        let (mut origin, mut extents) = ([Dim::ZERO; 2], [row_axes.iter().product(), cols]);
        if let Some((axis, [start, length])) = range {
            (origin[axis], extents[axis]) = (start.clone(), length.clone());
        }
        // Windows are irregular along the columns, and far less so along the rows.
        let last = leading.len() + row_axes.len();
        let axis = usize::from(scope.kernel.job().irregularity_along(node, last..last + 1) == 0);
        let (may_transpose, thread) =
            (may_transpose && unit.transposes(), scope.builder().thread());
        let along = if may_transpose { axis } else { inner };
        let sharing = Sharing { run: [1, 1], axis, beside: THREADS, batch: ELEMENTS_AT_ONCE };
        let computed = Self {
            node,
            leading,
            row_axes,
            origin,
            extents,
            unit,
            along,
            inner,
            sharing,
            fill: Fill::Computed,
            thread,
        };

        let runs = [WIDEST_ACCESS, 8, 4].map(|bytes| (bytes / unit.dtype().size()) as i64);
        let ways = runs.into_iter().flat_map(|run| [(axis, run), (1 - axis, run)]);
        let mut ways = ways.filter(|&(axis, run)| may_transpose || axis == inner || run == 1);
        let Some((source, axis, run)) =
            ways.find_map(|(axis, run)| Some((computed.in_runs(scope, axis, run)?, axis, run)))
        else {
            return computed;
        };
        Self {
            along: if run > 1 { axis } else { along },
            sharing: Sharing {
                run: on_axis(axis, run, 1),
                axis,
                beside: if run > 1 { COPIES_BESIDE } else { WARP },
                batch: COPIES_AT_ONCE,
            },
            fill: Fill::Copied { is_weight: is_weight(scope.kernel.graph, source) },
            ..computed
        }
    }

    /// The quantised weights of `matmul`, which are dequantised into the tile a word at a time.
    pub fn decoded(
        scope: &Scope<'k>,
        matmul: NodeId,
        format: Blockwise,
        extents: [Dim; 2],
        unit: Unit,
    ) -> Self {
        let run = if scope.is_multiple(&extents[0], format.parts()) { format.parts() } else { 1 };
        Self {
            node: matmul,
            leading: &[],
            row_axes: vec![extents[0].clone()],
            origin: [Dim::ZERO; 2],
            extents,
            unit,
            along: usize::from(unit.transposes()),
            inner: 0,
            sharing: Sharing {
                run: [run, 1],
                axis: 1,
                beside: THREADS,
                batch: 4 * ELEMENTS_AT_ONCE / format.parts(),
            },
            fill: Fill::Decoded(format),
            thread: scope.builder().thread(),
        }
    }

    /// Whether its tiles can be fetched while the kernel before this one still runs.
    pub fn is_weight(&self) -> bool {
        matches!(self.fill, Fill::Copied { is_weight: true })
    }

    pub fn has_wide_copies(&self) -> bool {
        let bytes = self.sharing.run[self.along] as usize * self.unit.dtype().size();
        matches!(self.fill, Fill::Copied { .. }) && bytes >= 8
    }

    /// Allocates shared memory for `stages` tiles of this operand.
    pub fn tile(&self, scope: &Scope<'k>, shape: [i64; 2], stages: i64) -> Tile<'k> {
        self.unit.tile(scope, scope.kernel.graph.dtype(self.node), shape, self.along, stages)
    }

    fn element(&self, scope: &Scope<'k>, at: [Dim; 2]) -> Val<'k> {
        let Fill::Decoded(format) = self.fill else {
            return scope.value(self.node, &self.index(at));
        };
        let (graph, index) = (scope.kernel.graph, anyshape_graph::Scope::index(2));
        let types: Vec<_> = graph[self.node].args.iter().map(|&arg| graph.ty(arg)).collect();
        let weight = format.weight([&index[0], &index[1]], |arg, at| Expr::Load(arg, at.into()));
        scope.eval(Formula { node: self.node, product: None, types: &types }, &weight, &at).0
    }

    pub fn describe(&self) -> String {
        let bytes = self.sharing.run[self.along] * self.unit.dtype().size() as i64;
        match self.fill {
            Fill::Copied { .. } => format!("copied {bytes} bytes at a time"),
            Fill::Computed => "computed".into(),
            Fill::Decoded(_) => "decoded".into(),
        }
    }

    fn index(&self, [row, col]: [Dim; 2]) -> Vec<Dim> {
        let (row, col) = (row + &self.origin[0], col + &self.origin[1]);
        [self.leading, &unflatten(&row, &self.row_axes), &[col]].concat()
    }

    /// The stored node in which each `run` elements along `axis` are adjacent and aligned, unless they
    /// are all zero.
    fn in_runs(&self, scope: &Scope<'_>, axis: usize, run: i64) -> Option<NodeId> {
        let (extent, mut scope) = (&self.extents[axis], scope.clone());
        let other = Dim::from(scope.facts.index(&self.extents[1 - axis]));
        let (number, within) =
            (scope.facts.index(&extent.floor_div(run)), scope.facts.index(&run.into()));
        let at = on_axis(axis, Dim::from(number) * run + within, other);
        let Source { node, offset, inside, .. } =
            self.locate(&scope, self.node, &self.index(at))?;
        let is_run = |(step, first): (Dim, Dim)| step == 1 && scope.is_multiple(&first, run);
        let fits = run == 1
            || scope.is_multiple(extent, run)
                && !Dim::from(inside).has_index(within)
                && offset.linear_in(within).is_some_and(is_run);
        fits.then_some(node)
    }

    fn locate(&self, scope: &Scope<'_>, node: NodeId, index: &[Dim]) -> Option<Source> {
        let (graph, facts) = (scope.kernel.graph, &scope.facts);
        let (index, args) = (facts.simplify_all(index), &graph[node].args);
        if let Some(buf) = scope.kernel.input(node) {
            let offset = facts.simplify(&flatten(&index, &graph.shape(node)));
            let dtype = graph.dtype(node);
            return (dtype == self.unit.dtype() || dtype.is_int() && self.unit.sum().is_int())
                .then_some(Source { node, buf, offset, inside: Cond::TRUE });
        }
        match &graph[node].op {
            Op::Map(Elementwise::Cast(DType::F32)) => self.locate(scope, args[0], &index),
            Op::Compute(Expr::If(cond, arms), _) => {
                let [Expr::Load(arg, at), Expr::Const(filler)] = &**arms else { return None };
                let at: Vec<Dim> = at.iter().map(|i| i.at(&index)).collect();
                let source = self.locate(scope, args[*arg], &at).filter(|_| filler.bits() == 0)?;
                let inside =
                    source.inside & facts.simplify_cond(&cond.map(&mut |dim| dim.at(&index)));
                Some(Source { inside, ..source })
            }
            _ => graph.view_source(node, &index).and_then(|(arg, at)| self.locate(scope, arg, &at)),
        }
    }

    /// Starts to fill `tile` from `origin` on. It is ready after a commit, a wait and a barrier.
    pub fn fetch(&self, scope: &Scope<'k>, tile: Tile<'k>, origin: Cell<'k>) {
        let (b, window) = (scope.builder(), Window { origin, extents: self.extents.each_ref() });
        let Fill::Copied { .. } = self.fill else {
            return tile.compute(scope, window, (self.thread, self.sharing), |scope, at| {
                self.unit.stored(self.element(scope, at))
            });
        };
        tile.each_batch(self.thread, self.sharing, |spots| {
            for spot in spots {
                let (scope, at) = window.index(scope, spot.cell(), self.sharing.run);
                let moving = LoopIndex::new(&scope, &at[self.inner]);
                let source =
                    self.locate(&scope, self.node, &self.index(at.clone())).expect("it has runs");
                let is_on =
                    window.contains(&scope, tile.shape, spot.cell()) & moving.flag(&source.inside);
                let from = Builder::access(source.buf, moving.int(&source.offset), 1, Some(is_on));
                let to = Builder::access(tile.buf, tile.offset(spot), 1, None);
                b.gpu(GpuStmt::Copy(to, from, self.sharing.run[self.along] as u16));
            }
        });
    }
}
