//! The public description of a graph's inputs and outputs.

use anyshape_runtime::unstable::PortExt;

use crate::{Port, Size};

/// A list of [`Size`]s from numbers and names: `shape!["batch", 3, -1]`.
#[macro_export]
macro_rules! shape {
    ($($size:expr),* $(,)?) => {{
        let sizes: ::std::vec::Vec<$crate::Size> = ::std::vec![$($crate::Size::from($size)),*];
        sizes
    }};
}

pub fn declared(declared: anyshape_onnx::Declared) -> Port {
    let shape = declared.shape.map(|sizes| sizes.iter().map(|size| Size::from(&**size)).collect());
    Port::new(declared.name, declared.dtype, shape)
}
