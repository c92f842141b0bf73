//! Copies boxes of elements between layouts.

use anyshape_core::{AlignedBytes, DType, Tensor, TensorError};
use smallvec::SmallVec;

/// Where an array's elements lie. It makes no reference to them, so other threads may write their neighbours.
#[derive(Clone)]
pub struct Strided {
    start: *mut u8,
    /// The bytes of an element, and the elements from each index to the next.
    size: usize,
    strides: SmallVec<[usize; 6]>,
}

impl Strided {
    pub fn new(start: *mut u8, dtype: DType, strides: &[usize]) -> Self {
        Self { start, size: dtype.size(), strides: strides.into() }
    }

    /// An array in row-major order.
    pub fn dense(start: *mut u8, dtype: DType, shape: &[usize]) -> Self {
        let strides = (0..shape.len()).map(|axis| shape[axis + 1..].iter().product()).collect();
        Self { start, size: dtype.size(), strides }
    }

    /// A tensor on the host.
    pub fn of(tensor: &Tensor) -> Self {
        Self::dense(tensor.start(), tensor.dtype(), tensor.shape())
    }

    /// Zeros of any shape, to be read only.
    pub fn zeros(dtype: DType, rank: usize) -> Self {
        static ZERO: u64 = 0;
        Self::new((&raw const ZERO).cast_mut().cast(), dtype, &vec![0; rank])
    }

    /// The part from `index` on along `axis`, if there is such an axis.
    pub fn at(mut self, axis: impl Into<Option<usize>>, index: usize) -> Self {
        let stride = axis.into().map_or(0, |axis| self.strides[axis]);
        self.start = self.start.wrapping_add(index * stride * self.size);
        self
    }

    /// Copies the elements within `shape`.
    ///
    /// # Safety
    ///
    /// Both sides must have those elements, apart from each other. No other thread may write those of `from`,
    /// or use those of `self`.
    pub unsafe fn copy_from(&self, from: &Self, shape: &[usize]) {
        let (mut outer, mut run) = (shape.len(), 1);
        while let Some(axis) = outer.checked_sub(1)
            && (shape[axis] == 1 || self.strides[axis] == run && from.strides[axis] == run)
        {
            (outer, run) = (axis, run * shape[axis]);
        }
        let mut index = SmallVec::<[usize; 6]>::from_elem(0, outer);
        for _ in 0..shape[..outer].iter().product::<usize>() * run.min(1) {
            let at = |side: &Self| {
                side.start.wrapping_add(
                    side.size
                        * index
                            .iter()
                            .zip(&side.strides)
                            .map(|(i, stride)| i * stride)
                            .sum::<usize>(),
                )
            };
            // SAFETY: these are `run` adjacent elements within `shape` on both sides.
            unsafe { at(self).copy_from_nonoverlapping(at(from), run * self.size) };
            for (i, &size) in index.iter_mut().zip(shape).rev() {
                *i = if *i + 1 < size { *i + 1 } else { 0 };
                if *i > 0 {
                    break;
                }
            }
        }
    }
}

/// A tensor of zeros, after `fill` has written into it.
pub fn filled<E: From<TensorError>>(
    dtype: DType,
    shape: &[usize],
    fill: impl FnOnce(Strided) -> Result<(), E>,
) -> Result<Tensor, E> {
    let bytes = AlignedBytes::for_tensor(dtype, shape)?;
    fill(Strided::dense(bytes.start(), dtype, shape))?;
    Ok(Tensor::from_aligned(dtype, shape, bytes)?)
}

/// The indices of `tensor` within `range` along `axis`.
pub fn part(
    tensor: &Tensor,
    axis: usize,
    range: std::ops::Range<usize>,
) -> Result<Tensor, TensorError> {
    let mut shape = tensor.shape().to_vec();
    assert!(range.start <= range.end && range.end <= shape[axis]);
    if range.len() == std::mem::replace(&mut shape[axis], range.len()) {
        return Ok(tensor.clone());
    }
    let host = tensor.to_host()?;
    filled(tensor.dtype(), &shape, |to| {
        // SAFETY: the range was checked, and the result is new.
        unsafe { to.copy_from(&Strided::of(&host).at(axis, range.start), &shape) };
        Ok(())
    })
}

/// Joins tensors of one type and rank along `axis`. Along any other, a shorter one gets zeros in front.
pub fn joined(parts: &[Tensor], axis: usize) -> Result<Tensor, TensorError> {
    let (dtype, rank) = (parts[0].dtype(), parts[0].shape().len());
    assert!(parts.iter().all(|part| (part.dtype(), part.shape().len()) == (dtype, rank)));
    let sizes = |axis: usize| parts.iter().map(move |part| part.shape()[axis]);
    let mut shape = Vec::from_iter((0..rank).map(|axis| sizes(axis).max().unwrap_or(0)));
    shape[axis] = sizes(axis).sum();
    filled(dtype, &shape, |mut next| {
        for part in parts {
            let (host, others) = (part.to_host()?, (0..rank).filter(|&other| other != axis));
            let to = others
                .fold(next.clone(), |to, other| to.at(other, shape[other] - part.shape()[other]));
            // SAFETY: the result is new, and was given room for each part.
            unsafe { to.copy_from(&Strided::of(&host), part.shape()) };
            next = next.at(axis, part.shape()[axis]);
        }
        Ok(())
    })
}
