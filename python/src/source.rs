//! The native class for a model that has been read but not compiled.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyshape::{DType, ModelFile, Tensor};
use anyshape_onnx::write::Writer;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyType};

use crate::gil::{self, exception};
use crate::model::{NativeModel, describe};
use crate::options;

/// A snapshot of the contents of a model's files.
#[pyclass(frozen, module = "anyshape._native")]
pub struct Source(pub ModelFile);

#[pymethods]
impl Source {
    /// Reads a model from a path or from bytes. With `named_artifacts`, only `*.anyshape` may be an
    /// artifact.
    #[new]
    fn new(
        place: &Bound<'_, PyAny>,
        options: &Bound<'_, PyDict>,
        named_artifacts: bool,
    ) -> PyResult<Self> {
        let (py, mut options) = (place.py(), options::read(options)?);
        if named_artifacts {
            options = options.named_artifacts_only();
        }
        if let Ok(bytes) = place.cast::<PyBytes>().map(|bytes| bytes.as_bytes()) {
            return gil::released(py, None, || ModelFile::from_bytes(bytes, &options)).map(Self);
        }
        let path: PathBuf = place.extract()?;
        gil::released(py, None, || ModelFile::open(&path, &options)).map(Self)
    }

    /// Makes a model from the contents of its file, and of its external data files by their
    /// locations.
    #[classmethod]
    fn from_parts(
        class: &Bound<'_, PyType>,
        model: &[u8],
        data: BTreeMap<String, Bound<'_, PyBytes>>,
    ) -> PyResult<Self> {
        let data = data.iter().map(|(location, bytes)| (location.clone(), bytes.as_bytes()));
        ModelFile::from_parts(model, data).map(Self).map_err(|error| exception(class.py(), error))
    }

    fn __reduce__(slf: &Bound<'_, Self>) -> PyResult<Py<PyAny>> {
        let (py, files) = (slf.py(), slf.get().0.data_files());
        let data: BTreeMap<_, _> = files.map(|(at, bytes)| (at, PyBytes::new(py, bytes))).collect();
        (slf.get_type().getattr("from_parts")?, (slf.get().contents(py), data)).into_py_any(py)
    }

    /// The contents of the model's main file. They are empty for an artifact.
    fn contents<'py>(&self, py: Python<'py>) -> Bound<'py, PyBytes> {
        PyBytes::new(py, self.0.bytes().unwrap_or_default())
    }

    /// Whether the model was read from files on a disk, and so may be cached.
    fn is_on_disk(&self) -> bool {
        self.0.is_on_disk()
    }

    fn has_external_data(&self) -> bool {
        self.0.data_files().next().is_some()
    }

    fn external_data<'py>(&self, py: Python<'py>, tensor: &[u8]) -> PyResult<Bound<'py, PyBytes>> {
        Ok(PyBytes::new(py, self.0.external_data(tensor).map_err(|error| exception(py, error))?))
    }

    fn digest(&self, py: Python<'_>) -> Option<String> {
        py.detach(|| self.0.digest())
    }

    fn declared(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let Some(anyshape::Declared { inputs, outputs, metadata, .. }) = self.0.declared() else {
            return Ok(py.None());
        };
        (describe(py, &inputs)?, describe(py, &outputs)?, metadata).into_py_any(py)
    }

    /// A model whose outputs are the initializers of this one, each replaced by the one byte
    /// `value`. The last is another such byte, from the file `location`.
    fn outline(&self, value: u8, location: &str) -> Vec<u8> {
        let byte = Tensor::from_bytes(DType::U8, &[1], &[value]).expect("one byte fits its shape");
        let mut names = self.0.initializer_names();
        names.retain(|name| !name.is_empty() && *name != location);
        let add = |writer: Writer, name| writer.constant(name, &byte).untyped_output(name);
        let writer = names.into_iter().fold(Writer::new(17), add);
        writer.external(location, &byte, location, 0).untyped_output(location).bytes()
    }

    fn load(&self, options: &Bound<'_, PyDict>, compiled: Option<&[u8]>) -> PyResult<NativeModel> {
        let (py, options) = (options.py(), options::read(options)?);
        let load = || {
            compiled.map_or_else(|| self.0.load(&options), |it| self.0.load_compiled(&options, it))
        };
        gil::released(py, None, load).map(NativeModel)
    }

    fn compile(&self, output: PathBuf, options: &Bound<'_, PyDict>) -> PyResult<()> {
        let (py, options) = (options.py(), options::read(options)?);
        gil::released(py, None, || anyshape::binding::write_artifact(&self.0, &output, &options))
    }

    fn unsupported(
        &self,
        options: &Bound<'_, PyDict>,
        imports: bool,
    ) -> PyResult<Vec<(String, String, String)>> {
        let (py, options) = (options.py(), options::read(options)?);
        let all = gil::released(py, None, || Ok(self.0.unsupported(&options, imports)))?;
        Ok(all.into_iter().map(|one| (one.operator, one.node, one.reason)).collect())
    }
}

/// Reads a file that an option names.
#[pyfunction]
pub fn read_file(py: Python<'_>, path: PathBuf) -> PyResult<Vec<u8>> {
    std::fs::read(&path).map_err(|error| {
        let problem = format!("cannot read `{}`: {error}", path.display());
        exception(py, anyshape::Error::new(anyshape::ErrorKind::File, problem))
    })
}

/// Whether a file of operators is text, and not a library.
#[pyfunction]
pub fn holds_text(path: PathBuf) -> bool {
    anyshape::Operators::is_text_file(path)
}
