//! The native class behind `anyshape.kernel`.

use anyshape::Tensor;
use pyo3::prelude::*;

use crate::arrays::{DenseArray, to_array};
use crate::gil::{self, exception};

#[pyclass(frozen, module = "anyshape._native")]
pub struct Kernel(pub anyshape::Kernel);

#[pymethods]
impl Kernel {
    #[new]
    fn new(py: Python<'_>, signature: &str, source: &str) -> PyResult<Self> {
        anyshape::Kernel::new(signature, source).map(Self).map_err(|error| exception(py, error))
    }

    fn interpret<'py>(
        &self,
        py: Python<'py>,
        inputs: Vec<Bound<'py, PyAny>>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let copy = |input| DenseArray::new("an input", input, || None)?.copy();
        let inputs: Vec<Tensor> = inputs.iter().map(copy).collect::<PyResult<_>>()?;
        let outputs = gil::released(py, None, || self.0.interpret(&inputs))?;
        outputs.into_iter().map(|output| to_array(py, output)).collect()
    }
}
