//! Interpolation: which elements of an image a fractional position reads, and with what weights.

use anyshape_graph::Scope;

use super::prelude::*;

/// How an element's weight falls with its distance from the position that is read.
#[derive(Clone, Copy, PartialEq)]
pub enum Filter {
    /// Ties go to the even index.
    Nearest,
    Linear,
    /// Keys's cubic, with this slope at a distance of 1.
    Cubic(f64),
}

impl Filter {
    /// How many elements have a weight.
    pub fn width(self) -> i64 {
        match self {
            Self::Nearest => 1,
            Self::Linear => 2,
            Self::Cubic(_) => 4,
        }
    }

    fn weight(self, distance: &Term) -> Term {
        let d = distance;
        match self {
            Self::Nearest => d * 0.0 + 1.0,
            Self::Linear => (-d.clone() + 1.0).max(0.0),
            Self::Cubic(a) => {
                let (near, far) = (
                    (d * (a + 2.0) - (a + 3.0)) * d * d + 1.0,
                    (d - 1.0) * (d - 2.0) * (d - 2.0) * a,
                );
                d.ge(2.0).select(0.0, d.lt(1.0).select(near, far))
            }
        }
    }
}

/// What lies outside the image.
#[derive(Clone, Copy, PartialEq)]
pub enum Edge {
    Zero,
    /// The nearest element.
    Border,
    /// The mirror image about the outermost elements' centres.
    MirrorCentres,
    /// The mirror image about their outer sides.
    MirrorSides,
}

/// For each position of a table, the elements of one axis that it reads.
pub struct Taps {
    /// The indices to read, with the table's axes and one more for the taps. Each lies within the
    /// axis.
    at: NodeId,
    /// The weight of each tap, with the shape of `at` and the type that is summed.
    pub weights: NodeId,
    count: Dim,
    extent: Dim,
}

impl Taps {
    /// The taps of `filter` for each of `positions`, on an axis of size `extent`.
    pub fn around(
        g: &mut Graph,
        positions: NodeId,
        filter: Filter,
        extent: &Dim,
        edge: Edge,
    ) -> Result<Self> {
        Self::stretched(g, positions, (filter, t(1.0), filter.width().into()), extent, edge)
    }

    /// The taps of a widened filter, for antialiasing: distances are multiplied by `factor`, and
    /// there are `count` taps.
    pub fn stretched(
        g: &mut Graph,
        positions: NodeId,
        (filter, factor, count): (Filter, Term, Dim),
        extent: &Dim,
        edge: Edge,
    ) -> Result<Self> {
        let (dtype, x) = (g.dtype(positions), t(g.unsqueeze(positions, &[g.rank(positions)])?));
        let first = match filter {
            Filter::Nearest => x.map(Unary::Round),
            _ => x.map(Unary::Floor) - (count.floor_div(2) - 1),
        };
        let at = first + t(g.iota(&count)?).cast(dtype);
        let at = t(g.eval(at)?);
        let distance = g.eval((&at - x).map(Unary::Abs) * factor)?;
        let (mut weights, last) = (filter.weight(&t(distance)), extent - 1);
        let mirrored = |period: Dim, back: Dim| {
            let within = &at - (&at / &period).map(Unary::Floor) * period;
            within.min(-within.clone() + back)
        };
        let moved = match edge {
            Edge::Zero | Edge::Border => at.clone(),
            Edge::MirrorCentres => mirrored((&last * 2).max(1), &last * 2),
            Edge::MirrorSides => mirrored(extent * 2, extent * 2 - 1),
        };
        if edge == Edge::Zero {
            weights = (at.lt(0.0) | at.gt(&last)).select(0.0, weights);
        }
        let at = g.eval(moved.cast(DType::I64).min(last).max(0.0))?;
        Ok(Self { at, weights: g.eval(weights)?, count, extent: extent.clone() })
    }

    /// Reduces the weighted `read` of each element that `position` in the table takes.
    pub fn reduce(
        &self,
        s: &Scope,
        op: Binary,
        position: &[Dim],
        read: impl FnOnce(Dim) -> Expr,
    ) -> Expr {
        s.reduce(op, &self.count, |tap| {
            let entry = [position, &[tap]].concat();
            s.lookup(s.load(self.at, &entry[..]), &self.extent, false, |found| {
                // An element with no weight takes no part, even if it is infinite.
                let weight = s.load(self.weights, entry);
                let counts = weight.clone().cast(DType::Bool);
                Expr::map(Elementwise::Select, [counts, weight.clone() * read(found), weight])
            })
        })
    }

    /// The weighted sum over several axes, whose tables have one shape.
    pub fn sum_all(
        axes: &[Self],
        s: &Scope,
        position: &[Dim],
        read: &dyn Fn(&[Dim]) -> Expr,
    ) -> Expr {
        let Some((first, inner)) = axes.split_first() else { return read(&[]) };
        first.reduce(s, Binary::Add, position, |i| {
            Self::sum_all(inner, s, position, &|rest| {
                read(&[std::slice::from_ref(&i), rest].concat())
            })
        })
    }
}

/// The float type in which elements of `dtype` are interpolated.
pub fn interpolation_type(dtype: DType) -> DType {
    if dtype.size() <= 2 || dtype == DType::F32 { DType::F32 } else { DType::F64 }
}
