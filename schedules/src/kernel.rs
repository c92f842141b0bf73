//! A kernel under construction: its buffers, and the sizes that the runtime must pass to it.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::sync::Arc;

use anyshape_core::dim::unflatten;
use anyshape_core::{Cond, DType, Dim, Index};
use anyshape_graph::{Graph, Group, NodeId, Op, Physical};
use anyshape_loops::{Buf, Builder, Nest, Role, Val};
use anyshape_program::run::Fault;
use anyshape_program::{PANEL, PHASE, THREADS, Variant, WIDEST_ACCESS};
use anyshape_targets::CpuSpec;
use rustc_hash::FxHashSet;

use crate::accesses::{Sweep, Touch, accesses};
use crate::scope::Scope;
use crate::storage::stored;
use crate::{Processor, Target};

/// A constant up to this size is always in the code, where it makes shifts and short loops.
const SMALL_SIZE: i64 = PANEL;

/// A group to schedule.
#[derive(Clone, Copy)]
pub struct Job<'g> {
    pub graph: &'g Graph,
    pub group: &'g Group,
    pub target: Target,
}

/// What a template reports about its kernel: a description, the number of tasks, and an estimate of
/// the work. See [`Variant`].
pub struct Summary {
    pub schedule: String,
    pub tasks: Dim,
    pub work: Dim,
}

pub struct Kernel<'g> {
    pub graph: &'g Graph,
    pub group: &'g Group,
    pub target: Target,
    pub builder: Builder,
    /// The buffer of each of the group's stores.
    pub outputs: Vec<Buf>,
    /// Counts what a better choice of axis might avoid: gathers, divisions for each vector, and
    /// reductions whose length differs between lanes.
    pub irregular: Cell<usize>,
    pub indices_read: RefCell<FxHashSet<Index>>,
    /// The order of the tasks, if the template states it.
    pub sweep: Cell<Option<Sweep>>,
    /// Each element that is loaded or stored, if that is being recorded.
    pub touches: RefCell<Option<Vec<Touch>>>,
    dims: RefCell<Vec<Dim>>,
    scratch: RefCell<Vec<(DType, Dim)>>,
    faults: RefCell<Vec<(Arc<str>, Fault)>>,
    phases: Cell<Option<Dim>>,
    /// The bytes of shared memory that are taken.
    shared_bytes: Cell<usize>,
}

/// Into how many blocks to cut `units`, at most `most` to a block, where each block is `others` tasks.
/// Blocks shrink until every thread can have two tasks. No result depends on where they are cut.
pub fn block_count(units: &Dim, most: i64, others: &Dim) -> Dim {
    let wanted = (Dim::from(THREADS) * 2 - 2).floor_div(others.max(1)) + 1;
    units.ceil_div(most).max(wanted.min(units))
}

/// Whether the node's buffer is one of the program's weights.
pub fn is_weight(graph: &Graph, node: NodeId) -> bool {
    match graph[node].op {
        Op::Reshape(_) => is_weight(graph, graph[node].args[0]),
        ref op => matches!(op, Op::Weight(..)),
    }
}

impl<'g> Job<'g> {
    /// A builder for a CPU kernel, or for code that is only inspected.
    pub fn builder(self) -> Builder {
        let Processor::Cpu(cpu) = self.target.processor else { return Builder::new(true) };
        let mut builder = Builder::new(CpuSpec::of(cpu).has_fma);
        builder.f16_lanes = self.target.converts_f16.then_some(self.target.lanes);
        builder
    }

