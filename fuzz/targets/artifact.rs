//! Fuzzes the artifact reader and linker. The code is linked, and never run.

#![no_main]

use anyshape_runtime::Options;

const HEADER: usize = 64;

/// The file with its checksums corrected, so that mutations get past them. The weights keep the
/// length that the header states, and the description takes the rest.
fn sealed(bytes: &[u8]) -> Option<Vec<u8>> {
    let (header, rest) = bytes.split_first_chunk::<HEADER>()?;
    let size = |at: usize| usize::from_le_bytes(std::array::from_fn(|n| header[at + n]));
    let padding = size(24).checked_sub(size(16))?.checked_sub(HEADER)?;
    let (rest, weights) = rest.split_at_checked(rest.len().checked_sub(size(32))?)?;
    let description = &rest[..rest.len().checked_sub(padding)?];
    let mut header = *header;
    header[16..24].copy_from_slice(&description.len().to_le_bytes());
    header[24..32].copy_from_slice(&(HEADER + description.len()).to_le_bytes());
    header[40..44].copy_from_slice(&crc32fast::hash(description).to_le_bytes());
    header[44..48].copy_from_slice(&crc32fast::hash(weights).to_le_bytes());
    let checksum = crc32fast::hash(&header[..HEADER - 4]);
    header[HEADER - 4..].copy_from_slice(&checksum.to_le_bytes());
    Some([&header, description, weights].concat())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for file in [Some(bytes), sealed(bytes).as_deref()].into_iter().flatten() {
        if let Ok(model) = Options::new().threads(1).load_bytes(file) {
            drop((format!("{model:?}"), model.stats()));
        }
    }
});
