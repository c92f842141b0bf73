//! The native classes behind `anyshape.NativeModel`: calls, state and cancellation.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, OnceLock, TryLockError};

use anyshape::{AnyValue, Buffer, Outputs, Port, Size, Tensor, ValueKind};
use anyshape_runtime::unstable::{BufferExt, Checkpoint, ModelExt, StateExt};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::PyDict;

use crate::arrays::{DenseArray, to_array};
use crate::device::{InputArray, to_any_array};
use crate::gil::{self, exception, unfit_input};
use crate::{options, values};

#[pyclass(frozen, module = "anyshape._native")]
pub struct NativeModel(pub anyshape::Model);

/// What a model carries from one call to the next. It serves one call at a time.
#[pyclass(frozen, module = "anyshape")]
pub struct State(Mutex<anyshape::State>);

#[pyclass(frozen, module = "anyshape._native")]
pub struct Canceller(pub anyshape::Canceller);

/// One call's use of a state. Python can raise after the call has ended, as on Ctrl-C, and the
/// call's change to the state is then undone.
#[pyclass(frozen, module = "anyshape._native")]
pub struct Step {
    state: Py<State>,
    /// The state before the call. It is set once the call has succeeded.
    before: OnceLock<Checkpoint>,
}

/// A port as Python gets it: a name, an element type, sizes that are numbers, names or `None`, and its
/// [kind](values::onnx_type).
type PortTuple = (String, Option<&'static str>, Option<Vec<Py<PyAny>>>, String);

pub fn describe(py: Python<'_>, ports: &[Port]) -> PyResult<Vec<PortTuple>> {
    let size = |size: &Size| match size {
        Size::Fixed(size) => size.into_py_any(py),
        Size::Symbolic(name) => name.into_py_any(py),
        _ => Ok(py.None()),
    };
    let port = |port: &Port| {
        let shape = port.shape().map(|sizes| sizes.iter().map(size).collect()).transpose()?;
        Ok((
            port.name().to_owned(),
            port.dtype().map(|dtype| dtype.name()),
            shape,
            values::onnx_type(port.kind()),
        ))
    };
    ports.iter().map(port).collect()
}

pub fn counts(stats: anyshape::Stats) -> BTreeMap<&'static str, u64> {
    BTreeMap::from([
        ("compiles", stats.compiles as u64),
        ("kernels_compiled", stats.kernels_compiled as u64),
        ("plan_hits", stats.plan_hits),
        ("plan_misses", stats.plan_misses),
        ("workspace_bytes", stats.workspace_bytes as u64),
    ])
}

#[pyfunction]
pub fn compile(model: PathBuf, output: PathBuf, options: &Bound<'_, PyDict>) -> PyResult<()> {
    let (py, options) = (options.py(), options::read(options)?);
    gil::released(py, None, || options.compile(model, output))
}

/// The inputs of a call, held for its length: arrays by name, and the tensors that encode other values.
struct Feed<'py>(Vec<(PyBackedStr, InputArray<'py>)>, Vec<(String, Tensor)>);

impl<'py> Feed<'py> {
    fn new(model: &NativeModel, inputs: &Bound<'py, PyDict>) -> PyResult<Self> {
        let (interface, mut feed) = (&model.0.internals().interface, Self(Vec::new(), Vec::new()));
        // A conversion runs Python code, during which the dict could change.
        for (name, value) in Vec::from_iter(inputs) {
            let not_text = |_| unfit_input(name.py(), format!("inputs have names, not {name:?}"));
            let name: PyBackedStr = name.extract().map_err(not_text)?;
            let is_named = |port: &&Port| *port.name() == *name;
            match interface.composite_inputs.iter().find(is_named) {
                Some(port) if *port.kind().held() != ValueKind::Tensor || value.is_none() => {
                    let value = values::from_python(&name, &value, port.kind(), port.dtype())?;
                    let tensors = interface.encode(&name, value);
                    feed.1.extend(tensors.map_err(|error| exception(inputs.py(), error))?);
                }
                _ => {
                    let mut ports = interface.inputs.iter().chain(&interface.defaults);
                    let array = InputArray::new(&name, &value, || ports.find(is_named)?.dtype())?;
                    feed.0.push((name, array));
                }
            }
        }
        Ok(feed)
    }