    pub fn start(self, builder: Builder) -> Kernel<'g> {
        let Job { graph, group, target } = self;
        for &input in &group.inputs {
            let (head, dtype) = (&graph[group.head()], stored(graph.dtype(input)));
            let words = matches!(head.op, Op::Physical(Physical::PackedMatMul { .. }))
                && head.args[1] == input
                && dtype.size() < 4;
            let buf = builder.buffer(if words { DType::I32 } else { dtype }, Role::Input);
            if builder.is_gpu() && is_weight(graph, input) {
                builder.mark_weight(buf);
            }
        }
        let owners = group.outputs();
        let buffers = Vec::from_iter(
            owners.iter().map(|&id| builder.buffer(stored(graph.dtype(id)), Role::Output)),
        );
        let outputs = group
            .stores
            .iter()
            .filter_map(|it| Some(buffers[owners.iter().position(|&id| id == it.buffer)?]))
            .collect();
        let (irregular, indices_read, sweep, touches, dims, scratch, faults, phases, shared_bytes) =
            Default::default();
        Kernel {
            graph,
            group,
            target,
            builder,
            outputs,
            irregular,
            indices_read,
            sweep,
            touches,
            dims,
            scratch,
            faults,
            phases,
            shared_bytes,
        }
    }

    /// The kernel that `template` writes.
    pub fn write(self, template: impl FnOnce(&Scope<'_>) -> Summary) -> (Nest, Variant) {
        self.write_with(self.builder(), template)
    }

    pub fn write_with(
        self,
        builder: Builder,
        template: impl FnOnce(&Scope<'_>) -> Summary,
    ) -> (Nest, Variant) {
        let kernel = self.start(builder);
        let Summary { schedule, tasks, work } = template(&Scope::outermost(&kernel));
        let variant = Variant {
            when: Cond::TRUE,
            schedule,
            kernel: 0,
            dims: kernel.dims.take(),
            scratch: kernel.scratch.take(),
            tasks,
            phases: kernel.phases.take().unwrap_or(Dim::ONE),
            work,
            faults: kernel.faults.take(),
            accesses: kernel.sweep.take().map(|it| accesses(self, &it)).unwrap_or_default(),
        };
        (kernel.builder.finish(), variant)
    }

    /// The kernel of `special` for the sizes at which `when` holds, and that of `general` for the rest.
    pub fn either(
        self,
        when: Cond,
        special: impl FnOnce(&Scope<'_>) -> Summary,
        general: impl FnOnce(&Scope<'_>) -> Summary,
    ) -> Vec<(Nest, Variant)> {
        let when = self.graph.facts().simplify_cond(&when);
        match when.as_const() {
            Some(true) => vec![self.write(special)],
            Some(false) => vec![self.write(general)],
            None => {
                let (nest, variant) = self.write(special);
                vec![(nest, Variant { when, ..variant }), self.write(general)]
            }
        }
    }

    /// Whether `node` is the same throughout each run of this many elements along `axis`, as far
    /// as the indices that its code reads can tell.
    pub fn repeats_along(self, node: NodeId, axis: usize, run: i64) -> bool {
        let (kernel, mut shape) = (self.start(self.builder()), self.graph.shape(node));
        shape[axis] = shape[axis].floor_div(run);
        let (scope, mut index) = Scope::outermost(&kernel).unravel(&shape, kernel.builder.dim(0));
        let (scope, within) = scope.at(&run.into(), kernel.builder.dim(1));
        index[axis] = &index[axis] * run + &within;
        scope.value(node, &index);
        within.as_index().is_some_and(|within| !kernel.indices_read.borrow().contains(&within))
    }

    /// How many gathers and divisions the code for `node` has when vectorised along `axes`,
    /// flattened. An empty range vectorises its reductions.
    pub fn irregularity_along(self, node: NodeId, axes: Range<usize>) -> usize {
        self.probe(node, axes, |b| b.dim(0)).irregular.get()
    }

    /// How many values it takes to compute the first vector of `node` along `axes`, flattened.
    pub fn size_of_first_vector(self, node: NodeId, axes: Range<usize>) -> i64 {
        self.probe(node, axes, |b| b.index(0)).builder.finish().values.len() as i64
    }

    /// A kernel, only to be inspected, that computes vector number `block` of `node` along `axes`.
    fn probe(self, node: NodeId, axes: Range<usize>, block: fn(&Builder) -> Val<'_>) -> Kernel<'g> {
        // A GPU's threads may have scalars, but together they read as a vector does.
        let job = Job { target: Target { lanes: self.target.lanes.max(4), ..self.target }, ..self };
        let (kernel, shape) = (job.start(self.builder()), self.graph.shape(node));
        let (mut scope, mut index) =
            Scope::outermost(&kernel).unravel(&shape, kernel.builder.dim(0));
        if !axes.is_empty() {
            let length = shape[axes.clone()].iter().product();
            let flat;
            (scope, flat) = scope.vector(&length, block(&kernel.builder), None);
            index.splice(axes.clone(), unflatten(&flat, &shape[axes]));
        }
        scope.value(node, &index);
        drop(scope);
        kernel
    }
}

fn position_in<T: PartialEq>(list: &RefCell<Vec<T>>, item: T) -> usize {
    let mut list = list.borrow_mut();
    list.iter().position(|known| *known == item).unwrap_or_else(|| {
        list.push(item);
        list.len() - 1
    })
}

impl<'g> Kernel<'g> {
    pub fn job(&self) -> Job<'g> {
        Job { graph: self.graph, group: self.group, target: self.target }
    }

    /// The width of the vectors.
    pub fn lanes(&self) -> i64 {
        self.target.lanes.into()
    }

    /// The buffer of a stored node that the group reads.
    pub fn input(&self, node: NodeId) -> Option<Buf> {
        self.group.inputs.iter().position(|&input| input == node).map(Buf::new)
    }

    /// A dim without loop indices. The plan evaluates it, so a nest does not depend on which symbols
    /// its sizes come from.
    pub fn size(&self, dim: &Dim) -> Val<'_> {
        match dim.as_const() {
            Some(value) if value <= SMALL_SIZE => self.builder.index(value),
            _ => self.count(dim),
        }
    }

    /// As [`Self::size`], for a number of tasks, which gains nothing from being a small constant.
    pub fn count(&self, dim: &Dim) -> Val<'_> {
        match dim.as_const() {
            Some(value) if value <= 1 || !self.target.passes_sizes => self.builder.index(value),
            _ => self.builder.dim(position_in(&self.dims, dim.clone())),
        }
    }

    /// Memory that is private to one call.
    pub fn scratch(&self, dtype: DType, length: impl Into<Dim>) -> Buf {
        self.scratch.borrow_mut().push((dtype, length.into()));
        self.builder.buffer(dtype, Role::Scratch)
    }

    /// Shared memory of a GPU block.
    pub fn shared(&self, dtype: DType, length: i64) -> Buf {
        self.shared_aligned(dtype, length, WIDEST_ACCESS)
    }

    /// Shared memory of a GPU block, aligned to this many bytes.
    pub fn shared_aligned(&self, dtype: DType, length: i64, alignment: usize) -> Buf {
        let start = self.shared_bytes.get().next_multiple_of(alignment);
        self.shared_bytes.set(start + length as usize * dtype.size());
        self.builder.buffer(dtype, Role::Shared { start: start as u32, length: length as u32 })
    }

    /// Runs `take`, and lets later buffers reuse the shared memory that it allocates.
    pub fn overlaid<T>(&self, take: impl FnOnce() -> T) -> T {
        let (before, taken) = (self.shared_bytes.get(), take());
        self.shared_bytes.set(before);
        taken
    }

    /// Has a GPU launch the kernel `count` times, and gives the number of the launch.
    pub fn phase(&self, count: impl Into<Dim>) -> Val<'_> {
        let count = count.into();
        let number = if count == 1 { Dim::ZERO } else { PHASE.into() };
        self.phases.set(Some(count));
        self.size(&number)
    }

    /// The status that reports `fault` in `node`.
    pub fn status(&self, node: NodeId, fault: Fault) -> u32 {
        self.status_at(self.graph[node].origin.clone(), fault)
    }

    /// The status that reports `fault` at the place of this name.
    pub fn status_at(&self, place: Arc<str>, fault: Fault) -> u32 {
        position_in(&self.faults, (place, fault)) as u32 + 1
    }
}
