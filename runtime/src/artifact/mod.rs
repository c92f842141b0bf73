//! Reads and writes artifacts: files that hold a compiled model. `docs/artifact-format.md`
//! specifies them.
//!
//! Reading goes from bytes ([`wire`]) to the stored types of the file's version ([`v1`], [`v2`]),
//! upgrades those to the newest version, and converts them to the runtime's types ([`convert`]).

mod check;
mod checksum;
mod convert;
mod header;
pub mod v1;
mod v2;
pub(crate) mod wire;

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;
use std::sync::Arc;

use anyshape_core::{AlignedBytes, MappedFile};

use crate::image::{Image, TargetCode, WeightEntry, WeightMemory, Weights};
use crate::model::Interface;
use crate::{Error, ErrorKind, Result, os};
use convert::{Convert, DimTable};
use header::Header;
pub use header::is_artifact;

/// A compiled model, as it is stored in a file.
pub struct Artifact {
    /// The names and types of its inputs and outputs.
    pub interface: Interface,
    /// Its code and weights.
    pub image: Image,
}

/// The bytes that are read first: enough for the header, or to identify another kind of file.
const SNIFFED: usize = 4096;

/// An artifact whose header and description have been read and checked, but not yet its weights.
struct PartialArtifact {
    header: Header,
    interface: Interface,
    targets: Vec<TargetCode>,
    entries: Vec<WeightEntry>,
}

/// Why a file is refused, as the end of a sentence.
type Refusal = String;

fn damaged(what: &str) -> Refusal {
    format!("it was altered or damaged: {what}")
}

impl Artifact {
    /// Reads an artifact and verifies all its checksums. If `shared` is set, the weights are mapped
    /// and not copied, and the file must then not be changed in place.
    pub fn open(path: &Path, shared: bool) -> Result<Self> {
        let refuse = |why: String| {
            Error::new(ErrorKind::File, format!("cannot load `{}`: {why}", path.display()))
        };
        // Check the type first, since `open` would block on a pipe.
        if !std::fs::metadata(path).map_err(|error| refuse(error.to_string()))?.is_file() {
            return Err(refuse("it is not a plain file".into()));
        }
        let file = File::open(path).map_err(|error| refuse(error.to_string()))?;
        Self::read(&file, shared).map_err(refuse)
    }

    /// Reads an artifact from an open file, like [`Artifact::open`].
    pub fn read(file: &File, shared: bool) -> Result<Self, Refusal> {
        let len = file.metadata().map_err(|error| error.to_string())?.len() as usize;
        let fill = &|part: &mut [u8], at| os::read_exact_at(file, part, at);
        let partial = PartialArtifact::read(len, fill)?;
        if !shared {
            return partial.copy_weights(fill);
        }
        // SAFETY: the file must not change while it is mapped, which `Options::share_weights` demands.
        let map = unsafe { MappedFile::new(file) }.map_err(|it| it.to_string())?;
        if map.len() != len {
            return Err("it changed while it was read".into());
        }
        let start = partial.header.weights.start;
        let checksum = checksum::of(&map[start..]);
        partial.finish(WeightMemory::Mapped(Arc::new(map), start), checksum)
    }

    /// Reads an artifact from a copy of `bytes`, and verifies all its checksums.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let fill = &|part: &mut [u8], at| (&bytes[at..]).read_exact(part);
        let read = || PartialArtifact::read(bytes.len(), fill)?.copy_weights(fill);
        read().map_err(|why| Error::new(ErrorKind::File, format!("cannot load the model: {why}")))
    }

    /// Writes the file. Equal artifacts give equal bytes.
    pub fn write(&self, file: &mut impl Write) -> io::Result<()> {
        let (Image { targets, weights, .. }, mut table) = (&self.image, DimTable::default());
        let description = v2::Description {
            interface: self.interface.store(&mut table),
            targets: targets.store(&mut table),
            weights: weights.entries.store(&mut table),
        };
        let description = wire::encode(&description, &table.polynomials);
        let weights = weights.memory.bytes();
        let header = Header::new(&description, weights.len(), checksum::of(weights));
        let padding = vec![0; header.weights.start - header.description.end];
        [&header.to_bytes()[..], &description, &padding, weights]
            .iter()
            .try_for_each(|part| file.write_all(part))
    }
}

