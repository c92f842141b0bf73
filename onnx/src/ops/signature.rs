//! The inputs and attributes that each operator may have, so that no other is silently ignored.
//!
//! An entry of `signatures.txt` is `NAMES = TERMS;`, where `ms.` stands for `com.microsoft.`. A term
//! is the most inputs, which is `*` for any number, or an attribute and its type. `@11..13` limits
//! it to the opsets from 11 up to 13, which is left out.

use std::sync::LazyLock;

use rustc_hash::FxHashMap;

use super::operator::Operator;
use crate::proto;

/// The terms of each operator, by its domain and name.
static TERMS: LazyLock<FxHashMap<(&str, &str), &str>> = LazyLock::new(|| {
    let entries = include_str!("signatures.txt").split(';').filter_map(|it| it.split_once('='));
    let key = |name: &'static str| match name.rsplit_once('.') {
        Some(("ms", name)) => ("com.microsoft", name),
        other => other.unwrap_or(("", name)),
    };
    let each = |(names, terms): (&'static str, _)| {
        names.split_whitespace().map(move |it| (key(it), terms))
    };
    entries.flat_map(each).collect()
});

/// `term` without its opsets, if `opset` is among them.
fn at(term: &str, opset: i64) -> Option<&str> {
    let Some((term, range)) = term.split_once('@') else { return Some(term) };
    let (first, end) = range.split_once("..")?;
    (first.parse().unwrap_or(0)..end.parse().unwrap_or(i64::MAX)).contains(&opset).then_some(term)
}

/// Whether `attribute` can be read as a `kind` without loss. The numbers are those of
/// `AttributeProto.AttributeType`, which the oldest writers leave at 0.
fn is_a(kind: &str, attribute: &proto::Attribute) -> bool {
    match (kind, attribute.kind) {
        ("int", 1) => attribute.f.unwrap_or(0.0).fract() == 0.0,
        (_, 0) | ("float" | "floats", 1) | ("int" | "float" | "ints", 2) => true,
        ("string", 3) | ("tensor", 4) | ("graph", 5) | ("floats", 6) | ("ints", 7) => true,
        ("strings", 8) | ("sparse", 11) | ("type", 13) => true,
        _ => false,
    }
}

impl Operator {
    /// Fails if a node has an input or an attribute that this operator does not have in `opset`.
    pub fn check<'a>(
        &self,
        opset: i64,
        inputs: &[String],
        attributes: impl Iterator<Item = (&'a str, &'a proto::Attribute)> + Clone,
    ) -> Result<(), String> {
        if let Some(name) = proto::repeated(attributes.clone().map(|(name, _)| name)) {
            return Err(format!("it has the attribute `{name}` twice"));
        }
        // A registered operator is given all that its node has.
        let Some(terms) = anyshape_core::fork::delayed(|| &*TERMS).get(&(self.domain, self.name))
        else {
            return Ok(());
        };
        let terms = || terms.split_whitespace().filter_map(|term| at(term, opset));
        let given = inputs.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
        if let Some(most) =
            terms().find_map(|it| it.parse::<usize>().ok()).filter(|&most| given > most)
        {
            return Err(format!(
                "it has {given} inputs, and takes at most {most} in opset {opset}"
            ));
        }
        // ONNX leaves the names that start with two underscores to tools.
        for (name, attribute) in attributes.filter(|(name, _)| !name.starts_with("__")) {
            match terms().find_map(|term| term.strip_prefix(name)?.strip_prefix(':')) {
                None => return Err(format!("its attribute `{name}` is unknown in opset {opset}")),
                Some(kind) if !is_a(kind, attribute) => {
                    return Err(format!("its attribute `{name}` must have the type {kind}"));
                }
                Some(_) => {}
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_operator_has_one_entry() {
        let all: Vec<_> = crate::ops::FAMILIES.iter().flat_map(|(_, it)| *it).collect();
        for operator in &all {
            assert!(TERMS.contains_key(&(operator.domain, operator.name)), "{}", operator.name);
        }
        assert_eq!(TERMS.len(), all.len());
    }
}
