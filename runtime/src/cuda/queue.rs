//! A CUDA stream, with the kernel launches and CUDA graphs that run on it.

use std::ffi::c_void;
use std::sync::Arc;

use smallvec::SmallVec;

use super::api::{self, Api, Geometry, Handle, KernelNode, Launch, Status};
use super::modules::Modules;
use super::{Command, DriverResult, Replay, Span, Stream};

pub struct Queue {
    modules: Arc<Modules>,
    handle: Handle,
}

struct Graph {
    queue: Arc<Queue>,
    handle: Handle,
}

impl Queue {
    pub fn new(modules: Arc<Modules>) -> DriverResult<Self> {
        let mut handle = Handle::default();
        let context = &modules.context;
        // SAFETY: `call` makes the context current, and the result goes through a reference.
        context.call(|api| unsafe { (api.cuStreamCreate)(&mut handle, api::NON_BLOCKING) })?;
        Ok(Self { modules, handle })
    }

    fn call(&self, call: impl FnOnce(&Api) -> Status) -> DriverResult {
        self.modules.context.call(call)
    }

    fn starts_early(&self, command: &Command) -> bool {
        self.modules.functions[command.kernel].1.starts_early
    }

    /// A command's function, its geometry, and the address of each of its parameters.
    fn describe(&self, command: &Command) -> (Handle, Geometry, SmallVec<[*const c_void; 24]>) {
        let Command { kernel, blocks, status, ticket, buffers, dims, .. } = command;
        let (function, block) = self.modules.functions[*kernel];
        let words =
            [&status.address, ticket].into_iter().chain(buffers.iter().map(|span| &span.address));
        let sizes = dims.iter().map(|dim| std::ptr::from_ref(dim).cast());
        let geometry = Geometry {
            grid: [*blocks, 1, 1],
            block: [block.threads, 1, 1],
            shared_bytes: block.shared_bytes,
        };
        (
            function,
            geometry,
            words.map(|word| std::ptr::from_ref(word).cast()).chain(sizes).collect(),
        )
    }

    /// Adds `commands` to `graph` as a chain of kernel nodes. Stream capture would be simpler, but
    /// another library's calls could invalidate it.
    fn chain(&self, api: &Api, graph: Handle, commands: &[Command]) -> Result<(), Status> {
        let mut last = None;
        commands.iter().try_for_each(|command| {
            let ((function, geometry, parameters), mut node) =
                (self.describe(command), Handle::default());
            let kernel =
                KernelNode { function, geometry, parameters: parameters.as_ptr(), unused: [0; 3] };
            let overlap = api.cuGraphAddDependencies_v2.filter(|_| self.starts_early(command));
            let after = if overlap.is_some() { &[] } else { last.as_slice() };
            let first = after.first().map_or(std::ptr::null(), std::ptr::from_ref);
            // SAFETY: the kernel's parameters are valid for the reasons given in `launch`, and the
            // driver copies them. Both nodes of a dependency belong to `graph`.
            unsafe {
                (api.cuGraphAddKernelNode_v2)(&mut node, graph, first, after.len(), &kernel)
                    .result()?;
                match overlap.zip(last.replace(node)) {
                    Some((connect, last)) => {
                        connect(graph, &last, &node, &api::OVERLAPPING_EDGE, 1).result()
                    }
                    None => Ok(()),
                }
            }
        })
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: `new` created the stream, and this is its last use. The driver lets queued work
        // finish.
        _ = self.call(|api| unsafe { (api.cuStreamDestroy_v2)(self.handle) });
    }
}

impl Stream for Arc<Queue> {
    unsafe fn upload(&mut self, to: Span, from: &[u8]) -> DriverResult {
        let from = &from[..to.len];
        // SAFETY: `from` was cut to the length of `to`, and the caller keeps it until the next
        // wait.
        self.call(|api| unsafe {
            (api.cuMemcpyHtoDAsync_v2)(to.address, from.as_ptr(), to.len, self.handle)
        })
    }

    fn download(&mut self, from: Span, to: &mut [u8]) -> DriverResult {
        self.modules.context.download_on(self.handle, from, to)
    }

    fn copy(&mut self, to: Span, from: Span) -> DriverResult {
        // SAFETY: both spans are device memory that the session keeps alive, and the shorter sets
        // the length.
        self.call(|api| unsafe {
            (api.cuMemcpyAsync)(to.address, from.address, to.len.min(from.len), self.handle)
        })
    }

    fn launch(&mut self, commands: &[Command]) -> DriverResult {
        let one = |api: &Api, command| {
            let (function, geometry, parameters) = self.describe(command);
            let (attributes, attribute_count) =
                (&raw const api::OVERLAPPING_LAUNCH, self.starts_early(command).into());
            let launch = Launch { geometry, stream: self.handle, attributes, attribute_count };
            // SAFETY: the kernel needs the parameters and buffer sizes that its step states. The
            // plan ensures them, and `Modules::load` requires the steps to describe the kernels.
            // The driver copies the parameters before it returns.
            unsafe {
                (api.cuLaunchKernelEx)(&launch, function, parameters.as_ptr(), std::ptr::null())
            }
            .result()
        };
        if commands.is_empty() {
            return Ok(());
        }
        self.modules.context.enter(|api| commands.iter().try_for_each(|command| one(api, command)))
    }

    fn record(&mut self, commands: &[Command]) -> DriverResult<Replay> {
        let (mut graph, mut handle) = Default::default();
        // SAFETY: each call gets the graph that the first one created. It is destroyed last, which
        // its instance survives.
        self.modules.context.enter(|api| unsafe {
            (api.cuGraphCreate)(&mut graph, 0).result()?;
            let made = self.chain(api, graph, commands);
            let made = made
                .and_then(|()| (api.cuGraphInstantiateWithFlags)(&mut handle, graph, 0).result());
            _ = (api.cuGraphDestroy)(graph);
            made
        })?;
        let graph = Graph { queue: self.clone(), handle };
        Ok(Box::new(move || graph.launch()))
    }

    fn wait(&mut self) -> DriverResult {
        // SAFETY: the handle is valid, since the stream is destroyed only when the queue is
        // dropped.
        self.call(|api| unsafe { (api.cuStreamSynchronize)(self.handle) })
    }
}

impl Graph {
    fn launch(&self) -> DriverResult {
        // SAFETY: the graph's addresses must be live. A session replays it only for commands equal
        // to the recorded ones, whose buffers it holds.
        self.queue.call(|api| unsafe { (api.cuGraphLaunch)(self.handle, self.queue.handle) })
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: `record` created the instance, and this is its last use. The driver lets a launch
        // finish.
        _ = self.queue.call(|api| unsafe { (api.cuGraphExecDestroy)(self.handle) });
    }
}
