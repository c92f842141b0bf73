//! Packed tokens: the real positions of a padded batch, side by side as one long item.

use anyshape_core::scalar::Binary;
use anyshape_core::{DType, Dim, Index, Scalar, Shape};

use crate::{Expr, Graph, NodeId, Op, Result, Scope, replaced, t};

/// Where a batch's items or its positions lie in a tensor. They may share an axis with other sizes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place {
    /// The axis.
    pub axis: usize,
    /// The distance along it between neighbours.
    pub step: Dim,
}

/// Where the tokens of a padded batch lie in a tensor.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    /// The items. `None` if there is always just one.
    pub batch: Option<Place>,
    /// The positions within an item.
    pub seq: Place,
}

/// A shape that is split until the items and the positions have axes of their own.
pub struct Split {
    /// The sizes.
    pub shape: Shape,
    /// For each, the axis that it is a part of.
    axes: Vec<usize>,
    /// Where the items and the positions are in `shape`.
    pub layout: Layout,
}

impl Layout {
    /// The layout with an axis for the items, unless `batch` is 1, and another for the positions.
    pub fn plain(batch: &Dim, [items, positions]: [usize; 2]) -> Self {
        let place = |axis| Place { axis, step: Dim::ONE };
        Self { batch: (*batch != 1).then(|| place(items)), seq: place(positions) }
    }

    /// The places, with that of the positions last.
    pub fn places(&self) -> impl Iterator<Item = &Place> {
        self.batch.iter().chain([&self.seq])
    }

    /// Whether tokens lie along `axis`.
    pub fn uses(&self, axis: usize) -> bool {
        self.places().any(|place| place.axis == axis)
    }

    /// The layout with each axis replaced, if `moved` gives one for each.
    pub fn moved(&self, moved: impl Fn(usize) -> Option<usize>) -> Option<Self> {
        let place = |it: &Place| Some(Place { axis: moved(it.axis)?, step: it.step.clone() });
        let batch = match &self.batch {
            Some(batch) => Some(place(batch)?),
            None => None,
        };
        Some(Self { batch, seq: place(&self.seq)? })
    }

    /// The layout after a reshape, unless that cuts the items or the positions, of which there are `sizes`.
    pub fn reshaped(&self, from: &[Dim], to: &[Dim], sizes: &[Dim; 2]) -> Option<Self> {
        let place = |it: &Place, count: &Dim| {
            let stride = &it.step * from[it.axis + 1..].iter().product::<Dim>();
            (0..to.len()).find_map(|axis| {
                let step = stride.exactly_over(&to[axis + 1..].iter().product())?;
                to[axis].exactly_over(&(&step * count)).map(|_| Place { axis, step })
            })
        };
        let batch = match &self.batch {
            Some(batch) => Some(place(batch, &sizes[0])?),
            None => None,
        };
        Some(Self { batch, seq: place(&self.seq, &sizes[1])? })
    }

    /// Splits `shape`, if it holds `sizes` items and positions in this layout.
    pub fn split(&self, shape: &[Dim], sizes: &[Dim; 2]) -> Option<Split> {
        let mut marks = Vec::from_iter(self.batch.iter().map(|it| (it, 0)).chain([(&self.seq, 1)]));
        // The outer of two on one axis goes first.
        if let [(batch, _), (seq, _)] = marks[..]
            && seq.step.exactly_over(&(&batch.step * &sizes[0])).is_some()
        {
            marks.reverse();
        }
        let (mut parts, mut found) = (Vec::new(), [0; 2]);
        for (axis, size) in shape.iter().enumerate() {
            let (mut rest, before) = (size.clone(), parts.len());
            for &(place, which) in marks.iter().filter(|(place, _)| place.axis == axis) {
                let outer = rest.exactly_over(&(&place.step * &sizes[which]))?;
                parts.extend((outer != 1).then_some((outer, axis)));
                found[which] = parts.len();
                parts.push((sizes[which].clone(), axis));
                rest = place.step.clone();
            }
            parts.extend((rest != 1 || parts.len() == before).then_some((rest, axis)));
        }
        let (shape, axes) = parts.into_iter().unzip();
        Some(Split { shape, axes, layout: Self::plain(&sizes[0], found) })
    }
}

/// What an attention whose keys are packed [`Tokens`] needs beyond its operands.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Packing {
    /// The shape of the scores in the padded batch, by which the score expression is indexed. The items
    /// are the outer part of its first axis.
    pub scores: Shape,
    /// Whether the queries and the results are the same tokens. Otherwise they are not packed.
    pub has_queries: bool,
}

/// The tokens that are kept of a padded batch, in order. All four are tensors of `i64`.
#[derive(Clone, Copy, Debug)]
pub struct Tokens {
    /// `[batch + 1]`: the number of each item's first token, and then the number of tokens.
    pub starts: NodeId,
    /// `[tokens]`: each token's item.
    pub items: NodeId,
    /// `[tokens]`: each token's position in its item.
    pub positions: NodeId,
    /// `[batch, seq]`: the number of the token at each position, or -1.
    pub slots: NodeId,
}

