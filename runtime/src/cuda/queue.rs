//! A stream of the driver's, and the graphs that are launched on it.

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
        // SAFETY: it writes one handle.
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

    /// Adds the commands to `graph` as a chain. A capture would do the same, but another library
    /// could spoil it meanwhile.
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
            // SAFETY: as for a launch, and the nodes are the graph's.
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
        // SAFETY: it was created once. The driver lets queued work finish.
        _ = self.call(|api| unsafe { (api.cuStreamDestroy_v2)(self.handle) });
    }
}

impl Stream for Arc<Queue> {
    unsafe fn upload(&mut self, to: Span, from: &[u8]) -> DriverResult {
        let from = &from[..to.len];
        // SAFETY: both have this length, and the caller keeps the source.
        self.call(|api| unsafe {
            (api.cuMemcpyHtoDAsync_v2)(to.address, from.as_ptr(), to.len, self.handle)
        })
    }

    fn download(&mut self, from: Span, to: &mut [u8]) -> DriverResult {
        self.modules.context.download_on(self.handle, from, to)
    }

    fn copy(&mut self, to: Span, from: Span) -> DriverResult {
        // SAFETY: both are that long.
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
            // SAFETY: `Modules::load` was promised that the steps describe the kernels, and the plan gave
            // each buffer the size that they state. The driver copies the parameters before it returns.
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
        // SAFETY: the graph is destroyed whatever happens, and its instance does not need it.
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
        // SAFETY: the stream is live.
        self.call(|api| unsafe { (api.cuStreamSynchronize)(self.handle) })
    }
}

impl Graph {
    fn launch(&self) -> DriverResult {
        // SAFETY: as for the commands that it was made from, which equal those of this call.
        self.queue.call(|api| unsafe { (api.cuGraphLaunch)(self.handle, self.queue.handle) })
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: it was made once. The driver lets a launch of it finish.
        _ = self.queue.call(|api| unsafe { (api.cuGraphExecDestroy)(self.handle) });
    }
}
