//! Execution plans. A plan holds all that follows from one set of symbol values (a shape
//! signature): the guards' results, and each launch's variant, buffer offsets and thread count.

use std::ops::Range;
use std::sync::Arc;

use anyshape_core::dim::{Atom, Env};
use anyshape_core::fork::Lock;
use anyshape_core::{AlignedBytes, DType, Dim, TensorError, TensorType};
use anyshape_program::run::{self, RunError, overflow};
use anyshape_program::{Launch, Procedure, Slot, Step, Storage};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::footprint::worst_case_layout;
use crate::memory::Regions;
use crate::pipeline::{Pipeline, Planner};
use crate::segment::{Segment, SegmentedProcedure};

/// The work that justifies one more thread: about a microsecond, several times a fork and join.
const WORK_PER_THREAD: i64 = 16_384;

/// The work of one thread between two checks for cancellation: about 10 milliseconds.
pub const WORK_PER_CHECK: i64 = 10_000 * WORK_PER_THREAD;

/// A segment keeps at most twice this many plans.
const GENERATION: usize = 256;

/// The plan of one segment for one shape signature.
pub struct Plan {
    /// The plan of each of the segment's launches.
    pub launches: Vec<LaunchPlan>,
    /// The runs of those launches that go band by band, in order.
    pub pipelines: Vec<Pipeline>,
    /// The bytes of workspace that the segment needs.
    pub bytes: usize,
    /// The peak bytes of the tensors that the segment allocates outside the workspace.
    pub owned_bytes: usize,
}

/// The plan of one launch for one shape signature.
#[derive(Default)]
pub struct LaunchPlan {
    pub variant: usize,
    pub dims: Vec<i64>,
    /// The number of tasks, which is 0 if there is nothing to write.
    pub tasks: i64,
    /// The tasks and the dims of each phase after the first.
    pub later: Vec<(i64, Vec<i64>)>,
    /// Roughly the number of scalar operations.
    pub work: i64,
    pub threads: usize,
    /// The most tasks that a thread runs between two checks for cancellation.
    pub unchecked: i64,
    pub outputs: SmallVec<[OutputPlan; 1]>,
    /// The first thread's ranges of the workspace.
    pub scratch: Vec<Range<usize>>,
    /// The distance to the next thread's scratch.
    pub scratch_stride: usize,
}

/// The plan of one output of a launch.
pub struct OutputPlan {
    pub shape: Vec<usize>,
    /// Its offset in the workspace, unless it is owned.
    pub offset: usize,
}

/// The bytes of a buffer, rounded up to whole cache lines so that no two buffers share one.
pub fn bytes_for(dtype: DType, shape: &[usize]) -> Result<usize, RunError> {
    let bytes =
        shape.iter().fold(dtype.size() as u128, |bytes, &n| bytes.saturating_mul(n as u128));
    // Far beyond any memory, and small enough that no sum of such sizes overflows.
    if bytes > 1 << 46 {
        return Err(TensorError::Memory(bytes).into());
    }
    Ok((bytes as usize).next_multiple_of(AlignedBytes::ALIGN))
}

