//! The native class behind `anyshape.Batcher`.

use std::time::Duration;

use anyshape::{Error, ErrorKind};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::gil::exception;
use crate::model::NativeModel;

#[pyclass(frozen, module = "anyshape._native")]
pub struct Batcher {
    model: Py<NativeModel>,
    queue: anyshape::Batcher,
}

#[pymethods]
impl Batcher {
    #[new]
    fn new(
        py: Python<'_>,
        model: Py<NativeModel>,
        max_tokens: i64,
        max_wait: f64,
    ) -> PyResult<Self> {
        let limits =
            usize::try_from(max_tokens).ok().zip(Duration::try_from_secs_f64(max_wait).ok());
        let problem = "`max_tokens` and `max_wait` must be finite and not negative";
        let queue = limits.ok_or_else(|| Error::new(ErrorKind::Options, problem)).and_then(
            |(tokens, wait)| Ok(model.get().0.new_batcher()?.max_tokens(tokens).max_wait(wait)),
        );
        Ok(Self { queue: queue.map_err(|error| exception(py, error))?, model })
    }

    fn run<'py>(&self, inputs: &Bound<'py, PyDict>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        self.model.get().run_batched(inputs, &self.queue)
    }
}
