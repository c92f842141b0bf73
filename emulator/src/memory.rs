//! Global and shared memory, with checks of bounds, alignment and races.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::Result;

/// The address of dynamic shared memory. It is not 0, so that a kernel cannot leave it out.
pub const SHARED_START: u64 = 1024;
/// The byte that fills new memory. It makes a NaN in every float type.
const POISON: u8 = 0xff;

fn check_alignment(address: u64, len: usize) -> Result {
    if address & (len as u64 - 1) != 0 {
        return Err(format!("address {address:#x} is misaligned for {len} bytes"));
    }
    Ok(())
}

/// The device's allocations. Their addresses are the host's, as with unified addressing.
#[derive(Default)]
pub struct Global {
    /// By its address, each allocation's storage and the aligned part of that which is in use.
    allocations: BTreeMap<u64, (Vec<u8>, Range<usize>)>,
    pub used: usize,
}

impl Global {
    pub fn allocate(&mut self, len: usize) -> u64 {
        const ALIGNMENT: usize = 256;
        let storage = vec![POISON; len + ALIGNMENT];
        let start = storage.as_ptr().align_offset(ALIGNMENT);
        let address = storage[start..].as_ptr() as u64;
        self.allocations.insert(address, (storage, start..start + len));
        self.used += len;
        address
    }

    pub fn free(&mut self, address: u64) {
        self.used -= self.allocations.remove(&address).expect("no such allocation").1.len();
    }

    /// The bytes at `address`, if one allocation has them all.
    pub fn find(&mut self, address: u64, len: usize) -> Option<&mut [u8]> {
        let (start, (storage, used)) = self.allocations.range_mut(..=address).next_back()?;
        storage[used.clone()].get_mut((address - start) as usize..)?.get_mut(..len)
    }

    /// The bytes of one instruction's access.
    pub fn access(&mut self, address: u64, len: usize) -> Result<&mut [u8]> {
        check_alignment(address, len)?;
        self.find(address, len)
            .ok_or_else(|| format!("address {address:#x} is not in global memory"))
    }
}

/// The number of barriers before an access, above the number of its thread.
type Stamp = u32;
const THREAD_BITS: u32 = 11;
/// Stands for several threads, or for the tensor cores.
pub const SEVERAL: usize = (1 << THREAD_BITS) - 1;
/// The stamp of a byte that an asynchronous copy may still write.
const IN_FLIGHT: Stamp = Stamp::MAX;

/// A block's shared memory. Two threads race if they touch a byte between the same two barriers,
/// and one of them writes it.
pub struct Shared {
    bytes: Vec<u8>,
    written: Vec<Stamp>,
    read: Vec<Stamp>,
    /// The least stamp since the last barrier.
    epoch: Stamp,
}

fn is_other(stamp: Stamp, epoch: Stamp, own: Stamp) -> bool {
    (stamp >= epoch) & (stamp != own)
}

impl Shared {
    pub fn new(len: usize) -> Self {
        let (written, read) = (vec![0; len], vec![0; len]);
        Self { bytes: vec![POISON; len], written, read, epoch: 1 << THREAD_BITS }
    }

    pub fn pass_barrier(&mut self) {
        self.epoch += 1 << THREAD_BITS;
        if self.epoch >> 31 == 1 {
            let stamps = self.written.iter_mut().chain(&mut self.read);
            stamps.filter(|stamp| **stamp != IN_FLIGHT).for_each(|stamp| *stamp = 0);
            self.epoch = 1 << THREAD_BITS;
        }
    }

    #[inline]
    fn range(&self, address: u64, len: usize) -> Result<Range<usize>> {
        check_alignment(address, len)?;
        let start = address.wrapping_sub(SHARED_START) as usize;
        if start >= self.bytes.len() || start + len > self.bytes.len() {
            return Err(format!("address {address:#x} is not in shared memory"));
        }
        Ok(start..start + len)
    }

    #[inline]
    pub fn load(&mut self, address: u64, len: usize, thread: usize) -> Result<&[u8]> {
        let (range, epoch) = (self.range(address, len)?, self.epoch);
        let (own, mut races) = (epoch + thread as Stamp, false);
        for (&written, read) in
            self.written[range.clone()].iter().zip(&mut self.read[range.clone()])
        {
            races |= is_other(written, epoch, own);
            *read = if is_other(*read, epoch, own) { epoch + SEVERAL as Stamp } else { own };
        }
        if races { Err(race(address)) } else { Ok(&self.bytes[range]) }
    }

    pub fn store(&mut self, address: u64, len: usize, thread: usize) -> Result<&mut [u8]> {
        let (range, own) = (self.range(address, len)?, self.epoch + thread as Stamp);
        let mut stamps = self.written[range.clone()].iter().chain(&self.read[range.clone()]);
        if stamps.any(|&stamp| is_other(stamp, self.epoch, own)) {
            return Err(race(address));
        }
        self.written[range.clone()].fill(own);
        Ok(&mut self.bytes[range])
    }

    /// Stores `bytes`, which no thread may touch before [`Shared::finish_copy`].
    pub fn start_copy(&mut self, address: u64, bytes: &[u8], thread: usize) -> Result {
        self.store(address, bytes.len(), thread)?.copy_from_slice(bytes);
        let range = self.range(address, bytes.len())?;
        self.written[range].fill(IN_FLIGHT);
        Ok(())
    }

    pub fn finish_copy(&mut self, address: u64, len: usize, thread: usize) -> Result {
        let range = self.range(address, len)?;
        self.written[range].fill(self.epoch + thread as Stamp);
        Ok(())
    }
}

#[cold]
fn race(address: u64) -> String {
    format!("data race on address {address:#x} of shared memory")
}
