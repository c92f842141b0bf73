//! Tensors of strings during import: constants, calls to the host's operators, and lookups.

use std::collections::BTreeMap;

use anyshape_core::{Dim, Tensor};
use anyshape_graph::{Graph, NodeId, t};
use anyshape_program::{Attributes, strings as host};

use crate::error::{Problem, Result};
use crate::value::Value;

/// A tensor of strings, as [`anyshape_program::strings`] describes it.
#[derive(Clone, Copy)]
pub struct Strings {
    pub starts: NodeId,
    pub utf8: NodeId,
}

impl From<Strings> for Value {
    fn from(Strings { starts, utf8 }: Strings) -> Self {
        Value::Strings { starts: Value::Tensor(starts).into(), utf8 }
    }
}

/// `bytes` as text.
pub fn decoded(bytes: &[u8]) -> Result<&str> {
    str::from_utf8(bytes).map_err(|_| Problem::Invalid("it has a string that is not UTF-8".into()))
}

/// Calls the built-in operator `name` on flattened arguments.
pub fn call_host(
    g: &mut Graph,
    name: &str,
    attributes: Attributes,
    args: &[NodeId],
) -> Result<Vec<NodeId>> {
    let vectors: Result<Vec<_>, _> = args.iter().map(|&x| g.flat(x)).collect();
    Ok(g.call_built_in(name, attributes, &vectors?)?)
}

impl Strings {
    pub fn constant(g: &mut Graph, shape: &[usize], items: &[impl AsRef<str>]) -> Result<Self> {
        let parts = host::pack(shape, items).map_err(Problem::Invalid)?;
        Ok(Self { starts: g.constant(parts[0].clone()), utf8: g.constant(parts[1].clone()) })
    }

    /// `value`, if it is a tensor of strings.
    pub fn of(value: &Value) -> Option<Self> {
        let Value::Strings { starts, utf8 } = value else { return None };
        let Value::Tensor(starts) = **starts else { return None };
        Some(Self { starts, utf8: *utf8 })
    }

    /// The first result of a built-in operator that gives one element for each string.
    pub fn map(self, g: &mut Graph, name: &str, attributes: Attributes) -> Result<NodeId> {
        let results = call_host(g, name, attributes, &[self.starts, self.utf8])?;
        Ok(g.reshape(results[0], &g.shape(self.starts))?)
    }

    /// The strings that a built-in operator gave, in this shape.
    pub fn from_results(g: &mut Graph, results: &[NodeId], shape: &[Dim]) -> Result<Self> {
        Ok(Self { starts: g.reshape(results[0], shape)?, utf8: results[1] })
    }

    /// The value that `table` has for each string, or -1.
    pub fn look_up(self, g: &mut Graph, table: &BTreeMap<&str, i64>) -> Result<NodeId> {
        let keys = Self::constant(g, &[table.len()], &Vec::from_iter(table.keys()))?;
        let args = [self.starts, self.utf8, keys.starts, keys.utf8];
        let found = call_host(g, "find_strings", Attributes::new(), &args)?[0];
        // The position -1 counts from the end.
        let values = Vec::from_iter(table.values().copied().chain([-1]));
        let values = g.constant(Tensor::new(&[values.len()], &values)?);
        let values = g.gather(values, 0, found)?;
        Ok(g.reshape(values, &g.shape(self.starts))?)
    }
}

/// Gives the strings of `values` one `utf8`. Returns that, and each value with positions in it in place
/// of its strings. `None` if there are no strings.
pub fn merged(g: &mut Graph, values: &[Value]) -> Result<Option<(NodeId, Vec<Value>)>> {
    let (mut tables, mut all) = (Vec::<NodeId>::new(), Vec::new());
    for value in values {
        let Value::Strings { starts, utf8 } = value else {
            all.push(value.clone());
            continue;
        };
        let before = tables.iter().take_while(|table| *table != utf8);
        let offset: Dim = before.map(|&table| g.ty(table).count()).sum();
        tables.extend((!tables.contains(utf8)).then_some(*utf8));
        let mut tensors = starts.tensors();
        // A list's second tensor holds shapes.
        let shifted = if let Value::List(_) = **starts { 1 } else { tensors.len() };
        for x in tensors.iter_mut().take(shifted).filter(|_| offset != 0) {
            *x = g.eval(t(*x) + &offset)?;
        }
        all.push(starts.form(g, usize::MAX).value(&mut tensors.into_iter()));
    }
    Ok(if tables.is_empty() { None } else { Some((g.concat(&tables, 0)?, all)) })
}
