//! Fuses layers whose intermediate values exceed the cache, by running them depth first.
//!
//! A pipeline is a run of launches in which only the last one's results outlive it. Its tasks are cut into
//! bands. For each band, a thread runs just the tasks of the earlier launches that the band needs, and each
//! intermediate buffer is only a window, which slides along. A kernel gets the address at which the whole buffer
//! would start, so its code and its results are the same as without a pipeline.

use std::ops::{Range, RangeInclusive};

use anyshape_core::AlignedBytes;
use anyshape_core::dim::Env;
use anyshape_program::{Launch, RangeMap, Slot, Storage};

use crate::plan::{LaunchPlan, WORK_PER_CHECK, launches_of};
use crate::segment::{Segment, SegmentedProcedure};
use crate::test_modes::Pipelines;

/// A buffer stays whole if it has fewer bytes than this for each thread, since it stays in the cache.
const CACHED_BYTES: i64 = 3 << 20;

/// The threads beyond this many add no cache that counts.
const CACHING_THREADS: i64 = 6;

/// The least that a band adds to the largest window, and the most that it adds to all.
const BAND_BYTES: RangeInclusive<i64> = 256 << 10..=8 << 20;

/// It bounds the time that a plan takes.
const MAX_BANDS: i64 = 1024;

/// At most one part in this many of the work may be repeated where threads meet.
const REPEATED_SHARE: i64 = 16;

/// The plan of a pipeline. Bands are its tasks.
pub struct Pipeline {
    /// Its launches, among those of the segment.
    pub launches: Range<usize>,
    /// For each launch and band, the tasks that the band depends on.
    pub tasks: Vec<Vec<Range<i64>>>,
    pub windows: Vec<Window>,
    /// The bytes of one thread's windows.
    pub bytes: usize,
    pub threads: usize,
    /// The most bands that a thread runs between two checks for cancellation.
    pub unchecked: i64,
}

/// The memory that holds a part of an intermediate buffer.
pub struct Window {
    pub slot: Slot,
    /// Its offset among a thread's windows.
    pub offset: usize,
    /// For each band, the bytes of the buffer that it holds.
    pub held: Vec<Range<usize>>,
}

/// The bytes of a buffer that ranges of a kernel's tasks touch.
struct Bounds(Vec<Vec<RangeMap<i64>>>);

impl Bounds {
    fn start(&self, task: i64) -> i64 {
        let of = |maps: &Vec<RangeMap<i64>>| maps.iter().fold(task, |at, map| map.start(at));
        self.0.iter().map(of).min().unwrap_or(0)
    }

    fn end(&self, task: i64) -> i64 {
        let of = |maps: &Vec<RangeMap<i64>>| maps.iter().fold(task, |at, map| map.end(at));
        self.0.iter().map(of).max().unwrap_or(0)
    }
}

/// A launch of a pipeline. Stages are numbered from the last launch back.
struct Stage {
    tasks: i64,
    work: i64,
    /// Its outputs, unless it is the last launch.
    links: Vec<Link>,
}

/// An intermediate buffer.
struct Link {
    slot: Slot,
    bytes: i64,
    written: Bounds,
    /// The number of each stage that reads it, and what that reads.
    readers: Vec<(usize, Bounds)>,
}

impl Link {
    /// The bytes that its readers touch in the tasks that `tasks` gives for each stage.
    fn read(&self, tasks: impl Fn(usize) -> Range<i64>) -> Range<i64> {
        let each = self
            .readers
            .iter()
            .map(|(stage, it)| it.start(tasks(*stage).start)..it.end(tasks(*stage).end));
        each.reduce(hull).expect("a link has a reader")
    }
}

fn hull(a: Range<i64>, b: Range<i64>) -> Range<i64> {
    a.start.min(b.start)..a.end.max(b.end)
}

/// The first number within `range` that passes `test`, or else its end. All that follow must pass too.
fn first(mut range: Range<i64>, test: impl Fn(i64) -> bool) -> i64 {
    while !range.is_empty() {
        let middle = range.start.midpoint(range.end);
        range = if test(middle) { range.start..middle } else { middle + 1..range.end };
    }
    range.start
}

