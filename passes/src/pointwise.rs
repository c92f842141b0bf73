//! Splits the pointwise part of a `compute` node into elementwise maps.
//!
//! ```text
//! compute %x, %b as mul($0[i0, i1], exp($1[i1]))  =>  mul %x, (compute %b as exp($0[i1]))
//! ```
//!
//! A user's operator can then be fused into an epilogue, and match the rewrite rules, as a built-in
//! one does.

use anyshape_core::{DType, Dim};
use anyshape_graph::{Expr, Graph, NodeId, Op, Result, Scope};

/// Rewrites the pointwise part of each `compute` node as elementwise maps.
pub fn split_pointwise(graph: &Graph) -> Result<Graph> {
    graph.rebuild(|new, id, args| {
        let op = &graph[id].op;
        let Op::Compute(expr, shape) = op else {
            return crate::within_bodies(new, op, args, split_pointwise);
        };
        let mut facts = new.facts().clone();
        let index = facts.indices(shape);
        let computed = |&arg: &NodeId| {
            !new[arg].args.is_empty() && new.facts().same_shape(&new.shape(arg), shape)
        };
        let mut in_place: Vec<bool> = args.iter().map(computed).collect();
        expr.visit(&mut |part| {
            if let Expr::Load(arg, at) = part {
                in_place[*arg] = in_place[*arg] && facts.simplify_all(at) == index;
            }
        });
        let split = Split { args, shape, in_place };
        split.reads_in_place(expr).then(|| split.add(new, expr)).transpose()
    })
}

struct Split<'a> {
    args: &'a [NodeId],
    shape: &'a [Dim],
    /// For each argument, whether it is computed, and is only read at the element's own index.
    in_place: Vec<bool>,
}

impl Split<'_> {
    /// Whether only elementwise maps lead from a load of such an argument to `expr`.
    fn reads_in_place(&self, expr: &Expr) -> bool {
        match expr {
            Expr::Load(arg, _) => self.in_place[*arg],
            Expr::Map(_, parts) => parts.iter().any(|part| self.reads_in_place(part)),
            Expr::If(_, arms) => {
                arms.iter().all(|arm| self.is_total(arm))
                    && arms.iter().any(|arm| self.reads_in_place(arm))
            }
            _ => false,
        }
    }

    /// Whether `expr` may be evaluated at any index, even where a condition excludes it.
    fn is_total(&self, expr: &Expr) -> bool {
        match expr {
            Expr::Const(_) => true,
            Expr::Load(arg, _) => self.in_place[*arg],
            Expr::Map(map, parts) => !map.divides() && parts.iter().all(|x| self.is_total(x)),
            _ => false,
        }
    }

    fn add(&self, g: &mut Graph, expr: &Expr) -> Result<NodeId> {
        let shape = self.shape.to_vec();
        match expr {
            Expr::Const(value) => g.add(Op::Fill(*value, shape), &[]),
            Expr::Load(arg, _) if self.in_place[*arg] => Ok(self.args[*arg]),
            Expr::Map(map, parts) if self.reads_in_place(expr) => {
                let parts: Result<Vec<_>> = parts.iter().map(|part| self.add(g, part)).collect();
                g.add(Op::Map(*map), &parts?)
            }
            Expr::If(cond, arms) if self.reads_in_place(expr) => {
                let holds = self.add(g, &Expr::Dim(cond.clone().into()).cast(DType::Bool))?;
                let (then, otherwise) = (self.add(g, &arms[0])?, self.add(g, &arms[1])?);
                g.select(holds, then, otherwise)
            }
            _ => {
                let (rest, args) = Scope::write(shape.len(), |scope, _| {
                    expr.map_loads(&|arg, at| scope.load(self.args[arg], at))
                });
                g.add(Op::Compute(rest, shape), &args)
            }
        }
    }
}
