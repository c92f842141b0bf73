//! Executes one call of a program: binds its symbols, plans each segment, and runs the steps in
//! order.

mod bodies;
mod device;
mod frame;
mod guarded;
mod host;
mod in_place;
mod pipelines;
mod rows;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use anyshape_core::dim::Env;
use anyshape_core::{Tensor, TensorError};
use anyshape_program::run::{self, RunError};
use anyshape_program::{Launch, Slot, Step, Storage, View};
use smallvec::SmallVec;

use self::frame::Frame;
pub use self::host::CpuExecutor;
pub use self::rows::Joining;
use crate::call_numbers::CallNumbers;
use crate::cuda::Session;
use crate::memory::Workspace;
use crate::plan::{LaunchPlan, Plan};
use crate::program::{Event, Program};
use crate::segment::{Segment, SegmentedProcedure, is_needed};
use crate::sink::{Delivered, Sink};

pub struct Call<'p, 's> {
    pub program: &'p Program,
    pub executor: Executor<'p, 's>,
    pub call_numbers: CallNumbers,
    /// The bytes of the tensors of enclosing frames.
    pub held: usize,
    /// Receives the timing of each launch, when profiling.
    pub events: Option<&'p mut Vec<Event>>,
}

/// The processor that runs a call's kernels, with the call's working memory.
pub enum Executor<'p, 's> {
    Cpu(CpuExecutor<'p>, &'p mut Workspace),
    Gpu(&'p mut Session<'s>),
}

