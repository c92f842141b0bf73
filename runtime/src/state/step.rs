//! One call with state: the program's arguments, and the rows that follow from its outputs.
//!
//! A call changes no row. It gives new ones, so a failure or a cancellation has nothing to undo.

use std::sync::Arc;

use anyshape_core::dim::Env;
use anyshape_core::{AlignedBytes, Tensor};
use anyshape_program::run::{self, RunError};

use super::Keeping;
use super::dense::Buffer;
use super::pages::Geometry;
use super::row::{Row, Value};
use super::schema::Schema;
use crate::call::Joining;
use crate::program::Program;
use crate::sink::{Delivered, Sink};
use crate::strided::{self, Strided};
use crate::test_modes::is_guarded;

type Result<T> = std::result::Result<T, RunError>;

/// A call on rows that are alike, up to where the program runs.
pub struct Prepared {
    pub arguments: Vec<Tensor>,
    rows: Vec<Row>,
    /// For each unit that grows in place, its buffer and its length after the call.
    grown: Vec<Option<(Arc<Buffer>, usize)>>,
    /// What the tables point to for positions that are zeros.
    _zeros: Vec<AlignedBytes>,
}

/// The inputs of one row that are not state, and that row.
pub type RowCall = (Vec<Tensor>, Row);

impl Schema {
    /// The number of rows that the inputs `free` have.
    fn count(&self, free: &[Tensor]) -> usize {
        let mut counts = self
            .free
            .iter()
            .zip(free)
            .filter_map(|(input, tensor)| tensor.shape().get(input.rows?));
        counts.next().copied().unwrap_or(1)
    }

    /// `rows`, or new ones if there are none, with zeros for what they lack.
    fn completed(&self, rows: &[Row], free: &[Tensor]) -> Result<Vec<Row>> {
        let count = self.count(free);
        if !rows.is_empty() && rows.len() != count {
            let why = if self.batch.is_some() {
                format!("the inputs have {count}")
            } else {
                "the model has no axis for a batch".into()
            };
            return Err(RunError::Inputs(format!("the state has {} rows, but {why}", rows.len())));
        }
        self.account.make_room(count.saturating_mul(self.units.len() * size_of::<Value>()))?;
        // Even an empty batch needs a row, to tell the other sizes.
        let mut rows = if rows.is_empty() {
            vec![vec![None; self.units.len()]; count.max(1)]
        } else {
            rows.to_vec()
        };
        let mut syms = vec![0; self.bindings.signature.symbols.len()];
        for (input, tensor) in self.free.iter().zip(free) {
            for (size, &value) in
                self.bindings.types[input.position].shape.iter().zip(tensor.shape())
            {
                size.as_sym().into_iter().for_each(|sym| syms[sym.get()] = value as i64);
            }
        }
        for (number, unit) in self.units.iter().enumerate() {
            for lacking in rows
                .chunk_by_mut(|a, b| a[number].is_none() && b[number].is_none())
                .filter(|run| run[0][number].is_none())
            {
                let mut shape = run::sizes(&unit.shape, &syms)?;
                unit.rows.into_iter().for_each(|axis| shape[axis] = lacking.len());
                self.assign(number, &shape, &vec![None; unit.members.len()], lacking)?;
            }
        }
        Ok(rows)
    }

