//! Reads a model's file and its external data, all at once, so that no later change reaches them.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::ops::{Deref, Range};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::SystemTime;

use anyshape_core::parallel::map_batches;
use anyshape_core::{AlignedBytes, DType, MappedFile, Tensor, TensorError, foreign, os};

use crate::data_files;
use crate::error::Error;

/// The bytes that one thread reads at a time: whole huge pages, so that no two threads fault in the
/// same one.
const PART: usize = 8 << 20;

/// The bytes of one file. Clones share them.
#[derive(Clone)]
pub enum Contents {
    /// Copied into this process's own memory.
    Copied(Arc<AlignedBytes>),
    /// Mapped from the file, which must not be changed in place.
    Mapped(Arc<Mapping>, Range<usize>),
}

/// A mapped file, with what tells whether it has been written to since.
pub struct Mapping {
    map: Arc<MappedFile>,
    file: File,
    stamp: (u64, SystemTime),
}

fn stamp(file: &File) -> io::Result<(u64, SystemTime)> {
    file.metadata().and_then(|about| Ok((about.len(), about.modified()?)))
}

impl Deref for Contents {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Copied(bytes) => bytes,
            Self::Mapped(file, part) => &file.map[part.clone()],
        }
    }
}

impl AsRef<[u8]> for Contents {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Contents {
    /// Copies `bytes`.
    pub fn new(bytes: &[u8]) -> Result<Self, TensorError> {
        let mut copy = AlignedBytes::zeroed(bytes.len())?;
        copy.copy_from_slice(bytes);
        Ok(Self::Copied(copy.into()))
    }

    fn copy(file: &File) -> io::Result<Self> {
        let before = stamp(file)?;
        let mut bytes = AlignedBytes::zeroed(before.0 as usize).map_err(io::Error::other)?;
        let parts: Vec<_> = bytes.chunks_mut(PART).map(Mutex::new).enumerate().collect();
        let fill = |(number, part): &(usize, Mutex<&mut [u8]>)| {
            let mut part = part.lock().unwrap_or_else(PoisonError::into_inner);
            os::read_exact_at(file, &mut part, number * PART)
        };
        let filled = map_batches(&parts, |_| PART, |batch| batch.iter().try_for_each(fill));
        if stamp(file)? != before {
            return Err(io::Error::other("it changed while it was read"));
        }
        filled.map(|_| Self::Copied(bytes.into()))
    }

    /// Lets the system drop mapped pages that have been read. They are read again if needed.
    pub fn release_pages(&self) {
        if let Self::Mapped(file, part) = self {
            file.map.release_pages(part.clone());
        }
    }

    /// Whether they are mapped from a file that has since been changed in place.
    pub fn are_stale(&self) -> bool {
        matches!(self, Self::Mapped(it, _) if stamp(&it.file).ok() != Some(it.stamp))
    }

    /// `range` of mapped contents, without a copy.
    pub(crate) fn mapped_part(&self, range: Range<usize>) -> Option<Self> {
        let Self::Mapped(file, part) = self else { return None };
        Some(Self::Mapped(file.clone(), part.start + range.start..part.start + range.end))
    }

