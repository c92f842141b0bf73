//! The public description of a graph's inputs and outputs.

use std::collections::BTreeMap;

use anyshape_onnx::Declared;
use anyshape_runtime::unstable::PortExt;

use crate::{Port, Size, Tensor, ValueKind};

/// A list of [`Size`]s from numbers and names: `shape!["batch", 3, -1]`.
#[macro_export]
macro_rules! shape {
    ($($size:expr),* $(,)?) => {{
        let sizes: ::std::vec::Vec<$crate::Size> = ::std::vec![$($crate::Size::from($size)),*];
        sizes
    }};
}

pub fn declared(declared: Declared) -> Port {
    let shape = declared.shape.map(|sizes| sizes.iter().map(|size| Size::from(&**size)).collect());
    Port::new(declared.name, declared.dtype, shape).of_kind(declared.kind)
}

/// The ports of the tensors that encode `values`, without the `fixed` ones, and the ports of those
/// values that are not tensors themselves.
pub fn encoded(values: Vec<Declared>, fixed: &BTreeMap<String, Tensor>) -> (Vec<Port>, Vec<Port>) {
    let (mut tensors, mut composites) = (Vec::new(), Vec::new());
    for value in values {
        let (constant, free): (Vec<_>, Vec<_>) =
            value.tensors().into_iter().partition(|part| fixed.contains_key(&part.name));
        tensors.extend(free.into_iter().map(declared));
        if value.kind != ValueKind::Tensor && constant.is_empty() {
            composites.push(declared(value));
        }
    }
    (tensors, composites)
}
