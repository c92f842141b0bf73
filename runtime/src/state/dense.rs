//! One row of a binding that is not paged: an item of a tensor that holds a whole batch.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicUsize, fence};

use anyshape_core::{Tensor, TensorError};

use super::schema::{Schema, Unit};
use crate::account::Charge;
use crate::program::Program;
use crate::strided::{self, Strided};

pub struct Buffer {
    pub tensor: Tensor,
    /// How many positions some row has. A call may append after them in place.
    filled: AtomicUsize,
    _charge: Charge,
}

#[derive(Clone)]
pub struct Item {
    pub buffer: Arc<Buffer>,
    /// Its index along the axis of the rows.
    pub row: usize,
    /// Its positions, if it is a cache. The buffer may have more.
    pub length: usize,
}

impl Buffer {
    pub fn new(schema: &Schema, tensor: Tensor, filled: usize) -> Result<Arc<Self>, TensorError> {
        let _charge =
            schema.account.charge(if tensor.is_on_device() { 0 } else { tensor.byte_len() })?;
        Ok(Arc::new(Self { tensor, filled: filled.into(), _charge }))
    }
}

impl Item {
    /// The shape of this many rows like it.
    pub fn shape(&self, unit: &Unit, rows: usize) -> Vec<usize> {
        let mut shape = self.buffer.tensor.shape().to_vec();
        unit.rows.into_iter().for_each(|axis| shape[axis] = rows);
        unit.axis.into_iter().for_each(|axis| shape[axis] = self.length);
        shape
    }

    /// Whether both are the same positions of the same buffer.
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.buffer, &other.buffer)
            && (self.row, self.length) == (other.row, other.length)
    }

    /// The buffer that consists of just `items`, which are like this one, in order.
    fn common(&self, unit: &Unit, items: &[&Self]) -> Option<&Arc<Buffer>> {
        let rows = unit.rows.map_or(1, |axis| self.buffer.tensor.shape()[axis]);
        let is_next = |(row, item): (usize, &&Self)| {
            item.row == row && Arc::ptr_eq(&item.buffer, &self.buffer)
        };
        (items.len() == rows && items.iter().enumerate().all(is_next)).then_some(&self.buffer)
    }

    /// Copies `items`, which are like this one, to the host, with room for `capacity` positions.
    pub fn copied(
        &self,
        unit: &Unit,
        items: &[&Self],
        capacity: usize,
    ) -> Result<Tensor, TensorError> {
        let mut shape = self.shape(unit, items.len());
        unit.axis.into_iter().for_each(|axis| shape[axis] = capacity);
        strided::filled(unit.dtype, &shape, |to| {
            for (row, run) in items
                .chunk_by(|a, b| Arc::ptr_eq(&a.buffer, &b.buffer))
                .scan(0, |next, run| Some((std::mem::replace(next, *next + run.len()), run)))
            {
                let host = run[0].buffer.tensor.to_host()?;
                for (row, item) in (row..).zip(run) {
                    // SAFETY: an item's positions never change, and the result is new.
                    unsafe {
                        to.clone().at(unit.rows, row).copy_from(
                            &Strided::of(&host).at(unit.rows, item.row),
                            &item.shape(unit, 1),
                        )
                    };
                }
            }
            Ok(())
        })
    }

    /// `items`, which are like this one, as one tensor.
    pub fn joined(&self, unit: &Unit, items: &[&Self]) -> Result<Tensor, TensorError> {
        match self
            .common(unit, items)
            .filter(|it| it.tensor.shape() == self.shape(unit, items.len()))
        {
            Some(buffer) => Ok(buffer.tensor.clone()),
            None => self.copied(unit, items, self.length),
        }
    }

    /// A buffer with `items`, which are like this one, in which `program` may append up to `length`.
    pub fn with_room(
        &self,
        (schema, unit): (&Schema, &Unit),
        items: &[&Self],
        length: usize,
        program: &Program,
    ) -> Result<Arc<Buffer>, TensorError> {
        let capacity = unit.axis.map_or(0, |axis| self.buffer.tensor.shape()[axis]);
        let is_usable = |buffer: &&Arc<Buffer>| {
            length <= capacity
                && buffer.tensor.is_on_device() == program.is_on_device()
                && buffer.filled.compare_exchange(self.length, length, Relaxed, Relaxed).is_ok()
        };
        if let Some(buffer) = self.common(unit, items).filter(is_usable) {
            return Ok(buffer.clone());
        }
        let capacity = if length > capacity { length.max(2 * capacity) } else { capacity };
        Buffer::new(schema, program.place(&self.copied(unit, items, capacity)?)?, length)
    }

    /// Lets `items`, of one buffer, append to it again, if no other row has it or `is_alone` is set.
    pub fn reclaim(items: &[&Self], is_alone: bool) {
        let Some(first) =
            items.first().filter(|it| is_alone || Arc::strong_count(&it.buffer) == items.len())
        else {
            return;
        };
        // The last reads of a row that another thread has dropped must come before the next write.
        fence(Acquire);
        first
            .buffer
            .filled
            .store(items.iter().fold(0, |most, item| most.max(item.length)), Relaxed);
    }
}
