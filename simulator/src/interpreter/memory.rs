//! The simulated memory of one launch, with a race detector that records each element's last
//! accesses.

use std::cell::Cell;

use anyshape_loops::{Buf, Nest, Role};

/// A byte of a simulated device. It is `None` until it is written.
pub type Byte = Cell<Option<u8>>;

/// The kind of a write.
#[derive(Clone, Copy, PartialEq)]
pub enum WriteKind {
    Write,
    /// The start of an asynchronous copy to the element.
    AsyncCopyStart,
    /// The end of an asynchronous copy, once its thread has waited for it.
    AsyncCopyEnd,
    /// An atomic maximum.
    AtomicMax,
}

/// The time and the thread of an access. Epochs count from 1, and a new one starts with each block
/// and after each barrier.
#[derive(Clone, Copy, Default)]
struct Stamp {
    epoch: u32,
    thread: u16,
}

/// Markers that take the place of a thread's number in a [`Stamp`].
const SEVERAL: u16 = u16::MAX;
const ATOMIC: u16 = u16::MAX - 1;
const IN_FLIGHT: u16 = u16::MAX - 2;

#[derive(Clone, Copy, Default)]
struct History {
    write: Stamp,
    read: Stamp,
}

struct Region<'m> {
    bytes: &'m [Byte],
    /// The bytes of one element.
    size: usize,
    /// The buffer's first entry in `histories`, and the entries for each element. `None` for an
    /// input.
    history: Option<(usize, usize)>,
}

/// A launch's buffers. The default has none: every read gives zero, and nothing is checked.
#[derive(Default)]
pub struct Memory<'m> {
    regions: Vec<Region<'m>>,
    shared: &'m [Byte],
    /// The last accesses to each element. Shared memory comes first, where buffers of different
    /// types may use the same bytes in turn.
    histories: Vec<History>,
    shared_histories: usize,
    epoch: u32,
    /// The block's first epoch.
    block_epoch: u32,
}

