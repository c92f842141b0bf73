//! The artifact's 64-byte header: magic number, format version, section ranges and checksums.

use std::ops::Range;

use anyshape_core::foreign;

use super::{Refusal, damaged};

/// The first byte is not ASCII and the last is a newline, so a transfer in text mode damages it
/// visibly.
const MAGIC: &[u8; 8] = b"\x89ANYSHP\n";

/// The format version that is written. It covers the layout, the description and the kernel ABI.
const VERSION: u32 = 2;

const SIZE: usize = 64;

/// The file offset of the weights. Large weights are aligned so that they can be mapped on huge
/// pages.
fn weights_start(description_end: usize, weights: usize) -> Option<usize> {
    description_end.checked_next_multiple_of(if weights >= 32 << 20 { 2 << 20 } else { 64 })
}

/// Whether `start`, the first bytes of a file, has an artifact's magic number.
pub fn is_artifact(start: &[u8]) -> bool {
    start.starts_with(MAGIC)
}

pub struct Header {
    pub version: u32,
    pub description: Range<usize>,
    pub description_checksum: u32,
    /// The byte range of the weights, which end the file.
    pub weights: Range<usize>,
    pub weights_checksum: u32,
}

impl Header {
    pub fn new(description: &[u8], weights: usize, weights_checksum: u32) -> Self {
        let end = SIZE + description.len();
        let start = weights_start(end, weights).expect("it is in memory");
        Self {
            version: VERSION,
            description: SIZE..end,
            description_checksum: crc32fast::hash(description),
            weights: start..start + weights,
            weights_checksum,
        }
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = MAGIC.to_vec();
        bytes.extend([self.version, 0].map(u32::to_le_bytes).concat());
        let sizes = [self.description.len(), self.weights.start, self.weights.len()];
        bytes.extend(sizes.map(|size| (size as u64).to_le_bytes()).concat());
        bytes.extend(
            [self.description_checksum, self.weights_checksum].map(u32::to_le_bytes).concat(),
        );
        bytes.resize(SIZE - 4, 0);
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        bytes
    }

    /// Parses the header from `start`, the first bytes of a file of `len` bytes. The ranges that it
    /// returns lie within the file.
    pub fn read(start: &[u8], len: usize) -> Result<Self, Refusal> {
        let cut_short =
            |whole: usize| format!("it is truncated: it has {len} bytes, and needs {whole}");
        if !MAGIC.starts_with(&start[..start.len().min(MAGIC.len())]) {
            let more = foreign::identify(start).unwrap_or("`anyshape compile` makes one");
            return Err(format!("it is not an anyshape artifact; {more}"));
        }
        let header: &[u8; SIZE] = start.first_chunk().ok_or_else(|| cut_short(SIZE))?;
        let word = |at: usize| u32::from_le_bytes(std::array::from_fn(|n| header[at + n]));
        let size = |at: usize| u64::from_le_bytes(std::array::from_fn(|n| header[at + n])) as usize;
        if crc32fast::hash(&header[..SIZE - 4]) != word(SIZE - 4) {
            return Err(damaged("the checksum of its header is wrong"));
        }
        if word(8) > VERSION {
            return Err(format!(
                "it is from a newer version of anyshape: its format is {}, and anyshape {} reads \
                 up to {VERSION}",
                word(8),
                env!("CARGO_PKG_VERSION")
            ));
        }
        let description = SIZE..SIZE.saturating_add(size(16));
        let weights = size(24)..size(24).saturating_add(size(32));
        if description.end > weights.start {
            Err(damaged("its parts overlap"))
        } else if len < weights.end {
            Err(cut_short(weights.end))
        } else if len > weights.end {
            Err(damaged("there are bytes after its end"))
        } else {
            Ok(Self {
                version: word(8),
                description,
                description_checksum: word(40),
                weights,
                weights_checksum: word(44),
            })
        }
    }
}
