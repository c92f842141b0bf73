//! Dense, immutable tensors, in memory, in a mapped file or on a GPU.

use std::any::Any;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use smallvec::SmallVec;

use crate::{AlignedBytes, DType, Element, MappedFile, Scalar};

/// Why a tensor could not be made or read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TensorError {
    /// The data does not fill the shape exactly.
    #[error("a {dtype} tensor of shape {shape:?} cannot be made from {bytes} bytes")]
    #[non_exhaustive]
    Size {
        /// The element type asked for.
        dtype: DType,
        /// The shape asked for.
        shape: Vec<usize>,
        /// The size of the data.
        bytes: usize,
    },
    /// The elements were read as another type.
    #[error("the tensor holds {held}, not {asked}")]
    #[non_exhaustive]
    Type {
        /// The tensor's element type.
        held: DType,
        /// The type that it was read as.
        asked: DType,
    },
    /// An array of `ndarray` cannot have the tensor's shape.
    #[error("an array{} cannot have the shape {shape:?}", rank.map_or(String::new(), |n| format!(" of rank {n}")))]
    #[non_exhaustive]
    Array {
        /// The tensor's shape.
        shape: Vec<usize>,
        /// The array's number of axes, if its type fixes it.
        rank: Option<usize>,
    },
    /// The system refused the memory.
    #[error("out of memory: cannot allocate {0} bytes")]
    Memory(u128),
    /// A call needs more memory than it may use.
    #[error("out of memory: this needs {needed} bytes or more, and the limit is {limit}")]
    #[non_exhaustive]
    Limit {
        /// The weights, and what the call would hold at the point where it was refused.
        needed: usize,
        /// The most that it may use.
        limit: usize,
    },
    /// The GPU refused this many bytes. It is 0 if the driver itself needed them.
    #[error("out of GPU memory{}", if *.0 == 0 { String::new() } else { format!(": cannot allocate {} bytes", .0) })]
    DeviceMemory(usize),
    /// The GPU or its driver failed.
    #[error("the GPU failed: {0}")]
    Device(String),
}

/// A tensor's elements in memory that the host cannot address, such as a GPU's.
#[doc(hidden)]
pub trait Remote: Any + Send + Sync {
    /// The size of the elements in bytes.
    fn bytes(&self) -> usize;

    /// Copies all the elements to the host.
    fn download(&self, to: &mut [u8]) -> Result<(), TensorError>;
}

#[doc(hidden)]
impl TensorError {
    pub fn unless_within(needed: usize, limit: usize) -> Result<(), Self> {
        if needed <= limit { Ok(()) } else { Err(Self::Limit { needed, limit }) }
    }
}

pub(crate) fn byte_count(dtype: DType, shape: &[usize]) -> u128 {
    shape.iter().fold(dtype.size() as u128, |bytes, &size| bytes.saturating_mul(size as u128))
}

#[derive(Clone)]
enum Storage {
    Owned(Arc<AlignedBytes>),
    /// Part of the block that holds a program's weights, or a model's file. Need not be aligned.
    Part(Arc<AlignedBytes>, Range<usize>),
    /// Part of a mapped file, for constants and weights. Need not be aligned.
    Mapped(Arc<MappedFile>, Range<usize>),
    /// A caller's memory, which only exists within one call.
    Borrowed(Borrowed),
    /// On a GPU, with a copy on the host once its elements have been read.
    Device(Arc<(Box<dyn Remote>, OnceLock<Tensor>)>),
}

#[derive(Clone)]
struct Borrowed(*const [u8]);

// SAFETY: the contract of `Tensor::borrowed` makes the pointer act as a `&[u8]`, which is `Send`.
unsafe impl Send for Borrowed {}
// SAFETY: the contract of `Tensor::borrowed` makes the pointer act as a `&[u8]`, which is `Sync`.
unsafe impl Sync for Borrowed {}

/// A dense array in row-major order. Cloning shares the elements.
///
/// Two tensors are equal when their types, shapes and bits are.
#[derive(Clone)]
pub struct Tensor {
    dtype: DType,
    shape: SmallVec<[usize; 5]>,
    storage: Storage,
}

impl Tensor {
    /// Copies `values` into a tensor of this shape.
    pub fn new<T: Element>(shape: &[usize], values: &[T]) -> Result<Self, TensorError> {
        Self::from_bytes(T::DTYPE, shape, bytemuck::cast_slice(values))
    }

