//! Registers Python functions as native operators.

use std::path::PathBuf;

use anyshape::plugin::{self, Call, Input, Operator};
use anyshape::{DType, Operators, Tensor};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::arrays::{DenseArray, to_array};
use crate::gil::{exception, keep};

/// Reads the `ops=` argument. Each entry is a library's path; or a path and its text; or a name, a
/// signature and a function that `anyshape._operators` has adapted, or a kernel's source.
pub fn read(given: &Bound<'_, PyAny>) -> PyResult<Operators> {
    let mut operators = Operators::new();
    for one in given.try_iter()? {
        let one = one?;
        let added = match one.extract::<(String, String, Py<PyAny>)>() {
            Ok((name, signature, source))
                if let Ok(source) = source.extract::<String>(given.py()) =>
            {
                anyshape::Kernel::new(&signature, &source)
                    .and_then(|it| operators.add_kernel(&name, it))
            }
            Ok((name, signature, function)) => {
                operators.add(Operator::new(name, signature, move |call| run(call, &function)))
            }
            Err(_) if let Ok((path, text)) = one.extract::<(PathBuf, Vec<u8>)>() => {
                operators.load_text(&path, &text)
            }
            Err(_) => operators.load(one.extract::<PathBuf>()?),
        };
        added.map_err(|error| exception(given.py(), error))?;
    }
    Ok(operators)
}

fn run(call: &Call, function: &Py<PyAny>) -> plugin::Result<()> {
    let outcome = Python::try_attach(|py| {
        attached(call, function.bind(py))
            .inspect_err(|error| {
                error
                    .downcast_ref::<PyErr>()
                    .into_iter()
                    .for_each(|raised| keep(raised.clone_ref(py)))
            })
            // Format the exception here, since that needs the GIL.
            .map_err(|error| error.to_string())
    });
    Ok(outcome.ok_or("Python is shutting down")??)
}

fn our_type(dtype: plugin::DType) -> plugin::Result<DType> {
    Ok(DType::from_onnx_number(dtype as i64).ok_or("the element type is unknown")?)
}

/// Copies an input to a NumPy array, since the Python function may keep it.
fn array<'py>(py: Python<'py>, input: Input<'_, u8>) -> plugin::Result<Bound<'py, PyAny>> {
    Ok(to_array(py, Tensor::from_bytes(our_type(input.dtype())?, input.shape(), &input)?)?)
}

fn attached(call: &Call, function: &Bound<'_, PyAny>) -> plugin::Result<()> {
    let (py, attributes) = (function.py(), PyDict::new(function.py()));
    let inputs = (0..call.input_count()).map(|position| array(py, call.input_bytes(position)?));
    for name in call.attribute_names() {
        attributes
            .set_item(name, call.attribute_bytes(name)?.map(|it| array(py, it)).transpose()?)?;
    }
    let (results, sizes): (Vec<Bound<'_, PyAny>>, Vec<(String, usize)>) =
        function.call1((inputs.collect::<Result<Vec<_>, _>>()?, attributes))?.extract()?;
    sizes.iter().try_for_each(|(name, size)| call.set_size(name, *size))?;
    for (position, result) in results.iter().enumerate() {
        let mut output = call.output_bytes(position)?;
        let (dtype, shape) = (our_type(output.dtype())?, output.shape());
        let result = DenseArray::new("the result", result, || Some(dtype))?;
        if (result.dtype, result.shape()) != (dtype, shape) {
            let (found, sizes) = (result.dtype, result.shape());
            let problem = format!("result {position} is {found}{sizes:?}, not {dtype}{shape:?}");
            return Err(PyValueError::new_err(problem).into());
        }
        // SAFETY: the tensor must not outlive `result`, and is a temporary of this statement.
        output.copy_from_slice(unsafe { result.lend() }?.as_bytes());
    }
    Ok(())
}
