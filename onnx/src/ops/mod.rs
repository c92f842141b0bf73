//! The operator table. Each family lists its operators in its own file.

mod activation;
mod attention;
mod blocks;
mod boxes;
mod cast;
mod common;
mod control;
mod conv;
mod cumulative;
mod elementwise;
mod experts;
mod fused;
mod fused_attention;
mod gates;
mod gather;
mod grouped_attention;
mod heads;
mod kv_cache;
mod linear;
mod linear_attention;
mod lookup;
mod loops;
mod loss;
mod microsoft;
mod ml;
mod movement;
mod ngram;
mod norm;
mod on_strings;
mod operator;
mod pack;
mod packed;
mod pad;
mod pool;
mod prelude;
mod qlinear;
mod quantize;
mod ragged;
mod random;
mod recurrent;
mod reduce;
mod registered;
mod resize;
mod retired;
mod rotary;
mod sample;
mod scatter;
mod select;
mod sequence;
mod shape;
mod signal;
mod signature;
mod softmax;
mod taps;
mod text;
mod window;

use std::sync::LazyLock;

use anyshape_graph::Graph;
use rustc_hash::FxHashMap;

use self::operator::Operator;
use crate::node::Node;
use crate::onnx_file::OnnxFile;
use crate::value::Value;
use crate::{error, proto};

/// Each family's title in the documentation, and its operators.
pub const FAMILIES: &[(&str, &[Operator])] = &[
    ("Elementwise", elementwise::OPERATORS),
    ("Casts", cast::OPERATORS),
    ("Activations", activation::OPERATORS),
    ("Constants and shapes", shape::OPERATORS),
    ("Movement", movement::OPERATORS),
    ("Padding", pad::OPERATORS),
    ("Gathering", gather::OPERATORS),
    ("Scattering", scatter::OPERATORS),
    ("Sizes from data", select::OPERATORS),
    ("Bit packing", pack::OPERATORS),
    ("Reductions", reduce::OPERATORS),
    ("Running totals", cumulative::OPERATORS),
    ("Softmax", softmax::OPERATORS),
    ("Normalisation", norm::OPERATORS),
    ("Losses", loss::OPERATORS),
    ("Linear algebra", linear::OPERATORS),
    ("Convolution", conv::OPERATORS),
    ("Pooling", pool::OPERATORS),
    ("Resizing", resize::OPERATORS),
    ("Sampling images", sample::OPERATORS),
    ("Boxes", boxes::OPERATORS),
    ("Signals", signal::OPERATORS),
    ("Recurrent layers", recurrent::OPERATORS),
    ("Attention", attention::OPERATORS),
    ("Rotary embeddings", rotary::OPERATORS),
    ("Linear attention", linear_attention::OPERATORS),
    ("Ragged batches", ragged::OPERATORS),
    ("Fused attention", fused_attention::OPERATORS),
    ("Grouped-query attention", grouped_attention::OPERATORS),
    ("Mixtures of experts", experts::OPERATORS),
    ("Fused layers", fused::OPERATORS),
    ("Fused gates", gates::OPERATORS),
    ("Other operators of ONNX Runtime", microsoft::OPERATORS),
    ("Quantisation", quantize::OPERATORS),
    ("Quantised layers", qlinear::OPERATORS),
    ("Packed weights", packed::OPERATORS),
    ("Packed tables", blocks::OPERATORS),
    ("Random numbers", random::OPERATORS),
    ("Control flow", control::OPERATORS),
    ("Strings", text::OPERATORS),
    ("N-grams", ngram::OPERATORS),
    ("Sequences and optionals", sequence::OPERATORS),
    ("Retired operators", retired::OPERATORS),
    ("Classical machine learning", ml::OPERATORS),
];

/// The last version of the standard domain whose changes the table follows.
pub const LAST_OPSET: i64 = 29;

/// Whether the table has an operator of this domain and name, as in `com.microsoft.Gelu`.
pub fn has_operator(name: &str) -> bool {
    let (domain, name) = name.rsplit_once('.').unwrap_or(("", name));
    let mut all = FAMILIES.iter().flat_map(|(_, operators)| *operators);
    all.any(|operator| (operator.domain, operator.name) == (proto::domain(domain), name))
}

/// Adds `node`, whose operator is `operator`, to `g`, and returns its outputs.
pub fn import(operator: &Operator, g: &mut Graph, node: &Node) -> error::Result<Vec<Value>> {
    on_strings::import(operator, g, node)?.map_or_else(|| operator.import(g, node), Ok)
}

/// The operator of `node` and the version of its domain, or why there is none.
/// `opsets` are those of the graph or function that the node is in.
pub fn find(
    node: &proto::Node,
    opsets: &[proto::Opset],
    model: &OnnxFile,
) -> Result<(&'static Operator, i64), String> {
    static TABLE: LazyLock<FxHashMap<&str, Vec<&Operator>>> = LazyLock::new(|| {
        let mut table: FxHashMap<_, Vec<_>> = FxHashMap::default();
        let all = FAMILIES.iter().flat_map(|(_, operators)| *operators);
        all.for_each(|operator| table.entry(operator.name).or_default().push(operator));
        table
    });
    if model.registers(node) {
        return Ok((&registered::REGISTERED, 1));
    }
    let domain = proto::domain(&node.domain);
    let mut named =
        anyshape_core::fork::delayed(|| &*TABLE).get(node.op_type.as_str()).into_iter().flatten();
    let operator =
        *named.find(|operator| operator.domain == domain).ok_or("anyshape does not have it")?;
    match proto::version(opsets, domain).or_else(|| proto::version(&model.opsets, domain)) {
        None if domain.is_empty() => Err("the model does not say which opset it uses".into()),
        None => Ok((operator, operator.since)),
        Some(opset) if opset < operator.since => {
            Err(format!("it needs opset {} or later, but the model has {opset}", operator.since))
        }
        Some(opset) if domain.is_empty() && opset > LAST_OPSET => {
            Err(format!("opset {opset} is newer than {LAST_OPSET}, the last that is known"))
        }
        Some(opset) => Ok((operator, opset)),
    }
}
