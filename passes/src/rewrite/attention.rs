//! Builds an attention anchor, by reading the maps between a matmul and a softmax as its score.

use anyshape_core::scalar::{Binary, Compare};
use anyshape_core::{DType, Dim};
use anyshape_graph::{Elementwise, Expr, Graph, NodeId, Op, Result, Scope};

/// How many maps may lie between the product and the softmax. Scale, cap, bias and mask take six.
const MAX_STEPS: u32 = 8;

/// Adds `softmax(scores) values`, as one attention anchor if the scores come from a matmul. With
/// `f32` scores the values may be f16 or bf16, and the softmax may then be rounded to their type.
pub fn attend(
    graph: &mut Graph,
    scores: NodeId,
    mut values: NodeId,
    nan_to_zero: bool,
) -> Result<NodeId> {
    let (product, held) =
        (products(graph, scores, MAX_STEPS).first().copied(), graph.dtype(values));
    let Some(product) = product.filter(|_| graph.dtype(scores) == DType::F32) else {
        let mut weights = graph.add(Op::Softmax, &[scores])?;
        if nan_to_zero {
            let is_nan = graph.map(Compare::Ne, &[weights, weights])?;
            let zero = graph.scalar(anyshape_core::Scalar::int(graph.dtype(scores), 0));
            weights = graph.select(is_nan, zero, weights)?;
        }
        let factors = [graph.cast(weights, held)?, values];
        let [weights, values] = factors.map(|factor| graph.cast(factor, graph.dtype(scores)));
        return graph.add(Op::MatMul, &[weights?, values?]);
    };

    let (shape, mut factors) = (graph.shape(scores), graph[product].args.clone());
    if factors.iter().all(|&it| graph.widens(it) && graph.dtype(graph[it].args[0]) == held) {
        factors.iter_mut().for_each(|factor| *factor = graph[*factor].args[0]);
    } else {
        values = graph.widen(values)?;
    }
    let leading = |shape: &[Dim]| shape[..shape.len() - 2].to_vec();
    let (batch, product_batch) = (leading(&shape), leading(&graph.shape(product)));
    let mut args = Vec::new();
    for (operand, own) in
        [(factors[0], &product_batch), (factors[1], &product_batch), (values, &batch)]
    {
        let matrix = graph.shape(operand).split_off(graph.rank(operand) - 2);
        let repeated = graph.broadcast(operand, &[own, &matrix[..]].concat())?;
        args.push(graph.reshape(repeated, &[&batch, &matrix[..]].concat())?);
    }
    let score = Score { product, shape, args: &mut args }.read(graph, scores, MAX_STEPS)?;
    graph.add(Op::Attention { score, nan_to_zero, int16: false, packing: None }, &args)
}

/// The nodes that `node` is an elementwise function of, allowing for reshapes of the leading axes.
fn sources(graph: &Graph, node: NodeId) -> &[NodeId] {
    let matrix = |id| graph.shape(id).last_chunk::<2>().cloned();
    match graph[node].op {
        Op::Map(_) => &graph[node].args,
        Op::Reshape(_) if matrix(node) == matrix(graph[node].args[0]) => &graph[node].args,
        _ => &[],
    }
}

/// The matmuls that `node` is an elementwise function of.
fn products(graph: &Graph, node: NodeId, steps: u32) -> Vec<NodeId> {
    match steps.checked_sub(1) {
        _ if graph[node].op == Op::MatMul && graph.dtype(node) == DType::F32 => vec![node],
        Some(steps) => {
            sources(graph, node).iter().flat_map(|&x| products(graph, x, steps)).collect()
        }
        None => Vec::new(),
    }
}

struct Score<'a> {
    product: NodeId,
    shape: Vec<Dim>,
    args: &'a mut Vec<NodeId>,
}

impl Score<'_> {
    fn read(&mut self, graph: &mut Graph, node: NodeId, steps: u32) -> Result<Expr> {
        let index = Scope::index(self.shape.len());
        if node == self.product {
            return Ok(Expr::Load(0, index));
        }
        if let Some(value) = graph.as_fill(node) {
            return Ok(Expr::Const(value));
        }
        if !products(graph, node, steps).contains(&self.product) {
            self.args.push(graph.reshape(node, &self.shape)?);
            return Ok(Expr::Load(self.args.len() - 1, index));
        }
        let args = graph[node].args.clone();
        let mut parts: Vec<Expr> =
            args.into_iter().map(|arg| self.read(graph, arg, steps - 1)).collect::<Result<_>>()?;
        Ok(match graph[node].op {
            // A division takes several times as long as a multiplication, and there is one for each
            // score.
            Op::Map(Elementwise::Binary(Binary::Div))
                if let Expr::Const(by) = parts[1]
                    && (1e-6..1e6).contains(&by.to_f64())
                    && by.dtype() == DType::F32 =>
            {
                parts.remove(0) * Expr::Const((by.to_f64().recip() as f32).into())
            }
            Op::Map(function) => Expr::map(function, parts),
            _ => parts.remove(0),
        })
    }
}
