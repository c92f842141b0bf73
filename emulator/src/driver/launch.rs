//! Modules, launches and graphs.

use std::ffi::{CStr, c_char};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::*;
use crate::block::{self, Grid};
use crate::kernel::{self, Kernel};
use crate::machine::Machine;

struct Function {
    kernel: Arc<Kernel>,
    shared_limit: AtomicUsize,
}

struct Module(Vec<Function>);

#[repr(C)]
struct Geometry {
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
}

/// `CUlaunchConfig`.
#[repr(C)]
struct Config<'a> {
    geometry: Geometry,
    stream: Handle,
    /// The first attribute's id, and the start of its value.
    attribute: Option<&'a [u32; 3]>,
    attribute_count: u32,
}

/// The start of `CUDA_KERNEL_NODE_PARAMS`.
#[repr(C)]
struct Node<'a> {
    function: &'a Function,
    geometry: Geometry,
    parameters: *const &'a u64,
}

#[derive(Clone)]
struct Launch(Arc<Kernel>, Arc<Grid>);

/// A graph or an instance of one. A node's handle is its position, counted from 1.
#[derive(Clone, Default)]
struct Graph {
    launches: Vec<Launch>,
    /// The nodes that depend on the node before them.
    chained: usize,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleLoadData(out: &mut *mut Module, code: *const c_char) -> Status {
    // SAFETY: the API requires PTX to end in a zero, and a cubin has one in its header.
    let code = unsafe { CStr::from_ptr(code) }.to_string_lossy();
    if SETTINGS.memory == 0 {
        return OUT_OF_MEMORY;
    } else if code.starts_with("\x7fELF") {
        return NO_BINARY_FOR_GPU;
    }
    let (architecture, kernels) = match kernel::load(&code) {
        Ok(loaded) => loaded,
        Err(why) => return fail(INVALID_PTX, why),
    };
    let needed = architecture.trim_end_matches('a').parse::<i32>().expect("it has a target") / 10;
    assert!(
        needed == SETTINGS.capability
            || needed < SETTINGS.capability && !architecture.ends_with('a')
    );
    machine().architecture = architecture;
    let function = |kernel| Function { kernel: Arc::new(kernel), shared_limit: (48 << 10).into() };
    *out = Box::into_raw(Box::new(Module(kernels.into_iter().map(function).collect())));
    in_context(1)
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleUnload(_module: Box<Module>) -> Status {
    in_context(-1)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleGetFunction(
    out: &mut *const Function,
    module: &Module,
    name: *const c_char,
) -> Status {
    // SAFETY: the API requires a C string.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    module.0.iter().find(|it| it.kernel.name == name).map_or(NOT_FOUND, |it| answer(out, it))
}

#[unsafe(no_mangle)]
extern "C" fn cuFuncSetAttribute(function: &Function, attribute: i32, bytes: i32) -> Status {
    const MAX_DYNAMIC_SHARED_BYTES: i32 = 8;
    let most = if SETTINGS.capability == 9 { 227 << 10 } else { 99 << 10 };
    assert!(attribute == MAX_DYNAMIC_SHARED_BYTES && bytes <= most);
    function.shared_limit.store(bytes as usize, Relaxed);
    in_context(0)
}

impl Launch {
    /// # Safety
    ///
    /// `parameters` must have an element for each of the kernel's.
    unsafe fn new(function: &Function, geometry: &Geometry, parameters: *const &u64) -> Self {
        let (kernel, shared_bytes) = (function.kernel.clone(), geometry.shared_bytes as usize);
        let [blocks @ 1..0x8000_0000, 1, 1] = geometry.grid else { panic!("a bad grid") };
        assert_eq!(geometry.block, [kernel.threads as u32, 1, 1]);
        assert!(shared_bytes <= function.shared_limit.load(Relaxed));
        // SAFETY: the caller vouches for the length.
        let parameters = unsafe { std::slice::from_raw_parts(parameters, kernel.pointers.len()) };
        let arguments = parameters.iter().map(|word| **word).collect();
        Self(kernel, Arc::new(Grid { blocks, shared_bytes, arguments }))
    }

    /// Notes that the kernel may start before the previous one ends, so it must wait by itself.
    fn overlap(&self) {
        assert!(self.0.instructions.iter().any(|it| it.text == "griddepcontrol.wait"));
        machine().overlaps += 1;
    }

    fn run(&self) -> Status {
        let (Self(kernel, grid), Machine { memory, instructions, .. }) = (self, &mut *machine());
        for (&is_pointer, &word) in kernel.pointers.iter().zip(&grid.arguments) {
            assert!(!is_pointer || word % 16 == 0 && memory.find(word, 0).is_some());
        }
        if SETTINGS.idle {
            return SUCCESS;
        }
        let ran = block::run(kernel, grid, memory).map(|count| *instructions += count);
        ran.map_or_else(|why| fail(LAUNCH_FAILED, why), |()| SUCCESS)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuLaunchKernelEx(
    config: &Config<'_>,
    function: &Function,
    parameters: *const &u64,
    extra: usize,
) -> Status {
    const PROGRAMMATIC_SERIALIZATION: u32 = 6;
    assert!(config.stream == HANDLE && extra == 0);
    in_context(0);
    // SAFETY: the API requires an address for each parameter.
    let launch = unsafe { Launch::new(function, &config.geometry, parameters) };
    match (config.attribute_count, config.attribute) {
        (0, _) => {}
        (1, Some([PROGRAMMATIC_SERIALIZATION, _, 1])) => launch.overlap(),
        _ => return INVALID_VALUE,
    }
    launch.run()
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphCreate(out: &mut *mut Graph, _flags: u32) -> Status {
    *out = Box::into_raw(Box::default());
    in_context(1)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGraphAddKernelNode_v2(
    out: &mut Handle,
    graph: &mut Graph,
    after: Option<&Handle>,
    count: usize,
    node: &Node<'_>,
) -> Status {
    graph.chained += usize::from(count == 1 && after == Some(&graph.launches.len()));
    // SAFETY: the API requires an address for each parameter.
    graph.launches.push(unsafe { Launch::new(node.function, &node.geometry, node.parameters) });
    *out = graph.launches.len();
    in_context(0)
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphAddDependencies_v2(
    graph: &mut Graph,
    from: &Handle,
    to: &Handle,
    edge: &[u8; 8],
    count: usize,
) -> Status {
    const PROGRAMMATIC_EDGE: [u8; 8] = [1, 0, 1, 0, 0, 0, 0, 0];
    assert!(SETTINGS.version >= 12030 && count == 1 && *edge == PROGRAMMATIC_EDGE);
    graph.chained += usize::from(from + 1 == *to);
    graph.launches[to - 1].overlap();
    in_context(0)
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphInstantiateWithFlags(
    out: &mut *mut Graph,
    graph: &Graph,
    _flags: u64,
) -> Status {
    assert_eq!(graph.chained + 1, graph.launches.len(), "the nodes could run in another order");
    if SETTINGS.no_graphs {
        return INVALID_VALUE;
    }
    machine().graphs += 1;
    *out = Box::into_raw(Box::new(graph.clone()));
    in_context(1)
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphDestroy(_graph: Box<Graph>) -> Status {
    in_context(-1)
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphExecDestroy(_graph: Box<Graph>) -> Status {
    in_context(-1)
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphLaunch(graph: &Graph, stream: Handle) -> Status {
    assert_eq!(stream, HANDLE);
    in_context(0);
    machine().replays += 1;
    graph.launches.iter().map(Launch::run).find(|status| *status != SUCCESS).unwrap_or(SUCCESS)
}