impl Call<'_, '_> {
    /// Runs a program's top-level procedure, and delivers each output to its sink.
    pub fn run_main(
        &mut self,
        segmented: &SegmentedProcedure,
        inputs: &[Tensor],
        sinks: &[Sink<'_>],
    ) -> Result<Vec<Delivered>, RunError> {
        let frame = self.run(segmented, &[], inputs, sinks)?;
        if let Executor::Gpu(session) = &mut self.executor {
            session.wait()?;
        }
        let procedure = &segmented.procedure;
        let deliver = |(position, sink): (usize, &Sink<'_>)| {
            let (name, view) = &procedure.outputs[position];
            let dropped = procedure.dropped_axes.iter().find(|(output, _)| *output == position);
            let output = || {
                let count = dropped.map(|(_, count)| count);
                run::drop_axes(name, self.view(&frame, view)?, count, &frame.syms)
            };
            match sink {
                Sink::Skip => Ok(Delivered::Skipped),
                Sink::InPlace if let Executor::Gpu(_) = self.executor => {
                    Ok(Delivered::Tensor(output()?))
                }
                Sink::Tensor | Sink::InPlace => Ok(Delivered::Tensor(output()?.detached()?)),
                Sink::Into(buffer) => buffer.fill(name, &output()?.to_host()?),
            }
        };
        sinks.iter().enumerate().map(deliver).collect()
    }

    /// Runs `segmented`. `outer` holds the symbol values of the enclosing procedure, if there is one.
    fn run<'r>(
        &mut self,
        segmented: &'r SegmentedProcedure,
        outer: &[i64],
        inputs: &'r [Tensor],
        sinks: &'r [Sink<'r>],
    ) -> Result<Frame<'r>, RunError> {
        run::proceed()?;
        let procedure = &segmented.procedure;
        let mut syms = Vec::with_capacity(procedure.signature.symbols.len());
        syms.extend_from_slice(&outer[..procedure.inherited]);
        procedure.signature.accept(&mut syms, inputs)?;
        let inputs = self.executor.place_all(inputs)?;
        let mut scalar =
            |number: i64| self.executor.place(&Tensor::scalar(number.into())).map(Some);
        let numbered = |storage: &Storage| match storage {
            Storage::CallNumber => scalar(self.call_numbers.call),
            Storage::Seed => scalar(self.call_numbers.seed()),
            _ => Ok(None),
        };
        let tensors: Vec<_> = procedure.slots.iter().map(numbered).collect::<Result<_, _>>()?;
        let addresses = vec![std::ptr::null_mut(); tensors.len()];
        let wanted = || (0..sinks.len()).filter(|&output| !matches!(sinks[output], Sink::Skip));
        let needed = (wanted().count() < sinks.len()).then(|| segmented.needed_for(wanted()));
        let mut frame =
            Frame { segmented, inputs, sinks, needed, syms, tensors, addresses, held: 0 };

        for segment in &segmented.segments {
            segment.define_symbols(&procedure.signature, &mut frame.syms)?;
            let plan = self.plan(&frame, segment)?;
            self.make_room(frame.held + plan.owned_bytes, plan.bytes)?;
            match &mut self.executor {
                Executor::Cpu(host, workspace) => {
                    let (host, workspace) = (*host, workspace.reserve(plan.bytes)?);
                    let launch = |call: &mut Self,
                                  frame: &mut Frame<'_>,
                                  (_, launch): (usize, &Launch),
                                  planned: &LaunchPlan| {
                        call.launch(host, frame, launch, planned, workspace)
                    };
                    let (first, mut done) = (segment.steps.start, 0);
                    for pipeline in &plan.pipelines {
                        let Range { start, end } = pipeline.launches;
                        self.each_launch(
                            &mut frame,
                            first + done,
                            &plan.launches[done..start],
                            launch,
                        )?;
                        let planned = &plan.launches[start..end];
                        self.run_pipeline(
                            host,
                            &mut frame,
                            (first + start, planned),
                            pipeline,
                            workspace,
                        )?;
                        done = end;
                    }
                    self.each_launch(&mut frame, first + done, &plan.launches[done..], launch)?
                }
                Executor::Gpu(_) => self.run_on_device(&mut frame, segment, &plan)?,
            }
            match procedure.steps.get(segment.steps.end) {
                Some(Step::Bind(slot)) => {
                    let tensor = frame.tensor(self.program, *slot).expect("what is bound is owned");
                    let value = self.executor.fetch(tensor)?.get(0);
                    frame.syms.push(value.to_int() as i64);
                }
                Some(Step::Call(call)) => {
                    if frame.needed.as_ref().is_none_or(|needed| is_needed(call, needed)) {
                        let around = self.held;
                        self.held += frame.held;
                        self.call_bodies(&mut frame, call, &segment.bodies)?;
                        self.held = around;
                    }
                }
                _ => break,
            }
            frame.release(segment.steps.end);
        }
        Ok(frame)
    }

    /// Fails if tensors of `owned` more bytes and a workspace of `bytes` would exceed the memory limit. On a
    /// GPU, the driver sets the limit instead.
    fn make_room(&mut self, owned: usize, bytes: usize) -> Result<(), TensorError> {
        let Executor::Cpu(_, workspace) = &mut self.executor else { return Ok(()) };
        let with = |workspace: usize| self.program.account.make_room(self.held + owned + workspace);
        with(bytes.max(workspace.used())).or_else(|_| {
            workspace.shrink_to(bytes);
            with(bytes)
        })
    }

    fn plan(&self, frame: &Frame<'_>, segment: &Segment) -> Result<Arc<Plan>, RunError> {
        let (threads, values) = (self.program.threads(), segment.symbols.iter());
        let signature: SmallVec<[i64; 8]> =
            values.map(|sym| frame.syms[sym.get()]).chain([threads as i64]).collect();
        if let Some(plan) = segment.plans.get(&signature) {
            self.program.plan_hits.fetch_add(1, Relaxed);
            return Ok(plan);
        }
        self.program.plan_misses.fetch_add(1, Relaxed);
        let plan = Plan::new(frame.segmented, segment, &frame.syms, threads)?;
        Ok(segment.plans.insert(signature.into_vec(), Arc::new(plan)))
    }

    /// Calls `run` for each needed launch of those that are `planned` from step `first` on, with its step's position.
    fn each_launch(
        &mut self,
        frame: &mut Frame<'_>,
        first: usize,
        planned: &[LaunchPlan],
        mut run: impl FnMut(
            &mut Self,
            &mut Frame<'_>,
            (usize, &Launch),
            &LaunchPlan,
        ) -> Result<(), RunError>,
    ) -> Result<(), RunError> {
        for (position, planned) in (first..).zip(planned) {
            if let Step::Launch(launch) = &frame.segmented.procedure.steps[position]
                && frame.needs(launch)
            {
                let start = self.events.is_some().then(Instant::now);
                run(self, frame, (position, launch), planned)?;
                if let Some((events, start)) = self.events.as_mut().zip(start) {
                    events.push(event(launch, planned, start..Instant::now(), &frame.syms));
                }
            }
            frame.release(position);
        }
        Ok(())
    }

    fn address(&self, frame: &Frame<'_>, slot: Slot) -> *mut u8 {
        frame.tensor(self.program, slot).map_or(frame.addresses[slot.get()], Tensor::start)
    }

    fn view(&self, frame: &Frame<'_>, view: &View) -> Result<Tensor, RunError> {
        let tensor = frame.tensor(self.program, view.slot).expect("what leaves a segment is owned");
        let (env, declared) = (Env::new(&frame.syms), &view.ty.shape);
        let sizes = tensor.shape().iter().map(|&size| Some(size as i64));
        if declared.iter().map(|size| size.eval(env)).eq(sizes) {
            return Ok(tensor.clone());
        }
        Ok(tensor.reshaped(&run::sizes(declared, &frame.syms)?)?)
    }
}

fn event(launch: &Launch, planned: &LaunchPlan, time: Range<Instant>, syms: &[i64]) -> Event {
    let about = &launch.about;
    let [flops, bytes] =
        [&about.flops, &about.bytes].map(|dim| dim.eval(Env::new(syms)).unwrap_or(0));
    Event {
        launch: about.number,
        variant: planned.variant,
        threads: planned.threads,
        time,
        flops,
        bytes,
    }
}
