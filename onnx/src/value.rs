//! The value of an ONNX name during import. The graph has only tensors, so each value is a few of them.

use anyshape_core::{DType, Dim, Scalar, Shape};
use anyshape_graph::{Graph, NodeId};

use crate::error::Result;
use crate::list::{Item, List};

/// The value that a name stands for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value {
    Tensor(NodeId),
    /// A sequence whose length is known on import.
    Sequence(Vec<NodeId>),
    /// A sequence of any length.
    List(List),
    /// A tensor or a sequence of strings. The elements of `starts` are positions in `utf8`, as
    /// [`anyshape_program::strings`] describes.
    Strings {
        starts: Box<Value>,
        utf8: NodeId,
    },
    /// A map, as two vectors. With a matrix of values, a sequence of maps that share their keys.
    Map {
        values: Box<Value>,
        keys: Box<Value>,
    },
    /// An optional that may be empty. One that is known to hold a value is that value.
    Optional {
        value: Box<Value>,
        present: NodeId,
    },
    /// An operand that is left out, or an empty optional.
    Absent,
}

/// The structure of a [`Value`]. Both arms of an If, and all iterations of a Loop, must give one form.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Form {
    /// An element type and a rank.
    Tensor(DType, usize),
    Sequence(Vec<Item>),
    List(Item),
    Strings(Box<Form>),
    Map {
        values: Box<Form>,
        keys: Box<Form>,
    },
    Optional(Box<Form>),
    Absent,
}

impl Value {
    /// The tensors that encode the value, in the order of a model's ports.
    pub fn tensors(&self) -> Vec<NodeId> {
        match self {
            Value::Tensor(x) => vec![*x],
            Value::Sequence(items) => items.clone(),
            Value::List(list) => vec![list.data, list.shapes],
            Value::Strings { starts: inner, utf8: last }
            | Value::Optional { value: inner, present: last } => {
                [inner.tensors(), vec![*last]].concat()
            }
            Value::Map { values, keys } => [values.tensors(), keys.tensors()].concat(),
            Value::Absent => Vec::new(),
        }
    }

    /// The value's form, with those sizes that need only the first `symbols` symbols.
    pub fn form(&self, g: &Graph, symbols: usize) -> Form {
        let inner = |value: &Value| Box::new(value.form(g, symbols));
        match self {
            Value::Tensor(x) => Form::Tensor(g.dtype(*x), g.rank(*x)),
            Value::Sequence(items) => {
                Form::Sequence(items.iter().map(|&x| Item::of(g, x).within(symbols)).collect())
            }
            Value::List(list) => Form::List(list.item.clone().within(symbols)),
            Value::Strings { starts, .. } => Form::Strings(inner(starts)),
            Value::Map { values, keys } => Form::Map { values: inner(values), keys: inner(keys) },
            Value::Optional { value, .. } => Form::Optional(inner(value)),
            Value::Absent => Form::Absent,
        }
    }

    /// This value in `form`, which is its own form joined with another.
    pub fn widened(&self, g: &mut Graph, form: &Form) -> Result<Value> {
        Ok(match (self, form) {
            (Value::Absent, Form::Optional(_)) => {
                let zeros = |(dtype, shape): (DType, Shape)| g.fill(Scalar::int(dtype, 0), &shape);
                let zeros: Result<Vec<_>, _> = form.empty_types().into_iter().map(zeros).collect();
                form.value(&mut zeros?.into_iter())
            }
            (Value::Optional { value, present }, Form::Optional(form)) => {
                Value::Optional { value: value.widened(g, form)?.into(), present: *present }
            }
            (value, Form::Optional(form)) => Value::Optional {
                value: value.widened(g, form)?.into(),
                present: g.scalar(true.into()),
            },
            (Value::Strings { starts, utf8 }, Form::Strings(form)) => {
                Value::Strings { starts: starts.widened(g, form)?.into(), utf8: *utf8 }
            }
            (empty, Form::Strings(form)) => {
                let utf8 = g.fill(0u8.into(), &[Dim::ZERO])?;
                Value::Strings { starts: empty.widened(g, form)?.into(), utf8 }
            }
            (Value::Sequence(items), Form::List(item)) => Value::List(List::of(g, items, item)?),
            (Value::List(list), Form::List(item)) => Value::List(list.widened(g, item)?),
            _ => self.clone(),
        })
    }

