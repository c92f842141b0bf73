//! [`Outputs`], the named values that a call returns.

use std::ops::Index;

use crate::Tensor;

/// A call's outputs, in the model's order. Index it by name or by position.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outputs<T = Tensor>(pub(crate) Vec<(String, T)>);

impl<T> Outputs<T> {
    /// The output with this name.
    pub fn get(&self, name: &str) -> Option<&T> {
        self.iter().find(|(own, _)| *own == name).map(|(_, value)| value)
    }

    /// Each output with its name.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &T)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value))
    }
}

impl<T> IntoIterator for Outputs<T> {
    type Item = (String, T);
    type IntoIter = std::vec::IntoIter<(String, T)>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

/// Panics if there is no such output; [`Outputs::get`] does not.
impl<T> Index<&str> for Outputs<T> {
    type Output = T;

    fn index(&self, name: &str) -> &T {
        self.get(name).unwrap_or_else(|| panic!("the model has no output `{name}`"))
    }
}

impl<T> Index<usize> for Outputs<T> {
    type Output = T;

    fn index(&self, position: usize) -> &T {
        &self.0[position].1
    }
}
