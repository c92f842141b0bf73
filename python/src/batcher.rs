//! The native class behind `anyshape.Batcher`.

use std::time::Duration;

use anyshape::{Error, ErrorKind};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::gil::exception;
use crate::model::NativeModel;
use crate::state::Step;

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
        chunk_tokens: Option<i64>,
    ) -> PyResult<Self> {
        let counts =
            [max_tokens, chunk_tokens.unwrap_or(0)].map(|count| usize::try_from(count).ok());
        let limits = counts[0].zip(counts[1]).zip(Duration::try_from_secs_f64(max_wait).ok());
        let problem = "`max_tokens`, `max_wait` and `chunk_tokens` must be finite and not negative";
        let queue = limits.ok_or_else(|| Error::new(ErrorKind::Options, problem)).and_then(
            |((tokens, chunk), wait)| {
                Ok(model
                    .get()
                    .0
                    .new_batcher()?
                    .max_tokens(tokens)
                    .max_wait(wait)
                    .chunk_tokens(chunk))
            },
        );
        Ok(Self { queue: queue.map_err(|error| exception(py, error))?, model })
    }

    fn run<'py>(
        &self,
        inputs: &Bound<'py, PyDict>,
        step: Option<&Step>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        self.model.get().run_batched(inputs, step, &self.queue)
    }
}
