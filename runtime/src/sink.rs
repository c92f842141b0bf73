//! The destinations of a call's outputs: new tensors, or buffers that the caller lends.

use std::marker::PhantomData;

use crate::unstable::BufferExt;
use anyshape_core::{DType, Element, Tensor};
use anyshape_program::run::RunError;

/// The destination of one output.
pub enum Sink<'a> {
    /// The output is not needed.
    Skip,
    /// The output is returned as a tensor on the host.
    Tensor,
    /// The output is returned as a tensor where it was computed, which may be a GPU.
    InPlace,
    /// The output is written to the caller's buffer.
    Into(Buffer<'a>),
}

/// The result of delivering one output to its [`Sink`].
pub enum Delivered {
    /// The output was not needed.
    Skipped,
    /// The output itself.
    Tensor(Tensor),
    /// The output is at the start of its buffer, and has this shape.
    Written(Vec<usize>),
}

impl Delivered {
    /// The tensor, if one was returned.
    pub fn into_tensor(self) -> Option<Tensor> {
        if let Self::Tensor(tensor) = self { Some(tensor) } else { None }
    }
}

/// The caller's memory for one output. Make it from a `&mut [T]`, which may be longer than needed.
#[derive(Debug)]
pub struct Buffer<'a> {
    dtype: DType,
    bytes: *mut [u8],
    lent: PhantomData<&'a mut [u8]>,
}

// SAFETY: the pointer comes from a `&'a mut [u8]`, which is `Send`.
unsafe impl Send for Buffer<'_> {}

impl<'a, T: Element> From<&'a mut [T]> for Buffer<'a> {
    fn from(elements: &'a mut [T]) -> Self {
        let len = size_of_val(elements);
        let bytes = std::ptr::slice_from_raw_parts_mut(elements.as_mut_ptr().cast(), len);
        Self { dtype: T::DTYPE, bytes, lent: PhantomData }
    }
}

impl<'a, T: Element> From<&'a mut Vec<T>> for Buffer<'a> {
    fn from(elements: &'a mut Vec<T>) -> Self {
        elements.as_mut_slice().into()
    }
}

impl<'a> Buffer<'a> {
    /// The start of the buffer, cut to the size of such a tensor, if the type and the size fit.
    pub(crate) fn room_for(&self, dtype: DType, shape: &[usize]) -> Option<*mut [u8]> {
        let len = shape.iter().fold(dtype.size(), |bytes, &size| bytes.saturating_mul(size));
        let fits = dtype == self.dtype && len <= self.bytes.len();
        fits.then(|| std::ptr::slice_from_raw_parts_mut(self.bytes.cast(), len))
    }

    /// Copies `tensor` into the buffer, unless its kernel already wrote it there.
    pub(crate) fn fill(&self, name: &str, tensor: &Tensor) -> Result<Delivered, RunError> {
        let (dtype, shape) = (tensor.dtype(), tensor.shape());
        let room = self.room_for(dtype, shape).ok_or_else(|| {
            let (count, held) = (self.bytes.len() / self.dtype.size(), self.dtype);
            RunError::Inputs(format!(
                "output `{name}` is {dtype}{shape:?}, but its buffer holds {count} of {held}"
            ))
        })?;
        if room.cast() != tensor.start() {
            // SAFETY: `room_for` checked that the buffer has as many bytes as the tensor, which is
            // on the host. The buffer is borrowed exclusively, and `copy_from` allows overlap.
            unsafe { room.cast::<u8>().copy_from(tensor.start(), room.len()) };
            tensor.release_pages();
        }
        Ok(Delivered::Written(shape.to_vec()))
    }
}

impl<'a> BufferExt<'a> for Buffer<'a> {
    fn of_bytes(dtype: DType, bytes: &'a mut [u8]) -> Self {
        Self { dtype, bytes, lent: PhantomData }
    }
}