impl Plan {
    pub fn new(
        segmented: &SegmentedProcedure,
        segment: &Segment,
        syms: &[i64],
        threads: usize,
    ) -> Result<Self, RunError> {
        let procedure = &segmented.procedure;
        segment.guards.iter().try_for_each(|guard| procedure.signature.check(guard, syms))?;
        let (mut launches, mut sizes) = (Vec::new(), Vec::new());
        for launch in launches_of(procedure, segment) {
            let planned = LaunchPlan::new(procedure, launch, syms, threads)?;
            for (&slot, output) in launch.outputs.iter().zip(&planned.outputs) {
                sizes.push(bytes_for(output_type(procedure, slot).dtype, &output.shape)?);
            }
            launches.push(planned);
        }
        let own = BufferLayout::new(segmented, segment, sizes.clone(), &[]);
        // Smaller buffers can fragment worse. Use the worst-case layout then, so that its bound
        // holds.
        let worst_case_layout = anyshape_core::fork::delayed(|| {
            segment.worst_case_layout.get_or_init(|| worst_case_layout(segmented, segment))
        });
        let mut layout = worst_case_layout
            .as_ref()
            .filter(|it| it.end < own.end && it.holds(&own))
            .unwrap_or(&own);
        let scratch_bytes =
            launches.iter().map(|planned| planned.scratch_stride).max().unwrap_or(0);
        let mut most_threads = launches.iter().map(|planned| planned.threads).max().unwrap_or(0);

        let mut pipelines = Planner::pipelines((segmented, segment), &launches, syms, threads);
        let piped = (!pipelines.is_empty())
            .then(|| BufferLayout::new(segmented, segment, sizes, &pipelines));
        if let Some(piped) = &piped {
            let threads = pipelines.iter().fold(most_threads, |most, it| it.threads.max(most));
            let total = |it: &BufferLayout, threads: usize| {
                it.end + it.owned_bytes + threads * scratch_bytes
            };
            let most = worst_case_layout.as_ref().map_or(usize::MAX, |it| total(it, most_threads));
            if total(piped, threads) <= most {
                (layout, most_threads) = (piped, threads);
            } else {
                pipelines.clear();
            }
        }
        let owned_bytes = if pipelines.is_empty() { &own } else { layout }.owned_bytes;
        let outputs = launches.iter_mut().flat_map(|planned| &mut planned.outputs);
        outputs.zip(&layout.offsets).for_each(|(output, at)| output.offset = *at);
        // A thread's scratch is at the same offset for every kernel, so it stays in that core's
        // cache.
        for planned in &mut launches {
            planned
                .scratch
                .iter_mut()
                .for_each(|at| *at = at.start + layout.end..at.end + layout.end);
            planned.scratch_stride = scratch_bytes;
        }
        let bytes = layout.end + most_threads * scratch_bytes;
        Ok(Self { launches, pipelines, bytes, owned_bytes })
    }
}

/// Each launch of `segment`.
pub fn launches_of<'p>(
    procedure: &'p Procedure,
    segment: &Segment,
) -> impl Iterator<Item = &'p Launch> + use<'p> {
    procedure.steps[segment.steps.clone()].iter().map(|step| {
        let Step::Launch(launch) = step else { unreachable!("a cut ends a segment") };
        launch
    })
}

/// The type of a slot that a launch writes.
pub fn output_type(procedure: &Procedure, slot: Slot) -> &TensorType {
    crate::segment::type_of(procedure, slot).expect("launches compute or update")
}

/// The workspace offsets of the outputs of a segment's launches.
pub struct BufferLayout {
    /// For each output of each launch, the bytes of workspace that it takes.
    sizes: Vec<usize>,
    pub offsets: Vec<usize>,
    pub end: usize,
    /// The peak bytes of the tensors outside the workspace.
    pub owned_bytes: usize,
}

impl BufferLayout {
    /// Lays out outputs of these sizes, reusing the room of each after its last use. The first output of a pipeline
    /// stands for the windows of all its threads.
    pub fn new(
        segmented: &SegmentedProcedure,
        segment: &Segment,
        mut sizes: Vec<usize>,
        mut pipelines: &[Pipeline],
    ) -> Self {
        let (procedure, mut places) = (&segmented.procedure, vec![None; sizes.len()]);
        let (mut regions, mut taken) = (Regions::default(), FxHashMap::default());
        let (mut owned, mut owned_now, mut owned_bytes) = (FxHashMap::default(), 0, 0);
        let (mut outputs, mut unfreed) = (sizes.iter_mut().zip(&mut places), segment.steps.start);
        for (number, launch) in launches_of(procedure, segment).enumerate() {
            pipelines = &pipelines[pipelines.partition_point(|it| it.launches.end <= number + 1)..];
            let pipeline = pipelines.first().filter(|it| it.launches.start <= number);
            for (&slot, (size, place)) in launch.outputs.iter().zip(&mut outputs) {
                if let Some(pipeline) = pipeline {
                    let is_first = number == pipeline.launches.start && slot == launch.outputs[0];
                    *size = if is_first { pipeline.threads * pipeline.bytes } else { 0 };
                }
                let bytes = std::mem::take(size);
                match procedure.slots[slot.get()] {
                    Storage::Computed(_) if segmented.owned[slot.get()] => {
                        owned_now += bytes - owned.insert(slot, bytes).unwrap_or(0);
                        owned_bytes = owned_bytes.max(owned_now);
                    }
                    Storage::Computed(_) if bytes > 0 => {
                        *size = bytes;
                        *place = Some(*taken.entry(slot).or_insert_with(|| regions.take(bytes)));
                    }
                    _ => {}
                }
            }
            // All launches of a pipeline run until it ends.
            let end = if pipeline.is_some() { unfreed } else { segment.steps.start + number + 1 };
            for slot in
                segmented.last_uses[std::mem::replace(&mut unfreed, end)..end].iter().flatten()
            {
                taken.remove(slot).into_iter().for_each(|place| regions.free(place));
                owned_now -= owned.remove(slot).unwrap_or(0);
            }
        }
        let (end, offset) = regions.finish();
        let offsets = places.into_iter().map(|place| place.map_or(0, &offset)).collect();
        Self { sizes, offsets, end, owned_bytes }
    }

