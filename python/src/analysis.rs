//! The native functions behind `anyshape.verify`, `calibrate`, `tune` and `profile`.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use anyshape::analysis::{
    self, Case, Method, OnnxRuntime, Reference, Thresholds, Values, Verification,
};
use anyshape::{Error, ErrorKind, Model, Port, ValueKind};
use anyshape_runtime::unstable::ModelExt;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};
use pythonize::pythonize;

use crate::gil::{self, exception};
use crate::source::Source;
use crate::{options, values};

type Arrays = Vec<(String, Py<PyAny>)>;

/// The inputs of each call, and the outputs that it should give if they are known.
type Calls = Vec<(Arrays, Option<Arrays>)>;

/// Copies the objects of one call. Each is converted as the port of its name declares.
fn copy<'p>(
    py: Python<'_>,
    arrays: &Arrays,
    ports: impl Iterator<Item = &'p Port> + Clone,
) -> PyResult<Values> {
    let convert = |(name, object): &(String, Py<PyAny>)| {
        let port = ports.clone().find(|port| port.name() == name);
        let (kind, dtype) =
            (port.map_or(&ValueKind::Tensor, Port::kind), port.and_then(Port::dtype));
        Ok((name.clone(), values::from_python(name, object.bind(py), kind, dtype)?))
    };
    arrays.iter().map(convert).collect()
}

/// Converts `calls` once the model is loaded, which takes the GIL again.
fn cases(calls: Calls) -> impl analysis::Cases + Send {
    move |model: &Model| {
        let case = |(number, (inputs, expected)): (usize, &(Arrays, Option<Arrays>))| {
            let (values, expected) = Python::attach(|py| {
                let ports = model.inputs().iter().chain(model.inputs_with_defaults());
                let expected = expected.as_ref().map(|all| copy(py, all, model.outputs().iter()));
                copy(py, inputs, ports)
                    .and_then(|values| Ok((values, expected.transpose()?)))
                    .map_err(|raised| {
                        let error = Error::new(ErrorKind::Inputs, raised.value(py));
                        gil::keep(raised);
                        error
                    })
            })?;
            let mut inputs = Vec::new();
            for (name, value) in values {
                inputs.extend(model.internals().interface.encode(&name, value)?);
            }
            let label = if calls.len() > 1 { number.to_string() } else { String::new() };
            Ok(Case { label, inputs, expected })
        };
        calls.iter().enumerate().map(case).collect()
    }
}

/// What `anyshape.verify` compares with: a model and its name, or a word.
#[derive(FromPyObject)]
pub enum Against {
    Model(Py<Source>, String),
    Word(String),
}

/// The arguments of `anyshape.verify` that are not options of the model.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Request {
    against: Against,
    thresholds: BTreeMap<String, f64>,
    logits: Option<Vec<String>>,
    max_error: Option<f64>,
    reduce: bool,
    /// The interpreter whose `onnxruntime` package is used.
    python: PathBuf,
}

#[pyfunction]
pub fn verify<'py>(
    source: &Source,
    calls: Calls,
    request: Request,
    options: &Bound<'py, PyDict>,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, options) = (options.py(), options::read(options)?);
    let Request { against, thresholds, logits, max_error, reduce, python } = request;
    let report = gil::released(py, None, || {
        let reference = match against {
            Against::Model(other, name) => Reference::Model { name, file: other.get().0.clone() },
            Against::Word(word) => match &*word {
                "onnxruntime" => Reference::OnnxRuntime(OnnxRuntime::find(Some(&python))?),
                "interpreter" => Reference::Interpreter,
                "expected" => Reference::Expected,
                _ => Reference::Automatic,
            },
        };
        let thresholds =
            Thresholds::named(thresholds.iter().map(|(name, value)| (&**name, *value)))?;
        let verification = Verification { reference, thresholds, logits, max_error, reduce };
        verification.run(&source.0, &options, cases(calls), &|_| {})
    })?;
    let result = pythonize(py, &report)?;
    let reduced = report.reduced.map(|reduced| {
        let parts = PyDict::new(py);
        parts.set_item("model", PyBytes::new(py, &reduced.model))?;
        parts.set_item("nodes", reduced.nodes)?;
        for (key, all) in [("inputs", reduced.inputs), ("expected", reduced.expected)] {
            let named = PyDict::new(py);
            all.into_iter()
                .try_for_each(|(name, it)| named.set_item(name, values::to_python(py, it)?))?;
            parts.set_item(key, named)?;
        }
        PyResult::Ok(parts)
    });
    result.set_item("reduced", reduced.transpose()?)?;
    Ok(result)
}

#[pyfunction]
pub fn calibrate<'py>(
    source: &Source,
    calls: Calls,
    method: (String, Option<f64>),
    output: Option<PathBuf>,
    options: &Bound<'py, PyDict>,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, options) = (options.py(), options::read(options)?);
    let found = gil::released(py, None, || {
        output.iter().try_for_each(|path| analysis::require_spare(&source.0, &options, path))?;
        let method = Method::named(&method.0, method.1)?;
        let found = analysis::calibrate(&source.0, &options, cases(calls), method, &|_| {})?;
        output.iter().try_for_each(|path| analysis::write_calibration(&found, path)).map(|()| found)
    })?;
    Ok(pythonize(py, &found)?)
}

#[pyfunction]
pub fn tune<'py>(
    source: &Source,
    calls: Calls,
    seconds: f64,
    output: Option<PathBuf>,
    options: &Bound<'py, PyDict>,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, options) = (options.py(), options::read(options)?);
    let budget = Duration::try_from_secs_f64(seconds).map_err(|error| {
        exception(py, Error::new(ErrorKind::Options, format!("`seconds`: {error}")))
    })?;
    let found = gil::released(py, None, || {
        output.iter().try_for_each(|path| analysis::require_spare(&source.0, &options, path))?;
        let found = analysis::tune(&source.0, &options, cases(calls), budget, &|_| {})?;
        output
            .iter()
            .try_for_each(|path| analysis::write_tuning(&found.tuning, path))
            .map(|()| found)
    })?;
    let result = pythonize(py, &found.tuning)?;
    result.set_item("contests", found.contests).map(|()| result)
}

#[pyfunction]
pub fn profile<'py>(
    source: &Source,
    calls: Calls,
    options: &Bound<'py, PyDict>,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, options) = (options.py(), options::read(options)?);
    let kernels = gil::released(py, None, || analysis::profile(&source.0, &options, cases(calls)))?;
    Ok(pythonize(py, &kernels)?)
}
