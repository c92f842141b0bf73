//! The native part of the Python package. `anyshape/_native.pyi` describes it, and users see only
//! the Python modules around it.

mod analysis;
mod arrays;
mod batcher;
mod builder;
mod device;
mod dlpack;
mod gil;
mod host;
mod kernel;
mod model;
mod operators;
mod options;
mod source;
mod state;
mod terms;
mod values;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use std::ffi::OsString;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::analysis::{calibrate, profile, tune, verify};
    #[pymodule_export]
    use crate::batcher::Batcher;
    #[pymodule_export]
    use crate::builder::Builder;
    #[pymodule_export]
    use crate::device::DeviceArray;
    #[pymodule_export]
    use crate::dlpack::run_capsules;
    #[pymodule_export]
    use crate::host::Host;
    #[pymodule_export]
    use crate::kernel::Kernel;
    #[pymodule_export]
    use crate::model::{Canceller, NativeModel, compile};
    #[pymodule_export]
    use crate::source::{Source, holds_text, read_file};
    #[pymodule_export]
    use crate::state::{State, Step};
    #[pymodule_export]
    use crate::terms::Term;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pyfunction]
    fn has_driver() -> bool {
        anyshape_runtime::unstable::has_driver()
    }

    #[pyfunction]
    fn command(py: Python<'_>, args: Vec<OsString>) -> PyResult<u8> {
        // `verify` may open ONNX Runtime, and the user has not asked for its telemetry.
        py.import("os")?
            .getattr("environ")?
            .call_method1("setdefault", ("ORT_DISABLE_TELEMETRY", "1"))?;
        Ok(py.detach(|| anyshape::cli::main(args)))
    }
}