    /// Makes a tensor that shares the memory of each array.
    ///
    /// # Safety
    ///
    /// The tensors must not outlive `self`. A model copies any input that it keeps or returns.
    unsafe fn lend(&self) -> PyResult<Vec<(&str, Tensor)>> {
        // SAFETY: `lend` needs each tensor not to outlive its array, which the caller ensures.
        let lent = self.0.iter().map(|(name, given)| Ok((&**name, unsafe { given.lend() }?)));
        lent.chain(self.1.iter().map(|(name, tensor)| Ok((&**name, tensor.clone())))).collect()
    }
}

#[pymethods]
impl NativeModel {
    #[getter]
    fn inputs(&self, py: Python<'_>) -> PyResult<Vec<PortTuple>> {
        describe(py, self.0.inputs())
    }

    #[getter]
    fn outputs(&self, py: Python<'_>) -> PyResult<Vec<PortTuple>> {
        describe(py, self.0.outputs())
    }

    #[getter]
    fn defaults(&self, py: Python<'_>) -> PyResult<Vec<PortTuple>> {
        describe(py, self.0.inputs_with_defaults())
    }

    #[getter]
    fn metadata(&self) -> &BTreeMap<String, String> {
        self.0.metadata()
    }

    fn stats(&self, py: Python<'_>) -> BTreeMap<&'static str, u64> {
        // Release the GIL: this waits for a compile on another thread, which may need the GIL to
        // finish.
        counts(py.detach(|| self.0.stats()))
    }

    fn save(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        gil::released(py, None, || self.0.save(path))
    }

    fn wait_until_optimized(&self, py: Python<'_>) -> PyResult<()> {
        gil::released(py, None, || self.0.wait_until_optimized())
    }

    /// Whether a call may need a program that its artifact lacks.
    fn compiles_in_calls(&self) -> bool {
        self.0.internals().compiler.is_some()
    }

    /// The model's artifact as bytes, or `None` if it is compiled only in its first call.
    fn artifact(&self, py: Python<'_>) -> PyResult<Option<Vec<u8>>> {
        gil::released(py, None, || {
            // A model that waits for its first call lacks the shape or the value of an input.
            match self.0.to_bytes() {
                Err(error) if error.kind() == anyshape::ErrorKind::Options => Ok(None),
                bytes => bytes.map(Some),
            }
        })
    }

    fn new_state(&self, py: Python<'_>) -> PyResult<State> {
        self.0.new_state().map(|state| State(state.into())).map_err(|error| exception(py, error))
    }

    fn run<'py>(
        &self,
        inputs: &Bound<'py, PyDict>,
        names: Option<Vec<PyBackedStr>>,
        step: Option<&Step>,
        canceller: Option<&Canceller>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let (py, feed) = (inputs.py(), Feed::new(self, inputs)?);
        let mut state = step.map(|step| step.state.get().borrow(py)).transpose()?;
        // SAFETY: the tensors must not outlive `feed`. The call below consumes them.
        let (inputs, state) = (unsafe { feed.lend() }?, state.as_deref_mut());
        let call = || match (state.zip(step), &names) {
            (Some((state, step)), _) => {
                let before = state.checkpoint();
                let outputs = self.0.run_with_state(inputs, state)?;
                step.before.get_or_init(|| before);
                Ok(outputs)
            }
            (None, Some(names)) => {
                let interface = &self.0.internals().interface;
                self.0.run_only(inputs, names.iter().flat_map(|it| interface.tensors_of_output(it)))
            }
            (None, None) => self.0.run(inputs),
        };
        let outputs = gil::released(py, canceller.map(|it| it.0.clone()), || {
            self.chosen(names.as_deref(), call)
        })?;
        outputs.into_iter().map(|value| values::to_python(py, value)).collect()
    }

