//! Runs several rows in lockstep, each with sizes of its own and with the bits that it gets alone.
//!
//! Each buffer has a part for each row. A launch that treats the items of a batch apart, and whose sizes the
//! rows agree on, runs once for all of them as one batch, so a matmul reads its weights once. Any other, such
//! as attention over a row's own cache, runs with each row's sizes, and the threads share all those tasks.

use std::sync::{Arc, OnceLock};

use anyshape_core::dim::Atom;
use anyshape_core::{AlignedBytes, DType, Sym, Tensor};
use anyshape_program::run::{self, RunError};
use anyshape_program::{Launch, Procedure, Slot, Storage};

use super::host::Addresses;
use super::{Call, CpuExecutor, Executor};
use crate::plan::{BufferLayout, LaunchPlan, launches_of, output_type};
use crate::segment::{SegmentedProcedure, type_of};
use crate::sink::Sink;
use crate::test_modes::is_guarded;

/// What is known of a program's batch.
#[derive(Clone, Copy)]
pub struct Joining<'j> {
    /// The symbols of the inputs that are the size of the batch.
    pub batch: &'j [Sym],
    /// The numbers of the launches that treat its items apart, in order. In each of their buffers whose size
    /// depends on the batch, the items lie one after another.
    pub launches: &'j [usize],
}

/// Where each row's part of a buffer lies.
#[derive(Clone, Copy, Default)]
struct Parts {
    start: usize,
    /// It is 0 if the rows share one value.
    stride: usize,
}

/// The sizes of each row, and those of all the rows as one batch, if they pass the guards.
struct Sizes {
    rows: Vec<Vec<i64>>,
    batch: Option<Vec<i64>>,
}

/// A launch with one plan for all rows, or with one for each.
struct Planned<'p> {
    launch: &'p Launch,
    plans: Vec<LaunchPlan>,
    /// Whether a single plan is for the batch. Otherwise the rows share its result.
    is_batch: bool,
}

impl Sizes {
    fn new(
        main: &SegmentedProcedure,
        rows: &[Vec<Tensor>],
        batch: &[Sym],
    ) -> Result<Self, RunError> {
        let (signature, segment) = (&main.procedure.signature, &main.segments[0]);
        let complete = |mut syms: Vec<i64>| {
            segment.define_symbols(signature, &mut syms)?;
            segment.guards.iter().try_for_each(|guard| signature.check(guard, &syms)).map(|()| syms)
        };
        let mut bound = vec![Vec::new(); rows.len()];
        rows.iter()
            .zip(&mut bound)
            .try_for_each(|(inputs, syms)| signature.accept(syms, inputs))?;
        let mut all = bound[0].clone();
        batch.iter().for_each(|sym| all[sym.get()] = rows.len() as i64);
        Ok(Self {
            rows: bound.into_iter().map(complete).collect::<Result<_, _>>()?,
            batch: complete(all).ok(),
        })
    }

    fn agree_on(&self, sym: &Sym) -> bool {
        self.rows.iter().all(|row| row[sym.get()] == self.rows[0][sym.get()])
    }
}

impl Call<'_, '_> {
    /// See [`crate::program::Program::run_rows`].
    pub fn run_rows(
        &mut self,
        rows: &[Vec<Tensor>],
        joining: Joining<'_>,
        wanted: &[bool],
    ) -> Result<Vec<Vec<Option<Tensor>>>, RunError> {
        let main = &self.program.main;
        // Rows that shared one call's number would draw the same random numbers.
        let is_random = main.procedure.slots.iter().any(|slot| matches!(slot, Storage::CallNumber));
        match self.executor {
            Executor::Cpu(host, _)
                if rows.len() > 1 && !is_random && main.segments.len() == 1 && !is_guarded() =>
            {
                self.lockstep(host, rows, joining, wanted)
            }
            _ => {
                let sinks = Vec::from_iter(
                    wanted.iter().map(|&it| if it { Sink::InPlace } else { Sink::Skip }),
                );
                let alone = |inputs: &Vec<Tensor>| {
                    self.call_numbers = self.program.next_call();
                    Ok(self
                        .run_main(main, inputs, &sinks)?
                        .into_iter()
                        .map(|it| it.into_tensor())
                        .collect())
                };
                rows.iter().map(alone).collect()
            }
        }
    }

