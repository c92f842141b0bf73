//! The preprocessing of features: selecting, scaling, imputing and normalising.

use crate::ops::common::{float_type, vector};
use crate::ops::prelude::*;
use crate::ops::reduce::sum;
use crate::ops::shape::as_matrix;

pub fn extract(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let [mut x, at] = n.inputs()?;
    if g.rank(x) == 1 {
        x = g.unsqueeze(x, &[0])?;
    }
    let at = g.reshape(at, &[g.ty(at).count()])?;
    Ok(g.gather(x, g.axis(-1, g.rank(x))?, at)?)
}

pub fn binarize(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let (x, threshold) = (n.input(0)?, n.float("threshold").unwrap_or(0.0));
    let dtype = g.dtype(x);
    Ok(g.eval(t(x).cast(float_type(dtype)).gt(threshold).cast(dtype))?)
}

/// A constant that broadcasts against `x`, from one of `values` for each feature or one for all.
fn per_feature(g: &mut Graph, x: NodeId, values: NodeId, name: &str) -> Result<NodeId> {
    let (mut shape, count) = (g.shape(x), g.ty(values).count());
    ensure!(!shape.is_empty(), "it needs an axis");
    if count == 1 {
        return Ok(g.only(values)?);
    }
    let features = 1.min(shape.len() - 1);
    g.need(
        shape[features].equals(&count),
        &format!("`{name}` needs one value, or one for each feature"),
    )?;
    // ONNX Runtime repeats the values along the flattened tensor, whatever its rank.
    if shape.len() > 2 {
        let rows = [g.ty(x).count().floor_div(&count), count];
        let repeated = g.broadcast(values, &rows)?;
        return Ok(g.reshape(repeated, &shape)?);
    }
    shape[features] = count;
    Ok(g.broadcast(values, &shape)?)
}

pub fn scale(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let x = n.input(0)?;
    let wide = if g.dtype(x) == DType::F64 { DType::F64 } else { DType::F32 };
    let [offset, scale] = ["offset", "scale"].map(|name| {
        let values = vector(g, n.required(name, Node::floats)?)?;
        per_feature(g, x, values, name).map(|it| t(it).cast(wide))
    });
    Ok(g.eval(((t(x).cast(wide) - offset?) * scale?).cast(DType::F32))?)
}

pub fn impute(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let (x, dtype) = (n.input(0)?, g.dtype(n.input(0)?));
    let name = if dtype.is_float() { "imputed_value_floats" } else { "imputed_value_int64s" };
    let (values, is_missing) = if dtype.is_float() {
        let missing = n.float("replaced_value_float").unwrap_or(0.0);
        let is_missing = if missing.is_nan() { t(x).differs(x) } else { t(x).equals(missing) };
        (vector(g, n.required(name, Node::floats)?)?, is_missing)
    } else {
        let missing = Scalar::from(n.int("replaced_value_int64").unwrap_or(0));
        (vector(g, n.required(name, Node::ints)?)?, t(x).cast(DType::I64).equals(missing))
    };
    let values = per_feature(g, x, values, name)?;
    Ok(g.eval(is_missing.select(t(values).cast(dtype), x))?)
}

pub fn normalize(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let x = g.cast(n.input(0)?, DType::F32)?;
    ensure!([1, 2].contains(&g.rank(x)), "it needs one or two axes");
    let last = [g.rank(x) - 1];
    let norm = match n.string("norm").unwrap_or("MAX") {
        "MAX" => {
            let numbers = g.eval(t(x).equals(x).select(x, f64::from(f32::MIN)))?;
            t(g.reduce(Binary::Max, numbers, &last)?)
        }
        "L1" => t(sum(g, t(x).map(Unary::Abs), &last)?),
        "L2" => t(sum(g, t(x) * x, &last)?).map(Unary::Sqrt),
        other => invalid!("there is no norm `{other}`"),
    };
    Ok(g.eval(norm.equals(0.0).select(x, t(x) / &norm))?)
}

/// Joins the inputs' features. Each input is cut, or padded with zeros, to its stated width.
pub fn vectorize(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let (inputs, widths) = (n.variadic()?, n.required("inputdimensions", Node::ints)?);
    ensure!(widths.len() == inputs.len(), "it needs a width for each input");
    let mut parts = Vec::new();
    for (x, &width) in inputs.into_iter().zip(widths) {
        let (x, zero) = (g.cast(x, DType::F32)?, g.scalar(0f32.into()));
        let rows = as_matrix(g, x, usize::from(g.rank(x) > 1))?;
        let shape = replaced(&g.shape(rows), 1, width.into());
        parts.push(g.add(Op::Pad { before: vec![Dim::ZERO; 2], shape }, &[rows, zero])?);
    }
    Ok(g.concat(&parts, 1)?)
}
