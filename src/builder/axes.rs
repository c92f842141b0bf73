//! The ways to name the axes of a reduction.

use std::ops::RangeFull;

use anyshape_graph::{NodeId, Result};

use super::state::State;

/// The axes of a reduction: one as in `-1`, several as in `[0, 2]`, or all as `..`.
/// They are removed, unless wrapped in [`keepdims`].
#[derive(Clone, Debug)]
pub struct Axes {
    /// `None` stands for all the axes.
    listed: Option<Vec<i64>>,
    kept: bool,
}

/// Keeps the reduced axes, with size 1: `&x - x.mean(keepdims(-1))`.
pub fn keepdims(axes: impl Into<Axes>) -> Axes {
    Axes { kept: true, ..axes.into() }
}

impl From<RangeFull> for Axes {
    fn from(_: RangeFull) -> Self {
        Self { listed: None, kept: false }
    }
}

macro_rules! integers {
    ($($axis:ty),*) => {$(
        impl From<&[$axis]> for Axes {
            fn from(axes: &[$axis]) -> Self {
                let widen = |&axis: &$axis| i64::try_from(axis).unwrap_or(i64::MAX);
                Self { listed: Some(axes.iter().map(widen).collect()), kept: false }
            }
        }

        impl<const N: usize> From<[$axis; N]> for Axes {
            fn from(axes: [$axis; N]) -> Self {
                axes[..].into()
            }
        }

        impl From<$axis> for Axes {
            fn from(axis: $axis) -> Self {
                [axis].into()
            }
        }
    )*};
}

integers!(i32, isize, usize);

impl Axes {
    /// The axes of `x`, counted from the start and in increasing order.
    pub(super) fn of(&self, g: &State, x: NodeId) -> Result<Vec<usize>> {
        let Some(listed) = &self.listed else { return Ok((0..g.rank(x)).collect()) };
        let mut axes = g.axes(listed, g.rank(x))?;
        axes.sort_unstable();
        Ok(axes)
    }

    /// Applies `reduce`, which leaves its axes with size 1, and then removes them unless they are kept.
    /// It may add axes in front.
    pub(super) fn reduce(
        &self,
        g: &mut State,
        x: NodeId,
        reduce: impl FnOnce(&mut State, &[usize]) -> Result<NodeId>,
    ) -> Result<NodeId> {
        let axes = self.of(g, x)?;
        let result = reduce(g, &axes)?;
        let added = g.rank(result) - g.rank(x);
        let removed = axes.iter().filter(|_| !self.kept).map(|axis| axis + added);
        g.squeeze(result, &removed.collect::<Vec<_>>())
    }
}