/// Decodes a description in the format's `version`, and upgrades it to the runtime's types.
fn decode(bytes: &[u8], version: u32) -> Option<(Interface, Vec<TargetCode>, Vec<WeightEntry>)> {
    let (v2::Description { interface, targets, weights }, table) = match version {
        1 => wire::decode(bytes).map(|(old, table)| (v1::upgrade(old), table))?,
        2 => wire::decode(bytes)?,
        _ => return None,
    };
    let dims = &convert::load_dims(table)?;
    Some((Interface::load(interface, dims)?, Vec::load(targets, dims)?, Vec::load(weights, dims)?))
}

impl PartialArtifact {
    /// Reads the header and the description of a file of `len` bytes, through `fill`.
    fn read(len: usize, fill: &checksum::Fill<'_>) -> Result<Self, Refusal> {
        let start = |len: usize| {
            let mut bytes = AlignedBytes::zeroed(len).map_err(|error| error.to_string())?;
            fill(&mut bytes, 0).map(|()| bytes).map_err(|error| error.to_string())
        };
        let header = Header::read(&start(len.min(SNIFFED))?, len)?;
        let file = start(header.weights.start)?;
        let description = &file[header.description.clone()];
        let padding = &file[header.description.end..header.weights.start];
        if crc32fast::hash(description) != header.description_checksum
            || padding.iter().fold(0, |any, byte| any | byte) != 0
        {
            return Err(damaged("the checksum of its code is wrong"));
        }
        let (interface, targets, entries) = decode(description, header.version)
            .ok_or_else(|| damaged("its description cannot be read"))?;
        // That release's kernels keep values below the stack pointer, which Windows may overwrite.
        if cfg!(windows)
            && header.version == 1
            && targets.iter().any(|it| it.kind() == crate::Target::Cpu)
        {
            return Err(
                "its format is 1, whose code is for Linux alone; compile the model again".into()
            );
        }
        let inside = |WeightEntry { range, .. }: &WeightEntry| {
            range.start <= range.end && range.end <= header.weights.len()
        };
        if !entries.iter().all(inside) {
            return Err(damaged("a weight lies outside it"));
        } else if !check::is_consistent(&interface, &targets, entries.len()) {
            return Err(damaged("its description refers to what it does not have"));
        }
        Ok(Self { header, interface, targets, entries })
    }

    fn copy_weights(self, fill: &checksum::Fill<'_>) -> Result<Artifact, Refusal> {
        let block = AlignedBytes::zeroed(self.header.weights.len());
        let mut block = block.map_err(|error| error.to_string())?;
        let start = self.header.weights.start;
        let checksum = checksum::filling(&mut block, &|part, at| fill(part, start + at));
        let checksum = checksum.map_err(|error| error.to_string())?;
        self.finish(WeightMemory::Owned(Arc::new(block)), checksum)
    }

    fn finish(self, block: WeightMemory, checksum: u32) -> Result<Artifact, Refusal> {
        let Self { header, mut interface, targets, entries } = self;
        // A stored state names its model, so one that has no record of its source needs a name too.
        let checksums = || format!("crc32:{:08x}{checksum:08x}", header.description_checksum);
        if interface.bindings.is_some() && !interface.provenance.contains_key("source") {
            interface.provenance.insert("source".into(), checksums());
        }
        if checksum != header.weights_checksum {
            return Err(damaged("the checksum of its weights is wrong"));
        }
        Ok(Artifact {
            interface,
            image: Image { targets, weights: Weights { entries, memory: block }, simulated: None },
        })
    }
}
