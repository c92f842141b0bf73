//! The meaning on strings of the operators that also work on numbers.

use anyshape_program::Attributes;

use super::prelude::*;
use crate::strings::{Strings, call_host, merged};
use crate::tensor::{self, STRING};
use crate::value::Value;

/// For an operator that only moves elements: whether it takes them from the operand at a position. It
/// then moves the strings' positions.
fn moved_operands(name: &str) -> Option<fn(usize) -> bool> {
    const FIRST: &str = "ArrayFeatureExtractor Compress ConcatFromSequence DepthToSpace Expand ExpandDims
        Flatten Gather GatherElements GatherND Reshape ReverseSequence Shape Size Slice SpaceToDepth Split
        SplitToSequence Squeeze Tile Transpose Unsqueeze";
    Some(match name {
        "Concat" | "SequenceConstruct" => |_| true,
        "Where" => |at| at > 0,
        "OneHot" => |at| at == 2,
        "Scatter" | "ScatterElements" | "ScatterND" => |at| at != 1,
        _ if FIRST.split_whitespace().any(|it| it == name) => |at| at == 0,
        _ => return None,
    })
}

/// Imports a node that takes or gives strings, if `operator` leaves that to this module.
pub fn import(operator: &Operator, g: &mut Graph, n: &Node) -> Result<Option<Vec<Value>>> {
    let has_strings = |at: usize| matches!(n.value(at), Value::Strings { .. });
    let value = match operator.name {
        "Constant" => return constant(g, n),
        "Cast" if n.int("to") == Some(STRING.into()) => format(g, n)?,
        _ if !(0..n.inputs.len()).any(has_strings) => return Ok(None),
        "CastLike" if has_strings(1) => format(g, n)?,
        "Cast" | "CastLike" => Value::Tensor(parse(operator, g, n)?),
        "Equal" => Value::Tensor(equal(g, n)?),
        "MurmurHash3" => {
            let seed = [("seed".into(), Tensor::scalar(n.int("seed").unwrap_or(0).into()))];
            let hashes = n.strings(0)?.map(g, "hash_strings", seed.into())?;
            let dtype = if n.int("positive") == Some(0) { DType::I32 } else { DType::U32 };
            Value::Tensor(g.cast(hashes, dtype)?)
        }
        "Unique" => return unique(operator, g, n).map(Some),
        name => return moved_operands(name).map(|moved| moving(operator, g, n, moved)).transpose(),
    };
    Ok(Some(vec![value]))
}

fn moving(
    operator: &Operator,
    g: &mut Graph,
    n: &Node,
    moved: fn(usize) -> bool,
) -> Result<Vec<Value>> {
    for (at, input) in n.inputs.iter().enumerate() {
        let is_moved = moved(at);
        let wanted = if is_moved { "strings" } else { "numbers" };
        ensure!(
            matches!(input, Value::Strings { .. }) == is_moved,
            "input {at} must hold {wanted}"
        );
    }
    if n.string("reduction").is_some_and(|reduction| reduction != "none") {
        unsupported!("strings have no reduction");
    }
    let (utf8, starts) = merged(g, &n.inputs)?.expect("an operand has strings");
    let results = operator.import(g, &n.with_values(starts))?;
    let strings = |starts: Value| match operator.name {
        "Shape" | "Size" => starts,
        _ => Value::Strings { starts: starts.into(), utf8 },
    };
    Ok(results.into_iter().map(strings).collect())
}

fn constant(g: &mut Graph, n: &Node) -> Result<Option<Vec<Value>>> {
    let stored = n.attribute("value").and_then(|value| value.t.as_deref());
    let strings = if let Some(stored) = stored.filter(|stored| stored.data_type == STRING) {
        let all = tensor::strings(stored)?;
        Strings::constant(g, all.shape(), all.as_slice())?
    } else if let Some(text) = n.text("value_string")? {
        Strings::constant(g, &[], &[text])?
    } else if n.attribute("value_strings").is_some() {
        let texts = n.texts("value_strings")?;
        Strings::constant(g, &[texts.len()], &texts)?
    } else {
        return Ok(None);
    };
    Ok(Some(vec![strings.into()]))
}

/// The first input as strings.
pub fn format(g: &mut Graph, n: &Node) -> Result<Value> {
    if let Some(strings) = Strings::of(n.value(0)) {
        return Ok(strings.into());
    }
    let x = g.widen(n.input(0)?)?;
    let results = call_host(g, "format_numbers", Attributes::new(), &[x])?;
    Ok(Strings::from_results(g, &results, &g.shape(x))?.into())
}

/// Reads strings as wide numbers, which the Cast then narrows.
fn parse(operator: &Operator, g: &mut Graph, n: &Node) -> Result<NodeId> {
    let like = n.optional(1)?;
    let to = like.map(|like| g.dtype(like)).or(n.dtype("to")?);
    let name = if to.is_some_and(DType::is_float) { "parse_floats" } else { "parse_integers" };
    let numbers = n.strings(0)?.map(g, name, Attributes::new())?;
    Ok(operator.import(g, &n.with_inputs([Some(numbers), like]))?[0].tensors()[0])
}

fn equal(g: &mut Graph, n: &Node) -> Result<NodeId> {
    n.strings(0).and(n.strings(1))?;
    let (utf8, starts) = merged(g, &n.inputs)?.expect("both operands have strings");
    let [a, b] = n.with_values(starts).inputs()?;
    let both = [g.flat(a)?, g.flat(b)?];
    let ranks =
        Strings { starts: g.concat(&both, 0)?, utf8 }.map(g, "rank_strings", Attributes::new())?;
    let [first, second] = [a, b].map(|x| g.ty(x).count());
    let parts = [g.part(ranks, 0, &Dim::ZERO, &first)?, g.part(ranks, 0, &first, &second)?];
    let (a, b) = (g.reshape(parts[0], &g.shape(a))?, g.reshape(parts[1], &g.shape(b))?);
    Ok(g.eval(t(a).equals(b))?)
}

/// Finds the distinct ranks, and maps each back to a string that has it.
fn unique(operator: &Operator, g: &mut Graph, n: &Node) -> Result<Vec<Value>> {
    let Strings { starts, utf8 } = n.strings(0)?;
    let ranks = Strings { starts, utf8 }.map(g, "rank_strings", Attributes::new())?;
    let mut results = operator.import(g, &n.with_inputs([Some(ranks)]))?;
    let (ranks, starts) = (g.flat(ranks)?, g.flat(starts)?);
    let by_rank = g.put(starts, ranks, starts)?;
    results[0] = Strings { starts: g.gather(by_rank, 0, results[0].tensors()[0])?, utf8 }.into();
    Ok(results)
}
