//! Where the outputs of a call go.

use std::marker::PhantomData;

use crate::unstable::BufferExt;
use anyshape_core::{DType, Element, Tensor};
use anyshape_program::run::RunError;

/// What is to become of one output.
pub enum Sink<'a> {
    /// It is not needed.
    Skip,
    /// It is returned.
    Tensor,
    /// It is returned, and if it was made on a GPU, stays there.
    InPlace,
    /// It is written here.
    Into(Buffer<'a>),
}

/// What became of one output.
pub enum Delivered {
    /// It was not needed.
    Skipped,
    /// Here it is.
    Tensor(Tensor),
    /// It is at the start of its buffer, and has this shape.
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

// SAFETY: it stands for a `&mut [u8]`.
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
    /// The part that such a tensor takes, if it fits.
    pub(crate) fn room_for(&self, dtype: DType, shape: &[usize]) -> Option<*mut [u8]> {
        let len = shape.iter().fold(dtype.size(), |bytes, &size| bytes.saturating_mul(size));
        let fits = dtype == self.dtype && len <= self.bytes.len();
        fits.then(|| std::ptr::slice_from_raw_parts_mut(self.bytes.cast(), len))
    }

    /// Copies `tensor` here, unless its kernel wrote it here.
    pub(crate) fn fill(&self, name: &str, tensor: &Tensor) -> Result<Delivered, RunError> {
        let (dtype, shape) = (tensor.dtype(), tensor.shape());
        let room = self.room_for(dtype, shape).ok_or_else(|| {
            let (count, held) = (self.bytes.len() / self.dtype.size(), self.dtype);
            RunError::Inputs(format!(
                "output `{name}` is {dtype}{shape:?}, but its buffer holds {count} of {held}"
            ))
        })?;
        if room.cast() != tensor.start() {
            // SAFETY: both have this length, and the buffer is lent to us alone.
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
