//! The C functions that run a model, and those for its outputs.

use std::ffi::{CString, c_char};

use anyshape_runtime::unstable::{BufferExt, ModelExt};
use anyshape_runtime::{DType, Result, State};

use crate::boundary::{Handle, Status, array, c_string, create, guarded, misuse, non_null, text};
use crate::loading::ModelHandle;
use crate::serving::watched;

#[repr(C)]
pub struct Tensor {
    name: *const c_char,
    dtype: i32,
    rank: usize,
    shape: *const usize,
    data: *const u8,
}

#[repr(C)]
pub struct Buffer {
    name: *const c_char,
    data: *mut u8,
    bytes: usize,
    shape: *mut usize,
}

/// A call's outputs as C reads them, with the memory that they point to.
pub struct Outputs {
    views: Vec<Tensor>,
    _owned: Vec<(CString, anyshape_runtime::Tensor)>,
}

impl Tensor {
    /// Borrows the name and the elements of an input.
    ///
    /// # Safety
    ///
    /// The pointers must be as the header requires of an `anyshape_tensor`, and outlive the result.
    unsafe fn borrow(&self) -> Result<(&str, anyshape_runtime::Tensor)> {
        // SAFETY: by the caller's contract, `name` is null or a C string.
        let name = unsafe { text(self.name, "an input's name") }?;
        let unknown = || misuse(format!("`{name}` has the unknown element type {}", self.dtype));
        let dtype = DType::from_onnx_number(self.dtype.into()).ok_or_else(unknown)?;
        // SAFETY: by the caller's contract, `shape` is null or has `rank` sizes.
        let shape = unsafe { array(self.shape, self.rank, "an input's shape") }?;
        let length = shape.iter().fold(dtype.size(), |bytes, &size| bytes.saturating_mul(size));
        // SAFETY: by the caller's contract, `data` is null or has the elements of that shape.
        let bytes = unsafe { array(self.data, length, "an input's data") }?;
        let tensor = match dtype {
            // Copy bools, since kernels need each to be 0 or 1.
            DType::Bool => anyshape_runtime::Tensor::from_bytes(dtype, shape, bytes),
            // SAFETY: the caller keeps the bytes while the tensor lives. A model copies any input
            // that it keeps or returns.
            _ => unsafe { anyshape_runtime::Tensor::borrowed(dtype, shape, bytes) },
        };
        Ok((name, tensor?))
    }
}

/// Borrows an array of inputs.
///
/// # Safety
///
/// `inputs` must be null, or point to `count` tensors that each meet the contract of
/// [`Tensor::borrow`].
pub(crate) unsafe fn borrow_all<'a>(
    inputs: *const Tensor,
    count: usize,
) -> Result<Vec<(&'a str, anyshape_runtime::Tensor)>> {
    // SAFETY: the caller vouches for the array and for each tensor in it.
    unsafe { array(inputs, count, "`inputs`")?.iter().map(|input| input.borrow()).collect() }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyshape_run(
    model: Option<&ModelHandle>,
    inputs: *const Tensor,
    input_count: usize,
    state: Option<&mut State>,
    outputs: Option<&mut Handle<Outputs>>,
) -> Status {
    create(outputs, || {
        // SAFETY: the header requires `input_count` valid tensors, which last until this function
        // returns.
        let (model, inputs) =
            (non_null(model, "`model`")?, unsafe { borrow_all(inputs, input_count) }?);
        Ok(Outputs::of(watched(|| match state {
            Some(state) => model.inner.run_with_state(inputs, state),
            None => model.inner.run(inputs),
        })?))
    })
}

impl Outputs {
    pub(crate) fn of(all: impl IntoIterator<Item = (String, anyshape_runtime::Tensor)>) -> Self {
        let owned: Vec<_> = all.into_iter().map(|(name, it)| (c_string(&name), it)).collect();
        let view = |(name, tensor): &(CString, anyshape_runtime::Tensor)| Tensor {
            name: name.as_ptr(),
            dtype: tensor.dtype().onnx_number(),
            rank: tensor.shape().len(),
            shape: tensor.shape().as_ptr(),
            data: tensor.as_bytes().as_ptr(),
        };
        Self { views: owned.iter().map(view).collect(), _owned: owned }
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn anyshape_outputs_get(
    outputs: Option<&Outputs>,
    position: usize,
) -> Option<&Tensor> {
    outputs?.views.get(position)
}

#[unsafe(no_mangle)]
pub extern "C" fn anyshape_outputs_free(_: Option<Box<Outputs>>) {}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyshape_run_into(
    model: Option<&ModelHandle>,
    inputs: *const Tensor,
    input_count: usize,
    buffers: *const Buffer,
    buffer_count: usize,
) -> Status {
    // SAFETY: the header asks the same of both functions.
    unsafe { anyshape_run_into_with_state(model, inputs, input_count, None, buffers, buffer_count) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyshape_run_into_with_state(
    model: Option<&ModelHandle>,
    inputs: *const Tensor,
    input_count: usize,
    state: Option<&mut State>,
    buffers: *const Buffer,
    buffer_count: usize,
) -> Status {
    guarded(|| {
        let model = &non_null(model, "`model`")?.inner;
        // SAFETY: the header requires `input_count` valid tensors and `buffer_count` buffers, which
        // last until this function returns.
        let (inputs, buffers) = unsafe {
            (borrow_all(inputs, input_count)?, array(buffers, buffer_count, "`buffers`")?)
        };
        let lend = |buffer: &Buffer| {
            // SAFETY: the header requires a buffer's name to be a C string.
            let name = unsafe { text(buffer.name, "a buffer's name") }?;
            let interface = &model.internals().interface;
            let dtype = interface.outputs[interface.output(name)?].dtype();
            let dtype = non_null(dtype, "the output's type")?;
            let bytes = match buffer.data.is_null() {
                true => &mut [],
                // SAFETY: the pointer is not null, and the header requires `bytes` writable bytes
                // that overlap no input and no other buffer.
                false => unsafe { std::slice::from_raw_parts_mut(buffer.data, buffer.bytes) },
            };
            Ok((name, anyshape_runtime::Buffer::of_bytes(dtype, bytes)))
        };
        let lent = buffers.iter().map(lend).collect::<Result<Vec<_>>>()?;
        let shapes = watched(|| match state {
            Some(state) => model.run_into_with_state(inputs, lent, state),
            None => model.run_into(inputs, lent),
        })?;
        for (buffer, shape) in buffers.iter().zip(shapes).filter(|(it, _)| !it.shape.is_null()) {
            // SAFETY: the pointer is not null, and the header requires room for the output's rank.
            unsafe { buffer.shape.copy_from(shape.as_ptr(), shape.len()) };
        }
        Ok(())
    })
}
