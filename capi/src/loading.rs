//! The C functions that set options, and that load and free models.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_int};
use std::path::Path;

use anyshape_runtime::unstable::ModelExt;
use anyshape_runtime::unstable::OptionsExt;
use anyshape_runtime::{Cpu, Error, ErrorKind, Options};

use crate::boundary::{Handle, Status, array, c_string, create, guarded, non_null, string, text};
use crate::ports::OwnedPort;

fn as_path(path: &CStr) -> Result<&Path, Error> {
    let problem = |_| Error::new(ErrorKind::Options, "on Windows a path must be in UTF-8");
    anyshape_core::os::path_from_c(path).map_err(problem)
}

/// The C type `anyshape_model`: a model, with its ports and metadata in the form that C reads.
pub struct ModelHandle {
    pub(crate) inner: anyshape_runtime::Model,
    pub(crate) inputs: Vec<OwnedPort>,
    pub(crate) outputs: Vec<OwnedPort>,
    pub(crate) metadata: BTreeMap<CString, CString>,
}

impl ModelHandle {
    fn new(inner: anyshape_runtime::Model) -> Self {
        // C passes only tensors, so it sees those that encode any other value.
        let interface = &inner.internals().interface;
        let [inputs, outputs] = [&interface.inputs, &interface.outputs]
            .map(|all| all.iter().map(OwnedPort::new).collect());
        let metadata = inner.metadata().iter().map(|(key, text)| (c_string(key), c_string(text)));
        Self { inputs, outputs, metadata: metadata.collect(), inner }
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn anyshape_options_new() -> Box<Options> {
    Box::default()
}

#[unsafe(no_mangle)]
pub extern "C" fn anyshape_options_set_threads(
    options: Option<&mut Options>,
    threads: usize,
) -> Status {
    guarded(|| non_null(options, "`options`").map(|it| *it = it.clone().threads(threads)))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyshape_options_set_target(
    options: Option<&mut Options>,
    target: *const c_char,
) -> Status {
    guarded(|| {
        // SAFETY: `text` needs null or a C string, which the header requires.
        let target = unsafe { text(target, "`target`") }?.parse()?;
        non_null(options, "`options`").map(|it| *it = it.clone().target(target))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn anyshape_options_set_device(
    options: Option<&mut Options>,
    device: usize,
) -> Status {
    guarded(|| non_null(options, "`options`").map(|it| *it = it.clone().device(device)))
}

#[unsafe(no_mangle)]
pub extern "C" fn anyshape_options_set_memory_limit(
    options: Option<&mut Options>,
    bytes: usize,
) -> Status {
    guarded(|| non_null(options, "`options`").map(|it| *it = it.clone().memory_limit(bytes)))
}

#[unsafe(no_mangle)]
pub extern "C" fn anyshape_options_set_share_weights(
    options: Option<&mut Options>,
    share: c_int,
) -> Status {
    guarded(|| non_null(options, "`options`").map(|it| *it = it.clone().share_weights(share != 0)))
}

#[unsafe(no_mangle)]
pub extern "C" fn anyshape_options_set_seed(options: Option<&mut Options>, seed: u64) -> Status {
    guarded(|| non_null(options, "`options`").map(|it| *it = it.clone().seed(seed)))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyshape_options_set_target_cpu(
    options: Option<&mut Options>,
    cpu: *const c_char,
) -> Status {
    guarded(|| {
        // SAFETY: `text` needs null or a C string, which the header requires.
        let name = unsafe { text(cpu, "`cpu`") }?;
        let cpu = str::parse::<Cpu>(name).map_err(|why| Error::new(ErrorKind::Options, why))?;
        non_null(options, "`options`").map(|it| *it = it.clone().target_cpu(cpu))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyshape_options_add_ops(
    options: Option<&mut Options>,
    library: *const c_char,
) -> Status {
    guarded(|| {
        // SAFETY: `string` needs null or a C string, which the header requires.
        let path = as_path(unsafe { string(library, "`library`") }?)?;
        non_null(options, "`options`")?.operators_mut().load(path)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn anyshape_options_free(_: Option<Box<Options>>) {}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyshape_load(
    path: *const c_char,
    options: Option<&Options>,
    model: Option<&mut Handle<ModelHandle>>,
) -> Status {
    create(model, || {
        // SAFETY: `string` needs null or a C string, which the header requires.
        let path = as_path(unsafe { string(path, "`path`") }?)?;
        options.cloned().unwrap_or_default().load(path).map(ModelHandle::new)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyshape_load_bytes(
    bytes: *const u8,
    length: usize,
    options: Option<&Options>,
    model: Option<&mut Handle<ModelHandle>>,
) -> Status {
    create(model, || {
        // SAFETY: `array` needs null or `length` bytes, which the header requires.
        let bytes = unsafe { array(bytes, length, "`bytes`") }?;
        options.cloned().unwrap_or_default().load_bytes(bytes).map(ModelHandle::new)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn anyshape_model_free(_: Option<Box<ModelHandle>>) {}