    /// Whether each buffer of `other` fits in the room that this layout gives it.
    fn holds(&self, other: &Self) -> bool {
        self.sizes.iter().zip(&other.sizes).all(|(room, needed)| needed <= room)
    }
}

impl LaunchPlan {
    /// Plans a launch, apart from the offsets of its outputs.
    pub fn new(
        procedure: &Procedure,
        launch: &Launch,
        syms: &[i64],
        threads: usize,
    ) -> Result<Self, RunError> {
        let mut outputs = SmallVec::<[OutputPlan; 1]>::new();
        for &slot in &launch.outputs {
            let TensorType { dtype, shape } = output_type(procedure, slot);
            let shape = run::sizes(shape, syms)?;
            bytes_for(*dtype, &shape)?;
            outputs.push(OutputPlan { shape, offset: 0 });
        }
        let is_empty = outputs.iter().all(|output| output.shape.contains(&0));
        let planned =
            if is_empty { Self::default() } else { Self::of_kernel(launch, syms, threads)? };
        Ok(Self { outputs, ..planned })
    }

    fn of_kernel(launch: &Launch, syms: &[i64], threads: usize) -> Result<Self, RunError> {
        let env = Env { syms, indices: &[threads as i64, 0] };
        let fits = launch.variants.iter().position(|variant| variant.when.eval(env) == Some(true));
        let (number, variant) = fits.map(|n| (n, &launch.variants[n])).ok_or_else(overflow)?;
        // The guards rule out a zero divisor wherever the kernel would use the quotient.
        let unused = |dim: &Dim| {
            dim.mentions(|atom| matches!(atom, Atom::Div(_, by) if by.eval(env) == Some(0)))
        };
        let value = |dim: &Dim, phase| {
            let value = dim.eval(Env { syms, indices: &[threads as i64, phase] });
            value.or_else(|| unused(dim).then_some(0)).ok_or_else(overflow)
        };
        let phase = |phase| {
            let dims = variant.dims.iter().map(|dim| value(dim, phase));
            Ok::<_, RunError>((value(&variant.tasks, phase)?, dims.collect::<Result<_, _>>()?))
        };
        if value(&variant.tasks, 0)? == 0 && variant.phases == 1 {
            return Ok(Self::default());
        }
        let (tasks, dims) = phase(0)?;
        let work = variant.work.eval(env).unwrap_or(i64::MAX);
        let threads = (work / WORK_PER_THREAD).min(tasks).clamp(1, threads as i64);
        let mut planned = Self {
            variant: number,
            dims,
            tasks,
            later: (1..value(&variant.phases, 0)?).map(phase).collect::<Result<_, _>>()?,
            work,
            threads: threads as usize,
            unchecked: (tasks / (work / WORK_PER_CHECK).max(1)).max(1),
            ..Self::default()
        };
        for (dtype, length) in &variant.scratch {
            let (start, length) =
                (planned.scratch_stride, value(length, 0)?.try_into().unwrap_or(0));
            planned.scratch_stride += bytes_for(*dtype, &[length])?;
            planned.scratch.push(start..start + length * dtype.size());
        }
        Ok(planned)
    }
}

/// A bounded cache of plans, by shape signature, that approximates LRU with two generations. When
/// the newer is full it replaces the older, and a plan that is used again moves to the newer.
#[derive(Default)]
pub struct PlanCache(Lock<[Generation; 2]>);

type Generation = FxHashMap<Vec<i64>, Arc<Plan>>;

impl PlanCache {
    pub fn get(&self, signature: &[i64]) -> Option<Arc<Plan>> {
        let mut generations = self.0.lock();
        if let Some(plan) = generations[0].get(signature) {
            return Some(plan.clone());
        }
        let (signature, plan) = generations[1].remove_entry(signature)?;
        drop(generations);
        Some(self.insert(signature, plan))
    }

    pub fn insert(&self, signature: Vec<i64>, plan: Arc<Plan>) -> Arc<Plan> {
        let [newer, older] = &mut *self.0.lock();
        if newer.len() >= GENERATION {
            *older = std::mem::take(newer);
        }
        newer.insert(signature, plan.clone());
        plan
    }
}