    fn lockstep(
        &mut self,
        host: CpuExecutor<'_>,
        rows: &[Vec<Tensor>],
        joining: Joining<'_>,
        wanted: &[bool],
    ) -> Result<Vec<Vec<Option<Tensor>>>, RunError> {
        let (program, threads) = (self.program, self.program.threads());
        let (main, procedure) = (&program.main, &program.main.procedure);
        let sizes = Sizes::new(main, rows, joining.batch)?;
        let needed = main.needed_for((0..wanted.len()).filter(|&output| wanted[output]));
        let (planned, mut parts) = plan(main, (rows, &sizes), joining, threads)?;

        let bytes_of = |slot: Slot, parts: &[Parts], first: &LaunchPlan, output: usize| match parts
            [slot.get()]
        .stride
        {
            0 => {
                first.outputs[output].shape.iter().product::<usize>()
                    * output_type(procedure, slot).dtype.size()
            }
            stride => stride * rows.len(),
        };
        let outputs = || {
            planned.iter().flat_map(|it| {
                it.launch.outputs.iter().enumerate().map(move |(n, &slot)| (it, n, slot))
            })
        };
        let lengths = outputs().map(|(it, n, slot)| {
            bytes_of(slot, &parts, &it.plans[0], n).next_multiple_of(AlignedBytes::ALIGN)
        });
        let lengths = Vec::from_iter(lengths);
        let layout = BufferLayout::new(main, &main.segments[0], lengths.clone(), &[]);
        let scratch =
            planned.iter().flat_map(|it| &it.plans).map(|it| it.scratch_stride).max().unwrap_or(0);
        self.make_room(layout.owned_bytes, layout.end + threads * scratch)?;
        let Executor::Cpu(_, workspace) = &mut self.executor else {
            unreachable!("the caller has checked")
        };
        let workspace = workspace.reserve(layout.end + threads * scratch)?.expose_provenance();

        let mut owned: Vec<Option<Arc<AlignedBytes>>> = vec![None; parts.len()];
        for ((_, _, slot), (offset, length)) in outputs().zip(layout.offsets.iter().zip(lengths)) {
            let slot = slot.get();
            if !main.owned[slot] {
                parts[slot].start = workspace + offset;
            } else if owned[slot].is_none() && matches!(procedure.slots[slot], Storage::Computed(_))
            {
                let bytes = owned[slot]
                    .insert(program.account.recycler.for_tensor(DType::U8, &[length])?.into());
                parts[slot].start = bytes.start().expose_provenance();
            }
        }
        // A launch for the batch reads each input of the rows from one copy.
        let mut fixed: Vec<Option<Tensor>> = vec![None; parts.len()];
        for (slot, storage) in procedure.slots.iter().enumerate() {
            let is_joined = || {
                planned.iter().any(|it| it.is_batch && it.launch.inputs.contains(&Slot::new(slot)))
            };
            fixed[slot] = match *storage {
                Storage::Weight(number) => Some(program.weights[number].clone()),
                Storage::Seed => Some(Tensor::scalar(self.call_numbers.seed().into())),
                Storage::Input(position) if parts[slot].stride > 0 && is_joined() => {
                    let all = Vec::from_iter(rows.iter().map(|inputs| inputs[position].clone()));
                    Some(run::stack(all[0].dtype(), &[all.len() * all[0].len()], &all)?)
                }
                _ => None,
            };
            fixed[slot]
                .iter()
                .for_each(|tensor| parts[slot].start = tensor.start().expose_provenance());
        }
        let address = |slot: Slot, row: usize| match procedure.slots[slot.get()] {
            Storage::Input(position) if fixed[slot.get()].is_none() => rows[row][position].start(),
            _ => std::ptr::with_exposed_provenance_mut(
                parts[slot.get()].start + row * parts[slot.get()].stride,
            ),
        };

        for Planned { launch, plans, is_batch } in &planned {
            let ends =
                Vec::from_iter(plans.iter().scan(0, |end, plan| {
                    Some(std::mem::replace(end, *end + plan.tasks) + plan.tasks)
                }));
            let (tasks, failure) = (ends[ends.len() - 1], OnceLock::new());
            if tasks == 0 || !launch.outputs.iter().any(|slot| needed[slot.get()]) {
                continue;
            }
            let is_long = |plan: &&LaunchPlan| plan.unchecked < plan.tasks;
            let unchecked =
                plans.iter().filter(is_long).map(|plan| plan.unchecked).min().unwrap_or(tasks);
            let most = plans.iter().map(|plan| plan.threads).sum::<usize>().min(threads);
            host.spread([tasks, unchecked], most, &failure, &|thread, chunks| {
                for mut chunk in chunks {
                    while !chunk.is_empty() {
                        let row = ends.partition_point(|&end| end <= chunk.start);
                        let (plan, end) = (&plans[row], chunk.end.min(ends[row]));
                        let own = |at: &std::ops::Range<usize>| {
                            std::ptr::with_exposed_provenance_mut(
                                workspace + layout.end + thread * scratch + at.start,
                            )
                        };
                        let slots = launch.inputs.iter().chain(&launch.outputs);
                        let buffers: Addresses = slots
                            .map(|&slot| address(slot, row))
                            .chain(plan.scratch.iter().map(own))
                            .collect();
                        let syms =
                            sizes.batch.as_ref().filter(|_| *is_batch).unwrap_or(&sizes.rows[row]);
                        let first = ends[row] - plan.tasks;
                        // SAFETY: each row has room for its own sizes, and for a batch they lie side by side.
                        unsafe {
                            host.run_tasks(
                                (launch, plan),
                                syms,
                                &buffers,
                                chunk.start - first..end - first,
                                &failure,
                            )
                        };
                        chunk.start = end;
                    }
                }
            })?;
        }

        let output = |row: usize, position: usize| {
            let ((name, view), syms) = (&procedure.outputs[position], &sizes.rows[row]);
            let (slot, shape) = (view.slot.get(), run::sizes(&view.ty.shape, syms)?);
            let tensor = match (&procedure.slots[slot], &owned[slot]) {
                (&Storage::Input(input), _) => rows[row][input].reshaped(&shape)?,
                (_, Some(block)) => {
                    let (start, length) = (
                        row * parts[slot].stride,
                        shape.iter().product::<usize>() * view.ty.dtype.size(),
                    );
                    Tensor::part(view.ty.dtype, &shape, block.clone(), start..start + length)?
                }
                _ => fixed[slot].as_ref().expect("an output is owned").reshaped(&shape)?,
            };
            let dropped = procedure.dropped_axes.iter().find(|(output, _)| *output == position);
            run::drop_axes(name, tensor, dropped.map(|(_, count)| count), syms)
        };
        let of_row = |row| {
            (0..wanted.len())
                .map(|position| wanted[position].then(|| output(row, position)).transpose())
                .collect()
        };
        (0..rows.len()).map(of_row).collect()
    }
}

