//! The values that a call takes and returns: tensors, strings, sequences, maps and empty optionals.
//!
//! A program knows only tensors. Each other value is [encoded](encode) as a few of them.

mod encoding;

use std::fmt;
use std::sync::Arc;

use anyshape_core::Tensor;
pub use encoding::{decode, encode};

/// An input or output of any kind that ONNX has. An optional that holds a value is that value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AnyValue {
    /// A tensor of numbers or bools.
    Tensor(Tensor),
    /// A tensor of strings.
    Strings(Strings),
    /// A sequence of tensors, of tensors of strings, or of maps.
    Sequence(Vec<AnyValue>),
    /// A map, as two vectors of one length.
    Map {
        /// Strings, or a tensor of `i64`.
        keys: Box<AnyValue>,
        /// Strings or a tensor, with the value of each key.
        values: Box<AnyValue>,
    },
    /// An empty optional.
    None,
}

/// A dense array of strings in row-major order. Cloning shares the strings.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Strings {
    shape: Vec<usize>,
    items: Arc<[String]>,
}

/// The structure of an input or output. Its element type and its shape are stated apart.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub enum ValueKind {
    /// A tensor of numbers or bools.
    #[default]
    Tensor,
    /// A tensor of strings.
    Strings,
    /// A sequence of items of this kind.
    Sequence(Box<ValueKind>),
    /// A map.
    Map {
        /// [`ValueKind::Strings`], or [`ValueKind::Tensor`] for `i64` keys.
        keys: Box<ValueKind>,
        /// [`ValueKind::Strings`] or [`ValueKind::Tensor`].
        values: Box<ValueKind>,
    },
    /// A value of this kind, or none.
    Optional(Box<ValueKind>),
}

impl Strings {
    /// An array of this shape. `None` if `items` do not fill it exactly.
    pub fn new(shape: &[usize], items: impl IntoIterator<Item: Into<String>>) -> Option<Self> {
        let items: Arc<[String]> = items.into_iter().map(Into::into).collect();
        let count = shape.iter().fold(1usize, |count, &size| count.saturating_mul(size));
        (count == items.len()).then(|| Self { shape: shape.to_vec(), items })
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The strings, in row-major order.
    pub fn as_slice(&self) -> &[String] {
        &self.items
    }
}

impl AnyValue {
    /// The shape, if this is a tensor of numbers or of strings.
    pub fn shape(&self) -> Option<&[usize]> {
        match self {
            Self::Tensor(tensor) => Some(tensor.shape()),
            Self::Strings(strings) => Some(strings.shape()),
            _ => None,
        }
    }
}

impl From<Tensor> for AnyValue {
    fn from(tensor: Tensor) -> Self {
        Self::Tensor(tensor)
    }
}

impl From<Strings> for AnyValue {
    fn from(strings: Strings) -> Self {
        Self::Strings(strings)
    }
}

impl ValueKind {
    /// The kind of value that this is or that it holds, if it is an optional.
    pub fn held(&self) -> &Self {
        if let Self::Optional(inner) = self { inner } else { self }
    }

    /// The names of the tensors that encode a value of this kind that is called `name`, in order.
    /// The first is `name` itself.
    pub fn tensor_names(&self, name: &str) -> Vec<String> {
        let mut names = match self {
            Self::Tensor | Self::Strings => vec![name.to_owned()],
            Self::Sequence(inner) | Self::Optional(inner) => inner.tensor_names(name),
            Self::Map { values, .. } => values.tensor_names(name),
        };
        match self {
            Self::Tensor => {}
            Self::Strings => names.push(format!("{name}.utf8")),
            Self::Sequence(item) if matches!(**item, Self::Map { .. }) => {}
            Self::Sequence(_) => names.insert(1, format!("{name}.shapes")),
            Self::Map { keys, .. } => names.extend(keys.tensor_names(&format!("{name}.keys"))),
            Self::Optional(_) => names.push(format!("{name}.present")),
        }
        names
    }
}

/// A noun phrase, such as `a sequence of tensors`.
impl fmt::Display for ValueKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let elements = |kind: &Self| if *kind == Self::Strings { "strings" } else { "numbers" };
        match self {
            Self::Tensor | Self::Strings => write!(f, "a tensor of {}", elements(self)),
            Self::Sequence(item) => write!(f, "a sequence in which each item is {item}"),
            Self::Map { keys, values } => {
                write!(f, "a map from {} to {}", elements(keys), elements(values))
            }
            Self::Optional(inner) => write!(f, "{inner}, or none"),
        }
    }
}

/// The type, the shape and the first elements.
impl fmt::Display for AnyValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let more = |count: usize, shown: usize| if count > shown { ", ..." } else { "" };
        match self {
            Self::Tensor(tensor) => tensor.fmt(f),
            Self::Strings(Strings { shape, items }) => {
                let shown = Vec::from_iter(items.iter().take(6).map(|item| format!("{item:?}")));
                write!(f, "string{shape:?} [{}{}]", shown.join(", "), more(items.len(), 6))
            }
            Self::Sequence(items) => {
                let shown = Vec::from_iter(items.iter().take(2).map(Self::to_string)).join(", ");
                write!(f, "sequence of {} ({shown}{})", items.len(), more(items.len(), 2))
            }
            Self::Map { keys, values } => write!(f, "map from {keys} to {values}"),
            Self::None => f.write_str("none"),
        }
    }
}
