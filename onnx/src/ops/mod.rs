//! The operator table. Each family lists its operators in its own file.

mod activation;
mod attention;
mod blocks;
mod boxes;
mod cast;
mod control;
mod conv;
mod cumulative;
mod elementwise;
mod fused;
mod fused_attention;
mod gather;
mod heads;
mod linear;
mod linear_attention;
mod loss;
mod ml;
mod movement;
mod ngram;
mod norm;
mod pack;
mod packed;
mod pad;
mod pool;
mod qlinear;
mod quantize;
mod random;
mod recurrent;
mod reduce;
mod registered;
mod resize;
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
mod window;

use std::sync::LazyLock;

use anyshape_graph::{Graph, NodeId};
use rustc_hash::FxHashMap;

pub use registered::Definition;

use crate::error::Result;
use crate::node::Node;
use crate::scope::Value;
use crate::{Model, proto};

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
    ("Fused attention", fused_attention::OPERATORS),
    ("Fused layers", fused::OPERATORS),
    ("Quantisation", quantize::OPERATORS),
    ("Quantised layers", qlinear::OPERATORS),
    ("Packed weights", packed::OPERATORS),
    ("Packed tables", blocks::OPERATORS),
    ("Random numbers", random::OPERATORS),
    ("Control flow", control::OPERATORS),
    ("N-grams", ngram::OPERATORS),
    ("Sequences and optionals", sequence::OPERATORS),
    ("Classical machine learning", ml::OPERATORS),
];

/// The last version of the standard domain whose changes the table follows.
pub const LAST_OPSET: i64 = 29;

/// What every family's file uses.
mod prelude {
    pub use anyshape_core::scalar::{Binary, Compare, Func, Unary};
    pub use anyshape_core::{Cond, DType, Dim, Scalar, Tensor};
    pub use anyshape_graph::{Elementwise, Expr, Graph, NodeId, Op, Term, replaced, t};

    pub use super::{Operator, many, one};
    pub use crate::error::Result;
    pub(crate) use crate::error::{ensure, invalid, unsupported};
    pub use crate::node::Node;
}

type Import<T> = fn(&mut Graph, &Node) -> Result<T>;

#[derive(Clone, Copy)]
enum Form {
    One(Import<NodeId>),
    Many(Import<Vec<NodeId>>),
    Values(Import<Vec<Value>>),
}

#[derive(Clone, Copy)]
pub struct Operator {
    pub domain: &'static str,
    pub name: &'static str,
    /// The first opset that the import function follows. It tells later ones apart itself.
    pub since: i64,
    /// A limit or a choice that users should know of.
    pub note: &'static str,
    form: Form,
}

/// An operator with one output.
pub const fn one(name: &'static str, since: i64, import: Import<NodeId>) -> Operator {
    Operator { domain: "", name, since, note: "", form: Form::One(import) }
}

/// An operator with several outputs. It may leave out the last ones if they are not wanted.
pub const fn many(name: &'static str, since: i64, import: Import<Vec<NodeId>>) -> Operator {
    Operator { domain: "", name, since, note: "", form: Form::Many(import) }
}

/// An operator whose outputs need not be tensors.
pub const fn values(name: &'static str, since: i64, import: Import<Vec<Value>>) -> Operator {
    Operator { domain: "", name, since, note: "", form: Form::Values(import) }
}

impl Operator {
    pub const fn domain(self, domain: &'static str) -> Self {
        Self { domain, ..self }
    }

    pub const fn note(self, note: &'static str) -> Self {
        Self { note, ..self }
    }

    pub fn import(&self, g: &mut Graph, node: &Node) -> Result<Vec<Value>> {
        let first = g.len();
        let results = match self.form {
            Form::One(import) => vec![import(g, node)?],
            Form::Many(import) => import(g, node)?,
            Form::Values(import) => return import(g, node),
        };
        // Other operators cast only to give their results the right type, and must not round them.
        let rounds = matches!(self.name, "Cast" | "CastLike");
        let typed =
            |y| Ok(Value::Tensor(if rounds { y } else { g.with_last_cast_demoted(y, first)? }));
        results.into_iter().map(typed).collect()
    }
}

impl Node<'_, '_> {
    /// Imports it as if it were this standard operator, and gives the first output.
    pub fn import_one(&self, g: &mut Graph, name: &str) -> Result<NodeId> {
        let mut all = FAMILIES.iter().flat_map(|(_, operators)| *operators);
        let operator = all.find(|it| (it.domain, it.name) == ("", name)).expect("the table has it");
        Ok(operator.import(g, self)?[0].tensors()[0])
    }
}

/// Whether the table has an operator of this domain and name, as in `com.microsoft.Gelu`.
pub fn has_operator(name: &str) -> bool {
    let (domain, name) = name.rsplit_once('.').unwrap_or(("", name));
    let mut all = FAMILIES.iter().flat_map(|(_, operators)| *operators);
    all.any(|operator| (operator.domain, operator.name) == (proto::domain(domain), name))
}

/// The operator of `node` and the version of its domain, or why there is none.
/// `opsets` are those of the graph or function that the node is in.
pub fn find(
    node: &proto::Node,
    opsets: &[proto::Opset],
    model: &Model,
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
    let mut named = TABLE.get(node.op_type.as_str()).into_iter().flatten();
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
