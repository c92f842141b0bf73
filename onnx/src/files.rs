//! Reads a model's file and its external data, all at once, so that no later change reaches them.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::ops::{Deref, Range};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use anyshape_core::parallel::map_batches;
use anyshape_core::{AlignedBytes, DType, MappedFile, Tensor, TensorError, foreign};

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
    Mapped(Arc<MappedFile>),
}

impl Deref for Contents {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Copied(bytes) => bytes,
            Self::Mapped(map) => map,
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
        let before = file.metadata()?;
        let mut bytes = AlignedBytes::zeroed(before.len() as usize).map_err(io::Error::other)?;
        let parts: Vec<_> = bytes.chunks_mut(PART).map(Mutex::new).enumerate().collect();
        let fill = |(number, part): &(usize, Mutex<&mut [u8]>)| {
            let mut part = part.lock().unwrap_or_else(PoisonError::into_inner);
            file.read_exact_at(&mut part, (number * PART) as u64)
        };
        let filled = map_batches(&parts, |_| PART, |batch| batch.iter().try_for_each(fill));
        let after = file.metadata()?;
        if (after.len(), after.modified()?) != (before.len(), before.modified()?) {
            return Err(io::Error::other("it changed while it was read"));
        }
        filled.map(|_| Self::Copied(bytes.into()))
    }

    /// Lets the system drop mapped pages that have been read. They are read again if needed.
    pub fn release_pages(&self) {
        if let Self::Mapped(map) = self {
            map.release_pages(0..map.len());
        }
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
            Self::Mapped(map) => Tensor::mapped(dtype, shape, map.clone(), range),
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
        matches!(self.model, Contents::Mapped(_))
    }

    /// The path of the data file at `location`.
    pub fn data_path(&self, location: &str) -> Option<PathBuf> {
        Some(self.path.as_ref()?.parent()?.join(location))
    }

    /// Reads the data files at `locations`. One that cannot be read is an error only if it is used.
    pub(crate) fn read_data(&mut self, locations: impl IntoIterator<Item = String>) {
        let Some(model) = self.path.clone() else { return };
        // Many locations can lead to one file.
        let mut known: BTreeMap<PathBuf, Contents> = BTreeMap::new();
        for location in locations {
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
    let is_named = file.metadata()?.nlink() > 0;
    let contents = if shared {
        // SAFETY: the mapping is read-only, and whoever shares a file promises not to change it.
        Contents::Mapped(unsafe { MappedFile::new(&file) }?.into())
    } else {
        Contents::copy(&file)?
    };
    foreign::stand_in(&contents).map_or(Ok((contents, is_named)), |it| Err(io::Error::other(it)))
}