    /// Copies little-endian elements. For `bool`, any byte but 0 is true.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Self, TensorError> {
        let mut copy = AlignedBytes::zeroed(bytes.len())?;
        copy.copy_from_slice(bytes);
        Self::from_aligned(dtype, shape, copy)
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.byte_len() / self.dtype.size()
    }

    /// Whether any axis has size 0.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The elements, which must be of type `T`.
    pub fn as_slice<T: Element>(&self) -> Result<&[T], TensorError> {
        let wrong = TensorError::Type { held: self.dtype, asked: T::DTYPE };
        if self.dtype != T::DTYPE {
            return Err(wrong);
        }
        bytemuck::checked::try_cast_slice(self.on_host()?.as_bytes()).map_err(|_| wrong)
    }

    /// The elements' little-endian bytes.
    ///
    /// # Panics
    ///
    /// If the tensor is on a GPU that has failed. [`Tensor::to_host`] gives that as an error.
    pub fn as_bytes(&self) -> &[u8] {
        match &self.storage {
            Storage::Owned(bytes) => bytes,
            Storage::Part(block, range) => &block[range.clone()],
            Storage::Mapped(map, range) => &map[range.clone()],
            // SAFETY: `Tensor::borrowed` requires the bytes to stay valid and unchanged while the
            // tensor lives.
            Storage::Borrowed(Borrowed(bytes)) => unsafe { &**bytes },
            Storage::Device(_) => {
                self.on_host().unwrap_or_else(|error| panic!("{error}")).as_bytes()
            }
        }
    }

    /// Whether the elements are on a GPU. Reading them then copies them to the host.
    pub fn is_on_device(&self) -> bool {
        self.remote().is_some()
    }

    /// Copies the tensor to the host if it is on a GPU, and otherwise returns a clone.
    pub fn to_host(&self) -> Result<Self, TensorError> {
        let Some(remote) = self.remote() else { return Ok(self.clone()) };
        let mut bytes = AlignedBytes::zeroed(remote.bytes())?;
        remote.download(&mut bytes)?;
        Self::from_aligned(self.dtype, &self.shape, bytes)
    }

    /// A tensor on the host with the same bytes, which lives as long as this one.
    fn on_host(&self) -> Result<&Self, TensorError> {
        let Storage::Device(device) = &self.storage else { return Ok(self) };
        match device.1.get() {
            Some(copy) => Ok(copy),
            None => self.to_host().map(|copy| device.1.get_or_init(|| copy)),
        }
    }

    #[doc(hidden)]
    pub fn byte_len(&self) -> usize {
        match &self.storage {
            Storage::Device(device) => device.0.bytes(),
            Storage::Borrowed(bytes) => bytes.0.len(),
            _ => self.as_bytes().len(),
        }
    }
}

/// Methods for the compiler and the runtime. They are no part of the public API.
#[doc(hidden)]
impl Tensor {
    fn checked(dtype: DType, shape: &[usize], storage: Storage) -> Result<Self, TensorError> {
        let tensor = Self { dtype, shape: SmallVec::from_slice(shape), storage };
        let bytes = tensor.byte_len();
        // An empty tensor could otherwise have an axis too long for a dim.
        if byte_count(dtype, shape) != bytes as u128 || shape.iter().any(|&n| n > i64::MAX as usize)
        {
            return Err(TensorError::Size { dtype, shape: shape.to_vec(), bytes });
        }
        Ok(tensor)
    }

    pub fn from_aligned(
        dtype: DType,
        shape: &[usize],
        mut bytes: AlignedBytes,
    ) -> Result<Self, TensorError> {
        if dtype == DType::Bool {
            bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
        }
        Self::checked(dtype, shape, Storage::Owned(Arc::new(bytes)))
    }

    /// Makes a tensor that shares `range` of a mapped file, and panics if the range is outside it.
    /// Read the result with `get` or `as_bytes`, since it may be too misaligned for `as_slice`.
    pub fn mapped(
        dtype: DType,
        shape: &[usize],
        map: Arc<MappedFile>,
        range: Range<usize>,
    ) -> Result<Self, TensorError> {
        if dtype == DType::Bool {
            return Self::from_bytes(dtype, shape, &map[range]);
        }
        Self::checked(dtype, shape, Storage::Mapped(map, range))
    }

    /// Makes a tensor that shares `range` of `block`, and panics if the range is outside it. Bools
    /// there must be 0 or 1.
    pub fn part(
        dtype: DType,
        shape: &[usize],
        block: Arc<AlignedBytes>,
        range: Range<usize>,
    ) -> Result<Self, TensorError> {
        Self::checked(dtype, shape, Storage::Part(block, range))
    }

    /// Refers to memory that someone else owns. Bools there must be 0 or 1.
    ///
    /// # Safety
    ///
    /// `bytes` must stay valid and unchanged while the tensor or a clone of it exists.
    pub unsafe fn borrowed(
        dtype: DType,
        shape: &[usize],
        bytes: *const [u8],
    ) -> Result<Self, TensorError> {
        Self::checked(dtype, shape, Storage::Borrowed(Borrowed(bytes)))
    }

