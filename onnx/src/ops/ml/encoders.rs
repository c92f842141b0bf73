//! Encoders of categories, and the operators on maps.

use std::collections::BTreeMap;

use anyshape_program::Attributes;

use crate::ops::common::vector;
use crate::ops::lookup::{Repeated, as_keys, key, positions};
use crate::ops::on_strings;
use crate::ops::prelude::*;
use crate::strings::{Strings, merged};
use crate::value::Value;

/// A list that an attribute holds.
pub enum Listed<'m> {
    Numbers(NodeId),
    Texts(Vec<&'m str>),
}

impl<'m> Listed<'m> {
    /// The attribute `strings` if it has any, and else `ints`.
    pub fn of(g: &mut Graph, n: &Node<'_, 'm>, ints: &str, strings: &str) -> Result<Self> {
        Ok(match (n.texts(strings)?, n.ints(ints)) {
            (texts, _) if !texts.is_empty() => Self::Texts(texts),
            (_, Some(numbers @ [_, ..])) => Self::Numbers(vector(g, numbers)?),
            _ => invalid!("it needs `{ints}` or `{strings}`"),
        })
    }

    pub fn len(&self, g: &Graph) -> Dim {
        match self {
            Self::Numbers(numbers) => g.ty(*numbers).count(),
            Self::Texts(texts) => texts.len().into(),
        }
    }

    pub fn value(&self, g: &mut Graph) -> Result<Value> {
        Ok(match self {
            Self::Numbers(numbers) => Value::Tensor(*numbers),
            Self::Texts(texts) => Strings::constant(g, &[texts.len()], texts)?.into(),
        })
    }

    /// The entries at `positions`.
    pub fn at(&self, g: &mut Graph, positions: NodeId) -> Result<Value> {
        let all = self.value(g)?;
        with_elements(&all, |x| Ok(g.gather(x, 0, positions)?))
    }

    /// The position in this list of each element of `x`, or -1.
    fn find(&self, g: &mut Graph, x: &Value, repeated: Repeated) -> Result<NodeId> {
        match (self, x) {
            (Self::Numbers(keys), &Value::Tensor(x)) => {
                ensure!(g.dtype(x) == g.dtype(*keys), "its keys are {}", g.dtype(*keys));
                let (keys, x) = (g.as_tensor(*keys).expect("keys are attributes"), as_keys(g, x)?);
                positions(g, keys.scalars().map(key), x, repeated)
            }
            (Self::Texts(texts), x) if let Some(x) = Strings::of(x) => {
                let mut entries = Vec::from_iter(texts.iter().copied().zip(0..));
                if repeated == Repeated::First {
                    entries.reverse();
                }
                x.look_up(g, &BTreeMap::from_iter(entries))
            }
            _ => invalid!("its input and its keys differ in type"),
        }
    }
}

/// Applies `movement` to a tensor of numbers, or to the positions of a tensor of strings.
fn with_elements(x: &Value, movement: impl FnOnce(NodeId) -> Result<NodeId>) -> Result<Value> {
    match (x, Strings::of(x)) {
        (_, Some(x)) => Ok(Strings { starts: movement(x.starts)?, ..x }.into()),
        (&Value::Tensor(x), _) => movement(x).map(Value::Tensor),
        _ => invalid!("it needs a tensor"),
    }
}

/// LabelEncoder's `keys` or `values`, from whichever of its attributes has them.
fn listed<'m>(g: &mut Graph, n: &Node<'_, 'm>, role: &str) -> Result<Listed<'m>> {
    let texts = n.texts(&format!("{role}_tensor"))?;
    if !texts.is_empty() {
        return Ok(Listed::Texts(texts));
    } else if let Some(tensor) = n.tensor(&format!("{role}_tensor"))? {
        let list = g.constant(tensor);
        return Ok(Listed::Numbers(g.flat(list)?));
    }
    match n.floats(&format!("{role}_floats")) {
        Some(floats) => vector(g, floats).map(Listed::Numbers),
        None => Listed::of(g, n, &format!("{role}_int64s"), &format!("{role}_strings")),
    }
}

/// Replaces each element of the first input by the value of its key, or by the node's default.
fn translate(
    g: &mut Graph,
    n: &Node,
    keys: Listed,
    values: Listed,
    repeated: Repeated,
) -> Result<Vec<Value>> {
    ensure!(keys.len(g) == values.len(g), "it needs a value for each key");
    let found = keys.find(g, n.value(0), repeated)?;
    // The position -1 counts from the end, where the default is.
    let values = match values {
        Listed::Texts(texts) => {
            let default = n.texts("default_tensor")?.pop().or(n.text("default_string")?);
            Listed::Texts([texts, vec![default.unwrap_or("_Unused")]].concat())
        }
        Listed::Numbers(values) => {
            let dtype = g.dtype(values);
            let default = match n.tensor("default_tensor")? {
                Some(tensor) if (tensor.len(), tensor.dtype()) == (1, dtype) => tensor.get(0),
                Some(_) => invalid!("`default_tensor` must be one {dtype}"),
                None if dtype.is_float() => {
                    Scalar::float(dtype, n.float("default_float").unwrap_or(-0.0))
                }
                None => Scalar::int(dtype, n.int("default_int64").unwrap_or(-1).into()),
            };
            let default = g.fill(default, &[Dim::ONE])?;
            Listed::Numbers(g.concat(&[values, default], 0)?)
        }
    };
    Ok(vec![values.at(g, found)?])
}

/// Translates strings to `numbers`, or numbers to `texts`.
fn either_way(g: &mut Graph, n: &Node, texts: Vec<&str>, numbers: NodeId) -> Result<Vec<Value>> {
    let (texts, numbers) = (Listed::Texts(texts), Listed::Numbers(numbers));
    let (keys, values) = if n.strings(0).is_ok() { (texts, numbers) } else { (numbers, texts) };
    translate(g, n, keys, values, Repeated::Last)
}

