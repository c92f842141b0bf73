//! Converts between NumPy arrays and tensors, sharing their memory where possible.

use std::ptr::{null_mut, slice_from_raw_parts_mut};

use anyshape::{DType, Tensor};
use numpy::npyffi::{self, NPY_ARRAY_WRITEABLE, NPY_TYPES, NpyTypes, PY_ARRAY_API};
use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::gil::{exception, unfit_input};

/// A C-contiguous NumPy array in native byte order, which kernels can read. Holding it keeps it
/// alive.
pub struct DenseArray<'py> {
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

impl<'py> DenseArray<'py> {
    /// Wraps `value` if it is already a dense array of a supported type.
    pub fn as_is(value: &Bound<'py, PyAny>) -> Option<Self> {
        let array = value.cast::<PyUntypedArray>().ok().filter(|array| array.is_c_contiguous())?;
        let descr =
            Some(array.dtype()).filter(|descr| descr.is_native_byteorder() != Some(false))?;
        Some(Self { array: array.clone(), dtype: element_type(&descr)? })
    }

    /// Wraps `value`, or a dense copy of it. Python numbers and lists get the type that `wanted`
    /// returns.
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
        // SAFETY: `self.array` holds a reference to the array object, so the pointer is valid.
        let start = unsafe { (*self.array.as_array_ptr()).fields.data };
        match self.array.len() * self.dtype.size() {
            0 => &raw mut *<&mut [u8]>::default(),
            length => slice_from_raw_parts_mut(start.cast(), length),
        }
    }

    pub fn is_writable(&self) -> bool {
        // SAFETY: `self.array` holds a reference to the array object, so the pointer is valid.
        unsafe { (*self.array.as_array_ptr()).fields.flags & NPY_ARRAY_WRITEABLE != 0 }
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        let [a, b] =
            [self, other].map(|it| (it.bytes().addr(), it.bytes().addr() + it.bytes().len()));
        a.0.max(b.0) < a.1.min(b.1)
    }

    pub fn copy(&self) -> PyResult<Tensor> {
        // SAFETY: the array is alive and contiguous, so `bytes` covers exactly its elements.
        let copy = Tensor::from_bytes(self.dtype, self.shape(), unsafe { &*self.bytes() });
        copy.map_err(|error| exception(self.array.py(), error))
    }

    /// Makes a tensor that shares the array's memory.
    ///
    /// # Safety
    ///
    /// The tensor must not outlive `self`.
    pub unsafe fn lend(&self) -> PyResult<Tensor> {
        // SAFETY: the array is alive and contiguous, so `bytes` covers exactly its elements.
        let is_odd = || unsafe { &*self.bytes() }.iter().fold(0, |all, byte| all | byte) > 1;
        // A NumPy view can give a bool any byte value, and kernels need 0 or 1.
        if self.dtype == DType::Bool && is_odd() {
            return self.copy();
        }
        // SAFETY: `borrowed` needs the bytes to stay valid, which the caller ensures, and
        // unchanged. As with any NumPy extension, the user must not write to the array during a
        // call.
        let tensor = unsafe { Tensor::borrowed(self.dtype, self.shape(), self.bytes()) };
        tensor.map_err(|error| exception(self.array.py(), error))
    }
}

/// Converts a tensor to a writable array. It takes over the memory if it is unshared, and else
/// copies it.
pub fn to_array(py: Python<'_>, mut tensor: Tensor) -> PyResult<Bound<'_, PyAny>> {
    if !tensor.is_exclusive() {
        let copy = Tensor::from_bytes(tensor.dtype(), tensor.shape(), tensor.as_bytes());
        tensor = copy.map_err(|error| exception(py, error))?;
    }
    let descr = descriptor(py, tensor.dtype())?;
    // SAFETY: the sizes fit an `isize`, and NumPy only reads them. Both calls steal the references
    // that they are given. The tensor becomes the array's base, so its elements stay alive, and
    // nothing else shares them.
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
