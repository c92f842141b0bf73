//! One row of a family of caches, in blocks that rows share.
//!
//! A position is written once, before any other row can see it. The row that ends where a block is filled
//! to may append there, whoever else has the block. Any other first copies that one block.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use anyshape_core::{AlignedBytes, DType, Tensor, TensorError};

use super::schema::Schema;
use crate::account::Charge;
use crate::strided::Strided;

/// How many positions stay, at least, after they have left a sliding window, so that it can be truncated.
pub const HISTORY: usize = 256;

/// A pool that starts at this address, and has this many bytes, holds every block of the process.
const LOWEST_ADDRESS: usize = AlignedBytes::ALIGN;
const ADDRESS_SPACE: usize = 1 << 56;

/// Some adjacent positions of each cache of a family.
struct Block {
    bytes: AlignedBytes,
    /// How many of them some row has written.
    filled: AtomicUsize,
    _charge: Charge,
}

#[derive(Clone, Default)]
pub struct Pages {
    blocks: Vec<Arc<Block>>,
    /// The positions that a sliding window has left behind: those that are gone, and those still in `blocks`.
    forgotten: usize,
    hidden: usize,
    /// The positions that the model sees, and how many of those are stored. The rest are zeros.
    pub length: usize,
    stored: usize,
}

/// Where the elements of a family lie in its blocks.
#[derive(Clone, Copy)]
pub struct Geometry<'s> {
    schema: &'s Schema,
    family: usize,
    dtype: DType,
    axis: usize,
    block: usize,
    /// The elements of one cache in a block.
    region: usize,
}

impl<'s> Geometry<'s> {
    pub fn new(schema: &'s Schema, family: usize) -> Self {
        let (unit, block) = (&schema.units[family], schema.bindings.families[family].block);
        let axis = unit.axis.expect("a cache has positions");
        let geometry = Self { schema, family, dtype: unit.dtype, axis, block, region: 0 };
        Self { region: geometry.shape(1, block).iter().product(), ..geometry }
    }

    /// The shape of a cache with this many rows and positions. Its other sizes are fixed.
    pub fn shape(&self, rows: usize, positions: usize) -> Vec<usize> {
        let sizes = self.schema.units[self.family].shape.iter().enumerate();
        sizes
            .map(|(axis, size)| {
                if axis == self.axis {
                    positions
                } else {
                    size.as_const().map_or(rows, |size| size as usize)
                }
            })
            .collect()
    }

    fn members(&self) -> usize {
        self.schema.units[self.family].members.len()
    }

    fn strides(&self) -> &[usize] {
        &self.schema.bindings.families[self.family].strides
    }

    fn within(&self, block: &Block, member: usize, position: usize) -> Strided {
        let start = block.bytes.start().wrapping_add(member * self.region * self.dtype.size());
        Strided::new(start, self.dtype, self.strides()).at(self.axis, position)
    }

    /// A block, which may hold anything.
    fn allocate(&self) -> Result<Block, TensorError> {
        let (account, count) = (&self.schema.account, self.members() * self.region);
        let _charge = account.charge(count * self.dtype.size())?;
        Ok(Block {
            bytes: account.recycler.for_tensor(self.dtype, &[count])?,
            filled: 0.into(),
            _charge,
        })
    }