/// Plans each launch, and gives the stride of each slot.
fn plan<'p>(
    main: &'p SegmentedProcedure,
    (rows, sizes): (&[Vec<Tensor>], &Sizes),
    joining: Joining<'_>,
    threads: usize,
) -> Result<(Vec<Planned<'p>>, Vec<Parts>), RunError> {
    let (procedure, segment) = (&main.procedure, &main.segments[0]);
    let of_batch = |sym: &Sym| {
        sizes.batch.as_ref().is_none_or(|batch| batch[sym.get()] != sizes.rows[0][sym.get()])
    };
    let has_items = |slot: Slot| {
        let mut shape = type_of(procedure, slot).into_iter().flat_map(|ty| &ty.shape);
        shape.any(|size| size.mentions(|atom| matches!(atom, Atom::Sym(sym) if of_batch(sym))))
    };
    let (mut parts, mut writers) =
        (vec![Parts::default(); procedure.slots.len()], vec![0; procedure.slots.len()]);
    let mut is_shared = Vec::from_iter(
        (0..parts.len())
            .map(|slot| is_same_input(procedure, rows, slot) && !has_items(Slot::new(slot))),
    );
    for (slot, storage) in procedure.slots.iter().enumerate() {
        if let (&Storage::Input(position), false) = (storage, is_shared[slot]) {
            parts[slot].stride = rows[0][position].byte_len();
        }
    }
    launches_of(procedure, segment)
        .flat_map(|launch| &launch.outputs)
        .for_each(|slot| writers[slot.get()] += 1);

    let mut planned = Vec::new();
    for (launch, symbols) in
        launches_of(procedure, segment).zip(&main.symbols_of_steps()[segment.steps.clone()])
    {
        let agree = symbols.iter().all(|sym| sizes.agree_on(sym));
        let is_once = agree
            && !symbols.iter().any(of_batch)
            && launch.inputs.iter().all(|slot| is_shared[slot.get()])
            && launch.outputs.iter().all(|slot| {
                writers[slot.get()] == 1
                    && matches!(procedure.slots[slot.get()], Storage::Computed(_))
            });
        let batch = sizes.batch.as_ref().filter(|_| {
            agree
                && joining.launches.binary_search(&launch.about.number).is_ok()
                && launch.inputs.iter().all(|&slot| is_shared[slot.get()] || has_items(slot))
        });
        let all = match batch {
            Some(batch) => std::slice::from_ref(batch),
            None => &sizes.rows[..if is_once { 1 } else { rows.len() }],
        };
        let plans = all.iter().map(|syms| LaunchPlan::new(procedure, launch, syms, threads));
        let plans: Vec<_> = plans.collect::<Result<_, _>>()?;
        for (number, &slot) in launch.outputs.iter().enumerate() {
            let most =
                plans.iter().map(|plan| plan.outputs[number].shape.iter().product::<usize>()).max();
            let bytes = most.unwrap_or(0) * output_type(procedure, slot).dtype.size();
            is_shared[slot.get()] = is_once;
            parts[slot.get()].stride =
                if is_once { 0 } else { bytes / if batch.is_some() { rows.len() } else { 1 } };
        }
        planned.push(Planned { launch, plans, is_batch: batch.is_some() });
    }
    Ok((planned, parts))
}

/// Whether a slot has one value for all rows, unless a launch writes it.
fn is_same_input(procedure: &Procedure, rows: &[Vec<Tensor>], slot: usize) -> bool {
    let Storage::Input(position) = procedure.slots[slot] else { return true };
    let first = &rows[0][position];
    // Only a short input is compared, and so never the address space that pages lie in.
    let is_same = |own: &Tensor| {
        own.shape() == first.shape()
            && (own.start() == first.start() || own.byte_len() <= 4096 && own == first)
    };
    rows.iter().all(|inputs| is_same(&inputs[position]))
}
