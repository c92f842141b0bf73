//! [`Port`] and [`Size`], which describe a model's inputs and outputs.

use std::fmt;

use crate::DType;
use crate::unstable::PortExt;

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
    pub(crate) dtype: Option<DType>,
    pub(crate) shape: Option<Vec<Size>>,
}

impl Port {
    /// The name that the model gave it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The element type. It is known unless this is an output that the file leaves untyped, and
    /// the model cannot be compiled before its first call.
    pub fn dtype(&self) -> Option<DType> {
        self.dtype
    }

    /// The size of each axis, unless the rank depends on the call.
    pub fn shape(&self) -> Option<&[Size]> {
        self.shape.as_deref()
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.name, self.dtype.map_or("?", DType::name))?;
        let Some(shape) = &self.shape else { return f.write_str("[...]") };
        write!(f, "[{}]", shape.iter().map(Size::to_string).collect::<Vec<_>>().join(", "))
    }
}

impl PortExt for Port {
    fn new(name: String, dtype: Option<DType>, shape: Option<Vec<Size>>) -> Self {
        Self { name, dtype, shape }
    }
}