impl<'m> Memory<'m> {
    pub fn new(nest: &Nest, given: &[&'m [Byte]], shared: &'m [Byte]) -> Result<Self, String> {
        let taken = nest.parameters().count();
        if given.len() != taken {
            return Err(format!("{} buffers given for {taken}", given.len()));
        }
        for (n, (buf, ours)) in nest.parameters().zip(given).enumerate() {
            let overlaps = |(m, theirs): (usize, &&[Byte])| {
                let (a, b) = (ours.as_ptr_range(), theirs.as_ptr_range());
                m != n && a.start.max(b.start) < a.end.min(b.end)
            };
            if nest.buffers[buf.get()].role != Role::Input && given.iter().enumerate().any(overlaps)
            {
                return Err(format!("buffer {} is written, and overlaps another", buf.get()));
            }
        }
        let in_shared = nest.buffers.iter().filter(|b| matches!(b.role, Role::Shared { .. }));
        let grain = in_shared.map(|buffer| buffer.dtype.size()).min().unwrap_or(1);
        let (shared_histories, mut given) = (shared.len() / grain, given.iter());
        let (mut regions, mut end) = (Vec::new(), shared_histories);
        for buffer in &nest.buffers {
            let size = buffer.dtype.size();
            regions.push(if let Role::Shared { start, length } = buffer.role {
                let bytes = &shared[start as usize..][..length as usize * size];
                Region { bytes, size, history: Some((start as usize / grain, size / grain)) }
            } else {
                let bytes = given.next().expect("counted above");
                let history = (buffer.role != Role::Input).then_some((end, 1));
                end += history.map_or(0, |_| bytes.len() / size);
                Region { bytes, size, history }
            });
        }
        let histories = vec![History::default(); end];
        Ok(Self { regions, shared, histories, shared_histories, epoch: 0, block_epoch: 0 })
    }

    pub fn is_absent(&self) -> bool {
        self.regions.is_empty()
    }

    pub fn start_block(&mut self) {
        self.shared.iter().for_each(|byte| byte.set(None));
        self.histories[..self.shared_histories].fill(History::default());
        self.barrier();
        self.block_epoch = self.epoch;
    }

    pub fn barrier(&mut self) {
        self.epoch += 1;
    }

    pub fn read(&mut self, buf: Buf, offset: i64, thread: usize) -> Result<u64, String> {
        let (bytes, entries) = self.element(buf, offset, thread)?;
        let now = Stamp { epoch: self.epoch, thread: thread as u16 };
        for entry in entries {
            let History { write, read } = self.histories[entry];
            self.check_order(write, now, ["reads", "writes"], offset)?;
            // A read by an earlier block races with every later write, so that one is kept.
            if read.epoch == 0 || read.epoch >= self.block_epoch {
                let is_shared = read.epoch == now.epoch && read.thread != now.thread;
                self.histories[entry].read =
                    if is_shared { Stamp { thread: SEVERAL, ..now } } else { now };
            }
        }
        bits_of(bytes, offset, thread)
    }

    pub fn write(
        &mut self,
        buf: Buf,
        offset: i64,
        thread: usize,
        kind: WriteKind,
        mut bits: u64,
    ) -> Result<(), String> {
        let (bytes, entries) = self.element(buf, offset, thread)?;
        let now = Stamp { epoch: self.epoch, thread: thread as u16 };
        for entry in entries {
            let History { write, read } = self.histories[entry];
            let is_atomic_again = kind == WriteKind::AtomicMax && write.thread == ATOMIC;
            if kind != WriteKind::AsyncCopyEnd && !is_atomic_again {
                self.check_order(write, now, ["writes", "writes"], offset)?;
                self.check_order(read, now, ["writes", "reads"], offset)?;
            }
            self.histories[entry].write = match kind {
                _ if is_atomic_again => write,
                WriteKind::Write | WriteKind::AsyncCopyEnd => now,
                WriteKind::AsyncCopyStart => Stamp { thread: IN_FLIGHT, ..now },
                WriteKind::AtomicMax => Stamp { thread: ATOMIC, ..now },
            };
        }
        if kind == WriteKind::AtomicMax {
            bits = (bits as i64).max(bits_of(bytes, offset, thread)? as i64) as u64;
        }
        bytes.iter().zip(bits.to_le_bytes()).for_each(|(byte, value)| byte.set(Some(value)));
        Ok(())
    }

    /// An element's bytes, and its entries in the histories.
    fn element(
        &self,
        buf: Buf,
        offset: i64,
        thread: usize,
    ) -> Result<(&'m [Byte], std::ops::Range<usize>), String> {
        let Some(&Region { bytes, size, history }) = self.regions.get(buf.get()) else {
            return Ok((&[], 0..0));
        };
        let start = (offset as usize).saturating_mul(size);
        let element = bytes.get(start..start.saturating_add(size)).ok_or_else(|| {
            let count = bytes.len() / size;
            format!(
                "thread {thread} has offset {offset}, outside the {count} elements of the buffer"
            )
        })?;
        let (first, each) = history.unwrap_or((0, 0));
        Ok((element, first + offset as usize * each..first + (offset as usize + 1) * each))
    }

    /// Fails unless the `earlier` access happens before `now`.
    fn check_order(
        &self,
        earlier: Stamp,
        now: Stamp,
        [ours, theirs]: [&str; 2],
        offset: i64,
    ) -> Result<(), String> {
        let other = match earlier {
            Stamp { epoch: 0, .. } => return Ok(()),
            Stamp { thread: IN_FLIGHT, .. } => "a copy that was not waited for",
            Stamp { epoch, .. } if epoch < self.block_epoch => "another block",
            Stamp { epoch, thread } if epoch == now.epoch && thread != now.thread => {
                "another thread, with no barrier between,"
            }
            _ => return Ok(()),
        };
        let thread = now.thread;
        Err(format!("data race: thread {thread} {ours} offset {offset}, which {other} {theirs}"))
    }
}

fn bits_of(bytes: &[Byte], offset: i64, thread: usize) -> Result<u64, String> {
    let bits =
        bytes.iter().rev().try_fold(0, |bits, byte| Some(bits << 8 | u64::from(byte.get()?)));
    bits.ok_or_else(|| format!("thread {thread} reads offset {offset}, which nothing has written"))
}
