//! What the classical models share: the input as rows, transforms of the scores, and class labels.

use std::f64::consts::{PI, SQRT_2};

use super::encoders::Listed;
use crate::ops::prelude::*;
use crate::ops::reduce::sum;
use crate::value::Value;

/// The first input as a matrix of `dtype` with a row for each sample. A vector is one sample.
pub fn samples(g: &mut Graph, n: &Node, dtype: DType) -> Result<NodeId> {
    let x = g.cast(n.input(0)?, dtype)?;
    ensure!([1, 2].contains(&g.rank(x)), "it needs one or two axes");
    Ok(if g.rank(x) == 1 { g.unsqueeze(x, &[0])? } else { x })
}

/// The attribute `name` as a constant matrix of `rows` rows.
pub fn matrix(g: &mut Graph, n: &Node, name: &str, rows: usize) -> Result<NodeId> {
    let values = n.required(name, Node::floats)?;
    let is_whole = rows > 0 && values.len().is_multiple_of(rows);
    ensure!(is_whole, "the {} values of `{name}` do not make {rows} rows", values.len());
    Ok(g.constant(Tensor::new(&[rows, values.len() / rows], values)?))
}

/// The dot product of each row of `x` with each row of `weights`.
pub fn dot_rows(g: &mut Graph, x: NodeId, weights: NodeId) -> Result<NodeId> {
    let ([_, given], [_, wanted]) = (g.sizes(x)?, g.sizes(weights)?);
    g.need(given.equals(&wanted), &format!("it needs {} features", g.names().show(&wanted)))?;
    let weights = g.transpose(weights, &[1, 0])?;
    Ok(g.matmul(x, weights)?)
}

/// A classifier's labels, from the attribute `ints` or `classlabels_strings`, and their number.
pub fn labels<'m>(g: &mut Graph, n: &Node<'_, 'm>, ints: &str) -> Result<(Listed<'m>, usize)> {
    let labels = Listed::of(g, n, ints, "classlabels_strings")?;
    let count = labels.len(g).as_const().unwrap_or(0) as usize;
    Ok((labels, count))
}

/// A classifier's outputs: the label of each sample, from a column of class numbers, and `scores`.
pub fn classified(
    g: &mut Graph,
    labels: &Listed,
    class: Term,
    scores: NodeId,
) -> Result<Vec<Value>> {
    let class = g.eval(class.cast(DType::I64))?;
    let class = g.flat(class)?;
    Ok(vec![labels.at(g, class)?, Value::Tensor(scores)])
}

/// The class with the highest score in each row, as a column. The first wins a tie.
pub fn best_class(g: &mut Graph, scores: NodeId) -> Result<Term> {
    Ok(t(g.position_of_extreme(Binary::Max, scores, 1, false)?))
}

/// A model's `post_transform`.
#[derive(Clone, Copy, PartialEq)]
pub enum Transform {
    None,
    Softmax,
    Logistic,
    /// A softmax in which a score of 0 stays 0.
    SoftmaxZero,
    Probit,
}

impl Transform {
    /// In the order of the numbers that TreeEnsemble gives them.
    pub const ALL: [(&str, Self); 5] = [
        ("NONE", Self::None),
        ("SOFTMAX", Self::Softmax),
        ("LOGISTIC", Self::Logistic),
        ("SOFTMAX_ZERO", Self::SoftmaxZero),
        ("PROBIT", Self::Probit),
    ];

    pub fn of(n: &Node) -> Result<Self> {
        let name = n.string("post_transform").unwrap_or("NONE");
        let found = Self::ALL.iter().find(|(known, _)| *known == name);
        let Some(&(_, transform)) = found else { invalid!("there is no transform `{name}`") };
        Ok(transform)
    }

    /// Transforms each row of `scores`.
    pub fn apply(self, g: &mut Graph, scores: NodeId) -> Result<NodeId> {
        let x = t(scores);
        let result = match self {
            Self::None => x,
            Self::Softmax => t(g.add(Op::Softmax, &[scores])?),
            Self::Logistic => x.map(Func::Sigmoid),
            Self::SoftmaxZero => {
                let shifted = &x - g.reduce(Binary::Max, scores, &[1])?;
                let weights = x.map(Unary::Abs).le(1e-7).select(0.0, shifted.map(Func::Exp));
                &weights / sum(g, weights.clone(), &[1])?
            }
            Self::Probit => probit(&x),
        };
        Ok(g.eval(result)?)
    }

    /// The scores of both classes of a binary classifier, from the column of the second class. That
    /// of the first is its complement if it `is_probability`, and else its negative.
    pub fn both_classes(
        self,
        g: &mut Graph,
        score: NodeId,
        is_probability: bool,
    ) -> Result<NodeId> {
        let complements = match self {
            Self::Probit => unsupported!("PROBIT does not define the first of two classes"),
            Self::Logistic => false,
            _ => is_probability,
        };
        let first = g.eval(if complements { t(1.0) - score } else { -t(score) })?;
        let both = g.concat(&[first, score], 1)?;
        // As in ONNX Runtime, a softmax is not applied to a single score.
        if self == Self::Logistic { self.apply(g, both) } else { Ok(both) }
    }
}

/// The normal distribution's quantile, by Winitzki's approximation of the inverse error function.
/// ONNX's reference and ONNX Runtime both define PROBIT by it.
fn probit(p: &Term) -> Term {
    const A: f64 = 0.147;
    let x = p * 2.0 - 1.0;
    let log = ((t(1.0) - &x) * (&x + 1.0)).map(Func::Log);
    let middle = &log * 0.5 + 2.0 / (PI * A);
    let size = ((&middle * &middle - log / A).map(Unary::Sqrt) - middle).max(0.0).map(Unary::Sqrt);
    x.lt(0.0).select(-size.clone(), size) * SQRT_2
}
