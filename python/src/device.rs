//! `DeviceArray`, the Python class for arrays on a GPU, and inputs that may be there or on the
//! host.

use anyshape::{DType, Error, Tensor};
use anyshape_runtime::unstable::exchange;
use numpy::{PyArrayDescr, PyUntypedArray};
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::arrays::{DenseArray, descriptor, helper, to_array};
use crate::dlpack;
use crate::gil::{self, exception, unfit_input};

/// An array in a GPU's memory. Any call accepts it, and so does any library that supports DLPack.
#[pyclass(frozen, module = "anyshape")]
pub struct DeviceArray(Tensor);

/// An array that a caller passed in, on the host or on a GPU.
pub enum InputArray<'py> {
    Host(DenseArray<'py>),
    Device(Tensor),
}

impl<'py> InputArray<'py> {
    /// Converts `value` like [`DenseArray::new`], except that an array on a GPU stays there.
    pub fn new(
        name: &str,
        value: &Bound<'py, PyAny>,
        wanted: impl FnOnce() -> Option<DType>,
    ) -> PyResult<Self> {
        if let Ok(ours) = value.cast::<DeviceArray>() {
            return Ok(Self::Device(ours.get().0.clone()));
        }
        if !value.is_instance_of::<PyUntypedArray>() {
            if let Some(tensor) = dlpack::exchange(value) {
                return Ok(Self::Device(tensor));
            }
            let capsule = helper(value.py(), "gpu_capsule")?.call1((name, value))?;
            if !capsule.is_none() {
                let named = |error: Error| Error::new(error.kind(), format!("`{name}`: {error}"));
                return dlpack::import(&capsule)?
                    .map(Self::Device)
                    .map_err(|error| exception(value.py(), named(error)));
            }
        }
        DenseArray::new(name, value, wanted).map(Self::Host)
    }

    pub fn overlaps(&self, other: &DenseArray<'_>) -> bool {
        matches!(self, Self::Host(dense) if dense.overlaps(other))
    }

    /// Makes a tensor that shares the array's memory.
    ///
    /// # Safety
    ///
    /// The tensor must not outlive `self`.
    pub unsafe fn lend(&self) -> PyResult<Tensor> {
        match self {
            // SAFETY: `DenseArray::lend` has this function's own contract.
            Self::Host(dense) => unsafe { dense.lend() },
            Self::Device(tensor) => Ok(tensor.clone()),
        }
    }
}

/// Converts a tensor to a NumPy array or a `DeviceArray` that shares its memory with nothing else.
pub fn to_any_array(py: Python<'_>, mut tensor: Tensor) -> PyResult<Bound<'_, PyAny>> {
    if !tensor.is_on_device() {
        return to_array(py, tensor);
    }
    // Other libraries can write to what they are lent, and this may be an input or a weight.
    if let Some((device, _)) = exchange::locate(&tensor).filter(|_| !tensor.is_exclusive()) {
        tensor = gil::released(py, None, || copied(&tensor, device))?;
    }
    Ok(Bound::new(py, DeviceArray(tensor))?.into_any())
}

fn copied(tensor: &Tensor, device: usize) -> Result<Tensor, Error> {
    let copy = exchange::allocate(device, tensor.dtype(), tensor.shape())?;
    // SAFETY: `overwrite` needs nothing else to use `copy`, which was just allocated.
    unsafe { exchange::overwrite(&copy, tensor) }.map(|()| copy)
}

#[pymethods]
impl DeviceArray {
    /// Copies an array from anywhere to the GPU with this number.
    #[new]
    #[pyo3(signature = (array, device = 0))]
    fn new(array: &Bound<'_, PyAny>, device: usize) -> PyResult<Self> {
        let given = InputArray::new("array", array, || None)?;
        // SAFETY: the tensor must not outlive `given`, and is declared after it.
        let tensor = unsafe { given.lend() }?;
        gil::released(array.py(), None, || copied(&tensor, device)).map(Self)
    }

    /// Shares the memory of another library's array on a GPU.
    #[staticmethod]
    fn from_dlpack(array: &Bound<'_, PyAny>) -> PyResult<Self> {
        match InputArray::new("array", array, || None)? {
            InputArray::Device(tensor) => Ok(Self(tensor)),
            InputArray::Host(_) => Err(unfit_input(array.py(), "the array is not on a GPU".into())),
        }
    }

    /// Wraps the memory at a device number and an address. The caller must keep that memory alive.
    #[staticmethod]
    fn _at(py: Python<'_>, place: (usize, u64), dtype: &str, shape: Vec<usize>) -> PyResult<Self> {
        let dtype = DType::from_name(dtype)
            .ok_or_else(|| unfit_input(py, format!("there is no type {dtype}")))?;
        // SAFETY: `borrow` needs the memory to hold the elements. That cannot be checked: as in
        // ONNX Runtime, the user who binds a raw address is responsible for it.
        gil::released(py, None, || unsafe {
            exchange::borrow((place.0, place.1, 0), dtype, &shape, ())
        })
        .map(Self)
    }

    /// Copies an array of the same type and shape over the elements.
    fn _fill(&self, array: &Bound<'_, PyAny>) -> PyResult<()> {
        let given = InputArray::new("array", array, || None)?;
        // SAFETY: the tensor must not outlive `given`, and is declared after it.
        let tensor = unsafe { given.lend() }?;
        // SAFETY: `overwrite` needs nothing else to use the array. As with any array, the user must
        // not use it from another thread meanwhile.
        gil::released(array.py(), None, || unsafe { exchange::overwrite(&self.0, &tensor) })
    }

    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.shape())
    }

    #[getter]
    fn dtype<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyArrayDescr>> {
        descriptor(py, self.0.dtype())
    }

    /// The number of its GPU.
    #[getter]
    fn device(&self) -> usize {
        exchange::locate(&self.0).unwrap_or_default().0
    }

    /// The address of its first element on the GPU.
    fn data_ptr(&self) -> u64 {
        exchange::locate(&self.0).unwrap_or_default().1
    }

    /// Copies the array to the host.
    fn numpy<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        to_array(py, gil::released(py, None, || Ok(self.0.to_host()?))?)
    }

    fn __dlpack_device__(&self) -> (i32, usize) {
        (dlpack::CUDA, self.device())
    }

    /// The elements are complete, so the consumer's stream has nothing to wait for.
    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<Bound<'py, PyAny>>,
        max_version: Option<Bound<'py, PyAny>>,
        dl_device: Option<(i32, usize)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        _ = (stream, max_version);
        if dl_device.is_some_and(|device| device != self.__dlpack_device__()) {
            return Err(PyBufferError::new_err(
                "the array is on a GPU; `numpy()` copies it to the host",
            ));
        }
        let fresh = || gil::released(py, None, || copied(&self.0, self.device()));
        let tensor = if copy == Some(true) { fresh()? } else { self.0.clone() };
        dlpack::export(py, &tensor).unwrap_or_else(|| {
            Err(PyBufferError::new_err(format!("DLPack cannot describe {tensor}")))
        })
    }

    fn __repr__(&self) -> String {
        format!("<anyshape.DeviceArray {}>", self.0)
    }
}