    /// Prepares a call on the inputs `free` and on `rows`, which are alike.
    pub fn prepare(&self, program: &Program, rows: &[Row], free: Vec<Tensor>) -> Result<Prepared> {
        let (mut rows, count) = (self.completed(rows, &free)?, self.count(&free));
        let like = |unit: usize| rows[0][unit].as_ref().expect("the rows are complete");
        let values = |unit: usize| {
            rows[..if self.units[unit].rows.is_some() { count } else { 1 }]
                .iter()
                .filter_map(move |row| row[unit].as_ref())
        };
        let items = |unit: usize| Vec::from_iter(values(unit).filter_map(Value::item));

        let mut arguments = vec![None; self.bindings.types.len()];
        self.free
            .iter()
            .zip(free)
            .for_each(|(input, tensor)| arguments[input.position] = Some(tensor));
        for (number, unit) in self.units.iter().enumerate() {
            let tensor = match (like(number), &unit.members[0].keeping) {
                (Value::Dense(item), Keeping::Replaced(_)) => item.joined(unit, &items(number))?,
                (value, _) => Tensor::from_bytes(
                    unit.dtype,
                    &[self.shape(number, value, count), vec![0]].concat(),
                    &[],
                )?,
            };
            unit.members.iter().for_each(|member| arguments[member.input] = Some(tensor.clone()));
        }
        let (mut arguments, mut syms) =
            (Vec::from_iter(arguments.into_iter().flatten()), Vec::new());
        self.bindings.signature.accept(&mut syms, &arguments)?;

        let (mut grown, mut _zeros) = (vec![None; self.units.len()], Vec::new());
        for (number, unit) in self.units.iter().enumerate() {
            match (like(number), &unit.members[0].keeping) {
                (Value::Paged(pages), _) => {
                    let (all, is_copied) = (
                        Vec::from_iter(values(number).filter_map(Value::pages)),
                        program.is_on_device() || is_guarded(),
                    );
                    let (tensors, zeros) =
                        Geometry::new(self, number).arguments(&all, pages.length, is_copied)?;
                    arguments.extend(tensors);
                    _zeros.push(zeros);
                }
                (Value::Dense(item), Keeping::InPlace(length)) => {
                    // A length that has no value fails a guard in the call.
                    let length = length
                        .eval(Env::new(&syms))
                        .and_then(|n| n.try_into().ok())
                        .unwrap_or(0)
                        .max(item.length);
                    let buffer = item.with_room((self, unit), &items(number), length, program)?;
                    arguments.push(buffer.tensor.clone());
                    grown[number] = Some((buffer, length));
                }
                _ => {}
            }
        }
        rows.truncate(count);
        Ok(Prepared { arguments, rows, grown, _zeros })
    }

    /// The rows after a call, which gave `outputs`.
    fn finish(
        &self,
        Prepared { mut rows, grown, .. }: Prepared,
        outputs: &[Option<Tensor>],
    ) -> Result<Vec<Row>> {
        let output =
            |position: usize| outputs[position].as_ref().expect("the state is always wanted");
        let (families, count) = (self.bindings.families.len(), rows.len());
        for ((number, unit), grown) in self.units.iter().enumerate().zip(grown) {
            if let Some((buffer, length)) = grown {
                self.assign_buffer(number, &buffer, length, &mut rows);
                continue;
            }
            let first = output(unit.members[0].output);
            let added = unit.axis.map_or(0, |axis| first.shape()[axis]);
            if let Some(own) = unit.rows.map(|axis| first.shape()[axis]).filter(|&own| own != count)
            {
                return Err(RunError::Inputs(format!(
                    "the call would give `{}` {own} rows, not {count}",
                    self.name(number)
                )));
            } else if number >= families {
                let tensor =
                    if first.is_on_device() { first.clone() } else { first.clone().detached()? };
                self.assign_buffer(number, &Buffer::new(self, tensor, added)?, added, &mut rows);
                continue;
            }
            let new: Vec<Tensor> = unit
                .members
                .iter()
                .map(|it| output(it.output).to_host())
                .collect::<std::result::Result<_, _>>()?;
            let (geometry, places) =
                (Geometry::new(self, number), output(outputs.len() - families + number).to_host()?);
            let shape = geometry.shape(count, added);
            if let Some(odd) = new.iter().find(|tensor| tensor.shape() != shape) {
                return Err(RunError::Inputs(format!(
                    "the call would append {:?} to `{}`, not {shape:?}",
                    odd.shape(),
                    self.name(number)
                )));
            }
            for at in 0..count {
                if at > 0 && unit.rows.is_none() {
                    rows[at][number] = rows[0][number].clone();
                } else if let Some(Value::Paged(pages)) = &mut rows[at][number] {
                    let [start, length] = [0, 1]
                        .map(|column| places.get(2 * (at % places.shape()[0]) + column).to_int());
                    if start < 0 || start > pages.length as i128 {
                        return Err(RunError::Inputs(format!(
                            "the call would append to `{}` at {start}, but it has {} positions",
                            self.name(number),
                            pages.length
                        )));
                    }
                    let sources = Vec::from_iter(
                        new.iter().map(|tensor| Strided::of(tensor).at(unit.rows, at)),
                    );
                    // SAFETY: the shape of each source was checked.
                    unsafe {
                        pages.write(&geometry, [start as usize, added, length as usize], &sources)
                    }?;
                }
            }
        }
        Ok(rows)
    }