impl Tokens {
    /// How many arguments they are of an attention with a [`Packing`].
    pub const ARGUMENTS: usize = 4;

    /// The tokens at which `kept`, `bool[batch, seq]`, is true. Their number is a new symbol.
    pub fn new(g: &mut Graph, kept: NodeId) -> Result<Self> {
        let ([batch, seq], flat) = (g.sizes(kept)?, g.flat(kept)?);
        let ones = g.cast(flat, DType::I64)?;
        let so_far = g.add(Op::Scan(Binary::Add), &[ones])?;
        let (all, zero) = (&batch * &seq, || Expr::Const(0i64.into()));
        let starts = g.compute(&[&batch + 1], |s, i| {
            let end = &i[0] * &seq - 1;
            Expr::choose(end.within(&all), s.load(so_far, [end]), zero())
        })?;
        let slots = g.eval(t(flat).select(t(so_far) - 1.0, Scalar::from(-1i64)))?;
        // Each position that is dropped goes to a spare slot at the end.
        let (room, numbers) = (g.fill(0i64.into(), &[&all + 1])?, g.iota(&all)?);
        let (places, total) = (g.put(room, slots, numbers)?, g.part(starts, 0, &batch, &Dim::ONE)?);
        let count = g.size_from(total, "tokens")?;
        let most = i64::try_from(g.facts().range(&all).1).ok().filter(|&most| most < 1 << 40);
        g.require(count.ge(0) & count.le(&all) & most.map_or(true.into(), |most| count.le(most)))?;
        let places = g.part(places, 0, &Dim::ZERO, &count)?;
        let items = g.eval(t(places) / seq.max(1))?;
        let positions = g.eval(t(places) - t(items) * &seq)?;
        Ok(Self { starts, items, positions, slots: g.reshape(slots, &[batch, seq])? })
    }

    /// The last arguments of an attention with a [`Packing`].
    pub fn of(args: &[NodeId]) -> Self {
        let &[starts, items, positions, slots] = args.last_chunk().expect("the graph was verified");
        Self { starts, items, positions, slots }
    }

    /// The inverse of [`Tokens::of`].
    pub fn arguments(self) -> [NodeId; Self::ARGUMENTS] {
        [self.starts, self.items, self.positions, self.slots]
    }

    fn split(self, g: &Graph, shape: &[Dim], layout: &Layout) -> Result<Split> {
        layout.split(shape, &g.sizes(self.slots)?).ok_or_else(|| g.error("has no tokens there"))
    }

    /// What `shape` becomes when its tokens are packed: one item, as long as all of them.
    pub fn packed_shape(self, g: &Graph, shape: &[Dim], layout: &Layout) -> Result<Shape> {
        let (split, mut packed) = (self.split(g, shape, layout)?, vec![Dim::ONE; shape.len()]);
        for (part, (size, &axis)) in split.shape.iter().zip(&split.axes).enumerate() {
            match part == split.layout.seq.axis {
                true => packed[axis] = &packed[axis] * g.ty(self.items).count(),
                false if split.layout.uses(part) => {}
                false => packed[axis] = &packed[axis] * size,
            }
        }
        Ok(packed)
    }

    /// The packed form of a [`Op::Compute`] with a plain layout. An argument with a layout in `packed` is
    /// packed already, and is read at the element's own token.
    pub fn compute(
        self,
        g: &mut Graph,
        (expr, shape): (&Expr, &[Dim]),
        args: &[NodeId],
        layout: &Layout,
        packed: &[Option<Layout>],
    ) -> Result<NodeId> {
        let ([batch, seq], rank) = (g.sizes(self.slots)?, shape.len());
        let token = Dim::from(Index::new(layout.seq.axis));
        // Two lookups around the expression give the item and the position.
        let renumbered = |index: usize| match index {
            _ if index == layout.seq.axis => rank + 1,
            _ if layout.uses(index) => rank,
            _ => index + if index < rank { 0 } else { 2 },
        };
        let mut expr = expr.map_dims(&mut |dim| {
            dim.substitute(&|atom| match atom {
                anyshape_core::dim::Atom::Index(index) => {
                    Some(Index::new(renumbered(index.get())).into())
                }
                _ => None,
            })
        });
        expr = expr.map_loads(&|arg, at| {
            let mut at = at.to_vec();
            if let Some(own) = &packed[arg] {
                own.places().for_each(|place| at[place.axis] = Dim::ZERO);
                at[own.seq.axis] = token.clone();
            }
            Expr::Load(arg, at)
        });
        for (number, extent) in [(1, seq), (0, batch)] {
            let mut is_used = false;
            expr.map_dims(&mut |dim| {
                is_used |= dim.has_index(Index::new(rank + number));
                dim.clone()
            });
            let value = Expr::Load(args.len() + number, vec![token.clone()]).into();
            expr = match is_used {
                true => Expr::Lookup { value, extent, wrap: false, body: expr.into() },
                false => expr.map_dims(&mut |dim| {
                    dim.substitute(&|atom| match atom {
                        anyshape_core::dim::Atom::Index(index) if index.get() > rank + number => {
                            Some(Index::new(index.get() - 1).into())
                        }
                        _ => None,
                    })
                }),
            };
        }
        let all = [args, &[self.items, self.positions]].concat();
        let (expr, args) =
            Scope::write(rank, |s, _| expr.map_loads(&|arg, at| s.load(all[arg], at)));
        let shape = self.packed_shape(g, shape, layout)?;
        g.add(Op::Compute(expr, shape), &args)
    }

