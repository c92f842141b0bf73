//! Computes the CRC-32 of the weights on every core, so that it runs at the speed of memory.

use std::io;
use std::sync::{Mutex, OnceLock, PoisonError};

use crc32fast::Hasher;

use crate::pool;

/// The bytes of one task: a huge page, so that no two threads fault in the same page.
const PART: usize = 2 << 20;

/// The bytes read at a time. They are still in the L2 cache when they are checksummed.
const PIECE: usize = 256 << 10;

/// Callback that fills a slice with the source's bytes from the given offset.
pub type Fill<'f> = dyn Fn(&mut [u8], usize) -> io::Result<()> + Sync + 'f;

pub fn of(bytes: &[u8]) -> u32 {
    let parts: Vec<&[u8]> = bytes.chunks(PART).collect();
    combined(parts.len(), &|number, hasher| hasher.update(parts[number]))
}

/// Fills `block` through `fill`, and returns its checksum.
pub fn filling(block: &mut [u8], fill: &Fill<'_>) -> io::Result<u32> {
    let parts: Vec<Mutex<&mut [u8]>> = block.chunks_mut(PART).map(Mutex::new).collect();
    let failure = OnceLock::new();
    let checksum = combined(parts.len(), &|number, hasher| {
        let mut part = parts[number].lock().unwrap_or_else(PoisonError::into_inner);
        for (within, piece) in part.chunks_mut(PIECE).enumerate() {
            match fill(piece, number * PART + within * PIECE) {
                Ok(()) => hasher.update(piece),
                Err(error) => _ = failure.set(error),
            }
        }
    });
    failure.into_inner().map_or(Ok(checksum), Err)
}

fn combined(parts: usize, sum: &(dyn Fn(usize, &mut Hasher) + Sync)) -> u32 {
    let sums: Vec<OnceLock<Hasher>> = (0..parts).map(|_| OnceLock::new()).collect();
    pool::run(pool::thread_count(None).min(parts), 0..parts as i64, &|_, chunks| {
        for number in chunks.flatten().map(|number| number as usize) {
            sums[number].get_or_init(|| {
                let mut hasher = Hasher::new();
                sum(number, &mut hasher);
                hasher
            });
        }
    });
    let mut whole = Hasher::new();
    sums.iter().filter_map(OnceLock::get).for_each(|part| whole.combine(part));
    whole.finalize()
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn parts_add_up_to_the_plain_checksum() {
        for len in [0, 1, PART, 2 * PART + PIECE + 3] {
            let (mut bytes, mut copy) = (vec![0; len], vec![0; len]);
            fastrand::Rng::with_seed(1).fill(&mut bytes);
            let filled = filling(&mut copy, &|piece, at| (&bytes[at..]).read_exact(piece)).unwrap();
            assert_eq!([of(&bytes), filled], [crc32fast::hash(&bytes); 2]);
            assert!(copy == bytes);
        }
    }
}
