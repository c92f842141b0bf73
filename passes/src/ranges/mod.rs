//! Bounds the values of a graph's nodes from its constants, whatever its integer inputs are.
//!
//! An embedding table bounds what is gathered from it, a norm bounds its result, and a matmul is bounded
//! by the lengths of its rows and columns. So a transformer's values can be proved finite.

mod interval;
mod weights;

use anyshape_core::scalar::{Binary, Func, Unary};
use anyshape_core::{Dim, Facts, TensorType};
use anyshape_graph::{Elementwise, Expr, Graph, NodeId, Op};
pub use interval::Interval;
pub use weights::is_finite_constant;

/// Room for the rounding errors of a long sum.
const SLACK: f64 = 1.01;

/// What is known of one node.
#[derive(Clone, Copy)]
struct Bound {
    values: Interval,
    /// The greatest Euclidean length of a row along the last axis. It is NaN if none is known.
    length: f64,
}

/// The bounds of the nodes of a graph, up to some node.
pub struct Ranges<'g> {
    pub graph: &'g Graph,
    pub facts: Facts,
    bounds: Vec<Bound>,
}

/// Gives the interval of an argument of an expression, at an index under some facts.
pub type Load<'a> = dyn Fn(usize, &[Dim], &Facts) -> Interval + 'a;

impl std::ops::Index<NodeId> for Ranges<'_> {
    type Output = Interval;

    fn index(&self, id: NodeId) -> &Interval {
        &self.bounds[id.get()].values
    }
}

impl<'g> Ranges<'g> {
    /// Bounds every node under `facts`. Where `given` has an interval for a node, that stands. It sees the
    /// bounds of the earlier nodes.
    pub fn new(
        graph: &'g Graph,
        facts: Facts,
        mut given: impl FnMut(&Self, NodeId) -> Option<Interval>,
    ) -> Self {
        let mut ranges = Self { graph, facts, bounds: Vec::new() };
        for id in graph.ids() {
            let unknown = |values| Bound { values, length: f64::NAN };
            let Bound { values, length } =
                given(&ranges, id).map_or_else(|| ranges.infer(id), unknown);
            let columns = graph.shape(id).last().map_or(1.0, |size| ranges.most(size));
            ranges
                .bounds
                .push(Bound { values, length: length.min(values.peak() * columns.sqrt()) });
        }
        ranges
    }

    /// The greatest value of a size.
    pub fn most(&self, size: &Dim) -> f64 {
        self.facts.range(size).1.clamp(0, i64::MAX.into()) as f64
    }

    fn infer(&self, id: NodeId) -> Bound {
        let (graph, node, dtype) = (self.graph, &self.graph[id], self.graph.dtype(id));
        let arg = |position: usize| self.bounds[node.args[position].get()];
        let columns = || graph.shape(node.args[0]).last().map_or(1.0, |size| self.most(size));
        let values = |values| Bound { values, length: f64::NAN };
        let sum = |most: f64| match Interval::within(most * SLACK).rounded(dtype) {
            finite if finite.is_finite() => finite,
            _ => Interval::ANY,
        };
        let keeps_rows = || graph.shape(node.args[0]).last() == graph.shape(id).last();
        match &node.op {
            Op::Constant(tensor) => weights::bound(tensor),
            Op::Reshape(_) | Op::Broadcast(_) if keeps_rows() => arg(0),
            Op::Reshape(_)
            | Op::Broadcast(_)
            | Op::Transpose(_)
            | Op::Slice { .. }
            | Op::Gather(_) => values(arg(0).values),
            &Op::Map(function) => {
                let all = Vec::from_iter(node.args.iter().map(|&arg| self[arg]));
                let length = match function {
                    Elementwise::Binary(Binary::Add | Binary::Sub) => arg(0).length + arg(1).length,
                    Elementwise::Binary(Binary::Mul) => {
                        (arg(0).length * all[1].peak()).min(arg(1).length * all[0].peak())
                    }
                    Elementwise::Binary(Binary::Max) if all[1].peak() == 0.0 => arg(0).length,
                    Elementwise::Func(Func::Gelu)
                    | Elementwise::Unary(Unary::Neg)
                    | Elementwise::Cast(_) => arg(0).length,
                    _ => f64::NAN,
                };
                let values = Interval::apply(function, &all, dtype);
                let is_rounded = dtype.is_float() && values.is_finite();
                Bound { values, length: if is_rounded { length * SLACK } else { f64::NAN } }
            }
            Op::MatMul => match weights::of_matrix(graph, node.args[1]) {
                Some([column, whole]) if dtype.is_float() => Bound {
                    values: sum(arg(0).length * column),
                    length: arg(0).length * whole * SLACK,
                },
                _ => values(sum(arg(0).length * columns().sqrt() * arg(1).values.peak())),
            },
            Op::QuantizedMatMul { .. } => {
                let weight = (arg(1).values.peak() + arg(3).values.peak()) * arg(2).values.peak();
                values(sum(2.0 * arg(0).length * columns().sqrt() * weight))
            }
            Op::Conv(_) => {
                let terms: f64 =
                    graph.shape(node.args[1])[1..].iter().map(|size| self.most(size)).product();
                values(sum(terms * arg(0).values.peak() * arg(1).values.peak()))
            }
            // The sum of the squares may overflow, which gives zeros, but the mean must not.
            Op::Norm { epsilon, .. }
                if epsilon.to_f64() > 0.0
                    && sum(2.0 * columns() * arg(0).values.peak()).is_finite() =>
            {
                Bound { values: sum(columns().sqrt()), length: columns().sqrt() * SLACK }
            }
            Op::Softmax if arg(0).values.is_finite() => {
                Bound { values: Interval { low: 0.0, high: SLACK }, length: SLACK }
            }
            Op::Scan(Binary::Add) => values(sum(arg(0).values.peak() * columns())),
            op => {
                let types: Vec<TensorType> = node.args.iter().map(|&arg| graph.ty(arg)).collect();
                let Some(formula) = op.formula(&types, &graph.ty(id)) else {
                    return values(Interval::of_type(dtype));
                };
                let mut facts = self.facts.clone();
                let index = facts.indices(&graph.shape(id));
                values(self.eval(&formula, &types, (&index, &facts), &|position, _, _| {
                    arg(position).values
                }))
            }
        }
    }

