//! Shares GPU tensors with other libraries, such as PyTorch, without copying them.

use std::any::Any;
use std::sync::Arc;

use anyshape_core::{DType, Tensor};

use super::api::Handle;
use super::device::DeviceElements;
use super::{Span, context};
use crate::{Error, ErrorKind, Result};

/// Wraps another library's memory on GPU number `device` as a tensor, which keeps `owner` alive. It
/// first waits for `stream`, which may still be writing there. 0 is the default stream.
///
/// # Safety
///
/// `stream` must be 0 or a live CUDA stream. The memory must hold all the elements while `owner`
/// lives, and no other stream may write them during a call.
pub unsafe fn borrow(
    (device, address, stream): (usize, u64, usize),
    dtype: DType,
    shape: &[usize],
    owner: impl Any + Send + Sync,
) -> Result<Tensor> {
    let len = shape.iter().fold(dtype.size(), |bytes, &size| bytes.saturating_mul(size));
    let ((context, memory), span) = (context::open(device)?, Span { address, len });
    if !context.sync_and_check_device(span, Handle(stream))? {
        return Err(Error::new(
            ErrorKind::Inputs,
            format!("the address {address:#x} is not on GPU {device}"),
        ));
    }
    Ok(Tensor::on_device(
        dtype,
        shape,
        DeviceElements { device: memory, _owner: Arc::new(owner), span },
    )?)
}

/// The device's number and the address, if `tensor` is on a real GPU.
pub fn locate(tensor: &Tensor) -> Option<(usize, u64)> {
    let DeviceElements { device, span, .. } = DeviceElements::of(tensor)?;
    Some((device.driver.number()?, span.address))
}

/// A tensor that is lent to another library. That library's kernels may still be reading it when
/// the loan ends, so dropping this waits for the device.
pub struct Loan(pub Tensor);

impl Drop for Loan {
    fn drop(&mut self) {
        _ = DeviceElements::of(&self.0).map(|elements| elements.device.driver.wait());
    }
}

/// Copies the elements of `from`, on the host or on any GPU, over those of `to` on a GPU.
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
    // SAFETY: `copy` needs `len` bytes at `source`, and `from` was checked to have the type and
    // shape of `to`. The caller ensures that nothing else uses `to`.
    Ok(unsafe { context.copy(Span { address, len }, source) }?)
}

/// Allocates an uninitialised tensor on GPU number `device`.
pub fn allocate(device: usize, dtype: DType, shape: &[usize]) -> Result<Tensor> {
    let bytes = shape.iter().fold(dtype.size(), |bytes, &size| bytes.saturating_mul(size));
    Ok(context::open(device)?.1.allocate(bytes)?.tensor(dtype, shape, 0..bytes)?)
}
