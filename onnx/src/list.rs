//! Sequences whose length is not known on import, as two tensors, and the operations on them.

use anyshape_core::scalar::{Binary, Unary};
use anyshape_core::{DType, Dim, Scalar, Tensor};
use anyshape_graph::{Graph, NodeId, Op, replaced, t};

use crate::error::{Result, invalid};

/// A sequence of tensors.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct List {
    /// A vector of the items' elements, one item after another.
    pub data: NodeId,
    /// `i64[length, rank]`: the shape of each item. One of a lower rank has -1 for each axis that it
    /// lacks, and a guard refuses to read it.
    pub shapes: NodeId,
    pub item: Item,
}

/// What is known on import of every item of a sequence.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Item {
    pub dtype: DType,
    /// For each axis, the size that all items have, if there is one.
    pub sizes: Vec<Option<Dim>>,
}

impl Item {
    pub fn of(g: &Graph, x: NodeId) -> Self {
        Self { dtype: g.dtype(x), sizes: g.shape(x).into_iter().map(Some).collect() }
    }

    /// Without the sizes that need more than the first `symbols` symbols.
    pub fn within(mut self, symbols: usize) -> Self {
        self.sizes.iter_mut().for_each(|size| _ = size.take_if(|it| it.syms_needed() > symbols));
        self
    }

    /// What holds of both. `None` if they differ in type.
    pub fn join(&self, other: &Self) -> Option<Self> {
        let (ours, theirs) = (&self.sizes, &other.sizes);
        let shared = |axis: usize| {
            ours.get(axis)?
                .clone()
                .filter(|_| ours.len() == theirs.len() && ours[axis] == theirs[axis])
        };
        let sizes = (0..ours.len().max(theirs.len())).map(shared).collect();
        (self.dtype == other.dtype).then_some(Self { dtype: self.dtype, sizes })
    }

    /// What holds of all. `None` if there are none, or if they differ in type.
    pub fn join_all<'a>(mut all: impl Iterator<Item = &'a Self>) -> Option<Self> {
        let first = all.next()?.clone();
        all.try_fold(first, |joined, next| joined.join(next))
    }
}

/// Guards that every element of `holds` is true. `name` describes it in the error.
fn require_all(g: &mut Graph, holds: NodeId, name: &str) -> Result<()> {
    let holds = g.flat(holds)?;
    let holds = g.reduce(Binary::And, holds, &[0])?;
    let holds = g.size_from(holds, name)?;
    Ok(g.need(holds.differs(0), &format!("it needs {}", name.replace('_', " ")))?)
}

/// The sum of a vector of sizes.
fn total(g: &mut Graph, sizes: NodeId, name: &str) -> Result<Dim> {
    let sum = g.reduce(Binary::Add, sizes, &[0])?;
    let sum = g.size_from(sum, name)?;
    g.require(sum.ge(0))?;
    Ok(sum)
}

/// A tensor `[outer, total, inner]` is cut along its middle axis into pieces of these `lengths`. Gives
/// `i64[outer * total]`: where each row of `inner` elements lies when piece follows piece.
fn rows_by_piece(g: &mut Graph, lengths: NodeId, outer: &Dim, total: &Dim) -> Result<NodeId> {
    let ends = g.add(Op::Scan(Binary::Add), &[lengths])?;
    let (zeros, ones) = (g.fill(0i64.into(), &[total + 1])?, g.fill(1i64.into(), &g.shape(ends))?);
    let places = g.unsqueeze(ends, &[1])?;
    let ending = g.add(Op::Scatter(Some(Binary::Add)), &[zeros, places, ones])?;
    let piece = g.add(Op::Scan(Binary::Add), &[ending])?;
    let piece = g.part(piece, 0, &Dim::ZERO, total)?;
    let length = t(g.gather(lengths, 0, piece)?);
    let start = t(g.gather(ends, 0, piece)?) - &length;
    let (row, column) = (g.iota(outer)?, g.iota(total)?);
    let row = g.unsqueeze(row, &[1])?;
    let rows = g.eval(&start * outer + length * row + (t(column) - &start))?;
    Ok(g.flat(rows)?)
}

