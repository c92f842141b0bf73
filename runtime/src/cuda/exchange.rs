//! Tensors on a GPU that other libraries lend to us, or we to them.

use std::any::Any;
use std::sync::Arc;

use anyshape_core::{DType, Tensor};

use super::api::Handle;
use super::device::Elements;
use super::{Span, context};
use crate::{Error, ErrorKind, Result};

/// A tensor of another library's memory on device number `device`, which `owner` keeps alive.
/// It waits for the work on `stream`, which may still be writing there. 0 is the default stream.
///
/// # Safety
///
/// The memory must hold all the elements, and no other stream may write them during a call.
pub unsafe fn borrow(
    (device, address, stream): (usize, u64, usize),
    dtype: DType,
    shape: &[usize],
    owner: impl Any + Send + Sync,
) -> Result<Tensor> {
    let len = shape.iter().fold(dtype.size(), |bytes, &size| bytes.saturating_mul(size));
    let ((context, memory), span) = (context::open(device)?, Span { address, len });
    if !context.admit(span, Handle(stream))? {
        return Err(Error::new(
            ErrorKind::Inputs,
            format!("the address {address:#x} is not on GPU {device}"),
        ));
    }
    Ok(Tensor::on_device(dtype, shape, Elements { device: memory, _owner: Arc::new(owner), span })?)
}

/// The device's number and the address, if `tensor` is on a real GPU.
pub fn locate(tensor: &Tensor) -> Option<(usize, u64)> {
    let Elements { device, span, .. } = Elements::of(tensor)?;
    Some((device.driver.number()?, span.address))
}

/// Keeps a tensor for another library. That one's kernels may still read it when it lets go, so
/// the device is waited for before the memory is used again.
pub struct Loan(pub Tensor);

impl Drop for Loan {
    fn drop(&mut self) {
        _ = Elements::of(&self.0).map(|elements| elements.device.driver.wait());
    }
}

/// Copies the elements of `from`, which may be anywhere, over those of `to` on a GPU.
///
/// # Safety
///
/// Nothing else may be using the memory of `to`.
pub unsafe fn overwrite(to: &Tensor, from: &Tensor) -> Result<()> {
    let Some((device, address)) =
        locate(to).filter(|_| (to.dtype(), to.shape()) == (from.dtype(), from.shape()))
    else {
        return Err(Error::new(
            ErrorKind::Inputs,
            format!("{to} cannot take the elements of {from}"),
        ));
    };
    let ((context, _memory), len) = (context::open(device)?, to.byte_len());
    let source = locate(from).map_or_else(
        || from.as_bytes().as_ptr().expose_provenance() as u64,
        |(_, address)| address,
    );
    // SAFETY: both have this length, and the caller lets `to` change.
    Ok(unsafe { context.copy(Span { address, len }, source) }?)
}

/// Room for a tensor on device number `device`.
pub fn allocate(device: usize, dtype: DType, shape: &[usize]) -> Result<Tensor> {
    let bytes = shape.iter().fold(dtype.size(), |bytes, &size| bytes.saturating_mul(size));
    Ok(context::open(device)?.1.allocate(bytes)?.tensor(dtype, shape, 0..bytes)?)
}
