//! Runs a [pipeline](crate::pipeline) on the CPU.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use anyshape_program::run::RunError;
use anyshape_program::{Launch, Step};

use super::host::Addresses;
use super::{Call, CpuExecutor, Frame, event};
use crate::pipeline::{Pipeline, Window};
use crate::plan::LaunchPlan;

/// A launch of a running pipeline.
struct Stage<'r> {
    launch: &'r Launch,
    planned: &'r LaunchPlan,
    /// Its inputs and outputs.
    buffers: Vec<Buffer<'r>>,
    /// The nanoseconds that all threads spent in it, when profiling.
    time: Option<AtomicU64>,
}

enum Buffer<'r> {
    Whole(*mut u8),
    Window(&'r Window),
}

/// What the threads of a pipeline share.
struct Running<'r> {
    host: CpuExecutor<'r>,
    pipeline: &'r Pipeline,
    stages: Vec<Stage<'r>>,
    syms: &'r [i64],
    workspace: *mut u8,
    failure: OnceLock<RunError>,
}

// SAFETY: sharing must cause no data race. Whole buffers are only read, apart from the last launch's outputs, of
// which its tasks write disjoint elements. Each thread has its own windows and scratch.
unsafe impl Sync for Running<'_> {}

impl Call<'_, '_> {
    /// Runs `pipeline`, whose launches are `planned` from step `first` on.
    pub(super) fn run_pipeline(
        &mut self,
        host: CpuExecutor<'_>,
        frame: &mut Frame<'_>,
        (first, planned): (usize, &[LaunchPlan]),
        pipeline: &Pipeline,
        workspace: *mut u8,
    ) -> Result<(), RunError> {
        let (steps, segmented) = (first..first + planned.len(), frame.segmented);
        let launches = segmented.procedure.steps[steps.clone()].iter().map(|step| {
            let Step::Launch(launch) = step else {
                unreachable!("a pipeline lies within a segment")
            };
            launch
        });
        let launches = launches.zip(planned);
        if let Some((last, planned)) =
            launches.clone().next_back().filter(|(last, _)| frame.needs(last))
        {
            self.place_outputs(frame, last, planned, workspace)?;
            let buffer = |&slot| {
                let window = pipeline.windows.iter().find(|it| it.slot == slot);
                window.map_or_else(|| Buffer::Whole(self.address(frame, slot)), Buffer::Window)
            };
            let stages = launches.map(|(launch, planned)| Stage {
                launch,
                planned,
                buffers: launch.inputs.iter().chain(&launch.outputs).map(buffer).collect(),
                time: self.events.is_some().then(AtomicU64::default),
            });
            let (host, failure) = (CpuExecutor { is_backwards: false, ..host }, OnceLock::new());
            let running = Running {
                host,
                pipeline,
                stages: stages.collect(),
                syms: &frame.syms,
                workspace,
                failure,
            };
            let (start, bands) = (Instant::now(), pipeline.tasks[0].len() as i64);
            let work =
                |thread, chunks: &mut dyn Iterator<Item = Range<i64>>| running.work(thread, chunks);
            host.spread([bands, pipeline.unchecked], pipeline.threads, &running.failure, &work)?;
            if let Some(events) = &mut self.events {
                // The launches took turns, so each gets its share of the time.
                let spent = |stage: &Stage<'_>| {
                    stage.time.as_ref().map_or(0, |it| it.load(Relaxed)) as f64 + 1.0
                };
                let (total, mut at) = (running.stages.iter().map(spent).sum::<f64>(), start);
                let elapsed = start.elapsed();
                for stage in &running.stages {
                    let time = at..at + elapsed.mul_f64(spent(stage) / total);
                    at = time.end;
                    events.push(event(stage.launch, stage.planned, time, running.syms));
                }
            }
        }
        steps.for_each(|step| frame.release(step));
        Ok(())
    }
}

impl Running<'_> {
    fn work(&self, thread: usize, chunks: &mut dyn Iterator<Item = Range<i64>>) {
        let (tasks, mut done, mut next) = (&self.pipeline.tasks, Vec::new(), None);
        for chunk in chunks {
            let (mut start, end) = (chunk.start as usize, chunk.end as usize);
            if next.replace(end) != Some(start) {
                // The windows are filled by going through the bands before, with only the tasks that this one needs.
                done = Vec::from_iter(tasks.iter().map(|bands| bands[start].start));
                let first = |(bands, &done): (&Vec<Range<i64>>, _)| {
                    bands.partition_point(|it| it.end <= done)
                };
                start = tasks.iter().zip(&done).map(first).fold(start, usize::min);
            }
            for band in (start..end).take_while(|_| self.failure.get().is_none()) {
                self.slide(thread, band);
                for ((stage, bands), done) in self.stages.iter().zip(tasks).zip(&mut done) {
                    if *done < bands[band].end {
                        self.run(
                            stage,
                            thread,
                            band,
                            std::mem::replace(done, bands[band].end)..bands[band].end,
                        );
                    }
                }
            }
        }
    }

    fn start_of(&self, window: &Window, thread: usize) -> *mut u8 {
        let windows = self.stages[0].planned.outputs[0].offset;
        self.workspace.wrapping_add(windows + thread * self.pipeline.bytes + window.offset)
    }

    /// Moves to the start of each window what `band` still reads of the band before.
    fn slide(&self, thread: usize, band: usize) {
        for window in self.pipeline.windows.iter().filter(|_| band > 0) {
            let (old, new, start) =
                (&window.held[band - 1], &window.held[band], self.start_of(window, thread));
            if old.contains(&new.start) {
                // SAFETY: both ranges lie within what the window held, and only this thread uses it.
                unsafe { start.copy_from(start.add(new.start - old.start), old.end - new.start) };
            }
        }
    }

    fn run(&self, stage: &Stage<'_>, thread: usize, band: usize, tasks: Range<i64>) {
        let Stage { launch, planned, buffers, time } = stage;
        let buffers = buffers.iter().map(|buffer| match *buffer {
            Buffer::Whole(start) => start,
            Buffer::Window(window) => {
                self.start_of(window, thread).wrapping_sub(window.held[band].start)
            }
        });
        let own = self.workspace.wrapping_add(thread * planned.scratch_stride);
        let buffers: Addresses =
            buffers.chain(planned.scratch.iter().map(|it| own.wrapping_add(it.start))).collect();
        let start = time.as_ref().map(|time| (time, Instant::now()));
        // SAFETY: the plan has checked the guards. These tasks touch only what the windows hold for this band, and no
        // other thread runs this band of the last launch.
        unsafe {
            self.host.run_tasks((launch, planned), self.syms, &buffers, tasks, &self.failure)
        };
        start.inspect(|(time, start)| {
            _ = time.fetch_add(start.elapsed().as_nanos() as u64, Relaxed)
        });
    }
}
