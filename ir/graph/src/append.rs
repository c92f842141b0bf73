//! Recognises a cache to which each item appends at a position of its own, as GroupQueryAttention's does.

use anyshape_core::{Cond, Dim, Facts, Index};

use crate::{Expr, Graph, NodeId, Op, replaced};

/// A `[batch, heads, capacity, width]` that has, for each item, some past positions, then new ones, then zeros.
#[derive(Clone, Copy, Debug)]
pub struct Appended {
    /// The past positions.
    pub past: NodeId,
    /// The new positions.
    pub new: NodeId,
    /// `i64[batch]`: how many past positions stay.
    pub starts: NodeId,
}

impl Expr {
    /// The arm that is taken, as far as `facts` tell.
    fn taken(&self, facts: &Facts) -> &Expr {
        match self {
            Expr::If(cond, arms) if facts.proves(cond) => arms[0].taken(facts),
            Expr::If(cond, arms) if facts.proves(&!cond.clone()) => arms[1].taken(facts),
            _ => self,
        }
    }
}

impl Graph {
    /// The operands of `node`, if it appends to a cache.
    pub fn as_appended(&self, node: NodeId) -> Option<Appended> {
        let Op::Compute(Expr::Lookup { value, extent, wrap: false, body }, shape) = &self[node].op
        else {
            return None;
        };
        let (Expr::Load(starts, item), Expr::If(..), 4) = (&**value, &**body, shape.len()) else {
            return None;
        };
        let (args, mut facts) = (&self[node].args, self.facts().clone());
        let (index, start) = (facts.indices(shape), Dim::from(facts.index(extent)));
        let read = |cond: Cond, due: &[_]| {
            let facts = facts.assuming(&cond);
            // A load that was not proved to be in range has a check around it.
            let load = match body.taken(&facts) {
                Expr::Lookup { value, body, .. } if let Expr::Dim(at) = &**value => {
                    body.map_dims(&mut |dim| dim.with(Index::new(5), at))
                }
                other => other.clone(),
            };
            let Expr::Load(arg, at) = load else { return None };
            facts.same_shape(&at, due).then_some(args[arg])
        };
        let (at, past) = (&index[2] - &start, read(index[2].lt(&start), &index)?);
        let new = *args
            .iter()
            .find(|&&arg| arg != past && arg != args[*starts] && self.rank(arg) == 4)?;
        let added = self.shape(new).swap_remove(2);
        let is_zero = |expr: &Expr| matches!(expr, Expr::Const(zero) if zero.bits() == 0);
        let fits = facts.same_shape(item, &index[..1])
            && read(at.within(&added), &replaced(&index, 2, at.clone())) == Some(new)
            && is_zero(body.taken(&facts.assuming(&at.ge(&added))))
            && [past, new]
                .iter()
                .all(|&x| facts.same_shape(&replaced(&self.shape(x), 2, shape[2].clone()), shape));
        fits.then_some(Appended { past, new, starts: args[*starts] })
    }
}
