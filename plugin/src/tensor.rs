//! Element types, and views of the host's tensors.

use std::ops::{Deref, DerefMut};

use crate::{Result, abi};

macro_rules! dtypes {
    ($($name:ident = $code:literal, $size:literal $(, $rust:ty)?;)*) => {
        /// The type of a tensor's elements. It prints as in a signature.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = concat!("ONNX's type ", $code, ".")] $name = $code,)*
        }

        impl DType {
            /// Bytes for each element.
            pub fn size(self) -> usize {
                match self {
                    $(Self::$name => $size,)*
                }
            }

            pub(crate) fn from_code(code: i32) -> Result<Self> {
                match code {
                    $($code => Ok(Self::$name),)*
                    _ => Err(format!("there is no element type {code}").into()),
                }
            }
        }

        $($(
            impl sealed::Sealed for $rust {}
            impl Element for $rust {
                const DTYPE: DType = DType::$name;
            }
        )?)*
    };
}

dtypes! {
    F32 = 1, 4, f32;
    U8 = 2, 1, u8;
    I8 = 3, 1, i8;
    U16 = 4, 2, u16;
    I16 = 5, 2, i16;
    I32 = 6, 4, i32;
    I64 = 7, 8, i64;
    Bool = 9, 1, bool;
    F16 = 10, 2;
    F64 = 11, 8, f64;
    U32 = 12, 4, u32;
    U64 = 13, 8, u64;
    BF16 = 16, 2;
}

impl std::fmt::Display for DType {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

mod sealed {
    pub trait Sealed {}
}

/// A Rust type that tensors hold. Read `f16` and `bf16` tensors as raw bytes.
pub trait Element: sealed::Sealed + Copy + Send + Sync + 'static {
    /// The matching element type.
    const DTYPE: DType;
}

/// A tensor to read. It dereferences to its elements, in row-major order.
#[derive(Clone, Copy, Debug)]
pub struct Input<'c, T> {
    dtype: DType,
    shape: &'c [usize],
    elements: &'c [T],
}

/// A tensor to write, which starts as zeros. It dereferences to its elements, in row-major order.
#[derive(Debug)]
pub struct Output<'c, T> {
    dtype: DType,
    shape: &'c [usize],
    elements: &'c mut [T],
}

macro_rules! views {
    ($($view:ident $from_raw:ident),*) => {$(
        impl<'c, T> $view<'c, T> {
            /// The element type.
            pub fn dtype(&self) -> DType {
                self.dtype
            }

            /// The size of each axis.
            pub fn shape(&self) -> &'c [usize] {
                self.shape
            }
        }

        impl<'c> $view<'c, u8> {
            /// Views a tensor of the host's as bytes.
            ///
            /// # Safety
            ///
            /// `raw` must have elements, which the host lends for `'c`. Nothing else may refer to
            /// an output.
            pub(crate) unsafe fn new(raw: abi::Tensor) -> Result<Self> {
                let dtype = DType::from_code(raw.dtype)?;
                // SAFETY: the caller vouches for the shape and the elements. The host's pointers
                // are not null even when there are no elements.
                let (shape, elements) = unsafe {
                    let bytes = std::slice::$from_raw(raw.data.cast(), raw.count * dtype.size());
                    (std::slice::from_raw_parts(raw.shape, raw.rank), bytes)
                };
                Ok(Self { dtype, shape, elements })
            }

            /// Views the bytes as elements of `T`, if that is their type. `what` names the tensor
            /// in the error.
            pub(crate) fn typed<T: Element>(self, what: std::fmt::Arguments<'_>) -> Result<$view<'c, T>> {
                let Self { dtype, shape, elements } = self;
                if dtype != T::DTYPE {
                    return Err(format!("{what} holds {dtype}, not {}", T::DTYPE).into());
                }
                let count = elements.len() / size_of::<T>();
                // SAFETY: the element type was checked above, and the host's tensors are aligned
                // and hold valid elements. `self` is consumed, so a mutable view stays unique.
                let elements = unsafe { std::slice::$from_raw(std::ptr::NonNull::from(elements).cast().as_ptr(), count) };
                Ok($view { dtype, shape, elements })
            }
        }

        impl<T> Deref for $view<'_, T> {
            type Target = [T];

            fn deref(&self) -> &[T] {
                self.elements
            }
        }
    )*};
}

views!(Input from_raw_parts, Output from_raw_parts_mut);

impl<'c, T> Input<'c, T> {
    /// The elements, for as long as the call lasts.
    pub fn elements(&self) -> &'c [T] {
        self.elements
    }
}

impl<T> DerefMut for Output<'_, T> {
    fn deref_mut(&mut self) -> &mut [T] {
        self.elements
    }
}
