//! Converts strings, sequences, maps and optionals between Python's objects and [`AnyValue`].

use anyshape::{AnyValue, DType, Strings, ValueKind};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};

use crate::arrays::{DenseArray, helper, to_array};
use crate::gil::unfit_input;

/// Copies `object`, which is given for the input `name`. Python's numbers get the type `dtype`.
pub fn from_python(
    name: &str,
    object: &Bound<'_, PyAny>,
    kind: &ValueKind,
    dtype: Option<DType>,
) -> PyResult<AnyValue> {
    let py = object.py();
    let unfit = |wanted: &str| unfit_input(py, format!("`{name}` is {kind}, so give it {wanted}"));
    Ok(match kind {
        ValueKind::Tensor => DenseArray::new(name, object, || dtype)?.copy()?.into(),
        ValueKind::Strings => {
            let (shape, items): (Vec<usize>, Vec<String>) =
                helper(py, "flat_strings")?.call1((name, object))?.extract()?;
            Strings::new(&shape, items).ok_or_else(|| unfit("an array of str"))?.into()
        }
        ValueKind::Sequence(_)
            if !object.is_instance_of::<PyList>() && !object.is_instance_of::<PyTuple>() =>
        {
            return Err(unfit("a list"));
        }
        ValueKind::Sequence(item) => {
            let items = object.try_iter()?.map(|it| from_python(name, &it?, item, dtype));
            AnyValue::Sequence(items.collect::<PyResult<_>>()?)
        }
        ValueKind::Map { keys, values } => {
            let map = object.cast::<PyDict>().map_err(|_| unfit("a dict"))?;
            AnyValue::Map {
                keys: from_python(name, &map.keys(), keys, Some(DType::I64))?.into(),
                values: from_python(name, &map.values(), values, dtype)?.into(),
            }
        }
        ValueKind::Optional(_) if object.is_none() => AnyValue::None,
        ValueKind::Optional(inner) => from_python(name, object, inner, dtype)?,
    })
}

/// The object that ONNX Runtime gives for `value`: an array, a list, a dict or `None`.
pub fn to_python(py: Python<'_>, value: AnyValue) -> PyResult<Bound<'_, PyAny>> {
    Ok(match value {
        AnyValue::Tensor(tensor) => to_array(py, tensor)?,
        AnyValue::Strings(all) => {
            helper(py, "string_array")?.call1((all.as_slice(), all.shape()))?
        }
        AnyValue::Sequence(items) => {
            let items: PyResult<Vec<_>> = items.into_iter().map(|it| to_python(py, it)).collect();
            PyList::new(py, items?)?.into_any()
        }
        AnyValue::Map { keys, values } => {
            let map = PyDict::new(py);
            let mut pairs = elements(py, &keys)?.into_iter().zip(elements(py, &values)?);
            pairs.try_for_each(|(key, value)| map.set_item(key, value))?;
            map.into_any()
        }
        AnyValue::None => py.None().into_bound(py),
    })
}

/// The elements of a vector, as Python's own strings or numbers.
fn elements<'py>(py: Python<'py>, vector: &AnyValue) -> PyResult<Bound<'py, PyList>> {
    match vector {
        AnyValue::Strings(all) => PyList::new(py, all.as_slice()),
        AnyValue::Tensor(all) if all.dtype().is_float() => {
            PyList::new(py, all.scalars().map(|it| it.to_f64()))
        }
        AnyValue::Tensor(all) => PyList::new(py, all.scalars().map(|it| it.to_int() as i64)),
        _ => Ok(PyList::empty(py)),
    }
}

/// A kind as ONNX Runtime prints types, with `{}` in place of the type of its numbers.
pub fn onnx_type(kind: &ValueKind) -> String {
    match kind {
        ValueKind::Tensor => "tensor({})".into(),
        ValueKind::Strings => "tensor(string)".into(),
        ValueKind::Sequence(item) => format!("seq({})", onnx_type(item)),
        ValueKind::Map { keys, values } => {
            let keys = if **keys == ValueKind::Strings { "string" } else { "int64" };
            format!("map({keys},{})", onnx_type(values))
        }
        ValueKind::Optional(inner) => format!("optional({})", onnx_type(inner)),
    }
}
