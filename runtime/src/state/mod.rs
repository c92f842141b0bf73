//! [`State`]: outputs that are fed back to inputs in the next call, such as a key/value cache.

mod bindings;
mod chunks;
mod dense;
mod file;
mod pages;
mod row;
mod schema;
mod step;

use std::io::{Read, Write};
use std::sync::Arc;

pub use bindings::{Binding, Bindings, Family, Keeping};
pub(crate) use row::Row;
pub(crate) use schema::Schema;
pub(crate) use step::RowCall;

use crate::program::Program;
use crate::unstable::StateExt;
use crate::{Error, ErrorKind, Result, Tensor, strided};
use dense::Item;
use pages::Geometry;
use row::Value;

/// The tensors that a model carries from one call to the next; see [`crate::Model::new_state`].
///
/// It has a row for each item of the batch, and each row has a length of its own. It starts with no rows, and the
/// first call gives it zeros, with the sizes that it shares with that call's inputs and 0 for the others. A call
/// that fails or is cancelled leaves it unchanged.
///
/// A clone is independent of the original. On a CPU, clones and repeated rows share the positions of a cache that
/// they have in common, so no method but `get`, `set`, `save` and `load` copies one.
#[derive(Clone)]
pub struct State {
    pub(crate) schema: Arc<Schema>,
    pub(crate) rows: Vec<Row>,
}

fn misuse(problem: impl ToString) -> Error {
    Error::new(ErrorKind::Inputs, problem)
}

impl State {
    /// Returns the state to how it was before the first call.
    pub fn reset(&mut self) {
        self.rows.clear();
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.rows.len()
    }

    /// How many positions each row has been given, those that have left a sliding window included.
    pub fn lengths(&self) -> Vec<usize> {
        let count = |(unit, value): (usize, &Option<Value>)| match value
            .as_ref()
            .filter(|_| self.schema.grows(unit))
        {
            Some(Value::Paged(pages)) => pages.count(),
            other => other.map_or(0, Value::length),
        };
        self.rows.iter().map(|row| row.iter().enumerate().map(count).max().unwrap_or(0)).collect()
    }

    fn row(&self, row: usize) -> Result<&Row> {
        self.rows
            .get(row)
            .ok_or_else(|| misuse(format!("there is no row {row} in a state of {}", self.rows())))
    }

    /// Keeps these rows, in this order. A row that is named twice is repeated, and one that is not named is dropped.
    pub fn select(&mut self, rows: &[usize]) -> Result<()> {
        self.rows = rows.iter().map(|&row| self.row(row).cloned()).collect::<Result<_>>()?;
        self.reclaim(false);
        Ok(())
    }

    /// Appends the rows of another state of the same model.
    pub fn join(&mut self, other: &Self) -> Result<()> {
        other.check_model(&self.schema)?;
        self.rows.extend_from_slice(&other.rows);
        Ok(())
    }

    /// Keeps at most the first `length` positions of each row. It fails if some state is not a cache, since its
    /// earlier values are gone, or if a sliding window has left those positions too far behind.
    pub fn truncate(&mut self, length: usize) -> Result<()> {
        self.truncate_rows(0..self.rows(), length)
    }

    /// As [`State::truncate`], for one row.
    pub fn truncate_row(&mut self, row: usize, length: usize) -> Result<()> {
        self.row(row)?;
        self.truncate_rows(row..row + 1, length)
    }

    fn truncate_rows(&mut self, which: std::ops::Range<usize>, length: usize) -> Result<()> {
        let (schema, mut rows) = (&*self.schema, self.rows[which.clone()].to_vec());
        for (number, unit) in
            schema.units.iter().enumerate().filter(|(number, _)| schema.grows(*number))
        {
            let name = schema.name(number);
            unit.axis.ok_or_else(|| {
                misuse(format!("`{name}` is replaced by each call, so it cannot be truncated"))
            })?;
            for value in rows.iter_mut().filter_map(|row| row[number].as_mut()) {
                match value {
                    Value::Dense(item) => item.length = item.length.min(length),
                    Value::Paged(pages) => pages.truncate(&Geometry::new(schema, number), length).map_err(|least| {
                        misuse(format!("the window of `{name}` has slid too far to go back to {length} positions; the least is {least}"))
                    })?,
                }
            }
        }
        self.rows.splice(which, rows);
        self.reclaim(false);
        Ok(())
    }

