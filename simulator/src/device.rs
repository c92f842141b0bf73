//! The simulator's implementation of the runtime's GPU driver traits.
//!
//! Its memory tracks which bytes have been written, and its launches run in [`simulate`]. A stream
//! defers its work until it is waited for, so that a missing wait gives a wrong result.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyshape_core::TensorError;
use anyshape_loops::Nest;
use anyshape_program::{WIDEST_ACCESS, kernel_symbol};
use anyshape_runtime::unstable::Image;
use anyshape_runtime::unstable::driver::{
    Command, Driver, DriverResult, Kernels, Replay, Span, Stream, VirtualGpu,
};
use anyshape_targets::Gpu;

use crate::{Byte, simulate};

/// The bytes of simulated memory. Each takes two bytes of the host's.
const CAPACITY: usize = 4 << 30;

/// A program's kernels as the simulator runs them: loop nests in place of PTX.
#[derive(Clone)]
pub struct SimulatedKernels {
    /// The architecture to simulate.
    pub gpu: Gpu,
    /// Each kernel's loop nest, indexed by the kernel's number.
    pub nests: Vec<Nest>,
}

impl SimulatedKernels {
    /// The kernels of `image`, if it was compiled for the simulator.
    pub fn of(image: &Image) -> Option<&Self> {
        (image.simulated.as_deref()? as &dyn Any).downcast_ref()
    }
}

impl VirtualGpu for SimulatedKernels {
    fn open(&self) -> (Arc<dyn Kernels>, Arc<dyn Driver>) {
        let device = Arc::new(Simulator { kernels: self.clone(), heap: Mutex::default() });
        (device.clone(), device)
    }
}

struct Simulator {
    kernels: SimulatedKernels,
    heap: Mutex<Heap>,
}

#[derive(Default)]
struct Heap {
    /// The allocations by address. No address is reused, so a use after free is always found.
    blocks: BTreeMap<u64, Vec<Byte>>,
    end: u64,
    used: usize,
}

#[derive(Clone)]
struct Queue {
    simulator: Arc<Simulator>,
    pending: Arc<Mutex<Vec<Work>>>,
}

enum Work {
    Upload(Span, Vec<u8>),
    Copy { to: Span, from: Span },
    Launch(Vec<Command>),
}

fn fault(what: impl std::fmt::Display) -> TensorError {
    TensorError::Device(format!("the simulator found a bug in anyshape: {what}"))
}

impl Heap {
    fn bytes(&self, span: Span) -> DriverResult<&[Byte]> {
        let within = |(start, block): (&u64, _)| {
            let block: &Vec<Byte> = block;
            block.get((span.address - start) as usize..)?.get(..span.len)
        };
        let found = self.blocks.range(..=span.address).next_back().and_then(within);
        found.ok_or_else(|| fault(format!("{span:?} is not allocated")))
    }

    fn read(&self, from: Span, to: &mut [u8]) -> DriverResult {
        for (position, (to, from)) in to.iter_mut().zip(self.bytes(from)?).enumerate() {
            *to = from
                .get()
                .ok_or_else(|| fault(format!("nothing wrote byte {position} of a result")))?;
        }
        Ok(())
    }

    fn write(&self, to: Span, from: &[u8]) -> DriverResult {
        self.bytes(to)?.iter().zip(from).for_each(|(to, &from)| to.set(Some(from)));
        Ok(())
    }
}

impl Simulator {
    fn heap(&self) -> MutexGuard<'_, Heap> {
        self.heap.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn run(&self, command: &Command) -> DriverResult {
        let (heap, Command { kernel, blocks, status, ticket, buffers, fresh, dims }) =
            (self.heap(), command);
        let in_kernel = |why: String| fault(format!("in {}, {why}", kernel_symbol(*kernel)));
        if let Some(n) = buffers.iter().position(|span| span.address % WIDEST_ACCESS as u64 != 0) {
            return Err(in_kernel(format!("buffer {n} is misaligned")));
        }
        let buffers: Vec<_> =
            buffers.iter().map(|&span| heap.bytes(span)).collect::<DriverResult<_>>()?;
        buffers.iter().rev().take(*fresh).copied().flatten().for_each(|byte| byte.set(None));
        let failure = simulate(
            &self.kernels.nests[*kernel],
            self.kernels.gpu,
            &buffers,
            dims,
            (*blocks).into(),
        )
        .map_err(in_kernel)?;
        let mut earlier = [0; 8];
        heap.read(*status, &mut earlier)?;
        match failure.filter(|_| earlier == [0; 8]) {
            Some((code, detail)) => heap.write(
                *status,
                &[(ticket + u64::from(code)).to_le_bytes(), detail.to_le_bytes()].concat(),
            ),
            None => Ok(()),
        }
    }
}

impl Driver for Simulator {
    fn allocate(&self, len: usize) -> DriverResult<Span> {
        let mut heap = self.heap();
        if len > CAPACITY - heap.used {
            return Err(TensorError::DeviceMemory(len));
        }
        let address = (heap.end + 1).next_multiple_of(256);
        (heap.end, heap.used) = (address + len as u64, heap.used + len);
        heap.blocks.insert(address, vec![Byte::default(); len]);
        Ok(Span { address, len })
    }

    fn free(&self, memory: Span) {
        let mut heap = self.heap();
        heap.used -= heap.blocks.remove(&memory.address).expect("it is freed once").len();
    }

    fn download(&self, from: Span, to: &mut [u8]) -> DriverResult {
        self.heap().read(from, to)
    }

    fn wait(&self) -> DriverResult {
        Ok(())
    }

    fn number(&self) -> Option<usize> {
        None
    }
}

impl Kernels for Simulator {
    fn stream(self: Arc<Self>) -> DriverResult<Box<dyn Stream>> {
        Ok(Box::new(Queue { simulator: self, pending: Arc::default() }))
    }
}

impl Queue {
    fn pending(&self) -> MutexGuard<'_, Vec<Work>> {
        self.pending.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn push(&self, work: Work) -> DriverResult {
        self.pending().push(work);
        Ok(())
    }
}

impl Stream for Queue {
    unsafe fn upload(&mut self, to: Span, from: &[u8]) -> DriverResult {
        self.push(Work::Upload(to, from.to_vec()))
    }

    fn download(&mut self, from: Span, to: &mut [u8]) -> DriverResult {
        self.wait().and_then(|()| self.simulator.download(from, to))
    }

    fn copy(&mut self, to: Span, from: Span) -> DriverResult {
        self.push(Work::Copy { to, from })
    }

    fn launch(&mut self, commands: &[Command]) -> DriverResult {
        self.push(Work::Launch(commands.to_vec()))
    }

    fn record(&mut self, commands: &[Command]) -> DriverResult<Replay> {
        let (mut stream, commands) = (self.clone(), commands.to_vec());
        Ok(Box::new(move || stream.launch(&commands)))
    }

    fn wait(&mut self) -> DriverResult {
        self.pending().drain(..).try_for_each(|work| match work {
            Work::Upload(to, bytes) => self.simulator.heap().write(to, &bytes),
            Work::Copy { to, from } => {
                let (heap, mut bytes) = (self.simulator.heap(), vec![0; from.len]);
                heap.read(from, &mut bytes).and_then(|()| heap.write(to, &bytes))
            }
            Work::Launch(commands) => {
                commands.iter().try_for_each(|command| self.simulator.run(command))
            }
        })
    }
}
