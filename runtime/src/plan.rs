//! Everything that follows from one shape signature: guard results, variants, offsets and splits.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use anyshape_ir::dim::{Atom, Env};
use anyshape_ir::program::{Launch, Procedure, Step, Storage};
use anyshape_ir::run::{self, RunError};
use anyshape_ir::{AlignedBytes, DType, Dim, TensorError};
use rustc_hash::FxHashMap;

use crate::memory::Layout;
use crate::segment::{Routine, Segment};

/// Work that is worth one more thread: about a microsecond, several times a fork and join.
const WORK_PER_THREAD: i64 = 16_384;

/// Work for one thread between two looks at whether the call was cancelled: some 50 milliseconds.
const WORK_PER_ROUND: i64 = 50_000 * WORK_PER_THREAD;

/// A segment keeps at most twice this many plans.
const GENERATION: usize = 256;

/// A segment at one signature.
pub struct Plan {
    /// One for each step.
    pub launches: Vec<Planned>,
    /// How much workspace it takes.
    pub bytes: usize,
    /// The most that the tensors which it makes outside the workspace take at one time.
    pub owned_bytes: usize,
}

/// A launch at one signature.
#[derive(Default)]
pub struct Planned {
    pub variant: usize,
    pub dims: Vec<i64>,
    /// 0 if the output is empty.
    pub tasks: i64,
    /// The tasks and the dims of each phase after the first.
    pub later: Vec<(i64, Vec<i64>)>,
    pub threads: usize,
    /// How many rounds they are run in.
    pub rounds: i64,
    pub shape: Vec<usize>,
    /// In the workspace: the output, unless it is owned, and the first thread's scratch buffers.
    pub output: usize,
    pub scratch: Vec<Range<usize>>,
    /// The distance to the next thread's scratch.
    pub scratch_stride: usize,
}

fn overflow() -> RunError {
    RunError::Inputs("a size within the model overflows".into())
}

/// Whole cache lines, so that no two buffers share one.
fn bytes_for(dtype: DType, shape: &[usize]) -> Result<usize, RunError> {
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
        routine: &Routine,
        segment: &Segment,
        syms: &[i64],
        threads: usize,
    ) -> Result<Self, RunError> {
        let procedure = &routine.procedure;
        segment.guards.iter().try_for_each(|guard| procedure.signature.check(guard, syms))?;
        let (mut layout, mut taken, mut launches) =
            (Layout::default(), FxHashMap::default(), Vec::new());
        let (mut owned, mut owned_now, mut owned_bytes) = (FxHashMap::default(), 0, 0);
        let mut scratch_bytes = 0;
        for position in segment.steps.clone() {
            let Step::Launch(launch) = &procedure.steps[position] else {
                unreachable!("a cut ends a segment")
            };
            let (ty, in_workspace) = match &procedure.slots[launch.output.get()] {
                Storage::Computed(ty) => (ty, !routine.owned[launch.output.get()]),
                Storage::Input(position) => (&procedure.signature.inputs[*position].ty, false),
                _ => unreachable!("launches compute or update"),
            };
            let shape = run::sizes(&ty.shape, syms)?;
            let bytes = bytes_for(ty.dtype, &shape)?;
            let mut planned =
                if bytes == 0 { Planned::default() } else { Planned::new(launch, syms, threads)? };
            if in_workspace {
                planned.output = layout.take(bytes);
                taken.insert(launch.output, planned.output..planned.output + bytes);
            } else if let Storage::Computed(_) = procedure.slots[launch.output.get()] {
                owned.insert(launch.output, bytes);
                owned_now += bytes;
                owned_bytes = owned_bytes.max(owned_now);
            }
            for slot in &routine.dying[position] {
                taken.remove(slot).into_iter().for_each(|range| layout.free(range));
                owned_now -= owned.remove(slot).unwrap_or(0);
            }
            scratch_bytes = scratch_bytes.max(planned.scratch_stride);
            launches.push(Planned { shape, ..planned });
        }
        // A thread's scratch is at one place for every kernel, so it stays in that core's cache.
        for planned in &mut launches {
            planned
                .scratch
                .iter_mut()
                .for_each(|at| *at = at.start + layout.end()..at.end + layout.end());
            planned.scratch_stride = scratch_bytes;
        }
        let most_threads = launches.iter().map(|planned| planned.threads).max().unwrap_or(0);
        Ok(Self { launches, bytes: layout.end() + most_threads * scratch_bytes, owned_bytes })
    }
}

impl Planned {
    fn new(launch: &Launch, syms: &[i64], threads: usize) -> Result<Self, RunError> {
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
        let (tasks, dims) = phase(0)?;
        let work = variant.work.eval(env).unwrap_or(i64::MAX);
        let threads = (work / WORK_PER_THREAD).min(tasks).clamp(1, threads as i64);
        let mut planned = Self {
            variant: number,
            dims,
            tasks,
            later: (1..value(&variant.phases, 0)?).map(phase).collect::<Result<_, _>>()?,
            threads: threads as usize,
            // With few tasks in a round, threads would wait for each other at its end.
            rounds: ((work / WORK_PER_ROUND).min(tasks / 16) / threads).max(1),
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

/// Works out the memory of calls without making them.
pub struct Footprint(Routine);

impl Footprint {
    /// For the calls of `procedure`.
    pub fn new(procedure: &Procedure) -> Self {
        Self(Routine::new(procedure.clone()))
    }

    /// Whether steps are left out, because their sizes or their running depend on data.
    pub fn is_partial(&self) -> bool {
        self.0.segments.len() > 1
    }

    /// The workspace and the outputs of a call whose inputs give the symbols these values.
    pub fn bytes(&self, syms: &[i64], threads: usize) -> Result<usize, RunError> {
        let plan = Plan::new(&self.0, &self.0.segments[0], syms, threads)?;
        Ok(plan.bytes + plan.owned_bytes)
    }
}

/// The plans of recent signatures. When the newer generation is full it replaces the older, and a
/// plan that is used again moves to the newer.
#[derive(Default)]
pub struct PlanCache(Mutex<[Generation; 2]>);

type Generation = FxHashMap<Vec<i64>, Arc<Plan>>;

impl PlanCache {
    pub fn get(&self, signature: &[i64]) -> Option<Arc<Plan>> {
        let mut generations = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(plan) = generations[0].get(signature) {
            return Some(plan.clone());
        }
        let (signature, plan) = generations[1].remove_entry(signature)?;
        drop(generations);
        Some(self.insert(signature, plan))
    }

    pub fn insert(&self, signature: Vec<i64>, plan: Arc<Plan>) -> Arc<Plan> {
        let [newer, older] = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if newer.len() >= GENERATION {
            *older = std::mem::take(newer);
        }
        newer.insert(signature, plan.clone());
        plan
    }
}