    /// Lets the rows write over the positions after their own, where no other row has those or `is_alone` is set.
    fn reclaim(&self, is_alone: bool) {
        for unit in 0..self.schema.units.len() {
            let values = || self.rows.iter().filter_map(|row| row[unit].as_ref());
            values()
                .filter_map(Value::pages)
                .for_each(|pages| pages.reclaim(&Geometry::new(&self.schema, unit), is_alone));
            let items = Vec::from_iter(values().filter_map(Value::item));
            items
                .chunk_by(|a, b| Arc::ptr_eq(&a.buffer, &b.buffer))
                .for_each(|run| Item::reclaim(run, is_alone));
        }
    }

    /// Copies the value that the next call gets for this input, or gives `None` if it has none yet. A row that is
    /// shorter than another gets zeros in front. It fails if the input is not bound.
    pub fn get(&self, input: &str) -> Result<Option<Tensor>> {
        let place @ (unit, _) = self.schema.find(input)?;
        let read =
            |row: &Row| row[unit].as_ref().map(|value| self.schema.read(place, value)).transpose();
        let parts: Option<Vec<Tensor>> = self.rows.iter().map(read).collect::<Result<_, _>>()?;
        match (parts.unwrap_or_default(), self.schema.units[unit].rows) {
            (parts, Some(axis)) if parts.len() > 1 => Ok(Some(strided::joined(&parts, axis)?)),
            (parts, _) if parts.iter().all(|part| *part == parts[0]) => {
                Ok(parts.into_iter().next())
            }
            _ => Err(misuse(format!(
                "`{input}` has no axis for the rows, and they hold different values"
            ))),
        }
    }

    /// Replaces the whole state by copies of these values of its inputs. The inputs that are not named start as zeros.
    pub fn set<N: AsRef<str>>(
        &mut self,
        values: impl IntoIterator<Item = (N, Tensor)>,
    ) -> Result<()> {
        let values = Vec::from_iter(values);
        let mut placed =
            Vec::from_iter(self.schema.units.iter().map(|unit| vec![None; unit.members.len()]));
        for (name, tensor) in &values {
            let (unit, member) = self.schema.find(name.as_ref())?;
            if placed[unit][member].replace(tensor).is_some() {
                return Err(misuse(format!("`{}` was given twice", name.as_ref())));
            }
        }
        self.rows = self.schema.rows_of(&placed)?;
        Ok(())
    }

    /// Writes the state in the format that [`State::load`] reads.
    pub fn save(&self, to: impl Write) -> Result<()> {
        self.schema.write(&self.rows, to)
    }

    /// Replaces the state by one that was saved. It fails if that is damaged, or of another model.
    pub fn load(&mut self, from: impl Read) -> Result<()> {
        self.rows = self.schema.load(from)?;
        Ok(())
    }

    pub(crate) fn check_model(&self, schema: &Arc<Schema>) -> Result<()> {
        Arc::ptr_eq(&self.schema, schema)
            .then_some(())
            .ok_or_else(|| misuse("the state is of another model"))
    }
}

impl std::fmt::Debug for State {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("State").field("lengths", &self.lengths()).finish_non_exhaustive()
    }
}

impl StateExt for State {
    fn rewind(&mut self, earlier: &Self) {
        self.clone_from(earlier);
        self.reclaim(true);
    }

    fn dtype(&self, input: &str) -> Option<crate::DType> {
        self.schema.find(input).ok().map(|(unit, _)| self.schema.units[unit].dtype)
    }

    fn with_arguments<T>(
        &self,
        program: &Program,
        free: Vec<Tensor>,
        work: impl FnOnce(&[Tensor]) -> Result<T>,
    ) -> Result<T> {
        work(&self.schema.prepare(program, &self.rows, free)?.arguments)
    }
}