    /// Refers to elements on a GPU. Bools there must be 0 or 1.
    pub fn on_device(
        dtype: DType,
        shape: &[usize],
        elements: impl Remote,
    ) -> Result<Self, TensorError> {
        Self::checked(
            dtype,
            shape,
            Storage::Device(Arc::new((Box::new(elements), OnceLock::new()))),
        )
    }

    /// The elements, if they are on a GPU.
    pub fn remote(&self) -> Option<&dyn Remote> {
        if let Storage::Device(device) = &self.storage { Some(&*device.0) } else { None }
    }

    /// Whether no other tensor shares the elements, so that they may be changed.
    pub fn is_exclusive(&mut self) -> bool {
        match &mut self.storage {
            Storage::Owned(bytes) => Arc::get_mut(bytes).is_some(),
            Storage::Device(device) => {
                Arc::get_mut(device).is_some_and(|(_, copy)| copy.get().is_none())
            }
            _ => false,
        }
    }

    /// A raw pointer to the first byte. It may be written through only if the tensor owns its elements on
    /// the host, and nothing else reads those that are written.
    pub fn start(&self) -> *mut u8 {
        match &self.storage {
            Storage::Owned(bytes) => bytes.start(),
            Storage::Borrowed(bytes) => bytes.0.cast_mut().cast(),
            _ => self.as_bytes().as_ptr().cast_mut(),
        }
    }

    /// Casts `element(position)` to `dtype` for each position in row-major order.
    pub fn try_from_fn<E: From<TensorError>>(
        dtype: DType,
        shape: &[usize],
        mut element: impl FnMut(usize) -> Result<Scalar, E>,
    ) -> Result<Self, E> {
        let mut bytes = AlignedBytes::for_tensor(dtype, shape)?;
        for (position, slot) in bytes.chunks_exact_mut(dtype.size()).enumerate() {
            let value = element(position)?;
            if value.dtype() == dtype { value } else { value.cast(dtype) }.write(slot);
        }
        Ok(Self::from_aligned(dtype, shape, bytes)?)
    }

    pub fn from_fn(
        dtype: DType,
        shape: &[usize],
        mut element: impl FnMut(usize) -> Scalar,
    ) -> Result<Self, TensorError> {
        Self::try_from_fn(dtype, shape, |position| Ok(element(position)))
    }

    /// A tensor of rank 0.
    pub fn scalar(value: Scalar) -> Self {
        Self::from_fn(value.dtype(), &[], |_| value).expect("one element fits in memory")
    }

    /// The element at a row-major position.
    pub fn get(&self, position: usize) -> Scalar {
        Scalar::read(self.dtype, &self.as_bytes()[position * self.dtype.size()..])
    }

    pub fn scalars(&self) -> impl ExactSizeIterator<Item = Scalar> + '_ {
        (0..self.len()).map(|position| self.get(position))
    }

    /// The same elements in another shape.
    pub fn reshaped(&self, shape: &[usize]) -> Result<Self, TensorError> {
        Self::checked(self.dtype, shape, self.storage.clone())
    }

    /// Returns a tensor that owns its elements on the host. It copies them if they belong to a
    /// file, a program's weights, a caller or a GPU.
    pub fn detached(self) -> Result<Self, TensorError> {
        match self.storage {
            Storage::Owned(_) => Ok(self),
            Storage::Device(_) => self.to_host(),
            _ => Self::from_bytes(self.dtype, &self.shape, self.as_bytes()),
        }
    }

    /// Lets the system drop a mapped tensor's pages. They are read again if needed.
    pub fn release_pages(&self) {
        if let Storage::Mapped(map, range) = &self.storage {
            map.release_pages(range.clone());
        }
    }
}

impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        let (ours, theirs) = (self.as_bytes(), other.as_bytes());
        (self.dtype, &self.shape) == (other.dtype, &other.shape)
            && (std::ptr::eq(ours, theirs) || ours == theirs)
    }
}

impl Eq for Tensor {}

impl Hash for Tensor {
    /// Reads only the first bytes, to leave the pages of mapped weights alone.
    fn hash<H: Hasher>(&self, state: &mut H) {
        let bytes = self.as_bytes();
        (self.dtype, &self.shape, &bytes[..bytes.len().min(256)]).hash(state);
    }
}

/// The type, the shape and the first values: `f32[2, 5] [0.5, 1.0, ...]`.
impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 6;
        if self.is_on_device() {
            return write!(f, "{}{:?} on a GPU", self.dtype, self.shape);
        }
        let mut values: Vec<_> = self.scalars().take(SHOWN).map(|x| x.to_string()).collect();
        if self.len() > SHOWN {
            values.push("...".into());
        }
        write!(f, "{}{:?} [{}]", self.dtype, self.shape, values.join(", "))
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