    /// The pool of each cache and then the table, for `rows` of this `length`, and what they refer to besides
    /// the rows' blocks. With `is_copied` the pools are tensors of their own, as a device needs. Otherwise they
    /// span the address space, and may only be given to kernels, while the rows live.
    pub fn arguments(
        &self,
        rows: &[&Pages],
        length: usize,
        is_copied: bool,
    ) -> Result<(Vec<Tensor>, AlignedBytes), TensorError> {
        let (size, step) = (self.dtype.size(), self.strides()[self.axis]);
        let has_zeros = rows.iter().any(|row| row.stored < length);
        let zeros =
            AlignedBytes::zeroed(usize::from(has_zeros) * self.members() * self.region * size)?;
        let (mut copied, mut table) = (Vec::new(), Vec::with_capacity(rows.len() * length));
        let element = |start: *mut u8| (start.expose_provenance() - LOWEST_ADDRESS) / size;
        for row in rows {
            let end = table.len() + length;
            for (block, span, _) in row.spans(self, 0..row.stored) {
                copied.extend(is_copied.then_some(block));
                let start = if is_copied {
                    copied.len() * self.region
                } else {
                    element(block.bytes.start())
                };
                table.extend(span.map(|position| (start + position * step) as i64));
            }
            table.resize(end, if is_copied { 0 } else { element(zeros.start()) as i64 });
        }
        let pool = |member: usize| {
            if !is_copied {
                let start =
                    std::ptr::with_exposed_provenance(LOWEST_ADDRESS + member * self.region * size);
                // SAFETY: only kernels read the tensor, where the table points, and the caller keeps that alive.
                return unsafe {
                    Tensor::borrowed(
                        self.dtype,
                        &[ADDRESS_SPACE / size],
                        std::ptr::slice_from_raw_parts(start, ADDRESS_SPACE),
                    )
                };
            }
            let bytes = AlignedBytes::for_tensor(self.dtype, &[1 + copied.len(), self.region])?;
            let mut regions = (1..).map(|n| {
                Strided::new(
                    bytes.start().wrapping_add(n * self.region * size),
                    self.dtype,
                    self.strides(),
                )
            });
            for row in rows {
                for ((block, span, _), to) in row.spans(self, 0..row.stored).zip(&mut regions) {
                    // SAFETY: the row has these positions, and the pool is new.
                    unsafe {
                        to.at(self.axis, span.start).copy_from(
                            &self.within(block, member, span.start),
                            &self.shape(1, span.len()),
                        )
                    };
                }
            }
            Tensor::from_aligned(self.dtype, &[bytes.len() / size], bytes)
        };
        let table = Tensor::new(&[rows.len(), length], &table);
        Ok(((0..self.members()).map(pool).chain([table]).collect::<Result<_, _>>()?, zeros))
    }
}

impl Pages {
    /// How many positions the row has been given.
    pub fn count(&self) -> usize {
        self.forgotten + self.hidden + self.stored
    }

    /// How many positions a sliding window has left behind, and how many zeros end the row.
    pub fn margins(&self) -> [usize; 2] {
        [self.forgotten + self.hidden, self.length - self.stored]
    }

    /// Restores the [margins](Pages::margins) of a row that has just been written whole, if it has that many zeros.
    pub fn set_margins(
        &mut self,
        geometry: &Geometry<'_>,
        [dropped, zeros]: [usize; 2],
    ) -> Option<()> {
        self.keep(geometry, self.length.checked_sub(zeros)?);
        self.forgotten = dropped;
        Some(())
    }

    /// Whether both are the same positions of the same blocks.
    pub fn is(&self, other: &Self) -> bool {
        (self.hidden, self.stored, self.length) == (other.hidden, other.stored, other.length)
            && self.blocks.iter().map(Arc::as_ptr).eq(other.blocks.iter().map(Arc::as_ptr))
    }

    /// The blocks that hold `positions`, each with its own range of them and the first's distance from the start.
    fn spans(
        &self,
        geometry: &Geometry<'_>,
        positions: std::ops::Range<usize>,
    ) -> impl Iterator<Item = (&Block, std::ops::Range<usize>, usize)> {
        let (block, first, end) =
            (geometry.block, self.hidden + positions.start, self.hidden + positions.end);
        (first / block..end.div_ceil(block)).filter(move |_| first < end).map(move |number| {
            let [from, to] = [first.max(number * block), end.min((number + 1) * block)];
            (&*self.blocks[number], from - number * block..to - number * block, from - first)
        })
    }

    /// Copies the stored positions of one cache.
    ///
    /// # Safety
    ///
    /// `to` must have room for one row of [`Pages::length`] positions, which no other thread uses.
    pub unsafe fn read(&self, geometry: &Geometry<'_>, member: usize, to: &Strided) {
        for (block, span, done) in self.spans(geometry, 0..self.stored) {
            let from = geometry.within(block, member, span.start);
            // SAFETY: a row's positions never change, and the caller vouches for `to`.
            unsafe {
                to.clone().at(geometry.axis, done).copy_from(&from, &geometry.shape(1, span.len()))
            };
        }
    }