    fn run_on_device<'py>(
        &self,
        inputs: &Bound<'py, PyDict>,
        names: Option<Vec<PyBackedStr>>,
        canceller: Option<&Canceller>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let (py, feed) = (inputs.py(), Feed::new(self, inputs)?);
        // SAFETY: the tensors must not outlive `feed`. The call below consumes them.
        let inputs = unsafe { feed.lend() }?;
        let outputs = gil::released(py, canceller.map(|it| it.0.clone()), || {
            self.chosen(names.as_deref(), || self.0.run_on_device(inputs))
        })?;
        let convert = |value| match value {
            AnyValue::Tensor(tensor) => to_any_array(py, tensor),
            other => values::to_python(py, other),
        };
        outputs.into_iter().map(convert).collect()
    }

    fn run_into(
        &self,
        inputs: &Bound<'_, PyDict>,
        outputs: Vec<(String, Bound<'_, PyAny>)>,
        canceller: Option<&Canceller>,
    ) -> PyResult<Vec<Vec<usize>>> {
        let (py, feed, mut arrays) =
            (inputs.py(), Feed::new(self, inputs)?, Vec::<DenseArray<'_>>::new());
        for (name, array) in &outputs {
            let refuse = |why| unfit_input(py, format!("the array for output `{name}` {why}"));
            let array = DenseArray::as_is(array).filter(DenseArray::is_writable);
            let array = array.ok_or_else(|| refuse("must be writable, and dense in C order"))?;
            if feed.0.iter().any(|(_, it)| it.overlaps(&array))
                || arrays.iter().any(|it| it.overlaps(&array))
            {
                return Err(refuse("shares memory with an input or another output"));
            }
            arrays.push(array);
        }
        // SAFETY: a mutable slice needs exclusive access. The arrays outlive the call, and were
        // checked above to be writable and to overlap no input and no other output.
        let lend =
            |array: &DenseArray<'_>| Buffer::of_bytes(array.dtype, unsafe { &mut *array.bytes() });
        let buffers: Vec<_> =
            outputs.iter().map(|(name, _)| name).zip(arrays.iter().map(lend)).collect();
        // SAFETY: the tensors must not outlive `feed`. The call below consumes them.
        let inputs = unsafe { feed.lend() }?;
        gil::released(py, canceller.map(|it| it.0.clone()), || self.0.run_into(inputs, buffers))
    }
}

impl NativeModel {
    pub fn run_batched<'py>(
        &self,
        inputs: &Bound<'py, PyDict>,
        batcher: &anyshape::Batcher,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let (py, feed) = (inputs.py(), Feed::new(self, inputs)?);
        // SAFETY: the tensors must not outlive `feed`. A queue may hold one after its caller has been
        // cancelled, so it gets copies.
        let copies =
            unsafe { feed.lend() }?.into_iter().map(|(name, it)| Ok((name, it.detached()?)));
        let inputs =
            copies.collect::<anyshape::Result<Vec<_>>>().map_err(|error| exception(py, error))?;
        let outputs =
            gil::released(py, None, || self.chosen(None, || self.0.run_batched(inputs, batcher)))?;
        outputs.into_iter().map(|value| values::to_python(py, value)).collect()
    }

    /// Runs `call`, and returns the outputs with these names, or all of them. Unknown names fail
    /// first.
    fn chosen(
        &self,
        names: Option<&[PyBackedStr]>,
        call: impl FnOnce() -> anyshape::Result<Outputs>,
    ) -> anyshape::Result<Vec<AnyValue>> {
        let interface = &self.0.internals().interface;
        let Some(names) = names else {
            return Ok(interface.decode(call()?)?.into_iter().map(|(_, value)| value).collect());
        };
        if let Some(name) =
            names.iter().find(|it| self.0.outputs().iter().all(|port| *port.name() != ***it))
        {
            let problem = format!("the model has no output `{name}`");
            return Err(anyshape::Error::new(anyshape::ErrorKind::Inputs, problem));
        }
        let outputs = interface.decode(call()?)?;
        Ok(names.iter().map(|name| outputs[&**name].clone()).collect())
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
}

#[pymethods]
impl State {
    /// Returns the state to how it was before the first call.
    fn reset(&self, py: Python<'_>) -> PyResult<()> {
        self.borrow(py).map(|mut state| state.reset())
    }

    /// Keeps at most the first `length` positions of each cache.
    fn truncate(&self, py: Python<'_>, length: usize) -> PyResult<()> {
        self.borrow(py)?.truncate(length).map_err(|error| exception(py, error))
    }

    /// The value that the next call gets for this input. `None` if it is not bound, or before the
    /// first call.
    fn get<'py>(&self, py: Python<'py>, name: &str) -> PyResult<Option<Bound<'py, PyAny>>> {
        let tensor = self.borrow(py)?.get(name).map_err(|error| exception(py, error))?;
        tensor.map(|tensor| to_array(py, tensor)).transpose()
    }

    /// An independent copy of the state.
    fn copy(&self, py: Python<'_>) -> PyResult<Self> {
        Ok(Self(self.borrow(py)?.clone().into()))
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
        self.state.get().borrow(py).map(|mut state| state.rewind(before))
    }
}

#[pymethods]
impl Canceller {
    #[new]
    fn new() -> Self {
        Self(anyshape::Canceller::new())
    }

    fn cancel(&self) {
        self.0.cancel();
    }

    fn is_cancelled(&self) -> bool {
        self.0.is_cancelled()
    }
}