    /// A tensor that shares `range` of these bytes.
    pub(crate) fn tensor(
        &self,
        dtype: DType,
        shape: &[usize],
        range: Range<usize>,
    ) -> Result<Tensor, TensorError> {
        match self {
            // A file may hold any byte for true.
            _ if dtype == DType::Bool => Tensor::from_bytes(dtype, shape, &self[range]),
            Self::Copied(bytes) => Tensor::part(dtype, shape, bytes.clone(), range),
            Self::Mapped(file, Range { start, .. }) => Tensor::mapped(
                dtype,
                shape,
                file.map.clone(),
                start + range.start..start + range.end,
            ),
        }
    }
}

/// A model's files, as they were when it was opened.
#[derive(Clone)]
pub struct Files {
    /// The model's own file.
    pub model: Contents,
    /// Each file of external data by its location in the model, or why it cannot be read.
    pub data: BTreeMap<String, Result<Contents, String>>,
    /// The model's path as it was given. `None` if it came from memory.
    pub name: Option<PathBuf>,
    /// The model's path, with the symbolic links among its folders resolved.
    pub path: Option<PathBuf>,
    /// Whether every file has a name in a file system, which a memfd has not.
    pub are_named: bool,
    /// A hash of all the contents, which clones share once one of them has taken it.
    pub digest: Arc<OnceLock<[u8; 32]>>,
}

impl Files {
    /// Copies the model's own file, or maps it if it is to be `shared`.
    pub fn open(path: &Path, shared: bool) -> Result<Self, Error> {
        let name = Some(path.to_owned());
        let open = || {
            // A link to the folder may be swapped for a new release before the data is read.
            let absolute = std::path::absolute(path)?;
            let path = match absolute.parent().zip(absolute.file_name()) {
                Some((folder, name)) => fs::canonicalize(folder)?.join(name),
                None => absolute,
            };
            let (model, are_named) = read(&path, shared)?;
            Ok(Self {
                model,
                data: BTreeMap::new(),
                name,
                path: Some(path),
                are_named,
                digest: Arc::default(),
            })
        };
        open().map_err(|error: io::Error| Error::File {
            path: path.to_owned(),
            problem: error.to_string(),
        })
    }

    /// Copies a model that is in memory.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, TensorError> {
        let model = Contents::new(bytes)?;
        Ok(Self {
            model,
            data: BTreeMap::new(),
            name: None,
            path: None,
            are_named: false,
            digest: Arc::default(),
        })
    }

    /// Whether the contents lie in the files, and so could change.
    pub fn are_mapped(&self) -> bool {
        matches!(self.model, Contents::Mapped(..))
    }

    /// The contents of each file that could be read.
    pub fn contents(&self) -> impl Iterator<Item = &Contents> {
        [&self.model].into_iter().chain(self.data.values().flatten())
    }

    /// The path of the data file at `location`.
    pub fn data_path(&self, location: &str) -> Option<PathBuf> {
        Some(self.path.as_ref()?.parent()?.join(location))
    }

    /// Reads the data files at `locations`, unless it has them. One that cannot be read is an error
    /// only if it is used.
    pub(crate) fn read_data(&mut self, locations: impl IntoIterator<Item = String>) {
        let Some(model) = self.path.clone() else { return };
        // Many locations can lead to one file.
        let mut known: BTreeMap<PathBuf, Contents> = BTreeMap::new();
        for location in locations {
            if self.data.contains_key(&location) {
                continue;
            }
            let contents = data_files::resolve(&model, &location).and_then(|path| {
                if let Some(contents) = known.get(&path) {
                    return Ok(contents.clone());
                }
                let (contents, is_named) = read(&path, self.are_mapped())?;
                self.are_named &= is_named;
                known.insert(path, contents.clone());
                Ok(contents)
            });
            self.data.insert(location, contents.map_err(|error| error.to_string()));
        }
    }
}

/// The contents of a file, and whether it has a name.
fn read(path: &Path, shared: bool) -> io::Result<(Contents, bool)> {
    // Asking first keeps `open` from waiting on a pipe.
    let kind = fs::metadata(path)?;
    if !kind.is_file() {
        let problem = if kind.is_dir() { "it is a folder" } else { "it is not a plain file" };
        return Err(io::Error::other(problem));
    }
    let file = File::open(path)?;
    let is_named = os::is_named(&file.metadata()?);
    let contents = if shared {
        let stamp = stamp(&file)?;
        // SAFETY: the mapping is read-only, and whoever shares a file promises not to change it.
        let map = Arc::new(unsafe { MappedFile::new(&file) }?);
        let whole = 0..map.len();
        Contents::Mapped(Mapping { map, file, stamp }.into(), whole)
    } else {
        Contents::copy(&file)?
    };
    foreign::stand_in(&contents).map_or(Ok((contents, is_named)), |it| Err(io::Error::other(it)))
}
