//! A row of a state, and its conversions from and to tensors.

use anyshape_core::{Tensor, TensorError};
use anyshape_program::run::{self, RunError};

use super::dense::{Buffer, Item};
use super::pages::{Geometry, Pages};
use super::schema::Schema;
use crate::strided::{self, Strided};

/// The value of each unit. It is `None` until a call gives it sizes, and then starts as zeros.
pub type Row = Vec<Option<Value>>;

#[derive(Clone)]
pub enum Value {
    Paged(Pages),
    Dense(Item),
}

impl Value {
    /// The positions that the model sees.
    pub fn length(&self) -> usize {
        match self {
            Self::Paged(pages) => pages.length,
            Self::Dense(item) => item.length,
        }
    }

    pub fn pages(&self) -> Option<&Pages> {
        if let Self::Paged(pages) = self { Some(pages) } else { None }
    }

    pub fn item(&self) -> Option<&Item> {
        if let Self::Dense(item) = self { Some(item) } else { None }
    }
}

impl Schema {
    /// The shape of this many rows like `value`, of the unit with this number.
    pub fn shape(&self, unit: usize, value: &Value, rows: usize) -> Vec<usize> {
        match value {
            Value::Paged(pages) => Geometry::new(self, unit).shape(rows, pages.length),
            Value::Dense(item) => item.shape(&self.units[unit], rows),
        }
    }

    /// Whether the two rows can be items of one batch.
    pub fn are_alike(&self, ours: &Row, theirs: &Row) -> bool {
        (0..self.units.len()).all(|unit| {
            match (&ours[unit], &theirs[unit], self.units[unit].rows) {
                (Some(a), Some(b), Some(_)) => self.shape(unit, a, 1) == self.shape(unit, b, 1),
                (Some(Value::Paged(a)), Some(Value::Paged(b)), None) => a.is(b),
                (Some(Value::Dense(a)), Some(Value::Dense(b)), None) => a.is(b),
                (a, b, _) => a.is_none() && b.is_none(),
            }
        })
    }

    /// Copies one row of one member of a unit.
    pub fn read(
        &self,
        (unit, member): (usize, usize),
        value: &Value,
    ) -> Result<Tensor, TensorError> {
        match value {
            Value::Dense(item) => item.copied(&self.units[unit], &[item], item.length),
            Value::Paged(pages) => {
                strided::filled(self.units[unit].dtype, &self.shape(unit, value, 1), |to| {
                    // SAFETY: the tensor is new, and has the row's shape.
                    unsafe { pages.read(&Geometry::new(self, unit), member, &to) };
                    Ok(())
                })
            }
        }
    }

    /// Gives a unit of `rows` copies of its members' tensors, which have this `shape`. A missing one is zeros.
    pub fn assign(
        &self,
        number: usize,
        shape: &[usize],
        tensors: &[Option<&Tensor>],
        rows: &mut [Row],
    ) -> Result<(), RunError> {
        let unit = &self.units[number];
        let length = unit.axis.map_or(0, |axis| shape[axis]);
        let hosts = tensors.iter().map(|tensor| tensor.map(Tensor::to_host).transpose());
        let hosts: Vec<Option<Tensor>> = hosts.collect::<Result<_, _>>()?;
        let source = |host: &Option<Tensor>| {
            host.as_ref().map_or_else(|| Strided::zeros(unit.dtype, shape.len()), Strided::of)
        };
        if number >= self.bindings.families.len() {
            let copy = strided::filled(unit.dtype, shape, |to| {
                // SAFETY: both have this shape, and the copy is new.
                hosts[0].iter().for_each(|host| unsafe { to.copy_from(&Strided::of(host), shape) });
                Ok::<_, TensorError>(())
            });
            self.assign_buffer(number, &Buffer::new(self, copy?, length)?, length, rows);
            return Ok(());
        }
        let (geometry, added) = (
            Geometry::new(self, number),
            if hosts.iter().any(Option::is_some) { length } else { 0 },
        );
        let mut pages = Pages::default();
        for (at, row) in rows.iter_mut().enumerate() {
            if at == 0 || unit.rows.is_some() {
                let sources =
                    Vec::from_iter(hosts.iter().map(|host| source(host).at(unit.rows, at)));
                // SAFETY: the callers have checked that each tensor has these rows and the family's other sizes.
                unsafe { pages.write(&geometry, [0, added, length], &sources) }?;
            }
            row[number] = Some(Value::Paged(pages.clone()));
        }
        Ok(())
    }

    /// Makes `rows` the items of `buffer`.
    pub fn assign_buffer(
        &self,
        unit: usize,
        buffer: &std::sync::Arc<Buffer>,
        length: usize,
        rows: &mut [Row],
    ) {
        for (at, row) in rows.iter_mut().enumerate() {
            let at = if self.units[unit].rows.is_some() { at } else { 0 };
            row[unit] = Some(Value::Dense(Item { buffer: buffer.clone(), row: at, length }));
        }
    }

    /// Makes the rows that hold `values`, which are given by unit and member.
    pub fn rows_of(&self, values: &[Vec<Option<&Tensor>>]) -> Result<Vec<Row>, RunError> {
        let (mut count, mut shapes) = (None, vec![None; self.units.len()]);
        for ((unit, tensors), first) in self.units.iter().zip(values).zip(&mut shapes) {
            for (binding, tensor) in
                unit.members.iter().zip(tensors).filter_map(|(it, tensor)| Some((it, (*tensor)?)))
            {
                let (name, shape) = (self.bindings.name(binding), tensor.shape());
                let refuse = |problem: String| Err(RunError::Inputs(format!("`{name}` {problem}")));
                if tensor.dtype() != unit.dtype {
                    return refuse(run::mismatch(tensor.dtype(), unit.dtype));
                } else if shape.len() != unit.shape.len() {
                    return refuse(format!(
                        "has shape {shape:?}, but must have rank {}",
                        unit.shape.len()
                    ));
                }
                let mut due = first.get_or_insert(shape).to_vec();
                due.iter_mut().zip(&unit.shape).for_each(|(due, size)| {
                    *due = size.as_const().map_or(*due, |size| size as usize)
                });
                unit.rows
                    .into_iter()
                    .for_each(|axis| due[axis] = *count.get_or_insert(shape[axis]));
                if shape != due {
                    return refuse(format!(
                        "has shape {shape:?}, but the model and the rest of the state need {due:?}"
                    ));
                }
            }
        }
        let count = count.unwrap_or(usize::from(shapes.iter().any(Option::is_some)));
        // A tensor without elements can claim any number of rows.
        self.account.make_room(count.saturating_mul(self.units.len() * size_of::<Value>()))?;
        let mut rows = vec![vec![None; self.units.len()]; count];
        for (unit, shape) in
            shapes.into_iter().enumerate().filter_map(|(unit, shape)| Some((unit, shape?)))
        {
            self.assign(unit, shape, &values[unit], &mut rows)?;
        }
        Ok(rows)
    }
}
