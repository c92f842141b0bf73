//! Hashes the model and the compiler's own binary, for the key of the disk cache.

use std::convert::Infallible;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::sync::OnceLock;

use anyshape_core::MappedFile;
use anyshape_core::os::{self, own_file};
use anyshape_core::parallel::map_batches;
use anyshape_graph::{Graph, Op};
use anyshape_onnx::{Contents, Files};
use blake3::{Hash, Hasher};

use super::folder::{DIGEST_ENDING, Folder};

/// The bytes that one thread hashes at a time.
const PART: usize = 8 << 20;

/// The hash of a model and its external data. Every load hashes the contents, since a write through
/// a memory map need not change a file's times.
pub fn of_model(files: &Files) -> Hash {
    (*files.digest.get_or_init(|| of_contents(files).into())).into()
}

/// The hash of a graph and its constants.
pub fn of_graph(graph: &Graph) -> Hash {
    let mut key = Hasher::new();
    key.update(graph.outline().to_string().as_bytes());
    let mut pending = vec![graph];
    while let Some(graph) = pending.pop() {
        for id in graph.ids() {
            match &graph[id].op {
                Op::Constant(tensor) => _ = key.update(of_bytes(tensor.as_bytes()).as_bytes()),
                Op::Control(control) => pending.extend(&control.bodies),
                _ => {}
            }
        }
    }
    key.finalize()
}

/// Whether `files` still hold what [`of_model`] hashed. Only mapped files can have changed.
pub fn is_unchanged(files: &Files) -> bool {
    !files.are_mapped() || of_contents(files) == of_model(files)
}

fn of_contents(files: &Files) -> Hash {
    let of_file = |contents: &Contents| {
        let hash = of_bytes(contents);
        contents.release_pages();
        hash
    };
    let mut whole = Hasher::new();
    whole.update(of_file(&files.model).as_bytes());
    // The model's own hash covers the data files' locations, and the map is sorted by them.
    for contents in files.data.values() {
        whole.update(contents.as_ref().map_or([0; 32].into(), of_file).as_bytes());
    }
    whole.finalize()
}

/// The hash of an executable or a shared library. It is cached by the file's inode, size and times,
/// which a new build changes.
fn of_code(folder: &Folder, path: &Path) -> io::Result<Hash> {
    let file = File::open(path)?;
    let stamp = format!("{:?}", os::file_stamp(&file.metadata()?));
    let note = folder.entry("compiler", &blake3::hash(stamp.as_bytes()), DIGEST_ENDING);
    if let Some(hash) = fs::read(&note).ok().and_then(|text| Hash::from_hex(text).ok()) {
        return Ok(hash);
    }
    // SAFETY: the file must not change while it is mapped. It is this process's own code, which is
    // mapped already and has the same need.
    let hash = of_bytes(&unsafe { MappedFile::new(&file)? });
    // Failure only means that it is hashed again.
    let _ = folder.write(&note, |file| write!(file, "{hash}"));
    Ok(hash)
}

/// Hashes `bytes` in parallel: each part on its own, and then the parts' hashes.
pub fn of_bytes(bytes: &[u8]) -> Hash {
    let parts: Vec<&[u8]> = bytes.chunks(PART).collect();
    let hash = |batch: &[&[u8]]| {
        Ok::<_, Infallible>(batch.iter().map(|part| blake3::hash(part)).collect::<Vec<_>>())
    };
    let (Ok(hashes), mut whole) = (map_batches(&parts, |part| part.len(), hash), Hasher::new());
    hashes.iter().flatten().for_each(|hash| _ = whole.update(hash.as_bytes()));
    whole.finalize()
}

/// Adapts BLAKE3 to [`std::hash::Hasher`], so that any `Hash` value can be part of a key.
pub struct KeyHasher<'h>(pub &'h mut Hasher);

impl std::hash::Hasher for KeyHasher<'_> {
    fn write(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    fn finish(&self) -> u64 {
        u64::from_le_bytes(std::array::from_fn(|n| self.0.finalize().as_bytes()[n]))
    }
}

/// The hash of the program or library that this code is in, which every build changes.
/// `None` if that file has been replaced since it was loaded.
pub fn of_compiler(folder: &Folder) -> Option<Hash> {
    static HASH: OnceLock<Option<Hash>> = OnceLock::new();
    let of_own_file = || {
        let path = own_file()?;
        let hash = of_code(folder, &path).ok()?;
        // Linux adds "(deleted)" to the name of a file that was replaced.
        (own_file()? == path).then_some(hash)
    };
    *anyshape_core::fork::delayed(|| HASH.get_or_init(of_own_file))
}