impl List {
    /// A list of `items`, which `item` describes.
    pub fn of(g: &mut Graph, items: &[NodeId], item: &Item) -> Result<Self> {
        let rank = item.sizes.len();
        let mut data = vec![g.fill(Scalar::int(item.dtype, 0), &[Dim::ZERO])?];
        let mut shapes = vec![g.fill(0i64.into(), &[Dim::ZERO, rank.into()])?];
        for &x in items {
            let row = g.dims(&[vec![Dim::from(-1); rank - g.rank(x)], g.shape(x)].concat())?;
            data.push(g.flat(x)?);
            shapes.push(g.unsqueeze(row, &[0])?);
        }
        Ok(Self { data: g.concat(&data, 0)?, shapes: g.concat(&shapes, 0)?, item: item.clone() })
    }

    /// This list as one of `item`, which is its own joined with another.
    pub fn widened(&self, g: &mut Graph, item: &Item) -> Result<Self> {
        let added = item.sizes.len() - self.item.sizes.len();
        let lacking = g.fill((-1i64).into(), &[self.length(g), added.into()])?;
        let shapes = if added == 0 { self.shapes } else { g.concat(&[lacking, self.shapes], 1)? };
        Ok(Self { data: self.data, shapes, item: item.clone() })
    }

    /// The slices of `x` along `axis`, with that axis if `keeps_axis`.
    pub fn unbind(g: &mut Graph, x: NodeId, axis: usize, keeps_axis: bool) -> Result<Self> {
        let mut shape = g.shape(x);
        let length = shape.splice(axis..=axis, keeps_axis.then_some(Dim::ONE)).product();
        let (moved, row) = (g.move_axis(x, axis, 0)?, g.dims(&shape)?);
        let shapes = g.broadcast(row, &[length, shape.len().into()])?;
        let item = Item { dtype: g.dtype(x), sizes: shape.into_iter().map(Some).collect() };
        Ok(Self { data: g.flat(moved)?, shapes, item })
    }

    /// The pieces of `x` along `axis` that have these `lengths`, an `i64` vector.
    pub fn split(g: &mut Graph, x: NodeId, axis: usize, lengths: NodeId) -> Result<Self> {
        let (shape, sum) = (g.shape(x), g.reduce(Binary::Add, lengths, &[0])?);
        let (are_sizes, cover) = (t(lengths).ge(0.0), t(sum).equals(&shape[axis]));
        let valid = [g.eval(are_sizes)?, g.eval(cover)?];
        let valid = g.concat(&valid, 0)?;
        require_all(g, valid, "pieces_that_cover_the_axis")?;
        let (outer, inner): (Dim, Dim) =
            (shape[..axis].iter().product(), shape[axis + 1..].iter().product());
        let mut data = g.reshape(x, &[&outer * &shape[axis], inner])?;
        if outer != 1 {
            let rows = rows_by_piece(g, lengths, &outer, &shape[axis])?;
            data = g.put(data, rows, data)?;
        }
        let (column, axes) = (g.unsqueeze(lengths, &[1])?, g.iota(&shape.len().into())?);
        let shapes = t(axes).equals(axis as f64).select(column, g.dims(&shape)?);
        let mut item = Item::of(g, x);
        item.sizes[axis] = None;
        Ok(Self { data: g.flat(data)?, shapes: g.eval(shapes)?, item })
    }

    pub fn length(&self, g: &Graph) -> Dim {
        g.shape(self.shapes).swap_remove(0)
    }

    /// Where in `data` the item at `position` starts.
    fn offset(&self, g: &mut Graph, position: &Dim) -> Result<Dim> {
        if let Some(count) = self.item.sizes.iter().cloned().product::<Option<Dim>>() {
            return Ok(position * count);
        }
        let before = g.part(self.shapes, 0, &Dim::ZERO, position)?;
        let before = g.map(Unary::Abs, &[before])?;
        let counts = g.reduce(Binary::Mul, before, &[1])?;
        total(g, counts, "offset")
    }

