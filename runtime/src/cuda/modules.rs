//! Loads a program's CUDA modules. The driver compiles their PTX, unless a stored cubin fits the
//! device.

use std::ffi::CString;
use std::sync::Arc;

use anyshape_core::{TensorError, parallel};
use anyshape_program::{Block, kernel_symbol};
use anyshape_targets::{Gpu, GpuSpec};

use super::api::{self, Handle, Status};
use super::context::Context;
use super::queue::Queue;
use super::{DriverResult, Kernels, Stream};
use crate::image::TargetCode;

pub struct Modules {
    pub context: Arc<Context>,
    /// Each kernel's function and launch configuration, indexed by the kernel's number.
    pub functions: Vec<(Handle, Block)>,
    _loaded: Vec<Module>,
}

struct Module {
    context: Arc<Context>,
    handle: Handle,
}

impl Module {
    /// # Safety
    ///
    /// `code` must be a cubin or a PTX module from the compiler. The driver is not told its length.
    unsafe fn load(context: &Arc<Context>, code: &[u8]) -> DriverResult<Self> {
        let (ended, mut handle) = ([code, &[0]].concat(), Handle::default());
        let start = ended.as_ptr().cast();
        // SAFETY: the driver needs a whole cubin, or PTX that ends in a zero. The caller vouches
        // for the code, and the zero was appended above.
        let loaded = context.call(|api| unsafe { (api.cuModuleLoadData)(&mut handle, start) });
        match loaded {
            Err(TensorError::Device(why)) => {
                Err(TensorError::Device(format!("the driver refuses the code: {why}")))
            }
            other => other.map(|()| Self { context: context.clone(), handle }),
        }
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: no kernel of the module may be running. Every stream and graph keeps the modules
        // alive, so none is left when this is dropped.
        _ = self.context.call(|api| unsafe { (api.cuModuleUnload)(self.handle) });
    }
}

impl Modules {
    /// Loads each module of `code`, and looks up its kernels.
    ///
    /// # Safety
    ///
    /// `code` must be the compiler's unchanged output for `gpu`.
    pub unsafe fn load(context: &Arc<Context>, code: &TargetCode, gpu: Gpu) -> DriverResult<Self> {
        let numbers: Vec<usize> = (0..code.objects.len()).collect();
        // SAFETY: `Module::load` needs code from the compiler, which the caller vouches for.
        let load = |module: &Vec<u8>| unsafe { Module::load(context, module) };
        let loaded = parallel::map_batches(
            &numbers,
            |_| usize::MAX,
            |one| {
                // A cubin serves only one generation of devices, and no driver much older than its ptxas.
                let cubin = code.cubins.get(one[0]).and_then(|cubin| load(cubin).ok());
                cubin.map_or_else(|| load(&code.objects[one[0]]), Ok)
            },
        )?;
        let functions = context.enter(|api| {
            let mut rest = &loaded[..];
            let function = |(number, block): (usize, &Block)| loop {
                let name = CString::new(kernel_symbol(number)).expect("a symbol has no zero");
                let (module, mut function) =
                    (rest.first().ok_or(Status::NOT_FOUND)?, Handle::default());
                // SAFETY: both calls need live handles. `loaded` keeps the module, the function
                // comes from it, and `name` is a C string.
                unsafe {
                    match (api.cuModuleGetFunction)(&mut function, module.handle, name.as_ptr()) {
                        Status::NOT_FOUND => rest = &rest[1..],
                        found => {
                            found.result()?;
                            (api.cuFuncSetAttribute)(
                                function,
                                api::MAX_SHARED_BYTES,
                                block.shared_bytes as i32,
                            )
                            .result()?;
                            let starts_early =
                                block.starts_early && GpuSpec::of(gpu).overlaps_launches;
                            return Ok((function, Block { starts_early, ..*block }));
                        }
                    }
                }
            };
            code.blocks.iter().enumerate().map(function).collect()
        })?;
        Ok(Self { context: context.clone(), functions, _loaded: loaded })
    }
}

impl Kernels for Modules {
    fn stream(self: Arc<Self>) -> DriverResult<Box<dyn Stream>> {
        Ok(Box::new(Arc::new(Queue::new(self)?)))
    }
}
