//! The native classes behind `anyshape.State`.

use std::fs::File;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, OnceLock, TryLockError};

use anyshape::{Error, ErrorKind};
use anyshape_runtime::unstable::StateExt;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::arrays::to_array;
use crate::device::InputArray;
use crate::gil::{self, exception, unfit_input};

/// What a model carries from one call to the next. It serves one call at a time.
#[pyclass(frozen, module = "anyshape")]
pub struct State(Mutex<anyshape::State>);

/// One call's use of a state. Python can raise after the call has ended, as on Ctrl-C, and the
/// call's change to the state is then undone.
#[pyclass(frozen, module = "anyshape._native")]
pub struct Step {
    state: Py<State>,
    /// The state before the call. It is set once the call has succeeded.
    before: OnceLock<anyshape::State>,
}

impl From<anyshape::State> for State {
    fn from(state: anyshape::State) -> Self {
        Self(state.into())
    }
}

impl State {
    fn borrow(&self, py: Python<'_>) -> PyResult<MutexGuard<'_, anyshape::State>> {
        self.0.try_lock().or_else(|failure| match failure {
            TryLockError::Poisoned(state) => Ok(state.into_inner()),
            TryLockError::WouldBlock => {
                Err(unfit_input(py, "another call is using the state".into()))
            }
        })
    }

    /// Works on the state with the GIL released.
    fn with<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut anyshape::State) -> anyshape::Result<T> + Send,
    ) -> PyResult<T> {
        let state = &mut *self.borrow(py)?;
        gil::released(py, None, || work(state))
    }
}

fn count(py: Python<'_>, what: &str, number: i64) -> PyResult<usize> {
    number.try_into().map_err(|_| unfit_input(py, format!("a {what} cannot be {number}")))
}

#[pymethods]
impl State {
    /// The number of rows.
    #[getter]
    fn rows(&self, py: Python<'_>) -> PyResult<usize> {
        Ok(self.borrow(py)?.rows())
    }

    /// How many positions each row has been given.
    #[getter]
    fn lengths(&self, py: Python<'_>) -> PyResult<Vec<usize>> {
        Ok(self.borrow(py)?.lengths())
    }

    /// Returns the state to how it was before the first call.
    fn reset(&self, py: Python<'_>) -> PyResult<()> {
        self.borrow(py).map(|mut state| state.reset())
    }

    /// Keeps at most the first `length` positions of each row, or of one.
    #[pyo3(signature = (length, row=None))]
    fn truncate(&self, py: Python<'_>, length: i64, row: Option<i64>) -> PyResult<()> {
        let (length, mut state) = (count(py, "length", length)?, self.borrow(py)?);
        let result = match row {
            Some(row) => state.truncate_row(count(py, "row", row)?, length),
            None => state.truncate(length),
        };
        result.map_err(|error| exception(py, error))
    }

    /// Keeps these rows, in this order. A row that is named twice is repeated.
    fn select(&self, rows: &Bound<'_, PyAny>) -> PyResult<()> {
        let py = rows.py();
        let rows: Vec<usize> = rows
            .try_iter()?
            .map(|row| count(py, "row", row?.extract()?))
            .collect::<PyResult<_>>()?;
        self.borrow(py)?.select(&rows).map_err(|error| exception(py, error))
    }

    /// Appends the rows of another state of the same model.
    fn join(&self, py: Python<'_>, other: &Self) -> PyResult<()> {
        let other = other.borrow(py)?.clone();
        self.borrow(py)?.join(&other).map_err(|error| exception(py, error))
    }

    /// The value that the next call gets for this input, or `None` if it has none yet.
    fn get<'py>(&self, py: Python<'py>, name: &str) -> PyResult<Option<Bound<'py, PyAny>>> {
        self.with(py, |state| state.get(name))?.map(|tensor| to_array(py, tensor)).transpose()
    }

    /// Replaces the whole state by copies of these values. The inputs that are not named start as zeros.
    fn set(&self, values: &Bound<'_, PyDict>) -> PyResult<()> {
        let mut arrays = Vec::new();
        // A conversion runs Python code, during which the dict could change.
        for (name, value) in Vec::from_iter(values) {
            let name: String = name.extract()?;
            let dtype = self.borrow(values.py())?.dtype(&name);
            arrays.push((InputArray::new(&name, &value, || dtype)?, name));
        }
        // SAFETY: the tensors must not outlive the arrays, and `set` copies them.
        let tensors = arrays.iter().map(|(array, name)| Ok((name, unsafe { array.lend() }?)));
        let tensors: Vec<_> = tensors.collect::<PyResult<_>>()?;
        self.with(values.py(), |state| state.set(tensors))
    }

    /// Writes the state to a file. An earlier file stays whole if this fails.
    fn save(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        self.with(py, |state| {
            anyshape::replace_file(&path, |file| state.save(file).map_err(std::io::Error::other))
        })
    }

    /// Replaces the state by one that `save` wrote for the same model.
    fn load(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        let unreadable = |error| {
            Error::new(ErrorKind::File, format!("cannot read `{}`: {error}", path.display()))
        };
        self.with(py, |state| state.load(File::open(&path).map_err(unreadable)?))
    }

    /// An independent copy of the state. It shares the positions that both have.
    fn copy(&self, py: Python<'_>) -> PyResult<Self> {
        Ok(self.borrow(py)?.clone().into())
    }
}

impl Step {
    pub fn borrow(&self, py: Python<'_>) -> PyResult<MutexGuard<'_, anyshape::State>> {
        self.state.get().borrow(py)
    }

    /// Makes the `call`, which changes `state` if it succeeds.
    pub fn take<T>(
        &self,
        state: &mut anyshape::State,
        call: impl FnOnce(&mut anyshape::State) -> anyshape::Result<T>,
    ) -> anyshape::Result<T> {
        let before = state.clone();
        call(state).inspect(|_| _ = self.before.set(before))
    }
}

#[pymethods]
impl Step {
    #[new]
    fn new(state: Py<State>) -> Self {
        Self { state, before: OnceLock::new() }
    }

    fn take_back(&self, py: Python<'_>) -> PyResult<()> {
        let Some(before) = self.before.get() else { return Ok(()) };
        self.borrow(py).map(|mut state| state.clone_from(before))
    }
}