    /// The shape of the item at `position`.
    fn shape_at(&self, g: &mut Graph, position: &Dim) -> Result<Vec<Dim>> {
        let row = g.part(self.shapes, 0, position, &Dim::ONE)?;
        let size = |(axis, known): (usize, &Option<Dim>)| {
            let Some(known) = known else {
                let size = g.part(row, 1, &axis.into(), &Dim::ONE)?;
                let size = g.size_from(size, "item_size")?;
                return Ok(g.require(size.ge(0)).map(|()| size)?);
            };
            Ok(known.clone())
        };
        self.item.sizes.iter().enumerate().map(size).collect()
    }

    pub fn at(&self, g: &mut Graph, position: &Dim) -> Result<NodeId> {
        let (shape, start) = (self.shape_at(g, position)?, self.offset(g, position)?);
        let elements = g.part(self.data, 0, &start, &shape.iter().product())?;
        Ok(g.reshape(elements, &shape)?)
    }

    /// This list with `removed` items from `position` on replaced by `added`.
    pub fn spliced(
        &self,
        g: &mut Graph,
        position: &Dim,
        removed: i64,
        added: &[NodeId],
    ) -> Result<Self> {
        let items = Vec::from_iter(added.iter().map(|&x| Item::of(g, x)));
        let Some(item) = Item::join_all(items.iter().chain([&self.item])) else {
            invalid!("its items differ in type")
        };
        let (added, shapes) = (Self::of(g, added, &item)?, self.widened(g, &item)?.shapes);
        // A loop recognises this form as an accumulator.
        if g.facts().same(position, &self.length(g)) {
            let data = g.concat(&[self.data, added.data], 0)?;
            return Ok(Self { data, shapes: g.concat(&[shapes, added.shapes], 0)?, item });
        }
        let end = position + removed;
        let offsets = [self.offset(g, position)?, self.offset(g, &end)?];
        let mut splice = |x: NodeId, [start, end]: [Dim; 2], middle: NodeId| {
            let rest = &g.shape(x)[0] - &end;
            let parts = [g.part(x, 0, &Dim::ZERO, &start)?, middle, g.part(x, 0, &end, &rest)?];
            g.concat(&parts, 0)
        };
        let data = splice(self.data, offsets, added.data)?;
        Ok(Self { data, shapes: splice(shapes, [position.clone(), end], added.shapes)?, item })
    }

    /// The items joined along `axis`, or with `is_new`, stacked along it.
    pub fn concat(&self, g: &mut Graph, axis: i64, is_new: bool) -> Result<NodeId> {
        let (length, rank) = (self.length(g), self.item.sizes.len());
        let axis = g.axis(axis, rank + usize::from(is_new))?;
        g.need(length.ge(1), "the sequence is empty")?;
        let is_free = |other: usize| !is_new && other == axis;
        let first = g.part(self.shapes, 0, &Dim::ZERO, &Dim::ONE)?;
        if (0..rank).any(|other| !is_free(other) && self.item.sizes[other].is_none()) {
            let free = g.constant(Tensor::from_fn(DType::Bool, &[rank], |it| is_free(it).into())?);
            let agree = g.eval(t(self.shapes).equals(first) | free)?;
            require_all(g, agree, "items_of_matching_shapes")?;
        }
        let shape = self.shape_at(g, &Dim::ZERO)?;
        if is_new || self.item.sizes[axis].is_some() {
            let stacked =
                g.reshape(self.data, &[std::slice::from_ref(&length), &shape].concat())?;
            let stacked = g.move_axis(stacked, 0, axis)?;
            let joined = || replaced(&shape, axis, &shape[axis] * length);
            return Ok(if is_new { stacked } else { g.reshape(stacked, &joined())? });
        }
        let lengths = g.part(self.shapes, 1, &axis.into(), &Dim::ONE)?;
        let lengths = g.flat(lengths)?;
        let (total, mut data) = (total(g, lengths, "length")?, self.data);
        let outer: Dim = shape[..axis].iter().product();
        if outer != 1 {
            let rows = rows_by_piece(g, lengths, &outer, &total)?;
            data = g.reshape(data, &[outer * &total, shape[axis + 1..].iter().product()])?;
            data = g.gather(data, 0, rows)?;
        }
        Ok(g.reshape(data, &replaced(&shape, axis, total))?)
    }
}