    /// For each output of the program, whether it is state.
    fn kept_outputs(&self, program: &Program) -> Vec<bool> {
        let (count, families) = (program.procedure().outputs.len(), self.bindings.families.len());
        let mut kept = Vec::from_iter((0..count).map(|position| position + families >= count));
        self.bindings.all.iter().for_each(|binding| kept[binding.output] = true);
        kept
    }

    /// The positions of the outputs that callers see.
    fn free_outputs(&self, program: &Program) -> Vec<usize> {
        self.kept_outputs(program)
            .into_iter()
            .enumerate()
            .filter_map(|(position, kept)| (!kept).then_some(position))
            .collect()
    }

    /// Calls the program on the inputs `free` and on `rows`. Gives the outputs that are not state, and the new rows.
    pub fn step(
        &self,
        program: &Program,
        rows: &[Row],
        free: Vec<Tensor>,
        sinks: Vec<Sink<'_>>,
    ) -> Result<(Vec<Delivered>, Vec<Row>)> {
        if !rows.iter().all(|row| self.are_alike(row, &rows[0])) {
            let wanted = Vec::from_iter(sinks.iter().map(|sink| !matches!(sink, Sink::Skip)));
            let results = self.step_apart(program, self.split(rows, &free)?, &wanted)?;
            return self.merge(program, results, &sinks);
        }
        let (prepared, mut given) = (self.prepare(program, rows, free)?, sinks.into_iter());
        let kept = self.kept_outputs(program);
        let sinks = Vec::from_iter(
            kept.iter().filter_map(|&kept| if kept { Some(Sink::InPlace) } else { given.next() }),
        );
        let (mut state, mut others) = (vec![None; kept.len()], Vec::new());
        for (position, delivered) in
            program.run_to(&prepared.arguments, &sinks)?.into_iter().enumerate()
        {
            if kept[position] {
                state[position] = delivered.into_tensor()
            } else {
                others.push(delivered)
            }
        }
        Ok((others, self.finish(prepared, &state)?))
    }

    /// Gives each of `rows` its own part of the inputs `free`. Along an axis that grows with a cache, that is the end.
    pub fn split(&self, rows: &[Row], free: &[Tensor]) -> Result<Vec<RowCall>> {
        let rows = self.completed(rows, free)?;
        let length = |row: &Row, unit: usize| row[unit].as_ref().map_or(0, Value::length);
        let longest = Vec::from_iter(
            (0..self.units.len())
                .map(|unit| rows.iter().fold(0, |most, row| length(row, unit).max(most))),
        );
        let mut calls = Vec::new();
        for (at, row) in rows.iter().enumerate() {
            let mut inputs = Vec::new();
            for (input, tensor) in self.free.iter().zip(free) {
                let (name, shape) =
                    (&self.bindings.signature.inputs[input.position].name, tensor.shape());
                let fits = shape.len() == self.bindings.types[input.position].shape.len()
                    && input.rows.is_none_or(|axis| shape[axis] == rows.len())
                    && input
                        .totals
                        .iter()
                        .all(|&(axis, unit)| shape[axis] >= longest[unit] - length(row, unit));
                if !fits {
                    let grown = (0..self.units.len()).filter(|&unit| self.grows(unit));
                    let (count, most) =
                        (rows.len(), grown.fold(0, |most, unit| longest[unit].max(most)));
                    return Err(RunError::Inputs(format!(
                        "`{name}` has shape {shape:?}, which does not fit a state of {count} rows with up to {most} positions"
                    )));
                }
                let own = input.rows.map(|axis| (axis, at..at + 1));
                let ends = input
                    .totals
                    .iter()
                    .map(|&(axis, unit)| (axis, longest[unit] - length(row, unit)..shape[axis]));
                inputs.push(
                    own.into_iter()
                        .chain(ends)
                        .try_fold(tensor.clone(), |tensor, (axis, range)| {
                            strided::part(&tensor, axis, range)
                        })?,
                );
            }
            calls.push((inputs, row.clone()));
        }
        Ok(calls)
    }

