//! Converts the keyword arguments of `anyshape.load` to `Options`, once `anyshape._options` has
//! normalised them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyshape::{Backend, Cpu, Error, ErrorKind, Options, Precision, Size, Weights};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::arrays::DenseArray;
use crate::gil::exception;
use crate::operators;

type Named<T> = BTreeMap<String, T>;

pub fn read(given: &Bound<'_, PyDict>) -> PyResult<Options> {
    given.iter().try_fold(Options::new(), |options, (name, value)| {
        let (py, name) = (value.py(), name.extract::<String>()?);
        apply(options, &name, &value).map_err(|error| {
            let is_ours = error.get_type(py).module().is_ok_and(|module| module == "anyshape");
            if is_ours { error } else { refusal(py, format!("`{name}`: {}", error.value(py))) }
        })
    })
}

fn refusal(py: Python<'_>, problem: String) -> PyErr {
    exception(py, Error::new(ErrorKind::Options, problem))
}

fn apply(options: Options, name: &str, value: &Bound<'_, PyAny>) -> PyResult<Options> {
    let py = value.py();
    let unknown =
        |word: &str, known: &str| refusal(py, format!("`{name}` is {known}, not `{word}`"));
    let names = || value.extract::<Vec<String>>().map(Vec::into_iter);
    let tensors = |named: Named<Bound<'_, PyAny>>| {
        let copy = |(name, value): (String, _)| {
            Ok((name.clone(), DenseArray::new(&name, &value, || None)?.copy()?))
        };
        named.into_iter().map(copy).collect::<PyResult<Vec<_>>>()
    };
    Ok(match name {
        "backend" => options.backend(match &*value.extract::<String>()? {
            "auto" => Backend::Auto,
            "cranelift" => Backend::Cranelift,
            "llvm" => Backend::Llvm,
            other => return Err(unknown(other, "auto, cranelift or llvm")),
        }),
        "target_cpu" => names()?.try_fold(options, |options, cpu| {
            str::parse::<Cpu>(&cpu)
                .map(|cpu| options.target_cpu(cpu))
                .map_err(|why| refusal(py, why))
        })?,
        "target" => options.target(
            value.extract::<String>()?.parse().map_err(|error: Error| exception(py, error))?,
        ),
        "device" => options.device(value.extract()?),
        "skip_padding" => options.skip_padding(&value.extract::<String>()?),
        "tf32" => options.tf32(value.extract()?),
        "precision" => options.precision(precision(value)?),
        "weights" => options.weights(match &*value.extract::<String>()? {
            "int8" => Weights::Int8,
            "int4" => Weights::Int4,
            other => return Err(unknown(other, "int8 or int4")),
        }),
        "keep_f32" => names()?.fold(options, |options, pattern| options.keep_f32(&pattern)),
        "layer_precision" => {
            value.cast::<PyDict>()?.iter().try_fold(options, |options, (pattern, name)| {
                PyResult::Ok(
                    options.layer_precision(&pattern.extract::<String>()?, precision(&name)?),
                )
            })?
        }
        "calibration" | "tuning" => {
            let (path, contents): (PathBuf, Vec<u8>) = value.extract()?;
            let read =
                if name == "tuning" { Options::tuning_from } else { Options::calibration_from };
            read(options, &path, &contents).map_err(|error| exception(py, error))?
        }
        "ops" => options.operators(operators::read(value)?),
        "threads" => options.threads(value.extract()?),
        "memory_limit" => options.memory_limit(value.extract()?),
        "cache" => options.cache(value.extract()?),
        "share_weights" => options.share_weights(value.extract()?),
        "onnx_only" => options.onnx_only(value.extract()?),
        "seed" => options.seed(value.extract()?),
        "shapes" => value.extract::<Named<Vec<String>>>()?.iter().fold(
            options,
            |options, (input, sizes)| {
                options.shape(input, sizes.iter().map(|size| Size::from(&**size)))
            },
        ),
        "constants" => tensors(value.extract()?)?
            .into_iter()
            .fold(options, |options, (input, value)| options.constant(&input, value)),
        "feed" => names()?.fold(options, |options, name| options.feed(&name)),
        "expose" => names()?.fold(options, |options, name| options.expose(&name)),
        "split_dims" => names()?.fold(options, |options, name| options.split_dim(&name)),
        "bind" => value
            .extract::<Named<String>>()?
            .iter()
            .fold(options, |options, (output, input)| options.bind(output, input)),
        "dims" => value
            .extract::<Named<(usize, usize)>>()?
            .iter()
            .fold(options, |options, (name, ends)| options.dim(name, ends.0..=ends.1)),
        "specialize" => {
            value.extract::<Vec<Named<usize>>>()?.into_iter().fold(options, Options::specialize)
        }
        "specialize_for" => {
            let samples = value.extract::<Vec<_>>()?.into_iter().map(tensors);
            samples
                .collect::<PyResult<Vec<_>>>()?
                .into_iter()
                .fold(options, Options::specialize_for)
        }
        _ => return Err(refusal(py, format!("there is no option `{name}`"))),
    })
}

fn precision(name: &Bound<'_, PyAny>) -> PyResult<Precision> {
    name.extract::<String>()?.parse::<Precision>().map_err(|error| exception(name.py(), error))
}