    /// The value's type, for an error.
    pub fn describe(&self, g: &Graph) -> String {
        match self {
            Value::Tensor(x) => g.names().show(&g.ty(*x)).to_string(),
            Value::Sequence(items) => format!("a sequence of {}", items.len()),
            Value::List(_) => "a sequence".into(),
            Value::Strings { starts, .. } => match **starts {
                Value::Tensor(x) => format!("string{}", g.names().show(&g.shape(x))),
                _ => "a sequence of strings".into(),
            },
            Value::Map { .. } => "a map".into(),
            Value::Optional { .. } => "an optional".into(),
            Value::Absent => "none".into(),
        }
    }
}

impl Form {
    /// The value of this form that the next of `tensors` encode.
    pub fn value(&self, tensors: &mut impl Iterator<Item = NodeId>) -> Value {
        fn next(tensors: &mut impl Iterator<Item = NodeId>) -> NodeId {
            tensors.next().expect("there is a tensor for each part of the form")
        }
        match self {
            Form::Tensor(..) => Value::Tensor(next(tensors)),
            Form::Sequence(items) => Value::Sequence(items.iter().map(|_| next(tensors)).collect()),
            Form::List(item) => {
                Value::List(List { data: next(tensors), shapes: next(tensors), item: item.clone() })
            }
            Form::Strings(form) => {
                Value::Strings { starts: form.value(tensors).into(), utf8: next(tensors) }
            }
            Form::Map { values, keys } => Value::Map {
                values: values.value(tensors).into(),
                keys: keys.value(tensors).into(),
            },
            Form::Optional(form) => {
                Value::Optional { value: form.value(tensors).into(), present: next(tensors) }
            }
            Form::Absent => Value::Absent,
        }
    }

    /// The narrowest form that can hold the values of both. `None` if types or ranks differ.
    pub fn join(&self, other: &Form) -> Option<Form> {
        Some(match (self, other) {
            (a, b) if a == b => a.clone(),
            (Form::Absent, form @ Form::Optional(_)) | (form @ Form::Optional(_), Form::Absent) => {
                form.clone()
            }
            (Form::Absent, form) | (form, Form::Absent) => Form::Optional(form.clone().into()),
            (Form::Optional(a), Form::Optional(b)) => Form::Optional(a.join(b)?.into()),
            (Form::Optional(a), b) | (b, Form::Optional(a)) => Form::Optional(a.join(b)?.into()),
            (Form::Strings(a), Form::Strings(b)) => Form::Strings(a.join(b)?.into()),
            // An empty sequence has no element type.
            (Form::Strings(a), b) | (b, Form::Strings(a)) if b.items()?.is_empty() => {
                Form::Strings(a.join(b)?.into())
            }
            (Form::Sequence(a), Form::Sequence(b)) if a.len() == b.len() => {
                let join =
                    |(a, b): (&Item, &Item)| a.join(b).filter(|_| a.sizes.len() == b.sizes.len());
                Form::Sequence(a.iter().zip(b).map(join).collect::<Option<_>>()?)
            }
            (a, b) => Form::List(Item::join_all(a.items()?.iter().chain(b.items()?))?),
        })
    }

    fn items(&self) -> Option<&[Item]> {
        match self {
            Form::Sequence(items) => Some(items),
            Form::List(item) => Some(std::slice::from_ref(item)),
            _ => None,
        }
    }

    /// The types of the tensors that encode a value of this form with as few elements as possible.
    fn empty_types(&self) -> Vec<(DType, Shape)> {
        let empty = |dtype, rank| (dtype, vec![Dim::ZERO; rank]);
        match self {
            Form::Tensor(dtype, rank) => vec![empty(*dtype, *rank)],
            Form::Sequence(items) => {
                items.iter().map(|it| empty(it.dtype, it.sizes.len())).collect()
            }
            Form::List(item) => {
                vec![empty(item.dtype, 1), (DType::I64, vec![Dim::ZERO, item.sizes.len().into()])]
            }
            Form::Strings(form) => [form.empty_types(), vec![empty(DType::U8, 1)]].concat(),
            Form::Map { values, keys } => [values.empty_types(), keys.empty_types()].concat(),
            Form::Optional(form) => [form.empty_types(), vec![empty(DType::Bool, 0)]].concat(),
            Form::Absent => Vec::new(),
        }
    }
}

/// The tensors that encode `values` once each is in its own of `forms`.
pub fn flattened(g: &mut Graph, values: &[Value], forms: &[Form]) -> Result<Vec<NodeId>> {
    let each = values.iter().zip(forms).map(|(value, form)| Ok(value.widened(g, form)?.tensors()));
    each.collect::<Result<Vec<_>>>().map(|each| each.concat())
}