    /// Makes each of `calls` as if it were alone. Gives each one's `wanted` outputs that are not state, and its new row.
    pub fn step_apart(
        &self,
        program: &Program,
        calls: Vec<RowCall>,
        wanted: &[bool],
    ) -> Result<Vec<(Vec<Option<Tensor>>, Row)>> {
        let prepare = |(free, row): RowCall| self.prepare(program, &[row], free);
        let mut prepared: Vec<Prepared> = calls.into_iter().map(prepare).collect::<Result<_>>()?;
        let arguments =
            Vec::from_iter(prepared.iter_mut().map(|it| std::mem::take(&mut it.arguments)));
        let (mut all, free) = (self.kept_outputs(program), self.free_outputs(program));
        free.iter().zip(wanted).for_each(|(&position, &is_wanted)| all[position] = is_wanted);
        let joining =
            Joining { batch: &self.batch_symbols, launches: &self.bindings.joint_launches };
        let outputs = program.run_rows(&arguments, joining, &all)?;
        let finish = |(prepared, mut outputs): (Prepared, Vec<Option<Tensor>>)| {
            let row = self.finish(prepared, &outputs)?.swap_remove(0);
            Ok((free.iter().map(|&position| outputs[position].take()).collect(), row))
        };
        prepared.into_iter().zip(outputs).map(finish).collect()
    }

    /// Joins the results of the rows of one call, and delivers each output to its sink.
    pub fn merge(
        &self,
        program: &Program,
        results: Vec<(Vec<Option<Tensor>>, Row)>,
        sinks: &[Sink<'_>],
    ) -> Result<(Vec<Delivered>, Vec<Row>)> {
        let (outputs, rows): (Vec<_>, Vec<_>) = results.into_iter().unzip();
        let deliver = |(number, (position, sink)): (usize, (usize, &Sink<'_>))| {
            let (name, view) = &program.procedure().outputs[position];
            let parts = Vec::from_iter(outputs.iter().filter_map(|row| row[number].clone()));
            if matches!(sink, Sink::Skip) {
                return Ok(Delivered::Skipped);
            }
            // After a branch, the batch may have a symbol of its own.
            let (shape, has_rank) = (
                &view.ty.shape,
                parts.iter().all(|part| part.shape().len() == view.ty.shape.len()),
            );
            let is_first = || {
                has_rank
                    && shape.first().is_some_and(|size| size.as_const().is_none())
                    && parts.iter().all(|part| part.shape()[0] == 1)
            };
            let axis = shape
                .iter()
                .position(|size| Some(size) == self.batch.as_ref())
                .or_else(|| is_first().then_some(0));
            let tensor = match axis.filter(|_| has_rank && parts.len() > 1) {
                Some(axis) => strided::joined(&parts, axis)?,
                None if parts.iter().all(|part| *part == parts[0]) => {
                    parts[0].clone().detached()?
                }
                None => {
                    return Err(RunError::Inputs(format!(
                        "output `{name}` has no axis for the rows, and they give it different values"
                    )));
                }
            };
            if let Sink::Into(buffer) = sink {
                buffer.fill(name, &tensor)
            } else {
                Ok(Delivered::Tensor(tensor))
            }
        };
        let delivered = self.free_outputs(program).into_iter().zip(sinks).enumerate().map(deliver);
        Ok((delivered.collect::<Result<_>>()?, rows))
    }
}