    /// Keeps the first `start` positions, appends `added` from each of `sources`, and takes the new `length`.
    ///
    /// # Safety
    ///
    /// There must be a source for each cache, with one row of `added` positions.
    pub unsafe fn write(
        &mut self,
        geometry: &Geometry<'_>,
        [start, added, length]: [usize; 3],
        sources: &[Strided],
    ) -> Result<(), TensorError> {
        if start == 0 {
            *self = Self::default();
        }
        self.keep(geometry, start.min(self.stored));
        let zeros = Strided::zeros(geometry.dtype, geometry.strides().len());
        // SAFETY: zeros have any shape, and the caller vouches for the sources.
        unsafe {
            self.append(geometry, start - self.stored, |_| &zeros)?;
            self.append(geometry, added, |member| &sources[member])?;
        }
        let dropped = self.stored.saturating_sub(length);
        (self.hidden, self.stored, self.length) =
            (self.hidden + dropped, self.stored - dropped, length);
        let old = self.hidden.saturating_sub(HISTORY.max(length)) / geometry.block;
        self.blocks.drain(..old);
        (self.forgotten, self.hidden) =
            (self.forgotten + old * geometry.block, self.hidden - old * geometry.block);
        Ok(())
    }

    fn keep(&mut self, geometry: &Geometry<'_>, stored: usize) {
        self.stored = stored;
        self.blocks.truncate((self.hidden + stored).div_ceil(geometry.block));
    }

    /// # Safety
    ///
    /// Each source must have one row of `added` positions.
    unsafe fn append<'a>(
        &mut self,
        geometry: &Geometry<'_>,
        added: usize,
        source: impl Fn(usize) -> &'a Strided,
    ) -> Result<(), TensorError> {
        let (block, end) = (geometry.block, self.hidden + self.stored);
        let (used, filled) = (end % block, block.min(end % block + added));
        // The claim only has to be unique. Whoever shares the written positions gets them from this thread.
        if let Some(last) = self.blocks.last_mut().filter(|_| used > 0 && added > 0)
            && last.filled.compare_exchange(used, filled, Relaxed, Relaxed).is_err()
        {
            let copy = Block { filled: filled.into(), ..geometry.allocate()? };
            for member in 0..geometry.members() {
                // SAFETY: the row has these positions, and the copy is new.
                unsafe {
                    geometry
                        .within(&copy, member, 0)
                        .copy_from(&geometry.within(last, member, 0), &geometry.shape(1, used))
                };
            }
            *last = copy.into();
        }
        while self.blocks.len() * block < end + added {
            let filled = block.min(end + added - self.blocks.len() * block).into();
            self.blocks.push(Block { filled, ..geometry.allocate()? }.into());
        }
        for (block, span, done) in self.spans(geometry, self.stored..self.stored + added) {
            let shape = geometry.shape(1, span.len());
            for member in 0..geometry.members() {
                // SAFETY: this row has claimed these positions, so nothing else uses them.
                unsafe {
                    geometry
                        .within(block, member, span.start)
                        .copy_from(&source(member).clone().at(geometry.axis, done), &shape)
                };
            }
        }
        self.stored += added;
        Ok(())
    }

    /// Goes back to when the row had been given `count` positions. Otherwise it gives the least count but 0 that it
    /// could go back to.
    pub fn truncate(&mut self, geometry: &Geometry<'_>, count: usize) -> Result<(), usize> {
        let before = self.forgotten + self.hidden;
        if count >= self.count() {
            self.length = self.length.min(count - before);
            return Ok(());
        } else if count == 0 {
            *self = Self::default();
            return Ok(());
        }
        // Once a window has slid, the model sees as many positions as it does now.
        self.length = if before == 0 { count } else { count.min(self.stored) };
        self.hidden = (count - self.length)
            .checked_sub(self.forgotten)
            .ok_or(self.forgotten + self.stored)?;
        self.keep(geometry, self.length);
        Ok(())
    }

    /// Lets the row append to its last block again, if no other row has it or `is_alone` is set.
    pub fn reclaim(&self, geometry: &Geometry<'_>, is_alone: bool) {
        let used = (self.hidden + self.stored) % geometry.block;
        if let Some(last) =
            self.blocks.last().filter(|last| used > 0 && (is_alone || Arc::strong_count(last) == 1))
        {
            // The last reads of a row that another thread has dropped must come before the next write.
            std::sync::atomic::fence(std::sync::atomic::Ordering::Acquire);
            last.filled.store(used, Relaxed);
        }
    }
}
