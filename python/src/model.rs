//! The native classes behind `anyshape.NativeModel`: calls and cancellation.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyshape::{AnyValue, Buffer, Outputs, Port, Size, Tensor, ValueKind};
use anyshape_runtime::unstable::{Arguments, BufferExt, Delivered, ModelExt, Sink};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::{IntoPyDict, PyDict};

use crate::arrays::{DenseArray, to_array};
use crate::device::{InputArray, to_any_array};
use crate::gil::{self, exception, unfit_input};
use crate::state::{State, Step};
use crate::{options, values};

#[pyclass(frozen, module = "anyshape._native")]
pub struct NativeModel(pub anyshape::Model);

#[pyclass(frozen, module = "anyshape._native")]
pub struct Canceller(pub anyshape::Canceller);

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

pub fn counts(py: Python<'_>, stats: anyshape::Stats) -> PyResult<Bound<'_, PyDict>> {
    let errors = stats.errors().map(|(kind, count)| (format!("{kind:?}").to_lowercase(), count));
    let all = [
        ("compiles", stats.compiles as u64),
        ("kernels_compiled", stats.kernels_compiled as u64),
        ("plan_hits", stats.plan_hits),
        ("plan_misses", stats.plan_misses),
        ("workspace_bytes", stats.workspace_bytes as u64),
        ("calls", stats.calls),
    ];
    let all = all.into_py_dict(py)?;
    all.set_item("errors", BTreeMap::from_iter(errors))?;
    all.set_item("latency", stats.latency)?;
    all.set_item("backend", stats.backend)?;
    all.set_item("cpu", stats.cpu.map(|cpu| cpu.name()))?;
    Ok(all)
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

    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        counts(py, py.detach(|| self.0.stats()))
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
        self.0.new_state().map(State::from).map_err(|error| exception(py, error))
    }

    fn run<'py>(
        &self,
        inputs: &Bound<'py, PyDict>,
        names: Option<Vec<PyBackedStr>>,
        step: Option<&Step>,
        canceller: Option<&Canceller>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let (py, feed) = (inputs.py(), Feed::new(self, inputs)?);
        let mut state = step.map(|step| step.borrow(py)).transpose()?;
        // SAFETY: the tensors must not outlive `feed`. The call below consumes them.
        let (inputs, state) = (unsafe { feed.lend() }?, state.as_deref_mut());
        let call = || match (state.zip(step), &names) {
            (Some((state, step)), _) => {
                step.take(state, |state| self.0.run_with_state(inputs, state))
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
        step: Option<&Step>,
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
        let mut state = step.map(|step| step.borrow(py)).transpose()?;
        let state = state.as_deref_mut().zip(step);
        gil::released(py, canceller.map(|it| it.0.clone()), || match state {
            Some((state, step)) => {
                step.take(state, |state| self.0.run_into_with_state(inputs, buffers, state))
            }
            None => self.0.run_into(inputs, buffers),
        })
    }

    /// Gives each of `outputs`, which are tensors. One that was written to its array is given as its shape. An array
    /// that shares an input's memory is written only where it is a cache that the call can extend in place.
    fn run_bound<'py>(
        &self,
        inputs: &Bound<'py, PyDict>,
        outputs: Vec<(String, Bound<'py, PyAny>)>,
        canceller: Option<&Canceller>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let (py, feed, parts) = (inputs.py(), Feed::new(self, inputs)?, self.0.internals());
        let arrays = Vec::from_iter(
            outputs
                .iter()
                .map(|(_, array)| DenseArray::as_is(array).filter(DenseArray::is_writable)),
        );
        let lend = |array: &DenseArray<'_>| {
            // SAFETY: a mutable slice needs exclusive access. The arrays outlive the call, and one becomes a sink only if
            // it overlaps no other output, and no input but a cache that the program knows how to share.
            let bytes = unsafe { &mut *array.bytes() };
            (bytes.as_ptr().addr(), bytes.len(), Buffer::of_bytes(array.dtype, bytes))
        };
        let is_alone = |array: &&DenseArray<'_>| {
            arrays.iter().flatten().filter(|other| other.overlaps(array)).count() <= 1
        };
        let rooms =
            Vec::from_iter(arrays.iter().map(|array| array.as_ref().filter(is_alone).map(lend)));
        // SAFETY: the tensors must not outlive `feed`. The call below consumes them.
        let (inputs, names) =
            (unsafe { feed.lend() }?, Vec::from_iter(outputs.iter().map(|(name, _)| name)));
        let delivered = gil::released(py, canceller.map(|it| it.0.clone()), || {
            let arguments = parts.interface.in_order(inputs)?;
            let (program, given) = parts.program_for(Arguments {
                tensors: arguments.tensors.clone(),
                fed: arguments.fed.clone(),
            })?;
            let (mut sinks, mut positions) =
                (Vec::from_iter(parts.interface.outputs.iter().map(|_| Sink::Skip)), Vec::new());
            for (name, room) in names.into_iter().zip(rooms) {
                let output = parts.interface.output(name)?;
                let is_free = |&(start, length, _): &(usize, usize, _)| {
                    given.iter().enumerate().filter(|(_, tensor)| !tensor.is_on_device()).all(
                        |(input, tensor)| {
                            let (own, is_stateless) = (
                                (tensor.start().addr(), tensor.byte_len()),
                                parts.interface.bindings.is_none(),
                            );
                            own.0 + own.1 <= start
                                || start + length <= own.0
                                || own == (start, length)
                                    && is_stateless
                                    && program.can_append_in_place(output, input)
                        },
                    )
                };
                sinks[output] =
                    room.filter(is_free).map_or(Sink::Tensor, |(.., buffer)| Sink::Into(buffer));
                positions.push(output);
            }
            let mut delivered = self.0.run_to(arguments, sinks)?;
            Ok(Vec::from_iter(
                positions
                    .into_iter()
                    .map(|output| std::mem::replace(&mut delivered[output], Delivered::Skipped)),
            ))
        })?;
        let convert = |one| match one {
            Delivered::Tensor(tensor) => to_array(py, tensor),
            Delivered::Written(shape) => shape.into_bound_py_any(py),
            Delivered::Skipped => Ok(py.None().into_bound(py)),
        };
        delivered.into_iter().map(convert).collect()
    }
}

impl NativeModel {
    pub fn run_batched<'py>(
        &self,
        inputs: &Bound<'py, PyDict>,
        step: Option<&Step>,
        batcher: &anyshape::Batcher,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let (py, feed) = (inputs.py(), Feed::new(self, inputs)?);
        // SAFETY: the tensors must not outlive `feed`. A queue may hold one after its caller has been
        // cancelled, so it gets copies.
        let copies =
            unsafe { feed.lend() }?.into_iter().map(|(name, it)| Ok((name, it.detached()?)));
        let inputs =
            copies.collect::<anyshape::Result<Vec<_>>>().map_err(|error| exception(py, error))?;
        let mut state = step.map(|step| step.borrow(py)).transpose()?;
        let state = state.as_deref_mut().zip(step);
        let call = || match state {
            Some((state, step)) => {
                step.take(state, |state| self.0.run_batched_with_state(inputs, state, batcher))
            }
            None => self.0.run_batched(inputs, batcher),
        };
        let outputs = gil::released(py, None, || self.chosen(None, call))?;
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
