//! Brings tiles of a product's operand into shared memory.
//!
//! An operand that only moves stored elements about, and fills in zeros, is copied by `cp.async`.
//! That covers transposes, slices and the windows of a convolution. Any other is computed.

use anyshape_ir::dim::{flatten, unflatten};
use anyshape_ir::graph::{Blockwise, Elementwise, Expr, NodeId, Op};
use anyshape_ir::loops::{Buf, Builder, GpuStmt, Val, WIDEST_ACCESS};
use anyshape_ir::{Cond, DType, Dim};

use super::mapping::Cell;
use super::sums::Unit;
use super::tile::{Tile, Window};
use crate::element::Formula;
use crate::pack::is_transposed;
use crate::scope::{Scope, quotient};

/// One matrix of a node.
pub struct Operand<'a> {
    node: NodeId,
    leading: &'a [Dim],
    /// The axes that its rows span.
    row_axes: Vec<Dim>,
    extents: [Dim; 2],
    unit: Unit,
    /// The axis along which its elements are closest in memory.
    pub along: usize,
    /// How many elements one copy takes, if they can be copied.
    run: Option<i64>,
    /// If it is the weights that the node, a matmul, has as codes.
    codes: Option<Blockwise>,
}

/// Where an element is stored. Unless it is `inside`, it is zero.
struct Source {
    buf: Buf,
    offset: Dim,
    inside: Cond,
}

impl<'a> Operand<'a> {
    /// The matrix at the index `leading`. Its columns are the node's last axis, and a product sums
    /// along its axis `inner`.
    pub fn new(
        scope: &Scope<'_>,
        node: NodeId,
        leading: &'a [Dim],
        unit: Unit,
        inner: usize,
    ) -> Self {
        let mut row_axes = scope.kernel.graph.shape(node).split_off(leading.len());
        let cols = row_axes.pop().expect("a matrix has columns");
        let extents = [row_axes.iter().product(), cols];
        let mut operand =
            Self { node, leading, row_axes, extents, unit, along: 1, run: None, codes: None };
        let size = unit.dtype().size();
        let runs = [WIDEST_ACCESS, 8, 4].map(|bytes| (bytes / size) as i64);
        let mut ways = runs.into_iter().flat_map(|run| [(1, run), (0, run)]);
        // `ldmatrix` cannot transpose bytes.
        let way = ways
            .find(|&(axis, run)| (size > 1 || axis == inner) && operand.has_runs(scope, axis, run));
        operand.run = way.map(|(_, run)| run);
        operand.along = match way {
            Some((axis, 2..)) => axis,
            _ if size == 1 => inner,
            _ => usize::from(!is_transposed(scope, node)),
        };
        operand
    }

    /// The weights of `matmul`, which are decoded on their way to the tile.
    pub fn decoded(matmul: NodeId, format: Blockwise, extents: [Dim; 2], unit: Unit) -> Self {
        let row_axes = vec![extents[0].clone()];
        Self {
            node: matmul,
            leading: &[],
            row_axes,
            extents,
            unit,
            along: 1,
            run: None,
            codes: Some(format),
        }
    }

    /// Room for `stages` tiles of it.
    pub fn tile<'k>(&self, scope: &Scope<'k>, shape: [i64; 2], stages: i64) -> Tile<'k> {
        self.unit.tile(scope, scope.kernel.graph.dtype(self.node), shape, self.along, stages)
    }

    fn element<'k>(&self, scope: &Scope<'k>, at: [Dim; 2]) -> Val<'k> {
        let Some(format) = self.codes else { return scope.value(self.node, &self.index(at)) };
        let (graph, index) = (scope.kernel.graph, anyshape_ir::graph::Scope::index(2));
        let types: Vec<_> = graph[self.node].args.iter().map(|&arg| graph.ty(arg)).collect();
        let weight = format.weight([&index[0], &index[1]], |arg, at| Expr::Load(arg, at.into()));
        scope.eval(Formula { node: self.node, product: None, types: &types }, &weight, &at).0
    }

    pub fn describe(&self) -> String {
        match self.run {
            Some(run) => {
                format!("copied {} bytes at a time", run * self.unit.dtype().size() as i64)
            }
            None => "computed".into(),
        }
    }

    fn index(&self, [row, col]: [Dim; 2]) -> Vec<Dim> {
        [self.leading, &unflatten(&row, &self.row_axes), &[col]].concat()
    }

    /// Whether each `run` elements along `axis` are adjacent and aligned, or else all zero.
    fn has_runs(&self, scope: &Scope<'_>, axis: usize, run: i64) -> bool {
        let (extent, mut scope) = (&self.extents[axis], scope.clone());
        let other = Dim::from(scope.facts.index(&self.extents[1 - axis]));
        let (number, within) =
            (scope.facts.index(&extent.floor_div(run)), scope.facts.index(&run.into()));
        let mut at = [other.clone(), other];
        at[axis] = Dim::from(number) * run + within;
        let Some(Source { offset, inside, .. }) = self.locate(&scope, self.node, &self.index(at))
        else {
            return false;
        };
        let is_run = |(step, first): (Dim, Dim)| step == 1 && scope.is_multiple(&first, run);
        run == 1
            || scope.is_multiple(extent, run)
                && !Dim::from(inside).has_index(within)
                && offset.linear_in(within).is_some_and(is_run)
    }

    fn locate(&self, scope: &Scope<'_>, node: NodeId, index: &[Dim]) -> Option<Source> {
        let (graph, facts) = (scope.kernel.graph, &scope.facts);
        let (index, args) = (facts.simplify_all(index), &graph[node].args);
        if let Some(buf) = scope.kernel.input(node) {
            let offset = facts.simplify(&flatten(&index, &graph.shape(node)));
            let dtype = graph.dtype(node);
            return (dtype == self.unit.dtype() || dtype.is_int() && self.unit.sum().is_int())
                .then_some(Source { buf, offset, inside: Cond::TRUE });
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
    pub fn fetch<'k>(&self, scope: &Scope<'k>, tile: Tile<'k>, origin: Cell<'k>) {
        let (b, window) = (scope.builder(), Window { origin, extents: self.extents.each_ref() });
        let Some(run) = self.run else {
            return tile.compute(scope, window, self.along, |scope, at| {
                self.unit.stored(self.element(scope, at))
            });
        };
        // A few copies keep their addresses in registers from one tile to the next.
        let unrolled = tile.shape[0] * tile.shape[1] <= 8 * run * b.threads();
        tile.each_run((self.along, run), unrolled, |cell| {
            let (axis, place) = (self.along, window.place(cell));
            let (scope, other) = scope.at(&self.extents[1 - axis], place[1 - axis]);
            let (scope, number) =
                scope.at(&self.extents[axis].floor_div(run), quotient(place[axis], b.index(run)));
            let mut at = [other.clone(), other];
            at[axis] = number * run;
            let source = self.locate(&scope, self.node, &self.index(at)).expect("it has runs");
            let is_on = window.contains(&scope, tile.shape, cell) & scope.flag(&source.inside);
            let from = Builder::access(source.buf, scope.int(&source.offset), 1, Some(is_on));
            let to = Builder::access(tile.buf, tile.offset(cell, [0, 0]), 1, None);
            b.gpu(GpuStmt::Copy(to, from, run as u16));
        });
    }
}
