//! Type and shape inference: each operator's result type, and its preconditions.

mod algebra;
mod products;

use anyshape_core::limits::{DIM_ATOMS, RANK};
use anyshape_core::{Cond, DType, Dim, Shape, TensorType};
use anyshape_program::PANEL;

use crate::Packing;
use crate::{Graph, NodeId, Op};

const WRONG_ARITY: &str = "has the wrong number of arguments";

/// A precondition of an operator, with its description for errors.
pub(super) struct Need {
    pub cond: Cond,
    pub why: &'static str,
}

#[derive(Default)]
pub struct Needs(Vec<Need>);

impl Needs {
    fn add(&mut self, cond: Cond, why: &'static str) {
        if cond != Cond::TRUE {
            self.0.push(Need { cond, why });
        }
    }

    fn same(&mut self, a: &[Dim], b: &[Dim], why: &'static str) {
        self.add((a.len() == b.len()).into(), why);
        a.iter().zip(b).for_each(|(a, b)| self.add(a.equals(b), why));
    }

    fn sizes(&mut self, shape: &[Dim]) -> Shape {
        shape.iter().for_each(|size| self.add(size.ge(0), "sizes that are not negative"));
        shape.to_vec()
    }

    fn panels(&mut self, shape: &[Dim], depth: &Dim, cols: &Dim) {
        self.same(
            shape,
            &[cols.ceil_div(PANEL), depth.clone(), PANEL.into()],
            "panels that cover the columns",
        );
    }

    /// The shape of a matrix product.
    fn product(&mut self, a: &[Dim], b: &[Dim]) -> Result<Shape, String> {
        let ([batch @ .., rows, depth], [other @ .., inner, cols]) = (a, b) else {
            return Err("needs at least two axes".into());
        };
        if !other.is_empty() {
            self.same(batch, other, "equal leading axes");
        }
        self.add(depth.equals(inner), "equal inner sizes");
        Ok([batch, &[rows.clone(), cols.clone()]].concat())
    }
}

/// The type with the element type of `x` and this shape.
fn like(x: &TensorType, shape: Shape) -> TensorType {
    TensorType::new(x.dtype, shape)
}

fn ensure(holds: bool, problem: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(problem.to_owned()) }
}

/// The types that an attention's score expression sees: the product stands in for the queries.
pub(super) fn score_arguments(args: &[TensorType], packing: Option<&Packing>) -> Vec<TensorType> {
    let mut types = args.to_vec();
    types[0].dtype = DType::F32;
    if let Some((last, keys)) = types[0].shape.last_mut().zip(args[1].shape.last()) {
        *last = keys.clone();
    }
    packing.iter().for_each(|it| types[0].shape.clone_from(&it.scores));
    types
}

impl Graph {
    /// The type of `op` on arguments of `types`, or what is wrong with them.
    pub(super) fn infer(
        &self,
        op: &Op,
        args: &[NodeId],
        types: &[TensorType],
    ) -> Result<(TensorType, Vec<Need>), String> {
        let computes = op.is_anchor()
            || matches!(
                op,
                Op::Conv(_) | Op::QuantizedMatMul { .. } | Op::Mean(_) | Op::Sort { .. } | Op::Kth
            );
        // Quantised weights may have 2 or 4 bits.
        let is_code = |at| at == 1 && matches!(op, Op::QuantizedMatMul { .. });
        if let Some((_, narrow)) =
            (0..).zip(types).find(|&(at, ty)| computes && ty.dtype.is_narrow() && !is_code(at))
        {
            return Err(format!("is not defined for {}: cast it first", narrow.dtype));
        }
        let mut needs = Needs::default();
        let ty = match op {
            Op::Input(_)
            | Op::Constant(_)
            | Op::Weight(..)
            | Op::CallNumber
            | Op::Seed
            | Op::Fill(..)
            | Op::Dims(..)
            | Op::Bind(_)
            | Op::Define(..)
            | Op::Control(_)
            | Op::Result(_) => algebra::structural(self, op, args, types, &mut needs),
            Op::Map(_) | Op::Demote(_) | Op::Reduce(..) | Op::Mean(_) | Op::Compute(..) => {
                algebra::computed(op, types, &mut needs)
            }
            Op::Reshape(_)
            | Op::Transpose(_)
            | Op::Broadcast(_)
            | Op::Slice { .. }
            | Op::Pad { .. }
            | Op::Concat(_)
            | Op::Gather(_) => algebra::moved(self, op, types, &mut needs),
            Op::Scatter(_) | Op::Update { .. } | Op::Scan(_) | Op::Sort { .. } | Op::Kth => {
                algebra::ordered(self, op, args, types, &mut needs)
            }
            Op::MatMul
            | Op::QuantizedMatMul { .. }
            | Op::Conv(_)
            | Op::Softmax
            | Op::Norm { .. }
            | Op::Attention { .. } => products::logical(op, types, &mut needs),
            Op::Physical(op) => products::physical(op, types, &mut needs),
        }?;
        if ty.shape.len() > RANK {
            return Err(format!("has {} axes, and the limit is {RANK}", ty.shape.len()));
        } else if ty.shape.iter().any(|size| size.size() > DIM_ATOMS) {
            return Err(format!("has a size of more than {DIM_ATOMS} parts"));
        }
        ensure(!ty.shape.iter().any(Dim::has_indices), "has a size that depends on an index")?;
        let overflows = ty.shape.iter().any(Dim::is_undefined) || ty.count().is_undefined();
        ensure(!overflows, "has a size that overflows or divides by zero")?;
        Ok((ty, needs.0))
    }
}
