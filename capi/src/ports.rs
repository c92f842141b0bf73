//! The C functions that describe a model's inputs, outputs and metadata.

use std::ffi::{CString, c_char};

use anyshape_runtime::{DType, Size};

use crate::boundary::{c_string, string};
use crate::loading::ModelHandle;

#[repr(C)]
pub struct Port {
    name: *const c_char,
    dtype: i32,
    rank: usize,
    shape: *const i64,
    sizes: *const *const c_char,
}

/// A port, and the memory that it points to.
pub(crate) struct OwnedPort {
    port: Port,
    _owned: (CString, Vec<i64>, Vec<CString>, Vec<*const c_char>),
}

impl OwnedPort {
    pub fn new(port: &anyshape_runtime::Port) -> Self {
        let (name, sizes) = (c_string(port.name()), port.shape().unwrap_or_default());
        let value = |size: &Size| if let Size::Fixed(size) = *size { size as i64 } else { -1 };
        let shape: Vec<i64> = sizes.iter().map(value).collect();
        let texts: Vec<CString> = sizes.iter().map(|size| c_string(&size.to_string())).collect();
        let starts: Vec<_> = texts.iter().map(|text| text.as_ptr()).collect();
        let port = Port {
            name: name.as_ptr(),
            dtype: port.dtype().map_or(0, DType::onnx_number),
            rank: shape.len(),
            shape: shape.as_ptr(),
            sizes: starts.as_ptr(),
        };
        Self { port, _owned: (name, shape, texts, starts) }
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn anyshape_input_count(model: Option<&ModelHandle>) -> usize {
    model.map_or(0, |model| model.inputs.len())
}

#[unsafe(no_mangle)]
pub extern "C" fn anyshape_output_count(model: Option<&ModelHandle>) -> usize {
    model.map_or(0, |model| model.outputs.len())
}

#[unsafe(no_mangle)]
pub extern "C" fn anyshape_input(model: Option<&ModelHandle>, position: usize) -> Option<&Port> {
    Some(&model?.inputs.get(position)?.port)
}

#[unsafe(no_mangle)]
pub extern "C" fn anyshape_output(model: Option<&ModelHandle>, position: usize) -> Option<&Port> {
    Some(&model?.outputs.get(position)?.port)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyshape_metadata(
    model: Option<&ModelHandle>,
    key: *const c_char,
) -> *const c_char {
    // SAFETY: `string` needs null or a C string, which the header requires.
    let key = unsafe { string(key, "`key`") }.ok();
    let found = model.zip(key).and_then(|(model, key)| model.metadata.get(key));
    found.map_or(std::ptr::null(), |text| text.as_ptr())
}
