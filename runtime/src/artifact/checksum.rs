//! The CRC-32 of a large block, on every core. It then runs at the speed of memory.

use std::io;
use std::sync::{Mutex, OnceLock, PoisonError};

use crc32fast::Hasher;

use crate::pool;

/// One task: a huge page, so that no two threads fault in the same one.
const PART: usize = 2 << 20;

/// What is filled at a time, and is still in the second-level cache when it is summed.
const PIECE: usize = 256 << 10;

/// Fills a piece of a block, given its offset.
pub type Fill<'f> = dyn Fn(&mut [u8], usize) -> io::Result<()> + Sync + 'f;

pub fn of(bytes: &[u8]) -> u32 {
    let parts: Vec<&[u8]> = bytes.chunks(PART).collect();
    combined(parts.len(), &|number, hasher| hasher.update(parts[number]))
}

/// Fills `block` and gives its checksum.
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
