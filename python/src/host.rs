//! The native class that links a split model to its session of ONNX Runtime.
//!
//! This module's library is also the execution provider's, so the two share one thread pool.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::model::{Canceller, counts};
use crate::{gil, options};

#[pyclass(frozen, module = "anyshape._native")]
pub struct Host(Arc<anyshape_provider::Host>);

#[pymethods]
impl Host {
    #[new]
    fn new(options: &Bound<'_, PyDict>) -> PyResult<Self> {
        Ok(Self(anyshape_provider::Host::new(options::read(options)?)))
    }

    fn id(&self) -> u64 {
        self.0.id()
    }

    #[pyo3(signature = (canceller, function, *arguments))]
    fn watch<'py>(
        &self,
        canceller: Option<&Canceller>,
        function: &Bound<'py, PyAny>,
        arguments: &Bound<'py, PyTuple>,
    ) -> PyResult<Bound<'py, PyAny>> {
        gil::watched(canceller.map(|it| it.0.clone()), function, arguments)
    }

    fn refusals(&self) -> usize {
        self.0.refused().len()
    }

    fn report(&self) -> String {
        self.0.report()
    }

    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, pyo3::types::PyDict>> {
        counts(py, py.detach(|| self.0.stats()))
    }
}