impl Stage {
    /// Its tasks that write what the later stages read in the tasks that `tasks` gives for each.
    fn needed(&self, tasks: impl Fn(usize) -> Range<i64>) -> Range<i64> {
        let writers = |link: &Link| {
            let (read, written) = (link.read(&tasks), &link.written);
            first(0..self.tasks, |task| written.end(task + 1) > read.start)
                ..first(0..self.tasks, |task| written.start(task) >= read.end)
        };
        self.links.iter().map(writers).reduce(hull).expect("a launch has an output")
    }
}

/// Finds the pipelines of a segment at one shape signature.
pub struct Planner<'p> {
    segmented: &'p SegmentedProcedure,
    first_step: usize,
    launches: Vec<(&'p Launch, &'p LaunchPlan)>,
    syms: &'p [i64],
    threads: usize,
    is_forced: bool,
}

impl<'p> Planner<'p> {
    pub fn pipelines(
        (segmented, segment): (&'p SegmentedProcedure, &Segment),
        planned: &'p [LaunchPlan],
        syms: &'p [i64],
        threads: usize,
    ) -> Vec<Pipeline> {
        let (mode, first_step) = (Pipelines::mode(), segment.steps.start);
        let launches = launches_of(&segmented.procedure, segment).zip(planned).collect();
        let planner = Self {
            segmented,
            first_step,
            launches,
            syms,
            threads,
            is_forced: mode == Pipelines::All,
        };
        let (mut all, mut end) =
            (Vec::new(), if mode == Pipelines::None { 0 } else { planned.len() });
        while end > 1 {
            let found = planner.ending_at(end - 1);
            end = found.as_ref().map_or(end - 1, |it| it.launches.start);
            all.extend(found);
        }
        all.reverse();
        all
    }

    fn env<'e>(&'e self, indices: &'e [i64; 2]) -> Env<'e> {
        Env { syms: self.syms, indices }
    }

    /// What launch `number` touches of its buffer at `position`, if that is known.
    fn bounds(&self, number: usize, position: usize) -> Option<Bounds> {
        let ((launch, planned), indices) = (self.launches[number], [self.threads as i64, 0]);
        let accesses =
            launch.variants[planned.variant].accesses.iter().filter(|it| it.buffer == position);
        let eval = |map: &RangeMap| map.eval(|dim| dim.eval(self.env(&indices)));
        let all: Vec<_> =
            accesses.map(|it| it.maps.iter().map(eval).collect()).collect::<Option<_>>()?;
        (planned.tasks > 0 && !all.is_empty()).then_some(Bounds(all))
    }

    /// The bytes of output `position` of launch `number`, if it lies in the workspace.
    fn bytes(&self, number: usize, position: usize) -> Option<i64> {
        let (launch, planned) = self.launches[number];
        let slot = launch.outputs[position].get();
        let Storage::Computed(ty) = &self.segmented.procedure.slots[slot] else { return None };
        let count = planned.outputs[position].shape.iter().product::<usize>();
        (!self.segmented.owned[slot]).then_some((count * ty.dtype.size()) as i64)
    }

    /// An output of launch `number`, if only that writes it, and only the launches up to `last` read it.
    fn link(&self, number: usize, position: usize, last: usize) -> Option<Link> {
        let (launch, bytes) = (self.launches[number].0, self.bytes(number, position)?);
        let slot = launch.outputs[position];
        let mut last_uses = self.segmented.last_uses[self.first_step..][number + 1..=last].iter();
        if !last_uses.any(|slots| slots.contains(&slot)) || self.segmented.writers[slot.get()] > 1 {
            return None;
        }
        let mut readers = Vec::new();
        for reader in number + 1..=last {
            for (at, _) in
                self.launches[reader].0.inputs.iter().enumerate().filter(|(_, it)| **it == slot)
            {
                readers.push((last - reader, self.bounds(reader, at)?));
            }
        }
        Some(Link {
            slot,
            bytes,
            written: self.bounds(number, launch.inputs.len() + position)?,
            readers,
        })
    }

    fn stage(&self, number: usize, links: Vec<Link>) -> Stage {
        let planned = self.launches[number].1;
        Stage { tasks: planned.tasks, work: planned.work, links }
    }

    /// The longest pipeline that pays and ends with launch `last`.
    fn ending_at(&self, last: usize) -> Option<Pipeline> {
        let (threads, mut stages) = (self.threads as i64, vec![self.stage(last, Vec::new())]);
        // If two threads meet at this task, both run the tasks in `shared` of each stage. The middle would often
        // lie between two images.
        let seam = stages[0].tasks * 3 / 7;
        let (mut shared, mut repeated, mut work) =
            (Vec::from_iter(Some(seam..seam)), 0, stages[0].work);
        let (mut largest, mut total, mut bands) = (0, 0, stages[0].tasks.min(MAX_BANDS));
        for number in (0..last).rev() {
            let outputs = 0..self.launches[number].0.outputs.len();
            let bytes: i64 = outputs.clone().filter_map(|at| self.bytes(number, at)).sum();
            // A pipeline starts best after a small buffer.
            if !self.is_forced
                && bytes < (CACHED_BYTES * threads.min(CACHING_THREADS)).max(largest / 2)
            {
                break;
            }
            let Some(links) = outputs.map(|at| self.link(number, at, last)).collect() else {
                break;
            };
            let stage = self.stage(number, links);
            let own = stage.needed(|later| shared[later].clone());
            if !self.is_forced {
                // Each band moves what its window keeps of the band before, so it should add more than that.
                let kept = |link: &Link| {
                    let read = link.read(|later| shared[later].end..shared[later].end);
                    (link.written.end(own.end) - read.start).max(0)
                };
                let band = (2 * stage.links.iter().map(kept).sum::<i64>()).max(*BAND_BYTES.start());
                let fewer = if bytes >= largest { bands.min(bytes / band) } else { bands };
                repeated += stage.work / stage.tasks * (own.end - own.start).max(0);
                (work, total) = (work.saturating_add(stage.work), total + bytes);
                // A thread that steals makes one more seam.
                let seams = 2 * (threads - 1);
                if fewer < 4 * threads
                    || total / fewer > *BAND_BYTES.end()
                    || repeated.saturating_mul(seams) > work / REPEATED_SHARE
                {
                    break;
                }
                (largest, bands) = (largest.max(bytes), fewer);
            }
            shared.push(own);
            stages.push(stage);
        }
        (stages.len() > 1).then(|| self.plan(last, &stages, bands))
    }

    fn plan(&self, last: usize, stages: &[Stage], bands: i64) -> Pipeline {
        // Tasks that read the same rows stay in one band, since they may share the work of gathering them.
        let (count, (_, read)) = (stages[0].tasks, &stages[1].links[0].readers[0]);
        let edge = |band: i64| match band * count / bands {
            task if band == bands => task,
            task => first(0..task, |earlier| read.start(earlier) >= read.start(task)),
        };
        let mut edges = Vec::from_iter((0..=bands).map(edge));
        edges.dedup();
        let mut tasks = vec![Vec::from_iter(edges.windows(2).map(|pair| pair[0]..pair[1]))];
        let bands = tasks[0].len();
        for stage in &stages[1..] {
            tasks.push(
                (0..bands).map(|band| stage.needed(|later| tasks[later][band].clone())).collect(),
            );
        }
        // What a thread runs of a stage for a band, if it has run the band before.
        let new = |stage: usize, band: usize| {
            let Range { start, end } = tasks[stage][band];
            band.checked_sub(1).map_or(start.min(end), |before| tasks[stage][before].end)..end
        };
        let (mut windows, mut bytes) = (Vec::new(), 0);
        for (number, link) in
            stages.iter().enumerate().flat_map(|(at, it)| it.links.iter().map(move |it| (at, it)))
        {
            let held = Vec::from_iter((0..bands).map(|band| {
                let own = new(number, band);
                let all = hull(
                    link.written.start(own.start)..link.written.end(own.end),
                    link.read(|it| new(it, band)),
                );
                let [start, end] =
                    [all.start, all.end.max(all.start)].map(|at| at.min(link.bytes) as usize);
                start - start % AlignedBytes::ALIGN..end
            }));
            let length = held.iter().map(Range::len).max().unwrap_or(0);
            windows.push(Window { slot: link.slot, offset: bytes, held });
            bytes += length.next_multiple_of(AlignedBytes::ALIGN);
        }
        tasks.reverse();
        let work = stages.iter().fold(0, |sum: i64, stage| sum.saturating_add(stage.work));
        Pipeline {
            launches: last + 1 - stages.len()..last + 1,
            tasks,
            windows,
            bytes,
            threads: self.threads.min(bands),
            unchecked: (bands as i64 / (work / WORK_PER_CHECK).max(1)).max(1),
        }
    }
}
