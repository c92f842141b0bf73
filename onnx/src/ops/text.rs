//! The operators that only work on strings. Each calls a built-in operator of the host.

use std::collections::BTreeMap;

use anyshape_program::Attributes;

use super::prelude::*;
use crate::regex::automaton;
use crate::strings::{Strings, call_host};
use crate::value::Value;

pub const OPERATORS: &[Operator] = &[
    one("RegexFullMatch", 20, |g, n| {
        let pattern = ("pattern".into(), automaton(n.text("pattern")?.unwrap_or_default())?);
        n.strings(0)?.map(g, "match_strings", [pattern].into())
    }),
    values("StringConcat", 20, concat),
    values("StringNormalizer", 10, normalize)
        .note("Case follows Unicode, one character at a time, whatever the `locale`."),
    values("StringSplit", 20, split),
    values("Tokenizer", 1, tokenize).domain(MICROSOFT),
];

/// The node's string attribute `name`, for a built-in operator.
fn text(n: &Node, name: &str) -> Result<(String, Tensor)> {
    let bytes = n.text(name)?.unwrap_or_default().as_bytes();
    Ok((name.into(), Tensor::new(&[bytes.len()], bytes)?))
}

fn integer(name: &str, value: i64) -> (String, Tensor) {
    (name.into(), Tensor::scalar(value.into()))
}

fn concat(g: &mut Graph, n: &Node) -> Result<Vec<Value>> {
    let (a, b) = (n.strings(0)?, n.strings(1)?);
    let shape = g.broadcast_shapes(&[g.shape(a.starts), g.shape(b.starts)])?;
    let args = [g.broadcast(a.starts, &shape)?, a.utf8, g.broadcast(b.starts, &shape)?, b.utf8];
    let results = call_host(g, "concat_strings", Attributes::new(), &args)?;
    Ok(vec![Strings::from_results(g, &results, &shape)?.into()])
}

fn with_case(g: &mut Graph, x: Strings, is_upper: bool) -> Result<Strings> {
    let attributes = [integer("upper", is_upper.into())].into();
    let results = call_host(g, "change_case", attributes, &[x.starts, x.utf8])?;
    Strings::from_results(g, &results, &g.shape(x.starts))
}

fn normalize(g: &mut Graph, n: &Node) -> Result<Vec<Value>> {
    let (mut x, stopwords) = (n.strings(0)?, n.texts("stopwords")?);
    let mut shape = g.shape(x.starts);
    ensure!([1, 2].contains(&shape.len()), "it needs one or two axes");
    shape.pop();
    g.need(Cond::all(shape.iter().map(|rows| rows.equals(1))), "it needs one row")?;
    x.starts = g.flat(x.starts)?;
    if !stopwords.is_empty() {
        let is_exact = n.flag("is_case_sensitive");
        let lower = |c: char| c.to_lowercase().next().filter(|_| !is_exact).unwrap_or(c);
        let words =
            Vec::from_iter(stopwords.iter().map(|it| String::from_iter(it.chars().map(lower))));
        let table = BTreeMap::from_iter(words.iter().map(|word| (word.as_str(), 0)));
        let found = if is_exact { x } else { with_case(g, x, false)? }.look_up(g, &table)?;
        let is_kept = g.eval(t(found).lt(0.0))?;
        let kept = g.true_positions(is_kept)?;
        x.starts = g.gather(x.starts, 0, kept)?;
    }
    // If no string remains, the result is one empty string.
    let (empty, [count]) = (Strings::constant(g, &[1], &[""])?, g.sizes(x.starts)?);
    let end = g.dims(&g.shape(x.utf8))?;
    let starts = g.concat(&[x.starts, end], 0)?;
    let starts = g.part(starts, 0, &Dim::ZERO, &count.max(1))?;
    shape.push(count.max(1));
    let x =
        Strings { starts: g.reshape(starts, &shape)?, utf8: g.concat(&[x.utf8, empty.utf8], 0)? };
    let changed = match n.string("case_change_action").unwrap_or("NONE") {
        "NONE" => x,
        case @ ("LOWER" | "UPPER") => with_case(g, x, case == "UPPER")?,
        other => invalid!("there is no action `{other}`"),
    };
    Ok(vec![changed.into()])
}

/// Calls an operator that gives a row of strings for each string, and the length of each row.
fn rows(g: &mut Graph, x: Strings, name: &str, attributes: Attributes) -> Result<Vec<Value>> {
    let (results, shape) =
        (call_host(g, name, attributes, &[x.starts, x.utf8])?, g.shape(x.starts));
    let with_rows = [&shape, &g.shape(results[0])[1..]].concat();
    let lengths = Value::Tensor(g.reshape(results[2], &shape)?);
    Ok(vec![Strings::from_results(g, &results, &with_rows)?.into(), lengths])
}

fn split(g: &mut Graph, n: &Node) -> Result<Vec<Value>> {
    let delimiter = text(n, "delimiter")?;
    let most = integer("maxsplit", n.int("maxsplit").unwrap_or(-1));
    rows(g, n.strings(0)?, "split_strings", [delimiter, most].into())
}

fn tokenize(g: &mut Graph, n: &Node) -> Result<Vec<Value>> {
    let mut attributes = Attributes::from([
        text(n, "pad_value")?,
        integer("mark", n.required("mark", Node::int)?),
        integer("mincharnum", n.required("mincharnum", Node::int)?),
    ]);
    match (&n.texts("separators")?[..], n.text("tokenexp")?) {
        // One empty separator asks for single characters.
        ([""], _) => _ = attributes.insert("token".into(), automaton("(?s).")?),
        ([], Some(token)) => _ = attributes.insert("token".into(), automaton(token)?),
        ([], None) => invalid!("it needs `separators` or `tokenexp`"),
        (separators, _) => {
            for (number, separator) in separators.iter().enumerate() {
                attributes.insert(format!("separator{number}"), automaton(separator)?);
            }
        }
    }
    let mut results = rows(g, n.strings(0)?, "tokenize", attributes)?;
    results.pop();
    Ok(results)
}