    /// The values of `expr` at `index`, for arguments of these `types`.
    pub fn eval(
        &self,
        expr: &Expr,
        types: &[TensorType],
        (index, facts): (&[Dim], &Facts),
        load: &Load<'_>,
    ) -> Interval {
        let dtype = || expr.dtype(types, index.len()).expect("the graph was verified");
        let within = |extent: &Dim, body: &Expr| {
            let mut facts = facts.clone();
            let next = facts.index(&extent.at(index));
            self.eval(body, types, (&[index, &[next.into()]].concat(), &facts), load)
        };
        match expr {
            Expr::Const(value) => Interval::point(value.to_f64()).rounded(value.dtype()),
            Expr::Dim(dim) => {
                let (low, high) = facts.range(&facts.simplify(&dim.at(index)));
                Interval { low: low as f64, high: high as f64 }.rounded(dtype())
            }
            Expr::Load(arg, at) => {
                load(*arg, &Vec::from_iter(at.iter().map(|i| facts.simplify(&i.at(index)))), facts)
            }
            Expr::Map(function, parts) => {
                let args = parts.iter().map(|part| self.eval(part, types, (index, facts), load));
                Interval::apply(*function, &Vec::from_iter(args), dtype())
            }
            Expr::If(cond, arms) => {
                let arm = |number: usize| self.eval(&arms[number], types, (index, facts), load);
                match facts.simplify_cond(&cond.map(&mut |dim| dim.at(index))).as_const() {
                    Some(holds) => arm(usize::from(!holds)),
                    None => arm(0).hull(arm(1)),
                }
            }
            Expr::Reduce(op, extent, body) => {
                let (term, (least, most)) = (within(extent, body), facts.range(&extent.at(index)));
                let none = op
                    .identity(dtype())
                    .filter(|_| least < 1)
                    .map_or(term, |it| Interval::point(it.to_f64()));
                match op {
                    Binary::Min | Binary::Max | Binary::And | Binary::Or => term.hull(none),
                    Binary::Add if term.is_finite() => {
                        let most = most.min(i64::MAX.into()) as f64 * SLACK;
                        let total = Interval::around([0.0, term.low * most, term.high * most])
                            .rounded(dtype());
                        if total.is_finite() { total } else { Interval::ANY }
                    }
                    _ => Interval::of_type(dtype()),
                }
            }
            Expr::Lookup { value, wrap: false, body, .. } if let Expr::Dim(dim) = &**value => {
                self.eval(body, types, (&[index, &[dim.at(index)]].concat(), facts), load)
            }
            Expr::Lookup { extent, body, .. } => within(extent, body),
        }
    }
}
