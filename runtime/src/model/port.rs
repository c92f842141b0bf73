//! [`Port`] and [`Size`], which describe a model's inputs and outputs.

use std::fmt;

use crate::unstable::PortExt;
use crate::{DType, ValueKind};

/// The size of one axis.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Size {
    /// A size that is the same in every call.
    Fixed(usize),
    /// A name such as `batch`, or in a model's ports, also a formula such as `past + seq`.
    Symbolic(String),
    /// Any size, written `-1` or `?`.
    Unknown,
}

impl From<usize> for Size {
    fn from(size: usize) -> Self {
        Self::Fixed(size)
    }
}

/// A negative number is an unknown size.
impl From<i32> for Size {
    fn from(size: i32) -> Self {
        size.try_into().map_or(Self::Unknown, Self::Fixed)
    }
}

/// Reads a size as it is printed.
impl From<&str> for Size {
    fn from(text: &str) -> Self {
        match text.parse::<i64>().map(usize::try_from) {
            Ok(size) => size.map_or(Self::Unknown, Self::Fixed),
            Err(_) if text.is_empty() || text == "?" => Self::Unknown,
            Err(_) => Self::Symbolic(text.to_owned()),
        }
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(size) => size.fmt(f),
            Self::Symbolic(text) => text.fmt(f),
            Self::Unknown => f.pad("?"),
        }
    }
}

/// An input or output of a model. It prints as `x: f32[batch, seq, 64]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    pub(crate) name: String,
    pub(crate) kind: ValueKind,
    pub(crate) dtype: Option<DType>,
    pub(crate) shape: Option<Vec<Size>>,
}

impl Port {
    /// The name that the model gave it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether it is a tensor of numbers, or which other kind of value.
    pub fn kind(&self) -> &ValueKind {
        &self.kind
    }

    /// The element type of the tensor, of a sequence's items or of a map's values. It is `None` for
    /// strings, and for an untyped output of a model that cannot be compiled before its first call.
    pub fn dtype(&self) -> Option<DType> {
        self.dtype
    }

    /// The size of each axis, unless the rank depends on the call. A sequence has that of its items.
    pub fn shape(&self) -> Option<&[Size]> {
        self.shape.as_deref()
    }
}

impl Port {
    fn write_type(&self, kind: &ValueKind, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let element = |kind: &ValueKind, dtype: Option<DType>| match kind {
            ValueKind::Strings => "string",
            _ => dtype.map_or("?", DType::name),
        };
        match kind {
            ValueKind::Tensor | ValueKind::Strings => {
                let sizes =
                    self.shape().map(|sizes| Vec::from_iter(sizes.iter().map(Size::to_string)));
                let sizes = sizes.map_or("...".into(), |sizes| sizes.join(", "));
                write!(f, "{}[{sizes}]", element(kind, self.dtype))
            }
            ValueKind::Map { keys, values } => {
                let (keys, values) = (element(keys, Some(DType::I64)), element(values, self.dtype));
                write!(f, "map from {keys} to {values}")
            }
            ValueKind::Sequence(item) => f.write_str("sequence of ").and(self.write_type(item, f)),
            ValueKind::Optional(inner) => f.write_str("optional ").and(self.write_type(inner, f)),
        }
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: ", self.name)?;
        self.write_type(&self.kind, f)
    }
}

impl PortExt for Port {
    fn new(name: String, dtype: Option<DType>, shape: Option<Vec<Size>>) -> Self {
        Self { name, kind: ValueKind::Tensor, dtype, shape }
    }

    fn of_kind(self, kind: ValueKind) -> Self {
        Self { kind, ..self }
    }
}