pub fn label(g: &mut Graph, n: &Node) -> Result<Vec<Value>> {
    if n.opset < 2 {
        let classes = n.texts("classes_strings")?;
        let numbers = g.iota(&classes.len().into())?;
        return either_way(g, n, classes, numbers);
    }
    let (keys, values) = (listed(g, n, "keys")?, listed(g, n, "values")?);
    translate(g, n, keys, values, if n.opset < 4 { Repeated::First } else { Repeated::Last })
}

pub fn category(g: &mut Graph, n: &Node) -> Result<Vec<Value>> {
    let numbers = vector(g, n.required("cats_int64s", Node::ints)?)?;
    either_way(g, n, n.texts("cats_strings")?, numbers)
}

pub fn one_hot(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let categories = Listed::of(g, n, "cats_int64s", "cats_strings")?;
    let x = match n.value(0) {
        &Value::Tensor(x) => Value::Tensor(g.cast(x, DType::I64)?),
        strings => strings.clone(),
    };
    let (found, count) = (categories.find(g, &x, Repeated::Last)?, categories.len(g));
    let last = g.rank(found);
    Ok(g.compute(&[g.shape(found), vec![count.clone()]].concat(), |s, i| {
        let is_hot =
            |found| Expr::map(Compare::Eq, [found, Expr::Dim(i[last].clone())]).cast(DType::F32);
        match n.int("zeros") {
            // An unknown category is then an index out of range, which fails the call.
            Some(0) => {
                s.lookup(s.load(found, &i[..last]), &count, false, |it| is_hot(Expr::Dim(it)))
            }
            _ => is_hot(s.load(found, &i[..last])),
        }
    })?)
}

pub fn zip_map(g: &mut Graph, n: &Node) -> Result<Vec<Value>> {
    let keys = Listed::of(g, n, "classlabels_int64s", "classlabels_strings")?;
    let scores = super::scores::samples(g, n, DType::F32)?;
    g.need(g.shape(scores)[1].equals(keys.len(g)), "it needs a label for each score")?;
    Ok(vec![Value::Map { values: Value::Tensor(scores).into(), keys: keys.value(g)?.into() }])
}

/// The keys and the values of the first input.
fn map_input<'n>(n: &'n Node) -> Result<(&'n Value, &'n Value)> {
    let Value::Map { keys, values } = n.value(0) else { invalid!("input 0 must be a map") };
    Ok((keys, values))
}

/// A row of `width` copies of `padding`, with each of `values` at its place, unless that is -1.
fn spread(
    g: &mut Graph,
    values: Value,
    places: NodeId,
    width: &Dim,
    padding: &str,
) -> Result<Value> {
    let padding = match &values {
        &Value::Tensor(x) => Value::Tensor(g.scalar(Scalar::int(g.dtype(x), 0))),
        _ => Strings::constant(g, &[], &[padding])?.into(),
    };
    let both = vec![padding, values];
    let (utf8, both) = merged(g, &both)?.map_or((None, both), |(utf8, both)| (Some(utf8), both));
    let row = g.broadcast(both[0].tensors()[0], &[width + 1])?;
    let row = g.put(row, places, both[1].tensors()[0])?;
    let row = g.part(row, 0, &Dim::ZERO, width)?;
    let starts = g.unsqueeze(row, &[0])?;
    Ok(utf8.map_or(Value::Tensor(starts), |utf8| Strings { starts, utf8 }.into()))
}

pub fn vectorize_map(g: &mut Graph, n: &Node) -> Result<Vec<Value>> {
    let vocabulary = Listed::of(g, n, "int64_vocabulary", "string_vocabulary")?;
    let (keys, values) = map_input(n)?;
    let places = vocabulary.find(g, keys, Repeated::First)?;
    let row = spread(g, values.clone(), places, &vocabulary.len(g), "")?;
    // A word that the vocabulary repeats gets its value in each place.
    let words = vocabulary.value(g)?;
    let firsts = vocabulary.find(g, &words, Repeated::First)?;
    Ok(vec![with_elements(&row, |row| Ok(g.gather(row, 1, firsts)?))?])
}

pub fn cast_map(g: &mut Graph, n: &Node) -> Result<Vec<Value>> {
    let (&Value::Tensor(keys), values) = map_input(n)? else {
        invalid!("its keys must be integers")
    };
    let values = match (n.string("cast_to").unwrap_or("TO_FLOAT"), Strings::of(values)) {
        ("TO_STRING", _) => on_strings::format(g, &n.with_values(vec![values.clone()]))?,
        (to @ ("TO_FLOAT" | "TO_INT64"), strings) => {
            let (dtype, parse) = match to {
                "TO_FLOAT" => (DType::F32, "parse_floats"),
                _ => (DType::I64, "parse_integers"),
            };
            let parsed = strings.map(|it| it.map(g, parse, Attributes::new())).transpose()?;
            Value::Tensor(g.cast(parsed.unwrap_or(values.tensors()[0]), dtype)?)
        }
        (other, _) => invalid!("there is no target `{other}`"),
    };
    if n.string("map_form").unwrap_or("DENSE") == "SPARSE" {
        let width = Dim::from(n.int("max_map").unwrap_or(1));
        let places = g.eval((t(keys).ge(0.0) & t(keys).lt(&width)).select(keys, -1.0))?;
        return Ok(vec![spread(g, values, places, &width, "0.f")?]);
    }
    let order = g.add(Op::Sort { descending: false }, &[keys])?;
    let order = g.unsqueeze(order, &[0])?;
    Ok(vec![with_elements(&values, |x| Ok(g.gather(x, 0, order)?))?])
}