    /// Packs the tokens of `x`.
    pub fn gather(self, g: &mut Graph, x: NodeId, layout: &Layout) -> Result<NodeId> {
        let (split, packed) =
            (self.split(g, &g.shape(x), layout)?, self.packed_shape(g, &g.shape(x), layout)?);
        let (x, load) =
            (g.reshape(x, &split.shape)?, Expr::Load(0, Scope::index(split.shape.len())));
        let rows = self.compute(g, (&load, &split.shape), &[x], &split.layout, &[None])?;
        g.reshape(rows, &packed)
    }

    /// Unpacks `x` into `shape`, with `fill` at the positions that were dropped.
    pub fn spread(
        self,
        g: &mut Graph,
        x: NodeId,
        (shape, layout): (&[Dim], &Layout),
        fill: Scalar,
    ) -> Result<NodeId> {
        let (split, count) = (self.split(g, shape, layout)?, g.ty(self.items).count());
        let (own, rows) = (&split.layout, self.packed_shape(g, &split.shape, &split.layout)?);
        let (x, slots) = (g.reshape(x, &rows)?, g.eval(t(self.slots) + 1.0)?);
        let dense = g.compute(&split.shape, |s, i| {
            let item = own.batch.as_ref().map_or(Dim::ZERO, |place| i[place.axis].clone());
            s.lookup(s.load(slots, [item, i[own.seq.axis].clone()]), &(&count + 1), false, |slot| {
                let mut at = replaced(i, own.seq.axis, &slot - 1);
                own.batch.iter().for_each(|place| at[place.axis] = Dim::ZERO);
                Expr::choose(slot.ge(1), s.load(x, at), Expr::Const(fill))
            })
        })?;
        g.reshape(dense, shape)
    }

    /// The same tokens, with each item's moved to the start of its row. It serves only for `spread`.
    pub fn left_aligned(self, g: &mut Graph) -> Result<Self> {
        let [batch, seq] = g.sizes(self.slots)?;
        let [start, end] = [0, 1].map(|shift| {
            g.compute(&[batch.clone(), Dim::ONE], |s, i| s.load(self.starts, [&i[0] + shift]))
        });
        let slots = t(start?) + g.iota(&seq)?;
        Ok(Self { slots: g.eval(slots.lt(end?).select(&slots, Scalar::from(-1i64)))?, ..self })
    }
}

impl Packing {
    /// The layout of an operand of the attention in the padded batch, whose positions are on `axis`.
    pub fn layout(&self, batch: &Dim, axis: usize) -> Option<Layout> {
        let mut layout = Layout::plain(batch, [0, axis]);
        if let Some(place) = &mut layout.batch {
            place.step = self.scores[0].exactly_over(batch).filter(|_| self.scores.len() > 2)?;
        }
        Some(layout)
    }
}

impl Graph {
    /// Defines an attention with a [`Packing`] on the padded batch, where a dropped token is zeros. The
    /// score gives such a key no weight.
    pub(super) fn define_packed_attention(
        &mut self,
        plain: Op,
        packing: &Packing,
        args: &[NodeId],
    ) -> Result<NodeId> {
        let (tokens, rank) = (Tokens::of(args), packing.scores.len());
        let ([batch, seq], mut args) =
            (self.sizes(tokens.slots)?, args[..args.len() - Tokens::ARGUMENTS].to_vec());
        let layout = |axis| packing.layout(&batch, axis).expect("the graph was verified");
        for (arg, axis) in args
            .iter_mut()
            .zip([rank - 2, rank - 1, rank - 2])
            .skip(usize::from(!packing.has_queries))
        {
            let shape = [&packing.scores[..rank - 2], &self.shape(*arg)[rank - 2..]].concat();
            let (shape, zero) =
                (replaced(&shape, axis, seq.clone()), Scalar::int(self.dtype(*arg), 0));
            *arg = tokens.spread(self, *arg, (&shape, &layout(axis)), zero)?;
        }
        let result = self.add(plain, &args)?;
        if packing.has_queries {
            tokens.gather(self, result, &layout(rank - 2))
        } else {
            Ok(result)
        }
    }

    /// The shape of the scores of an attention node.
    pub fn scores_shape(&self, attention: NodeId) -> Shape {
        let (node, last) = (&self[attention], self.rank(attention) - 1);
        match &node.op {
            Op::Attention { packing: Some(packing), .. } => {
                self.facts().simplify_all(&packing.scores)
            }
            _ => replaced(&self.shape(attention), last, self.shape(node.args[1]).swap_remove(last)),
        }
    }
}
