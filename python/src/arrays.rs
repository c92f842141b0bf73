//! NumPy arrays as tensors and back, sharing their memory.

use std::ptr::{null_mut, slice_from_raw_parts_mut};

use anyshape::{DType, Tensor};
use numpy::npyffi::{self, NPY_ARRAY_WRITEABLE, NPY_TYPES, NpyTypes, PY_ARRAY_API};
use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::lock::{exception, unfit_input};

/// An array whose elements are as kernels read them. Holding it keeps them in place.
pub struct Dense<'py> {
    array: Bound<'py, PyUntypedArray>,
    pub dtype: DType,
}

/// Keeps the memory of an output for as long as its array lives.
#[pyclass(frozen)]
struct Memory(#[expect(dead_code, reason = "dropping it frees the memory")] Tensor);

fn element_type(descr: &Bound<'_, PyArrayDescr>) -> Option<DType> {
    use DType::*;
    // The types of `ml_dtypes` have no kind of their own.
    if descr.num() >= NPY_TYPES::NPY_USERDEF as i32 {
        let name = helper(descr.py(), "our_name").ok()?.call1((descr,)).ok()?;
        return DType::from_name(&name.extract::<String>().ok()?);
    }
    let family: &[DType] = match descr.kind() {
        b'b' => &[Bool],
        b'i' => &[I8, I16, I32, I64],
        b'u' => &[U8, U16, U32, U64],
        b'f' => &[F16, F32, F64],
        _ => &[],
    };
    family.iter().copied().find(|dtype| dtype.size() == descr.itemsize())
}

pub fn helper<'py>(py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyAny>> {
    py.import("anyshape._arrays")?.getattr(name)
}

pub fn descriptor(py: Python<'_>, dtype: DType) -> PyResult<Bound<'_, PyArrayDescr>> {
    static ALL: [PyOnceLock<Py<PyArrayDescr>>; DType::ALL.len()] =
        [const { PyOnceLock::new() }; DType::ALL.len()];
    let make = || PyResult::Ok(helper(py, "numpy_type")?.call1((dtype.name(),))?.extract()?);
    Ok(ALL[dtype as usize].get_or_try_init(py, make)?.bind(py).clone())
}

impl<'py> Dense<'py> {
    /// `value` itself, if it is such an array.
    pub fn as_is(value: &Bound<'py, PyAny>) -> Option<Self> {
        let array = value.cast::<PyUntypedArray>().ok().filter(|array| array.is_c_contiguous())?;
        let descr =
            Some(array.dtype()).filter(|descr| descr.is_native_byteorder() != Some(false))?;
        Some(Self { array: array.clone(), dtype: element_type(&descr)? })
    }

    /// `value`, or a copy. Python's own numbers and lists take the type that `wanted` gives.
    pub fn new(
        name: &str,
        value: &Bound<'py, PyAny>,
        wanted: impl FnOnce() -> Option<DType>,
    ) -> PyResult<Self> {
        if let Some(dense) = Self::as_is(value) {
            return Ok(dense);
        }
        let array = helper(value.py(), "dense")?.call1((name, value, wanted().map(DType::name)))?;
        let held = array.getattr("dtype")?;
        let unfit = || format!("`{name}` holds {held}, which is not a supported element type");
        Self::as_is(&array).ok_or_else(|| unfit_input(value.py(), unfit()))
    }

    pub fn shape(&self) -> &[usize] {
        self.array.shape()
    }

    pub fn bytes(&self) -> *mut [u8] {
        // SAFETY: the array is alive.
        let start = unsafe { (*self.array.as_array_ptr()).fields.data };
        match self.array.len() * self.dtype.size() {
            0 => &raw mut *<&mut [u8]>::default(),
            length => slice_from_raw_parts_mut(start.cast(), length),
        }
    }

    pub fn is_writable(&self) -> bool {
        // SAFETY: the array is alive.
        unsafe { (*self.array.as_array_ptr()).fields.flags & NPY_ARRAY_WRITEABLE != 0 }
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        let [a, b] =
            [self, other].map(|it| (it.bytes().addr(), it.bytes().addr() + it.bytes().len()));
        a.0.max(b.0) < a.1.min(b.1)
    }

    pub fn copy(&self) -> PyResult<Tensor> {
        // SAFETY: the array is alive, and has these bytes.
        let copy = Tensor::from_bytes(self.dtype, self.shape(), unsafe { &*self.bytes() });
        copy.map_err(|error| exception(self.array.py(), error))
    }

    /// # Safety
    ///
    /// The tensor must not outlive `self`.
    pub unsafe fn lend(&self) -> PyResult<Tensor> {
        // SAFETY: the array is alive, and has these bytes.
        let is_odd = || unsafe { &*self.bytes() }.iter().fold(0, |all, byte| all | byte) > 1;
        // A view can make bools of any bytes.
        if self.dtype == DType::Bool && is_odd() {
            return self.copy();
        }
        // SAFETY: as the caller promises. As with any extension, no thread may write meanwhile.
        let tensor = unsafe { Tensor::borrowed(self.dtype, self.shape(), self.bytes()) };
        tensor.map_err(|error| exception(self.array.py(), error))
    }
}

/// A writable array that takes over the tensor's memory, unless something else has that too.
pub fn to_array(py: Python<'_>, mut tensor: Tensor) -> PyResult<Bound<'_, PyAny>> {
    if !tensor.is_exclusive() {
        let copy = Tensor::from_bytes(tensor.dtype(), tensor.shape(), tensor.as_bytes());
        tensor = copy.map_err(|error| exception(py, error))?;
    }
    let descr = descriptor(py, tensor.dtype())?;
    // SAFETY: sizes fit an `isize`, NumPy only reads them, and both calls take over the references
    // that they are given. The elements stay in place while the base lives, and are its alone.
    unsafe {
        let array = PY_ARRAY_API.PyArray_NewFromDescr(
            py,
            npyffi::get_type_object(py, NpyTypes::PyArray_Type),
            descr.into_dtype_ptr(),
            tensor.shape().len() as _,
            tensor.shape().as_ptr().cast_mut().cast(),
            null_mut(),
            tensor.start().cast(),
            NPY_ARRAY_WRITEABLE,
            null_mut(),
        );
        let (array, base) =
            (Bound::from_owned_ptr_or_err(py, array)?, Bound::new(py, Memory(tensor))?);
        match PY_ARRAY_API.PyArray_SetBaseObject(py, array.as_ptr().cast(), base.into_ptr()) {
            0 => Ok(array),
            _ => Err(PyErr::fetch(py)),
        }
    }
}
